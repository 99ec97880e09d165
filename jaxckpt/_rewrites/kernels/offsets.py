"""Centring the keys, or the values, to make a kernel's backward pass more accurate.

A row's cotangents of its scores sum to 0, so an offset that its keys share adds nothing to the
query's gradient. A kernel's sum is off by the rounding of its result, and that error grows
with the product of the keys' offset and the values'. It can exceed the gradient itself.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made
from jaxckpt._rewrites.kernels.ranges import taken

_GROUPS = 16  # Segments fall into so many groups by their ids. Each group has its own mean.
# Centring that rounds the keys pays if the values' mean, in standard deviations, is at least
# `_LEAST_OFFSET + _PER_SCORE * the scores' spread`. Both are fitted to pretrained GPT-2 and Llama.
_LEAST_OFFSET, _PER_SCORE = 0.4, 1 / 8
_EXTREME = 4  # How many standard deviations the largest of many numbers is from their mean.
_SAMPLED = 256

Axes = tuple[str, ...]  # The mesh axes that the tokens are split over.


def without_offset(kernel: Kernel, form: Form, heads: Heads, made: Made) -> tuple[Heads, Made]:
    """An attention with the same derivative, whose keys are nearer to 0. With a soft cap, moving
    the keys would change the result, so the values move instead, in a second forward pass."""
    if form.is_block:  # All blocks need the same offset, so the ring has taken it out.
        return heads, made
    if form.cap is None:
        return with_moved_keys(form, heads, made)
    heads = with_moved_values(heads)
    return heads, kernel.forward(form, heads)


def with_moved_keys(form: Form, heads: Heads, made: Made, axes: Axes = ()) -> tuple[Heads, Made]:
    offsets, sharing = _key_offsets(form, heads, axes), heads.query.shape[2] // heads.key.shape[2]
    shared = _for_each(offsets, heads.query_ids).repeat(sharing, 2)
    lowered = form.scale * (heads.query.astype(jnp.float32) * shared).sum(-1).mT
    key = _moved(heads.key, _for_each(offsets, heads.key_ids))
    return heads._replace(key=key), Made(made.result, made.log_totals - lowered)


def with_moved_values(heads: Heads, axes: Axes = ()) -> Heads:
    offsets = _for_each(_value_offsets(heads, axes), heads.key_ids)
    return heads._replace(value=_moved(heads.value, offsets))


def _for_each(by_group: Any, ids: Any) -> Any:
    return by_group if ids is None else taken(by_group, ids % _GROUPS)


def _moved(array: Any, offsets: Any) -> Any:
    return (array.astype(jnp.float32) - offsets).astype(array.dtype)


def _value_offsets(heads: Heads, axes: Axes) -> Any:
    """The values' means, clipped to a few times the smallest value, which must keep its digits."""
    means = _means(heads, heads.value, axes)
    sizes = abs(heads.value).max(-1, keepdims=True).astype(jnp.float32)
    most = _EXTREME * sizes.min(1, keepdims=True, where=_valid(heads), initial=jnp.inf)
    most = jax.lax.pmin(most, axes)
    return _finite(jnp.clip(means, -most, most))


def _finite(offsets: Any) -> Any:
    return jnp.where(jnp.isfinite(offsets), offsets, 0)


def _key_offsets(form: Form, heads: Heads, axes: Axes) -> Any:
    """The keys' offsets, by row, group, head and dimension. Each is the keys' mean if `_may_round`,
    and otherwise the nearest number to that mean which can be subtracted exactly."""
    key, mean = heads.key, _means(heads, heads.key, axes)
    low = key.min(1, keepdims=True, where=_valid(heads), initial=jnp.inf).astype(jnp.float32)
    high = key.max(1, keepdims=True, where=_valid(heads), initial=-jnp.inf).astype(jnp.float32)
    low, high = jax.lax.pmin(low, axes), jax.lax.pmax(high, axes)
    # A difference is exact if it is no larger than its key, and the offset has no finer digits.
    exact = jnp.clip(mean, jnp.minimum(2 * high, 0), jnp.maximum(2 * low, 0))
    digit = jnp.ldexp(jnp.float32(1), jnp.frexp(jnp.maximum(-low, high))[1])
    digit /= 2 ** (jnp.finfo(key.dtype).nmant + 1)
    offsets = jnp.where(_may_round(form, heads, (high - low) / 2, axes), mean, exact)
    return _finite(jnp.trunc(offsets / digit) * digit)


def _may_round(form: Form, heads: Heads, extent: Any, axes: Axes) -> Any:
    """Whether to round the keys. That moves the scores in proportion to their spread, and saves an
    error in proportion to the values' offset. `extent` is half of the keys' range."""
    rows, _, count, depth = heads.key.shape
    largest = abs(_sample(heads.query)).max(1).reshape(rows, 1, count, -1, depth).max(3)
    spread = (
        form.scale * jnp.linalg.norm(jax.lax.pmax(largest, axes) * extent, axis=-1) / _EXTREME**2
    )
    if heads.key_ids is None and heads.valid_keys is None:  # Otherwise a sample may miss them all.
        heads = heads._replace(value=_sample(heads.value))
    offset = jnp.square(_means(heads, heads.value, axes)).sum(-1)
    squares = jnp.square(heads.value.astype(jnp.float32)).sum(-1, keepdims=True)
    variance = abs(_means(heads, squares, axes)[..., 0] - offset)
    return (offset >= variance * (_LEAST_OFFSET + _PER_SCORE * spread) ** 2)[..., None]


def _sample(array: Any) -> Any:
    """Some of the tokens. To sweep them all takes a tenth of a kernel's time on a short row."""
    return array[:, :: array.shape[1] // _SAMPLED | 1]


def _valid(heads: Heads) -> Any:
    return None if heads.valid_keys is None else heads.valid_keys[:, :, None, None]


def _means(heads: Heads, array: Any, axes: Axes) -> Any:
    """The mean of the valid keys' entries in `array`, for each group."""
    if heads.key_ids is None:
        return jax.lax.pmean(array.mean(1, jnp.float32, keepdims=True, where=_valid(heads)), axes)
    members = heads.key_ids[:, None] % _GROUPS == jnp.arange(_GROUPS)[:, None]
    members &= True if heads.valid_keys is None else heads.valid_keys[:, None]
    sums = jnp.einsum(
        "bgk,bkhd->bghd", members.astype(array.dtype), array, preferred_element_type=jnp.float32
    )
    return jax.lax.psum(sums, axes) / jax.lax.psum(members.sum(-1), axes)[..., None, None]
