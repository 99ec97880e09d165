"""Reading a step's settings, and checking that they go together."""

import warnings
from typing import Any

from jaxckpt._config import Config, is_given, memory_settings, replace, to_settings
from jaxckpt._errors import ConfigError
from jaxckpt._graph.source import level_of_user
from jaxckpt._settings import StepSettings


def step_config(config: object, budget: object, fields: dict[str, Any]) -> Config:
    settings = replace(to_settings(config, "config", Config), fields, "train_step")
    if settings.snapshots is None and settings.snapshot_directory is not None:
        raise ConfigError(
            "snapshot_directory: nothing would be recorded there. "
            "Turn recording on with snapshots=CheckpointerConfig()."
        )
    if not settings.skip_nonfinite and StepSettings.of(settings).compute_dtype == "float16":
        raise ConfigError(
            "skip_nonfinite: float16 finds its loss scale by skipping the updates that overflow. "
            'Leave skip_nonfinite on, or use compute_dtype="bfloat16".'
        )
    return replace(settings, {"memory": memory_settings(settings.memory, budget)}, "train_step")


def warn_of_unread(config: Config, has_mesh: bool) -> None:
    """Warn of settings that have no effect. That is no error: one file may serve many runs."""
    settings = StepSettings.of(config)
    overlaps = settings.bucket_bytes is not None
    unread = {
        ("compute_dtype", 'accumulation="mixed_precision"'): is_given(config.compute_dtype)
        and config.compute_dtype != "float32"
        and settings.compute_dtype is None,
        ("keep_precision", 'accumulation="mixed_precision"'): bool(config.keep_precision)
        and settings.compute_dtype is None,
        ("sync", "mesh="): (overlaps or settings.has_replicas) and not has_mesh,
        ("bucket_size", 'sync="overlapped" and mesh='): is_given(config.bucket_size)
        and not overlaps,
    }
    for name, needed in (pair for pair, is_unread in unread.items() if is_unread):
        warnings.warn(
            f"train_step: {name} has no effect without {needed}. Add that, or leave {name} out.",
            stacklevel=level_of_user(),
        )
