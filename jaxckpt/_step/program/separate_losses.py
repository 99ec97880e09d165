"""Batching under `accumulation="standard"`. Each microbatch has its own loss and key, and gets the
model state that the previous one left."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.window import Window
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.shardings import replicated
from jaxckpt._loss import Loss
from jaxckpt._rewrites.trace import LossRewrite
from jaxckpt._search.lever import Remark
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.program.batching import Batching, Group, Trips, blocks_of
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.metrics import Metrics, Tally
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.step_remarks import in_one_loop
from jaxckpt._step.program.whole import inputs_of
from jaxckpt._step.state import TrainState, changeable, parted_changes, with_changes


@dataclasses.dataclass(frozen=True, eq=False)
class SeparateLosses(Batching):
    """Microbatches with a loss each. Rows that lie on several devices form that many `blocks`. A
    microbatch takes equally many rows from each block, so that no row moves between devices."""

    rows: int  # In one block.
    blocks: int

    @classmethod
    def of(cls, job: Job, parts: int, added: tuple[LossRewrite, ...]) -> "SeparateLosses | None":
        """The batching, or None if the batch has only one loss."""
        if parts == 1 or job.settings.takes_mean:
            return None
        found, placement = BatchRows(job.batch), job.placement
        found.check_all_equal()
        rows = found.count // (placement.devices if placement.replicas else 1)
        blocks = 1 if placement.synchronizes else blocks_of(job.batch, placement)
        blocks = blocks if parts * blocks <= rows else 1
        return cls(job, parts, added, rows // blocks, blocks) if rows // blocks > 1 else None

    @property
    def count(self) -> int:
        return min(self.parts, self.rows)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Pairs of a count of microbatches and the rows each takes of a block, the larger first."""
        size, larger = divmod(self.rows, self.count)
        return [(n, size) for n, size in ((larger, size + 1), (self.count - larger, size)) if n]

    @property
    def share(self) -> Share:
        return self._share(self.sizes[0][1])

    def _share(self, size: int) -> Share:
        return self.job.share(size * self.blocks, lambda batch: self.take(batch, 0, size))

    @functools.cached_property
    def groups(self) -> list[Group]:
        shares = ((trips, self._share(size)) for trips, size in self.sizes)
        return [Group(trips, self.objective(share), share) for trips, share in shares]

    @functools.cached_property
    def feeding(self) -> Feeding:
        batch = self.job.batch
        if not self.job.placement.synchronizes:
            return Feeding(batch, {})
        pieces = [(self._share(size).split, size) for n, size in self.sizes for _ in range(n)]
        leaves, own = jax.tree.leaves(batch), len(jax.tree.leaves(Feed.of(batch).batch))
        dims = tuple(0 if x.shape and at < own else None for at, x in enumerate(leaves))
        return Feeding.of(batch, dims, [(split, size) for split, size in pieces if split])

    def trips(self, state: TrainState, batch: Any, key: Any) -> Trips:
        return _SeparateTrips(self, state, batch, key)

    def remarks(self) -> Iterator[Remark]:
        yield in_one_loop(self.count)

    def take(self, batch: Any, start: Any, size: int) -> Any:
        """The microbatch of `size` rows from `start` in each block."""

        def rows(x: jax.Array) -> jax.Array:
            first, *rest = jax.typeof(x).sharding.spec or [None]
            x = jax.reshard(x, jax.P(None, *rest)) if first and self.blocks == 1 else x
            return Window(start, size, len(x) // self.blocks, self.blocks).take(x, 0)

        feed = Feed.of(batch)
        return feed.with_batch(jax.tree.map(lambda x: rows(x) if x.shape else x, feed.batch))

    def joined(self, runs: list[Metrics]) -> Metrics:
        """Concatenate metrics in the batch's order. Each run has a leading axis of microbatches."""

        def join(*stacks: jax.Array) -> jax.Array:
            stacks = tuple(map(replicated, stacks))
            rest = stacks[0].shape[2:]
            by_block = (x.reshape(len(x), self.blocks, -1, *rest).swapaxes(0, 1) for x in stacks)
            parts = [x.reshape(self.blocks, -1, *rest) for x in by_block]
            return jnp.concatenate(parts, 1).reshape(-1, *rest)

        return jax.tree.map(join, *runs)


class _SeparateTrips(Trips):
    """Trips that carry a `Tally` of the losses so far, and the model state's changing leaves."""

    def __init__(self, batching: SeparateLosses, state: TrainState, batch: Any, key: Any) -> None:
        super().__init__(batching.job, state, batch, key)
        self._batching, self._groups = batching, batching.groups
        self._sizes = {x.share: n for x, (_, n) in zip(self._groups, batching.sizes, strict=True)}

    def _own_rows(self, group: Group) -> int:
        """How many rows of a block this device has in each of the group's trips."""
        split, size = group.share.split, self._sizes[group.share]
        return split.narrow(size) if split else size

    def start(self) -> Any:
        leaves, rules, blocks = changeable(self._state), self._job.rules, self._batching.blocks
        shapes = {n * blocks: dict(share.shapes.metrics or {}) for share, n in self._sizes.items()}
        rules.check_shapes(shapes)
        changed = {at: leaves[at] for share in self._sizes for at in share.shapes.model_state}
        return Tally.empty(rules, self._groups[0].share.shapes), changed

    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        larger, smaller = map(self._own_rows, (self._groups[0], self._groups[-1]))
        start = index * smaller + jnp.minimum(index, self._groups[0].trips) * (larger - smaller)
        state, changes = self._state, parted_changes(self._state, carry[1])
        state = state.replace(
            model_state=with_changes(state.model_state, changes.model_state),
            params=with_changes(state.params, changes.params),
        )
        key = None if self._key is None else jax.random.fold_in(self._key, index)
        return inputs_of(state, self._batching.take(self._batch, start, self._own_rows(group)), key)

    def after(self, group: Group, carry: Any, results: list[Any]) -> tuple[Any, Any]:
        (tally, changed), rules = carry, self._job.rules
        loss = self._loss_of(group.share, results)
        # Statistics of no rows are NaN. Counters and random streams move on in any case.
        changed = changed | {
            at: jnp.where(loss.weight == 0, changed[at], new) if is_inexact(new) else new
            for at, new in loss.model_state.items()
        }
        return (tally.plus(rules, loss), changed), rules.rows(dict(loss.metrics or {}))

    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        return carry[0].total(self._batching.joined(runs))._replace(model_state=carry[1])
