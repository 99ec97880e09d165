"""How an axis can go through each node of a graph, if halos and carried states are allowed."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt import _compat
from jaxckpt._axes.bodies import BodyMappings, OneBodyAxes, ScanAxes, axes_of
from jaxckpt._axes.graph_axes import GraphAxes, can_read, operation_of, sliced_dims, with_ints
from jaxckpt._axes.paths import AxisPath, follow_backward, follow_forward
from jaxckpt._common.dtypes import is_coarse
from jaxckpt._graph.axis_rules import AxisMapping, Dims, Partial
from jaxckpt._graph.constants import constant_value
from jaxckpt._graph.control_flow import Checkpoint, Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.halos import Edge, Recurrent

# A trip leaves the rows that are not its own out of these totals, by setting them to zero.
_TOTALS = frozenset({"reduce_sum", "dot_general"})


class HaloAxes(GraphAxes):
    """The mappings of `axes_of(graph)`, and before them those that have a halo."""

    def __init__(self, graph: Graph, is_body: bool = False) -> None:
        super().__init__(graph, _open_bodies, in_rule=False)
        self._plain, self._is_body = axes_of(graph), is_body
        self._halos: dict[Node, list[AxisMapping]] = {}
        self.formulas, self._linearity = self._plain.formulas, self._plain._linearity

    def mappings(self, node: Node) -> list[AxisMapping]:
        inside = super().mappings if self._body_axes(node) else self._plain.mappings
        return [*self.halos(node), *(each for each in inside(node) if _can_mask(node, each))]

    def mapping_for(self, node: Node, held: Sequence[Any]) -> AxisMapping | None:
        if (dims := sliced_dims(held)) is None:
            return None
        if mapping := next((each for each in self.halos(node) if can_read(each, dims)), None):
            return mapping
        inside = super().mapping_for if self._body_axes(node) else self._plain.mapping_for
        return mapping if (mapping := inside(node, held)) and _can_mask(node, mapping) else None

    def halos(self, node: Node) -> list[AxisMapping]:
        """The mappings of `node` that have a halo of their own."""
        if node not in self._halos:
            self._halos[node] = []
            with self._tolerating(node):
                self._halos[node] = [x for x in self._by_rule(node) if self._is_usable(node, x)]
        return self._halos[node]

    def _by_rule(self, node: Node) -> Iterator[AxisMapping]:
        if isinstance(flow := node.flow, Scan) and not _compat.has_effects(node.eqn.effects):
            first, carries = flow.carries.stop, len(flow.carries)
            inputs = (*[None] * first, *[0] * (len(node.inputs) - first))
            outputs: Any = (*[Partial.LAST] * carries, *[0] * (len(node.outputs) - carries))
            if flow.trips > 1 and 0 in (*inputs, *outputs):
                halo = Recurrent(dim=0, reverse=node.params["reverse"])
                yield AxisMapping(inputs, outputs, halo=halo)
        else:
            yield from halos_by_rule(self.graph, node)

    def _is_usable(self, node: Node, mapping: AxisMapping) -> bool:
        avals = [self.graph.avals[value] for value in (*node.inputs, *node.outputs)]
        if any(is_coarse(aval.dtype) or any(aval.sharding.spec) for aval in avals):
            return False
        return not (self._is_body and isinstance(mapping.halo, Edge))  # Edges precede the loop.


def halos_by_rule(graph: Graph, node: Node) -> Iterator[AxisMapping]:
    if (rule := node.primitive.halo_rule) and (operation := operation_of(node)):
        found = rule(operation, lambda at: constant_value(graph, node.inputs[at]))
        yield from () if 0 in operation.outputs[0] else map(with_ints, found)


def halo_axes_of(graph: Graph) -> HaloAxes:
    return graph.cached(HaloAxes)


def _can_mask(node: Node, mapping: AxisMapping) -> bool:
    """Whether each total that `mapping` takes can leave out the rows of other trips."""
    totals = {x for x in mapping.outputs if isinstance(x, Partial)} - {Partial.COPY}
    is_opened = isinstance(node.flow, Checkpoint | Scan)  # The nodes within it are checked.
    return not totals or is_opened or (totals == {Partial.SUM} and node.name in _TOTALS)


class _WithHalos(OneBodyAxes):
    """The axes through a body, in which there may be halos."""

    @functools.cached_property
    def bodies(self) -> list[GraphAxes]:
        return [HaloAxes(body, is_body=True) for body in self.node.bodies]

    def mapping(self, dims: Dims) -> AxisMapping | None:
        if dims not in self._found:
            self._found[dims] = self._find(dims)
        return self._found[dims]


class _ScanWithHalos(_WithHalos, ScanAxes):
    """A scan over layers, each of which may have a halo or a state along the axis."""


def _open_bodies(graph: Graph, node: Node, in_rule: bool) -> OneBodyAxes | None:
    if _compat.has_effects(node.eqn.effects) or not (node.bodies and node.flow.trips):
        return None
    kind = {Checkpoint: _WithHalos, Scan: _ScanWithHalos}.get(type(node.flow))
    return kind(node, in_rule) if kind else None


def halos_within(mapping: AxisMapping) -> Iterator[Any]:
    """The halo of `mapping`, and those of all nodes in its bodies."""
    if mapping.halo is not None:
        yield mapping.halo
    inside: BodyMappings | None = mapping.inside
    for body in inside.bodies if inside else ():
        for each in body.region.mappings.values():
            yield from halos_within(each)


def halo_path(graph: Graph, at: int, index: int) -> AxisPath:
    """The path through the mapping of that `index` at node `at`. It is empty if there is none."""
    known, axes = graph.cached(_known_paths), halo_axes_of(graph)
    if (at, index) not in known:
        node, path = graph.nodes[at], AxisPath({}, at)
        for mapping in axes.mappings(node)[index : index + 1]:
            states = dict(zip(node.outputs, mapping.outputs, strict=True))
            path = follow_backward(axes, follow_forward(axes, states, {at: mapping}))
        known[at, index] = path
    return known[at, index]


def _known_paths(graph: Graph) -> dict[tuple[int, int], AxisPath]:
    return {}
