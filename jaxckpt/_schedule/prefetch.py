"""Starting each gather of a weight while the weight before it is still in use.

`_partition/sharded_weights.py` holds each gather back with a barrier, until its operation is due.
Here, in the finished gradient, each gather moves up to the previous gather's barrier. A trip's
first gather moves into the trip before. One more weight is whole at a time, and no result changes.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jaxckpt._common.barriers import barrier
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.opened import opened_graph
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._partition.sharded_weights import PICKS
from jaxckpt._schedule.lookahead import Trip, TripResults, scan_with_lookahead

_BARRIER = "optimization_barrier"

Sources = dict[int, int]  # For each gathered value, the result of a barrier that it is made from.


class Prefetch(Rewrite):
    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        return _Gathers(graph).run(first_values(graph, args))


def _gathers_within(node: Node) -> bool:
    return any(eqn.primitive.name == "all_gather" for eqn in equations(node.eqn))


def _is_gather(node: Node) -> bool:
    return (node.name == "all_gather" or node.name in CUSTOM_DERIVATIVES) and _gathers_within(node)


def _is_cheap(node: Node) -> bool:
    return node.name in PICKS or node.primitive.is_movable(Fusion.CHEAP)


class _Gathers:
    """The gathers of one graph, by the barrier that holds them back."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        found = collections.defaultdict[int, Sources](dict)
        for node in filter(_is_gather, graph.nodes):
            if (source := self._held_back(node.inputs[0])) is not None:
                found[graph.makers[source]][node.outputs[0]] = source
        self._sites = dict(sorted(found.items()))
        nodes = enumerate(graph.nodes)
        self._loops = [at for at, n in nodes if isinstance(n.flow, Scan) and _gathers_within(n)]
        # No gather moves up across a loop that gathers weights of its own.
        self._next = {
            at: self._sites[later]
            for at, later in itertools.pairwise(self._sites)
            if not any(at < loop < later for loop in self._loops)
            and self._roots(self._sites[later], before=at) is not None
        }

    def run(self, values: Values, next_trip: Values | None = None) -> list[Any]:
        """Return the graph's results, and then the first gathers for the inputs `next_trip`."""
        graph, carried = self.graph, []
        for at, node in enumerate(graph.nodes):
            if at in self._next:
                values |= self._hold_and_gather(at, values, self._next[at], values)
            elif next_trip is not None and at == max(self._sites):
                carried = [*self._hold_and_gather(at, values, self.first, next_trip).values()]
            elif at in self._loops:
                with node.context():
                    results = _run_scan(node, graph.operands(at, values))
                values.update(zip(node.outputs, results, strict=True))
            elif not (node.outputs and node.outputs[0] in values):
                run_nodes(graph, [at], values, graph.bind)
        return [*graph.results(values), *carried]

    @property
    def first(self) -> Sources:
        return next(iter(self._sites.values()), {})

    def inputs_of_first(self) -> set[int] | None:
        """The inputs that give the first gathers, or None if making those takes real work."""
        return self._roots(self.first, before=0) if self._sites else None

    def _hold_and_gather(self, at: int, values: Values, gathers: Sources, known: Values) -> Values:
        """Run the barrier at `at`, and start `gathers` once it and its own gathers are done."""
        node, arrived = self.graph.nodes[at], [v for v in self._sites[at] if v in values]
        sources = list(dict.fromkeys(gathers.values()))
        own = [values[value] for value in (*node.inputs, *arrived)]
        held = barrier([*own, *(self.made(source, dict(known)) for source in sources)])
        early = known | dict(zip(sources, held[len(own) :], strict=True))
        values.update(zip((*node.outputs, *arrived), held, strict=False))
        return {value: self.made(value, early) for value in gathers}

    def _held_back(self, value: int) -> int | None:
        while (at := self.graph.makers.get(value)) is not None:
            node = self.graph.nodes[at]
            if node.name == _BARRIER:
                return value
            if not (_is_cheap(node) and node.inputs):
                break
            value = node.inputs[0]
        return None

    def _operands(self, value: int) -> Sequence[int]:
        """The values that `value` is made from. A barrier's result needs only its own operand."""
        node = self.graph.nodes[self.graph.makers[value]]
        return [node.inputs[node.outputs.index(value)]] if node.name == _BARRIER else node.inputs

    def _roots(self, gathers: Iterable[int], before: int) -> set[int] | None:
        """The values made before node `before` that cheaply give `gathers`, or None if none do."""
        graph, roots, seen = self.graph, set(), set()
        waiting = [operand for value in gathers for operand in self._operands(value)]
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            if (at := graph.makers.get(value, -1)) < before:
                roots.add(value)
            elif graph.nodes[at].name == _BARRIER or _is_cheap(graph.nodes[at]):
                waiting += self._operands(value)
            else:
                return None
        return roots

    def made(self, value: int, known: Values) -> Any:
        if value not in known:
            node = self.graph.nodes[self.graph.makers[value]]
            operands = [self.made(each, known) for each in self._operands(value)]
            if node.name == _BARRIER:
                return operands[0]
            known.update(zip(node.outputs, node.bind(operands), strict=True))
        return known[value]


def _run_scan(node: Node, operands: list[Any]) -> list[Any]:
    flow, body = Scan(node.params), _Gathers(opened_graph(node.params["jaxpr"]))
    (consts, carry, xs), (fixed, changing, rows) = map(flow.split, (operands, body.graph.inputs))
    roots = body.inputs_of_first()
    spans_trips = roots is not None and roots.isdisjoint(changing) and flow.trips > 1

    def inputs_at(index: Any) -> Values:
        stacks = {row: x for row, x in zip(rows, xs, strict=True) if row in (roots or ())}
        read = {row: jax.lax.dynamic_index_in_dim(x, index, 0, False) for row, x in stacks.items()}
        return body.graph.constants | dict(zip(fixed, consts, strict=True)) | read

    def fetch_first(index: int) -> list[Any]:
        inputs = inputs_at(index) if spans_trips else {}
        return [body.made(value, inputs) for value in body.first if spans_trips]

    def run_trip(trip: Trip) -> TripResults:
        values = first_values(body.graph, [*consts, *trip.carry, *trip.x])
        values.update(zip(body.first, trip.fetched, strict=False))
        results = body.run(values, inputs_at(trip.next_index) if spans_trips else None)
        outputs = len(body.graph.outputs)
        return TripResults(results[: len(carry)], results[outputs:], results[len(carry) : outputs])

    last, ys = scan_with_lookahead(flow, run_trip, fetch_first, carry, xs)
    return [*last, *ys]
