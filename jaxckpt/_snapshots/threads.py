"""Running work on other threads. Unlike an executor, this works while the interpreter exits."""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST_THREADS = 4  # Each thread holds a part of a snapshot in memory.


def uninterrupted(work: Callable[[], _T]) -> _T:
    """Call `work` so that Ctrl-C cannot stop it halfway: it runs to its end, or never starts.

    Python runs signal handlers on the main thread alone. So that thread hands the work to another
    and only waits. An interrupt is raised once the work has ended, or at a second Ctrl-C.
    """
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return work()
    todo = [work]
    results: list[_T] = []
    errors: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        with running:
            try:
                if todo:
                    results.append(todo.pop()())
            except BaseException as error:
                errors.append(error)

    thread = threading.Thread(target=run, name="jaxckpt-uninterrupted", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError:  # No thread starts at exit.
            run()
        else:
            thread.join()
    finally:
        with running:  # After an interrupt, wait for work that has begun, and cancel any other.
            todo.clear()
    if errors:
        raise errors.pop()  # Left in the list, the error would keep its frames alive in a cycle.
    return results[0]


def parallel_map(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    todo = collections.deque(enumerate(items))
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                index, item = todo.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                errors.append(error)

    count = min(_MOST_THREADS, os.cpu_count() or 1, len(items)) - 1
    helpers = [threading.Thread(target=drain, name="jaxckpt-parts") for _ in range(count)]
    try:
        with contextlib.suppress(RuntimeError):  # No thread starts at exit: the caller does it all.
            for helper in helpers:
                helper.start()
        drain()
        _join(helpers)
    except BaseException as interrupt:  # No helper may go on writing after its flush has ended.
        errors.append(interrupt)
        _join(helpers)
    if errors:
        raise errors[0]
    return results


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()
