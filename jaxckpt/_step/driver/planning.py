"""Choosing a step's variants and recipe: by the budget if it has one, else by its thresholds."""

import contextlib
import dataclasses
import functools
import json
import operator
from collections.abc import Sequence
from typing import Any, cast

import jax

from jaxckpt._common.shardings import spans_processes
from jaxckpt._common.trees import by_path, structure_of, types_by_path
from jaxckpt._errors import BudgetError, ConfigError
from jaxckpt._levers import LEVERS
from jaxckpt._plan import fit_or_refuse
from jaxckpt._search.blame import built, despite_faults
from jaxckpt._search.candidates import alternatives
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision
from jaxckpt._search.lever import Option
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.nearby import from_nearby
from jaxckpt._search.plan_files import Identity, PlanFile
from jaxckpt._search.problem import Problem, Variants
from jaxckpt._search.remembered import MakeContext, remembered
from jaxckpt._search.reopening import reopened
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._search.variant import Choice, Stage, Variant
from jaxckpt._settings import Thresholds
from jaxckpt._step.driver.layout_choice import in_best_layout
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.placement import FACTOR
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.microbatches import Microbatches
from jaxckpt._step.variants.read_rows import ReadRows
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._step.variants.spreading import Spreading
from jaxckpt._step.variants.streaming import Streaming
from jaxckpt._variants.attention import FusedAttention, TiledAttention
from jaxckpt._variants.remade import Remaking
from jaxckpt._variants.scheduler import LeanSchedule, Unpipelined

VARIANTS: list[type[Variant[Any]]] = [
    Spreading,
    FusedAttention,
    TiledAttention,
    Remaking,
    Sharding,
    Microbatches,
    ReadRows,
    EarlyUpdate,
    Streaming,
    LeanSchedule,
    Unpipelined,
]


def plan_step(
    program: StepProgram,
    resident_bytes: int,
    saved: PlanFile | None,
    searched: Sequence[Decision],
) -> Decision:
    """Decide how to run `program`. `resident_bytes` are on the device already, and `searched` are
    the decisions for other batches."""

    def decide(spreading: Spreading | None) -> Decision:
        if program.job.placement.further and spreading is None:
            raise ConfigError(
                "train_step: the state lies as another plan's layout has put it, which this step's "
                "settings or saved plan cannot use. Give it jax.device_get(state) instead."
            )
        own = spreading.build(program) if spreading else program
        with own.job.placement.context():
            return _plan_in_layout(own, spreading, resident_bytes, saved, searched)

    def problem_with(given: Variants) -> tuple[Problem, MakeContext]:
        own = given[0].build(program) if given and isinstance(given[0], Spreading) else program
        return _problem(own, given, resident_bytes), own.job.placement.context

    if saved is None:
        search = functools.partial(in_best_layout, program, decide, searched)
        problem = _problem(program, (), resident_bytes)
        return remembered(search, problem, _search_identity(program), problem_with)
    saved.check_made_for(identity(program.job), "train_step")
    return decide(Spreading.from_stored(saved.document["choice"].get(Spreading.stored_as)))


def _search_identity(program: StepProgram) -> object:
    job = program.job
    in_parts = dataclasses.replace(program, parts=job.settings.microbatches or 1)
    places = [x.sharding for x in jax.tree.leaves((job.state, job.batch))], program.storage
    asked = job.settings, job.evaluates, sorted(job.movable), in_parts.held_bytes
    return identity(job), in_parts.share.graph.fingerprint, places, asked


def _problem(program: StepProgram, given: Variants, resident_bytes: int) -> Problem:
    evaluates = program.job.evaluates
    return Problem(
        caller="step.evaluate" if evaluates else "train_step",
        program=program,
        levers=LEVERS,
        variants=[kind for kind in VARIANTS if not (evaluates and kind.stage is Stage.FALLBACK)],
        given=given,
        may_recompute=program.job.settings.thresholds is not None,
        spans_processes=spans_processes(program.job.state),
        resident_bytes=resident_bytes,
    )


def _plan_in_layout(
    program: StepProgram,
    spreading: Spreading | None,
    resident_bytes: int,
    saved: PlanFile | None,
    searched: Sequence[Decision],
) -> Decision:
    settings = program.job.settings
    count = settings.microbatches or 1
    evaluates = program.job.evaluates
    given = tuple(filter(None, [spreading, Microbatches(count) if count > 1 else None]))
    problem = _problem(program, given, resident_bytes)
    if saved is not None:
        return reopened(saved, problem, identity(program.job))
    if (decision := from_nearby(problem, searched)) and _has_same_state(decision, program):
        return decision
    if settings.memory.max_memory_usage is not None or settings.microbatches is None:
        decision = _within_budget(problem, program)
        is_final = evaluates or decision.choice != problem.plain
        return decision if is_final else _no_more_than_plain(decision)
    if evaluates:
        return _by_thresholds(problem, None, is_first=True)
    return _no_more_than_plain(_by_thresholds(problem, settings.thresholds, is_first=not searched))


def _within_budget(problem: Problem, program: StepProgram) -> Decision:
    """Fit the budget. A last batch that does not divide needs a few more bytes than a full one, for
    its masks. If it does not fit, more microbatches make up for that, and change no result."""
    try:
        return fit_or_refuse(problem)
    except BudgetError:
        settings = program.job.settings
        if settings.microbatches and settings.takes_mean and program.feeding.orders:
            finer = dataclasses.replace(problem, given=(Microbatches(2 * settings.microbatches),))
            with contextlib.suppress(BudgetError):
                return fit_or_refuse(finer)
        # Padding shows in `state.params`, so it is used only if nothing else fits.
        padding = dataclasses.replace(program, job=program.job.with_same_loss(may_pad=True))
        if [*Sharding.alternatives(padding)] == [*Sharding.alternatives(program)]:
            raise
    return fit_or_refuse(dataclasses.replace(problem, program=padding))


def _has_same_state(decision: Decision, program: StepProgram) -> bool:
    """Whether `decision` keeps the state where `program` has it."""
    built = cast(StepProgram, decision.problem.program_for(decision.choice.variants))
    return jax.tree.leaves(built.stored_state) == jax.tree.leaves(program.stored_state)


def _by_thresholds(problem: Problem, thresholds: Thresholds | None, is_first: bool) -> Decision:
    """Decide without compiling. The program is still traced, so that any fault shows here."""
    compiler = Compiler(problem, skims_plain=bool(problem.for_speed()))
    if is_first:  # For another batch, the loss is known to work.
        compiler.checking_plain()

    def attempt() -> Decision:
        option = Option(Estimate(), ())
        variants = problem.in_order([*problem.given, *problem.for_speed()])
        profile = problem.program_for(variants).profile
        if thresholds is not None and profile.closure is None:
            search = UncheckedSearch(profile, problem.program.target, problem.levers)
            option = search.by_thresholds(thresholds)
        candidate = problem.candidate(option, variants)
        built(candidate.choice, compiler.lower)
        return Decision(candidate.choice, problem.overhead(candidate), None, problem, compiler)

    return despite_faults(attempt, problem.plain, problem.graph_for)


def _no_more_than_plain(decision: Decision) -> Decision:
    """Take the leanest of `decision`, its early updates and no recipe at all, by compiling each.
    Where nothing waits for the whole gradient, an update during the backward pass costs no time."""
    problem, compiler, (recipe, variants) = decision.problem, decision.compiler, decision.choice
    settings = cast(StepProgram, problem.program).job.settings
    # Buckets are exchanged while the backward pass goes on, and the user has asked for that.
    if settings.waits_for_norm or settings.bucket_bytes is not None:
        return decision

    def attempt() -> Decision:
        found = cast(list[EarlyUpdate], alternatives(problem, EarlyUpdate))
        early = [(*variants, x) for x in found if x.passes == 1 and x.suits(recipe)]
        ways = [decision, *(decision._replace(choice=Choice(recipe, each)) for each in early)]
        if recipe:
            bare = problem.candidate(Option(Estimate(), ()), variants)
            ways.append(decision._replace(choice=bare.choice, overhead=problem.overhead(bare)))
        if len(ways) == 1:
            return decision
        return min(ways, key=lambda way: compiler.measure(way.choice).peak)

    return despite_faults(attempt, problem.plain, problem.graph_for)


def saved_batch(saved: PlanFile, batch: Any) -> Any:
    """The shapes that the plan was made for, if `batch` is like them but smaller, or else None."""
    feed, shapes = Feed.of(batch), []
    for path, leaf in by_path(feed.batch, "batch").items():
        dtype, _, sizes = saved.document["made_for"].get(path, "[]").partition("[")
        shape = tuple(json.loads(f"[{sizes}"))
        is_alike = dtype == str(leaf.dtype) and len(shape) == leaf.ndim
        if not is_alike or any(map(operator.gt, leaf.shape, shape)):
            return None
        shapes.append(leaf.update(shape=shape))
    if shapes == jax.tree.leaves(feed.batch):
        return None
    return Feed(structure_of(feed.batch).unflatten(shapes), feed.arguments).as_given


def within_saved_budget(program: StepProgram, saved: PlanFile) -> StepProgram:
    """Give `program` the saved plan's budget, unless the step has a budget of its own."""
    if program.memory.max_memory_usage is not None:
        return program
    # A recipe that was timed against the plain program was chosen for its speed.
    is_lean = saved.choice(LEVERS, VARIANTS).recipe and not saved.document.get("plain_was_timed")
    budget = saved.document["budget_bytes"] or ("min" if is_lean else None)
    memory = dataclasses.replace(program.memory, max_memory_usage=budget)
    settings = dataclasses.replace(program.job.settings, memory=memory)
    job = program.job.with_same_loss(settings=settings)
    return dataclasses.replace(program, memory=memory, job=job)


def identity(job: Job) -> Identity:
    """What a saved plan must have been made for, besides the loss's operations."""
    feed = Feed.of(job.batch)
    shapes = types_by_path(job.state, "state") | types_by_path(feed.batch, "batch")
    shapes |= types_by_path(feed.arguments, "arguments")
    sizes = job.placement.mesh.shape if job.placement.further and job.placement.mesh else {}
    return shapes | {
        "microbatches": str(job.settings.microbatches or "auto"),
        "the hardware": job.target.kind,
        'the size of "data"': str(job.placement.devices * sizes.get(FACTOR, 1)),
    }
