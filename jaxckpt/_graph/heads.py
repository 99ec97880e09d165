"""Moving a shift or a flattening of logits to before the matmul that makes them.

`logits[:, :-1]` ends the axis of tokens, and `logits.reshape(-1, vocabulary)` hides it behind the
rows. Done to the matmul's narrow operand instead, neither stands in the way of slicing.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt._graph.axes import is_elementwise
from jaxckpt._graph.derivative import trace_beside
from jaxckpt._graph.ir import Graph, Node

_WIDENING = 8  # A head's results are so many times as wide as its operand, or more.


def reshape_before_heads(graph: Graph) -> Graph:
    if not any(node.name == "dot_general" and _is_head(graph, node) for node in graph.nodes):
        return graph
    graph = dataclasses.replace(graph, avals=list(graph.avals), nodes=list(graph.nodes))
    for node in [node for node in graph.nodes if _keeps_features(graph, node)]:
        if chain := _chain_from_head(graph, node.inputs[0]):
            _move(graph, node, chain)
    return graph


def _is_head(graph: Graph, node: Node) -> bool:
    left, right = (graph.avals[value] for value in node.inputs)
    (contracted, _), (batch, _) = node.eqn.params["dimension_numbers"]
    dense = right.ndim == 2 and tuple(contracted) == (left.ndim - 1,) and not batch
    return dense and graph.avals[node.outputs[0]].shape[-1] >= _WIDENING * left.shape[-1]


def _keeps_features(graph: Graph, node: Node) -> bool:
    """Whether `node` slices or reshapes all dimensions but the last."""
    if node.name not in ("slice", "reshape") or node.eqn.params.get("dimensions") is not None:
        return False
    before, after = graph.avals[node.inputs[0]], graph.avals[node.outputs[0]]
    return after.ndim > 1 and after.size > 0 and before.shape[-1:] == after.shape[-1:]


def _chain_from_head(graph: Graph, value: int) -> list[Node]:
    """The nodes from a head to `value`, if nothing else reads them and each treats rows alike."""
    makers = {made: node for node in graph.nodes for made in node.outputs}
    reads = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.inputs)])
    chain: list[Node] = []
    while reads[value] == 1 and value in makers:
        chain.insert(0, node := makers[value])
        avals = [graph.avals[v] for v in (*node.inputs, *node.outputs)]
        if node.name != "dot_general" and not is_elementwise(node.name):
            break
        if any(any(aval.sharding.spec) for aval in avals) or "shard" in node.name:
            break
        if node.name == "dot_general":
            return chain if _is_head(graph, node) else []
        rows = [v for v in node.inputs if any(size > 1 for size in graph.avals[v].shape[:-1])]
        if len(rows) != 1 or graph.avals[rows[0]].shape != avals[-1].shape:
            break
        value = rows[0]
    return []


def _move(graph: Graph, node: Node, chain: list[Node]) -> None:
    """Put `node` before `chain` rather than after it, in place."""
    rows = graph.avals[node.outputs[0]].shape[:-1]
    made: list[Node] = []

    def add(like: Node, fun: Callable[..., Any], inputs: Sequence[int], output: int = -1) -> int:
        jaxpr, _ = trace_beside(like, fun, *(graph.avals[value] for value in inputs))
        if not jaxpr.eqns:  # The shape was right already.
            return inputs[0]
        if output < 0:
            output = len(graph.avals)
            graph.avals.append(jaxpr.out_avals[0])
        made.append(Node(jaxpr.eqns[-1], tuple(inputs), (output,), like.source))
        return output

    head, params = chain[0], node.eqn.params
    shape = (*rows, graph.avals[head.inputs[0]].shape[-1])
    if node.name == "slice":
        narrow = node.with_params(limit_indices=(*params["limit_indices"][:-1], shape[-1]))
    else:
        narrow = node.with_params(new_sizes=shape)
    current, old = add(node, lambda x: narrow.bind([x]), head.inputs[:1]), head.inputs[0]
    (_, contracted), batch = head.eqn.params["dimension_numbers"]
    chain = [head.with_params(dimension_numbers=(((len(rows),), contracted), batch)), *chain[1:]]
    for link in chain:
        inputs = [current if value == old else value for value in link.inputs]
        for at, value in enumerate(link.inputs if link is not chain[0] else ()):
            if value != old and (size := graph.avals[value].shape[-1:]):  # A bias, say.
                reshape = functools.partial(jax.lax.reshape, new_sizes=(1,) * len(rows) + size)
                inputs[at] = add(link, reshape, [value])
        output = node.outputs[0] if link is chain[-1] else -1
        current = add(link, lambda *xs, link=link: link.bind(xs), inputs, output)
        old = link.outputs[0]
    gone = {link.outputs for link in chain}
    graph.nodes[:] = [
        new
        for other in graph.nodes
        for new in (made if other is node else [] if other.outputs in gone else [other])
    ]
