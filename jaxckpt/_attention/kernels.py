"""JAX's fused kernels for attention: splash on a TPU, and cuDNN's on a GPU.

Each is called on `Heads`: any number of groups, whose query heads share one head of keys.
"""

import abc
import dataclasses
import functools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._attention.standard import Standard
from jaxckpt._common import error_text
from jaxckpt._common.trees import flatten
from jaxckpt._ir.faults import PlannerWarning
from jaxckpt._ir.opened import opened_graph

_LANES = 128
_TRIAL_LENGTH, _TRIAL_WINDOW, _TOLERANCE = 512, 200, 0.03


class Heads(NamedTuple):
    query: Any  # [groups, heads, queries, depth]
    key: Any  # [groups, keys, depth]
    value: Any
    ids: tuple[Any, Any] | None = None  # [groups, queries] and [groups, keys]. Equal ones attend.


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    platform: str  # As `lax.platform_dependent` names it.

    title: ClassVar[str]
    needs_device: ClassVar[bool]  # It cannot be compiled for one that is absent.

    @abc.abstractmethod
    def takes(self, standard: Standard, query: Any, key: Any, value: Any) -> bool:
        """For these types, whose last two dimensions are a length and a depth."""

    @abc.abstractmethod
    def run(self, standard: Standard, heads: Heads) -> jax.Array:
        """Its result, in the kernel's own layout. Its derivative must keep that, and each row's
        log-sum-exp, and nothing else that the kernel makes."""

    def is_present(self) -> bool:
        """Whether JAX's own devices are the ones that it runs on."""
        return jax.default_backend() == self.platform.replace("cuda", "gpu")

    def swapped(self, result: Any) -> Any:
        """From its own layout to that of the queries, or back."""
        return result


@dataclasses.dataclass(frozen=True)
class Splash(Kernel):
    interpret: bool = False

    title = "splash attention"
    needs_device = False

    def takes(self, standard: Standard, query: Any, key: Any, value: Any) -> bool:
        has_blocks = query.shape[-2] % _LANES == key.shape[-2] % _LANES == 0
        has_depths = all(x.shape[-1] % 64 == 0 and x.shape[-1] <= 256 for x in (query, value))
        return has_blocks and has_depths and query.dtype in (jnp.bfloat16, jnp.float32)

    def run(self, standard: Standard, heads: Heads) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        query, key, value, ids = heads
        shape = query.shape[-2], key.shape[-2]
        behind, ahead = (
            None if x == math.inf else int(x) for x in (standard.behind, standard.ahead)
        )
        mask: splash.Mask
        if behind is not None:
            mask = splash.LocalMask(shape, (behind, ahead), offset=0)
        else:
            mask = splash.FullMask(shape) if ahead is None else splash.CausalMask(shape, ahead)
        # Blocks of 1024 fill a v5e's VMEM at 256 bytes a row, and narrow bands want smaller ones.
        row_bytes = max(query.shape[-1], value.shape[-1], _LANES) * query.dtype.itemsize
        most = min(2**18 // row_bytes, max(standard.behind + standard.ahead, _LANES))
        rows, keys = (math.gcd(size, 2 ** int(math.log2(most))) for size in shape)
        kernel = splash.make_splash_mqa_single_device(
            splash.MultiHeadMask([mask] * query.shape[1]),
            block_sizes=splash.BlockSizes(rows, keys, keys, rows, keys, keys, rows, keys),
            attn_logits_soft_cap=standard.cap,
            interpret=self.interpret,
        )
        scaled = (query.astype(jnp.float32) * standard.scale).astype(query.dtype)
        return jax.vmap(kernel)(scaled, key, value, ids and splash.SegmentIds(*ids))


@dataclasses.dataclass(frozen=True)
class Cudnn(Kernel):
    title = "cuDNN"
    needs_device = True

    def takes(self, standard: Standard, query: Any, key: Any, value: Any) -> bool:
        is_causal = standard.ahead == 0 and query.shape[-2] == key.shape[-2]
        has_mask = is_causal or standard.ahead == standard.behind == math.inf
        depth = query.shape[-1]
        return (
            has_mask
            and not (standard.cap or standard.depends_on_data)
            and query.dtype in (jnp.bfloat16, jnp.float16)
            and depth == value.shape[-1]
            and depth <= 128
            and depth % 8 == query.shape[-2] % 2 == key.shape[-2] % 2 == 0
        )

    def run(self, standard: Standard, heads: Heads) -> jax.Array:
        return jax.nn.dot_product_attention(
            self.swapped(heads.query),
            heads.key[:, :, None],
            heads.value[:, :, None],
            scale=standard.scale,
            is_causal=standard.ahead == 0,
            local_window_size=None if standard.behind == math.inf else (int(standard.behind), 0),
            implementation="cudnn",
        )

    def swapped(self, result: Any) -> Any:
        return result.swapaxes(1, 2)


KERNELS: dict[str, Kernel] = {"splash": Splash("tpu"), "cudnn": Cudnn("cuda")}
BY_PLATFORM = {"tpu": "splash", "gpu": "cudnn"}


def _with_residuals(kernel: Kernel, standard: Standard, heads: Heads) -> tuple[Any, Any]:
    def run(query: Any, key: Any, value: Any) -> jax.Array:
        return kernel.run(standard, Heads(query, key, value, heads.ids))

    return jax.vjp(run, *heads[:3])


def _own_residuals(kernel: Kernel, standard: Standard, heads: Heads) -> tuple[int, int]:
    """Where among the residuals its result is, and the rows' log-sum-exp."""
    closed, (result, residuals) = jax.make_jaxpr(
        lambda heads: _with_residuals(kernel, standard, heads), return_shape=True
    )(heads)
    # Only the result is made of the values, without being them. Likewise the log-sum-exp and keys.
    leaves, sources = jax.tree.leaves(residuals), _sources(closed)[1:]
    (own,) = (at for at, found in enumerate(sources) if {0, 1, 2} <= found and leaves[at].ndim == 4)
    (rows,) = (at for at, found in enumerate(sources) if {0, 1} <= found and at != own)
    assert leaves[own].shape == result.shape and leaves[rows].shape == heads.query.shape[:-1]
    return own, rows


def _sources(closed: Any) -> list[set[int]]:
    """For each output of a jaxpr, the inputs that it is computed from."""
    graph = opened_graph(closed)
    sources = {value: {at} for at, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        read = set[int]().union(*(sources.get(value, ()) for value in node.inputs))
        sources.update(dict.fromkeys(node.outputs, read))
    return [sources.get(value, set()) for value in graph.outputs]


def forward(kernel: Kernel, standard: Standard, heads: Heads) -> tuple[Any, Any]:
    """The result and each row's log-sum-exp, in the layout of the queries."""
    result, pull_back = _with_residuals(kernel, standard, heads)
    _, rows = _own_residuals(kernel, standard, heads)
    return kernel.swapped(result), jax.tree.leaves(pull_back)[rows]


def backward(
    kernel: Kernel, standard: Standard, heads: Heads, made: tuple[Any, Any], cotangent: Any
) -> tuple[Any, ...]:
    """The kernel's own derivative, with what `forward` has `made` in place of a second run."""
    leaves, tree = flatten(_with_residuals(kernel, standard, heads)[1])
    own, rows = _own_residuals(kernel, standard, heads)
    leaves[own], leaves[rows] = kernel.swapped(made[0]), made[1]
    return tree.unflatten(leaves)(kernel.swapped(cotangent))


def is_trusted(kernel: Kernel, standard: Standard, query: Any, value: Any) -> bool:
    """Whether it agrees with plain attention on a small input of this kind. It is run once."""
    band = standard.behind, standard.ahead
    behind, ahead = (min(abs(x), _TRIAL_WINDOW) if x < math.inf else x for x in band)
    kind = Standard(standard.scale, standard.cap, behind, ahead)
    depths = query.shape[-1], value.shape[-1]
    return _passes_trial(kernel, kind, standard.depends_on_data, query.dtype, depths)


@functools.cache
def _passes_trial(
    kernel: Kernel, standard: Standard, has_ids: bool, dtype: Any, depths: tuple[int, int]
) -> bool:
    try:
        with ThreadPoolExecutor(1) as thread:  # There, no trace and no mesh is active.
            error = thread.submit(_trial_error, kernel, standard, has_ids, dtype, depths).result()
        problem = "" if error <= _TOLERANCE else f"differs from plain attention by {error:.2g}"
    except Exception as failure:
        problem = f"does not run here ({error_text.first_line(failure)})"
    if problem:
        warnings.warn(
            f"jaxckpt: {kernel.title} {problem}, so attention runs in tiles instead. Results are "
            "unaffected. To silence this, set enable_fused_attention=False.",
            PlannerWarning,
            stacklevel=2,
        )
    return not problem


def _trial_error(
    kernel: Kernel, standard: Standard, has_ids: bool, dtype: Any, depths: tuple[int, int]
) -> float:
    random, length = np.random.default_rng(0), _TRIAL_LENGTH
    size = (standard.scale * math.sqrt(depths[0])) ** -0.5  # So that scores are near 1.
    query, key, value, cotangent = (
        jnp.asarray(random.normal(size=(2, *heads, length, depth)) * factor, dtype)
        for heads, depth, factor in [
            ((2,), depths[0], size),
            ((), depths[0], size),
            ((), depths[1], 1),
            ((2,), depths[1], 1),
        ]
    )
    ids = np.arange(length, dtype=np.int32) // (_TRIAL_WINDOW if has_ids else length)
    offsets = np.arange(length)[:, None] - np.arange(length)
    visible = (-standard.ahead <= offsets) & (offsets <= standard.behind) & (ids[:, None] == ids)

    def plain(query: Any, key: Any, value: Any) -> jax.Array:
        scores = jnp.einsum("ghqd,gkd->ghqk", query, key, precision="highest") * standard.scale
        scores = standard.cap * jnp.tanh(scores / standard.cap) if standard.cap else scores
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return jnp.einsum("ghqk,gkd->ghqd", weights, value, precision="highest")

    @jax.jit
    def errors(heads: Heads, cotangent: Any) -> jax.Array:
        made = forward(kernel, standard, heads)
        found = made[0], *backward(kernel, standard, heads, made, cotangent)
        result, pull_back = jax.vjp(plain, *(x.astype(jnp.float32) for x in heads[:3]))
        pairs = zip(found, (result, *pull_back(cotangent.astype(jnp.float32))), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()

    both = (np.stack([ids, ids]),) * 2 if has_ids else None
    return float(errors(Heads(query, key, value, both), cotangent))
