"""One loop over strips, and how their results are put together.

Each trip adds the rows that it owns to the loop's results, which it carries. So nothing is stacked
but what trips hand on, and the backward pass reads each result's cotangent where it lies.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.combining import add_term, zeros_for_sum
from jaxckpt._axes.halos.strip import Strip, add_block
from jaxckpt._axes.halos.strip_graph import StripGraph, piece_of, within_strips
from jaxckpt._axes.halos.trip_rows import Layout
from jaxckpt._axes.regions import SliceRegion
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.varying import zeros_of
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.halos import Edge, is_between
from jaxckpt._graph.interpreter import Values, first_values
from jaxckpt._levers.slice_loop import SliceLoop


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Trip:
    indices: tuple[Any, ...]  # Along each axis, counted from the first trip of its run.
    runs: tuple[range, ...] = dataclasses.field(metadata={"static": True})
    repeats: bool = dataclasses.field(metadata={"static": True})  # Whether others share its code.


class _Part(NamedTuple):
    """Which part of a whole array a trip returns: of an output, or of an input's gradient."""

    value: int
    is_gradient: bool = False


class StripLoop(SliceLoop):
    """A `SliceLoop` along the axes of several `layouts`. Only the last may run in order. In that
    case the backward pass keeps the state of only every `nest`th trip, and makes the other states
    again."""

    def __init__(
        self,
        graph: Graph,
        span: range,
        region: SliceRegion,
        layouts: Sequence[Layout],
        nest: int,
        run_span: Callable[[Graph, Values], None],
    ) -> None:
        self.graph, self.span, self.region, self.axes = graph, span, region, axes_of(graph)
        self.layouts, self._nest, self._run_span, self._outer_loops = layouts, nest, run_span, ()
        edges = {
            at for x in layouts for at, m in x.region.mappings.items() if isinstance(m.halo, Edge)
        }
        self.edges = [graph.nodes[at].outputs[0] for at in sorted(edges)]
        self.given = self._read_from_outside()
        self.inputs = [*self.given, *self.edges]
        self.outputs = region.leaving(graph, region.mappings, span)
        cut = (value if value in layouts[0].made else None for value in self.given)
        self.input_dims = [
            *(None if v is None else _Part(v, True) for v in cut),
            *[None] * len(edges),
        ]
        self.output_states = list[Any](map(_Part, self.outputs))

    def one_slice(self, window: Any, pieces: list[Any]) -> list[Any]:
        graph = self._graph_of(window)
        values = first_values(graph, pieces)
        self._run_span(graph, values)
        return graph.results(values)

    def _recomputing(self, function: Callable[..., list[Any]], args: list[Any]) -> list[Any]:
        # The checkpoint includes cutting the pieces, which the loop would otherwise stack.
        types = self.types(self.outputs)
        return self.over_slices(function, args, self.output_states, types, again=True)

    def _strips(self, trip: _Trip) -> list[Strip]:
        return list(map(Strip, self.layouts, trip.runs, trip.indices))

    def _graph_of(self, trip: _Trip) -> StripGraph:
        strips = self._strips(trip)
        wanted: Any = [
            [(x.region.states[v], x.kept[v]) if v in x.kept else None for x in self.layouts]
            for v in self.outputs
        ]
        return within_strips(strips, self.given, self.outputs, wanted)

    def over_slices(
        self,
        function: Callable[..., list[Any]],
        args: list[Any],
        states: list[Any],
        types: list[Any],
        again: bool = False,
    ) -> list[Any]:
        *others, last = self.layouts
        apart = others if last.order else self.layouts  # The axes whose trips are independent.
        runs = tuple(range(len(layout.division.bounds)) for layout in apart)
        count = math.prod(map(len, runs))

        def on_pieces(where: _Trip, args: list[Any], handed: list[Any]) -> list[Any]:
            strips, parts = self._strips(where), dict(enumerate(self.input_dims))
            pieces = [
                piece_of(strips, parts[at].value, x) if parts.get(at) else x
                for at, x in enumerate(args)
            ]
            return function(where, [*pieces, *handed])

        def trip(where: _Trip, totals: list[Any], handed: list[Any]) -> tuple[list[Any], list[Any]]:
            run = jax.checkpoint(on_pieces, prevent_cse=not where.repeats) if again else on_pieces
            made, strips = run(where, args, handed), self._strips(where)
            parts = zip(totals, made, states, strict=False)
            return [_added(strips, *each) for each in parts], made[len(totals) :]

        def along_last(indices: tuple[Any, ...], totals: list[Any]) -> list[Any]:
            graph = self._graph_of(_Trip((*indices, 0), (*runs, last.runs[0]), False))
            carry = totals, [zeros_of(graph.avals[each.given]) for each in graph.hand_overs]
            for run in last.runs:

                def one(carry: Any, index: Any, repeats: bool, run: range = run) -> Any:
                    return trip(_Trip((*indices, index), (*runs, run), repeats), *carry)

                carry = _in_nests(one, carry, len(run), self._nest)
            return carry[0]

        def independent(totals: list[Any], index: Any) -> tuple[list[Any], None]:
            indices = _unravelled(index, [len(run) for run in runs])
            if last.order:
                return along_last(indices, totals), None
            return trip(_Trip(indices, runs, count > 1), totals, [])[0], None

        empty = [self._empty(state, aval) for state, aval in zip(states, types, strict=True)]
        if not apart:
            return along_last((), empty)
        return jax.lax.scan(independent, empty, jnp.arange(count, dtype=jnp.int32))[0]

    def _empty(self, state: Any, aval: Any) -> Any:
        parts = (x.region.states.get(state.value) for x in self.layouts)
        if state is Partial.SUM or Partial.SUM in parts:
            return zeros_for_sum(aval)
        # Adding any number to -0.0 gives that very number, 0.0 included.
        return -zeros_of(aval) if is_inexact(aval) else zeros_of(aval)

    def finished(self, merged: list[Any]) -> list[Any]:
        types = self.types(self.outputs)
        return [
            x if x.dtype == t.dtype else x.astype(t.dtype)
            for x, t in zip(merged, types, strict=False)
        ]


def _unravelled(index: Any, counts: Sequence[int]) -> tuple[Any, ...]:
    strides = (math.prod(counts[at + 1 :]) for at in range(len(counts)))
    pairs = zip(strides, counts, strict=True)
    return tuple(jax.lax.rem(jax.lax.div(index, np.int32(a)), np.int32(b)) for a, b in pairs)


def _in_nests(trip: Callable[[Any, Any, bool], Any], carry: Any, count: int, nest: int) -> Any:
    """Run `count` trips, with a checkpoint around each group of `nest`. Any rest runs flat."""

    def loop(carry: Any, first: Any, length: int) -> Any:
        indices = first + jnp.arange(length, dtype=jnp.int32)
        return jax.lax.scan(lambda c, i: (trip(c, i, length > 1), None), carry, indices)[0]

    done = count // nest * nest if 1 < nest <= count // 2 else 0
    if done:
        chunk = jax.checkpoint(lambda c, first: (loop(c, first, nest), None), prevent_cse=False)
        carry, _ = jax.lax.scan(chunk, carry, jnp.arange(0, done, nest, dtype=jnp.int32))
    return loop(carry, done, count - done) if done < count else carry


def _added(strips: Sequence[Strip], total: Any, part: Any, state: Any) -> Any:
    """`total`, with the running trip's `part` of it."""
    if state is Partial.SUM:
        return add_term(total, part)
    part, (value, is_gradient) = jnp.asarray(part), state
    starts, masks = {}, []
    for strip in strips:
        layout, own = strip.layout, strip.layout.region.states.get(value)
        if isinstance(own, int):
            rows = layout.made[value] if is_gradient else layout.kept[value]
            starts[own] = strip.start(rows)
            owned = strip.of(layout.division.owned(layout.graph, value, own))
            if not is_gradient and (mask := is_between(strip, strip.of(rows), *owned)) is not None:
                masks.append(jnp.expand_dims(mask, [at for at in range(part.ndim) if at != own]))
        elif own is not Partial.SUM:  # The last trip has the final state, and a copy of all else.
            masks.append(strip.is_trip(len(layout.division.bounds) - 1))
    return add_block(
        total, part, starts, functools.reduce(jnp.logical_and, masks) if masks else True
    )
