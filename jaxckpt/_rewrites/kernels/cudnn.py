"""cuDNN's attention, for a GPU that is present. It takes padding as each row's length, and packing
as each document's offset, so a batch with other masks has to run in tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import _compat
from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made, Run, backward_of, forward_of
from jaxckpt._rewrites.kernels.offsets import without_offset

# cuDNN keeps a whole row of statistics for each document that a row may hold.
_MOST_DOCUMENTS, _TOKENS_PER_DOCUMENT = 128, 16


@dataclasses.dataclass(frozen=True)
class Cudnn(Kernel):
    title = "cuDNN"
    platform = "cuda"

    @classmethod
    def fitted(cls, device: Any, is_present: bool, form: Form, types: Heads) -> Self | None:
        if not is_present or (capability := float(device.compute_capability)) < 8:
            return None
        (queries, keys), depth, is_hopper = types.lengths, types.query.shape[-1], capability >= 9
        is_causal = form.ahead == 0 and queries == keys
        has_band = is_causal or form.ahead == form.behind == math.inf
        has_depth = depth == types.value.shape[-1] <= (256 if is_hopper else 128) and depth % 8 == 0
        has_cap = form.cap is None or (is_hopper and _compat.CUDNN_MODIFIES_SCORES)
        has_packing = types.key_ids is None or (
            is_hopper
            and form.has_same_ids
            and types.query.size < 2**31  # cuDNN's offsets count elements, in 32 bits.
            and (_compat.CUDNN_PACKS_SHARED_KEYS or types.key.shape == types.query.shape)
        )
        is_narrow = types.query.dtype in (jnp.bfloat16, jnp.float16)
        return cls() if is_narrow and has_band and has_depth and has_cap and has_packing else None

    def runs_on(self, device: Any) -> bool:
        return device in jax.devices()

    def takes_batch(self, heads: Heads) -> jax.Array | None:
        ids, valid = heads.key_ids, heads.valid_keys
        if ids is None:  # Padding must come last.
            return None if valid is None else (valid[:, :-1] >= valid[:, 1:]).all()
        starts = _starts(ids)
        count, distinct = starts.sum(1), _starts(jnp.sort(ids)).sum(1)
        is_packed = ((count == distinct) & (count <= _most_documents(ids))).all()
        # Padding must be whole documents, whose queries then see no key and are mended.
        return is_packed if valid is None else is_packed & (starts >= _starts(valid)).all()

    def forward(self, form: Form, heads: Heads) -> Made:
        result, log_totals = forward_of(_run(form, heads), *heads[:3])
        if heads.key_ids is not None:
            document, position = _places(heads.key_ids)
            log_totals = log_totals[document, :, position].mT
        return Made(result, log_totals)

    def backward(self, form: Form, heads: Heads, made: Made, cotangent: Any) -> tuple[Any, ...]:
        heads, (result, log_totals) = without_offset(self, form, heads, made)
        if (ids := heads.key_ids) is not None:
            shape = len(ids) * _most_documents(ids), *log_totals.shape[1:]
            document, position = _places(ids)
            log_totals = jnp.zeros(shape, np.float32).at[document, :, position].set(log_totals.mT)
        return backward_of(_run(form, heads), heads[:3], (result, log_totals), cotangent)


def _run(form: Form, heads: Heads) -> Run:
    attend, masks = _compat.cudnn_attention()
    options: dict[str, Any] = {}
    if heads.key_ids is not None:
        lengths, offsets = _documents(heads.key_ids)
        options.update(q_seqlen=lengths, kv_seqlen=lengths, q_offsets=offsets, kv_offsets=offsets)
    elif heads.valid_keys is not None:
        lengths = heads.valid_keys.sum(1, np.int32).clip(1)  # A row of padding alone is mended.
        options.update(q_seqlen=jnp.full_like(lengths, heads.lengths[0]), kv_seqlen=lengths)
    if form.ahead == 0:
        options["mask_type"] = masks.PADDING_CAUSAL if options else masks.CAUSAL
    else:
        options["mask_type"] = masks.PADDING if options else masks.NO_MASK
    if form.behind < math.inf:
        options["sliding_window_length"] = int(form.behind) + 1
    if form.cap is not None:
        options["score_mod"] = _soft_cap(form.cap)
    return functools.partial(attend, scale=form.scale, **options)


@functools.cache
def _soft_cap(cap: float) -> Callable[[Any], Any]:
    def soft_cap(scores: Any) -> Any:
        return cap * jnp.tanh(scores / cap)

    return soft_cap


def _most_documents(ids: Any) -> int:
    return min(max(ids.shape[1] // _TOKENS_PER_DOCUMENT, 2), _MOST_DOCUMENTS)


def _starts(ids: Any) -> jax.Array:
    """Whether each token is the first of a run of equal ids."""
    return jnp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def _documents(ids: Any) -> tuple[jax.Array, jax.Array]:
    """The lengths and the offsets of each row's documents, with -1 after the last."""
    length = ids.shape[1]
    find = functools.partial(jnp.flatnonzero, size=_most_documents(ids) + 1, fill_value=length)
    offsets = jax.vmap(find)(_starts(ids)).astype(np.int32)
    is_used = offsets < length
    return jnp.where(is_used[:, :-1], jnp.diff(offsets), -1), jnp.where(is_used, offsets, -1)


def _places(ids: Any) -> tuple[jax.Array, jax.Array]:
    """For each token, its document's number in the whole batch, and its position within it."""
    starts, positions = _starts(ids), jnp.arange(ids.shape[1])
    first = jax.lax.cummax(jnp.where(starts, positions, 0), 1)
    return starts.cumsum().reshape(ids.shape) - 1, positions - first
