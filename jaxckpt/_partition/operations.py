"""How one operation with no program of its own runs on a part, or on a term of a sum."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.graph_axes import (
    MAY_SUM_NARROW_TERMS,
    mappings_by_rule,
    most_slices,
    operation_of,
    with_ints,
)
from jaxckpt._axes.pieces import SlicedAxis, bind_piece, depends_on_position, draw_part
from jaxckpt._axes.sliced_graph import bind_slice
from jaxckpt._axes.split import Split
from jaxckpt._axes.window import Window
from jaxckpt._common.dtypes import in_sum_dtype, is_coarse, is_inexact, is_narrow, sum_dtype
from jaxckpt._graph.axis_rules import AxisMapping, Partial, elementwise, lookup_in_parts
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._partition.indexing import OwnRows, by_own_rows
from jaxckpt._partition.kernels import Resized, of_kernel
from jaxckpt._partition.neighbours import with_neighbours
from jaxckpt._partition.striped import by_queries

TERM = Partial.SUM
_TOTAL_ORDER = "eq_to", "le_to", "lt_to"  # The comparisons within a `searchsorted`.
_JOINS = "concatenate", "stack"


def mappings_of(
    graph: Graph, node: Node, split: Split, suits: Callable[[AxisMapping], bool], may_try: bool
) -> Iterator[AxisMapping]:
    """Yield the node's mappings that `suits` accepts and that `split` divides, the best first."""
    by_rule = mappings_by_rule(node, elementwise if node.name in _TOTAL_ORDER else None)
    found = [by_own_rows(graph, node), by_rule, of_kernel(node, split, may_try)]
    if split.is_flexible and (striped := by_queries(graph, node, split)):
        found = [iter([striped]), (x for x in by_rule if x.outputs != striped.outputs)]
    if split.is_flexible and node.name == "gather" and (operation := operation_of(node)):
        found.append(map(with_ints, lookup_in_parts(operation)))
    for mapping in filter(suits, itertools.chain(*found)):
        if _fits(graph, node, mapping, split) and not _rounds_terms(graph, node, mapping):
            yield mapping
    if split.is_flexible:
        yield from filter(suits, with_neighbours(graph, node, split))


def split_sizes(graph: Graph, node: Node, mapping: AxisMapping) -> list[int]:
    """The sizes of the dimensions that `mapping` splits, with the results' last."""
    pairs = zip((*node.inputs, *node.outputs), (*mapping.inputs, *mapping.outputs), strict=True)
    return [graph.avals[value].shape[dim] for value, dim in pairs if isinstance(dim, int)]


def _fits(graph: Graph, node: Node, mapping: AxisMapping, split: Split) -> bool:
    """Whether the parts of all split dimensions match. Uneven parts match only if those dimensions
    have one size."""
    if split.divides(most_slices(node.eqn, mapping._replace(inside=None))):
        return True
    if isinstance(mapping.inside, Resized):
        return False
    sizes = set(split_sizes(graph, node, mapping))
    return len(sizes) == 1 and split.can_split(*sizes)


def _rounds_terms(graph: Graph, node: Node, mapping: AxisMapping) -> bool:
    """Whether `mapping` would round each term of a sum that the whole node rounds only once."""
    if mapping.outputs[0] is not TERM or not is_narrow(graph.avals[node.outputs[0]]):
        return False
    return node.name not in ("dot_general", "reduce_sum", *MAY_SUM_NARROW_TERMS)


def on_terms(graph: Graph, node: Node, terms: Collection[int]) -> AxisMapping | None:
    """The mapping that runs `node` on terms of the values in `terms`, if it is linear in them."""
    given = {at for at, value in enumerate(node.inputs) if value in terms}
    options = node.primitive.sums
    if node.name in (*_JOINS, "select_n"):
        options = (tuple(range(node.name == "select_n", len(node.inputs))),)
    elif node.name in ("psum", "psum_invariant", "pvary") and len(node.inputs) == 1:
        options = ((0,),)
    if any(is_coarse(graph.avals[value].dtype) for value in node.outputs if options):
        return None  # Rounding to 8 bits is too far from linear.
    for option in filter(given.intersection, options):
        values = [*(node.inputs[at] for at in option), *node.outputs]
        if node.name == "add" or all(is_inexact(graph.avals[value]) for value in values):
            inputs = (TERM if at in option else None for at in range(len(node.inputs)))
            return AxisMapping(tuple(inputs), (TERM,))
    return None


def like_rows(result: Any, operand: Any, dim: int, split: Split) -> int | None:
    """The best dimension to split `result` along, after an operation has mixed along `dim`."""
    shape, before = getattr(result, "shape", ()), math.prod(operand.shape[:dim])
    rows = before * operand.shape[dim]
    if math.prod(shape) == operand.size and len(shape) > operand.ndim:  # A reshape unfolds `dim`.
        dims = [at for at in range(len(shape)) if before < math.prod(shape[: at + 1]) <= rows]
    elif len(shape) == operand.ndim:
        dims = [dim]
    else:
        dims = [at for at, size in enumerate(shape) if size == operand.shape[dim] or at == dim == 0]
    return next((at for at in dims if split.divides(shape[at])), None)


def needs_position(node: Node, mapping: AxisMapping) -> bool:
    """Whether `on_part` reads the window's start."""
    if isinstance(mapping.inside, OwnRows | Resized) or TERM in mapping.inputs:
        return False
    return mapping.inside is not None or depends_on_position(node, mapping)


def on_part(
    graph: Graph, node: Node, mapping: AxisMapping, operands: Sequence[Any], window: Window
) -> Sequence[Any]:
    """Run `node` on one part. The terms of a 16-bit sum come out in a wider dtype."""
    if isinstance(mapping.inside, OwnRows | Resized):
        return mapping.inside.bind(node, operands)
    if TERM in mapping.inputs:
        return _on_wide_terms(node, operands)
    axis, result = SlicedAxis(mapping, window), graph.avals[node.outputs[0]]
    if mapping.inside is not None:
        return bind_slice(node, operands, axis)
    if (drawn := draw_part(node, operands, axis)) is not None:
        return [drawn]
    if mapping.outputs[0] is TERM and is_narrow(result):
        wide = sum_dtype(result.dtype)
        if node.name == "dot_general":
            node = node.with_params(preferred_element_type=wide)
        elif node.name == "reduce_sum":
            with node.context():
                operands = [jax.lax.convert_element_type(operands[0], wide)]
    return bind_piece(node, operands, [axis])


def _on_wide_terms(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    """Run a linear node with no rounding to 16 bits. Terms may be far larger than their sum."""
    for name in node.params.keys() & {"new_dtype", "preferred_element_type"}:
        if node.params[name] is not None and jnp.issubdtype(node.params[name], jnp.floating):
            node = node.with_params(**{name: sum_dtype(node.params[name])})
    with node.context():
        operands = [in_sum_dtype(x) if is_narrow(jax.typeof(x)) else x for x in operands]
    return node.bind(operands)
