"""The state of `compact`, and packing an optimizer's own state into it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt._common.trees import flatten
from jaxckpt._compact import codes


class CompactState(NamedTuple):
    """The state of `compact`.

    Attributes:
        inner_state: The inner optimizer's state, with 8-bit codes in place of its large moments.
        scales: For each leaf of `inner_state`, its groups' scales, or None if it has no codes.
        remainders: A tree like the parameters, with what each trained 16-bit weight has dropped.
        roundings: How many updates were made, which decides how the next is rounded.
    """

    inner_state: optax.OptState
    scales: tuple[jax.Array | None, ...]
    remainders: Any
    roundings: jax.Array

    @classmethod
    def of(
        cls,
        inner_state: Any,
        kinds: Mapping[int, np.dtype],
        pack: Callable[[Any, np.dtype], tuple[Any, Any]],
        remainders: Any,
    ) -> "CompactState":
        """Pack the leaves of `inner_state` for whose positions `kinds` has a dtype."""
        leaves, treedef = flatten(inner_state)
        scales = [None] * len(leaves)
        for at, dtype in kinds.items():
            leaves[at], scales[at] = pack(leaves[at], dtype)
        return cls(treedef.unflatten(leaves), tuple(scales), remainders, jnp.zeros((), np.uint32))

    @property
    def kinds(self) -> dict[int, np.dtype]:
        pairs = enumerate(zip(jax.tree.leaves(self.inner_state), self.scales, strict=True))
        return {at: leaf.dtype for at, (leaf, scales) in pairs if scales is not None}

    def unpacked(self) -> optax.OptState:
        leaves, treedef = flatten(self.inner_state)
        for at in self.kinds:
            (scales,) = jax.tree.leaves(self.scales[at])  # NNX wraps it in a variable.
            leaves[at] = codes.unpacked(jnp.asarray(leaves[at]), jnp.asarray(scales))
        return treedef.unflatten(leaves)

    def remainders_of(self, params: Any) -> list[Any]:
        """For each leaf of `params`, its remainder or None."""
        found = dict(jax.tree.leaves_with_path(self.remainders))
        return [found.get(path) for path, _ in jax.tree.leaves_with_path(params)]


def is_compact(node: object) -> bool:
    return isinstance(node, CompactState)


def compact_states(tree: Any) -> list[CompactState]:
    return list(filter(is_compact, jax.tree.leaves(tree, is_leaf=is_compact)))
