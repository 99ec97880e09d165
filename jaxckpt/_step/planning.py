"""Choosing a step's microbatches and recipe: by the budget if it has one, else by its strategy."""

import dataclasses

import jax

from jaxckpt._planner import estimate
from jaxckpt._planner.fit import Fit, Problem, candidates, fit
from jaxckpt._planner.ladder import Candidate
from jaxckpt._planner.recipe import Choice
from jaxckpt._sizes import to_budget
from jaxckpt._step import microbatches
from jaxckpt._step.program import Program
from jaxckpt._strategies import GradientAccumulationStrategy, GradientCheckpointingStrategy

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
        plain=Choice(count),
        is_step=True,
    )
    if memory.max_memory_usage is None and not automatic:
        option = estimate.by_strategy(problem.profile, program.target, strategy, memory)
        return Fit(problem.candidate(option), None, problem.checker())
    if automatic:
        problem = dataclasses.replace(problem, more=lambda flops: _splits(program, problem, flops))
    return fit(problem, to_budget(memory.max_memory_usage or "device", "budget"))


def _splits(program: Program, whole: Problem, most_flops: int) -> list[Candidate]:
    """Candidates with several microbatches, costed against the plain step with one."""
    accumulator = sum(4 * leaf.size for leaf in jax.tree.leaves(program.state.params))

    def seconds(problem: Problem) -> float:
        operations = 3 * len(problem.profile.costs) * _SECONDS_PER_OPERATION
        return problem.plain.microbatches * (problem.profile.gradient_seconds + operations)

    found = []
    for count in microbatches.counts_to_weigh(microbatches.count_rows(program.batch)):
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
