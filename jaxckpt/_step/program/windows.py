"""An optimizer that holds `jaxckpt.accumulate`, which then decides when a step updates."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt._accumulate import AccumulateState, accumulate_states
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import by_path
from jaxckpt._compact.packing import is_compact
from jaxckpt._errors import ConfigError
from jaxckpt._rewrites.precision.patterns import overwritten
from jaxckpt._settings import StepSettings
from jaxckpt._step.state import TrainState


def window_in(state: TrainState, settings: StepSettings) -> AccumulateState | None:
    """The state of the `accumulate` in the optimizer, if there is one."""
    found = accumulate_states(state.opt_state)
    clashes = {
        "a second accumulate": len(found) > 1,
        "clip_norm": settings.clip_norm is not None,
        'accumulation="standard"': not settings.takes_mean,
        "float16 loss scaling": state.loss_scale is not None,
        "skip_nonfinite=False": not settings.skips_nonfinite,
        "snapshots": settings.returns_gradient,
    }
    if found and (clash := next((name for name, on in clashes.items() if on), None)):
        raise ConfigError(
            f"train_step: an optimizer that holds jaxckpt.accumulate cannot be combined with "
            f"{clash}, which would act on each microstep. Give the setting to accumulate, or use "
            "the step's own microbatches= in its place."
        )
    if found and overwritten(found[0].accumulator):
        raise ConfigError(
            "train_step: jaxckpt.accumulate would average and clip the scales and histories of "
            "float8. Use the step's own microbatches= in its place."
        )
    return found[0] if found else None


def without_loss_scale(opt_state: Any) -> Any:
    """`opt_state` with a loss scale of 1 in its `accumulate`, since the step scales no loss."""

    def unscaled(x: Any) -> Any:
        return x._replace(loss_scale=jnp.ones_like(x.loss_scale)) if _is_window(x) else x

    return jax.tree.map(unscaled, opt_state, is_leaf=_is_window)


def outside_window(opt_state: Any) -> list[Any]:
    """The leaves of `opt_state` that are not those of its `accumulate`, or scales of those."""
    opt_state = opt_state.inner_state if is_compact(opt_state) else opt_state
    return [x for x in jax.tree.leaves(opt_state, is_leaf=_is_window) if not _is_window(x)]


def guards_everything(state: TrainState, frozen: Collection[int]) -> bool:
    """Whether `accumulate` stands between a bad gradient and every trained weight and moment."""
    if any(map(is_inexact, outside_window(_without_hyperparameters(state.opt_state)))):
        return False
    nodes = jax.tree.leaves(state.opt_state, is_leaf=lambda x: _is_window(x) or _is_masked(x))
    if any(map(_is_window, nodes)):
        return True
    summed = by_path(accumulate_states(state.opt_state)[0].accumulator, "")
    return all(at in frozen or path in summed for at, path in enumerate(by_path(state.params, "")))


def _without_hyperparameters(opt_state: Any) -> Any:
    """`opt_state` without the values that `optax.inject_hyperparams` only keeps."""

    def injects(node: Any) -> bool:
        return isinstance(node, optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState)

    return jax.tree.map(
        lambda x: x._replace(hyperparams={}) if injects(x) else x, opt_state, is_leaf=injects
    )


def _is_window(node: Any) -> bool:
    return isinstance(node, AccumulateState)


def _is_masked(node: Any) -> bool:
    """Whether `node` is the state of a transformation that gets only some of the weights."""
    return isinstance(node, optax.MaskedState)
