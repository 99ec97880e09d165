"""The whole step as one program, for one shape of state and batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import device_bytes, spec_of
from jaxckpt._common.trees import difference
from jaxckpt._errors import FunctionError
from jaxckpt._levers import LEVERS
from jaxckpt._model.costs import Profile
from jaxckpt._search.lever import Recipe
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._search.variant import Program
from jaxckpt._step.combine import Combiner, Group
from jaxckpt._step.loss import StepLoss
from jaxckpt._step.microbatches import Split
from jaxckpt._step.objective import Objective
from jaxckpt._step.placement import DATA, data_spec
from jaxckpt._step.replicas import sketch
from jaxckpt._step.state import TrainState
from jaxckpt._step.update import GRADIENT, Metrics, update

CHECKS = "jaxckpt.checks"  # Among the metrics, for a loss that calls `checkify.check`.


class Storage(NamedTuple):
    """Where the state waits between steps, if that is not where the step computes with it."""

    shapes: TrainState  # As the compiled step takes and returns it.
    put: Callable[[TrainState], TrainState]  # Moves a state there, unless it is there already.
    fetch: Callable[[TrainState], TrainState]  # Within the step, brings it back.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StepProgram(Program):
    loss: StepLoss
    optimizer: optax.GradientTransformationExtraArgs
    storage: Storage | None = None

    returns_gradients = False

    @functools.cached_property
    def split(self) -> Split:
        return self.loss.split(self.microbatches)

    @property
    def objective(self) -> Objective:
        return self.loss.objective(self.split)

    @property
    def profile(self) -> Profile:
        return self.objective.profile

    @property
    def gradient_bytes(self) -> int:
        """One device's part of a combined gradient."""
        params = jax.tree.leaves(self.loss.state.params)
        return device_bytes([leaf.update(dtype=sum_dtype(leaf.dtype)) for leaf in params])

    @property
    def fixed_bytes(self) -> int:
        copies_of_state = 1 if self.memory.enable_in_place_operations else 2
        return copies_of_state * device_bytes(self.loss.state) + device_bytes(self.loss.batch)

    @property
    def held_bytes(self) -> int:
        """The previous step's gradient may still be waiting to be recorded."""
        return self.gradient_bytes if self.loss.settings.returns_gradient else 0

    @property
    def advice(self) -> str:
        if self.loss.settings.microbatches is None:
            return super().advice
        return 'Try microbatches="auto" or a narrower dtype'

    def trace(self, recipe: Recipe) -> jax.stages.Traced:
        loss, placement, has_checks = self.loss, self.loss.placement, self.objective.has_checks
        combine = self._combiner(recipe)
        finish = functools.partial(
            update,
            self.optimizer,
            loss.settings,
            weighted=self.objective.shapes.weight is not None,
            streamed=self.storage is not None,
        )

        def gradient(state: TrainState, batch: Any) -> tuple[Any, Any, Metrics]:
            """What `finish` takes, and any checks' errors along a leading axis of devices."""
            key = None if state.key is None else jax.random.split(state.key)[1]
            if key is not None and placement.data_parallel:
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
            if self.storage is not None:
                state = self.storage.fetch(state)
            if placement.replicas:
                return loss.on_each_device(replica_step, P(DATA))(state, batch)
            # The optimizer sees whole arrays, and the compiler partitions it.
            specs = jax.tree.map(data_spec, loss.state.params), P(), P(DATA)
            *combined, checks = loss.on_each_device(gradient, specs)(state, batch)
            state, metrics = finish(state, *combined)
            if GRADIENT in metrics:
                metrics[GRADIENT] = self._like_params(metrics[GRADIENT])
            return state, metrics | checks

        # A check that fails is an exception, after which the caller has only the old state.
        donated = (0,) if self.memory.enable_in_place_operations and not has_checks else ()
        state = loss.state if self.storage is None else self.storage.shapes
        shardings = jax.tree.map(lambda shape: shape.sharding, state), None
        step = jax.jit(train_step, donate_argnums=donated, out_shardings=shardings)
        return step.trace(state, loss.batch)

    def _like_params(self, grads: Any) -> Any:
        """Ask for the parameters' sharding, over the axes that the compiler is free to choose."""
        auto = set(jax.sharding.get_abstract_mesh().auto_axes)

        def constrain(grad: jax.Array, param: Any) -> jax.Array:
            entries = [e if isinstance(e, tuple) else (e,) for e in spec_of(param)]
            spec = P(*(tuple(a for a in e if a in auto) or None for e in entries))
            return jax.lax.with_sharding_constraint(grad, P(*spec[self.loss.placement.replicas :]))

        return jax.tree.map(constrain, grads, self.loss.state.params) if auto else grads

    def _combiner(self, recipe: Recipe) -> Combiner:
        largest, groups = self.objective, []
        for trips, size in self.split.sizes:
            objective, own_recipe = self.loss.objective(self.split, size), recipe
            metrics = (objective.shapes.metrics, "metrics", largest.shapes.metrics, "metrics")
            if problem := difference(*metrics):
                raise FunctionError(
                    f"train_step: on microbatches of two sizes, {problem}. Metrics are averaged "
                    "over microbatches, so reduce each over its rows."
                )
            # The smaller microbatches' graph may differ, as it often does for a single row.
            if recipe and objective.profile.graph.structure != largest.profile.graph.structure:
                search = UncheckedSearch(objective.profile, self.target, LEVERS)
                own_recipe = search.by_budget(0).recipe
            forward = functools.partial(objective.forward, own_recipe)
            groups.append(Group(trips, size, forward, objective.shapes))
        takes_mean = self.loss.settings.takes_mean
        return Combiner(groups, self.split, takes_mean, self.loss.sync, self._like_params)
