"""Splash attention, which is JAX's own kernel for a TPU."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made, Run, backward_of, forward_of
from jaxckpt._rewrites.kernels.offsets import without_offset

_LANES = 128
_NO_SEGMENT = np.iinfo(np.int32).min


@dataclasses.dataclass(frozen=True)
class Splash(Kernel):
    block: int  # The most queries or keys in one block.

    title = "splash attention"
    platform = "tpu"
    interprets: ClassVar[bool] = False

    @classmethod
    def fitted(cls, device: Any, is_present: bool, form: Form, types: Heads) -> Self | None:
        depths, dtype = (types.query.shape[-1], types.value.shape[-1]), types.query.dtype
        has_blocks = all(length % _LANES == 0 for length in types.lengths)
        has_depths = all(depth % 64 == 0 and depth <= 256 for depth in depths)
        if not (has_blocks and has_depths and dtype in (jnp.bfloat16, jnp.float32)):
            return None
        # Blocks of 1024 fill a v5e's VMEM at 256 bytes a row, and narrow bands want smaller ones.
        row_bytes = max(*depths, _LANES) * dtype.itemsize
        most = min(2**18 // row_bytes, max(form.behind + form.ahead, _LANES))
        return cls(2 ** int(math.log2(most)))

    def forward(self, form: Form, heads: Heads) -> Made:
        result, log_totals = forward_of(self._run(form, heads), *_grouped_arrays(heads))
        rows, queries, count, _ = heads.query.shape
        return Made(_ungrouped(result, rows), log_totals.reshape(rows, count, queries))

    def backward(self, form: Form, heads: Heads, made: Made, cotangent: Any) -> tuple[Any, ...]:
        if heads.key.dtype.itemsize == 2:  # The chip would round moved float32 keys another way.
            scaled = heads._replace(query=_scaled(form, heads.query))
            moved, made = without_offset(self, form._replace(scale=1), scaled, made)
            heads = moved._replace(query=heads.query)
        result, cotangent = (_grouped(x, heads.key.shape[2]) for x in (made.result, cotangent))
        own = result, made.log_totals.reshape(result.shape[:-1])
        found = backward_of(self._run(form, heads), _grouped_arrays(heads), own, cotangent)
        return tuple(_ungrouped(x, len(heads.query)) for x in found)

    def _run(self, form: Form, heads: Heads) -> Run:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        shape = heads.lengths
        behind, ahead = (None if x == math.inf else int(x) for x in (form.behind, form.ahead))
        mask: splash.Mask
        if behind is not None:
            mask = splash.LocalMask(shape, (behind, ahead), offset=0)
        else:
            mask = splash.FullMask(shape) if ahead is None else splash.CausalMask(shape, ahead)
        rows, keys = (math.gcd(size, self.block) for size in shape)
        ids = _segment_ids(heads)

        def run(query: Any, key: Any, value: Any) -> jax.Array:
            kernel = splash.make_splash_mqa_single_device(
                splash.MultiHeadMask([mask] * query.shape[1]),
                block_sizes=splash.BlockSizes(rows, keys, keys, rows, keys, keys, rows, keys),
                attn_logits_soft_cap=form.cap,
                interpret=self.interprets,
            )
            scaled = _scaled(form, query)
            return jax.vmap(kernel)(scaled, key[:, 0], value[:, 0], ids and splash.SegmentIds(*ids))

        return run


def _scaled(form: Form, query: Any) -> Any:
    return (query.astype(jnp.float32) * form.scale).astype(query.dtype)


def _grouped(array: Any, key_heads: int) -> Any:
    """Rearrange `array` to `[rows * key heads, heads that share them, length, depth]`."""
    rows, length, _, depth = array.shape
    return array.swapaxes(1, 2).reshape(rows * key_heads, -1, length, depth)


def _ungrouped(array: Any, rows: int) -> Any:
    return array.reshape(rows, -1, *array.shape[2:]).swapaxes(1, 2)


def _grouped_arrays(heads: Heads) -> list[Any]:
    return [_grouped(x, heads.key.shape[2]) for x in heads[:3]]


def _segment_ids(heads: Heads) -> tuple[Any, ...] | None:
    """The queries' and keys' ids for each head of keys. Padded keys are in no query's segment."""
    if heads.key_ids is None and heads.valid_keys is None:
        return None
    queries, keys = heads.query_ids, heads.key_ids
    if keys is None:
        queries, keys = (jnp.zeros(x.shape[:2], np.int32) for x in heads[:2])
    if heads.valid_keys is not None:
        keys = jnp.where(heads.valid_keys, keys, _NO_SEGMENT)
    return tuple(x.repeat(heads.key.shape[2], 0) for x in (queries, keys))
