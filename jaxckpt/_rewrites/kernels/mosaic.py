"""Tokamax's Mosaic kernel, for GPUs from Ampere on, whether present or absent.

The kernel takes a range of keys for each query, and a vector of valid keys. Unless segment ids are
known to be sorted, the keys are sorted by id, so that every batch runs with no branch and no loop.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import _compat
from jaxckpt._common.eager import in_new_thread
from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made
from jaxckpt._rewrites.kernels.offsets import without_offset
from jaxckpt._rewrites.kernels.ranges import inverse, key_ranges, taken
from jaxckpt._targets.absent import absent_devices

_BLOCK = 128
# Tokamax's own block sizes assume an A100's shared memory. An L4 or an RTX card has 99 KiB.
_AMPLE_SHARED_BYTES = 162 * 1024
_DEEPEST_IN_LITTLE_MEMORY = 384  # A key's depth and a value's, together, in the backward pass.


class RangeMask(NamedTuple):
    """A mask in the form that the kernel takes. An array that is None hides nothing."""

    is_causal: bool
    first: Any  # [rows, queries], as in `Ranges`.
    stop: Any
    valid_keys: Any  # [rows, keys]


@dataclasses.dataclass(frozen=True)
class Mosaic(Kernel):
    device: Any
    blocks: tuple[Any, Any] = (None, None)  # Tokamax's forward and backward configurations.
    value_parts: int = 1  # In how many parts the backward pass takes the values' depth.

    title = "Tokamax's Mosaic kernel"
    platform = "cuda"
    takes_positions = True
    backward_slowdown = 1.15  # The backward pass also visits a packed row's earlier documents.

    @classmethod
    def fitted(cls, device: Any, is_present: bool, form: Form, types: Heads) -> Self | None:
        depths = types.query.shape[-1], types.value.shape[-1]
        if not (
            8 <= _capability(device) < 11
            and types.query.dtype in (jnp.bfloat16, jnp.float16)
            and max(depths) <= 256
            and importlib.util.find_spec("tokamax")
        ):
            return None
        if device.shared_memory_per_block_optin >= _AMPLE_SHARED_BYTES:
            return cls(device, _tokamax_blocks(device, form, types))
        parts = 1 if sum(depths) <= _DEEPEST_IN_LITTLE_MEMORY else 2
        return cls(device, _small_blocks(sum(depths)), parts)

    def runs_on(self, device: Any) -> bool:
        """Whether `device` is the kernel's kind of card, or no GPU, as in an export from a CPU."""
        return device.platform != "gpu" or device.device_kind == self.device.device_kind

    def flaw_when_absent(self) -> str:
        first = _first_card(self.device)
        own, its = _capability(self.device), _capability(first)
        if own == its or own < min(its, 9):
            return ""
        return f"needs a new process for this card, as this one compiles it for {first.device_kind}"

    def lowering(self) -> contextlib.AbstractContextManager[Any]:
        return _as_tokamax_needs(self.device)

    def forward(self, form: Form, heads: Heads) -> Made:
        mask, queries, keys = _sorted_mask(form, heads)
        arrays = map(taken, heads[:3], (queries, keys, keys))
        result, log_totals = self.call_forward(form, mask, *arrays)
        back = inverse(queries)
        return Made(taken(result, back), taken(log_totals.mT, back).mT)

    def backward(self, form: Form, heads: Heads, made: Made, cotangent: Any) -> tuple[Any, ...]:
        heads, made = without_offset(self, form, heads, made)
        mask, queries, keys = _sorted_mask(form, heads)
        like_queries = heads.query, made.result, made.log_totals.mT, cotangent
        by_query = [taken(x, queries) for x in like_queries]
        by_key = [taken(x, keys) for x in (heads.key, heads.value)]
        # Sorting the keys alone may take them far from their queries.
        is_beside = queries is keys and heads.positions is None
        chunks = _Chunks.for_band(form, *heads.lengths) if is_beside else None
        run = functools.partial(self._backward_in_parts, form)
        run = functools.partial(chunks.backward, run) if chunks else run
        found = run(mask, by_query, by_key)
        return tuple(map(taken, found, map(inverse, (queries, keys, keys))))

    def _backward_in_parts(
        self, form: Form, mask: RangeMask, by_query: list[Any], by_key: list[Any]
    ) -> tuple[Any, ...]:
        """Run the backward pass on parts of the values' depth, which score cotangents sum over."""
        (query, result, log_totals, cotangent), (key, value) = by_query, by_key
        parts = (jnp.array_split(x, self.value_parts, -1) for x in (value, result, cotangent))
        found = [
            self.call_backward(form, mask, (query, key, v), Made(own, log_totals.mT), given)
            for v, own, given in zip(*parts, strict=True)
        ]
        of_query, of_key, of_value = zip(*found, strict=True)
        totals = (sum(terms[1:], terms[0]) for terms in (of_query, of_key))
        return *totals, jnp.concatenate(of_value, -1)

    def call_forward(self, form: Form, mask: RangeMask, *arrays: Any) -> Made:
        operation = _compat.tokamax().forward(config=self.blocks[0], use_stable_softmax=True)
        result, (shift, total) = operation(*arrays, **_options(form, mask), return_residuals=True)
        return Made(result, shift + jnp.log(total))

    def call_backward(
        self, form: Form, mask: RangeMask, arrays: Any, made: Made, cotangent: Any
    ) -> tuple[Any, ...]:
        given, options = _backward_arguments(form, mask, arrays, made, cotangent)
        found = _compat.tokamax().backward(config=self.blocks[1])(*given, **options)
        return found["q"], found["k"], found["v"]


@contextlib.contextmanager
def _as_tokamax_needs(device: Any) -> Iterator[None]:
    """Make `device` the default, for Tokamax to read, and turn off the two flags that break it."""
    with jax.default_device(device), jax.enable_x64(False), jax.check_tracer_leaks(False):
        yield


def _capability(device: Any) -> float:
    return float(device.compute_capability) if device.platform == "gpu" else 0


_first_cards: list[Any] = []


def _first_card(absent: Any) -> Any:
    """The card for which this process compiled its first Mosaic kernel.

    Mosaic assembles all later kernels for that card too. That only works for kernels of the same
    compute capability, or of a lower one before Hopper. So the first kernel is compiled here: for
    the card that is present if there is one, and otherwise for a card that serves most others.
    """
    if not _first_cards:
        card = jax.devices()[0]
        if not 8 <= _capability(card) < 11:
            card = absent if _capability(absent) >= 9 else absent_devices("gpu-h100", ())[0]
        placed = jax.NamedSharding(jax.sharding.Mesh([card], "card"), jax.P())
        array = jax.ShapeDtypeStruct((1, _BLOCK, 1, 64), jnp.bfloat16, sharding=placed)
        types = Heads(array, array, array)
        kernel: Any = Mosaic.fitted(card, False, Form(), types)

        def compile_one() -> None:
            with kernel.lowering():
                lowered = jax.jit(functools.partial(kernel.forward, Form())).lower(types)
            lowered.compile({"xla_gpu_autotune_level": 0})

        in_new_thread(compile_one)
        _first_cards.append(card)
    return _first_cards[0]


def _sorted_mask(form: Form, heads: Heads) -> tuple[RangeMask, Any, Any]:
    """The mask, and the orders in which the kernel must be given the queries and the keys.

    The backward pass skips blocks only for a mask that is causal and has no `stop`. A causal mask
    stays so if the queries move with the keys.
    """
    order, first, stop = key_ranges(form, heads)
    has_ids, valid = heads.key_ids is not None, taken(heads.valid_keys, order)
    is_whole_row = heads.positions is None
    is_causal = is_whole_row and form.ahead == 0 and (form.has_same_ids or not has_ids)
    has_band = min(form.behind, form.ahead) < math.inf
    queries = order if is_whole_row and form.has_same_ids and has_band else None
    first = taken(first, queries) if has_ids or form.behind < math.inf else None
    if is_causal:
        stop = None
    elif has_ids or form.ahead < math.inf:
        stop = taken(stop, queries)
    else:  # So that padding at the end is skipped.
        stop = None if valid is None else valid.shape[1] - valid[:, ::-1].argmax(1, keepdims=True)
    return RangeMask(is_causal, first, stop, valid), queries, order


class _Chunks(NamedTuple):
    """A long row with a narrow band, as many short rows: each is a chunk of the queries, with the
    keys that they can reach. Otherwise the backward pass would visit all keys before the band."""

    size: int
    behind: int
    number: int

    @classmethod
    def for_band(cls, form: Form, queries: int, keys: int) -> Self | None:
        width = form.behind + form.ahead
        if queries != keys or not 0 <= min(form.behind, form.ahead) <= width < math.inf:
            return None
        size = _BLOCK * max(math.ceil(width / _BLOCK), 1)
        visited = keys / 2 if form.ahead == 0 else keys
        return cls(size, int(form.behind), math.ceil(keys / size)) if 3 * size < visited else None

    def backward(
        self, run: Any, mask: RangeMask, by_query: list[Any], by_key: list[Any]
    ) -> tuple[Any, ...]:
        rows, length = by_query[0].shape[:2]
        own = jnp.arange(length, dtype=np.int32)
        stop = own + 1 if mask.is_causal else mask.stop
        offsets = own // self.size * self.size - self.behind
        ends = [jnp.clip(x - offsets, 0, 2 * self.size) for x in (mask.first, stop)]
        first, stop = (self._of_queries(jnp.broadcast_to(x, (rows, length))) for x in ends)
        valid = None if mask.valid_keys is None else self._of_keys(mask.valid_keys)
        chunked, pull_back = jax.vjp(lambda xs: list(map(self._of_keys, xs)), by_key)
        mask = RangeMask(False, first, stop, valid)
        of_query, *of_keys = run(mask, list(map(self._of_queries, by_query)), chunked)
        return of_query.reshape(rows, -1, *of_query.shape[2:])[:, :length], *pull_back(of_keys)[0]

    def _padded(self, array: Any, before: int, count: int) -> Any:
        """`array`, padded by `before` and at its end, in `count` chunks along a new dimension."""
        after = count * self.size - before - array.shape[1]
        array = jnp.pad(array, [(0, 0), (before, after), *[(0, 0)] * (array.ndim - 2)])
        return array.reshape(len(array), count, self.size, *array.shape[2:])

    def _of_queries(self, array: Any) -> Any:
        return jax.lax.collapse(self._padded(array, 0, self.number), 0, 2)

    def _of_keys(self, array: Any) -> Any:
        chunks = self._padded(array, self.behind, self.number + 1)
        return jax.lax.collapse(jnp.concatenate([chunks[:, :-1], chunks[:, 1:]], 2), 0, 2)


def _options(form: Form, mask: RangeMask) -> dict[str, Any]:
    first, stop = (None if x is None else x[:, None].astype(np.int32) for x in mask[1:3])
    valid = None if mask.valid_keys is None else mask.valid_keys[:, None, None]
    return {
        "mask": _compat.tokamax().mask(valid, k_start=first, k_end=stop, is_causal=mask.is_causal),
        "precision": jax.lax.Precision.DEFAULT,
        "logits_scale": float(form.scale),
        "logits_soft_cap": form.cap and float(form.cap),
    }


def _backward_arguments(
    form: Form, mask: RangeMask, arrays: Any, made: Made, cotangent: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of Tokamax's backward pass, which needs all of the forward pass's options."""
    options = _compat.tokamax().forward().bind(*arrays, **_options(form, mask)).kwargs
    statistics = made.log_totals, jnp.ones_like(made.log_totals)
    return (statistics, made.result, cotangent, *arrays), options


def _tokamax_blocks(device: Any, form: Form, types: Heads) -> tuple[Any, Any]:
    """The blocks by Tokamax's heuristics, fixed here so that the trial and all slices agree."""
    tokamax, found = _compat.tokamax(), []

    def ask(heads: Heads) -> None:
        (mask, _, _), (query, _, value) = _sorted_mask(form, heads), heads[:3]
        result = jnp.zeros((*query.shape[:-1], value.shape[-1]), query.dtype)
        made = Made(result, jnp.zeros(query.shape[:-1], np.float32).mT)
        given, options = _backward_arguments(form, mask, heads[:3], made, result)
        forward = tokamax.forward().bind(*heads[:3], **_options(form, mask), return_residuals=True)
        backward = tokamax.backward().bind(*given, **options)
        found.extend([forward.heuristics_config, backward.heuristics_config])

    with _as_tokamax_needs(device):
        jax.eval_shape(ask, types)
    return found[0], found[1]


def _small_blocks(depth: int) -> tuple[Any, Any]:
    """Blocks for little shared memory. A stage holds 64 keys and values, of this joint `depth`."""
    tokamax, stages = _compat.tokamax(), 2 if depth <= 256 else 1
    groups = 2 if depth <= 256 else 1  # Groups of warps, each with 64 queries.
    forward = tokamax.forward_blocks(
        block_q=64 * groups, block_kv=64, num_stages=stages, num_wgs=groups, q_smem=depth > 384
    )
    backward = tokamax.backward_blocks(
        block_q_dkv=64,
        block_kv_dkv=64,
        block_q_dq=64,
        block_kv_dq=64,
        num_stages=stages,
        compute_wgs=2 if depth <= 128 else 1,
    )
    return forward, backward
