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

    sent: float  # The bytes that one device sends.
    is_varied: bool  # If so, the backward pass sends as much again.
    times: int = 1


def sent_to_change(aval: Any, held: SliceState, wanted: SliceState, count: int) -> float:
    """The bytes that each of `count` devices sends to change a value's state."""
    sent, is_part = nbytes(aval) * (count - 1) / count, isinstance(wanted, int)
    if held is TERM:  # A reduce-scatter, or an all-reduce.
        sent *= 2 if is_narrow(aval) else 1  # The terms of a 16-bit sum have 32 bits.
        return sent if is_part else 2 * sent
    if isinstance(held, Partial):  # Every device's candidate is gathered.
        return sent * count
    return sent / count if is_part else sent  # An all-to-all, or an all-gather.


def moves_of(demand: Demand, is_varied: bool = False) -> Iterator[Move]:
    """The collectives that `demand` needs. `is_varied` says that the whole graph is differentiated,
    by a custom rule."""
    layout, graph = demand.layout, demand.layout.graph
    for value, held, wanted in demand.changes:
        sent = sent_to_change(graph.avals[value], held, wanted, layout.split.count)
        yield Move(sent, is_varied or value in layout.varied)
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
            yield Move(nbytes(aval) * rows / aval.shape[way.inputs[at]], is_varied)
    elif isinstance(way.inside, Striped) and node.name == ATTENTION:
        ring = way.inside.stripes.ring
        blocks = node.inputs[3:5] if ring else ()
        for value in (node.inputs[2], node.outputs[0], *blocks) * way.inside.stripes.is_dealt:
            yield Move(sent_to_change(graph.avals[value], 0, 1, count), is_varied)
        if ring:
            yield Move(graph.total_size(blocks) / count, is_varied, ring.hops)
    elif isinstance(way.inside, Inner) and way.inside.programs:
        demand = way.inside.programs[0].demand
        for move in moves_of(demand, is_varied and demand.layout.in_rule):
            yield move._replace(times=move.times * way.inside.trips)
