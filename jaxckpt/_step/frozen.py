"""Which parameters an optimizer leaves alone, as its own jaxpr shows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._common.trees import flatten
from jaxckpt._ir.build import build_graph
from jaxckpt._ir.graph import Graph
from jaxckpt._ir.primitives import Trait


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Leaves of the parameters, by position. `optax.set_to_zero` puts a leaf in both sets.

    A step's gradient is a list, with an array for each leaf that is not `unread`.
    """

    unread: frozenset[int] = frozenset()  # Nothing reads their gradient, so none is computed.
    unchanged: frozenset[int] = frozenset()  # Their update is always zero.
    uncounted: frozenset[int] = frozenset()  # They have no share in the norm.

    @classmethod
    def by(cls, update: Any, count: int, keeps_gradients: bool) -> "Frozen":
        """`update` is a jaxpr whose first `count` inputs are gradients, and outputs updates."""
        jaxpr, _ = _compat.open_jaxpr(update)
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        graph = build_graph(update, lambda graph: graph)
        zeros = _zeros(graph)
        unread = frozenset(at for at in range(count) if not is_read[at])
        unchanged = frozenset(at for at in range(count) if graph.outputs[at] in zeros)
        return cls(frozenset() if keeps_gradients else unread, unchanged, unread | unchanged)

    def trained(self, params: Any) -> list[Any]:
        """The leaves that get a gradient."""
        return [x for at, x in enumerate(jax.tree.leaves(params)) if at not in self.unread]

    def with_trained(self, params: Any, trained: Sequence[Any]) -> Any:
        """`params`, with `trained` in place of those leaves."""
        (leaves, treedef), given = flatten(params), iter(trained)
        return treedef.unflatten(
            leaf if at in self.unread else next(given) for at, leaf in enumerate(leaves)
        )

    def by_share(self, grads: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The leaves of a gradient that count in its norm, and the others."""
        positions = [at for at in range(len(grads) + len(self.unread)) if at not in self.unread]
        pairs = list(zip(positions, grads, strict=True))
        counted = [grad for at, grad in pairs if at not in self.uncounted]
        return counted, [grad for at, grad in pairs if at in self.uncounted]


def _zeros(graph: Graph) -> set[int]:
    """The values that are zero throughout, and stay so when a learning rate scales them."""
    constants = graph.constants.items()
    zeros = {
        value
        for value, x in constants
        if not isinstance(x, jax.Array) and np.ndim(x) == 0 and np.asarray(x) == 0
    }
    for node in graph.nodes:
        keeps_zero = Trait.KEEPS_CONSTANTS in node.primitive.traits or node.name in ("mul", "neg")
        if keeps_zero and zeros.intersection(node.inputs):
            zeros.update(node.outputs)
    return zeros
