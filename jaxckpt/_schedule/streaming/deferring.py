"""Which operations are deferred until their results are read, and which run immediately.

This decides memory and traffic, but no result: a value is the same whenever it is computed.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jaxckpt._axes.deferred import DeferredCall
from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.node_parts import mapping_in_parts, mapping_to_make
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.equations import communicates
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._graph.primitives import Fusion
from jaxckpt._schedule.streaming.lazy import Lazy, LazyResult, Rows, looks_up_rows

_SHRINKS = 4  # A result that is this many times smaller than its operand is kept on the device.


@dataclasses.dataclass(frozen=True)
class Sizes:
    part_bytes: int  # A larger array is brought to the device in parts.
    # The shapes of the arrays on the host. A value of such a shape is taken to be like a gradient.
    shapes: frozenset[tuple[int, ...]]


def as_rows(graph: Graph, node: Node, operands: Sequence[Any]) -> list[Rows] | None:
    """The results as views, if `node` only picks or regroups the rows of a lazy value."""
    if not (operands and isinstance(source := operands[0], Lazy) and source.aval.shape):
        return None
    params, shape, avals = node.params, source.aval.shape, [graph.avals[v] for v in node.outputs]
    may_regroup = node.name in ("reshape", "squeeze", "broadcast_in_dim")
    if may_regroup and avals[0].size == source.aval.size:
        is_permuted = node.name == "reshape" and params["dimensions"] is not None
        runs = [] if is_permuted else [(0, shape[0])]
    elif node.name == "slice" and avals[0].shape[1:] == shape[1:]:
        is_strided = (params["strides"] or [1])[0] > 1
        runs = [] if is_strided else [(params["start_indices"][0], avals[0].shape[0])]
    elif node.name == "unstack" and params["axis"] == 0:
        runs = [(at, 1) for at in range(shape[0])]
    elif node.name == "split" and params["axis"] == 0:
        sizes = list(map(int, params["sizes"]))
        runs = list(zip(itertools.accumulate([0, *sizes]), sizes, strict=False))
    else:
        return None
    found = [Rows.of(source, *run, aval) for run, aval in zip(runs, avals, strict=False) if run[1]]
    return list(filter(None, found)) if len(found) == len(avals) and all(found) else None


def deferred(graph: Graph, node: Node, operands: Sequence[Any], sizes: Sizes) -> list[LazyResult]:
    """The results of `node` as lazy values, or none if it is to run now on whole arrays."""
    lazy = [x for x in operands if isinstance(x, Lazy)]
    avals = [graph.avals[value] for value in node.outputs]
    if not all(getattr(aval, "size", 0) for aval in avals[:1] or [None]):
        return []
    is_light = node.primitive.is_movable(Fusion.REDUCE) and len(avals) == 1
    if not lazy:
        is_like_state = avals[0].shape in sizes.shapes and nbytes(avals[0]) > sizes.part_bytes / 2
        mapping = mapping_to_make(graph, node, 0, 1) if is_light and is_like_state else None
        return _results(graph, node, operands, mapping) if mapping else []
    size, mapping = max(x.aval.size for x in lazy), _by_rows(graph, node, operands)
    if is_light and avals[0].size == size:
        by_rows = mapping if mapping and mapping.outputs == (0,) else None
        return _results(graph, node, operands, by_rows)
    if mapping is None or max(x.nbytes for x in lazy) <= sizes.part_bytes:
        return []
    used = [at for at, v in enumerate(node.outputs) if is_used(graph, v)]
    states = {mapping.outputs[at] for at in used}
    if all(_SHRINKS * avals[at].size <= size for at in used):
        can_wait = is_light and Partial.COPY not in states
    else:  # A model's operation on a weight runs whole, and an optimizer's runs by layers.
        is_by_layer = all(x.aval.ndim > 2 and not x.is_view for x in lazy)
        can_wait = states == {0} and (is_by_layer or (avals[0].size == size and not node.bodies))
        can_wait &= is_by_layer or node.name != "dot_general"
    return _results(graph, node, operands, mapping) if can_wait else []


def is_used(graph: Graph, value: int) -> bool:
    return value in graph.readers or value in graph.outputs


def shrinks(value: LazyResult) -> bool:
    """Whether `value` is much smaller than its largest lazy operand, and so is computed at once."""
    lazy = [x.aval.size for x in value.call.operands if isinstance(x, Lazy)]
    return _SHRINKS * value.aval.size <= max(lazy, default=0)


def _by_rows(graph: Graph, node: Node, operands: Sequence[Any]) -> AxisMapping | None:
    dims = [0 if isinstance(x, Lazy) else None for x in operands]
    if any(isinstance(x, Lazy) and x.units == 1 for x in operands):
        return None
    if looks_up_rows(node) and dims == [0, *[None] * (len(dims) - 1)]:
        return AxisMapping(tuple(dims), (Partial.SUM if node.name == "gather" else 0,))
    mapping = mapping_in_parts(graph, node, dims, 1)
    if mapping is None or any(d == 0 and e != 0 for d, e in zip(dims, mapping.inputs, strict=True)):
        return None
    return mapping


def _results(
    graph: Graph, node: Node, operands: Sequence[Any], mapping: AxisMapping | None
) -> list[LazyResult]:
    lazy = [x for x in operands if isinstance(x, Lazy)]
    avals = [graph.avals[value] for value in node.outputs]
    units = math.gcd(most_slices(node.eqn, mapping), *(x.units for x in lazy)) if mapping else 1
    variables = (*node.inputs, *node.outputs)
    if any(any(graph.avals[v].sharding.spec[:1]) for v in variables):  # Devices split its rows.
        units = 1
    pairs = zip(node.inputs, operands, strict=True)
    arrays = (graph.avals[value] for value, x in pairs if not isinstance(x, Lazy))
    holds = any(x.holds for x in lazy) or any(_SHRINKS * x.size > avals[0].size for x in arrays)
    shared: dict[str, Any] = {
        "units": units,
        "widest": max(*map(nbytes, avals), 0, *(x.widest for x in lazy)),
        "sources": frozenset().union(*(x.sources for x in lazy)),
        "holds": holds,
        "exchanges": communicates(node.eqn) or any(x.exchanges for x in lazy),
        "call": DeferredCall(node, operands, mapping),
    }
    return [LazyResult(aval=aval, position=at, **shared) for at, aval in enumerate(avals)]
