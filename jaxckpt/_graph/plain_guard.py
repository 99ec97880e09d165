"""The guards of `guards.py` that a program needs even if it is not rewritten."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.guards import may_lose_a_factor
from jaxckpt._graph.interpreter import run_graph

_LEAST_ROWS = 4096
_CHOOSE_LAYOUTS = "all_gather", "all_to_all", "reduce_scatter"


def needs_guard(graph: Graph) -> bool:
    return any(_is_at_risk(body, node) for body in graph.walk() for node in body.nodes)


def run_guarded(graph: Graph, *args: Any) -> list[Any]:
    """Run `graph` as it was traced, but with a barrier after the means of large normalizations,
    and with each FFT in its own layout, where a collective could give it another."""

    def apply(at: int, operands: list[Any]) -> Sequence[Any]:
        node = graph.nodes[at]
        if any(map(needs_guard, node.bodies)):
            with node.context():
                bodies = [functools.partial(run_guarded, body) for body in node.bodies]
                return node.flow.rebuild(bodies, operands)
        is_at_risk = _is_at_risk(graph, node)
        if is_at_risk and node.name == "fft":
            return graph.apply(at, operands)
        return node.bind(jax.lax.optimization_barrier(operands) if is_at_risk else operands)

    return run_graph(graph, args, apply)


def _is_at_risk(graph: Graph, node: Node) -> bool:
    if node.name == "fft":
        return any(each.name in _CHOOSE_LAYOUTS for each in graph.nodes)
    return may_lose_a_factor(graph, node) and graph.avals[node.inputs[0]].size >= _LEAST_ROWS
