"""Axes through the operations that hold programs: control flow and custom derivatives.

An axis goes through such an operation if it goes through the whole of each of its programs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt import _compat
from jaxckpt._axes.combining import has_own_type
from jaxckpt._axes.graph_axes import GraphAxes, can_read, most_slices
from jaxckpt._axes.regions import SliceRegion, body_region, scales_by_data
from jaxckpt._axes.vmapped_rows import are_rows_apart
from jaxckpt._graph import custom
from jaxckpt._graph.axis_rules import AxisMapping, Dims, Partial, SliceState
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Checkpoint, Cond, Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.held import ByPlatform, LinearSolve, Vmapped, While, held_by
from jaxckpt._graph.tidy import drop_unused


class BodyMapping(NamedTuple):
    """One of an operation's programs, with an axis through the whole of it."""

    axes: GraphAxes
    region: SliceRegion
    results: tuple[SliceState, ...]  # The states that the operation needs. A copy may be sliced.

    @property
    def operands(self) -> tuple[SliceState, ...]:
        return tuple(self.region.states.get(value) for value in self.axes.graph.inputs)


class BodyMappings(NamedTuple):
    """An axis through all of an operation's programs. This is what `AxisMapping.inside` holds."""

    bodies: tuple[BodyMapping, ...]
    # Finds the rule of a `custom_jvp` within a rule, which only a higher derivative needs.
    deferred: Callable[[], BodyMapping | None] | None = None

    @property
    def length(self) -> int:
        return math.gcd(*(body.region.length for body in self.bodies))


def axes_of(graph: Graph) -> GraphAxes:
    return graph.cached(_new_axes)


def _new_axes(graph: Graph, in_rule: bool = False) -> GraphAxes:
    return GraphAxes(graph, _open_bodies, in_rule)


def _through(
    axes: GraphAxes,
    states: Sequence[SliceState],
    *,
    may_slice_more: bool = False,
    is_derivative: bool = False,
) -> BodyMapping | None:
    """The axis through a program whose inputs are in these `states`, or None if it ends there."""
    graph = axes.graph
    given = {v: s for v, s in zip(graph.inputs, states, strict=True) if isinstance(s, int)}
    region = body_region(axes, given, may_slice_more)
    # A body cannot put off scaling until the total is known. A sliced derivative never can, so it
    # is exempt.
    if region is None or (scales_by_data(graph, region) and not is_derivative):
        return None
    results = tuple(region.states.get(value, Partial.COPY) for value in graph.outputs)
    # The operation's results have no room for a part's extras, such as a count of ties.
    return None if any(map(has_own_type, results)) else BodyMapping(axes, region, results)


def _giving(body: BodyMapping | None, wanted: Sequence[SliceState]) -> BodyMapping | None:
    """`body` with its results in the `wanted` states, or None if they cannot be put in those."""
    if body is None:
        return None
    pairs = zip(body.results, wanted, strict=True)
    fits = all(made in (state, Partial.COPY) for made, state in pairs)
    return body._replace(results=tuple(wanted)) if fits else None


class OneBodyAxes:
    """The axes through an operation that runs one program once. Subclasses override `_find`."""

    def __init__(self, node: Node, in_rule: bool) -> None:
        self.node, self.in_rule = node, in_rule
        self._found: dict[Dims, AxisMapping | None] = {}

    @functools.cached_property
    def bodies(self) -> list[GraphAxes]:
        return [_new_axes(body, self.in_rule) for body in self.node.bodies]

    def mapping(self, dims: Dims) -> AxisMapping | None:
        """The mapping of the axis along which the operands are sliced as `dims` says, if any."""
        if dims not in self._found:
            found = self._find(dims)
            self._found[dims] = found if found and most_slices(self.node.eqn, found) > 1 else None
        return self._found[dims]

    def mappings(self) -> list[AxisMapping]:
        """The mappings that are found by slicing one dimension of one operand."""
        found: list[AxisMapping] = []
        operands: list[Any] = self.node.eqn.invars
        for position, var in enumerate(operands):
            for dim, size in enumerate(getattr(var.aval, "shape", ())):
                if size > 1 and not any(each.inputs[position] == dim for each in found):
                    dims = tuple(dim if at == position else None for at in range(len(operands)))
                    found += filter(None, [self.mapping(dims)])
        return found

    def _find(self, dims: Dims) -> AxisMapping | None:
        body = _through(self.bodies[0], dims, may_slice_more=True)
        return body and AxisMapping(body.operands, body.results, BodyMappings((body,)))


class _CondAxes(OneBodyAxes):
    def _find(self, dims: Dims) -> AxisMapping | None:
        branches = [_through(body, dims[self.node.flow.own_operands :]) for body in self.bodies]
        # A result is sliced if any branch slices it. The others then slice their whole one.
        results = [
            next((state for state in states if state is not Partial.COPY), Partial.COPY)
            for states in zip(*(branch.results for branch in branches if branch), strict=True)
        ]
        agreeing = tuple(filter(None, (_giving(branch, results) for branch in branches)))
        if len(agreeing) < len(branches):
            return None
        return AxisMapping(dims, tuple(results), BodyMappings(agreeing))


class _BarrierAxes(OneBodyAxes):
    """An `optimization_barrier`, which returns each operand unchanged, in the same state."""

    def _find(self, dims: Dims) -> AxisMapping | None:
        return AxisMapping(dims, tuple(Partial.COPY if dim is None else dim for dim in dims))


class ScanAxes(OneBodyAxes):
    def _find(self, dims: Dims) -> AxisMapping | None:
        carries = self.node.flow.carries
        first_stacked = carries.stop
        if 0 in dims[first_stacked:]:  # Trips depend on each other.
            return None
        states: list[SliceState] = [*dims[:first_stacked], *shifted(dims[first_stacked:], -1)]
        # A carry that starts whole, as zeros do, is sliced if it is on any later trip.
        while body := _through(self.bodies[0], states, may_slice_more=True):
            next_states = list(body.operands)
            for position, made in zip(carries, body.results, strict=False):
                if next_states[position] is None and isinstance(made, int):
                    next_states[position] = made
            if next_states == states:
                break
            states = next_states
        else:
            return None
        carried = [Partial.COPY if states[at] is None else states[at] for at in carries]
        stacked_results = body.results[len(carries) :]
        body = _giving(body, [*carried, *stacked_results])
        inputs = (*states[:first_stacked], *shifted(states[first_stacked:], 1))
        outputs = (*carried, *shifted(stacked_results, 1))
        return body and AxisMapping(inputs, outputs, BodyMappings((body,)))


def shifted(states: Sequence[SliceState], by: int) -> list[SliceState]:
    return [state + by if isinstance(state, int) else state for state in states]


class _HeldAxes(OneBodyAxes):
    """The axes through an operation that has an adapter in `_graph/held.py`."""

    @functools.cached_property
    def held(self) -> Any:
        return held_by(self.node)

    @functools.cached_property
    def bodies(self) -> list[GraphAxes]:
        graphs = (build_graph(jaxpr, drop_unused) for jaxpr in self.held.jaxprs)
        return [_new_axes(graph, self.in_rule) for graph in graphs]

    def _settled(
        self, dims: Dims, fed_back: Mapping[int, int]
    ) -> tuple[Dims, list[BodyMapping]] | None:
        """The operands' states and the programs' mappings, once all programs agree on what to
        slice. `fed_back` maps a program to the first of the operands that its results replace."""
        states = list[Any](dims)
        while True:
            before, bodies = list(states), []
            for index, own in enumerate(self.held.operands(range(len(dims)))):
                body = _through(self.bodies[index], [states[at] for at in own], may_slice_more=True)
                if body is None:
                    return None
                bodies.append(body)
                places = range(fed_back.get(index, len(dims)), len(dims))
                read = zip(own, body.operands, strict=True)
                for at, state in (*read, *zip(places, body.results, strict=False)):
                    if states[at] is None and isinstance(state, int):
                        states[at] = state
            if states == before:
                return tuple(states), bodies


class _PlatformAxes(_HeldAxes, _CondAxes):
    """A `platform_dependent`, whose branches must agree as a `cond`'s do."""


class _WhileAxes(_HeldAxes):
    """A `while_loop`. Either each row has its own condition, or the condition reads no slice."""

    def _find(self, dims: Dims) -> AxisMapping | None:
        first = self.held.first_carry
        if (settled := self._settled(dims, {1: first})) is None:
            return None
        states, (condition, body) = settled
        (stops,), rank = condition.results, self.held.jaxprs[0].out_avals[0].ndim
        carried = [Partial.COPY if state is None else state for state in states[first:]]
        # A condition's dimensions are the first ones of every carry.
        leading = {
            state if isinstance(state, int) and state < rank else Partial.COPY for state in carried
        }
        stepping = _giving(body, carried)
        if stepping is None or leading != {stops}:
            return None
        return AxisMapping(states, tuple(carried), BodyMappings((condition, stepping)))


class _SolveAxes(_HeldAxes):
    """A linear solve. The axis must go through the matrix product too, which derivatives run."""

    def _find(self, dims: Dims) -> AxisMapping | None:
        first = self.held.first_vector
        if (settled := self._settled(dims, dict.fromkeys(range(3), first))) is None:
            return None
        states, bodies = settled
        vector = states[first:]
        # What else a solver returns, such as a count of steps, belongs to no slice.
        if None in vector or any(body.results != vector for body in bodies):
            return None
        return AxisMapping(states, vector, BodyMappings(tuple(bodies)))


class _VmappedAxes(_HeldAxes):
    """A vmapped call with another library's loop. Only the axis of the `vmap` goes through."""

    def _find(self, dims: Dims) -> AxisMapping | None:
        row = self.held.row
        results = tuple(Partial.COPY if dim is None else dim for dim in row.outputs)
        mapping = AxisMapping(row.inputs, results, BodyMappings(()))
        return mapping if can_read(mapping, dims) else None


class _CustomAxes(OneBodyAxes):
    """A custom derivative. The axis must go through its function and through its rules."""

    @functools.cached_property
    def bodies(self) -> list[GraphAxes]:
        # The rule replaces the function's own derivative, so no maximum here needs a guard.
        graph = custom.primal(self.node)
        maxima = (node.outputs[0] for node in graph.nodes if node.name == "reduce_max")
        graph = dataclasses.replace(graph, cotangents=dict.fromkeys(maxima, 0))
        return [_new_axes(graph, in_rule=True)]

    @functools.cached_property
    def rules(self) -> list[GraphAxes]:
        return [_new_axes(graph, in_rule=True) for graph in custom.rules(self.node)]

    def _find(self, dims: Dims) -> AxisMapping | None:
        mapping = super()._find(dims)
        if mapping is None or Partial.COPY in mapping.outputs:
            return None
        (primal,) = mapping.inside.bodies
        if self.node.name == "custom_vjp_call":
            rules = self._vjp_rules(mapping)
        elif self.in_rule:  # A rule may call its own function, so this could go on for ever.
            deferred = functools.partial(self._jvp_rule, mapping)
            return mapping._replace(inside=BodyMappings((primal,), deferred))
        else:
            rules = [self._jvp_rule(mapping)]
        sliceable = tuple(filter(None, rules))
        if len(sliceable) < len(rules):
            return None
        return mapping._replace(inside=BodyMappings((primal, *sliceable)))

    def _jvp_rule(self, mapping: AxisMapping) -> BodyMapping | None:
        if not self.rules:
            return None
        operands, results = custom.differentiable(self.node)
        states = [*mapping.inputs, *(mapping.inputs[at] for at in operands)]
        rule = _through(self.rules[0], states, is_derivative=True)
        return _giving(rule, [*mapping.outputs, *(mapping.outputs[at] for at in results)])

    def _vjp_rules(self, mapping: AxisMapping) -> list[BodyMapping | None]:
        forward = _through(self.rules[0], mapping.inputs) if self.rules else None
        residuals = forward.results[len(mapping.outputs) :] if forward else ()
        if forward is None or Partial.SUM in residuals:
            return [None]
        operands, results = custom.differentiable(self.node)
        states = [*residuals, *(mapping.outputs[at] for at in results)]
        backward = _through(self.rules[1], states, is_derivative=True)
        # The cotangent of a whole operand is summed over the slices.
        inputs = (mapping.inputs[at] for at in operands)
        wanted = [Partial.SUM if state is None else state for state in inputs]
        return [_giving(forward, [*mapping.outputs, *residuals]), _giving(backward, wanted)]


# No axis goes through a `shard_map` or a sharded `jit`. Their bodies are sliced on their own.
_BY_ADAPTER: dict[type, type[OneBodyAxes]] = {
    Cond: _CondAxes,
    Checkpoint: OneBodyAxes,
    Scan: ScanAxes,
    ByPlatform: _PlatformAxes,
    While: _WhileAxes,
    LinearSolve: _SolveAxes,
    Vmapped: _VmappedAxes,
}


def _open_bodies(graph: Graph, node: Node, in_rule: bool) -> OneBodyAxes | None:
    """The axes through `node`, or None if it holds no program that an axis could go through."""
    if _compat.has_effects(node.eqn.effects) or not node.flow.trips:
        return None
    if node.name == "optimization_barrier":
        return _BarrierAxes(node, in_rule)
    if node.name in custom.CUSTOM_DERIVATIVES:
        # A rule that is told which tangents are zero is another program for each set of them.
        return None if node.params["symbolic_zeros"] else _CustomAxes(node, in_rule)
    if (held := held_by(node)) is not None:
        if isinstance(held, Vmapped) and not are_rows_apart(graph, node, held.row):
            return None
        return _BY_ADAPTER[type(held)](node, in_rule)
    kind = _BY_ADAPTER.get(type(node.flow))
    return kind(node, in_rule) if kind and node.bodies else None
