"""What strips along one axis would repeat or carry, between any two cuts on its path.

How far a node's windows overlap depends only on the nodes after it, and hardly on the number of
trips. So one trial layout for each end gives the costs of every start and every size.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxckpt._axes.halos.halo_axes import halo_axes_of, halo_path, halos_within
from jaxckpt._axes.halos.joint_region import JointRegion, joint_region, takes_parts
from jaxckpt._axes.halos.paces import paces_of
from jaxckpt._axes.halos.trip_rows import (
    BACKWARD,
    FORWARD,
    OVERLAPPING,
    Layout,
    extent_of,
    layout_of,
)
from jaxckpt._axes.paths import AxisId
from jaxckpt._axes.regions import checked_region
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.halos import Edge, InOrder, Recurrent, Stencil
from jaxckpt._levers.early_gradient import may_go_early
from jaxckpt._levers.slice_costs import LEAST_SHARE, AxisCosts, cuts_around, narrow_cuts
from jaxckpt._rewrites.wide import weights
from jaxckpt._search.model.graph_model import Enclosure, GraphModel

_TRIAL_TRIPS = 8
_MOST_ENDS = 6
_MOST_AXES = 3
_SHIFT = 7 / 8  # A crop that keeps this share of the rows is a shift.
_SHARED = 0.9  # Tiles need axes that share this much of their paths, by bytes.
# If the overlap is below this share of the axis, running trips in order saves nothing.
_THIN_HALO = 1 / 128


class LoopAxis(NamedTuple):
    """One axis, in a loop that ends at some cut. Arrays have an entry for each node before that."""

    mapping: int  # The axis's mapping at the node where it begins.
    extent: int  # The rows that the trips divide among themselves.
    grain: int  # A trip owns a multiple of this many rows.
    order: int
    first: int  # The first node that the loop may include.
    is_sliced: np.ndarray
    beyond: np.ndarray  # The share of the axis that a window has beyond its own rows.
    carried: np.ndarray  # The bytes that each trip hands to the next.
    has_edges: bool


@dataclasses.dataclass(frozen=True, eq=False)
class StripAxis:
    """An axis with halos, and the other axes through the node at which it begins."""

    costs: AxisCosts
    others: list[int]

    def ends(self) -> list[int]:
        """The cuts at which loops may end: a few narrow ones, and the axis's own end."""
        model, axis = self.costs.model, self.costs
        last_few = range(axis.last, axis.opening, -1)[:4]
        ends = {axis.last, min(last_few, key=lambda cut: model.widths[cut], default=axis.last)}
        cuts = narrow_cuts(model, axis.opening + 1, axis.last)
        for group in np.array_split(cuts, min(_MOST_ENDS, max(len(cuts), 1))):
            ends.update(group[np.argsort(model.widths[group], kind="stable")[:1]].tolist())
        return sorted(ends)

    def ways(self, end: int) -> Iterator[list[LoopAxis]]:
        """Yield each way to run the axis up to `end`: a list of the other axes that can join its
        loop, and then the axis itself."""
        model, (seed, index) = self.costs.model, self.costs.axis
        span = model.nodes(self.costs.first, end)
        mappings = [m for at, m in self.costs.region.mappings.items() if at in span]
        halos = [halo for mapping in mappings for halo in halos_within(mapping)]
        if not halos:
            return
        orders = {BACKWARD if x.reverse else FORWARD for x in halos if isinstance(x, InOrder)}
        own = _loop_axis(model, span, seed, index, OVERLAPPING)
        if own is None or own.first > span.start or own.beyond.max() > _THIN_HALO:
            orders = orders or {FORWARD}
        in_order = (_loop_axis(model, span, seed, index, order) for order in sorted(orders))
        reaching = (x for x in self.others if halo_path(model.graph, seed, x).stop >= span.stop)
        others = list(
            filter(None, (_loop_axis(model, span, seed, x, OVERLAPPING) for x in reaching))
        )
        for each in filter(None, [own, *in_order]):
            looped = [at for at in self.costs.region.mappings if each.first <= at < span.stop]
            joining = others if takes_parts(model.graph, looped) else []
            yield [*(other for other in joining if other.first <= each.first), each]


def _loop_axis(
    model: GraphModel, span: range, seed: int, index: int, order: int
) -> LoopAxis | None:
    graph = model.graph
    if (joint := joint_region(graph, [halo_path(graph, seed, index).mappings], span)) is None:
        return None
    (region,), paces = joint.along, paces_of(graph, seed, index)
    extent, leaving = extent_of(region, paces), joint.looped.leaving(graph, region.mappings, span)
    step = max(extent // (_TRIAL_TRIPS * paces.grain), 1) * paces.grain
    if step >= extent:
        return None
    layout = layout_of(region, leaving, paces, step, order)
    first = span.start if layout.blocked_at is None else layout.blocked_at + 1
    is_sliced, beyond, carried = np.zeros((3, span.stop))
    for at in (at for at in region.mappings if at >= first):
        if shares := list(_shares(layout, at)):
            is_sliced[at], beyond[at] = 1, max(np.mean(shares) - step / extent, 0)
            carried[at] = _carried(layout, at) if order else 0
    has_edges = any(isinstance(mapping.halo, Edge) for mapping in region.mappings.values())
    found = LoopAxis(
        index, extent, paces.grain, order, first, is_sliced, beyond, carried, has_edges
    )
    return found if is_sliced.any() else None


def _shares(layout: Layout, at: int) -> Iterator[float]:
    """The share of the axis in the largest window of a node, or of each node within it."""
    for body in layout.bodies.get(at, ()):
        yield from itertools.chain.from_iterable(_shares(body, x) for x in body.region.mappings)
    if at in layout.windows:
        window = layout.windows[at]
        yield min((window.stops[0] - window.starts[0]) / layout.units[at], 1)


def _carried(layout: Layout, at: int) -> float:
    """The bytes that one trip hands on for a node."""
    graph, node = layout.graph, layout.graph.nodes[at]
    total = sum(_history(layout, value) for value in node.outputs)
    if isinstance(layout.region.mappings[at].halo, Recurrent):
        total += graph.total_size(node.outputs[: len(node.flow.carries)])
    for body in layout.bodies.get(at, ()):
        inner = [_carried(body, x) for x in body.region.mappings]
        total += node.flow.trips * sum([*inner, *(_history(body, v) for v in body.graph.inputs)])
    return total


def _history(layout: Layout, value: int) -> float:
    if value not in layout.history:
        return 0
    length = layout.graph.avals[value].shape[layout.region.states[value]]
    return layout.graph.sizes[value] * layout.history[value] / length


def strips_may_go_early(graph: Graph, region: JointRegion, span: range, scalar: int) -> bool:
    """Whether each trip may take the gradient of `scalar` at once."""
    looped, scaled = region.looped, region.scaled
    scaling = [at for at in scaled.mappings if at not in looped.mappings]
    read = {scalar, *(value for at in scaling for value in graph.nodes[at].inputs)}
    totals = (value for value in read if graph.makers.get(value) in looped.mappings)
    are_sums = all(x.states.get(v) is Partial.SUM for v in totals for x in region.along)
    is_linear = all(Partial.SUM in scaled.mappings[at].outputs for at in scaling)
    return are_sums and is_linear and may_go_early(halo_axes_of(graph), scaled, span, scalar)


def strip_axes(model: GraphModel) -> list[StripAxis]:
    """The axes that go through values large enough to matter, but only with halos or a state."""
    # Over several devices, a halo would cross from one shard to the next.
    if model.context.enclosure != Enclosure() or model.devices > 1:
        return []
    graph, axes, found = model.graph, halo_axes_of(model.graph), list[StripAxis]()
    least, covered = LEAST_SHARE * max(graph.result_sizes), set[tuple[int, object]]()
    for at, node in enumerate(graph.nodes):
        if not _may_begin(graph, node) or axes.is_formula(node):
            continue
        mappings = axes.mappings(node)
        for index, mapping in enumerate(mappings):
            if _key(at, mapping) in covered or not _begins(graph, node, mapping, least):
                continue
            others = _alike(graph, at, index, len(mappings))
            for each in (
                index,
                *(x for x in others if _stop(graph, at, x) == _stop(graph, at, index)),
            ):
                covered.update(itertools.starmap(_key, halo_path(graph, at, each).mappings.items()))
            with graph.faults.tolerated("estimating the cost of slicing with halos", [node]):
                if costs := _costs(model, AxisId(at, index)):
                    found.append(StripAxis(costs, others))
    return found


def _stop(graph: Graph, at: int, index: int) -> int:
    return halo_path(graph, at, index).stop


def _key(at: int, mapping: AxisMapping) -> tuple[int, object]:
    return at, (mapping.inputs, mapping.outputs)


def _may_begin(graph: Graph, node: Node) -> bool:
    """Whether `node`, or one within it, is of a kind that ends an axis unless it has halos."""
    if node.name == "slice":  # A shift matters where the unshifted value is read too.
        (value,), (result,) = node.inputs, node.outputs
        is_shift = graph.sizes[result] >= _SHIFT * graph.sizes[value]
        return is_shift and len(graph.readers[value]) > 1
    if node.name.startswith(("conv_", "reduce_window", "cum")) or isinstance(node.flow, Scan):
        return True
    return any(_may_begin(body, each) for body in node.bodies for each in body.nodes)


def _begins(graph: Graph, node: Node, mapping: AxisMapping, least: float) -> bool:
    pairs = zip((*node.inputs, *node.outputs), (*mapping.inputs, *mapping.outputs), strict=True)
    sliced = (value for value, state in pairs if isinstance(state, int))
    is_large = any(graph.sizes[v] >= least and v not in weights(graph) for v in sliced)
    return is_large and any(isinstance(x, Stencil | InOrder) for x in halos_within(mapping))


def _alike(graph: Graph, at: int, index: int, count: int) -> list[int]:
    """The other axes through node `at` that go along with this one, as far as both go."""
    own, found = halo_path(graph, at, index), []
    sizes = graph.result_sizes
    for other in (other for other in range(count) if other != index):
        if all(
            isinstance(x, int) for x in halo_axes_of(graph).mappings(graph.nodes[at])[other].outputs
        ):
            mappings, stop = halo_path(graph, at, other)
            nodes = [x for x in own.mappings if x < stop]
            shared = sum(sizes[x] for x in nodes if x in mappings)
            if shared >= _SHARED * sum(sizes[x] for x in nodes):
                found.append((-shared, other))
    return [other for _, other in sorted(found)[: _MOST_AXES - 1]]


def _costs(model: GraphModel, axis: AxisId) -> AxisCosts | None:
    path = halo_path(model.graph, *axis)
    first, last = cuts_around(model, path)
    region = checked_region(halo_axes_of(model.graph), path.mappings, model.nodes(first, last))
    return (
        AxisCosts(model, axis, first, last, region) if region and len(region.mappings) > 1 else None
    )
