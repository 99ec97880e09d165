"""The errors that jaxckpt raises."""

import difflib
from collections.abc import Iterable
from typing import Any

from jaxckpt._text import printable


class JaxckptError(Exception):
    """The base of every error that jaxckpt raises."""

    def __str__(self) -> str:
        """The message with control characters escaped, since it may quote the user's names."""
        return "\n".join(map(printable, super().__str__().split("\n")))


class ConfigError(JaxckptError, ValueError):
    """A setting or an argument has a value that cannot be used."""


class BudgetError(JaxckptError):
    """No plan fits the budget. `smallest_bytes` is what the leanest plan needs. That works as a
    budget unless it exceeds the device's memory, in which case the message says so."""

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message)
        self.smallest_bytes = smallest_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.smallest_bytes)


class SnapshotError(JaxckptError):
    """A gradient snapshot cannot be written or read."""


class FunctionError(JaxckptError, TypeError, ValueError):
    """The user's function cannot be traced, or returns the wrong kind of value."""


class UsedUpError(JaxckptError, RuntimeError):
    """An array is used after a step took it by donation. JAX raises a `RuntimeError` too."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or nothing if none is near."""
    spelling = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), spelling)
    near.sort(key=lambda choice: not choice.startswith(word.lower()))
    return f" Did you mean {spelling[near[0]]!r}?" if near else ""
