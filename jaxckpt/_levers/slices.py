"""The lever of slices: a span that runs as a loop over slices of one axis.

`slice_moves.py` says which such loops the search is offered, and `slice_loop.py` runs one.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import AxisId, path_of
from jaxckpt._axes.regions import checked_region, scaling_nodes
from jaxckpt._axes.sliced_graph import slice_context
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._levers.along_axis import OneLoop
from jaxckpt._levers.early_gradient import EarlyGradient, may_go_early
from jaxckpt._levers.slice_costs import useful_axes
from jaxckpt._levers.slice_loop import SliceLoop
from jaxckpt._levers.slice_moves import slice_moves
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.model.graph_model import Enclosure, GraphModel


@dataclasses.dataclass(frozen=True)
class Slices(OneLoop):
    activity = "slicing"
    stored_as = "Slices"

    @classmethod
    def prepare(cls, model: GraphModel) -> None:
        model.cached(useful_axes)

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        return slice_moves(cls, model, table_within)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """Run the span in slices, or as a checkpoint if it cannot be sliced. The axis is always
        checked anew, as the recipe may have been made for a graph that only looks like this one."""
        axes, outer_loops, elsewhere = slice_context(graph)
        nodes = [at for at in self.span if at not in elsewhere]
        region = checked_region(axes, path_of(axes, AxisId(*self.axis)).mappings, nodes)
        if not (region and region.length) or any(o.region.overlaps(region) for o in outer_loops):
            return self._run_unsliced(graph, values, needs_barrier)
        looped = region.deferring(scaling_nodes(axes.graph, region))
        window = self._first_slice(graph, region.length)
        loop = SliceLoop(graph, self.span, looped, window, self._run_trip)
        scalar = None if outer_loops else self.early
        if scalar is not None and may_go_early(axes, region, self.span, scalar):
            early = EarlyGradient(loop, region, scalar)
            run_nodes(graph, region.before, values)
            results = early.run([values[value] for value in early.inputs])
            values.update(zip(early.outputs, results, strict=True))
            return run_nodes(graph, region.after, values)
        leaving = looped.leaving(graph, looped.before, self.span)
        self._run_in_checkpoint(
            loop, values, looped.before, leaving, lambda xs: loop.run([xs[v] for v in loop.inputs])
        )
        return run_nodes(graph, looped.after, values)

    def _mappings(self, graph: Graph) -> Mapping[int, AxisMapping]:
        mappings = path_of(axes_of(graph), AxisId(*self.axis)).mappings
        return {at: mapping for at, mapping in mappings.items() if at in self.span}
