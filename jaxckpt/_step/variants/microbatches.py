"""The variant in which a step runs the loss on a few rows at a time, and sums the gradients."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.variant import Variant
from jaxckpt._step.inputs.placement import row_shards
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.program.step_program import StepProgram

_MOST_COUNTS = 8  # How many counts "auto" tries. Each costs a trace and a search.


@dataclasses.dataclass(frozen=True)
class Microbatches(Variant[StepProgram]):
    count: int

    activity = "splitting the batch"
    stored_as = "microbatches"

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable[Self]:
        """Offer counts under `"auto"`. If microbatches would repeat work, slices do better."""
        if program.job.settings.microbatches is not None:
            return []
        rows = BatchRows(batch := program.feeding.shapes).count // max(row_shards(batch), default=1)
        counts = _counts_to_weigh(max(rows, 1))
        return map(cls, counts) if counts and program.in_parts(counts[0]).microbatches > 1 else []

    def estimate(self, program: StepProgram) -> Estimate:
        """The accumulator. Each microbatch reads it and a gradient, and writes it again."""
        accumulator = program.gradient_bytes * (program.microbatches > 1)
        seconds = program.microbatches * 3 * accumulator / program.target.hardware.bytes_per_second
        return Estimate(kept=accumulator, peak=accumulator, seconds=seconds)

    def build(self, program: StepProgram) -> StepProgram:
        return program.in_parts(self.count)

    def to_stored(self) -> int:
        return self.count

    @classmethod
    def from_stored(cls, stored: Any) -> Self | None:
        return cls(stored) if stored and stored > 1 else None


def _counts_to_weigh(rows: int) -> list[int]:
    """Counts above 1, spread up to `rows`. Divisors are preferred, since they split evenly."""
    counts = set()
    for step in range(1, _MOST_COUNTS + 1):
        ideal = max(rows ** (step / _MOST_COUNTS), min(2.0, rows))
        near = range(int(ideal / 1.3) + 1, min(int(ideal * 1.3), rows) + 1)
        divisors = [count for count in near if rows % count == 0] or [round(ideal)]
        counts.add(min(divisors, key=lambda count: abs(count - ideal)))
    return sorted(counts - {0, 1})
