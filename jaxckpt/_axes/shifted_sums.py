"""A running log-sum-exp: `sum(exp(x - shift))`, taken before the shift is known.

A softmax shifts by a maximum, which needs a pass over the slices of its own. So each slice shifts
by its own maximum instead, and the sums are rescaled as they are merged (Milakov and Gimelshein,
"Online normalizer calculation for softmax", 2018).
"""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._graph.graph import Graph


class ShiftedSum(NamedTuple):
    terms: int  # The value `x`, which is sliced.
    shift: int  # A whole value, which is the same for all terms of one sum.
    axes: tuple[int, ...]

    def part(self, terms: jax.Array) -> jax.Array:
        """A slice's largest term and its sum, along a new last dimension."""
        largest = terms.max(self.axes, keepdims=True)
        total = jnp.exp(terms - _finite(largest)).sum(self.axes)
        return jnp.stack([largest.squeeze(self.axes), total], -1)

    def value(self, part: jax.Array, shift: Any) -> jax.Array:
        return _rescaled(part, jnp.squeeze(shift, self.axes) if jnp.ndim(shift) else shift)


def shifted_sum(graph: Graph, value: int, sliced: Container[int]) -> ShiftedSum | None:
    """The terms and the shift of `value`, or None unless it is `sum(exp(terms - shift))`."""
    nodes = []
    for name in ("reduce_sum", "exp", "sub"):
        if (node := graph.made_by(value, name)) is None:
            return None
        nodes.append(node)
        value = node.inputs[0]
    (terms, shift), axes = nodes[-1].inputs, tuple(map(int, nodes[0].params["axes"]))
    aval, shape = graph.avals[terms], graph.avals[shift].shape
    is_broadcast = aval.shape != graph.avals[nodes[-1].outputs[0]].shape
    is_plain = aval.dtype in (jnp.float32, jnp.float64) and not is_broadcast
    is_shared = shift not in sliced and all(shape[axis] == 1 for axis in axes if shape)
    return ShiftedSum(terms, shift, axes) if is_plain and is_shared and aval.size else None


def no_terms(aval: Any) -> jax.Array:
    """The part of a sum with no terms yet, for a sum of the type `aval`."""
    zeros = zeros_like_aval(aval)
    return jnp.stack([zeros - jnp.inf, zeros], -1)


def merged(first: jax.Array, second: jax.Array) -> jax.Array:
    largest = jnp.maximum(first[..., 0], second[..., 0])
    total = _rescaled(first, _finite(largest)) + _rescaled(second, _finite(largest))
    return jnp.stack([largest, total], -1)


def _finite(largest: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _rescaled(part: jax.Array, shift: Any) -> jax.Array:
    """A part's sum, as if its terms had been shifted by `shift`. Masked terms count for nothing."""
    own = jnp.where(jnp.isneginf(part[..., 0]), -jnp.inf, _finite(part[..., 0]))
    return part[..., 1] * jnp.exp(own - shift)
