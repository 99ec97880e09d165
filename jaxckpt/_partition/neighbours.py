"""An operation with a halo, on devices that each hold a band of its rows.

Each device gets the few rows that it lacks from the device before it and the one after it. A row
always comes from the device that owns it, so a repeated row keeps its cotangent of 0.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.graph_axes import operation_of
from jaxckpt._axes.halos.halo_axes import halos_by_rule
from jaxckpt._axes.halos.strip import picked, rows_from
from jaxckpt._axes.split import Split
from jaxckpt._common.dtypes import is_coarse
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.halos import Edge, Halo, Rows


class _Devices(NamedTuple):
    """The devices, as a halo's `Trips`."""

    position: Any

    def of(self, rows: Rows) -> Rows:
        return rows

    def pick(self, table: np.ndarray) -> Any:
        return picked(table, self.position)


class _Band(NamedTuple):
    """What the devices read of one operand."""

    dim: int
    reads: Rows
    split: Split | None  # None if every device has the whole operand.
    before: int = 0  # How many rows come from the device before.
    after: int = 0

    @classmethod
    def of(cls, dim: int, length: int, reads: Rows, split: Split) -> "_Band":
        if not split.can_split(length):
            return cls(dim, reads, None)
        own = split.along(length)
        size, real = own.narrow(length), reads.within(length)
        starts = size * np.arange(split.count)
        before, after = (
            int(rows[real.sizes > 0].max(initial=0))
            for rows in (starts - real.starts, real.stops - starts - size)
        )
        return (
            cls(dim, reads, own, before, after)
            if max(before, after) <= size
            else cls(dim, reads, None)
        )

    def window(self, x: Any, devices: _Devices) -> Any:
        if (split := self.split) is None:
            return _cut(x, self.dim, self.reads, devices)
        size, pairs = x.shape[self.dim], [(at, at + 1) for at in range(split.count - 1)]
        starts = size * np.arange(split.count)
        if not split.is_even:  # Drop the repeated rows of the last part.
            repeats = np.maximum(starts + size - split.length, 0)
            x = _cut(x, self.dim, Rows(repeats, repeats + size), devices)
        pieces = [x]
        if self.before:
            last = jax.lax.slice_in_dim(x, size - self.before, size, axis=self.dim)
            pieces.insert(0, jax.lax.ppermute(last, split.axis, pairs))
        if self.after:
            first = jax.lax.slice_in_dim(x, 0, self.after, axis=self.dim)
            pieces.append(jax.lax.ppermute(first, split.axis, [pair[::-1] for pair in pairs]))
        wide = jax.lax.concatenate(pieces, self.dim)
        return _cut(wide, self.dim, self.reads.shifted(self.before - starts), devices)


def _cut(x: Any, dim: int, rows: Rows, devices: _Devices) -> Any:
    return rows_from(x, dim, rows.starts, int(rows.sizes[0]), devices.position)


@dataclasses.dataclass(frozen=True, eq=False)
class WithNeighbours:
    """A mapping's `inside` that makes each device's `rows` of the result."""

    halo: Halo
    rows: Rows
    bands: dict[int, _Band]  # By the operand's position.

    @property
    def sent(self) -> list[tuple[int, int]]:
        """For each exchange with a neighbour, the operand's position and the count of rows."""
        bands = self.bands.items()
        return [(at, rows) for at, band in bands for rows in (band.before, band.after) if rows]

    def bind(self, node: Node, operands: Sequence[Any], index: Any) -> Sequence[Any]:
        def bind(params: Any, operands: list[Any]) -> Sequence[Any]:
            return node.with_params(**params).with_fast_layouts().bind(operands)

        devices = _Devices(index)
        with node.context():
            windows = [band.window(operands[at], devices) for at, band in self.bands.items()]
            operands = replaced(operands, list(self.bands), windows)
            return self.halo.run(node.params, operands, self.rows, devices, bind)


class FromOneDevice(NamedTuple):
    """A mapping's `inside` for a crop that lies within one part. The other devices make zeros."""

    dim: int
    owner: int
    start: int  # Where that device's part begins.

    def bind(self, node: Node, operands: Sequence[Any], index: Any) -> Sequence[Any]:
        moved = {
            name: tuple(
                x - self.start * (dim == self.dim) for dim, x in enumerate(node.params[name])
            )
            for name in ("start_indices", "limit_indices")
        }
        (edge,) = node.with_params(**moved).bind(operands)
        with node.context():
            return [jnp.where(index == self.owner, edge, jnp.zeros_like(edge))]


def with_neighbours(graph: Graph, node: Node, split: Split) -> Iterator[AxisMapping]:
    """The node's mappings that have a halo, as devices can run them."""
    if not node.primitive.halo_rule or not (operation := operation_of(node)):
        return
    if jnp.issubdtype(dtype := operation.result_type.dtype, jax.dtypes.extended):
        return
    if any(is_coarse(graph.avals[value].dtype) for value in (*node.inputs, *node.outputs)):
        return  # An edge row's cotangent comes in two parts, and 8 bits are too coarse for that.
    for mapping in halos_by_rule(graph, node):
        if isinstance(mapping.halo, Edge) and jnp.issubdtype(dtype, jnp.number):
            yield from _of_edge(mapping.halo, operation.inputs[0][mapping.halo.dim], split)
        elif isinstance(dim := mapping.outputs[0], int) and not mapping.halo.in_order:
            yield from _of_bands(mapping, operation.inputs, operation.outputs[0][dim], split)


def _of_edge(edge: Edge, length: int, split: Split) -> Iterator[AxisMapping]:
    if split.can_split(length):
        size = split.along(length).narrow(length)
        if (owner := edge.first // size) == (edge.stop - 1) // size:
            inside = FromOneDevice(edge.dim, owner, min(owner * size, length - size))
            yield AxisMapping((edge.dim,), (Partial.SUM,), inside)


def _of_bands(
    mapping: AxisMapping, shapes: Sequence[Sequence[int]], length: int, split: Split
) -> Iterator[AxisMapping]:
    if not split.can_split(length):
        return
    halo, size = mapping.halo, split.along(length).narrow(length)
    starts = np.minimum(size * np.arange(split.count), length - size)
    rows = Rows(starts, starts + size)
    bands = {
        at: _Band.of(dim, shapes[at][dim], halo.reads(at, rows), split)
        for at, dim in enumerate(mapping.inputs)
        if isinstance(dim, int)
    }
    sizes = [band.reads.sizes for band in bands.values()]
    if not (starts % halo.unit).any() and all(x.min() == x.max() > 0 for x in sizes):
        inputs = (
            x if at in bands and bands[at].split else None for at, x in enumerate(mapping.inputs)
        )
        yield AxisMapping(tuple(inputs), mapping.outputs, WithNeighbours(halo, rows, bands))
