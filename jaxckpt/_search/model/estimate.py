"""What the model expects of a recipe, and which of several estimates are worth keeping."""

import itertools
import operator
from typing import Any, NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """The memory and extra time of a span. Fields are numbers, or arrays for many estimates."""

    kept: Any = 0.0  # Bytes held from the span's forward pass until its backward pass.
    peak: Any = 0.0  # The most bytes held at once, `kept` included.
    seconds: Any = 0.0  # Time beyond the plain program's.
    flops: Any = 0.0  # Matmul and convolution FLOPs beyond the plain program's.
    host: Any = 0.0  # Bytes offloaded.

    def then(self, later: "Estimate") -> "Estimate":
        """Join this span to `later`, which runs forward and backward while this `kept` waits."""
        return Estimate(
            kept=self.kept + later.kept,
            peak=np.maximum(self.peak, self.kept + later.peak),
            seconds=self.seconds + later.seconds,
            flops=self.flops + later.flops,
            host=self.host + later.host,
        )

    def plus(
        self, *, kept: Any = 0, peak: Any = 0, seconds: Any = 0, flops: Any = 0, host: Any = 0
    ) -> "Estimate":
        return Estimate(*map(operator.add, self, (kept, peak, seconds, flops, host)))

    def at(self, *index: Any) -> "Estimate":
        """Index each field, to pick from an estimate of arrays."""
        return Estimate(*[field[index] for field in self])

    @staticmethod
    def stack(estimates: "list[Estimate]") -> "Estimate":
        """Combine single estimates into one estimate of arrays."""
        numbers = np.fromiter(itertools.chain.from_iterable(estimates), float)
        return Estimate(*numbers.reshape(-1, len(Estimate._fields)).T)

    def unstack(self) -> "list[Estimate]":
        return [Estimate(*numbers) for numbers in np.array(self).T.tolist()]


def frontier(size: np.ndarray, seconds: np.ndarray, most: int) -> np.ndarray:
    """The Pareto frontier: the indices of the points that no other beats in both size and time,
    leanest first. If there are more than `most`, they are thinned evenly in the log of size."""
    if len(size) == 1:
        return np.zeros(1, int)
    size = size - min(size.min(), 0)  # A span that offloads its input keeps less than nothing.
    # Of equal sizes, the faster is first.
    tie_break = 1 + 1e-9 * seconds / (np.abs(seconds).max() + 1e-30)
    order = np.argsort((size + 1) * tie_break)
    times = seconds[order]
    is_faster_than_all_leaner = np.ones(len(times), bool)
    is_faster_than_all_leaner[1:] = times[1:] < np.minimum.accumulate(times)[:-1]
    best = order[is_faster_than_all_leaner]
    if len(best) <= most:
        return best
    logs = np.log1p(size[best])
    marks = np.linspace(logs[0], logs[-1], most)
    last_within_mark = np.maximum(np.searchsorted(logs, marks, side="right") - 1, 0)
    return best[np.unique(last_within_mark)]
