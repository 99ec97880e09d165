"""Which of a run's gradients are worth recording."""

import collections
import math
import statistics

# A spike is a norm above 3 times the median of the last 20 applied updates', once there are 5.
_SPIKE_FACTOR, _SPIKE_WINDOW, _SPIKE_WARMUP = 3.0, 20, 5
_SKIPS_IN_A_ROW = 3  # More would evict the snapshots that explain them.


class Triggers:
    """Picks the steps to record: skipped updates, spikes, and each `every`th update."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._norms: collections.deque[float] = collections.deque(maxlen=_SPIKE_WINDOW)
        self._skips = 0

    def reason(self, norm: float, skipped: bool, step: int) -> str | None:
        """Why to record this step, or None. Call it for every step, in order."""
        self._skips = self._skips + 1 if skipped else 0
        if skipped:
            return "skipped" if self._skips <= _SKIPS_IN_A_ROW else None
        warm = len(self._norms) >= _SPIKE_WARMUP
        spike = warm and norm > _SPIKE_FACTOR * statistics.median(self._norms)
        if math.isfinite(norm):
            self._norms.append(norm)
        if spike:
            return "spike"
        return "interval" if step % self._every == 0 else None
