"""Keeping hold of a step's newest state, through Ctrl-C and errors."""

from typing import Any

import jax

from jaxckpt._common import error_text
from jaxckpt._errors import UsedUpError
from jaxckpt._step.driver.checks import is_used_up
from jaxckpt._step.driver.interrupts import with_signals_delayed
from jaxckpt._step.driver.planned import Planned
from jaxckpt._step.driver.runner import moved_state
from jaxckpt._step.program.metrics import Metrics
from jaxckpt._step.program.step_program import CHECKS
from jaxckpt._step.state import TrainState

_KEEP_IT = "memory=MemoryOptimizationConfig(enable_in_place_operations=False)"


class LatestState:
    """A step's newest state. Every operation that donates a state goes through this class."""

    def __init__(self) -> None:
        self.state: TrainState | None = None

    def run(self, planned: Planned, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        runner = planned.runner  # Compile first, while Ctrl-C still works.

        def run() -> tuple[TrainState, Metrics]:
            new, metrics = runner(state, batch)
            if CHECKS not in metrics:  # If a check fails, training goes on from the old state.
                self.state = new
            return new, metrics

        try:
            return with_signals_delayed(run)
        except jax.errors.JaxRuntimeError as error:
            if error_text.names_a_deleted_array(error) or not is_used_up(state):
                raise
            self.state = None if is_used_up(self.state) else self.state
            raise UsedUpError(
                "train_step: the step failed while it ran, and had by then used up the state that "
                f"it was given: {error_text.last_line(error)}\nGo on from a checkpoint. To keep "
                f"the state through such a failure, at the cost of a second one, give {_KEEP_IT}."
            ) from error

    def move(self, planned: Planned, state: TrainState) -> TrainState:
        """Move `state` to where the plan wants it."""
        program = planned.program

        def move() -> TrainState:
            self.state = moved_state(state, program.stored_state, take=program.donates)
            return self.state

        return with_signals_delayed(move)

    def tune(self, planned: Planned, state: TrainState, batch: Any) -> tuple[Planned, TrainState]:
        try:
            return planned.tuned_in_place(state, batch, lambda x: setattr(self, "state", x))
        except BaseException as error:
            vars(error)["state"] = self.state
            error.add_note("train_step: tuning had taken the state. It is now step.latest.")
            raise
