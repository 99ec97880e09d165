"""A backward scan that also uses up the gradients of its stacked weights, a layer in each trip."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.node_parts import (
    bind_part,
    joined,
    mapping_in_parts,
    mapping_to_make,
    part_of,
)
from jaxckpt._common.barriers import barrier
from jaxckpt._graph.axis_rules import AxisMapping, SliceState
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.interpreter import Values, run_graph, run_nodes
from jaxckpt._schedule.backward.timetable import Schedule, stacked_results


class FusedScan:
    """The scan at `at`, with those of `candidates` that can run on one trip's share of its results.

    `candidates` are the nodes that wait for this scan and for nothing later. A stack that one of
    them replaces is carried through the trips, and each overwrites its own rows after reading them.
    If that stack is `on_host`, each trip reads the next one's layer while it works.
    """

    def __init__(
        self,
        schedule: Schedule,
        at: int,
        candidates: Sequence[int],
        known: Values,
        on_host: set[int],
    ) -> None:
        self._schedule, self._graph, self._on_host = schedule, schedule.graph, on_host
        self._node = self._graph.nodes[at]
        self._flow = Scan(self._node.params)
        self.mappings: dict[int, AxisMapping] = {}  # Of the nodes that join it.
        self._states: dict[int, SliceState] = {
            value: 0 for value in stacked_results(self._node) if value not in known
        }
        self._known = known
        late = set(self._node.outputs) - self._states.keys() - known.keys()
        for each in candidates:
            node = self._graph.nodes[each]
            dims: list[Any] = [self._states.get(value) for value in node.inputs]
            mapping = None
            if late.isdisjoint(node.inputs) and any(dim is not None for dim in dims):
                mapping = mapping_in_parts(self._graph, node, dims, self._flow.trips)
            if mapping is None:
                late.update(node.outputs)
                continue
            self.mappings[each] = mapping
            made = dict(zip(node.outputs, mapping.outputs, strict=True))
            self._states |= made
            late.update(value for value, state in made.items() if not isinstance(state, int))

    def run(self, whole: Callable[[int], Any], needed: Collection[int]) -> Values:
        """Those of its results that are `needed` afterwards. `whole` gives any earlier value."""
        graph, flow, states = self._graph, self._flow, self._states
        results = [value for value in states if value in needed]
        in_place = {
            old: new
            for new in results
            if (old := self._schedule.replaced.get(new)) is not None
            and isinstance(states[new], int)
        }
        stacked = [value for value in results if value not in in_place.values()]
        trip = _Trip(
            self._schedule, flow.trips, {old: states[new] for old, new in in_place.items()}
        )
        for at, mapping in self.mappings.items():
            for value, dim in zip(graph.nodes[at].inputs, mapping.inputs, strict=True):
                if value not in states:
                    trip.prepare(value, dim, self._known, whole)
        consts, first, xs = flow.split(self._node.inputs)
        # A stack that is being overwritten must be read from the carry, or it would be copied.
        rows = {x: whole(x) for x in xs if trip.carried.get(self._schedule.source_of(x)) != 0}
        constants, (inner,) = [whole(value) for value in consts], self._node.bodies
        early = sorted(self._on_host & {self._schedule.source_of(x) for x in xs if x not in rows})
        step, first_index = (-1, flow.trips - 1) if flow.params["reverse"] else (1, 0)

        def read_early(stacks: Values, index: Any) -> list[Any]:
            at = jnp.clip(index, 0, flow.trips - 1)
            return [part_of(stacks[stack], 0, at, flow.trips) for stack in early]

        def body(carry: list[Any], given: tuple[Any, Values]) -> list[Any]:
            (index, rows), own, others = given, carry[: len(first)], carry[len(first) :]
            stacks = dict(zip(in_place, others, strict=False))
            parts, ahead = _Parts(trip, index, stacks), read_early(stacks, index + step)
            parts.made |= {(x, 0): row for x, row in zip(early, others[len(stacks) :], strict=True)}
            layer = [rows[x] if x in rows else parts.row_of_view(x) for x in xs]
            made = run_graph(inner, [*constants, *own, *layer], inner.bind)
            ys = zip(stacked_results(self._node), made[len(first) :], strict=True)
            parts.made |= {(v, 0): jnp.asarray(row)[None] for v, row in ys if v in states}
            for at, mapping in self.mappings.items():
                parts.run(at, mapping)
            # With this, all reading of the stacks is over before any of them is written.
            ready = [parts.made[value, states[value]] for value in results]
            held = barrier([*made[: len(first)], *ready, *ahead])
            new = dict(zip(results, held[len(first) :], strict=False))
            ahead = held[len(first) + len(ready) :]
            written = [parts.written(old, new[value]) for old, value in in_place.items()]
            return [*held[: len(first)], *written, *ahead, *(new[value] for value in stacked)]

        start = [whole(value) for value in (*first, *in_place)]
        start += read_early({stack: whole(stack) for stack in early}, first_index)
        with self._node.context():
            last, ys = flow.scan(body, start, (jnp.arange(flow.trips), rows), flow.trips)
        found = dict(
            zip((*self._node.outputs[: len(first)], *in_place.values()), last, strict=False)
        )
        pairs = zip(stacked, ys, strict=True)
        return found | {v: joined(y, states[v], graph.avals[v]) for v, y in pairs}


def reduced_by_layer(schedule: Schedule, at: int, known: Values) -> Values:
    """The small results of the node at `at`. If it reads a stack, it runs on a layer at a time."""
    graph, values = schedule.graph, dict(known)
    node = graph.nodes[at]

    def whole(value: int) -> Any:
        run_nodes(graph, graph.nodes_for([value], values), values, graph.bind)
        return values[value]

    dims = [0 if schedule.is_large(value) else None for value in node.inputs]
    shape = graph.avals[node.inputs[dims.index(0)]].shape
    mapping = mapping_in_parts(graph, node, dims, shape[0]) if len(shape) > 2 else None
    if mapping is None:
        return {value: whole(value) for value in node.outputs}
    trip = _Trip(schedule, shape[0], {})
    for value, dim in zip(node.inputs, mapping.inputs, strict=True):
        trip.prepare(value, dim, known, whole)
    results = list(zip(node.outputs, mapping.outputs, strict=True))

    def layer(index: jax.Array) -> list[Any]:
        parts = _Parts(trip, index, {})
        parts.run(at, mapping)
        return [parts.made[result] for result in results]

    pairs = zip(results, jax.lax.map(layer, jnp.arange(shape[0])), strict=True)
    return {value: joined(parts, state, graph.avals[value]) for (value, state), parts in pairs}


class _Trip:
    """Where a trip gets its share of each value that the scan does not make."""

    def __init__(self, schedule: Schedule, count: int, carried: dict[int, Any]) -> None:
        self.schedule, self.count = schedule, count
        self.carried = carried  # The stacks that are overwritten, and along which dimension.
        self.wholes: Values = {}
        self.makers: dict[tuple[int, SliceState], AxisMapping] = {}

    def prepare(self, value: int, dim: Any, known: Values, whole: Callable[[int], Any]) -> None:
        """A part of a large value that is not `known` yet, such as a decayed moment, is made from
        parts of its operands where that is possible, so that the whole is never made."""
        graph = self.schedule.graph
        if (value, dim) in self.makers:
            return
        mapping = None
        if dim is not None and value not in known and self.schedule.is_large(value):
            mapping = mapping_to_make(graph, graph.nodes[graph.makers[value]], dim, self.count)
        if mapping is None:
            self.wholes[value] = whole(value)
            return
        self.makers[value, dim] = mapping
        for operand, own in zip(
            graph.nodes[graph.makers[value]].inputs, mapping.inputs, strict=True
        ):
            self.prepare(operand, own, known, whole)


class _Parts:
    """The shares of values in the trip at `index`, by value and dimension."""

    def __init__(self, trip: _Trip, index: jax.Array, stacks: Values) -> None:
        self._trip, self._index, self._stacks = trip, index, stacks
        self._graph = trip.schedule.graph
        self.made: dict[tuple[int, SliceState], Any] = {}

    def run(self, at: int, mapping: AxisMapping) -> None:
        node = self._graph.nodes[at]
        operands = [self._read(*pair) for pair in zip(node.inputs, mapping.inputs, strict=True)]
        results = bind_part(node, mapping, operands, self._index, self._trip.count)
        self.made.update(zip(zip(node.outputs, mapping.outputs, strict=True), results, strict=True))

    def row_of_view(self, value: int) -> jax.Array:
        part = self._read(self._trip.schedule.source_of(value), 0)
        return part.reshape(self._graph.avals[value].shape[1:])

    def written(self, stack: int, part: jax.Array) -> jax.Array:
        dim = self._trip.carried[stack]
        start = self._index * part.shape[dim]
        return jax.lax.dynamic_update_slice_in_dim(self._stacks[stack], part, start, dim)

    def _read(self, value: int, dim: Any) -> Any:
        trip = self._trip
        if (value, dim) in self.made:
            return self.made[value, dim]
        if dim is None:
            return trip.wholes[value]
        if (value, dim) in trip.makers:
            self.run(self._graph.makers[value], trip.makers[value, dim])
            return self.made[value, dim]
        # Along another dimension, earlier trips have overwritten some of what this one would read.
        whole = self._stacks[value] if trip.carried.get(value) == dim else trip.wholes[value]
        self.made[value, dim] = part_of(whole, dim, self._index, trip.count)
        return self.made[value, dim]
