"""A traced gradient as one flat graph, with its checkpoints and custom derivatives inlined."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Checkpoint
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES, primal
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._graph.tidy import drop_unused


def behind_barrier(checkpoint: Node, operands: Sequence[Any]) -> list[Any]:
    """A checkpoint's operands, behind the barrier that `prevent_cse` asks for in a gradient."""
    if not checkpoint.params["differentiated"]:
        return list(operands)
    barred = np.broadcast_to(checkpoint.params["prevent_cse"], len(operands))
    held = iter(jax.lax.optimization_barrier([*itertools.compress(operands, barred)]))
    return [next(held) if bar else x for x, bar in zip(operands, barred, strict=True)]


def opened_graph(jaxpr: Any) -> Graph:
    """The flat graph of `jaxpr`, without unused operations. Its checkpoints and custom rules are
    gone, so do not differentiate it again."""
    graph = build_graph(jaxpr)
    if any(map(_opens, graph.nodes)):
        types = [graph.avals[value] for value in graph.inputs]
        graph = build_graph(jax.make_jaxpr(lambda *args: _run_opened(graph, args))(*types))
    return drop_unused(graph)


def _opens(node: Node) -> bool:
    return isinstance(node.flow, Checkpoint) or node.name in CUSTOM_DERIVATIVES


def _run_opened(graph: Graph, args: Sequence[Any]) -> list[Any]:
    def apply(at: int, operands: list[Any]) -> Sequence[Any]:
        node = graph.nodes[at]
        if not _opens(node):
            return node.bind(operands)
        with node.context():
            if node.name in CUSTOM_DERIVATIVES:
                return _run_opened(primal(node), operands)
            body = build_graph(node.params["jaxpr"])
            return _run_opened(body, behind_barrier(node, operands))

    return run_graph(graph, args, apply)
