"""Starting each gather of a weight while the weight before it is still in use.

`gather.py` holds each gather back with a barrier, until the operation that needs it is due. Here,
in the finished gradient, each moves up to the barrier before its own. The first one of a scan's
trip moves into the trip before. So one more weight is whole at a time, and no result changes.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.barriers import barrier
from jaxckpt._common.trees import structure_of
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Node
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.opened import opened_graph
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.tidy import drop_unused
from jaxckpt._partition.sharded_weights import PICKS

_BARRIER = "optimization_barrier"

Gathers = dict[int, int]  # For each gathered value, the result of a barrier that it is made from.


def prefetching(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, a function of arrays that is not to be differentiated again."""

    def run(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        ahead = _Lookahead(jaxpr)
        values = first_values(ahead.graph, jax.tree.leaves(args))
        return structure_of(shapes).unflatten(ahead.run(values))

    return run


def _gathers_within(node: Node) -> bool:
    return any(eqn.primitive.name == "all_gather" for eqn in equations(node.eqn))


def _is_gather(node: Node) -> bool:
    return (node.name == "all_gather" or node.name in CUSTOM_DERIVATIVES) and _gathers_within(node)


def _is_cheap(node: Node) -> bool:
    return node.name in PICKS or node.primitive.is_movable(Fusion.CHEAP)


class _Lookahead:
    """The gathers of one graph, by the barrier that holds them back."""

    def __init__(self, jaxpr: Any) -> None:
        self.graph = graph = drop_unused(opened_graph(jaxpr))
        found = collections.defaultdict[int, Gathers](dict)
        for node in filter(_is_gather, graph.nodes):
            if (source := self._held_back(node.inputs[0])) is not None:
                found[graph.makers[source]][node.outputs[0]] = source
        self._sites = dict(sorted(found.items()))
        nodes = enumerate(graph.nodes)
        self._loops = [at for at, n in nodes if isinstance(n.flow, Scan) and _gathers_within(n)]
        # Through a loop that gathers weights of its own, nothing waits.
        self._next = {
            at: self._sites[later]
            for at, later in itertools.pairwise(self._sites)
            if not any(at < loop < later for loop in self._loops)
            and self._roots(self._sites[later], before=at) is not None
        }

    def run(self, values: Values, next_trip: Values | None = None) -> list[Any]:
        """The graph's results, followed by the first gathers of the trip with those inputs."""
        graph, carried = self.graph, []
        for at, node in enumerate(graph.nodes):
            if at in self._next:
                values |= self._hold_and_gather(at, values, self._next[at], values)
            elif next_trip is not None and at == max(self._sites):
                carried = [*self._hold_and_gather(at, values, self._first, next_trip).values()]
            elif at in self._loops:
                with node.context():
                    results = _run_scan(node, graph.operands(at, values))
                values.update(zip(node.outputs, results, strict=True))
            elif not (node.outputs and node.outputs[0] in values):
                run_nodes(graph, [at], values, graph.bind)
        return [*graph.results(values), *carried]

    @property
    def _first(self) -> Gathers:
        return next(iter(self._sites.values()), {})

    def inputs_of_first(self) -> set[int] | None:
        """What the first gathers are made from, or None if that takes real work."""
        return self._roots(self._first, before=0) if self._sites else None

    def first_gathers(self, inputs: Values) -> Values:
        return {value: self._made(value, inputs) for value in self._first}

    def _hold_and_gather(self, at: int, values: Values, gathers: Gathers, known: Values) -> Values:
        """Run the barrier at `at`, and start `gathers` once it and its own gathers are done."""
        node, arrived = self.graph.nodes[at], [v for v in self._sites[at] if v in values]
        sources = list(dict.fromkeys(gathers.values()))
        own = [values[value] for value in (*node.inputs, *arrived)]
        held = barrier([*own, *(self._made(source, dict(known)) for source in sources)])
        early = known | dict(zip(sources, held[len(own) :], strict=True))
        values.update(zip((*node.outputs, *arrived), held, strict=False))
        return {value: self._made(value, early) for value in gathers}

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
        """What `value` is made from, if it need not wait at a barrier."""
        node = self.graph.nodes[self.graph.makers[value]]
        return [node.inputs[node.outputs.index(value)]] if node.name == _BARRIER else node.inputs

    def _roots(self, gathers: Iterable[int], before: int) -> set[int] | None:
        """The values from before that node which give `gathers` with no other work, if any do."""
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

    def _made(self, value: int, known: Values) -> Any:
        if value not in known:
            node = self.graph.nodes[self.graph.makers[value]]
            operands = [self._made(each, known) for each in self._operands(value)]
            if node.name == _BARRIER:
                return operands[0]
            known.update(zip(node.outputs, node.bind(operands), strict=True))
        return known[value]


def _run_scan(node: Node, operands: list[Any]) -> list[Any]:
    flow, body = Scan(node.params), _Lookahead(node.params["jaxpr"])
    (consts, carry, xs), (fixed, changing, rows) = map(flow.split, (operands, body.graph.inputs))
    roots = body.inputs_of_first()
    spans_trips = roots is not None and roots.isdisjoint(changing) and flow.trips > 1
    last, step = flow.trips - 1, -1 if node.params["reverse"] else 1

    def inputs_at(index: Any) -> Values:
        stacks = {row: x for row, x in zip(rows, xs, strict=True) if row in (roots or ())}
        read = {row: jax.lax.dynamic_index_in_dim(x, index, 0, False) for row, x in stacks.items()}
        return body.graph.constants | dict(zip(fixed, consts, strict=True)) | read

    first = body.first_gathers(inputs_at(0 if step == 1 else last)) if spans_trips else {}

    def trip(carried: list[Any], given: tuple[Any, list[Any]]) -> list[Any]:
        (index, row), count = given, len(carry)
        values = first_values(body.graph, [*consts, *carried[:count], *row])
        values.update(zip(first, carried[count:], strict=True))
        # The last trip gathers its own weights once more, for nothing.
        results = body.run(values, inputs_at(jnp.clip(index + step, 0, last)) if first else None)
        outputs = len(body.graph.outputs)
        return [*results[:count], *results[outputs:], *results[count:outputs]]

    start = [*carry, *first.values()]
    ends, ys = flow.scan(trip, start, (jnp.arange(flow.trips), xs), flow.trips)
    return [*ends[: len(carry)], *ys]
