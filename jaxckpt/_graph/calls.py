"""Axes through the operations that hold programs: control flow and custom derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxckpt import _compat
from jaxckpt._graph import custom
from jaxckpt._graph.axes import Part, State, Way, way_length
from jaxckpt._graph.ir import Graph, Node

if TYPE_CHECKING:
    from jaxckpt._graph.regions import Axes, Region

Dims = tuple[int | None, ...]
Analyse = Callable[[Graph, bool], "Axes"]


class Passage(NamedTuple):
    """One of an operation's programs, with an axis through the whole of it."""

    axes: "Axes"
    region: "Region"
    results: tuple[State, ...]  # As the operation needs them. A whole one may have to be sliced.


class Inside(NamedTuple):
    passages: tuple[Passage, ...]
    # For a `custom_jvp` within a rule, whose own rule only a higher derivative needs.
    deferred: Callable[[], Passage | None] | None = None

    @property
    def length(self) -> int:
        return math.gcd(*(passage.region.length for passage in self.passages))


def _passage(
    axes: "Axes", states: Sequence[State], widen: bool = False, is_derivative: bool = False
) -> Passage | None:
    given = {v: s for v, s in zip(axes.graph.inputs, states, strict=True) if isinstance(s, int)}
    region = axes.through(given, widen)
    # Within an operation, no factor can wait for the total. A derivative's never can, in slices.
    if region is None or (axes.scales_by_data(region) and not is_derivative):
        return None
    results = tuple(region.states.get(value, Part.COPY) for value in axes.graph.outputs)
    # A candidate for an extreme comes with its count of ties, for which a result has no room.
    return None if {Part.MAX, Part.MIN} & set(results) else Passage(axes, region, results)


def _operands(passage: Passage) -> tuple[State, ...]:
    return tuple(passage.region.states.get(value) for value in passage.axes.graph.inputs)


def _giving(passage: Passage | None, wanted: Sequence[State]) -> Passage | None:
    """`passage`, if its results are, or can be turned into, the `wanted` ones."""
    if passage is None:
        return None
    pairs = zip(passage.results, wanted, strict=True)
    fits = all(made in (state, Part.COPY) for made, state in pairs)
    return passage._replace(results=tuple(wanted)) if fits else None


class Call:
    """An operation with programs of its own."""

    def __init__(self, node: Node, analyse: Analyse, in_rule: bool) -> None:
        self.node, self.analyse, self.in_rule = node, analyse, in_rule
        self._ways: dict[Dims, Way | None] = {}

    @functools.cached_property
    def bodies(self) -> list["Axes"]:
        return [self.analyse(body, self.in_rule) for body in self.node.bodies]

    def way(self, dims: Dims) -> Way | None:
        """The way of the axis along which the operands are sliced as `dims` says."""
        if dims not in self._ways:
            way = self._find(dims)
            self._ways[dims] = way if way and way_length(self.node.eqn, way) > 1 else None
        return self._ways[dims]

    def ways(self) -> list[Way]:
        """The ways that begin at one dimension of one operand."""
        found: list[Way] = []
        operands: list[Any] = self.node.eqn.invars
        for position, var in enumerate(operands):
            for dim, size in enumerate(getattr(var.aval, "shape", ())):
                if size > 1 and not any(way.inputs[position] == dim for way in found):
                    dims = tuple(dim if at == position else None for at in range(len(operands)))
                    found += filter(None, [self.way(dims)])
        return found

    def _find(self, dims: Dims) -> Way | None:
        passage = _passage(self.bodies[0], dims, widen=True)
        return passage and Way(_operands(passage), passage.results, Inside((passage,)))


class _Cond(Call):
    def _find(self, dims: Dims) -> Way | None:
        branches = [_passage(body, dims[1:]) for body in self.bodies]
        results = [
            next((state for state in states if state is not Part.COPY), Part.COPY)
            for states in zip(*(branch.results for branch in branches if branch), strict=True)
        ]
        passages = tuple(filter(None, (_giving(branch, results) for branch in branches)))
        return (
            Way(dims, tuple(results), Inside(passages)) if len(passages) == len(branches) else None
        )


class _Barrier(Call):
    """Each operand is a result of its own."""

    def _find(self, dims: Dims) -> Way | None:
        return Way(dims, tuple(Part.COPY if dim is None else dim for dim in dims))


class _Scan(Call):
    def _find(self, dims: Dims) -> Way | None:
        consts, carries = _compat.scan_arity(self.node.eqn.params)
        stacked = consts + carries
        if 0 in dims[stacked:]:  # Trips depend on each other.
            return None
        states: list[State] = [*dims[:stacked], *_shifted(dims[stacked:], -1)]
        while passage := _passage(self.bodies[0], states, widen=True):
            # A carry that starts whole, as zeros do, is sliced if it is on any later trip.
            wider = list(_operands(passage))
            for at, made in enumerate(passage.results[:carries], consts):
                wider[at] = made if wider[at] is None and isinstance(made, int) else wider[at]
            if wider != states:
                states = wider
                continue
            carried = [Part.COPY if state is None else state for state in states[consts:stacked]]
            ys = passage.results[carries:]
            passage = _giving(passage, [*carried, *ys])
            inputs = (*states[:stacked], *_shifted(states[stacked:], 1))
            return passage and Way(inputs, (*carried, *_shifted(ys, 1)), Inside((passage,)))
        return None


def _shifted(states: Sequence[State], by: int) -> list[State]:
    return [state + by if isinstance(state, int) else state for state in states]


class _Custom(Call):
    """The axis must pass through the function and through its rule, which may mix on its own."""

    @functools.cached_property
    def bodies(self) -> list["Axes"]:
        return [self.analyse(custom.primal(self.node), True)]

    @functools.cached_property
    def rules(self) -> list["Axes"]:
        return [self.analyse(graph, True) for graph in custom.rules(self.node)]

    def _find(self, dims: Dims) -> Way | None:
        way = super()._find(dims)
        if way is None or Part.COPY in way.outputs:
            return None
        (primal,) = way.inside.passages
        if self.node.name == "custom_vjp_call":
            passages = self._both_passes(way)
        elif self.in_rule:
            return way._replace(inside=Inside((primal,), lambda: self._tangents(way)))
        else:
            passages = [self._tangents(way)]
        found = tuple(filter(None, passages))
        return (
            way._replace(inside=Inside((primal, *found))) if len(found) == len(passages) else None
        )

    def _tangents(self, way: Way) -> Passage | None:
        if not self.rules:
            return None
        operands, results = custom.differentiable(self.node)
        states = [*way.inputs, *(way.inputs[at] for at in operands)]
        passage = _passage(self.rules[0], states, is_derivative=True)
        return _giving(passage, [*way.outputs, *(way.outputs[at] for at in results)])

    def _both_passes(self, way: Way) -> list[Passage | None]:
        forward = _passage(self.rules[0], way.inputs) if self.rules else None
        residuals = forward.results[len(way.outputs) :] if forward else ()
        if forward is None or Part.SUM in residuals:
            return [None]
        operands, results = custom.differentiable(self.node)
        states = [*residuals, *(way.outputs[at] for at in results)]
        backward = _passage(self.rules[1], states, is_derivative=True)
        # The cotangent of a whole operand is summed over the slices.
        wanted = [Part.SUM if way.inputs[at] is None else way.inputs[at] for at in operands]
        return [_giving(forward, [*way.outputs, *residuals]), _giving(backward, wanted)]


_KINDS = {
    "cond": _Cond,
    "optimization_barrier": _Barrier,
    "remat2": Call,
    "scan": _Scan,
    "custom_jvp_call": _Custom,
    "custom_vjp_call": _Custom,
}


def open_call(node: Node, analyse: Analyse, in_rule: bool) -> Call | None:
    """`node` as a `Call`, or None if it holds no program that an axis could pass through."""
    kind = _KINDS.get(node.name)
    if kind is None or _compat.has_effects(node.eqn.effects) or not node.trips:
        return None
    if kind is _Custom:
        # A rule that is told which tangents are zero is another program for each set of them.
        return None if node.params["symbolic_zeros"] else kind(node, analyse, in_rule)
    return kind(node, analyse, in_rule) if node.bodies or kind is _Barrier else None
