"""From a combined gradient to the next state and the metrics."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt._accumulate import ROWS, AccumulateState, accumulate_states
from jaxckpt._common import error_text
from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._errors import ConfigError
from jaxckpt._loss import Loss
from jaxckpt._settings import StepSettings
from jaxckpt._step.objective import with_changes
from jaxckpt._step.state import TrainState
from jaxckpt._update import as_given, clip, either, global_norm, in_dtypes_of, times

Metrics = dict[str, Any]
# Among the compiled program's metrics, for the recorder of snapshots.
GRADIENT, UPDATES = "_gradient", "_updates"


def update(
    optimizer: optax.GradientTransformationExtraArgs,
    settings: StepSettings,
    state: TrainState,
    grads: Any,
    loss: Loss,
    *,
    weighted: bool,
    streamed: bool,
) -> tuple[TrainState, Metrics]:
    """`weighted` says whether the loss gave its weight, which is otherwise its row count.
    `streamed` says that the optimizer's state comes from the host, and goes back leaf by leaf."""
    scale = state.loss_scale
    if scale is not None:
        grads = jax.tree.map(lambda g: times(g, 1 / scale.scale), grads)
    norm = global_norm(grads)
    usable = norm.finite & (jnp.asarray(loss.weight) > 0)
    leaves = jax.tree.leaves(state.model_state)
    old = state.params, state.opt_state, {at: leaves[at] for at in loss.model_state}

    def apply(grads: Any, **extra: Any) -> Any:
        given = (
            as_given(clip(grads, norm, settings.clip_norm), state.params),
            state.opt_state,
            state.params,
        )
        run = functools.partial(_run_optimizer, optimizer)
        if jax.sharding.get_abstract_mesh().explicit_axes:
            # Optimizers are not written for shardings in types, and their state must keep its own.
            specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, old[:2])
            run = jax.sharding.auto_axes(
                run, out_sharding=specs, axes=jax.sharding.get_abstract_mesh().explicit_axes
            )
        updates, opt_state = run(given, extra | {"value": loss.value})
        params = optax.apply_updates(state.params, updates)
        return in_dtypes_of(old, (params, opt_state, loss.model_state))

    window = _window(state, settings)
    if window is None and streamed:  # A conditional would need all of it on the device at once.
        pick = functools.partial(jnp.where, usable)
        params, opt_state, changed = jax.tree.map(pick, apply(grads), old)
        applied, skipped = usable, ~usable
    elif window is None:
        # Choosing leaf by leaf instead would make the compiler copy the optimizer's state.
        params, opt_state, changed = either(usable, lambda: apply(grads), lambda: old)
        applied, skipped = usable, ~usable
    else:  # It decides itself when to update and what to skip, and expects its own loss scale.
        scaled = jax.tree.map(
            lambda g: times(g.astype(sum_dtype(g.dtype)), window.loss_scale), grads
        )
        params, opt_state, _ = apply(scaled, **{"weight" if weighted else ROWS: loss.weight})
        changed = either(usable, lambda: loss.model_state, lambda: old[2])
        (after,) = accumulate_states(opt_state)
        applied, skipped = after.emitted, after.skipped > window.skipped
    new = state.replace(
        key=None if state.key is None else jax.random.split(state.key)[0],
        params=params,
        opt_state=opt_state,
        model_state=with_changes(state.model_state, changed),
        step=state.step + applied.astype(jnp.int32),
    )
    metrics = {"loss": loss.value, "grad_norm": norm.value, "skipped": skipped}
    if scale is not None:
        new = new.replace(loss_scale=scale.after(applied, norm.finite))
        metrics["loss_scale"] = jnp.copy(scale.scale)
    if settings.returns_gradient:
        metrics |= {GRADIENT: grads, UPDATES: jnp.copy(new.step)}
    return new, metrics | dict(loss.metrics or {})


def _window(state: TrainState, settings: StepSettings) -> AccumulateState | None:
    """The state of the `accumulate` in the optimizer, if there is one."""
    found = accumulate_states(state.opt_state)
    clashes = {
        "a second accumulate": len(found) > 1,
        "clip_norm": settings.clip_norm is not None,
        'accumulation="standard"': not settings.takes_mean,
        "float16 loss scaling": state.loss_scale is not None,
        "snapshots": settings.returns_gradient,
    }
    if found and (clash := next((name for name, on in clashes.items() if on), None)):
        raise ConfigError(
            f"train_step: an optimizer that holds jaxckpt.accumulate cannot be combined with "
            f"{clash}, which would act on each microstep. Give the setting to accumulate, or use "
            "the step's own microbatches= in its place."
        )
    return found[0] if found else None


def _run_optimizer(optimizer: Any, given: tuple[Any, ...], extra: dict[str, Any]) -> Any:
    try:
        return optimizer.update(*given, **extra)
    except TypeError as error:
        if error_text.refuses_keyword(error, "value"):  # Some claim to take any, and don't.
            return optimizer.update(*given, **{k: v for k, v in extra.items() if k != "value"})
        if error_text.lacks_a_keyword(error):
            raise ConfigError(
                f"train_step: the optimizer needs more than the gradient and the loss ({error}). "
                "Use jaxckpt.plan in a step of your own."
            ) from error
        raise
