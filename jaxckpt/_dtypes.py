"""The dtypes in which things are computed and summed."""

from typing import Any

import jax
import jax.numpy as jnp


def wide(dtype: Any) -> Any:
    """The dtype in which values of `dtype` are summed."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4:
        return jnp.dtype(jnp.float32)  # JAX has no promotion for the 8-bit ones.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)


def is_coarse(dtype: Any) -> bool:
    """Whether `dtype` is a float of 8 bits or fewer."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 2


def cast_floats(tree: Any, dtype: Any) -> Any:
    """`tree`, with its floating-point leaves in `dtype`."""

    def cast(leaf: Any) -> Any:
        floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, dtype) if floating else leaf

    return jax.tree.map(cast, tree)
