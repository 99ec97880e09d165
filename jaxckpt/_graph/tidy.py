"""Rewrites of a graph that keep its results and leave fewer bytes alive between operations."""

import dataclasses

from jaxckpt._common.trees import has_hash
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.unpacking import unpacking_nodes

# Sharing these would store an array that the compiler otherwise never makes.
_NEVER_SHARED = frozenset({"broadcast_in_dim", "iota"})


def drop_unused(graph: Graph) -> Graph:
    """Drop the operations that no output depends on. A custom derivative's rule may have effects of
    its own, so only primitives that the registry marks as `tidied` are dropped."""
    used, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if used.intersection(node.outputs) or not node.primitive.tidied or runs_once(node.eqn):
            used.update(node.inputs)
            kept.append(node)
    return dataclasses.replace(graph, nodes=kept[::-1])


def share_equal_values(graph: Graph) -> Graph:
    """Compute equal values once."""
    equal: dict[int, int] = {}  # From a value to the first one that equals it.
    shared: dict[int, int] = {}  # The part of `equal` whose own operation is dropped.
    seen: dict[object, tuple[int, ...]] = {}
    nodes = []
    for node in graph.nodes:
        key = _identity(graph, node, tuple(equal.get(value, value) for value in node.inputs))
        first = node.outputs if key is None else seen.setdefault(key, node.outputs)
        if first != node.outputs:
            equal.update(zip(node.outputs, first, strict=True))
            if node.name not in _NEVER_SHARED:
                shared.update(zip(node.outputs, first, strict=True))
                continue
        nodes.append(dataclasses.replace(node, inputs=tuple(shared.get(v, v) for v in node.inputs)))
    outputs = tuple(shared.get(value, value) for value in graph.outputs)
    saved = sum(graph.sizes[value] for value in shared)
    return drop_unused(dataclasses.replace(graph, nodes=nodes, outputs=outputs, shared_bytes=saved))


def _identity(graph: Graph, node: Node, inputs: tuple[int, ...]) -> object:
    """A key that is equal only for operations with equal results, or None if there is none."""
    if not node.primitive.tidied or node.eqn.effects:
        return None
    results = tuple(graph.avals[value] for value in node.outputs)
    key = (node.eqn.primitive, inputs, results, tuple(node.eqn.params.items()), node.eqn.ctx)
    return key if has_hash(key) else None


def delay_derived_inputs(graph: Graph) -> Graph:
    """Move what is made from inputs alone (a cast weight, a mask) to just before its first use."""
    given = {*graph.inputs, *graph.constants}
    waiting: dict[int, int] = {}  # From a value to the delayed node that makes it.
    order: list[int] = []

    def release(values: tuple[int, ...]) -> None:
        due, stack = [], list(values)
        while stack:
            if (at := waiting.get(stack.pop())) is not None:
                for value in graph.nodes[at].outputs:
                    del waiting[value]
                due.append(at)
                stack.extend(graph.nodes[at].inputs)
        order.extend(sorted(due))

    for at, node in enumerate(graph.nodes):
        fusible = node.primitive.is_movable(Fusion.COSTLY) and not node.eqn.effects
        may_wait = fusible or at in unpacking_nodes(graph)
        if may_wait and node.outputs and all(v in given or v in waiting for v in node.inputs):
            waiting.update(dict.fromkeys(node.outputs, at))
        else:
            release(node.inputs)
            order.append(at)
    release(tuple(waiting))
    late = dataclasses.replace(graph, nodes=[graph.nodes[at] for at in order])
    saved = int(graph.live_bytes().max() - late.live_bytes().max())
    return dataclasses.replace(late, delayed_bytes=max(saved, 0))
