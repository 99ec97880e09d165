"""Operations, such as a convolution, whose tangents are written in another way for speed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxckpt import _compat

Product = Callable[[jax.Array, jax.Array], jax.Array]


def for_speed(function: Callable[..., jax.Array]) -> Any:
    """Wrap `function` in a `custom_jvp` whose rule must equal JAX's own derivative, only faster.
    `build_graph` inlines the call, so that axes go through the operations within it."""

    def as_written(*operands: jax.Array) -> jax.Array:
        return function(*operands)

    return jax.custom_jvp(as_written)


def is_for_speed(eqn: Any) -> bool:
    is_custom = _compat.name_of(eqn) == "custom_jvp_call"
    return is_custom and _compat.function_of(eqn).func_filename == __file__


def with_tangents(product: Product, in_first: Product, in_second: Product) -> Product:
    """`product` with a custom JVP. `in_first` is called with the first operand's tangent in that
    operand's place, and `in_second` with the second's. All three must compute the same product."""
    custom = for_speed(product)

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        terms = []
        if not isinstance(tangents[0], SymbolicZero):
            terms.append(in_first(tangents[0], args[1]))
        if not isinstance(tangents[1], SymbolicZero):
            terms.append(in_second(args[0], tangents[1]))
        return custom(*args), sum(terms[1:], start=terms[0])

    custom.defjvp(jvp, symbolic_zeros=True)
    return custom
