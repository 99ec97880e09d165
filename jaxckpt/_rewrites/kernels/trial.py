"""Comparing a kernel with plain attention on the device that is here, before a plan relies on it.

The trial has the plan's block sizes, band, kinds of mask, depths and heads for each head of keys.
The trial's rows are shorter, but their last, partial block is as long as the plan's.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common import error_text
from jaxckpt._common.eager import in_new_thread
from jaxckpt._rewrites.kernels import empty_rows
from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel

_LARGEST_BLOCK = 1024
_TOLERANCE = 0.03
_ROWS, _KEY_HEADS = 2, 2


def flaw_in(kernel: Kernel, form: Form, types: Heads) -> str:
    """What is wrong with the kernel, or "" if it passes. Each kind of trial runs once."""
    queries, keys = (min(n, 2 * _LARGEST_BLOCK + n % _LARGEST_BLOCK) for n in types.lengths)
    # The band must still hide something, and leave no row out.
    if (queries, keys) != types.lengths:
        shrink = keys / types.lengths[1]
        behind, ahead = (x if x == math.inf else int(x * shrink) for x in (form.behind, form.ahead))
        form = form._replace(behind=max(behind, queries - keys), ahead=ahead)
    key_heads = min(types.key.shape[2], _KEY_HEADS)
    heads = types.query.shape[2] // types.key.shape[2] * key_heads
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads), *[(queries,), (keys,)] * 2]
    small = (
        None if x is None else jax.ShapeDtypeStruct((_ROWS, *size, *x.shape[3:]), x.dtype)
        for x, size in zip(types[:-1], sizes, strict=True)
    )
    positions = None if types.positions is None else jax.ShapeDtypeStruct((1, queries), np.int32)
    return _flaw(
        kernel, form._replace(empty_factor=1, swallowed=None), Heads._make([*small, positions])
    )


@functools.cache
def _flaw(kernel: Kernel, form: Form, types: Heads) -> str:
    try:
        error = in_new_thread(_relative_error, kernel, form, types)
    except Exception as failure:
        return f"does not run here ({error_text.first_line(failure)})"
    return "" if error <= _TOLERANCE else f"differs from plain attention by {error:.2g}"


def _relative_error(kernel: Kernel, form: Form, types: Heads) -> float:
    random = np.random.default_rng(0)
    # Scores are near 1, or large enough for a cap to show.
    size = (max((form.cap or 0) / 8, 1) / (form.scale * math.sqrt(types.key.shape[-1]))) ** 0.5
    shapes = *(x.shape for x in types[:3]), (*types.query.shape[:-1], types.value.shape[-1])
    *arrays, cotangent = (
        jnp.asarray(random.normal(size=shape) * factor, types.query.dtype)
        for shape, factor in zip(shapes, (size, size, 1, 1), strict=True)
    )
    arrays[1] = arrays[1].at[..., 0].add(0 if form.cap else 8 * size)  # See `offsets.py`.
    heads = _with_masks(kernel, form, types).with_arrays(*arrays)

    @jax.jit
    def error(heads: Heads, cotangent: Any) -> jax.Array:
        made = empty_rows.forward(kernel, form, heads)
        found = made.result, *empty_rows.backward(kernel, form, heads, made, cotangent)
        wide = (x.astype(jnp.float32) for x in heads[:3])
        result, pull_back = jax.vjp(lambda *xs: _reference(form, heads.with_arrays(*xs)), *wide)
        pairs = zip(found, (result, *pull_back(cotangent.astype(jnp.float32))), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()

    return float(error(heads, cotangent))


def _with_masks(kernel: Kernel, form: Form, types: Heads) -> Heads:
    """`types` with masks of uneven documents, of which each row's last is padding. If the kernel
    takes any batch, padding also has holes, and the first document comes again at the end."""
    shares = np.array([np.repeat([0.03, 0.41, 0.83], 4), np.linspace(0.6, 0.98, 12) ** 2])
    last = shares.shape[1]  # The second row has more documents than cuDNN takes at once.
    is_general = jax.eval_shape(kernel.takes_batch, types) is None
    ids, valid = [], []
    (queries, keys), is_spread = types.lengths, types.positions is not None
    spread = np.linspace(0, keys - 1, queries).astype(np.int32)
    for positions in (spread if is_spread else np.arange(queries), np.arange(keys)):
        document = (positions[:, None] >= (positions[-1] + 1) * shares[:, None]).sum(-1, np.int32)
        ids.append(document % last if is_general and not form.has_sorted_ids else document)
        valid.append((document < last) & ~(is_general & (positions % 7 == 0)))
    pairs = zip(types[3:], [*ids, *valid, spread[None]], strict=True)
    return Heads._make([*types[:3], *(None if x is None else mask for x, mask in pairs)])


def _reference(form: Form, heads: Heads) -> jax.Array:
    """Plain attention, run one head at a time so that the trial needs little memory."""
    own = jnp.arange(heads.lengths[0]) if heads.positions is None else heads.positions[0]
    offsets = own[:, None] - jnp.arange(heads.lengths[1])
    visible = (-form.ahead <= offsets) & (offsets <= form.behind)
    if heads.key_ids is not None:
        visible &= heads.query_ids[:, :, None] == heads.key_ids[:, None]
    if heads.valid_queries is not None:
        visible &= heads.valid_queries[:, :, None]
    if heads.valid_keys is not None:
        visible &= heads.valid_keys[:, None]

    @jax.checkpoint
    def one_head(arrays: list[Any]) -> jax.Array:
        query, key, value = arrays
        scores = jnp.matmul(query, key.mT, precision="highest") * form.scale
        scores = form.cap * jnp.tanh(scores / form.cap) if form.cap else scores
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        return jnp.matmul(weights, value, precision="highest")

    count = heads.query.shape[2]
    by_head = [jnp.moveaxis(x.repeat(count // x.shape[2], 2), 2, 0) for x in heads[:3]]
    return jnp.moveaxis(jax.lax.map(one_head, by_head), 0, 2)
