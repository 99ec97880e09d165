"""The memory model: what each span between two cuts keeps, needs at its peak, and costs.

`docs/planner.md` derives the formula. `tests/memory_oracle.py` is the same model for one span at a
time, in plain Python, and is the easier one to read first.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._graph.graph import Graph
from jaxckpt._graph.picks import picks_from_rows
from jaxckpt._graph.primitives import Fusion
from jaxckpt._search.model.costs import Cost, Profile
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._targets.hardware import Hardware

SECONDS_PER_SEGMENT = 1e-6  # A barrier is not free, so of equal recipes the simpler one wins.
# The largest share of temporaries in a borrowed buffer. From `benchmarks.ranking` for an H100.
_MOST_BORROWED = 0.22


class Spans(NamedTuple):
    """The estimates of all spans, as arrays whose first two indices are the start and end cut."""

    checkpointed: Estimate  # With a third index, for the set of values that is saved.
    plain: Estimate
    crossing: np.ndarray  # The bytes made in the span and read after it.


def _narrow_logits(graph: Graph) -> set[tuple[int, ...]]:
    """The shapes of 16-bit logits. A GPU makes their cotangent in their own place, and never stores
    a wider one."""
    picked = {
        graph.avals[node.inputs[0]].shape for node in graph.nodes if picks_from_rows(node.eqn)
    }
    products = (graph.avals[node.outputs[0]] for node in graph.nodes if node.name == "dot_general")
    return picked & {x.shape for x in products if x.dtype.itemsize == 2}


def backward_bytes(profile: Profile, hardware: Hardware, holds_gradients: bool) -> np.ndarray:
    """For each node, the cotangents and scratch that are alive while its derivative runs. A value
    that is alive at some point of the forward pass has a cotangent there in the backward pass."""
    graph = profile.graph
    live = graph.live_bytes()
    total = np.zeros(len(graph.nodes))
    logits = _narrow_logits(graph) if hardware.fuses_softmaxes else set()
    for at, (node, cost) in enumerate(zip(graph.nodes, profile.costs, strict=True)):
        if cost.fusion is Fusion.HEAVY:
            made = graph.total_size(node.outputs)
            # Data that the node reads has no cotangent, and counts among the residuals.
            data = {value for value in cost.reads if value in graph.makers} - profile.active
            total[at] = live[at] - graph.total_size(data) + cost.scratch_bytes
            total[at] = max(total[at], made) if cost.is_in_place else total[at] + made
            if node.name == "conv_general_dilated" and hardware.transposes_for_convolutions:
                total[at] += made + graph.total_size(node.inputs)
        elif cost.fusion is Fusion.REDUCE and logits.isdisjoint(
            graph.avals[x].shape for x in node.inputs
        ):
            largest = max((graph.sizes[value] for value in node.inputs), default=0)
            total[at] = largest if hardware.repeats_costly_operations else live[at]
    return total + gradient_bytes(profile) if holds_gradients else total


def gradient_bytes(profile: Profile) -> np.ndarray:
    """For each node, the bytes of input gradients that exist when its derivative runs."""
    graph, total = profile.graph, np.zeros(len(profile.costs))
    for value in profile.active.intersection(graph.inputs, graph.last_use):
        total[: graph.last_use[value] + 1] += graph.sizes[value]
    return total


def estimate_spans(
    profile: Profile,
    hardware: Hardware,
    cuts: np.ndarray,
    save_sets: Sequence[frozenset[int]],
    backward: np.ndarray,
    *,
    in_loop: bool,
    ordered: bool,
    keeps_residuals: bool,
) -> Spans:
    """Estimate every span under every save set. `backward` is the result of `backward_bytes`.

    What a span needs of a value depends only on where the span ends. So one walk from the last node
    to the first serves all spans, and each is read off when the walk reaches its start.
    """
    estimator = _SpanEstimator(profile, hardware, cuts, save_sets, in_loop=in_loop, ordered=ordered)
    if keeps_residuals and hardware.fuses_softmaxes:
        estimator.lasting_logits = _narrow_logits(profile.graph)
    count, fields = len(cuts), len(Estimate._fields)
    checkpointed = np.zeros((fields, count, count, len(save_sets)))
    plain, crossing = np.zeros((fields, count, count)), np.zeros((count, count))
    for start in reversed(range(count - 1)):
        for at in reversed(range(cuts[start], cuts[start + 1])):
            estimator.add_node(at, backward[at])
        checkpointed[:, start] = estimator.checkpointed()
        plain[:2, start] = estimator.plain_memory()
        crossing[start] = estimator.crossing
    return Spans(Estimate(*checkpointed), Estimate(*plain), crossing)


def calibrated(plain: Estimate, hardware: Hardware, compiled_peak: float) -> Estimate:
    """Correct `Spans.plain` by the plain program's compiled temporaries. The model errs most where
    no barrier constrains the compiler. The correction is clipped against outliers."""
    whole = plain.at(0, -1)
    if not hardware.fuses_unevenly:
        factor = np.clip(compiled_peak / max(whole.peak, 1), 1, 2)
        return plain._replace(kept=plain.kept * factor, peak=plain.peak * factor)
    error_by_kept_byte = np.clip((compiled_peak - whole.peak) / max(whole.kept, 1), -0.5, 1)
    more = error_by_kept_byte * plain.kept
    return plain.plus(kept=more, peak=more)


def after_borrowing(peaks: np.ndarray, spare: float) -> np.ndarray:
    """The temporaries that need room of their own, if a result's `spare` bytes can be borrowed."""
    return peaks - np.minimum(spare, _MOST_BORROWED * peaks)


def before_borrowing(peak: float, spare: float) -> float:
    """The inverse of `after_borrowing`."""
    return min(peak + spare, peak / (1 - _MOST_BORROWED))


@dataclasses.dataclass
class _Uses:
    """How the nodes after a value use it, in each lane of `_SpanEstimator`."""

    needed: np.ndarray  # The value is read by a derivative, or by a node that runs again.
    held: np.ndarray  # It must last until a derivative reads it, or what is fused from it.
    unfused: np.ndarray  # A heavy operation's derivative reads it, and so needs it in memory.


class _SpanEstimator:
    """The estimates of the spans that start at the latest node to be added.

    Arrays have one lane for each cut at which a span may end, and for each save set. One more set,
    the last, stands for the plain span: with nothing saved, what a checkpoint holds while it runs
    again is what the plain span keeps all along.
    """

    def __init__(
        self,
        profile: Profile,
        hardware: Hardware,
        cuts: np.ndarray,
        save_sets: Sequence[frozenset[int]],
        *,
        in_loop: bool,
        ordered: bool,
    ) -> None:
        self.profile, self.graph, self.hardware = profile, profile.graph, hardware
        self.ends, self.in_loop = cuts[:, None], in_loop
        self.save_sets = [*save_sets, frozenset()]
        self.lanes = (len(cuts), len(self.save_sets))
        self.uses_of = collections.defaultdict[int, _Uses](self._no_uses)
        self.kept, self.seconds, self.flops = np.zeros((3, *self.lanes))
        # Before any node, a span holds just the cotangents that reach its end.
        self.peak = np.zeros(self.lanes) + self.graph.live_bytes()[self.ends]
        self.crossing, self.plain_kept = np.zeros((2, len(cuts)))
        # The shapes of logits that their cotangent may overwrite only if they are recomputed.
        self.lasting_logits: set[tuple[int, ...]] = set()
        self.working_set_factors = np.ones(len(self.save_sets))
        self.working_set_factors[:-1] = hardware.working_set_factor(ordered)
        # From this class of fusion up, a recomputed value is written to memory rather than fused.
        self.least_written = Fusion.REDUCE if hardware.repeats_costly_operations else Fusion.COSTLY

    def _no_uses(self) -> _Uses:
        return _Uses(*np.zeros((3, *self.lanes), bool))

    def add_node(self, at: int, backward_bytes: float) -> None:
        node, cost = self.graph.nodes[at], self.profile.costs[at]
        inside = self.ends > at
        resident = np.zeros(self.lanes) + inside * float(cost.residual_bytes)
        self.plain_kept += inside[:, 0] * (cost.residual_bytes + self.in_loop * cost.factor_bytes)

        for_operands = self._no_uses()  # What the node needs of its operands in order to run again.
        for value in node.outputs:
            resident += self._add_result(value, cost, inside, for_operands)

        fuses_operands = self.hardware.fuses_into_matmuls and cost.flops
        reads_memory = cost.fusion is Fusion.HEAVY and not fuses_operands
        for value in node.inputs:
            uses, read = self.uses_of[value], inside & (value in cost.reads)
            uses.needed |= for_operands.needed | read
            uses.held |= for_operands.held | read
            uses.unfused |= read if reads_memory else for_operands.unfused

        runs_again = for_operands.needed
        self.seconds += cost.seconds * runs_again
        self.flops += float(cost.flops) * runs_again
        # What this node leaves in memory is there while every later node's derivative runs.
        self.peak = np.maximum(self.peak, backward_bytes * inside)
        self.peak += resident * self.working_set_factors

    def _add_result(
        self, value: int, cost: Cost, inside: np.ndarray, for_operands: _Uses
    ) -> np.ndarray:
        """Count one result of a node, and return its bytes that the backward pass holds."""
        size, uses = self.graph.sizes[value], self.uses_of.pop(value, None) or self._no_uses()
        # A value that crosses a cut is kept in any case, and charged to the span that makes it.
        crosses = inside & (self.ends <= self.graph.last_use.get(value, -1))
        is_saved = np.array([value in saved for saved in self.save_sets])
        stored = uses.needed & (crosses | is_saved)
        if cost.reruns:
            keeps_residuals = inside & is_saved & cost.is_kernel
            remade = held = inside & ~keeps_residuals
            stored |= keeps_residuals
            self.kept += cost.residual_bytes * keeps_residuals
        else:
            remade, held = uses.needed & ~stored, uses.held
        is_view = cost.fusion is Fusion.VIEW
        written = remade & ((cost.fusion >= self.least_written) | (uses.unfused & (not is_view)))

        self.kept += size * (crosses | stored)
        self.seconds += size / self.hardware.bytes_per_second * written
        self.crossing += size * crosses[:, 0]
        # JAX stacks every residual of a loop, where the compiler can fuse none away.
        in_plain = inside & (value in self.profile.residuals) if self.in_loop else written & held
        self.plain_kept += size * (crosses | in_plain)[:, -1]

        for_operands.needed |= remade
        for_operands.held |= remade & held & ~written
        if is_view:
            for_operands.unfused = remade & uses.unfused
        is_resident = stored | (written & held)
        if cost.flops and getattr(self.graph.avals[value], "shape", ()) in self.lasting_logits:
            lasts = crosses | stored
            lasts[:, -1] |= is_resident[:, -1]  # The plain span makes nothing again.
            self.kept += size * lasts
            self.plain_kept += size * lasts[:, -1]
            return size * (1 * is_resident + lasts)
        return size * is_resident

    def checkpointed(self) -> Estimate:
        seconds = self.seconds + SECONDS_PER_SEGMENT
        estimate = Estimate(self.kept, self.peak, seconds, self.flops, np.zeros(self.lanes))
        return estimate.at(slice(None), slice(-1))

    def plain_memory(self) -> tuple[np.ndarray, np.ndarray]:
        """What the plain spans keep, and their peaks."""
        peak = self.peak[:, -1]
        if self.in_loop:  # About half of the peak is residuals, of which a loop keeps more.
            peak = peak + np.maximum(self.plain_kept - peak / 2, 0)
        return self.plain_kept, peak
