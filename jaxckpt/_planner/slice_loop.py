"""One loop over the slices of a region, and how their results are put together."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._dtypes import wide
from jaxckpt._graph.axes import Part, State
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.ir import Graph
from jaxckpt._graph.pieces import merge_extremes
from jaxckpt._graph.regions import Axes, Region
from jaxckpt._graph.sliced import Sliced, Slicing, narrowed
from jaxckpt._graph.window import Window
from jaxckpt._planner.recipe import Segment, Slices

# Runs a span of a graph, with or without barriers, and adds its results to the values.
RunSpan = Callable[[Graph, Segment, dict[int, Any], bool], None]
Body = Callable[[Window, list[Any]], list[Any]]
_LARGEST_STACKED_METRIC = 256


@dataclasses.dataclass
class SliceLoop:
    """The nodes of `region` that run for each slice, as a function from `inputs` to `outputs`."""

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
        self.dims: list[Any] = [self.region.states.get(value) for value in self.inputs]

    def leaves(self, value: int) -> bool:
        """Whether a value is read after the loop."""
        read_later = self.graph.last_use.get(value, -1) >= self.step.stop
        return read_later or value in self._late_reads or value in self.graph.outputs

    def body(self, window: Window, args: list[Any]) -> list[Any]:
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
            for at, (x, dim) in enumerate(zip(args, self.dims, strict=True))
            if dim is None and is_inexact(aval := jax.typeof(x)) and wide(aval.dtype) != aval.dtype
        ]
        widened = {at: widen(args[at]) for at in narrow}
        args = [jax.lax.stop_gradient(x) if at in widened else x for at, x in enumerate(args)]

        def one_slice(window: Window, pieces: list[Any]) -> list[Any]:
            pieces = [_as(x, widened[at]) if at in widened else x for at, x in enumerate(pieces)]
            return self.body(window, pieces)

        def checkpointed(window: Window, pieces: list[Any]) -> list[Any]:
            looped = window.size == self.window.size and self.window.length >= 2 * window.size
            return jax.checkpoint(one_slice, prevent_cse=not looped)(window, pieces)

        types = self.types(self.outputs)
        return self.finished(self.over_slices(checkpointed, args, self.states, types))

    @property
    def states(self) -> list[State]:
        return [self.region.states[value] for value in self.outputs]

    def types(self, values: list[int]) -> list[Any]:
        """The types of values, as far as the loops around this one make them."""
        types = [self.graph.avals[value] for value in values]
        for slicing in self.graph.slicings if isinstance(self.graph, Sliced) else ():
            for at, (value, aval) in enumerate(zip(values, types, strict=True)):
                if isinstance(dim := slicing.region.states.get(value), int):
                    shape = replaced(aval.shape, [dim], [slicing.window.narrow(aval.shape[dim])])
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

    def over_slices(
        self, body: Body, args: list[Any], states: list[State], types: list[Any]
    ) -> list[Any]:
        """What `body` makes of all slices, put together as `states` say."""
        window = self.window
        count, rest = divmod(window.length, window.size)
        sliced = [at for at, dim in enumerate(self.dims) if dim is not None]
        parts = [window.split(args[at], self.dims[at]) for at in sliced]

        def trip(sums: dict[int, Any], window: Window, pieces: list[Any]) -> Any:
            made = dict(enumerate(body(window, replaced(args, sliced, pieces))))
            sums = {
                at: total + jnp.asarray(made.pop(at), total.dtype) for at, total in sums.items()
            }
            return sums, made

        carried = (at for at, state in enumerate(states) if state is Part.SUM)
        sums = {at: _zero(types[at]) for at in carried if not self._is_small_metric(at)}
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
            elif state is Part.COPY:
                made[at] = stack[0]
            else:
                stack = jnp.concatenate([stack, last[at][None]]) if rest else stack
                made[at] = (
                    widen(stack).sum(0) if state is Part.SUM else merge_extremes(stack, state)
                )
        return [made[at] for at in range(len(states))]

    def _is_small_metric(self, position: int) -> bool:
        """Its terms are stacked rather than carried. Under `jax_remat3` a carry that has no
        cotangent is given zeros, and times an infinite derivative those are NaN."""
        if position >= len(self.outputs):
            return False
        value = self.outputs[position]
        aval = self.graph.avals[value]
        unreached = self.graph.cotangents.get(value) == 0
        return unreached and is_inexact(aval) and aval.size <= _LARGEST_STACKED_METRIC

    def finished(self, outputs: list[Any]) -> list[Any]:
        """Sums in their own dtype, and extremes without their counts of ties."""
        finished = []
        for value, state, x in zip(self.outputs, self.states, outputs, strict=True):
            aval = self.graph.avals[value]
            if self._keeps_ties(value):
                finished.append(x)
            elif state in (Part.MAX, Part.MIN) and is_inexact(aval):
                finished.append(x[..., 0].astype(aval.dtype))
            else:
                finished.append(x.astype(aval.dtype) if state is Part.SUM else x)
        return finished


def replaced(items: Sequence[Any], positions: list[int], new: Sequence[Any]) -> list[Any]:
    return list((dict(enumerate(items)) | dict(zip(positions, new, strict=True))).values())


def widen(x: Any) -> jax.Array:
    return jnp.asarray(x, wide(jax.typeof(x).dtype))


def _zero(aval: Any) -> Any:
    dtype = wide(aval.dtype) if is_inexact(aval) else aval.dtype
    return zeros_like_aval(aval.update(dtype=dtype, weak_type=False))


@jax.custom_jvp
def _as(x: jax.Array, widened: jax.Array) -> jax.Array:
    """`x`, with the derivative of its wider copy, which is itself never read and so never made."""
    return x


_as.defjvp(lambda args, tangents: (_as(*args), tangents[1].astype(args[0].dtype)))
