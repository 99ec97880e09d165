"""Regions: nodes that have been checked, one by one, to give the same results in slices."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt._axes.graph_axes import GraphAxes, Late, can_read, most_slices
from jaxckpt._axes.paths import follow_backward, follow_forward
from jaxckpt._graph.axis_rules import AxisMapping, Partial, SliceState
from jaxckpt._graph.cotangents import scalar_constants
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.primitives import Trait


@dataclasses.dataclass(frozen=True, eq=False)
class SliceRegion:
    """Nodes that run once for each slice, and those around them that run once."""

    mappings: dict[int, AxisMapping]  # The mapping of each node in the loop, in order.
    states: dict[int, SliceState]  # The state of each value that the loop makes or reads.
    before: list[int]  # The nodes that read nothing from a slice.
    after: list[int]  # The nodes that read what the slices add up to, or make together.
    lengths: dict[int, int]  # Into how many slices each node can be cut at most.

    @functools.cached_property
    def length(self) -> int:
        return math.gcd(*self.lengths.values())

    def leaving(self, graph: Graph, nodes: Iterable[int], span: range) -> list[int]:
        """The values of `nodes` that are read after the loop, if the region covers `span`."""
        late_reads = {value for at in self.after for value in graph.nodes[at].inputs}
        made = (value for at in nodes for value in graph.nodes[at].outputs)
        return [value for value in made if value in late_reads or graph.is_read_after(value, span)]

    def deferring(self, nodes: list[int]) -> "SliceRegion":
        """This region, with `nodes` after its loop rather than in it."""
        mappings = {at: mapping for at, mapping in self.mappings.items() if at not in nodes}
        return dataclasses.replace(self, mappings=mappings, after=sorted([*self.after, *nodes]))

    def overlaps(self, other: "SliceRegion") -> bool:
        """Whether both regions slice some value along the same dimension."""
        for at in self.mappings.keys() & other.mappings.keys():
            ours, theirs = self.mappings[at], other.mappings[at]
            states = (*ours.inputs, *ours.outputs), (*theirs.inputs, *theirs.outputs)
            if any(isinstance(a, int) and a == b for a, b in zip(*states, strict=True)):
                return True
            if ours.inside and theirs.inside:
                bodies = zip(ours.inside.bodies, theirs.inside.bodies, strict=True)
                if any(a.region.overlaps(b.region) for a, b in bodies):
                    return True
        return False


def checked_region(
    axes: GraphAxes,
    mappings: Mapping[int, AxisMapping],
    nodes: Iterable[int],
    given: Mapping[int, SliceState] | None = None,
) -> SliceRegion | None:
    """The region of `nodes`, sliced by `mappings`, or None if that would change a result. The
    `given` values arrive in slices already."""
    states: dict[int, Any] = dict(given or {})
    in_loop, before, after, lengths = {}, [], [], {}
    outer_reads: dict[int, set[SliceState]] = {}  # How each value from outside is read.
    for at in nodes:
        node, mapping = axes.graph.nodes[at], mappings.get(at)
        held = [states.get(value) for value in node.inputs]
        if mapping is not None:
            if not can_read(mapping, [None if s is Partial.COPY else s for s in held]):
                return None
            lengths[at] = most_slices(node.eqn, mapping)
        elif all(state is None for state in held):
            before.append(at)
            continue
        elif (mapping := axes.mapping_for_parts(node, held)) is None:
            after.append(at)  # The node reads the joined slices, or their total.
            states.update(dict.fromkeys(node.outputs, Late.LATE))
            continue
        in_loop[at] = mapping
        states.update(zip(node.outputs, mapping.outputs, strict=True))
        for value, state, wanted in zip(node.inputs, held, mapping.inputs, strict=True):
            if state is None and value not in axes.formulas:
                outer_reads.setdefault(value, set()).add(wanted)
    # A value that is read in two states comes in whole, and each reader takes its own slice.
    states |= {value: wanted.pop() for value, wanted in outer_reads.items() if len(wanted) == 1}
    states = {value: state for value, state in states.items() if state not in (None, Late.LATE)}
    return SliceRegion(in_loop, states, before, after, lengths)


def body_region(
    axes: GraphAxes, given: Mapping[int, SliceState], may_slice_more: bool
) -> SliceRegion | None:
    """The region of a whole graph within one slice, if its `given` inputs can be sliced. With
    `may_slice_more`, the other inputs that it reads only in slices are sliced too."""
    graph = axes.graph
    path = follow_forward(axes, given, known={})
    if path.stop < len(graph.nodes):
        return None
    region = checked_region(axes, follow_backward(axes, path).mappings, range(path.stop), given)
    if region is None or region.after:
        return None
    if not all(axes.linearity(graph.nodes[at]).in_parts for at in region.before):
        return None
    # A body has no loop to slice its other values, so those are whole, however they are read.
    whole = {v for at in region.before for v in graph.nodes[at].inputs}.union(graph.outputs)
    more = set(graph.inputs).difference(whole) if may_slice_more else ()
    states = {
        value: state
        for value, state in region.states.items()
        if value in given or value in more or graph.makers.get(value) in region.mappings
    }
    return dataclasses.replace(region, states=states)


def scaling_nodes(graph: Graph, region: SliceRegion) -> list[int]:
    """The nodes that scale the terms of a sum, and those that go on from them. A loop leaves them
    until it has the total, since a sum of `term / 0` may be NaN where `sum / 0` is not."""
    found, scaled = [], set[int]()
    for at, mapping in region.mappings.items():
        node = graph.nodes[at]
        scales = Trait.SCALES in node.primitive.traits and Partial.SUM in mapping.inputs
        if scales or not scaled.isdisjoint(node.inputs):
            found.append(at)
            scaled.update(node.outputs)
    return found


def scales_by_data(graph: Graph, region: SliceRegion) -> bool:
    """Whether the terms of a sum meet a factor that could be 0 or infinite."""
    return any(
        state is not Partial.SUM and value not in graph.cached(scalar_constants)
        for at in scaling_nodes(graph, region)
        for value, state in zip(graph.nodes[at].inputs, region.mappings[at].inputs, strict=True)
    )
