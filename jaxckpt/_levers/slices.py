"""The lever of slices: a span that runs as a loop over slices of one axis.

`slice_moves.py` says which such loops the search is offered, and `_slicing` how one runs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax

from jaxckpt._common.shardings import explicit_devices
from jaxckpt._ir.axes import AxisMapping
from jaxckpt._ir.graph import Graph, Node, type_text
from jaxckpt._ir.interpreter import Values, run_nodes
from jaxckpt._levers.ordering import fenced, gradients_together
from jaxckpt._levers.segment import Segment
from jaxckpt._levers.slice_moves import slice_moves
from jaxckpt._model.costs import Profile
from jaxckpt._model.graph_model import Enclosure, GraphModel
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.lever import Fate, InnerRecipe, Recipe, Remark, SpanLever
from jaxckpt._search.rewrite import run_span
from jaxckpt._slicing.bodies import axes_of
from jaxckpt._slicing.early import EarlyGradient, may_go_early
from jaxckpt._slicing.loop import SliceLoop
from jaxckpt._slicing.paths import AxisId, path_of
from jaxckpt._slicing.regions import checked_region, scaling_nodes
from jaxckpt._slicing.sliced_graph import slice_context
from jaxckpt._slicing.window import Window


@dataclasses.dataclass(frozen=True)
class Slices(SpanLever):
    axis: tuple[int, int]  # Its `AxisId`.
    length: int
    size: int  # Of a slice. A last one may be smaller.
    blocks: int = 1  # Each slice takes an equal share of this many parts, which devices may hold.
    ordered: bool = False  # As a segment is.
    fenced: bool = False  # The compiler is kept from allocating its results ahead of time.
    inner: Recipe = ()  # For each slice.
    # A scalar result whose gradient each slice takes at once, so that no slice runs twice.
    early: int | None = None

    activity = "slicing"
    stored_as = "Slices"

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        return slice_moves(cls, model, table_within)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """A recipe may have been made for a graph that only looks like this one, so the axis is
        always found and checked anew. A span that cannot be sliced runs as a checkpoint."""
        axes, outer_loops, elsewhere = slice_context(graph)
        nodes = [at for at in self.span if at not in elsewhere]
        region = checked_region(axes, path_of(axes, AxisId(*self.axis)).mappings, nodes)
        if not (region and region.length) or any(o.region.overlaps(region) for o in outer_loops):
            return Segment(self.start, self.stop, inner=self.inner).run(
                graph, values, needs_barrier
            )

        def run_slice(graph: Graph, values: Values) -> None:
            run_span(graph, self.span, self.inner, values)

        looped = region.deferring(scaling_nodes(axes.graph, region))
        loop = SliceLoop(
            graph, self.span, looped, self._first_slice(graph, region.length), run_slice
        )
        scalar = None if outer_loops else self.early
        if scalar is not None and may_go_early(axes, region, self.span, scalar):
            early = EarlyGradient(loop, region, scalar)
            run_nodes(graph, region.before, values)
            results = early.run([values[value] for value in early.inputs])
            values.update(zip(early.outputs, results, strict=True))
            return run_nodes(graph, region.after, values)
        leaving = looped.leaving(graph, looped.before, self.span)
        self._run_in_checkpoint(loop, values, looped.before, leaving)
        return run_nodes(graph, looped.after, values)

    def _first_slice(self, graph: Graph, length: int) -> Window:
        """On an axis of another length, as a smaller microbatch has, it is no larger than the one
        that was planned."""
        length = length if length % self.length else self.length
        blocks = math.gcd(length, math.lcm(self.blocks, explicit_devices(graph.avals)))
        size = max(min(self.size, length) // blocks, 1)
        return Window(start=0, size=size, length=length // blocks, blocks=blocks)

    def _run_in_checkpoint(
        self,
        loop: SliceLoop,
        values: Values,
        before: list[int],
        leaving: list[int],
        outputs_of: Callable[[Values], list[Any]] | None = None,
    ) -> None:
        """Run the loop and the nodes `before` it, keeping only what they read: not its slices, nor
        what those nodes make. Of that, the `leaving` values are read later. `outputs_of` runs
        the loop in another way."""
        graph = loop.graph
        made = {value for at in before for value in graph.nodes[at].outputs}
        read = [*(value for at in before for value in graph.nodes[at].inputs), *loop.inputs]
        inputs = [v for v in dict.fromkeys(read) if v not in made and v not in loop.axes.formulas]
        kept = [value for value in leaving if value not in graph.constants]

        def whole(*args: Any) -> list[Any]:
            local = values | dict(zip(inputs, args, strict=True))
            run_nodes(graph, before, local)
            made = outputs_of(local) if outputs_of else loop.run([local[v] for v in loop.inputs])
            return [*(local[value] for value in kept), *made]

        args = [values[value] for value in inputs]
        args = gradients_together(graph, inputs, args) if self.ordered else args
        run, outputs = functools.partial(jax.checkpoint(whole), *args), [*kept, *loop.outputs]
        results = fenced(run, loop.types(outputs)) if self.fenced else run()
        values.update(zip(outputs, results, strict=True))

    def inner_recipes(self) -> list[InnerRecipe]:
        return [InnerRecipe(self.inner)]

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        return dataclasses.replace(self, inner=recipes[0])

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterator[Remark]:
        """The loop is known by the largest value that it never makes whole."""
        graph, dims = profile.graph, self._sliced_values(profile.graph)
        largest = max(dims, key=graph.sizes.__getitem__)
        count, maker = math.ceil(self.length / self.size), graph.nodes[graph.makers[largest]]
        what = f"axis {dims[largest]} of {type_text(graph.avals[largest])}"
        yield "slices", f"{count} along {what}, at {place(maker)}"

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        return dict.fromkeys(self._sliced_values(profile.graph), Fate.SLICED)

    def _mappings(self, graph: Graph) -> Mapping[int, AxisMapping]:
        mappings = path_of(axes_of(graph), AxisId(*self.axis)).mappings
        return {at: mapping for at, mapping in mappings.items() if at in self.span}

    def _sliced_values(self, graph: Graph) -> dict[int, int]:
        """The values that the loop makes a slice at a time, with the dimension that it slices."""
        return {
            value: dim
            for at, mapping in self._mappings(graph).items()
            for value, dim in zip(graph.nodes[at].outputs, mapping.outputs, strict=True)
            if isinstance(dim, int)
        }
