"""Running a region as a loop over slices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._dtypes import wide
from jaxckpt._graph.axes import Part, State
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.ir import Graph, Node
from jaxckpt._graph.pieces import merge_extremes
from jaxckpt._graph.primitives import communicates
from jaxckpt._graph.regions import Axes, Region, Seed, is_repeatable, overlap
from jaxckpt._graph.sliced import Sliced, Slicing, narrowed
from jaxckpt._graph.window import Window
from jaxckpt._planner.ordering import fenced, gradients_together
from jaxckpt._planner.recipe import Segment, Slices
from jaxckpt._shardings import explicit_devices

# Runs a span of a graph, with or without barriers, and adds its results to the values.
RunSpan = Callable[[Graph, Segment, dict[int, Any], bool], None]
Body = Callable[[Window, list[Any]], list[Any]]
_WIDE_RANGE = frozenset(np.dtype(kind) for kind in (jnp.bfloat16, "float32", "float64"))


def run_slices(graph: Graph, step: Slices, values: dict[int, Any], run_span: RunSpan) -> bool:
    """Run the span of `step` and add its results to `values`, or return False if it cannot be
    sliced. A recipe may have been made for a graph that only looks like this one, so the axis is
    always found and checked anew."""
    axes = graph.axes if isinstance(graph, Sliced) else Axes.of(graph)
    members = [at for at in range(step.start, step.stop) if graph.nodes[at].outputs]
    region = axes.region(axes.thread(Seed(*step.axis))[0], members)
    if region is None or (window := _window(graph, region, step)) is None:
        return False
    loop = _Loop(graph, axes, region, window, step, run_span)
    if loop.goes_early():
        graph.run_nodes(region.before, values)
        values.update(zip(loop.outputs, loop.early([values[v] for v in loop.inputs]), strict=True))
    else:
        made = dict.fromkeys(value for at in region.before for value in graph.nodes[at].outputs)
        read = [*(v for at in region.before for v in graph.nodes[at].inputs), *loop.inputs]
        inputs = [v for v in dict.fromkeys(read) if v not in made and v not in axes.formulas]
        kept = [value for value in made if loop.leaves(value) and value not in graph.constants]

        def whole(*args: Any) -> list[Any]:
            local = values | dict(zip(inputs, args, strict=True))
            graph.run_nodes(region.before, local)
            return [*(local[v] for v in kept), *loop.late([local[v] for v in loop.inputs])]

        # This one keeps the region's inputs alone: not their slices, nor what is made before.
        args, results = [values[value] for value in inputs], [*kept, *loop.outputs]
        args = gradients_together(args) if step.ordered else args
        run = functools.partial(jax.checkpoint(whole), *args)
        made_here = fenced(run, loop.types(results)) if step.fenced else run()
        values.update(zip(results, made_here, strict=True))
    graph.run_nodes(region.after, values)
    return True


def _window(graph: Graph, region: Region, step: Slices) -> Window | None:
    """The first slice, or None if the region cannot be sliced here. On an axis of another length,
    as a smaller microbatch has, it is no larger than the one that was planned."""
    outer = graph.slicings if isinstance(graph, Sliced) else ()
    if any(overlap(slicing.region, region) for slicing in outer):
        return None
    length = region.length if region.length % step.length else step.length
    blocks = math.gcd(length, math.lcm(step.blocks, explicit_devices(graph.avals)))
    size = max(min(step.size, length) // blocks, 1)
    return Window(0, size, length // blocks, blocks) if length else None


def may_go_early(graph: Graph, node: Node) -> bool:
    """Whether a node's derivative can be taken before the cotangent is known, and scaled after.
    In float16 it cannot, since the cotangent is what keeps it from vanishing, nor where it reads
    other devices' cotangents."""
    avals = [graph.avals[value] for value in (*node.inputs, *node.outputs)]
    avals += [aval for body in node.bodies for inner in body.walk() for aval in inner.avals]
    floats = {aval.dtype for aval in avals if is_inexact(aval)}
    return floats <= _WIDE_RANGE and is_repeatable(node.eqn) and not communicates(node.eqn)


@dataclasses.dataclass
class _Loop:
    graph: Graph
    axes: Axes
    region: Region
    window: Window
    step: Slices
    run_span: RunSpan

    def __post_init__(self) -> None:
        nodes = [self.graph.nodes[at] for at in self.region.ways]
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        self.inputs = [v for v in read if v not in made and v not in self.axes.formulas]
        self._late_reads = {v for at in self.region.after for v in self.graph.nodes[at].inputs}
        self.outputs = list(filter(self.leaves, made))
        self._dims: list[Any] = [self.region.states.get(value) for value in self.inputs]

    def leaves(self, value: int) -> bool:
        """Whether a value is read after the loop."""
        read_later = self.graph.last_use.get(value, -1) >= self.step.stop
        return read_later or value in self._late_reads or value in self.graph.outputs

    def goes_early(self) -> bool:
        result, whole = self.step.early, self.axes.graph
        if result is None or result not in self.outputs or whole.avals[result].shape:
            return False
        allowed = (may_go_early(whole, whole.nodes[at]) for at in self.region.ways)
        return (
            self.region.states[result] is Part.SUM
            and not isinstance(self.graph, Sliced)
            and all(allowed)
        )

    def _body(self, window: Window, args: list[Any]) -> list[Any]:
        skipped = [*self.region.before, *self.region.after]
        graph = narrowed(self.graph, self.axes, Slicing(self.region, window), skipped)
        graph = dataclasses.replace(graph, outputs=tuple(self.outputs))
        local = graph.constants | dict(zip(self.inputs, args, strict=True))
        span = Segment(self.step.start, self.step.stop, (), self.step.inner)
        self.run_span(graph, span, local, True)
        return [local[value] for value in self.outputs]

    def late(self, args: list[Any]) -> list[Any]:
        """The results, by a loop whose backward pass runs each slice again."""
        # Cotangents are summed over the slices in the dtype of what the loop reads.
        narrow = [
            at
            for at, (x, dim) in enumerate(zip(args, self._dims, strict=True))
            if dim is None and is_inexact(aval := jax.typeof(x)) and wide(aval.dtype) != aval.dtype
        ]
        widened = {at: _widened(args[at]) for at in narrow}
        args = [jax.lax.stop_gradient(x) if at in widened else x for at, x in enumerate(args)]

        def body(window: Window, pieces: list[Any]) -> list[Any]:
            pieces = [_as(x, widened[at]) if at in widened else x for at, x in enumerate(pieces)]
            return self._body(window, pieces)

        def checkpointed(window: Window, pieces: list[Any]) -> list[Any]:
            looped = window.size == self.window.size and self.window.length >= 2 * window.size
            return jax.checkpoint(body, prevent_cse=not looped)(window, pieces)

        types = self.types(self.outputs)
        return self._finished(self._over_slices(checkpointed, args, self._states, types))

    def early(self, args: list[Any]) -> list[Any]:
        """The results, by a loop that takes each slice's gradient as it goes."""
        scalar = self.outputs.index(self.step.early or 0)

        @jax.custom_jvp
        def results(*args: Any) -> list[Any]:
            return self.late(list(args))

        def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            varied = [at for at, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            loop = functools.partial(self._with_gradients, varied=varied, scalar=scalar)
            outputs, gradients = _sealed(loop)(list(args))
            changes = self._other_tangents(args, tangents, varied, outputs, scalar)
            terms = (
                jnp.sum(_widened(g) * _widened(tangents[at])).astype(outputs[scalar].dtype)
                for at, g in zip(varied, gradients, strict=True)
            )
            changes[scalar] = sum(terms, start=jnp.zeros_like(outputs[scalar]))
            return outputs, changes

        results.defjvp(jvp, symbolic_zeros=True)
        return results(*args)

    def _with_gradients(
        self, args: list[Any], varied: list[int], scalar: int
    ) -> tuple[list[Any], list[Any]]:
        def body(window: Window, pieces: list[Any]) -> list[Any]:
            def value(chosen: list[Any]) -> Any:
                outputs = self._body(window, _replaced(pieces, varied, chosen))
                return outputs[scalar], outputs

            gradients, outputs = jax.grad(value, has_aux=True)([pieces[at] for at in varied])
            return [*outputs, *gradients]

        states = [Part.SUM if self._dims[at] is None else self._dims[at] for at in varied]
        types = self.types(self.outputs) + [jax.typeof(args[at]).to_ct_aval() for at in varied]
        made = self._over_slices(body, args, [*self._states, *states], types)
        count = len(self.outputs)
        rounded = [g.astype(t.dtype) for g, t in zip(made[count:], types[count:], strict=True)]
        # The wider sums are freed here, rather than whenever their readers come to run.
        if any(g.dtype != total.dtype for g, total in zip(rounded, made[count:], strict=True)):
            rounded = jax.lax.optimization_barrier(rounded)
        return self._finished(made[:count]), rounded

    def _other_tangents(
        self,
        args: Sequence[Any],
        tangents: Sequence[Any],
        varied: list[int],
        outputs: list[Any],
        scalar: int,
    ) -> list[Any]:
        """Of results such as metrics. They are right if asked for, and dropped as dead code."""
        reached = {self.inputs[at] for at in varied}
        for node in (self.graph.nodes[at] for at in self.region.ways):
            if node.name != "stop_gradient" and not reached.isdisjoint(node.inputs):
                reached.update(v for v in node.outputs if is_inexact(self.graph.avals[v]))
        if not reached.intersection(self.outputs) - {self.outputs[scalar]}:
            return [
                jnp.zeros_like(x) if is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0)
                for x in outputs
            ]
        chosen, changes = ([side[at] for at in varied] for side in (args, tangents))
        return jax.jvp(lambda x: self.late(_replaced(args, varied, x)), [chosen], [changes])[1]

    @property
    def _states(self) -> list[State]:
        return [self.region.states[value] for value in self.outputs]

    def types(self, values: list[int]) -> list[Any]:
        """The types of values, as far as the loops around this one make them."""
        types = [self.graph.avals[value] for value in values]
        for slicing in self.graph.slicings if isinstance(self.graph, Sliced) else ():
            for at, (value, aval) in enumerate(zip(values, types, strict=True)):
                if isinstance(dim := slicing.region.states.get(value), int):
                    shape = _replaced(aval.shape, [dim], [slicing.window.narrow(aval.shape[dim])])
                    types[at] = aval.update(shape=tuple(shape))
        return [
            jax.typeof(jnp.stack([_zero(aval)] * 2, -1)) if self._keeps_ties(value) else aval
            for value, aval in zip(values, types, strict=True)
        ]

    def _keeps_ties(self, value: int) -> bool:
        """Whether a value is a candidate for an extreme in a loop around this one."""
        outer = self.graph.slicings if isinstance(self.graph, Sliced) else ()
        closed = any(slicing.region.states.get(value) in (Part.MAX, Part.MIN) for slicing in outer)
        return closed and is_inexact(self.graph.avals[value])

    def _over_slices(
        self, body: Body, args: list[Any], states: list[State], types: list[Any]
    ) -> list[Any]:
        """What `body` makes of all slices, put together as `states` say."""
        window = self.window
        count, rest = divmod(window.length, window.size)
        sliced = [at for at, dim in enumerate(self._dims) if dim is not None]
        parts = [window.split(args[at], self._dims[at]) for at in sliced]

        def trip(sums: dict[int, Any], window: Window, pieces: list[Any]) -> Any:
            made = dict(enumerate(body(window, _replaced(args, sliced, pieces))))
            sums = {
                at: total + jnp.asarray(made.pop(at), total.dtype) for at, total in sums.items()
            }
            return sums, made

        sums = {at: _zero(types[at]) for at, state in enumerate(states) if state is Part.SUM}
        starts = dataclasses.replace(window, start=jnp.arange(count, dtype=jnp.int32) * window.size)
        xs = starts, [stack for stack, _ in parts]
        made, stacks = jax.lax.scan(lambda sums, x: trip(sums, *x), sums, xs)
        last: dict[int, Any] = {}
        if rest:
            remainder = dataclasses.replace(window, start=jnp.int32(count * window.size), size=rest)
            made, last = trip(made, remainder, [left for _, left in parts])
        for at, stack in stacks.items():
            if isinstance(state := states[at], int):
                made[at] = window.join(stack, last.get(at), state)
            elif state in (Part.MAX, Part.MIN):
                stack = jnp.concatenate([stack, last[at][None]]) if rest else stack
                made[at] = merge_extremes(stack, state)
            else:
                made[at] = stack[0]
        return [made[at] for at in range(len(states))]

    def _finished(self, outputs: list[Any]) -> list[Any]:
        """Sums in their own dtype, and extremes without their counts of ties."""
        finished = []
        for value, state, x in zip(self.outputs, self._states, outputs, strict=True):
            aval = self.graph.avals[value]
            if self._keeps_ties(value):
                finished.append(x)
            elif state in (Part.MAX, Part.MIN) and is_inexact(aval):
                finished.append(x[..., 0].astype(aval.dtype))
            else:
                finished.append(x.astype(aval.dtype) if state is Part.SUM else x)
        return finished


def _sealed(fun: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`fun`, hidden from JAX's partial evaluation, which would inline the checkpoints within it."""
    sealed = jax.custom_jvp(fun)
    sealed.defjvp(functools.partial(jax.jvp, fun))
    return sealed


def _replaced(items: Sequence[Any], positions: list[int], new: Sequence[Any]) -> list[Any]:
    return list((dict(enumerate(items)) | dict(zip(positions, new, strict=True))).values())


def _widened(x: Any) -> jax.Array:
    return jnp.asarray(x, wide(jax.typeof(x).dtype))


def _zero(aval: Any) -> Any:
    dtype = wide(aval.dtype) if is_inexact(aval) else aval.dtype
    return zeros_like_aval(aval.update(dtype=dtype, weak_type=False))


@jax.custom_jvp
def _as(x: jax.Array, widened: jax.Array) -> jax.Array:
    """`x`, with the derivative of its wider copy, which is itself never read and so never made."""
    return x


_as.defjvp(lambda args, tangents: (_as(*args), tangents[1].astype(args[0].dtype)))
