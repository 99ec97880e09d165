"""From a combined gradient to the next state and the metrics."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt._accumulate import ROWS, accumulate_states
from jaxckpt._common.shardings import device_bytes
from jaxckpt._hazards import Hazards
from jaxckpt._loss import Loss
from jaxckpt._settings import StepSettings
from jaxckpt._step.program.metrics import Metrics
from jaxckpt._step.program.optimizer import TracedOptimizer, run_optimizer
from jaxckpt._step.program.windows import (
    guards_everything,
    outside_window,
    window_in,
    without_loss_scale,
)
from jaxckpt._step.state import TrainState, parted_changes, with_changes
from jaxckpt._update import (
    Norm,
    as_given,
    clip,
    either,
    finite_part,
    global_norm,
    in_dtypes_of,
    norm_in_one_sweep,
    plain_norm,
    times,
)

# Keys among the compiled program's metrics, for the recorder of snapshots.
GRADIENT, UPDATES = "jaxckpt.gradient", "jaxckpt.updates"
# The key of a vector: an `UpdateFate`, and then for each parameter whether it spoiled the update.
FATE = "jaxckpt.fate"
_MANY_LEAVES, _FEW_BYTES = 16, 2**19
_Finish = Callable[[list[Any]], list[Any]]


class UpdateFate(enum.IntEnum):
    """What became of a call's gradient."""

    WAITING = 0  # In an open window of `accumulate`.
    APPLIED = 1
    WEIGHTLESS = 2
    SPOILED = 3


@dataclasses.dataclass(frozen=True)
class Update:
    optimizer: TracedOptimizer
    settings: StepSettings
    weighted: bool  # The loss gave its weight, which is otherwise its row count.
    # A rewrite interleaves the update's operations with others, so all need the same axis types.
    is_taken_apart: bool

    @property
    def leaf_by_leaf(self) -> bool:
        """Whether to update each leaf by itself, with no `cond` around all. That is so if leaves
        are streamed, are made one by one, or need not wait for the norm."""
        return self.is_taken_apart or not self.settings.waits_for_norm

    def __call__(
        self, state: TrainState, grads: list[Any], loss: Loss
    ) -> tuple[TrainState, Metrics]:
        settings, scale, hazards = self.settings, state.loss_scale, self.optimizer.hazards

        def finish(grads: list[Any]) -> list[Any]:
            """Conjugate and unscale. Each reader calls this, to avoid a copy before a `cond`."""
            grads = [grad.conj() for grad in grads] if settings.conjugates else grads
            return grads if scale is None else [times(grad, 1 / scale.scale) for grad in grads]

        def but_maxima(changed: list[Any]) -> list[Any]:
            maxima = self.optimizer.frozen.maxima(grads)
            return [grads[at] if at in maxima else x for at, x in enumerate(changed)]

        def changing(params: Any) -> dict[int, jax.Array]:
            """The leaves that may change, by position. The others are never copied."""
            fixed = self.optimizer.frozen.unchanged.difference(edits)
            return {at: x for at, x in enumerate(jax.tree.leaves(params)) if at not in fixed}

        def apply(grads: list[Any], **extra: Any) -> Any:
            clipped = but_maxima(cast(list[Any], clip(grads, to_clip_by, settings.clip_norm)))
            clipped = as_given(clipped, self.optimizer.frozen.trained(state.params))
            edited = state.replace(params=with_changes(state.params, edits))
            params, opt_state = self._optimize(edited, clipped, extra | {"value": loss.value})
            return in_dtypes_of(old, (changing(params), opt_state, carried))

        def is_mended(new: Any) -> jax.Array:
            may_try = scale is None or ~scale.may_be_too_large()
            return may_try & hazards.stays_finite(old[:2], new[:2], self.leaf_by_leaf)

        carried, edits = parted_changes(state, loss.model_state)
        leaves = jax.tree.leaves(state.model_state)
        old = changing(state.params), state.opt_state, {at: leaves[at] for at in carried}
        is_small, window = _has_many_small_leaves(old), window_in(state, settings)
        norm, to_clip_by, suspects = self._inspect(state, grads, finish, is_small)
        finite, has_weight = ~suspects.any(), jnp.asarray(loss.weight) > 0
        applied = finite & has_weight

        if window is not None:  # `accumulate` decides when to update.
            before, written = (old[2], {at: old[0][at] for at in edits}), (carried, edits)
            usable = has_weight & (finite | Hazards().stays_finite((before, ()), (written, ())))
            changed, edits = either(usable, lambda: in_dtypes_of(before, written), lambda: before)
            keyword = "weight" if self.weighted else ROWS
            state = state.replace(opt_state=without_loss_scale(state.opt_state))
            run = functools.partial(apply, finish(grads), **{keyword: loss.weight})
            if guards_everything(state, self.optimizer.frozen.unchanged):
                is_taken, (params, opt_state, _) = jnp.ones((), bool), run()
            else:
                is_taken, (params, opt_state, _) = self._if_harmless(run, old, has_weight, finite)
            (after,) = accumulate_states(opt_state)
            applied = is_taken & after.emitted
            skipped = ~is_taken | (after.skipped > window.skipped)
            has_weight |= is_taken & (window.weight > 0)
        elif not (settings.skips_nonfinite or self.weighted):
            params, opt_state, changed = apply(finish(grads))
        else:
            applied, (params, opt_state, changed) = hazards.decided(
                lambda: apply(finish(grads)),
                lambda: old,
                has_weight,
                finite,
                is_mended if settings.skips_nonfinite else None,
                selects=self.leaf_by_leaf or (is_small and hazards.only_computes),
            )
        skipped = ~applied if window is None else skipped
        new = state.replace(
            key=None if state.key is None else jax.random.split(state.key)[0],
            params=with_changes(state.params, params),
            opt_state=opt_state,
            model_state=with_changes(state.model_state, changed),
            step=state.step + applied.astype(jnp.int32),
        )
        metrics = {"loss": loss.value, "grad_norm": norm.value, "skipped": skipped}
        if settings.skips_nonfinite or self.weighted:
            fate = jnp.where(has_weight, UpdateFate.SPOILED.value, UpdateFate.WEIGHTLESS.value)
            fate = jnp.where(skipped, fate, applied.astype(fate.dtype))
            metrics[FATE] = jnp.append(fate.astype(jnp.int8), suspects.astype(jnp.int8))
        if scale is not None:
            new = new.replace(loss_scale=scale.after(applied, finite))
            metrics["loss_scale"] = jnp.copy(scale.scale)
        if settings.returns_gradient:
            metrics |= {GRADIENT: but_maxima(finish(grads)), UPDATES: jnp.copy(new.step)}
        return new, metrics | dict(loss.metrics or {})

    def _if_harmless(
        self, apply: Callable[[], Any], old: Any, has_weight: jax.Array, finite: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Whether a gradient is taken, and the results of `apply()`, or else `old`. The gradient
        is dropped if it would harm what the optimizer's `accumulate` does not wrap."""

        def is_harmless(new: Any) -> jax.Array:
            before, after = ((x[0], outside_window(x[1])) for x in (old, new))
            return Hazards().stays_finite(before, after)

        hazards = dataclasses.replace(self.optimizer.hazards, may_mend=True)
        return hazards.decided(apply, lambda: old, has_weight, finite, is_harmless)

    def _inspect(
        self, state: TrainState, grads: list[Any], finish: _Finish, is_small: bool
    ) -> tuple[Norm, Norm, jax.Array]:
        """The norm to report, the norm to clip by, and which parameters are `Hazards.suspects`."""
        settings, hazards = self.settings, self.optimizer.hazards
        counted, others = self.optimizer.frozen.counted_and_others(grads)
        others = {at: grad for at, grad in others.items() if at not in hazards.harmless}
        norm = to_clip_by = self._norm(counted, finish, is_small)
        clips = settings.clip_norm is not None
        if clips and hazards.may_mend:
            to_clip_by = self._norm(counted, lambda x: finite_part(finish(x)), is_small)
        count = len(jax.tree.leaves(state.params))
        if not settings.skips_nonfinite:
            return norm, to_clip_by, jnp.zeros(count, bool)
        suspects = hazards.suspects(norm, counted, clips)
        if others:
            more = hazards.suspects(self._norm(others, finish, is_small), others, False)
            suspects = jnp.append(suspects, more)
        if (positions := [*counted, *others]) != list(range(count)):
            suspects = jnp.zeros(count, bool).at[np.array(positions, int)].set(suspects)
        return norm, to_clip_by, suspects

    def _norm(self, by_position: dict[int, Any], finish: _Finish, is_small: bool) -> Norm:
        grads = list(by_position.values())
        if not self.settings.waits_for_norm:
            return plain_norm(finish(grads))
        if self.leaf_by_leaf:
            return norm_in_one_sweep(finish(grads))
        is_whole = jax.sharding.get_abstract_mesh().empty
        is_alike = len({grad.dtype for grad in grads}) == 1
        if is_small and is_whole and is_alike and device_bytes(grads) <= _FEW_BYTES:
            joined = jnp.concatenate([grad.ravel() for grad in finish(grads)])
            return global_norm(joined, sizes=[grad.size for grad in grads])
        return global_norm(grads, finish)

    def _optimize(
        self, state: TrainState, grads: list[Any], extra: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The next parameters and optimizer state."""
        zeros = as_given(jax.tree.map(jnp.zeros_like, state.params), state.params)
        given = self.optimizer.frozen.with_trained(zeros, grads), state.opt_state, state.params
        run = functools.partial(run_optimizer, self.optimizer.transformation)
        if (axes := jax.sharding.get_abstract_mesh().explicit_axes) and not self.is_taken_apart:
            # Optimizers are not written for Explicit axes, and the state must keep its shardings.
            results = state.params, state.opt_state
            specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, results)
            run = jax.sharding.auto_axes(run, out_sharding=specs, axes=axes)
        updates, opt_state = run(given, extra)
        with jax.numpy_dtype_promotion("standard"):  # A float16 weight's update is wider.
            return optax.apply_updates(state.params, updates), opt_state


def _has_many_small_leaves(state: Any) -> bool:
    """Whether the per-leaf overhead of a `cond` or a norm outweighs copying all the leaves."""
    return len(jax.tree.leaves(state)) >= _MANY_LEAVES and device_bytes(state) <= _FEW_BYTES
