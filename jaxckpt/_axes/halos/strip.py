"""The running trip of a loop along one axis with halos, and how it cuts and joins arrays."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.halos.trip_rows import Layout
from jaxckpt._axes.window import Window
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import replaced
from jaxckpt._graph.halos import Rows


class Strip(NamedTuple):
    layout: Layout
    run: range  # The trips that share this code.
    index: Any  # The running trip, counted from the first of `run`.

    def of(self, rows: Rows) -> Rows:
        return Rows(*(ends[self.run.start : self.run.stop] for ends in rows))

    def pick(self, table: np.ndarray) -> Any:
        return picked(table, self.index)

    def start(self, rows: Rows) -> Any:
        return self.pick(self.of(rows).starts)

    def size(self, rows: Rows) -> int:
        return int(rows.stops[self.run.start] - rows.starts[self.run.start])

    def window(self, rows: Rows, length: int) -> Window:
        return Window(jnp.asarray(self.start(rows)), self.size(rows), length, 1)

    def is_trip(self, trip: int) -> Any:
        return jnp.asarray(self.index + self.run.start == trip)

    def is_first(self, rows: Rows) -> Any:
        """Whether the running trip is the first whose window is not empty."""
        return self.is_trip(int(np.argmax(rows.sizes > 0)))

    def fitted(self, wanted: Rows, length: int) -> Rows:
        """Windows within an array of `length` rows, with all of its rows that are `wanted`."""
        size = min(self.size(wanted), length)
        starts = np.clip(wanted.starts, 0, length - size)
        return Rows(starts, starts + size)

    def cropped(self, x: Any, dim: int, held: Rows, wanted: Rows) -> Any:
        """The `wanted` rows of `x`, which is the rows `held`. Any that it lacks are zeros."""
        offsets = self.of(wanted).starts - self.of(held).starts
        return rows_from(x, dim, offsets, self.size(wanted), self.index)


def picked(table: np.ndarray, index: Any) -> Any:
    """`table[index]`, as a constant or by arithmetic where the table allows that."""
    table = table.astype(np.int32) if table.ndim == 1 else table
    if (table == table[0]).all():
        return table[0]
    if table.ndim == 1 and (np.diff(table) == table[1] - table[0]).all():
        return table[0] + (table[1] - table[0]) * index
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def rows_from(x: Any, dim: int, offsets: np.ndarray, size: int, index: Any) -> Any:
    """The `size` rows of `x` from `offsets[index]` on, with zeros for those that lie beyond it."""
    have = x.shape[dim]
    offsets = np.clip(offsets, -size, have)
    low, high = max(-int(offsets.min()), 0), max(int(offsets.max()) + size - have, 0)
    if not isinstance(offset := picked(offsets, index), np.integer):
        return _moving_crop(dim, low, high, size, x, offset)
    return _padded(x, dim, -int(offset), int(offset) + size - have)


def _padded(x: Any, dim: int, low: int, high: int) -> Any:
    """`x` with zeros before and after its rows, or without some rows where a count is negative."""
    if low <= 0 and high <= 0:
        return jax.lax.slice_in_dim(x, -low, x.shape[dim] + high, axis=dim) if low or high else x
    edges = replaced([(0, 0, 0)] * x.ndim, [dim], [(low, high, 0)])
    return jax.lax.pad(x, jax.lax.full((), 0, x.dtype), edges)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def _moving_crop(dim: int, low: int, high: int, size: int, x: Any, offset: Any) -> Any:
    """The `size` rows of `x` from `offset` on, which reach `low` before it and `high` after."""
    padded = _padded(x, dim, low, high)
    return jax.lax.dynamic_slice_in_dim(
        padded, offset + low, size, dim, allow_negative_indices=False
    )


@_moving_crop.defjvp
def _moving_crop_jvp(dim: int, low: int, high: int, size: int, args: Any, tangents: Any) -> Any:
    """The tangent is an update of zeros, so that the cotangent is a crop too. A compiler fuses a
    crop into its reader, where an update needs an array of its own."""
    (x, offset), tangent = args, tangents[0]
    cropped = _moving_crop(dim, low, high, size, x, offset)
    if not is_inexact(x):
        return cropped, np.zeros(cropped.shape, jax.dtypes.float0)
    most = max(x.shape[dim] + high - size, 0)  # No offset is larger.
    rows = most + max(x.shape[dim] + low, size)
    zeros = jnp.zeros_like(x, shape=replaced(x.shape, [dim], [rows]))
    placed = jax.lax.dynamic_update_slice_in_dim(
        zeros, tangent, most - offset, dim, allow_negative_indices=False
    )
    return cropped, jax.lax.slice_in_dim(placed, most, most + size, axis=dim)


# A compiler adds a scatter to a running total in place, where it may first make the whole of an
# update's array. So a block of a whole array is gathered, and its cotangent scattered.
_PROMISES: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "mode": "promise_in_bounds",
}


def take_block(x: Any, blocks: Mapping[int, tuple[Any, int]]) -> Any:
    """The part of `x` that has a start and a size in each dimension of `blocks`."""
    dims, (starts, sizes) = tuple(blocks), zip(*blocks.values(), strict=True)
    shape = replaced(x.shape, dims, sizes)
    if all(isinstance(start, np.integer) for start in starts) or 0 in shape:
        first = replaced([0] * x.ndim, dims, [0 if 0 in shape else int(each) for each in starts])
        return jax.lax.slice(x, first, np.add(first, shape).tolist())
    numbers = jax.lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), dims)
    return jax.lax.gather(x, jnp.stack(starts), numbers, shape, **_PROMISES)


def add_block(total: Any, block: Any, starts: Mapping[int, Any], is_own: Any) -> Any:
    """`total`, with the elements of `block` where `is_own` holds added at `starts`. Booleans and
    keys are written instead, so only one trip may own each."""
    if not jnp.issubdtype(total.dtype, jnp.number):
        place = replaced([np.int32(0)] * total.ndim, list(starts), list(starts.values()))
        old = jax.lax.dynamic_slice(total, place, block.shape)
        return jax.lax.dynamic_update_slice(total, jnp.where(is_own, block, old), place)
    block = block.astype(total.dtype)
    block = block if is_own is True else jnp.where(is_own, block, -jnp.zeros((), total.dtype))
    if not (starts and block.size):
        return total + block if block.size else total
    numbers = jax.lax.ScatterDimensionNumbers(tuple(range(total.ndim)), (), tuple(starts))
    return jax.lax.scatter_add(total, jnp.stack(list(starts.values())), block, numbers, **_PROMISES)
