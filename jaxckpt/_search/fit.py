"""Finding the fastest choice that the compiler confirms to fit a budget."""

import contextlib
import gc
from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt._common.sizes import Budget
from jaxckpt._search import progress
from jaxckpt._search.blame import despite_faults
from jaxckpt._search.candidates import Candidates
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.ladders import Ladders
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.variant import Choice, Stage

_WORTH_MORE_WORK = 0.05  # To exceed "min"'s work, a plan must save this share of the peak.
_LIKELY_KEPT = 0.6  # The compiler fuses some residuals away, but seldom keeps a smaller share.
_LEAST_KEPT = 0.2
_OBJECTS_PER_COLLECTION = 200_000


class Decision(NamedTuple):
    """A choice, with the compiler that can still measure it or make it ready to run."""

    choice: Choice
    overhead: float
    budget: int | None  # In bytes. None for "min", and where there is no budget.
    problem: Problem
    compiler: Compiler
    # If no plan fits, but one might with more host memory: the least host memory that it takes.
    host_needed: int = 0
    exceeds_min: bool = False  # The choice does more work than "min" may.
    measured: float | None = None  # The overhead that timing found, if the plan was tuned.
    plain_was_timed: bool = False  # If not, `measured` rests on an estimate of the plain time.
    # After a search: the chosen candidate, then the best others, for nearby shapes to start from.
    frontier: tuple[Candidate, ...] = ()


def limit_of(problem: Problem, budget: Budget) -> int | None:
    return None if budget == "min" else problem.device_budget() if budget == "device" else budget


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Run Python's garbage collector less often. Tracing and searching make many objects and little
    garbage, and at its usual rate the collector takes a tenth of their time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@progress.shown()
@fewer_collections()
def fit(problem: Problem, budget: Budget) -> Decision:
    """The fastest choice found within `budget`, or else the leanest."""
    limit = limit_of(problem, budget)

    def decided(skims_plain: bool) -> Decision:
        compiler = Compiler(problem, skims_plain, seeks_least=limit is None).checking_plain()
        with compiler.background.left_idle():
            return despite_faults(
                lambda: _decide(problem, compiler, limit), problem.plain, problem.graph_for
            )

    decision = decided(skims_plain=not _expects_plain(problem, limit))
    is_unconfirmed = decision.compiler.plain_is_untimed and decision.choice == problem.plain
    return decided(skims_plain=False) if is_unconfirmed else decision


def _expects_plain(problem: Problem, limit: int | None) -> bool:
    """Whether the plain program is likely to be the plan."""
    return _plain_fits_with(_LIKELY_KEPT, problem, limit) and not problem.for_speed()


def plain_has_a_chance(problem: Problem, limit: int | None) -> bool:
    """Whether the plain program may be the plan, however far the model is off."""
    return _plain_fits_with(_LEAST_KEPT, problem, limit) and not problem.for_speed()


def _plain_fits_with(share: float, problem: Problem, limit: int | None) -> bool:
    program = problem.program_for(problem.given)
    least = program.fixed_bytes + share * program.profile.residual_bytes / program.devices
    return limit is not None and least <= limit


def _decide(problem: Problem, compiler: Compiler, limit: int | None) -> Decision:
    thrifty = Candidates(problem, compiler.plain_flops, compiler.plain_temporaries)
    plain = Decision(problem.plain, 0.0, limit, problem, compiler)

    def plain_fits() -> bool:
        fits = compiler.measure(problem.plain).fits(limit)
        return fits and limit is not None and not problem.for_speed()

    if _expects_plain(problem, limit):
        if plain_fits():
            return plain
    elif plain_has_a_chance(problem, limit) or not thrifty.superseding:
        compiler.start(problem.plain)
        thrifty.search_ahead()
        if plain_fits():
            return plain
    best = _best_among(thrifty, problem, compiler, limit)
    if (least := compiler.measure(best.choice)).fits(limit) or limit is None:
        return best
    may_fit = problem.plain in compiler.measured or _plain_fits_with(_LEAST_KEPT, problem, limit)
    if may_fit and compiler.measure(problem.plain).fits(limit):
        return plain
    # "min" stops at twice the plain work. To meet a size, a plan may do more.
    lavish = Candidates(problem, compiler.plain_flops, compiler.plain_temporaries, is_thrifty=False)
    before, after = (min(x.estimate.peak for x in each.usual()) for each in (thrifty, lavish))
    if before - after < _WORTH_MORE_WORK * least.peak * problem.program.devices:
        return best
    other = _best_among(lavish, problem, compiler, limit)._replace(exceeds_min=True)
    return min(best, other, key=lambda each: compiler.measure(each.choice).rank)


def _best_among(
    candidates: Candidates, problem: Problem, compiler: Compiler, limit: int | None
) -> Decision:
    ladders, host_needed = Ladders(problem, candidates, compiler, limits_work=limit is None), 0
    if limit is None or (best := ladders.fastest(limit)) is None:
        best = _with_last_resorts(ladders.least(), candidates, problem, compiler)
        wanted = ladders.wanted_on_host or _host_needed(best.choice, problem, compiler, limit)
        host_needed = min(wanted, default=0)
    decision = Decision(best.choice, problem.overhead(best), limit, problem, compiler, host_needed)
    others = ladders.frontier_with(problem.fallbacks_in(best.choice))
    return decision._replace(frontier=(best, *others))


def _host_needed(
    least: Choice, problem: Problem, compiler: Compiler, limit: int | None
) -> list[int]:
    """The host memory of a plan that would fit the device if it could offload more, or `[]`."""
    if limit is None or compiler.measure(least).fits(limit):
        return []
    candidates = Candidates(
        problem, compiler.plain_flops, compiler.plain_temporaries, minds_host=False
    )
    room = problem.host_limit - problem.program_for(least.variants).host_needs
    offloading = candidates.with_fallback_levers(problem.fallbacks_in(least))
    crowding = [each for each in offloading if each.estimate.host > room]
    if not crowding:
        return []
    memory = compiler.measure(min(crowding, key=lambda each: each.estimate.peak).choice)
    return [memory.host_needs] if memory.crowds_host and memory.peak <= limit else []


def _with_last_resorts(
    least: Candidate, candidates: Candidates, problem: Problem, compiler: Compiler
) -> Candidate:
    """Add to `least` the last-resort variants under which it compiles to the least memory."""
    best, recipe = least.choice, least.choice.recipe
    for more in candidates.combinations(Stage.LAST_RESORT)[1:]:
        if all(variant.suits(recipe) for variant in more):
            choice = Choice(recipe, problem.in_order([*least.choice.variants, *more]))
            if compiler.measure(choice).rank < compiler.measure(best).rank:
                best = choice
    compiler.measure(best)  # So that any fault is met while the search can still go on.
    return least._replace(choice=best)
