"""The search: the frontier of memory against time for a graph, by the model alone."""

import collections
import dataclasses
import functools
import math

import numpy as np

from jaxckpt._graph.costs import Cost, Profile
from jaxckpt._graph.ir import Node
from jaxckpt._graph.primitives import Kind, communicates
from jaxckpt._graph.rebuild import scan_operands
from jaxckpt._planner.chain import Chain, Moves
from jaxckpt._planner.cuts import choose_cuts, narrowest
from jaxckpt._planner.levers import LEVERS
from jaxckpt._planner.recipe import PLAIN, Option, Recipe, Segment, best_options, frontier
from jaxckpt._planner.saves import Thresholds, least_saves, save_sets
from jaxckpt._planner.segments import (
    FLOPS,
    KEPT,
    PEAK,
    SECONDS,
    Spans,
    backward_bytes,
    measure_spans,
)
from jaxckpt._planner.slices import add_slices
from jaxckpt._planner.threads import Around, Setting
from jaxckpt._shardings import explicit_devices
from jaxckpt._targets.target import Target

# Segments may be any of these many cuts long: every short length, and ever fewer long ones.
_LENGTHS = np.unique(np.append(np.arange(1, 9), (8 * 1.3 ** np.arange(20)).astype(int)))
_MOST_NEST_CUTS = 24
_LEAST_OFFLOADED_BYTES = 2**16  # A smaller transfer costs more to start than it frees.


@dataclasses.dataclass(frozen=True)
class Context:
    """How a graph is run by the program around it."""

    trips: int = 1  # How often the loops around it run it.
    copies: int = 1  # How many runs of it, or of graphs like it, keep their values at once.
    holds_gradients: bool = True  # Its inputs' gradients are temporaries, not the program's output.
    is_body: bool = False
    carries: tuple[int, ...] = ()  # Its inputs that a loop keeps for each trip.
    slices: bool = True  # It may have loops over slices,
    around: Around | None = None  # which must lie along other axes than this one's.
    plain_peak: float | None = None  # What the compiler made of it with no recomputation, if known.


@dataclasses.dataclass
class Search:
    """Finds frontiers. With `thresholds`, it recomputes all that they allow and nothing else."""

    target: Target
    thresholds: Thresholds | None = None
    most_flops: float = math.inf  # The limit on extra work.
    offload: bool = False  # Segments may keep their values in host memory.
    devices: int = 1  # That the compiler spreads the program over.
    _found: dict[object, list[Option]] = dataclasses.field(default_factory=dict)

    def options(self, profile: Profile, context: Context) -> list[Option]:
        """The frontier for `profile`, leanest first. Equal graphs are searched once."""
        if not profile.costs:
            return [PLAIN]
        graph = profile.graph
        key = (graph.fingerprint, profile.active, frozenset(graph.cotangents), context)
        if key not in self._found:
            kept = profile.residual_bytes
            self._found[key] = [PLAIN._replace(kept=kept, peak=kept)]
            if not graph.faults.bans(Segment):  # Every other lever is built on checkpoints.
                with graph.faults.tolerated("searching", graph.nodes):
                    self._found[key] = _GraphSearch(self, profile, context).options()
        return self._found[key]

    def allowed(self, profile: Profile, trips: int) -> list[bool]:
        """For each node, whether it may run again."""
        allowed = [not pinned for pinned in _pinned(profile)]
        if self.thresholds is None:
            return allowed
        cheap = self.thresholds.allowed(profile, self.target, trips)
        return [
            may
            and is_cheap
            and all(all(self.allowed(body, trips * node.trips)) for body in cost.bodies)
            for may, is_cheap, node, cost in zip(
                allowed, cheap, profile.graph.nodes, profile.costs, strict=True
            )
        ]


@dataclasses.dataclass(frozen=True)
class _Site:
    search: Search
    context: Context  # Of the node's bodies.
    at: int
    node: Node
    cost: Cost

    def body_options(self, body: Profile) -> list[Option]:
        return self.search.options(body, self.context)

    def may_repeat(self, body: Profile) -> bool:
        return all(self.search.allowed(body, self.context.trips))


class _GraphSearch:
    """The search within one graph. A cut is named by its index in `self.cuts`."""

    def __init__(self, search: Search, profile: Profile, context: Context) -> None:
        self.search, self.profile, self.context = search, profile, context
        allowed = search.allowed(profile, context.trips)
        if search.thresholds is None:
            self.sets = save_sets(profile, search.target)
        else:
            self.sets = [least_saves(profile, search.target, allowed)]
        # Saving its result would not keep such a node from running again in a checkpoint.
        barred = [
            pinned or (not may and cost.kind is Kind.HEAVY and (cost.reruns or bool(cost.bodies)))
            for may, pinned, cost in zip(allowed, _pinned(profile), profile.costs, strict=True)
        ]
        alone = [bars or bool(c.bodies) for bars, c in zip(barred, profile.costs, strict=True)]
        self.cuts = choose_cuts(profile, self.sets[min(2, len(self.sets) - 1)], alone)
        self.end = len(self.cuts) - 1
        self.barred, self.allowed = self._running_sum(barred), self._running_sum(allowed)
        self.seconds = self._running_sum([cost.seconds for cost in profile.costs])
        self.flops = self._running_sum([cost.flops for cost in profile.costs])
        self.devices = max(search.devices, explicit_devices(profile.graph.avals))
        # Between devices, a weight's gradient is better put off: it travels while others are made.
        self.ordered = (
            search.target.hardware.puts_off_gradients
            and self.devices == 1
            and not any(communicates(node.eqn) for node in profile.graph.nodes)
        )
        self.floor = backward_bytes(profile, search.target, context.holds_gradients)
        self.spans: Spans = measure_spans(
            profile,
            search.target,
            self.cuts,
            self.sets,
            self.floor,
            context.trips > 1,
            self.ordered,
        )
        if context.plain_peak is not None:
            self._calibrate(context.plain_peak)
        self.widths = profile.graph.live_bytes()[self.cuts]
        self.nest_cuts = sorted({0, self.end, *narrowest(self.widths, _MOST_NEST_CUTS).tolist()})
        self.alike = collections.Counter(map(_bodies_key, profile.graph.nodes))

    def _calibrate(self, measured: float) -> None:
        """Correct the plain spans: the model errs most where no barrier constrains the compiler."""
        plain = self.spans.plain
        kept, modelled = plain[0, self.end, [KEPT, PEAK]]
        if not self.search.target.hardware.fuses_unevenly:
            plain *= np.clip(measured / max(modelled, 1), 1, 2)
        else:
            more = np.clip((measured - modelled) / max(kept, 1), -0.5, 1) * plain[..., KEPT]
            plain[..., KEPT] += more
            plain[..., PEAK] += more

    def _running_sum(self, values: list[bool] | list[int] | list[float]) -> np.ndarray:
        return np.cumsum([0.0, *map(float, values)])[self.cuts]

    def options(self) -> list[Option]:
        segments = [Moves() for _ in range(self.end)]
        for start, choices in enumerate(segments):
            self._add_segments(choices, start)
        moves = self._with_levers(segments, self.context.around, self.context.slices)
        most_flops = self.search.most_flops / self.context.trips
        if self.search.thresholds is None and self.context.slices:

            def inner_moves(around: Around | None) -> list[Moves]:
                return self._with_levers(segments, around, slices=around is not None)

            with self.profile.graph.faults.tolerated("estimating slices", self.profile.graph.nodes):
                add_slices(moves, self._setting(), inner_moves, self.nest_cuts, most_flops)
        if self.search.thresholds is None:
            # Nests that end early are moves for those that end later, which gives deeper levels.
            for end in self.nest_cuts[1:]:
                inner = Chain(moves, end, most=24, weight=0, most_flops=most_flops)
                for start in self.nest_cuts:
                    if start < end and self.barred[start] == self.barred[end]:
                        self._add_nests(moves[start], inner, start)
        most = 48 if self.context.is_body else 160
        chain = Chain(
            moves, self.end, most=most, weight=self.context.copies - 1, most_flops=most_flops
        )
        return [
            Option._make([*row.tolist(), chain.recipe(0, point)])
            for point, row in enumerate(chain.estimates(0))
        ]

    def _add_segments(self, moves: Moves, start: int) -> None:
        ends = np.union1d(start + _LENGTHS, self.nest_cuts)
        ends = ends[(start < ends) & (ends <= self.end)]
        useful = self.allowed[ends] > self.allowed[start]
        closed = ends[useful & (self.barred[ends] == self.barred[start])]
        rows = self.spans.checkpointed[start, closed]
        # Of the save sets for one span, drop those that another matches in every estimate.
        matches = (rows[:, :, None] <= rows[:, None, :]).all(-1)
        earlier = np.triu(np.ones(matches.shape[1:], bool), 1)
        beaten = (matches & (~matches.swapaxes(1, 2) | earlier)).any(1)
        spans, sets = np.nonzero(~beaten)
        moves.add(
            closed[spans].tolist(),
            rows[spans, sets],
            [
                functools.partial(self._segment, start, end, self.sets[index])
                for end, index in zip(closed[spans], sets, strict=True)
            ],
        )
        if self.search.offload:
            graph = self.profile.graph
            with graph.faults.tolerated("estimating offloads", [graph.nodes[self.cuts[start]]]):
                self._add_offloads(moves, start, closed[spans], sets, rows[spans, sets])
        if self.search.thresholds is not None:
            # What the thresholds allow is recomputed, so only the rest stays plain. A whole body
            # may too, for when the loop around it is nested.
            stays = ~useful | ((ends == start + 1) & (self.barred[ends] > self.barred[start]))
            ends = ends[stays | (self.context.is_body & (start == 0) & (ends == self.end))]
        moves.add(ends.tolist(), self.spans.plain[start, ends], [tuple] * len(ends))

    def _segment(self, start: int, end: int, saved: frozenset[int]) -> tuple[Segment]:
        first, stop = int(self.cuts[start]), int(self.cuts[end])
        graph = self.profile.graph
        made = (value for node in graph.nodes[first:stop] for value in node.outputs)
        # What later nodes read is kept in any case, so this segment need not make it again.
        kept = (value for value in made if value in saved or graph.last_use.get(value, 0) >= stop)
        return (Segment(first, stop, tuple(kept), ordered=self.ordered),)

    def _add_offloads(
        self, moves: Moves, start: int, ends: np.ndarray, sets: np.ndarray, rows: np.ndarray
    ) -> None:
        """The same segments, with what they save and the inputs that end in them on the host."""
        graph, crossing = self.profile.graph, self.spans.crossing[start, ends]
        inputs = self.widths[start] - (self.widths[ends] - crossing)
        inputs += sum(graph.sizes[value] for value in self.context.carries) if start == 0 else 0
        moved = rows[:, KEPT] - crossing + inputs
        rows[:, KEPT] -= moved
        rows[:, SECONDS] += 2 * moved / self.search.target.hardware.host_bytes_per_second

        def recipe(end: int, saved: frozenset[int]) -> Recipe:
            (segment,) = self._segment(start, end, saved)
            read = {v for node in graph.nodes[segment.start : segment.stop] for v in node.inputs}
            made = {v for node in graph.nodes[: segment.start] for v in node.outputs}
            held = sorted({*segment.saved, *(read & made.union(self.context.carries))})
            large = (v for v in held if graph.sizes[v] >= _LEAST_OFFLOADED_BYTES)
            leaving = tuple(v for v in large if graph.last_use.get(v, 0) < segment.stop)
            return (segment._replace(offloaded=leaving),)

        pairs = zip(ends, sets, strict=True)
        moves.add(
            ends.tolist(), rows, [functools.partial(recipe, e, self.sets[s]) for e, s in pairs]
        )

    def _setting(self) -> Setting:
        return Setting(
            self.profile,
            self.search.target.hardware,
            self.cuts,
            self.spans,
            self.barred,
            self.context.holds_gradients,
            self.context.trips > 1,
            self.devices,
            self.ordered,
            self.context.around,
        )

    def _with_levers(
        self, segments: list[Moves], around: Around | None, slices: bool
    ) -> list[Moves]:
        moves = [choices.copy() for choices in segments]
        for start, choices in enumerate(moves):
            self._add_levers(choices, start, around, slices)
        return moves

    def _add_levers(self, moves: Moves, start: int, around: Around | None, slices: bool) -> None:
        at = int(self.cuts[start])
        node, cost = self.profile.graph.nodes[at], self.profile.costs[at]
        if not (cost.bodies and cost.reads):  # With nothing read, no gradient flows through it.
            return
        copies = self.context.copies * self.alike[_bodies_key(node)] * node.trips
        copies = 1 if node.name == "remat2" else copies
        carries = scan_operands(node, node.bodies[0].inputs)[1] if node.name == "scan" else []
        if around is not None:
            way = around.region.ways.get(at)
            # Branches would each need their own, and are left unsliced.
            slices = slices and way is not None and way.inside is not None and len(cost.bodies) == 1
            around = (
                around._replace(region=way.inside.passages[0].region) if way and slices else None
            )
        trips = self.context.trips * node.trips
        context = Context(trips, copies, True, True, tuple(carries), slices, around)
        crossing = self.spans.crossing[start, start + 1]
        beside = self.floor[at] - cost.scratch_bytes
        faults = self.profile.graph.faults
        for lever in LEVERS:
            if not lever.handles(node) or faults.bans(lever.step, node):
                continue
            with faults.tolerated("estimating a loop or a call", [node]):
                found = lever.options(_Site(self.search, context, at, node, cost))
                best = best_options(found, lambda o: o.peak, 64)
                best += best_options(found, lambda o: o.kept + 1e-3 * o.peak, 16)
                moves.add_options(
                    start + 1,
                    [o._replace(kept=o.kept + crossing, peak=o.peak + beside) for o in best],
                )

    def _add_nests(self, moves: Moves, inner: Chain, start: int) -> None:
        """A checkpoint from `start` to the end of `inner`, which holds a chain of its own."""
        end, rows = inner.end, inner.estimates(start)
        points = frontier(rows[:, PEAK], rows[:, SECONDS], 6)
        rows = rows[points]
        rows[:, KEPT] = self.spans.crossing[start, end]
        rows[:, SECONDS] += 1.001 * (self.seconds[end] - self.seconds[start]) + 2e-6
        rows[:, FLOPS] += self.flops[end] - self.flops[start]

        def recipe(point: int) -> Recipe:
            first, stop = self.cuts[[start, end]].tolist()
            return (Segment(first, stop, (), inner.recipe(start, point), ordered=self.ordered),)

        moves.add([end] * len(rows), rows, [functools.partial(recipe, point) for point in points])


def _pinned(profile: Profile) -> list[bool]:
    """For each node, whether it must stay out of every checkpoint."""
    bans, nodes = profile.graph.faults.bans, profile.graph.nodes
    return [c.runs_once or bans(Segment, n) for n, c in zip(nodes, profile.costs, strict=True)]


def _bodies_key(node: Node) -> tuple[str, ...]:
    return tuple(body.fingerprint for body in node.bodies)
