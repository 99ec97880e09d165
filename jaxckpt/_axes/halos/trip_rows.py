"""Which rows of each value every trip of a loop makes, along an axis that has halos.

Each trip *owns* an equal share of the loop's results. One walk from the last node to the first
then finds the rows that each node must make for its readers. Neighbouring trips need some of the
same rows, and there are two ways to provide those:

- **Overlapping.** Both trips make them. Trips are then independent, and all windows of a value have
  one size. A window near an end moves inwards, so that every row that is computed on is a real one.
- **In order.** The earlier trip makes them, and hands them on as the value's *history*. Nothing is
  made twice, so scans can run too. The first and the last trip may have sizes of their own.

With two convolutions of three taps, and 12 rows in 3 trips, the first convolution makes:

    overlapping   0 1 2 3 4 5       3 4 5 6 7 8       6 7 8 9 10 11
    in order      0 1 2 3 4             5 6 7 8             9 10 11
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._axes.graph_axes import GraphAxes, most_slices
from jaxckpt._axes.halos.halo_axes import halo_axes_of, halos_within
from jaxckpt._axes.halos.paces import Paces, on_axis
from jaxckpt._axes.regions import SliceRegion
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.control_flow import Checkpoint
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.halos import Edge, Rows

OVERLAPPING, FORWARD, BACKWARD = 0, 1, -1  # The orders of a loop's trips.
_MOST_RUNS = 3

Demands = Mapping[int, Sequence[Rows]]  # For each value, the windows of it that are read.


def _dims(node: Node, mapping: AxisMapping) -> tuple[dict[int, int], dict[int, int]]:
    """The dimension of each operand that has the axis, by position, and of each such result."""
    inputs = on_axis(tuple(range(len(node.inputs))), mapping.inputs)
    return dict(inputs), dict(on_axis(node.outputs, mapping.outputs))


class Division(NamedTuple):
    """How the trips of a loop share an axis."""

    paces: Paces
    bounds: np.ndarray  # Where each share begins, in rows at a pace of 1.
    order: int

    def owned(self, graph: Graph, value: int, dim: int) -> Rows:
        """The rows of `value` that each trip owns."""
        pace, length = self.paces.of(graph, value, dim), graph.avals[value].shape[dim]
        ends = np.append(
            np.minimum(self.bounds * pace.numerator // pace.denominator, length), length
        )
        step = -1 if self.order == BACKWARD else 1
        return Rows(ends[:-1][::step], ends[1:][::step])


@dataclasses.dataclass(eq=False)
class Layout:
    """The windows of one axis through one graph. Unless `has_totals`, nodes make only the rows that
    the `demands` of `lay_out` need, and none for totals."""

    axes: GraphAxes
    region: SliceRegion
    division: Division
    has_totals: bool = True

    def __post_init__(self) -> None:
        self.graph, self.order = self.axes.graph, self.division.order
        self.windows: dict[int, Rows] = {}  # By node, in the units of `units`.
        self.units: dict[int, int] = {}  # By node, into how many units it can be cut.
        self.reads: dict[tuple[int, int], Rows] = {}  # By node and position of the operand.
        self.made: dict[int, Rows] = {}  # By value: what its maker makes, or the caller gives.
        self.history: dict[int, int] = {}  # By value, how many earlier rows a trip needs too.
        self.owned: dict[int, Rows] = {}  # By node that takes a total, the units that count.
        self.bodies: dict[int, list[Layout]] = {}
        self.kept: dict[int, Rows] = {}  # By result of the loop, the window that a trip returns.
        self.results: list[tuple[int, Rows] | None] = []  # For a body, each output's window.
        # The last node that cannot run in this order. Only the nodes after it are laid out.
        self.blocked_at: int | None = None
        self._nowhere = Rows(*np.zeros((2, len(self.division.bounds)), int))
        # The trips on which some later node makes rows that nothing reads.
        self._unread = np.zeros(len(self.division.bounds), bool)

    def lay_out(self, demands: Demands, is_body: bool = False) -> "Layout":
        """Find every window, from the `demands` on the values that are read afterwards."""
        self._demands = collections.defaultdict(list, {v: list(x) for v, x in demands.items()})
        for at, mapping in reversed(self.region.mappings.items()):
            if not self._add_node(at, self.graph.nodes[at], mapping):
                self.blocked_at = at
                return self
        for value, dim in self.region.states.items():
            if isinstance(dim, int) and value not in self.made:
                length = self.graph.avals[value].shape[dim]
                # A value from outside the loop is whole, so its rows cost nothing to read again.
                cover = self._covering if is_body else _overlapping
                self._set_made(value, dim, cover(self._wanted(value, length), length))
        return self

    def held(self, value: int) -> Rows:
        """The rows of `value` that a trip has, with its history."""
        (starts, stops), more = self.made[value], self.history.get(value, 0)
        if not more:
            return self.made[value]
        return Rows(starts, stops + more) if self.order == BACKWARD else Rows(starts - more, stops)

    def walk(self) -> Iterator["Layout"]:
        yield self
        for body in itertools.chain.from_iterable(self.bodies.values()):
            yield from body.walk()

    @functools.cached_property
    def runs(self) -> list[range]:
        """The stretches of trips in which every window keeps its size."""
        tables = {
            id(rows): rows
            for layout in self.walk()
            for rows in (*layout.windows.values(), *layout.made.values())
        }
        sizes = np.stack([rows.sizes for rows in (self._nowhere, *tables.values())])
        changes = np.flatnonzero((sizes[:, 1:] != sizes[:, :-1]).any(0)) + 1
        return [range(*x) for x in itertools.pairwise([0, *changes.tolist(), sizes.shape[1]])]

    def _add_node(self, at: int, node: Node, mapping: AxisMapping) -> bool:
        """Lay out one node, or return False if it cannot run in this order."""
        halo, (inputs, outputs) = mapping.halo, _dims(node, mapping)
        if not (inputs or outputs):
            return True
        if isinstance(halo, Edge):  # Its rows are made before the loop, from the other end too.
            return self.order == OVERLAPPING
        if halo and halo.in_order and self.order != (BACKWARD if halo.reverse else FORWARD):
            return False
        if node.bodies and mapping.inside:
            return self._add_call(at, node, mapping)
        if halo or self.axes.linearity(node).in_parts:
            self._set_window(at, node, mapping)
            return True
        # A derivative rule that is not linear must see each row once, even with a cotangent of 0.
        # So no two trips may make a row, and no trip may leave the node unread, since JAX then
        # drops its rule.
        if self.order == OVERLAPPING:
            return False
        self._set_window(at, node, mapping, makes_all=True)
        return not self._unread.any()

    def _set_window(
        self, at: int, node: Node, mapping: AxisMapping, makes_all: bool = False
    ) -> Rows:
        """Find the one window in which a node makes all its results, and return it."""
        graph, halo, (inputs, outputs) = self.graph, mapping.halo, _dims(node, mapping)
        value, dim = next(
            itertools.chain(outputs.items(), ((node.inputs[p], x) for p, x in inputs.items()))
        )
        length = graph.avals[value].shape[dim]
        self.units[at] = units = -(-length // halo.unit) if halo else _units(node, mapping)
        per_unit = {
            v: halo.unit if halo else graph.avals[v].shape[x] // units for v, x in outputs.items()
        }
        only_moves = bool(halo and halo.only_moves)
        wanted = [
            (x if only_moves else x.within(graph.avals[v].shape[outputs[v]])).in_units(unit)
            for v, unit in per_unit.items()
            for x in self._demands[v]
        ]
        is_total = Partial.SUM in mapping.outputs and not node.bodies
        makes_all |= bool(halo and halo.in_order)
        if makes_all and wanted:
            self._unread |= self._covering(_hull(wanted, self._nowhere), units).sizes == 0
        if self.has_totals and (is_total or makes_all or not outputs):
            starts, stops = self.division.owned(graph, value, dim)
            unit = max(length // units, 1)
            self.owned[at] = Rows(-(-starts // unit), -(-stops // unit))
            wanted.append(self.owned[at])
        if only_moves:
            window = _hull(wanted, self._nowhere)
            window = (
                window if self.order else Rows(window.starts, window.starts + window.sizes.max())
            )
        else:
            window = self._covering(_hull(wanted, self._nowhere), units)
        self.windows[at] = window
        for each, unit in per_unit.items():
            self._set_made(each, outputs[each], window.scaled(unit))
        for position, dim in inputs.items():
            if halo:
                read = halo.reads(position, window.scaled(halo.unit))
            else:
                read = window.scaled(graph.avals[node.inputs[position]].shape[dim] // units)
            self._add_read(at, position, dim, read)
        return window

    def _add_call(self, at: int, node: Node, mapping: AxisMapping) -> bool:
        """Lay out a node with bodies. Its operands and results share one window, as a scan's
        carries must, unless it is a checkpoint."""
        graph, (inputs, outputs) = self.graph, _dims(node, mapping)
        window, own = None, node.flow.own_operands
        if isinstance(node.flow, Checkpoint):
            for value, dim in outputs.items():
                length = graph.avals[value].shape[dim]
                self._set_made(value, dim, self._covering(self._wanted(value, length), length))
        else:
            window = self._set_window(at, node, mapping)
        self.bodies[at] = []
        for body in mapping.inside.bodies:
            inner = body.axes.graph
            layout = Layout(body.axes, body.region, self.division, self.has_totals)
            layout._unread, demands = self._unread, collections.defaultdict(list)
            for outer, value, dim in zip(node.outputs, inner.outputs, body.results, strict=True):
                layout.results.append((dim, self.made[outer]) if outer in outputs else None)
                if outer in outputs and body.region.states.get(value) == dim:
                    demands[value].append(self.made[outer])
            given = {inner.inputs[position - own]: position for position in inputs}
            for value, position in given.items() if window else ():
                demands[value].append(self.reads[at, position])
            if layout.lay_out(demands, is_body=True).blocked_at is not None:
                return False
            for value, position in given.items():
                if window is None:
                    self._add_read(at, position, inputs[position], layout.made[value])
                elif not layout.made[value].equals(self.reads[at, position]):
                    return False
            self.bodies[at].append(layout)
        return True

    def _add_read(self, at: int, position: int, dim: int, rows: Rows) -> None:
        value = self.graph.nodes[at].inputs[position]
        self.reads[at, position] = rows
        if self.region.states.get(value) == dim and not any(
            x is rows for x in self._demands[value]
        ):
            self._demands[value].append(rows)

    def _wanted(self, value: int, length: int) -> Rows:
        return _hull([rows.within(length) for rows in self._demands[value]], self._nowhere)

    def _covering(self, wanted: Rows, length: int) -> Rows:
        """The windows to make, so that each trip has the rows that are `wanted`."""
        if self.order == OVERLAPPING:
            return _overlapping(wanted, length)
        if self.order == BACKWARD:
            return _mirrored(_in_order(_mirrored(wanted, length)), length)
        return _in_order(wanted)

    def _set_made(self, value: int, dim: int, made: Rows) -> None:
        self.made[value] = made
        if self.order and self._demands[value] and [*map(id, self._demands[value])] != [id(made)]:
            wanted = self._wanted(value, self.graph.avals[value].shape[dim])
            back = (
                made.starts - wanted.starts if self.order == FORWARD else wanted.stops - made.stops
            )
            if (most := int(back[wanted.sizes > 0].max(initial=0))) > 0:
                self.history[value] = most


def _units(node: Node, mapping: AxisMapping) -> int:
    """Into how many units a node with no halo of its own can be cut."""
    # With halos, the sizes within a body have no common divisor.
    has_halos = node.bodies and any(halos_within(mapping))
    return most_slices(node.eqn, mapping._replace(inside=None) if has_halos else mapping)


def _hull(windows: Sequence[Rows], nowhere: Rows) -> Rows:
    """For each trip, the least window that covers all of `windows` that are not empty."""
    if len(windows) < 2:
        return windows[0] if windows else nowhere
    starts, stops = np.array(windows).swapaxes(0, 1)
    counts = stops > starts
    counts[0] |= ~counts.any(0)
    most = np.iinfo(int).max
    return Rows(
        starts.min(0, where=counts, initial=most), stops.max(0, where=counts, initial=-most)
    )


def _overlapping(wanted: Rows, length: int) -> Rows:
    size = wanted.sizes.max()
    starts = np.minimum(wanted.starts, length - size)
    return Rows(starts, starts + size)


def _in_order(wanted: Rows) -> Rows:
    stops = np.maximum.accumulate(np.where(wanted.sizes > 0, wanted.stops, 0))
    return Rows(np.append(0, stops[:-1]), stops)


def _mirrored(rows: Rows, length: int) -> Rows:
    return Rows(length - rows.stops, length - rows.starts)


def extent_of(region: SliceRegion, paces: Paces) -> int:
    """The rows that a loop's trips share: those of its last value, at a pace of 1."""
    graph = paces.graph
    for at, mapping in reversed(region.mappings.items()):
        node = graph.nodes[at]
        for value, dim in on_axis(node.outputs + node.inputs, mapping.outputs + mapping.inputs):
            return math.ceil(graph.avals[value].shape[dim] / paces.of(graph, value, dim))
    return 0


def layout_of(
    region: SliceRegion, leaving: Sequence[int], paces: Paces, step: int, order: int
) -> Layout:
    """The layout of a loop whose trips each own `step` rows, and whose results are `leaving`."""
    graph = paces.graph
    dims = {v: dim for v in leaving if isinstance(dim := region.states.get(v), int)}

    def with_bounds(bounds: np.ndarray) -> Layout:
        layout = Layout(halo_axes_of(graph), region, Division(paces, bounds, order))
        for value, dim in dims.items():
            owned = layout.division.owned(graph, value, dim)
            layout.kept[value] = (
                owned if order else _overlapping(owned, graph.avals[value].shape[dim])
            )
        return layout.lay_out({value: [rows] for value, rows in layout.kept.items()})

    layout = with_bounds(bounds := np.arange(0, max(extent_of(region, paces), 1), step))
    if layout.blocked_at is not None or len(layout.runs) <= _MOST_RUNS:
        return layout
    # Each run is compiled by itself. So the trips before the longest become one, as do those after.
    run = max(layout.runs, key=len)
    if order == BACKWARD:
        run = range(len(bounds) - run.stop, len(bounds) - run.start)
    return with_bounds(np.unique([0, *bounds[run.start : run.stop + 1]]))


def edge_layout(loop: Layout, at_start: bool) -> Layout:
    """The layout of one trip, which makes the rows that a `loop`'s edges take at one end."""
    demands, mappings = collections.defaultdict(list), loop.region.mappings
    for at, mapping in mappings.items():
        if isinstance(edge := mapping.halo, Edge) and edge.is_at_start == at_start:
            demands[loop.graph.nodes[at].inputs[0]].append(edge.rows)
    states = {v: x for v, x in loop.region.states.items() if loop.graph.makers.get(v) in mappings}
    region = dataclasses.replace(loop.region, states=states)
    division = loop.division._replace(bounds=np.zeros(1, int))
    return Layout(loop.axes, region, division, has_totals=False).lay_out(demands)
