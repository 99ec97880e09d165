"""Holding the compiler to the order that the memory model assumes."""

from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._axes.sliced_graph import slice_context
from jaxckpt._common.barriers import cotangent_barrier, forward_barrier
from jaxckpt._common.trees import replaced
from jaxckpt._common.varying import zeros_of
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values
from jaxckpt._graph.unpacking import unpacking_nodes


def gradients_together(graph: Graph, inputs: list[int], args: list[Any]) -> list[Any]:
    """Return `args`, the arrays of `inputs`, behind a barrier that holds each cotangent until all
    are made. A scheduler otherwise puts off the gradients of weights, and keeps what they read."""
    # The barrier would give zeros to an input with no cotangent, and times infinity those are NaN.
    tied = [at for at, value in enumerate(inputs) if graph.cotangents.get(value) != 0]
    return replaced(args, tied, cotangent_barrier([args[at] for at in tied]))


def unpacking_in_turn(graph: Graph, span: range, values: Values) -> Values:
    """Return `values`, with all that `span` reads behind one barrier if the span unpacks a weight.
    The compiler then cannot unpack the weight before the activations are there."""
    if not any(_unpacks(slice_context(graph).axes.graph, at) for at in span):
        return values
    read = dict.fromkeys(value for at in span for value in graph.nodes[at].inputs)
    arrays = [value for value in read if getattr(values.get(value), "ndim", 0)]
    return values | dict(zip(arrays, forward_barrier([values[v] for v in arrays]), strict=True))


def _unpacks(graph: Graph, at: int) -> bool:
    node = graph.nodes[at]
    inlined = () if isinstance(node.flow, Scan) else node.bodies  # A loop keeps its own order.
    return at in unpacking_nodes(graph) or any(map(unpacking_nodes, inlined))


def fenced(run: Callable[[], list[Any]], types: list[Any]) -> list[Any]:
    """Call `run()` in a branch that is always taken. The CPU's scheduler allocates every loop's
    results when the program starts, but those within a branch only when the branch runs."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, run, lambda: list(map(zeros_of, types)))
