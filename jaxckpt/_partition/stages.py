"""A graph in microbatches: parts that run in turn, and so can meet only between loops.

What follows from the batch with no real work, such as a count of tokens, is made whole *ahead*. Any
other tie ends a loop: the values that cross it are kept whole, and the next loop has the next
*level*. Most losses need only one loop, in which each trip makes a term of the loss. The gradient
can then be taken within the trip, and nothing runs twice.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.dtypes import in_sum_dtype, is_narrow
from jaxckpt._common.tangents import with_derivative_of
from jaxckpt._graph.axis_rules import SliceState
from jaxckpt._graph.equations import flops, runs_once
from jaxckpt._graph.interpreter import Apply, Values, run_nodes
from jaxckpt._partition.find_rows import FoundRows
from jaxckpt._partition.layout import Demand, Read, Tie, effects_in, operands_of
from jaxckpt._partition.operations import TERM
from jaxckpt._partition.run_part import PartRun

SCOPE = "jaxckpt.microbatches"  # Names the loops that `Stages.run` makes.


def _mark(at: int) -> int:
    """A key that stands among the values for the effect of node `at`, which may have no results."""
    return ~at


class Stages:
    """Assigns each node of a graph to a loop over microbatches, or to the code between loops."""

    def __init__(self, rows: FoundRows) -> None:
        self.layout, self._refused = rows.layout, rows.bodies.refused
        self.graph, self.split = rows.layout.graph, rows.layout.split
        graph = self.graph
        # Values that no loop may make again in each trip: they have rows, or must be made once.
        self._outer = set(graph.inputs).intersection(self.layout.dims)
        self._costly = set(self.layout.varied)  # Values that cannot be made ahead.
        self._ready = collections.defaultdict[int, int](int)  # Loops until each value is whole.
        self._levels: dict[int, int] = {}  # The level of each node that must run in a loop.
        self._copies = set[int]()  # The whole values that such nodes make, alike in every trip.
        self._live = self._needed_beside(())
        self._last_effect: list[int] = []  # The latest effect's mark, which the next one waits for.
        for at in self._live:
            self._add(at)

    def _needed_beside(self, known: Sequence[int]) -> list[int]:
        """The nodes that the outputs and the effects need, if the `known` values are at hand."""
        graph, effects = self.graph, self.graph.cached(effects_in)
        read = (value for at in effects for value in graph.nodes[at].inputs)
        given = {*graph.inputs, *graph.constants, *known}
        return sorted({*effects, *graph.nodes_for([*graph.outputs, *read], given)})

    def _add(self, at: int) -> None:
        layout, node = self.layout, self.graph.nodes[at]
        way, has_rows = layout.mappings.get(at), not self._outer.isdisjoint(node.inputs)
        is_once = way is None and (runs_once(node.eqn) or layout.needs_whole_cotangent(node))
        if way or has_rows or is_once:
            self._outer.update(node.outputs)
        reads, outputs = operands_of(node, way), node.outputs
        if runs_once(node.eqn):  # An effect may read what an earlier one wrote, as to a ref.
            reads += [(mark, None) for mark in self._last_effect]
            self._last_effect, outputs = [_mark(at)], (*outputs, _mark(at))
        within = [self._level_of(v) for v, x in reads if not is_once and self._is_at_hand(v, x)]
        after = [self._ready[v] for v, x in reads if is_once or not self._is_at_hand(v, x)]
        level = max([0, *within, *after])
        is_work = way is not None and (bool(node.bodies) or flops(node.eqn) > 0)
        if is_work or level or not self._costly.isdisjoint(v for v, _ in reads):
            self._costly.update(outputs)
            if way or level in within:
                self._copies.update(set(node.outputs).difference(layout.made))
                self._levels[at], level = level, level + 1
        self._ready.update(dict.fromkeys(outputs, level))

    def _level_of(self, value: int) -> int:
        return self._levels.get(self.graph.makers.get(value, -1), 0)

    def _is_at_hand(self, value: int, state: SliceState) -> bool:
        """Whether the trip that makes `value` can also read it in this `state`."""
        is_same = isinstance(state, int) and self.layout.made.get(value) == state
        return is_same or value in self._copies

    def _crossing(self, level: int, terms: Sequence[int]) -> list[Read]:
        """The values that the loop at `level` makes for later nodes, besides those in `terms`."""
        graph, later = self.graph, set(self.graph.outputs)
        for at in self._needed_beside(terms):
            is_within = self._levels.get(at) == level
            reads = operands_of(graph.nodes[at], self.layout.mappings.get(at))
            later.update(v for v, x in reads if not (is_within and self._is_at_hand(v, x)))
        later.difference_update(terms)
        own = (graph.nodes[at] for at, each in self._levels.items() if each == level)
        return [(v, self.layout.made.get(v)) for node in own for v in node.outputs if v in later]

    def _loop(self, level: int, terms: Sequence[int] = ()) -> "Loop":
        makers = self.graph.makers

        def is_given(value: int, state: SliceState) -> bool:
            if value not in makers or value not in self._outer:
                return value in self.graph.inputs
            if (at := makers[value]) in self._levels and self._levels[at] == level:
                return value not in self._copies and state != self.layout.made.get(value)
            if state is TERM and at in self.layout.linear and terms:
                return False
            return at in self._levels or not self._is_at_hand(value, state)

        results = self._crossing(level, terms)
        wanted = [*((value, TERM) for value in terms), *results]
        demand = Demand(self.layout, wanted, is_given=is_given)
        given = [(v, x) for v, states in demand.reads.items() for x in states if is_given(v, x)]
        # A weight comes whole, for its gradient's sake, and a term is made within the trip.
        cut = {(v, x if isinstance(x, int) and v in self._outer else None) for v, x in given}
        return Loop(demand, sorted(cut, key=repr), results)

    @functools.cached_property
    def only_loop(self) -> "Loop | None":
        """The loop whose trips make the terms of the first output, if one is enough."""
        loop = self._loop(0, self.graph.outputs[:1])
        made = (value for value, _ in loop.given if value in self.graph.makers)
        return loop if self._levels and self._costly.isdisjoint(made) else None

    @functools.cached_property
    def loops(self) -> list["Loop"]:
        return [self._loop(level) for level in sorted(set(self._levels.values()))]

    @property
    def looped_share(self) -> float:
        """The share of the FLOPs that runs in loops."""
        work = {at: flops(self.graph.nodes[at].eqn) for at in self._live}
        return sum(work[at] for at in self._levels) / max(sum(work.values()), 1)

    @property
    def ties(self) -> list[Tie]:
        """The ties at which a loop must end. If there is an `only_loop`, totals are left out."""
        graph, found = self.graph, {}
        for at in self._live:
            node = graph.nodes[at]
            for value, state in operands_of(node, self.layout.mappings.get(at)):
                has_rows = value in self.layout.dims and not self._is_at_hand(value, state)
                is_cut = value in self.layout.made or value in graph.inputs
                feeds_back = at in self._levels and not (has_rows or self._is_at_hand(value, state))
                is_work = value in self._costly or flops(node.eqn) > 0
                if has_rows and is_cut and is_work and (state is None or value in graph.makers):
                    cause = self._refused.get(node.eqn, node)
                    found[value] = Tie(cause, graph.avals[value], is_total=False)
                elif feeds_back and self._ready[value] and not self.only_loop:
                    found[value] = Tie(node, graph.avals[value], is_total=True)
        return list(found.values())

    def make(self, wanted: Iterable[int], values: Values, apply: Apply, through: int = -1) -> None:
        """Add whole values to `values`, with no loop. Effects run in their order: those that come
        before any that is needed, and those up to node `through`."""
        graph, effects = self.graph, self.graph.cached(effects_in)
        nodes = set(graph.nodes_for(wanted, values))
        through = max([through, *nodes.intersection(effects)])
        due = [at for at in effects if at <= through and _mark(at) not in values]
        read = (value for at in due for value in graph.nodes[at].inputs)
        nodes.update(due, graph.nodes_for(read, values))
        run_nodes(graph, sorted(nodes), values, apply)
        values.update(dict.fromkeys(map(_mark, due)))

    def finish(self, values: Values, apply: Apply) -> list[Any]:
        """Run what remains after the last loop, and return the graph's outputs."""
        self.make(self.graph.outputs, values, apply, through=len(self.graph.nodes))
        return self.graph.results(values)

    def run(self, values: Values, widens: bool) -> list[Any]:
        """Compute the outputs by loops whose backward passes run each trip again. With `widens`, a
        16-bit value's cotangent is summed over the trips in float32."""
        for loop in self.loops:
            self.make((value for value, _ in loop.given), values, self.graph.bind)
            narrow = (v for v, state in loop.given if state is None and v in self.layout.varied)
            wide = {v: in_sum_dtype(values[v]) for v in narrow if is_narrow(self.graph.avals[v])}
            trip = jax.checkpoint(_trip(loop, values, wide if widens else {}), prevent_cse=False)
            with jax.named_scope(SCOPE):
                parts = jax.lax.map(trip, jnp.arange(self.split.count, dtype=jnp.int32))
            values |= loop.joined(parts)
        return self.finish(values, self.graph.bind)


def _trip(loop: "Loop", values: Values, wide: Values) -> Callable[[Any], list[Any]]:
    fixed = {value: jax.lax.stop_gradient(values[value]) for value in wide}

    def trip(index: Any) -> list[Any]:
        own = values | {v: with_derivative_of(fixed[v], x) for v, x in wide.items()}
        given = dict(zip(loop.given, loop.pieces(loop.given, own, index), strict=True))
        return loop.results_of(PartRun(loop.demand, given, index))

    return trip


class Loop:
    """One loop over microbatches. A trip reads `given`, whole or in part, and makes `results`."""

    def __init__(self, demand: Demand, given: list[Read], results: list[Read]) -> None:
        self.demand, self.given, self.results = demand, given, results
        self.graph, self.split = demand.layout.graph, demand.layout.split
        inputs = {(value, None) for value in self.graph.inputs}
        self.extras = [read for read in given if read not in inputs]  # Besides whole inputs.

    def pieces(self, reads: Sequence[Read], values: Values, index: Any) -> list[Any]:
        """Cut what trip `index` reads out of the whole `values`."""
        return [
            self.split.take(values[value], state, index)
            if isinstance(state, int)
            else values[value]
            for value, state in reads
        ]

    def results_of(self, run: PartRun) -> list[Any]:
        return [run.held(*each) for each in self.results]

    def joined(self, parts: Sequence[Any]) -> Values:
        """Combine the `parts` of all trips into whole results."""
        return {
            value: each[0]
            if state is None
            else self.split.combine(each, state, self.graph.avals[value])
            for (value, state), each in zip(self.results, parts, strict=True)
        }
