"""The fastest JAX training step that fits a memory budget, with no edit to the model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxckpt import nnx as nnx
    from jaxckpt._accumulate import accumulate, scale_loss
    from jaxckpt._compact.transformation import compact
    from jaxckpt._config import CheckpointerConfig, Config, MemoryOptimizationConfig
    from jaxckpt._converting import convert_state
    from jaxckpt._errors import BudgetError, ConfigError, JaxckptError, SnapshotError
    from jaxckpt._loss import Loss
    from jaxckpt._plan import Plan, plan
    from jaxckpt._remat import policy, remat
    from jaxckpt._snapshots.store import GradientCheckpoint, GradientCheckpointer
    from jaxckpt._step.driver.train_step import train_step
    from jaxckpt._step.state import TrainState
    from jaxckpt._strategies import (
        AccumulationMode,
        GradientAccumulationStrategy,
        GradientCheckpointingStrategy,
        GradSyncStrategy,
    )
    from jaxckpt._synced import synced_value_and_grad
    from jaxckpt._targets.target import compiler_options, target_devices

__all__ = [
    "AccumulationMode",
    "BudgetError",
    "CheckpointerConfig",
    "Config",
    "ConfigError",
    "GradSyncStrategy",
    "GradientAccumulationStrategy",
    "GradientCheckpoint",
    "GradientCheckpointer",
    "GradientCheckpointingStrategy",
    "JaxckptError",
    "Loss",
    "MemoryOptimizationConfig",
    "Plan",
    "SnapshotError",
    "TrainState",
    "accumulate",
    "compact",
    "compiler_options",
    "convert_state",
    "plan",
    "policy",
    "remat",
    "scale_loss",
    "synced_value_and_grad",
    "target_devices",
    "train_step",
]

# A module loads when one of its names is first used, so that `accumulate` does not wait for the
# planner, nor `plan` for flax.
_NAMES_BY_MODULE = {
    "_accumulate": ["accumulate", "scale_loss"],
    "_compact.transformation": ["compact"],
    "_config": ["CheckpointerConfig", "Config", "MemoryOptimizationConfig"],
    "_converting": ["convert_state"],
    "_errors": ["BudgetError", "ConfigError", "JaxckptError", "SnapshotError"],
    "_loss": ["Loss"],
    "_plan": ["Plan", "plan"],
    "_remat": ["policy", "remat"],
    "_snapshots.store": ["GradientCheckpoint", "GradientCheckpointer"],
    "_step.state": ["TrainState"],
    "_step.driver.train_step": ["train_step"],
    "_strategies": [
        "AccumulationMode",
        "GradientAccumulationStrategy",
        "GradientCheckpointingStrategy",
        "GradSyncStrategy",
    ],
    "_synced": ["synced_value_and_grad"],
    "_targets.target": ["compiler_options", "target_devices"],
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "nnx"})


if not TYPE_CHECKING:  # A type checker would take any misspelled name for one of these.

    def __getattr__(name: str) -> Any:
        if name == "nnx":
            return importlib.import_module("jaxckpt.nnx")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"jaxckpt.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jaxckpt' has no attribute {name!r}")
