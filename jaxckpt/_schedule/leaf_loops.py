"""Updating a large leaf and its moments a few rows at a time, in place.

An update of compact moments has several results and a maximum for each group, so a compiler stores
its float32 values. Within a loop, those are only a part's, and stay in a CPU's cache.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.deferred import DeferredParts, Reader
from jaxckpt._axes.node_parts import mapping_to_make
from jaxckpt._axes.window import Window
from jaxckpt._common.barriers import barrier
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.equations import communicates
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._schedule.backward.timetable import source_of

_FEWEST_ROWS = 8  # A shorter first dimension is cut only if no other is longer.


@dataclasses.dataclass(frozen=True)
class LeafLoops(Rewrite):
    """Runs a graph whose first results take the places of its first arguments."""

    groups: Sequence[Sequence[int]]  # The positions of the results that each loop makes together.
    part_size: int  # In elements.

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values, done = first_values(graph, args), 0
        loops = filter(None, (_Loop.of(graph, group, self.part_size) for group in self.groups))
        for loop in sorted(loops, key=lambda each: each.last_node):
            # Its nodes also run whole. The compiler drops what then has no reader.
            run_nodes(graph, range(done, loop.last_node + 1), values, graph.bind)
            values |= loop.run(values)
            done = loop.last_node + 1
        run_nodes(graph, range(done, len(graph.nodes)), values, graph.bind)
        return graph.results(values)


@dataclasses.dataclass(frozen=True)
class _Loop:
    graph: Graph
    replaced: dict[int, int]  # From each value that it makes to the input that this overwrites.
    dim: int
    window: Window

    @classmethod
    def of(cls, graph: Graph, group: Sequence[int], part_size: int) -> "_Loop | None":
        made = {_before_barriers(graph, graph.outputs[at]): graph.inputs[at] for at in group}
        replaced = {new: old for new, old in made.items() if _is_light(graph, new)}
        avals = [graph.avals[value] for value in replaced]
        if not avals or (size := max(x.size for x in avals)) < 2 * part_size:
            return None
        lengths = [math.gcd(*sizes) for sizes in zip(*(x.shape for x in avals), strict=True)]
        dim = 0 if lengths[0] >= _FEWEST_ROWS else lengths.index(max(lengths))
        rows = max(lengths[dim] * part_size // size, 1)
        return cls(graph, replaced, dim, Window(0, rows, lengths[dim], 1))

    @property
    def last_node(self) -> int:
        return max(self.graph.makers[value] for value in self.replaced)

    def run(self, values: Values) -> Values:
        graph, dim, (size, length) = self.graph, self.dim, (self.window.size, self.window.length)
        olds, read = list(self.replaced.values()), dict[int, int]()

        def mapping_of(value: int, dim: int) -> AxisMapping | None:
            if not _is_light(graph, value):
                return None
            return mapping_to_make(graph, graph.nodes[graph.makers[value]], dim, length)

        def source(value: int, own: int | None) -> Any:
            if own == dim and _before_barriers(graph, value) in olds:
                read[_before_barriers(graph, value)] = value
            return values[value] if own is None else value

        parts = DeferredParts(graph, mapping_of, source)
        wanted = [parts.part(value, dim) for value in self.replaced]

        def trip(start: Any, arrays: list[Any], size: int = size) -> list[Any]:
            window = Window(start, size, length, 1)
            # What is being overwritten must be read from the carry, or it would be copied.
            carried = {(read.get(old), dim): x for old, x in zip(olds, arrays, strict=True)}
            reader = Reader(lambda v, d: window.take(carried.get((v, d), values[v]), d), window)
            made = barrier([reader.read(part, dim) for part in wanted])
            return [window.put(x, part, dim) for x, part in zip(arrays, made, strict=True)]

        first = [values[read.get(old, old)] for old in olds]
        starts = jnp.arange(0, length - size + 1, size)
        arrays = jax.lax.scan(lambda xs, start: (trip(start, xs), None), first, starts)[0]
        if rest := length % size:
            arrays = trip(jnp.int32(length - rest), arrays, rest)
        return dict(zip(self.replaced, arrays, strict=True))


def _before_barriers(graph: Graph, value: int) -> int:
    found = source_of(graph, value)
    return found if graph.avals[found].shape == graph.avals[value].shape else value


def _is_light(graph: Graph, value: int) -> bool:
    """Whether `value` is cheap to make again, a part at a time."""
    if (at := graph.makers.get(value)) is None:
        return False
    node = graph.nodes[at]
    return node.primitive.is_movable(Fusion.REDUCE) and not communicates(node.eqn)
