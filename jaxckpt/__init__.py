"""The fastest JAX training step that fits a memory budget, with no edit to the model."""

import importlib
from typing import Any

from jaxckpt._accumulate import accumulate, scale_loss
from jaxckpt._config import CheckpointerConfig, Config, MemoryOptimizationConfig
from jaxckpt._errors import BudgetError, ConfigError, JaxckptError, SnapshotError
from jaxckpt._loss import Loss
from jaxckpt._plan import Plan, plan
from jaxckpt._remat import policy, remat
from jaxckpt._snapshots.store import GradientCheckpoint, GradientCheckpointer
from jaxckpt._step.state import TrainState
from jaxckpt._step.step import train_step
from jaxckpt._strategies import (
    AccumulationMode,
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    GradSyncStrategy,
)
from jaxckpt._sync.synced import synced_value_and_grad
from jaxckpt._targets import compiler_options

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
    "compiler_options",
    "plan",
    "policy",
    "remat",
    "scale_loss",
    "synced_value_and_grad",
    "train_step",
]


def __getattr__(name: str) -> Any:
    if name == "nnx":  # Flax is slow to import, so it waits until it is asked for.
        return importlib.import_module("jaxckpt.nnx")
    raise AttributeError(f"module 'jaxckpt' has no attribute {name!r}")
