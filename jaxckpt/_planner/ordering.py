"""Holding the compiler to the order that the memory model assumes."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._graph.ir import Graph
from jaxckpt._varying import vary, varying


def gradients_together(graph: Graph, inputs: list[int], values: Mapping[int, Any]) -> list[Any]:
    """The values of `inputs`, none of whose cotangents is passed on before all are made. A
    scheduler otherwise puts off the gradients of weights, and keeps what they read."""
    # The barrier would give zeros to one that has none, and an infinite derivative makes them NaN.
    tied = [value for value in inputs if graph.cotangents.get(value) != 0]
    held = dict(zip(tied, _tied([values[value] for value in tied]), strict=True))
    return [held.get(value, values[value]) for value in inputs]


@jax.custom_jvp
def _tied(values: list[Any]) -> list[Any]:
    return values


def _together(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    (values,), (changes,) = args, tangents
    varied = iter(barrier([t for t in changes if not isinstance(t, SymbolicZero)]))
    return values, [t if isinstance(t, SymbolicZero) else next(varied) for t in changes]


_tied.defjvp(_together, symbolic_zeros=True)


def barrier(values: list[Any]) -> list[Any]:
    """An `optimization_barrier` that keeps each value's type. In jax 0.10, one over values that
    vary over different axes of a `shard_map` makes each of them vary over all."""
    alike = collections.defaultdict[object, dict[int, Any]](dict)
    for at, value in enumerate(values):
        alike[varying(jax.typeof(value))][at] = value
    held: dict[int, Any] = {}
    for group in alike.values():
        held |= jax.lax.optimization_barrier(group)
    return [held[at] for at in range(len(values))]


def fenced(run: Callable[[], list[Any]], types: list[Any]) -> list[Any]:
    """`run()`, in a branch that is always taken. The CPU's scheduler allocates the results of every
    loop when the program starts, but those within a branch only when it runs."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, run, lambda: list(map(_zeros, types)))


def _zeros(aval: Any) -> Any:
    if not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return zeros_like_aval(aval)
    # For a key, that would make a zero tangent rather than a key.
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return vary(jax.lax.full(aval.shape, 0, aval.dtype, sharding=sharding), varying(aval))
