"""A graph as one slice runs it. Nodes and values keep their numbers, and so recipes apply to it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt import _compat
from jaxckpt._axes.bodies import BodyMapping, axes_of
from jaxckpt._axes.combining import only_in_first
from jaxckpt._axes.graph_axes import GraphAxes, most_slices
from jaxckpt._axes.pieces import SlicedAxis, bind_piece
from jaxckpt._axes.regions import SliceRegion
from jaxckpt._axes.window import Window
from jaxckpt._errors import FunctionError
from jaxckpt._graph import custom
from jaxckpt._graph.axis_rules import Partial, SliceState
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.guards import guarded
from jaxckpt._graph.held import held_by
from jaxckpt._graph.interpreter import run_graph, run_with_bodies
from jaxckpt._graph.source import user_line

# The slices to take of a whole value: for each, the state that is wanted and the window.
Takes = Sequence[tuple[SliceState, Window]]


class RunningSlice(NamedTuple):
    """A loop over slices, and the one that is running."""

    region: SliceRegion
    window: Window
    results: tuple[SliceState, ...] = ()  # The outputs' states, if the graph is a body.


class SliceContext(NamedTuple):
    """The loops that a graph runs within. For a whole graph there are none."""

    axes: GraphAxes  # The axes of the whole graph.
    loops: tuple[RunningSlice, ...] = ()  # From the outermost inwards, each along its own axis.
    # The nodes that run elsewhere: before or after one of the loops, or wherever they are read.
    elsewhere: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SlicedGraph(Graph):
    context: SliceContext

    def operands(self, at: int, values: Mapping[int, Any]) -> list[Any]:
        mappings = [loop.region.mappings.get(at) for loop in self.context.loops]
        return [
            self._read(value, values, [each and each.inputs[position] for each in mappings])
            for position, value in enumerate(self.nodes[at].inputs)
        ]

    def results(self, values: Mapping[int, Any]) -> list[Any]:
        return [
            self._read(value, values, [loop.results[position] for loop in self.context.loops])
            for position, value in enumerate(self.outputs)
        ]

    def apply(self, at: int, operands: Sequence[Any]) -> Sequence[Any]:
        if at in self.context.elsewhere:
            return []
        node = self.nodes[at]
        loops = (loop for loop in self.context.loops if at in loop.region.mappings)
        axes = [SlicedAxis(loop.region.mappings[at], loop.window) for loop in loops]
        if not any(axis.mapping.inside for axis in axes):
            whole = self.context.axes.graph
            return guarded(whole, whole.nodes[at], lambda xs: bind_piece(node, xs, axes), operands)
        with node.context(), node.eqn.ctx.manager:
            if not node.bodies:
                return _call_held(node, operands, [a for a in axes if a.mapping.inside])
            return run_with_bodies(node, node.bodies, operands)

    def _read(self, value: int, values: Mapping[int, Any], wanted: Sequence[SliceState]) -> Any:
        """`value` in the `wanted` state for each loop. It is sliced here if it arrives whole."""
        takes = [
            (state, loop.window)
            for state, loop in zip(wanted, self.context.loops, strict=True)
            if state not in (None, Partial.COPY) and loop.region.states.get(value) != state
        ]
        if value in self.context.axes.formulas:
            return formula(self.context.axes, value, takes)
        return _taken(values[value], takes)


def slice_context(graph: Graph) -> SliceContext:
    return graph.context if isinstance(graph, SlicedGraph) else SliceContext(axes_of(graph))


def _taken(x: Any, takes: Takes) -> Any:
    for state, window in takes:
        # A whole value that is read as a term of a sum must count once.
        x = window.take(x, state) if isinstance(state, int) else only_in_first(x, window.start)
    return x


def formula(axes: GraphAxes, value: int, takes: Takes) -> Any:
    """A slice of a value that follows from constants, made without making the whole."""
    graph = axes.graph
    if value in graph.constants:
        return _taken(graph.constants[value], takes)
    node = graph.nodes[graph.makers[value]]
    pushed, afterwards = [], []  # The slices that the node can make itself, and the others.
    for state, window in takes:
        mappings = axes.mappings(node) if isinstance(state, int) else []
        makers = (m for m in mappings if m.outputs == (state,))
        if mapping := next((m for m in makers if window.divides(most_slices(node.eqn, m))), None):
            pushed.append(SlicedAxis(mapping, window))
        else:
            afterwards.append((state, window))
    operands = []
    for position, operand in enumerate(node.inputs):
        wanted = [(axis.mapping.inputs[position], axis.window) for axis in pushed]
        operands.append(formula(axes, operand, [take for take in wanted if take[0] is not None]))
    (result,) = bind_piece(node, operands, pushed) if pushed else node.bind(operands)
    return _taken(result, afterwards)


def within_slice(
    graph: Graph, axes: GraphAxes, loop: RunningSlice, skipped: Sequence[int] = ()
) -> SlicedGraph:
    """`graph`, which may be sliced already, in one more loop and without the `skipped` nodes."""
    nodes, whole, outer = list(graph.nodes), axes.graph, slice_context(graph)
    elsewhere = {*skipped, *(whole.makers[v] for v in axes.formulas if v not in whole.constants)}
    for at in elsewhere:
        nodes[at] = dataclasses.replace(nodes[at], inputs=(), outputs=(), bodies=())
    for at, mapping in loop.region.mappings.items():
        if nodes[at].bodies and mapping.inside:
            pairs = zip(nodes[at].bodies, mapping.inside.bodies, strict=True)
            bodies = tuple(_body_within(body, inside, loop.window) for body, inside in pairs)
            nodes[at] = dataclasses.replace(nodes[at], bodies=bodies)
    return SlicedGraph(
        avals=whole.avals,
        inputs=graph.inputs,
        # As constants, formulas are never passed to a checkpoint or a loop.
        constants=dict.fromkeys(axes.formulas) | whole.constants,
        nodes=nodes,
        outputs=graph.outputs,
        cotangents=whole.cotangents,
        context=SliceContext(axes, (*outer.loops, loop), outer.elsewhere | elsewhere),
    )


def bind_slice(node: Node, operands: Sequence[Any], axis: SlicedAxis) -> Sequence[Any]:
    """One slice of the results of `node`, which must be a node of a whole graph."""
    if not (node.bodies and (inside := axis.mapping.inside)):
        return bind_slices(node, operands, [axis])
    with node.context(), node.eqn.ctx.manager:
        pairs = zip(node.bodies, inside.bodies, strict=True)
        bodies = [_body_within(body, mapping, axis.window) for body, mapping in pairs]
        return run_with_bodies(node, bodies, operands)


def bind_slices(node: Node, operands: Sequence[Any], axes: Sequence[SlicedAxis]) -> Sequence[Any]:
    """One slice of the results of `node` along several axes. The node must have no `bodies`."""
    if not any(axis.mapping.inside for axis in axes):
        return bind_piece(node, operands, axes)
    with node.context(), node.eqn.ctx.manager:
        return _call_held(node, operands, axes)


def _body_within(graph: Graph, body: BodyMapping, window: Window) -> SlicedGraph:
    return within_slice(graph, body.axes, RunningSlice(body.region, window, body.results))


def _call_held(node: Node, operands: Sequence[Any], axes: Sequence[SlicedAxis]) -> Sequence[Any]:
    """Rebuild an operation that has programs but no `bodies`, around slices of those programs."""
    # The windows are an argument, because a rule is traced late and must not close over tracers.
    insides, windows = [axis.mapping.inside for axis in axes], [axis.window for axis in axes]

    def program(index: int) -> Callable[..., list[Any]]:
        """A slice of a program. A custom derivative's function is 0, and its rules follow."""

        def run(windows: list[Window], *args: Any) -> list[Any]:
            graph = None
            for inside, window in zip(insides, windows, strict=True):
                body = inside.deferred() if index and inside.deferred else inside.bodies[index]
                if body is None or not window.divides(body.region.length):
                    raise FunctionError(
                        f"a higher derivative of the custom_jvp at {user_line(node.source)} mixes "
                        "along an axis that the plan slices. Take it of the plain function."
                    )
                graph = _body_within(graph or body.axes.graph, body, window)
            return run_graph(graph, args) if graph else []

        return run

    if (held := held_by(node)) is None:
        return call_custom(node, program, windows, operands)
    programs = [functools.partial(program(at), windows) for at in range(len(held.jaxprs))]
    return held.rebuild(programs, operands)


def call_custom(
    node: Node, program: Callable[[int], Any], windows: list[Any], operands: Sequence[Any]
) -> Sequence[Any]:
    """Rebuild a custom derivative around `program(index)`, which is given `windows` first."""
    varied, results = custom.differentiable(node)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        made = program(1)(*primals, *(tangents[1 + at] for at in varied))
        outputs = made[: len(node.outputs)]
        changes = dict(zip(results, made[len(outputs) :], strict=True))
        none = functools.partial(np.zeros, dtype=jax.dtypes.float0)
        return outputs, [
            changes[i] if i in changes else none(x.shape) for i, x in enumerate(outputs)
        ]

    def forward(windows: list[Window], *args: Any) -> Any:
        made = program(1)(windows, *args)
        return made[: len(node.outputs)], (windows, made[len(node.outputs) :])

    def backward(kept: Any, cotangents: list[Any]) -> Any:
        made = program(2)(kept[0], *kept[1], *(cotangents[at] for at in results))
        by_position = dict(zip(varied, made, strict=True))
        return None, *map(by_position.get, range(len(node.inputs)))

    primal = _compat.named_like(program(0), node.eqn)
    if node.name == "custom_jvp_call":
        function = jax.custom_jvp(primal)
        function.defjvp(jvp)
        return function(windows, *operands)
    reverse_only = jax.custom_vjp(primal)
    reverse_only.defvjp(forward, backward)
    return reverse_only(windows, *operands)
