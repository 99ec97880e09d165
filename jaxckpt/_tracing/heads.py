"""Moving a shift or a flattening of logits to before the matmul that makes them.

This is only for the graphs that plan files of format 2 index, and must not change. Later graphs
get the general rules of `crops.py` and `merges.py`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxckpt._ir.derivative import trace_beside
from jaxckpt._ir.graph import Graph, Node
from jaxckpt._ir.versions import GraphVersion

_WIDENING = 8  # A head's results are so many times as wide as its operand, or more.


def reshape_before_heads(graph: Graph, version: GraphVersion) -> Graph:
    """A head is a matmul that widens its rows a lot, as the one that makes logits does."""
    has_head = any(_is_head(graph.avals, node) for node in graph.nodes)
    if version is GraphVersion.FORMAT_1 or not has_head:
        return graph
    mover = _Mover(graph, version)
    for node in graph.nodes:
        if _keeps_features(graph, node) and (chain := mover.chain_from_head(node.inputs[0])):
            mover.move(node, chain)
    return dataclasses.replace(graph, avals=mover.avals, nodes=list(mover.in_place_of(graph.nodes)))


def _is_head(avals: Sequence[Any], node: Node) -> bool:
    if node.name != "dot_general":
        return False
    left, right = (avals[value] for value in node.inputs)
    (contracted, _), (batch, _) = node.params["dimension_numbers"]
    dense = right.ndim == 2 and tuple(contracted) == (left.ndim - 1,) and not batch
    return dense and avals[node.outputs[0]].shape[-1] >= _WIDENING * left.shape[-1]


def _keeps_features(graph: Graph, node: Node) -> bool:
    """Whether `node` slices or reshapes all dimensions but the last."""
    if node.name not in ("slice", "reshape") or node.params.get("dimensions") is not None:
        return False
    before, after = graph.avals[node.inputs[0]], graph.avals[node.outputs[0]]
    return after.ndim > 1 and after.size > 0 and before.shape[-1:] == after.shape[-1:]


class _Mover:
    """Makes the moves in one graph. Its tables follow them, since one move may enable the next."""

    def __init__(self, graph: Graph, version: GraphVersion) -> None:
        self.avals, self.version = list(graph.avals), version
        self.makers = {value: node for node in graph.nodes for value in node.outputs}
        self.reads = collections.Counter(graph.outputs)
        self.reads.update(value for node in graph.nodes for value in node.inputs)
        self.replacements: dict[Node, list[Node]] = {}

    def in_place_of(self, nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            if node in self.replacements:
                yield from self.in_place_of(self.replacements[node])
            else:
                yield node

    def chain_from_head(self, value: int) -> list[Node]:
        """The nodes from a head to `value`, if each treats rows alike and has no other reader."""
        chain: list[Node] = []
        while self.reads[value] == 1 and value in self.makers:
            chain.insert(0, node := self.makers[value])
            avals = [self.avals[v] for v in (*node.inputs, *node.outputs)]
            is_elementwise = node.primitive.tidied and node.primitive.is_elementwise
            if node.name != "dot_general" and not is_elementwise:
                break
            if any(any(aval.sharding.spec) for aval in avals) or "shard" in node.name:
                break
            if node.name == "dot_general":
                return chain if _is_head(self.avals, node) else []
            rows = [v for v in node.inputs if any(size > 1 for size in self.avals[v].shape[:-1])]
            if len(rows) != 1 or self.avals[rows[0]].shape != avals[-1].shape:
                break
            value = rows[0]
        return []

    def move(self, node: Node, chain: list[Node]) -> None:
        """Put `node` before `chain` rather than after it."""
        avals, head = self.avals, chain[0]
        rows, made = avals[node.outputs[0]].shape[:-1], list[Node]()
        left, right = head.inputs
        width = avals[left].shape[-1]
        if node.name == "slice":
            narrow = node.with_params(limit_indices=(*node.params["limit_indices"][:-1], width))
        else:
            narrow = node.with_params(new_sizes=(*rows, width))
        current = self._add(made, node, lambda x: narrow.bind([x]), [left])
        if self.version is GraphVersion.MISCUT_HEADS and right == left:
            right = current

        (_, contracted), batch = head.params["dimension_numbers"]
        matmul = head.with_params(dimension_numbers=(((len(rows),), contracted), batch))
        for at, link in enumerate([matmul, *chain[1:]]):
            inputs = [current, right]
            if at:
                inputs = [
                    current
                    if value in chain[at - 1].outputs
                    else self._row(made, link, value, rows)
                    for value in link.inputs
                ]
            output = node.outputs[0] if at == len(chain) - 1 else None
            current = self._add(made, link, lambda *xs, link=link: link.bind(xs), inputs, output)

        self.replacements |= {link: [] for link in chain} | {node: made}
        self.reads.subtract(value for old in (node, *chain) for value in old.inputs)
        self.reads.update(value for new in made for value in new.inputs)
        self.makers.update((new.outputs[0], new) for new in made)

    def _row(self, made: list[Node], link: Node, value: int, rows: tuple[int, ...]) -> int:
        """An operand that all rows share, such as a bias, with the rank that they now have."""
        if not (size := self.avals[value].shape[-1:]):
            return value
        reshape = functools.partial(jax.lax.reshape, new_sizes=(1,) * len(rows) + size)
        return self._add(made, link, reshape, [value])

    def _add(
        self,
        made: list[Node],
        like: Node,
        fun: Callable[..., Any],
        inputs: Sequence[int],
        output: int | None = None,
    ) -> int:
        """Add the one operation of `fun` to `made`, and return its result."""
        avals = self.avals
        jaxpr, _ = trace_beside(like, fun, *(avals[value] for value in inputs))
        if not jaxpr.eqns and output is None:  # The shape was right already.
            return inputs[0]
        if output is None:
            output = len(avals)
            avals.append(jaxpr.out_avals[0])
        made.append(Node(jaxpr.eqns[-1], tuple(inputs), (output,), like.source))
        return output
