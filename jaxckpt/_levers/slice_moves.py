"""Which loops over slices to offer the search, and at what estimates.

A slice needs its share of what the whole span needs, so the estimates of whole spans are scaled.
What does not shrink is added: the values at both ends, and the sums over all slices.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._graph.primitives import Fusion
from jaxckpt._levers.slice_costs import (
    AxisCosts,
    EnclosingLoop,
    NoNests,
    NoSlices,
    SpanCosts,
    exposed_seconds,
    extra_slices,
    narrow_cuts,
    useful_axes,
)
from jaxckpt._search.chain import Chain, MakeRecipe, Moves, MoveTable
from jaxckpt._search.graph_search import allowed
from jaxckpt._search.lever import Recipe
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.model.graph_model import Enclosure, GraphModel

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)  # The numbers of slices to try, roughly.
_MORE_COUNTS = (512, 1024, 2048, 4096)  # Further counts, for a budget below "min".
# A span with more cuts and more heavy nodes than these is sliced around recipes of its own.
_LONGEST_FLAT, _HEAVIEST_FLAT = 16, 4
LONG_SHARE = 0.25  # An axis through this share of the graph's time is worth those recipes.
MOST_LONG = 2
MOST_LEFT = 0.9  # More slices must leave at most this share of the memory.
_NEGLIGIBLE_SECONDS = 2e-3
# The share of a slice's activations that are still alive at its last gradient, in programs compiled
# for an H100.
_LEFT_AT_END = 1 / 3
# How many points to keep: of a chain within a loop, of those for one span, and of a span's loops.
_POINTS_WITHIN, _RECIPES_PER_SPAN, _LOOPS_PER_SPAN = 32, 12, 48

Recipes = tuple[list[Estimate], list[MakeRecipe]]  # For a slice, each with its estimate unsliced.
RecipesWithin = Callable[[int], Recipes]  # From the cut at which a loop starts.


class _Slicing(NamedTuple):
    """One way to run the span from `start` to `end` in slices."""

    start: int
    end: int
    axis: AxisCosts
    costs: SpanCosts
    own_seconds: float  # The part of its time that the loop itself adds.
    further: int  # How many slices it has beyond the first.
    estimate: Estimate
    recipe: MakeRecipe
    is_early: bool

    def within(self, count: int) -> "_Slicing":
        """This loop, inside `count` slices of an outer loop. The outer loop divides the estimate by
        `count`, so what does not shrink is counted once for each outer slice."""
        more, model, each = count - 1, self.axis.model, self.costs.per_slice.seconds
        working = model.gradient_seconds(self.start, self.end)
        inner, outer, both = (
            exposed_seconds(each, further, working, model.hardware)
            for further in (self.further, more, count * (self.further + 1) - 1)
        )
        # On a GPU, the two loops together may expose launches that each alone would hide.
        exposed = max(both - outer - count * inner, 0) * model.hardware.runs_kernels
        estimate = self.estimate.plus(
            peak=more * self.costs.summed_matrices, seconds=more * self.own_seconds + exposed
        )
        return self._replace(estimate=estimate)


def slice_moves(
    lever: Any, model: GraphModel, table_within: Callable[[Enclosure], MoveTable]
) -> Iterator[Moves]:
    """Yield the moves that run a span in slices. `lever` is the class `Slices`."""
    enclosure = model.context.enclosure
    if isinstance(enclosure, NoSlices):
        return
    axes, maker = model.cached(useful_axes), _LoopMaker(lever, model)
    flat = [loop for axis in axes for loop in maker.flat(axis)]
    loops = list(flat)
    long_axes = (axis for axis in axes if axis.share_of_time > LONG_SHARE)
    for axis in sorted(long_axes, key=lambda axis: axis.share_of_time, reverse=True)[:MOST_LONG]:
        loops += maker.around_chains(axis, table_within(NoSlices()), only_thinnest=False)
        if axis.summed_by_scans:
            loops += maker.around_chains(axis, table_within(NoNests()), only_thinnest=False)
        if not isinstance(enclosure, EnclosingLoop):  # Two levels are enough.
            loops += maker.around_other_loops(axis, flat, table_within)
    if isinstance(enclosure, EnclosingLoop):
        loops = [loop.within(enclosure.trips) for loop in loops]
    yield from _as_moves(loops)


def _as_moves(loops: Iterable[_Slicing]) -> Iterator[Moves]:
    """Yield the best of `loops` for each span, as moves."""
    groups = collections.defaultdict(list)
    for loop in loops:
        groups[loop.start, loop.end, loop.is_early].append(loop)
    for (start, end, _), group in groups.items():
        estimates = Estimate.stack([loop.estimate for loop in group])
        best = frontier(estimates.peak, estimates.seconds, _LOOPS_PER_SPAN)
        yield Moves.between(start, end, estimates.at(best), [group[at].recipe for at in best])


class _LoopMaker:
    def __init__(self, lever: Any, model: GraphModel) -> None:
        self.lever, self.model = lever, model
        self._heavy = model.sums_before([x.fusion is Fusion.HEAVY for x in model.profile.costs])

    def flat(self, axis: AxisCosts) -> Iterator[_Slicing]:
        """Yield loops over short spans, in which a slice keeps all its backward pass needs."""
        spans = self.model.spans
        narrow = narrow_cuts(self.model, axis.first, axis.last)
        cuts = sorted({axis.opening, *narrow.tolist(), axis.last})
        for index, start in enumerate(cuts):
            for end in cuts[index + 1 :]:
                if end - start > _LONGEST_FLAT:
                    if self._heavy[end] - self._heavy[start] > _HEAVIEST_FLAT:
                        break
                    # A longer span must reach the axis's end, as from a head to its loss.
                    if end != axis.last:
                        continue
                if axis.may_help(start, end):
                    wholes, recipes = flat_recipe(self.model, start, end)
                    again = spans.checkpointed.seconds[start, end, -1]
                    yield from self._loops(axis, start, end, wholes, recipes, again)

    def around_chains(
        self, axis: AxisCosts, table: MoveTable, only_thinnest: bool
    ) -> Iterator[_Slicing]:
        """Yield loops over long spans, in which each slice runs a chain of `table`'s moves."""
        model = self.model
        for end in self._long_ends(axis):
            within = recipes_within(model, table, end)
            for start in sorted({axis.opening, *model.narrow_cuts}):
                if not axis.first <= start < end:
                    continue
                (wholes, recipes), again = within(start), model.running_again(start, end).seconds
                yield from self._loops(axis, start, end, wholes, recipes, again, only_thinnest)

    def around_other_loops(
        self, axis: AxisCosts, flat: list[_Slicing], table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[_Slicing]:
        """Loops with the thinnest slices of `axis`, around `flat` loops along other axes."""
        model, region = self.model, axis.region
        length = region.length // math.gcd(region.length, model.devices)
        count = length // min(slice_sizes(length, True), default=length)
        crosses = functools.cache(lambda other: not region.overlaps(other.region))
        nested = [
            loop.within(count)
            for loop in flat
            if not loop.is_early
            and axis.first <= loop.start
            and loop.end <= axis.last
            # Loops within loops are slow to compile too, so they must be twice as quick.
            and is_quick(2 * count * loop.own_seconds, model.forward_pass(loop.start, loop.end))
            and crosses(loop.axis)
        ]
        if not (nested or any(model.profile.costs[at].bodies for at in region.mappings)):
            return ()
        table = table_within(EnclosingLoop(region, count))
        for moves in _as_moves(nested):
            table.add(allowed(model, self.lever.activity, moves))
        return self.around_chains(axis, table, only_thinnest=True)

    def _long_ends(self, axis: AxisCosts) -> list[int]:
        """Where long loops end: with the axis, and where it first pauses, as between towers."""
        cuts = [cut for cut in self.model.narrow_cuts if axis.first < cut < axis.last]
        pauses = [
            cut
            for cut, following in itertools.pairwise(cuts)
            if axis.largest_between(axis.first, cut) and not axis.largest_between(cut, following)
        ]
        # The axis's very last cut may be wide, as it is halfway through a normalization.
        last_few = range(axis.last, axis.first, -1)[:4]
        return sorted({min(last_few, key=lambda cut: self.model.widths[cut]), *pauses[:1]})

    def _loops(
        self,
        axis: AxisCosts,
        start: int,
        end: int,
        wholes: Sequence[Estimate],
        recipes: Sequence[MakeRecipe],
        seconds_again: float,
        only_thinnest: bool = False,
    ) -> Iterator[_Slicing]:
        """Yield loops over one span, at several sizes of slice, around each of `recipes`. `wholes`
        estimate those recipes unsliced, and running the span again takes `seconds_again`."""
        model, length = self.model, axis.length_between(start, end)
        if length < 2 or not model.may_checkpoint(start, end):
            return
        memory = SliceMemory(axis, start, end, wholes, recipes)
        costs, forward = memory.costs, model.forward_pass(start, end)
        early, working = axis.early_scalar(start, end), model.gradient_seconds(start, end)
        at_ends, kept = model.widths[start] + model.widths[end], model.spans.crossing[start, end]
        least_peaks = np.array([whole.peak for whole in wholes])
        again = Estimate(seconds=seconds_again, flops=model.running_again(start, end).flops)
        blocks, seconds_per_slice = math.gcd(length, model.devices), summing_seconds(model, costs)
        sizes = [blocks * size for size in slice_sizes(length // blocks, model.limits.is_thrifty)]
        for size in sizes[-1:] if only_thinnest else sizes:
            copied = at_ends if length % size or blocks > 1 else costs.transposed
            further = extra_slices(size, length)
            exposed = exposed_seconds(costs.per_slice.seconds, further, working, model.hardware)
            own_seconds = exposed + further * seconds_per_slice
            own_seconds += (
                GRADIENT_IN_FORWARDS * (at_ends + 2 * copied) / model.hardware.bytes_per_second
            )
            if model.limits.is_thrifty and not is_quick(own_seconds, forward):
                break
            share = axis.share_of_memory(size, length)
            padding = share * length / size - 1
            own_seconds += GRADIENT_IN_FORWARDS * forward.seconds * padding
            # What every slice repeats, it repeats in each of its own recomputations too.
            own_flops = 2 * ((length - 1) // size) * costs.per_slice.flops
            loop = functools.partial(_Slicing, start, end, axis, costs, own_seconds, further)
            # On a GPU, thin slices slow recomputation by the same factor as the rest.
            thinness = 1 + model.hardware.runs_kernels * exposed / max(
                working, _NEGLIGIBLE_SECONDS / 1000
            )
            peaks = memory.peaks(share) + copied
            for index in (peaks < MOST_LEFT * least_peaks).nonzero()[0].tolist():
                least_peaks[index], whole = peaks[index], wholes[index]
                seconds, flops = thinness * whole.seconds + own_seconds, whole.flops + own_flops
                once = Estimate(kept, peaks[index], seconds, flops, share * whole.host)
                recipe = functools.partial(self._recipe, axis, start, end, size, recipes[index])
                twice = once.plus(seconds=thinness * again.seconds, flops=again.flops)
                yield loop(estimate=twice, recipe=recipe, is_early=False)
                if early is not None:  # An early loop keeps its inputs' gradients instead.
                    once = once.plus(kept=memory.held[index] + model.widths[start])
                    recipe = functools.partial(recipe, early)
                    yield loop(estimate=once, recipe=recipe, is_early=True)

    def _recipe(
        self,
        axis: AxisCosts,
        start: int,
        end: int,
        size: int,
        inner: MakeRecipe,
        early: int | None = None,
    ) -> Recipe:
        model, length = self.model, axis.length_between(start, end)
        span = model.nodes(start, end)
        lever = self.lever(
            start=span.start,
            stop=span.stop,
            axis=tuple(axis.axis),
            length=length,
            size=size,
            blocks=math.gcd(length, model.devices),
            ordered=model.ordered,
            fenced=model.hardware.allocates_loops_early,
            inner=inner(),
            early=early,
        )
        return (lever,)


def flat_recipe(model: GraphModel, start: int, end: int) -> Recipes:
    """The recipe by which a slice keeps all that its backward pass needs."""
    nothing_saved = model.spans.checkpointed.peak[start, end, -1]
    return [Estimate(peak=max(nothing_saved, model.plain_spans.peak[start, end]))], [tuple]


def recipes_within(model: GraphModel, table: MoveTable, end: int) -> RecipesWithin:
    """The best chains of `table`'s moves for a slice that ends at `end`, by where it starts."""
    chain = Chain(table, end, most_points=_POINTS_WITHIN, most_flops=model.most_flops)

    def from_start(start: int) -> Recipes:
        within = chain.estimates(start)
        points = frontier(within.peak, within.seconds, _RECIPES_PER_SPAN)
        return within.at(points).unstack(), [
            functools.partial(chain.recipe, start, x) for x in points
        ]

    return from_start


class SliceMemory:
    """What a loop over a span needs, around each of `recipes`. `wholes` estimate those unsliced."""

    def __init__(
        self,
        axis: AxisCosts,
        start: int,
        end: int,
        wholes: Sequence[Estimate],
        recipes: Sequence[MakeRecipe],
    ) -> None:
        model, costs = axis.model, axis.between(start, end)
        self.costs, self._hardware = costs, model.hardware
        self._has_checkpoints = np.array([whole.seconds != 0 for whole in wholes])
        peaks = np.array([whole.peak for whole in wholes])
        self._shrinking = np.maximum(peaks - model.gradient_bytes[end], 0)
        share_of_nodes_before = self._shrinking * costs.written_before / max(costs.written, 1)
        # What the loop itself holds, whatever the size of a slice.
        self.held = np.maximum(costs.kept_before, share_of_nodes_before) + costs.new_sums
        self._fixed = (
            self.held + model.widths[start] + model.widths[end] + model.gradient_bytes[start]
        )
        self._fixed += _sums_in_scans(axis, model.nodes(start, end), recipes)

    def peaks(self, share: float) -> np.ndarray:
        """For each recipe, the peak if a slice has this `share` of the span's values."""
        costs = self.costs
        working = share * self._shrinking + (1 - share) * costs.scratch
        # A slice also makes its terms of the gradients that the loop sums.
        if not self._hardware.puts_off_gradients:
            return working + costs.slice_gradient + self._fixed
        # A checkpoint's barrier comes between a scatter and the sum.
        terms = costs.all_terms - costs.scattered * ~self._has_checkpoints
        return np.maximum(working, _LEFT_AT_END * working + terms) + self._fixed


def summing_seconds(model: GraphModel, costs: SpanCosts) -> float:
    """The time that each slice takes to fetch whole operands, and to add to their gradients."""
    # Adding to a sum reads two arrays and writes one. Over several devices, each slice's terms are
    # reduced first, which is taken to be four times as slow in all.
    sweeps = 3 if model.devices == 1 else 12
    return costs.fetching + sweeps * costs.summed / model.hardware.bytes_per_second


def _sums_in_scans(axis: AxisCosts, span: range, recipes: Sequence[MakeRecipe]) -> np.ndarray:
    """For each recipe, the gradients that scans within a slice hold, beside their results. Each
    run of a scan has a sum of its own, and so has each level of a nest."""
    sizes = {at: size for at, size in axis.summed_by_scans.items() if at in span}
    if not sizes:
        return np.zeros(len(recipes))

    def count(recipe: Recipe, at: int) -> int:
        depths = [len(trips) for trips in _runs_of(recipe, at)] or [1]
        return max(depths) + len(depths) - 1

    made = (make() for make in recipes)
    return np.array([max(size * count(each, at) for at, size in sizes.items()) for each in made])


def _runs_of(recipe: Recipe, at: int) -> Iterator[tuple[int, ...]]:
    """The trips of each loop in which `recipe` runs the body of node `at`."""
    for lever in (lever for lever in recipe if at in lever.span):
        for inner in lever.inner_recipes():
            yield from _runs_of(inner.recipe, at) if inner.body is None else [inner.trips]


def is_quick(loop_seconds: float, forward: Estimate) -> bool:
    """Whether a loop adds at most twice its span's gradient time, as even "min" requires."""
    return loop_seconds <= max(2 * GRADIENT_IN_FORWARDS * forward.seconds, _NEGLIGIBLE_SECONDS)


@functools.cache
def slice_sizes(length: int, is_thrifty: bool) -> list[int]:
    """The sizes to try, largest first. A remainder doubles the code, so divisors are preferred."""
    counts = _COUNTS if is_thrifty else _COUNTS + _MORE_COUNTS
    sizes = {1} if length <= counts[-1] else set()
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    divisors = sorted({*small, *(length // n for n in small)})
    for count in (count for count in counts if count <= length):
        ideal = length / count
        near = [n for n in divisors if ideal / 1.6 < n <= ideal * 1.4]
        sizes.add(min(near, key=lambda n: abs(n - ideal)) if near else length // count)
    return sorted(sizes - {length}, reverse=True)
