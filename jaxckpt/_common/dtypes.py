"""Tests of dtypes, and the dtypes in which values are summed."""

from typing import Any

import jax
import jax.numpy as jnp


def sum_dtype(dtype: Any) -> Any:
    """The dtype in which values of `dtype` are summed."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4:
        return jnp.dtype(jnp.float32)  # JAX has no promotion for the 8-bit ones.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)


def in_sum_dtype(x: Any) -> jax.Array:
    return jnp.asarray(x, sum_dtype(jnp.result_type(x)))


def is_inexact(aval: Any) -> bool:
    """Whether an array or a type is floating point or complex, and so can have a gradient."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_narrow(aval: Any) -> bool:
    """Whether an array or a type has floats narrower than float32, which are summed wider."""
    return is_inexact(aval) and sum_dtype(aval.dtype) != aval.dtype


def array_bytes(count: int, dtype: Any) -> int:
    """The bytes of `count` elements on a device, which packs those of fewer than 8 bits."""
    is_packed = dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number)
    return -(-count * jax.dtypes.itemsize_bits(dtype) // 8) if is_packed else count * dtype.itemsize


def is_coarse(dtype: Any) -> bool:
    """Whether `dtype` is a float of 8 bits or fewer."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 2
