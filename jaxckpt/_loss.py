"""What a loss function returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxckpt._errors import FunctionError

USE_HAS_AUX = "To return more than the loss, return (loss, aux) and pass has_aux=True."


class Loss(NamedTuple):
    """A loss, with what else a training step needs to know.

    Attributes:
        value: The loss, a scalar.
        weight: What `value` is a mean over, such as a count of tokens. It weighs one batch against
            another, in `step.evaluate_all` and `accumulate`.
        metrics: Values to report, by name.
        model_state: The new model state, such as batch statistics.

    Examples:
        >>> def loss(w, x):
        ...     is_known = x > 0
        ...     return jaxckpt.Loss(jnp.mean((w - x) ** 2, where=is_known), weight=is_known.sum())
        >>> step = jaxckpt.train_step(loss, optax.sgd(0.1))
        >>> batches = [jnp.array([1.0, 1.0]), jnp.array([4.0, 0.0])]
        >>> float(step.evaluate_all(step.init(jnp.zeros(())), batches)["loss"])  # (1 + 1 + 16) / 3
        6.0
    """

    value: chex.Numeric
    weight: chex.Numeric | None = None
    metrics: Mapping[str, Any] | None = None
    model_state: Any = None


def as_loss(result: Any) -> Loss:
    """A `Loss` from a loss function's result: a scalar, a `Loss`, or a (scalar, metrics) pair."""
    if isinstance(result, Loss):
        return result
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    if has_metrics and not isinstance(result[0], Loss):
        return Loss(result[0], metrics=result[1])
    return Loss(result)


def check_scalar(value: Any, caller: str, for_several: str) -> None:
    """Raise unless `value`, a traced loss or its type, can be differentiated."""
    if not hasattr(value, "shape") and not isinstance(value, float):
        what = "None" if value is None else f"a {type(value).__name__}"
        advice = for_several if isinstance(value, tuple | list | dict) else "Return the loss."
        raise FunctionError(f"{caller}: the loss must be a scalar, but it is {what}. {advice}")
    aval = value if hasattr(value, "shape") else jax.typeof(value)
    if aval.shape:
        raise FunctionError(
            f"{caller}: the loss must be a scalar, but it has shape {aval.shape}. "
            "Reduce it, with .mean() for instance."
        )
    if not jnp.issubdtype(aval.dtype, jnp.floating):
        raise FunctionError(
            f"{caller}: the loss must be a floating-point scalar, but its dtype is {aval.dtype}, "
            "which has no gradient. Compute it in floating point."
        )


def check_weight(weight: Any, caller: str) -> None:
    if weight is not None and jnp.shape(weight):
        raise FunctionError(
            f"{caller}: Loss.weight has shape {jnp.shape(weight)}, but must be one number for all "
            "of the rows, such as mask.sum()."
        )


def check_pair(result: Any, caller: str) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise FunctionError(
            f"{caller}: with has_aux=True the function must return a pair (loss, aux). "
            "Return one, or leave has_aux out."
        )
    return result[0], result[1]
