"""Compilations that run while planning goes on. XLA releases Python's lock while it works."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax
import psutil

Compile = Callable[[], jax.stages.Compiled]
Timed = tuple[jax.stages.Compiled, float]  # With the seconds that compiling took.

_CORES_FOR_TWO = 4  # XLA uses more than one for each program.


def has_cores_for_two() -> bool:
    return (psutil.cpu_count() or 1) >= _CORES_FOR_TWO


class Background:
    def __init__(self) -> None:
        self._started: dict[Hashable, Future[Timed]] = {}

    def start(self, key: Hashable, compile: Compile) -> None:
        if key not in self._started:
            pool = ThreadPoolExecutor(1, "jaxckpt-compiler")
            self._started[key] = pool.submit(_timed, compile)
            pool.shutdown(wait=False)

    def running(self) -> int:
        return sum(not each.done() for each in self._started.values())

    def result(self, key: Hashable, compile: Compile) -> Timed:
        """If it was never started, it is compiled on this thread."""
        return self._started.pop(key).result() if key in self._started else _timed(compile)

    @contextlib.contextmanager
    def left_idle(self) -> Iterator[None]:
        """After this block, what was started in vain has ended, and slows nothing that is timed."""
        yield
        wait(self._started.values())
        self._started.clear()


def _timed(compile: Compile) -> Timed:
    started = time.perf_counter()
    return compile(), time.perf_counter() - started
