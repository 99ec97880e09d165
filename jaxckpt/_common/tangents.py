"""Giving one value the derivative of another."""

from typing import Any

import jax


@jax.custom_jvp
def with_derivative_of(x: Any, other: Any) -> Any:
    """Return `x`, with the derivative of `other`. The value of `other` is never read, and so never
    computed. Both are pytrees, and `other` may have wider floats."""
    return x


@with_derivative_of.defjvp
def _derivative_of_other(args: Any, tangents: Any) -> tuple[Any, Any]:
    def as_narrow(own: Any, other: Any) -> Any:
        return other if own.dtype == other.dtype else other.astype(own.dtype)

    return with_derivative_of(*args), jax.tree.map(as_narrow, *tangents)
