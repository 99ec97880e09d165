"""From a budget to a recipe that the compiler has confirmed."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxckpt._errors import BudgetError
from jaxckpt._graph.costs import Profile
from jaxckpt._planner.check import Checker
from jaxckpt._planner.ladder import Ladder
from jaxckpt._planner.recipe import PLAIN, Option, Recipe
from jaxckpt._planner.search import Context, Search
from jaxckpt._sizes import Budget
from jaxckpt._targets import Target


class Problem(NamedTuple):
    """A loss, and the program that its gradient is part of."""

    profile: Profile
    program: Callable[[Recipe], jax.stages.Traced]
    target: Target
    holds_gradients: bool  # The program uses the gradients up, rather than returning them.
    may_recompute: bool

    def checker(self, on_compile: Callable[[], object] = lambda: None) -> Checker:
        return Checker(self.program, self.target, self.profile.graph.fingerprint, on_compile)


class Fit(NamedTuple):
    option: Option
    budget_bytes: int | None
    checker: Checker


def fit(problem: Problem, budget: Budget, caller: str) -> Fit:
    """The fastest recipe found within `budget`. Raises `BudgetError` if there is none."""
    from tqdm import tqdm

    limit = problem.target.memory_limit() if budget == "device" else budget
    with tqdm(
        desc="jaxckpt: planning",
        bar_format="{desc}, compilation {n} [{elapsed}]",
        disable=not (sys.stderr and sys.stderr.isatty()),
        delay=1e-3,
        mininterval=0,
        leave=False,
    ) as progress:
        checker = problem.checker(progress.update)
        plain = checker.measure(())
        if limit != "min" and plain.peak <= limit:
            return Fit(PLAIN, limit, checker)
        options = [PLAIN]
        if problem.may_recompute:
            context = Context(holds_gradients=problem.holds_gradients, plain_peak=plain.temporaries)
            search = Search(problem.target, most_flops=checker.plain_flops)
            options = search.options(problem.profile, context)
        ladder = Ladder(options, checker.measure)
        if limit == "min":
            return Fit(ladder.least(), None, checker)
        if (option := ladder.fit(limit)) is not None:
            return Fit(option, limit, checker)
        least = ladder.least().recipe
    from jaxckpt._report.refusal import refusal

    memory = checker.measure(least)
    raise BudgetError(refusal(caller, limit, memory, problem), memory.peak)
