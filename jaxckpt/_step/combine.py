"""The gradient of a whole batch, from those of its microbatches and devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._backward.run import Interleaved
from jaxckpt._backward.schedule import marked
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._loss import Loss
from jaxckpt._step.microbatches import Split
from jaxckpt._step.objective import with_changes
from jaxckpt._step.placement import DATA
from jaxckpt._step.replicas import agree
from jaxckpt._step.state import TrainState
from jaxckpt._streaming.run import sum_on_host
from jaxckpt._sync.gradient import Sync
from jaxckpt._update import add_weighted, empty_sums, mean_of


class Group(NamedTuple):
    """Microbatches of one size, with their forward pass and the types of their loss."""

    trips: int
    size: int
    forward: Callable[[TrainState, Any, jax.Array | None], tuple[jax.Array, Any, Loss]]
    shapes: Loss


class _Sums(NamedTuple):
    grads: Any  # None before anything is added.
    reported: Any  # The loss and the metrics.
    weight: jax.Array
    changed: dict[int, jax.Array]


@dataclasses.dataclass(frozen=True)
class Combiner:
    groups: list[Group]
    split: Split
    mean: bool  # Or else the step is on a weighted sum. What is reported is a mean in either case.
    sync: Sync | None
    constrain: Callable[[Any], Any]  # Gives gradients the parameters' sharding.
    like_gradient: Callable[[TrainState], list[Any]]  # Arrays of the types of this device's.
    on_host: frozenset[int]  # The gradients whose sums wait in host memory, by position.
    adds_in_place: bool  # Each gradient is added to its sum as the backward pass makes it.
    is_marked: bool  # The caller weaves its own work into the backward pass, which is the only one.

    def __call__(self, state: TrainState, batch: Any, key: jax.Array | None) -> tuple[Any, Loss]:
        """The gradient is a weighted sum, unless there is only one term and `mean` is set."""
        has_sums = self.split.count > 1 or bool(self.on_host)
        if not has_sums and self.sync is None:
            return self._alone(state, batch, key)
        shapes, leaves = self.groups[0].shapes, jax.tree.leaves(state.model_state)
        sums = _Sums(
            self._no_gradient(state) if has_sums else None,
            jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (shapes.value, shapes.metrics)),
            jnp.zeros((), float),
            {at: leaves[at] for group in self.groups for at in group.shapes.model_state},
        )

        def add(group: Group, sums: _Sums, index: Any, reduce: bool = False) -> tuple[_Sums, None]:
            # The first microbatches are one row larger than the rest, if the count does not divide.
            size, larger = divmod(self.split.rows, self.split.count)
            rows = self.split.take(batch, index * size + jnp.minimum(index, larger), group.size)
            own_key = None if key is None else jax.random.fold_in(key, index)
            current = state.replace(model_state=with_changes(state.model_state, sums.changed))
            return self._add(sums, group, (current, rows, own_key), reduce), None

        # To be reduced while it is still being computed, the last microbatch leaves the loop.
        peeled = self.split.count == 1 or (self.sync is not None and self.sync.bucket_bytes)
        looped, first = self.split.count - bool(peeled), 0
        for group in self.groups:
            indices = jnp.arange(first, min(first := first + group.trips, looped))
            if len(indices):
                sums, _ = jax.lax.scan(functools.partial(add, group), sums, indices)
        if peeled:
            sums, _ = add(self.groups[-1], sums, looped, reduce=True)
        grads, reported, weight, changed = sums
        if self.sync is not None:
            grads = grads if peeled else self._placed(self.sync.reduce(grads))
            changed = {at: agree(leaf, weight != 0) for at, leaf in changed.items()}
            reported, weight = jax.lax.psum((reported, weight), DATA)
        value, metrics = mean_of(reported, weight)
        return grads, Loss(value, weight, metrics, changed)

    def _no_gradient(self, state: TrainState) -> list[jax.Array]:
        """Outside a loop, zeros need no place: the first sum is written where it belongs."""
        zeros = empty_sums(self.like_gradient(state))
        return self._placed(zeros) if self.split.count > 1 else self.constrain(zeros)

    def _placed(self, sums: list[jax.Array]) -> list[jax.Array]:
        pairs = enumerate(zip(sums, self.constrain(sums), strict=True))
        return [
            sum_on_host(total) if at in self.on_host else placed for at, (total, placed) in pairs
        ]

    def _alone(self, state: TrainState, batch: Any, key: jax.Array | None) -> tuple[Any, Loss]:
        """One microbatch and nothing to reduce: its gradient needs no accumulator."""
        value, pull_back, loss = self.groups[0].forward(state, batch, key)
        (grads,) = (marked(pull_back) if self.is_marked else pull_back)(jnp.ones_like(value))
        weight = jnp.asarray(self._weigh(self.groups[0], loss), float)
        if not self.mean and loss.weight is not None:
            grads = add_weighted(empty_sums(grads), grads, weight)
        return self.constrain(grads), loss._replace(weight=weight)

    def _weigh(self, group: Group, loss: Loss) -> Any:
        if loss.weight is not None:
            return loss.weight
        # In a sum, a microbatch counts once, however many devices share it.
        devices = 1 if self.sync is None else jax.lax.axis_size(DATA)
        return float(group.size * self.split.blocks) if self.mean else 1 / devices

    def _add(self, sums: _Sums, group: Group, given: tuple[Any, ...], reduce: bool) -> _Sums:
        def add_gradient(grads: Any, *given: Any) -> tuple[Any, Loss]:
            value, pull_back, loss = group.forward(*given)
            pull_back = marked(pull_back) if self.is_marked or self.adds_in_place else pull_back
            weight = self._weigh(group, loss)
            if self.sync is None:
                return add_weighted(grads, pull_back(jnp.ones_like(value))[0], weight), loss
            return self.sync.add_gradient(grads, pull_back, value, weight, reduce=reduce)[0], loss

        if self.adds_in_place:
            grads, loss = Interleaved(add_gradient, sums.grads, *given).run()
        else:
            grads, loss = add_gradient(sums.grads, *given)
        weight = self._weigh(group, loss)
        reported = add_weighted(sums.reported, (loss.value, loss.metrics), weight)
        # Statistics of no rows are NaN. Counters and random streams move on in any case.
        changed = sums.changed | {
            at: jnp.where(weight == 0, sums.changed[at], new) if is_inexact(new) else new
            for at, new in loss.model_state.items()
        }
        return _Sums(self._placed(grads), reported, sums.weight + weight, changed)
