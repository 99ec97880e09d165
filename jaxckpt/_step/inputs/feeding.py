"""How the batch is sharded, and its rows ordered, when the compiled step gets it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.split import Split
from jaxckpt._common.trees import flatten
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._step.inputs.placement import sharded_along


class Feeding(NamedTuple):
    shapes: Any
    # By position, for each leaf whose rows repeat or change places: a dimension and its order.
    orders: dict[int, tuple[int, np.ndarray]]

    @classmethod
    def of(cls, batch: Any, dims: Dims, pieces: Sequence[tuple[Split, int]]) -> "Feeding":
        """Give each device its rows of every piece. A piece is a split and its row count."""
        (leaves, treedef), orders = flatten(batch), {}
        for at, (leaf, dim) in enumerate(zip(leaves, dims, strict=True)):
            if dim is not None and (pieces[1:] or not pieces[0][0].is_even):
                orders[at] = dim, (order := _order(leaf.shape[dim], pieces))
                leaf = leaf.update(shape=(*leaf.shape[:dim], len(order), *leaf.shape[dim + 1 :]))
            leaves[at] = sharded_along(leaf, dim)
        return cls(treedef.unflatten(leaves), orders)

    @classmethod
    def in_even_parts(cls, batch: Any, dims: Mapping[str, Dims]) -> "Feeding":
        """Split the leaves along `dims`, over one axis of the mesh after another."""
        leaves, treedef = flatten(batch)
        for axis, own in reversed(list(dims.items())):
            leaves = [sharded_along(*pair, axis) for pair in zip(leaves, own, strict=True)]
        return cls(treedef.unflatten(leaves), {})

    def placed(self, batch: Any) -> Any:
        leaves, treedef = flatten(batch)
        shardings = [shape.sharding for shape in jax.tree.leaves(self.shapes)]
        for at, (dim, order) in self.orders.items():
            if isinstance(leaves[at], np.ndarray):
                leaves[at] = leaves[at].take(order, dim)
            else:
                whole = jax.device_put(leaves[at], shardings[at].update(spec=jax.P()))
                leaves[at] = jnp.take(whole, order, dim)
        pairs = zip(leaves, shardings, strict=True)
        if not all(isinstance(x, jax.Array) and x.sharding == place for x, place in pairs):
            leaves = jax.device_put(leaves, shardings)  # This costs 0.1 ms even if nothing moves.
        return treedef.unflatten(leaves)


def _order(size: int, pieces: Sequence[tuple[Split, int]]) -> np.ndarray:
    rows = sum(count for _, count in pieces)
    sizes = [size * count // rows for _, count in pieces]
    starts = np.cumsum([0, *sizes])
    return np.concatenate(
        [
            start + split.positions(device, own)
            for device in range(pieces[0][0].count)
            for (split, _), own, start in zip(pieces, sizes, starts, strict=False)
        ]
    )
