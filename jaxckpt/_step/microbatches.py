"""Splitting a batch's rows into microbatches."""

import dataclasses
import math
from typing import Any

import jax

from jaxckpt._step.feed import Feed
from jaxckpt._step.placement import Placement, row_shards
from jaxckpt._step.rows import BatchRows


@dataclasses.dataclass(frozen=True)
class Split:
    """The rows that the loss sees, as `count` microbatches.

    Rows that lie on several devices form that many `blocks`. Each microbatch takes as many rows
    from each block, so that none moves.
    """

    count: int
    rows: int  # In one block.
    blocks: int = 1
    padding: int = 0  # On this many devices, the last ones, the last row does not count.

    @classmethod
    def of(cls, batch: Any, count: int, placement: Placement) -> "Split":
        found, padding = BatchRows(batch), Feed.of(batch).padding
        if count == 1:  # With nothing to split, the arrays need not agree.
            return cls(1, max(found.count // placement.devices, 1), padding=padding)
        found.check_all_equal()
        rows = found.count // placement.devices
        blocks = math.lcm(*row_shards(batch)) // placement.devices
        blocks = blocks if count * blocks <= rows else 1
        return cls(count, rows // blocks, blocks, padding)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """How many microbatches take how many rows of a block. The larger size comes first."""
        size, larger = divmod(self.rows, self.count)
        return [(n, size) for n, size in ((larger, size + 1), (self.count - larger, size)) if n]

    @property
    def short_size(self) -> int:
        """That of the last microbatch on a device with padding, or 0 if there is none."""
        return self.sizes[-1][1] - 1 if self.padding else 0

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

        if self.count == 1 and size == self.rows:
            return batch
        feed = Feed.of(batch)
        return feed.with_batch(jax.tree.map(lambda x: rows(x) if x.shape else x, feed.batch))
