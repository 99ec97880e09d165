"""From a budget to a choice that the compiler has confirmed."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxckpt._graph.costs import Profile
from jaxckpt._graph.ir import Graph
from jaxckpt._planner.blame import OFFLOADING, despite_faults
from jaxckpt._planner.check import Checker, Subject
from jaxckpt._planner.ladder import Candidate, Ladder
from jaxckpt._planner.recipe import PLAIN, Option, offloads, slices
from jaxckpt._planner.search import Context, Search
from jaxckpt._sizes import Budget

_MOST_NODES_TO_RESCHEDULE = 1000
_WORTH_OFFLOADING = 0.95  # For the least memory, transfers must buy more than a few bytes.


@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss, and the program that its gradient is part of."""

    caller: str
    profile: Profile
    subject: Subject
    may_recompute: bool
    may_reschedule: bool
    spans_processes: bool
    devices: int  # That the compiler spreads the loss over.
    resident: int = 0  # Bytes of its arguments that are on the device already.
    is_step: bool = False  # The program uses the gradients up, rather than returning them.
    optimizer_bytes: int = 0  # On one device. They could wait in host memory between updates.
    # Candidates with other counts of microbatches, given the limit on extra FLOPs.
    more: Callable[[int], list[Candidate]] | None = None
    profile_for: Callable[[int], Profile] | None = None  # For each of those counts.

    def graph_for(self, microbatches: int) -> Graph:
        return (self.profile_for(microbatches) if self.profile_for else self.profile).graph

    def candidate(self, option: Option) -> Candidate:
        overhead = option.seconds / self.profile.gradient_seconds if option.recipe else 0.0
        return Candidate(option.peak, overhead, self.subject.plain._replace(recipe=option.recipe))


class Fit(NamedTuple):
    candidate: Candidate
    budget_bytes: int | None
    checker: Checker
    problem: Problem


def candidates(
    problem: Problem, most_flops: int, plain_peak: int | None, offload: bool = False
) -> list[Candidate]:
    """The model's frontier for the problem's own count of microbatches."""
    most = most_flops / problem.subject.plain.microbatches
    search = Search(
        problem.subject.target, most_flops=most, offload=offload, devices=problem.devices
    )
    context = Context(holds_gradients=problem.is_step, plain_peak=plain_peak)
    options = search.options(problem.profile, context)
    may_recompute = problem.may_recompute and problem.profile.closure is None
    return [problem.candidate(o) for o in options if may_recompute or not o.recipe]


def modelled_candidates(problem: Problem, checker: Checker) -> list[Candidate]:
    """The model's candidates that offload nothing. Of them all, only the plain one is compiled."""
    found = candidates(problem, checker.plain_flops, checker.measure(checker.plain).temporaries)
    return found + (problem.more(checker.plain_flops) if problem.more else [])


def fit(problem: Problem, budget: Budget) -> Fit:
    """The fastest candidate found within `budget`, or else the leanest."""
    from tqdm import tqdm

    limit = None if budget == "min" else budget
    if limit == "device":
        limit = problem.subject.target.memory_limit(problem.resident, problem.spans_processes)
    with tqdm(
        desc="jaxckpt: planning",
        bar_format="{desc}, compilation {n} [{elapsed}]",
        disable=not (sys.stderr and sys.stderr.isatty()),
        delay=1e-6,  # Nothing shows unless something is compiled.
        mininterval=0,
        miniters=1,
        leave=False,
    ) as progress:
        checker = Checker(problem.subject, progress.update)
        best = despite_faults(lambda: _search(problem, checker, limit), problem.graph_for)
    return Fit(best, limit, checker, problem)


def _search(problem: Problem, checker: Checker, limit: int | None) -> Candidate:
    if limit is not None and checker.measure(checker.plain).fits(limit):
        return problem.candidate(PLAIN)
    best, ladders = None, []
    for floor, make in _ladders(problem, checker):
        if best is None or floor < best.overhead:
            ladders.append(make())
            best = ladders[-1].improve(best, limit) if limit is not None else None
    if best is not None:
        return best
    least = _least(ladders, checker)
    checker.measure(least.choice)
    return _rescheduled(least, problem, checker)


def _least(ladders: list[Ladder], checker: Checker) -> Candidate:
    best = ladders[0].least()
    for other in (ladder.least() for ladder in ladders[1:]):
        enough = _WORTH_OFFLOADING * checker.measure(best.choice).peak
        best = other if checker.measure(other.choice).peak < enough else best
    return best


def _ladders(problem: Problem, checker: Checker) -> Iterator[tuple[float, Callable[[], Ladder]]]:
    """Ever more drastic ladders, each with the least overhead that it can have: recomputation
    alone, then with activations offloaded, then with the optimizer's state offloaded too."""
    plain, hardware = checker.measure(checker.plain), problem.subject.target.hardware
    found = modelled_candidates(problem, checker)
    yield 0, lambda: Ladder(found, checker.measure)
    if not hardware.host_bytes_per_second or problem.profile.graph.faults.bans(OFFLOADING):
        return
    mixed = candidates(problem, checker.plain_flops, plain.temporaries, offload=True)
    if offloading := [candidate for candidate in mixed if offloads(candidate.choice.recipe)]:
        start = [candidate for candidate in found if not candidate.overhead]
        floor = min(candidate.overhead for candidate in offloading)
        yield floor, lambda: Ladder(start + offloading, checker.measure, optional=True)
    if problem.optimizer_bytes and problem.subject.target.takes_host_arguments:
        seconds = 2 * problem.optimizer_bytes / hardware.host_bytes_per_second
        transfer = seconds / (checker.plain.microbatches * problem.profile.gradient_seconds)
        moved = [
            Candidate(peak, overhead + transfer, choice._replace(offload_optimizer=True))
            for peak, overhead, choice in found + offloading
        ]
        yield transfer, lambda: Ladder(moved, checker.measure, optional=True)


def _rescheduled(least: Candidate, problem: Problem, checker: Checker) -> Candidate:
    """The last resort: the back end's scheduler for memory, which only sometimes needs less."""
    lean = least.choice._replace(lean_schedule=True)
    differs = checker.target(lean).compiler_options != problem.subject.target.compiler_options
    # Over a long chain of segments, or in slices, it needs more and is not worth its compilation.
    short = len(problem.profile.costs) <= _MOST_NODES_TO_RESCHEDULE and not slices(lean.recipe)
    if not (problem.may_reschedule and least.choice.recipe and differs and short):
        return least
    graph = problem.profile.graph
    with graph.faults.tolerated("rescheduling", graph.nodes):
        if checker.measure(lean).peak < checker.measure(least.choice).peak:
            return least._replace(choice=lean)
    return least
