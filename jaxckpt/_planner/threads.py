"""A thread is one axis through a stretch of a graph. This measures what slicing it would leave
whole, between any two of the cuts that it passes."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxckpt._dtypes import is_coarse, wide
from jaxckpt._graph.axes import Part
from jaxckpt._graph.costs import Profile
from jaxckpt._graph.ir import nbytes
from jaxckpt._graph.primitives import Kind
from jaxckpt._graph.regions import Axes, Region, Seed, overlap
from jaxckpt._planner.recipe import Slices
from jaxckpt._planner.segments import Spans, gradient_bytes
from jaxckpt._targets.hardware import Hardware

_LEAD = 6  # A span may start this many cuts before its axis does, and make its operands again.
_TRAIL = 16  # And end this many nodes after it, with a weighted sum of means, say.
_LEAST_SHARE = 1 / 64  # Of the graph's largest value. An axis through smaller ones is no help.
_SMALL_BYTES = 1024


class Around(NamedTuple):
    """A loop over slices that a graph runs within."""

    region: Region  # In that graph.
    trips: int


@dataclasses.dataclass(frozen=True)
class Setting:
    """One graph's search, as far as slicing depends on it."""

    profile: Profile
    hardware: Hardware
    cuts: np.ndarray
    spans: Spans
    barred: np.ndarray  # For each cut, how many nodes before it may not run again.
    holds_gradients: bool
    in_loop: bool  # An early gradient would then be kept for each trip.
    devices: int  # That the compiler spreads it over.
    ordered: bool
    around: Around | None

    @functools.cached_property
    def widths(self) -> np.ndarray:
        return self.profile.graph.live_bytes()[self.cuts]

    @functools.cached_property
    def gradients(self) -> np.ndarray:
        """For each cut, the gradients of the inputs that are read after it."""
        return self.holds_gradients * np.append(gradient_bytes(self.profile), 0)[self.cuts]

    @functools.cached_property
    def totals(self) -> np.ndarray:
        """For each cut, the seconds and FLOPs before it."""
        costs = [(0, 0), *((cost.seconds, float(cost.flops)) for cost in self.profile.costs)]
        return np.cumsum(costs, 0)[self.cuts]


class Thread:
    """Its arrays begin at the graph's cut `first`, and most count from each cut to the next."""

    def __init__(self, setting: Setting, seed: Seed, first: int, last: int, region: Region) -> None:
        self.setting, self.seed, self.first, self.last = setting, seed, first, last
        self.cuts, self.region = setting.cuts[first : last + 1], region
        self.axes = Axes.of(setting.profile.graph)
        self.opening = first + self._between(min(region.ways))
        count = len(self.cuts)
        self.lengths = np.zeros(count, int)  # Into how many slices it can be cut.
        self.repeated = np.zeros((count, 2))  # The seconds and FLOPs that each further slice adds.
        self.largest = np.zeros(count)  # The bytes of the largest sliced value.
        self._largest = (0, 0)  # Of all, and its sliced dimension.
        reads = self._measure_loop()
        self._measure_around(reads)
        self._measure_shared(reads)
        graph = setting.profile.graph
        for at in range(self.cuts[0], self.cuts[-1]):
            if graph.faults.bans(Slices, graph.nodes[at]):
                self.lengths[self._between(at)] = 1

    def _between(self, at: int) -> int:
        return int(self.cuts.searchsorted(at, "right")) - 1

    def _measure_loop(self) -> dict[int, set[int]]:
        """Returns where each whole value is read, or summed into."""
        profile, reads = self.setting.profile, dict[int, set[int]]()
        graph = profile.graph
        for at, way in self.region.ways.items():
            node, here = graph.nodes[at], self._between(at)
            self.lengths[here] = math.gcd(self.lengths[here], self.region.lengths.get(at, 0))
            self.repeated[here] += _repeated(profile, self.region, at, self.setting.hardware)
            whole = [v for v, state in zip(node.inputs, way.inputs, strict=True) if state is None]
            for value, state in zip(node.outputs, way.outputs, strict=True):
                whole += [value] if state is Part.SUM else []
                if isinstance(state, int):
                    if graph.sizes[value] > graph.sizes[self._largest[0]] or not self.largest.any():
                        self._largest = value, state
                    size = graph.sizes[value] + profile.costs[at].residual_bytes
                    self.largest[here] = max(self.largest[here], size)
            for value in whole:
                # An 8-bit gradient is too coarse to sum from parts.
                if value in profile.active and is_coarse(graph.avals[value].dtype):
                    self.lengths[here] = 1
                if value not in self.axes.formulas and graph.sizes[value] > _SMALL_BYTES:
                    reads.setdefault(value, set()).add(here)
        return reads

    def _measure_around(self, reads: dict[int, set[int]]) -> None:
        profile, region = self.setting.profile, self.region
        graph, count = profile.graph, len(self.cuts)
        # At each cut. A loop takes slices along the first dimension, so any other is copied there.
        self.turned = np.zeros(count)
        for value, state in region.states.items():
            if isinstance(state, int) and math.prod(graph.avals[value].shape[:state]) > 1:
                made, used = self.axes.makers.get(value, -1), graph.last_use.get(value, -1)
                self.turned[(made < self.cuts) & (self.cuts <= used)] += graph.sizes[value]
        self.kept_before = np.zeros(count)  # By the nodes that run before the loop.
        self.written = np.zeros((count, 2))  # By those, and by all.
        for at in (*region.before, *region.ways):
            node, cost, whole = graph.nodes[at], profile.costs[at], at not in region.ways
            if cost.kind >= Kind.COSTLY:
                size = sum(graph.sizes[value] for value in node.outputs)
                self.written[self._between(at)] += size * whole, size
            if whole and cost.kind > Kind.VIEW and not self.axes.is_formula(node):
                needed = (v for v in node.outputs if v in reads or v in profile.residuals)
                size = sum(graph.sizes[value] for value in needed) + cost.residual_bytes
                self.kept_before[self._between(at)] += size

    def _measure_shared(self, reads: dict[int, set[int]]) -> None:
        """For each pair of cuts: the bytes of the sums over slices, of those that need room, and
        of the gradients of matrices among them, which a loop around this one leaves whole too."""
        profile, count = self.setting.profile, len(self.cuts)
        given, tables = set(profile.graph.inputs), np.zeros((3, count, count + 1))
        self.one_gradient = np.zeros(count)  # A slice's own, before it is added to the sum.
        for value in profile.active.intersection(reads):
            aval, size = profile.graph.avals[value], profile.graph.sizes[value]
            summed = size * wide(aval.dtype).itemsize / aval.dtype.itemsize
            self.one_gradient[list(reads[value])] += size
            # An input's gradient has room already, which a sum of the same dtype can use.
            room = 0 if value in given and summed == size else summed
            sizes = np.array([[summed], [room], [1.5 * summed * (len(aval.shape) <= 2)]])
            for previous, here in itertools.pairwise([-1, *sorted(reads[value])]):
                tables[:, previous + 1 : here + 1, here + 1] += sizes
        self.summed, self.sums, self.weights = tables.cumsum(-1)

    def share(self, size: int, length: int) -> float:
        """Of the memory. It is more than the share of the axis if a thin slice is padded."""
        graph, (value, dim) = self.setting.profile.graph, self._largest
        if graph.tile == (1, 1) or not self.largest.any():
            return size / length
        shape = list(graph.avals[value].shape)
        shape[dim] = max(shape[dim] * size // length, 1)
        padded = nbytes(graph.avals[value].update(shape=tuple(shape)), graph.tile)
        return max(padded / graph.sizes[value], size / length)

    def early(self, start: int, end: int) -> int | None:
        """A span's only differentiated result, if that is a scalar sum that can go early."""
        profile, (first, stop) = self.setting.profile, self.setting.cuts[[start, end]].tolist()
        graph = profile.graph
        inside = self.setting.in_loop or self.setting.around is not None
        if inside or not any(first <= at < stop for at in self._closing):
            return None
        region = self.axes.region(self.axes.thread(self.seed)[0], range(first, stop))
        if region is None or not self._never_early.isdisjoint(region.ways):
            return None
        late = {value for at in region.after for value in graph.nodes[at].inputs}
        results = [
            value
            for at in region.ways
            for value in profile.active.intersection(graph.nodes[at].outputs)
            if value in late or value in graph.outputs or graph.last_use.get(value, -1) >= stop
        ]
        alone = len(results) == 1 and self.axes.makers[results[0]] in self._closing
        return results[0] if alone else None

    @functools.cached_property
    def _never_early(self) -> set[int]:
        nodes = self.setting.profile.graph.nodes
        return {at for at in self.region.ways if not self.axes.linearity(nodes[at]).at_any_scale}

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The nodes that make a differentiated scalar sum whose cotangent is known."""
        profile, states = self.setting.profile, self.region.states
        scalars = (v for v in states if states[v] is Part.SUM and not profile.graph.avals[v].shape)
        known = filter(profile.graph.cotangents.get, scalars)
        return [self.axes.makers[value] for value in profile.active.intersection(known)]


def _repeated(profile: Profile, region: Region, at: int, hardware: Hardware) -> np.ndarray:
    """The seconds and FLOPs of a node's gradient that every slice spends anew."""
    node, cost, way = profile.graph.nodes[at], profile.costs[at], region.ways.get(at)
    if way is None or all(state is Part.COPY for state in way.outputs):
        passes = 1 if profile.active.isdisjoint(node.outputs) else 3
        return passes * np.array([cost.seconds, float(cost.flops)])
    if cost.bodies and way.inside:
        none = np.zeros(2)  # A branch may have no node at all.
        bodies = [
            sum((_repeated(body, inner.region, i, hardware) for i in range(len(body.costs))), none)
            for body, inner in zip(cost.bodies, way.inside.passages, strict=True)
        ]
        return node.trips * np.max(bodies, 0)
    whole = (v for v, state in zip(node.inputs, way.inputs, strict=True) if state is None)
    traffic = 2 * sum(profile.graph.sizes[value] for value in whole) * (cost.kind > Kind.CHEAP)
    launches = 3 * (cost.kind >= Kind.COSTLY) * hardware.launch_seconds(node.name)
    return np.array([traffic / hardware.bytes_per_second + launches, 0])


def find_threads(setting: Setting) -> list[Thread]:
    """The axes that pass through values large enough to matter."""
    profile, cuts, threads = setting.profile, setting.cuts, []
    graph, axes = profile.graph, Axes.of(profile.graph)
    sizes = [
        max((graph.sizes[value] for value in node.outputs), default=0) + cost.scratch_bytes
        for node, cost in zip(graph.nodes, profile.costs, strict=True)
    ]
    least = _LEAST_SHARE * max(sizes)
    for seed in axes.threads():
        ways, stop = axes.thread(seed)
        first = max(int(cuts.searchsorted(min(ways), "right")) - 1 - _LEAD, 0)
        last = int(min(cuts.searchsorted(stop, "right") - 1, cuts.searchsorted(max(ways) + _TRAIL)))
        inside = [at for at in ways if at < cuts[last]]
        # What one operation makes and the next sums up, the compiler fuses by itself.
        long = len(inside) > 2 or any(profile.costs[at].residual_bytes for at in inside)
        worth = long and max(sizes[at] for at in inside) >= least
        region = axes.region(ways, range(cuts[first], cuts[last])) if worth else None
        if region and not (setting.around and overlap(setting.around.region, region)):
            with graph.faults.tolerated("estimating slices", [graph.nodes[seed.node]]):
                threads.append(Thread(setting, seed, first, last, region))
    return threads
