"""A graph as one trip runs it, along axes with halos. Nodes and values keep their numbers.

Whatever one trip hands to the next is a further input of the graph, and a further result. A body
gets these as further operands of its node, which a scan over layers stacks.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.halos.strip import Strip, take_block
from jaxckpt._axes.halos.trip_rows import BACKWARD
from jaxckpt._axes.pieces import SlicedAxis
from jaxckpt._axes.sliced_graph import SliceContext, SlicedGraph, bind_slices, formula
from jaxckpt._common.trees import replaced
from jaxckpt._common.varying import vary_like, zeros_of
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.guards import guarded
from jaxckpt._graph.halos import Cumulative, Edge, Params, Recurrent, Rows, is_between, where_rows
from jaxckpt._graph.interpreter import run_with_bodies

# For each strip, the dimension and the rows of a value that are wanted, or None for all of it.
Wanted = Sequence[tuple[int, Rows] | None]


class HandOver(NamedTuple):
    """One array that each trip hands to the next."""

    given: int  # The input through which the next trip gets the array.
    value: int  # The value that the array is taken from.
    rows: int = 0  # For a history, how many of that value's last rows are handed on.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StripGraph(SlicedGraph):
    strips: tuple[Strip, ...]  # Only the last may run in order.
    hand_overs: tuple[HandOver, ...]
    wanted: Sequence[Wanted]  # How each of the graph's own outputs is returned.
    edges: Mapping[int, int]  # By node, the input that is its result, made before the loop.
    hidden: Mapping[int, tuple[Graph, ...]]  # The bodies of scans along an axis.

    def operands(self, at: int, values: Mapping[int, Any]) -> list[Any]:
        if at in self.context.elsewhere or at in self.edges:
            return [values[value] for value in self.nodes[at].inputs]
        node, last = self._whole.nodes[at], self.strips[-1]
        with node.context():
            found = [self._operand(at, position, values) for position in range(len(node.inputs))]
            if _halo(last, at, Recurrent):
                carries, is_first = node.flow.carries, last.is_first(last.layout.windows[at])
                states = (values[self._given[value]] for value in node.outputs)
                firsts = (
                    jnp.where(is_first, found[x], y) for x, y in zip(carries, states, strict=False)
                )
                found = replaced(found, carries, list(firsts))
        stacked = (
            node.outputs[:1]
            if _halo(last, at, Cumulative)
            else self.nodes[at].outputs[len(node.outputs) :]
        )
        return [*found, *(values[self._given[value]] for value in stacked)]

    def results(self, values: Mapping[int, Any]) -> list[Any]:
        own = zip(self.outputs, self.wanted, strict=False)
        return [
            *(self.read(value, values, wanted) for value, wanted in own),
            *(self._handed(each, values) for each in self.hand_overs),
        ]

    def apply(self, at: int, operands: Sequence[Any]) -> Sequence[Any]:
        if at in self.context.elsewhere:
            return []
        node = self._whole.nodes[at]
        along = [(s, s.layout.region.mappings[at]) for s in self.strips if at in s.layout.windows]
        with node.context(), node.eqn.ctx.manager:
            if at in self.edges:
                return [_taken(self.strips, operands[0], made_rows(self.strips, node.outputs[0]))]
            empty = (m for s, m in along if not s.size(s.layout.windows[at]))
            if not node.bodies and any(Partial.COPY not in m.outputs for m in empty):
                return self._nothing(at)
            return self._run(at, along, node.eqn.params, list(operands), along)

    def read(self, value: int, values: Mapping[int, Any], wanted: Wanted) -> Any:
        """The `wanted` rows of `value`, which is cut here along any axis on which it is whole."""
        is_cut = [value in s.layout.made for s in self.strips]
        shape, held = self.avals[value].shape if any(wanted) else (), []
        for strip, want, cut in zip(self.strips, wanted, is_cut, strict=True):
            held.append(
                want
                and (
                    want[0],
                    strip.layout.held(value) if cut else strip.fitted(want[1], shape[want[0]]),
                )
            )
        to_take = [None if cut else each for each, cut in zip(held, is_cut, strict=True)]
        if value in self.context.axes.formulas:
            pairs = zip(self.strips, to_take, strict=True)
            takes = [(x[0], strip.window(x[1], shape[x[0]])) for strip, x in pairs if x]
            x = formula(self.context.axes, value, takes)
        else:
            x = _taken(self.strips, self._with_history(value, values), to_take)
        for strip, want, have in zip(self.strips, wanted, held, strict=True):
            x = strip.cropped(x, want[0], have[1], want[1]) if want and have else x
        return x

    @property
    def _whole(self) -> Graph:
        return self.context.axes.graph

    @functools.cached_property
    def _given(self) -> dict[int, int]:
        return {each.value: each.given for each in self.hand_overs}

    def _operand(self, at: int, position: int, values: Mapping[int, Any]) -> Any:
        wanted = [
            (s.layout.region.mappings[at].inputs[position], rows)
            if (rows := s.layout.reads.get((at, position)))
            else None
            for s in self.strips
        ]
        return self.read(self._whole.nodes[at].inputs[position], values, wanted)  # type: ignore[arg-type]

    def _with_history(self, value: int, values: Mapping[int, Any], rows: int = 0) -> Any:
        """This trip's rows of `value`, joined to those handed on from earlier trips, if any are. A
        nonzero `rows` forces the join for a value that has no history in the layout."""
        layout = self.strips[-1].layout
        if not (rows := rows or layout.history.get(value, 0)):
            return values[value]
        parts = [values[self._given[value]], values[value]]
        return jnp.concatenate(parts[:: layout.order], layout.region.states[value])  # type: ignore[arg-type]

    def _handed(self, hand_over: HandOver, values: Mapping[int, Any]) -> Any:
        _, value, rows = hand_over
        if not rows:
            return values[value]
        x, layout = self._with_history(value, values, rows), self.strips[-1].layout
        dim: Any = layout.region.states[value]
        first = 0 if layout.order == BACKWARD else x.shape[dim] - rows
        return jax.lax.slice_in_dim(x, first, first + rows, axis=dim)

    def _nothing(self, at: int) -> list[Any]:
        """The results of a node that has no rows to make on these trips."""
        return [zeros_of(piece_type(self.strips, v)) for v in self._whole.nodes[at].outputs]

    def _run(
        self,
        at: int,
        along: Sequence[tuple[Strip, AxisMapping]],
        params: Params,
        operands: list[Any],
        left: Sequence[tuple[Strip, AxisMapping]],
    ) -> Sequence[Any]:
        """Run a node within the halo or the mask of each axis that is `left`, outermost first."""
        if not left:
            return self._bind(at, along, params, operands)
        (strip, mapping), *rest = left
        bind = functools.partial(self._run, at, along, left=rest)
        window, halo = strip.layout.windows[at], mapping.halo
        if isinstance(halo, Cumulative):
            (own,) = bind(params, operands[:1])
            state = jax.lax.index_in_dim(operands[1], 0 if halo.reverse else -1, halo.dim)
            return [jnp.where(strip.is_first(window), own, halo.combine(state, own))]
        if halo:
            return halo.run(params, operands, window.scaled(halo.unit), strip, bind)
        if Partial.SUM in mapping.outputs and at in strip.layout.owned and not mapping.inside:
            for position, dim in enumerate(mapping.inputs):
                if isinstance(dim, int):
                    unit = operands[position].shape[dim] // strip.size(window)
                    own = strip.of(strip.layout.owned[at]).scaled(unit)
                    mask = is_between(strip, strip.of(window).scaled(unit), *own)
                    operands[position] = where_rows(mask, dim, operands[position], 0)
        return bind(params, operands)

    def _bind(
        self,
        at: int,
        along: Sequence[tuple[Strip, AxisMapping]],
        params: Params,
        operands: list[Any],
    ) -> Sequence[Any]:
        node = self._whole.nodes[at]
        if params is not node.eqn.params:
            node = node.with_params(**params)
        if any(mapping.halo for _, mapping in along):  # A halo may have replaced an operand.
            operands = vary_like(operands, [self.avals[value] for value in node.inputs])
        if bodies := self.hidden.get(at) or self.nodes[at].bodies:
            return run_with_bodies(node, bodies, operands)
        axes = [
            SlicedAxis(mapping, strip.window(strip.layout.windows[at], strip.layout.units[at]))
            for strip, mapping in along
            if not mapping.halo
        ]
        return guarded(self._whole, node, lambda xs: bind_slices(node, xs, axes), operands)


def _halo(strip: Strip, at: int, kind: type) -> bool:
    mapping = strip.layout.region.mappings.get(at)
    return mapping is not None and isinstance(mapping.halo, kind)


def made_rows(strips: Sequence[Strip], value: int) -> Wanted:
    """The rows in which `value` is made, or given."""
    layouts: list[Any] = [strip.layout for strip in strips]
    return [(x.region.states[value], x.made[value]) if value in x.made else None for x in layouts]


def _taken(strips: Sequence[Strip], x: Any, wanted: Wanted) -> Any:
    pairs = [(strip, each) for strip, each in zip(strips, wanted, strict=True) if each]
    blocks = {dim: (strip.start(rows), strip.size(rows)) for strip, (dim, rows) in pairs}
    return take_block(x, blocks) if blocks else x


def piece_of(strips: Sequence[Strip], value: int, whole: Any) -> Any:
    """The part of the `whole` array of an input that the running trip is given."""
    return _taken(strips, whole, made_rows(strips, value))


def piece_type(strips: Sequence[Strip], value: int, rows: int = 0) -> Any:
    """The type in which `value` is made, or with `rows`, the type of that much history."""
    aval = strips[0].layout.graph.avals[value]
    pairs = zip(strips, made_rows(strips, value), strict=True)
    sizes = {
        x[0]: rows if rows and strip is strips[-1] else strip.size(x[1]) for strip, x in pairs if x
    }
    return aval.update(shape=tuple(replaced(aval.shape, list(sizes), list(sizes.values()))))


def within_strips(
    strips: Sequence[Strip],
    inputs: Sequence[int],
    outputs: Sequence[int],
    wanted: Sequence[Wanted],
    is_body: bool = False,
) -> StripGraph:
    """The graph of one trip. After `inputs`, it takes the result of each edge, and then the
    `hand_overs`. After `outputs`, it returns those for the next trip."""
    last = strips[-1].layout
    whole, axes = last.graph, axes_of(last.graph)
    avals, hand_overs, edges, hidden = list(whole.avals), dict[int, HandOver](), {}, {}

    def new_value(aval: Any) -> int:
        avals.append(aval)
        return len(avals) - 1

    def hand_over(value: int, aval: Any, rows: int = 0) -> int:
        return hand_overs.setdefault(value, HandOver(new_value(aval), value, rows)).given

    for value, rows in last.history.items():
        hand_over(value, piece_type(strips, value, rows), rows)
    in_loop = {at for strip in strips for at in strip.layout.region.mappings}
    if is_body:
        in_loop |= {at for at, node in enumerate(whole.nodes) if not axes.is_formula(node)}
    nodes = [dataclasses.replace(x, inputs=(), outputs=(), bodies=()) for x in whole.nodes]
    for at in sorted(in_loop):
        node = whole.nodes[at]
        if any(_halo(strip, at, Edge) for strip in strips):
            edges[at] = new_value(whole.avals[node.outputs[0]])
            nodes[at] = dataclasses.replace(node, inputs=(edges[at],))
            continue
        # A node names what it is handed among its inputs, so that a checkpoint passes that on.
        more = [hand_overs[value].given for value in node.inputs if value in last.history]
        bodies, stacks = _bodies(strips, at, node), list[int]()
        for body in (body for body in bodies[:1] if isinstance(body, StripGraph)):
            trips = (node.flow.trips,) * isinstance(node.flow, Scan)
            for aval in (body.avals[each.given] for each in body.hand_overs):
                stacks.append(new_value(_stacked(aval, trips)))
                more.append(hand_over(stacks[-1], avals[stacks[-1]]))
        if _halo(strips[-1], at, Recurrent):  # A recipe for this scan would count the wrong trips.
            carried = node.outputs[: len(node.flow.carries)]
            more += [hand_over(value, piece_type(strips, value)) for value in carried]
            hidden[at], bodies = bodies, ()
        elif _halo(strips[-1], at, Cumulative):
            more.append(hand_over(node.outputs[0], piece_type(strips, node.outputs[0], 1), 1))
        ins, outs = (*node.inputs, *more), (*node.outputs, *stacks)
        nodes[at] = dataclasses.replace(node, inputs=ins, outputs=outs, bodies=bodies)
    return StripGraph(
        avals=avals,
        inputs=(*inputs, *edges.values(), *(each.given for each in hand_overs.values())),
        # As constants, formulas are never passed to a checkpoint or a loop.
        constants=dict.fromkeys(axes.formulas) | whole.constants,
        nodes=nodes,
        outputs=(*outputs, *hand_overs),
        cotangents=whole.cotangents,
        context=SliceContext(axes, (), frozenset(range(len(nodes))) - in_loop),
        strips=tuple(strips),
        hand_overs=tuple(hand_overs.values()),
        wanted=wanted,
        edges=edges,
        hidden=hidden,
    )


def _bodies(strips: Sequence[Strip], at: int, node: Node) -> tuple[Graph, ...]:
    """The bodies of a node, within the strips that go through them."""
    found = []
    for index, body in enumerate(node.bodies):
        inner = [
            s._replace(layout=s.layout.bodies[at][index]) for s in strips if at in s.layout.bodies
        ]
        wanted = list(zip(*(strip.layout.results for strip in inner), strict=True))
        found.append(
            within_strips(inner, body.inputs, body.outputs, wanted, is_body=True) if inner else body
        )
    return tuple(found)


def _stacked(aval: Any, trips: tuple[int, ...]) -> Any:
    spec = jax.P(*[None] * len(trips), *aval.sharding.spec)
    return aval.update(shape=(*trips, *aval.shape), sharding=aval.sharding.update(spec=spec))
