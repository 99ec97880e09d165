"""Checking that a state and a batch can be run, with an error that says how to mend them."""

from typing import Any

import jax

from jaxckpt._common.trees import by_path
from jaxckpt._errors import ConfigError, JaxckptError, UsedUpError
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.state import TrainState


def check_runnable(state: TrainState, batch: Any, donates: bool = False) -> None:
    check_usable(state)
    donated = set(map(id, jax.tree.leaves(state))) if donates else ()
    for path, leaf in by_path(Feed.of(batch).arguments, "the argument ").items():
        if isinstance(leaf, jax.Array) and id(leaf) in donated:
            raise ConfigError(
                f"train_step: {path} is an array of the state, which this step uses up. Give a "
                "copy, made with jax.tree.map(jnp.copy, ...)."
            ) from None
    for path, leaf in (by_path(state, "state") | by_path(batch, "batch")).items():
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise ConfigError(
                f"train_step: {path} is only a shape. Give the step arrays, or give the shapes to "
                "step.plan."
            ) from None
        if is_deleted(leaf):
            raise JaxckptError(f"train_step: {path} has been deleted. Load it again.") from None


def check_state(state: Any) -> None:
    if not isinstance(state, TrainState):
        library = "flax " if type(state).__module__.startswith("flax") else ""
        raise ConfigError(
            f"train_step: the state is a {library}{type(state).__name__}. Make it with "
            "step.init, or keep your own state and step, and use jaxckpt.plan on the loss."
        )


def check_usable(state: TrainState) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        raise JaxckptError(
            "train_step: the step is compiled already, and cannot be put under jit, scan or "
            "vmap. Call it directly, or use jaxckpt.plan in a step of your own."
        ) from None
    check_not_donated(state)


def is_deleted(leaf: Any) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and leaf.is_deleted()


def is_used_up(state: TrainState | None) -> bool:
    return any(map(is_deleted, jax.tree.leaves(state)))


def check_not_donated(state: TrainState) -> None:
    for path, leaf in by_path(state, "state").items():
        if is_deleted(leaf):
            raise UsedUpError(
                f"train_step: {path} was donated to an earlier step, and is gone. Use the state "
                "that the step returned, which after Ctrl-C is step.latest, or turn donation off "
                "with memory=MemoryOptimizationConfig(enable_in_place_operations=False)."
            ) from None
