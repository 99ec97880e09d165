"""One node on one of several equal parts of its operands: a layer of a stack, or a device's shard.

Unlike a plan's slices, these are never differentiated.
"""

from collections.abc import Sequence
from typing import Any

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.pieces import SlicedAxis
from jaxckpt._axes.sliced_graph import bind_slice
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.graph import Graph, Node


def mapping_in_parts(
    graph: Graph, node: Node, dims: Sequence[int | None], count: int
) -> AxisMapping | None:
    """How `node` runs in `count` parts, if its operands come in parts along `dims`, or whole."""
    mapping = axes_of(graph).mapping_for(node, dims)
    return mapping if mapping is not None and _divides(node, mapping, count) else None


def mapping_to_make(graph: Graph, node: Node, dim: int, count: int) -> AxisMapping | None:
    """How `node` makes one of `count` parts of its only result, along `dim`."""
    found = (each for each in axes_of(graph).mappings(node) if each.outputs == (dim,))
    return next((each for each in found if _divides(node, each, count)), None)


def _divides(node: Node, mapping: AxisMapping, count: int) -> bool:
    reads_terms = any(isinstance(state, Partial) for state in mapping.inputs)
    most = most_slices(node.eqn, mapping)
    return not reads_terms and most > 0 and most % count == 0


def bind_part(
    node: Node, mapping: AxisMapping, operands: Sequence[Any], window: Window
) -> Sequence[Any]:
    """The part of the node's results that lies in `window`, from operands as `mapping` has them."""
    return bind_slice(node, operands, SlicedAxis(mapping, window))
