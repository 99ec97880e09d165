"""Recomputation with no compilation: `policy` and `remat`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax

from jaxckpt._config import MemoryOptimizationConfig, memory_settings
from jaxckpt._errors import ConfigError
from jaxckpt._graph.costs import Profile, Profiler
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.faults import Faults
from jaxckpt._graph.trace import Trace, trace
from jaxckpt._planner import estimate, rewrite
from jaxckpt._planner.blame import BrokenChoice, built, despite_faults
from jaxckpt._planner.recipe import Choice, Recipe
from jaxckpt._sizes import to_budget
from jaxckpt._strategies import (
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    Strategy,
    to_member,
)
from jaxckpt._targets.target import Target, find_target

P = ParamSpec("P")
R = TypeVar("R")


def _to_strategy(strategy: object) -> Strategy:
    kinds: Any = (GradientCheckpointingStrategy, GradientAccumulationStrategy)
    return to_member(strategy, "strategy", *kinds)


def policy(strategy: Strategy | str) -> Callable[..., bool]:
    """The `jax.checkpoint` policy of a strategy, for checkpoints that you place yourself.

    `BALANCED` saves the results of matmuls and convolutions, `CHECKPOINTING` saves nothing, and the
    others save everything. One checkpoint around a whole loss saves no memory: see `remat`.
    """
    member = _to_strategy(strategy)
    if member is GradientCheckpointingStrategy.BALANCED:
        return jax.checkpoint_policies.dots_saveable
    if member is GradientAccumulationStrategy.CHECKPOINTING:
        return jax.checkpoint_policies.nothing_saveable
    return jax.checkpoint_policies.everything_saveable


def remat(
    fun: Callable[P, R],
    strategy: Strategy | str = GradientCheckpointingStrategy.BALANCED,
    *,
    memory: MemoryOptimizationConfig | None = None,
) -> Callable[P, R]:
    """`fun`, cut into segments that the backward pass recomputes.

    Args:
        fun: A jittable function. Arguments and results that are not arrays stay static.
        strategy: `"balanced"` recomputes what is cheap and large, `"checkpointing"` all that lies
            between the cuts, and the other strategies nothing.
        memory: The thresholds of `"balanced"`, or a budget in their place. Nothing is compiled, so
            a budget is met by estimate only: `plan` confirms one.
    """
    if not callable(fun):
        raise ConfigError(
            f"remat: the first argument must be a function, not {fun!r}. As a decorator with a "
            "strategy, write @functools.partial(jaxckpt.remat, strategy=...)."
        )
    member, settings = _to_strategy(strategy), memory_settings(memory)
    if not estimate.recomputes(member, settings):
        return fun

    def choose(profile: Profile, target: Target) -> Recipe:
        if settings.max_memory_usage is None:
            return estimate.by_strategy(profile, target, member, settings).recipe
        budget = to_budget(settings.max_memory_usage, "max_memory_usage")
        limit = target.memory_limit() if budget == "device" else 0 if budget == "min" else budget
        return estimate.by_budget(profile, target, limit).recipe

    faults = Faults("remat")

    def traced(args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
        # It may be any part of a loss, so nothing is known of its cotangents.
        return replace(trace(fun, args, kwargs, settings, "remat"), faults=faults, is_loss=False)

    return rewritten(fun, traced, choose, {})


def rewritten(
    fun: Callable[P, R],
    trace_call: Callable[[Sequence[Any], dict[str, Any]], Trace],
    choose: Callable[[Profile, Target], Recipe],
    known: dict[str, Recipe | None],
) -> Callable[P, R]:
    """`fun`, run by the recipe `known` for its graph's fingerprint, or else by `choose`'s."""

    # The function is traced on every call, so that it sees what it closes over as it is now.
    @functools.wraps(fun, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        traced = trace_call(args, kwargs)
        if (fingerprint := traced.graph.fingerprint) not in known:
            known[fingerprint] = _new_recipe(traced, choose)
        if (recipe := known[fingerprint]) is None:
            return fun(*args, **kwargs)
        return rewrite.run(traced, recipe, traced.arrays, forgiving=True)

    return wrapped


def _new_recipe(traced: Trace, choose: Callable[[Profile, Target], Recipe]) -> Recipe | None:
    """One whose gradient JAX can trace, or None if the graph cannot be run again at all."""
    graph, target = traced.graph, find_target()
    tracers = (v for v, x in graph.constants.items() if isinstance(x, jax.core.Tracer))
    profile = Profiler(target).profile(graph, {*graph.inputs, *tracers}, set(graph.outputs))
    if profile.closure is not None:
        return None

    def trace_gradient(choice: Choice) -> None:
        def both_passes(*arrays: Any) -> Any:
            run = functools.partial(rewrite.interpret, graph, choice.recipe)
            outputs, pull_back = jax.vjp(lambda *xs: list(filter(is_inexact, run(xs))), *arrays)
            return pull_back(outputs)

        jax.eval_shape(both_passes, *traced.arrays)

    def attempt() -> Recipe:
        choice = Choice(recipe=choose(profile, target))
        try:
            if choice.recipe:
                built(choice, trace_gradient)
        except BrokenChoice as broken:
            # JAX may be unable to take this gradient at all, and nobody has asked for it yet.
            if not broken.fails(Choice()):
                raise
        return choice.recipe

    return despite_faults(attempt, lambda _: graph)
