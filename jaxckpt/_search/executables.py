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

Load = Callable[[bytes], Any]


class NotKept(Exception):
    """The cache lacks a program, or it does not load."""


def kept_on_disk(
    reads: bool = True, least_seconds: float = 0
) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's compilations are stored if they take `least_seconds`, and if
    `reads`, looked up first. A program that is read has the source lines of its first process.

    One of several processes reads nothing here: on CPUs, programs that differ even in their source
    lines wait for each other for ever. The processes agree first, and use `only_from_disk`.
    """

    def find(program: str, compile: Callable[[], Any], load: Load) -> Any:
        if reads and jax.process_count() == 1:
            with contextlib.suppress(NotKept):
                return _loaded(program, load)
        began, executable = time.monotonic(), compile()
        if time.monotonic() - began >= least_seconds:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not all can be stored.
                cache.write(_key(program), zlib.compress(executable.serialize(), 1))
        return executable

    return _through(find)


def only_from_disk() -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's compilations are loaded, or else raise `NotKept`."""
    return _through(lambda program, _, load: _loaded(program, load))


def _through(find: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    is_users = jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache
    if is_users or cache.directory() is None:
        return contextlib.nullcontext()
    return _compat.compiling_through(find)


def _key(program: str) -> str:
    return cache.digest(program, jax.process_index(), cache.environment())


def _loaded(program: str, load: Load) -> Any:
    if (data := cache.read(_key(program))) is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return load(zlib.decompress(data))
    raise NotKept
