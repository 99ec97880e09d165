"""Planning for new shapes from a plan for shapes like them, with no search and few compilations.

A recipe names nodes and not sizes, so it also runs a graph that differs in its shapes alone.
"""

import math
from collections.abc import Sequence

from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._search.candidates import alternatives
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision, limit_of, plain_has_a_chance
from jaxckpt._search.ladder import worth_compiling
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.variant import Choice, LossVariant

MOST_RATIO = 4  # Of the two shapes' residuals. Further off, a search would find a better plan.
_MARGIN = 1.2  # The plain program may need this many times less than its scaled memory.
_MOST_TRIES = 2


def from_nearby(problem: Problem, earlier: Sequence[Decision]) -> Decision | None:
    """Adapt the nearest `earlier` decision. Return None if none suits, or plain JAX may fit."""

    def ratio(decision: Decision) -> float:
        now, then = problem.profile.residual_bytes, decision.problem.profile.residual_bytes
        return max(now, 1) / max(then, 1)

    searched = [x for x in earlier if x.frontier and x.problem.given == problem.given]
    near = min(searched, key=lambda each: abs(math.log(ratio(each))), default=None)
    if near is None or not 1 / MOST_RATIO <= ratio(near) <= MOST_RATIO:
        return None
    if (limit := limit_of(problem, problem.budget)) is None:
        return None
    # If the plain program was timed, it is known to lose.
    if not near.plain_was_timed and _plain_may_fit(problem, near, ratio(near), limit):
        return None
    try:
        kinds = (kind for kind in problem.variants if issubclass(kind, LossVariant))
        if any(not alternatives(near.problem, x) and alternatives(problem, x) for x in kinds):
            return None  # As when only these shapes have attention that is worth tiles.
        smaller = [each.choice for each in earlier if ratio(each) >= 1]
        return _adapted(problem, near, ratio(near), limit, smaller)
    except PlannerWarning:
        raise
    except Exception:  # A choice need not suit these shapes. The search meets any real error again.
        return None


def _plain_may_fit(problem: Problem, near: Decision, ratio: float, limit: int) -> bool:
    if not plain_has_a_chance(problem, limit):
        return False
    plain = near.compiler.measure(problem.plain)
    fixed = plain.peak - plain.temporaries + _more_fixed_bytes(problem, near)
    return fixed + plain.temporaries * ratio / _MARGIN <= limit


def _more_fixed_bytes(problem: Problem, near: Decision) -> int:
    return problem.program.fixed_bytes - near.problem.program.fixed_bytes


def _overhead(near: Decision, candidate: Candidate) -> float:
    """The overhead of `candidate` at the shapes of `near`, as timed if it was."""
    if candidate.choice != near.choice:
        return near.problem.overhead(candidate)
    return near.overhead if near.measured is None else near.measured


def _adapted(
    problem: Problem, near: Decision, ratio: float, limit: int, of_smaller: Sequence[Choice]
) -> Decision | None:
    """The fastest choice on `near`'s frontier that fits, judged by the latest compilation. None is
    tried that is faster than the choices `of_smaller` batches."""
    compiler, memory = Compiler(problem, skims_plain=True), near.compiler.measure(near.choice)
    worthwhile = worth_compiling(near.frontier, near.problem)
    estimates = {each.choice: each.estimate for each in (near.frontier[0], *worthwhile)}
    temporaries = memory.temporaries * max(ratio, 1)  # Slices and gradients do not shrink.
    fixed, last = memory.peak - memory.temporaries + _more_fixed_bytes(problem, near), near.choice
    least = max((estimates[x].seconds for x in of_smaller if x in estimates), default=-math.inf)

    def may_fit(choice: Choice) -> bool:
        if estimates[choice].seconds < least:
            return False
        share = estimates[choice].peak / max(estimates[last].peak, 1)
        return choice != problem.plain and fixed + share * temporaries <= limit

    for _ in range(_MOST_TRIES):
        hopeful = sorted(filter(may_fit, estimates), key=lambda each: estimates[each].seconds)
        # `near`'s choice has beaten the faster ones, if it was timed or this batch is no larger.
        if (ratio <= 1 or near.measured is not None) and near.choice in hopeful:
            hopeful = [near.choice]
        if not hopeful:
            return None
        last = hopeful[0]
        if problem.graph_for(last).structure != near.problem.graph_for(last).structure:
            return None
        if (memory := compiler.measure_to_run(last)).fits(limit):
            overhead = _overhead(near, Candidate(estimates[last], last))
            return Decision(last, overhead, near.budget and limit, problem, compiler)
        fixed, temporaries = memory.peak - memory.temporaries, memory.temporaries
    return None
