"""A wide value whose rows and tokens are flattened, as in `logits.reshape(-1, vocabulary)`.

Only the axis of rows goes through that reshape, so the tokens could not be sliced. The nodes around
the value get their narrow operands flattened instead, into one row of all tokens.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.pieces import SlicedAxis, depends_on_position
from jaxckpt._axes.sliced_graph import bind_slices
from jaxckpt._axes.window import Window
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values
from jaxckpt._rewrites.editing import Tidy, leaving, repeatedly, replaced_by
from jaxckpt._rewrites.wide import NodesAround, is_large_activation


def merge_where_narrow(graph: Graph, tidy: Tidy) -> Graph:
    def rewrite(graph: Graph, at: int) -> Graph | None:
        node = graph.nodes[at]
        if not (merged := merged_dims(graph, node)):
            return None
        (value,) = node.inputs
        if not is_large_activation(graph, value):
            return None
        arounds = [_around(graph, value, dim) for dim in merged]
        sizes = [graph.avals[value].shape[dim] for dim in merged]
        if not all(arounds) or not _can_merge(graph, arounds, sizes):
            return None
        merger = _Merger(graph, arounds, sizes)
        return replaced_by(graph, merger.nodes, merger.run, tidy)

    return repeatedly(graph, rewrite)


def merged_dims(graph: Graph, node: Node) -> list[int]:
    """The dimensions that a reshape flattens, if it keeps the last one and does nothing else."""
    if node.name != "reshape" or node.params["dimensions"] is not None:
        return []
    before, after = (graph.avals[value].shape for value in (*node.inputs, *node.outputs))
    dims = [dim for dim, size in enumerate(before[:-1]) if size > 1]
    return dims if len(after) == 2 and before[-1:] == after[-1:] and len(dims) > 1 else []


def _around(graph: Graph, value: int, dim: int) -> Any:
    def special(node: Node, read: int, own: int) -> AxisMapping | None:
        is_merge = read in node.inputs and own in merged_dims(graph, node)
        return AxisMapping((own,), (None,)) if is_merge else None

    around = NodesAround(graph, elements(graph, value), special)
    return around if around.spread(value, dim) else None


def _can_merge(graph: Graph, arounds: list[NodesAround], sizes: list[int]) -> bool:
    """Whether each value has either all of the dimensions, in order and side by side, or none."""
    if any(each.mappings.keys() != arounds[0].mappings.keys() for each in arounds):
        return False
    for at in arounds[0].mappings:
        node, mappings = graph.nodes[at], [each.mappings[at] for each in arounds]
        if any(depends_on_position(node, each) for each in mappings):  # Merging moves positions.
            return False
        if [most_slices(node.eqn, each) for each in mappings] != sizes:
            return False
        columns = zip(*((*m.inputs, *m.outputs) for m in mappings), strict=True)
        for value, dims in zip((*node.inputs, *node.outputs), columns, strict=True):
            if all(dim is None for dim in dims):
                continue
            if not all(isinstance(dim, int) for dim in dims):
                return False
            shape = graph.avals[value].shape
            if [shape[dim] for dim in dims] != sizes or list(dims) != sorted(dims):
                return False
            if math.prod(shape[dims[0] : dims[-1] + 1]) != math.prod(sizes):
                return False
    return True


class _Merger:
    """Runs the nodes around a wide value with several of their dimensions flattened into one."""

    def __init__(self, graph: Graph, arounds: list[NodesAround], sizes: list[int]) -> None:
        self._graph, self._arounds, self.nodes = graph, arounds, sorted(arounds[0].mappings)
        self._sizes = [*[1] * (len(sizes) - 1), math.prod(sizes)]
        pairs = zip(self._sizes, sizes, strict=True)
        self._windows = [Window(np.int32(0), size, length, 1) for size, length in pairs]

    def run(self, values: Values) -> Values:
        graph, made = self._graph, Values()
        for at in self.nodes:
            node, mappings = graph.nodes[at], [each.mappings[at] for each in self._arounds]
            with node.context():
                operands = [
                    made[value]
                    if value in made
                    else self._merged(values[value], [m.inputs[i] for m in mappings])
                    for i, value in enumerate(node.inputs)
                ]
            if mappings[0].outputs == (None,):  # A reshape that has become a mere squeeze.
                results = node.bind(operands)
            else:
                axes = list(map(SlicedAxis, mappings, self._windows))
                results = bind_slices(node, operands, axes)
            made.update(zip(node.outputs, results, strict=True))
        wanted = leaving(graph, self.nodes)
        return {value: jax.lax.reshape(made[value], graph.avals[value].shape) for value in wanted}

    def _merged(self, array: Any, dims: list[Any]) -> Any:
        if dims[0] is None:
            return array
        return jax.lax.reshape(array, replaced(array.shape, dims, self._sizes))
