"""What a user's function takes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any


def parameters_of(fun: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None if it does not say, as a function written in C may not."""
    try:
        return list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        return None


def required(parameters: Iterable[inspect.Parameter] | None) -> list[str]:
    """The names of those that a call must give."""
    open_ended = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [p.name for p in parameters or () if p.default is p.empty and p.kind not in open_ended]
