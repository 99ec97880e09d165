"""The strategy enums, resolved once into the independent settings that other modules read."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxckpt._config import Config, MemoryOptimizationConfig
from jaxckpt._strategies import (
    GradientAccumulationStrategy,
    GradientCheckpointingStrategy,
    GradSyncStrategy,
    Strategy,
)


class Thresholds(NamedTuple):
    """Which values are recomputed when there is no budget to decide it."""

    least_bytes: float  # A value must be larger than this, over all trips of the loops around it.
    most_cost: float  # A value must cost less than this many times storing and reloading it.


def thresholds_of(strategy: Strategy, memory: MemoryOptimizationConfig) -> Thresholds | None:
    """The thresholds for `strategy`, or None if nothing may be recomputed, even under a budget."""
    if not memory.enable_gradient_checkpointing:
        return None
    if strategy is GradientCheckpointingStrategy.BALANCED:
        least_bytes = int(memory.checkpoint_memory_threshold)
        return Thresholds(least_bytes, most_cost=memory.checkpoint_compute_threshold)
    if strategy is GradientAccumulationStrategy.CHECKPOINTING:
        return Thresholds(least_bytes=-1, most_cost=math.inf)
    return None


@dataclasses.dataclass(frozen=True)
class StepSettings:
    """What a `Config` means for a training step."""

    memory: MemoryOptimizationConfig
    thresholds: Thresholds | None
    microbatches: int | None  # None if the planner chooses.
    takes_mean: bool  # If False, the gradient is the weighted sum over microbatches.
    compute_dtype: str | None  # None if nothing is cast.
    clip_norm: float | None
    skips_nonfinite: bool
    has_replicas: bool  # Devices do not synchronize: each trains a copy of its own.
    bucket_bytes: int | None  # None if gradients are reduced after the backward pass.
    returns_gradient: bool  # The step returns its gradient, for snapshots.
    metric_rules: Mapping[str, str]
    kept_precise: Sequence[str]  # Patterns for the leaves that are not cast.
    conjugates: bool

    @classmethod
    def of(cls, config: Config) -> "StepSettings":
        accumulation = config.accumulation
        strategy: Strategy = GradientCheckpointingStrategy.BALANCED
        if config.checkpointing is GradientCheckpointingStrategy.DISABLED:
            strategy = GradientCheckpointingStrategy.DISABLED
        elif accumulation is GradientAccumulationStrategy.CHECKPOINTING:
            strategy = GradientAccumulationStrategy.CHECKPOINTING
        is_mixed = accumulation is GradientAccumulationStrategy.MIXED_PRECISION
        is_overlapped = config.sync is GradSyncStrategy.OVERLAPPED
        return cls(
            memory=config.memory,
            thresholds=thresholds_of(strategy, config.memory),
            microbatches=None if config.microbatches == "auto" else int(config.microbatches),
            takes_mean=accumulation is not GradientAccumulationStrategy.STANDARD,
            compute_dtype=config.compute_dtype if is_mixed else None,
            clip_norm=config.clip_norm,
            skips_nonfinite=config.skip_nonfinite,
            has_replicas=config.sync is GradSyncStrategy.NO_SYNC,
            bucket_bytes=int(config.bucket_size) if is_overlapped else None,
            returns_gradient=config.snapshots is not None,
            metric_rules=config.combine_metrics or {},
            kept_precise=config.keep_precision,
            conjugates=config.conjugate,
        )

    @property
    def waits_for_norm(self) -> bool:
        """Whether no update can begin before every gradient has been seen."""
        return self.skips_nonfinite or self.clip_norm is not None
