"""Batching in which microbatches add up to the whole batch's loss: see `_partition/stages.py`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._errors import ConfigError
from jaxckpt._graph.interpreter import first_values
from jaxckpt._loss import Loss
from jaxckpt._partition.sharded_weights import Gatherer
from jaxckpt._partition.stages import Loop, Stages
from jaxckpt._rewrites.trace import LossRewrite
from jaxckpt._search.lever import Remark
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.program.batching import Batching, Group, Trips, blocks_of
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.loss_rewrites import GatherWeights, InLoops, OneMicrobatch
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.step_remarks import between_microbatches
from jaxckpt._step.program.whole import inputs_of
from jaxckpt._step.state import TrainState


class OneLoss(Batching):
    @property
    def share(self) -> Share:
        return self.job.share()

    @functools.cached_property
    def _stages(self) -> Stages | None:
        """How a device runs its share in microbatches, if it does."""
        job = self.job
        if self.parts == 1 or not job.settings.takes_mean:
            return None
        if (rows := BatchRows(job.batch)).by_path and not rows.count:
            raise ConfigError(f"microbatches: {rows.main} has no rows. Leave an empty batch out.")
        if self.parts not in (share := self.share).stages:
            blocks = blocks_of(self.feeding.shapes, job.placement)
            job.as_one_device(lambda *_: share.add_stages(self.parts, blocks))
        return share.stages[self.parts]

    @property
    def count(self) -> int:
        return self._stages.split.count if self._stages and self._stages.only_loop else 1

    @functools.cached_property
    def groups(self) -> list[Group]:
        stages, splitting = self._stages, list[LossRewrite]()
        if stages and stages.only_loop:
            splitting.append(OneMicrobatch(stages.only_loop))
        elif stages and stages.loops:
            splitting.append(InLoops(stages, widens=not self.job.gathering))
        return [Group(self.count, self.objective(self.share, *splitting), self.share)]

    @functools.cached_property
    def feeding(self) -> Feeding:
        job = self.job
        if not (job.placement.synchronizes and self.share.split):
            return Feeding(job.batch, {})
        first, count = len(jax.tree.leaves(job.state.params)), len(jax.tree.leaves(job.batch))
        if job.layouts:
            dims = {each.axis: each.inputs[first:][:count] for each in job.layouts}
            return Feeding.in_even_parts(jax.tree.map(job.placement.whole, job.batch), dims)
        return Feeding.of(job.batch, self.share.dims[first:][:count], [(self.share.split, 1)])

    def trips(self, state: TrainState, batch: Any, key: Any) -> Trips:
        if self._stages and self._stages.only_loop:
            return _TermTrips(self.job, state, batch, key, self._stages, self._stages.only_loop)
        return _OneTrip(self.job, state, batch, key)

    def remarks(self) -> Iterator[Remark]:
        if self.parts in self.share.stages:
            yield from between_microbatches(self._stages)


class _OneTrip(Trips):
    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        return inputs_of(self._state, self._batch, self._key)

    def after(self, group: Group, carry: Any, results: list[Any]) -> tuple[Any, Any]:
        return self._loss_of(group.share, results), None

    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        return carry


class _TermTrips(Trips):
    """Each trip makes one microbatch's term of the loss."""

    def __init__(
        self, job: Job, state: TrainState, batch: Any, key: Any, stages: Stages, loop: Loop
    ) -> None:
        super().__init__(job, state, batch, key)
        self._stages, self._loop = stages, loop
        self._inputs = arrays = inputs_of(state, batch, key)
        # Weights are gathered lazily over the first mesh axis only. XLA drops unused gathers.
        first, *others = job.gathering or [GatherWeights((), job.placement.split)]
        for each in others:
            gatherer = Gatherer(stages.graph, each.split)
            arrays = list(map(gatherer.whole, gatherer.as_shards(arrays, each.dims)))
        self._gatherer = Gatherer(stages.graph, first.split)
        self._values = first_values(stages.graph, self._gatherer.as_shards(arrays, first.dims))
        ahead = [value for value, _ in loop.extras]
        stages.make(ahead, self._values, self._gatherer.apply)
        self._ahead = {value: self._gatherer.whole(self._values[value]) for value in ahead}

    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        index = jnp.asarray(index, jnp.int32)
        pieces = self._loop.pieces(self._loop.extras, self._values | self._ahead, index)
        return [*self._inputs, *pieces, index]

    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        terms, *parts = [jnp.concatenate(stacks) for stacks in zip(*runs, strict=True)]
        made = self._loop.joined(parts) | {self._stages.graph.outputs[0]: terms.sum(0)}
        results = self._stages.finish(self._values | made, self._gatherer.apply)
        return self._loss_of(self._job.share(), list(map(self._gatherer.whole, results)))
