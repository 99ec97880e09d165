"""What slicing along one axis would leave whole or repeat, between any two cuts on its path.

A *stretch* is the nodes from one cut to the next. Figures are gathered by stretch, and a span's are
then a sum, a maximum or a common divisor over its stretches.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import AxisId, AxisPath, axis_ids, path_of
from jaxckpt._axes.regions import SliceRegion, checked_region
from jaxckpt._common.dtypes import is_coarse, sum_dtype
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Node, nbytes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS, Profile, launches_per_trip
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.graph_model import Enclosure, GraphModel
from jaxckpt._targets.hardware import Hardware

LEAD = 6  # A span may start this many cuts before its axis does, and make its operands again.
_COPIES_PER_NODE = 0.25  # A GPU's kernels that only copy, in a slice: see `benchmarks.frontiers`.
TRAIL = 16  # A span may end this many nodes after its axis, with a weighted sum of means, say.
LEAST_SHARE = 1 / 64  # An axis whose values are all below this share of the largest is no help.
_SMALL_BYTES = 1024  # A whole value of up to this size is not worth counting.


@dataclasses.dataclass(frozen=True)
class NoSlices(Enclosure):
    """An enclosure in which the graph may have no loop over slices."""


class NoNests(NoSlices):
    """An enclosure that also forbids nesting the graph's own scans. Each level of a nest sums whole
    gradients, so a nest that beats a flat scan on a whole batch may lose to it on a slice."""

    allows_nests = False

    def for_body(self, at: int, node: Node) -> Enclosure:
        return NoSlices()


@dataclasses.dataclass(frozen=True)
class EnclosingLoop(Enclosure):
    """A loop over slices around the graph, whose own loops must then lie along other axes."""

    region: SliceRegion  # The enclosing loop's region, within this graph.
    trips: int

    def for_body(self, at: int, node: Node) -> Enclosure:
        mapping = self.region.mappings.get(at)
        # Branches would each need a region of their own, and are left unsliced.
        if mapping is None or mapping.inside is None or len(node.bodies) > 1:
            return NoSlices()
        return EnclosingLoop(mapping.inside.bodies[0].region, self.trips)


class SpanCosts(NamedTuple):
    """What does not shrink when one span is sliced. Sizes are in bytes."""

    per_slice: Estimate  # The time and FLOPs that each further slice adds.
    fetching: float  # Each slice's time to fetch whole operands from the host.
    summed: float  # The gradients of whole values, which each slice adds to.
    new_sums: float  # The part of `summed` that needs room of its own.
    summed_matrices: float  # The sums that stay whole within another loop, with room to add.
    slice_gradient: float  # One slice's terms of those sums, if each is added as it is made.
    all_terms: float  # One slice's terms, if all wait for the slice's end.
    scattered: float  # The part of `all_terms` that a scatter can add straight to the sums.
    kept_before: float  # What the nodes that run before the loop keep.
    written_before: float  # What those nodes write to memory.
    written: float  # What the whole span writes to memory.
    transposed: float  # The values at its ends that are copied, to bring the sliced axis first.
    scratch: float  # What one of its operations needs, however thin a slice is.


class AxisCosts:
    """The costs of slicing one axis between the cuts `first` and `last`, indexed from `first`."""

    def __init__(
        self, model: GraphModel, axis: AxisId, first: int, last: int, region: SliceRegion
    ) -> None:
        self.model, self.axis, self.region = model, axis, region
        self.first, self.last = first, last
        self._profile, self._graph, self._axes = model.profile, model.graph, axes_of(model.graph)
        self._cuts = model.cuts[first : last + 1].tolist()
        self.opening = first + self._stretch_of(min(region.mappings))  # The axis's first cut.
        self._measure_sliced_values()
        self._measure_repeats()
        whole_values = self._whole_values()
        self._measure_lengths()
        self._measure_nodes_before(whole_values)
        self._measure_sums(whole_values)

    def length_between(self, start: int, end: int) -> int:
        """The most slices that the span can be cut into, or 0 if the axis does not go through."""
        return math.gcd(*self._lengths[start - self.first : end - self.first])

    def between(self, start: int, end: int) -> SpanCosts:
        a, b = start - self.first, end - self.first
        repeated, fetched = Estimate(*self._per_slice[a:b].sum(0)), self._fetched[a:b].sum()
        fetches_again = fetched > self.model.context.fetches.most_kept  # Forward and backward.
        return SpanCosts(
            per_slice=repeated,
            fetching=fetches_again and 2 * fetched / self.model.hardware.host_bytes_per_second,
            summed=self._summed[a, b],
            new_sums=self._new_sums[a, b],
            summed_matrices=self._summed_matrices[a, b],
            slice_gradient=self._slice_gradient[a:b].max(),
            all_terms=self._all_terms[a, b],
            scattered=self._scattered[a:b].sum(),
            kept_before=self._kept_before[a:b].sum(),
            written_before=self._written_before[a:b].sum(),
            written=self._written[a:b].sum(),
            transposed=self._transposed[a] + self._transposed[b],
            scratch=self._scratch[a:b].max(),
        )

    def largest_between(self, start: int, end: int) -> float:
        """The bytes of the span's largest sliced value, or 0 if the axis does not go through."""
        return self._largest[start - self.first : end - self.first].max(initial=0)

    def may_help(self, start: int, end: int) -> bool:
        """Whether the span is wider within than at its ends. Otherwise slicing saves nothing."""
        at_ends = self.model.widths[start] + self.model.widths[end]
        return 4 * self.largest_between(start, end) > at_ends

    @functools.cached_property
    def share_of_time(self) -> float:
        """The share of the graph's time in nodes that the axis goes through."""
        seconds = sum(self._profile.costs[at].seconds for at in self.region.mappings)
        return seconds / self._profile.seconds

    def share_of_memory(self, size: int, length: int) -> float:
        """The share of memory in a slice of `size` of `length`, with a thin slice's padding."""
        graph = self._graph
        if graph.tile == (1, 1) or not self._largest.any():
            return size / length
        value, dim = self._largest_value
        shape = list(graph.avals[value].shape)
        shape[dim] = max(shape[dim] * size // length, 1)
        padded = nbytes(graph.avals[value].update(shape=tuple(shape)), graph.tile)
        return max(padded / graph.sizes[value], size / length)

    @functools.cached_property
    def summed_by_scans(self) -> dict[int, float]:
        """For each scan with whole constants to differentiate, the gradients that it sums."""
        found: dict[int, float] = {}
        for at in self.region.mappings:
            if isinstance((node := self._graph.nodes[at]).flow, Scan):
                whole = set(node.flow.split(node.inputs)[0]).intersection(self._used_whole(at))
                if summed := self._profile.active & whole:
                    found[at] = self._graph.total_size(summed)
        return found

    def early_scalar(self, start: int, end: int) -> int | None:
        """A span's only differentiated result, if that is a sum whose gradient can go early."""
        span, model = self.model.nodes(start, end), self.model
        # Within a loop, an early gradient would be kept for each trip.
        enclosed = model.in_loop or isinstance(model.context.enclosure, EnclosingLoop)
        if enclosed or not any(self._graph.makers[value] in span for value in self.scalar_sums):
            return None
        region = checked_region(self._axes, path_of(self._axes, self.axis).mappings, span)
        if region is None or not self._never_early.isdisjoint(region.mappings):
            return None
        leaving = region.leaving(self._graph, region.mappings, span)
        results = [value for value in leaving if value in self._profile.active]
        return results[0] if len(results) == 1 and results[0] in self.scalar_sums else None

    @functools.cached_property
    def _never_early(self) -> set[int]:
        nodes, linearity = self._graph.nodes, self._axes.linearity
        return {at for at in self.region.mappings if not linearity(nodes[at]).at_any_scale}

    @functools.cached_property
    def scalar_sums(self) -> set[int]:
        """The scalar sums over the axis that are differentiated, and whose cotangent is known."""
        sums = (value for value, state in self.region.states.items() if state is Partial.SUM)
        scalars = (value for value in sums if not self._graph.avals[value].shape)
        return {v for v in scalars if v in self._profile.active and self._graph.cotangents.get(v)}

    def _stretch_of(self, at: int) -> int:
        return bisect.bisect_right(self._cuts, at) - 1

    def _zeros(self) -> np.ndarray:
        return np.zeros(len(self._cuts))

    def _measure_sliced_values(self) -> None:
        graph, cuts = self._graph, np.array(self._cuts)
        self._largest = self._zeros()
        self._largest_value = (0, 0)  # The largest sliced value, and its sliced dimension.
        for at, mapping in self.region.mappings.items():
            stretch = self._stretch_of(at)
            for value, dim in zip(graph.nodes[at].outputs, mapping.outputs, strict=True):
                if not isinstance(dim, int):
                    continue
                is_first = not self._largest.any()
                if is_first or graph.sizes[value] > graph.sizes[self._largest_value[0]]:
                    self._largest_value = value, dim
                size = graph.sizes[value] + self._profile.costs[at].residual_bytes
                self._largest[stretch] = max(self._largest[stretch], size)
        # Indexed by cut. A loop takes slices along the first dimension that is longer than 1.
        self._transposed = self._zeros()
        for value, dim in self.region.states.items():
            if isinstance(dim, int) and math.prod(graph.avals[value].shape[:dim]) > 1:
                made_at, read_at = graph.makers.get(value, -1), graph.last_use.get(value, -1)
                self._transposed[(made_at < cuts) & (cuts <= read_at)] += graph.sizes[value]

    def _measure_repeats(self) -> None:
        self._per_slice = np.zeros((len(self._cuts), len(Estimate._fields)))
        self._fetched, fetched = self._zeros(), self.model.fetched_bytes
        self._scratch, hardware = self._zeros(), self.model.hardware
        for at in self.region.mappings:
            stretch, scratch = self._stretch_of(at), unsliced_bytes(self._graph.nodes[at])
            self._scratch[stretch] = max(self._scratch[stretch], scratch)
            self._fetched[stretch] += sum(fetched.get(value, 0) for value in self._used_whole(at))
            self._per_slice[stretch] += per_slice(self._profile, self.region.mappings, at, hardware)

    def _used_whole(self, at: int) -> list[int]:
        """The values that a node in the loop reads whole, or adds a term to."""
        node, mapping = self._graph.nodes[at], self.region.mappings[at]
        read = (v for v, state in zip(node.inputs, mapping.inputs, strict=True) if state is None)
        made = zip(node.outputs, mapping.outputs, strict=True)
        return [*read, *(value for value, state in made if state is Partial.SUM)]

    def _whole_values(self) -> dict[int, set[int]]:
        """For each whole value that is large enough to count, the stretches that use it."""
        stretches: dict[int, set[int]] = {}
        for at in self.region.mappings:
            for value in self._used_whole(at):
                if value not in self._axes.formulas and self._graph.sizes[value] > _SMALL_BYTES:
                    stretches.setdefault(value, set()).add(self._stretch_of(at))
        return stretches

    def _measure_lengths(self) -> None:
        self._lengths = [0] * len(self._cuts)
        for at in self.region.mappings:
            differentiated = self._profile.active.intersection(self._used_whole(at))
            # An 8-bit gradient is too coarse to sum from parts.
            too_coarse = any(is_coarse(self._graph.avals[v].dtype) for v in differentiated)
            length = 1 if too_coarse else self.region.lengths.get(at, 0)
            stretch = self._stretch_of(at)
            self._lengths[stretch] = math.gcd(self._lengths[stretch], length)

    def _measure_nodes_before(self, whole_values: dict[int, set[int]]) -> None:
        graph, profile = self._graph, self._profile
        self._written, self._written_before = self._zeros(), self._zeros()
        self._kept_before = self._zeros()
        for at in (*self.region.before, *self.region.mappings):
            node, cost, stretch = graph.nodes[at], profile.costs[at], self._stretch_of(at)
            is_before = at not in self.region.mappings
            if cost.fusion >= Fusion.COSTLY:
                self._written[stretch] += graph.total_size(node.outputs)
                self._written_before[stretch] += is_before * graph.total_size(node.outputs)
            if is_before and cost.fusion > Fusion.VIEW and not self._axes.is_formula(node):
                needed = [v for v in node.outputs if v in whole_values or v in profile.residuals]
                self._kept_before[stretch] += graph.total_size(needed) + cost.residual_bytes

    def _measure_sums(self, whole_values: dict[int, set[int]]) -> None:
        """Tabulate sums by a span's start and end. A value counts once however often it is used.

        A use is the span's first if the span starts after the previous use, and no later than this
        one. Its bytes are entered at the first end that includes it, and then summed along ends.
        """
        graph, count, inputs = self._graph, len(self._cuts), set(self._graph.inputs)
        summed, new_sums, matrices, terms = np.zeros((4, count, count + 1))
        self._slice_gradient, self._scattered = self._zeros(), self._zeros()
        for value in self._profile.active.intersection(whole_values):
            aval, size, uses = graph.avals[value], graph.sizes[value], sorted(whole_values[value])
            self._slice_gradient[uses] += size
            sum_bytes = size * sum_dtype(aval.dtype).itemsize / aval.dtype.itemsize
            is_table = {graph.nodes[at].name for at in graph.readers.get(value, ())} == {"gather"}
            self._scattered[uses[0]] += size * (is_table and sum_bytes == size)
            # An input's gradient has room already, which a sum of the same dtype can use.
            has_room = value in inputs and sum_bytes == size
            for previous, use in itertools.pairwise([-1, *uses]):
                spans = slice(previous + 1, use + 1), use + 1
                summed[spans] += sum_bytes
                terms[spans] += size
                new_sums[spans] += 0 if has_room else sum_bytes
                matrices[spans] += 1.5 * sum_bytes if len(aval.shape) <= 2 else 0
        self._summed, self._new_sums = summed.cumsum(-1), new_sums.cumsum(-1)
        self._summed_matrices, self._all_terms = matrices.cumsum(-1), terms.cumsum(-1)


def cuts_around(model: GraphModel, path: AxisPath) -> tuple[int, int]:
    """The first cut at which a loop along `path` may start, and the last at which it may end."""
    opening = int(model.cuts.searchsorted(min(path.mappings), "right")) - 1
    last_before_stop = int(model.cuts.searchsorted(path.stop, "right")) - 1
    last = min(last_before_stop, int(model.cuts.searchsorted(max(path.mappings) + TRAIL)))
    return max(opening - LEAD, 0), last


def narrow_cuts(model: GraphModel, first: int, last: int) -> np.ndarray:
    """The cuts from `first` to `last` that are no wider than their neighbours."""
    padded = np.pad(model.widths[first : last + 1], 1, constant_values=np.inf)
    return np.flatnonzero(padded[1:-1] <= np.minimum(padded[:-2], padded[2:])) + first


def unsliced_bytes(node: Node) -> int:
    """The most bytes that `node`, or a node within it, needs however thin a slice is."""
    within = (unsliced_bytes(inner) for body in node.bodies for inner in body.nodes)
    return max([node.primitive.cost.inside(node.eqn).unsliced_bytes, *within])


def extra_slices(size: int, length: int) -> int:
    """How many slices a loop has beyond the first. A remainder is a second copy of the code, and is
    counted as two more."""
    return (length - 1) // size + 2 * (length % size > 0)


def per_slice(
    profile: Profile, mappings: Mapping[int, AxisMapping], at: int, hardware: Hardware
) -> Estimate:
    """The time and FLOPs of a node's gradient that every slice spends anew."""
    node, cost, mapping = profile.graph.nodes[at], profile.costs[at], mappings.get(at)
    if mapping is None or all(state is Partial.COPY for state in mapping.outputs):
        runs = 1 if profile.active.isdisjoint(node.outputs) else GRADIENT_IN_FORWARDS
        return Estimate(seconds=runs * cost.seconds, flops=runs * float(cost.flops))
    if cost.bodies and mapping.inside:
        bodies = [
            [per_slice(body, inside.region.mappings, x, hardware) for x in range(len(body.costs))]
            for body, inside in zip(cost.bodies, mapping.inside.bodies, strict=True)
        ]
        seconds = max(sum(each.seconds for each in body) for body in bodies)
        if hardware.runs_kernels and isinstance(node.flow, Scan):
            seconds += launches_per_trip(node.flow, cost.bodies[0]) * hardware.launch_seconds("")
        return Estimate(
            seconds=node.flow.trips * seconds,
            flops=node.flow.trips * max(sum(each.flops for each in body) for body in bodies),
        )
    if not cost.seconds if hardware.runs_kernels else cost.fusion <= Fusion.CHEAP:
        return Estimate()
    # The forward and backward pass each read the whole operands, and each kernel takes a launch.
    whole = [v for v, state in zip(node.inputs, mapping.inputs, strict=True) if state is None]
    whole = [value for value in whole if value not in axes_of(profile.graph).formulas]
    if node.name == "gather" or node.name.startswith("scatter"):  # These touch only their rows.
        whole = [value for value in whole if value != node.inputs[0]]
    reading = 2 * profile.graph.total_size(whole) / hardware.bytes_per_second
    launch = hardware.launch_seconds(node.name)
    if hardware.runs_kernels:
        kernels = 1 + min(cost.backward_seconds / cost.seconds, GRADIENT_IN_FORWARDS - 1)
        copying = _COPIES_PER_NODE * hardware.launch_seconds("")
        return Estimate(seconds=kernels * max(reading / 2, launch) + copying)
    return Estimate(seconds=reading + GRADIENT_IN_FORWARDS * launch)


def exposed_seconds(each: float, more: float, working: float, hardware: Hardware) -> float:
    """The time that `more` slices add to a span that takes `working` seconds, if every slice spends
    `each` seconds on launches and on reading whole operands.

    A GPU's kernel takes the longer of that overhead and its own work. Kernels differ in size, so
    the total passes from one bound to the other gradually, as a root of summed squares.
    """
    if not hardware.runs_kernels:
        return more * each
    each = min(each, working)
    return math.sqrt(working**2 + ((more + 1) ** 2 - 1) * each**2) - working


def useful_axes(model: GraphModel) -> list[AxisCosts]:
    """The costs of each axis that goes through values large enough to matter."""
    graph, profile, cuts = model.graph, model.profile, model.cuts
    enclosure = model.context.enclosure
    axes, found = axes_of(graph), []
    sizes = [
        max((graph.sizes[value] for value in node.outputs), default=0) + cost.scratch_bytes
        for node, cost in zip(graph.nodes, profile.costs, strict=True)
    ]
    least_size = LEAST_SHARE * max(sizes)
    for axis in axis_ids(axes):
        path = path_of(axes, axis)
        mappings, (first, last) = path.mappings, cuts_around(model, path)
        crossed = [at for at in mappings if at < cuts[last]]
        # The compiler itself fuses a value that one operation makes and the next sums up.
        is_long = len(crossed) > 2 or any(profile.costs[at].residual_bytes for at in crossed)
        if not is_long or max(sizes[at] for at in crossed) < least_size:
            continue
        region = checked_region(axes, mappings, model.nodes(first, last))
        if not region or (
            isinstance(enclosure, EnclosingLoop) and enclosure.region.overlaps(region)
        ):
            continue
        with graph.faults.tolerated("estimating the cost of slicing", [graph.nodes[axis.node]]):
            found.append(AxisCosts(model, axis, first, last, region))
    return found
