"""How a graph runs on one part of an axis.

A value is held whole (None), in parts along a dimension, or as a `Partial` of a total. Going
forward, `Layout` follows the parts through each operation that has a mapping for them. Going back
from the results, `Demand` then finds the state in which each value is read. So random bits and
zeros are made in parts, and a sum stays in terms for as long as all that follows is linear.

A node for which a mapping was chosen, as `axis_layout.py` holds it, takes that one instead.

Where a value is read in another state than it is made in, the parts must meet. That is a *tie*.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jaxckpt._axes.graph_axes import can_read
from jaxckpt._axes.linearity import needs_whole_cotangent
from jaxckpt._axes.split import Split
from jaxckpt._common.dtypes import is_coarse
from jaxckpt._graph.axis_rules import AxisMapping, Dims, Partial, SliceState
from jaxckpt._graph.cotangents import scalar_constants, varied_values
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Trait
from jaxckpt._partition.exchange import can_trade
from jaxckpt._partition.kernels import Resized
from jaxckpt._partition.operations import TERM, like_rows, mappings_of, needs_position, on_terms

Read = tuple[int, SliceState]  # A value, in a state.
# How each node of a graph and its bodies runs: by a mapping with these states, or for None, whole.
Chosen = Mapping[Node, AxisMapping | None]


class Tie(NamedTuple):
    node: Node  # The operation that needs the parts together.
    aval: Any  # The type of the value that it needs.
    is_total: bool  # Whether that value is a total. Otherwise it is gathered.
    times: int = 1


class Bodies(Protocol):
    """Finds the mappings of nodes that hold programs. `inner_programs.py` implements it."""

    split: Split
    may_try: bool
    tried: list[Node]
    chosen: Chosen

    def mapping(
        self, graph: Graph, node: Node, dims: Dims, varied: Sequence[bool], in_rule: bool
    ) -> AxisMapping | None: ...


class Inner(NamedTuple):
    """A mapping's `inside` that says how each of a node's programs runs on a part."""

    programs: tuple["PartProgram", ...]
    trips: int = 1

    @property
    def ties(self) -> list[Tie]:
        found = (tie for program in self.programs for tie in program.demand.ties)
        return [tie._replace(times=tie.times * self.trips) for tie in found]

    @property
    def needs_position(self) -> bool:
        return any(program.demand.needs_position for program in self.programs)


class Layout:
    """The state that each value of a graph is made in, starting from `seeds`. The inputs in
    `varied` are differentiated. `in_rule` marks the graph of a custom derivative's rule."""

    def __init__(
        self,
        graph: Graph,
        bodies: Bodies,
        seeds: Mapping[int, SliceState],
        varied: Iterable[int],
        in_rule: bool = False,
    ) -> None:
        self.graph, self.split, self.bodies = graph, bodies.split, bodies
        self.varied, self.in_rule = varied_values(graph, varied), in_rule
        # Each split value's dimension, also where the value is made whole and then best split.
        self.dims = {value: dim for value, dim in seeds.items() if isinstance(dim, int)}
        self.mappings: dict[int, AxisMapping] = {}  # For the nodes that read parts.
        self.made: dict[int, SliceState] = {}  # The states of their results, unless whole.
        self.linear: dict[int, AxisMapping] = {}  # For the nodes that can run on terms.
        self.terms = {v for v, state in seeds.items() if state is TERM}  # Values held as terms.
        # The terms that data has scaled. A sum of `term / 0` may be NaN where `sum / 0` is not, so
        # such terms neither enter nor leave an operation that holds programs.
        self.scaled = set[int]()
        for at, node in enumerate(graph.nodes):
            if (choice := bodies.chosen.get(node)) and (mapping := self._as_chosen(node, choice)):
                self._keep(at, node, mapping)
            elif not self.dims.keys().isdisjoint(node.inputs):
                if choice or node not in bodies.chosen:
                    self._add(at, node)
            elif not self.terms.isdisjoint(node.inputs):
                # In a product of totals, the differentiated factor is the one that stays in terms.
                chosen = self.terms.intersection(node.inputs)
                if mapping := on_terms(graph, node, chosen & self.varied or chosen):
                    self.linear[at] = mapping
                    self.terms.update(node.outputs)
                    self.scaled.update(node.outputs if self._is_scaled(node, mapping) else ())

    def _is_scaled(self, node: Node, mapping: AxisMapping) -> bool:
        factors = {value for value, state in operands_of(node, mapping) if state is not TERM}
        by_data = factors - self.graph.cached(scalar_constants).keys()
        scales = Trait.SCALES in node.primitive.traits and bool(by_data)
        return scales or not self.scaled.isdisjoint(node.inputs)

    def _add(self, at: int, node: Node) -> None:
        """Map a node that reads parts. If the operands' dimensions clash, the largest decides."""
        graph, dims = self.graph, tuple(map(self.dims.get, node.inputs))
        in_parts = (place for place, dim in enumerate(dims) if dim is not None)
        by_size = sorted(in_parts, key=lambda place: -graph.sizes[node.inputs[place]])
        alone = (tuple(d if i == place else None for i, d in enumerate(dims)) for place in by_size)
        found = (self._mapping(node, each) for each in dict.fromkeys([dims, *alone]))
        if (mapping := next(filter(None, found), None)) is None:
            source = graph.avals[node.inputs[by_size[0]]], self.dims[node.inputs[by_size[0]]]
            for value in node.outputs:
                if (dim := like_rows(graph.avals[value], *source, self.split)) is not None:
                    self.dims[value] = dim
        else:
            self._keep(at, node, mapping)

    def _as_chosen(self, node: Node, choice: AxisMapping) -> AxisMapping | None:
        if found := self._plain_mapping(node, lambda mapping: mapping[:2] == choice[:2]):
            return found
        return self._of_bodies(
            node, tuple(x if isinstance(x, int) else None for x in choice.inputs)
        )

    def _keep(self, at: int, node: Node, mapping: AxisMapping) -> None:
        graph, self.mappings[at] = self.graph, mapping
        for value, state in operands_of(node, mapping):
            if state is TERM and value in self.scaled:
                self.linear.pop(graph.makers[value], None)
        if isinstance(mapping.inside, Resized) and mapping.inside.is_by_trial:
            self.bodies.tried.append(node)
        for value, state in zip(node.outputs, mapping.outputs, strict=True):
            if isinstance(state, int):
                self.dims[value] = state
            if state not in (None, Partial.COPY):
                self.made[value] = state
            if state is TERM:
                self.terms.add(value)

    def _mapping(self, node: Node, dims: Dims) -> AxisMapping | None:
        if found := self._plain_mapping(node, lambda mapping: can_read(mapping, dims)):
            return found
        return self._of_bodies(node, dims)

    def _of_bodies(self, node: Node, dims: Dims) -> AxisMapping | None:
        varied = [value in self.varied for value in node.inputs]
        return self.bodies.mapping(self.graph, node, dims, varied, self.in_rule)

    def _plain_mapping(
        self, node: Node, suits: Callable[[AxisMapping], bool]
    ) -> AxisMapping | None:
        """The best mapping that `suits`, of those that round no cotangent's terms to 8 bits."""
        avals, varied = self.graph.avals, self.varied.intersection(node.inputs)
        coarse = {(value, None) for value in varied if is_coarse(avals[value].dtype)}
        found = mappings_of(self.graph, node, self.split, suits, self.bodies.may_try)
        return next((x for x in found if coarse.isdisjoint(operands_of(node, x))), None)

    def natural(self, value: int) -> SliceState:
        """The state in which a value costs least."""
        return self.dims.get(value, TERM if value in self.terms else None)

    def needs_whole_cotangent(self, node: Node) -> bool:
        """Whether `node` is differentiated by a rule that cannot take a term of its cotangent."""
        return not self.in_rule and self.is_varied(node) and needs_whole_cotangent(node)

    def is_varied(self, node: Node) -> bool:
        return not self.varied.isdisjoint(node.inputs)

    def ways(self, at: int, wanted: Sequence[set[SliceState]]) -> list[AxisMapping | None]:
        """The mappings that make a node's results in the `wanted` states. None runs it whole."""
        if at in self.mappings:
            return [self.mappings[at]]
        node, states = self.graph.nodes[at], set[SliceState]().union(*wanted)
        if at in self.linear and TERM in states:
            return [self.linear[at], *[None] * (len(states) > 1)]
        if len(states) != 1 or states & {None, TERM} or self.needs_whole_cotangent(node):
            return [None]

        def makes_them(mapping: AxisMapping) -> bool:
            return all(each <= {made} for each, made in zip(wanted, mapping.outputs, strict=True))

        return [self._plain_mapping(node, makes_them)]


class Demand:
    """The nodes and reads that it takes to make the `wanted` values and run the `effects`. Values
    for which `is_given` holds come from outside, in the state that they are read in."""

    def __init__(
        self,
        layout: Layout,
        wanted: Iterable[Read],
        effects: Collection[int] = (),
        is_given: Callable[[int, SliceState], bool] = lambda value, state: False,
    ) -> None:
        self.layout, graph = layout, layout.graph
        self.reads = collections.defaultdict[int, set[SliceState]](set)
        self.ways: dict[int, list[AxisMapping | None]] = {}
        self.held: dict[int, SliceState] = {}  # The states of the inputs, unless whole.
        for value, state in wanted:
            self.reads[value].add(state)
        for at, node in reversed(list(enumerate(graph.nodes))):
            states = [
                {state for state in self.reads.get(value, ()) if not is_given(value, state)}
                for value in node.outputs
            ]
            if any(states) or at in effects:
                self.ways[at] = layout.ways(at, states)
                for way in self.ways[at]:
                    for value, state in operands_of(node, way):
                        self.reads[value].add(state)
        self.ways = dict(reversed(self.ways.items()))

    def cheapest(self, value: int) -> SliceState:
        """The state in which an input is best given."""
        states = self.reads.get(value, ())
        return next(iter(states)) if len(states) == 1 else self.layout.dims.get(value)

    def _made(self, value: int) -> set[SliceState]:
        graph = self.layout.graph
        if (at := graph.makers.get(value)) is None:
            return {self.held.get(value)}
        place = graph.nodes[at].outputs.index(value)
        made = (way and way.outputs[place] for way in self.ways.get(at, ()))
        return {None if state is Partial.COPY else state for state in made}

    def _tied_reads(self) -> Iterator[tuple[int, list[SliceState]]]:
        """Each value that is never made whole, with the states that are read but not made."""
        for value, states in self.reads.items():
            made = self._made(value)
            if made and (tied := [state for state in states if made.isdisjoint({state, None})]):
                yield value, tied

    @functools.cached_property
    def ties(self) -> list[Tie]:
        layout, graph, found = self.layout, self.layout.graph, dict[object, Tie]()
        for value, tied in self._tied_reads():
            is_total = value not in layout.dims
            found[value] = Tie(self._reader_of((value, tied[0])), graph.avals[value], is_total)
        for at, ways in self.ways.items():
            node = graph.nodes[at]
            if None in ways and (runs_once(node.eqn) or layout.needs_whole_cotangent(node)):
                found[node] = Tie(node, None, is_total=True)
            elif ways[0] and isinstance(ways[0].inside, Inner):
                found.update({(at, i): tie for i, tie in enumerate(ways[0].inside.ties)})
        return list(found.values())

    def _reader_of(self, read: Read) -> Node:
        """The first node that reads a value in a state. Failing that, the value's maker, or for an
        input the graph's last node."""
        graph = self.layout.graph
        for at in graph.readers.get(read[0], ()):
            if any(read in operands_of(graph.nodes[at], way) for way in self.ways.get(at, ())):
                return graph.nodes[at]
        return graph.nodes[graph.makers.get(read[0], -1)]

    def trades(self, value: int, held: SliceState) -> bool:
        """Whether a value goes from `held` straight to the parts that are read of it."""
        wanted = self.reads.get(value, set()) - {held}
        is_direct = self.layout.split.is_flexible and all(isinstance(x, int) for x in wanted)
        return is_direct and can_trade(self.layout.graph.avals[value], held)

    @functools.cached_property
    def changes(self) -> list[tuple[int, SliceState, SliceState]]:
        """Each value for which devices must meet, with the states that it goes from and to."""
        found: list[tuple[int, SliceState, SliceState]] = []
        for value, tied in self._tied_reads():
            held = next(iter(self._made(value)))
            found += [(value, held, x) for x in (tied if self.trades(value, held) else [None])]
        return found

    @functools.cached_property
    def needs_position(self) -> bool:
        """Whether a part must know its own index."""
        nodes = self.layout.graph.nodes
        cuts = (states - self._made(value) - {None} for value, states in self.reads.items())
        if not self.layout.split.is_even or any(cuts):
            return True
        return any(
            way.inside.needs_position
            if isinstance(way.inside, Inner)
            else needs_position(nodes[at], way)
            for at, ways in self.ways.items()
            for way in filter(None, ways)
        )

    @functools.cached_property
    def repeated(self) -> list[tuple[Node, int]]:
        """The operations that every part runs whole, and how often."""
        found = []
        for at, ways in self.ways.items():
            if None in ways:
                found.append((self.layout.graph.nodes[at], 1))
            elif ways[0] and isinstance(inner := ways[0].inside, Inner) and inner.programs:
                found += [(node, n * inner.trips) for node, n in inner.programs[0].demand.repeated]
        return found


def operands_of(node: Node, way: AxisMapping | None) -> list[Read]:
    return list(zip(node.inputs, way.inputs if way else [None] * len(node.inputs), strict=True))


def effects_in(graph: Graph) -> list[int]:
    return [at for at, node in enumerate(graph.nodes) if runs_once(node.eqn)]


class PartProgram(NamedTuple):
    """A whole graph for one part, with the states of its inputs and its results."""

    demand: Demand
    inputs: tuple[SliceState, ...]
    results: tuple[SliceState, ...]

    @classmethod
    def of(
        cls,
        layout: Layout,
        results: Sequence[SliceState],
        inputs: Mapping[int, SliceState] | None = None,
    ) -> "PartProgram":
        """`inputs` fixes the states of some inputs, by position. The others take the cheapest."""
        graph, fixed = layout.graph, inputs or {}
        demand = Demand(layout, zip(graph.outputs, results, strict=True), graph.cached(effects_in))
        states = [fixed.get(at, demand.cheapest(value)) for at, value in enumerate(graph.inputs)]
        demand.held = dict(zip(graph.inputs, states, strict=True))
        return cls(demand, tuple(states), tuple(results))
