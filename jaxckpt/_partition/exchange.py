"""The collectives between devices, within a `shard_map` that has `check_vma=False`.

There a collective's transpose is a collective. So each device has the true cotangent of its own
rows, but only a term of a whole value's cotangent. The weights' gradients stay terms until the step
sums them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxckpt import _compat
from jaxckpt._axes.combining import only_in_first
from jaxckpt._axes.split import Split, all_gather
from jaxckpt._common.dtypes import in_sum_dtype, is_inexact
from jaxckpt._graph.axis_rules import Partial, SliceState
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Node

CALLBACKS = "debug_callback", "debug_print", "io_callback"


def can_trade(aval: Any, held: SliceState) -> bool:
    """Whether `traded` takes a value of this type in the state `held`."""
    is_plain = not jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    return is_plain and (isinstance(held, int) or held is Partial.SUM)


def traded(split: Split, part: Any, held: SliceState, dim: int, aval: Any) -> Any:
    """This device's part along `dim`, from its term or its part along another dimension. No device
    gets the whole value."""
    axis, others = cast(str, split.axis), split.count - 1
    if (length := aval.shape[dim]) % split.count:  # Give the last part its repeated rows.
        size = split.along(length).size
        part = _without(part, dim, others * size, length - size)
    if not isinstance(held, int):
        return _compat.psum_scatter(part, axis, dim).astype(aval.dtype)
    joined, size = jax.lax.all_to_all(part, axis, dim, held, tiled=True), part.shape[held]
    repeats = joined.shape[held] - aval.shape[held]
    return _without(joined, held, others * size, others * size + repeats) if repeats else joined


def _without(x: Any, dim: int, stop: int, start: int) -> Any:
    """The rows of `x` up to `stop`, and then those from `start` on."""
    ends = (
        jax.lax.slice_in_dim(x, 0, stop, axis=dim),
        jax.lax.slice_in_dim(x, start, None, axis=dim),
    )
    return jax.lax.concatenate(ends, dim)


def calls_the_host(node: Node) -> bool:
    return any(eqn.primitive.name in CALLBACKS for eqn in equations(node.eqn))


def on_first_device(node: Node, operands: Sequence[Any], axis: str) -> Sequence[Any]:
    """Run `node` on the first device only, and give its results to all devices."""

    def idle() -> list[Any]:
        return [jnp.zeros(var.aval.shape, var.aval.dtype) for var in outputs]

    outputs: list[Any] = node.eqn.outvars
    results = jax.lax.cond(jax.lax.axis_index(axis) == 0, lambda: list(node.bind(operands)), idle)
    return [all_gather(x, axis)[0] for x in results]


def with_whole_cotangents(
    fun: Callable[[list[Any]], Sequence[Any]], operands: Sequence[Any], axis: str
) -> list[Any]:
    """Call `fun` on whole values, so that its derivative gets the sum of all devices' cotangents.
    Only the first device keeps the resulting cotangents, so they count once."""
    results = fun([_counted_once(axis, x) if is_inexact(x) else x for x in operands])
    return [_summed(axis, x) if is_inexact(x) else x for x in results]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(axis: str, x: Any) -> Any:
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _counted_once(axis: str, x: Any) -> Any:
    return x


_summed.defvjp(
    lambda axis, x: (x, None),
    lambda axis, _, term: (jax.lax.psum(in_sum_dtype(term), axis).astype(term.dtype),),
)
_counted_once.defvjp(
    lambda axis, x: (x, None),
    lambda axis, _, whole: (only_in_first(whole, jax.lax.axis_index(axis)),),
)
