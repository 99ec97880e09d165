"""Recipes chosen by the model alone, for when nothing may be compiled."""

import math

import jax

from jaxckpt._config import MemoryOptimizationConfig
from jaxckpt._graph.costs import Profile
from jaxckpt._planner.recipe import PLAIN, Option
from jaxckpt._planner.saves import Thresholds
from jaxckpt._planner.search import Context, Search
from jaxckpt._shardings import partitioned_devices
from jaxckpt._strategies import (
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    Strategy,
)
from jaxckpt._targets.target import Target

_NEARLY_LEAST = 1.05  # Less memory than this saves is not worth more time.


def recomputes(strategy: Strategy, memory: MemoryOptimizationConfig) -> bool:
    return memory.enable_gradient_checkpointing and (
        strategy is GradientCheckpointingStrategy.BALANCED
        or strategy is GradientAccumulationStrategy.CHECKPOINTING
    )


def by_strategy(
    profile: Profile, target: Target, strategy: Strategy, memory: MemoryOptimizationConfig
) -> Option:
    """What `strategy` recomputes, between the cuts that need the least memory."""
    if not recomputes(strategy, memory):
        return PLAIN
    thresholds = Thresholds(-1, math.inf)
    if strategy is GradientCheckpointingStrategy.BALANCED:
        size = int(memory.checkpoint_memory_threshold)
        thresholds = Thresholds(size, memory.checkpoint_compute_threshold)
    search = Search(target, thresholds, most_flops=3 * profile.flops)
    options = search.options(profile, Context(holds_gradients=False))
    return _fastest_within(options, _NEARLY_LEAST * options[0].peak)


def by_budget(profile: Profile, target: Target, budget: int) -> Option:
    """The fastest recipe that the model expects to fit `budget`, or else the leanest."""
    graph, options = profile.graph, _frontier(profile, target)
    given = [*graph.inputs, *graph.constants]
    fixed = sum(graph.sizes[value] * (2 if value in profile.active else 1) for value in given)
    return _fastest_within(options, max(budget - fixed, options[0].peak))


def by_overhead(profile: Profile, target: Target, overhead: float) -> Option:
    """The leanest recipe that costs about `overhead` at most."""
    limit = 1.05 * overhead * profile.gradient_seconds
    return next(option for option in _frontier(profile, target) if option.seconds <= limit)


def _frontier(profile: Profile, target: Target) -> list[Option]:
    devices = partitioned_devices(jax.sharding.get_abstract_mesh())
    search = Search(target, most_flops=2 * profile.flops, devices=devices)
    return search.options(profile, Context(holds_gradients=False))


def _fastest_within(options: list[Option], peak: float) -> Option:
    return next(option for option in reversed(options) if option.peak <= peak)
