"""The memory model: what each span between two cuts keeps, needs at its peak, and costs."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxckpt._graph.costs import Profile
from jaxckpt._graph.primitives import Kind
from jaxckpt._targets.target import Target

KEPT, PEAK, SECONDS, FLOPS = range(4)
_SECONDS_PER_SEGMENT = 1e-6  # A barrier is not free, so of equal recipes the simpler one wins.


@dataclasses.dataclass(frozen=True)
class Spans:
    """Estimates, in the order of `Option`'s fields, for the span from cut `a` to cut `b`."""

    checkpointed: np.ndarray  # [a, b, save set, estimate]
    plain: np.ndarray  # [a, b, estimate]
    crossing: np.ndarray  # [a, b]: bytes made in the span and read after it.


def backward_bytes(profile: Profile, target: Target, holds_gradients: bool) -> np.ndarray:
    """For each node, the cotangents and scratch that are alive while its derivative runs."""
    graph = profile.graph
    live = graph.live_bytes()
    total = np.zeros(len(graph.nodes))
    for at, (node, cost) in enumerate(zip(graph.nodes, profile.costs, strict=True)):
        if cost.kind is Kind.HEAVY:
            made = sum(graph.sizes[value] for value in node.outputs)
            total[at] = live[at] + made + cost.scratch_bytes
            if node.name == "conv_general_dilated" and target.hardware.transposes_for_convolutions:
                total[at] += made + sum(graph.sizes[value] for value in node.inputs)
        elif cost.kind is Kind.REDUCE:
            largest = max((graph.sizes[value] for value in node.inputs), default=0)
            total[at] = largest if target.hardware.repeats_costly_operations else live[at]
    return total + gradient_bytes(profile) if holds_gradients else total


def gradient_bytes(profile: Profile) -> np.ndarray:
    """For each node, the gradients of inputs that exist by the time that its derivative runs."""
    graph, total = profile.graph, np.zeros(len(profile.costs))
    for value in profile.active.intersection(graph.inputs, graph.last_use):
        total[: graph.last_use[value] + 1] += graph.sizes[value]
    return total


def measure_spans(
    profile: Profile,
    target: Target,
    cuts: np.ndarray,
    sets: Sequence[frozenset[int]],
    floor: np.ndarray,
    in_loop: bool,
    ordered: bool,
) -> Spans:
    """Estimate every span under every save set, in one sweep from the last node to the first.

    What a span needs of a value depends only on where the span ends, so each pair of an end and a
    save set is one lane of the arrays here, and a span is read off when the sweep passes its start.
    A value that crosses a cut is charged to the span that makes it. `floor` is `backward_bytes`.
    """
    graph, live = profile.graph, profile.graph.live_bytes()
    sets = [*sets, frozenset()]  # With nothing saved, what is held is what the plain span keeps.
    lanes = (len(cuts), len(sets))
    needed, held, solid = (
        defaultdict[int, np.ndarray](lambda: np.zeros(lanes, bool)) for _ in "123"
    )
    now = np.zeros((4, *lanes))
    now[PEAK] = live[cuts, None]
    crossing, plain_kept = np.zeros((2, len(cuts)))
    spans = Spans(
        np.zeros((len(cuts), *lanes, 4)),
        np.zeros((len(cuts), len(cuts), 4)),
        np.zeros(lanes[:1] * 2),
    )
    stored_from = Kind.REDUCE if target.hardware.repeats_costly_operations else Kind.COSTLY
    factors = np.append(np.full(len(sets) - 1, target.hardware.working_set_factor(ordered)), 1)
    cut_at = {point: index for index, point in enumerate(cuts.tolist())}

    for at in reversed(range(len(graph.nodes))):
        node, cost = graph.nodes[at], profile.costs[at]
        inside = (cuts > at)[:, None]
        runs = np.broadcast_to(inside & cost.reruns, lanes)
        resident = inside * float(cost.residual_bytes) + np.zeros(lanes)
        plain_kept += inside[:, 0] * (cost.residual_bytes + in_loop * cost.factor_bytes)
        holds_inputs = solid_inputs = np.zeros(lanes, bool)
        for value in node.outputs:
            size = graph.sizes[value]
            is_needed, is_held, is_solid = needed[value], held[value], solid[value]
            del needed[value], held[value], solid[value]
            crosses = inside & (cuts <= graph.last_use.get(value, -1))[:, None]
            stored = is_needed & (crosses | np.array([value in saved for saved in sets]))
            remade = is_needed & ~stored
            if cost.reruns:
                remade = is_held = runs
            # Unless the compiler fuses a recomputed value into its readers, it takes memory.
            written = remade & (cost.kind >= stored_from or is_solid & (cost.kind > Kind.VIEW))
            resident += size * (stored | (written & is_held))
            now[KEPT] += size * (crosses | stored)
            now[SECONDS] += size / target.hardware.bytes_per_second * written
            crossing += size * crosses[:, 0]
            # JAX stacks every residual of a loop, where the compiler can fuse none away.
            plain = inside & (value in profile.residuals) if in_loop else written & is_held
            plain_kept += size * (crosses | plain)[:, -1]
            runs = runs | remade
            holds_inputs = holds_inputs | (remade & is_held & ~written)
            if cost.kind is Kind.VIEW:
                solid_inputs = remade & is_solid
        for value in node.inputs:
            read = inside & (value in cost.reads)
            needed[value] |= runs | read
            held[value] |= holds_inputs | read
            fuses = target.hardware.fuses_into_matmuls and cost.flops
            solid[value] |= read if cost.kind is Kind.HEAVY and not fuses else solid_inputs
        now[SECONDS] += cost.seconds * runs
        now[FLOPS] += float(cost.flops) * runs
        now[PEAK] = np.maximum(now[PEAK], floor[at] * inside) + resident * factors
        if at in cut_at:
            a = cut_at[at]
            spans.checkpointed[a] = now.transpose(1, 2, 0)
            spans.crossing[a] = crossing
            spans.plain[a, :, KEPT] = plain_kept
            spans.plain[a, :, PEAK] = now[PEAK, :, -1]
            if in_loop:
                spans.plain[a, :, PEAK] += np.maximum(plain_kept - now[PEAK, :, -1] / 2, 0)

    spans.checkpointed[..., SECONDS] += _SECONDS_PER_SEGMENT
    return dataclasses.replace(spans, checkpointed=spans.checkpointed[:, :, :-1])
