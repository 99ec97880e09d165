"""How the slices' parts of one value combine. `COMBINING` has a rule for each `Partial`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._axes import shifted_sums
from jaxckpt._common.dtypes import in_sum_dtype, is_inexact, sum_dtype
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.graph import Node


class RunningTotal(NamedTuple):
    """How to merge parts as they come, so that a loop need not stack them."""

    empty: Callable[[Any], Any]  # From the type of a part to the total of none.
    add: Callable[[Any, Any], Any]  # From a total and a part to the next total.


class CombiningRule(NamedTuple):
    merge: Callable[[Any], Any]  # From parts, stacked, to one part that stands for them all.
    finish: Callable[[Any, Any], Any]  # From that part and the value's type to the value.
    # From a node, its operands and its result in one slice to that slice's part.
    start: Callable[[Node, Sequence[Any], Any], Any] = lambda node, operands, result: result
    # From the value's type to a part's, if a part holds more than the value does.
    part_type: Callable[[Any], Any] | None = None
    running: RunningTotal | None = None
    running_if_constant: RunningTotal | None = None  # For floats that no gradient comes through.


def zeros_for_sum(aval: Any) -> Any:
    dtype = sum_dtype(aval.dtype) if is_inexact(aval) else aval.dtype
    return zeros_like_aval(aval.update(dtype=dtype, weak_type=False))


def only_in_first(x: Any, index: Any) -> Any:
    """Turn a whole value into terms: `x` in the first part, and zero in the others."""
    return jnp.where(index == 0, x, jnp.zeros_like(x))


def add_term(total: Any, part: Any) -> Any:
    return total + jnp.asarray(part, total.dtype)


# Plain JAX shares an extreme's gradient equally among the elements that tie for it. So a part of a
# floating-point extreme is a pair along a last dimension: its best value, and its count of ties.


def _with_ties(node: Node, operands: Sequence[Any], best: Any) -> Any:
    if not is_inexact(best):
        return best
    axes, dtype = node.eqn.params["axes"], sum_dtype(best.dtype)
    ties = jnp.sum(operands[0] == jnp.expand_dims(best, axes), axes, dtype)
    return jnp.stack([best.astype(dtype), ties], -1)


def _type_with_ties(aval: Any) -> Any:
    return jax.typeof(jnp.stack([zeros_for_sum(aval)] * 2, -1)) if is_inexact(aval) else aval


def _without_ties(part: Any, aval: Any) -> Any:
    return part[..., 0].astype(aval.dtype) if is_inexact(aval) else part


def _merge_extremes(best: Callable[..., Any], parts: Any) -> Any:
    if not is_inexact(parts):
        return best(parts, 0)

    @jax.custom_jvp
    def extreme(values: jax.Array, shares: jax.Array) -> jax.Array:
        return best(values, 0)

    extreme.defjvp(lambda args, changes: (extreme(*args), jnp.sum(changes[0] * args[1], 0)))
    values, ties = parts[..., 0], jax.lax.stop_gradient(parts[..., 1])
    ties = jnp.where(values == best(values, 0, keepdims=True), ties, 0)
    total = ties.sum(0, keepdims=True)
    shares = ties / jnp.maximum(total, 1)  # A NaN ties with nothing.
    return jnp.stack([extreme(values, shares), total[0]], -1)


def _extreme(best: Callable[..., Any], worst: float) -> CombiningRule:
    def empty(aval: Any) -> Any:
        zeros = zeros_for_sum(aval)
        return jnp.stack([zeros + worst, zeros], -1)

    merge = functools.partial(_merge_extremes, best)
    return CombiningRule(
        running_if_constant=RunningTotal(empty, lambda *pair: merge(jnp.stack(pair))),
        start=_with_ties,
        merge=merge,
        finish=_without_ties,
        part_type=_type_with_ties,
    )


COMBINING = {
    Partial.SUM: CombiningRule(
        merge=lambda parts: in_sum_dtype(parts).sum(0),
        finish=lambda total, aval: total.astype(aval.dtype),
        running=RunningTotal(empty=zeros_for_sum, add=add_term),
    ),
    Partial.MAX: _extreme(jnp.max, -jnp.inf),
    Partial.MIN: _extreme(jnp.min, jnp.inf),
    Partial.SHIFTED_SUM: CombiningRule(
        merge=lambda parts: functools.reduce(shifted_sums.merged, parts),
        finish=lambda part, aval: part,  # Finishing needs the true shift, which comes later.
        running=RunningTotal(empty=shifted_sums.no_terms, add=shifted_sums.merged),
    ),
    Partial.LAST: CombiningRule(merge=lambda parts: parts[-1], finish=lambda part, aval: part),
    Partial.COPY: CombiningRule(merge=lambda parts: parts[0], finish=lambda part, aval: part),
}

# How two parts merge, if they are never differentiated and so need no count of ties.
FOLDS = {Partial.SUM: jnp.add, Partial.MAX: jnp.maximum, Partial.MIN: jnp.minimum}


def neutral(state: Partial, dtype: Any) -> Any:
    """The number that changes no sum, maximum or minimum of this dtype."""
    if state is Partial.SUM:
        return 0
    is_minimum = state is Partial.MIN
    if dtype == jnp.bool_:
        return is_minimum
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if is_minimum else jnp.iinfo(dtype).min
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))  # Some 8-bit floats have none.
    most = np.inf if has_infinity else float(jnp.finfo(dtype).max)
    return most if is_minimum else -most


def has_own_type(state: object) -> bool:
    """Whether a value in this state is held in another form than the whole value has."""
    return isinstance(state, Partial) and COMBINING[state].part_type is not None
