"""A parallel map that also works while the interpreter exits, when executors refuse work."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

_MOST = 4  # Each holds a part of a snapshot in memory.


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

    helpers = []
    with contextlib.suppress(RuntimeError):  # No thread starts at exit: the caller does it all.
        for _ in range(min(_MOST, os.cpu_count() or 1, len(items)) - 1):
            helper = threading.Thread(target=drain, name="jaxckpt-parts")
            helper.start()
            helpers.append(helper)
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
