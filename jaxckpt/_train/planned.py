"""A step once it is planned, for one shape of state and batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax

from jaxckpt._common.trees import by_path, flatten
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._plan import Plan, make_plan
from jaxckpt._search.plan_files import PlanFile
from jaxckpt._step.moving import is_in_place, moved
from jaxckpt._step.program import StepProgram
from jaxckpt._step.state import TrainState
from jaxckpt._step.update import Metrics
from jaxckpt._train.comparison import step_comparison
from jaxckpt._train.planning import identity, plan_step
from jaxckpt._verify.comparison import Comparison, comparison_of


class Planned:
    """Each part is made when it is first asked for."""

    def __init__(self, program: StepProgram, resident_bytes: int, saved: PlanFile | None) -> None:
        self._placement = program.loss.placement
        with self._placement.context():
            self._decision = plan_step(program, resident_bytes, saved)
        self._choice = self._decision.choice
        self._program = cast(StepProgram, self._decision.problem.program_for(self._choice.variants))

    @functools.cached_property
    def plan(self) -> Plan:
        program, recipe, loss = self._program, self._choice.recipe, self._program.loss
        with self._placement.context():
            plan = make_plan(loss.function, self._decision, identity(loss))

        def compare(planned: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
            if len(args) == 2 and isinstance(args[0], TrainState) and not kwargs:
                check_usable(args[0])
                return step_comparison(program, recipe, *args)
            if not kwargs and not (loss.state.key is None and loss.state.model_state is None):
                raise ConfigError(
                    "plan.verify: this is a step's plan, so give it the state from step.init and a "
                    "batch, as in plan.verify(state, batch)."
                )
            return comparison_of(planned, loss.function, args, kwargs)

        return dataclasses.replace(plan, _compare=compare)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        with self._placement.context():
            return self._decision.compiler.executable(self._choice)

    @property
    def program(self) -> StepProgram:
        return self._program

    @property
    def spare_bytes(self) -> int | None:
        """What the budget leaves beside the state and the batch, if there is a budget."""
        decision = self._decision
        if self._program.memory.max_memory_usage is None:
            return None
        budget = decision.budget or decision.compiler.measure(self._choice).peak
        return budget - self._program.fixed_bytes

    def is_elsewhere(self, state: TrainState) -> bool:
        """Whether a leaf is not where the compiled step wants it."""
        return not all(map(is_in_place, *map(jax.tree.leaves, (state, self._program.stored_state))))

    def move_and_run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Moving uses the state up, so all that may fail comes first."""
        program, compiled = self._program, self.compiled
        batch = self._placed(batch)
        leaves, treedef = flatten(state)
        leaves = moved(leaves, jax.tree.leaves(program.stored_state), take=program.donates)
        return compiled(treedef.unflatten(leaves), batch)

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        return self.compiled(state, self._placed(batch) if self._placement.data_parallel else batch)

    def _placed(self, batch: Any) -> Any:
        return jax.device_put(batch, jax.tree.map(lambda x: x.sharding, self._program.loss.batch))


def check_runnable(state: TrainState, batch: Any) -> None:
    check_usable(state)
    for path, leaf in (by_path(state, "state") | by_path(batch, "batch")).items():
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise ConfigError(
                f"train_step: {path} is only a shape. Give the step arrays, or give the shapes to "
                "step.plan."
            ) from None
        if (
            isinstance(leaf, jax.Array)
            and not isinstance(leaf, jax.core.Tracer)
            and leaf.is_deleted()
        ):
            raise JaxckptError(f"train_step: {path} has been deleted. Load it again.") from None


def check_usable(state: TrainState) -> None:
    for path, leaf in by_path(state, "state").items():
        if isinstance(leaf, jax.core.Tracer):
            raise JaxckptError(
                "train_step: the step is compiled already, and cannot be put under jit, scan or "
                "vmap. Call it directly, or use jaxckpt.plan in a step of your own."
            ) from None
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise JaxckptError(
                f"train_step: {path} was donated to an earlier step, and is gone. Use the state "
                "that the step returned, or turn donation off with "
                "memory=MemoryOptimizationConfig(enable_in_place_operations=False)."
            ) from None
