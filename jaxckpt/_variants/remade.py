"""The variant whose graph has the rewrites that may add work. It makes wide values again for each
reader, reads stacks within their scans, and gives exchanged heads an axis of their own."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Self

from jaxckpt._rewrites.trace import Trace
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.variant import LossVariant, Program


@dataclasses.dataclass(frozen=True)
class Remaking(LossVariant):
    activity = "making wide values again"
    stored_as = "remaking"

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        return [cls()] if program.traced_loss.tidying.adds_work_to(program.profile.graph) else []

    def suits(self, recipe: Recipe) -> bool:
        """An empty recipe runs the loss as it was written, so the rewrites would have no effect."""
        return bool(recipe)

    def rewrite(self, loss: Trace) -> Trace:
        return dataclasses.replace(loss, at_any_cost=True)

    def remarks(self) -> Iterator[Remark]:
        yield (
            "remade",
            "wide values are rearranged, or made where they are read, so that they can be sliced",
        )
