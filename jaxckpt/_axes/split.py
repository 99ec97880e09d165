"""A split: an axis in parts of one size. The parts are the trips of a loop, or devices.

Whatever divides an array does so with `take`, and whatever puts parts together does so with
`combine`, or with `gather` if the parts are devices.

If the size does not divide the axis, the last parts move back until they fit, and so repeat rows of
the parts before. Nothing is padded: every row that a part computes on is a real one, at its real
position. A repeated row is left out wherever rows are summed or joined. With 7 rows in 3 parts:

    part 0    0 1 2
    part 1          3 4 5
    part 2           (4 5) 6
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.combining import COMBINING
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import Partial


@dataclasses.dataclass(frozen=True)
class Split:
    """An axis of `length` units in `count` parts. `Window` explains units and blocks."""

    length: int  # In units.
    count: int
    blocks: int = 1
    axis: str | None = None  # The mesh axis, if the parts are devices. Otherwise they run in turn.
    is_flexible: bool = False  # If so, each dimension has a split of its own: see `along`.

    @classmethod
    def equal(cls, count: int, axis: str | None = None) -> Self:
        """A split for any dimension that `count` divides."""
        return cls(count, count, axis=axis)

    @classmethod
    def of_layout(cls, count: int, axis: str) -> Self:
        """A split for dimensions of any size, so that a graph can change from one to another."""
        return cls(count, count, axis=axis, is_flexible=True)

    @classmethod
    def over_devices(cls, rows: int, count: int, axis: str) -> Self:
        return cls(rows if rows % count else count, count, axis=axis)

    @classmethod
    def in_turn(cls, rows: int, most: int, blocks: int = 1) -> Self:
        """The split with the fewest parts that are no larger than `most` parts would be."""
        blocks = math.gcd(max(rows, 1), blocks)
        length = max(rows // blocks, 1)
        count = math.ceil(length / math.ceil(length / most))
        return cls(length if length % count else count, count, blocks)

    @property
    def size(self) -> int:
        return math.ceil(self.length / self.count)

    @property
    def is_even(self) -> bool:
        return self.length == self.count

    @property
    def share(self) -> float:
        return self.size / self.length

    def divides(self, size: int) -> bool:
        return self.length > 1 and size > 0 and size % (self.length * self.blocks) == 0

    def can_split(self, size: int) -> bool:
        """Whether the split `divides` `size`, or is flexible and only its last part has repeats."""
        is_near = 0 < (self.count - 1) * math.ceil(size / self.count) < size
        return self.divides(size) or (self.is_flexible and is_near)

    def along(self, size: int) -> Self:
        """The split of a dimension of this size."""
        is_own = self.is_flexible and size % self.count
        return dataclasses.replace(self, length=size, is_flexible=False) if is_own else self

    def narrow(self, whole: int) -> int:
        return whole // self.length * self.size

    def part_type(self, aval: Any, dim: Any) -> Any:
        """The type of one part of `aval` along `dim`. For any other slice state, `aval` itself."""
        if not isinstance(dim, int):
            return aval
        size = self.along(aval.shape[dim]).narrow(aval.shape[dim])
        return aval.update(shape=(*aval.shape[:dim], size, *aval.shape[dim + 1 :]))

    def window(self, index: Any) -> Window:
        start = index if self.is_even else jnp.minimum(index * self.size, self.length - self.size)
        return Window(start, self.size, self.length, self.blocks)

    def take(self, whole: Any, dim: int, index: Any) -> jax.Array:
        return self.along(whole.shape[dim]).window(index).take(whole, dim)

    def put(self, whole: Any, part: Any, dim: int, index: Any) -> jax.Array:
        return self.window(index).put(whole, part, dim)

    def positions(self, index: int, whole: int) -> np.ndarray:
        """The positions of part `index` in a dimension of size `whole`, which must be one block."""
        start = min(index * self.size, self.length - self.size) * (whole // self.length)
        return start + np.arange(self.narrow(whole))

    def without_repeats(self, x: Any, dim: int, index: Any, fill: Any) -> Any:
        """The part `x`, with `fill` in the rows that an earlier part has too."""
        if self.is_even:
            return x
        block = x.shape[dim] // self.blocks
        units = np.arange(x.shape[dim], dtype=np.int32) % block // (block // self.size)
        is_own = self.window(index).start + units >= index * self.size
        others = [at for at in range(x.ndim) if at != dim]
        return jnp.where(jnp.expand_dims(is_own, others), x, jnp.asarray(fill, x.dtype))

    def combine(self, parts: Any, state: Any, aval: Any) -> jax.Array:
        """The whole value of type `aval`, from all its parts along a new first dimension. `state`
        is the dimension that was split, or the kind of `Partial` that each part is."""
        if isinstance(state, Partial):
            return COMBINING[state].finish(COMBINING[state].merge(parts), aval)
        full, rest = divmod(self.length, self.size)
        last = None
        if rest:
            last = Window(self.size - rest, rest, self.size, self.blocks).take(parts[full], state)
        return self.window(0).join(parts[:full], last, state)

    def gather(self, part: Any, state: Any, aval: Any) -> jax.Array:
        """The whole value, as `combine` gives it, from this device's part and the others'."""
        if state is Partial.SUM:
            return jax.lax.psum(part, self.axis).astype(aval.dtype)
        if isinstance(state, int) and self.is_even:
            return all_gather(part, self.axis, axis=state, tiled=True)
        return self.combine(all_gather(part, self.axis), state, aval)


class PaddedSplit(Split):
    """A split of a stored array over devices. If they do not divide a dimension, its last part
    ends in padding. Padding may become NaN, so no function of these parts is differentiated."""

    def can_split(self, size: int) -> bool:
        return Split.of_layout(self.count, str(self.axis)).can_split(size)

    def along(self, size: int) -> Self:
        return dataclasses.replace(self, length=size if size % self.count else self.count)

    def window(self, index: Any) -> Window:
        return Window(index * self.size, self.size, self.length, 1)

    def take(self, whole: Any, dim: int, index: Any) -> jax.Array:
        missing = -whole.shape[dim] % self.count
        widths = [(0, missing * (at == dim)) for at in range(whole.ndim)]
        return self.along(0).window(index).take(jnp.pad(whole, widths) if missing else whole, dim)

    def without_repeats(self, x: Any, dim: int, index: Any, fill: Any) -> Any:
        if self.is_even:
            return x
        is_real = index * self.size + jax.lax.broadcasted_iota(np.int32, x.shape, dim) < self.length
        return jnp.where(is_real, x, jnp.asarray(fill, x.dtype))

    def gather(self, part: Any, state: Any, aval: Any) -> jax.Array:
        if self.is_even or not isinstance(state, int):
            return super().gather(part, state, aval)
        whole = all_gather(part, self.axis, axis=state, tiled=True)
        return jax.lax.slice_in_dim(whole, 0, self.length, axis=state)


def all_gather(part: Any, axis_name: Any, **options: Any) -> Any:
    """`jax.lax.all_gather`, which by itself cannot lower every gather of keys."""
    if not jnp.issubdtype(jnp.result_type(part), jax.dtypes.prng_key):
        return jax.lax.all_gather(part, axis_name, **options)
    data = jax.lax.all_gather(jax.random.key_data(part), axis_name, **options)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(part))
