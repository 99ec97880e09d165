"""What the devices send each other while they run a graph in parts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxckpt._common.dtypes import is_narrow
from jaxckpt._graph.axis_rules import ATTENTION, AxisMapping, Partial, SliceState
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._partition.layout import Demand, Inner
from jaxckpt._partition.neighbours import WithNeighbours
from jaxckpt._partition.operations import TERM
from jaxckpt._partition.striped import Striped


class Move(NamedTuple):
    """One collective of the forward pass."""

    node: Node  # The operation that needs it.
    aval: Any  # The type of the whole value.
    what: str
    sent: float  # The bytes that one device sends.
    is_varied: bool  # If so, the backward pass sends as much again.
    times: int = 1


def change(aval: Any, held: SliceState, wanted: SliceState, count: int) -> tuple[str, float]:
    """The collective that changes a value's state on `count` devices, and the bytes that each
    sends."""
    sent, is_part = nbytes(aval) * (count - 1) / count, isinstance(wanted, int)
    if held is TERM:
        sent *= 2 if is_narrow(aval) else 1  # The terms of a 16-bit sum have 32 bits.
        return ("reduce-scatter", sent) if is_part else ("all-reduce", 2 * sent)
    if isinstance(held, Partial):
        return "all-gather", sent * count
    return ("all-to-all", sent / count) if is_part else ("all-gather", sent)


def moves_of(demand: Demand, is_varied: bool = False) -> Iterator[Move]:
    """`is_varied` says that the whole graph is differentiated, by a custom rule."""
    layout, graph = demand.layout, demand.layout.graph
    for value, held, wanted in demand.changes:
        aval, varies = graph.avals[value], is_varied or value in layout.varied
        what, sent = change(aval, held, wanted, layout.split.count)
        yield Move(demand.reader_of((value, wanted)), aval, what, sent, varies)
    for at, ways in demand.ways.items():
        node = graph.nodes[at]
        if ways[0] and ways[0].inside:
            varies = is_varied or layout.is_varied(node)
            yield from moves_within(graph, node, ways[0], layout.split.count, varies)


def moves_within(
    graph: Graph, node: Node, way: AxisMapping, count: int, is_varied: bool
) -> Iterator[Move]:
    if isinstance(way.inside, WithNeighbours):
        for at, rows in way.inside.sent:
            aval = graph.avals[node.inputs[at]]
            yield Move(
                node, aval, "halo", nbytes(aval) * rows / aval.shape[way.inputs[at]], is_varied
            )
    elif isinstance(way.inside, Striped) and way.inside.axis and node.name == ATTENTION:
        for value in (node.inputs[2], node.outputs[0]):
            what, sent = change(graph.avals[value], 0, 1, count)
            yield Move(node, graph.avals[value], what, sent, is_varied)
    elif isinstance(way.inside, Inner) and way.inside.programs:
        demand = way.inside.programs[0].demand
        for move in moves_of(demand, is_varied and demand.layout.in_rule):
            yield move._replace(times=move.times * way.inside.trips)
