"""Timing a few choices that fit, and taking the fastest.

The model knows nothing of caches, so a leaner recipe is often faster than it says. The contenders
therefore lie far apart in memory. Their times are compared within a round, in which each runs once.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import numpy as np

from jaxckpt._errors import ConfigError
from jaxckpt._graph.source import line_of
from jaxckpt._search.blame import despite_faults
from jaxckpt._search.fit import Decision
from jaxckpt._search.ladder import pareto_candidates
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.remembered import usual_candidates
from jaxckpt._targets.limits import of_each_process

# Runs one of the programs once, on real arrays.
RunProgram = Callable[[jax.stages.Compiled], object]

_SHARES = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 20)  # A contender for each share of the allowed temporaries.
_MOST_ESTIMATED = 1.6  # A choice estimated this many times slower than the untuned has no chance.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_LEAST_SECONDS = 0.01  # A shorter program runs several times in a round.
_TIE = 1.02  # The untuned choice stays unless another is faster by more than this factor.


def is_real(tree: object) -> bool:
    """Whether `tree` has no tracers, and no shapes in place of arrays."""
    return not any(
        isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree)
    )


def check_tunable(problem: Problem) -> None:
    """Raise if the program has effects that timing would repeat, or its target is absent."""
    target, caller = problem.program.target, problem.caller
    if not target.present:
        raise ConfigError(
            f"{caller}: tune=True runs the program, and {target.name} is not here. Leave out "
            "`tune`, or tune on that machine."
        )
    profile = problem.profile
    for node, cost in zip(profile.graph.nodes, profile.costs, strict=True):
        if cost.has_visible_effect:
            place = profile.graph.places.name(line_of(node.source))
            raise ConfigError(
                f"{caller}: tune=True would run the effect at {place} many times. Remove it, or "
                "leave out `tune`."
            )


def tuned(untuned: Decision, run: RunProgram, room: int | None = None) -> Decision:
    """Time the contenders, and take the fastest. A contender must fit `room`, if that is given."""
    problem = untuned.problem
    return despite_faults(lambda: _tuned(untuned, run, room), problem.plain, problem.graph_for)


def _tuned(untuned: Decision, run: RunProgram, room: int | None) -> Decision:
    problem, compiler = untuned.problem, untuned.compiler
    others = {each.choice: each for each in _contenders(untuned, room)}
    choices = list(dict.fromkeys([untuned.choice, *others]))
    if (known := compiler.measurements.times(choices)) is None:
        ratios = race([functools.partial(run, compiler.executable(x)) for x in choices], problem)
        compiler.measurements.put_times(choices, ratios)
        known = cast(list[float], compiler.measurements.times(choices))  # Rounded as in the cache.
    times = dict(zip(choices, known, strict=True))
    best = min(choices, key=lambda each: times[each] * (1 if each == untuned.choice else _TIE))
    # Where the plain program does not fit, its time is estimated from the untuned choice's.
    plain = times.get(problem.plain, times[untuned.choice] / (1 + untuned.overhead))
    compiler.keep_only(best)
    timed = untuned._replace(
        measured=times[best] / plain - 1, plain_was_timed=problem.plain in times
    )
    if best == untuned.choice:
        return timed
    overhead, frontier = problem.overhead(others[best]), (others[best], *untuned.frontier)
    return timed._replace(choice=best, overhead=overhead, frontier=frontier)


def _contenders(untuned: Decision, room: int | None) -> Iterator[Candidate]:
    """Yield the candidates to time. All keep the state where the untuned choice does."""
    problem, compiler = untuned.problem, untuned.compiler
    own, plain = compiler.measure(untuned.choice), compiler.measure(problem.plain)
    limit = untuned.budget or (own.peak if problem.program.memory.max_memory_usage else None)
    limit = problem.device_budget() if limit is None else limit
    limit = limit if room is None else min(limit, room)
    fallbacks = untuned.problem.fallbacks_in(untuned.choice)
    usual = untuned.frontier or usual_candidates(untuned)
    most = _MOST_ESTIMATED * (1 + untuned.overhead)
    pool = [each for each in usual if 1 + problem.overhead(each) <= most]
    if plain.fits(limit) and not fallbacks:
        yield Candidate(Estimate(), problem.plain)
    frontier = pareto_candidates(pool) if pool else []
    needed = min(plain.temporaries, own.temporaries + limit - own.peak) * problem.program.devices
    for share in _SHARES:
        within = [each for each in frontier if each.estimate.peak <= share * needed]
        if within and compiler.measure(within[-1].choice).fits(limit):
            yield within[-1]


def race(runs: Sequence[Callable[[], object]], problem: Problem) -> list[float]:
    """Each run's time over the first run's. A run that is clearly behind is dropped early."""

    def seconds(run: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(run())
        return (time.perf_counter() - start) / repeats

    def in_turn(order: Sequence[int], repeats: int) -> dict[int, float]:
        """Time the runs in `order`. All processes take the slowest's times, and so agree."""
        times = [seconds(runs[at], repeats) for at in order]
        if problem.spans_processes:
            times = (np.max(of_each_process([math.ceil(x * 1e9) for x in times]), 0) / 1e9).tolist()
        return dict(zip(order, times, strict=True))

    left, rounds = list(range(len(runs))), list[dict[int, float]]()
    if len(left) == 1:
        return [1.0]
    in_turn(left, 1)  # The first run also loads the program.
    repeats = math.ceil(_LEAST_SECONDS / min(in_turn(left, 1).values()))
    found = dict.fromkeys(left, 1.0)
    while len(left) > 1 and len(rounds) < _MOST_ROUNDS:
        rounds.append(in_turn(left[:: -1 if len(rounds) % 2 else 1], repeats))
        # The first run that is left has a ratio to the very first, and so anchors the others.
        anchor = left[0]
        for at in left[1:]:
            found[at] = found[anchor] * float(np.median([x[at] / x[anchor] for x in rounds]))
        leader = min(left, key=found.__getitem__)
        if len(rounds) >= _FEWEST_ROUNDS:
            left = [at for at in left if not _is_behind([x[at] / x[leader] for x in rounds])]
    return list(found.values())


def _is_behind(ratios: list[float]) -> bool:
    """Whether a run has lost to the leader by more than a tie in about four rounds of five."""
    return float(np.quantile(ratios, 0.2, method="lower")) > _TIE
