"""The lever for slices: which spans to offer the search as loops, and at what estimates.

A slice needs its share of what the whole span needs, so the estimates of whole spans are scaled.
What does not shrink is added: the values at both ends, and the sums over all slices.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._graph.regions import overlap
from jaxckpt._planner.chain import Chain, Moves
from jaxckpt._planner.recipe import Recipe, Slices, frontier
from jaxckpt._planner.segments import FLOPS, KEPT, PEAK, SECONDS
from jaxckpt._planner.threads import Around, Setting, Thread, find_threads

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_LONGEST_FLAT = 16  # In cuts. Longer spans are sliced around recipes of their own.
_LONG = 0.25  # Of the graph's time. A thread through so much of it is worth those recipes.
_MOST_LONG = 2
_WORTH_IT = 0.9  # More slices must leave at most this share of the memory.
_NEGLIGIBLE_SECONDS = 2e-3


class _Offer(NamedTuple):
    start: int
    end: int
    early: bool
    estimates: np.ndarray
    recipe: Callable[[], Recipe]
    thread: Thread
    loop_seconds: float  # The part of its time that is the loop's own.


def add_slices(
    moves: list[Moves],
    setting: Setting,
    inner_moves: Callable[[Around | None], list[Moves]],
    narrow: list[int],
    most_flops: float,
) -> None:
    """Add loops over slices to `moves`. Long ones lie between the `narrow` cuts, and hold a chain
    of `inner_moves`, whose bodies have slices only if it is told of the loop around them."""
    threads = find_threads(setting)
    flat = [offer for thread in threads for offer in _flat(thread)]
    offers = list(flat)
    for thread in _longest(threads):
        offers += _around_chains(thread, inner_moves(None), narrow, most_flops, thinnest=False)
        if setting.around is not None:  # Two levels are enough.
            continue
        length = thread.region.length // math.gcd(thread.region.length, setting.devices)
        around = Around(thread.region, length // min(_sizes(length), default=length))
        nested = list(_within(thread, around.trips, flat))
        if nested or any(setting.profile.costs[at].bodies for at in thread.region.ways):
            _add(inner := inner_moves(around), nested)
            offers += _around_chains(thread, inner, narrow, most_flops, thinnest=True)
    trips = 1 if setting.around is None else setting.around.trips
    _add(moves, (_repeated(offer, trips) for offer in offers) if trips > 1 else offers)


def _add(moves: list[Moves], offers: Iterable[_Offer]) -> None:
    spans = collections.defaultdict(list)
    for offer in offers:
        spans[offer.start, offer.end, offer.early].append(offer)
    for (start, end, _), group in spans.items():
        rows = np.array([offer.estimates for offer in group])
        best = frontier(rows[:, PEAK], rows[:, SECONDS], 48).tolist()
        moves[start].add([end] * len(best), rows[best], [group[at].recipe for at in best])


def _longest(threads: list[Thread]) -> list[Thread]:
    def share(thread: Thread) -> float:
        profile = thread.setting.profile
        return sum(profile.costs[at].seconds for at in thread.region.ways) / profile.seconds

    return sorted((t for t in threads if share(t) > _LONG), key=share, reverse=True)[:_MOST_LONG]


def _flat(thread: Thread) -> Iterator[_Offer]:
    """Short spans, each slice of which keeps all that its backward pass needs."""
    spans, widths = thread.setting.spans, thread.setting.widths
    padded = np.pad(widths[thread.first : thread.last + 1], 1, constant_values=np.inf)
    narrow = np.flatnonzero(padded[1:-1] <= np.minimum(padded[:-2], padded[2:])) + thread.first
    cuts = sorted({thread.opening, *narrow.tolist(), thread.last})
    for index, start in enumerate(cuts):
        for end in (cut for cut in cuts[index + 1 : index + 17] if cut - start <= _LONGEST_FLAT):
            largest = thread.largest[start - thread.first : end - thread.first].max()
            if 4 * largest > widths[start] + widths[end]:  # It is wider within than at its ends.
                again = spans.checkpointed[start, end, -1]
                row = np.array([[0, max(again[PEAK], spans.plain[start, end, PEAK]), 0, 0]])
                yield from _loops(thread, start, end, row, [tuple], again[SECONDS])


def _around_chains(
    thread: Thread, moves: list[Moves], narrow: list[int], most_flops: float, thinnest: bool
) -> Iterator[_Offer]:
    totals = thread.setting.totals[:, 0]
    for end in _ends(thread, narrow):
        chain = Chain(moves, end, most=32, weight=0, most_flops=most_flops)
        for start in sorted(cut for cut in {thread.opening, *narrow} if thread.first <= cut < end):
            rows = chain.estimates(start)
            points = frontier(rows[:, PEAK], rows[:, SECONDS], 12)
            recipes = [functools.partial(chain.recipe, start, point) for point in points]
            again = totals[end] - totals[start]
            yield from _loops(thread, start, end, rows[points], recipes, again, thinnest)


def _ends(thread: Thread, narrow: list[int]) -> list[int]:
    """Where a long span may end: with the axis, or where it pauses, as after one of two towers."""
    passed = np.append(0, np.cumsum(thread.largest))
    cuts = [cut - thread.first for cut in narrow if thread.first < cut < thread.last]
    pauses = [a for a, b in itertools.pairwise(cuts) if 0 < passed[a] == passed[b]]
    # Its very last cut may be wide, as it is halfway through a normalization.
    tail = thread.setting.widths[thread.first + 1 : thread.last + 1][-4:]
    return sorted({thread.last - int(tail[::-1].argmin()), *(thread.first + a for a in pauses[:1])})


def _within(outer: Thread, count: int, offers: list[_Offer]) -> Iterator[_Offer]:
    """Slices along other axes, within each of the `count` thinnest slices of `outer`."""
    crosses = functools.cache(lambda other: not overlap(outer.region, other.region))
    for offer in offers:
        if offer.early or offer.start < outer.first or offer.end > outer.last:
            continue
        seconds = outer.setting.totals[offer.end, 0] - outer.setting.totals[offer.start, 0]
        # Loops within loops are slow to compile too, so they must be twice as quick.
        if _is_quick(2 * count * offer.loop_seconds, seconds) and crosses(offer.thread):
            yield _repeated(offer, count)


def _repeated(offer: _Offer, count: int) -> _Offer:
    """`offer`, within `count` slices. The loop around it divides its estimates, so those that do
    not shrink are counted once for each."""
    a, b = offer.start - offer.thread.first, offer.end - offer.thread.first
    more = np.array([0, offer.thread.weights[a, b], offer.loop_seconds, 0])
    return offer._replace(estimates=offer.estimates + (count - 1) * more)


def _loops(
    thread: Thread,
    start: int,
    end: int,
    rows: np.ndarray,
    recipes: Sequence[Callable[[], Recipe]],
    again: float,
    thinnest: bool = False,
) -> Iterator[_Offer]:
    """A span in slices of several sizes, around each of the `recipes` whose estimates are `rows`.
    To run the span `again` takes that many seconds."""
    setting, a, b = thread.setting, start - thread.first, end - thread.first
    length = int(np.gcd.reduce(thread.lengths[a:b]))
    if length < 2 or setting.barred[start] != setting.barred[end]:
        return
    hardware, blocks = setting.hardware, math.gcd(length, setting.devices)
    seconds, flops = setting.totals[end] - setting.totals[start]
    trip_seconds, trip_flops = thread.repeated[a:b].sum(0)
    # Over several devices, each slice's gradients are reduced before they are summed.
    passes = 3 if setting.devices == 1 else 12
    trip_seconds += passes * thread.summed[a, b] / hardware.bytes_per_second

    shrinking = np.maximum(rows[:, PEAK] - setting.gradients[end], 0)
    whole, written = thread.written[a:b].sum(0)
    before = np.maximum(thread.kept_before[a:b].sum(), shrinking * whole / max(written, 1))
    held, ends = before + thread.sums[a, b], setting.widths[start] + setting.widths[end]
    fixed = held + ends + setting.gradients[start] + thread.one_gradient[a:b].max()

    first, stop = setting.cuts[[start, end]].tolist()
    fenced = hardware.allocates_loops_early
    step = Slices(first, stop, (*thread.seed,), length, 0, blocks, setting.ordered, fenced)
    early, least = thread.early(start, end), rows[:, PEAK].copy()
    for size in (blocks * n for n in _sizes(length // blocks)[-1 if thinnest else 0 :]):
        more, remainder = (length - 1) // size, bool(length % size)
        copied = ends if remainder or blocks > 1 else thread.turned[a] + thread.turned[b]
        loop = (more + 2 * remainder) * trip_seconds
        loop += 3 * (ends + 2 * copied) / hardware.bytes_per_second
        if not _is_quick(loop, seconds):
            break
        share = thread.share(size, length)
        loop += 3 * seconds * (share * length / size - 1)
        peaks = share * shrinking + fixed + copied
        for point in np.flatnonzero(peaks < _WORTH_IT * least).tolist():
            least[point], row = peaks[point], np.zeros(4)
            row[KEPT], row[PEAK] = setting.spans.crossing[start, end], peaks[point]
            row[SECONDS] = rows[point, SECONDS] + loop
            # What every slice repeats, it repeats in each of its own recomputations too.
            row[FLOPS] = rows[point, FLOPS] + 2 * more * trip_flops
            recipe = functools.partial(_recipe, step, size, recipes[point])
            yield _Offer(
                start, end, False, row + np.array([0, 0, again, flops]), recipe, thread, loop
            )
            if early is not None:  # It keeps the gradients of its inputs instead.
                row[KEPT] += held[point] + setting.widths[start]
                yield _Offer(start, end, True, row, functools.partial(recipe, early), thread, loop)


def _is_quick(loop_seconds: float, span_seconds: float) -> bool:
    """Even "min" takes no loop that costs more than twice the gradient of the span within it."""
    return loop_seconds <= max(6 * span_seconds, _NEGLIGIBLE_SECONDS)


def _recipe(
    step: Slices, size: int, inner: Callable[[], Recipe], early: int | None = None
) -> Recipe:
    return (step._replace(size=size, inner=inner(), early=early),)


@functools.cache
def _sizes(length: int) -> list[int]:
    """Sizes of a slice, largest first. A remainder doubles the code, so divisors are preferred."""
    sizes = {1} if length <= _COUNTS[-1] else set()
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    divisors = sorted({*small, *(length // n for n in small)})
    for count in (count for count in _COUNTS if count <= length):
        ideal = length / count
        near = [n for n in divisors if ideal / 1.6 < n <= ideal * 1.4]
        sizes.add(min(near, key=lambda n: abs(n - ideal)) if near else length // count)
    return sorted(sizes - {length}, reverse=True)
