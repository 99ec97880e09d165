"""What a step is asked to do, for one shape of state and batch, and the mesh that it runs on."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec as P

from jaxckpt import _compat
from jaxckpt._accumulate import accumulate_states
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.faults import Faults
from jaxckpt._graph.rewrite import Rewrite, rewritten
from jaxckpt._partition.axis_layout import AxisLayout
from jaxckpt._rewrites.trace import LossRewrite, Trace
from jaxckpt._search.variant import LossVariant
from jaxckpt._settings import StepSettings
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.padding import padded
from jaxckpt._step.inputs.placement import Placement, data_dimension, dimension_on
from jaxckpt._step.program.frozen import Frozen
from jaxckpt._step.program.loss_rewrites import GatherWeights
from jaxckpt._step.program.metrics import MetricRules
from jaxckpt._step.program.objective import Objective
from jaxckpt._step.program.optimizer import TracedOptimizer
from jaxckpt._step.program.shares import Share
from jaxckpt._step.program.whole import inputs_of, trace_whole
from jaxckpt._step.state import TrainState, positions_of
from jaxckpt._targets.target import Target

T = TypeVar("T")


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    """A loss, an optimizer and settings, with the shapes `state` and `batch`. A job traces the loss
    once for each size of batch, and keeps what it derives from that trace."""

    function: Callable[..., Any]
    settings: StepSettings
    target: Target
    placement: Placement
    state: TrainState
    batch: Any
    optimizer: TracedOptimizer
    faults: Faults
    movable: frozenset[int] = frozenset()  # The leaves that the planner may shard or stream.
    may_pad: bool = False  # Whether the planner may shard a leaf that the devices do not divide.
    # As in `Spreading`. With no layouts, the rows are split.
    attention: LossVariant | None = None
    layouts: tuple[AxisLayout, ...] = ()
    _shares: dict[object, Share] = dataclasses.field(default_factory=dict, init=False)
    _objectives: dict[object, Objective] = dataclasses.field(default_factory=dict, init=False)

    def with_same_loss(self, **changes: Any) -> "Job":
        """A copy that shares the traces. So `changes` must not change what the loss computes."""
        job = dataclasses.replace(self, **changes)
        job._shares, job._objectives = self._shares, self._objectives
        return job

    def on_mesh(self, sizes: Sequence[tuple[str, int]]) -> "Job":
        """This job, for layouts over all axes of a mesh of these `sizes`."""
        placement = self.placement.in_shape(sizes)
        state, batch = placement.state_shapes(self.state), placement.batch_shapes(self.batch)
        return self.with_same_loss(placement=placement, state=state, batch=batch)

    @property
    def evaluates(self) -> bool:
        return self.optimizer.is_idle

    @property
    def frozen(self) -> Frozen:
        return self.optimizer.frozen

    @property
    def rules(self) -> MetricRules:
        return MetricRules(self.settings.metric_rules)

    @functools.cached_property
    def state_positions(self) -> list[int | None]:
        """For each of the loss's inputs, its position in the state if it is a weight."""
        places = positions_of(self.state)
        batch, key = jax.tree.map(lambda _: -1, (self.batch, places.key))
        return [at if at >= 0 else None for at in inputs_of(places, batch, key)]

    def stored_dims(self, axis: str | None) -> Dims:
        """For each of the loss's inputs, the dimension that `axis` shards if it is a weight."""
        leaves = jax.tree.leaves(self.state)
        return tuple(
            None if x is None else dimension_on(leaves[x], axis) for x in self.state_positions
        )

    @property
    def gathering(self) -> list[GatherWeights]:
        """The rewrites that gather the weights which are stored in parts, but used whole."""
        in_place, found = {each.axis: each.inputs for each in self.layouts}, []
        for split in self.placement.splits:
            pairs = itertools.zip_longest(
                self.stored_dims(split.axis), in_place.get(str(split.axis), ())
            )
            dims = tuple(stored if used is None else None for stored, used in pairs)
            found += [GatherWeights(dims, split)] if set(dims) != {None} else []
        return found

    # The loss.

    def share(self, rows: int | None = None, take: Callable[[Any], Any] = lambda x: x) -> Share:
        """What one device runs of the batch's loss. For the separate loss of a microbatch, `take`
        takes its `rows` from the batch."""
        if self.layouts:
            return self.laid_out(self.attention, self.layouts)
        placement, whole = self.placement, self._whole(rows, take)

        def make() -> Share:
            return whole.over_devices(placement.axis, placement.devices, rows is not None)

        return self._kept(("rows", rows), make) if placement.synchronizes else whole

    def laid_out(self, attention: LossVariant | None, layouts: tuple[AxisLayout, ...]) -> Share:
        """What one device runs after `attention` and then each of `layouts`."""
        if layouts:
            before, count = (
                self.laid_out(attention, layouts[:-1]),
                self.placement.size(layouts[-1].axis),
            )
            return self._kept((attention, layouts), lambda: before.under(layouts[-1], count))
        whole = self._whole(None, lambda x: x)
        return self._kept(attention, lambda: whole.after(attention.rewrite)) if attention else whole

    def _kept(self, key: object, make: Callable[[], Share]) -> Share:
        if (key := (key, self.placement)) not in self._shares:
            self._shares[key] = self.as_one_device(lambda *_: make())
        return self._shares[key]

    def _whole(self, rows: int | None, take: Callable[[Any], Any]) -> Share:
        placement = self.placement

        def make(state: TrainState, batch: Any) -> Share:
            axis = placement.axis if placement.synchronizes else None
            given = self.function, state, take(batch), self.rules, self.settings.memory, axis
            is_mapped = placement.data_parallel
            with _compat.without_concrete_mesh() if is_mapped else contextlib.nullcontext():
                whole = dataclasses.replace(trace_whole(*given), faults=self.faults)
            varied = self._parameters if self.evaluates else self.frozen.trained(self._parameters)
            share = Share(whole, self._likely_rows(), varied)
            is_weighed = self.evaluates or accumulate_states(self.state.opt_state)
            if is_weighed and share.shapes.weight is None and rows is None:
                share.count_rows()
            return share

        if (key := ("whole", rows, placement)) not in self._shares:
            self._shares[key] = self.as_one_device(make, self.as_traced((self.state, self.batch)))
            if not self.evaluates:
                self.rules.check_named(dict(self._shares[key].shapes.metrics or {}))
        return self._shares[key]

    def objective(self, share: Share, rewrites: Sequence[LossRewrite]) -> Objective:
        """The device's loss after each of `rewrites` in turn, ready to be differentiated."""

        def make(*_: Any) -> Objective:
            traced: Trace = share.traced
            for rewrite in rewrites:
                traced = rewrite(traced)
            return Objective(traced, self.frozen.trained(self._parameters), self.target)

        if (key := (share, *rewrites)) not in self._objectives:
            self._objectives[key] = self.as_one_device(make)
        return self._objectives[key]

    @property
    def _parameters(self) -> list[int]:
        """The parameters' positions among the loss's inputs."""
        return list(range(len(jax.tree.leaves(self.state.params))))

    def _likely_rows(self) -> dict[int, int | None]:
        leaves = jax.tree.leaves(Feed.of(self.batch).batch)
        return dict(enumerate(map(data_dimension, leaves), len(self._parameters)))

    # The mesh.

    def as_traced(self, shapes: Any) -> Any:
        """`shapes` as the loss is traced on them: whole, if the devices are synchronized."""
        if not self.placement.synchronizes:
            return shapes
        return jax.tree.map(self.placement.whole, shapes)

    def as_one_device(self, make: Callable[..., T], shapes: tuple[Any, Any] = (None, None)) -> T:
        """Return `make(state, batch)`, called on tracers of one device's part of `shapes`."""
        found: list[T] = []
        shapes = shapes[0] and padded(shapes[0]), shapes[1]
        run = self.within_mesh(lambda *args: found.append(make(*args)), shapes, P())
        with self.placement.context():
            jax.eval_shape(run, *shapes)
        return found[0]

    def within_mesh(
        self,
        fun: Callable[..., Any],
        shapes: tuple[Any, Any],
        out_specs: Any,
        rewrites: Sequence[Rewrite] = (),
    ) -> Callable[..., Any]:
        """Wrap `fun(state, batch)` so that each device runs it on its part of arrays like `shapes`.
        `rewrites` see those parts as they are stored, with any leading axis of replicas."""
        placement = self.placement
        if not placement.data_parallel:
            return rewritten(fun, rewrites)

        def on_device(state: TrainState, batch: Any) -> Any:
            with _compat.constraints_without(placement.axes):
                if not placement.replicas:
                    return fun(state, batch)
                result = fun(jax.tree.map(lambda x: x[0], state), batch)
                return jax.tree.map(lambda x: x[None], result)

        return jax.shard_map(
            rewritten(on_device, rewrites),
            mesh=placement.mesh,
            in_specs=jax.tree.map(
                placement.manual_spec, (shapes[0] and padded(shapes[0]), shapes[1])
            ),
            out_specs=out_specs,
            axis_names=set(placement.axes),
            check_vma=False,  # The check rejects ordinary models, like an RNN that starts at 0.
        )
