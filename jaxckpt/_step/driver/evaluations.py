"""The compiled evaluations of a step, each kept for as long as its loss function lives."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from jaxckpt._common.trees import IdentityKey, has_hash
from jaxckpt._step.driver.runner import Runner

_MOST_HELD = 4


class Evaluations:
    def __init__(self) -> None:
        # From the `id`s of a function's parts to weak references to them, and to its runners.
        self._kept: dict[tuple[int, ...], tuple[list[Any], dict[object, Runner]]] = {}
        # The runners of the newest functions that are hashed by value or allow no weak reference.
        self._held: dict[Hashable, dict[object, Runner]] = {}

    def of(self, loss_fn: Callable[..., Any]) -> dict[object, Runner]:
        parts: tuple[object, ...] = (loss_fn,)
        if inspect.ismethod(loss_fn):  # A bound method is new each time, but its parts are not.
            parts = loss_fn.__func__, loss_fn.__self__
        elif type(loss_fn).__hash__ is not object.__hash__ and has_hash(loss_fn):
            return self._hold(loss_fn)
        identity, own = tuple(map(id, parts)), weakref.ref(self)

        def forget(_: object) -> None:
            if (evaluations := own()) is not None:
                evaluations._kept.pop(identity, None)

        if identity not in self._kept:
            try:
                self._kept[identity] = [weakref.ref(part, forget) for part in parts], {}
            except TypeError:
                return self._hold(tuple(map(IdentityKey, parts)))
        return self._kept[identity][1]

    def _hold(self, key: Hashable) -> dict[object, Runner]:
        runners = self._held[key] = self._held.pop(key, {})
        if len(self._held) > _MOST_HELD:
            del self._held[next(iter(self._held))]
        return runners
