"""Which loops over strips to offer the search, and at what estimates.

As for slices, the estimates of whole spans are scaled. But each node has a share of its own, which
is its window with the halo, and the work on overlapping rows is done twice.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._axes.halos.halo_axes import halo_path
from jaxckpt._axes.halos.joint_region import joint_region
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Node
from jaxckpt._graph.halos import Recurrent
from jaxckpt._graph.primitives import Fusion
from jaxckpt._levers.slice_costs import NoSlices, exposed_seconds, narrow_cuts
from jaxckpt._levers.slice_moves import (
    LONG_SHARE,
    MOST_LEFT,
    MOST_LONG,
    RecipesWithin,
    SliceMemory,
    flat_recipe,
    is_quick,
    recipes_within,
    slice_sizes,
    summing_seconds,
)
from jaxckpt._levers.strip_costs import LoopAxis, StripAxis, strip_axes, strips_may_go_early
from jaxckpt._search.chain import MakeRecipe, Moves, MoveTable
from jaxckpt._search.lever import Recipe
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.model.graph_model import Enclosure, GraphModel

_MOST_STARTS, _LOOPS_PER_SPAN = 8, 24
_MOST_TRIPS, _MOST_TRIPS_BELOW_MIN = 256, 4096
_STATES_AT_ONCE = 4  # A state and its cotangent, before a trip and after it.
_LEAST_TO_NEST = 9
_WEIGHT_OF_WORK = 4  # In choosing the axis to cut next, 1% of work counts as 4% of memory.


@dataclasses.dataclass(frozen=True)
class _WithinStrips(NoSlices):
    """An enclosure in which the scans along the axis have fewer trips, and so take no recipe."""

    scans: frozenset[Any]  # Their equations.

    def leaves(self, node: Node) -> bool:
        return node.eqn in self.scans


class _Tiling(NamedTuple):
    """One way to cut some axes."""

    sizes: list[int]  # For each axis, the rows that a trip owns.
    counts: list[int]
    shares: np.ndarray  # For each node, the share of its results that one trip makes.


class _TripCosts(NamedTuple):
    share: float  # Of the span's memory.
    work: float  # The time of all trips, over that of the whole span.
    extra: Estimate  # What the loop adds to the plain program, if no trip runs twice.
    again: Estimate  # The cost of running every trip once more.


def strip_moves(
    lever: Any, model: GraphModel, table_within: Callable[[Enclosure], MoveTable]
) -> Iterator[Moves]:
    """Yield the moves that run a span in strips. `lever` is the class `Strips`."""
    axes = sorted(model.cached(strip_axes), key=lambda axis: -axis.costs.share_of_time)
    for rank, axis in enumerate(axes):
        ends, within = axis.ends(), None
        is_long = rank < MOST_LONG and axis.costs.share_of_time > LONG_SHARE
        for end in ends:
            if is_long and end == min(ends[-2:], key=lambda cut: model.widths[cut]):
                scans = frozenset(_scans_along(model.graph.nodes, axis.costs.region.mappings))
                within = recipes_within(model, table_within(_WithinStrips(scans)), end)
            for overlaps in axis.ways(end):
                maker = _StripMaker(lever, axis, end, overlaps)
                for start in maker.starts():
                    yield from maker.moves(start, within)
            within = None


def _scans_along(nodes: Sequence[Node], mappings: dict[int, AxisMapping]) -> Iterator[Any]:
    for at, mapping in mappings.items():
        if isinstance(mapping.halo, Recurrent):
            yield nodes[at].eqn
        for body in mapping.inside.bodies if mapping.inside else ():
            yield from _scans_along(body.axes.graph.nodes, body.region.mappings)


def _weights(model: GraphModel) -> np.ndarray:
    """For each node: its time, its FLOPs, the bytes that it writes, and those that a halo crops."""
    costs, sizes = model.profile.costs, model.graph.result_sizes
    written = [
        x.residual_bytes + size * (x.fusion > Fusion.VIEW)
        for x, size in zip(costs, sizes, strict=True)
    ]
    slides = (node.name.startswith(("conv_", "reduce_window")) for node in model.graph.nodes)
    cropped = [
        model.graph.sizes[x.inputs[0]] if on else 0
        for x, on in zip(model.graph.nodes, slides, strict=True)
    ]
    return np.array([[x.seconds for x in costs], [float(x.flops) for x in costs], written, cropped])


class _StripMaker:
    """The loops that end at one cut, along some axes of which the last is `axis`."""

    def __init__(self, lever: Any, axis: StripAxis, end: int, overlaps: list[LoopAxis]) -> None:
        self.lever, self.axis, self.end, self.overlaps = lever, axis.costs, end, overlaps
        self.model, self.own = axis.costs.model, overlaps[-1]
        in_loop = np.max([each.is_sliced for each in overlaps], 0)
        weights = self.model.cached(_weights)[:, : len(in_loop)] * in_loop
        self.seconds, self.flops, self.written, self.cropped = weights
        self._span_costs = functools.cache(functools.partial(self.axis.between, end=end))

    def starts(self) -> list[int]:
        model, axis = self.model, self.axis
        first = max(int(model.cuts.searchsorted(self.own.first)), axis.first)
        last = int(model.cuts.searchsorted(np.flatnonzero(self.own.is_sliced)[-1], "right")) - 1
        if first > last:
            return []
        cuts = narrow_cuts(model, first, last)
        groups = np.array_split(cuts, min(_MOST_STARTS, len(cuts)))
        found = {max(first, axis.opening), *(int(x[np.argmin(model.widths[x])]) for x in groups)}
        return [
            start
            for start in sorted(found)
            if start <= last and model.may_checkpoint(start, self.end)
        ]

    def moves(self, start: int, within: RecipesWithin | None) -> Iterator[Moves]:
        """Yield the loops from `start`, whose trips run as they are or by recipes `within`."""
        model, axis, end = self.model, self.axis, self.end
        if not (self._tilings and axis.may_help(start, end)):
            return
        wholes, recipes = within(start) if within else flat_recipe(model, start, end)
        memory, found = SliceMemory(axis, start, end, wholes, recipes), []
        early = None if self.own.order else self._early_scalar(start)
        least = np.array([whole.peak for whole in wholes])
        for tiling in self._tilings:
            if (trip := self._trip(start, tiling)) is None:
                break
            peaks = memory.peaks(trip.share)
            (leaner,) = (peaks < MOST_LEFT * least).nonzero()
            least[leaner] = peaks[leaner]
            # Until the axis with halos is cut, slices do the same.
            for index in leaner.tolist() if tiling.counts[-1] > 1 else ():
                whole, recipe, peak = wholes[index], recipes[index], peaks[index]
                recomputing = Estimate(
                    seconds=trip.work * whole.seconds, flops=trip.work * whole.flops
                )
                once = trip.extra.plus(peak=peak, **_work_of(recomputing))
                make = functools.partial(self._recipe, start, tiling, recipe)
                if early is not None:  # An early loop keeps its inputs' gradients instead.
                    kept = memory.held[index] + model.widths[start]
                    found.append((once.plus(kept=kept), functools.partial(make, early=early), True))
                for nest, cost in self._nests(start, tiling, trip):
                    found.append(
                        (once.plus(**cost._asdict()), functools.partial(make, nest=nest), False)
                    )
        for is_early in {each[2] for each in found}:
            estimates, makers, _ = zip(*(x for x in found if x[2] == is_early), strict=True)
            stacked = Estimate.stack(list(estimates))
            best = frontier(stacked.peak, stacked.seconds, _LOOPS_PER_SPAN)
            yield Moves.between(start, end, stacked.at(best), [makers[at] for at in best])

    def _trip(self, start: int, tiling: _Tiling) -> _TripCosts | None:
        """The costs of a loop with no recipe, or None if it is too slow to be worth offering."""
        model, span = self.model, slice(self.model.cuts[start], None)
        costs, count = self._span_costs(start), math.prod(tiling.counts)
        seconds, flops, written = self.seconds[span], self.flops[span], self.written[span]
        if not written.any():
            return None
        # An edge is made from a thin window at each end, which is about two halos wide.
        edges = sum(2 * x.beyond[span] for x in self.overlaps if x.has_edges)
        repeated = np.maximum(count * tiling.shares[span] - 1, 0) + edges
        overlap = Estimate(seconds=repeated @ seconds, flops=repeated @ flops)
        own, size = self.own, tiling.sizes[-1]
        further = count - 1 + 2 * bool(own.order and (own.extent % size or own.beyond.any()))
        working = model.gradient_seconds(start, self.end)
        own_seconds = exposed_seconds(costs.per_slice.seconds, further, working, model.hardware)
        own_seconds += further * summing_seconds(model, costs)
        copied = model.widths[start] + model.widths[self.end] + self.cropped[span].sum()
        own_seconds += GRADIENT_IN_FORWARDS * copied / model.hardware.bytes_per_second
        own_seconds += GRADIENT_IN_FORWARDS * overlap.seconds
        forward = model.forward_pass(start, self.end)
        if model.limits.is_thrifty and not is_quick(own_seconds, forward):
            return None
        shares = (
            tiling.shares[span] + bool(own.order) * own.beyond[span] * tiling.counts[-1] / count
        )
        # Residuals are spread over the span, and the rest of the peak is at its largest value.
        share = (shares @ written / written.sum() + shares[np.argmax(shares * written)]) / 2
        extra = Estimate(
            kept=model.spans.crossing[start, self.end],
            seconds=own_seconds,
            flops=GRADIENT_IN_FORWARDS * overlap.flops,
        )
        work = 1 + overlap.seconds / max(forward.seconds, 1e-12)
        again = model.running_again(start, self.end)
        return _TripCosts(
            min(share, 1),
            work,
            extra,
            again.plus(**_work_of(overlap)) if model.has_backward else again,
        )

    def _nests(
        self, start: int, tiling: _Tiling, trip: _TripCosts
    ) -> Iterator[tuple[int, Estimate]]:
        """Yield each nest for a loop whose backward pass runs its trips again, and what it adds."""
        carried, count = self.own.carried[self.model.cuts[start] :].sum(), tiling.counts[-1]
        if not self.model.has_backward:
            yield 1, Estimate(peak=2 * carried)
            return
        working = _STATES_AT_ONCE * carried * count / math.prod(tiling.counts)
        yield 1, trip.again.plus(kept=count * carried, peak=count * carried + working)
        if carried and count >= _LEAST_TO_NEST:
            nest = min(range(2, count // 2), key=lambda n: (count // n + count % n + n, count % n))
            kept = (count // nest + count % nest) * carried
            within = nest * carried * count / math.prod(tiling.counts)
            yield (
                nest,
                trip.again.plus(
                    kept=kept, peak=kept + within + 2 * working, **_work_of(trip.again)
                ),
            )

    def _early_scalar(self, start: int) -> int | None:
        """The span's only differentiated result, if that is a sum whose gradient can go early."""
        model, span, seed = self.model, self.model.nodes(start, self.end), self.axis.axis.node
        if model.in_loop or not any(model.graph.makers[v] in span for v in self.axis.scalar_sums):
            return None
        paths = [halo_path(model.graph, seed, each.mapping).mappings for each in self.overlaps]
        if (region := joint_region(model.graph, paths, span)) is None:
            return None
        leaving = region.scaled.leaving(model.graph, region.scaled.mappings, span)
        results = [value for value in leaving if value in model.profile.active]
        is_early = len(results) == 1 and strips_may_go_early(model.graph, region, span, results[0])
        return results[0] if is_early else None

    def _recipe(self, start: int, tiling: _Tiling, inner: MakeRecipe, **more: Any) -> Recipe:
        model, span = self.model, self.model.nodes(start, self.end)
        across = zip(self.overlaps[:-1], tiling.sizes, tiling.counts, strict=False)
        lever = self.lever(
            start=span.start,
            stop=span.stop,
            axis=tuple(self.axis.axis),
            length=self.own.extent,
            size=tiling.sizes[-1],
            ordered=model.ordered,
            fenced=model.hardware.allocates_loops_early,
            inner=inner(),
            order=self.own.order,
            across=tuple((each.mapping, size) for each, size, count in across if count > 1),
            **more,
        )
        return (lever,)

    @functools.cached_property
    def _tilings(self) -> list[_Tiling]:
        """Ever finer tilings. Each cuts the one before along the axis where that costs least."""
        is_thrifty = self.model.limits.is_thrifty
        options = [
            [
                x.extent,
                *(x.grain * size for size in slice_sizes(-(-x.extent // x.grain), is_thrifty)),
            ]
            for x in self.overlaps
        ]

        def finer(tiling: _Tiling) -> Iterator[_Tiling]:
            for at in reversed(range(len(options))):
                for size in [size for size in options[at] if size < tiling.sizes[at]][:1]:
                    yield self._tiling(replaced(tiling.sizes, [at], [size]))

        def price(tiling: _Tiling) -> float:
            work = tiling.shares @ self.seconds * math.prod(tiling.counts)
            return float(tiling.shares @ self.written * work**_WEIGHT_OF_WORK)

        found, tiling = [], self._tiling([each[0] for each in options])
        while tilings := list(finer(tiling)):
            tiling = min(tilings, key=price)
            if math.prod(tiling.counts) > (_MOST_TRIPS if is_thrifty else _MOST_TRIPS_BELOW_MIN):
                break
            found.append(tiling)
        return found

    def _tiling(self, sizes: list[int]) -> _Tiling:
        counts = [-(-x.extent // size) for x, size in zip(self.overlaps, sizes, strict=True)]
        shares = np.ones(len(self.seconds))
        for x, size, count in zip(self.overlaps, sizes, counts, strict=True):
            share = 1 / count if x.order else np.minimum(size / x.extent + x.beyond, 1)
            shares *= np.where(x.is_sliced, share, 1)
        return _Tiling(sizes, counts, shares)


def _work_of(estimate: Estimate) -> dict[str, Any]:
    return {"seconds": estimate.seconds, "flops": estimate.flops}
