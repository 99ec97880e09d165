"""Exact gradient accumulation, as an optax transformation."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt._common.dtypes import in_sum_dtype
from jaxckpt._common.trees import by_path, difference
from jaxckpt._common.varying import check_bound, to_axes, vary
from jaxckpt._config import to_clip_norm, to_count, to_flag
from jaxckpt._errors import ConfigError
from jaxckpt._hazards import Hazards
from jaxckpt._loss_scale import LossScale
from jaxckpt._skips import Streak
from jaxckpt._strategies import GradientAccumulationStrategy, to_member
from jaxckpt._update import (
    add_weighted,
    as_given,
    clip,
    either,
    empty_sums,
    finite_part,
    global_norm,
    in_dtypes_of,
    mean_of,
    run_if,
    times,
    with_extra_args,
)

# The keyword by which a step passes its row count if the loss has no weight. "standard" ignores it.
ROWS = "jaxckpt_rows"


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        inner_state: The inner optimizer's state.
        microstep: How many microbatches the open window holds.
        updates: How many updates were applied.
        skipped: How many windows were skipped.
        emitted: Whether the last call applied an update.
        grad_norm: The last closed window's norm, before clipping.
        loss_scale: What `scale_loss` multiplies by: 1, unless the strategy is `MIXED_PRECISION`.
        good_updates: How many updates were applied since the scale last changed.
        weight: The open window's weight.
        accumulator: The open window's weighted sum, or None for a window of 1. While `microstep`
            is 0 it holds no sum, and is ignored.
    """

    inner_state: optax.OptState
    microstep: jax.Array
    updates: jax.Array
    skipped: jax.Array
    emitted: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array
    good_updates: jax.Array
    weight: jax.Array
    accumulator: Any


def accumulate(
    inner: optax.GradientTransformation,
    steps: int | Callable[[jax.Array], chex.Numeric],
    strategy: GradientAccumulationStrategy | str = GradientAccumulationStrategy.AVERAGE,
    *,
    clip_norm: float | None = None,
    skip_nonfinite: bool = True,
    axis_name: Hashable | Sequence[Hashable] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Make `steps` microbatches give the update of one large batch.

    `update(grads, state, params, weight=1.0, flush=False, **extra)` takes the gradient of one
    microbatch's mean loss, and what that is a mean over as `weight`. It returns zeros until the
    window is full or `flush` is true. Then it combines, clips, and runs `inner` once with `extra`.

    Args:
        inner: The optimizer.
        steps: The window: a count, or a function from the count of applied updates to one.
        strategy: `"standard"` takes the weighted sum, and the others the weighted mean. Under
            `"mixed_precision"`, differentiate `scale_loss(loss, state)`.
        clip_norm: The largest global norm of the combined gradient.
        skip_nonfinite: Whether a window is skipped whole if it would leave a weight or its moments
            not finite. Loss scaling overflows by design, so `"mixed_precision"` always skips.
        axis_name: Inside `pmap` or `shard_map`, the axes over which the sums also run. Pass each
            device's own gradient: they are reduced once, when the window closes. The open window is
            each device's own, and `flush` must agree across them.

    Returns:
        An optax transformation, whose state is an `AccumulateState`.

    Raises:
        ConfigError: An argument cannot be used, here or in `update`.
        JaxckptError: Outside `jit`, `update` has skipped 100 windows in a row.

    Examples:
        >>> tx, w = jaxckpt.accumulate(optax.sgd(1.0), steps=2), jnp.zeros(())
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w, weight=3)
        >>> float(update)  # The window is still open.
        0.0
        >>> update, state = tx.update(jnp.array(5.0), state, w, weight=1)
        >>> float(update)  # -(3 * 1 + 1 * 5) / 4
        -2.0
    """
    optimizer = with_extra_args(inner, "inner")
    member = to_member(strategy, "strategy", GradientAccumulationStrategy)
    scaling = member is GradientAccumulationStrategy.MIXED_PRECISION
    axes = () if axis_name is None else to_axes(axis_name)
    skips = to_flag(skip_nonfinite, "skip_nonfinite") or scaling
    # `optax.inject_hyperparams` passes numbers as arrays, which are tracers under `jit`.
    if not isinstance(clip_norm, jax.core.Tracer):
        clip_norm = to_clip_norm(clip_norm, "clip_norm")
    if not (callable(steps) or isinstance(steps, jax.core.Tracer)):
        to_count(steps.item() if isinstance(steps, jax.Array) else steps, "steps")
    single = not (callable(steps) or isinstance(steps, jax.Array)) and steps == 1
    streak = Streak()  # Counts only calls outside `jit`, since only they can raise.

    def window(updates: jax.Array) -> chex.Numeric:
        size = steps(updates) if callable(steps) else steps
        if not isinstance(size, jax.core.Tracer) and size < 1:
            raise ConfigError(f"steps: the schedule gave a window of {size}. It must be 1 or more.")
        return size

    def each_devices_own(state: AccumulateState) -> AccumulateState:
        weight, sums = jax.tree.map(lambda x: vary(x, axes), (state.weight, state.accumulator))
        return state._replace(weight=weight, accumulator=sums)

    def init(params: optax.Params) -> AccumulateState:
        def zero(dtype: Any) -> jax.Array:  # A fresh array each, so that all can be donated.
            return jnp.zeros((), dtype)

        window(zero(jnp.int32))
        streak.clear()
        scale = LossScale.start(scaling)
        state = AccumulateState(
            inner_state=_unshared(optimizer.init(params), params),
            microstep=zero(jnp.int32),
            updates=zero(jnp.int32),
            skipped=zero(jnp.int32),
            emitted=zero(bool),
            grad_norm=zero(jnp.float32),
            loss_scale=scale.scale,
            good_updates=scale.good_updates,
            weight=zero(float),
            accumulator=None if single else empty_sums(params),
        )
        return each_devices_own(state)

    def update(
        grads: optax.Updates,
        state: AccumulateState,
        params: optax.Params | None = None,
        *,
        weight: chex.Numeric = 1.0,
        flush: chex.Numeric | bool = False,
        **extra: Any,
    ) -> tuple[optax.Updates, AccumulateState]:
        check_bound(axes, "accumulate")
        rows = extra.pop(ROWS, weight)
        weight = weight if member is GradientAccumulationStrategy.STANDARD else rows
        trained = state.accumulator if params is None else _trained(params, grads)
        _check_call(grads, trained, weight)
        grads, weight = jax.tree.map(jnp.asarray, grads), jnp.asarray(weight, state.weight.dtype)
        given = grads if params is None else jax.tree.map(_wider, grads, trained)

        def close(carry: tuple[AccumulateState, Any]) -> tuple[AccumulateState, Any]:
            """Close the window, and apply or skip its update. The updates reuse the accumulator's
            memory, except with `axes`: accumulators then differ by device, and updates do not."""
            state, combined, weight = carry[0], carry[0].accumulator, carry[0].weight
            if axes:
                combined, weight = jax.lax.psum((combined, weight), axes)
            has_weight = weight > 0
            if member is not GradientAccumulationStrategy.STANDARD:
                combined = mean_of(combined, weight)
            norm = global_norm(combined)
            scale = LossScale(state.loss_scale, state.good_updates)

            def run(grads: Any, inner_state: Any) -> Any:
                result = optimizer.update(as_given(grads, given), inner_state, params, **extra)
                return in_dtypes_of((combined, state.inner_state), tuple(result))

            def apply() -> Any:
                return run(clip(combined, to_clip_by, clip_norm), state.inner_state)

            def is_mended(result: Any) -> jax.Array:
                old = empty_sums(combined), state.inner_state
                return ~scale.may_be_too_large() & hazards.stays_finite(old, result)

            def skip() -> Any:
                return empty_sums(combined), state.inner_state

            # Outside `jit`, trace the optimizer only if the gradient's squares are not finite.
            is_traced, leaves = isinstance(norm.scale, jax.core.Tracer), jax.tree.leaves(combined)
            hazards, clips = Hazards(may_mend=False), clip_norm is not None
            if (skips or clips) and (is_traced or norm.scale != 1):
                hazards = Hazards.of(jax.make_jaxpr(run)(combined, state.inner_state), len(leaves))
            to_clip_by = norm
            if clips and (hazards.may_mend or hazards.harmless):
                to_clip_by = either(
                    norm.finite, lambda: norm, lambda: global_norm(combined, finite_part)
                )
            suspects = hazards.suspects(norm, dict(enumerate(leaves)), clips) & skips
            finite = ~suspects.any()
            applied, (updates, inner_state) = hazards.decided(
                apply, skip, has_weight, finite, is_mended if skips else None
            )
            if not is_traced and has_weight:
                _count_skip(streak, applied, suspects, combined)
            scale = scale.after(applied, finite) if scaling else scale
            return AccumulateState(
                inner_state=inner_state,
                microstep=jnp.zeros_like(state.microstep),
                updates=state.updates + applied.astype(jnp.int32),
                skipped=state.skipped + (~applied).astype(jnp.int32),
                emitted=applied,
                grad_norm=norm.value.astype(jnp.float32),
                loss_scale=scale.scale,
                good_updates=scale.good_updates,
                weight=jnp.zeros_like(state.weight),
                # An unchanged accumulator would let the compiler hoist its psum into every call.
                accumulator=empty_sums(state.accumulator) if axes else updates,
            ), updates if axes else None

        if single:
            sums = empty_sums(given)
        else:
            sums = jax.tree.map(lambda s: jnp.where(state.microstep > 0, s, 0), state.accumulator)
        state = state._replace(
            microstep=state.microstep + 1,
            emitted=jnp.zeros_like(state.emitted),
            weight=state.weight + weight,
            accumulator=add_weighted(sums, grads, weight / state.loss_scale),
        )
        state = each_devices_own(state)
        carry = state, jax.tree.map(_unvarying_zeros, state.accumulator) if axes else None
        if single:
            state, updates = close(carry)
        else:
            full = state.microstep >= jnp.asarray(window(state.updates)).astype(jnp.int32)
            state, updates = run_if(full | jnp.asarray(flush, bool), close, carry)
        if not axes:
            updates = jax.tree.map(lambda u: jnp.where(state.emitted, u, 0), state.accumulator)
        return as_given(updates, given), state._replace(accumulator=None) if single else state

    return optax.GradientTransformationExtraArgs(init, update)


def scale_loss(loss: chex.Numeric, state: Any) -> jax.Array:
    """`loss` times the current loss scale, in float32 or wider.

    Args:
        loss: A scalar.
        state: `accumulate`'s state, or anything that holds it: an `optax.chain`'s state, a linen
            `TrainState` or an `nnx.Optimizer`.

    Returns:
        What to differentiate. `accumulate` divides the gradients by the scale again.

    Raises:
        ConfigError: `state` holds no state of `accumulate`, or several.

    Examples:
        >>> state = jaxckpt.accumulate(optax.sgd(1.0), 2, "mixed_precision").init(jnp.zeros(3))
        >>> float(jaxckpt.scale_loss(0.5, state))
        32768.0
    """
    found = accumulate_states(state)
    if len(found) != 1:
        raise ConfigError(
            f"scale_loss: the state must hold one state of jaxckpt.accumulate, not {len(found)}. "
            'Wrap the whole optimizer once: accumulate(optimizer, steps, "mixed_precision").'
        )
    (scale,) = jax.tree.leaves(found[0].loss_scale)  # NNX wraps it in a variable.
    return times(in_sum_dtype(loss), scale)


def accumulate_states(tree: Any) -> list[AccumulateState]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, AccumulateState))
    return [node for node in nodes if isinstance(node, AccumulateState)]


def _count_skip(streak: Streak, applied: jax.Array, suspects: jax.Array, grads: Any) -> None:
    if applied:
        return streak.clear()
    streak.length += 1
    streak.leaves.update(np.flatnonzero(suspects).tolist())
    return streak.check("accumulate", list(by_path(grads, "params")))


def _unvarying_zeros(like: jax.Array) -> jax.Array:
    """Zeros in the shape of `like`, whose type varies over no mesh axis."""
    return jnp.zeros(like.shape, like.dtype)


def _unshared(state: optax.OptState, params: optax.Params) -> optax.OptState:
    """`state`, with a copy of each array that it holds twice or shares with `params`."""
    seen = set(map(id, jax.tree.leaves(params)))

    def own(leaf: Any) -> Any:
        shared = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if shared and isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(own, state)


def _trained(params: optax.Params, grads: optax.Updates) -> optax.Params:
    """`params`, with None wherever `grads` has None, as equinox has for non-array leaves."""
    try:
        return jax.tree.map(
            lambda g, p: g if g is None else p, grads, params, is_leaf=lambda g: g is None
        )
    except ValueError:  # The caller names the mismatch.
        return params


def _wider(grad: jax.Array, param: Any) -> jax.Array:
    param = jnp.asarray(param)
    return param if param.dtype.itemsize > grad.dtype.itemsize else grad


def _check_call(grads: optax.Updates, params: optax.Params | None, weight: Any) -> None:
    if params is not None and (problem := difference(grads, "grads", params, "params")):
        advice = "Pass the gradient of these parameters."
        of_one_example = [jnp.shape(x)[1:] for x in jax.tree.leaves(grads) if jnp.ndim(x)]
        if of_one_example == [jnp.shape(x) for x in jax.tree.leaves(params)]:
            advice = (
                "If these are per-example gradients, aggregate them first: optax.chain(aggregator, "
                "jaxckpt.accumulate(...)), with one such as "
                "optax.contrib.differentially_private_aggregate."
            )
        raise ConfigError(f"accumulate: {problem}. {advice}")
    if jnp.shape(weight):
        raise ConfigError(
            f"weight: it has shape {jnp.shape(weight)}, but must be one number for the whole "
            "microbatch, such as mask.sum()."
        )
    if not isinstance(weight, jax.core.Tracer) and weight < 0:
        raise ConfigError(f"weight: {weight} is negative. Give a count, such as mask.sum().")
