"""Agreement between processes, through JAX's coordinator and never through the devices."""

import collections
import json
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxckpt import _compat
from jaxckpt._errors import SnapshotError

_PATIENCE_MINUTES = 10
_rounds: collections.Counter[str] = collections.Counter()


def processes_of(array: Any) -> set[int]:
    """The processes that share `array`, or an empty set if this process holds all of it."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return set()
    devices: set[Any] = array.sharding.device_set
    return {device.process_index for device in devices}


class Peers:
    """Processes that make the same calls in the same order on the channel `name`."""

    def __init__(self, name: str, processes: Iterable[int]) -> None:
        self._all = sorted(processes)
        self.rank = self._all.index(jax.process_index()) if self._all else 0
        self._channel = f"jaxckpt/{name.encode(errors='replace').hex()}/{self._all}"

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` and gather every process's result, as JSON. If one fails, all raise."""
        if not self._all:
            return [work()]
        try:
            mine = work()
        except Exception as error:
            self._exchange({"error": f"Process {jax.process_index()} failed: {error}"})
            raise
        answers = self._exchange({"result": mine})
        for answer in answers:
            if "error" in answer:
                raise SnapshotError(answer["error"])
        return [answer["result"] for answer in answers]

    def _exchange(self, message: object) -> list[Any]:
        client = _compat.coordinator()
        turn = _rounds[self._channel]
        _rounds[self._channel] += 1
        keys = [f"{self._channel}/{turn}/{rank}" for rank in range(len(self._all))]
        try:
            client.key_value_set(keys[self.rank], json.dumps(message))
            texts = [client.blocking_key_value_get(key, _PATIENCE_MINUTES * 60_000) for key in keys]
            if turn:  # Every process has answered this turn, and so has read the last one.
                client.key_value_delete(f"{self._channel}/{turn - 1}/{self.rank}")
        except jax.errors.JaxRuntimeError as error:
            raise SnapshotError(
                f"flush: the gradients are shared by processes {self._all}, and not all answered "
                f"in {_PATIENCE_MINUTES} minutes. Call flush on each, with the same directory."
            ) from error
        return [json.loads(text) for text in texts]
