"""Finding a batch's rows. Any choice gives the right result, so the cheapest one is taken."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jaxckpt._axes.pieces import DRAWS
from jaxckpt._axes.split import Split
from jaxckpt._graph.equations import flops
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._partition.inner_programs import PartsOfBodies
from jaxckpt._partition.layout import Layout, PartProgram

_MOST_SIZES = 3
_FLOPS_PER_BYTE = 100  # Making or gathering a byte costs as much as this many FLOPs.
_GOOD_ENOUGH = 0.05  # The search ends once a part wastes at most this share of its work.


class FoundRows(NamedTuple):
    layout: Layout
    bodies: PartsOfBodies
    rows: int  # The batch's row count, as far as it can be told.


def find_rows(
    graph: Graph,
    batch: Mapping[int, int | None],
    varied: Collection[int],
    divide: Callable[[int], Split],
    is_known: bool = False,
) -> FoundRows:
    """Choose the dimensions to split. `batch` maps each input that may have rows to its likely
    dimension, which is certain if `is_known`. `divide` makes the split for a count of rows."""
    work, arithmetic = (sum(map(measure, graph.nodes)) for measure in (_work, _flops))
    tried: list[tuple[float, FoundRows]] = []
    tables: list[tuple[float, FoundRows]] = []
    for rows, split, seeds in _candidates(graph, batch, divide):
        bodies = PartsOfBodies(split)
        layout = Layout(graph, bodies, seeds, varied)
        demand = PartProgram.of(layout, [None] * len(graph.outputs)).demand
        moved = _FLOPS_PER_BYTE * sum(nbytes(tie.aval) * tie.times for tie in demand.ties)
        # A sharded weight would be gathered whole, for each device to take its part.
        cut = [v for v in graph.inputs if v not in batch and isinstance(demand.held[v], int)]
        moved += _FLOPS_PER_BYTE * graph.total_size(cut) if split.axis else 0
        repeated = [sum(n * each(x) for x, n in demand.repeated) for each in (_work, _flops)]
        own = split.share * work
        cost = own + (1 - split.share) * repeated[0] + moved if seeds else work
        # Splitting a lookup table gains nothing, since it is only ever read whole.
        own_rows = [v for v, dim in seeds.items() if graph.avals[v].shape[dim] == rows]
        is_table = bool(own_rows) and all(demand.held.get(v, 0) is None for v in own_rows)
        (tables if is_table else tried).append((cost, FoundRows(layout, bodies, rows)))
        is_shared = repeated[1] <= _GOOD_ENOUGH * split.share * arithmetic
        if is_known or (seeds and not is_table and is_shared and moved <= _GOOD_ENOUGH * own):
            break
    first_cost, first = (tried + tables)[0]
    cost, best = min(tried + tables, key=lambda each: each[0])
    # One row has nothing to divide, and a close choice says nothing of where the rows are.
    is_clear = first.rows > 1 and work - cost > 2 * max(work - first_cost, 0)
    return best._replace(rows=best.rows if is_clear and (cost, best) in tried else first.rows)


def _flops(node: Node) -> float:
    return flops(node.eqn)


def _work(node: Node) -> float:
    results: list[Any] = node.eqn.outvars
    if node.bodies:
        return node.flow.trips * sum(map(_work, node.bodies[0].nodes))
    return _flops(node) + _FLOPS_PER_BYTE * sum(nbytes(var.aval) for var in results)


def _candidates(
    graph: Graph, batch: Mapping[int, int | None], divide: Callable[[int], Split]
) -> Iterator[tuple[int, Split, dict[int, int]]]:
    """Yield each guess as a row count, its split, and the dimensions of the values to split. The
    largest array most likely has the rows, and most likely along its first dimension."""
    shapes = {v: graph.avals[v].shape for v in batch if graph.sizes[v] and graph.avals[v].shape}
    ranked = sorted(shapes, key=lambda value: (batch[value] is None, -graph.avals[value].size))
    places = [(value, batch[value] or 0) for value in ranked]
    places[1:1] = [(v, dim) for v in ranked[:1] for dim in range(min(len(shapes[v]), 2))]
    draws = {
        node.outputs[0]: graph.avals[node.outputs[0]].shape
        for node in graph.nodes
        if node.name in DRAWS
    }
    seen: list[object] = []
    sizes = dict.fromkeys((shapes[value][dim], dim) for value, dim in places)
    for rows, dim in list(sizes)[:_MOST_SIZES] or [(1, 0)]:
        split = divide(rows)
        alike = {}
        for value, shape in shapes.items():
            likely = (x for x in (batch[value] or dim, dim, 0) if shape[x : x + 1] == (rows,))
            if (found := next(likely, None)) is not None:
                alike[value] = found
        # Other arrays may have rows of their own, and so may noise that never meets the batch.
        others = {v: 0 for v, x in shapes.items() if split.divides(x[0])}
        noise = {v: 0 for v, shape in draws.items() if shape[:1] == (rows,)}
        for seeds in (alike, others | alike, alike | noise):
            seeds = seeds if split.divides(rows) else {}
            if (split, seeds) not in seen:
                seen.append((split, seeds))
                yield rows, split, seeds
