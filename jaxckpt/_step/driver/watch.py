"""Watching what becomes of a step's updates, without waiting for the device."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._graph.source import level_of_user
from jaxckpt._skips import MOST_IN_A_ROW, Streak
from jaxckpt._step.program.update import UpdateFate

_IN_FLIGHT = 32  # JAX lets no more calls than this wait for a device.


class SkipWatch:
    """Counts skipped updates from each call's `FATE`. With no skips, it reads one in a hundred."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths  # The parameters' paths.
        self.unread: list[Any] = []
        self._streak, self._weightless = Streak(), 0

    def check(self) -> None:
        """Raise if too many updates in a row were skipped."""
        count = MOST_IN_A_ROW - self._streak.length
        if len(self.unread) < count:
            return
        # Several processes must all stop at the same call.
        last = self.unread[count - 1]
        is_alone = last.is_fully_addressable
        if last.is_ready() if is_alone else len(self.unread) >= count + _IN_FLIGHT:
            calls, self.unread = self.unread[:count], self.unread[count:]
            self._read(calls)
            self._streak.check("train_step", self._paths)

    def _read(self, calls: list[Any]) -> None:
        """Count the skips among `calls` since the last applied update. The worst replica counts."""
        skipped, weightless, leaves = 0, 0, set[int]()
        for call in reversed(calls):
            shards = jax.device_get([shard.data for shard in call.addressable_shards])
            fate, *suspects = np.concatenate([np.atleast_2d(x) for x in shards]).max(0)
            if fate == UpdateFate.APPLIED:
                self._streak.clear()
                self._weightless = 0
                break
            skipped += fate == UpdateFate.SPOILED
            weightless += fate == UpdateFate.WEIGHTLESS
            leaves.update(np.flatnonzero(suspects).tolist())
        self._streak.length += int(skipped)
        self._streak.leaves |= leaves
        if self._weightless < MOST_IN_A_ROW <= self._weightless + weightless:
            warnings.warn(
                f"train_step: {MOST_IN_A_ROW} updates in a row were skipped, because Loss.weight "
                "was 0. Check the mask that it is the sum of.",
                stacklevel=level_of_user(),
            )
        self._weightless += int(weightless)
