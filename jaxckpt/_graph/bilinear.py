"""A product of two arrays, such as a convolution, whose tangents are written in another way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

Product = Callable[[jax.Array, jax.Array], jax.Array]


def with_tangents(product: Product, in_first: Product, in_second: Product) -> Product:
    """`product` with a custom JVP. `in_first` is called with the first operand's tangent in that
    operand's place, and `in_second` with the second's. All three must compute the same product."""
    custom = jax.custom_jvp(product)

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        terms = []
        if not isinstance(tangents[0], SymbolicZero):
            terms.append(in_first(tangents[0], args[1]))
        if not isinstance(tangents[1], SymbolicZero):
            terms.append(in_second(args[0], tangents[1]))
        return custom(*args), sum(terms[1:], start=terms[0])

    custom.defjvp(jvp, symbolic_zeros=True)
    return custom
