"""How far unsynchronized replicas drift apart."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.shardings import replicated

_SKETCH_WIDTH = 64


def sketch(params: Any) -> jax.Array:
    """A few sums of the parameters under fixed random signs. Sketches lie about as far apart as
    the parameters do, so replicas can be compared without sending their parameters."""
    parts = []
    for leaf in jax.tree.leaves(params):
        values = jnp.atleast_1d(leaf.real.astype(jnp.float32))
        index = jnp.zeros((), jnp.uint32)
        for axis in range(values.ndim):
            shape = [size if at == axis else 1 for at, size in enumerate(values.shape)]
            positions = jnp.arange(values.shape[axis], dtype=jnp.uint32).reshape(shape)
            index = _scramble(index + positions)
        sums = (values * jnp.where(index >> 31, 1.0, -1.0)).sum(range(values.ndim - 1))
        sums = replicated(sums)
        if sums.size > _SKETCH_WIDTH:
            sums = jnp.pad(sums, (0, -sums.size % _SKETCH_WIDTH)).reshape(-1, _SKETCH_WIDTH).sum(0)
        parts.append(sums)
    return jnp.concatenate(parts)


def _scramble(bits: jax.Array) -> jax.Array:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's.
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return bits


@jax.jit
def drift(sketches: jax.Array) -> jax.Array:
    """Each replica's estimated L2 distance from the mean of all replicas' parameters."""
    offsets = sketches - sketches.min(0, keepdims=True)  # So that equal replicas give exactly 0.
    return jnp.sqrt(jnp.square(offsets - offsets.mean(0, keepdims=True)).sum(1))
