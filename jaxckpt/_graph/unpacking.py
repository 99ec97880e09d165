"""Finding the weights that a model unpacks: int8, packed 4-bit, float8, or with an adapter merged.

Such a weight needs no activation, so a model may make all of them before its first layer, and a
compiler may do so whatever the model says. Three things keep only one in memory at a time:

- `tidy.delay_derived_inputs` moves each to the operation that reads it.
- `_rewrites/scanned_unpacking.py` moves the unpacking of a stack into the scan that reads it.
- `_levers/ordering.py` makes the compiler wait for the activation that the weight is applied to.

A graph does not say which input is the batch, so a narrow batch that is widened may count too.
That changes only when it is widened.
"""

from typing import NamedTuple

from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.primitives import PRODUCTS, Fusion

_MOST_PACKED = 16  # Numbers in one stored element, as with 2 bits each in an int32.
_LOW_RANK = 2  # An adapter's product has at least this many times the elements of its factors.


class _Origin(NamedTuple):
    """How a value is made from inputs and constants alone."""

    stored: int | None  # The largest array that it is made from, or that array's layer.
    has_adapter: bool = False


def unpacked_weights(graph: Graph) -> frozenset[int]:
    """The unpacked weights that a product reads, or an operation with bodies."""
    return graph.cached(_unpacked_weights)


def unpacking_nodes(graph: Graph) -> frozenset[int]:
    """The nodes that make the `unpacked_weights`."""
    return graph.cached(_unpacking_nodes)


def _unpacking_nodes(graph: Graph) -> frozenset[int]:
    return frozenset(graph.nodes_for(unpacked_weights(graph), {*graph.inputs, *graph.constants}))


def _unpacked_weights(graph: Graph) -> frozenset[int]:
    origins = {value: _Origin(value) for value in (*graph.inputs, *graph.constants)}
    found = set[int]()
    for node in graph.nodes:
        is_cheap = node.primitive.is_movable(Fusion.COSTLY) or _is_low_rank(graph, node)
        if is_cheap and not node.eqn.effects and all(value in origins for value in node.inputs):
            origins |= {value: _origin(graph, node, value, origins) for value in node.outputs}
        elif node.name in PRODUCTS or node.bodies:
            found.update(v for v in node.inputs if v in origins and _is_unpacked(graph, v, origins))
    return frozenset(found)


def _origin(graph: Graph, node: Node, result: int, origins: dict[int, _Origin]) -> _Origin:
    operands = [origins[value] for value in node.inputs]
    sources = (each.stored for each in operands if each.stored is not None)
    stored = max(sources, key=lambda value: elements(graph, value), default=None)
    if any(v == stored and elements(graph, result) < elements(graph, v) for v in node.inputs):
        stored = result  # A layer of a stack.
    return _Origin(stored, node.name == "dot_general" or any(x.has_adapter for x in operands))


def _is_unpacked(graph: Graph, value: int, origins: dict[int, _Origin]) -> bool:
    stored, has_adapter = origins[value]
    if stored is None or len(getattr(graph.avals[value], "shape", ())) < 2:
        return False
    if has_adapter and graph.avals[stored].shape == graph.avals[value].shape:
        return True
    is_packed = elements(graph, value) <= _MOST_PACKED * elements(graph, stored)
    is_narrow = graph.avals[stored].dtype != graph.avals[value].dtype
    return is_packed and is_narrow and graph.sizes[stored] < graph.sizes[value]


def _is_low_rank(graph: Graph, node: Node) -> bool:
    if node.name != "dot_general":
        return False
    factors = sum(elements(graph, value) for value in node.inputs)
    return _LOW_RANK * factors <= elements(graph, node.outputs[0])
