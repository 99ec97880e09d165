"""Reading the signature of a user's function."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any


def parameters_of(fun: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """The parameters of `fun`, or None if it has no signature, as a C function may not."""
    try:
        return list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        return None


def required(parameters: Iterable[inspect.Parameter] | None) -> list[str]:
    """The names of the parameters that a call must give."""
    open_ended = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [p.name for p in parameters or () if p.default is p.empty and p.kind not in open_ended]
