"""Running a finished program on host arrays, though it was traced as if all were on the device.

A host array is fetched where an operation reads it, and a stack a layer in each trip of its scan. A
result for the host is written where it is made. Nothing here tells a model from an optimizer:
`deferring.py` goes by operations and sizes alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxckpt._common.barriers import barrier
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._graph.interpreter import first_values, run_nodes
from jaxckpt._graph.opened import opened_graph
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._schedule.lookahead import Trip, TripResults, scan_with_lookahead
from jaxckpt._schedule.streaming.branches import SelectBranches
from jaxckpt._schedule.streaming.deferring import Sizes, as_rows, deferred, is_used, shrinks
from jaxckpt._schedule.streaming.lazy import (
    HostReader,
    Lazy,
    LazyResult,
    Parked,
    Rows,
    settled,
    to_device,
    to_host,
)
from jaxckpt._schedule.streaming.row_loop import Wanted, compute_in_parts

_SUM_ON_HOST = "jaxckpt.sum_on_host"
MOST_KEPT = 32  # If a loop's host constants exceed this many parts, each trip fetches them anew.


def sum_on_host(total: Any) -> Any:
    """Marks a running sum for `Stream` to keep in host memory. Each version needs the mark."""
    return checkpoint_name(total, _SUM_ON_HOST)


class Place(NamedTuple):
    """Where a result goes."""

    on_host: bool
    replaces: int | None = None  # The input whose memory it takes.
    is_divisible: bool = True  # The result may be written a part at a time.


@dataclasses.dataclass(frozen=True)
class Stream(Rewrite):
    """Runs a graph of which some arguments or results are in host memory."""

    places: Sequence[Place]  # For the first results. The others stay on the device.
    part_bytes: int
    indivisible: Collection[int] = ()  # The positions of the arguments that are only fetched whole.

    def traced_on(self, args: list[Any]) -> list[Any]:
        return jax.eval_shape(to_device, args)

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        large = {x.shape for x in args if _is_on_host(x) and nbytes(x) > self.part_bytes}
        if (select := SelectBranches(large)).applies_to(graph):
            graph = select(graph)
        given = list(args)
        hosted = [value for value, to in _destinations(graph, self.places).items() if to.on_host]
        for at, value in enumerate(graph.inputs):
            if _is_on_host(args[at]):
                given[at] = Parked.of(args[at], graph.avals[value], at not in self.indivisible)
                hosted.append(value)
        sizes = Sizes(self.part_bytes, frozenset(graph.avals[value].shape for value in hosted))
        results = _StreamedRun(graph, given, self.places, sizes, None).results()
        # For an absent GPU, JAX takes a program that never mentions the host to have nothing there.
        unchanged = {id(x) for x in given if isinstance(x, Parked)}
        return [to_host(x.array) if id(x) in unchanged else _array_of(x) for x in results]


def _is_on_host(array: Any) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def _array_of(value: Any) -> Any:
    return value.array if isinstance(value, Parked) else value


def _is_mark(node: Node) -> bool:
    return node.name == "name" and node.params["name"] == _SUM_ON_HOST


def _destinations(graph: Graph, places: Sequence[Place]) -> dict[int, Place]:
    """The place of each value that is a result or a marked sum, or becomes one unchanged."""
    pairs = zip(graph.outputs, places, strict=False)
    found = {value: place for value, place in pairs if value in graph.makers}
    for node in reversed(graph.nodes):
        if _is_mark(node):
            found[node.inputs[0]] = found.get(node.outputs[0], Place(on_host=True))
        elif node.name in ("optimization_barrier", "name"):
            pairs_of_values = zip(node.inputs, node.outputs, strict=True)
            found |= {before: found[after] for before, after in pairs_of_values if after in found}
    return found


class _StreamedRun:
    """One run of a graph. A loop's `index` keeps its fetches from being moved out of the loop."""

    def __init__(
        self, graph: Graph, args: Sequence[Any], places: Sequence[Place], sizes: Sizes, index: Any
    ) -> None:
        self._graph, self._args, self._places, self._sizes = graph, args, places, sizes
        self._values = first_values(graph, args)
        self._destinations = _destinations(graph, places)
        self._waiting: dict[LazyResult, Place] = {}  # Results that are yet to be computed.
        self._overwritten = [args[p.replaces] for p in places if p.replaces is not None]
        self._is_in_loop = index is not None
        # An operand and a result of the latest node that fetched. The next fetch waits for
        # `_started`, and so overlaps that node. Overwriting a host array waits for `_finished`.
        self._started, self._finished = index, None

    def results(self) -> list[Any]:
        """Run the graph. Each result is an array on the device, or is `Parked`."""
        graph, values = self._graph, self._values
        run_nodes(graph, range(len(graph.nodes)), values, self._apply)
        places = [*self._places, *[Place(False)] * (len(graph.outputs) - len(self._places))]
        pairs = zip(graph.outputs, places, strict=True)
        return [self._placed(values[value], graph.avals[value], place) for value, place in pairs]

    def _apply(self, at: int, operands: list[Any]) -> Sequence[Any]:
        node = self._graph.nodes[at]
        with node.context():
            made = self._run(node, list(map(settled, operands)))
        for value, result in zip(node.outputs, made, strict=True):
            if isinstance(result, LazyResult) and value in self._destinations:
                self._waiting.setdefault(result, self._destinations[value])
        return made

    def _run(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        graph, has_lazy = self._graph, any(isinstance(x, Lazy) for x in operands)
        places = [self._destinations.get(value, Place(False)) for value in node.outputs]
        if _is_mark(node):
            place = places[0]._replace(on_host=True)
            total = self._placed(operands[0], graph.avals[node.outputs[0]], place)
            return [dataclasses.replace(total, is_scratch=True)]
        if node.name == "optimization_barrier":
            return self._barrier(node, operands, places)
        if isinstance(node.flow, Scan) and self._streams(node, operands, places):
            return self._scan(node, operands, places)
        if has_lazy and (moved := self._moved_rows(node, operands, places)):
            return moved
        if found := as_rows(graph, node, operands) or deferred(graph, node, operands, self._sizes):
            for value, result in zip(node.outputs, found, strict=True):
                if isinstance(result, LazyResult) and shrinks(result) and is_used(graph, value):
                    self._on_device(result)
            return list(map(settled, found))
        results = node.bind(self._all_on_device(operands))
        if has_lazy:
            self._has_fetched(node, operands, results)
        return results

    def _has_fetched(self, node: Node, operands: Sequence[Any], results: Sequence[Any]) -> None:
        pairs = zip(node.inputs, operands, strict=True)
        arrays = {self._graph.makers.get(v, -1): x for v, x in pairs if _is_traced_on_device(x)}
        if (result := next(filter(_is_traced_on_device, results), None)) is not None:
            self._started, self._finished = arrays[max(arrays)] if arrays else result, result

    def _delayed(self, value: Any) -> Any:
        """Delay a fetch, so that the compiler neither fetches all weights first nor merges two."""
        return value if self._started is None else barrier([value, self._started])[0]

    def _after_reads(self, value: Any) -> Any:
        return value if self._finished is None else barrier([value, self._finished])[0]

    # From lazy values to arrays.

    def _all_on_device(self, values: Sequence[Any]) -> list[Any]:
        known = {value: self._on_device(value) for value in values if isinstance(value, Lazy)}
        return [known[value] if isinstance(value, Lazy) else value for value in values]

    def _on_device(self, value: Any) -> Any:
        """`value` as a device array. A view is fetched for each use, and anything else is kept."""
        value = settled(value)
        if not isinstance(value, Lazy):
            return value
        if not isinstance(value, LazyResult) or (value.is_view and not shrinks(value)):
            return HostReader(None, self._delayed).read(value)
        if value.sources or (shrinks(value) and not value.holds):
            self._compute(value, self._waiting.get(value, Place(False)))
            return self._on_device(value)
        value.stored = HostReader(None, self._delayed).read(value)
        return value.stored

    def _placed(self, value: Any, aval: Any, place: Place) -> Any:
        value = settled(value)
        if not place.on_host:
            return self._on_device(value)
        if isinstance(value, LazyResult):
            self._compute(value, place)
            return value.stored
        if isinstance(value, Parked):
            return value
        return Parked.of(to_host(self._on_device(value)), aval)

    def _compute(self, value: LazyResult, place: Place) -> None:
        """Compute `value`, and unless it is small, the waiting results that share its sources."""
        group, sources = {value: place}, set(value.sources)
        while not shrinks(value) and (more := self._waiting_on(sources, group)):
            group |= more
            sources.update(*(each.sources for each in more))
        wanted = [Wanted(x, to.on_host, self._old_array(x, to)) for x, to in group.items()]
        size = self._sizes.part_bytes if all(to.is_divisible for to in group.values()) else None
        arrays = compute_in_parts(wanted, size, self._after_reads)
        for (each, to), array in zip(group.items(), arrays, strict=True):
            each.stored = Parked.of(array, each.aval, each.units > 1) if to.on_host else array
            self._waiting.pop(each, None)

    def _waiting_on(self, sources: set[Parked], known: Collection[Lazy]) -> dict[LazyResult, Place]:
        waiting = (x for x in self._waiting if x not in known and x.stored is None)
        return {x: self._waiting[x] for x in waiting if not sources.isdisjoint(x.sources)}

    def _old_array(self, value: LazyResult, place: Place) -> Any:
        """The array that `value` is to overwrite, if any."""
        olds: list[Any] = [x for x in value.sources if x.is_scratch]
        olds = olds if place.replaces is None else [self._args[place.replaces]]
        arrays = (_array_of(old) for old in olds if isinstance(old, Parked) == place.on_host)
        wanted = value.aval.shape, value.aval.dtype
        alike = (x for x in arrays if not isinstance(x, Lazy) and (x.shape, x.dtype) == wanted)
        return next(alike, None)

    # Operations that can work on the host's arrays themselves.

    def _barrier(self, node: Node, operands: list[Any], places: list[Place]) -> list[Any]:
        """Apply the barrier to device values and host writes. Host reads wait in `_delayed`."""
        held = {}
        for at, (operand, place) in enumerate(zip(operands, places, strict=True)):
            if place.on_host:
                held[at] = self._placed(operand, self._graph.avals[node.outputs[at]], place)
            elif not isinstance(operand, Lazy) or operand.holds or len(operand.sources) > 1:
                held[at] = self._on_device(operand)
        after = barrier(list(map(_array_of, held.values())))
        for (at, before), array in zip(held.items(), after, strict=True):
            operands[at] = _like(before, array)
        if len(held) < len(operands):
            self._started = next(filter(_is_traced_on_device, after), self._started)
        return operands

    def _moved_rows(self, node: Node, operands: list[Any], places: list[Place]) -> list[Any] | None:
        """The result of reading or writing some rows of a stack, at a position that varies."""
        stack, is_move = operands[0], node.name in ("dynamic_slice", "dynamic_update_slice")
        # The position may differ between devices.
        if not (is_move and isinstance(stack, Lazy)) or stack.exchanges:
            return None
        aval = self._graph.avals[node.outputs[0]]
        if node.name == "dynamic_slice":
            count = aval.shape[0] if aval.ndim and aval.shape[1:] == stack.aval.shape[1:] else 0
            first = _clamped(operands[1], stack.aval.shape[0] - count) if count else 0
            if not count or (rows := Rows.of(stack, first, count, aval)) is None:
                return None
            # Fetch the rows that this trip updates early, to overlap its backward pass.
            is_updated = self._is_in_loop and any(stack is each for each in self._overwritten)
            return [HostReader(None, lambda x: x).read(rows) if is_updated else rows]
        part = self._graph.avals[node.inputs[1]]
        if isinstance(stack, Parked) and places[0].on_host and part.shape[1:] == aval.shape[1:]:
            rows_to_write = to_host(self._on_device(operands[1]))
            written = jax.lax.dynamic_update_slice_in_dim(
                stack.array, rows_to_write, _clamped(operands[2], aval.shape[0] - part.shape[0]), 0
            )
            return [_like(stack, written)]
        return None

    def _streams(self, node: Node, operands: list[Any], places: list[Place]) -> bool:
        """Whether a scan is to stream host arrays, rather than run on parts of them."""
        _, carry, _ = Scan(node.params).split(operands)
        is_on_parts = any(isinstance(x, LazyResult) and x.sources and not x.is_view for x in carry)
        has_lazy = any(isinstance(x, Lazy) and x.sources for x in operands)
        uses_host = has_lazy or any(place.on_host for place in places)
        return uses_host and not is_on_parts and node.flow.trips > 0

    def _scan(self, node: Node, operands: list[Any], places: list[Place]) -> list[Any]:
        flow, body = Scan(node.params), opened_graph(node.params["jaxpr"])
        (consts, carry, xs), (fixed, carried, rows) = flow.split(operands), flow.split(body.inputs)
        consts = self._constants(body, dict(zip(fixed, consts, strict=True)))
        stays = [
            (isinstance(x, Lazy) and place.on_host and _is_written_by_rows(body, value))
            or (isinstance(x, Parked) and x.is_scratch)
            for x, value, place in zip(carry, carried, places, strict=False)
        ]
        pairs = zip(carry, node.outputs, stays, strict=False)
        carry = [self._placed(x, self._graph.avals[value], Place(stay)) for x, value, stay in pairs]
        inside = [Place(stay, len(consts) + at if stay else None) for at, stay in enumerate(stays)]
        inside += [Place(place.on_host) for place in places[len(carry) :]]
        stacks = _Stacks(body, dict(zip(rows, xs, strict=True)), self._on_device)

        def run_trip(trip: Trip) -> TripResults:
            ahead = stacks.fetch(lambda x: x, trip.next_index)
            args = [*consts, *map(_like, carry, trip.carry), *stacks.rows(trip)]
            made = _StreamedRun(body, args, inside, self._sizes, trip.index).results()
            made = list(map(_array_of, made))
            return TripResults(made[: len(carry)], ahead, made[len(carry) :])

        fetch, start = functools.partial(stacks.fetch, self._delayed), list(map(_array_of, carry))
        last, ys = scan_with_lookahead(flow, run_trip, fetch, start, stacks.on_device)
        self._has_fetched(node, operands, [*last, *ys])
        stacked = zip(ys, node.outputs[len(carry) :], inside[len(carry) :], strict=True)
        ys = [Parked.of(y, self._graph.avals[v]) if to.on_host else y for y, v, to in stacked]
        return [*map(_like, carry, last), *ys]

    def _constants(self, body: Graph, consts: dict[int, Any]) -> list[Any]:
        """Place a scan's constants. What trips read whole is fetched once, unless too large."""
        views = {v: x for v, x in consts.items() if isinstance(x, Lazy) and x.is_view}
        read_whole = [
            value
            for value in views
            if any(body.nodes[at].name != "dynamic_slice" for at in body.readers.get(value, ()))
        ]
        is_much = sum(views[v].nbytes for v in read_whole) > MOST_KEPT * self._sizes.part_bytes
        stay = views.keys() - ([] if is_much else read_whole)
        return [x if value in stay else self._on_device(x) for value, x in consts.items()]


class _Stacks:
    """A scan's stacked inputs. Each trip fetches the next one's layer while it computes."""

    def __init__(
        self, body: Graph, stacks: dict[int, Any], on_device: Callable[[Any], Any]
    ) -> None:
        self._body, self._stacks = body, stacks
        rows = {value: self._row(value, 0) for value in stacks}
        self.on_device = {v: on_device(stacks[v]) for v, row in rows.items() if row is None}
        # Rows that are several layers go on to an inner scan as they are.
        self._fetched = [
            value for value, row in rows.items() if row and row.count == 1 and is_used(body, value)
        ]

    def _row(self, value: int, index: Any) -> Rows | None:
        stack = self._stacks[value]
        is_view = isinstance(stack, Lazy) and stack.is_view
        return Rows.of(stack, index, 1, self._body.avals[value]) if is_view else None

    def fetch(self, delay: Callable[[Any], Any], index: Any) -> list[Any]:
        return [HostReader(None, delay).read(self._row(value, index)) for value in self._fetched]

    def rows(self, trip: Trip) -> list[Any]:
        known = trip.x | dict(zip(self._fetched, trip.fetched, strict=True))
        return [known[v] if v in known else self._row(v, trip.index) for v in self._stacks]


def _clamped(start: Any, most: int) -> jax.Array:
    """Clamp `start` as a dynamic slice does, and cast it to int32, which has room for any row."""
    start = jnp.asarray(start)
    return jnp.clip(start, 0, min(most, jnp.iinfo(start.dtype).max)).astype(jnp.int32)


def _is_written_by_rows(body: Graph, stack: int) -> bool:
    """Whether `body` writes only whole rows of `stack`. Otherwise each trip would move it all."""
    readers = (body.nodes[at] for at in body.readers.get(stack, ()))
    parts = (body.avals[node.inputs[1]] for node in readers if node.name == "dynamic_update_slice")
    return all(part.shape[1:] == body.avals[stack].shape[1:] for part in parts)


def _like(value: Any, array: Any) -> Any:
    """`array`, as a later version of `value`."""
    return dataclasses.replace(value, array=array) if isinstance(value, Parked) else array


def _is_traced_on_device(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.ndim > 0 and not _is_on_host(value)
