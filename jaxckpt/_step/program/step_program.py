"""The whole step as one program, for one shape of state and batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jaxckpt._axes.node_parts import part_of
from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import device_bytes, is_on_host, spec_of
from jaxckpt._common.trees import by_path
from jaxckpt._levers import LEVERS
from jaxckpt._loss import Loss
from jaxckpt._partition.sharded_update import on_shards
from jaxckpt._rewrites.trace import Trace
from jaxckpt._schedule.backward.interleave import Interleaved
from jaxckpt._schedule.backward.timetable import Schedule
from jaxckpt._schedule.prefetch import prefetching
from jaxckpt._schedule.streaming.stream import MOST_KEPT
from jaxckpt._schedule.sync import Sync
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.fetches import Fetches
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._search.variant import Contents, Program
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.hosting import Hosting, on_host, part_bytes, streaming_step
from jaxckpt._step.inputs.placement import (
    axis_names,
    data_dimension,
    data_spec,
    one_replica,
    sharded_along,
)
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.program.combine import Combiner
from jaxckpt._step.program.job import StepLoss
from jaxckpt._step.program.metrics import Metrics
from jaxckpt._step.program.objective import Objective
from jaxckpt._step.program.replicas import sketch
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.tie_remarks import (
    between_devices,
    between_microbatches,
    in_one_loop,
    of_trials,
)
from jaxckpt._step.program.trips import trips_of
from jaxckpt._step.program.update import GRADIENT, Update
from jaxckpt._step.program.whole import inputs_of
from jaxckpt._step.state import TrainState, changeable, positions_of

CHECKS = "jaxckpt.checks"  # Among the metrics, for a loss that calls `checkify.check`.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StepProgram(Program):
    loss: StepLoss
    parts: int = 1  # How many microbatches were asked for. `microbatches` counts the trips.
    hosting: Hosting = Hosting()
    # If it updates during the backward pass: how many of those it takes. Otherwise 0.
    passes: int = 0
    gradient_share: float = 1  # The most of the gradient that exists at once.
    # The gradients that are sharded though their weights are not: a position and a dimension each.
    scatters: tuple[tuple[int, int], ...] = ()

    returns_gradients = False

    @property
    def objective(self) -> Objective:
        """The one that recipes are for."""
        return self.loss.objective(self.parts)

    @property
    def share(self) -> Share:
        return self.loss.largest_share(self.parts)

    @functools.cached_property
    def feeding(self) -> Feeding:
        return self.loss.feeding(self.parts)

    def in_parts(self, parts: int) -> Self:
        return dataclasses.replace(self, parts=parts, microbatches=self.loss.trips(parts))

    def remarks(self) -> Iterator[Remark]:
        placement = self.loss.placement
        if placement.spreads_batch and not placement.data_parallel:
            yield (
                "rows",
                "split by the compiler, since jaxckpt cannot follow them through this loss",
            )
        yield from between_devices(self.share.demand)
        yield from of_trials(self.share.tried)
        if self.loss.split(self.parts):
            yield in_one_loop(self.microbatches)
        elif self.parts in self.share.stages:
            yield from between_microbatches(self.share.stages[self.parts])

    @property
    def profile(self) -> Profile:
        return self.objective.profile

    @property
    def traced_loss(self) -> Trace:
        return self.objective.traced

    def with_loss(self, rewrite: Callable[[Trace], Trace]) -> Self:
        loss = self.loss.traced_alike(rewrites=(*self.loss.rewrites, rewrite))
        return dataclasses.replace(self, loss=loss)

    @property
    def donates(self) -> bool:
        """A check that fails is an exception, after which the caller has only the old state."""
        return self.memory.enable_in_place_operations and not self.share.has_checks

    @functools.cached_property
    def stored_state(self) -> TrainState:
        """The shapes of the state, as the compiled step takes and returns it."""
        return on_host(self.loss.state, self.hosting.state, self.target)

    @property
    def changed_leaves(self) -> set[int]:
        """The positions in the state of the leaves that the loss changes."""
        places = changeable(positions_of(self.loss.state))
        return {places[at] for at in self.share.shapes.model_state}

    @property
    def unchanged_leaves(self) -> list[int]:
        """The positions in the state of the weights that neither the loss nor an update changes."""
        places, changed = positions_of(self.loss.state), self.changed_leaves
        params, others = jax.tree.leaves(places.params), jax.tree.leaves(places.model_state)
        kept = others + [params[at] for at in self.loss.frozen.unchanged]
        return [place for place in kept if place not in changed]

    @functools.cached_property
    def gradients(self) -> list[Any]:
        """The shapes of a combined gradient."""
        trained, scatters = self.loss.frozen.trained(self.loss.state.params), dict(self.scatters)
        wide = (leaf.update(dtype=sum_dtype(leaf.dtype)) for leaf in trained)
        return [
            sharded_along(x, scatters[at]) if at in scatters else x for at, x in enumerate(wide)
        ]

    @property
    def gradient_bytes(self) -> int:
        """What one device holds of it."""
        return device_bytes(
            [x for at, x in enumerate(self.gradients) if at not in self.hosting.gradients]
        )

    @property
    def on_host(self) -> tuple[list[int], int]:
        state = [device_bytes(x) for x in jax.tree.leaves(self.stored_state) if is_on_host(x)]
        summed = device_bytes([self.gradients[at] for at in self.hosting.gradients])
        return self.copies_of_state * state, summed

    @functools.cached_property
    def transfer_seconds(self) -> float:
        loss, rate = self.loss, self.target.hardware.host_bytes_per_second
        given = loss.frozen.unchanged, self.microbatches, self.backward_passes
        return self.hosting.crossing_bytes(loss.state, self.gradients, *given) / rate if rate else 0

    @functools.cached_property
    def fetches(self) -> Fetches:
        state = self.stored_state
        pairs = zip(
            self.profile.graph.inputs, inputs_of(state, self.loss.batch, state.key), strict=False
        )
        hosted = frozenset(value for value, leaf in pairs if is_on_host(leaf))
        return Fetches(hosted, MOST_KEPT * part_bytes(state)) if hosted else Fetches()

    @property
    def backward_passes(self) -> int:
        return max(self.passes, 1)

    @property
    def holds_gradients(self) -> bool:
        return not (self.passes or self._adds_in_place)

    @property
    def copies_of_state(self) -> int:
        return 1 if self.donates else 2

    @property
    def fixed_bytes(self) -> int:
        on_device = [x for x in jax.tree.leaves(self.stored_state) if not is_on_host(x)]
        return self.copies_of_state * device_bytes(on_device) + device_bytes(self.feeding.shapes)

    @property
    def lasting_bytes(self) -> int:
        return self.fixed_bytes + int(self.gradient_share * self.gradient_bytes)

    @functools.cached_property
    def exchange_seconds(self) -> float:
        """Scattering and gathering each move a whole array once, and an all-reduce does both. The
        gathers of sharded weights, and their derivatives, are in the loss."""
        loss, scatters, total = self.loss, dict(self.scatters), 0.0
        if not loss.placement.synchronizes:
            return total
        moments = jax.tree.leaves(loss.state.opt_state)
        updated_in_parts = {x.shape for x in moments if data_dimension(x) is not None}
        for at, leaf in enumerate(loss.frozen.trained(loss.state.params)):
            if data_dimension(leaf) is None:
                moves = (self.microbatches if at in scatters else 2) * self.backward_passes
                moves += at in scatters or leaf.shape in updated_in_parts
                size = device_bytes(leaf.update(dtype=sum_dtype(leaf.dtype)))
                total += moves * self.target.hardware.exchange_seconds(size, loss.placement.devices)
        return total

    @property
    def held_bytes(self) -> int:
        """The previous step's gradient may still be waiting to be recorded."""
        return self.gradient_bytes if self.loss.settings.returns_gradient else 0

    @property
    def contents(self) -> Contents:
        state = self.stored_state
        gradients = on_host(self.gradients, self.hosting.gradients, self.target)
        if self.loss.placement.replicas:
            state, gradients = jax.tree.map(one_replica, (state, gradients))
        return Contents(
            state={
                "weights": jax.tree.leaves((state.params, state.model_state)),
                "optimizer state": jax.tree.leaves(state.opt_state),
            },
            gradients=gradients,
            leaves={path[1:]: leaf for path, leaf in by_path(state, "").items()},
            copies=self.copies_of_state,
            gradient_share=self.gradient_share,
        )

    @property
    def batch_size(self) -> tuple[int, str]:
        rows, leaves = BatchRows(self.loss.batch), jax.tree.leaves(Feed.of(self.loss.batch).batch)
        tokens = [x.size for x in leaves if x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer)]
        return (max(tokens), "tokens") if tokens else (rows.count, "rows")

    @property
    def rows(self) -> int:
        count = BatchRows(self.loss.batch).count
        return -(-count // (self.loss.placement.devices * self.parts))

    @property
    def advice_on_state(self) -> str:
        loss, smaller = self.loss, "a leaner optimizer such as Adafactor, or a smaller model"
        weights = jax.tree.leaves(positions_of(loss.state).params)
        if loss.placement.replicas:
            remedy = 'sync="synchronous", under which it can be sharded'
        elif self.target.hardware.host_bytes_per_second and not loss.movable:
            remedy = "step.init(..., batch=batch), which lets the planner shard it or stream it"
        elif loss.placement.devices == 1:
            remedy = "sharding it, by giving train_step a mesh"
            remedy += "" if loss.movable else " and step.init a batch"
        elif not loss.movable:
            remedy = "step.init(..., batch=batch), which lets the planner shard it"
        elif not loss.movable.issuperset(weights):
            remedy = "giving step.init weights with no sharding, since any that they have is kept"
        else:
            remedy = "more devices"
        return f"Recomputation cannot shrink the state: try {remedy}, {smaller}"

    @property
    def advice(self) -> str:
        if self.loss.settings.microbatches is None or self.rows <= 1:
            return super().advice
        return 'Try microbatches="auto" or a narrower dtype'

    def trace(self, recipe: Recipe) -> jax.stages.Traced:
        loss, placement = self.loss, self.loss.placement
        loss.prepare(self.parts)
        each = P(placement.axis)

        def on_device(state: TrainState, batch: Any) -> tuple[TrainState, Metrics, Metrics]:
            """The whole step, within any `shard_map`. Each device has its own checks."""
            step = functools.partial(self._step_on_device, recipe)
            woven = (
                (lambda *args: Interleaved(step, *args).run(self.hosting.state))
                if self.passes
                else step
            )
            state, metrics = self._gathering_ahead(woven)(state, batch)
            metrics |= {"drift": sketch(state.params)} if placement.replicas else {}
            checks = {CHECKS: metrics.pop(CHECKS)} if CHECKS in metrics else {}
            return state, metrics, checks

        def train_step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
            if placement.replicas or self.passes or self.hosting:
                specs = jax.tree.map(data_spec, loss.state), P(), each
                run = loss.on_each_device(
                    on_device, self.parts, each if placement.replicas else specs, self._streaming
                )
                state, metrics, checks = run(state, batch)
                return state, metrics | checks
            # The optimizer sees whole arrays, and the compiler partitions it.
            gradient = self._gathering_ahead(functools.partial(self.gradient, recipe))
            results = [data_spec(leaf) for leaf in self.gradients], P(), each
            *combined, checks = loss.on_each_device(gradient, self.parts, results)(state, batch)
            state, metrics = self._update(state, *combined)
            if GRADIENT in metrics:
                grads = self._constrained(metrics[GRADIENT])
                metrics[GRADIENT] = loss.frozen.with_trained(state.params, grads)
            return state, metrics | checks

        donated = (0,) if self.donates else ()
        shardings = (
            jax.tree.map(lambda x: self.target.for_result(x.sharding), self.stored_state),
            None,
        )
        step = jax.jit(train_step, donate_argnums=donated, out_shardings=shardings)
        return step.trace(self.stored_state, self.feeding.shapes)

    def schedule(self) -> Schedule | None:
        """How the update would be woven into the backward pass, if it can be."""
        found = []

        def capture(state: TrainState, batch: Any) -> None:
            step = functools.partial(dataclasses.replace(self, passes=1)._step_on_device, ())
            found.append(Interleaved(step, state, batch).schedule)

        self.loss.prepare(self.parts)
        try:
            run = self.loss.on_each_device(capture, self.parts, P())
            jax.eval_shape(run, self.loss.state, self.feeding.shapes)
        except Exception:
            if not jax.sharding.get_abstract_mesh().explicit_axes:
                raise
            return None  # The optimizer does not work on arrays with shardings in their types.
        return found[0]

    def _streaming(self, step: Callable[..., Any]) -> Callable[..., Any]:
        is_manual = self.loss.placement.data_parallel
        return streaming_step(step, self.stored_state, is_manual) if self.hosting else step

    def _gathering_ahead(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        loss = self.loss
        weights = jax.tree.leaves((loss.state.params, loss.state.model_state))
        gathers = loss.placement.synchronizes and any(map(any, map(data_spec, weights)))
        can_overlap = self.target.hardware.overlaps_exchanges
        return prefetching(fun) if gathers and can_overlap else fun

    def key_of(self, state: TrainState) -> Any:
        """The key that the loss gets. Each replica has its own."""
        key, placement = state.key, self.loss.placement
        key = None if key is None else jax.random.split(key)[1]
        if key is None or not placement.replicas:
            return key
        return jax.random.fold_in(key, jax.lax.axis_index(placement.axis))

    def gradient(self, recipe: Recipe, state: TrainState, batch: Any) -> tuple[Any, Any, Metrics]:
        """What `_update` takes, and any checks' errors along a leading axis of devices."""
        combine, key = functools.partial(self._combined, recipe), self.key_of(state)
        if not self.share.has_checks:
            return *combine(state, batch, key), {}
        error, combined = checkify.checkify(combine)(state, batch, key)
        return *combined, {CHECKS: jax.tree.map(lambda x: jnp.asarray(x)[None], error)}

    def _step_on_device(self, recipe: Recipe, state: TrainState, batch: Any) -> Any:
        grads, reported, checks = self.gradient(recipe, state, batch)
        given = state, grads, reported
        dims = [data_dimension(x) for x in jax.tree.leaves(self.loss.state)]
        all_dims = [*dims, *map(data_dimension, self.gradients)]
        if self.loss.placement.synchronizes and any(dim is not None for dim in all_dims):
            all_dims += [None] * len(jax.tree.leaves(reported))
            state, metrics = on_shards(
                self._update, given, self.loss.placement.axis, all_dims, dims
            )
        else:
            state, metrics = self._update(*given)
        if GRADIENT in metrics:
            metrics[GRADIENT] = self.loss.frozen.with_trained(state.params, metrics[GRADIENT])
        return state, metrics | checks

    @property
    def _update(self) -> Update:
        settings, is_taken_apart = self.loss.settings, bool(self.passes or self.hosting)
        return Update(
            self.loss.optimizer,
            settings,
            self.loss.frozen,
            self.loss.hazards,
            weighted=self.share.shapes.weight is not None,
            leaf_by_leaf=is_taken_apart or not settings.waits_for_norm,
            is_taken_apart=is_taken_apart,
        )

    @property
    def _sync(self) -> Sync | None:
        """How the devices' gradients are summed, if the step itself does that."""
        if not self.loss.placement.synchronizes:
            return None
        trained = enumerate(self.loss.frozen.trained(self.loss.state.params))
        scattered = frozenset(at for at, leaf in trained if data_dimension(leaf) is not None)
        sync = Sync(
            (self.loss.placement.axis,),
            None,
            scattered,
            maxima=self.loss.frozen.maxima(self.gradients),
        )
        # Here each gradient is reduced as it comes, in no bucket.
        if self.passes or self.scatters or self.hosting.gradients:
            return dataclasses.replace(sync, scatters=dict(self.scatters), together=False)
        return dataclasses.replace(sync, bucket_bytes=self.loss.settings.bucket_bytes)

    @property
    def _adds_in_place(self) -> bool:
        """Whether each gradient goes to its sum, or its shard, as soon as it is made."""
        in_buckets = self._sync is not None and self._sync.bucket_bytes is not None
        is_summed = self.microbatches > 1 or bool(self.scatters or self.hosting.gradients)
        return is_summed and not (self.passes or in_buckets)

    def _like_gradient(self, state: TrainState) -> list[Any]:
        leaves = self.loss.frozen.trained(state.params)
        for at, dim in self.scatters:
            leaves[at] = part_of(leaves[at], dim, 0, self.loss.placement.devices)
        return leaves

    def _constrained(self, grads: list[Any]) -> list[Any]:
        """Ask for the parameters' sharding, over the axes that the compiler is free to choose."""
        auto = set(jax.sharding.get_abstract_mesh().auto_axes)

        def constrain(grad: jax.Array, param: Any) -> jax.Array:
            entries = map(axis_names, spec_of(param))
            spec = P(*(tuple(a for a in e if a in auto) or None for e in entries))
            return jax.lax.with_sharding_constraint(grad, P(*spec[self.loss.placement.replicas :]))

        return list(map(constrain, grads, self.gradients)) if auto else grads

    def _combined(
        self, recipe: Recipe, state: TrainState, batch: Any, key: Any
    ) -> tuple[Any, Loss]:
        def recipe_for(objective: Objective) -> Recipe:
            """A smaller microbatch's graph may differ, as it often does for a single row."""
            if not recipe or objective.profile.graph.structure == self.profile.graph.structure:
                return recipe
            return UncheckedSearch(objective.profile, self.target, LEVERS).by_budget(0).recipe

        combine = Combiner(
            trips_of(self.loss, self.parts, state, batch, key),
            recipe_for,
            maxima=self.loss.frozen.maxima(self.gradients),
            sync=self._sync,
            constrain=self._constrained,
            like_gradient=self._like_gradient,
            on_host=self.hosting.gradients,
            adds_in_place=self._adds_in_place,
            is_marked=self.passes > 0,
        )
        return combine(state)
