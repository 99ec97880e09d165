"""The gradient of a whole batch, as the sum of those of its trips and devices."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxckpt._common.shardings import spec_of
from jaxckpt._graph.rewrite import rewritten
from jaxckpt._levers import LEVERS
from jaxckpt._loss import Loss
from jaxckpt._schedule.backward.interleave import Interleave
from jaxckpt._schedule.backward.timetable import marked
from jaxckpt._schedule.streaming.stream import sum_on_host
from jaxckpt._schedule.sync import Sync
from jaxckpt._search.lever import Recipe
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._step.inputs.placement import axis_names, data_dimension, dimension_on
from jaxckpt._step.inputs.storage import Storage
from jaxckpt._step.program.batching import Batching, Group, Trips
from jaxckpt._step.state import TrainState
from jaxckpt._update import add_maximum, add_weighted, empty_sums


class Combiner:
    """Sums the gradients of a step's trips and devices. With `is_used_early`, there is one trip,
    and a later rewrite moves each gradient's readers into its backward pass."""

    def __init__(self, batching: Batching, storage: Storage, is_used_early: bool) -> None:
        self._batching, self._job, self._storage = batching, batching.job, storage
        self._is_used_early = is_used_early
        self._weights = self._job.frozen.trained(self._job.state.params)
        self.gradients = storage.gradients(self._weights)  # Shapes.
        self._maxima = self._job.frozen.maxima(self.gradients)

    @functools.cached_property
    def _sync(self) -> Sync | None:
        """How the devices' gradients are summed, if the step itself does that."""
        job, scatters = self._job, dict(self._storage.scatters)
        if not job.placement.synchronizes:
            return None
        sharded = (at for at, x in enumerate(self._weights) if data_dimension(x) is not None)
        others = [str(x.axis) for x in job.placement.splits if x.axis != job.placement.axis]
        further = {
            at: tuple(axis for axis in others if dimension_on(leaf, axis) is None)
            for at, leaf in enumerate(self._weights)
        }
        axes = (job.placement.axis,)
        sync = Sync(axes, None, frozenset(sharded), maxima=self._maxima, further=further)
        if self._is_used_early or self._storage.moves_gradients:  # Buckets would delay them.
            return dataclasses.replace(sync, scatters=scatters, together=False)
        return dataclasses.replace(sync, bucket_bytes=job.settings.bucket_bytes)

    @property
    def _uses_buckets(self) -> bool:
        return self._sync is not None and self._sync.bucket_bytes is not None

    @property
    def adds_in_place(self) -> bool:
        """Whether each gradient goes to its sum, or its shard, as soon as it is made."""
        is_summed = self._batching.count > 1 or self._storage.moves_gradients
        return is_summed and not (self._is_used_early or self._uses_buckets or self._job.evaluates)

    def __call__(self, recipe: Recipe, state: TrainState, batch: Any, key: Any) -> tuple[Any, Loss]:
        groups, count = self._batching.groups, self._batching.count
        trips, grads = self._batching.trips(state, batch, key), None
        carry = trips.start()
        if count > 1 or self._storage.gradients_on_host:
            # Outside a loop, the zeros need not go to the host: the first sum is written there.
            place = self._placed if count > 1 else self.constrained
            grads = place(empty_sums(self._like_gradient(state)))
        scale = None if state.loss_scale is None else state.loss_scale.scale
        add = functools.partial(self._add, trips, recipe, scale)

        # The last microbatch runs after the loop, so that its backward pass overlaps the reduction.
        peeled = count == 1 or self._uses_buckets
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
        if self._sync is not None and not peeled:
            grads = self._placed(self._sync.reduce(grads))
        return grads, trips.finish(carry, runs)

    def constrained(self, grads: list[Any]) -> list[Any]:
        """Give `grads` the parameters' sharding, over the axes that the compiler may choose."""
        auto = set(jax.sharding.get_abstract_mesh().auto_axes)

        def constrain(grad: jax.Array, param: Any) -> jax.Array:
            entries = map(axis_names, spec_of(param))
            spec = P(*(tuple(a for a in e if a in auto) or None for e in entries))
            return jax.lax.with_sharding_constraint(grad, P(*spec[self._job.placement.replicas :]))

        return list(map(constrain, grads, self.gradients)) if auto else grads

    def _like_gradient(self, state: TrainState) -> list[Any]:
        """Arrays with the shapes of this device's gradient."""
        leaves = self._job.frozen.trained(state.params)
        for at, dim in self._storage.scatters:
            leaves[at] = self._job.placement.split.take(leaves[at], dim, 0)
        return leaves

    def _placed(self, sums: list[jax.Array]) -> list[jax.Array]:
        placed = self.constrained(sums)
        on_host = self._storage.gradients_on_host
        return [sum_on_host(x) if at in on_host else placed[at] for at, x in enumerate(sums)]

    def _recipe_for(self, group: Group, recipe: Recipe) -> Recipe:
        """`recipe`, or the leanest one if the group's graph differs, as it may for a single row."""
        own, first = group.objective.profile, self._batching.groups[0].objective.profile
        if not recipe or own.graph.structure == first.graph.structure:
            return recipe
        return UncheckedSearch(own, self._job.target, LEVERS).by_budget(0).recipe

    def _added(self, sums: list[Any] | None, grads: list[Any], weight: Any) -> list[Any]:
        """Add weighted `grads` to `sums`. A single gradient with no weight needs no accumulator."""
        if sums is None and not isinstance(weight, jax.Array):
            return grads
        return [
            (add_maximum if at in self._maxima else add_weighted)(total, grad, weight)
            for at, (total, grad) in enumerate(zip(sums or empty_sums(grads), grads, strict=True))
        ]

    def _add(
        self,
        trips: Trips,
        recipe: Recipe,
        scale: Any,
        group: Group,
        sums: tuple[Any, Any],
        index: Any,
        reduce: bool = False,
    ) -> tuple[tuple[Any, Any], Any]:
        """Run one more trip. Returns the new gradient and carry, and what is kept of the trip."""
        recipe, (grads, carry) = self._recipe_for(group, recipe), sums

        def add_gradient(grads: Any, arrays: list[Any], scale: Any) -> tuple[Any, list[Any]]:
            value, pull_back, results = group.objective.forward(recipe, arrays, scale)
            if self._is_used_early or self.adds_in_place:
                pull_back = marked(pull_back)
            weight = trips.weight(group, results)
            if self._sync is None:
                return self._added(grads, pull_back(jnp.ones_like(value))[0], weight), results
            (grads,) = self._sync.add_gradient(grads, pull_back, value, weight, reduce=reduce)
            return grads, results

        in_place = [Interleave(len(grads or ()))] if self.adds_in_place else []
        arrays = trips.arrays(group, carry, index)
        grads, results = rewritten(add_gradient, in_place)(grads, arrays, scale)
        carry, kept = trips.after(group, carry, results)
        return (self._placed(grads), carry), kept
