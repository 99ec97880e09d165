"""The variants in which the compiler orders operations for memory rather than for speed."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from jaxckpt._levers.along_axis import AlongAxis
from jaxckpt._levers.offload import OffloadedSegment
from jaxckpt._search.lever import Recipe, uses
from jaxckpt._search.variant import Program, Stage, Variant
from jaxckpt._targets.hardware import GPU_PIPELINING

_MOST_NODES = 1000  # On a longer graph the lean schedule needs more memory, and compiles slowly.


@dataclasses.dataclass(frozen=True)
class LeanSchedule(Variant[Program]):
    activity = "rescheduling"
    stored_as = "lean_schedule"
    stage = Stage.LAST_RESORT  # This schedule only sometimes needs less memory.
    saves_by = "the scheduler for memory (enable_lifetime_optimization)"

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        is_offered = program.target.hardware.platform == "cpu"
        is_short = len(program.profile.costs) <= _MOST_NODES
        is_enabled = program.memory.enable_lifetime_optimization
        return [cls()] if is_offered and is_short and is_enabled else []

    def suits(self, recipe: Recipe) -> bool:
        return bool(recipe) and not uses(recipe, AlongAxis)  # With slices, memory would grow.

    @property
    def compiler_options(self) -> Mapping[str, Any]:
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


@dataclasses.dataclass(frozen=True)
class Unpipelined(Variant[Program]):
    """A GPU's loop waits for each offloaded value, and does not also hold the next trip's."""

    activity = "offloading without a pipeline"
    stored_as = "unpipelined"
    stage = Stage.LAST_RESORT
    saves_by = "waiting for each offloaded value"

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        return [cls()] if program.target.hardware.platform == "gpu" else []

    def suits(self, recipe: Recipe) -> bool:
        return uses(recipe, OffloadedSegment)

    @property
    def compiler_options(self) -> Mapping[str, Any]:
        return {GPU_PIPELINING: False}
