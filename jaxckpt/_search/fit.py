"""From a budget to a choice that the compiler has confirmed."""

import sys
from typing import NamedTuple

from jaxckpt._common.sizes import Budget
from jaxckpt._model.estimate import Estimate
from jaxckpt._search.blame import despite_faults
from jaxckpt._search.candidates import Candidates
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.ladders import Ladders
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.variant import Choice, Stage


class Decision(NamedTuple):
    """A choice, with the compiler that can still measure it or make it ready to run."""

    choice: Choice
    overhead: float
    budget: int | None  # In bytes. None for "min", and where there is no budget.
    problem: Problem
    compiler: Compiler
    # If no plan fits: the least on the host with which one might, where that is more than it has.
    host_needed: int = 0


def fit(problem: Problem, budget: Budget) -> Decision:
    """The fastest choice found within `budget`, or else the leanest."""
    from tqdm import tqdm

    limit = None if budget == "min" else problem.device_budget() if budget == "device" else budget
    with tqdm(
        desc="jaxckpt: planning",
        bar_format="{desc}, compilation {n} [{elapsed}]",
        disable=not (sys.stderr and sys.stderr.isatty()),
        delay=1e-6,  # Nothing shows unless something is compiled.
        mininterval=0,
        miniters=1,
        leave=False,
    ) as progress:
        compiler = Compiler(problem, on_compile=progress.update)
        best, host_needed = despite_faults(
            lambda: _best(problem, compiler, limit), problem.plain, problem.graph_for
        )
    return Decision(best.choice, problem.overhead(best), limit, problem, compiler, host_needed)


def _best(problem: Problem, compiler: Compiler, limit: int | None) -> tuple[Candidate, int]:
    """With its `Decision.host_needed`."""
    plain = compiler.measure(problem.plain)
    if limit is not None and plain.fits(limit):
        return Candidate(Estimate(), problem.plain), 0
    candidates = Candidates(problem, compiler.plain_flops, plain)
    # "min" stops at twice the plain work. To meet a size, a variant may go further.
    ladders = Ladders(problem, candidates, compiler, limits_work=limit is None)
    if limit is not None and (best := ladders.fastest(limit)) is not None:
        return best, 0
    least = _with_last_resorts(ladders.least(), candidates, problem, compiler)
    return least, min(ladders.wanted_on_host, default=0)


def _with_last_resorts(
    least: Candidate, candidates: Candidates, problem: Problem, compiler: Compiler
) -> Candidate:
    """`least`, with whichever of them the compiler finds to need less still."""
    best, recipe = least.choice, least.choice.recipe
    for more in candidates.combinations(Stage.LAST_RESORT)[1:]:
        if all(variant.suits(recipe) for variant in more):
            choice = Choice(recipe, problem.in_order([*least.choice.variants, *more]))
            if compiler.measure(choice).rank < compiler.measure(best).rank:
                best = choice
    compiler.measure(best)  # So that a fault in it is met while the search can still go on.
    return least._replace(choice=best)
