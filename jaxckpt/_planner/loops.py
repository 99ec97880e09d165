"""The lever for scans: recipes for the body, trips split between two of them, and nesting."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._graph.ir import Node
from jaxckpt._graph.rebuild import rescan, scan_operands
from jaxckpt._planner.lever import Interpreter, Lever, Site
from jaxckpt._planner.recipe import Loop, Option, Run, best_options

_SPLITS = 24  # How many places to try for the split between two runs.


class _Estimate(NamedTuple):
    kept: float
    peak: float
    seconds: float
    flops: float
    runs: tuple[Run, ...]


@dataclasses.dataclass(frozen=True)
class _Scan:
    """The sizes of a scan, in bytes for one trip, and the time and FLOPs of that trip."""

    length: int
    carry: float
    xs: float
    ys: float
    gradients: float  # Of the constants. Each level of a nest sums its own.
    seconds: float
    flops: float

    def run(self, shape: tuple[int, ...], body: Option) -> _Estimate:
        *outer, inner = shape
        trips, trip = math.prod(shape), self.carry + body.kept
        peak = inner * trip + body.peak - body.kept + 2 * self.carry
        for level, count in enumerate(outer):
            chunk = math.prod(shape[level + 1 :]) * (2 * self.xs + self.ys)
            peak += (count + 2) * self.carry + self.gradients + chunk
        return _Estimate(
            kept=outer[0] * self.carry if outer else trips * trip,
            peak=peak,
            seconds=trips * (body.seconds + len(outer) * self.seconds),
            flops=trips * (body.flops + len(outer) * self.flops),
            runs=(Run(shape, body.recipe),),
        )

    def then(self, head: _Estimate, tail: _Estimate) -> _Estimate:
        """Two runs in turn. Each works on a copy of its rows, and the results are joined."""
        copies = self.length * self.xs
        passing = self.length * (self.xs + self.ys) + self.gradients
        return _Estimate(
            kept=head.kept + tail.kept + copies,
            peak=max(head.peak, head.kept + tail.peak) + copies + passing,
            # A second loop costs a little to start, and a little to compile.
            seconds=head.seconds + tail.seconds + 0.002 * self.length * self.seconds,
            flops=head.flops + tail.flops,
            runs=head.runs + tail.runs,
        )

    def nests(self, trips: int, body: Option, depth: int) -> Iterator[tuple[int, ...]]:
        """Shapes of `depth` levels near the best one, which cover `trips` or a few less."""
        share = (self.carry + 1) / (self.carry + body.kept + 2 * self.xs + self.ys + 1)
        ideal = (trips * share ** (depth - 1)) ** (1 / depth)
        for inner in range(max(int(ideal / 2), 2), int(ideal * 2) + 3):
            chunks = trips // inner
            middle = math.isqrt(chunks)
            if depth == 2 and chunks:
                yield chunks, inner
            elif depth == 3 and middle > 1:
                yield chunks // middle, middle, inner


def _options(site: Site) -> list[Option]:
    (profile,), length = site.cost.bodies, site.node.trips
    graph = profile.graph
    consts, carry, xs = scan_operands(site.node, graph.inputs)

    def total(values: Any) -> int:
        return sum(graph.sizes[value] for value in values)

    scan = _Scan(
        length,
        carry=total(carry),
        xs=total(xs),
        ys=total(graph.outputs[len(carry) :]),
        gradients=total(profile.active.intersection(consts)),
        seconds=profile.seconds + 1e-7,
        flops=profile.flops,
    )
    bodies = best_options(site.body_options(profile), lambda o: o.peak + length * o.kept, 10)
    estimates = [scan.run((length,), body) for body in site.body_options(profile)]
    if not site.cost.runs_once:  # Its operands may be references, which cannot be split.
        estimates.extend(_splits(scan, bodies, nest=site.may_repeat(profile)))
    untouched = (Run((length,), ()),)
    return [
        Option(*estimate[:4], () if estimate.runs == untouched else (Loop(site.at, estimate.runs),))
        for estimate in estimates
    ]


def _splits(scan: _Scan, bodies: list[Option], nest: bool) -> Iterator[_Estimate]:
    """The early trips keep their values longest, so they get the leaner recipe."""
    heads = sorted({scan.length * part // _SPLITS for part in range(1, _SPLITS)} - {0})
    for rank, body in enumerate(bodies):
        runs = [scan.run((trips,), body) for trips in heads]
        if nest:
            for trips in heads:
                nested = [scan.run(shape, body) for shape in scan.nests(trips, body, 2)]
                runs.extend(sorted(nested, key=lambda run: run.peak)[:1])
            for depth in (2, 3):
                runs.extend(scan.run(shape, body) for shape in scan.nests(scan.length, body, depth))
        for head in runs:
            if (rest := scan.length - head.runs[0].trips) == 0:
                yield head
                continue
            # A flat run before the same recipe would be no split at all.
            tails = bodies if len(head.runs[0].shape) > 1 else bodies[rank + 1 :]
            yield from (scan.then(head, scan.run((rest,), tail)) for tail in tails)


def _apply(node: Node, loop: Loop, args: Sequence[Any], interpret: Interpreter) -> list[Any]:
    consts, carry, xs = scan_operands(node, args)
    reverse, unroll = node.eqn.params["reverse"], node.eqn.params["unroll"]

    def scan(run: Run, level: int, carry: list[Any], xs: list[Any]) -> Any:
        length = run.shape[level]
        if level + 1 < len(run.shape):
            chunk = jax.checkpoint(
                lambda carry, xs: scan(run, level + 1, carry, xs), prevent_cse=length == 1
            )
            return jax.lax.scan(chunk, carry, xs, length, reverse)

        def trip(carry: list[Any], x: list[Any]) -> list[Any]:
            apart = unroll == 1 and length > 1
            return interpret(node.bodies[0], run.body, [*consts, *carry, *x], apart)

        return rescan(node, trip, carry, xs, length)

    rows = -1 if reverse else 1  # A reversed scan's first run takes the last rows.
    counts = [run.trips for run in loop.runs][::rows]
    split = [jax.lax.split(x, counts)[::rows] if len(counts) > 1 else [x] for x in xs]
    pieces = []
    for index, run in enumerate(loop.runs):
        chunks = [parts[index].reshape(*run.shape, *parts[index].shape[1:]) for parts in split]
        carry, ys = scan(run, 0, carry, chunks)
        pieces.append([y.reshape(run.trips, *y.shape[len(run.shape) :]) for y in ys])
    joined = zip(*pieces[::rows], strict=True)
    return [*carry, *(jax.lax.concatenate(parts, 0) for parts in joined)]


LEVER = Lever(Loop, lambda node: node.name == "scan" and node.trips > 0, _options, _apply)
