"""Sizes in bytes, to and from text."""

import math
import numbers
import re
from fractions import Fraction
from typing import Literal

from jaxckpt._errors import ConfigError, did_you_mean

Budget = int | Literal["min", "device"]

_BINARY = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12} | _BINARY
_FACTORS = {"": 1, "bytes": 1} | {unit.lower(): factor for unit, factor in _UNITS.items()}
_SIZE = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)", re.I)
_EXAMPLES = 'a number of bytes, or text such as "8GiB" or "1.5 GB"'


def to_bytes(value: object, field: str, *, expected: str = _EXAMPLES) -> int:
    """The bytes that a number or a text such as `"1.5 GB"` stands for."""
    amount: Fraction | float
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, unit = match.groups()
        if unit.lower() not in _FACTORS:
            raise ConfigError(
                f"{field}: {value!r} has the unknown unit {unit!r}. "
                f"Use one of {', '.join(_UNITS)}.{did_you_mean(unit, _UNITS)}"
            )
        amount = Fraction(number) * _FACTORS[unit.lower()]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        amount = Fraction(int(value)) if isinstance(value, numbers.Integral) else float(value)
    else:
        raise ConfigError(f"{field}: {value!r} is not a size. Give {expected}.")
    if amount < 0:
        raise ConfigError(f"{field}: {value!r} is negative. Give {expected}.")
    return int(amount)


def to_budget(value: object, field: str) -> Budget:
    """Parse a budget: a positive size, `"min"` or `"device"`."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "min":
        return "min"
    if word == "device":
        return "device"
    expected = f'"min", "device", {_EXAMPLES}'
    size = to_bytes(value, field, expected=expected)
    if size == 0:
        raise ConfigError(f"{field}: {value!r} is less than one byte. Give {expected}.")
    return size


def format_bytes(size: float, *, round_up: bool = False) -> str:
    """`size` as text. With `round_up`, the text is never less than `size` when read back."""
    for unit, factor in reversed(_BINARY.items()):
        if size >= factor:
            tenths = (math.ceil if round_up else round)(10 * size / factor)
            return f"{tenths / 10:.1f} {unit}"
    return f"{size:.0f} B"
