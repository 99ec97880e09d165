"""Splitting a batch under `accumulation="standard"`, where each microbatch has its own loss."""

import dataclasses
import math
from typing import Any

import jax

from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.placement import Placement, row_shards
from jaxckpt._step.inputs.rows import BatchRows


def blocks_of(batch: Any, placement: Placement) -> int:
    """Over how many devices the compiler spreads the rows that a device's loss sees."""
    return max(math.lcm(*row_shards(batch)) // placement.devices, 1)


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
        found = BatchRows(batch)
        found.check_all_equal()
        rows = found.count // (placement.devices if placement.replicas else 1)
        blocks = 1 if placement.synchronizes else blocks_of(batch, placement)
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

        feed = Feed.of(batch)
        return feed.with_batch(jax.tree.map(lambda x: rows(x) if x.shape else x, feed.batch))
