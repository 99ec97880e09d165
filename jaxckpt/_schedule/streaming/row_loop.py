"""Computing lazy values in one loop over their rows, and writing each part to its place."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._axes.combining import COMBINING, FOLDS, neutral, zeros_for_sum
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._schedule.streaming.lazy import Delay, HostReader, Lazy, LazyResult, to_host


class Wanted(NamedTuple):
    value: Lazy
    on_host: bool = False
    old: Any = None  # The array to overwrite, which lies in the same memory.


def compute_in_parts(wanted: Sequence[Wanted], part_bytes: int | None, delay: Delay) -> list[Any]:
    """Compute the `wanted` values. Those that are made from one host array share its fetches."""
    units = math.gcd(*(each.value.units for each in wanted))
    largest = max(each.value.widest for each in wanted)
    if units == 1 or part_bytes is None or largest <= part_bytes:
        reader = HostReader(None, delay)
        arrays = [reader.read(each.value) for each in wanted]
        return [to_host(x) if each.on_host else x for x, each in zip(arrays, wanted, strict=True)]
    # A power of two keeps the parts in line with the tiles in which a device stores rows.
    size = 2 ** int(math.log2(max(units * part_bytes // largest, 1)))
    count, rest = divmod(units, size)

    def add(window: Window, buffers: list[Any]) -> list[Any]:
        pairs = list(zip(wanted, buffers, strict=True))
        olds = {id(x.old): buffer for x, buffer in pairs if not isinstance(_dim(x), Partial)}
        reader = HostReader(window, lambda x: x, olds)
        parts = [reader.read(each.value) for each in wanted]
        parts = jax.lax.optimization_barrier(parts)  # All reading is over before any writing.
        return [_written(*pair, part, window) for pair, part in zip(pairs, parts, strict=True)]

    is_new = [each.old is None or isinstance(_dim(each), Partial) for each in wanted]
    first = [_empty(x) if new else delay(x.old) for x, new in zip(wanted, is_new, strict=True)]
    arrays = jax.lax.fori_loop(
        0, count, lambda at, x: add(Window(at * size, size, units, 1), x), first
    )
    if rest:
        arrays = add(Window(jnp.int32(count * size), rest, units, 1), arrays)
    return [_finished(each, array) for each, array in zip(wanted, arrays, strict=True)]


def _finished(wanted: Wanted, array: Any) -> Any:
    """Cast a finished reduction, which is made on the device, and move it to the host if wanted."""
    if _dim(wanted) not in FOLDS:
        return array
    array = array.astype(wanted.value.aval.dtype)
    return to_host(array) if wanted.on_host else array


def _dim(wanted: Wanted) -> Any:
    """The dimension along which the value's parts lie, or the kind of `Partial` that they are."""
    value = wanted.value
    if isinstance(value, LazyResult) and value.call.mapping:
        return value.call.mapping.outputs[value.position]
    return 0


def _empty(wanted: Wanted) -> Any:
    aval = wanted.value.aval
    if (state := _dim(wanted)) in FOLDS:
        zeros = zeros_for_sum(aval) if state is Partial.SUM else zeros_like_aval(aval)
        return jnp.full_like(zeros, neutral(state, aval.dtype))
    if not wanted.on_host:
        return zeros_like_aval(aval)
    # The compiler would merge zeros with equal ones on the device, and keep them there.
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return to_host(jax.lax.empty(aval.shape, aval.dtype, out_sharding=sharding))


def _written(wanted: Wanted, buffer: Any, part: Any, window: Window) -> Any:
    if (dim := _dim(wanted)) in FOLDS:
        return FOLDS[dim](buffer, COMBINING[dim].finish(part, buffer))
    return window.put(buffer, to_host(part) if wanted.on_host else part, dim)
