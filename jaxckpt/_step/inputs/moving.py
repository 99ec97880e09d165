"""Moving arrays to their shardings one at a time, so that no device holds more than its shard."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.shardings import default_device, is_off_default, is_on_host
from jaxckpt._step.inputs.padding import resized


def is_in_place(leaf: Any, shape: Any) -> bool:
    """Whether `leaf` is an array with the sharding of `shape`."""
    if not isinstance(leaf, jax.Array) or is_on_host(leaf) != is_on_host(shape):
        return False
    if leaf.shape != shape.shape:
        return False
    if shape.sharding is None:
        return not is_off_default(leaf)
    return leaf.sharding.is_equivalent_to(shape.sharding, leaf.ndim)


def moved(leaves: Sequence[Any], shapes: Sequence[Any], take: bool) -> list[jax.Array]:
    """Move `leaves` to the dtypes, padding and shardings of `shapes`, as arrays to be donated.
    With `take`, a JAX array that is in place already is used as it is, and any other is deleted."""
    last_use = {id(leaf): at for at, leaf in enumerate(leaves)}
    arrays = []
    for at, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
        is_ours = take and isinstance(leaf, jax.Array) and last_use[id(leaf)] == at
        if is_ours and is_in_place(leaf, shape) and _has_type(leaf, shape):
            arrays.append(leaf if shape.sharding is None else jax.device_put(leaf, shape.sharding))
            continue
        arrays.append(_copy(resized(leaf, shape.shape), shape))
        if is_ours:
            arrays[-1].block_until_ready()
            leaf.delete()
    return arrays


def _has_type(array: jax.Array, shape: Any) -> bool:
    return array.dtype == shape.dtype and not jax.typeof(array).weak_type


def _off_the_host(array: jax.Array) -> jax.Array:
    return jax.device_put(array, array.sharding.with_memory_kind("device"))


def _copy(leaf: Any, shape: Any) -> jax.Array:
    if isinstance(leaf, jax.Array) and any(map(is_on_host, (leaf, shape))):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if is_on_host(leaf) and leaf.is_fully_addressable and not is_key:
            leaf = np.asarray(leaf)  # The CPU back end cannot copy a result from host to host.
        elif not _has_type(leaf, shape):
            leaf = _off_the_host(leaf).astype(shape.dtype)  # Only a device can cast it.
    if shape.sharding is None:
        if isinstance(leaf, jax.Array) and not is_in_place(leaf, shape):
            # The moved array's type still has its old mesh, and that of its one shard has none.
            leaf = jax.device_put(_off_the_host(leaf), default_device()).addressable_data(0)
        array = jnp.array(leaf, shape.dtype, copy=jnp.result_type(leaf) == shape.dtype)
    elif isinstance(leaf, jax.Array):
        # JAX honors `may_alias` only where the sharding stays as it is.
        array = jax.device_put(leaf, shape.sharding)
        array = jax.device_put(array, shape.sharding, may_alias=False)
    else:  # Only the parts that this process's devices hold are read.
        host = np.asarray(leaf)
        array = jax.make_array_from_callback(
            host.shape, shape.sharding, lambda index: np.array(host[index], shape.dtype)
        )
    if _has_type(array, shape):
        return array
    return jax.device_put(array.astype(shape.dtype), shape.sharding)
