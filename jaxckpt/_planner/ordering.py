"""Holding the compiler to the order that the memory model assumes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval


@jax.custom_jvp
def gradients_together(values: list[Any]) -> list[Any]:
    """`values`, none of whose cotangents is passed on before all are made. A scheduler otherwise
    puts off the gradients of weights, and keeps what they read."""
    return values


def _together(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    (values,), (changes,) = args, tangents
    varied = iter(
        jax.lax.optimization_barrier([t for t in changes if not isinstance(t, SymbolicZero)])
    )
    return values, [t if isinstance(t, SymbolicZero) else next(varied) for t in changes]


gradients_together.defjvp(_together, symbolic_zeros=True)


def fenced(run: Callable[[], list[Any]], types: list[Any]) -> list[Any]:
    """`run()`, in a branch that is always taken. The CPU's scheduler allocates the results of every
    loop when the program starts, but those within a branch only when it runs."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, run, lambda: list(map(zeros_like_aval, types)))
