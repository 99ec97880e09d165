"""Settings: frozen dataclasses that check and normalize their values when made."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxckpt._common.files import blank_directory
from jaxckpt._common.sizes import to_budget, to_bytes
from jaxckpt._errors import ConfigError, did_you_mean
from jaxckpt._strategies import (
    AccumulationMode,
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    GradSyncStrategy,
    to_member,
)

Settings = TypeVar("Settings", bound="_Checked")
Check = Callable[[Any, str], Any]
_MARKS_DEFAULTS = "marks_defaults"


class _DefaultCount(int):
    """A default number that `is_given` can tell from the same number given by the user."""


class _DefaultText(str):
    """A default text that `is_given` can tell from the same text given by the user."""


def is_given(value: object) -> bool:
    return not isinstance(value, _DefaultCount | _DefaultText)


def to_flag(value: object, field: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{field}: {value!r} is not True or False.")
    return bool(value)


def to_count(value: object, field: str, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ConfigError(f"{field}: {value!r} is not a whole number of at least {least}.")
    return int(value)


def _number(value: Any, field: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and not math.isnan(number := float(value)):
            return number
    raise ConfigError(f"{field}: {value!r} is not a number.")


def _ratio(value: object, field: str) -> float:
    if (number := _number(value, field)) < 0:
        raise ConfigError(f"{field}: {value!r} is negative. Give 0 or more, up to inf.")
    return number


def to_clip_norm(value: object, field: str) -> float | None:
    if value is None:
        return None
    if (number := _number(value, field)) <= 0:
        raise ConfigError(f"{field}: {value!r} is not positive. Give None for no clipping.")
    return number


def _microbatches(value: object, field: str) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return to_count(value, field)
    except ConfigError as error:
        raise ConfigError(f'{error} Give a count, or "auto".') from None


def to_positive_size(value: object, field: str) -> int:
    if (size := to_bytes(value, field)) == 0:
        raise ConfigError(f'{field}: {value!r} is less than one byte. Give a size such as "25MiB".')
    return size


def _float_dtype(value: Any, field: str) -> str:
    names = ("bfloat16", "float16", "float32")
    with contextlib.suppress(TypeError):
        name = jnp.dtype(value.strip().lower() if isinstance(value, str) else value).name
        if name in names:
            return name
    raise ConfigError(f"{field}: {value!r} is not one of {', '.join(names)}.")


def _path(value: object, field: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{field}: {value!r} is not a path.")
    if not os.fspath(value).strip():
        raise blank_directory(value, field)
    return os.fspath(value)


class _Rules(dict[str, str]):
    """The dict of `combine_metrics`. It has a hash, so that settings stay hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _rules(value: object, field: str) -> _Rules:
    rules = ("mean", "sum", "max", "min", "concatenate")
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ConfigError(f'{field}: {value!r} is not a dict such as {{"tokens": "sum"}}.')
    for name, rule in value.items():
        if str(rule).strip().lower() not in rules:
            raise ConfigError(f"{field}: {rule!r}, for {name!r}, is not one of {', '.join(rules)}.")
    return _Rules({name: rule.strip().lower() for name, rule in value.items()})


def _patterns(value: object, field: str) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(given, list | tuple | set) or not all(isinstance(x, str) for x in given):
        raise ConfigError(f'{field}: {value!r} is not a list of patterns such as "params/*/scale".')
    return tuple(given)


def _member(kind: type[Any]) -> Check:
    return lambda value, field: to_member(value, field, kind)


def _optional(check: Check) -> Check:
    return lambda value, field: None if value is None else check(value, field)


def _field(default: object, check: Check) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(frozen=True)
class _Checked:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if is_given(value) or value != field.default:
                object.__setattr__(self, field.name, field.metadata["check"](value, field.name))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {_MARKS_DEFAULTS: True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles do not mark defaults, so there a value equal to one counts as not given."""
        for field in dataclasses.fields(self):
            value = state.get(field.name, field.default)
            is_default = _MARKS_DEFAULTS not in state and value == field.default
            object.__setattr__(self, field.name, field.default if is_default else value)
        self.__post_init__()


def replace(settings: Settings, changes: Mapping[str, Any], caller: str) -> Settings:
    """`dataclasses.replace`, with an error that names the nearest field to an unknown one."""
    names = [field.name for field in dataclasses.fields(settings)]
    for name in changes:
        if name not in names:
            hint = did_you_mean(str(name), names) or f" The settings are {', '.join(names)}."
            if "memory" in names and hasattr(MemoryOptimizationConfig, str(name)):
                hint = f" It is a field of `memory`: MemoryOptimizationConfig({name}=...)."
            raise ConfigError(f"{caller}: there is no setting {name!r}.{hint}")
    return dataclasses.replace(settings, **changes)


def to_settings(value: object, field: str, kind: type[Settings]) -> Settings:
    """Settings of `kind`, from an instance, a mapping of its fields, or None for the defaults."""
    if isinstance(value, kind):
        return value
    if value is None or isinstance(value, Mapping):
        return replace(kind(), value or {}, field)
    raise ConfigError(f"{field}: {value!r} is not a {kind.__name__} or a dict of its fields.")


@dataclasses.dataclass(frozen=True)
class CheckpointerConfig(_Checked):
    """How gradient snapshots are combined and kept. `docs/snapshots.md` describes each field.

    Raises:
        ConfigError: A value cannot be used. The message names its field.

    Examples:
        >>> jaxckpt.CheckpointerConfig(accumulation_mode="mean").accumulation_mode
        <AccumulationMode.MEAN: 'mean'>
    """

    max_checkpoints: int = _field(_DefaultCount(10), to_count)
    compression_threshold: int = _field(1000, partial(to_count, least=0))
    accumulation_mode: AccumulationMode | str = _field(
        AccumulationMode.SUM, _member(AccumulationMode)
    )
    clip_norm: float | None = _field(None, to_clip_norm)


@dataclasses.dataclass(frozen=True)
class MemoryOptimizationConfig(_Checked):
    """The budget, and what may be done to save memory. `docs/settings.md` describes each field.

    Raises:
        ConfigError: A value cannot be used. The message names its field.

    Examples:
        >>> jaxckpt.MemoryOptimizationConfig(max_memory_usage="2KiB").max_memory_usage
        2048
    """

    max_memory_usage: int | str | None = _field(None, _optional(to_budget))
    enable_gradient_checkpointing: bool = _field(True, to_flag)
    checkpoint_memory_threshold: int | str = _field(2**20, to_bytes)
    checkpoint_compute_threshold: float = _field(2.0, _ratio)
    enable_in_place_operations: bool = _field(True, to_flag)
    enable_tensor_reuse: bool = _field(True, to_flag)
    enable_lifetime_optimization: bool = _field(True, to_flag)
    enable_memory_pooling: bool = _field(True, to_flag)
    pool_frequency_threshold: int = _field(5, to_count)
    max_host_memory: int | str | None = _field(None, _optional(to_bytes))
    enable_fused_attention: bool = _field(True, to_flag)


@dataclasses.dataclass(frozen=True)
class Config(_Checked):
    """The settings of a whole training step. `docs/settings.md` describes each field.

    Raises:
        ConfigError: A value cannot be used. The message names its field.

    Examples:
        >>> config = jaxckpt.Config(microbatches=4, memory={"max_memory_usage": "min"})
        >>> config.memory.max_memory_usage
        'min'
    """

    checkpointing: GradientCheckpointingStrategy | str = _field(
        GradientCheckpointingStrategy.BALANCED, _member(GradientCheckpointingStrategy)
    )
    accumulation: GradientAccumulationStrategy | str = _field(
        GradientAccumulationStrategy.AVERAGE, _member(GradientAccumulationStrategy)
    )
    microbatches: int | str = _field(1, _microbatches)
    clip_norm: float | None = _field(None, to_clip_norm)
    compute_dtype: str = _field(_DefaultText("bfloat16"), _float_dtype)
    sync: GradSyncStrategy | str = _field(GradSyncStrategy.SYNCHRONOUS, _member(GradSyncStrategy))
    bucket_size: int | str = _field(_DefaultCount(25 * 2**20), to_positive_size)
    memory: MemoryOptimizationConfig = _field(
        MemoryOptimizationConfig(), partial(to_settings, kind=MemoryOptimizationConfig)
    )
    snapshots: CheckpointerConfig | None = _field(
        None, _optional(partial(to_settings, kind=CheckpointerConfig))
    )
    snapshot_every: int = _field(100, to_count)
    snapshot_directory: str | None = _field(None, _optional(_path))
    skip_nonfinite: bool = _field(True, to_flag)
    tune: bool = _field(False, to_flag)
    combine_metrics: Mapping[str, str] | None = _field(None, _optional(_rules))
    keep_precision: Sequence[str] = _field((), _patterns)
    conjugate: bool = _field(True, lambda value, field: value is None or to_flag(value, field))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Config":
        """The settings in a TOML, YAML or JSON file. `docs/settings.md` describes them.

        Args:
            path: A file whose name ends in `.toml`, `.yaml`, `.yml` or `.json`.

        Returns:
            Its settings, with the defaults for the rest.

        Raises:
            ConfigError: The file cannot be read, or has an unknown key or a bad value.

        Examples:
            >>> with open("run.toml", "w") as file:
            ...     print("microbatches = 4", file=file)
            >>> jaxckpt.Config.load("run.toml").microbatches
            4
        """
        from jaxckpt._config_files import Schema, load  # The parsers wait until they are needed.

        tables = {"memory": MemoryOptimizationConfig, "snapshots": CheckpointerConfig}
        return load(path, Schema(Config, tables))


def memory_settings(memory: object, budget: object = None) -> MemoryOptimizationConfig:
    """The `memory=` argument as settings, with `budget=` in place of their own if it is given."""
    settings = to_settings(memory, "memory", MemoryOptimizationConfig)
    if budget is None:
        return settings
    return dataclasses.replace(settings, max_memory_usage=to_budget(budget, "budget"))
