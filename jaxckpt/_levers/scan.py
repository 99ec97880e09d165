"""The lever for scans: recipes for the body, trips split between two of them, and nesting.

Nesting is the square-root scheme of Chen et al., "Training deep nets with sublinear memory cost"
(2016). A scan of `a * b` trips becomes `a` checkpointed scans of `b`, and keeps `a + b` carries.
Nests may have any depth, and a few in turn come near Griewank's binomial schedule (1992).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Node
from jaxckpt._search.lever import (
    InnerRecipe,
    NodeLever,
    Option,
    Recipe,
    Remark,
    Site,
    worth_offering,
)
from jaxckpt._search.model.costs import Profile, stacking_seconds
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.run_recipe import run_recipe
from jaxckpt._targets.hardware import Hardware

_SPLITS = 24  # How many places to try for the split between two runs.
_MOST_BODIES = 10  # How many of the body's recipes to try in splits and nests.
_LEAST_PER_LEVEL = 3  # With fewer trips to a level, one more level keeps more carries, not fewer.
# The binomial schedule gives each chunk its own length. Each length is a loop to compile, so only
# `_STAIRS` lengths are used.
_STAIRS, _SIZES_OF_ROOM, _LEAST_FOR_BINOMIAL = 3, 100, 256
_SECONDS_PER_TRIP = 1e-7  # So that even an empty body is not free to run again.
_SECOND_LOOP = 0.002  # The cost of starting and compiling a second loop, over the forward pass's.


class Run(NamedTuple):
    """Consecutive trips of a scan. If `shape` has several levels, each outer one checkpoints."""

    shape: tuple[int, ...]
    body: Recipe

    @property
    def trips(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class ScanRuns(NodeLever):
    runs: tuple[Run, ...]  # In the order in which they run.

    activity = "rewriting a scan"
    stored_as = "Loop"
    stored_parts = (Run,)
    follows_thresholds = True

    @classmethod
    def node_options(cls, site: Site) -> list[Option]:
        flow = site.node.flow
        if not isinstance(flow, Scan) or not flow.trips:
            return []
        (profile,) = site.cost.bodies
        sizes = _ScanSizes.of(flow, profile, site.held, site.hardware)
        bodies = [_with_stacking(x, profile, site) for x in site.body_options(profile)]
        found = [sizes.estimate((flow.trips,), body) for body in bodies]
        if not site.cost.reads:  # With no gradient, a trip keeps nothing for later.
            pairs = zip(found, bodies, strict=True)
            found = [
                (x._replace(kept=0, peak=body.estimate.peak), runs) for (x, runs), body in pairs
            ]
        elif not site.cost.runs_once:  # Such a scan may take references, which cannot be split.
            each = Estimate.stack([body.estimate for body in bodies])
            best = frontier(each.peak + flow.trips * each.kept, each.seconds, _MOST_BODIES)
            found.extend(
                _splits(sizes, [bodies[at] for at in best], may_nest=site.may_nest(profile))
            )
        untouched = (Run((flow.trips,), ()),)
        return [
            Option(estimate, () if runs == untouched else (cls(site.at, runs),))
            for estimate, runs in found
        ]

    def rebuild(self, node: Node, operands: list[Any]) -> list[Any]:
        flow = Scan(node.params)
        consts, carry, xs = flow.split(operands)
        reverse, unroll = node.params["reverse"], node.params["unroll"]

        def scan(run: Run, level: int, carry: list[Any], xs: list[Any]) -> Any:
            length = run.shape[level]
            if level + 1 < len(run.shape):
                chunk = jax.checkpoint(
                    lambda carry, xs: scan(run, level + 1, carry, xs), prevent_cse=length == 1
                )
                return jax.lax.scan(chunk, carry, xs, length, reverse)

            def trip(carry: list[Any], x: list[Any]) -> list[Any]:
                in_loop = unroll == 1 and length > 1
                return run_recipe(node.bodies[0], run.body, [*consts, *carry, *x], in_loop)

            return flow.scan(trip, carry, xs, length)

        order = -1 if reverse else 1  # A reversed scan's first run takes the last rows.
        counts = [run.trips for run in self.runs][::order]
        split = [jax.lax.split(x, counts)[::order] if len(counts) > 1 else [x] for x in xs]
        results = []
        for index, run in enumerate(self.runs):
            chunks = [parts[index].reshape(*run.shape, *parts[index].shape[1:]) for parts in split]
            carry, ys = scan(run, 0, carry, chunks)
            results.append([y.reshape(run.trips, *y.shape[len(run.shape) :]) for y in ys])
        joined = zip(*results[::order], strict=True)
        return [*carry, *(jax.lax.concatenate(parts, 0) for parts in joined)]

    def inner_recipes(self) -> list[InnerRecipe]:
        return [InnerRecipe(run.body, body=0, trips=run.shape) for run in self.runs]

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        runs = (Run(run.shape, body) for run, body in zip(self.runs, recipes, strict=True))
        return dataclasses.replace(self, runs=tuple(runs))

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterator[Remark]:
        runs = " + ".join(" x ".join(map(str, run.shape)) for run in self.runs)
        yield "scan", f"{runs} trips, at {place(profile.graph.nodes[self.start])}"


def _with_stacking(option: Option, body: Profile, site: Site) -> Option:
    """Credit a body's `option` with the stacking time that it saves by keeping less."""
    if not (option.recipe and site.cost.reads):
        return option
    kept = max(option.estimate.kept, 0), body.residual_bytes
    own, plain = (stacking_seconds(body, size, site.hardware) for size in kept)
    return option._replace(estimate=option.estimate.plus(seconds=min(own - plain, 0)))


_EstimatedRuns = tuple[Estimate, tuple[Run, ...]]


@dataclasses.dataclass(frozen=True)
class _ScanSizes:
    """The sizes of a scan, in bytes for one trip, and the time and FLOPs of that trip."""

    length: int
    carry: float
    xs: float
    held_xs: float  # The xs that stay in memory beside any copy of them.
    cotangents: float  # The cotangents of the xs.
    ys: float
    gradients: float  # The constants' gradients. Each level of a nest sums its own.
    seconds: float
    flops: float
    copy_seconds: float  # The time to copy a byte, or 0 where the trips' time hides the copies.

    @classmethod
    def of(cls, flow: Scan, body: Profile, held: Sequence[bool], hardware: Hardware) -> Self:
        graph = body.graph
        consts, carry, xs = flow.split(graph.inputs)
        return cls(
            length=flow.trips,
            carry=graph.total_size(carry),
            xs=graph.total_size(xs),
            held_xs=graph.total_size(list(itertools.compress(xs, flow.split(held)[2]))),
            cotangents=graph.total_size(body.active.intersection(xs)),
            ys=graph.total_size(graph.outputs[len(carry) :]),
            gradients=graph.total_size(body.active.intersection(consts)),
            seconds=body.seconds + _SECONDS_PER_TRIP,
            flops=body.flops,
            copy_seconds=2 * hardware.runs_kernels / hardware.bytes_per_second,
        )

    @property
    def rows(self) -> float:
        """The bytes that a chunk holds per trip: a row, its cotangent, and its result's."""
        return self.xs + self.cotangents + self.ys

    def estimate(self, shape: tuple[int, ...], body: Option) -> _EstimatedRuns:
        """Estimate one run of `shape`. Each outer level of a nest runs all its trips once more."""
        (*outer, innermost), trips, one = shape, math.prod(shape), body.estimate
        kept_per_trip = self.carry + one.kept
        # Each level also holds the running carry and its cotangent.
        peak = innermost * kept_per_trip + one.peak - one.kept + 2 * self.carry
        for level, count in enumerate(outer):
            chunk = math.prod(shape[level + 1 :]) * self.rows
            peak += (count + 2) * self.carry + self.gradients + chunk
        estimate = Estimate(
            kept=outer[0] * self.carry if outer else trips * kept_per_trip,
            peak=peak,
            seconds=trips
            * (one.seconds + len(outer) * (self.seconds + 2 * self.rows * self.copy_seconds)),
            flops=trips * (one.flops + len(outer) * self.flops),
            host=innermost * one.host,
        )
        return estimate, (Run(shape, body.recipe),)

    def in_turn(self, head: _EstimatedRuns, tail: _EstimatedRuns) -> _EstimatedRuns:
        """Estimate two runs in turn. Each works on a copy of its rows, and results are joined."""
        copies = self.length * self.held_xs
        joining = self.length * (self.cotangents + self.ys) + self.gradients
        second_loop = self.length * (_SECOND_LOOP * self.seconds + self.rows * self.copy_seconds)
        both = head[0].then(tail[0]).plus(kept=copies, peak=copies)
        both = both.plus(peak=joining, seconds=second_loop)
        # While the rows are split, even the originals that are then freed stand beside copies.
        return both._replace(peak=np.maximum(both.peak, self.length * self.xs)), head[1] + tail[1]

    def nests(self, trips: int, body: Option, depth: int) -> Iterator[tuple[int, ...]]:
        """Shapes of `depth` levels near the best one, which cover `trips` or a few less."""
        # The peak is least if all levels hold equally much. An innermost trip holds more than an
        # outer one, which holds a carry alone.
        innermost_bytes = self.carry + body.estimate.kept + self.rows
        outer_over_innermost = (self.carry + 1) / (innermost_bytes + 1)
        ideal = (trips * outer_over_innermost ** (depth - 1)) ** (1 / depth)
        for innermost in range(max(int(ideal / 2), 2), int(ideal * 2) + 3):
            chunks = trips // innermost
            middle = int(chunks ** (1 / (depth - 1)) + 1e-9)
            if depth == 2 and chunks:
                yield chunks, innermost
            elif depth > 2 and middle > 1:
                yield chunks // middle ** (depth - 2), *[middle] * (depth - 2), innermost

    def binomial(self, body: Option, depth: int) -> Iterator[_EstimatedRuns]:
        """Yield a series of nests, each with shorter chunks than the last. When an early chunk runs
        again, the later chunks' carries are freed, so it can be longer in the same memory."""
        innermost_in_carries = (self.carry + body.estimate.kept + 1) / (self.carry + 1)
        for room in np.geomspace(depth, self.length * innermost_in_carries, _SIZES_OF_ROOM):
            shapes, left, outer = [], self.length, max(int(room / (_STAIRS + depth - 1)), 1)
            for stair in range(1, _STAIRS + 1):
                each = (room - stair * outer) / (depth - 1)
                chunk = (*[int(each)] * (depth - 2), int(each / innermost_in_carries))
                if min(chunk) > 1 and (count := min(outer, left // math.prod(chunk))):
                    shapes.append((count, *chunk))
                    left -= math.prod(shapes[-1])
            if left * innermost_in_carries <= room - sum(shape[0] for shape in shapes):
                runs = (self.estimate(shape, body) for shape in [*shapes, (left,)] if shape[0])
                yield functools.reduce(self.in_turn, runs)
                return


def _splits(sizes: _ScanSizes, bodies: list[Option], may_nest: bool) -> Iterator[_EstimatedRuns]:
    """Yield nests, and pairs of runs. Early trips keep their values longest, so they get the leaner
    recipe."""
    head_lengths = sorted({sizes.length * part // _SPLITS for part in range(1, _SPLITS)} - {0})
    pairs: list[tuple[_EstimatedRuns, _EstimatedRuns]] = []

    @functools.cache
    def tails(trips: int) -> list[_EstimatedRuns]:
        return [sizes.estimate((trips,), body) for body in bodies]

    for rank, body in enumerate(bodies):
        heads = [sizes.estimate((trips,), body) for trips in head_lengths]
        if may_nest:
            for trips in head_lengths:
                nested = [sizes.estimate(shape, body) for shape in sizes.nests(trips, body, 2)]
                heads.extend(sorted(nested, key=lambda each: each[0].peak)[:1])
            for depth in range(2, max(int(math.log(sizes.length, _LEAST_PER_LEVEL)), 3) + 1):
                if sizes.length >= _LEAST_FOR_BINOMIAL:
                    yield from sizes.binomial(body, depth)
                shapes = sizes.nests(sizes.length, body, depth)
                heads.extend(sizes.estimate(shape, body) for shape in shapes)
        for head in heads:
            _, (run,) = head
            if (rest := sizes.length - run.trips) == 0:
                yield head
                continue
            # A flat run before the same recipe would be no split at all.
            first = 0 if len(run.shape) > 1 else rank + 1
            pairs += [(head, tail) for tail in tails(rest)[first:]]
    if pairs:  # There are thousands, so all are estimated at once.
        sides = (Estimate.stack([each[0] for each in side]) for side in zip(*pairs, strict=True))
        estimates, _ = sizes.in_turn(*((side, ()) for side in sides))
        for at in np.unique(worth_offering(estimates, len(pairs), len(pairs))):
            yield sizes.in_turn(*pairs[at])
