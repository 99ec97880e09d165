"""What a span needs and repeats when it runs in several passes over slices."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.feedback import Pass
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.primitives import Fusion, Reads
from jaxckpt._levers.joint_passes import JointLoop, joint_loops, share_derivatives
from jaxckpt._levers.slice_costs import exposed_seconds, extra_slices, per_slice, unsliced_bytes
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.graph_model import GraphModel


class _LoopBytes(NamedTuple):
    """The bytes that one loop needs."""

    shrinking: float  # These shrink with the size of a slice.
    whole: float


class PassCosts:
    def __init__(
        self,
        model: GraphModel,
        start: int,
        end: int,
        mappings: Mapping[int, AxisMapping],
        passes: Sequence[Pass],
        keeps_whole: bool,
    ) -> None:
        self._keeps_whole, self.repeats_whole_matmuls = keeps_whole, False
        self._kept = 0.0
        self._model, self._profile, self._graph = model, model.profile, model.graph
        self._mappings, self._span = mappings, model.nodes(start, end)
        self._working = model.gradient_seconds(start, end)
        self._known: set[int] = set()  # The whole values of the span that some pass has read.
        self._made = {*self._graph.inputs, *self._graph.constants}  # The whole values made so far.
        self._made.update(*(node.outputs for node in self._graph.nodes[: self._span.start]))
        self._repeated, self._per_slice = Estimate(), Estimate()
        # For each node, in how many operands its derivative is taken, over all loops.
        self._derivatives = collections.Counter[int]()
        self._around = 0.0  # The most that the whole nodes before a loop need.
        given = self._made.union(*(each.outputs for each in passes))
        self._needs = list(map(self._add_pass, passes))
        differentiated = {at for each in passes if each.is_differentiated for at in each.nodes}
        if is_joint := share_derivatives(passes):
            loops = joint_loops(self._graph, mappings, passes, self._span)
        else:
            own = (each for each in passes if each.is_differentiated)
            loops = [JointLoop(x.nodes, x.outputs, self._read_by(x.nodes)) for x in own]
        for loop in loops:
            nodes = [at for at in loop.nodes if at in differentiated]
            varied = loop.varied & self._profile.active
            self._add_backward_loop(nodes, loop.outputs, varied)
            if varied and is_joint and not keeps_whole:  # Each makes its whole inputs again.
                self._repeat(self._graph.nodes_for(self._read_by(nodes), given), 1)
        for at, count in self._derivatives.items():
            self._repeat([at], count - len(self._profile.active & {*self._graph.nodes[at].inputs}))
        # The plain program runs each node once too. The last nodes run as they do there.
        self._repeat({at for each in passes for at in each.nodes}, -1)
        for first, second in itertools.pairwise(passes):
            if second.taken_early:
                self._repeat(second.taken_early.nodes, 1)
                self._repeat([*first.nodes, *second.nodes], -1)
        rest = [
            at
            for at in self._span
            if at not in mappings and self._made.isdisjoint(self._graph.nodes[at].outputs)
        ]
        self._kept += self._stored_bytes(self._rerun_nodes(rest))
        self._kept += self._graph.total_size(self._known) + model.spans.crossing[start, end]
        self._fixed = model.widths[start] + model.widths[end] + model.gradient_bytes[start]
        every, costs = self._graph.nodes, self._profile.costs
        self._fixed += max(
            unsliced_bytes(every[at]) if at in mappings else costs[at].scratch_bytes
            for at in self._span
        )

    def estimate(self, size: int, length: int) -> tuple[Estimate, float]:
        """The estimate for slices of `size`, and the part of its time that the loops add."""
        further = extra_slices(size, length)
        most = max(needs.shrinking * size / length + needs.whole for needs in self._needs)
        model, working = self._model, self._working + self._repeated.seconds
        own_seconds = exposed_seconds(self._per_slice.seconds, further, working, model.hardware)
        estimate = self._repeated.plus(
            kept=self._kept,
            peak=self._kept + self._fixed + most,
            seconds=own_seconds,
            flops=further * self._per_slice.flops,
        )
        return estimate, own_seconds

    def _read_by(self, nodes: Sequence[int]) -> set[int]:
        graph = self._graph
        read = {value for at in nodes for value in graph.nodes[at].inputs}
        return read.difference(axes_of(graph).formulas, *(graph.nodes[at].outputs for at in nodes))

    def _largest(self, nodes: Sequence[int], outputs: Sequence[int]) -> int:
        made = {value for at in nodes for value in self._graph.nodes[at].outputs}
        return max((self._graph.sizes[value] for value in made - set(outputs)), default=0)

    def _own_seconds(self, nodes: Sequence[int]) -> float:
        hardware = self._model.hardware
        return sum(per_slice(self._profile, self._mappings, at, hardware).seconds for at in nodes)

    def _add_pass(self, each: Pass) -> _LoopBytes:
        graph, read = self._graph, self._read_by(each.nodes)
        self._known |= {value for value in read if graph.makers.get(value, -1) in self._span}
        # The whole nodes that the pass waits for run again in its checkpoint.
        before = graph.nodes_for(read, self._made)
        self._made.update(each.outputs, *(graph.nodes[at].outputs for at in before))
        again = self._rerun_nodes(before)
        self.repeats_whole_matmuls |= any(self._profile.costs[at].flops for at in before)
        if self._keeps_whole:
            self._kept, again = self._kept + self._stored_bytes(again), []
        around = graph.total_size(each.outputs) + 2 * self._stored_bytes(again)
        self._around = max(self._around, around)
        self._repeat([*each.nodes, *again], 1)
        self._per_slice = self._per_slice.plus(seconds=self._own_seconds(each.nodes) / 3)
        return _LoopBytes(2 * self._largest(each.nodes, each.outputs), around)

    def _add_backward_loop(self, nodes: list[int], outputs: list[int], varied: set[int]) -> None:
        graph, hardware = self._graph, self._model.hardware
        varied = varied & {value for at in nodes for value in graph.nodes[at].inputs}
        reached, differentiated = set(varied), set[int]()
        for at in nodes:
            node = graph.nodes[at]
            results = self._profile.active.intersection(node.outputs)
            if results and (count := len(reached.intersection(node.inputs))):
                self._derivatives[at] += count
                differentiated.add(at)
                reached |= results
        if not differentiated:
            return
        again = self._rerun_nodes(nodes, reached)
        self._repeat(again, 1)
        # Each slice makes a whole term of some cotangents, which the loop sums.
        pairs = (
            zip(graph.nodes[at].inputs, self._mappings[at].inputs, strict=True) for at in nodes
        )
        sliced = {value for each in pairs for value, state in each if state is not None}
        cotangents, summed = graph.total_size(varied), graph.total_size(varied - sliced)
        own = 2 / 3 * self._own_seconds(sorted({*again, *differentiated}))
        self._per_slice = self._per_slice.plus(seconds=own + 3 * summed / hardware.bytes_per_second)
        self._repeated = self._repeated.plus(seconds=3 * cotangents / hardware.bytes_per_second)
        whole = cotangents + 2 * summed + self._around
        if hardware.transposes_for_convolutions:
            convolutions = (
                x for at in nodes if (x := graph.nodes[at]).name == "conv_general_dilated"
            )
            whole += graph.total_size({v for node in convolutions for v in node.inputs} - sliced)
        shrinking = self._stored_bytes(again) + 2 * self._largest(nodes, outputs)
        self._needs.append(_LoopBytes(shrinking, whole))

    def _stored_bytes(self, nodes: Iterable[int]) -> float:
        costs, sizes = self._profile.costs, self._graph.result_sizes
        return sum(
            costs[at].residual_bytes + sizes[at]
            for at in nodes
            if costs[at].fusion >= Fusion.COSTLY
        )

    def _rerun_nodes(self, nodes: Sequence[int], varied: Set[int] | None = None) -> list[int]:
        """The `nodes` that must run again for their derivatives, in all values or the `varied`."""
        needed, found = set[int](), []
        for at in reversed(nodes):
            node, cost = self._graph.nodes[at], self._profile.costs[at]
            counts = varied is None or not varied.isdisjoint(node.outputs)
            if (counts and cost.reruns) or not needed.isdisjoint(node.outputs):
                found.append(at)
                needed.update(node.inputs)
            if counts and varied is not None and node.primitive.cost.reads is Reads.OTHER:
                needed.update(
                    a for a, b in zip(node.inputs, node.inputs[::-1], strict=True) if b in varied
                )
            elif counts:
                needed.update(cost.reads)
        return found

    def _repeat(self, nodes: Iterable[int], times: int) -> None:
        costs = [self._profile.costs[at] for at in nodes]
        self._repeated = self._repeated.plus(
            seconds=times * sum(cost.seconds for cost in costs),
            flops=times * float(sum(cost.flops for cost in costs)),
        )
