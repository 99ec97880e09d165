"""Whether a call of `_ir/vmapped.py` gives the same results and gradient a few rows at a time."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._ir.equations import equations_of, runs_once
from jaxckpt._ir.graph import Graph, Node
from jaxckpt._ir.vmapped import OneRow
from jaxckpt._slicing.linearity import distorts_cotangents, with_rules

# Under `vmap`, a row's result may depend on the other rows.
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
    # What `vmap` left at its shape gets the sum of all rows' cotangents.
    return _distortions([node.eqn]).isdisjoint(_distortions(row.jaxpr.eqns))


def _may_mix(eqn: JaxprEqn) -> bool:
    operands: list[Any] = eqn.invars
    dtypes = (var.aval.dtype for var in operands if isinstance(var.aval, jax.core.ShapedArray))
    keys = (dtype for dtype in dtypes if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))
    return eqn.primitive.name in _MAY_MIX or not all(map(_compat.is_threefry, keys))


def _distortions(eqns: Iterable[JaxprEqn]) -> set[object]:
    """The name and the results' shapes of each operation that needs its cotangent whole."""
    found = (inner for eqn in eqns for inner in with_rules(eqn) if distorts_cotangents(inner))
    return {
        (_compat.name_of(eqn), *(getattr(var.aval, "shape", ()) for var in eqn.outvars))
        for eqn in found
    }
