"""The host memory that XLA pins for a GPU, which is more than its arrays hold.

XLA's pool grows by regions that double in size and never merge, up to a limit set before JAX
starts. An array must lie within one region. This follows XLA's `bfc_allocator.cc`.
"""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
PREALLOCATE_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
_GIB = 2**30
_FIRST_REGION = 2 * 2**20
_LARGEST_GAP = 128 * 2**20  # An array gets a free block whole, if little of that would be left.


class PoolBytes(NamedTuple):
    needed: int  # A limit under which every array finds a place.
    taken: int  # What is pinned under the limit that is set.


def setting_for(needed: int) -> str:
    """The environment setting that lets the pool take `needed` bytes, and little more."""
    return f"{LIMIT_VARIABLE}={(needed + _LARGEST_GAP) // _GIB + 1}"


def pinned_limit() -> int:
    """The most bytes that XLA pins for one GPU."""
    with contextlib.suppress(KeyError, ValueError):
        return int(os.environ[LIMIT_VARIABLE]) * _GIB
    return (16 if _is_preallocated() else 64) * _GIB


def pool_for(arrays: Sequence[int], temporaries: int = 0) -> PoolBytes:
    """The pool's sizes for these `arrays`, followed by one block of `temporaries`. The arrays may
    be made or restored in another order, so this takes the worst of three orders."""
    if _is_preallocated():
        return PoolBytes(sum(arrays) + temporaries, pinned_limit())
    orders = arrays, sorted(arrays), sorted(arrays, reverse=True)
    needed, taken = map(
        max, zip(*(_unlimited_pool([*x, temporaries]) for x in orders), strict=True)
    )
    return PoolBytes(needed, min(taken, pinned_limit()))


def _is_preallocated() -> bool:
    return os.environ.get(PREALLOCATE_VARIABLE, "").lower() in ("1", "true")


def _unlimited_pool(sizes: Sequence[int]) -> PoolBytes:
    """Simulate a pool with no limit. A limit cuts the last region short, so `needed` leaves room
    there for every array from that region's first on."""
    free: list[int] = []
    region, needed, taken = _FIRST_REGION, 0, 0
    for size in filter(None, sizes):
        if not any(block >= size for block in free):
            is_large_enough = size <= region
            while region < size:
                region *= 2
            free.append(region)
            needed, taken = taken, taken + region
            region *= 2 if is_large_enough else 1
        free.remove(block := min(block for block in free if block >= size))
        free += [block - size] if block - size >= min(size, _LARGEST_GAP) else []
        needed += size
    return PoolBytes(min(needed, taken), taken)
