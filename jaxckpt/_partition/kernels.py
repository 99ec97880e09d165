"""Running kernels, whose code cannot be read, on a part. A kernel's rows must first be shown to be
independent: by its block specs, by its known partitioning rule, or by a trial."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import _compat
from jaxckpt._axes.split import Split
from jaxckpt._common.eager import in_new_thread
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.equations import KERNEL, equations_of, runs_once
from jaxckpt._graph.graph import Node

_CUDNN = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
_CUDNN_OFFSETS_AND_PAGES = slice(6, 10)  # These operands refer to the whole batch.
# With these `vmap_method`s, a foreign function takes further leading dimensions as a batch.
_TAKES_BATCHES = "expand_dims", "broadcast_all", "legacy_vectorized"
_MOST_TRIAL_BYTES = 2**30


class Resized(NamedTuple):
    """A mapping's `inside` that holds the node with its parameters resized for one part."""

    node: Node
    is_by_trial: bool = False

    def bind(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        return dataclasses.replace(self.node, source=node.source).bind(operands)


def of_kernel(node: Node, split: Split, may_try: bool) -> Iterator[AxisMapping]:
    if runs_once(node.eqn):
        return
    if node.name == KERNEL:
        yield from _by_block_specs(node, split)
    elif node.name in _CUDNN:
        yield from _of_cudnn(node)
    elif node.name in ("ffi_call", "pure_callback") and may_try:
        yield from _by_trial(node, split)


def _types(variables: Sequence[Any]) -> list[Any]:
    return [var.aval for var in variables]


def _by_block_specs(node: Node, split: Split) -> Iterator[AxisMapping]:
    """Map each grid axis that picks one block of each result, and one block or all of each operand.
    The kernel must not ask for its position on that axis, nor keep anything from step to step."""
    grid, kernel = node.params["grid_mapping"], node.params["jaxpr"]
    if grid.num_index_operands or not all(isinstance(size, int) for size in grid.grid):
        return
    asked = {
        eqn.params.get("axis", eqn.params.get("axis_name"))
        for eqn in equations_of(kernel)
        if eqn.primitive.name in ("program_id", "num_programs", "axis_index")
    }
    own = [axis for axis in range(len(grid.grid)) if axis not in grid.vmapped_dims]
    semantics = getattr(node.params["compiler_params"], "dimension_semantics", None) or ()
    parallel = {
        a for a, kind in zip(own, semantics, strict=False) if "parallel" in str(kind).lower()
    }
    for axis, steps in enumerate(grid.grid):
        if axis in own:
            name = (grid.grid_names or [None] * len(own))[own.index(axis)]
            if asked & {own.index(axis), name} or (grid.scratch_avals and axis not in parallel):
                continue
        found = [_dimensions_picked(block, axis, steps) for block in grid.block_mappings]
        if not split.divides(steps) or any(x is None or len(x) > 1 for x in found):
            continue
        dims = [each[0] if each else None for each in found]
        inputs, outputs = tuple(dims[: grid.num_inputs]), tuple(dims[grid.num_inputs :])
        if None in outputs:
            continue
        smaller = grid.replace(
            grid=(*grid.grid[:axis], split.narrow(steps), *grid.grid[axis + 1 :]),
            block_mappings=tuple(
                block.replace(array_aval=split.part_type(block.array_aval, dim))
                for block, dim in zip(grid.block_mappings, dims, strict=True)
            ),
        )
        results = tuple(map(split.part_type, node.params["out_avals"], outputs))
        resized = node.with_params(grid_mapping=smaller, out_avals=results)
        yield AxisMapping(inputs, outputs, Resized(resized))


def _dimensions_picked(block: Any, axis: int, steps: int) -> list[int] | None:
    """The dimensions whose block index is the grid's `axis`, or None if that has any other use."""
    jaxpr, _ = _compat.open_jaxpr(block.index_map_jaxpr)
    position = jaxpr.invars[axis]
    dims = [dim for dim, var in enumerate(jaxpr.outvars) if var is position]
    if any(var is position for eqn in jaxpr.eqns for var in eqn.invars):
        return None
    for dim in dims:
        size = {"Squeezed": 1}.get(kind := type(block.block_shape[dim]).__name__)
        size = block.block_shape[dim].block_size if kind == "Blocked" else size
        if size is None or size * steps != block.array_aval.shape[dim]:
            return None
    return dims


def _of_cudnn(node: Node) -> Iterator[AxisMapping]:
    """Map the leading dimension, as cuDNN's partitioning rule does. Dropout depends on position."""
    operands, results = _types(node.eqn.invars), _types(node.eqn.outvars)
    rows = operands[0].shape[0]
    if node.params["dropout_rate"] or any(x.size for x in operands[_CUDNN_OFFSETS_AND_PAGES]):
        return
    inputs, outputs = (
        tuple(0 if x.shape[:1] == (rows,) else None for x in side) for side in (operands, results)
    )
    has_other_operands = any(x is None and y.size for x, y in zip(inputs, operands, strict=True))
    if None not in outputs and not (has_other_operands and node.params.get("score_mod")):
        yield AxisMapping(inputs, outputs, Resized(node))


def _by_trial(node: Node, split: Split) -> Iterator[AxisMapping]:
    """Map the leading dimension, if a trial on random numbers finds its rows independent."""
    operands, results = _types(node.eqn.invars), _types(node.eqn.outvars)
    if node.params["vmap_method"] not in _TAKES_BATCHES or not operands or not operands[0].shape:
        return
    rows = operands[0].shape[0]
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in operands)
    is_small = sum(x.size * x.dtype.itemsize for x in (*operands, *results)) <= _MOST_TRIAL_BYTES
    has_rows = all(x.shape[:1] == (rows,) for x in results) and split.divides(rows)
    if not (are_floats and is_small and has_rows):
        return
    inputs = tuple(0 if x.shape[:1] == (rows,) else None for x in operands)
    smaller = tuple(split.part_type(x, 0) for x in node.params["result_avals"])
    part = node.with_params(result_avals=smaller)
    size = split.narrow(rows)
    try:
        are_independent = in_new_thread(_has_rows_apart, node, part, inputs, size)
    except Exception:  # A kernel that fails the trial in any way stays whole.
        return
    if are_independent:
        yield AxisMapping(inputs, (0,) * len(results), Resized(part, is_by_trial=True))


def _has_rows_apart(whole: Node, part: Node, dims: Sequence[int | None], size: int) -> bool:
    """Whether the first and the last `size` rows give the same results alone as in the batch."""

    def run(node: Node, arrays: list[Any]) -> list[Any]:
        types = (jax.core.ShapedArray(x.shape, x.dtype) for x in node.params["result_avals"])
        params = node.eqn.params | {"result_avals": tuple(types)}
        return jax.device_get(jax.jit(lambda *xs: node.eqn.primitive.bind(*xs, **params))(*arrays))

    def agrees(arrays: list[Any]) -> bool:
        expected = run(whole, arrays)
        for rows in (slice(size), slice(-size, None)):
            own = [x if dim is None else x[rows] for x, dim in zip(arrays, dims, strict=True)]
            pairs = zip(run(part, own), expected, strict=True)
            close = (np.allclose(a, b[rows], rtol=1e-6, atol=0, equal_nan=True) for a, b in pairs)
            if not all(close):
                return False
        return True

    def drawn(aval: Any, dim: int | None, is_wide: bool) -> np.ndarray:
        """Draw small positive numbers, which any function takes, or wide ones to show scaling."""
        if not is_wide:
            return random.uniform(0.1, 1, aval.shape).astype(aval.dtype)
        scales = 1 if dim is None else np.geomspace(1e-3, 1e3, aval.shape[0])
        return (random.normal(size=aval.shape).T * scales).T.astype(aval.dtype)

    random, pairs = np.random.default_rng(0), list(zip(_types(whole.eqn.invars), dims, strict=True))
    small, wide = ([drawn(*pair, is_wide) for pair in pairs] for is_wide in (False, True))
    is_telling = all(np.isfinite(x).all() and (x != x[0]).any() for x in run(whole, small))
    return is_telling and agrees(small) and agrees(wide)
