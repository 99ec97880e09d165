"""What a step's work and collectives take on the devices of one axis, in seconds."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from jaxckpt._axes.split import Split
from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._graph.axis_rules import ATTENTION, ATTENTION_FORWARD, AxisMapping, SliceState
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._partition.layout import Demand, Inner
from jaxckpt._partition.moves import Move, moves_of, moves_within, sent_to_change
from jaxckpt._partition.operations import split_sizes
from jaxckpt._partition.striped import Striped, is_left_unused
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS
from jaxckpt._search.model.roofline import seconds
from jaxckpt._targets.hardware import Hardware

_LAUNCHES_PER_COLLECTIVE = 8  # A collective waits for all devices, and prevents fusion.
_UPDATE_SWEEPS = 8  # How often an optimizer reads or writes an array of a weight's size.
_TILES_OVER_KERNEL = 3  # How many times longer attention takes without its fused kernel.


@dataclasses.dataclass(frozen=True)
class Prices:
    hardware: Hardware
    split: Split
    span: int  # As in `Hardware.sending_seconds`.

    def of_sending(self, sent: float) -> float:
        return self.hardware.sending_seconds(sent, self.split.count, self.span)

    def of_change(self, aval: Any, held: SliceState, wanted: SliceState, is_varied: bool) -> float:
        if held is None or held == wanted:
            return 0.0
        return self._of_collective(sent_to_change(aval, held, wanted, self.split.count), is_varied)

    def _of_collective(self, sent: float, is_varied: bool) -> float:
        start = _LAUNCHES_PER_COLLECTIVE * self.hardware.launch_seconds("")
        return (1 + is_varied) * (start + self.of_sending(sent))

    def _of_moves(self, moves: Iterable[Move]) -> float:
        return sum(move.times * self._of_collective(move.sent, move.is_varied) for move in moves)

    def of_weight(self, aval: Any, is_trained: bool, is_split: bool, is_gathered: bool) -> float:
        """What a weight costs outside the loss. One that `is_split` is used in parts, and never
        sent. One that `is_gathered` is stored in parts, and used whole in both passes."""
        count = self.split.count
        update = is_trained * _UPDATE_SWEEPS * nbytes(aval) / self.hardware.bytes_per_second
        if is_split:
            return update / count
        gradient = nbytes(aval.update(dtype=sum_dtype(aval.dtype))) if is_trained else 0
        moved = gradient + (2 * nbytes(aval) if is_gathered else gradient)
        rate = self.of_sending(1) - self.of_sending(0)  # Batching or overlap hides the latency.
        return moved * (count - 1) / count * rate + update / (count if is_gathered else 1)

    @functools.cached_property
    def _forward(self) -> dict[Any, float]:
        return {}

    def of_whole(self, node: Node) -> float:
        """The time of the node's forward pass on one device."""
        if node.eqn not in self._forward:
            inner = (self.of_whole(x) for body in node.bodies[:1] for x in body.nodes)
            own = node.flow.trips * sum(inner) if node.bodies else seconds(node.eqn, self.hardware)
            self._forward[node.eqn] = own
        return self._forward[node.eqn]

    def of_node(self, graph: Graph, node: Node, way: AxisMapping | None, is_varied: bool) -> float:
        """The time of both passes of `node`, with any collectives within it."""
        moves = moves_within(graph, node, way, self.split.count, is_varied) if way else ()
        return self._work(graph, node, way, is_varied) + self._of_moves(moves)

    def of_program(self, demand: Demand) -> float:
        return self._work_of(demand, is_varied=False) + self._of_moves(moves_of(demand))

    def on_one_device(self, demand: Demand) -> float:
        layout = demand.layout
        nodes = (layout.graph.nodes[at] for at in demand.ways)
        return sum(self._work(layout.graph, x, None, layout.is_varied(x)) for x in nodes)

    def _work_of(self, demand: Demand, is_varied: bool) -> float:
        layout, nodes = demand.layout, demand.layout.graph.nodes
        return sum(
            self._work(layout.graph, nodes[at], way, is_varied or layout.is_varied(nodes[at]))
            for at, ways in demand.ways.items()
            for way in ways
        )

    def _of_run(self, graph: Graph, node: Node) -> float:
        """`of_whole`, but an attention's two nodes both count under the second one's layout."""
        if is_left_unused(graph, node):
            return 0.0
        first = node.name == ATTENTION and graph.made_by(node.inputs[0], ATTENTION_FORWARD)
        return self.of_whole(node) + (self.of_whole(first) if first else 0)

    def _work(self, graph: Graph, node: Node, way: AxisMapping | None, is_varied: bool) -> float:
        whole = self._of_run(graph, node) * (GRADIENT_IN_FORWARDS if is_varied else 1)
        if way and isinstance(way.inside, Inner) and way.inside.programs:
            demand = way.inside.programs[0].demand
            return way.inside.trips * self._work_of(demand, is_varied and demand.layout.in_rule)
        if way is None or not (sizes := split_sizes(graph, node, way)):
            return whole
        if isinstance(way.inside, Striped) and node.params["spec"].kernel:
            whole *= 1 if way.inside.spec.kernel else _TILES_OVER_KERNEL
        return whole * self.split.along(sizes[-1]).narrow(sizes[-1]) / sizes[-1]
