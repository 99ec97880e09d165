"""The variant that applies a layout: devices split more than rows, or use more mesh axes."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Self

from jaxckpt._common.shardings import divided_like, spec_of
from jaxckpt._common.trees import flatten
from jaxckpt._errors import ConfigError
from jaxckpt._partition.axis_layout import AxisLayout
from jaxckpt._search.variant import Stage, Variant, with_tuples
from jaxckpt._step.inputs.placement import axis_names, sharded_along
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import followers
from jaxckpt._variants.attention import FusedAttention, TiledAttention


@dataclasses.dataclass(frozen=True)
class Spreading(Variant[StepProgram]):
    mesh: tuple[tuple[str, int], ...]  # Each axis with its size, after any factoring.
    # Attention is recognized in the whole loss, so that no mask or score is ever sent.
    attention: TiledAttention | None = None
    axes: tuple[AxisLayout, ...] = ()  # Each layout splits the share that the previous one left.

    activity = "choosing a layout"
    stored_as = "layout"
    stage = Stage.FIRST
    places_state = True

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable[Self]:
        """Offer none, since `_step/driver/layout_offers.py` finds layouts before the search."""
        return []

    def build(self, program: StepProgram) -> StepProgram:
        job = program.job
        if (job.attention, job.layouts) == (self.attention, self.axes) and self.axes:
            return program
        job = job.on_mesh(self.mesh)
        if [each.axis for each in self.axes] != [each.axis for each in job.placement.splits]:
            raise ConfigError("train_step: the plan's layout is for another mesh. Plan again.")
        job = job.with_same_loss(
            attention=self.attention, layouts=self.axes, state=self._state(job)
        )
        return dataclasses.replace(program, job=job, devices=1)

    def _state(self, job: Job) -> Any:
        """The state, with each weight and its moments sharded as the layouts use that weight."""
        (leaves, treedef), moments = flatten(job.state), followers(job.state)
        for place, at in enumerate(job.state_positions):
            dims = {x.axis: dim for x in self.axes if (dim := x.inputs[place]) is not None}
            if at is None or self._lies_well(leaves[at], dims):
                continue
            for each in (at, *moments.get(at, ())):
                leaves[each] = job.placement.whole(leaves[each])
                for axis, dim in reversed(dims.items()):
                    leaves[each] = sharded_along(leaves[each], dim, axis)
                spec = divided_like(leaves[each], leaves[at])  # Scales may be too few to divide.
                leaves[each] = leaves[each].update(sharding=leaves[each].sharding.update(spec=spec))
        return treedef.unflatten(leaves)

    def _lies_well(self, weight: Any, dims: dict[str, int]) -> bool:
        """Whether `weight` is sharded along `dims`, and any other axis can gather it by itself."""
        axes = {each.axis for each in self.axes}
        for dim, entry in itertools.zip_longest(range(weight.ndim), spec_of(weight)):
            stored = [axis for axis in axis_names(entry) if axis in axes]
            wanted = [axis for axis, own in dims.items() if own == dim]
            if stored != wanted and (wanted or stored[1:] or stored[0] in dims):
                return False
        return True

    def to_stored(self) -> Any:
        kind = self.attention and self.attention.stored_as
        return dataclasses.asdict(self) | {"attention_kind": kind}

    @classmethod
    def from_stored(cls, stored: Any) -> Self | None:
        if not stored:
            return None
        is_fused = stored["attention_kind"] == FusedAttention.stored_as
        attention = (FusedAttention if is_fused else TiledAttention).from_stored(
            stored["attention"]
        )
        axes = (AxisLayout(**{k: with_tuples(v) for k, v in x.items()}) for x in stored["axes"])
        return cls(with_tuples(stored["mesh"]), attention, tuple(axes))
