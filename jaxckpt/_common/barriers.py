"""Optimization barriers, on values or on their cotangents alone."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxckpt._common.varying import varying


@jax.custom_jvp
def cotangent_barrier(values: list[Any]) -> list[Any]:
    """Return `values` unchanged. In the backward pass, their cotangents share one barrier."""
    return values


def _barrier_jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    (values,), (changes,) = args, tangents
    varied = iter(barrier([t for t in changes if not isinstance(t, SymbolicZero)]))
    return values, [t if isinstance(t, SymbolicZero) else next(varied) for t in changes]


cotangent_barrier.defjvp(_barrier_jvp, symbolic_zeros=True)


@jax.custom_jvp
def value_barrier(value: jax.Array) -> jax.Array:
    """Put `value` behind a barrier, so that it is computed once. Its tangent gets no barrier."""
    return jax.lax.optimization_barrier(value)


value_barrier.defjvp(lambda args, tangents: (value_barrier(*args), tangents[0]))


@jax.custom_jvp
def forward_barrier(values: list[Any]) -> list[Any]:
    """Put all `values` behind one barrier. Their tangents get no barrier."""
    return barrier(values)


forward_barrier.defjvp(lambda args, dots: (forward_barrier(*args), dots[0]), symbolic_zeros=True)


def barrier(values: list[Any]) -> list[Any]:
    """An `optimization_barrier` that keeps each value's type. In jax 0.10, a single barrier over
    values that vary over different axes of a `shard_map` makes each of them vary over all."""
    alike = collections.defaultdict[object, dict[int, Any]](dict)
    for at, value in enumerate(values):
        alike[varying(jax.typeof(value))][at] = value
    held: dict[int, Any] = {}
    for group in alike.values():
        held |= jax.lax.optimization_barrier(group)
    return [held[at] for at in range(len(values))]
