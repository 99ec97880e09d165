"""One graph as the levers see it: its cuts, and the estimates for the spans between them.

Here and in the levers, `start` and `end` are indices into `cuts`, and `at` is a node's index.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from jaxckpt._common.shardings import explicit_devices
from jaxckpt._graph.equations import communicates
from jaxckpt._graph.graph import Node
from jaxckpt._graph.primitives import Fusion
from jaxckpt._search.model import span_memory
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.fetches import Fetches
from jaxckpt._search.model.min_cut import least_saves, save_sets
from jaxckpt._settings import Thresholds
from jaxckpt._targets.hardware import Hardware

T = TypeVar("T")

# After a fault in this activity, a node does not run again under any lever.
RECOMPUTING = "recomputing"

# The lengths that a span may have, in cuts: every short length, and ever fewer long ones.
_LENGTHS = np.unique(np.append(np.arange(1, 9), (8 * 1.3 ** np.arange(20)).astype(int)))
# Each stretch of nodes gives one or two cuts. These limits trade the search's time for its reach.
_LONGEST_STRETCH = 48
_FEWEST_STRETCHES = 48  # So that a program with few matmuls or none still has cuts to choose from.
_MOST_CUTS = 400
_MOST_NARROW_CUTS = 24
_USUAL_SAVE_SET = 2  # The save set at this index holds about what matmuls make.


@dataclasses.dataclass(frozen=True)
class Enclosure:
    """The lever that a graph runs within. A lever that limits those inside it has a subclass."""

    allows_nests: ClassVar[bool] = True  # Whether the graph's scans may be nested.

    def for_body(self, at: int, node: Node) -> "Enclosure":
        """The enclosure of the bodies of the node at `at`."""
        return self

    def leaves(self, node: Node) -> bool:
        """Whether a node that has bodies must run with no recipe for them."""
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """How a graph is run by the program around it."""

    trips: int = 1  # How often the loops around the graph run it.
    copies: int = 1  # How many runs of it, or of graphs like it, keep their values at once.
    holds_gradients: bool = True  # Its inputs' gradients are temporaries, not the program's output.
    keeps_residuals: bool = False  # Another backward pass follows, so no residual is overwritten.
    is_body: bool = False
    carries: tuple[int, ...] = ()  # Its inputs that a loop keeps for each trip.
    enclosure: Enclosure = Enclosure()
    # Gives the plain program's compiled temporaries, if known. A call may wait for the compiler.
    plain_peak: Callable[[], float | None] | None = None
    fetches: Fetches = Fetches()
    spare_bytes: int = 0  # The bytes of results whose buffers temporaries may borrow.


@dataclasses.dataclass(frozen=True)
class Limits:
    """The hardware and the limits of a search, for a graph and for all bodies within it."""

    hardware: Hardware
    most_flops: float = math.inf  # The most extra work.
    devices: int = 1  # How many devices the compiler spreads the program over.
    # If given, exactly the values that the thresholds allow are recomputed.
    thresholds: Thresholds | None = None
    is_thrifty: bool = True  # Rules out loops that have very many slices or triple the time.
    most_host: float = math.inf  # The bytes that may be offloaded.

    def may_repeat(self, profile: Profile, trips: int) -> list[bool]:
        """For each node of a graph that runs `trips` times, whether it may run again."""
        answers = [not pinned for pinned in _pinned(profile)]
        if self.thresholds is None:
            return answers
        for at, (node, cost) in enumerate(zip(profile.graph.nodes, profile.costs, strict=True)):
            size = profile.graph.total_size(node.outputs)
            # The node's time, over that of storing and reloading its results. However fast the
            # matrix unit, a matmul's operands are read from memory and its result is written there.
            ratio = cost.seconds * self.hardware.bytes_per_second / (2 * max(size, 1))
            ratio = max(ratio, 2.0) if cost.flops else ratio
            answers[at] = (
                answers[at]
                and size * trips > self.thresholds.least_bytes
                and ratio < self.thresholds.most_cost
                and all(all(self.may_repeat(b, trips * node.flow.trips)) for b in cost.bodies)
            )
        return answers


def _pinned(profile: Profile) -> list[bool]:
    """For each node, whether it must stay out of every checkpoint."""
    pairs = zip(profile.graph.nodes, profile.costs, strict=True)
    return [cost.runs_once or profile.graph.faults.bans(RECOMPUTING, node) for node, cost in pairs]


class GraphModel:
    def __init__(self, profile: Profile, context: Context, limits: Limits) -> None:
        self.profile, self.context, self.limits = profile, context, limits
        self.graph, self.hardware = graph, hardware = profile.graph, limits.hardware
        self._analyses: dict[object, Any] = {}
        self.in_loop = context.trips > 1
        # With no gradient, nothing is kept for later and nothing runs again.
        self.has_backward = bool(profile.active) or limits.thresholds is not None
        self.most_flops = limits.most_flops / context.trips  # For one run of the graph.
        self.devices = max(limits.devices, explicit_devices(graph.avals))
        # Whether each checkpoint finishes its weights' gradients before the next begins. Over
        # several devices those are better put off, so that they travel while others are made.
        self.ordered = (
            hardware.puts_off_gradients
            and self.devices == 1
            and not any(communicates(node.eqn) for node in graph.nodes)
        )

        may_repeat = limits.may_repeat(profile, context.trips)
        if limits.thresholds is None:
            self.save_sets = save_sets(profile, hardware)
        else:
            self.save_sets = [least_saves(profile, hardware, may_repeat)]
        barred = _pinned(profile)  # These nodes stay out of every checkpoint.
        for at, cost in enumerate(profile.costs):
            # Saving its result would not keep such a node from running again.
            always_reruns = cost.fusion is Fusion.HEAVY and (cost.reruns or bool(cost.bodies))
            barred[at] |= always_reruns and not may_repeat[at]

        alone = [bars or bool(c.bodies) for bars, c in zip(barred, profile.costs, strict=True)]
        usual_saves = self.save_sets[min(_USUAL_SAVE_SET, len(self.save_sets) - 1)]
        self.cuts = _choose_cuts(profile, usual_saves, alone)  # The node that follows each cut.
        self.last_cut = len(self.cuts) - 1
        self.widths = graph.live_bytes()[self.cuts]
        narrow = _narrowest(self.widths, _MOST_NARROW_CUTS).tolist()
        self.narrow_cuts = sorted({0, self.last_cut, *narrow})  # Where long spans start and end.

        self._barred, self._repeatable = self.sums_before(barred), self.sums_before(may_repeat)
        self._seconds = self.sums_before([cost.seconds for cost in profile.costs])
        self._backward = self.sums_before([cost.backward_seconds for cost in profile.costs])
        self._flops = self.sums_before([cost.flops for cost in profile.costs])
        self.backward_bytes = span_memory.backward_bytes(profile, hardware, context.holds_gradients)
        self.spans = span_memory.estimate_spans(
            profile,
            hardware,
            self.cuts,
            self.save_sets,
            self.backward_bytes,
            in_loop=self.in_loop,
            ordered=self.ordered,
            keeps_residuals=context.keeps_residuals,
        )

    @functools.cached_property
    def plain_spans(self) -> Estimate:
        """`spans.plain`, corrected by the compiler's figure where there is one."""
        peak = None if self.context.plain_peak is None else self.context.plain_peak()
        if peak is None:
            return self.spans.plain
        peak = span_memory.before_borrowing(peak, self.context.spare_bytes)
        return span_memory.calibrated(self.spans.plain, self.hardware, peak)

    def cached(self, analysis: Callable[["GraphModel"], T]) -> T:
        """Return `analysis(self)`, computed only once for all levers."""
        if analysis not in self._analyses:
            self._analyses[analysis] = analysis(self)
        return self._analyses[analysis]

    def sums_before(self, by_node: Sequence[float]) -> np.ndarray:
        """For each cut, the sum of `by_node` over the nodes before that cut."""
        return np.cumsum([0.0, *map(float, by_node)])[self.cuts]

    def nodes(self, start: int, end: int) -> range:
        return range(int(self.cuts[start]), int(self.cuts[end]))

    def ends_from(self, start: int) -> np.ndarray:
        """The cuts at which it is worth ending a span that begins at `start`."""
        ends = np.union1d(start + _LENGTHS, self.narrow_cuts)
        return ends[(start < ends) & (ends <= self.last_cut)]

    def may_checkpoint(self, start: int, end: int | np.ndarray) -> np.ndarray:
        """Whether every node of the span may be in a checkpoint, or in any other lever that runs
        the node again."""
        return self._barred[start] == self._barred[end]

    def has_repeatable(self, start: int, end: int | np.ndarray) -> np.ndarray:
        """Whether some node of the span may run again."""
        return self._repeatable[start] < self._repeatable[end]

    def running_again(self, start: int, end: int) -> Estimate:
        """The cost of recomputing the span, which is nothing if there is no backward pass."""
        return self.forward_pass(start, end) if self.has_backward else Estimate()

    def forward_pass(self, start: int, end: int) -> Estimate:
        """The time and FLOPs of running the span once more."""
        return Estimate(
            seconds=self._seconds[end] - self._seconds[start],
            flops=self._flops[end] - self._flops[start],
        )

    def gradient_seconds(self, start: int, end: int) -> float:
        """The span's time in the plain program's forward pass and backward pass together."""
        return self.forward_pass(start, end).seconds + self._backward[end] - self._backward[start]

    @functools.cached_property
    def fetched_bytes(self) -> dict[int, float]:
        """The bytes that reading each value fetches from the host."""
        return self.context.fetches.bytes_by_value(self.graph)

    @functools.cached_property
    def gradient_bytes(self) -> np.ndarray:
        """For each cut, the bytes of gradients of inputs read after it, if those are held."""
        by_node = np.append(span_memory.gradient_bytes(self.profile), 0)
        return self.context.holds_gradients * by_node[self.cuts]


def _choose_cuts(profile: Profile, saved: Collection[int], alone: Sequence[bool]) -> np.ndarray:
    """The points worth cutting at: both ends, both sides of each node that may have to stand
    `alone`, and between two heavy nodes the narrowest point, with and without `saved` values."""
    graph, end = profile.graph, len(profile.graph.nodes)
    live = graph.live_bytes()
    unsaved = graph.live_bytes(free=saved) + 1e-3 * live  # The small term breaks ties.
    after_heavy = [at + 1 for at, cost in enumerate(profile.costs) if cost.fusion is Fusion.HEAVY]
    has_few_heavy = 4 * len(after_heavy) < _FEWEST_STRETCHES
    longest = max(end // _FEWEST_STRETCHES, 1) if has_few_heavy else _LONGEST_STRETCH
    cuts: set[int] = set()
    for between in np.split(np.arange(end + 1), after_heavy):
        for stretch in np.array_split(between, max(len(between) // longest, 1)):
            cuts.update(int(stretch[np.argmin(width[stretch])]) for width in (live, unsaved))
    required = {0, end, *(at + side for at, on in enumerate(alone) if on for side in (0, 1))}
    points = np.array(sorted(cuts))
    return np.array(sorted(required.union(points[_narrowest(live[points], _MOST_CUTS)].tolist())))


def _narrowest(widths: np.ndarray, most: int) -> np.ndarray:
    """The indices of up to `most` small `widths`, spread evenly."""
    groups = np.array_split(np.arange(len(widths)), min(most, len(widths)))
    return np.array([group[np.argmin(widths[group])] for group in groups])
