"""The interface of a rewrite after differentiation: a graph in, a graph out.

A rewrite is written as another way to run the graph that it gets. Tracing that run gives the next
graph. Each graph is flat: it has no checkpoints, no custom derivatives and no unused operations.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt._common.trees import flatten, structure_of
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.opened import opened_graph


class Rewrite(abc.ABC):
    @abc.abstractmethod
    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        """The graph's results for `args`."""

    def traced_on(self, args: list[Any]) -> list[Any]:
        """The arguments to trace the function on. Only the last rewrite of a list may take
        arguments of other types than its graph does, such as arrays on the host."""
        return args

    def __call__(self, graph: Graph) -> Graph:
        types = [graph.avals[value] for value in graph.inputs]
        return opened_graph(jax.make_jaxpr(lambda *args: self.run(graph, args))(*types))


def graph_of(fun: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """The graph of a function of pytrees, and the structure of its result."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    return opened_graph(jaxpr), structure_of(shapes)


def rewritten(fun: Callable[..., Any], rewrites: Sequence[Rewrite]) -> Callable[..., Any]:
    """`fun` after each of `rewrites` in turn. The result must not be differentiated again."""

    def run(*args: Any) -> Any:
        leaves, treedef = flatten(args)
        graph, result = graph_of(fun, *treedef.unflatten(rewrites[-1].traced_on(leaves)))
        return result.unflatten(run_rewritten(graph, rewrites, leaves))

    return run if rewrites else fun


def run_rewritten(graph: Graph, rewrites: Sequence[Rewrite], args: Sequence[Any]) -> list[Any]:
    """Run `graph` after `rewrites`. The last is not traced here: the caller's trace records it."""
    for rewrite in rewrites[:-1]:
        graph = rewrite(graph)
    return rewrites[-1].run(graph, args)
