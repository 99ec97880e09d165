"""How much memory the present machine can really give, on its devices and on its host."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np


def allocator_bytes(stats: Mapping[str, int], to_place: int) -> int:
    """The bytes that an allocator is sure to give, by its `memory_stats()`, or 0 if unknown.

    A GPU's pool that may grow has the whole card as its limit, but cuDNN, NCCL and other processes
    can take the rest first. Only what the pool holds is certain. A pool that was not preallocated
    holds next to nothing, and has a fixed limit. A pool's gaps count only for the `to_place` bytes
    of arrays that are yet to be made.
    """
    limit, held = stats.get("bytes_limit", 0), stats.get("pool_bytes", 0)
    is_preallocated = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    if not (is_preallocated and held):
        return limit
    return min(limit, held - max(_in_gaps(stats) - to_place, 0))


def _in_gaps(stats: Mapping[str, int]) -> int:
    """A pool's free bytes outside its largest free block, if it reports that. A program's
    temporaries are one block, and a GPU's allocator moves no array to make room for it."""
    largest = stats.get("largest_free_block_bytes", 0)
    return largest and stats["pool_bytes"] - stats.get("bytes_in_use", 0) - largest


def machine_bytes() -> int:
    """All of the host's memory, within this process's container if it has a limit."""
    import psutil

    return min([int(psutil.virtual_memory().total), *_container_limits()])


def available_bytes() -> int:
    """The host memory that is still free, within the container's limit if there is one."""
    import psutil

    used = psutil.Process().memory_info().rss
    return min([int(psutil.virtual_memory().available), *(x - used for x in _container_limits())])


def _container_limits() -> list[int]:
    limits = []
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or says "max".
            limits.append(int(Path(path).read_text()))
    return limits


def of_each_process(numbers: Sequence[int]) -> list[list[int]]:
    """Gather `numbers` from every process. Each travels as a pair, as JAX may have 32 bits."""
    from jax.experimental.multihost_utils import process_allgather

    pairs = process_allgather(np.array([divmod(int(x), 2**30) for x in numbers], np.int32))
    return (np.asarray(pairs, np.int64) @ [2**30, 1]).tolist()
