"""cuDNN's attention, for a GPU that is present. cuDNN takes padding as each row's length, and
packing as each document's offset, so a batch with other masks has to run in tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import _compat
from jaxckpt._rewrites.kernels.documents import Group, in_groups, starts_of
from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made, Run, backward_of, forward_of
from jaxckpt._rewrites.kernels.offsets import without_offset

_DOCUMENTS_AT_ONCE = 8  # Four need half the workspace, and a quarter more time for 16 documents.
# Each group of documents costs some sweeps over whole rows, so beyond these, tiles are faster.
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

    def slots(self, is_packed: bool) -> int:
        return _DOCUMENTS_AT_ONCE if is_packed else 1

    def runs_on(self, device: Any) -> bool:
        return device in jax.devices()

    def takes_batch(self, heads: Heads) -> jax.Array | None:
        ids, valid = heads.key_ids, heads.valid_keys
        if ids is None:  # Padding must come last.
            return None if valid is None else (valid[:, :-1] >= valid[:, 1:]).all()
        starts = starts_of(ids)
        count, distinct = starts.sum(1), starts_of(jnp.sort(ids)).sum(1)
        is_packed = ((count == distinct) & (count <= _most_documents(ids))).all()
        # Padding must be whole documents. Their queries see no key: `empty_rows.py` mends those.
        return is_packed if valid is None else is_packed & (starts >= starts_of(valid)).all()

    def forward(self, form: Form, heads: Heads) -> Made:
        queries, heads = heads.lengths[0], _of_even_lengths(form, heads)

        def of_group(group: Group) -> tuple[Any, ...]:
            result, log_totals = forward_of(_run(form, heads, group), *heads[:3])
            return result, group.by_token(log_totals)

        if heads.key_ids is None:
            result, log_totals = forward_of(_run(form, heads), *heads[:3])
        else:
            *shape, _ = heads.query.shape
            result = jnp.zeros_like(heads.query, shape=(*shape, heads.value.shape[-1]))
            blank = result, jnp.zeros(shape, np.float32)
            result, by_token = in_groups(of_group, heads.key_ids, _DOCUMENTS_AT_ONCE, blank)
            log_totals = by_token.mT
        return Made(result[:, :queries], log_totals[..., :queries])

    def backward(self, form: Form, heads: Heads, made: Made, cotangent: Any) -> tuple[Any, ...]:
        heads, made = without_offset(self, form, heads, made)
        (queries, keys), heads = heads.lengths, _of_even_lengths(form, heads)
        result, by_token, cotangent = map(_even, (made.result, made.log_totals.mT, cotangent))

        def of_group(group: Group) -> tuple[Any, ...]:
            own = result, group.by_document(by_token)
            return backward_of(_run(form, heads, group), heads[:3], own, cotangent)

        if heads.key_ids is None:
            found = backward_of(_run(form, heads), heads[:3], (result, by_token.mT), cotangent)
        else:
            blank = tuple(map(jnp.zeros_like, heads[:3]))
            found = in_groups(of_group, heads.key_ids, _DOCUMENTS_AT_ONCE, blank)
        return tuple(x[:, :length] for x, length in zip(found, (queries, keys, keys), strict=True))


def _even(array: Any) -> Any:
    return jnp.pad(array, [(0, 0), (0, array.shape[1] % 2), *[(0, 0)] * (array.ndim - 2)])


def _of_even_lengths(form: Form, heads: Heads) -> Heads:
    """JAX refuses the gradient of an odd length, so such a row gets a token that no other sees."""
    ids, valid = heads.key_ids, heads.valid_keys
    if heads.lengths[1] % 2:
        if ids is not None:
            ids = jnp.concatenate([ids, ~ids[:, -1:]], 1)
        elif valid is not None or form.ahead > 0:
            valid = _even(jnp.ones(heads.key.shape[:2], bool) if valid is None else valid)
    return heads._replace(key_ids=ids, valid_keys=valid).with_arrays(*map(_even, heads[:3]))


def _run(form: Form, heads: Heads, group: Group | None = None) -> Run:
    attend, masks = _compat.cudnn_attention()
    options: dict[str, Any] = {}
    if group is not None:
        lengths, offsets = group.lengths, group.offsets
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
