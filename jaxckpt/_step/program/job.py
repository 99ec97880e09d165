"""A step's loss, for one shape of state and batch: traced once, and divided as needed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax
from jax.sharding import PartitionSpec as P

from jaxckpt import _compat
from jaxckpt._accumulate import accumulate_states
from jaxckpt._errors import ConfigError
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.faults import Faults
from jaxckpt._hazards import Hazards
from jaxckpt._partition.stages import Stages
from jaxckpt._rewrites.precision.patterns import overwritten
from jaxckpt._rewrites.trace import Trace
from jaxckpt._settings import StepSettings
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.placement import Placement, data_dimension, data_spec, sharded_along
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.program.frozen import Frozen
from jaxckpt._step.program.metrics import MetricRules
from jaxckpt._step.program.objective import Objective
from jaxckpt._step.program.optimizer import trace_optimizer
from jaxckpt._step.program.retracing import in_loops, on_shards, one_trip
from jaxckpt._step.program.separate_losses import Split, blocks_of
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.whole import inputs_of, trace_whole
from jaxckpt._step.state import TrainState
from jaxckpt._targets.target import Target

T = TypeVar("T")


@dataclasses.dataclass(eq=False, kw_only=True)
class StepLoss:
    """`state` and `batch` are shapes. Variants that leave the loss alone share one of these."""

    function: Callable[..., Any]
    settings: StepSettings
    target: Target
    placement: Placement
    state: TrainState
    batch: Any
    optimizer: optax.GradientTransformationExtraArgs
    faults: Faults
    movable: frozenset[int] = frozenset()  # The leaves that the planner may shard or stream.
    rewrites: tuple[Callable[[Trace], Trace], ...] = ()  # Those of its variants.
    evaluates: bool = False  # Nothing is differentiated.
    _shares: dict[int | None, Share] = dataclasses.field(default_factory=dict, init=False)
    _objectives: dict[object, Objective] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def optimizer_jaxpr(self) -> Any:
        return trace_optimizer(self.optimizer, self.settings, self.state)

    @functools.cached_property
    def frozen(self) -> Frozen:
        """The parameters in which the loss need not be differentiated."""
        count, frozen = len(jax.tree.leaves(self.state.params)), Frozen()
        if self.evaluates:
            every = frozenset(range(count))
            return Frozen(unread=every, unchanged=every, uncounted=every)
        if self.optimizer_jaxpr is not None:
            frozen = Frozen.by(self.optimizer_jaxpr, count, self.settings.returns_gradient)
        return dataclasses.replace(frozen, overwritten=overwritten(self.state.params))

    @functools.cached_property
    def hazards(self) -> Hazards:
        if self.optimizer_jaxpr is None:
            return Hazards()
        count = len(jax.tree.leaves(self.state.params))
        return Hazards.of(self.optimizer_jaxpr, count, self.frozen.unchanged)

    @property
    def rules(self) -> MetricRules:
        return MetricRules(self.settings.metric_rules)

    @property
    def blocks(self) -> int:
        return blocks_of(self.feeding(1).shapes, self.placement)

    @property
    def sharded_dims(self) -> Dims:
        """For each of the loss's inputs that is a weight, along which the devices share it."""
        batch = jax.tree.map(lambda _: 0, self.batch)
        leaves = inputs_of(self.state, batch, self.state.key)
        return tuple(data_dimension(x) if self.placement.synchronizes else None for x in leaves)

    @property
    def has_sharded_weights(self) -> bool:
        return any(dim is not None for dim in self.sharded_dims)

    def split(self, parts: int) -> Split | None:
        """None unless each microbatch has its own loss. A short batch has one for each row."""
        if parts == 1 or self.settings.takes_mean:
            return None
        split = Split.of(self.batch, parts, self.placement)
        return dataclasses.replace(split, count=min(parts, split.rows)) if split.rows > 1 else None

    def share(self, split: Split | None = None, size: int | None = None) -> Share:
        """What a device runs of the batch's loss, or of a microbatch's with `size` rows a block."""
        rows, placement = size * split.blocks if split and size else None, self.placement

        def capture(state: TrainState, batch: Any) -> None:
            batch = split.take(batch, 0, size) if split and size else batch
            axis = placement.axis if placement.synchronizes else None
            is_mapped = placement.data_parallel
            given = self.function, state, batch, self.rules, self.settings.memory, axis
            with _compat.without_concrete_mesh() if is_mapped else contextlib.nullcontext():
                whole = trace_whole(*given)
            share = Share(whole, self._likely_rows(), self._positions(trained=not self.evaluates))
            is_weighed = self.evaluates or accumulate_states(self.state.opt_state)
            if is_weighed and share.shapes.weight is None and rows is None:
                share.count_rows()
            if placement.synchronizes:
                share = share.over_devices(placement.axis, placement.devices, rows is not None)
            self._shares[rows] = share

        if rows not in self._shares:
            shapes = self.as_traced((self.state, self.batch))
            with placement.context():
                jax.eval_shape(self.within_mesh(capture, shapes, P()), *shapes)
            if not self.evaluates:
                self.rules.check_named(dict(self._shares[rows].shapes.metrics or {}))
        return self._shares[rows]

    def as_traced(self, shapes: Any) -> Any:
        """Synchronized devices trace the loss as if each had all of these."""
        if not self.placement.synchronizes:
            return shapes
        return jax.tree.map(lambda x: sharded_along(x, None), shapes)

    def largest_share(self, parts: int) -> Share:
        split = self.split(parts)
        return self.share(split, split.sizes[0][1] if split else None)

    def _likely_rows(self) -> dict[int, int | None]:
        first, leaves = len(jax.tree.leaves(self.state.params)), Feed.of(self.batch).batch
        return dict(enumerate(map(data_dimension, jax.tree.leaves(leaves)), first))

    def _positions(self, trained: bool) -> list[int]:
        """Those of the parameters among the loss's inputs."""
        every = list(range(len(jax.tree.leaves(self.state.params))))
        return self.frozen.trained(every) if trained else every

    def stages(self, parts: int) -> Stages | None:
        """How a device runs its share in exact microbatches, if it does."""
        if parts == 1 or not self.settings.takes_mean:
            return None
        if (rows := BatchRows(self.batch)).by_path and not rows.count:
            raise ConfigError(f"microbatches: {rows.main} has no rows. Leave an empty batch out.")
        if parts not in (share := self.share()).stages:
            blocks = self.blocks
            self._within(lambda: share.split(parts, blocks))
        return share.stages[parts]

    def trips(self, parts: int) -> int:
        """How often the step runs its objective."""
        if split := self.split(parts):
            return split.count
        stages = self.stages(parts)
        return stages.division.count if stages and stages.only_loop else 1

    def feeding(self, parts: int) -> Feeding:
        if not self.placement.synchronizes:
            return Feeding(self.batch, {})
        first, leaves = len(jax.tree.leaves(self.state.params)), jax.tree.leaves(self.batch)
        if split := self.split(parts):
            sizes = [size for trips, size in split.sizes for _ in range(trips)]
            pieces = [(self.share(split, size).division, size) for size in sizes]
            rows = len(jax.tree.leaves(Feed.of(self.batch).batch))
            dims = tuple(0 if x.shape and at < rows else None for at, x in enumerate(leaves))
        else:
            pieces, dims = [(self.share().division, 1)], self.share().dims[first:][: len(leaves)]
        return Feeding.of(self.batch, dims, [(x, size) for x, size in pieces if x])

    def objective(self, parts: int, size: int | None = None) -> Objective:
        """`size` is that of a `split`'s microbatch. The default is the largest."""
        split = self.split(parts)
        size = size or (split.sizes[0][1] if split else None)
        if (key := (parts, size)) not in self._objectives:
            share, stages = self.share(split, size), self.stages(parts)
            self._objectives[key] = self._within(lambda: self._objective(share, stages))
        return self._objectives[key]

    def _objective(self, share: Share, stages: Stages | None) -> Objective:
        traced = share.traced
        if stages and stages.only_loop:
            traced = one_trip(traced, stages.only_loop)
        elif stages and stages.loops:
            traced = in_loops(traced, stages, widens=not self.has_sharded_weights)
        traced = self._rewritten(traced)
        if self.has_sharded_weights:
            traced = self._rewritten(self.on_shards(traced))
        return Objective(traced, self._positions(trained=True), self.target)

    def _rewritten(self, traced: Trace) -> Trace:
        traced = dataclasses.replace(traced, faults=self.faults)
        for rewrite in self.rewrites:
            traced = rewrite(traced)
        return traced

    def on_shards(self, traced: Trace) -> Trace:
        return on_shards(traced, self.sharded_dims, self.placement.axis, self.placement.devices)

    def _within(self, make: Callable[[], T]) -> T:
        """`make()`, where the types are those of one device."""
        found: list[T] = []
        run = self.within_mesh(lambda *_: found.append(make()), (None, None), P())
        with self.placement.context():
            jax.eval_shape(run, None, None)
        return found[0]

    def prepare(self, parts: int) -> None:
        """Trace each objective by itself, and not within the program around it."""
        split = self.split(parts)
        for _, size in split.sizes if split else [(1, None)]:
            self.objective(parts, size)

    def traced_alike(self, **changes: Any) -> "StepLoss":
        """With `changes` for which the user's function need not be traced and divided again."""
        loss = dataclasses.replace(self, **changes)
        loss._shares = self._shares
        return loss

    def placed(self, state: TrainState) -> "StepLoss":
        """The same loss, for a state with other shardings."""
        loss = self.traced_alike(state=state)
        loss.frozen, loss.optimizer_jaxpr = self.frozen, self.optimizer_jaxpr
        seen, seen_before = ((each.params, each.model_state) for each in (state, self.state))
        if jax.tree.leaves(seen) == jax.tree.leaves(seen_before):
            loss._objectives = self._objectives
        return loss

    def on_each_device(
        self,
        fun: Callable[..., Any],
        parts: int,
        out_specs: Any,
        around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fun: fun,
    ) -> Callable[..., Any]:
        """`fun(state, batch)`, on one device's rows and part of the state if there is a mesh. The
        batch is as `feeding(parts)` has it. `around` transforms all that a device runs."""
        return self.within_mesh(fun, (self.state, self.feeding(parts).shapes), out_specs, around)

    def within_mesh(
        self,
        fun: Callable[..., Any],
        shapes: tuple[Any, Any],
        out_specs: Any,
        around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fun: fun,
    ) -> Callable[..., Any]:
        placement = self.placement
        if not placement.data_parallel:
            return around(fun)

        def on_device(state: TrainState, batch: Any) -> Any:
            with _compat.constraints_without(placement.axis):
                if not placement.replicas:
                    return fun(state, batch)
                result = fun(jax.tree.map(lambda x: x[0], state), batch)
                return jax.tree.map(lambda x: x[None], result)

        return jax.shard_map(
            around(on_device),
            mesh=placement.mesh,
            in_specs=jax.tree.map(data_spec, shapes),
            out_specs=out_specs,
            axis_names={placement.axis},
            check_vma=False,  # It would reject ordinary models, such as an RNN that starts at zero.
        )
