"""A graph's times on a GPU, by the kernels that XLA fuses its nodes into.

A value is *stored* if a heavy operation makes or reads it, or a reduction makes it. Each stored
value that cheaper operations make is one kernel, which reads the stored values that it is computed
from. The operations in between cost nothing. `benchmarks/frontiers.py` checks all this against the
compiled kernels.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.picks import picks_from_rows
from jaxckpt._graph.primitives import PRODUCTS, Fusion
from jaxckpt._search.model.roofline import derivative_seconds, seconds
from jaxckpt._targets.hardware import Hardware

_BACKWARD_TRAFFIC = 1.3  # The traffic of a fused kernel's derivative, over the kernel's own.
_LOOKUPS = ("gather", "dynamic_slice", "slice")  # These read only as much as they make.


class Times(NamedTuple):
    forward: float
    backward: float


def kernel_times(
    graph: Graph, fusions: Sequence[Fusion], active: frozenset[int], hardware: Hardware
) -> Iterator[Times]:
    """Yield each node's forward and backward time. The time of a node's bodies is left out."""
    stored, rate = _stored_values(graph, fusions, hardware), hardware.bytes_per_second
    reads: dict[int, dict[int, int]] = {}  # For an unstored value, the stored bytes that it reads.
    for node, fusion in zip(graph.nodes, fusions, strict=True):
        varied = sum(value in active for value in node.inputs) * bool(active & {*node.outputs})
        launch, made = hardware.launch_seconds(node.name), graph.total_size(node.outputs)
        if node.name == "optimization_barrier":  # Its operands are stored, and that is all.
            yield Times(0, 0)
            continue
        if fusion is Fusion.HEAVY:
            forward = 0 if node.bodies else max(seconds(node.eqn, hardware), launch)
            runs = varied if node.name in PRODUCTS else 2  # One product for each varied operand.
            backward = derivative_seconds(node.eqn, hardware) or forward * runs
            yield Times(forward, backward * bool(varied))
            continue
        read: dict[int, int] = {}
        for value in node.inputs:
            read |= reads.get(value, {value: graph.sizes[value]})
        if node.name in _LOOKUPS:
            share = made / max(graph.sizes[node.inputs[0]], 1)
            read = {value: int(size * min(share, 1)) for value, size in read.items()}
        # The derivative of a gather fills its operand's cotangent, which is then read again.
        fills = node.name == "gather" and varied and not picks_from_rows(node.eqn)
        filling = 3 * graph.sizes[node.inputs[0]] / rate if fills else 0
        is_alias = _is_alias(node, fusion) and node.inputs[0] in stored
        if is_alias or stored.isdisjoint(node.outputs):
            reads.update(dict.fromkeys(node.outputs, read))
            yield Times(0, filling)
        else:
            forward = max((made + sum(read.values())) / rate, launch)
            yield Times(forward, filling + _BACKWARD_TRAFFIC * forward * bool(varied))


def _is_alias(node: Node, fusion: Fusion) -> bool:
    """Whether `node` needs no copy. A transpose needs none, as a matmul takes any layout."""
    return len(node.inputs) == 1 and (fusion is Fusion.VIEW or node.name == "transpose")


def _is_normalization(graph: Graph, node: Node, fusion: Fusion) -> bool:
    """Whether `node` is like a softmax, whose Triton kernel fuses the cheap operations after it."""
    if fusion is not Fusion.REDUCE or node.name not in CUSTOM_DERIVATIVES:
        return False
    return graph.avals[node.outputs[0]].shape == graph.avals[node.inputs[0]].shape


def _stored_values(graph: Graph, fusions: Sequence[Fusion], hardware: Hardware) -> set[int]:
    stored = {*graph.inputs, *graph.outputs}
    for node, fusion in reversed([*zip(graph.nodes, fusions, strict=True)]):
        is_fused_on = hardware.has_triton and _is_normalization(graph, node, fusion)
        if fusion >= Fusion.REDUCE and not is_fused_on:
            stored.update(node.outputs)
        if fusion is Fusion.HEAVY or (_is_alias(node, fusion) and node.outputs[0] in stored):
            stored.update(node.inputs)
    return stored
