"""Bringing the nodes around a wide value together, so that one loop over slices can hold them.

A teacher's logits, say, are then made beside the student's, and not before the whole student runs.
"""

import dataclasses

from jaxckpt._graph.graph import Graph, elements
from jaxckpt._graph.primitives import Fusion
from jaxckpt._rewrites.editing import between, order_around, repeatedly
from jaxckpt._rewrites.wide import MOST_NODES, WIDER, is_large, weights

_LEAST_IN_THE_WAY = 2  # Fewer heavy nodes are left in the way: a loop holds one at little cost.


def make_wide_values_late(graph: Graph) -> Graph:
    return repeatedly(graph, _brought_together)


def _brought_together(graph: Graph, at: int) -> Graph | None:
    node = graph.nodes[at]
    if node.name not in ("dot_general", "gather") or not is_large(graph, node.outputs[0]):
        return None
    width = elements(graph, node.outputs[0])
    if any(WIDER * elements(graph, v) > width for v in node.inputs if v not in weights(graph)):
        return None
    nodes, due = {at}, [at]
    while due and len(nodes) <= MOST_NODES:
        node = graph.nodes[due.pop()]
        for value in (*node.inputs, *node.outputs):
            if WIDER * elements(graph, value) > width and value not in weights(graph):
                more = {graph.makers[value], *graph.readers.get(value, ())} - nodes
                nodes |= more
                due += more
    if due:
        return None
    nodes |= between(graph, nodes)
    if (order := order_around(graph, nodes)) is None:
        return None
    in_the_way = (graph.nodes[each] for each in order[0] if each > at)
    heavy = (2 if x.bodies else x.primitive.cost.fusion is Fusion.HEAVY for x in in_the_way)
    if sum(heavy) < _LEAST_IN_THE_WAY:
        return None
    return dataclasses.replace(
        graph, nodes=[graph.nodes[each] for each in (*order[0], *sorted(nodes), *order[1])]
    )
