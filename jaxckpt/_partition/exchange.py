"""The collectives between devices, within a `shard_map` that has `check_vma=False`.

There a collective's transpose is a collective. So each device has the true cotangent of its own
rows, but only a term of a whole value's cotangent. The weights' gradients stay terms until the step
sums them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.split import all_gather
from jaxckpt._common.dtypes import in_sum_dtype, is_inexact
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Node

CALLBACKS = "debug_callback", "debug_print", "io_callback"


def only_in_first(x: Any, index: Any) -> Any:
    """Turn a whole value into terms: `x` in the first part, and zero in the others."""
    return jnp.where(index == 0, x, jnp.zeros_like(x))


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
