"""Making the user's names safe and short enough to show."""

from collections.abc import Callable


def printable(text: str, can_show: Callable[[str], bool] = lambda letter: True) -> str:
    """`text`, with Python's escapes for control characters, lone surrogates and any character that
    `can_show` rejects."""
    return "".join(c if c.isprintable() and can_show(c) else ascii(c)[1:-1] for c in text)


def shorten(text: str, most: int) -> str:
    """`text` without its middle if it is too long, since paths differ most at their ends."""
    head = (most - 1) // 2
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - most :]}"
