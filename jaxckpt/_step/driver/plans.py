"""The plans of one step: one for each shape of state and batch, made when it is first needed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt import _compat
from jaxckpt._common.shardings import resident_bytes
from jaxckpt._common.trees import flatten, structure_of, types_by_path
from jaxckpt._errors import ConfigError
from jaxckpt._search.nearby import MOST_RATIO
from jaxckpt._search.plan_files import PlanFile
from jaxckpt._search.tuning import is_real
from jaxckpt._step.driver.checks import check_runnable, check_state
from jaxckpt._step.driver.evaluations import Evaluations
from jaxckpt._step.driver.many_shapes import ShapeWatch
from jaxckpt._step.driver.planned import Planned
from jaxckpt._step.driver.planning import saved_batch, within_saved_budget
from jaxckpt._step.driver.programs import Programs
from jaxckpt._step.driver.runner import Runner
from jaxckpt._step.inputs.padding import true_shapes
from jaxckpt._step.inputs.placement import dimension_on
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.start.first_state import FirstState
from jaxckpt._step.state import TrainState

LossFn = Callable[..., Any]


class Plans:
    """Each method takes the loss as a function of the state's arrays, and plans only once."""

    def __init__(self, programs: Programs, saved: PlanFile | None, tunes: bool) -> None:
        self.programs, self._saved, self._tunes = programs, saved, tunes and saved is None
        self.shapes = ShapeWatch()
        self._home: TrainState | None = None  # The state's shapes, if `init` planned with a batch.
        self.forget()

    def forget(self) -> None:
        """Drop every plan, so that the loss is traced again."""
        self._planned: dict[object, Planned] = {}
        self._started: dict[object, Planned] = {}  # Those of `init`, by what it was given.
        self._evaluations = Evaluations()
        self._tuned_up_to = -1  # A batch with more bytes of activations is still to be tuned.

    def leave_layout(self) -> None:
        """Forget any further mesh axes that earlier plans have put the state on."""
        self.programs = dataclasses.replace(self.programs, home=None)

    def leave_home(self) -> None:
        """Forget where `init` has planned the state, since a new one is being placed."""
        self._home = None

    def for_start(self, loss: LossFn, start: FirstState, batch: Any, copy: bool) -> Planned:
        """Plan for a state that is not made yet. The plan then says where each leaf lives."""
        program = self.programs.training(loss, start.shapes, batch, start.movable())
        if (full := self._saved_batch(program)) is not None:
            program = self.programs.training(loss, start.shapes, full, start.movable())
        program = dataclasses.replace(program, storage=start.pinned())
        asked = _key(program.job), program.job.movable, program.storage
        if asked not in self._started:
            resident = 0 if copy else resident_bytes(start.given)
            self._started[asked] = Planned.of(program, resident, self._saved)
        self._follow(planned := self._started[asked])
        self._home = planned.program.stored_state
        at_home = self.programs.training(loss, self._home, planned.program.job.batch)
        self._planned[_key(at_home.job)] = planned
        return planned

    def for_training(self, loss: LossFn, state: TrainState, batch: Any) -> Planned:
        check_state(state)
        program = self.programs.training(loss, self._at_home(state), batch)
        if (key := _key(program.job)) not in self._planned:
            try:
                self._planned[key] = self._plan_anew(program, state, batch)
            except (AttributeError, TypeError, ValueError):
                self._check_optimizer_state(program.job.state)
                raise
        if self.needs_tuning(planned := self._planned[key], state, batch):
            check_runnable(state, batch)
            if (faster := planned.tuned(state, batch)) is not None:
                self.take_tuned(planned, faster)
        return self._planned[key]

    def for_evaluation(self, name: LossFn, loss: LossFn, state: TrainState, batch: Any) -> Runner:
        """The evaluation of `loss`, which is kept as long as the user's function `name` lives."""
        # Arrays on the devices are read where they lie, since moving them would take a copy.
        is_placed = any(isinstance(x, jax.Array) for x in jax.tree.leaves(state.params))
        program = self.programs.evaluation(
            loss, state if is_placed else self._at_home(state), batch
        )
        runners = self._evaluations.of(name)
        if (key := (_key(program.job), program.held_bytes)) not in runners:
            self.shapes.note(program.job.batch)
            if self._saved is not None:
                program = within_saved_budget(program, self._saved)
            runners[key] = Planned.of(program, resident_bytes((state, batch)), None).runner
            _compat.forget_lowered_jaxprs()
        return runners[key]

    def needs_tuning(self, planned: Planned, state: TrainState, batch: Any) -> bool:
        is_untuned = self._tunes and planned.activation_bytes > self._tuned_up_to
        return is_untuned and is_real((state, batch))

    def take_tuned(self, untuned: Planned, faster: Planned) -> None:
        """Replace `untuned`. Only a batch too large to start from `faster` is tuned again."""
        for plans in (self._planned, self._started):
            plans |= {key: faster for key, each in plans.items() if each is untuned}
        self._tuned_up_to = MOST_RATIO * faster.activation_bytes

    def _at_home(self, state: TrainState) -> TrainState:
        """The shapes that `init` has planned, if `state` differs from them only in its places."""
        return self._home if self._home and _types(state) == _types(self._home) else state

    def _saved_batch(self, program: StepProgram) -> Any:
        return None if self._saved is None else saved_batch(self._saved, program.job.batch)

    def _plan_anew(self, program: StepProgram, state: TrainState, batch: Any) -> Planned:
        saved, loss = self._saved, program.job.function
        self.shapes.note(program.job.batch)
        if saved is not None and (full := self._saved_batch(program)) is not None:
            # A smaller batch starts from the saved plan, which also says where the state lies.
            home = self.for_training(loss, state, full).program.stored_state
            program = within_saved_budget(self.programs.training(loss, home, batch), saved)
            saved = None
        planned = Planned.of(program, resident_bytes((state, batch)), saved, self._planned.values())
        self._follow(planned)
        return planned

    def _follow(self, planned: Planned) -> None:
        """If a layout has put the state on further mesh axes, later programs use those too."""
        placement, state = planned.program.job.placement, planned.program.job.state
        dims = (dimension_on(x, axis) for x in jax.tree.leaves(state) for axis in placement.further)
        if any(dim is not None for dim in dims):
            self.programs = dataclasses.replace(self.programs, home=placement)

    def _check_optimizer_state(self, state: TrainState) -> None:
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state.params)
        expected = jax.eval_shape(self.programs.optimizer.init, params)
        if structure_of(expected) != structure_of(state.opt_state):
            raise ConfigError(
                "train_step: state.opt_state is not that of this step's optimizer. To go on with "
                "the same weights, use step.init(state.params)."
            )


def _key(job: Job) -> object:
    leaves, treedef = flatten((job.state, job.batch))
    return (treedef, *leaves)


def _types(state: TrainState) -> object:
    state = true_shapes(state)
    return structure_of(state), types_by_path(state, "state")
