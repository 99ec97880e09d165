"""The variant in which a large table has a gradient only for the rows that the batch looks up."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax

from jaxckpt._graph.graph import Graph, elements
from jaxckpt._schedule.table_rows import OnReadRows
from jaxckpt._search.lever import Remark
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.variant import Stage, Variant
from jaxckpt._step.program.step_program import StepProgram, StepRewrite
from jaxckpt._step.variants.microbatches import Microbatches

_WORTHWHILE = 0.9  # At most this share of the gradient may be left.


@dataclasses.dataclass(frozen=True)
class ReadRows(Variant[StepProgram]):
    held_share: float  # The share of the gradient that is left.

    activity = "updating a table's rows"
    stored_as = "read_rows"
    stage = Stage.FALLBACK

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable[Self]:
        job, graph = program.job, program.profile.graph
        # Only a table that nothing but lookups read has a gradient that is mostly zeros.
        weights = program.profile.active.intersection(graph.inputs)
        sizes = {value: elements(graph, value) for value in weights}
        in_tables = sum(n for value, n in sizes.items() if _readers(graph, value) == {"gather"})
        has_table = in_tables > (1 - _WORTHWHILE) * sum(sizes.values())
        is_plain = program.parts == 1 and not (program.storage.uses_host or job.placement.replicas)
        is_spread = job.placement.mesh is not None and program.devices > 1
        if not (has_table and is_plain) or is_spread or program.share.has_checks:
            return []
        step = cls(held_share=0).build(program).step_graph()
        tables = job.as_one_device(lambda *_: _rewrite(program).tables(step))
        unread = sum((x.shape[0] - x.size) * math.prod(x.shape[1:]) for x in tables)
        share = round(1 - unread / sum(x.size for x in program.combiner.gradients), 3)
        return [cls(share)] if share <= _WORTHWHILE else []

    def goes_with(self, other: Variant[Any]) -> bool:
        """This variant needs one backward pass's whole gradient, and the table on the device."""
        return other.stage is not Stage.FALLBACK and not isinstance(other, Microbatches)

    def estimate(self, program: StepProgram) -> Estimate:
        held = self.held_share * program.gradient_bytes
        return Estimate(kept=held, peak=held)

    def build(self, program: StepProgram) -> StepProgram:
        return program.with_step(StepRewrite(_rewrite, gradient_share=self.held_share))

    def remarks(self) -> Iterator[Remark]:
        yield "update", "only of the rows that the batch looks up in a table"


def _readers(graph: Graph, value: int) -> set[str]:
    """The names of the operations that read `value`, or a cast of it."""
    nodes = [graph.nodes[at] for at in graph.readers.get(value, ())]
    casts = [node for node in nodes if node.name == "convert_element_type"]
    own = {node.name for node in nodes} - {"convert_element_type"}
    return own.union(*(_readers(graph, node.outputs[0]) for node in casts))


def _rewrite(program: StepProgram) -> OnReadRows:
    return OnReadRows(len(jax.tree.leaves(program.job.state)))
