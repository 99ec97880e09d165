"""Shifts, pads and crops of a wide value, which would end the axis that they cut.

The nodes around the value run once for each piece between the cuts instead, on pieces of their
narrow operands. So `logits[:, :-1]` becomes a matmul of all tokens but the last, and whatever reads
the last one too gets a small matmul of its own. No element is made twice.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.node_parts import bind_part
from jaxckpt._axes.window import Window
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values
from jaxckpt._rewrites.editing import Tidy, leaving, repeatedly, replaced_by
from jaxckpt._rewrites.merges import merged_dims
from jaxckpt._rewrites.wide import NodesAround, is_large_activation, weights

_MOST_PIECES = 4  # Two shifts that are compared would cut each other's pieces for ever.
_BORDER = object()


def cut_where_narrow(graph: Graph, tidy: Tidy) -> Graph:
    def rewrite(graph: Graph, at: int) -> Graph | None:
        node = graph.nodes[at]
        if node.name not in ("slice", "concatenate", "pad"):
            return None
        value = node.inputs[0] if node.name == "slice" else node.outputs[0]
        if not is_large_activation(graph, value):
            return None
        for dim in range(graph.avals[value].ndim):
            if _offsets(graph, node, dim) and (pieces := _Pieces.of(graph, value, dim)):
                return replaced_by(graph, pieces.nodes, pieces.run, tidy)
        return None

    return repeatedly(graph, rewrite)


def _offsets(graph: Graph, node: Node, dim: int) -> list[int] | None:
    """Where each operand begins in the result, or None unless `node` only moves it along `dim`."""
    params, arrays = node.params, [graph.avals[value] for value in (*node.inputs, *node.outputs)]
    if node.name == "slice" and arrays[0].shape[dim] != arrays[1].shape[dim]:
        skips = params["strides"] and params["strides"][dim] != 1
        return None if skips else [-params["start_indices"][dim]]
    if node.name == "concatenate" and params["dimension"] == dim:
        return list(itertools.accumulate((x.shape[dim] for x in arrays[:-2]), initial=0))
    if node.name == "pad":
        edges = params["padding_config"]
        is_alone = not any(any(each) for at, each in enumerate(edges) if at != dim)
        return [edges[dim][0]] if any(edges[dim]) and is_alone and not edges[dim][2] else None
    return None


class _Pieces:
    """The nodes around a wide value, and where their values are cut along one axis."""

    def __init__(self, around: NodesAround) -> None:
        self._graph, self._dims, self._mappings = around.graph, around.dims, around.mappings
        # A scan's stacked results may be joined to others, and a crop may be flattened. Those nodes
        # stay as they are, so their values must be single pieces.
        self._borders = {at for at, mapping in self._mappings.items() if mapping.inside is _BORDER}
        self.nodes = sorted(self._mappings.keys() - self._borders)
        self._cuts = {value: {0, self._length(value)} for value in self._dims}

    @classmethod
    def of(cls, graph: Graph, value: int, dim: int) -> "_Pieces | None":
        around = NodesAround(graph, elements(graph, value), functools.partial(_own_mapping, graph))
        if not around.spread(value, dim):
            return None
        pieces = cls(around)
        return pieces if pieces._find_cuts() and not pieces._cuts_a_weight() else None

    def _length(self, value: int) -> int:
        return self._graph.avals[value].shape[self._dims[value]]

    def _links(self, at: int) -> list[tuple[int, int, int]]:
        """Triples of two values that node `at` links, and where the first begins in the second."""
        values = self._on_axis(at)
        offsets = self._moves(at) or [0] * (len(values) - 1)
        return [(value, values[-1], offset) for value, offset in zip(values, offsets, strict=False)]

    def _moves(self, at: int) -> list[int] | None:
        dim = self._mappings[at].outputs[0]
        return _offsets(self._graph, self._graph.nodes[at], dim) if isinstance(dim, int) else None

    def _find_cuts(self) -> bool:
        """Cut each value wherever a linked value is cut. Return whether the cuts can be used."""
        links, cuts = [link for at in self.nodes for link in self._links(at)], self._cuts
        for at in self.nodes:
            node, mapping = self._graph.nodes[at], self._mappings[at]
            pairs = zip(node.inputs, mapping.inputs, strict=True)
            if any(state is not None and self._dims[value] != state for value, state in pairs):
                return False
            lengths = {self._length(value) for link in self._links(at) for value in link[:2]}
            if not (self._moves(at) or lengths <= {most_slices(node.eqn, mapping)}):
                return False  # The node merges or splits the axis, so not every cut is possible.
        count = 0
        while count < (count := sum(map(len, cuts.values()))):
            for first, second, offset in links:
                for source, target, shift in ((first, second, offset), (second, first, -offset)):
                    moved = {cut + shift for cut in cuts[source]}
                    cuts[target] |= {cut for cut in moved if 0 < cut < self._length(target)}
            if max(map(len, cuts.values())) > _MOST_PIECES + 1:
                return False
        is_whole = all(len(cuts[self._on_axis(at)[-1]]) == 2 for at in self._borders)
        return is_whole and all(map(self._length, cuts))

    def _cuts_a_weight(self) -> bool:
        """Whether a matmul's weight would be cut, which would copy it and its gradient."""
        given = weights(self._graph)
        for at in self.nodes:
            node, states = self._graph.nodes[at], self._mappings[at].inputs
            if node.name == "dot_general" and states[1] is not None:
                left, right = node.inputs
                if right in given and left not in given:
                    return True
        return False

    def run(self, values: Values) -> Values:
        graph, dims = self._graph, self._dims

        @functools.cache
        def piece(value: int, dim: int, first: int, stop: int) -> Any:
            if value in values:
                return jax.lax.slice_in_dim(values[value], first, stop, axis=dim)
            at = graph.makers[value]
            return results(at, first, stop)[graph.nodes[at].outputs.index(value)]

        @functools.cache
        def results(at: int, first: int, stop: int) -> Sequence[Any]:
            node, mapping, links = graph.nodes[at], self._mappings[at], self._links(at)
            if not self._moves(at):
                pairs = zip(node.inputs, mapping.inputs, strict=True)
                operands = [
                    values[v] if dim is None else piece(v, dim, first, stop) for v, dim in pairs
                ]
                length = self._length(self._on_axis(at)[-1])
                window = Window(np.int32(first), stop - first, length, 1)
                return bind_part(node, mapping, operands, window)
            dim = dims[node.outputs[0]]
            for value, _, offset in links:
                if offset <= first < offset + self._length(value):
                    moved = piece(value, dim, first - offset, stop - offset)
                    return [_other_crops(node, moved, dim)]
            shape = replaced(graph.avals[node.outputs[0]].shape, [dim], [stop - first])
            return [jax.lax.broadcast(values[node.inputs[1]], shape)]

        wanted = {value: self._ranges(graph.makers[value]) for value in leaving(graph, self.nodes)}
        # The longest pieces come last, and so are next to whatever adds them up.
        jobs = [(stop - first, first, graph.makers[v]) for v in wanted for first, stop in wanted[v]]
        for length, first, at in sorted(jobs):
            results(at, first, first + length)
        made = {}
        for value, ranges in wanted.items():
            at = graph.makers[value]
            position = graph.nodes[at].outputs.index(value)
            parts = [results(at, *each)[position] for each in ranges]
            is_sum = self._mappings[at].outputs[position] is Partial.SUM
            with graph.nodes[at].context():
                if is_sum:
                    made[value] = functools.reduce(jax.lax.add, parts)
                else:
                    made[value] = jax.lax.concatenate(parts, dims[value])
        return made

    def _on_axis(self, at: int) -> list[int]:
        """The operands and results of node `at` that have the axis."""
        node, mapping = self._graph.nodes[at], self._mappings[at]
        values, states = (*node.inputs, *node.outputs), (*mapping.inputs, *mapping.outputs)
        return [v for v, state in zip(values, states, strict=True) if isinstance(state, int)]

    def _ranges(self, at: int) -> list[tuple[int, int]]:
        return list(itertools.pairwise(sorted(self._cuts[self._on_axis(at)[-1]])))


def _own_mapping(graph: Graph, node: Node, value: int, dim: int) -> AxisMapping | None:
    inputs, outputs = (
        tuple(dim if v == value else None for v in side) for side in (node.inputs, node.outputs)
    )
    is_stack = isinstance(node.flow, Scan) and value in node.outputs[len(node.flow.carries) :]
    if (is_stack and dim == 0) or (value in node.inputs and dim in merged_dims(graph, node)):
        return AxisMapping(inputs, outputs, _BORDER)
    if offsets := _offsets(graph, node, dim):
        return AxisMapping((dim,) * len(offsets) + inputs[len(offsets) :], (dim,))
    return None


def _other_crops(node: Node, piece: Any, dim: int) -> Any:
    """Crop `piece` in the dimensions other than `dim`, as `node` does if it is a `slice`."""
    if node.name != "slice":
        return piece
    starts = replaced(node.params["start_indices"], [dim], [0])
    limits = replaced(node.params["limit_indices"], [dim], [piece.shape[dim]])
    if not any(starts) and tuple(limits) == piece.shape and not node.params["strides"]:
        return piece
    with node.context():
        return jax.lax.slice(piece, starts, limits, node.params["strides"])
