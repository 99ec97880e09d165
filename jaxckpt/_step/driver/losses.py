"""Inspecting which keyword arguments the user's loss takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._common.signatures import parameters_of, required

_FROM_STATE = ("key", "model_state")


def with_optional_state(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an evaluation's loss, so that it gets `key` and `model_state` only if it takes them."""
    found = _keywords(loss_fn)
    if found is None or any(each.kind is each.VAR_KEYWORD for each in found):
        return loss_fn
    unwanted = set(_FROM_STATE) - {each.name for each in found}

    @functools.wraps(loss_fn, updated=())
    def evaluated(params: Any, batch: Any, /, **given: Any) -> Any:
        return loss_fn(params, batch, **{k: v for k, v in given.items() if k not in unwanted})

    return evaluated


def assumed_arguments(loss_fn: Callable[..., Any]) -> dict[str, Any]:
    """The type of a Python float for each extra argument that the loss requires. These stand in for
    the arguments when the step is planned before its first call."""
    if hasattr(loss_fn, "__wrapped__"):  # A decorator may give it arguments of its own.
        return {}
    needed = required(_keywords(loss_fn))
    return {name: jax.eval_shape(lambda: 0.0) for name in needed if name not in _FROM_STATE}


def _keywords(loss_fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """The loss's parameters after `params` and `batch`, or None if it has no signature."""
    if (found := parameters_of(loss_fn)) is None:
        return None
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [each for at, each in enumerate(found) if at >= 2 or each.kind not in kinds]
