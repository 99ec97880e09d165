"""Noticing that a traced function writes to a NumPy array that it has given to JAX.

A trace keeps no copy of such an array. So a loader that reads each weight into one buffer would get
the last weight in every place.
"""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt import _compat
from jaxckpt._errors import FunctionError


@contextlib.contextmanager
def refusing_refills() -> Iterator[None]:
    """Raise at the end if an array that a trace has read no longer holds what was read."""
    reads: list[tuple[np.ndarray, int]] = []

    def note(value: Any) -> None:
        if isinstance(value, np.ndarray) and _may_change(value):
            reads.append((value, _digest(value)))

    with _compat.noting_constants(note), _compat.converting_afresh():
        yield
    for array, digest in reads:
        if _digest(array) != digest:
            raise FunctionError(
                f"step.init: a function that it was given wrote to a NumPy array of shape "
                f"{array.shape} after giving it to JAX, and a trace keeps only the last contents. "
                "Give JAX a copy each time, as in jnp.asarray(buffer.copy())."
            )


def _may_change(buffer: Any) -> bool:
    """Whether the owner of these bytes can write to them. Weights mapped from a file for reading
    cannot, and are not read twice for a digest."""
    if isinstance(buffer, np.ndarray):  # Its owner can always make it writable again.
        return buffer.base is None or _may_change(buffer.base)
    if isinstance(buffer, memoryview):
        return _may_change(buffer.obj)
    return not (isinstance(buffer, bytes | mmap.mmap) and memoryview(buffer).readonly)


def _digest(array: np.ndarray) -> int:
    import xxhash

    return xxhash.xxh3_64_intdigest(np.asarray(array).ravel("K").view(np.uint8).data)
