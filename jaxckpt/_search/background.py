"""Compiling on other threads."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax

from jaxckpt._search.variant import Choice

Compile = Callable[[], jax.stages.Compiled]
Timed = tuple[jax.stages.Compiled, float]  # A program, and the seconds that compiling it took.


class Background:
    """Compilations that run while planning goes on. XLA releases Python's lock while it works."""

    def __init__(self) -> None:
        self._started: dict[Choice, Future[Timed]] = {}

    def start(self, key: Choice, compile: Compile) -> None:
        if key not in self._started:
            pool = ThreadPoolExecutor(1, "jaxckpt-compiler")
            self._started[key] = pool.submit(_timed, compile)
            pool.shutdown(wait=False)

    def running(self) -> int:
        return sum(not each.done() for each in self._started.values())

    def result(self, key: Choice, compile: Compile) -> Timed:
        """Wait for the compilation of `key`, or run it on this thread if it was never started."""
        return self._started.pop(key).result() if key in self._started else _timed(compile)

    @contextlib.contextmanager
    def left_idle(self) -> Iterator[None]:
        """At the block's end, wait for unused compilations, so that they slow no later timing."""
        yield
        wait(self._started.values())
        self._started.clear()


def _timed(compile: Compile) -> Timed:
    started = time.perf_counter()
    return compile(), time.perf_counter() - started
