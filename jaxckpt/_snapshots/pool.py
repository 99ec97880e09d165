"""A pool of reusable host buffers, which saves the system from mapping fresh pages."""

import collections
import math
import threading
from typing import Any

import numpy as np

from jaxckpt._config import MemoryOptimizationConfig


class BufferPool:
    def __init__(self, memory: MemoryOptimizationConfig) -> None:
        self.hits = self.misses = 0
        self._threshold = (
            memory.pool_frequency_threshold if memory.enable_memory_pooling else math.inf
        )
        self._asked: collections.Counter[int] = collections.Counter()
        self._free: dict[int, list[np.ndarray]] = {}  # Free buffers by size, stalest size first.
        self._largest = 0
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(size * len(buffers) for size, buffers in self._free.items())

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            self._asked[size] += 1
            if free := self._free.get(size):
                self.hits += 1
                buffer = free.pop()
            else:
                self.misses += 1
                buffer = np.empty(size, np.uint8)
        return np.ndarray(shape, dtype, buffer)

    def give_back(self, arrays: list[Any]) -> None:
        """Keep the buffers of frequent sizes, up to the bytes of the largest snapshot so far."""
        with self._lock:
            self._largest = max(self._largest, sum(array.nbytes for array in arrays))
            for array in arrays:
                if self._asked[size := array.nbytes] >= self._threshold:
                    self._free[size] = self._free.pop(size, [])
                    self._free[size].append(array.base)
            excess = sum(size * len(free) for size, free in self._free.items()) - self._largest
            for size, free in self._free.items():
                while free and excess > 0:
                    free.pop()
                    excess -= size

    def clear(self) -> None:
        with self._lock:
            self._free.clear()
