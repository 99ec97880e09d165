"""Deciding how an attention that was recognized will run: by which kernel, or in which tiles."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._graph.graph import Graph
from jaxckpt._rewrites.attention.formulas import CAST
from jaxckpt._rewrites.attention.fused import HeadsLayout, takes_every_batch
from jaxckpt._rewrites.attention.layouts import new_layout, size_of
from jaxckpt._rewrites.attention.masks import Operands, Scope
from jaxckpt._rewrites.attention.matching import Match
from jaxckpt._rewrites.attention.reach import reach_of_band, reach_of_constants
from jaxckpt._rewrites.attention.spec import Spec
from jaxckpt._rewrites.attention.standard import Standard, standard_form
from jaxckpt._rewrites.attention.tiling import Reach
from jaxckpt._rewrites.attention.work import Sizing
from jaxckpt._rewrites.kernels.choice import Kernels, chosen_kernel
from jaxckpt._targets.target import Target

_LEAST_TILE, _TILES_PER_SIDE = 128, 8  # With eight, a causal mask leaves 9/16 of the work.
_FEW_SCORES = 2**22
_SCORES_PER_LAUNCH_BYTE = 4  # Makes a GPU's tiles large enough that launches cost little.
_COARSE = (None, (jax.lax.Precision.DEFAULT,) * 2)


class Method(NamedTuple):
    target: Target
    scores_per_tile: int  # At most, over all heads and rows of the batch.
    kernels: Sequence[str] = ()  # By name. Each runs wherever it takes the shapes and the mask.
    short: bool = False  # Whether attention over short rows is rewritten too.


def suits_kernels(graph: Graph, match: Match) -> bool:
    """Whether an attention is of the kind that fused kernels take. Only the program decides, so
    that the graph is the same whichever kernels a machine has."""
    dtype = graph.avals[match.value.value].dtype
    are_narrow = all(_fits_exactly(graph, x.value, dtype) for x in (match.query, match.key))
    return dtype.itemsize == 2 and are_narrow and standard_form(match) is not None


def _fits_exactly(graph: Graph, value: int, dtype: Any) -> bool:
    """Whether `value` has `dtype`, or was widened from bfloat16 and scaled by a power of two."""
    if (aval := graph.avals[value]).dtype != jnp.float32 or dtype != jnp.bfloat16:
        return bool(aval.dtype == dtype)
    formula = Operands().formula(Scope(graph), value, new_layout(aval.shape))
    while formula.name in ("mul", "div") and math.frexp(formula.args[1].number() or 0)[0] == 0.5:
        formula = formula.args[0]
    return formula.name == CAST and formula.args[0].dtype == dtype


def spec_for(graph: Graph, match: Match, method: Method, arrays: Sequence[Any]) -> Spec:
    """Decide how `match` runs on `arrays`, which are in the layout of `Spec`."""
    products = graph.nodes[min(match.nodes)], graph.nodes[max(match.nodes)]
    dtypes = [graph.avals[node.outputs[0]].dtype for node in products]
    wide = jnp.dtype(jnp.float64 if jnp.float64 in (*dtypes, match.scores.dtype) else jnp.float32)
    precisions = products[0].params["precision"], products[1].params["precision"]
    platform, standard = method.target.hardware.platform, standard_form(match)
    # At the default precision, an accelerator rounds the operands of a float32 matmul.
    is_exact = platform == "cpu" or precisions[1] == (jax.lax.Precision.HIGHEST,) * 2
    mixed = dtypes[1], arrays[2].dtype, *(part.dtype for part in match.weights.on_input())
    # Except on a GPU, the compiler may keep 16-bit scores in float32 throughout, so tiles do too.
    keeps_wide = platform != "gpu" and dtypes[0].itemsize == 2
    spec = Spec(
        scores=match.scores.widened(wide) if keeps_wide else match.scores,
        weights=match.weights,
        precisions=precisions,
        dtype=dtypes[1],
        wide=wide,
        rounds=not is_exact or any(dtype != wide for dtype in mixed),
        sizing=_sizing(method, *arrays[:2]),
        reach=_static_reach(match, standard, wide) if platform == "gpu" else None,
        standard=standard,
        kernels=Kernels(tuple(method.kernels), method.target.devices[0], method.target.present),
    )
    return with_kernel(spec, arrays) if _suits_a_kernel(spec, *arrays[:3]) else spec


def with_kernel(spec: Spec, arrays: Sequence[Any]) -> Spec:
    """`spec` with the best of its kernels for these `arrays`, if one takes them."""
    assert spec.standard
    types = jax.eval_shape(lambda *arrays: HeadsLayout(spec, *arrays).heads, *arrays)
    if (kernel := chosen_kernel(spec.kernels, spec.standard.form, types)) is None:
        return spec
    spec = dataclasses.replace(spec, kernel=kernel)
    return dataclasses.replace(spec, falls_back=not takes_every_batch(spec, *arrays))


def _sizing(method: Method, query: Any, key: Any) -> Sizing:
    hardware, keys = method.target.hardware, key.shape[-2]
    if hardware.platform == "gpu":
        launch_bytes = hardware.launch_seconds("") * hardware.bytes_per_second
        least = max(int(_SCORES_PER_LAUNCH_BYTE * launch_bytes), _FEW_SCORES)
        return Sizing(0, least, method.scores_per_tile, launch_bytes)
    # A tile much larger than the queries would be all that fills the memory.
    scores = min(method.scores_per_tile, max(query.size, _FEW_SCORES))
    side = min(math.sqrt(scores / math.prod(query.shape[:-2])), keys / _TILES_PER_SIDE)
    return Sizing(max(2 ** int(math.log2(max(side, 1))), min(_LEAST_TILE, keys // 4)))


def _static_reach(match: Match, standard: Standard | None, wide: Any) -> Reach | None:
    lengths = size_of(match.queries), size_of(match.keys)
    if standard and not standard.has_padding and standard.form.outweighed == math.inf:
        has_rows = standard.form.leaves_no_row_out(*lengths, has_ids=bool(standard.segments))
        return reach_of_band(standard.form, *lengths) if has_rows else None
    known = [operand.known() for operand in match.operands]
    if not known or any(array is None for array in known):
        return None
    operands = [
        match.refinement.arranged(array, operand.layout, match.scores_layout, np)
        for array, operand in zip(known, match.operands, strict=True)
    ]
    return reach_of_constants(match.scores, wide, *lengths, operands)


def _suits_a_kernel(spec: Spec, query: Any, key: Any, value: Any) -> bool:
    if not spec.kernels.names or spec.standard is None:
        return False
    is_precise = query.dtype.itemsize > 2 and any(x not in _COARSE for x in spec.precisions)
    if is_precise or spec.wide != jnp.float32 or not query.dtype == key.dtype == value.dtype:
        return False
    return spec.standard.form.leaves_no_row_out(query.shape[-2], key.shape[-2])
