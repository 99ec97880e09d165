"""A graph as one slice runs it. Nodes and values keep their numbers, and so recipes apply to it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import FunctionError
from jaxckpt._graph import custom
from jaxckpt._graph.axes import Part, State, way_length
from jaxckpt._graph.calls import Passage
from jaxckpt._graph.in_place import without_overlap
from jaxckpt._graph.ir import Graph, Node
from jaxckpt._graph.pieces import Cut, bind_piece
from jaxckpt._graph.rebuild import rebind
from jaxckpt._graph.regions import Axes, Region
from jaxckpt._graph.source import user_line
from jaxckpt._graph.window import Window


class Slicing(NamedTuple):
    region: Region
    window: Window
    results: tuple[State, ...] = ()  # Of the graph's outputs, if it is an operation's own program.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Sliced(Graph):
    axes: Axes  # Of the whole graph.
    slicings: tuple[Slicing, ...]  # From the outermost loop inwards, each along its own axis.

    def cuts(self, at: int) -> list[Cut]:
        return [Cut(s.region.ways[at], s.window) for s in self.slicings if at in s.region.ways]

    def operands(self, at: int, values: Mapping[int, Any]) -> list[Any]:
        ways = [slicing.region.ways.get(at) for slicing in self.slicings]
        return [
            self._read(value, values, [way and way.inputs[position] for way in ways])
            for position, value in enumerate(self.nodes[at].inputs)
        ]

    def results(self, values: Mapping[int, Any]) -> list[Any]:
        return [
            self._read(value, values, [slicing.results[at] for slicing in self.slicings])
            for at, value in enumerate(self.outputs)
        ]

    def apply(self, at: int, operands: Sequence[Any]) -> Sequence[Any]:
        node, cuts = self.nodes[at], self.cuts(at)
        if node is not self.axes.graph.nodes[at] and not node.outputs:  # It runs elsewhere.
            return []
        if not any(way.inside for way, _ in cuts):
            return without_overlap(node.name, lambda xs: bind_piece(node, xs, cuts), operands)
        with node.context(), node.eqn.ctx.manager:
            if node.bodies:
                return rebind(node, [body.run for body in node.bodies], operands)
            return _call_custom(node, operands, [cut for cut in cuts if cut.way.inside])

    def _read(self, value: int, values: Mapping[int, Any], wanted: Sequence[State]) -> Any:
        """A value in the `wanted` state for each slicing, if it is whole there."""
        missing = [
            (state, slicing.window)
            for state, slicing in zip(wanted, self.slicings, strict=True)
            if state not in (None, Part.COPY) and slicing.region.states.get(value) != state
        ]
        if value in self.axes.formulas:
            return formula(self.axes, value, missing)
        return _taken(values[value], missing)


def _taken(x: Any, windows: Sequence[tuple[State, Window]]) -> Any:
    for state, window in windows:
        if isinstance(state, int):
            x = window.take(x, state)
        else:  # As a term of a sum, it must count once.
            x = jnp.where(window.start == 0, x, jnp.zeros_like(x))
    return x


def formula(axes: Axes, value: int, windows: Sequence[tuple[State, Window]]) -> Any:
    """A slice of a value that follows from constants, made without making the whole."""
    if value in axes.graph.constants:
        return _taken(axes.graph.constants[value], windows)
    node, cuts, rest = axes.graph.nodes[axes.makers[value]], [], []
    for state, window in windows:
        ways = (w for w in axes.ways(node) if isinstance(state, int) and w.outputs == (state,))
        if way := next((way for way in ways if window.divides(way_length(node.eqn, way))), None):
            cuts.append(Cut(way, window))
        else:
            rest.append((state, window))
    operands = [
        formula(axes, operand, [(w.inputs[at], to) for w, to in cuts if w.inputs[at] is not None])
        for at, operand in enumerate(node.inputs)
    ]
    return _taken(bind_piece(node, operands, cuts)[0] if cuts else node.bind(operands)[0], rest)


def narrowed(graph: Graph, axes: Axes, slicing: Slicing, skipped: Sequence[int] = ()) -> Sliced:
    """`graph`, which may be sliced already, in one more slicing and without the `skipped` nodes."""
    nodes, whole = list(graph.nodes), axes.graph
    for at in (*skipped, *(axes.makers[v] for v in axes.formulas if v not in whole.constants)):
        nodes[at] = dataclasses.replace(nodes[at], inputs=(), outputs=(), bodies=())
    for at, way in slicing.region.ways.items():
        if nodes[at].bodies and way.inside:
            pairs = zip(nodes[at].bodies, way.inside.passages, strict=True)
            bodies = tuple(_enter(body, passage, slicing.window) for body, passage in pairs)
            nodes[at] = dataclasses.replace(nodes[at], bodies=bodies)
    # As constants, formulas are never passed to a checkpoint or a loop.
    constants = dict.fromkeys(axes.formulas) | whole.constants
    slicings = (*(graph.slicings if isinstance(graph, Sliced) else ()), slicing)
    return Sliced(
        whole.avals,
        graph.inputs,
        constants,
        nodes,
        graph.outputs,
        cotangents=whole.cotangents,
        axes=axes,
        slicings=slicings,
    )


def _enter(graph: Graph, passage: Passage, window: Window) -> Sliced:
    return narrowed(graph, passage.axes, Slicing(passage.region, window, passage.results))


def _call_custom(node: Node, operands: Sequence[Any], cuts: Sequence[Cut]) -> Sequence[Any]:
    """The custom derivative again, around its function and rules in slices."""
    varied, results = custom.differentiable(node)
    # The windows are an argument, because a rule is traced late and must not close over tracers.
    insides, windows = [way.inside for way, _ in cuts], [window for _, window in cuts]

    def program(index: int) -> Callable[..., list[Any]]:
        def run(windows: list[Window], *args: Any) -> list[Any]:
            graph = None
            for inside, window in zip(insides, windows, strict=True):
                passage = inside.deferred() if index and inside.deferred else inside.passages[index]
                if passage is None or not window.divides(passage.region.length):
                    raise FunctionError(
                        f"a higher derivative of the custom_jvp at {user_line(node.source)} mixes "
                        "along an axis that the plan slices. Take it of the plain function."
                    )
                graph = _enter(graph or passage.axes.graph, passage, window)
            return graph.run(*args) if graph else []

        return run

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

    if node.name == "custom_jvp_call":
        function = jax.custom_jvp(program(0))
        function.defjvp(jvp)
        return function(windows, *operands)
    reverse_only = jax.custom_vjp(program(0))
    reverse_only.defvjp(forward, backward)
    return reverse_only(windows, *operands)
