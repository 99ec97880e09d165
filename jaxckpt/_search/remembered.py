"""Remembering a decision, so that a restart need not search.

A key names the loss's graph, the shapes and the settings, but cannot see into a closure or a custom
rule. So the remembered choice is built again, and counts only if it gives the very same program.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._search import cache, progress
from jaxckpt._search.candidates import Candidates
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision, fewer_collections, limit_of
from jaxckpt._search.measurements import Memory
from jaxckpt._search.problem import Candidate, Problem, Variants
from jaxckpt._search.variant import Choice

_SAME_BUDGET = 1.05  # A device's free memory differs a little between runs.

MakeContext = Callable[[], contextlib.AbstractContextManager[Any]]
# Gives the problem that has these variants as given, and the context in which it is traced.
ProblemWith = Callable[[Variants], tuple[Problem, MakeContext]]


class _Record(NamedTuple):
    given: Variants
    choice: Choice
    plain_is_untimed: bool
    measured: dict[Choice, Memory]
    fields: dict[str, Any]  # The rest of the `Decision`.


@progress.shown()
@fewer_collections()
def remembered(
    search: Callable[[], Decision], problem: Problem, identity: object, problem_with: ProblemWith
) -> Decision:
    """The result of `search()`, from an earlier process if there was one. `identity` is all that
    the search depends on, besides the budget and the target of `problem`."""
    key = _key(problem, identity)
    if decision := _recalled(key, problem, problem_with):
        return decision
    decision = search()
    # The next run must meet a fault again, to warn of it, and may have the room that this lacked.
    if not (decision.problem.profile.graph.faults.have_occurred or decision.compiler.complaints):
        _remember(key, decision, problem_with)
    return decision


def usual_candidates(decision: Decision) -> list[Candidate]:
    """The model's candidates that keep the state where `decision` does, searched for only once."""
    problem, compiler = decision.problem, decision.compiler
    fallbacks = problem.fallbacks_in(decision.choice)
    program = compiler.digest_of(problem.plain), problem.profile.graph.fingerprint
    if data := cache.read(key := _key(problem, (program, fallbacks, problem.may_recompute))):
        return pickle.loads(data)
    found = Candidates(problem, compiler.plain_flops, compiler.plain_temporaries).usual(fallbacks)
    if not problem.profile.graph.faults.have_occurred:
        _write([key], found)
    return found


def _key(problem: Problem, identity: object) -> str:
    program = problem.program
    return cache.digest(
        identity,
        (program.memory, program.target.identity, program.target.host_limit(None)),
        (problem.levers, problem.variants, cache.environment()),
    )


def _write(keys: list[str], value: object) -> None:
    with contextlib.suppress(pickle.PicklingError, AttributeError):  # For a lever's local class.
        data = pickle.dumps(value)
        for key in keys:
            cache.write(key, data)


def _remember(key: str, decision: Decision, problem_with: ProblemWith) -> None:
    fields = decision._asdict()
    choice, problem, compiler = map(fields.pop, ("choice", "problem", "compiler"))
    if cache.directory() is None:
        return
    with problem_with(problem.given)[1]():
        program = compiler.digest_of(choice)
    record = _Record(problem.given, choice, compiler.plain_is_untimed, compiler.measured, fields)
    # Runs that differ only in a number, such as the learning rate, share `key`.
    _write([cache.digest(key, program), key], record)


def _recalled(key: str, first: Problem, problem_with: ProblemWith) -> Decision | None:
    latest = _read(key)
    if not _all_have(first, latest) or latest is None:
        return None
    record = None
    try:
        progress.now("checking the plan of an earlier run")
        problem, context = problem_with(latest.given)
        with context():
            compiler = Compiler(problem, skims_plain=latest.plain_is_untimed)
            record = _read(cache.digest(key, compiler.digest_of(latest.choice)))
    except PlannerWarning:
        raise
    except Exception:  # The choice does not suit this loss. The search meets any real error again.
        record = None
    if not _all_have(first, record) or record is None or record.choice != latest.choice:
        return None
    decision = Decision(record.choice, problem=problem, compiler=compiler, **record.fields)
    compiler.measured = record.measured
    with context():
        # With no budget, nothing need have been compiled.
        found = _within_budget(decision) if record.choice in record.measured else decision
        if found and jax.process_count() > 1 and not problem.program.returns_gradients:
            compiler.load_together(found.choice)
    return found


def _within_budget(decision: Decision) -> Decision | None:
    """`decision` for the memory that is free now, unless that calls for another."""
    problem, choice, then = decision.problem, decision.choice, decision.budget
    now = then and limit_of(problem, problem.budget)
    is_fastest = not (choice.recipe or problem.fallbacks_in(choice)) and decision.overhead <= 0
    has_grown = now and then and now > _SAME_BUDGET * then and not is_fastest
    fits = decision.compiler.measure(choice).fits(now)
    return decision._replace(budget=now) if fits and not has_grown else None


def _read(key: str) -> _Record | None:
    data = cache.read(key)
    return None if data is None else pickle.loads(data)  # Only this user can have written it.


def _all_have(problem: Problem, record: _Record | None) -> bool:
    """Whether every process has the same record. Otherwise all must search, since they confer."""
    return problem.all_have(record and (record.choice, record.measured, record.fields["budget"]))
