"""Following an axis past a total that feeds back into it, as batch statistics do.

One pass over the slices takes the total. A later one gets it whole, and makes again the slices that
it needs. Nothing is approximated, and the derivative is JAX's own, of one loop after another.
"""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxckpt._axes.graph_axes import GraphAxes, can_read, most_slices
from jaxckpt._axes.paths import AxisId, AxisPath, follow_backward, once_per_axis, path_of
from jaxckpt._axes.shifted_sums import ShiftedSum, shifted_sum
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node

_MOST_REPEATS = 4  # A path ends where its first slices would be made more often than this.
_LEAST_SHARE = 1 / 4  # No axis is guessed for a value below this share of the largest so far.
_SMALL_SHARE = 1 / 16
_WITH_DERIVATIVE = 4  # The cost of a pass with a derivative, over that of one without.


class EarlyLoop(NamedTuple):
    """One loop that computes the outputs of two passes. Those then run only for derivatives."""

    nodes: list[int]
    running: dict[int, ShiftedSum]  # The second pass's outputs that need the first one's.


class Pass(NamedTuple):
    nodes: list[int]  # The nodes that run for each slice.
    outputs: list[int]  # The totals that it takes, and the sliced values that it joins.
    is_differentiated: bool
    taken_early: EarlyLoop | None = None  # The loop that also computes the previous pass's outputs.


class _Levels:
    """For each value so far, the first pass that can make its slices or read the whole of it."""

    def __init__(self) -> None:
        self.dims: dict[int, int] = {}  # The sliced dimension of each sliced value.
        self.first = collections.defaultdict[int, int](int)
        self.of_node: dict[int, int] = {}

    def held(self, node: Node) -> list[Any]:
        return [self.dims.get(value) for value in node.inputs]

    def ancestors(self, graph: Graph, value: int) -> set[int]:
        """The node that makes `value`, and those that make the slices that it needs."""
        found, stack = set[int](), [value]
        while stack:
            if (at := graph.makers[stack.pop()]) not in found:
                found.add(at)
                stack += self.dims.keys() & graph.nodes[at].inputs
        return found

    def add(self, at: int, node: Node, mapping: AxisMapping | None) -> None:
        joined = self.dims if mapping is None else ()
        ready = (self.first[value] + (value in joined) for value in node.inputs)
        self.of_node[at] = level = max(ready, default=0)
        for position, value in enumerate(node.outputs):
            state = mapping and mapping.outputs[position]
            if isinstance(state, int):
                self.dims[value] = state
            self.first[value] = level + (mapping is not None and value not in self.dims)


@once_per_axis
def path_in_passes(axes: GraphAxes, axis: AxisId) -> AxisPath:
    """The path of `path_of`, continued if it ended only because a node needs a total."""
    graph, path = axes.graph, path_of(axes, axis)
    mappings, levels, repeats = dict(path.mappings), _Levels(), dict[int, int]()
    length = largest = 0
    last_read = -1  # The last node that reads any slice.
    for at in range(min(mappings, default=path.stop), len(graph.nodes)):
        node, mapping = graph.nodes[at], mappings.get(at)
        if at >= path.stop:
            if at > last_read:  # No later node reads a slice.
                at = len(graph.nodes)
                break
            if any(dim is not None for dim in levels.held(node)):
                mapping = axes.mapping_for(node, levels.held(node))
                if mapping is None or math.gcd(length, most_slices(node.eqn, mapping)) < 2:
                    break
            elif graph.total_size(node.outputs) >= _LEAST_SHARE * largest:
                mapping = _axis_of_length(axes, node, length)
        levels.add(at, node, mapping)
        if mapping is None:
            continue
        # Making a small value again costs little, as for the edges' lengths in every layer.
        sliced = (value for value in node.inputs if value in levels.dims)
        large = (value for value in sliced if graph.sizes[value] > _SMALL_SHARE * largest)
        level = levels.of_node[at]
        count = max((repeats[v] + (levels.first[v] < level) for v in large), default=1)
        if count > _MOST_REPEATS:
            break
        mappings[at], length = mapping, math.gcd(length, most_slices(node.eqn, mapping))
        for value in levels.dims.keys() & node.outputs:
            repeats[value], largest = count, max(largest, graph.sizes[value])
            last_read = max(last_read, graph.last_use.get(value, -1))
    else:
        at = len(graph.nodes)
    if at <= path.stop:
        return path
    return follow_backward(axes, AxisPath(dict(sorted(mappings.items())), at))


def _axis_of_length(axes: GraphAxes, node: Node, length: int) -> AxisMapping | None:
    """The mapping of that `length` through a node that reads no slice, if it has exactly one."""
    found = (m for m in axes.mappings(node) if all(isinstance(state, int) for state in m.outputs))
    alike = [mapping for mapping in found if most_slices(node.eqn, mapping) == length]
    return alike[0] if len(alike) == 1 and not axes.is_formula(node) else None


def mappings_within(axes: GraphAxes, axis: AxisId, span: range) -> dict[int, AxisMapping]:
    """The mappings of `path_in_passes` in `span`, without the small nodes that lead to no large
    one. Joining their operands is cheaper than making those again in a later pass."""
    graph = axes.graph
    found = {at: each for at, each in path_in_passes(axes, axis).mappings.items() if at in span}
    small = _SMALL_SHARE * max((graph.result_sizes[at] for at in found), default=0)
    for at in sorted(found, reverse=True):
        if graph.total_size(graph.nodes[at].inputs) + graph.result_sizes[at] > small:
            continue
        outputs = zip(graph.nodes[at].outputs, found[at].outputs, strict=True)
        sliced = (value for value, state in outputs if isinstance(state, int))
        if all(found.keys().isdisjoint(graph.readers.get(value, ())) for value in sliced):
            del found[at]
    return found


def passes_of(axes: GraphAxes, mappings: Mapping[int, AxisMapping], span: range) -> list[Pass]:
    """The passes that run `span` by `mappings`, or none if that would change a result."""
    graph, levels = axes.graph, _Levels()
    for at in span:
        node, mapping = graph.nodes[at], mappings.get(at)
        if mapping and not can_read(mapping, levels.held(node)):
            return []
        levels.add(at, node, mapping)
    passes = _PassPlacement(graph, levels, [at for at in span if at in mappings], span).passes()
    # A node that is in two passes gets its cotangent in two parts.
    counts = collections.Counter(at for each in passes for at in each.nodes)
    if not all(n == 1 or axes.linearity(graph.nodes[at]).in_parts for at, n in counts.items()):
        return []
    for index in range(1, len(passes)):
        if passes[index - 1].taken_early is None:
            early = _early_loop(graph, levels, passes[index - 1], passes[index])
            passes[index] = passes[index]._replace(taken_early=early)
    return passes


def _early_loop(graph: Graph, levels: _Levels, before: Pass, after: Pass) -> EarlyLoop | None:
    level = max(levels.of_node[at] for at in before.nodes)
    running, wanted = {}, list(before.outputs)
    for value in after.outputs:
        if levels.of_node[graph.makers[value]] > level:
            if value in levels.dims or (found := shifted_sum(graph, value, levels.dims)) is None:
                return None
            running[value], value = found, found.terms
        if value not in graph.makers or levels.of_node.get(graph.makers[value], level + 1) > level:
            return None
        wanted.append(value)
    if not running or not all(each.terms in levels.dims for each in running.values()):
        return None
    return EarlyLoop(sorted(set().union(*(levels.ancestors(graph, v) for v in wanted))), running)


class _PassPlacement:
    """Decides which pass makes each value that is needed whole. If several could, the value goes to
    the pass that does most of its work already."""

    def __init__(self, graph: Graph, levels: _Levels, nodes: list[int], span: range) -> None:
        self._graph, self._levels = graph, levels
        in_loops = set(nodes)
        self._wanted = [
            value
            for at in nodes
            for value in graph.nodes[at].outputs
            if value in graph.outputs
            or any(
                value not in levels.dims or x not in in_loops for x in graph.readers.get(value, ())
            )
        ]
        self._count = 1 + max((self._earliest(value) for value in self._wanted), default=-1)
        # For a whole value, the first pass that reads it or anything made from it.
        self._due = collections.defaultdict[int, int](lambda: self._count)
        for at in reversed(span):
            node = graph.nodes[at]
            due = min((self._due[value] for value in node.outputs), default=self._count)
            due = levels.of_node[at] if at in in_loops else due
            for value in (v for v in node.inputs if at not in in_loops or v not in levels.dims):
                self._due[value] = min(self._due[value], due)

    def passes(self) -> list[Pass]:
        count = self._count
        nodes, differentiated = ([set[int]() for _ in range(count)] for _ in range(2))
        outputs: list[list[int]] = [[] for _ in range(count)]
        for value in sorted(self._wanted, key=lambda value: len(self._choices(value))):
            needed = self._levels.ancestors(self._graph, value)
            has_derivative = self._graph.may_have_cotangent(value)
            more = (_WITH_DERIVATIVE - 1) * has_derivative
            costs = {
                index: self._size(needed - nodes[index])
                + more * self._size(needed - differentiated[index])
                for index in self._choices(value)
            }
            index = min(costs, key=costs.__getitem__)
            nodes[index] |= needed
            differentiated[index] |= needed if has_derivative else set()
            outputs[index].append(value)
        found = zip(map(sorted, nodes), outputs, map(bool, differentiated), strict=True)
        return [Pass(*each) for each in found if each[1]]

    def _earliest(self, value: int) -> int:
        return self._levels.of_node[self._graph.makers[value]]

    def _choices(self, value: int) -> range:
        return range(self._earliest(value), self._due[value])

    def _size(self, nodes: Iterable[int]) -> int:
        return sum(map(self._graph.result_sizes.__getitem__, nodes))
