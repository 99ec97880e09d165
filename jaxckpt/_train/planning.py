"""Choosing a step's variants and recipe: by the budget if it has one, else by its thresholds."""

import dataclasses
import functools
from typing import Any, cast

from jaxckpt._common.shardings import spans_processes
from jaxckpt._common.trees import types_by_path
from jaxckpt._ir.versions import GraphVersion
from jaxckpt._levers import LEVERS
from jaxckpt._model.estimate import Estimate
from jaxckpt._plan import fit_or_refuse
from jaxckpt._search.blame import built, despite_faults
from jaxckpt._search.candidates import alternatives
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision
from jaxckpt._search.lever import Option, Recipe
from jaxckpt._search.plan_files import Identity, PlanFile
from jaxckpt._search.problem import Problem, Variants
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._search.variant import Choice, Variant
from jaxckpt._settings import Thresholds
from jaxckpt._step.loss import StepLoss
from jaxckpt._step.program import StepProgram
from jaxckpt._variants.early_update import EarlyUpdate
from jaxckpt._variants.microbatches import Microbatches
from jaxckpt._variants.offloaded_optimizer import OffloadedOptimizer
from jaxckpt._variants.scheduler import LeanSchedule
from jaxckpt._variants.sharding import Sharding

VARIANTS: list[type[Variant[Any]]] = [
    Sharding,
    Microbatches,
    EarlyUpdate,
    OffloadedOptimizer,
    LeanSchedule,
]


def plan_step(program: StepProgram, resident_bytes: int, saved: PlanFile | None) -> Decision:
    """`resident_bytes` of the state are on the device already."""
    settings = program.loss.settings
    count = settings.microbatches or 1
    problem = Problem(
        caller="train_step",
        program=program,
        levers=LEVERS,
        variants=VARIANTS,
        given=(Microbatches(count),) if count > 1 else (),
        may_recompute=settings.thresholds is not None,
        spans_processes=spans_processes(program.loss.state),
        resident_bytes=resident_bytes,
    )
    if saved is not None:
        return _as_saved(problem, program, saved)
    if settings.memory.max_memory_usage is not None or settings.microbatches is None:
        return _with_free_update(fit_or_refuse(problem))
    return _by_thresholds(problem, settings.thresholds)


def _by_thresholds(problem: Problem, thresholds: Thresholds | None) -> Decision:
    """Nothing is compiled, but the program is traced, so that a fault is met here."""
    compiler, profile = Compiler(problem), problem.profile

    def attempt() -> Decision:
        option = Option(Estimate(), ())
        if thresholds is not None and profile.closure is None:
            search = UncheckedSearch(profile, problem.program.target, problem.levers)
            option = search.by_thresholds(thresholds)
        candidate = problem.candidate(option, problem.given + _free_update(problem, option.recipe))
        built(candidate.choice, compiler.lower)
        return Decision(candidate.choice, problem.overhead(candidate), None, problem, compiler)

    return despite_faults(attempt, problem.plain, problem.graph_for)


def _with_free_update(decision: Decision) -> Decision:
    """Where the plain program fits, the same operations in that order, if it needs less."""
    problem, compiler = decision.problem, decision.compiler

    def attempt() -> Decision:
        early = Choice(variants=problem.given + _free_update(problem, ()))
        leaner = min(problem.plain, early, key=lambda choice: compiler.measure(choice).peak)
        return decision._replace(choice=leaner)

    if decision.choice != problem.plain:
        return decision
    return despite_faults(attempt, problem.plain, problem.graph_for)


def _free_update(problem: Problem, recipe: Recipe) -> Variants:
    """Where nothing waits for the whole gradient, the update in the backward pass costs no time.
    Left to itself, a compiler may keep gradients until the norm that is reported has read them."""
    program = cast(StepProgram, problem.program)
    # Buckets are exchanged while the backward pass goes on, and the user has asked for that.
    if program.loss.settings.waits_for_norm or program.loss.settings.bucket_bytes is not None:
        return ()
    found = cast(list[EarlyUpdate], alternatives(problem, EarlyUpdate))
    return tuple(each for each in found if each.passes == 1 and each.suits(recipe))


def _as_saved(problem: Problem, program: StepProgram, saved: PlanFile) -> Decision:
    made_for = identity(program.loss)
    saved.check_made_for(made_for, "train_step")  # Before the loss is traced at those shapes.
    choice = saved.choice(problem.levers, problem.variants)

    @functools.cache
    def in_version(version: GraphVersion) -> Problem:
        loss = dataclasses.replace(program.loss, version=version)
        return dataclasses.replace(problem, program=dataclasses.replace(program, loss=loss))

    def fingerprint(version: GraphVersion) -> str:
        return in_version(version).graph_for(choice).fingerprint

    saved, version = saved.migrated(fingerprint)
    saved.check_made_for(made_for | {"program": fingerprint(version)}, "train_step")
    return saved.confirm(in_version(version), program.memory.max_memory_usage)


def identity(loss: StepLoss) -> Identity:
    """What a saved plan must have been made for, besides the loss's operations."""
    shapes = types_by_path(loss.state, "state") | types_by_path(loss.batch, "batch")
    return shapes | {
        "microbatches": str(loss.settings.microbatches or "auto"),
        "the hardware": loss.target.kind,
        'the size of "data"': str(loss.placement.devices),
    }
