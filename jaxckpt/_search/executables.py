"""Keeping compiled programs for the next process, under the keys of JAX's persistent cache.

That cache is off by default, and turning it on would change how all of a user's programs compile.
It also writes from the first process only, in place, and with no limit. So unless the user has set
it up, the programs go into jaxckpt's own cache.
"""

import contextlib
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt import _compat
from jaxckpt._search import cache


def kept_on_disk(
    reads: bool = True, least_seconds: float = 0
) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's compilations are stored if they take `least_seconds`, and if
    `reads`, looked up first. A program that is read has the source lines of its first process."""
    is_users = jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache
    if is_users or cache.directory() is None:
        return contextlib.nullcontext()

    def find(program: str, compile: Callable[[], Any], load: Callable[[bytes], Any]) -> Any:
        key = cache.digest(program, jax.process_index(), cache.environment())
        if reads and (data := cache.read(key)) is not None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is then compiled anew.
                return load(zlib.decompress(data))
        began, executable = time.monotonic(), compile()
        if time.monotonic() - began >= least_seconds:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not all can be stored.
                cache.write(key, zlib.compress(executable.serialize(), 1))
        return executable

    return _compat.compiling_through(find)
