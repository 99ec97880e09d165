"""Choosing a step's microbatches and recipe: by the budget if it has one, else by its strategy."""

import dataclasses
import math

import jax

from jaxckpt._planner import estimate
from jaxckpt._planner.fit import Fit, Problem, candidates, fit
from jaxckpt._planner.ladder import Candidate
from jaxckpt._planner.recipe import PLAIN, Choice
from jaxckpt._sizes import to_budget
from jaxckpt._step import microbatches
from jaxckpt._step.program import Program
from jaxckpt._strategies import GradientAccumulationStrategy, GradientCheckpointingStrategy
from jaxckpt._trees import spans_processes
from jaxckpt._update import wide

_SECONDS_PER_OPERATION = 1e-6  # What keeps ever smaller microbatches from being free.


def plan_step(program: Program) -> Fit:
    config, memory = program.config, program.config.memory
    automatic = config.microbatches == "auto"
    count = 1 if automatic else int(config.microbatches)
    strategy: estimate.Strategy = GradientCheckpointingStrategy.BALANCED
    if config.checkpointing is GradientCheckpointingStrategy.DISABLED:
        strategy = GradientCheckpointingStrategy.DISABLED
    elif config.accumulation is GradientAccumulationStrategy.CHECKPOINTING:
        strategy = GradientAccumulationStrategy.CHECKPOINTING
    problem = Problem(
        caller="train_step",
        profile=program.objective(count).profile,
        program=program.trace,
        target=program.target,
        may_recompute=estimate.recomputes(strategy, memory),
        may_reschedule=memory.enable_lifetime_optimization,
        spans_processes=spans_processes(program.state),
        held=0 if config.snapshots is None else _gradient_bytes(program),
        plain=Choice(count),
        is_step=True,
    )
    if memory.max_memory_usage is None and not automatic:
        option = PLAIN
        if problem.profile.closure is None:
            option = estimate.by_strategy(problem.profile, program.target, strategy, memory)
        return Fit(problem.candidate(option), None, problem.checker())
    if automatic:
        problem = dataclasses.replace(problem, more=lambda flops: _splits(program, problem, flops))
    return fit(problem, to_budget(memory.max_memory_usage or "device", "budget"))


def _gradient_bytes(program: Program) -> int:
    """One device's part of a combined gradient."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape)
        * wide(x.dtype).itemsize
        for x in jax.tree.leaves(program.state.params)
    )


def _splits(program: Program, whole: Problem, most_flops: int) -> list[Candidate]:
    """Candidates with several microbatches, costed against the plain step with one."""
    accumulator = _gradient_bytes(program)

    def seconds(problem: Problem) -> float:
        operations = 3 * len(problem.profile.costs) * _SECONDS_PER_OPERATION
        return problem.plain.microbatches * (problem.profile.gradient_seconds + operations)

    found = []
    for count in microbatches.counts_to_weigh(
        microbatches.count_rows(program.batch) // program.placement.devices
    ):
        profile = program.objective(count).profile
        problem = dataclasses.replace(whole, profile=profile, plain=Choice(count))
        summing = count * 3 * accumulator / program.target.bytes_per_second
        splitting = max(seconds(problem) - seconds(whole), 0) + summing
        share = seconds(problem) / seconds(whole)
        found += [
            Candidate(peak + accumulator, overhead * share + splitting / seconds(whole), choice)
            for peak, overhead, choice in candidates(problem, most_flops, None)
        ]
    return found
