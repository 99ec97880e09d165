"""The lever of strips: a loop over slices that read their neighbours' rows, or take over a state.

`_axes/halos` finds each trip's rows, `strip_moves.py` says which such loops the search is offered,
and `strip_loop.py` runs one.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxckpt._axes.halos.edges import edge_values
from jaxckpt._axes.halos.halo_axes import halo_path
from jaxckpt._axes.halos.joint_region import JointRegion, joint_region
from jaxckpt._axes.halos.paces import paces_of
from jaxckpt._axes.halos.trip_rows import OVERLAPPING, Layout, layout_of
from jaxckpt._axes.sliced_graph import SlicedGraph
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node, type_text
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._levers.along_axis import OneLoop
from jaxckpt._levers.early_gradient import EarlyGradient
from jaxckpt._levers.ordering import fenced, gradients_together
from jaxckpt._levers.strip_costs import strip_axes, strips_may_go_early
from jaxckpt._levers.strip_loop import StripLoop
from jaxckpt._levers.strip_moves import strip_moves
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.lever import Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.graph_model import Enclosure, GraphModel


@dataclasses.dataclass(frozen=True)
class Strips(OneLoop):
    """A loop over strips. `axis` is a node and the index of one of its mappings in `HaloAxes`, and
    each trip owns `size` rows."""

    order: int = OVERLAPPING
    # If trips run in order, the backward pass keeps the state of only one in so many.
    nest: int = 1
    # Further axes through the same node, which cut the strips into tiles: a mapping and a size.
    across: tuple[tuple[int, int], ...] = ()

    activity = "slicing with halos"
    stored_as = "Strips"

    @classmethod
    def prepare(cls, model: GraphModel) -> None:
        model.cached(strip_axes)

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        return strip_moves(cls, model, table_within)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """Run the strips, or a checkpoint if an axis fails its check, as `Slices.run` does."""
        if isinstance(graph, SlicedGraph) or (found := self.laid_out(graph)) is None:
            return self._run_unsliced(graph, values, needs_barrier)
        joint, layouts = found
        _, region, scaled = joint
        loop = StripLoop(graph, self.span, region, layouts, self.nest, self._run_trip)
        scalar = None if self.order else self.early
        is_early = scalar is not None and strips_may_go_early(graph, joint, self.span, scalar)
        before = region.before
        if is_early or self.order or loop.edges:
            run_nodes(graph, before, values)
            before = []
        if loop.edges:
            values.update(_edges(loop, values))
        if is_early and scalar is not None:
            early = EarlyGradient(loop, scaled, scalar)
            results = early.run([values[value] for value in early.inputs])
            values.update(zip(early.outputs, results, strict=True))
            return run_nodes(graph, scaled.after, values)
        if self.order:  # In a checkpoint, the loop would run once more to find its states.
            args = [values[value] for value in loop.inputs]
            args = gradients_together(graph, loop.inputs, args) if self.ordered else args
            run = functools.partial(loop.run, args)
            results = fenced(run, loop.types(loop.outputs)) if self.fenced else run()
            values.update(zip(loop.outputs, results, strict=True))
        else:
            leaving = region.leaving(graph, before, self.span)
            self._run_in_checkpoint(
                loop, values, before, leaving, lambda xs: loop.run([xs[v] for v in loop.inputs])
            )
        return run_nodes(graph, region.after, values)

    def laid_out(self, graph: Graph) -> tuple[JointRegion, list[Layout]] | None:
        seed, index = self.axis
        axes = [*((*each, OVERLAPPING) for each in self.across), (index, self.size, self.order)]
        paths = [halo_path(graph, seed, index).mappings for index, *_ in axes]
        if (region := joint_region(graph, paths, self.span)) is None:
            return None
        leaving = region.looped.leaving(graph, region.looped.mappings, self.span)
        layouts = [
            layout_of(own, leaving, paces_of(graph, seed, index), size, order)
            for own, (index, size, order) in zip(region.along, axes, strict=True)
        ]
        return (region, layouts) if all(each.blocked_at is None for each in layouts) else None

    def _mappings(self, graph: Graph) -> Mapping[int, AxisMapping]:
        mappings = halo_path(graph, *self.axis).mappings
        return {at: mapping for at, mapping in mappings.items() if at in self.span}

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterator[Remark]:
        """Report the loop by the largest value that it never makes whole."""
        graph = profile.graph
        if (found := self.laid_out(graph)) is None:
            return
        layouts = found[1]
        made = (v for v in layouts[-1].made if graph.makers.get(v) in layouts[-1].region.mappings)
        largest = max(
            made,
            key=lambda v: (sum(v in x.made for x in layouts), graph.sizes[v], -v),
            default=None,
        )
        if largest is None:
            return
        axes = sorted(
            (x.region.states[largest], len(x.division.bounds)) for x in layouts if largest in x.made
        )
        dims, counts = zip(*axes, strict=True)
        what = f"axes {', '.join(map(str, dims[:-1]))} and" if dims[1:] else "axis"
        how = "in order" if self.order else "which overlap"
        where = f"{type_text(graph.avals[largest])}, at {place(graph.nodes[graph.makers[largest]])}"
        yield "strips", f"{' x '.join(map(str, counts))} along {what} {dims[-1]} of {where}, {how}"


def _edges(loop: StripLoop, values: Values) -> Values:
    @jax.checkpoint
    def make(*args: Any) -> list[Any]:
        given, found = dict(zip(loop.given, args, strict=True)), Values()
        for layout in loop.layouts:
            found |= edge_values(layout, given)
        return [found[value] for value in loop.edges]

    return dict(zip(loop.edges, make(*(values[value] for value in loop.given)), strict=True))
