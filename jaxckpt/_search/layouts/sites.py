"""A layout's choices: a *site* for each operation, with the ways in which it can run.

A loop, branch or checkpoint is *opened*: each node in its bodies gets a site, and so does each of
its operands and results, which only passes a value on. Operations that the same line of code made
for the same shapes, as in equal layers, have one key and so share their choice.
"""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxckpt._axes.bodies import shifted
from jaxckpt._graph.axis_rules import AxisMapping, SliceState
from jaxckpt._graph.control_flow import Checkpoint, Cond, Jit, Scan
from jaxckpt._graph.cotangents import varied_values
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._partition.inner_programs import PartsOfBodies
from jaxckpt._partition.operations import mappings_of
from jaxckpt._search.layouts.prices import Prices


class Way(NamedTuple):
    inputs: tuple[SliceState, ...]
    outputs: tuple[SliceState, ...]
    seconds: float = 0


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    is_varied: bool
    times: int = 1  # How often it is made in one run of the loss.
    is_weight: bool = False  # It is a weight, or is made cheaply from weights alone.


@dataclasses.dataclass(eq=False)
class Site:
    key: Hashable
    ways: Sequence[Way]  # The first has every value whole.
    reads: list[Value | None]  # None for a constant.
    makes: list[Value]
    times: int = 1


class Sites:
    """All sites of a graph. `inputs` are the sites that make its inputs."""

    def __init__(self, graph: Graph, inputs: Sequence[Site], prices: Prices) -> None:
        self._prices, self._bodies = prices, PartsOfBodies(prices.split)
        self._ways: dict[Hashable, list[Way]] = {}
        self._numbers: dict[Hashable, int] = {}
        self.all = list(inputs)
        self.of_nodes: dict[Node, Site] = {}
        self.of_operands: dict[Node, list[Site]] = {}  # For the opened nodes.
        results = self._add_graph(graph, [site.makes[0] for site in inputs], (), 1)
        self.all.append(Site("results", [Way((None,) * len(results), ())], results, []))

    def _add_graph(
        self, graph: Graph, inputs: Sequence[Value], within: Hashable, times: int
    ) -> list[Value | None]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        varied = varied_values(graph, (at for at, value in values.items() if value.is_varied))
        for node, origin in zip(graph.nodes, _origins(graph), strict=True):
            key: Hashable = self._numbers.setdefault((within, origin), len(self._numbers))
            reads = [values.get(value) for value in node.inputs]
            makes = [Value(graph.avals[value], value in varied, times) for value in node.outputs]
            values.update(zip(node.outputs, makes, strict=True))
            if node.bodies and node.flow.trips and isinstance(node.flow, _OPENED):
                self._add_opened(node, Site(key, (), reads, makes, times))
                continue
            is_cheap = node.primitive.is_movable(Fusion.CHEAP)
            for value in makes if is_cheap and any(reads) else ():
                value.is_weight = all(
                    x.is_weight and x.aval.size == value.aval.size for x in reads if x
                )
            key = key, tuple(value in varied for value in node.inputs)
            if key not in self._ways:
                self._ways[key] = self._ways_of(graph, node, varied)
            self.of_nodes[node] = Site(key, self._ways[key], reads, makes, times)
            self.all.append(self.of_nodes[node])
        return [values.get(value) for value in graph.outputs]

    def _add_opened(self, node: Node, whole: Site) -> None:
        flow, own, times = node.flow, node.flow.own_operands, whole.times
        carries, is_scan = flow.carries, isinstance(flow, Scan)
        # A carry that begins as a constant is still differentiated from its second trip on.
        is_varied = any(value and value.is_varied for value in whole.reads)
        operands = []
        for at, value in enumerate(node.bodies[0].inputs):
            outer, aval = whole.reads[own + at], node.bodies[0].avals[value]
            varies = is_varied if at in carries else bool(outer and outer.is_varied)
            is_weight = at not in carries and bool(outer and outer.is_weight)
            inner = Value(aval, varies, times * flow.trips, is_weight)
            shift = int(is_scan and at >= carries.stop)
            ways = [Way((*shifted([x], shift),), (x,)) for x in self._states(aval)]
            operands.append(Site((whole.key, "operand", at), ways, [outer], [inner]))
        self.all += operands
        self.of_operands[node] = operands
        given = [site.makes[0] for site in operands]
        results = [
            self._add_graph(body, given, (whole.key, at), times * flow.trips)
            for at, body in enumerate(node.bodies)
        ]
        for at, (made, *found) in enumerate(zip(whole.makes, *results, strict=True)):
            if at < len(carries):  # A carry is split alike before, within and after the loop.
                site = operands[carries[at]]
                site.ways = [Way(way.inputs * 2, way.outputs * 2) for way in site.ways]
                site.reads, site.makes = [*site.reads, *found], [*site.makes, made]
            else:
                states = self._states(node.bodies[0].avals[node.bodies[0].outputs[at]])
                ways = [Way((x,) * len(found), (*shifted([x], is_scan),)) for x in states]
                self.all.append(Site((whole.key, "result", at), ways, found, [made]))

    def _states(self, aval: Any) -> list[int | None]:
        sizes = enumerate(getattr(aval, "shape", ()))
        return [None, *(dim for dim, size in sizes if self._prices.split.can_split(size))]

    def _ways_of(self, graph: Graph, node: Node, varied: Collection[int]) -> list[Way]:
        is_varied = any(value in varied for value in node.inputs)
        whole = (None,) * len(node.inputs), (None,) * len(node.outputs)
        found: dict[Any, float] = {whole: self._prices.of_node(graph, node, None, is_varied)}
        for mapping in self._mappings(graph, node, varied):
            if mapping[:2] not in found:
                found[mapping[:2]] = self._prices.of_node(graph, node, mapping, is_varied)
        return [Way(ins, outs, seconds) for (ins, outs), seconds in found.items()]

    def _mappings(self, graph: Graph, node: Node, varied: Collection[int]) -> Iterator[AxisMapping]:
        yield from mappings_of(graph, node, self._prices.split, lambda _: True, may_try=True)
        if node.primitive.axis_rule is not None:
            return
        # Try each dimension of the largest operands, splitting all operands of that shape alike.
        shapes = [getattr(graph.avals[value], "shape", ()) for value in node.inputs]
        ranked = sorted(node.inputs, key=lambda value: -nbytes(graph.avals[value]))
        starts = (
            (graph.avals[value].shape, dim)
            for value in ranked[:_MOST_OPERANDS]
            for dim in self._states(graph.avals[value])[1:]
        )
        tries = (tuple(dim if x == shape else None for x in shapes) for shape, dim in starts)
        varies = [value in varied for value in node.inputs]
        found = (self._bodies.mapping(graph, node, x, varies, False) for x in dict.fromkeys(tries))
        yield from filter(None, found)


_OPENED = Scan | Cond | Checkpoint | Jit
_MOST_OPERANDS = 3


def _origins(graph: Graph) -> Iterator[Hashable]:
    """For each node: its call stack, its place among that stack's nodes, its name and its types."""
    before, place = None, 0
    for node in graph.nodes:
        codes, lines = node.source.traceback.raw_frames() if node.source.traceback else ([node], ())
        calls = *map(id, codes), *lines
        before, place = calls, place + 1 if calls == before else 0
        types = tuple(graph.avals[value] for value in (*node.inputs, *node.outputs))
        yield calls, place, node.name, types
