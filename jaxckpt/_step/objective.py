"""The user's loss, traced once for one shape of microbatch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._config import Config
from jaxckpt._errors import FunctionError
from jaxckpt._graph.costs import Profiler
from jaxckpt._graph.trace import trace
from jaxckpt._loss import Loss, check_scalar
from jaxckpt._planner import rewrite
from jaxckpt._planner.recipe import Recipe
from jaxckpt._step.state import TrainState
from jaxckpt._strategies import GradientAccumulationStrategy
from jaxckpt._targets import Target
from jaxckpt._trees import by_path, difference, flatten
from jaxckpt._update import times, wide

OWN_METRICS = ("loss", "grad_norm", "skipped", "loss_scale")


def in_compute_dtype(loss_fn: Callable[..., Any], config: Config) -> Callable[..., Any]:
    """`loss_fn`, with parameters and batch cast under `MIXED_PRECISION`."""
    if config.accumulation is not GradientAccumulationStrategy.MIXED_PRECISION:
        return loss_fn

    def cast(leaf: Any) -> Any:
        floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, config.compute_dtype) if floating else leaf

    def mixed_precision_loss(params: Any, batch: Any, **given: Any) -> Any:
        return loss_fn(*jax.tree.map(cast, (params, batch)), **given)

    return mixed_precision_loss


def _keywords(key: Any, model_state: Any) -> dict[str, Any]:
    given = {"key": key, "model_state": model_state}
    return {name: value for name, value in given.items() if value is not None}


class Objective:
    """The gradient of the loss, by any recipe.

    Of the model state it returns only the leaves that the loss changes, by their index, so that
    frozen weights are never copied or carried.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        state: TrainState,
        batch: Any,
        config: Config,
        target: Target,
    ) -> None:
        def normalized(params: Any, batch: Any, **given: Any) -> Loss:
            before = jax.tree.leaves(given.get("model_state"))
            result = loss_fn(params, batch, **given)
            loss = _checked(result if isinstance(result, Loss) else Loss(result), state.model_state)
            pairs = enumerate(zip(before, jax.tree.leaves(loss.model_state), strict=False))
            changed = {at: _like(new, old) for at, (old, new) in pairs if new is not old}
            value = jnp.asarray(loss.value, wide(jnp.result_type(loss.value)))
            weight = None if loss.weight is None else jnp.asarray(loss.weight, jnp.float32)
            metrics = jax.tree.map(
                lambda x: jnp.asarray(x, wide(jnp.result_type(x))), dict(loss.metrics or {})
            )
            return Loss(value, weight, metrics, changed)

        normalized.__name__ = getattr(loss_fn, "__name__", "the loss")
        given = _keywords(state.key, state.model_state)
        self._trace = trace(normalized, (state.params, batch), given, config.memory, "train_step")
        graph = self._trace.graph
        varied = set(graph.inputs[: len(jax.tree.leaves(state.params))])
        self.profile = Profiler(target).profile(graph, varied, set(graph.outputs[:1]))
        self.shapes: Loss = self._trace.result_shapes

    def gradient(
        self, recipe: Recipe, state: TrainState, batch: Any, key: jax.Array | None
    ) -> tuple[Any, Loss]:
        """The gradient, times the loss scale if `state` has one, and the loss."""

        def scaled(params: Any) -> tuple[jax.Array, Loss]:
            arrays = jax.tree.leaves(((params, batch), _keywords(key, state.model_state)))
            loss = rewrite.run(self._trace, recipe, arrays)
            scale = state.loss_scale
            return loss.value if scale is None else times(loss.value, scale.scale), loss

        return jax.grad(scaled, has_aux=True)(state.params)


def with_changes(model_state: Any, changed: Mapping[int, jax.Array]) -> Any:
    leaves, treedef = flatten(model_state)
    return treedef.unflatten(changed.get(at, leaf) for at, leaf in enumerate(leaves))


def _like(new: Any, old: jax.Array) -> jax.Array:
    new = jnp.asarray(new)
    if new.dtype == old.dtype:
        return new
    if jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact):
        raise FunctionError(
            f"train_step: the loss returns {new.dtype} for a leaf of model_state that began as "
            f"{old.dtype}, and its fraction would be lost. Give step.init 0.0 rather than 0."
        )
    return new.astype(old.dtype)


def _checked(loss: Loss, model_state: Any) -> Loss:
    several = "To return more than the loss, return jaxckpt.Loss(value, metrics={...})."
    check_scalar(loss.value, "train_step", several)
    if loss.weight is not None and jnp.shape(loss.weight):
        raise FunctionError(
            f"train_step: Loss.weight has shape {jnp.shape(loss.weight)}, but must be one number "
            "for the whole microbatch, such as mask.sum()."
        )
    if loss.metrics is not None and not isinstance(loss.metrics, Mapping):
        raise FunctionError("train_step: Loss.metrics must be a dict from names to arrays.")
    if taken := [name for name in OWN_METRICS if name in (loss.metrics or {})]:
        raise FunctionError(
            f"train_step: the step reports {taken[0]!r} itself. Rename your metric."
        )
    for path, leaf in by_path(loss.metrics, "Loss.metrics").items():
        if isinstance(leaf, str | bytes) or callable(leaf):
            raise FunctionError(f"train_step: {path} is not a number or an array. Leave it out.")
    if loss.model_state is not None and (
        problem := difference(loss.model_state, "Loss.model_state", model_state, "model_state")
    ):
        raise FunctionError(
            f"train_step: {problem}. Return the model state whole, with the structure and shapes "
            "that step.init(params, model_state=...) was given."
        )
    return loss
