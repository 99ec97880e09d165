"""Which parameters an optimizer leaves alone, as its own jaxpr shows."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._common.trees import flatten
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Cond
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Trait


@dataclasses.dataclass(frozen=True)
class Frozen:
    """The frozen parameters, by position. `optax.set_to_zero` makes one `unread` and `unchanged`.

    A step's gradient is a list, with an array for each leaf that is not `unread`.
    """

    unread: frozenset[int] = frozenset()  # Leaves whose gradient is never read, nor computed.
    unchanged: frozenset[int] = frozenset()  # Leaves whose update is always zero.
    uncounted: frozenset[int] = frozenset()  # Leaves that do not count in the norm.
    # Leaves whose "gradient" is their next value, and so is neither averaged, scaled nor clipped.
    overwritten: frozenset[int] = frozenset()

    @classmethod
    def by(cls, update: Any, count: int, keeps_gradients: bool) -> "Frozen":
        """Analyze the jaxpr `update`, which begins with `count` gradients and as many updates."""
        jaxpr, _ = _compat.open_jaxpr(update)
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        graph = build_graph(update)
        zeros = _zeros(graph, set(), set(graph.inputs[:count]))
        unread = frozenset(at for at in range(count) if not is_read[at])
        unchanged = frozenset(at for at in range(count) if graph.outputs[at] in zeros)
        return cls(frozenset() if keeps_gradients else unread, unchanged, unread | unchanged)

    def trained(self, params: Any) -> list[Any]:
        """The leaves that get a gradient."""
        return [x for at, x in enumerate(jax.tree.leaves(params)) if at not in self.unread]

    def with_trained(self, params: Any, trained: Sequence[Any]) -> Any:
        """`params`, with `trained` in place of the leaves that get a gradient."""
        (leaves, treedef), given = flatten(params), iter(trained)
        return treedef.unflatten(
            leaf if at in self.unread else next(given) for at, leaf in enumerate(leaves)
        )

    def counted_and_others(self, grads: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        """The leaves of a gradient that count in its norm, and the others, by position."""
        pairs, uncounted = self._by_position(grads), self.uncounted | self.overwritten
        counted = {at: grad for at, grad in pairs if at not in uncounted}
        return counted, {at: grad for at, grad in pairs if at in uncounted}

    def maxima(self, grads: Sequence[Any]) -> frozenset[int]:
        """The leaves of a gradient that are `overwritten`, and so combine by their maximum."""
        pairs = enumerate(self._by_position(grads))
        return frozenset(index for index, (at, _) in pairs if at in self.overwritten)

    def _by_position(self, grads: Sequence[Any]) -> list[tuple[int, Any]]:
        positions = [at for at in range(len(grads) + len(self.unread)) if at not in self.unread]
        return list(zip(positions, grads, strict=True))


def _zeros(graph: Graph, given: set[int], of_gradients: set[int]) -> set[int]:
    """The values that are zero throughout, if the inputs in `given` are. A learning rate of 0
    freezes nothing, so a gradient times a scalar zero does not count."""
    numbers = {
        value: np.asarray(x)
        for value, x in graph.constants.items()
        if not isinstance(x, jax.Array) and np.ndim(x) == 0
    }
    zeros, varied = given | {value for value, x in numbers.items() if x == 0}, set(of_gradients)
    for node in graph.nodes:
        if varied.intersection(node.inputs):
            varied.update(node.outputs)
        if node.name == "convert_element_type" and node.inputs[0] in numbers:
            numbers[node.outputs[0]] = numbers[node.inputs[0]]
        if isinstance(node.flow, Cond) and node.bodies:
            found = [_zeros_of_branch(body, node.inputs[1:], zeros, varied) for body in node.bodies]
            zeros.update(itertools.compress(node.outputs, map(all, zip(*found, strict=True))))
        elif _keeps_zero(graph, node, zeros, varied, numbers):
            zeros.update(node.outputs)
    return zeros


def _zeros_of_branch(
    body: Graph, operands: Sequence[int], zeros: set[int], varied: set[int]
) -> list[bool]:
    pairs = list(zip(body.inputs, operands, strict=True))
    own_zeros = {own for own, outer in pairs if outer in zeros}
    found = _zeros(body, own_zeros, {own for own, outer in pairs if outer in varied})
    return [value in found for value in body.outputs]


def _keeps_zero(
    graph: Graph, node: Node, zeros: set[int], varied: set[int], numbers: dict[int, Any]
) -> bool:
    zero = [value for value in node.inputs if value in zeros]
    others = [value for value in node.inputs if value not in zeros]
    if not zero:
        return False
    if node.name == "select_n":
        return zeros.issuperset(node.inputs[1:])
    if node.name == "mul" or (node.name == "div" and node.inputs[0] in zeros):
        return any(graph.avals[value].ndim for value in zero) or varied.isdisjoint(others)
    if node.name in ("max", "min"):  # As in clipping.
        sign = 1 if node.name == "min" else -1
        return all(value in numbers and sign * numbers[value] > 0 for value in others)
    is_linear = Trait.KEEPS_CONSTANTS in node.primitive.traits or node.name in ("neg", "add", "sub")
    return is_linear and not others
