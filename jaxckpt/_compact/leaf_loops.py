"""Updating a large leaf and its moments a few rows at a time, in place.

An update of compact moments has several results and a maximum for each group, so the compiler
stores the float32 intermediates. In a loop, those cover only a few rows and stay in a CPU's cache.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.deferred import DeferredParts
from jaxckpt._common.barriers import barrier
from jaxckpt._compact.short_groups import (
    GroupReader,
    GroupWindow,
    common_units,
    mapping_in_groups,
)
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.equations import communicates
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.rewrite import Rewrite

# The elements that are updated at once: few enough for a CPU's cache, or enough to fill a card.
PART_SIZES = {"cpu": 2**17, "gpu": 2**25, "tpu": 2**25}
_FEWEST_ROWS = 8  # A shorter first dimension is cut only if no other is longer.


@dataclasses.dataclass(frozen=True)
class LeafLoops(Rewrite):
    """Runs a graph whose first results take the places of its first arguments."""

    groups: Sequence[Sequence[int]]  # The positions of the results that each loop makes together.
    platform: str

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values = first_values(graph, args)
        # The loops' nodes also run whole, and are dropped later for want of a reader.
        run_nodes(graph, range(len(graph.nodes)), values, graph.bind)
        loops = filter(None, (_Loop.of(graph, group, self.platform) for group in self.groups))
        made = {value: array for loop in loops for value, array in loop.run(values).items()}
        return graph.results(values | made)


@dataclasses.dataclass(frozen=True)
class _Loop:
    graph: Graph
    replaced: dict[int, int]  # Maps each result of the loop to the input that it overwrites.
    dim: int
    size: int  # The rows of one trip, out of `length` along `dim`.
    length: int
    # Whether the moments are made twice, first for their maxima. A GPU would otherwise store them.
    sweeps_twice: bool

    @classmethod
    def of(cls, graph: Graph, group: Sequence[int], platform: str) -> "_Loop | None":
        part_size = PART_SIZES[platform]
        made = {graph.outputs[at]: graph.inputs[at] for at in group}
        replaced = {new: old for new, old in made.items() if _is_light(graph, new)}
        avals = [graph.avals[value] for value in replaced]
        if not avals or (size := max(x.size for x in avals)) < 2 * part_size:
            return None
        lengths = [common_units(sizes) for sizes in zip(*(x.shape for x in avals), strict=True)]
        dim = 0 if lengths[0] >= _FEWEST_ROWS else lengths.index(max(lengths))
        most = max(lengths[dim] * part_size // size, 1)
        # A remainder is a second copy of the code, and may cost a copy of the weight.
        rows = next((n for n in range(most, most // 4, -1) if lengths[dim] % n == 0), most)
        return cls(graph, replaced, dim, rows, lengths[dim], platform == "gpu")

    def run(self, values: Values) -> Values:
        graph, dim, size, length = self.graph, self.dim, self.size, self.length
        olds = list(self.replaced.values())

        def mapping_of(value: int, dim: int) -> AxisMapping | None:
            if not _is_light(graph, value):
                return None
            return mapping_in_groups(graph, graph.nodes[graph.makers[value]], dim, length)

        taken = []  # The values that are cut from whole arrays, each with its dimension.

        def source(value: int, dim: int | None) -> Any:
            if dim is None:
                return values[value]
            taken.append((value, dim))
            return value

        parts = DeferredParts(graph, mapping_of, source)
        wanted = [parts.part(value, dim) for value in self.replaced]

        calls = dict.fromkeys(each.call for each in parts.known.values())
        totals = [call for call in calls if call.node.primitive.cost.fusion is Fusion.REDUCE]

        def trip(start: Any, arrays: list[Any], size: int = size, is_last: bool = False) -> Any:
            # What is being overwritten must be read from the carry, or it would be copied.
            carried = {(old, dim): x for old, x in zip(olds, arrays, strict=True)}

            def reader_from(start: Any) -> GroupReader:
                part = dataclasses.replace(window, start=start)
                return GroupReader(lambda v, d: part.take(carried.get((v, d), values[v]), d), part)

            window = GroupWindow(start, size, length, 1, is_last)
            reader = reader_from(start)
            if self.sweeps_twice:  # The barrier keeps the compiler from merging the sweeps.
                first, reader = reader, reader_from(*barrier([start]))
                reader.known = {call: first.results(call) for call in totals}
            made = barrier([reader.read(part, dim) for part in wanted])
            return [window.put(x, part, dim) for x, part in zip(arrays, made, strict=True)]

        arrays = [values[old] for old in olds]
        is_short = any(graph.avals[x].shape[at] % length for x, at in [*parts.known, *taken])
        if rest := length % size or size * is_short:
            arrays = trip(jnp.int32(length - rest), arrays, rest, is_last=True)
        starts = jnp.arange(0, length - rest, size)
        arrays = jax.lax.scan(lambda xs, start: (trip(start, xs), None), arrays, starts)[0]
        return dict(zip(self.replaced, arrays, strict=True))


def _is_light(graph: Graph, value: int) -> bool:
    """Whether `value` is cheap to make again, a part at a time."""
    if (at := graph.makers.get(value)) is None:
        return False
    node = graph.nodes[at]
    return node.primitive.is_movable(Fusion.REDUCE) and not communicates(node.eqn)
