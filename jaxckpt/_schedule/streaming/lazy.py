"""Arrays that are not on the device: they wait in host memory, or are yet to be computed.

Each can be read whole. Most can also be read some rows at a time, which is how the device works on
an array that is larger than its memory.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.deferred import Deferred, Reader
from jaxckpt._axes.node_parts import bind_part
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Node, nbytes

# Returns its argument, but no sooner than the point of the program that reads it.
Delay = Callable[[Any], Any]


def to_host(array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Host)


def to_device(array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Device)


@dataclasses.dataclass(eq=False, kw_only=True)
class Lazy:
    aval: Any  # The value's type on the device.
    units: int  # Into how many equal runs its rows can be cut. With 1, it is only read whole.
    widest: int  # The bytes of the largest array among this value and those that it is made from.
    sources: frozenset["Parked"] = frozenset()  # The host arrays that a read of this value fetches.
    holds: bool = False  # While deferred, this value keeps a device array of about its size alive.
    exchanges: bool = False  # This value needs a collective, so devices must read the same rows.

    @property
    def is_view(self) -> bool:
        """Whether this is one host array, or is cheaply made from one, as a cast weight is."""
        return len(self.sources) == 1 and not self.holds

    @property
    def nbytes(self) -> int:
        return nbytes(self.aval)


@dataclasses.dataclass(eq=False, kw_only=True)
class Parked(Lazy):
    """An array in host memory."""

    array: Any
    is_scratch: bool = False  # A running sum, which its next version overwrites.

    def __post_init__(self) -> None:
        self.sources = frozenset([self])

    @classmethod
    def of(cls, array: Any, aval: Any, is_divisible: bool = True) -> "Parked":
        """Wrap a host array. If its rows are sharded over devices, it can only be read whole."""
        is_divisible = is_divisible and aval.ndim > 0 and not any(aval.sharding.spec[:1])
        units = max(aval.shape[0], 1) if is_divisible else 1
        return cls(array=array, aval=aval, units=units, widest=nbytes(aval))


@dataclasses.dataclass(eq=False, kw_only=True)
class Rows(Lazy):
    """Consecutive rows of `source`. In `aval`, they may be one dimension, several, or none."""

    source: Lazy
    first: Any
    count: int

    @classmethod
    def of(cls, source: Lazy, first: Any, count: int, aval: Any) -> "Rows | None":
        """A view of `count` rows of `source` from `first`, or None if they cannot be read so."""
        if not source.aval.shape:
            return None
        if isinstance(source, Rows):
            scale, rest = divmod(source.count, source.aval.shape[0])
            if rest or source.aval.ndim < source.source.aval.ndim:
                return None
            first, count, source = source.first + first * scale, count * scale, source.source
        rows, *row = source.aval.shape
        leading = aval.shape[: max(aval.ndim - len(row), 0)]
        if source.units != rows or (*leading, *row) != aval.shape or math.prod(leading) != count:
            return None
        units = leading[0] if leading else 1
        return cls(
            aval=aval,
            units=units,
            widest=source.widest * count // rows,
            sources=source.sources,
            holds=source.holds,
            exchanges=source.exchanges,
            source=source,
            first=first,
            count=count,
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class LazyResult(Lazy, Deferred):
    """A result of a deferred call. The call's mapping, if any, reads each lazy operand by rows."""

    stored: Any = None  # Once it is computed and kept: the device array, or a `Parked`.


def settled(value: Any) -> Any:
    return value.stored if isinstance(value, LazyResult) and value.stored is not None else value


class HostReader(Reader):
    """Reads values in one `window` of their rows, or with None whole, and fetches each only once.

    `buffers` maps the `id` of an array that is being overwritten to its present version, in which
    only the window's rows are sure to be unchanged.
    """

    def __init__(
        self, window: Window | None, delay: Delay, buffers: dict[int, Any] | None = None
    ) -> None:
        super().__init__(self._read_source, window)
        self._delay, self._buffers = delay, buffers or {}
        self._fetched: dict[Lazy, Any] = {}

    def read(self, value: Any, dim: int = 0) -> Any:
        return super().read(settled(value), dim)

    @staticmethod
    def bind(
        node: Node, mapping: AxisMapping, operands: Sequence[Any], window: Window
    ) -> Sequence[Any]:
        if looks_up_rows(node) and mapping.inputs == (0, None, None):
            return [_added_to_rows(node, operands, window)]
        return bind_part(node, mapping, operands, window)

    def _read_source(self, value: Any, dim: int) -> Any:
        if not isinstance(value, Rows | Parked):
            array = value if dim else self._buffers.get(id(value), value)
            return array if self.window is None else self.window.take(array, dim)
        if value not in self._fetched:
            array = self._rows(value) if isinstance(value, Rows) else self._fetch(value)
            self._fetched[value] = array
        return self._fetched[value]

    def _fetch(self, value: Parked) -> Any:
        array, window = self._buffers.get(id(value.array), value.array), self.window
        if window is None:
            return to_device(self._delay(array))
        start = self._delay(jnp.asarray(window.start))
        return to_device(dataclasses.replace(window, start=start).take(array, 0))

    def _rows(self, rows: Rows) -> Any:
        window, shape = self.window, rows.aval.shape
        first, count = rows.first, rows.count
        if window is not None:
            scale, shape = count // window.length, (window.narrow(shape[0]), *shape[1:])
            first, count = first + window.start * scale, window.size * scale
        total = rows.source.aval.shape[0]
        own = None if count == total else Window(first, count, total, 1)
        buffers = self._buffers if rows.count == total else None
        return HostReader(own, self._delay, buffers).read(rows.source).reshape(shape)


def looks_up_rows(node: Node) -> bool:
    """Whether `node` is an embedding's lookup, or the gradient of one."""
    if node.name not in ("gather", "scatter-add"):
        return False
    table, indices = _types(node)[:2]
    _, single_rows, indexed, *batched = node.params["dimension_numbers"]
    if node.name == "gather" and node.params["slice_sizes"][1:] != table.shape[1:]:
        return False
    if jax.dtypes.issubdtype(table.dtype, jax.dtypes.prng_key):  # Keys cannot be added up.
        return False
    is_signed = indices.dtype in (jnp.int32, jnp.int64)
    return tuple(single_rows) == tuple(indexed) == (0,) and not any(batched) and is_signed


def _types(node: Node) -> list[Any]:
    return [var.aval for var in node.eqn.invars]


def _added_to_rows(node: Node, operands: Sequence[Any], window: Window) -> Any:
    """Run a lookup's gradient for the indices in `window`, and drop the others."""
    (part, indices, updates), rows = operands, _types(node)[0].shape[0]
    nearest, modes = jnp.clip(indices, 0, rows - 1), jax.lax.GatherScatterMode
    local, here = window.from_whole(nearest, rows)
    kept = here & ((nearest == indices) | (node.params["mode"] == modes.CLIP))
    # With one index, XLA would merge its read of `part` with a dynamic slice, and lose the bounds
    # of that (github.com/openxla/xla/issues/49121).
    part = jax.lax.optimization_barrier(part) if indices.size == 1 else part
    unpromised = {"unique_indices": False, "indices_are_sorted": False}
    dropping = node.with_params(mode=modes.FILL_OR_DROP, **unpromised)
    return dropping.bind([part, jnp.where(kept, local, len(part)), updates])[0]
