"""From a budget to a choice that the compiler has confirmed."""

import dataclasses
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxckpt._errors import BudgetError
from jaxckpt._graph.costs import Profile
from jaxckpt._planner.check import Checker
from jaxckpt._planner.ladder import Candidate, Ladder
from jaxckpt._planner.recipe import PLAIN, Choice, Option
from jaxckpt._planner.search import Context, Search
from jaxckpt._sizes import Budget
from jaxckpt._targets import Target


@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss, and the program that its gradient is part of."""

    caller: str
    profile: Profile
    program: Callable[[Choice], jax.stages.Traced]
    target: Target
    may_recompute: bool
    may_reschedule: bool
    spans_processes: bool
    held: int = 0  # Bytes that are alive beside the program.
    plain: Choice = dataclasses.field(default_factory=Choice)
    is_step: bool = False  # The program uses the gradients up, rather than returning them.
    # Candidates with other counts of microbatches, given the limit on extra FLOPs.
    more: Callable[[int], list[Candidate]] | None = None

    def checker(self, on_compile: Callable[[], object] = lambda: None) -> Checker:
        identity = self.profile.graph.fingerprint
        return Checker(self.program, self.plain, self.target, identity, self.held, on_compile)

    def candidate(self, option: Option) -> Candidate:
        overhead = option.seconds / self.profile.gradient_seconds if option.recipe else 0.0
        return Candidate(option.peak, overhead, self.plain._replace(recipe=option.recipe))


class Fit(NamedTuple):
    candidate: Candidate
    budget_bytes: int | None
    checker: Checker


def candidates(problem: Problem, most_flops: int, plain_peak: int | None) -> list[Candidate]:
    """The model's frontier for the problem's own count of microbatches."""
    count = problem.plain.microbatches
    search = Search(problem.target, most_flops=most_flops / count)
    context = Context(holds_gradients=problem.is_step, plain_peak=plain_peak)
    options = search.options(problem.profile, context)
    may_recompute = problem.may_recompute and problem.profile.closure is None
    return [problem.candidate(o) for o in options if may_recompute or not o.recipe]


def fit(problem: Problem, budget: Budget) -> Fit:
    """The fastest candidate found within `budget`. Raises `BudgetError` if there is none."""
    from tqdm import tqdm

    limit = problem.target.memory_limit(problem.spans_processes) if budget == "device" else budget
    with tqdm(
        desc="jaxckpt: planning",
        bar_format="{desc}, compilation {n} [{elapsed}]",
        disable=not (sys.stderr and sys.stderr.isatty()),
        delay=1e-6,  # Nothing shows unless something is compiled.
        mininterval=0,
        miniters=1,
        leave=False,
    ) as progress:
        checker = problem.checker(progress.update)
        plain = checker.measure(problem.plain)
        if limit != "min" and plain.peak <= limit:
            return Fit(problem.candidate(PLAIN), limit, checker)
        found = candidates(problem, checker.plain_flops, plain.temporaries)
        found += problem.more(checker.plain_flops) if problem.more else []
        ladder = Ladder(found, checker.measure)
        if limit != "min" and (candidate := ladder.fit(limit)) is not None:
            return Fit(candidate, limit, checker)
        candidate = _rescheduled(ladder.least(), problem, checker)
        least = checker.measure(candidate.choice)
    if limit == "min" or least.peak <= limit:
        return Fit(candidate, None if limit == "min" else limit, checker)
    from jaxckpt._report.refusal import refusal

    raise BudgetError(refusal(limit, least, problem), least.peak)


def _rescheduled(least: Candidate, problem: Problem, checker: Checker) -> Candidate:
    """The last resort: the back end's scheduler for memory, which only sometimes needs less."""
    lean = least.choice._replace(lean_schedule=True)
    differs = checker.target(lean).compiler_options != problem.target.compiler_options
    if not (problem.may_reschedule and least.choice.recipe and differs):
        return least
    better = checker.measure(lean).peak < checker.measure(least.choice).peak
    return least._replace(choice=lean) if better else least
