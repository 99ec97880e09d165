"""Computing real arrays while JAX is tracing."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_new_thread(fun: Callable[..., T], *args: Any) -> T:
    """Return `fun(*args)`, called in a new thread. JAX's traces, meshes and context managers belong
    to a thread, so none of the caller's is active there."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(fun, *args).result()
