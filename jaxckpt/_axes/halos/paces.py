"""How many rows each value has along an axis, relative to the other values.

A stride halves a value's *pace*, and upsampling doubles it. A pad or a crop changes the number of
rows and not the pace. Paces decide only how trips share the rows, and never a result.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.halos.halo_axes import halo_path
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node

_FINEST_GUESS = 64  # The largest denominator of a pace that is guessed from sizes.


def on_axis(values: tuple[int, ...], states: tuple[Any, ...]) -> list[tuple[int, int]]:
    """Each of `values` that has the axis, with its dimension."""
    return [(v, dim) for v, dim in zip(values, states, strict=True) if isinstance(dim, int)]


class Paces:
    """The paces along one path. The value at which the path begins has a pace of 1."""

    def __init__(self, graph: Graph, mappings: Mapping[int, AxisMapping], seed: int) -> None:
        node, mapping = graph.nodes[seed], mappings[seed]
        value, dim = on_axis(node.inputs + node.outputs, mapping.inputs + mapping.outputs)[0]
        self.graph, self._length = graph, graph.avals[value].shape[dim]
        self.grain = 1  # A multiple of so many rows is a whole number of units at every node.
        self._known: dict[tuple[Graph, int, Any], Fraction] = {(graph, value, dim): Fraction(1)}
        self._spread(graph, mappings)

    def of(self, graph: Graph, value: int, dim: int) -> Fraction:
        if (pace := self._known.get((graph, value, dim))) is not None:
            return pace
        guess = Fraction(graph.avals[value].shape[dim], self._length)
        return guess.limit_denominator(_FINEST_GUESS) or guess

    def _spread(self, graph: Graph, mappings: Mapping[int, AxisMapping]) -> None:
        for at, mapping in mappings.items():
            node, halo = graph.nodes[at], mapping.halo
            read, made = (
                on_axis(node.inputs, mapping.inputs),
                on_axis(node.outputs, mapping.outputs),
            )
            source = next((each for each in (*read, *made) if (graph, *each) in self._known), None)
            if source is None:
                continue
            pace = self._known[graph, *source]
            if node.bodies and mapping.inside:
                self._spread_in_bodies(graph, node, mapping)
            elif halo:
                pace *= halo.pace if source in read else 1
                self._known |= {(graph, *each): pace for each in made}
                self.grain = math.lcm(self.grain, (pace / halo.unit).denominator)
            else:
                share = pace / graph.avals[source[0]].shape[source[1]]
                self._known |= {
                    (graph, v, dim): share * graph.avals[v].shape[dim] for v, dim in made
                }
                units = share * most_slices(node.eqn, mapping)
                self.grain = math.lcm(self.grain, units.denominator)

    def _spread_in_bodies(self, graph: Graph, node: Node, mapping: AxisMapping) -> None:
        own = node.flow.own_operands
        for body in mapping.inside.bodies:
            inner = body.axes.graph
            operands = zip(node.inputs[own:], mapping.inputs[own:], strict=True)
            for outer, value, dim in zip(operands, inner.inputs, body.operands, strict=True):
                if (graph, *outer) in self._known:
                    self._known[inner, value, dim] = self._known[graph, *outer]
            self._spread(inner, body.region.mappings)
            results = zip(node.outputs, mapping.outputs, strict=True)
            for outer, value, dim in zip(results, inner.outputs, body.results, strict=True):
                if (inner, value, dim) in self._known:
                    self._known[graph, *outer] = self._known[inner, value, dim]


def paces_of(graph: Graph, seed: int, index: int) -> Paces:
    """The paces along `halo_path(graph, seed, index)`."""
    known = graph.cached(_known_paces)
    if (seed, index) not in known:
        known[seed, index] = Paces(graph, halo_path(graph, seed, index).mappings, seed)
    return known[seed, index]


def _known_paces(graph: Graph) -> dict[tuple[int, int], Paces]:
    return {}
