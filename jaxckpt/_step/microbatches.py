"""Splitting a batch's rows into microbatches."""

import dataclasses
import math
from typing import Any

import jax

from jaxckpt._errors import ConfigError
from jaxckpt._step.placement import Placement, batch_rows, row_shards
from jaxckpt._trees import by_path

_MOST_COUNTS = 8  # How many counts "auto" weighs. Each costs a trace and a search.


@dataclasses.dataclass(frozen=True)
class Split:
    """The rows that the loss sees, as `count` microbatches.

    Rows that lie on several devices form that many `blocks`. Each microbatch takes as many rows
    from each block, so that none moves.
    """

    count: int
    rows: int  # In one block.
    blocks: int = 1

    @classmethod
    def of(cls, batch: Any, count: int, placement: Placement) -> "Split":
        if count == 1:  # With nothing to split, the arrays need not agree.
            _, rows = batch_rows(batch)
            return cls(1, max(rows // placement.devices, 1))
        arrays = {path: x for path, x in by_path(batch, "batch").items() if x.shape}
        rows = count_rows(batch) // placement.devices
        if count > rows:
            where = " on each device" if placement.devices > 1 else ""
            raise ConfigError(
                f"microbatches: {count} is more than the {rows} rows of {next(iter(arrays))}"
                f"{where}. Give {rows} at most, or a larger batch."
            )
        blocks = math.lcm(*map(row_shards, arrays.values())) // placement.devices
        blocks = blocks if count * blocks <= rows else 1
        return cls(count, rows // blocks, blocks)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """How many microbatches take how many rows of a block. The larger size comes first."""
        size, larger = divmod(self.rows, self.count)
        return [(n, size) for n, size in ((larger, size + 1), (self.count - larger, size)) if n]

    def take(self, batch: Any, start: Any, size: int) -> Any:
        """The microbatch of `size` rows from `start` in each block."""

        def rows(x: jax.Array) -> jax.Array:
            if self.blocks == 1:
                first, *rest = jax.typeof(x).sharding.spec or [None]
                x = x if first is None else jax.reshard(x, jax.P(None, *rest))
                return jax.lax.dynamic_slice_in_dim(x, start, size)
            blocks = x.reshape(self.blocks, self.rows, *x.shape[1:])
            taken = jax.lax.dynamic_slice_in_dim(blocks, start, size, 1)
            return taken.reshape(self.blocks * size, *x.shape[1:])

        return (
            batch if self.count == 1 else jax.tree.map(lambda x: rows(x) if x.shape else x, batch)
        )


def count_rows(batch: Any) -> int:
    """The size of the leading axis. Scalars have none, and go to every microbatch."""
    sizes = {path: x.shape[0] for path, x in by_path(batch, "batch").items() if x.shape}
    if not sizes:
        raise ConfigError("microbatches: the batch holds no array with rows to split.")
    first, rows = next(iter(sizes.items()))
    for path, size in sizes.items():
        if size != rows:
            raise ConfigError(
                f"microbatches: {path} has {size} rows, but {first} has {rows}. Give every array "
                "the same leading size, and put what is not per row in model_state."
            )
    return rows


def counts_to_weigh(rows: int) -> list[int]:
    """Counts above 1, spread up to `rows`. One that divides needs one loop rather than two."""
    counts = set()
    for step in range(1, _MOST_COUNTS + 1):
        ideal = max(rows ** (step / _MOST_COUNTS), min(2.0, rows))
        near = range(int(ideal / 1.3) + 1, min(int(ideal * 1.3), rows) + 1)
        divisors = [count for count in near if rows % count == 0] or [round(ideal)]
        counts.add(min(divisors, key=lambda count: abs(count - ideal)))
    return sorted(counts - {0, 1})
