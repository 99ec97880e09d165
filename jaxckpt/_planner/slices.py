"""The lever for slices: which spans can run a slice at a time, and what that saves and costs.

A slice needs its share of what the whole span needs, so the estimates of whole spans are scaled.
What does not shrink is added: the values at both ends, and what all slices read.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxckpt._dtypes import wide
from jaxckpt._graph.axes import Part
from jaxckpt._graph.costs import Profile
from jaxckpt._graph.ir import nbytes
from jaxckpt._graph.primitives import Kind
from jaxckpt._graph.regions import Axes, Region, Seed, overlap
from jaxckpt._planner.recipe import Recipe, Slices
from jaxckpt._planner.segments import FLOPS, KEPT, PEAK, SECONDS, Spans, gradient_bytes
from jaxckpt._planner.slicing import may_go_early
from jaxckpt._targets.target import Target

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_LEAD = 6  # A span may start this many cuts before its axis does, and make its operands again.
_LONGEST_FLAT = 16  # In cuts. Longer spans are sliced around recipes of their own.
_LONG = 0.25  # Of the graph's time.
_MOST_LONG = 2
_WORTH_IT = 0.9  # More slices must leave at most this share of the memory.
_NEGLIGIBLE_SECONDS = 2e-3


@dataclasses.dataclass(frozen=True)
class Setting:
    """One graph's search, as this lever sees it."""

    profile: Profile
    target: Target
    cuts: np.ndarray
    spans: Spans
    barred: np.ndarray  # For each cut, how many nodes before it may not run again.
    holds_gradients: bool
    runs_once: bool  # The graph is no loop's body, where an early gradient is kept for each trip.
    devices: int  # That the compiler spreads it over.
    ordered: bool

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


@dataclasses.dataclass(frozen=True)
class Proposal:
    start: int
    end: int
    estimates: np.ndarray
    recipe: Callable[[], Recipe]
    thread: "Thread"
    early: bool
    loop_seconds: float  # The part of its time that is the loop's own.


class Thread:
    """One axis, and sums over the cuts that it passes. Here, cut 0 is the graph's cut `first`."""

    def __init__(self, setting: Setting, seed: Seed, first: int, last: int, region: Region) -> None:
        self.setting, self.seed, self.first, self.last = setting, seed, first, last
        self.cuts, self.region = setting.cuts[first : last + 1], region
        self.axes = Axes.of(setting.profile.graph)
        self.ways = self.axes.thread(seed)[0]
        self._measure()

    def _between(self, at: int) -> int:
        return int(self.cuts.searchsorted(at, "right")) - 1

    def _measure(self) -> None:
        profile, region, count = self.setting.profile, self.region, len(self.cuts)
        graph = profile.graph
        self.lengths = np.zeros(count, int)  # Between each cut and the next.
        self.kernels, self.made_before, self.turned, self.largest = np.zeros((4, count))
        self.thinnest = (0, 0)  # The largest value, and its sliced dimension.
        reads: dict[int, set[int]] = {}  # Where each whole value is read, or summed into.
        for at, way in region.ways.items():
            node, cost, here = graph.nodes[at], profile.costs[at], self._between(at)
            self.lengths[here] = math.gcd(self.lengths[here], region.lengths.get(at, 0))
            self.kernels[here] += cost.kernels
            for value, state in zip(node.inputs, way.inputs, strict=True):
                if state is None and value not in self.axes.formulas and graph.sizes[value] > 1024:
                    reads.setdefault(value, set()).add(here)
            for value, state in zip(node.outputs, way.outputs, strict=True):
                if state is Part.SUM and graph.sizes[value] > 1024:
                    reads.setdefault(value, set()).add(here)
                elif isinstance(state, int):
                    if graph.sizes[value] > self.largest.max():
                        self.thinnest = value, state
                    self.largest[here] = max(self.largest[here], graph.sizes[value])
        for value, state in region.states.items():
            # A loop takes slices along the first dimension, so any other is copied there.
            if isinstance(state, int) and math.prod(graph.avals[value].shape[:state]) > 1:
                made, used = self.axes.makers.get(value, -1), graph.last_use.get(value, -1)
                self.turned[(made < self.cuts) & (self.cuts <= used)] += graph.sizes[value]
        for at in region.before:
            node = graph.nodes[at]
            if not self.axes.is_formula(node):
                needed = (v for v in node.outputs if v in reads or v in profile.residuals)
                size = sum(graph.sizes[v] for v in needed) + profile.costs[at].residual_bytes
                self.made_before[self._between(at)] += size * (profile.costs[at].kind > Kind.VIEW)
        self._measure_shared(reads)
        self.written = np.zeros((2, count))  # By the nodes that run before the loop, and by all.
        for at in (*region.before, *region.ways):
            if profile.costs[at].kind >= Kind.COSTLY:
                size = sum(graph.sizes[value] for value in graph.nodes[at].outputs)
                self.written[:, self._between(at)] += size * (at not in region.ways), size

    def _measure_shared(self, reads: dict[int, set[int]]) -> None:
        """For each span, the bytes that every slice reads, and those of their summed gradients."""
        profile, count = self.setting.profile, len(self.cuts)
        given = set(profile.graph.inputs)
        tables = np.zeros((3, count, count + 1))
        self.one_gradient = np.zeros(count)  # A slice's own, before it is added to the sum.
        for value, places in reads.items():
            aval, size = profile.graph.avals[value], profile.graph.sizes[value]
            summed = 0.0
            if value in profile.active:
                summed = size * wide(aval.dtype).itemsize / aval.dtype.itemsize
                self.one_gradient[list(places)] += size
            # An input's gradient has room already, which a sum of the same dtype can use.
            room = summed - size * (value in given and summed == size)
            previous = -1
            for here in sorted(places):
                tables[:, previous + 1 : here + 1, here + 1] += np.array([[size, summed, room]]).T
                previous = here
        self.shared, self.summed, self.sums = tables.cumsum(-1)

    def flat(self) -> Iterator[Proposal]:
        """Short spans, each slice of which keeps all that its backward pass needs."""
        spans, widths = self.setting.spans, self.setting.widths
        local = widths[self.first : self.last + 1]
        around = np.pad(local, 1, constant_values=np.inf)
        narrow = np.flatnonzero((local <= around[:-2]) & (local <= around[2:])).tolist()
        opening = self._between(min(self.region.ways))
        starts = sorted(self.first + at for at in {opening, *narrow, len(local) - 1})
        for start in starts:
            for end in starts:
                # A span is worth slicing if it is wider within than at its ends.
                inside = self.largest[start - self.first : end - self.first]
                if (
                    0 < end - start <= _LONGEST_FLAT
                    and 4 * inside.max() > widths[start] + widths[end]
                ):
                    inner, again = spans.checkpointed[start, end, -1], spans.plain[start, end]
                    row = np.array([0, max(inner[PEAK], again[PEAK]), 0, 0])
                    yield from self.around(start, end, row[None], [tuple], inner)

    def around(
        self,
        start: int,
        end: int,
        rows: np.ndarray,
        inner: list[Callable[[], Recipe]],
        again: np.ndarray | None = None,
        thinnest: bool = False,
    ) -> Iterator[Proposal]:
        """The span in slices, around each of the recipes whose estimates are `rows`. `again` has
        the cost of running it again, if that is known to be less than all of it."""
        setting, a, b = self.setting, start - self.first, end - self.first
        length = int(np.gcd.reduce(self.lengths[a:b]))
        if length < 2 or setting.barred[start] != setting.barred[end]:
            return
        hardware, blocks = setting.target.hardware, math.gcd(length, setting.devices)
        seconds, flops = setting.totals[end] - setting.totals[start]
        rerun = (seconds, flops) if again is None else (again[SECONDS], again[FLOPS])
        ends, crossing = setting.widths[[start, end]].sum(), setting.spans.crossing[start, end]
        before, sums = self.made_before[a:b].sum(), self.sums[a, b]
        traffic = 2 * self.shared[a, b] + 3 * self.summed[a, b] * (1 + 3 * (setting.devices > 1))
        trip = traffic / hardware.bytes_per_second
        trip += 3 * self.kernels[a:b].sum() * hardware.launch_seconds
        span = int(self.cuts[a]), int(self.cuts[b])
        fenced = hardware.platform == "cpu"
        shrinking = np.maximum(rows[:, PEAK] - setting.gradients[end], 0)
        unsliced, written = self.written[:, a:b].sum(-1)
        before = np.maximum(before, shrinking * unsliced / max(written, 1))
        early, least = self._early(start, end), rows[:, PEAK].copy()
        for size in _sizes(length // blocks)[-1 if thinnest else 0 :]:
            size, count = size * blocks, -(-length // (size * blocks))
            copied = ends if length % size or blocks > 1 else self.turned[[a, b]].sum()
            loop = (count - 1 + 2 * bool(length % size)) * trip
            loop += (ends + 2 * copied) * 3 / hardware.bytes_per_second
            if not _is_quick(loop, seconds):
                break
            share = self._share(size, length)
            peaks = share * shrinking + ends + copied + before + sums + setting.gradients[start]
            peaks += self.one_gradient[a:b].max()
            loop += 3 * seconds * (share * length / size - 1)
            for point in np.flatnonzero(peaks < _WORTH_IT * least).tolist():
                least[point] = peaks[point]
                step = Slices(*span, (*self.seed,), length, size, blocks, setting.ordered, fenced)
                row = rows[point] + [0, 0, loop, 0]
                row[[KEPT, PEAK]] = crossing, peaks[point]
                recipe = functools.partial(_recipe, step, inner[point])
                yield Proposal(start, end, row + [0, 0, *rerun], recipe, self, False, loop)
                if early is not None:
                    row[KEPT] += before[point] + sums + setting.widths[start]
                    yield Proposal(
                        start, end, row, functools.partial(recipe, early), self, True, loop
                    )

    def _share(self, size: int, length: int) -> float:
        """Of the memory. It is more than the share of the axis if a thin slice is padded."""
        graph, (value, dim) = self.setting.profile.graph, self.thinnest
        if graph.tile == (1, 1) or not graph.sizes[value]:
            return size / length
        shape = list(graph.avals[value].shape)
        shape[dim : dim + 1] = [max(n * size // length, 1) for n in shape[dim : dim + 1]]
        padded = nbytes(graph.avals[value].update(shape=tuple(shape)), graph.tile)
        return max(padded / graph.sizes[value], size / length)

    def _early(self, start: int, end: int) -> int | None:
        """The span's only differentiated result, if that is a scalar sum."""
        profile, (first, stop) = self.setting.profile, self.setting.cuts[[start, end]].tolist()
        graph = profile.graph
        if not self.setting.runs_once or not any(first <= at < stop for at in self._closing):
            return None
        region = self.axes.region(self.ways, range(first, stop))
        if region is None:
            return None
        late = {value for at in region.after for value in graph.nodes[at].inputs}
        results = [
            value
            for at in region.ways
            for value in profile.active.intersection(graph.nodes[at].outputs)
            if value in late or value in graph.outputs or graph.last_use.get(value, -1) >= stop
        ]
        allowed = len(results) == 1 and self._never_early.isdisjoint(region.ways)
        return results[0] if allowed and self.axes.makers[results[0]] in self._closing else None

    @functools.cached_property
    def _never_early(self) -> set[int]:
        graph = self.setting.profile.graph
        return {at for at in self.region.ways if not may_go_early(graph, graph.nodes[at])}

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The nodes that make a differentiated scalar sum."""
        profile, states = self.setting.profile, self.region.states
        scalars = (v for v in states if states[v] is Part.SUM and not profile.graph.avals[v].shape)
        return [self.axes.makers[value] for value in profile.active.intersection(scalars)]

    def ends(self, narrow: list[int]) -> list[int]:
        """Where a long span may end: with the axis, or where it pauses, as after one of two towers."""
        passed = np.append(0, np.cumsum(self.largest))
        cuts = [cut - self.first for cut in narrow if self.first < cut < self.last]
        pauses = [a for a, b in itertools.pairwise(cuts) if 0 < passed[a] == passed[b]]
        # Its last cuts may be wide, as they are within the first of a normalization's sums.
        tail = self.setting.widths[self.first : self.last + 1][-4:]
        narrowest = self.last - int(np.argmin(tail[::-1]))
        return sorted({narrowest, *(self.first + at for at in pauses[:1])})

    def starts(self, narrow: list[int], end: int) -> list[int]:
        opening = self.first + self._between(min(self.region.ways))
        return [cut for cut in sorted({opening, *narrow}) if self.first <= cut < end]

    def within(self, proposals: list[Proposal]) -> Iterator[Proposal]:
        """Slices along other axes, within each of this one's thinnest slices. What does not shrink
        with those is counted once for each, since `around` divides it all."""
        length = self.region.length // math.gcd(self.region.length, self.setting.devices)
        count = length // min(_sizes(length), default=length)
        crosses = functools.cache(lambda other: not overlap(self.region, other.region))
        for inner in proposals:
            span = np.clip([inner.start, inner.end], self.first, self.last)
            (a, b), seconds = span - self.first, np.diff(self.setting.totals[span, 0]).item()
            quick = _is_quick(count * inner.loop_seconds, seconds)
            if quick and not inner.early and crosses(inner.thread):
                weights = self.summed[a, b] + self.one_gradient[a:b].max(initial=0)
                more = (count - 1) * np.array([0, weights, inner.loop_seconds, 0])
                yield dataclasses.replace(inner, estimates=inner.estimates + more)


def _is_quick(loop_seconds: float, span_seconds: float) -> bool:
    """Even "min" takes no loop that costs more than the gradient of the span within it."""
    return loop_seconds <= max(3 * span_seconds, _NEGLIGIBLE_SECONDS)


def _recipe(step: Slices, inner: Callable[[], Recipe], early: int | None = None) -> Recipe:
    return (step._replace(inner=inner(), early=early),)


@functools.cache
def _sizes(length: int) -> list[int]:
    """Sizes of a slice, largest first. A remainder doubles the code, so divisors come first."""
    sizes = {1} if length <= _COUNTS[-1] else set()
    for count in (count for count in _COUNTS if count <= length):
        ideal = length / count
        near = [n for n in range(int(ideal / 1.6) + 1, int(ideal * 1.4) + 1) if length % n == 0]
        sizes.add(min(near, key=lambda n: abs(n - ideal)) if near else length // count)
    return sorted(sizes - {length}, reverse=True)


def longest(threads: list[Thread]) -> list[Thread]:
    """The few threads that pass enough work for a slice to have a recipe of its own."""

    def seconds(thread: Thread) -> float:
        return sum(thread.setting.profile.costs[at].seconds for at in thread.region.ways)

    long = [t for t in threads if seconds(t) > _LONG * t.setting.profile.seconds]
    return sorted(long, key=seconds, reverse=True)[:_MOST_LONG]


def find_threads(setting: Setting) -> list[Thread]:
    """The axes that pass through values large enough to matter."""
    profile, cuts = setting.profile, setting.cuts
    graph, axes = profile.graph, Axes.of(profile.graph)
    least, threads = setting.widths[1:-1].min(initial=np.inf), []
    for seed in axes.threads():
        ways, stop = axes.thread(seed)
        sizes = (
            graph.sizes[value] + profile.costs[at].residual_bytes
            for at in ways
            for value in profile.active.intersection(graph.nodes[at].outputs)
        )
        first = max(int(cuts.searchsorted(min(ways), "right")) - 1 - _LEAD, 0)
        # What follows its last node, such as the division of a mean, may be part of the span.
        last = int(min(cuts.searchsorted(stop, "right") - 1, cuts.searchsorted(max(ways)) + 3))
        inside = [at for at in ways if at < cuts[last]]
        if len(inside) > 2 and first < last and sum(sizes) > 4 * min(least, setting.widths.max()):
            if region := axes.region(ways, range(cuts[first], cuts[last])):
                threads.append(Thread(setting, seed, first, last, region))
    return threads
