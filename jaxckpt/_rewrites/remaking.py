"""Making a wide value again for each reader, from the narrow ones that it comes from.

A mask that all layers share, or a matrix of distances that each trip of a loop reads, is otherwise
whole for as long as they run. Made beside its reader, it can be sliced with it.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxckpt._axes.bodies import axes_of
from jaxckpt._common.barriers import barrier
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, elements
from jaxckpt._graph.interpreter import Values, run_graph, run_nodes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.tidy import drop_unused
from jaxckpt._rewrites.editing import Tidy, repeatedly, replaced_by
from jaxckpt._rewrites.wide import WIDER, is_large, is_large_activation, weights

_MOST_NODES = 24  # The most nodes that may be repeated to make a value again.
_NARROWER = 8  # A remade value must be this many times larger than all its sources together.
_LEAST_APART = 2  # The fewest matmuls of other values between a value's maker and a far reader.


def remake_for_readers(graph: Graph, tidy: Tidy, at_any_cost: bool) -> Graph:
    """Remake wide values beside their readers: only those that XLA fuses, unless `at_any_cost`."""

    def rewrite(graph: Graph, at: int) -> Graph | None:
        node, chain = graph.nodes[at], set[int]()
        is_loop = isinstance(node.flow, Scan)
        for value in node.inputs[: node.flow.carries.start] if is_loop else node.inputs:
            if value in graph.makers and (is_loop or _is_far(graph, value, at)):
                chain |= _chain(graph, value, Fusion.HEAVY if at_any_cost else Fusion.CHEAP)
        if not chain:
            return None
        nodes = sorted(chain)
        made = {value for each in nodes for value in graph.nodes[each].outputs}
        roots = [v for each in nodes for v in graph.nodes[each].inputs if v not in made]

        def remade(values: Values) -> list[Any]:
            known = {value: values[value] for value in roots}
            run_nodes(graph, nodes, known, graph.bind)
            return [known[value] if value in made else values[value] for value in node.inputs]

        def run(values: Values) -> Values:
            if is_loop:
                results = _in_each_trip(graph, at, values, roots, remade)
            else:
                results = node.bind(remade(values))
            return dict(zip(node.outputs, results, strict=True))

        edited = replaced_by(graph, [at], run, tidy, also_read=roots)
        return edited and drop_unused(edited)

    return repeatedly(graph, rewrite)


def _in_each_trip(
    graph: Graph, at: int, values: Values, roots: list[int], remade: Any
) -> Sequence[Any]:
    scan = graph.nodes[at]
    flow, (body,) = Scan(scan.params), scan.bodies
    _, first, xs = flow.split([values[value] for value in scan.inputs])

    def trip(carry: list[Any], given: tuple[Any, list[Any]]) -> list[Any]:
        # JAX would move what is the same in each trip out of the loop, so tie it to the index.
        index, row = given
        tied = {v: barrier([values[v], index])[0] for v in roots if graph.avals[v].shape}
        return run_graph(body, [*flow.split(remade(values | tied))[0], *carry, *row], body.bind)

    with scan.context():
        last, ys = flow.scan(trip, first, (jnp.arange(flow.trips), xs), flow.trips)
    return [*last, *ys]


def _is_far(graph: Graph, value: int, reader: int) -> bool:
    """Whether `value` is large and shared, and waits for `reader` while other matmuls run."""
    if len(graph.readers[value]) < 2 or not is_large(graph, value):
        return False
    width, nodes = elements(graph, value), graph.nodes[graph.makers[value] + 1 : reader]
    count = 0
    for node in (x for x in nodes if x.name in ("dot_general", "conv_general_dilated")):
        activations = (v for v in (*node.inputs, *node.outputs) if v not in weights(graph))
        count += all(WIDER * elements(graph, v) <= width for v in activations)
        if count == _LEAST_APART:
            return True
    return False


def _chain(graph: Graph, value: int, dearest: Fusion) -> set[int]:
    """The nodes that make `value` from narrow ones, or none if that is not cheap."""
    width, nodes, roots, due = elements(graph, value), set[int](), set[int](), [value]
    if not is_large_activation(graph, value) or value in axes_of(graph).formulas:
        return set()
    while due:
        if (each := due.pop()) not in graph.makers or WIDER * elements(graph, each) <= width:
            roots.add(each)
        elif (at := graph.makers[each]) not in nodes:
            node = graph.nodes[at]
            if not node.primitive.is_movable(dearest) or node.eqn.effects:
                return set()
            if len(nodes) == _MOST_NODES or not axes_of(graph).linearity(node).in_parts:
                return set()
            nodes.add(at)
            due += node.inputs
    return nodes if _NARROWER * sum(elements(graph, root) for root in roots) <= width else set()
