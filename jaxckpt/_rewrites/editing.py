"""Replacing some nodes of a graph by what a function does."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxckpt import _compat
from jaxckpt._common.varying import varying
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.derivative import trace_beside
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values

Tidy = Callable[[Graph], Graph]


def between(graph: Graph, nodes: Collection[int]) -> set[int]:
    """The other nodes that lie on a way from one of `nodes` to another."""
    read, found = set[int](), set[int]()
    for at in sorted(graph.with_descendants(nodes, range(max(nodes))), reverse=True):
        if at in nodes or not read.isdisjoint(graph.nodes[at].outputs):
            read.update(graph.nodes[at].inputs)
            found.add(at)
    return found.difference(nodes)


def order_around(graph: Graph, nodes: Collection[int]) -> tuple[list[int], list[int]] | None:
    """The other nodes before and after `nodes`, once `nodes` stand together at the last one's
    place. None if they cannot stand together, or if that would move an effect."""
    last = max(nodes)
    later = graph.with_descendants(nodes, range(last)).difference(nodes)
    if between(graph, nodes) or any(runs_once(graph.nodes[at].eqn) for at in (*nodes, *later)):
        return None
    before = [at for at in range(last) if at not in nodes and at not in later]
    return before, [*sorted(later), *range(last + 1, len(graph.nodes))]


def replaced_by(
    graph: Graph,
    nodes: Collection[int],
    fun: Callable[[Values], Values],
    tidy: Tidy,
    also_read: Sequence[int] = (),
) -> Graph | None:
    """`graph` with `fun` in place of `nodes`, or None if `order_around` fails.

    `fun` gets the nodes' operands and the values `also_read`, and returns the nodes' `leaving`
    values. `tidy` is applied to the bodies of the new nodes.
    """
    if (order := order_around(graph, nodes)) is None:
        return None
    own = [graph.nodes[at] for at in sorted(nodes)]
    made = [value for node in own for value in node.outputs]
    read = [*(value for node in own for value in node.inputs), *also_read]
    inputs, outputs = [v for v in dict.fromkeys(read) if v not in made], leaving(graph, nodes)

    def flat(*args: Any) -> list[Any]:
        with own[-1].context(scoped=False):
            results = fun(dict(zip(inputs, args, strict=True)))
        return [results[value] for value in outputs]

    is_checked = any(varying(graph.avals[value]) for value in (*inputs, *made))
    with _compat.tracking_varying_axes() if is_checked else contextlib.nullcontext():
        jaxpr, _ = trace_beside(own[-1], flat, *(graph.avals[value] for value in inputs))
    part = build_graph(jaxpr, tidy_bodies=tidy)
    # The new part's values get new numbers, and its results take the old results' places.
    numbers = dict(zip(part.inputs, inputs, strict=True))
    numbers = {v: numbers.get(v, len(graph.avals) + v) for v in range(len(part.avals))}
    renamed = {old: numbers[new] for old, new in zip(outputs, part.outputs, strict=True)}

    def renumbered(node: Any, names: dict[int, int]) -> Any:
        ins, outs = (tuple(names.get(v, v) for v in side) for side in (node.inputs, node.outputs))
        is_same = (ins, outs) == (node.inputs, node.outputs)
        return node if is_same else dataclasses.replace(node, inputs=ins, outputs=outs)

    return dataclasses.replace(
        graph,
        avals=[*graph.avals, *part.avals],
        constants=graph.constants | {numbers[v]: x for v, x in part.constants.items()},
        nodes=[
            *(graph.nodes[at] for at in order[0]),
            *(renumbered(node, numbers) for node in part.nodes),
            *(renumbered(graph.nodes[at], renamed) for at in order[1]),
        ],
        outputs=tuple(renamed.get(value, value) for value in graph.outputs),
    )


def leaving(graph: Graph, nodes: Collection[int]) -> list[int]:
    """The results of `nodes` that other nodes read, or that the graph returns."""
    made = (value for at in sorted(nodes) for value in graph.nodes[at].outputs)
    return [
        value
        for value in made
        if value in graph.outputs or any(at not in nodes for at in graph.readers.get(value, ()))
    ]


def repeatedly(graph: Graph, rewrite: Callable[[Graph, int], Graph | None]) -> Graph:
    """Call `rewrite` at each node of `graph`, but not at nodes that it has made. `rewrite` returns
    the new graph, or None where it does not apply."""
    due, at = {node.outputs for node in graph.nodes}, 0
    while at < len(graph.nodes):
        outputs = graph.nodes[at].outputs
        rewritten = rewrite(graph, at) if outputs in due else None
        due.discard(outputs)
        graph, at = (graph, at + 1) if rewritten is None else (rewritten, 0)
    return graph
