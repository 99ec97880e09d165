"""Attention on devices that each hold some of the queries, for a model with too few heads.

Each device gathers the keys and values, which are small where key heads are few. Under a causal
mask the last device's queries would see the most keys. So the queries are dealt out in stripes
first, and every device gets as many early ones as late ones (Brandon et al., 2023).
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._axes.split import Split
from jaxckpt._graph.axis_rules import ATTENTION, ATTENTION_FORWARD, AxisMapping
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._rewrites.attention.operation import attend
from jaxckpt._rewrites.attention.spec import Spec


class Striped(NamedTuple):
    """A mapping's `inside` that attends in tiles, where each query's position is an operand."""

    spec: Spec
    axis: str | None  # With None, the queries stay where they are.

    def bind(self, node: Node, way: AxisMapping, operands: Sequence[Any]) -> Sequence[Any]:
        if node.name == ATTENTION_FORWARD:
            return node.with_params(spec=self.spec).bind(operands)
        # That node's results would have to be dealt out too. It is left unused instead.
        with node.context():
            arrays = map(self._dealt, operands[2:], way.inputs[2:])
            return [self._dealt(attend(self.spec, *arrays), way.outputs[0])]

    def _dealt(self, x: Any, dim: Any) -> Any:
        """Give each device one stripe of every device's part. Doing so again undoes it."""
        is_dealt = self.axis is not None and dim is not None
        return jax.lax.all_to_all(x, self.axis, dim, dim, tiled=True) if is_dealt else x


def by_queries(graph: Graph, node: Node, split: Split) -> Iterator[AxisMapping]:
    if node.name not in (ATTENTION, ATTENTION_FORWARD):
        return
    shape = graph.avals[node.outputs[0]].shape
    made = len(shape) - 2, len(shape) - 1  # The queries' dimension in the result and statistics.
    given = made if node.name == ATTENTION else ()
    shapes = (graph.avals[value].shape for value in node.inputs[len(given) + 3 :])
    masks = [made[0] if each[-2] > 1 else None for each in shapes]
    is_dealt = made[0] in masks and shape[-2] % split.count**2 == 0
    # A kernel and a static reach count the queries from 0.
    spec = dataclasses.replace(node.params["spec"], kernel=None, reach=None, falls_back=False)
    inside = Striped(spec, split.axis if is_dealt else None)
    yield AxisMapping((*given, made[0], None, None, *masks), made[: len(node.outputs)], inside)
