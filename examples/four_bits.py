"""Frozen matrices in 4 bits, as in Dettmers et al., "QLoRA" (2023). qwix does the arithmetic."""

import math

import jax
import jax.numpy as jnp

BLOCK = 64  # So many neighbouring weights of a row share one scale.
KIND = "nf4"


@jax.jit
def pack(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales of a matrix."""
    import qwix

    blocks = {1: math.gcd(weight.shape[1], BLOCK)}
    packed = qwix.quantize(
        weight.astype(jnp.float32), KIND, channelwise_axes=[0], tiled_axes=blocks
    )
    return packed.qvalue, packed.scale


def unpack(codes: jax.Array, scales: jax.Array) -> jax.Array:
    import qwix

    return qwix.dequantize(qwix.QArray(codes, scales, qtype=KIND))
