"""What the levers of slices, strips and passes share: an axis, its slices, and their report."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax

from jaxckpt._axes.graph_axes import common_length
from jaxckpt._axes.window import Window
from jaxckpt._common.shardings import explicit_devices
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node, type_text
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._levers.ordering import fenced, gradients_together, unpacking_in_turn
from jaxckpt._levers.segment import Segment
from jaxckpt._levers.slice_loop import SliceLoop
from jaxckpt._search.lever import Fate, InnerRecipe, Recipe, Remark, SpanLever
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.run_recipe import run_span


@dataclasses.dataclass(frozen=True)
class AlongAxis(SpanLever):
    axis: tuple[int, int]  # The `AxisId` of the sliced axis.
    length: int
    size: int  # The size of a slice. The last slice may be smaller.
    blocks: int = 1  # Each slice takes an equal share of this many parts, which devices may hold.
    ordered: bool = False  # As in `Segment`.
    fenced: bool = False  # Keeps the compiler from allocating the loop's results early.

    @abc.abstractmethod
    def _mappings(self, graph: Graph) -> Mapping[int, AxisMapping]:
        """The axis mapping of each node of the span that the axis goes through."""

    def _first_slice(self, graph: Graph, length: int) -> Window:
        """The window of the first slice. If the axis has another length than was planned, as in a
        smaller microbatch, the slice is no larger than the planned one."""
        is_as_planned = length % self.length == 0
        length = self.length if is_as_planned else length
        blocks = math.gcd(length, math.lcm(self.blocks, explicit_devices(graph.avals)))
        size, length = max(min(self.size, length) // blocks, 1), length // blocks
        if not is_as_planned:  # A remainder is a second copy of the loop's code, to be compiled.
            smaller = range(size, (size - 1) // 2, -1)
            size = next((each for each in smaller if length % each == 0), size)
        return Window(start=0, size=size, length=length, blocks=blocks)

    def _run_in_checkpoint(
        self,
        loop: SliceLoop,
        values: Values,
        before: list[int],
        leaving: list[int],
        run_loop: Callable[[Values], list[Any]],
    ) -> None:
        """Run the nodes `before` the loop, and then the loop, in a checkpoint that keeps only what
        they read. `leaving` are the results of the nodes `before` that are read later."""
        graph = loop.graph
        made = {value for at in before for value in graph.nodes[at].outputs}
        read = [*(value for at in before for value in graph.nodes[at].inputs), *loop.inputs]
        inputs = [v for v in dict.fromkeys(read) if v not in made and v not in loop.axes.formulas]
        kept = [value for value in leaving if value not in graph.constants]

        def whole(*args: Any) -> list[Any]:
            local = dict(zip(inputs, args, strict=True))
            local = values | unpacking_in_turn(graph, self.span, local)
            run_nodes(graph, before, local)
            return [*(local[value] for value in kept), *run_loop(local)]

        args = [values[value] for value in inputs]
        args = gradients_together(graph, inputs, args) if self.ordered else args
        run, outputs = functools.partial(jax.checkpoint(whole), *args), [*kept, *loop.outputs]
        results = fenced(run, loop.types(outputs)) if self.fenced else run()
        values.update(zip(outputs, results, strict=True))

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterator[Remark]:
        """Report the loop by the largest value that it never makes whole."""
        graph, dims = profile.graph, self._sliced_values(profile.graph)
        largest = max(dims, key=graph.sizes.__getitem__)
        window = self._first_slice(graph, common_length(graph, self._mappings(graph)))
        count, maker = math.ceil(window.length / window.size), graph.nodes[graph.makers[largest]]
        what = f"axis {dims[largest]} of {type_text(graph.avals[largest])}"
        yield "slices", f"{count} along {what}, at {place(maker)}"

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        return dict.fromkeys(self._sliced_values(profile.graph), Fate.SLICED)

    def _sliced_values(self, graph: Graph) -> dict[int, int]:
        """The values that the loop makes a slice at a time, with the dimension that it slices."""
        return {
            value: dim
            for at, mapping in self._mappings(graph).items()
            for value, dim in zip(graph.nodes[at].outputs, mapping.outputs, strict=True)
            if isinstance(dim, int)
        }


@dataclasses.dataclass(frozen=True)
class OneLoop(AlongAxis):
    """A lever that runs its span as a single loop, over slices or strips."""

    inner: Recipe = ()  # The recipe that each trip runs.
    # A scalar result whose gradient each trip takes at once, so that no trip runs twice.
    early: int | None = None

    def inner_recipes(self) -> list[InnerRecipe]:
        return [InnerRecipe(self.inner)]

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        return dataclasses.replace(self, inner=recipes[0])

    def _run_trip(self, graph: Graph, values: Values) -> None:
        run_span(graph, self.span, self.inner, values)

    def _run_unsliced(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """Run the span as one checkpoint around `inner`, for an axis that fails its check."""
        Segment(self.start, self.stop, inner=self.inner).run(graph, values, needs_barrier)
