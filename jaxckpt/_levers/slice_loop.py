"""One loop over the slices of a region, and how their results are put together."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.combining import COMBINING, RunningTotal
from jaxckpt._axes.regions import SliceRegion
from jaxckpt._axes.sliced_graph import RunningSlice, slice_context, within_slice
from jaxckpt._axes.window import Window
from jaxckpt._common.dtypes import in_sum_dtype, is_inexact, is_narrow
from jaxckpt._common.tangents import with_derivative_of
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import Partial, SliceState
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values

# From one slice's window and its pieces of the loop's inputs to its results.
SliceFunction = Callable[[Window, list[Any]], list[Any]]
_LARGEST_STACKED_METRIC = 256  # In elements.


class SliceLoop:
    """The nodes of `region` that run for each slice, as a function from `inputs` to `outputs`.

    The region covers `span`, and `window` is its first slice. `run_span` runs that span of one
    slice's graph, by whatever recipe it has, and adds the results to the values that it is given.
    By default, the `outputs` are all that is read after the loop.
    """

    def __init__(
        self,
        graph: Graph,
        span: range,
        region: SliceRegion,
        window: Window,
        run_span: Callable[[Graph, Values], None],
        outputs: list[int] | None = None,
    ) -> None:
        self.graph, self.span, self.region, self.window = graph, span, region, window
        self._run_span = run_span
        self.axes, self._outer_loops, _ = slice_context(graph)
        self.inputs = self._read_from_outside()
        self.outputs = outputs or region.leaving(graph, region.mappings, span)
        self.input_dims: list[Any] = [region.states.get(value) for value in self.inputs]
        self.output_states = [region.states[value] for value in self.outputs]

    def _read_from_outside(self) -> list[int]:
        nodes = [self.graph.nodes[at] for at in self.region.mappings]
        made = {value for node in nodes for value in node.outputs}
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        return [v for v in read if v not in made and v not in self.axes.formulas]

    def one_slice(self, window: Window, pieces: list[Any]) -> list[Any]:
        skipped = [*self.region.before, *self.region.after]
        graph = within_slice(self.graph, self.axes, RunningSlice(self.region, window), skipped)
        graph = dataclasses.replace(graph, outputs=tuple(self.outputs))
        values = graph.constants | dict(zip(self.inputs, pieces, strict=True))
        self._run_span(graph, values)
        return [values[value] for value in self.outputs]

    def run(self, args: list[Any]) -> list[Any]:
        """Compute the outputs by a loop whose backward pass runs each slice again."""
        # Cotangents are summed over the slices in the dtype of what the loop reads.
        widened = {
            position: in_sum_dtype(x)
            for position, x in enumerate(args)
            if self.input_dims[position] is None and is_narrow(jax.typeof(x))
        }
        args = [jax.lax.stop_gradient(x) if at in widened else x for at, x in enumerate(args)]

        def one_slice(window: Window, pieces: list[Any]) -> list[Any]:
            narrow = [with_derivative_of(pieces[at], copy) for at, copy in widened.items()]
            return self.one_slice(window, replaced(pieces, list(widened), narrow))

        return self.finished(self._recomputing(one_slice, args))

    def _recomputing(self, function: SliceFunction, args: list[Any]) -> list[Any]:
        """Call `over_slices` for the outputs, with each slice in a checkpoint."""

        def checkpointed(window: Window, pieces: list[Any]) -> list[Any]:
            # A loop of several trips keeps a slice apart from its recomputation without a barrier.
            looped = window.size == self.window.size and self.window.length >= 2 * window.size
            return jax.checkpoint(function, prevent_cse=not looped)(window, pieces)

        return self.over_slices(checkpointed, args, self.output_states, self.types(self.outputs))

    def types(self, values: list[int]) -> list[Any]:
        """The types of `values`, as far as the loops around this one have sliced them."""
        types = []
        for value in values:
            aval = self.graph.avals[value]
            for outer in self._outer_loops:
                if isinstance(dim := outer.region.states.get(value), int):
                    shape = replaced(aval.shape, [dim], [outer.window.narrow(aval.shape[dim])])
                    aval = aval.update(shape=tuple(shape))
            part_type = self._outer_part_type(value)
            types.append(part_type(aval) if part_type else aval)
        return types

    def _outer_part_type(self, value: int) -> Callable[[Any], Any] | None:
        """`CombiningRule.part_type`, if a loop around this one has yet to combine `value`."""
        states = (outer.region.states.get(value) for outer in self._outer_loops)
        rules = (COMBINING[state] for state in states if isinstance(state, Partial))
        return next((rule.part_type for rule in rules if rule.part_type), None)

    def over_slices(
        self, function: SliceFunction, args: list[Any], states: list[SliceState], types: list[Any]
    ) -> list[Any]:
        """Run `function` on every slice. Its results, which have these `states` and `types`, are
        joined or merged, but not yet `finished`."""
        window = self.window
        count, rest = divmod(window.length, window.size)
        sliced = [at for at, dim in enumerate(self.input_dims) if dim is not None]
        splits = [window.stack(args[at], self.input_dims[at]) for at in sliced]
        running = self._running_totals(states)

        def trip(totals: dict[int, Any], window: Window, pieces: list[Any]) -> Any:
            made = dict(enumerate(function(window, replaced(args, sliced, pieces))))
            totals = {at: running[at].add(total, made.pop(at)) for at, total in totals.items()}
            return totals, made

        empty = {at: total.empty(types[at]) for at, total in running.items()}
        starts = jnp.arange(count, dtype=jnp.int32) * window.size
        xs = dataclasses.replace(window, start=starts), [stack for stack, _ in splits]
        results, stacks = jax.lax.scan(lambda totals, x: trip(totals, *x), empty, xs)
        last: dict[int, Any] = {}
        if rest:
            remainder = dataclasses.replace(window, start=jnp.int32(count * window.size), size=rest)
            results, last = trip(results, remainder, [left for _, left in splits])
        for at, stack in stacks.items():
            state = states[at]
            if isinstance(state, Partial):
                parts = jnp.concatenate([stack, last[at][None]]) if rest else stack
                results[at] = COMBINING[state].merge(parts)
            elif state is not None:
                results[at] = window.join(stack, last.get(at), state)
        return [results[at] for at in range(len(states))]

    def _running_totals(self, states: list[SliceState]) -> dict[int, RunningTotal]:
        """The running totals that the loop carries, by position. Other results are stacked."""
        rules = {at: COMBINING[s] for at, s in enumerate(states) if isinstance(s, Partial)}
        # Under `jax_remat3` a carry that has no cotangent is given zeros, and times an infinite
        # derivative those are NaN. So small metrics are stacked instead.
        metrics = {at: value for at, value in enumerate(self.outputs) if self._is_metric(value)}
        avals = self.graph.avals
        small = {at for at, v in metrics.items() if avals[v].size <= _LARGEST_STACKED_METRIC}
        constant = {at for at, value in metrics.items() if not self._outer_part_type(value)}
        found = {
            at: rule.running or (rule.running_if_constant if at in constant else None)
            for at, rule in rules.items()
            if at not in small or states[at] is Partial.SHIFTED_SUM
        }
        return {at: total for at, total in found.items() if total}

    def _is_metric(self, value: int) -> bool:
        """Whether `value` is floating point, and no cotangent comes back through it."""
        return self.graph.cotangents.get(value) == 0 and is_inexact(self.graph.avals[value])

    def finished(self, merged: list[Any]) -> list[Any]:
        """Turn the `merged` results of `over_slices` into the outputs, or the first few."""
        return [
            COMBINING[state].finish(x, self.graph.avals[value])
            if isinstance(state, Partial) and not self._outer_part_type(value)
            else x
            for value, state, x in zip(self.outputs, self.output_states, merged, strict=False)
        ]
