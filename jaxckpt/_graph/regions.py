"""Regions: stretches of a graph that an axis passes through, so that they can run in slices.

`Axes.thread` guesses how far an axis reaches. `Axes.region` then checks, node by node, that each
reads what the others make, so a poor guess costs memory and never a result.
"""

import contextlib
import dataclasses
import functools
import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxckpt._dtypes import is_coarse, wide
from jaxckpt._graph import calls
from jaxckpt._graph.axes import AXES, LINEAR, Part, State, Way, table_ways, way_length
from jaxckpt._graph.cotangents import scalar_constants
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.ir import Graph, Node
from jaxckpt._graph.linearity import Linearity, linearity
from jaxckpt._graph.primitives import RULES, UNKNOWN, Kind

# A sum of products may be NaN or infinite where the product of the sum is not, as in `sum / 0`.
_SCALES = frozenset({"mul", "div", "dot_general", "convert_element_type"})
_REARRANGES = frozenset({"reshape", "squeeze", "transpose", "broadcast_in_dim"})
_LONGEST_FORMULA = 40  # Operations to make a value again from constants.
_VISITS_PER_NODE = 40  # Keeps the hunt for threads linear in the graph's size.


class Seed(NamedTuple):
    """Names an axis by the first node that it passes through, and which of its ways that is."""

    node: int
    way: int


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Nodes that run once for each slice, and those around them that run once."""

    ways: dict[int, Way]  # By node, in order.
    states: dict[int, State]  # Of the values that they make, and of those that they read in slices.
    before: list[int]  # The nodes that read nothing from a slice.
    after: list[int]  # The nodes that read what the slices add up to.
    lengths: dict[int, int]  # Into how many slices each node can be cut at most.

    @functools.cached_property
    def length(self) -> int:
        return math.gcd(*self.lengths.values())


def overlap(one: Region, other: Region) -> bool:
    """Whether both slice some value along the same dimension."""
    for at in one.ways.keys() & other.ways.keys():
        a, b = one.ways[at], other.ways[at]
        pairs = zip((*a.inputs, *a.outputs), (*b.inputs, *b.outputs), strict=True)
        if any(isinstance(x, int) and x == y for x, y in pairs):
            return True
        passages = (
            zip(a.inside.passages, b.inside.passages, strict=True) if a.inside and b.inside else ()
        )
        if any(overlap(x.region, y.region) for x, y in passages):
            return True
    return False


class Axes:
    """The axes of one graph. `in_rule` marks a custom derivative's rule, which may call itself."""

    def __init__(self, graph: Graph, in_rule: bool = False) -> None:
        self.graph, self.in_rule = graph, in_rule
        self.makers = {value: at for at, node in enumerate(graph.nodes) for value in node.outputs}
        self.readers: dict[int, list[int]] = {}
        for at, node in enumerate(graph.nodes):
            for value in dict.fromkeys(node.inputs):
                self.readers.setdefault(value, []).append(at)
        self._ways: dict[JaxprEqn, list[Way]] = {}
        self._calls: dict[JaxprEqn, calls.Call | None] = {}
        self._linearity: dict[JaxprEqn, Linearity] = {}
        self._threads: dict[Seed, tuple[dict[int, Way], int]] = {}

    @staticmethod
    def of(graph: Graph) -> "Axes":
        if Axes not in graph.analyses:
            graph.analyses[Axes] = Axes(graph)
        return graph.analyses[Axes]

    @functools.cached_property
    def formulas(self) -> Mapping[int, int]:
        """The values that follow cheaply from constants, such as a causal mask, with the number of
        operations that takes. A slice makes its own part of them, wherever the graph has them."""
        graph = self.graph
        costs = {v: 0 for v, x in graph.constants.items() if not isinstance(x, jax.core.Tracer)}
        for node in graph.nodes:
            if len(node.outputs) == 1 and node.name in AXES and costs.keys() >= set(node.inputs):
                kind = RULES.get(node.name, UNKNOWN).kind
                vector = sum(size > 1 for size in graph.avals[node.outputs[0]].shape) <= 1
                cost = 1 + sum(costs[value] for value in node.inputs)
                if kind <= (Kind.COSTLY if vector else Kind.CHEAP) and cost <= _LONGEST_FORMULA:
                    costs[node.outputs[0]] = cost
        return costs

    def is_formula(self, node: Node) -> bool:
        return bool(node.outputs) and node.outputs[0] in self.formulas

    def linearity(self, node: Node) -> Linearity:
        if node.eqn not in self._linearity:
            self._linearity[node.eqn] = linearity(node.eqn)
        return self._linearity[node.eqn]

    def ways(self, node: Node) -> list[Way]:
        if node.eqn not in self._ways:
            found: list[Way] = []
            with self._tolerating(node):
                call = self._call(node)
                found = call.ways() if call else table_ways(node.eqn)
            self._ways[node.eqn] = [way for way in found if not self._rounds(node, way)]
        return self._ways[node.eqn]

    def _tolerating(self, node: Node) -> contextlib.AbstractContextManager[None]:
        """A fault ends the axes at `node`. One in a rule ends them at the rule's own node."""
        if self.in_rule:
            return contextlib.nullcontext()
        return self.graph.faults.tolerated("following an axis", [node])

    def _rounds(self, node: Node, way: Way) -> bool:
        """Whether it would round each term of a sum to 16 bits or fewer, where the whole rounds
        once. Only a 16-bit weight's gradient, in a rule, has to. A gather's terms are zeros but
        for one."""
        for value, state in zip(node.outputs, way.outputs, strict=True):
            aval = self.graph.avals[value]
            if state is not Part.SUM or not is_inexact(aval) or wide(aval.dtype) == aval.dtype:
                continue
            if is_coarse(aval.dtype):
                return True
            if self.in_rule and node.name == "convert_element_type":
                return not self._is_final(value)
            if not self.in_rule and node.name != "gather":
                return True
        return False

    def _is_final(self, value: int) -> bool:
        """Whether a value is returned with no more arithmetic."""
        readers = (self.graph.nodes[at] for at in self.readers.get(value, ()))
        return all(node.name in _REARRANGES and self._is_final(node.outputs[0]) for node in readers)

    def _call(self, node: Node) -> "calls.Call | None":
        if node.eqn not in self._calls:
            self._calls[node.eqn] = calls.open_call(node, Axes, self.in_rule)
        return self._calls[node.eqn]

    def threads(self) -> Iterator[Seed]:
        """The seeds of the axes, which together pass along every way through the graph."""
        graph, covered = self.graph, set[tuple[int, Any]]()
        visits = _VISITS_PER_NODE * len(graph.nodes)
        for at, node in enumerate(graph.nodes):
            # Masks and labels join an axis where they are read. Their own sums then stay whole.
            if self.is_formula(node) or not any(is_inexact(graph.avals[v]) for v in node.inputs):
                continue
            for index, way in enumerate(self.ways(node)):
                if visits > 0 and ((at, way[:2]) not in covered or self._after_merge(node, way)):
                    ways, _ = self.thread(Seed(at, index))
                    covered.update((member, passed[:2]) for member, passed in ways.items())
                    visits -= len(ways)
                    yield Seed(at, index)

    def _after_merge(self, node: Node, way: Way) -> int:
        """The length of a way that reads merged dimensions, such as rows and tokens, or else 0.
        From there on the axis can be cut finer than before, so it begins anew."""
        for value, state in zip(node.inputs, way.inputs, strict=True):
            maker = self.graph.nodes[self.makers[value]] if value in self.makers else None
            if maker and maker.name == "reshape" and isinstance(state, int):
                merge = next((w for w in self.ways(maker) if w.outputs == (state,)), None)
                length = way_length(node.eqn, way)
                if merge and way_length(maker.eqn, merge) < length:
                    return length
        return 0

    def thread(self, seed: Seed) -> tuple[dict[int, Way], int]:
        """The nodes that the axis passes through, and the node at which it ends."""
        if seed not in self._threads:
            node = self.graph.nodes[seed.node]
            self._threads[seed] = {}, seed.node
            for way in self.ways(node)[seed.way : seed.way + 1]:
                states = dict(zip(node.outputs, way.outputs, strict=True))
                length = self._after_merge(node, way) or 1
                ways, stop = self._forward(states, {seed.node: way}, length)
                self._threads[seed] = self._backward(ways, stop, length), stop
        return self._threads[seed]

    def _forward(
        self, states: dict[int, Any], ways: dict[int, Way], length: int = 1
    ) -> tuple[dict[int, Way], int]:
        """Follow `states` into all that reads them, up to a node that mixes along the axis, or
        that cannot be cut into `length` slices."""
        nodes, last = self.graph.nodes, max(ways, default=-1)
        due = sorted({at for value in states for at in self.readers.get(value, ())})
        while due:
            if (at := heapq.heappop(due)) <= last:
                continue
            last, held = at, [states.get(value) for value in nodes[at].inputs]
            if any(isinstance(state, int) for state in held):
                way = self._way_for(nodes[at], held)
                if way is None or way_length(nodes[at].eqn, way) % length:
                    return ways, at
                ways[at] = way
            else:
                way = self._unsliced_way(nodes[at], held)
                # Once no slice is left to read, the rest of the graph is no concern of this axis.
                if way is None and not any(
                    self._reads_parts(nodes[later], states) for later in due
                ):
                    return ways, at
            outputs = way.outputs if way else [_LATE] * len(nodes[at].outputs)
            states.update(zip(nodes[at].outputs, outputs, strict=True))
            for value in nodes[at].outputs:
                for reader in self.readers.get(value, ()):
                    heapq.heappush(due, reader)
        return ways, len(nodes)

    @staticmethod
    def _reads_parts(node: Node, states: Mapping[int, Any]) -> bool:
        return any(states.get(value) not in (None, _LATE) for value in node.inputs)

    def _way_for(self, node: Node, held: Sequence[Any]) -> Way | None:
        if any(isinstance(state, Part | _Late) and state is not Part.COPY for state in held):
            return None
        dims = tuple(state if isinstance(state, int) else None for state in held)
        if call := self._call(node):
            with self._tolerating(node):
                way = call.way(dims)
                return None if way is None or self._rounds(node, way) else way
            return None
        return next((way for way in self.ways(node) if _reads(way, dims)), None)

    def _unsliced_way(self, node: Node, held: Sequence[Any]) -> Way | None:
        """How a node that reads parts, but no slices, runs in each slice, if it can."""
        if any(state not in (None, Part.COPY, Part.SUM) for state in held):
            return None
        part = Part.COPY
        if terms := tuple(at for at, state in enumerate(held) if state is Part.SUM):
            avals = (self.graph.avals[v] for v in (node.inputs[terms[0]], *node.outputs))
            if terms not in LINEAR.get(node.name, ()) or not all(map(_is_floating, avals)):
                return None
            part = Part.SUM
        elif not self.linearity(node).in_parts:
            return None
        inputs = tuple(state if state is Part.SUM else None for state in held)
        way = Way(inputs, (part,) * len(node.outputs))
        return None if self._rounds(node, way) else way

    def _backward(self, ways: dict[int, Way], stop: int, length: int = 1) -> dict[int, Way]:
        """`ways`, and the nodes before them whose results are only ever read in slices."""
        nodes = self.graph.nodes
        due = sorted({-self.makers.get(v, -1) for at in ways for v in nodes[at].inputs})
        while due and (at := -heapq.heappop(due)) >= 0:
            if at in ways or self.is_formula(node := nodes[at]):
                continue
            wanted = [self._wanted(value, ways, stop) for value in node.outputs]
            if not any(wanted) or any(None in dims or len(dims) > 1 for dims in wanted):
                continue
            for way in (w for w in self.ways(node) if way_length(node.eqn, w) % length == 0):
                if all(dims <= {made} for dims, made in zip(wanted, way.outputs, strict=True)):
                    ways[at] = way
                    for value in node.inputs:
                        heapq.heappush(due, -self.makers.get(value, -1))
                    break
        return dict(sorted(ways.items()))

    def _wanted(self, value: int, ways: Mapping[int, Way], stop: int) -> set[State]:
        """The states in which the nodes up to `stop` read a value."""
        return {
            ways[at].inputs[position] if at in ways else None
            for at in self.readers.get(value, ())
            if at < stop
            for position, operand in enumerate(self.graph.nodes[at].inputs)
            if operand == value
        }

    def region(
        self, ways: Mapping[int, Way], members: Iterable[int], given: Mapping[int, State] = {}
    ) -> Region | None:
        """The `members` of the graph, sliced by `ways`, or None if that would change a result."""
        states: dict[int, Any] = dict(given)
        inside, before, after, lengths = {}, [], [], {}
        read: dict[int, set[State]] = {}
        for at in members:
            node, way = self.graph.nodes[at], ways.get(at)
            held = [states.get(value) for value in node.inputs]
            if way is not None:
                if not _reads(way, [None if state is Part.COPY else state for state in held]):
                    return None
                lengths[at] = way_length(node.eqn, way)
            elif any(isinstance(state, int) for state in held):
                return None
            elif not any(held):
                before.append(at)
                continue
            elif (way := self._unsliced_way(node, held)) is None:
                after.append(at)
                states.update(dict.fromkeys(node.outputs, _LATE))
                continue
            inside[at] = way
            states.update(zip(node.outputs, way.outputs, strict=True))
            for value, state, wanted in zip(node.inputs, held, way.inputs, strict=True):
                if state is None and value not in self.formulas:
                    read.setdefault(value, set()).add(wanted)
        # A value that is read in two ways comes in whole, and each reader takes its own slice.
        states |= {value: wanted.pop() for value, wanted in read.items() if len(wanted) == 1}
        states = {value: state for value, state in states.items() if state not in (None, _LATE)}
        return Region(inside, states, before, after, lengths)

    def scaling(self, region: Region) -> list[int]:
        """The nodes that scale the terms of a sum, and those that go on from them. A loop leaves
        them until it has the total."""
        found, scaled = [], set[int]()
        for at, way in region.ways.items():
            node = self.graph.nodes[at]
            scales = node.name in _SCALES and Part.SUM in way.inputs
            if scales or not scaled.isdisjoint(node.inputs):
                found.append(at)
                scaled.update(node.outputs)
        return found

    def scales_by_data(self, region: Region) -> bool:
        """Whether the terms of a sum meet a factor that could be 0 or infinite."""
        factors = [
            value
            for at in self.scaling(region)
            for value, state in zip(
                self.graph.nodes[at].inputs, region.ways[at].inputs, strict=True
            )
            if state is not Part.SUM
        ]
        return bool(factors) and not scalar_constants(self.graph).keys() >= set(factors)

    def through(self, given: Mapping[int, State], widen: bool) -> Region | None:
        """All of the graph in each slice, when its `given` inputs are sliced. With `widen`, so
        are the inputs that it reads only in slices."""
        graph = self.graph
        ways, stop = self._forward(dict(given), {})
        if stop < len(graph.nodes):
            return None
        region = self.region(self._backward(ways, stop), range(stop), given)
        if region is None or region.after:
            return None
        if not all(self.linearity(graph.nodes[at]).in_parts for at in region.before):
            return None
        # With no loop here to slice them, what else was read in slices is whole.
        whole = {v for at in region.before for v in graph.nodes[at].inputs}.union(graph.outputs)
        sliced = set(graph.inputs).difference(whole) if widen else ()
        states = {
            value: state
            for value, state in region.states.items()
            if value in given or value in sliced or self.makers.get(value) in region.ways
        }
        return dataclasses.replace(region, states=states)


class _Late:
    """The state of a value that is made after the last slice."""


_LATE = _Late()


def _reads(way: Way, held: Sequence[Any]) -> bool:
    """Whether `way` can read operands in these states. It can slice whole ones by itself."""
    return all(state in (None, wanted) for state, wanted in zip(held, way.inputs, strict=True))


def _is_floating(aval: Any) -> bool:
    return is_inexact(aval) and jnp.issubdtype(aval.dtype, jnp.floating)
