"""The one loop that runs a graph. Whatever rewrites a program does so through its `apply` hook."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxckpt._graph.graph import Graph, Node

# The arrays that are known so far, by value.
Values = dict[int, Any]
# From a node's index and its operands to its results. The default is `graph.apply`.
Apply = Callable[[int, list[Any]], Sequence[Any]]


def first_values(graph: Graph, args: Sequence[Any]) -> Values:
    return graph.constants | dict(zip(graph.inputs, args, strict=True))


def run_nodes(
    graph: Graph, nodes: Iterable[int], values: Values, apply: Apply | None = None
) -> None:
    """Run these nodes in turn, and add their results to `values`."""
    for at in nodes:
        results = (apply or graph.apply)(at, graph.operands(at, values))
        values.update(zip(graph.nodes[at].outputs, results, strict=True))


def run_graph(graph: Graph, args: Sequence[Any], apply: Apply | None = None) -> list[Any]:
    values = first_values(graph, args)
    run_nodes(graph, range(len(graph.nodes)), values, apply)
    return graph.results(values)


def run_with_bodies(node: Node, bodies: Sequence[Graph], operands: Sequence[Any]) -> Sequence[Any]:
    """Run a control-flow `node`, with the graphs `bodies` in place of its own."""
    functions = [lambda *args, body=body: run_graph(body, args) for body in bodies]
    return node.flow.rebuild(functions, operands)
