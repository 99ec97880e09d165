"""Recomputation with no compilation: `policy` and `remat`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax

from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.sizes import to_budget
from jaxckpt._config import MemoryOptimizationConfig, memory_settings
from jaxckpt._errors import ConfigError
from jaxckpt._graph.faults import Faults
from jaxckpt._levers import LEVERS
from jaxckpt._rewrites.trace import Trace, trace
from jaxckpt._search.blame import BrokenChoice, built, despite_faults
from jaxckpt._search.lever import Recipe
from jaxckpt._search.model.costs import Profiler
from jaxckpt._search.run_recipe import run_recipe, run_traced
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._search.variant import Choice
from jaxckpt._settings import thresholds_of
from jaxckpt._strategies import (
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    Strategy,
    to_member,
)
from jaxckpt._targets.target import find_target

P = ParamSpec("P")
R = TypeVar("R")


def _to_strategy(strategy: object) -> Strategy:
    kinds: Any = (GradientCheckpointingStrategy, GradientAccumulationStrategy)
    return to_member(strategy, "strategy", *kinds)


def policy(strategy: Strategy | str) -> Callable[..., bool]:
    """The `jax.checkpoint` policy of a strategy, for checkpoints that you place yourself.

    `BALANCED` saves the results of matmuls and convolutions, `CHECKPOINTING` saves nothing, and the
    others save everything. One checkpoint around a whole loss saves no memory: see `remat`.

    Args:
        strategy: A member of either strategy enum, or its name.

    Returns:
        A function to give `jax.checkpoint` as its `policy`.

    Raises:
        ConfigError: There is no such strategy.

    Examples:
        >>> block = jax.checkpoint(lambda w, x: jnp.tanh(x @ w), policy=jaxckpt.policy("balanced"))
        >>> block(jnp.eye(2), jnp.zeros(2))
        Array([0., 0.], dtype=float32)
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

    Returns:
        A function with the same arguments, results and gradients.

    Raises:
        ConfigError: `fun` is not a function, or a setting cannot be used.
        JaxckptError: When the result is called, if `fun` does not work under `jax.jit`.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.tanh(x @ w).mean()
        >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
        >>> lean = jaxckpt.remat(loss, "checkpointing")
        >>> grad_fn = jax.jit(jax.grad(lean), compiler_options=jaxckpt.compiler_options())
        >>> bool(jnp.allclose(grad_fn(w, x), jax.grad(loss)(w, x), rtol=1e-4))
        True
    """
    if not callable(fun):
        raise ConfigError(
            f"remat: the first argument must be a function, not {fun!r}. As a decorator with a "
            "strategy, write @functools.partial(jaxckpt.remat, strategy=...)."
        )
    member, settings = _to_strategy(strategy), memory_settings(memory)
    if (thresholds := thresholds_of(member, settings)) is None:
        return fun

    def choose(search: UncheckedSearch) -> Recipe:
        if settings.max_memory_usage is None:
            return search.by_thresholds(thresholds).recipe
        budget = to_budget(settings.max_memory_usage, "max_memory_usage")
        if budget == "device":
            budget = find_target().memory_limit()
        return search.by_budget(0 if budget == "min" else budget).recipe

    faults = Faults("remat")

    def traced(args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
        # `fun` may be any part of a loss, so nothing is known of its cotangents.
        return replace(trace(fun, args, kwargs, settings, "remat"), faults=faults, is_loss=False)

    return rewritten(fun, traced, choose, {})


def rewritten(
    fun: Callable[P, R],
    trace_call: Callable[[Sequence[Any], dict[str, Any]], Trace],
    choose: Callable[[UncheckedSearch], Recipe],
    known: dict[str, Recipe | None],
) -> Callable[P, R]:
    """Wrap `fun` to run by a recipe. `known` has those by fingerprint, and `choose` adds more."""

    # The function is traced on every call, so that it sees what it closes over as it is now.
    @functools.wraps(fun, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        traced = trace_call(args, kwargs)
        if (fingerprint := traced.graph.fingerprint) not in known:
            known[fingerprint] = _new_recipe(traced, choose)
        if (recipe := known[fingerprint]) is None:
            return fun(*args, **kwargs)
        return run_traced(traced, recipe, traced.arrays, forgiving=True)

    return wrapped


def _new_recipe(traced: Trace, choose: Callable[[UncheckedSearch], Recipe]) -> Recipe | None:
    """A recipe whose gradient JAX can trace, or None if the graph cannot be run again at all."""
    graph, target = traced.graph, find_target()
    tracers = (v for v, x in graph.constants.items() if isinstance(x, jax.core.Tracer))
    profile = Profiler(target).profile(graph, {*graph.inputs, *tracers}, set(graph.outputs))
    if profile.closure is not None:
        return None

    def trace_gradient(choice: Choice) -> None:
        def both_passes(*arrays: Any) -> Any:
            run = functools.partial(run_recipe, graph, choice.recipe)
            outputs, pull_back = jax.vjp(lambda *xs: list(filter(is_inexact, run(xs))), *arrays)
            return pull_back(outputs)

        jax.eval_shape(both_passes, *traced.arrays)

    def attempt() -> Recipe:
        choice = Choice(recipe=choose(UncheckedSearch(profile, target, LEVERS)))
        try:
            if choice.recipe:
                built(choice, trace_gradient)
        except BrokenChoice as broken:
            # If the plain gradient fails too, stay silent: the caller may never take it.
            if not broken.fails(Choice()):
                raise
        return choice.recipe

    return despite_faults(attempt, Choice(), lambda _: graph)
