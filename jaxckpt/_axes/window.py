"""One slice of an axis, and how arrays are cut into slices and joined again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """An axis is `blocks` blocks of `length` units. A slice has `size` units from `start` in each.

    Devices hold whole blocks, so each has its share of every slice and no data moves. A dimension
    may have several elements to a unit, as rows do once they are merged with their tokens.
    """

    start: Any
    size: int = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})
    blocks: int = dataclasses.field(metadata={"static": True})

    def divides(self, whole: int) -> bool:
        return whole % (self.blocks * self.length) == 0

    def narrow(self, whole: int) -> int:
        """The slice's size in a dimension of size `whole`."""
        return whole // self.length * self.size

    def take(self, x: Any, dim: int) -> jax.Array:
        if self.blocks == 1:  # Avoid a reshape, since XLA may make a slice once in each shape.
            unit = x.shape[dim] // self.length
            return jax.lax.dynamic_slice_in_dim(x, self.start * unit, self.size * unit, dim)
        x = self._in_units(x, dim, self.length)
        return _merged(jax.lax.dynamic_slice_in_dim(x, self.start, self.size, dim + 1), dim)

    def put(self, whole: Any, part: Any, dim: int) -> jax.Array:
        """`whole` with `part` in this slice's place. The axis must be one block."""
        start = self.start * (whole.shape[dim] // self.length)
        return jax.lax.dynamic_update_slice_in_dim(whole, part, start, dim)

    def to_whole(self, index: jax.Array, whole: int) -> jax.Array:
        """Positions in the slice, as positions in a dimension of size `whole`."""
        block, share = whole // self.blocks, self.narrow(whole) // self.blocks
        first = (self.start * (block // self.length)).astype(index.dtype)
        return first + (index if self.blocks == 1 else index // share * block + index % share)

    def from_whole(self, index: jax.Array, whole: int) -> tuple[jax.Array, jax.Array]:
        """The inverse of `to_whole`, and a mask of the positions that lie in the slice."""
        block, share = whole // self.blocks, self.narrow(whole) // self.blocks
        offset = index % block - (self.start * (block // self.length)).astype(index.dtype)
        return index // block * share + offset, (offset >= 0) & (offset < share)

    def stack(self, x: Any, dim: int) -> tuple[jax.Array, jax.Array | None]:
        """All slices of this size, stacked, and the remainder if there is one."""
        count, rest = divmod(self.length, self.size)
        x, left = self._in_units(x, dim, self.length), None
        if rest:
            x, left = jax.lax.split(x, (count * self.size, rest), dim + 1)
        stacked = jnp.moveaxis(_reshaped(x, dim + 1, 1, (count, self.size)), dim + 1, 0)
        return _merged(stacked, dim + 1), None if left is None else _merged(left, dim)

    def join(self, stacked: jax.Array, left: jax.Array | None, dim: int) -> jax.Array:
        """The inverse of `stack`."""
        x = jnp.moveaxis(self._in_units(stacked, dim + 1, self.size), 0, dim + 1)
        x = _reshaped(x, dim + 1, 2, (len(stacked) * self.size,))
        if left is not None:
            left = self._in_units(left, dim, self.length % self.size)
            x = jax.lax.concatenate([x, left], dim + 1)
        return _merged(x, dim)

    def _in_units(self, x: Any, dim: int, units: int) -> jax.Array:
        """Reshape dimension `dim` into three: blocks, units, and the elements of a unit."""
        return _reshaped(x, dim, 1, (self.blocks, units, x.shape[dim] // self.blocks // units))


def _merged(x: jax.Array, dim: int) -> jax.Array:
    blocks, units, elements = x.shape[dim : dim + 3]
    return _reshaped(x, dim, 3, (blocks * units * elements,))


def _reshaped(x: Any, dim: int, count: int, sizes: Sequence[int]) -> jax.Array:
    """Reshape `count` dimensions from `dim` on into `sizes`. The first keeps its sharding."""
    shape, sharding = (*x.shape[:dim], *sizes, *x.shape[dim + count :]), jax.typeof(x).sharding
    if not any(sharding.spec):
        return jax.lax.reshape(x, shape)
    spec = tuple(sharding.spec)
    spec = (*spec[: dim + 1], *[None] * (len(sizes) - 1), *spec[dim + count :])
    return jax.lax.reshape(x, shape, out_sharding=sharding.update(spec=jax.P(*spec)))
