"""Jitted functions under `vmap` that hold another library's loop, as a diffrax solve does.

No rule can follow an axis through such a loop, since its rows share one count of trips. But `vmap`
itself says that each row's result is that of the row alone. So the call stays one node, and a slice
maps the function for one row over fewer rows.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxckpt import _compat
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.equations import equations
from jaxckpt._graph.primitives import PRIMITIVES
from jaxckpt._graph.without_rules import REASONS


class OneRow(NamedTuple):
    """A function as it was before `vmap`, and where the rows lie in its operands and results."""

    jaxpr: Any
    function: Callable[..., Sequence[Any]]
    inputs: Dims
    outputs: Dims


_BY_BATCHED = weakref.WeakKeyDictionary[Any, OneRow]()
# A part of JAX's cache keys, so that it never reuses a trace whose `vmap`s were not noted.
_IS_WATCHED = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def watching_vmaps() -> Iterator[None]:
    """Note the vmapped calls that are traced within this block, for `one_row` to find."""
    with _compat.noting_vmaps_of_jit(_note), _IS_WATCHED(True):
        yield


def _note(batched: Any, jaxpr: Any, inputs: Dims, outputs: Dims) -> None:
    if batched in _BY_BATCHED or all(dim is None for dim in inputs):
        return
    # A collective over the rows would mix them.
    if not _compat.uses_named_axes(jaxpr.effects) and any(map(holds_foreign_loop, jaxpr.eqns)):
        _BY_BATCHED[batched] = OneRow(jaxpr, jax.jit(jaxpr_as_fun(jaxpr)), inputs, outputs)


def one_row(eqn: JaxprEqn) -> OneRow | None:
    return _BY_BATCHED.get(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else None


def holds_foreign_loop(eqn: JaxprEqn) -> bool:
    """Whether `eqn` has a `while_loop` with a primitive that is not JAX's. A loop within a further
    `jit` does not count, since only the innermost call must stay one node."""
    name = _compat.name_of(eqn)
    if name == "while":
        return any(map(is_foreign, equations(eqn)))
    jaxprs = () if name == "jit" else _compat.inner_jaxprs(eqn)
    return any(holds_foreign_loop(inner) for jaxpr in jaxprs for inner in jaxpr.eqns)


def is_foreign(eqn: JaxprEqn) -> bool:
    """Whether the primitive of `eqn` is another library's, and holds no program."""
    name = _compat.name_of(eqn)
    is_known = name in PRIMITIVES or name in REASONS or name == "optimization_barrier"
    return not (is_known or _compat.inner_jaxprs(eqn))
