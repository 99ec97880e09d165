"""From a combined gradient to the next state and the metrics."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax

from jaxckpt._accumulate import ROWS, AccumulateState, accumulate_states
from jaxckpt._common import error_text
from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import device_bytes
from jaxckpt._errors import ConfigError
from jaxckpt._ir.equations import equations_of, runs_once
from jaxckpt._loss import Loss
from jaxckpt._settings import StepSettings
from jaxckpt._step.frozen import Frozen
from jaxckpt._step.metrics import Metrics
from jaxckpt._step.objective import with_changes
from jaxckpt._step.precision import overwritten
from jaxckpt._step.state import TrainState
from jaxckpt._update import (
    Norm,
    as_given,
    clip,
    either,
    global_norm,
    in_dtypes_of,
    mean_of,
    norm_at_one_look,
    plain_norm,
    times,
)

# Among the compiled program's metrics, for the recorder of snapshots.
GRADIENT, UPDATES = "jaxckpt.gradient", "jaxckpt.updates"
_MANY_LEAVES, _FEW_BYTES = 16, 2**19


@dataclasses.dataclass(frozen=True)
class Update:
    optimizer: optax.GradientTransformationExtraArgs
    settings: StepSettings
    frozen: Frozen
    weighted: bool  # The loss gave its weight, which is otherwise its row count.
    averages: bool  # The gradient comes as a weighted sum, and the optimizer wants the mean.
    # No `cond` takes all leaves: they are streamed, made one by one, or need not wait for the norm.
    leaf_by_leaf: bool
    # Its operations are run one by one among others, so all must see the same kind of mesh.
    is_taken_apart: bool
    may_run_in_vain: bool  # The optimizer, on a gradient that is then skipped.

    def __call__(
        self, state: TrainState, grads: list[Any], loss: Loss
    ) -> tuple[TrainState, Metrics]:
        settings, scale = self.settings, state.loss_scale

        def finish(grads: list[Any]) -> list[Any]:
            """Each reader does this itself. Made ahead of a `cond`, the result would be a copy."""
            grads = [grad.conj() for grad in grads] if settings.conjugates else grads
            grads = mean_of(grads, jnp.asarray(loss.weight)) if self.averages else grads
            return grads if scale is None else [times(grad, 1 / scale.scale) for grad in grads]

        def but_maxima(changed: list[Any]) -> list[Any]:
            maxima = self.frozen.maxima(grads)
            return [grads[at] if at in maxima else x for at, x in enumerate(changed)]

        leaves = jax.tree.leaves(state.model_state)
        old = (
            self._changing(state.params),
            state.opt_state,
            {at: leaves[at] for at in loss.model_state},
        )
        is_small = _has_many_small_leaves(old)
        counted, others = self.frozen.by_share(grads)
        norm = self._norm(counted, finish, is_small)
        finite = norm.finite
        if others:
            finite &= self._norm(others, finish, is_small).finite
        usable = (finite if settings.skips_nonfinite else True) & (jnp.asarray(loss.weight) > 0)

        def apply(grads: list[Any], **extra: Any) -> Any:
            clipped = but_maxima(cast(list[Any], clip(grads, norm, settings.clip_norm)))
            clipped = as_given(clipped, self.frozen.trained(state.params))
            params, opt_state = self._optimize(state, clipped, extra | {"value": loss.value})
            return in_dtypes_of(old, (self._changing(params), opt_state, loss.model_state))

        window, applied, skipped = _window(state, settings), usable, ~usable
        if window is not None:  # It decides itself when to update, and expects its own loss scale.
            scaled = [
                times(grad.astype(sum_dtype(grad.dtype)), window.loss_scale)
                for grad in finish(grads)
            ]
            params, opt_state, _ = apply(
                scaled, **{"weight" if self.weighted else ROWS: loss.weight}
            )
            changed = either(usable, lambda: loss.model_state, lambda: old[2])
            (after,) = accumulate_states(opt_state)
            applied, skipped = after.emitted, after.skipped > window.skipped
        elif not (settings.skips_nonfinite or self.weighted):
            params, opt_state, changed = apply(finish(grads))
        elif self.leaf_by_leaf or (self.may_run_in_vain and is_small):
            pick = functools.partial(jnp.where, usable)
            params, opt_state, changed = jax.tree.map(pick, apply(finish(grads)), old)
        else:  # Choosing leaf by leaf would make the compiler copy the optimizer's state.
            params, opt_state, changed = either(usable, lambda: apply(finish(grads)), lambda: old)
        new = state.replace(
            key=None if state.key is None else jax.random.split(state.key)[0],
            params=with_changes(state.params, params),
            opt_state=opt_state,
            model_state=with_changes(state.model_state, changed),
            step=state.step + applied.astype(jnp.int32),
        )
        metrics = {"loss": loss.value, "grad_norm": norm.value, "skipped": skipped}
        if scale is not None:
            new = new.replace(loss_scale=scale.after(applied, finite))
            metrics["loss_scale"] = jnp.copy(scale.scale)
        if settings.returns_gradient:
            metrics |= {GRADIENT: but_maxima(finish(grads)), UPDATES: jnp.copy(new.step)}
        return new, metrics | dict(loss.metrics or {})

    def _norm(
        self, grads: list[Any], finish: Callable[[list[Any]], list[Any]], is_small: bool
    ) -> Norm:
        if not self.settings.waits_for_norm:
            return plain_norm(finish(grads))
        if self.leaf_by_leaf:
            return norm_at_one_look(finish(grads))
        is_whole = jax.sharding.get_abstract_mesh().empty
        is_alike = len({grad.dtype for grad in grads}) == 1
        if is_small and is_whole and is_alike and device_bytes(grads) <= _FEW_BYTES:
            return global_norm(jnp.concatenate([grad.ravel() for grad in finish(grads)]))
        return global_norm(grads, finish)

    def _changing(self, params: Any) -> dict[int, jax.Array]:
        """The leaves that an update may change, by position. The others are never copied."""
        leaves = enumerate(jax.tree.leaves(params))
        return {at: leaf for at, leaf in leaves if at not in self.frozen.unchanged}

    def _optimize(
        self, state: TrainState, grads: list[Any], extra: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The next parameters and optimizer state."""
        zeros = as_given(jax.tree.map(jnp.zeros_like, state.params), state.params)
        given = self.frozen.with_trained(zeros, grads), state.opt_state, state.params
        run = functools.partial(_run_optimizer, self.optimizer)
        if (axes := jax.sharding.get_abstract_mesh().explicit_axes) and not self.is_taken_apart:
            # Optimizers are not written for shardings in types, and their state must keep its own.
            results = state.params, state.opt_state
            specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, results)
            run = jax.sharding.auto_axes(run, out_sharding=specs, axes=axes)
        updates, opt_state = run(given, extra)
        return optax.apply_updates(state.params, updates), opt_state


def _has_many_small_leaves(state: Any) -> bool:
    """A `cond` or a norm takes time for each leaf, which then matters more than a copy of all."""
    return len(jax.tree.leaves(state)) >= _MANY_LEAVES and device_bytes(state) <= _FEW_BYTES


def trace_optimizer(
    optimizer: optax.GradientTransformationExtraArgs, settings: StepSettings, state: TrainState
) -> Any:
    """Its jaxpr for the shapes of a whole state, from gradients to updates, or else None."""

    def whole(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[settings.has_replicas :], leaf.dtype)

    def run(grads: Any, opt_state: Any, params: Any, value: jax.Array) -> Any:
        given = as_given(grads, params), opt_state, params
        updates, opt_state = _run_optimizer(optimizer, given, {"value": value})
        return jax.tree.map(lambda _, update: update, params, updates), opt_state

    params, opt_state = jax.tree.map(whole, (state.params, state.opt_state))
    try:
        return jax.make_jaxpr(run)(params, opt_state, params, 0.0)
    except Exception:  # It may need the step's mesh. If it fails in the step too, that is reported.
        return None


def only_computes(optimizer: Any) -> bool:
    """Whether this jaxpr has no effect, and no callback or open-ended loop that a NaN may upset."""
    return optimizer is not None and not any(
        runs_once(eqn) or eqn.primitive.name in ("while", "pure_callback")
        for eqn in equations_of(optimizer)
    )


def _window(state: TrainState, settings: StepSettings) -> AccumulateState | None:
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
