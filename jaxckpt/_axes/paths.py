"""Following an axis from node to node.

A path is a guess at how far an axis reaches. `regions.py` then checks it node by node, so a poor
guess costs memory and never a result.
"""

import collections
import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxckpt._axes.graph_axes import GraphAxes, Late, most_slices
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.axis_rules import AxisMapping, SliceState
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.halos import Edge

_VISITS_PER_NODE = 40  # Keeps the hunt for axes linear in the graph's size.
_MUCH_SMALLER = 16


class AxisId(NamedTuple):
    """Names an axis by the first node that it goes through, and the index of its mapping there."""

    node: int
    mapping: int


class AxisPath(NamedTuple):
    mappings: dict[int, AxisMapping]  # For each node that the axis goes through, in order.
    stop: int  # The node at which the axis ends.


def axis_ids(axes: GraphAxes) -> Iterator[AxisId]:
    """Axes whose paths together use every mapping of every node."""
    graph = axes.graph
    covered: set[tuple[int, Any, Any]] = set()
    visits_left = _VISITS_PER_NODE * len(graph.nodes)
    for at, node in enumerate(graph.nodes):
        # Masks and labels join an axis where they are read. Their own sums then stay whole.
        if axes.is_formula(node) or not any(is_inexact(graph.avals[v]) for v in node.inputs):
            continue
        for index, mapping in enumerate(axes.mappings(node)):
            is_new = (at, mapping.inputs, mapping.outputs) not in covered
            if visits_left > 0 and (is_new or _length_after_merge(axes, node, mapping)):
                path = path_of(axes, AxisId(at, index)).mappings
                covered.update((member, m.inputs, m.outputs) for member, m in path.items())
                visits_left -= len(path)
                yield AxisId(at, index)


def once_per_axis(
    follow: Callable[[GraphAxes, AxisId], AxisPath],
) -> Callable[[GraphAxes, AxisId], AxisPath]:
    """Decorate `follow` so that each axis's path is found once, and cached with its graph."""

    def known_paths(graph: Graph) -> dict[AxisId, AxisPath]:
        return {}

    @functools.wraps(follow)
    def path(axes: GraphAxes, axis: AxisId) -> AxisPath:
        known = axes.graph.cached(known_paths)
        if axis not in known:
            known[axis] = follow(axes, axis)
        return known[axis]

    return path


@once_per_axis
def path_of(axes: GraphAxes, axis: AxisId) -> AxisPath:
    """The path of `axis`. It is empty if the node lacks that mapping, as when a plan was made for
    another graph of the same structure."""
    node = axes.graph.nodes[axis.node]
    if axis.mapping >= len(axes.mappings(node)):
        return AxisPath({}, axis.node)
    mapping = axes.mappings(node)[axis.mapping]
    states = dict(zip(node.outputs, mapping.outputs, strict=True))
    length = _length_after_merge(axes, node, mapping) or 1
    return follow_backward(axes, follow_forward(axes, states, {axis.node: mapping}, length), length)


def _length_after_merge(axes: GraphAxes, node: Node, mapping: AxisMapping) -> int:
    """The length of a mapping that reads merged dimensions, such as rows and tokens, or else 0.
    From there on the axis can be cut finer than before, so it begins anew."""
    for value, state in zip(node.inputs, mapping.inputs, strict=True):
        if isinstance(state, int) and (maker := axes.graph.made_by(value, "reshape")):
            merge = next((m for m in axes.mappings(maker) if m.outputs == (state,)), None)
            length = most_slices(node.eqn, mapping)
            if merge and most_slices(maker.eqn, merge) < length:
                return length
    return 0


def follow_forward(
    axes: GraphAxes,
    given: Mapping[int, SliceState],
    known: Mapping[int, AxisMapping],
    length: int = 1,
    until: float = math.inf,
) -> AxisPath:
    """Extend the `known` mappings from the values `given` in slices into all their readers, up to a
    node that mixes along the axis or cannot be cut into `length` slices, and no further than node
    `until`."""
    graph, mappings = axes.graph, dict(known)
    states: dict[int, Any] = dict(given)
    last = max(mappings, default=-1)
    due = sorted({at for value in states for at in graph.readers.get(value, ())})  # A heap.
    while due:
        if (at := heapq.heappop(due)) <= last:
            continue
        if at >= until:
            return AxisPath(mappings, at)
        last, node = at, graph.nodes[at]
        held = [states.get(value) for value in node.inputs]
        if any(isinstance(state, int) for state in held):
            mapping = axes.mapping_for(node, held)
            if mapping is None or most_slices(node.eqn, mapping) % length:
                if not _can_wait(graph, node, states, due):
                    return AxisPath(mappings, at)
                mapping = None
            else:
                mappings[at] = mapping
        else:
            mapping = axes.mapping_for_parts(node, held)
            # Once no slice is left to read, the rest of the graph is no concern of this axis.
            if mapping is None and not any(_reads_loop(graph.nodes[n], states) for n in due):
                return AxisPath(mappings, at)
        outputs = mapping.outputs if mapping else [Late.LATE] * len(node.outputs)
        states.update(zip(node.outputs, outputs, strict=True))
        for value in node.outputs:
            for reader in graph.readers.get(value, ()):
                heapq.heappush(due, reader)
    return AxisPath(mappings, len(graph.nodes))


def _can_wait(graph: Graph, node: Node, states: Mapping[int, Any], due: list[int]) -> bool:
    """Whether a node that mixes slices should run after the loop, rather than end the path. That
    pays if its operands are small beside what is still to be read, or are small and only for a
    metric."""

    def largest(nodes: Iterable[Node]) -> int:
        read = (value for each in nodes for value in each.inputs)
        return max((graph.sizes[v] for v in read if isinstance(states.get(v), int)), default=0)

    later = (graph.nodes[at] for at in due if graph.nodes[at] is not node)
    limit = largest(later)
    if limit and all(graph.cotangents.get(value) == 0 for value in node.outputs):
        limit = max(graph.sizes[value] for value, state in states.items() if isinstance(state, int))
    return _MUCH_SMALLER * largest([node]) <= limit and not runs_once(node.eqn)


def _reads_loop(node: Node, states: Mapping[int, Any]) -> bool:
    """Whether `node` reads something that each slice makes."""
    return any(states.get(value) not in (None, Late.LATE) for value in node.inputs)


def follow_backward(axes: GraphAxes, path: AxisPath, length: int = 1) -> AxisPath:
    """`path`, with the nodes before it whose results are only ever read in slices."""
    graph, mappings = axes.graph, dict(path.mappings)

    def makers_of(node: Node) -> set[int]:
        """The makers of the operands of `node`, negated so that a heap gives the latest first."""
        return {-graph.makers[value] for value in node.inputs if value in graph.makers}

    due = sorted({maker for at in mappings for maker in makers_of(graph.nodes[at])})
    while due:
        at = -heapq.heappop(due)
        node = graph.nodes[at]
        if at in mappings or axes.is_formula(node):
            continue
        edges = {k: x for k, x in _edges_of(axes, node, mappings).items() if k < path.stop}
        readers = collections.ChainMap(edges, mappings)
        wanted = [_read_as(graph, value, readers, path.stop) for value in node.outputs]
        if not any(wanted) or any(None in states or len(states) > 1 for states in wanted):
            continue
        for mapping in axes.mappings(node):
            pairs = zip(wanted, mapping.outputs, strict=True)
            makes_them = all(states <= {made} for states, made in pairs)
            if makes_them and most_slices(node.eqn, mapping) % length == 0:
                mappings |= {at: mapping, **edges}
                for maker in makers_of(node):
                    heapq.heappush(due, maker)
                break
    return AxisPath(dict(sorted(mappings.items())), path.stop)


def _edges_of(
    axes: GraphAxes, node: Node, mappings: Mapping[int, AxisMapping]
) -> dict[int, AxisMapping]:
    """The readers of `node` that the path lacks, and that take only an edge along its axis."""
    graph, found = axes.graph, dict[int, AxisMapping]()
    for value in node.outputs:
        crops = [at for at in graph.readers.get(value, ()) if graph.nodes[at].name == "slice"]
        for at in (at for at in crops if at not in mappings):
            states = _read_as(graph, value, mappings, len(graph.nodes))
            edges = (x for x in axes.mappings(graph.nodes[at]) if isinstance(x.halo, Edge))
            found.update((at, x) for x in edges if x.inputs[0] in states)
    return found


def _read_as(
    graph: Graph, value: int, mappings: Mapping[int, AxisMapping], stop: int
) -> set[SliceState]:
    """The states in which the nodes up to `stop` read a value."""
    return {
        mappings[at].inputs[position] if at in mappings else None
        for at in graph.readers.get(value, ())
        if at < stop
        for position, operand in enumerate(graph.nodes[at].inputs)
        if operand == value
    }
