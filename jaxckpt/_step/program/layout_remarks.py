"""What a report says of a layout: what is split over which axis, and what the devices send."""

import collections
from collections.abc import Iterator
from typing import Any

from jaxckpt._common.shardings import spec_of
from jaxckpt._common.sizes import format_bytes
from jaxckpt._common.trees import by_path
from jaxckpt._graph.axis_rules import ATTENTION_FORWARD
from jaxckpt._graph.collectives import sending
from jaxckpt._graph.equations import equations, flops
from jaxckpt._graph.graph import Graph, Node, nbytes, type_text
from jaxckpt._graph.source import user_line
from jaxckpt._partition.layout import Demand, Inner
from jaxckpt._search.lever import Remark
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._text import printable

_MOST_LINES = 4
_NOTABLE_SHARE = 0.01
_COLLECTIVES = {"psum": "all-reduce", "ppermute": "halos"}


def what_is_split(demand: Demand) -> Iterator[Remark]:
    """One line for each size of dimension that the work is split along, the costliest first."""
    work, largest = collections.Counter[int | None](), dict[int | None, tuple[int, str]]()
    for node, aval, dim, amount in _arithmetic(demand, 1):
        size = None if dim is None else aval.shape[dim]
        work[size] += amount
        what = "nothing" if dim is None else f"axis {dim} of {type_text(aval)}"
        text = f"{what}, at {printable(user_line(node.source))}"
        largest[size] = max(largest.get(size, (0, "")), (amount, text), key=lambda x: x[0])
    split = demand.layout.split
    for size, amount in work.most_common(_MOST_LINES):
        if (share := amount / work.total()) >= _NOTABLE_SHARE:
            axis = f'"{printable(str(split.axis))}" ({split.count} devices)'
            yield "layout", f"{axis} splits {largest[size][1]}: {share:.0%} of the work"


def _arithmetic(demand: Demand, times: int) -> Iterator[tuple[Node, Any, int | None, int]]:
    """Each node, with its largest split value and dimension, and its FLOPs and elements."""
    graph = demand.layout.graph
    for at, (way, *_) in demand.ways.items():
        node = graph.nodes[at]
        if way and isinstance(way.inside, Inner) and way.inside.programs:
            yield from _arithmetic(way.inside.programs[0].demand, times * way.inside.trips)
            continue
        avals = [graph.avals[value] for value in (*node.outputs, *node.inputs)]
        pairs = zip(avals, (*way.outputs, *way.inputs), strict=True) if way else ()
        aval, dim = next(((x, dim) for x, dim in pairs if isinstance(dim, int)), (None, None))
        if amount := flops(node.eqn) + sum(map(nbytes, avals[: len(node.outputs)])):
            yield node, aval, dim, times * amount


def what_is_sent(graph: Graph, for_gradients: float) -> Iterator[Remark]:
    """What a device sends for its loss `graph`, and (`for_gradients` bytes) to sum gradients."""
    sent = collections.Counter[str]()
    for what, amount in _collectives(graph, 1):
        sent[what] += int(amount)
    yield (
        "sent",
        f"by each device, {format_bytes(sent.total())} in a forward pass, about as much in a "
        f"backward pass, and {format_bytes(int(for_gradients))} to sum the gradients",
    )
    for what, amount in sent.most_common(_MOST_LINES):
        if amount >= _NOTABLE_SHARE * sent.total():
            yield "sent", f"{format_bytes(amount)} {what}"


def _collectives(graph: Graph, times: int) -> Iterator[tuple[str, float]]:
    for node in graph.nodes:
        if node.bodies:
            yield from _collectives(node.bodies[0], times * node.flow.trips)
            continue
        line = printable(user_line(node.source))
        for eqn in equations(node.eqn):
            if eqn.primitive.name == ATTENTION_FORWARD and (ring := eqn.params["spec"].ring):
                block = sum(nbytes(var.aval) for var in eqn.invars[1:3])
                yield f"round a ring, for {line}", times * ring.hops * block
            elif found := sending(eqn):
                name = _COLLECTIVES.get(eqn.primitive.name, eqn.primitive.name.replace("_", "-"))
                yield f"by {name}, for {line}", times * found.sent


def how_it_is_fed(batch: Any) -> Iterator[Remark]:
    leaves = by_path(Feed.of(batch).batch, "batch").items()
    specs = [f"{path} P({', '.join(map(repr, spec_of(leaf)))})" for path, leaf in leaves]
    more = ", ..." if specs[_MOST_LINES:] else ""
    yield "batch", printable(", ".join(specs[:_MOST_LINES]) + more)
