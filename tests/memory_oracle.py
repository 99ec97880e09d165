"""The memory model for one span and one set of saves, in plain Python.

`span_memory.py` works out the same for all spans at once, and is tested against this.
"""

from jaxckpt._graph.primitives import Fusion
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.span_memory import SECONDS_PER_SEGMENT


def checkpointed(profile, hardware, span, saved, backward_bytes, ordered=False):
    """The estimate for one checkpoint around the nodes of `span`."""
    graph = profile.graph
    least_written = Fusion.REDUCE if hardware.repeats_costly_operations else Fusion.COSTLY
    needed, held, unfused = set(), set(), set()
    kept, seconds, flops = 0, SECONDS_PER_SEGMENT, 0
    resident = {}  # For each node, what it leaves in memory for the backward pass.

    # The backward pass decides what is needed, so go from the last node to the first.
    for at in reversed(span):
        node, cost = graph.nodes[at], profile.costs[at]
        resident[at] = cost.residual_bytes
        keeps_residuals = cost.is_kernel and node.outputs[0] in saved
        reruns, kept = cost.reruns and not keeps_residuals, kept + keeps_residuals * resident[at]
        runs_again, holds_operands, needs_operands_in_memory = reruns, False, False
        for value in node.outputs:
            size, crosses = graph.sizes[value], graph.last_use.get(value, -1) >= span.stop
            is_stored = keeps_residuals or (value in needed and (crosses or value in saved))
            is_remade = reruns or (value in needed and not is_stored)
            is_held = reruns or value in held
            # The compiler fuses a cheap value into its readers, unless a matmul is among them.
            is_view = cost.fusion is Fusion.VIEW
            in_memory = cost.fusion >= least_written or (value in unfused and not is_view)
            is_written = is_remade and in_memory
            if crosses or is_stored:
                kept += size
            if is_stored or (is_written and is_held):
                resident[at] += size
            if is_written:
                seconds += size / hardware.bytes_per_second
            runs_again |= is_remade
            holds_operands |= is_remade and is_held and not is_written
            needs_operands_in_memory = is_view and is_remade and value in unfused
        needed.update(node.inputs if runs_again else cost.reads)
        held.update(node.inputs if holds_operands else cost.reads)
        if cost.fusion is Fusion.HEAVY and not (hardware.fuses_into_matmuls and cost.flops):
            unfused.update(cost.reads)
        elif needs_operands_in_memory:
            unfused.update(node.inputs)
        if runs_again:
            seconds += cost.seconds
            flops += cost.flops

    # While a node's derivative runs, all that it and the nodes before it left is still there.
    factor, so_far, peak = hardware.working_set_factor(ordered), 0, 0
    for at in span:
        so_far += factor * resident[at]
        peak = max(peak, so_far + backward_bytes[at])
    peak = max(peak, so_far + graph.live_bytes()[span.stop])
    return Estimate(kept, peak, seconds, flops)
