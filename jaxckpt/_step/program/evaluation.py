"""The program of `step.evaluate`: the step's loss and metrics, with no gradient and no update."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxckpt._graph.rewrite import rewritten
from jaxckpt._search.lever import Recipe
from jaxckpt._step.program.metrics import Metrics
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import TrainState

WEIGHT = "jaxckpt.weight"  # The key of `Loss.weight` among the metrics.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EvaluationProgram(StepProgram):
    """A step's program for a state with no optimizer state, and a loss with no trained leaves."""

    idle_bytes: int  # The size of the optimizer's state, which stays on the device meanwhile.

    @property
    def donates(self) -> bool:
        return False

    @property
    def held_bytes(self) -> int:
        return self.idle_bytes

    @property
    def copies_of_state(self) -> int:
        return 1

    def trace(self, recipe: Recipe) -> jax.stages.Traced:
        self.batching.trace_objectives()
        placement = self.job.placement

        def on_device(state: TrainState, batch: Any) -> tuple[Metrics, Metrics]:
            run = rewritten(functools.partial(self.gradient, recipe), self.rewrites)
            _, reported, checks = run(state, batch)
            return {"loss": reported.value, WEIGHT: reported.weight} | reported.metrics, checks

        def evaluate(state: TrainState, batch: Any) -> Metrics:
            specs = P(placement.axis) if placement.replicas else (P(), P(placement.axes))
            streaming = self._streaming(returns_state=False)
            run = self.batching.on_each_device(on_device, specs, streaming)
            metrics, checks = run(state, batch)
            return metrics | checks

        # `keep_unused`, since a weight that this loss does not read still takes device memory.
        return jax.jit(evaluate, keep_unused=True).trace(self.stored_state, self.feeding.shapes)
