"""A step once it is planned, for one shape of state and batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax

from jaxckpt import _compat
from jaxckpt._errors import ConfigError
from jaxckpt._graph.equations import runs_once
from jaxckpt._plan import Plan, make_plan
from jaxckpt._report.verify.comparison import Comparison, comparison_of
from jaxckpt._search.fit import Decision
from jaxckpt._search.plan_files import PlanFile
from jaxckpt._search.tuning import check_tunable, tuned
from jaxckpt._step.driver.checks import check_usable
from jaxckpt._step.driver.donating import hyperparameters
from jaxckpt._step.driver.interrupts import with_signals_delayed
from jaxckpt._step.driver.planning import identity, plan_step
from jaxckpt._step.driver.programs import with_workable_placement
from jaxckpt._step.driver.runner import Runner, is_elsewhere, moved_state
from jaxckpt._step.driver.step_comparison import step_comparison
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.storage import on_host
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import TrainState


class Planned:
    """A step's decision, with its plan, compiled program and runner, each made on first use."""

    def __init__(self, decision: Decision) -> None:
        self.decision, self._choice = decision, decision.choice
        self.program = cast(StepProgram, decision.problem.program_for(self._choice.variants))
        self._placement = self.program.job.placement
        decision.compiler.keep_only(self._choice)
        _ = decision.problem.host_limit  # All processes agree on it now, as one may report alone.

    @classmethod
    def of(
        cls,
        program: StepProgram,
        resident_bytes: int,
        saved: PlanFile | None,
        others: Iterable["Planned"] = (),
    ) -> "Planned":
        """Plan `program`. `others` are the step's plans for other batches."""
        searched = [each.decision for each in others]
        return cls(plan_step(with_workable_placement(program), resident_bytes, saved, searched))

    @property
    def activation_bytes(self) -> int:
        return self.decision.problem.profile.residual_bytes

    def tuned(self, state: TrainState, batch: Any) -> "Planned | None":
        """Tune by timing steps on a copy of `state`. Returns None if the device has no room."""
        program, decision = self.program, self.decision
        check_tunable(decision.problem)
        if any(map(runs_once, getattr(program.job.optimizer.jaxpr, "eqns", ()))):
            raise ConfigError(
                "train_step: tune=True would run an effect of the optimizer many times, such as a "
                "callback or a write to a ref. Remove it, or leave out `tune`."
            )
        room = decision.problem.device_budget() - program.fixed_bytes
        if program.donates or self.is_elsewhere(state):
            if decision.compiler.measure(self._choice).peak > room:
                return None
            return self._timed(moved_state(state, program.stored_state, take=False), batch, room)
        return self._timed(state, batch, room=None)

    def tuned_in_place(
        self, state: TrainState, batch: Any, keep: Callable[[TrainState], None]
    ) -> tuple["Planned", TrainState]:
        """Tune while the state waits on the host. The state comes back unchanged, in new arrays,
        and `keep` gets it even after an error."""
        program, stored = self.program, self.program.stored_state
        everything = frozenset(range(len(jax.tree.leaves(stored))))
        keep(state)
        waiting = moved_state(state, on_host(stored, everything, program.target), take=False)
        keep(waiting)

        def bring_back() -> TrainState:
            keep(back := moved_state(waiting, stored, take=True))
            return back

        try:
            planned = self._timed(moved_state(state, stored, program.donates), batch, room=None)
        finally:
            state = with_signals_delayed(bring_back)
        return planned, state

    def _timed(self, scratch: TrainState, batch: Any, room: int | None) -> "Planned":
        batch, donates = self.program.feeding.placed(batch), self.program.donates

        def run(compiled: jax.stages.Compiled) -> Any:
            nonlocal scratch
            results = compiled(scratch, batch)
            scratch = results[0] if donates else scratch
            return results

        try:
            with self._placement.context():
                return Planned(tuned(self.decision, run, room))
        finally:
            for leaf in jax.tree.leaves(scratch) if donates else ():
                leaf.delete()

    @functools.cached_property
    def plan(self) -> Plan:
        program, recipe, job = self.program, self._choice.recipe, self.program.job
        with self._placement.context():
            plan = make_plan(job.function, self.decision, identity(job))

        def compare(planned: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
            if len(args) == 2 and isinstance(args[0], TrainState):
                check_usable(args[0])
                feed = Feed.for_call(args[1], kwargs)
                return step_comparison(program, recipe, args[0], feed)
            if not kwargs and not (job.state.key is None and job.state.model_state is None):
                raise ConfigError(
                    "plan.verify: this is a step's plan, so give it the state from step.init and a "
                    "batch, as in plan.verify(state, batch)."
                )
            return comparison_of(planned, job.function, args, kwargs)

        return dataclasses.replace(plan, _compare=compare)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        with self._placement.context():
            return self.decision.compiler.executable(self._choice)

    @property
    def spare_bytes(self) -> int | None:
        """What the budget leaves beside the state and the batch, if there is a budget."""
        decision = self.decision
        if self.program.memory.max_memory_usage is None:
            return None
        budget = decision.budget or decision.compiler.measure(self._choice).peak
        return budget - self.program.fixed_bytes

    @functools.cached_property
    def runner(self) -> Runner:
        program = self.program
        feeding = program.feeding if self._placement.spreads_batch else None
        spared = hyperparameters(program.stored_state, self._placement.replicas)
        return Runner(self.compiled, program.stored_state, feeding, spared * program.donates)

    def shrink(self) -> None:
        """Compile, and free what only a report needs. That is made again if it is asked for."""
        _ = self.runner
        self.decision.compiler.drop_lowerings()
        _compat.forget_lowered_jaxprs()

    def is_elsewhere(self, state: TrainState) -> bool:
        """Whether a leaf is not where the compiled step wants it."""
        return is_elsewhere(state, self.program.stored_state)
