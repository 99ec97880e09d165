"""The rewrites that every graph goes through, in their order."""

import dataclasses
from collections.abc import Callable

from jaxckpt._graph.faults import Faults
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.tidy import delay_derived_inputs, drop_unused, share_equal_values
from jaxckpt._rewrites.casts import cast_within_scans
from jaxckpt._rewrites.crops import cut_where_narrow
from jaxckpt._rewrites.exchanged_heads import unfold_exchanged_heads
from jaxckpt._rewrites.merges import merge_where_narrow
from jaxckpt._rewrites.order import make_wide_values_late
from jaxckpt._rewrites.projections import unstack_projections
from jaxckpt._rewrites.remaking import remake_for_readers
from jaxckpt._rewrites.scanned_unpacking import unpack_within_scans
from jaxckpt._rewrites.softmax import open_softmaxes
from jaxckpt._rewrites.stacks import read_within_scans
from jaxckpt._rewrites.transposes import fold_transposes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tidying:
    """Applies each rewrite in turn. One that raises is skipped, with a warning."""

    reuse: bool
    make_late: bool
    faults: Faults
    at_any_cost: bool = False  # Include the rewrites that add work, which a plan must weigh.

    def __call__(self, graph: Graph) -> Graph:
        graph = dataclasses.replace(graph, faults=self.faults)
        for rewrite in self.rewrites():
            with self.faults.tolerated("tidying the program", graph.nodes):
                graph = rewrite(graph)
        return graph

    def rewrites(self) -> list[Callable[[Graph], Graph]]:
        sharing = [share_equal_values] if self.reuse else []
        delaying = [delay_derived_inputs] if self.make_late else []
        return [
            drop_unused,
            *([lambda g: drop_unused(cast_within_scans(g, self))] if self.make_late else []),
            *([lambda g: unpack_within_scans(g, self)] if self.make_late else []),
            *sharing,
            fold_transposes,
            lambda graph: cut_where_narrow(graph, self),
            lambda graph: merge_where_narrow(graph, self),
            lambda graph: unstack_projections(graph, self),
            lambda graph: unfold_exchanged_heads(graph, self, self.at_any_cost),
            lambda graph: read_within_scans(graph, self, self.at_any_cost),
            lambda graph: remake_for_readers(graph, self, self.at_any_cost),
            lambda graph: open_softmaxes(graph, self),
            *delaying,
            *([make_wide_values_late] if self.make_late else []),
        ]

    def adds_work_to(self, graph: Graph) -> bool:
        """Whether `at_any_cost` would change `graph`, which has been tidied without it."""
        rewrites = (read_within_scans, remake_for_readers, unfold_exchanged_heads)
        return any(each(body, self, True) is not body for body in graph.walk() for each in rewrites)
