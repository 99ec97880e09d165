"""Rewinding the random generators and files that a call of the user's function has advanced."""

import contextlib
import functools
import gc
import io
import itertools
import mmap
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxckpt._common.trees import IdentityKey
from jaxckpt._errors import FunctionError
from jaxckpt._graph.source import is_user_file

_MOST_OBJECTS = 100_000  # Only the nearest objects are searched, so a large dataset costs little.
_RANGE = type(iter(range(0)))  # The garbage collector does not track range iterators.


def rewinder(fun: Callable[[], Any]) -> Callable[[], None]:
    """A function that puts NumPy's and Python's generators back as they are now: the global ones,
    and those that `fun` can reach, with the files that it can read. It raises if an iterator has
    moved, which cannot be put back."""
    undo: list[Callable[[], Any]] = [
        functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
        functools.partial(random.setstate, random.getstate()),
    ]
    for each in _reachable(fun):
        if type(each) is np.random.RandomState:
            undo.append(functools.partial(each.set_state, each.get_state(legacy=False)))
        elif type(each) is random.Random:
            undo.append(functools.partial(each.setstate, each.getstate()))
        elif issubclass(type(each), np.random.BitGenerator):
            undo.append(functools.partial(setattr, each, "state", each.state))
        elif _is_seekable(each):
            undo.append(_seeking_back(each))
        elif issubclass(type(each), Iterator):
            undo.append(functools.partial(_check_unmoved, each, _position(each)))

    def rewind() -> None:
        for step in undo:
            step()

    return rewind


def _is_seekable(file: Any) -> bool:
    """Whether `file` is open for reading, and can go back."""
    if issubclass(type(file), mmap.mmap):
        return not file.closed
    with contextlib.suppress(ValueError):  # It is closed.
        return issubclass(type(file), io.IOBase) and file.readable() and file.seekable()
    return False


def _seeking_back(file: Any) -> Callable[[], Any]:
    try:
        return functools.partial(file.seek, file.tell())
    except OSError:  # A text file does not tell its place while its lines are iterated.
        return functools.partial(_refuse, file)


def _position(iterator: Iterator[Any]) -> object:
    """How far `iterator` has advanced. For a wrapper, the inner iterator shows that instead."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, *map(IdentityKey, frame.f_locals.values()))
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    if hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    return [*map(IdentityKey, getattr(iterator, "__dict__", {}).values())]


def _check_unmoved(iterator: Iterator[Any], position: object) -> None:
    if _position(iterator) != position:
        _refuse(iterator)


def _refuse(iterator: Iterator[Any]) -> None:
    raise FunctionError(
        "step.init: a function that it was given cannot be traced, and so is called twice, but it "
        f"can reach a {type(iterator).__name__} that cannot be put back. Make that iterator inside "
        "the function, or call the function yourself and give step.init its arrays."
    )


def _reachable(root: object) -> Iterator[Any]:
    found, seen = [root], {id(root)}
    for each in found:
        yield each
        for other in _held_by(each) if len(found) < _MOST_OBJECTS else ():
            if id(other) not in seen and (gc.is_tracked(other) or type(other) is _RANGE):
                seen.add(id(other))
                found.append(other)


def _held_by(holder: Any) -> list[Any]:
    """The objects that `holder` refers to. Only the user's own modules and globals are followed,
    and none of Python's classes, which count their threads and the like."""
    if isinstance(holder, types.ModuleType):
        is_own = is_user_file(vars(holder).get("__file__") or "<frozen")
        return list(vars(holder).values()) if is_own else []
    if isinstance(holder, type):
        is_pythons = str(holder.__module__).partition(".")[0] in sys.stdlib_module_names
        return [] if is_pythons else [*vars(holder).values(), *holder.__bases__]
    if not isinstance(holder, types.FunctionType):  # A file moves the files beneath it itself.
        return [] if _is_seekable(holder) else gc.get_referents(holder)
    names = _names_in(holder.__code__) if is_user_file(holder.__code__.co_filename) else ()
    own = holder.__closure__, holder.__defaults__, holder.__kwdefaults__
    return [*own, *map(holder.__globals__.get, names)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
