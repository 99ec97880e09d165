"""A primitive for a part of one draw of random bits.

Threefry hashes each element's position in the draw. A part has the positions `first` plus its own
indices times the draw's `strides`. As one node, it can be sliced again as cheaply as the draw.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from jaxckpt._common.varying import vary, varying
from jaxckpt._graph.axis_rules import PART_OF_BITS


def part_of_bits(keys: Any, first: Any, like: Any, strides: Sequence[int]) -> jax.Array:
    """A part of a draw, of the type `like`, whose first dimensions are those of `keys`."""
    return _primitive.bind(keys, first, like=like, strides=tuple(strides))


def bits_at(keys: Any, positions: Any, like: Any) -> jax.Array:
    """The bits that `keys` draw at `positions`, in the dtype of `like`."""
    data, zeros = jax.random.key_data(keys), jnp.zeros_like(positions)
    words = (jnp.expand_dims(data[..., at], range(keys.ndim, zeros.ndim)) for at in (0, 1))
    operands = [*(word + zeros for word in words), zeros, positions]
    first, second = threefry2x32_p.bind(*(vary(x, varying(like)) for x in operands))
    return (first ^ second).astype(like.dtype)


def _run(keys: Any, first: Any, *, like: Any, strides: Sequence[int]) -> jax.Array:
    sharding = like.sharding if any(like.sharding.spec) else None
    positions = first
    for dim, stride in enumerate(strides, keys.ndim):
        index = jax.lax.broadcasted_iota(jnp.uint32, like.shape, dim, out_sharding=sharding)
        positions = positions + index * jnp.uint32(stride)
    return bits_at(keys, positions, like)


_primitive = Primitive(PART_OF_BITS)
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, like, strides: like)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=False))
