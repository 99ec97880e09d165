"""The fastest JAX training step that fits a memory budget, with no edit to the model."""

from jaxckpt._config import CheckpointerConfig, Config, MemoryOptimizationConfig
from jaxckpt._errors import BudgetError, ConfigError, JaxckptError, SnapshotError
from jaxckpt._loss import Loss
from jaxckpt._plan import Plan, plan
from jaxckpt._remat import policy, remat
from jaxckpt._strategies import (
    AccumulationMode,
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    GradSyncStrategy,
)
from jaxckpt._targets import compiler_options
