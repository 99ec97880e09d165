"""What is split over one axis of a mesh, as plain data that a plan file can hold."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

from jaxckpt._axes.split import Split
from jaxckpt._graph.axis_rules import AxisMapping, Dims, Partial, SliceState
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._partition.inner_programs import PartsOfBodies
from jaxckpt._partition.layout import Chosen, Layout, PartProgram
from jaxckpt._partition.operations import TERM

_States = tuple[int | str | None, ...]  # A `Partial` is stored by its name.


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """How each node runs along one mesh axis. Any layout gives the right result, since the
    partitioner checks each choice against its rules."""

    axis: str
    inputs: Dims  # The dimension along which each input is used in parts.
    mappings: tuple[tuple[_States, _States], ...]
    choices: tuple[int, ...]  # For each node, a position in `mappings`, or -1 to run it whole.
    structure: str  # The `Graph.structure` that the layout was made for.

    @classmethod
    def of(cls, graph: Graph, axis: str, inputs: Dims, chosen: Chosen) -> Self:
        places: dict[tuple[_States, _States], int] = {}
        choices = tuple(
            -1 if x is None else places.setdefault((_stored(x[0]), _stored(x[1])), len(places))
            for x in map(chosen.get, _nodes(graph))
        )
        return cls(axis, inputs, tuple(places), choices, graph.structure)

    def program_of(self, graph: Graph, split: Split, varied: Iterable[int]) -> PartProgram:
        """The program that each device runs, which makes a term of the graph's first result."""
        mappings = [AxisMapping(*map(_restored, pair)) for pair in self.mappings]
        pairs = zip(_nodes(graph), self.choices, strict=True)
        bodies = PartsOfBodies(
            split, chosen={x: mappings[at] if at >= 0 else None for x, at in pairs}
        )
        layout = Layout(graph, bodies, dict(zip(graph.inputs, self.inputs, strict=True)), varied)
        results = [TERM, *[None] * (len(graph.outputs) - 1)]
        return PartProgram.of(layout, results, dict(enumerate(self.inputs)))


def _nodes(graph: Graph) -> list[Node]:
    return [node for each in graph.walk() for node in each.nodes]


def _stored(states: Sequence[SliceState]) -> _States:
    return tuple(state.name if isinstance(state, Partial) else state for state in states)


def _restored(states: _States) -> tuple[SliceState, ...]:
    return tuple(Partial[state] if isinstance(state, str) else state for state in states)
