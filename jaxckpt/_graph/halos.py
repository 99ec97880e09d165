"""Halos: how a window of an operation's result is made from wider windows of its operands.

Here a *row* is a position along the axis, whichever dimension that is. A convolution with three
taps makes rows 8 to 15 from rows 7 to 16, and the two extra rows are its halo. A `Halo` says which
rows are read, and makes a window from them. The caller decides where those rows come from.

A window that is read may reach beyond its array. It then holds arbitrary numbers there, which the
halo replaces by the operation's own padding.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.trees import replaced

Params = Mapping[str, Any]
Bind = Callable[[Params, list[Any]], Sequence[Any]]  # Applies the operation with these parameters.


class Rows(NamedTuple):
    """A window of rows for each trip of a loop."""

    starts: np.ndarray
    stops: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.stops - self.starts

    def shifted(self, by: int) -> "Rows":
        return Rows(self.starts + by, self.stops + by)

    def scaled(self, by: int) -> "Rows":
        return self if by == 1 else Rows(self.starts * by, self.stops * by)

    def in_units(self, unit: int) -> "Rows":
        """The least windows that cover these, counted in units of so many rows."""
        return self if unit == 1 else Rows(self.starts // unit, -(-self.stops // unit))

    def within(self, length: int) -> "Rows":
        return Rows(*(np.minimum(np.maximum(ends, 0), length) for ends in self))

    def equals(self, other: "Rows") -> bool:
        return self is other or all(map(np.array_equal, self, other))


class Trips(Protocol):
    """Trips of a loop that share their code, and so the size of every window."""

    def of(self, rows: Rows) -> Rows:
        """The windows of these trips alone."""

    def pick(self, table: np.ndarray) -> Any:
        """The running trip's entry of a table that has one for each of these trips."""


def is_between(trips: Trips, rows: Rows, first: Any, stop: Any) -> Any:
    """For each row of the running trip's window, whether it lies from `first` to `stop`. Those are
    numbers or tables. None if every row does, on every trip."""
    if (rows.starts >= first).all() and (rows.stops <= stop).all():
        return None
    index = jax.lax.iota(np.int32, int(rows.sizes[0]))
    return (index >= trips.pick(first - rows.starts)) & (index < trips.pick(stop - rows.starts))


def where_rows(mask: Any, dim: int, x: Any, other: Any) -> Any:
    """`x` in the rows along `dim` where `mask` holds, and `other` elsewhere."""
    if mask is None:
        return x
    return jnp.where(jnp.expand_dims(mask, [at for at in range(x.ndim) if at != dim]), x, other)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Halo:
    """The base of all halos. By itself, it reads each operand at the result's own rows."""

    dim: int  # The axis's dimension in the operands that have it.
    unit: int = 1  # A window of the result starts and stops at multiples of this.
    pace: Fraction = Fraction(1)  # How many rows of the result each row of an operand makes.
    # The operation only moves rows, so a window of its result may reach beyond that array too.
    only_moves: bool = False

    in_order: ClassVar[bool] = False  # Whether each window needs the one before it.

    def reads(self, position: int, rows: Rows) -> Rows:
        """The rows of the operand at `position` that these `rows` of the result are made from."""
        return rows

    def run(
        self, params: Params, operands: list[Any], rows: Rows, trips: Trips, bind: Bind
    ) -> Sequence[Any]:
        """Make the running trip's window of `rows`, from operands that are cut as `reads` says."""
        return bind(params, operands)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stencil(Halo):
    """A window that slides over the first operand, as in a convolution, a pool, a pad or a crop.

    The operand is spread out by `dilation`, and `low` rows are put before it. Row i of the result
    then reads `extent` rows from `i * stride` on.
    """

    length: int  # The operand's rows.
    low: int
    stride: int
    extent: int
    dilation: int
    fill: Callable[[list[Any]], Any] | None  # From the operands to the padding's value.
    # From the parameters, the padding before and after a window, and its rows, to new parameters.
    repadded: Callable[[Params, int, int, int], Params]

    def _spread_out(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last position that `rows` read, in the operand once it is dilated."""
        last = (rows.stops - 1) * self.stride + self.extent - 1
        return rows.starts * self.stride - self.low, last - self.low

    def reads(self, position: int, rows: Rows) -> Rows:
        first, last = self._spread_out(rows)
        starts = -(-first // self.dilation)
        return Rows(starts, np.where(rows.sizes > 0, last // self.dilation + 1, starts))

    def run(
        self, params: Params, operands: list[Any], rows: Rows, trips: Trips, bind: Bind
    ) -> Sequence[Any]:
        (first, last), read = self._spread_out(trips.of(rows)), self.reads(0, trips.of(rows))
        low = int(read.starts[0] * self.dilation - first[0])
        high = int(last[0] - (read.stops[0] - 1) * self.dilation)
        x = operands[0]
        if self.fill is not None:
            is_real = is_between(trips, read, 0, self.length)
            x = where_rows(is_real, self.dim, x, self.fill(operands))
        changes = self.repadded(params, low, high, int(read.sizes[0]))
        return bind({**params, **changes}, [x, *operands[1:]])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Edge(Halo):
    """A few rows at one end of an array, as a roll or a mirrored pad takes. A window at the other
    end may need them, so every trip gets them whole."""

    first: int
    stop: int
    is_at_start: bool

    @property
    def rows(self) -> Rows:
        """The edge as the window of a single trip."""
        return Rows(np.array([self.first]), np.array([self.stop]))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Joined(Halo):
    """A concatenation along the axis."""

    offsets: tuple[int, ...]  # Where each operand begins in the result.

    def reads(self, position: int, rows: Rows) -> Rows:
        return rows.shifted(-self.offsets[position])

    def run(
        self, params: Params, operands: list[Any], rows: Rows, trips: Trips, bind: Bind
    ) -> Sequence[Any]:
        result, rows = operands[0], trips.of(rows)
        for x, offset in zip(operands[1:], self.offsets[1:], strict=True):
            result = where_rows(is_between(trips, rows, offset, rows.stops), self.dim, x, result)
        return [result]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Update(Halo):
    """A scatter of one block at a constant place, such as `u.at[1:-1].set(v)`."""

    first: int
    stop: int
    column: int  # Which of the indices is the block's place along the axis.

    def reads(self, position: int, rows: Rows) -> Rows:
        return rows.shifted(-self.first) if position else rows

    def run(
        self, params: Params, operands: list[Any], rows: Rows, trips: Trips, bind: Bind
    ) -> Sequence[Any]:
        x, indices, block = operands
        indices = jnp.where(np.arange(len(indices)) == self.column, 0, indices)
        if self.dim in params["dimension_numbers"].inserted_window_dims:
            params, block = self._for_every_row(params, block, x.shape[self.dim])
        (updated,) = bind(params, [x, indices, block])
        is_updated = is_between(trips, trips.of(rows), self.first, self.stop)
        return [where_rows(is_updated, self.dim, updated, x)]

    def _for_every_row(self, params: Params, row: Any, count: int) -> tuple[Params, Any]:
        """Turn the scatter of one `row`, as in `u.at[0].set(v)`, into that of `count` copies."""
        numbers = params["dimension_numbers"]
        inserted = tuple(dim for dim in numbers.inserted_window_dims if dim != self.dim)
        place = self.dim - sum(dim < self.dim for dim in inserted)
        numbers = numbers._replace(
            inserted_window_dims=inserted, update_window_dims=tuple(range(row.ndim + 1))
        )
        block = jnp.repeat(jnp.expand_dims(row, place), count, place)
        return {**params, "dimension_numbers": numbers}, block


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Resampled(Halo):
    """Rows that are picked or mixed by a constant table, as `jax.image.resize` does."""

    length: int  # The operand's rows.
    firsts: np.ndarray  # For each row of the result, the first row that it or a later one reads.
    lasts: np.ndarray  # For each row of the result, the last row that it or an earlier one reads.
    table: int  # The table's position among the operands.
    # From a window of the result and the window that it reads, to that part of the table.
    part: Callable[[slice, slice], np.ndarray]

    def reads(self, position: int, rows: Rows) -> Rows:
        """Windows of one size read windows of one size, which lie within the operand."""
        starts = self.firsts[np.minimum(rows.starts, len(self.firsts) - 1)]
        sizes = np.where(rows.sizes > 0, self.lasts[rows.stops - 1] + 1 - starts, 0)
        for size in np.unique(rows.sizes):
            sizes[rows.sizes == size] = sizes[rows.sizes == size].max()
        starts = np.minimum(starts, self.length - sizes)
        return Rows(starts, starts + sizes)

    def run(
        self, params: Params, operands: list[Any], rows: Rows, trips: Trips, bind: Bind
    ) -> Sequence[Any]:
        made, read = (zip(*trips.of(x), strict=True) for x in (rows, self.reads(0, rows)))
        parts = [self.part(slice(*a), slice(*b)) for a, b in zip(made, read, strict=True)]
        return bind(params, replaced(operands, [self.table], [trips.pick(np.stack(parts))]))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class InOrder(Halo):
    """An operation whose windows run in turn, each from the state that the one before has left."""

    reverse: bool
    in_order = True


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Cumulative(InOrder):
    """A cumulative sum, or the like. Its state is the last row that it has made."""

    combine: Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(InOrder):
    """A scan along the axis. Its state is its carry."""

    def run(
        self, params: Params, operands: list[Any], rows: Rows, trips: Trips, bind: Bind
    ) -> Sequence[Any]:
        return bind({**params, "length": int(trips.of(rows).sizes[0])}, operands)
