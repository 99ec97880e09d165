"""Running the operations that read gradients, such as an optimizer's, within the backward pass."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax

from jaxckpt._common.barriers import barrier
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._schedule.backward.fused_scan import FusedScan, reduced_by_layer
from jaxckpt._schedule.backward.timetable import Timetable, stacked_results


@dataclasses.dataclass(frozen=True)
class Interleave(Rewrite):
    """Moves the readers of gradients into the graph's one backward pass, which must be `marked`."""

    overwritten: int  # How many of the first results take the places of the first arguments.
    on_host: Collection[int] = ()  # The positions of the arguments that are in host memory.

    def timetable(self, graph: Graph) -> Timetable | None:
        """The graph's timetable, or None if the graph must run as it was written."""
        pairs = zip(graph.outputs[: self.overwritten], graph.inputs, strict=False)
        replaced = {
            new: old for new, old in pairs if _are_alike(graph.avals[new], graph.avals[old])
        }
        return Timetable.of(graph, replaced)

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        timetable, values = self.timetable(graph), first_values(graph, args)
        forward = range(len(graph.nodes) if timetable is None else timetable.start + 1)
        run_nodes(graph, forward, values, graph.bind)
        if timetable is not None:
            on_host = {graph.inputs[at] for at in self.on_host}
            values = _run_backward_passes(timetable, values, on_host)
        return graph.results(values)


def _are_alike(new: Any, old: Any) -> bool:
    return (new.shape, new.dtype) == (old.shape, old.dtype)


def _hold_together(values: Values, group: Iterable[int]) -> None:
    """Put `group` through one barrier, so that each value's readers wait for the whole group."""
    arrays = [v for v in dict.fromkeys(group) if isinstance(values[v], jax.core.Tracer)]
    if len(arrays) > 1:
        values.update(zip(arrays, barrier([values[value] for value in arrays]), strict=True))


def _run_backward_passes(timetable: Timetable, values: Values, on_host: set[int]) -> Values:
    kept = _reduce_inputs(timetable, values)
    for run in range(timetable.passes):
        if kept:  # The compiler must neither merge two backward passes nor run them side by side.
            _hold_together(values, [timetable.seed, *kept, *timetable.replaced.values()])
        is_last = run + 1 == timetable.passes
        kept = list(timetable.graph.outputs) if is_last else timetable.kept_from(run)
        found = _BackwardPass(timetable, values, kept, on_host).run()
        values |= {value: found[value] for value in kept}
    return values


def _reduce_inputs(timetable: Timetable, values: Values) -> list[int]:
    """Add the results of `reductions_of_inputs` to `values`, and return their indices. Barriers
    make the reductions run one at a time, since a compiler may store the operand of each."""
    graph, done = timetable.graph, list[int]()
    for at in timetable.reductions_of_inputs:
        node = graph.nodes[at]
        needed = graph.nodes_for(node.outputs, values)
        read = (value for each in needed for value in graph.nodes[each].inputs)
        large = [value for value in read if value in values and timetable.is_large(value)]
        _hold_together(values, [*done[-1:], *large])
        values |= reduced_by_layer(timetable, at, values)
        done += node.outputs
    return done


class _BackwardPass:
    """Runs as much of one backward pass and the tail as it takes to make the `wanted` values."""

    def __init__(
        self, timetable: Timetable, values: Values, wanted: Sequence[int], on_host: set[int]
    ) -> None:
        self._timetable, self._graph, self._on_host = timetable, timetable.graph, on_host
        self._values, self._wanted = dict(values), set(wanted)
        self._nodes = self._graph.nodes_for(wanted, values)
        self._waiting = set(self._nodes)
        self._loose: list[int] = []  # Values for the next barrier, if they are still needed then.

    def run(self) -> Values:
        due = self._due()
        for at in self._nodes:
            if at in self._timetable.backward:
                self._run_backward(at, due[at])
                self._use_gradients([each for each in due[at] if each in self._waiting])
        self._make(self._wanted)
        return self._values

    def _due(self) -> dict[int, list[int]]:
        """For each backward node, the other nodes that can run right after it."""
        timetable, due, made_at = self._timetable, collections.defaultdict(list), dict[int, int]()
        for at in self._nodes:
            node, time = self._graph.nodes[at], at
            if at not in timetable.backward:
                last_read = timetable.not_before.get(at, -1)
                time = last_read if last_read in self._waiting else -1
                time = max([time, *(made_at.get(value, -1) for value in node.inputs)])
                due[time].append(at)
            made_at |= {value: time for value in node.outputs if value not in self._values}
        return due

    def _run_backward(self, at: int, candidates: list[int]) -> None:
        node, fused = self._graph.nodes[at], None
        if stacked_results(node):
            fused = FusedScan(self._timetable, at, candidates, self._values, self._on_host)
        if fused is None or self._timetable.anchored.isdisjoint(fused.mappings):
            self._make(node.inputs)
            run_nodes(self._graph, [at], self._values, self._graph.bind)
            self._waiting.remove(at)
            self._loose += node.outputs
            return
        self._waiting -= {at, *fused.mappings}
        made = (v for each in (at, *fused.mappings) for v in self._graph.nodes[each].outputs)
        results = fused.run(self._whole, set(filter(self._is_needed, made)))
        self._values |= results
        self._loose += results

    def _use_gradients(self, due: list[int]) -> None:
        """Run the anchored nodes among `due`, and make the backward pass wait for them."""
        nodes, timetable = self._graph.nodes, self._timetable
        if not (anchored := [at for at in due if at in timetable.anchored]):
            return
        if any(at in timetable.not_before for at in anchored):  # Avoids a copy of the old weight.
            self._hold(v for at in anchored for v in nodes[at].inputs if v in timetable.instants)
        made = [value for at in anchored for value in nodes[at].outputs]
        self._make(made)
        self._hold(made)

    def _hold(self, more: Iterable[int]) -> None:
        graph, backward = self._graph, self._timetable.backward & self._waiting
        held = [v for v in (*self._loose, *more) if v in self._values and self._is_needed(v)]
        # Through a barrier, a broadcast would have to be stored.
        held = [v for v in held if graph.nodes[graph.makers[v]].name != "broadcast_in_dim"]
        _hold_together(self._values, held)
        self._loose = [v for v in held if not backward.isdisjoint(graph.readers.get(v, ()))]

    def _is_needed(self, value: int) -> bool:
        readers = self._graph.readers.get(value, ())
        return value in self._wanted or not self._waiting.isdisjoint(readers)

    def _make(self, wanted: Iterable[int]) -> None:
        nodes = self._graph.nodes_for(wanted, self._values)
        run_nodes(self._graph, nodes, self._values, self._graph.bind)
        self._waiting.difference_update(nodes)

    def _whole(self, value: int) -> Any:
        self._make([value])
        return self._values[value]
