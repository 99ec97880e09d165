"""From a combined gradient to the next state and the metrics."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt._accumulate import accumulate_states
from jaxckpt._config import Config
from jaxckpt._loss import Loss
from jaxckpt._step.objective import with_changes
from jaxckpt._step.state import TrainState
from jaxckpt._update import as_given, clip, either, global_norm, in_dtypes_of, times

Metrics = dict[str, Any]
GRADIENT = "_gradient"  # Among the compiled program's metrics when snapshots are recorded.


def update(
    optimizer: optax.GradientTransformationExtraArgs,
    config: Config,
    state: TrainState,
    grads: Any,
    loss: Loss,
) -> tuple[TrainState, Metrics]:
    scale = state.loss_scale
    if scale is not None:
        grads = jax.tree.map(lambda g: times(g, 1 / scale.scale), grads)
    norm = global_norm(grads)
    applied = norm.finite & (loss.weight > 0)
    extra = {"value": loss.value}
    if accumulate_states(state.opt_state):
        extra["weight"] = loss.weight
    leaves = jax.tree.leaves(state.model_state)
    old = state.params, state.opt_state, {at: leaves[at] for at in loss.model_state}

    def apply() -> Any:
        clipped = as_given(clip(grads, norm, config.clip_norm), state.params)
        updates, opt_state = optimizer.update(clipped, state.opt_state, state.params, **extra)
        params = optax.apply_updates(state.params, updates)
        return in_dtypes_of(old, (params, opt_state, loss.model_state))

    # Choosing leaf by leaf instead would make the compiler copy the optimizer's state.
    params, opt_state, changed = either(applied, apply, lambda: old)
    new = state.replace(
        key=None if state.key is None else jax.random.split(state.key)[0],
        params=params,
        opt_state=opt_state,
        model_state=with_changes(state.model_state, changed),
        step=state.step + applied.astype(jnp.int32),
    )
    metrics = {"loss": loss.value, "grad_norm": norm.value, "skipped": ~applied}
    if scale is not None:
        new = new.replace(loss_scale=scale.after(applied, norm.finite))
        metrics["loss_scale"] = jnp.copy(scale.scale)
    if config.snapshots is not None:
        metrics[GRADIENT] = grads
    return new, metrics | dict(loss.metrics or {})
