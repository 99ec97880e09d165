"""The GPU's ways to run attention, on the CPU. Only a kernel's innermost call is replaced, by plain
JAX that does what the kernel's documentation says. So the conversion of each mask really runs."""

import contextlib
import dataclasses
import enum
import types
from unittest import mock

import jax
import jax.numpy as jnp

from jaxckpt import _compat
from jaxckpt._rewrites.kernels import choice
from jaxckpt._rewrites.kernels.cudnn import Cudnn
from jaxckpt._rewrites.kernels.kernel import Made
from jaxckpt._rewrites.kernels.mosaic import Mosaic
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import Target
from jaxckpt._variants import attention

HOPPER = types.SimpleNamespace(platform="gpu", compute_capability="9.0")


def _repeated(array, query):
    return array.astype("float32").repeat(query.shape[2] // array.shape[2], 2)


def _scores(query, key, visible, modify):
    scores = jnp.einsum("bqhd,bkhd->bhqk", query.astype("float32"), _repeated(key, query))
    return jnp.where(visible[:, None], modify(scores), -jnp.inf)


def flash_forward(query, key, value, visible, modify):
    """A query that sees no key gets nonsense, which nothing may use."""
    scores = _scores(query, key, visible, modify)
    log_totals = jax.nn.logsumexp(scores, -1)
    weights = jnp.where(visible[:, None], jnp.exp(scores - log_totals[..., None]), 0)
    result = jnp.einsum("bhqk,bkhd->bqhd", weights, _repeated(value, query))
    return Made(
        jnp.where(visible.any(-1)[..., None, None], result, 77).astype(query.dtype), log_totals
    )


def flash_backward(query, key, value, visible, modify, made, given):
    """From what the forward pass has `made`, as a real kernel's is."""
    scores, to_query_and_key = jax.vjp(lambda q, k: _scores(q, k, visible, modify), query, key)
    weights = jnp.where(visible[:, None], jnp.exp(scores - made.log_totals[..., None]), 0)
    values, to_value = jax.vjp(lambda x: _repeated(x, query), value)
    given = given.astype("float32")
    mean = (given * made.result).sum(-1).mT[..., None]
    of_scores = weights * (jnp.einsum("bqhd,bkhd->bhqk", given, values) - mean)
    return *to_query_and_key(of_scores), *to_value(jnp.einsum("bhqk,bqhd->bkhd", weights, given))


@dataclasses.dataclass(frozen=True)
class MosaicStandIn(Mosaic):
    platform = "cpu"

    @classmethod
    def fitted(cls, device, is_present, form, types):
        return cls(device, value_parts=1 + types.value.shape[-1] % 2)

    def flaw_when_absent(self):
        return ""

    def _mask(self, form, mask, query, key):
        i, j = jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])
        visible = ((i >= j) | (not mask.is_causal))[None]
        visible &= True if mask.first is None else j >= mask.first[..., None]
        visible &= True if mask.stop is None else j < mask.stop[..., None]
        visible &= True if mask.valid_keys is None else mask.valid_keys[:, None]

        def modify(x):
            return form.cap * jnp.tanh(x * form.scale / form.cap) if form.cap else x * form.scale

        return visible, modify

    def call_forward(self, form, mask, *arrays):
        return flash_forward(*arrays, *self._mask(form, mask, *arrays[:2]))

    def call_backward(self, form, mask, arrays, made, cotangent):
        return flash_backward(*arrays, *self._mask(form, mask, *arrays[:2]), made, cotangent)


Masks = enum.Enum("Masks", "NO_MASK PADDING CAUSAL PADDING_CAUSAL")


def _cudnn(query, key, value, *, scale, mask_type, score_mod=lambda x: x, **given):
    """With offsets, each document of the batch has a row of statistics, from its own start on."""
    i, j = jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])
    visible = ((i >= j) | ("CAUSAL" not in mask_type.name))[None]
    visible &= i - j < given.get("sliding_window_length", len(i))
    assert len(i) % 2 == len(j) % 2 == 0
    assert ("PADDING" in mask_type.name) == ("kv_seqlen" in given)
    if (offsets := given.get("q_offsets")) is not None:
        starts, lengths = offsets[:, :-1, None], given["q_seqlen"][..., None]
        within = (starts <= j) & (j < starts + lengths)  # By row, document and token.
        visible &= (within[..., None] & within[:, :, None]).any(1)
        number = (lengths >= 0).cumsum().reshape(lengths.shape) - 1
        number = jnp.where(within.any(1), (within * number).sum(1), lengths.size)
        places = number, (within * (j - starts)).sum(1)
    elif "kv_seqlen" in given:
        visible &= (i < given["q_seqlen"][:, None, None]) & (j < given["kv_seqlen"][:, None, None])

    def modify(scores):
        return score_mod(scale * scores)

    def forward(arrays, visible, places):
        result, log_totals = flash_forward(*arrays, visible, modify)
        log_totals = jnp.maximum(log_totals, -1e30)
        if places:
            shape = len(query) * (offsets.shape[1] - 1), *log_totals.shape[1:]
            log_totals = jnp.full(shape, jnp.nan).at[places[0], :, places[1]].set(log_totals.mT)
        return result, (arrays, visible, places, result, log_totals)

    def backward(kept, given):
        arrays, visible, places, result, log_totals = kept
        log_totals = log_totals[places[0], :, places[1]].mT if places else log_totals
        found = flash_backward(*arrays, visible, modify, Made(result, log_totals), given)
        if places:  # Nothing is written for a token that is in no document.
            found = tuple(jnp.where(visible.any(1)[..., None, None], x, jnp.nan) for x in found)
        return found, None, None

    kernel = jax.custom_vjp(lambda *args: forward(*args)[0])
    kernel.defvjp(forward, backward)
    return kernel((query, key, value), visible, None if offsets is None else places)


@dataclasses.dataclass(frozen=True)
class CudnnStandIn(Cudnn):
    platform = "cpu"

    @classmethod
    def fitted(cls, device, is_present, form, types):
        """For any dtype and depth."""
        narrow = (jax.ShapeDtypeStruct((*x.shape[:-1], 8), "bfloat16") for x in types[:3])
        return super().fitted(HOPPER, True, form, types.with_arrays(*narrow))


@contextlib.contextmanager
def standing_in(way, is_present=False):
    """Attention is rewritten as for an H100, unless `way` is empty."""
    target = Target("gpu-h100", HARDWARE["gpu-h100"], tuple(jax.devices()), is_present)
    cudnn = {
        "cudnn_attention": lambda: (_cudnn, Masks),
        "CUDNN_MODIFIES_SCORES": True,
        "CUDNN_PACKS_SHARED_KEYS": True,
    }
    find = (lambda name: target) if way else attention.find_target
    with (
        mock.patch.dict(choice.KERNELS, mosaic=MosaicStandIn, cudnn=CudnnStandIn),
        mock.patch.multiple(_compat, **cudnn),
        mock.patch.object(attention, "find_target", find),
    ):
        yield
