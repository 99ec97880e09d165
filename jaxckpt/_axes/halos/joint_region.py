"""One span in a loop over several axes at once, such as an image's height and width."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._axes.halos.halo_axes import halo_axes_of
from jaxckpt._axes.regions import SliceRegion, checked_region, scaling_nodes
from jaxckpt._common.dtypes import is_coarse
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph


class JointRegion(NamedTuple):
    """The regions of several axes over one span, which agree on what runs after the loop."""

    along: list[SliceRegion]  # Each axis's own. A value from outside has a state only if it is cut.
    looped: SliceRegion  # The nodes in any of those. Its states mean nothing.
    scaled: SliceRegion  # The same, and the nodes that only scale their totals.


def joint_region(
    graph: Graph, paths: Sequence[Mapping[int, AxisMapping]], span: range
) -> JointRegion | None:
    """The region of `span` along all these `paths`, or None if that would change a result."""
    found = [checked_region(halo_axes_of(graph), mappings, span) for mappings in paths]
    regions = [region for region in found if region and region.lengths]
    if len(regions) < len(paths) or any(
        a.overlaps(b) for a, b in itertools.combinations(regions, 2)
    ):
        return None
    late = graph.with_descendants({at for x in regions for at in x.after}, span)
    scaling = {at for region in regions for at in scaling_nodes(graph, region)}
    deferred = graph.with_descendants(late | scaling, span)
    mappings = {
        at: m for at in span for x in regions if at not in late and (m := x.mappings.get(at))
    }
    before = [at for at in span if at not in mappings and at not in deferred]
    scaled = SliceRegion(mappings, regions[-1].states, before, sorted(late), {})
    looped = scaled.deferring(sorted(deferred - late))
    read = (value for at in looped.mappings for value in graph.nodes[at].inputs)
    if any(is_coarse(graph.avals[v].dtype) and graph.may_have_cotangent(v) for v in read):
        return None  # An 8-bit gradient is too coarse to sum from parts.
    if regions[1:] and not takes_parts(graph, looped.mappings):
        return None  # A node that lacks one axis runs again for each of its windows.
    cut = _cut_inputs(graph, regions, looped.mappings)

    def narrowed(region: SliceRegion) -> SliceRegion:
        own = {at: mapping for at, mapping in region.mappings.items() if at not in deferred}
        states = {v: x for v, x in region.states.items() if v in cut or graph.makers.get(v) in own}
        return dataclasses.replace(region, mappings=own, states=states)

    along = list(map(narrowed, regions))
    is_sliced = (x.lengths.keys() & x.mappings.keys() for x in along)
    return JointRegion(along, looped, scaled) if all(is_sliced) else None


def takes_parts(graph: Graph, nodes: Collection[int]) -> bool:
    """Whether each of `nodes` may get its cotangent in parts."""
    return all(halo_axes_of(graph).linearity(graph.nodes[at]).in_parts for at in nodes)


def _cut_inputs(graph: Graph, regions: Sequence[SliceRegion], looped: Collection[int]) -> set[int]:
    """The values from outside the loop that all its nodes read in windows, along every axis."""
    return {
        value
        for value in regions[0].states
        if graph.makers.get(value) not in looped
        and all(isinstance(region.states.get(value), int) for region in regions)
        and all(at in x.mappings for at in graph.readers[value] if at in looped for x in regions)
    }
