"""The runs of the objective that make up one step: what each is given, and what they add up to."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._axes.node_parts import part_of
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.interpreter import first_values
from jaxckpt._loss import Loss
from jaxckpt._partition.sharded_weights import Gatherer, as_shards
from jaxckpt._partition.stages import Stages
from jaxckpt._step.inputs.placement import data_dimension
from jaxckpt._step.program.job import StepLoss
from jaxckpt._step.program.metrics import Tally, joined_rows
from jaxckpt._step.program.objective import Objective
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.whole import inputs_of
from jaxckpt._step.state import TrainState, changeable, with_changes


class Group(NamedTuple):
    """Consecutive trips of one shape."""

    trips: int
    objective: Objective
    share: Share
    size: int = 0  # For `SeparateLosses`: the rows that a trip takes from each block.


def trips_of(loss: StepLoss, parts: int, state: TrainState, batch: Any, key: Any) -> "Trips":
    if loss.split(parts):
        return SeparateLosses(loss, parts, state, batch, key)
    return (TermsOfOneLoss if loss.trips(parts) > 1 else OneTrip)(loss, parts, state, batch, key)


class Trips(abc.ABC):
    """For one device's `state` and `batch`. Each trip gets a carry, and hands on the next."""

    def __init__(self, loss: StepLoss, parts: int, state: TrainState, batch: Any, key: Any) -> None:
        self._loss, self._parts = loss, parts
        self._state, self._batch, self._key = state, batch, key

    @property
    def groups(self) -> list[Group]:
        loss, parts = self._loss, self._parts
        return [Group(loss.trips(parts), loss.objective(parts), loss.share())]

    def start(self) -> Any:
        return None

    @abc.abstractmethod
    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        """The objective's inputs."""

    def weight(self, group: Group, results: list[Any]) -> Any:
        """What a trip's gradient is multiplied by."""
        weight = None if self._loss.settings.takes_mean else group.share.loss_of(results).weight
        return 1.0 if weight is None else weight

    def after(self, group: Group, carry: Any, results: list[Any]) -> tuple[Any, Any]:
        """The next carry, and what is to be kept of this trip."""
        return carry, results

    @abc.abstractmethod
    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        """Each of `runs` has what was kept of some trips, stacked."""

    def _loss_of(self, share: Share, results: Sequence[Any]) -> Loss:
        """With a weight, and with this device's shard of any sharded leaf that has changed."""
        loss, placement = share.loss_of(results), self._loss.placement
        if share.division:
            loss = loss._replace(value=jax.lax.psum(loss.value, placement.axis))
        changed, stored = dict(loss.model_state), changeable(self._loss.state)
        for at, leaf in changed.items() if placement.synchronizes else ():
            if (dim := data_dimension(stored[at])) is not None:
                index = jax.lax.axis_index(placement.axis)
                changed[at] = part_of(leaf, dim, index, placement.devices)
        rows = (share.rows or 1) if self._loss.settings.takes_mean else 1
        weight = jnp.asarray(rows if loss.weight is None else loss.weight, float)
        return loss._replace(weight=weight, model_state=changed)


class OneTrip(Trips):
    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        return inputs_of(self._state, self._batch, self._key)

    def after(self, group: Group, carry: Any, results: list[Any]) -> tuple[Any, Any]:
        return self._loss_of(group.share, results), None

    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        return carry


class TermsOfOneLoss(Trips):
    """Exact microbatches: see `_partition/stages.py`."""

    def start(self) -> None:
        stages = self._loss.stages(self._parts)
        assert stages and stages.only_loop
        self._stages: Stages = stages
        self._loop, self._gatherer = stages.only_loop, Gatherer(self._loss.placement.axis)
        self._apply = functools.partial(self._gatherer.apply, stages.graph)
        self._inputs = inputs_of(self._state, self._batch, self._key)
        self._values = first_values(stages.graph, as_shards(self._inputs, self._loss.sharded_dims))
        ahead = [value for value, _ in self._loop.extras]
        stages.make(ahead, self._values, self._apply)
        self._ahead = {value: self._gatherer.whole(self._values[value]) for value in ahead}

    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        index = jnp.asarray(index, jnp.int32)
        pieces = self._loop.pieces(self._loop.extras, self._values | self._ahead, index)
        return [*self._inputs, *pieces, index]

    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        terms, *parts = [jnp.concatenate(stacks) for stacks in zip(*runs, strict=True)]
        made = self._loop.joined(parts) | {self._stages.graph.outputs[0]: terms.sum(0)}
        results = self._stages.finish(self._values | made, self._apply)
        return self._loss_of(self._loss.share(), list(map(self._gatherer.whole, results)))


class SeparateLosses(Trips):
    """Under `"standard"`. Each has its own key, and gets the model state of the one before."""

    @property
    def groups(self) -> list[Group]:
        loss, split = self._loss, self._loss.split(self._parts)
        assert split

        def group(trips: int, size: int) -> Group:
            share = loss.share(split, size)
            own = share.division.narrow(size) if share.division else size
            return Group(trips, loss.objective(self._parts, size), share, own)

        return [group(*each) for each in split.sizes]

    def start(self) -> Any:
        groups, leaves, rules = self.groups, changeable(self._state), self._loss.rules
        split = self._loss.split(self._parts)
        assert split
        self._split = split
        pairs = zip(split.sizes, groups, strict=True)
        rules.check_shapes(
            {n * split.blocks: dict(x.share.shapes.metrics or {}) for (_, n), x in pairs}
        )
        changed = {at: leaves[at] for group in groups for at in group.share.shapes.model_state}
        return Tally.empty(rules, groups[0].share.shapes), changed

    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        first, last = self.groups[0], self.groups[-1]
        start = index * last.size + jnp.minimum(index, first.trips) * (first.size - last.size)
        state = self._state.replace(model_state=with_changes(self._state.model_state, carry[1]))
        key = None if self._key is None else jax.random.fold_in(self._key, index)
        return inputs_of(state, self._split.take(self._batch, start, group.size), key)

    def after(self, group: Group, carry: Any, results: list[Any]) -> tuple[Any, Any]:
        (tally, changed), rules = carry, self._loss.rules
        loss = self._loss_of(group.share, results)
        # Statistics of no rows are NaN. Counters and random streams move on in any case.
        changed = changed | {
            at: jnp.where(loss.weight == 0, changed[at], new) if is_inexact(new) else new
            for at, new in loss.model_state.items()
        }
        return (tally.plus(rules, loss), changed), rules.rows(dict(loss.metrics or {}))

    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        return carry[0].total(joined_rows(runs, self._split))._replace(model_state=carry[1])
