"""The variant in which a step updates each weight as the backward pass reaches it.

The whole gradient then never exists. A total over it, such as the norm, takes a backward pass of
its own, which drops each gradient after reading it. See `_schedule/backward/timetable.py`.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax

from jaxckpt._accumulate import accumulate_states
from jaxckpt._levers.scan import ScanRuns
from jaxckpt._levers.segment import Segment
from jaxckpt._schedule.backward.interleave import Interleave
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.variant import Stage, Variant
from jaxckpt._step.program.step_program import StepProgram, StepRewrite
from jaxckpt._step.variants.microbatches import Microbatches

_MOST_PASSES = 4
_WORTHWHILE = 0.75  # The variant must hold at most this share of the gradient at once.


@dataclasses.dataclass(frozen=True)
class EarlyUpdate(Variant[StepProgram]):
    passes: int
    held_share: float  # The largest share of the gradient that exists at once.

    activity = "updating during the backward pass"
    stored_as = "early_update"
    stage = Stage.FALLBACK

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable[Self]:
        job = program.job
        # Accumulation and snapshots need the whole gradient, and checks need the old state.
        keeps_it = program.parts > 1 or accumulate_states(job.state.opt_state)
        if keeps_it or job.settings.returns_gradient or program.share.has_checks:
            return []
        try:
            graph = cls(passes=1, held_share=0).build(program).step_graph()
            found = _interleaving(program).timetable(graph)
        except Exception:
            if not jax.sharding.get_abstract_mesh().explicit_axes:
                raise
            return []  # The optimizer does not work on arrays with shardings in their types.
        if found is None or found.passes > _MOST_PASSES or found.held_share > _WORTHWHILE:
            return []
        return [cls(found.passes, round(found.held_share, 3))]

    def goes_with(self, other: Variant[Any]) -> bool:
        return not isinstance(other, Microbatches)

    def suits(self, recipe: Recipe) -> bool:
        """Refuse a recipe that splits a scan in two, since that works on copies of the stacks, or
        that puts it within a checkpoint, whose gradients all come out at once."""
        enclosed = (x for each in recipe if isinstance(each, Segment) for x in each.inner)
        is_split = any(isinstance(lever, ScanRuns) and len(lever.runs) > 1 for lever in recipe)
        return not (is_split or any(isinstance(lever, ScanRuns) for lever in enclosed))

    def estimate(self, program: StepProgram) -> Estimate:
        """The held gradient. The program's own time includes the further backward passes."""
        held = self.held_share * program.gradient_bytes
        return Estimate(kept=held, peak=held)

    def build(self, program: StepProgram) -> StepProgram:
        return program.with_step(StepRewrite(_interleaving, self.passes, self.held_share))

    def remarks(self) -> Iterator[Remark]:
        which = "the backward pass"
        if self.passes > 1:
            which = f"the last of {self.passes} backward passes"
        yield "update", f"during {which}, so that the whole gradient never exists"


def _interleaving(program: StepProgram) -> Interleave:
    return Interleave(len(jax.tree.leaves(program.job.state)), program.storage.state_on_host)
