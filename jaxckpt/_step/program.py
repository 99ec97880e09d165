"""The whole step as one program, for one shape of state and batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt._accumulate import accumulate_states
from jaxckpt._config import Config
from jaxckpt._errors import FunctionError
from jaxckpt._planner import estimate
from jaxckpt._planner.recipe import Choice, Recipe
from jaxckpt._step import microbatches
from jaxckpt._step.objective import Objective, with_changes
from jaxckpt._step.state import TrainState
from jaxckpt._strategies import GradientAccumulationStrategy
from jaxckpt._targets import Target
from jaxckpt._trees import difference
from jaxckpt._update import as_given, clip, either, global_norm, in_dtypes_of, times

Metrics = dict[str, Any]


@dataclasses.dataclass
class Program:
    """Traces the step for any choice of microbatches and recipe. `state` and `batch` are shapes."""

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformationExtraArgs
    config: Config
    target: Target
    state: TrainState
    batch: Any
    _objectives: dict[int | None, Objective] = dataclasses.field(default_factory=dict)

    def objective(self, count: int) -> Objective:
        """The loss on the largest of `count` microbatches, which recipes are made for."""
        return self._objective(
            microbatches.split_rows(self.batch, count)[0][1] if count > 1 else None
        )

    def _objective(self, rows: int | None) -> Objective:
        if rows not in self._objectives:
            batch = self.batch if rows is None else microbatches.microbatch_shapes(self.batch, rows)
            objective = Objective(self.loss_fn, self.state, batch, self.config, self.target)
            self._objectives[rows] = objective
        return self._objectives[rows]

    def trace(self, choice: Choice) -> jax.stages.Traced:
        groups = self._groups(choice)
        mean = self.config.accumulation is not GradientAccumulationStrategy.STANDARD

        def train_step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
            next_key, key = (None, None) if state.key is None else jax.random.split(state.key)
            grads, loss = microbatches.combine(groups, state, batch, key, mean)
            return self._update(state.replace(key=next_key), grads, loss)

        donated = (0,) if self.config.memory.enable_in_place_operations else ()
        return jax.jit(train_step, donate_argnums=donated).trace(self.state, self.batch)

    def _groups(self, choice: Choice) -> list[microbatches.Group]:
        largest = self.objective(choice.microbatches)
        if choice.microbatches == 1:
            rows = next((x.shape[0] for x in jax.tree.leaves(self.batch) if x.shape), 1)
            gradient = functools.partial(largest.gradient, choice.recipe)
            return [microbatches.Group(1, rows, gradient, largest.shapes)]
        groups = []
        for count, rows in microbatches.split_rows(self.batch, choice.microbatches):
            objective = self._objective(rows)
            metrics = (objective.shapes.metrics, "metrics", largest.shapes.metrics, "metrics")
            if problem := difference(*metrics):
                raise FunctionError(
                    f"train_step: on microbatches of two sizes, {problem}. Metrics are averaged "
                    "over microbatches, so reduce each over its rows."
                )
            gradient = functools.partial(objective.gradient, self._adapt(choice, objective))
            groups.append(microbatches.Group(count, rows, gradient, objective.shapes))
        return groups

    def _adapt(self, choice: Choice, objective: Objective) -> Recipe:
        """The recipe for the smaller microbatches, whose graph may differ, as with one row."""
        largest = self.objective(choice.microbatches).profile
        if not choice.recipe or objective.profile.graph.structure == largest.graph.structure:
            return choice.recipe
        return estimate.by_budget(objective.profile, self.target, 0).recipe

    def _update(self, state: TrainState, grads: Any, loss: Any) -> tuple[TrainState, Metrics]:
        scale = state.loss_scale
        if scale is not None:
            grads = jax.tree.map(lambda g: times(g, 1 / scale.scale), grads)
        norm = global_norm(grads)
        applied = norm.finite & (loss.weight > 0)
        extra = {"value": loss.value}
        if accumulate_states(state.opt_state):
            extra["weight"] = loss.weight
        leaves = jax.tree.leaves(state.model_state)
        old = state.params, state.opt_state, {at: leaves[at] for at in loss.model_state}

        def apply() -> Any:
            clipped = as_given(clip(grads, norm, self.config.clip_norm), state.params)
            updates, opt_state = self.optimizer.update(
                clipped, state.opt_state, state.params, **extra
            )
            params = optax.apply_updates(state.params, updates)
            return in_dtypes_of(old, (params, opt_state, loss.model_state))

        # Choosing leaf by leaf instead would make the compiler copy the optimizer's state.
        params, opt_state, changed = either(applied, apply, lambda: old)
        new = state.replace(
            params=params,
            opt_state=opt_state,
            model_state=with_changes(state.model_state, changed),
            step=state.step + applied.astype(jnp.int32),
        )
        metrics = {"loss": loss.value, "grad_norm": norm.value, "skipped": ~applied}
        if scale is not None:
            new = new.replace(loss_scale=scale.after(applied, norm.finite))
            metrics["loss_scale"] = jnp.copy(scale.scale)
        return new, metrics | loss.metrics
