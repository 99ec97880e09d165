"""Running the nodes of a `Demand` on one part."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxckpt._axes.combining import neutral, only_in_first
from jaxckpt._axes.sliced_graph import call_custom
from jaxckpt._axes.split import Split
from jaxckpt._common.barriers import value_barrier
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph import custom
from jaxckpt._graph.axis_rules import ATTENTION, AxisMapping, Partial, SliceState
from jaxckpt._graph.control_flow import Scan, ShardMap
from jaxckpt._graph.graph import Node
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._partition import exchange
from jaxckpt._partition.layout import Demand, Inner, Layout, PartProgram, Read, operands_of
from jaxckpt._partition.neighbours import FromOneDevice, WithNeighbours
from jaxckpt._partition.operations import TERM, needs_position, on_part, split_sizes
from jaxckpt._partition.striped import Striped, attend_anew, is_left_unused


def run_program(program: PartProgram, args: Sequence[Any], index: Any = None) -> list[Any]:
    graph = program.demand.layout.graph
    reads = zip(graph.inputs, program.inputs, strict=True)
    run = PartRun(program.demand, dict(zip(reads, args, strict=True)), index)
    return [run.read(*each) for each in zip(graph.outputs, program.results, strict=True)]


class PartRun:
    """The arrays of one part's run. `index` numbers the part, and defaults to the device's."""

    def __init__(self, demand: Demand, given: Mapping[Read, Any], index: Any = None) -> None:
        self._demand, self._layout, self._given_index = demand, demand.layout, index
        self._graph, self._split = demand.layout.graph, demand.layout.split
        self._arrays = collections.defaultdict[int, dict[SliceState, Any]](dict)
        for value, constant in self._graph.constants.items():
            self._arrays[value][None] = constant
        for (value, state), array in given.items():
            self._arrays[value][state] = array
        for at, ways in demand.ways.items():
            node = self._graph.nodes[at]
            for way in ways:
                with node.context(scoped=False):
                    is_linear = way is not None and way is self._layout.linear.get(at)
                    read = self.held if is_linear else self.read
                    operands = [read(*each) for each in operands_of(node, way)]
                    results = self._bind(node, way, operands)
                for place, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
                    state = way and way.outputs[place]
                    self._arrays[value][None if state is Partial.COPY else state] = result

    @functools.cached_property
    def _index(self) -> Any:
        is_known = self._given_index is not None or self._split.axis is None
        return self._given_index if is_known else jax.lax.axis_index(self._split.axis)

    def read(self, value: int, state: SliceState) -> Any:
        array = self.held(value, state)
        return array.astype(self._graph.avals[value].dtype) if state is TERM else array

    def held(self, value: int, state: SliceState) -> Any:
        """`read`, but a term may be in a wider dtype than its value."""
        arrays, aval = self._arrays[value], self._graph.avals[value]
        if state not in arrays and None not in arrays:
            held, part = next(iter(arrays.items()))
            if isinstance(state, int) and self._demand.trades(value, held):
                arrays[state] = exchange.traded(self._split, part, held, state, aval)
            else:
                arrays[None] = _split_of(self._layout, value, held).gather(part, held, aval)
        if state not in arrays and isinstance(state, int):
            arrays[state] = self._split.take(arrays[None], state, self._index)
        elif state not in arrays and value in self._layout.varied:
            # A cotangent of 0 in the other parts would make NaN of an infinite derivative.
            arrays[state] = arrays[None] / self._split.count
        elif state not in arrays:
            arrays[state] = only_in_first(arrays[None], self._index)
        return arrays[state]

    def _bind(self, node: Node, way: AxisMapping | None, operands: list[Any]) -> Sequence[Any]:
        if self._split.is_flexible and is_left_unused(self._graph, node):
            pairs = zip(node.outputs, way.outputs if way else (None, None), strict=True)
            types = (self._split.part_type(self._graph.avals[value], dim) for value, dim in pairs)
            return [jnp.zeros(x.shape, x.dtype) for x in types]
        if way and isinstance(way.inside, Striped):
            return way.inside.bind(node, way, operands, self._index)
        if node.name == ATTENTION and self._split.is_flexible:
            return attend_anew(node, operands)
        if way is None:
            return self._whole(node, operands)
        if isinstance(way.inside, Inner):
            with node.context(), node.eqn.ctx.manager:
                return self._within(node, way.inside, operands)
        if isinstance(way.inside, WithNeighbours | FromOneDevice):
            return way.inside.bind(node, operands, self._index)
        split = self._split.along(max(split_sizes(self._graph, node, way), default=0))
        if way.inside is None and isinstance(total := way.outputs[0], Partial):
            # A scatter's indices stay as they are, since it may promise that they are unique.
            indices = 1 if node.name.startswith("scatter") else None
            operands = [
                split.without_repeats(x, dim, self._index, neutral(total, x.dtype))
                if isinstance(dim, int) and not split.is_even and at != indices
                else x
                for at, (x, dim) in enumerate(zip(operands, way.inputs, strict=True))
            ]
            # The count of an extreme's ties must read the same numbers: see `_graph/guards.py`.
            if total is not TERM and node.outputs[0] in self._layout.varied:
                operands = [value_barrier(operands[0])]
        window = split.window(self._index if needs_position(node, way) else 0)
        return on_part(self._graph, node, way, operands, window)

    def _whole(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if (axis := self._split.axis) is None:
            return node.bind(operands)
        if exchange.calls_the_host(node):
            return exchange.on_first_device(node, operands, axis)
        if self._layout.needs_whole_cotangent(node):
            return exchange.with_whole_cotangents(node.bind, operands, axis)
        return node.bind(operands)

    def _within(self, node: Node, inner: Inner, operands: list[Any]) -> Sequence[Any]:
        flow, programs = node.flow, inner.programs
        # Within a `shard_map` over other axes, JAX cannot ask for the index on this one.
        index = self._index if isinstance(flow, ShardMap) else self._given_index
        if isinstance(flow, Scan) and not programs:
            consts, carry, xs = flow.split(operands)
            (body,), trips = node.bodies, self._split.narrow(flow.trips)
            made = flow.scan(
                lambda carry, x: run_graph(body, [*consts, *carry, *x], body.bind), carry, xs, trips
            )
            return [*made[0], *made[1]]
        if node.name in custom.CUSTOM_DERIVATIVES and len(programs) > 1:
            # The index is an argument, because a rule is traced late and must close over nothing.
            given = [index] if inner.needs_position and index is not None else []
            return call_custom(node, functools.partial(_rule, programs), given, operands)
        bodies = [
            lambda *args, program=program: run_program(program, args, index) for program in programs
        ]
        return flow.rebuild(bodies, operands) if node.bodies else bodies[0](*operands)


def _split_of(layout: Layout, value: int, state: SliceState) -> Split:
    is_part = isinstance(state, int)
    return layout.split.along(layout.graph.avals[value].shape[state]) if is_part else layout.split


def _rule(programs: Sequence[PartProgram], which: int) -> Callable[..., list[Any]]:
    """Program `which` of a custom derivative. Number 2 is the backward rule of a `custom_vjp`."""
    program, layout = programs[which], programs[which].demand.layout
    splits = [
        _split_of(layout, *x) for x in zip(layout.graph.outputs, program.results, strict=True)
    ]

    def run(given: list[Any], *args: Any) -> list[Any]:
        results = run_program(program, args, *given)
        if which < 2 or all(split.is_even for split in splits):
            return results
        index = given[0] if given else jax.lax.axis_index(cast(str, layout.split.axis))
        return [
            split.without_repeats(x, dim, index, 0) if isinstance(dim, int) and is_inexact(x) else x
            for x, dim, split in zip(results, program.results, splits, strict=True)
        ]

    return run
