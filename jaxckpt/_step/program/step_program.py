"""The whole step as one program, for one shape of state and batch.

The loss goes through two lists of rewrites. `Batching.objective` has the list before
differentiation, and `StepProgram.rewrites` the list after it. A variant adds to either list, or
changes the data that the program is built from: its shardings, its storage or its microbatches.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import device_bytes, is_on_host, span_of
from jaxckpt._common.trees import by_path
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.rewrite import Rewrite, graph_of, rewritten
from jaxckpt._partition.sharded_update import OnShards
from jaxckpt._rewrites.trace import LossRewrite, Trace
from jaxckpt._schedule.prefetch import Prefetch
from jaxckpt._schedule.streaming.stream import MOST_KEPT, Place, Stream
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.fetches import Fetches
from jaxckpt._search.variant import Contents, Program
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.padding import padded
from jaxckpt._step.inputs.placement import data_dimension, dimension_on, one_replica, row_shards
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.inputs.storage import Storage, indivisible, on_host, part_bytes
from jaxckpt._step.program.batching import Batching
from jaxckpt._step.program.combine import Combiner
from jaxckpt._step.program.compact_leaves import leaf_loops
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.layout_remarks import how_it_is_fed, what_is_sent, what_is_split
from jaxckpt._step.program.metrics import Metrics
from jaxckpt._step.program.one_loss import OneLoss
from jaxckpt._step.program.replicas import sketch
from jaxckpt._step.program.separate_losses import SeparateLosses
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.step_remarks import (
    advice_on_state,
    between_devices,
    of_trials,
    size_if_compact,
)
from jaxckpt._step.program.update import GRADIENT, Update
from jaxckpt._step.program.whole import inputs_of
from jaxckpt._step.state import PaddedState, TrainState, changeable, positions_of

CHECKS = "jaxckpt.checks"  # The key of `checkify.check` errors among the metrics.


class StepRewrite(NamedTuple):
    """A variant's rewrite of one device's whole step, from `(state, batch)` to the next state and
    the metrics, with what the planner must know of its cost."""

    make: Callable[["StepProgram"], Rewrite]  # Gets the program with all its variants.
    backward_passes: int = 1
    # The most of the gradient that exists at once. Below 1, the rewrite gets a `marked` backward
    # pass, in which no gradient waits for another to be summed over devices.
    gradient_share: float = 1


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StepProgram(Program):
    job: Job
    storage: Storage
    parts: int = 1  # How many microbatches were asked for. `microbatches` counts the trips.
    loss_rewrites: tuple[LossRewrite, ...] = ()
    step_rewrites: tuple[StepRewrite, ...] = ()

    returns_gradients = False

    # What a variant can do.

    def with_loss(self, rewrite: LossRewrite) -> Self:
        return dataclasses.replace(self, loss_rewrites=(*self.loss_rewrites, rewrite))

    def with_step(self, rewrite: StepRewrite) -> Self:
        return dataclasses.replace(self, step_rewrites=(*self.step_rewrites, rewrite))

    def with_storage(self, **changes: Any) -> Self:
        return dataclasses.replace(self, storage=dataclasses.replace(self.storage, **changes))

    def in_parts(self, parts: int) -> Self:
        trips = dataclasses.replace(self, parts=parts).batching.count
        return dataclasses.replace(self, parts=parts, microbatches=trips)

    # The program's parts.

    @functools.cached_property
    def batching(self) -> Batching:
        given = self.job, self.parts, self.loss_rewrites
        return SeparateLosses.of(*given) or OneLoss(*given)

    @functools.cached_property
    def combiner(self) -> Combiner:
        return Combiner(self.batching, self.storage, is_used_early=self.gradient_share < 1)

    @property
    def share(self) -> Share:
        return self.batching.share

    @property
    def feeding(self) -> Feeding:
        return self.batching.feeding

    @property
    def profile(self) -> Profile:
        return self.batching.groups[0].objective.profile

    @property
    def traced_loss(self) -> Trace:
        return self.batching.groups[0].objective.traced

    @property
    def rewrites(self) -> list[Rewrite]:
        """The rewrites after differentiation, in their order. Streaming comes after all of them."""
        prefetches = self.job.gathering and self.target.hardware.overlaps_exchanges
        return [*(each.make(self) for each in self.step_rewrites), *[Prefetch()] * bool(prefetches)]

    @functools.cached_property
    def _leaf_loops(self) -> list[Rewrite]:
        return leaf_loops(self.job, self.storage, self.share.graph, self.gradient_share < 1)

    def _streaming(self, returns_state: bool) -> list[Rewrite]:
        if not self.storage.uses_host:
            return []
        state, manual = self.stored_state, self.job.placement.manual_axes
        leaves = jax.tree.leaves(state) if returns_state else []
        places = [Place(is_on_host(leaf), at) for at, leaf in enumerate(leaves)]
        return [Stream(places, part_bytes(state), indivisible(state, manual))]

    # Tracing.

    def trace(self, recipe: Recipe) -> jax.stages.Traced:
        job, placement, batching = self.job, self.job.placement, self.batching
        batching.trace_objectives()
        each = P(placement.axes)

        def on_device(state: TrainState, batch: Any) -> tuple[TrainState, Metrics, Metrics]:
            """The whole step, within any `shard_map`. Each device returns its own check errors."""
            step = rewritten(functools.partial(self._step_on_device, recipe), self.rewrites)
            state, metrics = step(state, batch)
            metrics |= {"drift": sketch(state.params)} if placement.replicas else {}
            checks = {CHECKS: metrics.pop(CHECKS)} if CHECKS in metrics else {}
            return state, metrics, checks

        def train_step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
            if placement.replicas or self._rewrites_update:
                synchronized = jax.tree.map(placement.manual_spec, self.stored_state), P(), each
                specs = each if placement.replicas else synchronized
                run = batching.on_each_device(on_device, specs, self._streaming(returns_state=True))
                state, metrics, checks = run(state, batch)
                return state, metrics | checks
            # The optimizer sees whole arrays, and the compiler partitions it.
            gradient = rewritten(functools.partial(self.gradient, recipe), self.rewrites)
            results = list(map(placement.manual_spec, self.combiner.gradients)), P(), each
            *combined, checks = batching.on_each_device(gradient, results)(state, batch)
            state, metrics = self._update(state, *combined)
            if GRADIENT in metrics:
                grads = self.combiner.constrained(metrics[GRADIENT])
                metrics[GRADIENT] = job.frozen.with_trained(state.params, grads)
            return state, metrics | checks

        shardings = jax.tree.map(lambda x: self.target.for_result(x.sharding), self.stored_state)
        donated = (0,) if self.donates else ()
        step = jax.jit(train_step, donate_argnums=donated, out_shardings=(shardings, None))
        return step.trace(self.stored_state, self.feeding.shapes)

    def step_graph(self) -> Graph:
        """One device's step with no recipe, as the first of `step_rewrites` gets it."""
        step = functools.partial(self._step_on_device, ())
        self.batching.trace_objectives()
        shapes = self.job.state, self.feeding.shapes
        return self.job.as_one_device(lambda *args: graph_of(step, *args)[0], shapes)

    def key_of(self, state: TrainState) -> Any:
        """The key that the loss gets. Each replica has its own."""
        key, placement = state.key, self.job.placement
        key = None if key is None else jax.random.split(key)[1]
        if key is None or not placement.replicas:
            return key
        return jax.random.fold_in(key, jax.lax.axis_index(placement.axis))

    def gradient(self, recipe: Recipe, state: TrainState, batch: Any) -> tuple[Any, Any, Metrics]:
        """The gradient, the `Loss`, and any checks' errors along a leading axis of devices."""
        combine, key = functools.partial(self.combiner, recipe), self.key_of(state)
        if not self.share.has_checks:
            return *combine(state, batch, key), {}
        error, combined = checkify.checkify(combine)(state, batch, key)
        return *combined, {CHECKS: jax.tree.map(lambda x: jnp.asarray(x)[None], error)}

    def _step_on_device(self, recipe: Recipe, state: TrainState, batch: Any) -> Any:
        grads, reported, checks = self.gradient(recipe, state, batch)
        shapes = jax.tree.leaves(self.job.state)
        update: Callable[..., Any] = self._update
        for split in self.job.placement.splits:
            dims = tuple(dimension_on(x, split.axis) for x in (*shapes, *self.combiner.gradients))
            pairs = zip((*shapes, *self.combiner.gradients), dims, strict=True)
            # Only the data axis has padding, and only on a dimension that no other axis shards.
            lengths = {
                at: x.shape[dim]
                for at, (x, dim) in enumerate(pairs)
                if dim is not None and x.shape[dim] % split.count
            }
            if set(dims) != {None}:
                update = rewritten(update, [OnShards(split, dims, dims[: len(shapes)], lengths)])
        update = rewritten(update, self._leaf_loops)
        state, metrics = update(state, grads, reported)
        if GRADIENT in metrics:
            metrics[GRADIENT] = self.job.frozen.with_trained(state.params, metrics[GRADIENT])
        return state, metrics | checks

    @property
    def _rewrites_update(self) -> bool:
        is_padded = isinstance(self.stored_state, PaddedState)
        return bool(self.step_rewrites or self._leaf_loops) or self.storage.uses_host or is_padded

    @property
    def _update(self) -> Update:
        is_weighted = self.share.shapes.weight is not None
        return Update(self.job.optimizer, self.job.settings, is_weighted, self._rewrites_update)

    # Memory.

    @property
    def donates(self) -> bool:
        """Whether the state is donated. After a failed check, the caller has only the old state."""
        return self.memory.enable_in_place_operations and not self.share.has_checks

    @functools.cached_property
    def stored_state(self) -> TrainState:
        """The shapes of the state, as the compiled step takes and returns it."""
        return on_host(padded(self.job.state), self.storage.state_on_host, self.target)

    @property
    def changed_leaves(self) -> set[int]:
        """The positions in the state of the leaves that the loss changes."""
        places = changeable(positions_of(self.job.state))
        return {places[at] for at in self.share.shapes.model_state}

    @property
    def unchanged_leaves(self) -> list[int]:
        """The positions in the state of the weights that neither the loss nor an update changes."""
        places, changed = positions_of(self.job.state), self.changed_leaves
        params, others = jax.tree.leaves(places.params), jax.tree.leaves(places.model_state)
        kept = others + [params[at] for at in self.job.frozen.unchanged]
        return [place for place in kept if place not in changed]

    @property
    def gradient_bytes(self) -> int:
        """The bytes of the summed gradient in one device's memory."""
        gradients, hosted = self.combiner.gradients, self.storage.gradients_on_host
        return device_bytes([x for at, x in enumerate(gradients) if at not in hosted])

    @property
    def on_host(self) -> tuple[list[int], int]:
        state = [device_bytes(x) for x in jax.tree.leaves(self.stored_state) if is_on_host(x)]
        sums = [self.combiner.gradients[at] for at in self.storage.gradients_on_host]
        return self.copies_of_state * state, device_bytes(sums)

    @property
    def gradient_share(self) -> float:
        return min((each.gradient_share for each in self.step_rewrites), default=1)

    @property
    def holds_gradients(self) -> bool:
        return self.gradient_share == 1 and not self.combiner.adds_in_place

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

    @property
    def held_bytes(self) -> int:
        """The size of the previous step's gradient, which may still be waiting to be recorded."""
        return self.gradient_bytes if self.job.settings.returns_gradient else 0

    # Time.

    @property
    def backward_passes(self) -> int:
        return max((each.backward_passes for each in self.step_rewrites), default=1)

    @functools.cached_property
    def transfer_seconds(self) -> float:
        if not (rate := self.target.hardware.host_bytes_per_second):
            return 0
        storage, runs, frozen = self.storage, self.microbatches, self.job.frozen
        places, leaves = positions_of(self.job.state), jax.tree.leaves(self.job.state)
        params, others = jax.tree.leaves(places.params), jax.tree.leaves(places.model_state)
        read = storage.state_on_host.intersection(params + others)
        updated = storage.state_on_host.difference(others, (params[at] for at in frozen.unchanged))
        total = runs * (1 + self.backward_passes) * device_bytes([leaves[at] for at in read])
        total += 2 * device_bytes([leaves[at] for at in updated])
        # A sum is cleared, added to in each run, and read twice for its norm and once to update.
        sums = [self.combiner.gradients[at] for at in storage.gradients_on_host]
        return (total + (2 * runs + 4) * device_bytes(sums)) / rate

    @functools.cached_property
    def fetches(self) -> Fetches:
        state = self.stored_state
        leaves = inputs_of(state, self.job.batch, state.key)
        pairs = zip(self.profile.graph.inputs, leaves, strict=False)
        hosted = frozenset(value for value, leaf in pairs if is_on_host(leaf))
        return Fetches(hosted, MOST_KEPT * part_bytes(state)) if hosted else Fetches()

    @functools.cached_property
    def exchange_seconds(self) -> float:
        """The time of the collectives outside the loss, which has the gathers of sharded weights.
        Scattering and gathering each move a whole array once, and an all-reduce does both."""
        job, scatters, total = self.job, dict(self.storage.scatters), 0.0
        if not job.placement.synchronizes:
            return total
        moments = jax.tree.leaves(job.state.opt_state)
        span = span_of(job.placement.mesh, job.placement.axis)
        updated_in_parts = {x.shape for x in moments if data_dimension(x) is not None}
        for at, leaf in enumerate(job.frozen.trained(job.state.params)):
            if data_dimension(leaf) is None:
                moves = (self.microbatches if at in scatters else 2) * self.backward_passes
                moves += at in scatters or leaf.shape in updated_in_parts
                size = device_bytes(leaf.update(dtype=sum_dtype(leaf.dtype)))
                total += moves * self.target.hardware.exchange_seconds(
                    size, job.placement.devices, span
                )
        return total

    # Reports.

    def remarks(self) -> Iterator[Remark]:
        yield from between_devices(self.job.placement, self.share.demand)
        if self.job.layouts:
            for program in self.share.programs:
                yield from what_is_split(program.demand)
            yield from what_is_sent(self.share.graph, self._sent_for_gradients)
            yield from how_it_is_fed(self.feeding.shapes)
        yield from of_trials(self.share.tried)
        yield from self.batching.remarks()

    @property
    def _sent_for_gradients(self) -> float:
        weights = self.job.frozen.trained(self.job.state.params)
        return sum(
            2 * device_bytes(leaf) * (split.count - 1) / split.count
            for leaf in Storage().gradients(weights)
            for split in self.job.placement.splits
            if dimension_on(leaf, split.axis) is None
        )

    @property
    def contents(self) -> Contents:
        state = self.stored_state
        gradients = on_host(self.combiner.gradients, self.storage.gradients_on_host, self.target)
        if self.job.placement.replicas:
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
        rows, leaves = BatchRows(self.job.batch), jax.tree.leaves(Feed.of(self.job.batch).batch)
        tokens = [x.size for x in leaves if x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer)]
        return (max(tokens), "tokens") if tokens else (rows.count, "rows")

    @property
    def rows(self) -> int:
        count, shards = BatchRows(self.job.batch).count, self.job.placement.devices
        shards = max(row_shards(self.feeding.shapes), default=1) if self.job.layouts else shards
        return -(-count // (shards * self.parts))

    @property
    def advice_on_state(self) -> str:
        return advice_on_state(self.job)

    @property
    def smaller_state(self) -> str:
        return size_if_compact(self.job)

    @property
    def advice(self) -> str:
        if self.job.settings.microbatches is None or self.rows <= 1:
            return super().advice
        return 'Try microbatches="auto" or a narrower dtype'
