"""Which tiles attention runs in."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_STRIPS = 4  # Each strip is a loop to compile. With four, a causal mask leaves 5/8 of the work.
_LANES = 128


class Tiles(NamedTuple):
    """The tiles along one axis, for `length` entries from `offset` on. The last tile overlaps the
    one before, if `size` leaves a remainder."""

    length: int
    size: int
    offset: Any = 0

    @property
    def number(self) -> int:
        return math.ceil(self.length / self.size)

    def start(self, index: Any) -> Any:
        return self.offset + jnp.minimum(index * self.size, self.length - self.size)

    def between(self, first: Any, stop: Any) -> tuple[Any, Any]:
        """The first tile, and the one after the last, that cover entries `first` up to `stop`."""
        first, stop = first.astype(np.int32), stop.astype(np.int32)
        return first // self.size, jnp.minimum(-(-stop // self.size), self.number)

    def take(self, array: Any, index: Any, dim: int) -> Any:
        if array.shape[dim] == 1:
            return array
        return jax.lax.dynamic_slice_in_dim(array, self.start(index), self.size, array.ndim + dim)

    def put(self, array: Any, tile: Any, index: Any, dim: int) -> Any:
        if array.shape[dim] == 1:
            return tile
        return jax.lax.dynamic_update_slice_in_dim(array, tile, self.start(index), array.ndim + dim)

    def add(self, array: Any, tile: Any, index: Any, dim: int) -> Any:
        return self.put(array, self.take(array, index, dim) + tile.astype(array.dtype), index, dim)

    def once(self, tile: Any, index: Any, dim: int, fill: float) -> Any:
        """`tile`, with `fill` where it overlaps the tile before."""
        if self.length % self.size == 0:
            return tile
        places = self.start(index) - self.offset + jnp.arange(self.size, dtype=np.int32)
        is_new = places >= index * self.size
        return jnp.where(is_new[:, None] if dim == -2 else is_new, tile, fill)


class Reach(NamedTuple):
    """The keys that can count for each block of queries, as far as that is known before a run."""

    queries: int
    block: int
    firsts: tuple[int, ...]
    stops: tuple[int, ...]

    def of_tiles(self, rows: Tiles) -> tuple[np.ndarray, np.ndarray]:
        starts = np.minimum(np.arange(rows.number) * rows.size, rows.length - rows.size)
        blocks = [slice(x // self.block, -(-(x + rows.size) // self.block)) for x in starts]
        firsts, stops = [min(self.firsts[x]) for x in blocks], [max(self.stops[x]) for x in blocks]
        return np.array(firsts), np.array(stops)


class Strip(NamedTuple):
    """Consecutive tiles of queries that each read equally many keys, and so share a loop."""

    rows: range
    keys: Tiles
    offsets: tuple[int, ...] = (0,)  # The first key of each of `rows`, or one for them all.

    def keys_of(self, index: Any) -> Tiles:
        if len(set(self.offsets)) == 1:
            return self.keys._replace(offset=self.offsets[0])
        offsets = jnp.asarray(self.offsets, np.int32)
        return self.keys._replace(offset=offsets[index - self.rows.start])


class Tiling(NamedTuple):
    rows: Tiles
    strips: tuple[Strip, ...]
    is_static: bool  # If False, each tile of queries finds its keys as it runs.
    visits: float  # How many tiles run, as far as that is known.
    keys_read: float  # How many keys those tiles read together.

    @property
    def keys(self) -> int:
        """The number of keys in the largest tile."""
        return max(strip.keys.size for strip in self.strips)

    @property
    def scores(self) -> int:
        """The number of scores in the largest tile, for one head."""
        return self.rows.size * self.keys

    @property
    def has_whole_rows(self) -> bool:
        """Whether each tile holds all keys that its queries see."""
        return self.is_static and all(strip.keys.number == 1 for strip in self.strips)


def dynamic_tiling(
    queries: int, keys: int, side: int, behind: float, ahead: float, is_spread: bool
) -> Tiling:
    """Square tiles, which are skipped at run time. The band only serves to estimate how many run.
    The queries are taken to be a row's first, or with `is_spread` to lie evenly over the row."""
    rows, columns = Tiles(queries, min(side, queries)), Tiles(keys, min(side, keys))
    starts = np.arange(0, queries, side) * (keys / queries if is_spread else 1)
    first = np.floor(np.clip(starts - behind, 0, keys) / side)
    stop = np.ceil(np.clip(starts + side + ahead, 0, keys) / side)
    count = float(np.clip(stop - first, 1, None).sum())
    return Tiling(rows, (Strip(range(rows.number), columns),), False, count, count * columns.size)


@functools.lru_cache(256)
def static_tiling(reach: Reach, keys: int, size: int, most_keys: int) -> Tiling:
    """Tiles of `size` queries and up to `most_keys` keys, which cover a known `reach`."""
    rows = Tiles(reach.queries, min(size, reach.queries))
    firsts, stops = reach.of_tiles(rows)
    parts = np.array_split(np.arange(rows.number), min(_STRIPS, rows.number))
    strips = []
    for width, alike in itertools.groupby(parts, lambda part: int((stops - firsts)[part].max())):
        part = np.concatenate(list(alike))
        even = math.ceil(width / math.ceil(width / most_keys) / _LANES) * _LANES
        offsets = tuple(np.minimum(firsts[part], keys - width).tolist())
        columns = Tiles(width, min(even, width, most_keys))
        strips.append(Strip(range(int(part[0]), int(part[-1]) + 1), columns, offsets))
    counts = [len(strip.rows) * strip.keys.number for strip in strips]
    read = sum(count * strip.keys.size for count, strip in zip(counts, strips, strict=True))
    return Tiling(rows, tuple(strips), True, sum(counts), read)
