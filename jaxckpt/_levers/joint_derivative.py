"""The derivative of passes that share nodes, with each cotangent whole where plain JAX has it so.

A softmax's logits get two terms that nearly cancel: one directly, and one through the total. If
each pass had its own backward loop, the terms would meet only in the weights' gradient, after
rounding. So the loops are cut another way. A value's *level* is the number of passes that must end
before it is known. Loop k runs the nodes of pass k and of all later ones together, and is
differentiated only in the inputs of level k.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxckpt._axes.feedback import Pass
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph


class Joint(NamedTuple):
    """One of those loops."""

    nodes: list[int]
    outputs: list[int]
    varied: set[int]  # The whole values that it is differentiated in.
    fed_back: Sequence[int] = ()  # The totals that its nodes both make and read.


def share_derivatives(passes: Sequence[Pass]) -> bool:
    counts = collections.Counter(at for x in passes if x.is_differentiated for at in x.nodes)
    return any(count > 1 for count in counts.values())


def joint_loops(
    graph: Graph, mappings: Mapping[int, AxisMapping], passes: Sequence[Pass], span: range
) -> list[Joint]:
    """One for each pass."""
    levels = {value: index for index, each in enumerate(passes, 1) for value in each.outputs}
    totals = {
        value
        for at, mapping in mappings.items()
        for value, state in zip(graph.nodes[at].outputs, mapping.outputs, strict=True)
        if value in levels and not isinstance(state, int)
    }
    for node in (graph.nodes[at] for at in span if at not in mappings):
        level = max((levels.get(value, 0) for value in node.inputs), default=0)
        levels |= dict.fromkeys(node.outputs, level)
    found = []
    for level in range(len(passes)):
        nodes = sorted({at for each in passes[level:] for at in each.nodes})
        outputs = [value for each in passes[level:] for value in each.outputs]
        read = {value for at in nodes for value in graph.nodes[at].inputs}
        made = {value for at in nodes for value in graph.nodes[at].outputs}
        varied = {value for value in read - (made - totals) if levels.get(value, 0) == level}
        found.append(Joint(nodes, outputs, varied, sorted(read & made & totals)))
    return found


def with_totals_given(graph: Graph, totals: Sequence[int]) -> tuple[Graph, dict[int, int]]:
    """A graph whose nodes read new inputs in place of `totals`, so that one loop can both take a
    total and use it. Also returns the total for which each of those inputs stands."""
    if not totals:
        return graph, {}
    given = {total: len(graph.avals) + index for index, total in enumerate(totals)}
    nodes = [
        dataclasses.replace(node, inputs=tuple(given.get(v, v) for v in node.inputs))
        if given.keys() & node.inputs
        else node
        for node in graph.nodes
    ]
    known = {new: graph.cotangents[old] for old, new in given.items() if old in graph.cotangents}
    changed = dataclasses.replace(
        graph,
        avals=[*graph.avals, *(graph.avals[total] for total in totals)],
        inputs=(*graph.inputs, *given.values()),
        nodes=nodes,
        cotangents={**graph.cotangents, **known},
    )
    return changed, {new: old for old, new in given.items()}
