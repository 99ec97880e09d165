"""The gradient of a whole batch, as the sum of those of its trips and devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._loss import Loss
from jaxckpt._schedule.backward.interleave import Interleaved
from jaxckpt._schedule.backward.timetable import marked
from jaxckpt._schedule.streaming.stream import sum_on_host
from jaxckpt._schedule.sync import Sync
from jaxckpt._search.lever import Recipe
from jaxckpt._step.program.objective import Objective
from jaxckpt._step.program.trips import Group, Trips
from jaxckpt._step.state import TrainState
from jaxckpt._update import add_maximum, add_weighted, empty_sums


@dataclasses.dataclass(frozen=True)
class Combiner:
    trips: Trips
    recipe_for: Callable[[Objective], Recipe]
    maxima: frozenset[int]  # The gradients that combine by their maximum, by position.
    sync: Sync | None
    constrain: Callable[[Any], Any]  # Gives gradients the parameters' sharding.
    like_gradient: Callable[[TrainState], list[Any]]  # Arrays of the types of this device's.
    on_host: frozenset[int]  # The gradients whose sums wait in host memory, by position.
    adds_in_place: bool  # Each gradient is added to its sum as the backward pass makes it.
    is_marked: bool  # The caller weaves its own work into the backward pass, which is the only one.

    def __call__(self, state: TrainState) -> tuple[Any, Loss]:
        groups, grads = self.trips.groups, None
        count, carry = sum(group.trips for group in groups), self.trips.start()
        if count > 1 or self.on_host:
            # Outside a loop, zeros need no place: the first sum is written where it belongs.
            place = self._placed if count > 1 else self.constrain
            grads = place(empty_sums(self.like_gradient(state)))
        scale = None if state.loss_scale is None else state.loss_scale.scale
        add = functools.partial(self._add, scale)

        # To be reduced while it is still being computed, the last microbatch leaves the loop.
        peeled = bool(count == 1 or (self.sync is not None and self.sync.bucket_bytes))
        sums, start, runs = (grads, carry), 0, []
        for group in groups:
            indices = jnp.arange(start, min(start + group.trips, count - peeled))
            start += group.trips
            if len(indices):
                sums, kept = jax.lax.scan(functools.partial(add, group), sums, indices)
                runs.append(kept)
        if peeled:
            sums, kept = add(groups[-1], sums, count - 1, reduce=True)
            runs.append(jax.tree.map(lambda x: x[None], kept))
        grads, carry = sums
        if self.sync is not None and not peeled:
            grads = self._placed(self.sync.reduce(grads))
        return grads, self.trips.finish(carry, runs)

    def _placed(self, sums: list[jax.Array]) -> list[jax.Array]:
        pairs = enumerate(zip(sums, self.constrain(sums), strict=True))
        return [
            sum_on_host(total) if at in self.on_host else placed for at, (total, placed) in pairs
        ]

    def _added(self, sums: list[Any] | None, grads: list[Any], weight: Any) -> list[Any]:
        """One gradient that is not weighted needs no accumulator."""
        if sums is None and not isinstance(weight, jax.Array):
            return grads
        return [
            (add_maximum if at in self.maxima else add_weighted)(total, grad, weight)
            for at, (total, grad) in enumerate(zip(sums or empty_sums(grads), grads, strict=True))
        ]

    def _add(
        self, scale: Any, group: Group, sums: tuple[Any, Any], index: Any, reduce: bool = False
    ) -> tuple[tuple[Any, Any], Any]:
        """The gradient and the carry after one more trip, and what is kept of it."""
        recipe = self.recipe_for(group.objective)

        def add_gradient(grads: Any, arrays: list[Any], scale: Any) -> tuple[Any, list[Any]]:
            value, pull_back, results = group.objective.forward(recipe, arrays, scale)
            pull_back = marked(pull_back) if self.is_marked or self.adds_in_place else pull_back
            weight = self.trips.weight(group, results)
            if self.sync is None:
                return self._added(grads, pull_back(jnp.ones_like(value))[0], weight), results
            (grads,) = self.sync.add_gradient(grads, pull_back, value, weight, reduce=reduce)
            return grads, results

        given = sums[0], self.trips.arrays(group, sums[1], index), scale
        if self.adds_in_place:
            grads, results = Interleaved(add_gradient, *given).run()
        else:
            grads, results = add_gradient(*given)
        carry, kept = self.trips.after(group, sums[1], results)
        return (self._placed(grads), carry), kept
