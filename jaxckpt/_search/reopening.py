"""Using a saved plan.

A recipe refers to nodes by their places in a graph, and each release may make other graphs. So the
plan of an earlier release is made again, unless its graph is unchanged.
"""

import dataclasses
import logging

from jaxckpt._common.sizes import format_bytes
from jaxckpt._errors import BudgetError
from jaxckpt._search.blame import despite_faults
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision, fit
from jaxckpt._search.measurements import Memory
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.plan_files import FORMAT, Identity, PlanFile
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.variant import Choice, LossVariant

_FIRST_COMPARABLE = 3  # Before this format, an equal fingerprint does not show an equal graph.


def reopened(file: PlanFile, problem: Problem, identity: Identity) -> Decision:
    """Compile a saved plan once, and check that it still fits. The limit is the problem's budget if
    that is a size or `"device"`, and otherwise the budget that the plan was made for."""
    file.check_made_for(identity, problem.caller)  # Before the loss is traced at those shapes.
    choice = file.choice(problem.levers, problem.variants)
    budget = problem.program.memory.max_memory_usage
    budget = problem.device_budget() if budget == "device" else budget
    limit = budget if isinstance(budget, int) else file.document["budget_bytes"]
    if file.format == FORMAT:
        fingerprint = problem.graph_for(choice).fingerprint
        file.check_made_for(identity | {"program": fingerprint}, problem.caller)
    decision = (
        _replayed(file, problem, choice, limit) if _is_reusable(file, problem, choice) else None
    )
    return _checked(file, decision or _planned_again(file, problem, choice, limit))


def _is_reusable(file: PlanFile, problem: Problem, choice: Choice) -> bool:
    if not all(problem.offers(type(each)) for each in choice.variants if each.is_for_speed):
        return False  # The plan's kernel is turned off, or is not installed here.
    if file.format == FORMAT:
        return True
    is_rewritten = any(isinstance(each, LossVariant) for each in choice.variants)
    if is_rewritten and problem.program.target.hardware.runs_kernels:
        return False  # An old plan has small tiles, where a kernel or larger tiles are much faster.
    if not choice.recipe:
        return True
    then = file.document["made_for"].get("program")
    return file.format >= _FIRST_COMPARABLE and then == problem.graph_for(choice).fingerprint


def _replayed(
    file: PlanFile, problem: Problem, choice: Choice, limit: int | None
) -> Decision | None:
    """Compile the saved choice. Return None if that fails, or if an old plan no longer fits."""
    stored, compiler, untried = file.document, Compiler(problem).checking_plain(), [choice]

    def attempt() -> Memory | None:
        return compiler.measure(untried.pop()) if untried else None

    memory = despite_faults(attempt, problem.plain, problem.graph_for)
    if memory is None or (file.format < FORMAT and not memory.fits(stored["budget_bytes"])):
        return None
    # The plain program is only reported, so the figure from when the plan was made will do.
    compiler.measured[problem.plain] = compiler.known(problem.plain) or Memory(*stored["plain"])
    decision = Decision(choice, stored["overhead"], limit, problem, compiler)
    return decision._replace(
        measured=stored.get("measured"),
        plain_was_timed=stored.get("plain_was_timed", False),
        frontier=(Candidate(Estimate(), choice),),
    )


def _planned_again(file: PlanFile, problem: Problem, choice: Choice, limit: int | None) -> Decision:
    """Search anew, with the state where the saved plan has it unless nothing fits that way."""
    logging.getLogger("jaxckpt").warning(
        "%s: the plan %s cannot be used as it is, and is made again for %s. Save the new one, to "
        "spare that search.",
        problem.caller,
        file.name,
        "the least memory" if limit is None else format_bytes(limit),
    )
    layout = [each for each in choice.variants if each.places_state]
    kinds = [x for x in problem.variants if not x.places_state or x in map(type, layout)]
    given = problem.in_order([*problem.given, *layout])
    decision = fit(dataclasses.replace(problem, given=given, variants=kinds), limit or "min")
    fits = decision.compiler.measure(decision.choice).fits(limit)
    return decision if fits else fit(problem, limit or "min")


def _checked(file: PlanFile, decision: Decision) -> Decision:
    problem, memory = decision.problem, decision.compiler.measure(decision.choice)
    if memory.fits(decision.budget):
        return decision
    if memory.crowds_host:
        raise BudgetError(
            f"{problem.caller}: the plan {file.name} keeps {format_bytes(memory.host_needs)} "
            f"on the host, which may hold {format_bytes(problem.host_limit)}. Raise "
            "max_host_memory if the machine has more, or plan again.",
            memory.peak,
        )
    target, verdict = problem.program.target, "over its budget. Give a larger budget, or plan again"
    if memory.exceeds(target.room):
        verdict = "more than the device holds, so no budget works for it there. Plan again"
    needed = format_bytes(memory.peak, round_up=True)
    raise BudgetError(
        f"{problem.caller}: the plan {file.name} was made for {file.document['target']}, and "
        f"needs {needed} on {target.name}, which is {verdict}.",
        memory.peak,
    )
