"""A backward scan that also uses up the gradients of its stacked weights, a layer in each trip."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._axes.deferred import DeferredParts, Reader
from jaxckpt._axes.node_parts import mapping_in_parts, mapping_to_make
from jaxckpt._axes.split import Split
from jaxckpt._common.barriers import barrier
from jaxckpt._graph.axis_rules import AxisMapping, SliceState
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.interpreter import Values, run_graph, run_nodes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._schedule.backward.timetable import Timetable, stacked_results
from jaxckpt._schedule.lookahead import Trip, TripResults, scan_with_lookahead


class FusedScan:
    """The scan at `at`, fused with the `candidates` that can run on one trip's row of its results.

    `candidates` are the nodes that wait for this scan and for nothing later. A stack that one of
    them replaces is carried through the trips, and each trip overwrites its rows after reading
    them. If that stack is `on_host`, each trip fetches the next trip's layer while it works.
    """

    def __init__(
        self,
        timetable: Timetable,
        at: int,
        candidates: Sequence[int],
        known: Values,
        on_host: set[int],
    ) -> None:
        self._timetable, self._graph, self._on_host = timetable, timetable.graph, on_host
        self._node = self._graph.nodes[at]
        self._flow = Scan(self._node.params)
        self.mappings: dict[int, AxisMapping] = {}  # For the nodes that join the scan.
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
        """Run the scan, and return the `needed` results. `whole` gives any earlier value."""
        graph, flow, states = self._graph, self._flow, self._states
        results = [value for value in states if value in needed]
        in_place = {
            old: new
            for new in results
            if (old := self._timetable.replaced.get(new)) is not None
            and isinstance(states[new], int)
        }
        stacked = [value for value in results if value not in in_place.values()]
        dims: dict[int, Any] = {old: states[new] for old, new in in_place.items()}
        layers = _Layers(self._timetable, flow.trips, self._known, whole)
        own_rows = (value for value in stacked_results(self._node) if value in states)
        layers.known |= {(value, 0): _Stored(value, None) for value in own_rows}
        calls = [layers.defer(at, mapping) for at, mapping in self.mappings.items()]
        consts, first, xs = flow.split(self._node.inputs)
        # A stack that is being overwritten must be read from the carry, or it would be copied.
        sources = {x: self._timetable.source_of(x) for x in xs}
        rows = {x: whole(x) for x in xs if dims.get(sources[x]) != 0}
        constants, (inner,) = [whole(value) for value in consts], self._node.bodies
        early = sorted(self._on_host & {sources[x] for x in xs if x not in rows})
        split = layers.split

        def run_trip(trip: Trip) -> TripResults:
            stacks = dict(zip(in_place, trip.carry[len(first) :], strict=True))
            ahead = [split.take(stacks[stack], 0, trip.next_index) for stack in early]
            parts = {(stack, 0): row for stack, row in zip(early, trip.fetched, strict=True)}
            reader = layers.reader(trip.index, parts, {(x, dims[x]): stacks[x] for x in stacks})

            def row(x: int) -> Any:
                if x in rows:
                    return trip.x[x]
                return reader.read(_Stored(sources[x], None)).reshape(graph.avals[x].shape[1:])

            args = [*constants, *trip.carry[: len(first)], *map(row, xs)]
            made = run_graph(inner, args, inner.bind)
            ys = zip(stacked_results(self._node), made[len(first) :], strict=True)
            parts |= {(value, 0): jnp.asarray(y)[None] for value, y in ys if value in states}
            for call in calls:
                reader.results(call)
            # The barrier ends all reading of the stacks before any of them is written.
            ready = [reader.read(layers.part(value, states[value])) for value in results]
            held = barrier([*made[: len(first)], *ready, *ahead])
            new = dict(zip(results, held[len(first) :], strict=False))
            written = [
                split.put(stacks[x], new[v], dims[x], trip.index) for x, v in in_place.items()
            ]
            carry, ahead = [*held[: len(first)], *written], held[len(first) + len(ready) :]
            return TripResults(carry, ahead, [new[value] for value in stacked])

        def fetch_first(index: int) -> list[Any]:
            return [split.take(whole(stack), 0, index) for stack in early]

        start = [whole(value) for value in (*first, *in_place)]
        with self._node.context():
            last, ys = scan_with_lookahead(flow, run_trip, fetch_first, start, rows)
        carried = *self._node.outputs[: len(first)], *in_place.values()
        found = dict(zip(carried, last, strict=True))
        pairs = zip(stacked, ys, strict=True)
        return found | {v: split.combine(y, states[v], graph.avals[v]) for v, y in pairs}


def reduced_by_layer(timetable: Timetable, at: int, known: Values) -> Values:
    """Run the reduction at `at`, a layer at a time if it reads a stack, and return its results."""
    graph, values = timetable.graph, dict(known)
    node = graph.nodes[at]

    def whole(value: int) -> Any:
        run_nodes(graph, graph.nodes_for([value], values), values, graph.bind)
        return values[value]

    dims = [0 if timetable.is_large(value) else None for value in node.inputs]
    shape = graph.avals[node.inputs[dims.index(0)]].shape
    mapping = mapping_in_parts(graph, node, dims, shape[0]) if len(shape) > 2 else None
    if mapping is None:
        return {value: whole(value) for value in node.outputs}
    layers = _Layers(timetable, shape[0], known, whole)
    call = layers.defer(at, mapping)
    stacks = jax.lax.map(lambda i: layers.reader(i, {}, {}).results(call), jnp.arange(shape[0]))
    return {
        value: layers.split.combine(parts, state, graph.avals[value])
        for value, state, parts in zip(node.outputs, mapping.outputs, stacks, strict=True)
    }


class _Stored(NamedTuple):
    value: int
    array: Any  # None if each trip has its part already.


class _Layers(DeferredParts):
    """How each of `count` trips gets its part of a value. A large or cheap value that is not
    `known` yet, such as a decayed moment, is deferred if possible, so its whole is never made."""

    def __init__(
        self, timetable: Timetable, count: int, known: Values, whole: Callable[[int], Any]
    ) -> None:
        graph, self.split = timetable.graph, Split.equal(count)

        def mapping_of(value: int, dim: int) -> AxisMapping | None:
            if value in known:
                return None
            maker = graph.nodes[graph.makers[value]]
            is_worth_it = timetable.is_large(value) or maker.primitive.is_movable(Fusion.CHEAP)
            return mapping_to_make(graph, maker, dim, count) if is_worth_it else None

        def source(value: int, dim: int | None) -> Any:
            return whole(value) if dim is None else _Stored(value, whole(value))

        super().__init__(graph, mapping_of, source)

    def reader(
        self, index: Any, parts: dict[tuple[int, int], Any], carried: dict[tuple[int, int], Any]
    ) -> Reader:
        """A reader for the trip that has `parts` already and overwrites the `carried` stacks.

        Both are keyed by (value, dimension). A read along any other dimension must take the
        original stack, since earlier trips have overwritten some of the carried one.
        """

        def source(stored: _Stored, dim: int) -> Any:
            if (key := (stored.value, dim)) not in parts:
                parts[key] = self.split.take(carried.get(key, stored.array), dim, index)
            return parts[key]

        return Reader(source, self.split.window(index))
