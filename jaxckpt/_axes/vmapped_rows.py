"""Whether a call that `_graph/vmapped.py` has noted gives the same results a few rows at a time."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._axes.linearity import distorts_cotangents, with_rules
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.equations import equations_of, runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.source import is_installed
from jaxckpt._graph.vmapped import OneRow, holds_foreign_loop, is_foreign

# With these primitives under `vmap`, a row's result may depend on the other rows.
_MAY_MIX = frozenset({"custom_vmap_call", "rng_bit_generator"})


def are_rows_apart(graph: Graph, node: Node, row: OneRow) -> bool:
    if runs_once(node.eqn) or any(map(_may_mix, equations_of(row.jaxpr))):
        return False
    # A result with no rows may be a total over them, such as the most steps that any row took.
    shared = {
        value
        for call in graph.nodes
        if call.eqn is node.eqn
        for value, dim in zip(call.outputs, row.outputs, strict=True)
        if dim is None
    }
    if not shared.isdisjoint([*graph.readers, *graph.outputs]):
        return False
    # A value that `vmap` left at its shape gets the sum of all rows' cotangents.
    return _distortions([node.eqn]).isdisjoint(_distortions(row.jaxpr.eqns))


def _may_mix(eqn: JaxprEqn) -> bool:
    operands: list[Any] = eqn.invars
    dtypes = (var.aval.dtype for var in operands if isinstance(var.aval, jax.core.ShapedArray))
    keys = (dtype for dtype in dtypes if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))
    if eqn.primitive.name in _MAY_MIX or not all(map(_compat.is_threefry, keys)):
        return True
    # A library keeps its rows apart, but a user may call its primitives for a total over them.
    return is_foreign(eqn) and _is_called_by_user(eqn)


def _is_called_by_user(eqn: JaxprEqn) -> bool:
    """Whether the user's own code called the library function that made `eqn`."""
    traceback: Any = eqn.source_info.traceback
    files = (frame.file_name for frame in (traceback.frames if traceback else ()))
    outside_jax = itertools.filterfalse(_compat.is_jax_file, files)
    return not all(map(is_installed, itertools.islice(outside_jax, 2)))


def _distortions(eqns: Iterable[JaxprEqn]) -> set[object]:
    """Each result whose cotangent is needed whole, by its operation, its position and its shape."""
    found = set[object]()
    for eqn in filter(distorts_cotangents, itertools.chain(*map(with_rules, eqns))):
        name, results = _compat.name_of(eqn), list[Any](var.aval for var in eqn.outvars)
        floats = [(name, at, x.shape) for at, x in enumerate(results) if is_inexact(x)]
        # The loop's own rule is linear in what the rows share, such as the times of fixed steps.
        found.update([tuple(floats)] if _is_librarys_loop(eqn) else floats)
    return found


def _is_librarys_loop(eqn: JaxprEqn) -> bool:
    if _compat.name_of(eqn) != "custom_vjp_call" or not holds_foreign_loop(eqn):
        return False
    return is_installed(_compat.function_of(eqn).func_filename or "")
