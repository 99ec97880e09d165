"""The strategy enums, and their names as people spell them."""

import enum
import re
from typing import TypeVar

from jaxckpt._errors import ConfigError, did_you_mean

Member = TypeVar("Member", bound=enum.Enum)


class GradientCheckpointingStrategy(enum.IntEnum):
    """Whether cheap values are recomputed in the backward pass."""

    BALANCED = 0
    DISABLED = 1


class GradientAccumulationStrategy(enum.Enum):
    """How the gradients of microbatches are combined."""

    STANDARD = "standard"
    AVERAGE = "average"
    CHECKPOINTING = "checkpointing"
    MIXED_PRECISION = "mixed_precision"


# What `remat` and `policy` take, since a member of either kind says what to recompute.
Strategy = GradientCheckpointingStrategy | GradientAccumulationStrategy


class GradSyncStrategy(enum.Enum):
    """When gradients are reduced over devices."""

    SYNCHRONOUS = "synchronous"
    OVERLAPPED = "overlapped"
    NO_SYNC = "no_sync"


class AccumulationMode(enum.Enum):
    """How the gradients in one snapshot are combined."""

    SUM = "sum"
    MEAN = "mean"
    WEIGHTED_MEAN = "weighted_mean"


def to_member(value: object, field: str, *kinds: type[Member]) -> Member:
    """The member of one of the enums `kinds` that `value` is, or names in any spelling."""
    members = [member for kind in kinds for member in kind]
    for member in members:
        if isinstance(value, str):
            if _letters(value) == _letters(member.name):
                return member
        elif value is member or (type(value) is int and value == member.value):
            return member
    names = [member.name.lower() for member in members]
    hint = did_you_mean(value, names) if isinstance(value, str) else ""
    raise ConfigError(f"{field}: {value!r} is not one of {', '.join(names)}.{hint}")


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
