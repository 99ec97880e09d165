"""Choosing a step's microbatches and recipe: by the budget if it has one, else by its strategy."""

import dataclasses
import functools
from typing import Any

import jax

from jaxckpt._dtypes import wide
from jaxckpt._plan import fit_or_refuse
from jaxckpt._planner import estimate, saved
from jaxckpt._planner.blame import built, despite_faults
from jaxckpt._planner.check import Checker, Subject
from jaxckpt._planner.fit import Fit, Problem, candidates
from jaxckpt._planner.ladder import Candidate
from jaxckpt._planner.recipe import PLAIN, Choice
from jaxckpt._shardings import device_bytes, partitioned_devices, spans_processes
from jaxckpt._step import microbatches
from jaxckpt._step.placement import row_shards
from jaxckpt._step.program import Program
from jaxckpt._strategies import (
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    Strategy,
)
from jaxckpt._trees import types_by_path

_SECONDS_PER_OPERATION = 1e-6  # What keeps ever smaller microbatches from being free.


def plan_step(program: Program, resident: int, document: dict[str, Any] | None) -> Fit:
    """`resident` bytes of the state are on the device already. `document` is a saved plan."""
    config, memory = program.config, program.config.memory
    automatic = config.microbatches == "auto"
    count = 1 if automatic else int(config.microbatches)
    strategy: Strategy = GradientCheckpointingStrategy.BALANCED
    if config.checkpointing is GradientCheckpointingStrategy.DISABLED:
        strategy = GradientCheckpointingStrategy.DISABLED
    elif config.accumulation is GradientAccumulationStrategy.CHECKPOINTING:
        strategy = GradientAccumulationStrategy.CHECKPOINTING
    profile, states = program.objective(count).profile, 2 - memory.enable_in_place_operations
    subject = Subject(
        program.trace,
        program.target,
        profile.graph.fingerprint,
        fixed=states * device_bytes(program.state) + device_bytes(program.batch),
        plain=Choice(count),
        held=0 if config.snapshots is None else _gradient_bytes(program),
    )
    problem = Problem(
        caller="train_step",
        profile=profile,
        subject=subject,
        may_recompute=estimate.recomputes(strategy, memory),
        may_reschedule=memory.enable_lifetime_optimization,
        spans_processes=spans_processes(program.state),
        devices=partitioned_devices(program.placement.mesh) // program.placement.devices,
        resident=resident,
        is_step=True,
        optimizer_bytes=device_bytes(
            [x for x in jax.tree.leaves(program.state.opt_state) if x.shape]
        ),
        profile_for=lambda count: program.objective(count).profile,
    )
    if automatic:
        problem = dataclasses.replace(problem, more=lambda flops: _splits(program, problem, flops))
    if document is not None:
        return saved.confirm(document, problem, memory.max_memory_usage)
    if memory.max_memory_usage is not None or automatic:
        return fit_or_refuse(problem, memory)
    checker = Checker(subject)

    def by_strategy() -> Fit:
        option = PLAIN
        if profile.closure is None:
            option = estimate.by_strategy(profile, program.target, strategy, memory)
        candidate = problem.candidate(option)
        built(candidate.choice, checker.lower)
        return Fit(candidate, None, checker, problem)

    return despite_faults(by_strategy, problem.graph_for)


def as_saved_for(program: Program, document: dict[str, Any]) -> tuple[Program, dict[str, Any]]:
    """The program whose graph a saved plan indexes, and the plan, migrated to it."""
    saved.check_identity(document, identity(program, None), "train_step")
    count = saved.saved_choice(document).microbatches
    with_heads = functools.cache(lambda heads: dataclasses.replace(program, heads=heads))
    document, heads = saved.migrated(
        document, lambda heads: identity(with_heads(heads), count)["program"]
    )
    saved.check_identity(document, identity(with_heads(heads), count), "train_step")
    return with_heads(heads), document


def identity(program: Program, count: int | None) -> saved.Identity:
    """What a saved plan must have been made for. Its loss is traced only if `count` is given."""
    shapes = types_by_path(program.state, "state") | types_by_path(program.batch, "batch")
    shapes["microbatches"] = str(program.config.microbatches)
    shapes["the hardware"] = program.target.kind
    shapes['the size of "data"'] = str(program.placement.devices)
    if count is None:
        return shapes
    return shapes | {"program": program.objective(count).profile.graph.fingerprint}


def _gradient_bytes(program: Program) -> int:
    """One device's part of a combined gradient."""
    return device_bytes(jax.tree.map(lambda x: x.update(dtype=wide(x.dtype)), program.state.params))


def _splits(program: Program, whole: Problem, most_flops: int) -> list[Candidate]:
    """Candidates with several microbatches, costed against the plain step with one."""
    accumulator = _gradient_bytes(program)

    def seconds(problem: Problem) -> float:
        operations = 3 * len(problem.profile.costs) * _SECONDS_PER_OPERATION
        return problem.subject.plain.microbatches * (problem.profile.gradient_seconds + operations)

    found = []
    for count in microbatches.counts_to_weigh(
        microbatches.count_rows(program.batch)
        // max(map(row_shards, jax.tree.leaves(program.batch)))
    ):
        profile = program.objective(count).profile
        subject = dataclasses.replace(whole.subject, plain=Choice(count))
        problem = dataclasses.replace(whole, profile=profile, subject=subject)
        summing = count * 3 * accumulator / program.target.hardware.bytes_per_second
        splitting = max(seconds(problem) - seconds(whole), 0) + summing
        share = seconds(problem) / seconds(whole)
        found += [
            Candidate(peak + accumulator, overhead * share + splitting / seconds(whole), choice)
            for peak, overhead, choice in candidates(problem, most_flops, None)
        ]
    return found
