"""Which parameters an optimizer leaves alone, as its own jaxpr shows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._common.trees import flatten
from jaxckpt._graph.zeros import zero_results


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Frozen parameters, by position. `optax.set_to_zero` makes a leaf `unread` and `unchanged`.

    A step's gradient is a list, with an array for each leaf that is not `unread`.
    """

    unread: frozenset[int] = frozenset()  # Leaves whose gradient is never read, nor computed.
    unchanged: frozenset[int] = frozenset()  # Leaves whose update is always zero.
    uncounted: frozenset[int] = frozenset()  # Leaves that do not count in the norm.
    # Leaves whose "gradient" is their next value, and so is neither averaged, scaled nor clipped.
    overwritten: frozenset[int] = frozenset()

    @classmethod
    def by(cls, update: Any, count: int, keeps_gradients: bool) -> "Frozen":
        """Analyze the jaxpr `update`, whose first `count` inputs and outputs are per parameter."""
        jaxpr, _ = _compat.open_jaxpr(update)
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        is_zero = zero_results(update, count)
        unread = frozenset(at for at in range(count) if not is_read[at])
        unchanged = frozenset(at for at in range(count) if is_zero[at])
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
