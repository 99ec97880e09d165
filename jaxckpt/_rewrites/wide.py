"""The nodes around a wide value, and one axis through them.

A *wide* value, such as logits, has many more elements than the *narrow* ones that it is made from
and reduced to. In `precision/` and `attention/`, the two words describe dtypes instead.
"""

import dataclasses
from collections.abc import Callable

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.combining import has_own_type
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._rewrites.editing import between

WIDER = 4  # A value is narrow if it has this many times fewer elements than a wide one.
_LEAST_SHARE = 1 / 8  # A value below this share of the largest activation is not worth a rewrite.
MOST_NODES = 200


def is_large(graph: Graph, value: int) -> bool:
    return elements(graph, value) >= max(_LEAST_SHARE * graph.cached(_most_elements), 1)


def is_large_activation(graph: Graph, value: int) -> bool:
    return value not in weights(graph) and is_large(graph, value)


def _most_elements(graph: Graph) -> int:
    return max((elements(graph, v) for v in graph.makers if v not in weights(graph)), default=0)


def weights(graph: Graph) -> frozenset[int]:
    """The inputs and constants, and what is only a cast, a part or a view of one."""
    return graph.cached(_weights)


def _weights(graph: Graph) -> frozenset[int]:
    found = {*graph.inputs, *graph.constants}
    for node in graph.nodes:
        if len(node.inputs) == 1 and node.inputs[0] in found:
            size = elements(graph, node.inputs[0])
            found.update(value for value in node.outputs if elements(graph, value) <= size)
    return frozenset(found)


@dataclasses.dataclass
class NodesAround:
    """The nodes that make or read wide values along an axis, and those between them."""

    graph: Graph
    width: int
    # The mapping of a node that the caller rewrites in a way of its own, given a value that it
    # reads or makes and that value's dimension. None for any other node.
    special: Callable[[Node, int, int], AxisMapping | None]
    mappings: dict[int, AxisMapping] = dataclasses.field(default_factory=dict)
    dims: dict[int, int] = dataclasses.field(default_factory=dict)

    def is_wide(self, value: int) -> bool:
        return WIDER * elements(self.graph, value) > self.width

    def spread(self, value: int, dim: int) -> bool:
        """Find the nodes, from dimension `dim` of `value`. False if any of them ends the axis."""
        graph, formulas, due = self.graph, axes_of(self.graph).formulas, [value]
        self.dims[value] = dim
        while due:
            value = due.pop()
            if value in weights(graph) or value in formulas:
                continue
            if value in graph.outputs or len(self.mappings) > MOST_NODES:
                return False
            for at in (graph.makers[value], *graph.readers.get(value, ())):
                node, known = graph.nodes[at], set(self.dims)
                if at not in self.mappings and not self._add(at, self._mapping(node, value)):
                    return False
                new = self.dims.keys() - known
                due += [v for v in (*node.inputs, *node.outputs) if v in new and self.is_wide(v)]
        if not self.mappings:
            return False
        for at in sorted(between(graph, self.mappings)):
            read = [value for value in graph.nodes[at].inputs if value in self.dims]
            if not (read and self._add(at, self._mapping(graph.nodes[at], read[0]))):
                return False
        return self._agrees()

    def _mapping(self, node: Node, value: int) -> AxisMapping | None:
        axes, dim = axes_of(self.graph), self.dims[value]
        if (own := self.special(node, value, dim)) is not None:
            return own
        if value in node.inputs:
            return axes.mapping_for(node, [dim if v == value else None for v in node.inputs])
        position = node.outputs.index(value)
        return next((m for m in axes.mappings(node) if m.outputs[position] == dim), None)

    def _add(self, at: int, mapping: AxisMapping | None) -> bool:
        node = self.graph.nodes[at]
        # A part of a convolution is bound behind a custom derivative, which would hide its axes.
        if mapping is None or node.name == "conv_general_dilated":
            return False
        self.mappings[at] = mapping
        values, states = (*node.inputs, *node.outputs), (*mapping.inputs, *mapping.outputs)
        for value, state in zip(values, states, strict=True):
            if isinstance(state, int):
                self.dims.setdefault(value, state)
            elif isinstance(state, Partial) and (self.is_wide(value) or has_own_type(state)):
                return False
        return True

    def _agrees(self) -> bool:
        """Whether each value of these nodes is read as it is made, and no total is read at all."""
        graph, axes = self.graph, axes_of(self.graph)
        states = {
            value: state
            for at, mapping in self.mappings.items()
            for value, state in zip(graph.nodes[at].outputs, mapping.outputs, strict=True)
        }
        for at, mapping in self.mappings.items():
            node = graph.nodes[at]
            pairs = zip(node.inputs, mapping.inputs, strict=True)
            if any(states.get(value, state) != state for value, state in pairs):
                return False
            if any(any(graph.avals[v].sharding.spec) for v in (*node.inputs, *node.outputs)):
                return False
            if "shard" in node.name or not (axes.linearity(node).in_parts or node.flow.trips > 1):
                return False
        return Partial.COPY not in states.values()
