"""The whole step as one program, for one shape of state and batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jaxckpt._config import Config
from jaxckpt._errors import ConfigError, FunctionError
from jaxckpt._graph.faults import Faults
from jaxckpt._graph.heads import HeadMoves
from jaxckpt._planner import estimate
from jaxckpt._planner.recipe import Choice, Recipe
from jaxckpt._shardings import spec_of
from jaxckpt._step.combine import Combiner, Group
from jaxckpt._step.microbatches import Split
from jaxckpt._step.objective import Objective
from jaxckpt._step.placement import DATA, Placement, data_dimension, data_spec
from jaxckpt._step.replicas import sketch
from jaxckpt._step.state import TrainState
from jaxckpt._step.update import GRADIENT, Metrics, update
from jaxckpt._strategies import GradientAccumulationStrategy, GradSyncStrategy
from jaxckpt._sync.gradient import Sync
from jaxckpt._targets.target import Target
from jaxckpt._trees import difference, flatten
from jaxckpt._update import times
from jaxckpt._verify.comparison import Comparison, loss_and_others

CHECKS = "jaxckpt.checks"  # Among the metrics, for a loss that calls `checkify.check`.


@dataclasses.dataclass
class Program:
    """Traces the step for any choice of microbatches and recipe. `state` and `batch` are shapes."""

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformationExtraArgs
    config: Config
    target: Target
    placement: Placement
    state: TrainState
    batch: Any
    faults: Faults
    heads: HeadMoves = HeadMoves.CURRENT
    _objectives: dict[int, Objective] = dataclasses.field(default_factory=dict, init=False)

    def split(self, count: int) -> Split:
        return Split.of(self.batch, count, self.placement)

    def objective(self, count: int) -> Objective:
        """The loss on the largest of `count` microbatches, which recipes are made for."""
        split = self.split(count)
        return self._objective(split, split.sizes[0][1])

    def _objective(self, split: Split, size: int) -> Objective:
        def capture(state: TrainState, batch: Any) -> None:
            rows = split.take(batch, 0, size)
            shards = self.state if self._sync is not None else None
            objective = Objective(
                self.loss_fn, state, rows, shards, self.config, self.target, self.faults, self.heads
            )
            self._objectives[size * split.blocks] = objective

        if size * split.blocks not in self._objectives:
            with self.placement.context():
                jax.eval_shape(self._on_each_device(capture, P()), self.state, self.batch)
        return self._objectives[size * split.blocks]

    @property
    def _sync(self) -> Sync | None:
        if not self.placement.data_parallel or self.placement.replicas:
            return None
        leaves = enumerate(jax.tree.leaves(self.state.params))
        scattered = frozenset(at for at, leaf in leaves if data_dimension(leaf) is not None)
        overlapped = self.config.sync is GradSyncStrategy.OVERLAPPED
        return Sync((DATA,), int(self.config.bucket_size) if overlapped else None, scattered)

    def _on_each_device(self, fun: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
        """`fun(state, batch)`, on one device's rows and part of the state if there is a mesh."""
        if not self.placement.data_parallel:
            return fun

        def on_replica(state: TrainState, batch: Any) -> Any:
            result = fun(jax.tree.map(lambda x: x[0], state), batch)
            return jax.tree.map(lambda x: x[None], result)

        return jax.shard_map(
            on_replica if self.placement.replicas else fun,
            mesh=self.placement.mesh,
            in_specs=jax.tree.map(data_spec, (self.state, self.batch)),
            out_specs=out_specs,
            axis_names={DATA},
            check_vma=False,  # It would reject ordinary models, such as an RNN that starts at zero.
        )

    def trace(self, choice: Choice) -> jax.stages.Traced:
        combine = self._combiner(choice)
        weighted = combine.groups[0].shapes.weight is not None
        finish = functools.partial(
            update, self.optimizer, self.config, weighted, choice.offload_optimizer
        )

        has_checks = self.objective(choice.microbatches).has_checks

        def gradient(state: TrainState, batch: Any) -> tuple[Any, Any, Metrics]:
            """What `finish` takes, and any checks' errors along a leading axis of devices."""
            key = None if state.key is None else jax.random.split(state.key)[1]
            if key is not None and self.placement.data_parallel:
                key = jax.random.fold_in(key, jax.lax.axis_index(DATA))
            if not has_checks:
                return *combine(state, batch, key), {}
            error, combined = checkify.checkify(combine)(state, batch, key)
            return *combined, {CHECKS: jax.tree.map(lambda x: jnp.asarray(x)[None], error)}

        def replica_step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
            *combined, checks = gradient(state, batch)
            state, metrics = finish(state, *combined)
            return state, metrics | checks | {"drift": sketch(state.params)}

        def train_step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
            if choice.offload_optimizer:
                on_device = jax.tree.map(lambda shape: shape.sharding, self._placed_optimizer)
                state = state.replace(opt_state=jax.device_put(state.opt_state, on_device))
            if self.placement.replicas:
                return self._on_each_device(replica_step, P(DATA))(state, batch)
            # The optimizer sees whole arrays, and the compiler partitions it.
            specs = jax.tree.map(data_spec, self.state.params), P(), P(DATA)
            *combined, checks = self._on_each_device(gradient, specs)(state, batch)
            state, metrics = finish(state, *combined)
            if GRADIENT in metrics:
                metrics[GRADIENT] = self._like_params(metrics[GRADIENT])
            return state, metrics | checks

        # A check that fails is an exception, after which the caller has only the old state.
        donated = (0,) if self.config.memory.enable_in_place_operations and not has_checks else ()
        state = self.state_for(choice)
        shardings = jax.tree.map(lambda shape: shape.sharding, state), None
        step = jax.jit(train_step, donate_argnums=donated, out_shardings=shardings)
        return step.trace(state, self.batch)

    def comparison(self, choice: Choice, state: TrainState, batch: Any) -> Comparison:
        """The loss on the first microbatch as the step runs it, with its recipe and without."""
        split, objective = self.split(choice.microbatches), self.objective(choice.microbatches)
        if not self.target.present:
            raise ConfigError(
                f"plan.verify: the step is planned for {self.target.name}, which is not here. "
                "Verify it there, or verify a step that has no `target`."
            )
        if problem := difference((state, batch), "arguments", (self.state, self.batch), "planned"):
            raise ConfigError(
                f"plan.verify: {problem}. Give a state and a batch like those of step.plan."
            )
        leaves, treedef = flatten(state.params)
        bare = dataclasses.replace(self, state=self.state.replace(opt_state=None))

        def on_device(recipe: Recipe, state: TrainState, batch: Any) -> Any:
            rows = split.take(batch, 0, split.sizes[0][1])
            run = functools.partial(objective.loss, recipe, state, rows, state.key)
            # The step raises a check that fails. Here the two sides are compared all the same.
            loss = checkify.checkify(run)()[1] if objective.has_checks else run()
            if state.loss_scale is not None:
                loss = loss._replace(value=times(loss.value, state.loss_scale.scale))
            results = loss_and_others(loss)
            stacked = self.placement.data_parallel and not self.placement.replicas
            return jax.tree.map(lambda x: x[None], results) if stacked else results

        def loss(recipe: Recipe, params: list[Any], rest: Any) -> Any:
            run = bare._on_each_device(functools.partial(on_device, recipe), P(DATA))
            values, others = run(rest[0].replace(params=treedef.unflatten(params)), rest[1])
            return values.mean(), others

        if self.placement.data_parallel:
            batch = jax.device_put(batch, jax.tree.map(lambda x: x.sharding, self.batch))
        planned, plain = (functools.partial(loss, recipe) for recipe in (choice.recipe, ()))
        rest = state.replace(params=None, opt_state=None), batch
        others = f"Microbatches 2 to {choice.microbatches}, and their sum: only the first was run."
        left_out = (others,) if choice.microbatches > 1 else ()
        return Comparison(
            planned,
            plain,
            leaves,
            rest,
            types={},
            context=self.placement.context,
            left_out=left_out,
        )

    def state_for(self, choice: Choice) -> TrainState:
        """The shapes of the state, as the program of `choice` takes and returns it."""
        if not choice.offload_optimizer:
            return self.state

        def on_host(shape: Any) -> Any:
            host = shape.sharding.with_memory_kind("pinned_host")
            return shape.update(sharding=host) if shape.shape else shape

        return self.state.replace(opt_state=jax.tree.map(on_host, self._placed_optimizer))

    @property
    def _placed_optimizer(self) -> Any:
        """The shapes of the optimizer's state, each with a sharding even on a single device."""
        alone = jax.NamedSharding(self.target.one_device_mesh, P())
        return jax.tree.map(lambda x: x.update(sharding=x.sharding or alone), self.state.opt_state)

    def _like_params(self, grads: Any) -> Any:
        """Ask for the parameters' sharding, over the axes that the compiler is free to choose."""
        auto = set(jax.sharding.get_abstract_mesh().auto_axes)

        def constrain(grad: jax.Array, param: Any) -> jax.Array:
            entries = [e if isinstance(e, tuple) else (e,) for e in spec_of(param)]
            spec = P(*(tuple(a for a in e if a in auto) or None for e in entries))
            return jax.lax.with_sharding_constraint(grad, P(*spec[self.placement.replicas :]))

        return jax.tree.map(constrain, grads, self.state.params) if auto else grads

    def _combiner(self, choice: Choice) -> Combiner:
        split, largest = self.split(choice.microbatches), self.objective(choice.microbatches)
        groups = []
        for trips, size in split.sizes:
            objective, recipe = self._objective(split, size), choice.recipe
            metrics = (objective.shapes.metrics, "metrics", largest.shapes.metrics, "metrics")
            if problem := difference(*metrics):
                raise FunctionError(
                    f"train_step: on microbatches of two sizes, {problem}. Metrics are averaged "
                    "over microbatches, so reduce each over its rows."
                )
            # The smaller microbatches' graph may differ, as it often does for a single row.
            if recipe and objective.profile.graph.structure != largest.profile.graph.structure:
                recipe = estimate.by_budget(objective.profile, self.target, 0).recipe
            forward = functools.partial(objective.forward, recipe)
            groups.append(Group(trips, size, forward, objective.shapes))
        mean = self.config.accumulation is not GradientAccumulationStrategy.STANDARD
        return Combiner(groups, split, mean, self._sync, self._like_params)
