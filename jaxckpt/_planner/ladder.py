"""Finding the fastest recipe that really fits, in few compilations.

The model's frontier is thinned to a ladder that does not depend on the budget: rungs from the plain
program down to the leanest, of which every few are stations. A budget walks from station to station
until one fits and the next faster does not, then tries the rungs between those two, corrected by
the model's error at the station. Every test on the way is one that a larger budget passes too, so a
larger budget never ends on a slower rung, however unevenly the compiler behaves.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._planner.check import Memory
from jaxckpt._planner.recipe import Choice, frontier

_STATION_RATIO = 1.2
_FEWEST_STATIONS = 6
_RUNGS_PER_STATION = 4
_MOST_TRIES_FOR_LEAST = 5
_LEAST_ERROR = 0.9
_USUAL_ERROR = 1.08  # Compiled temporaries over modelled ones.


class Candidate(NamedTuple):
    peak: float  # Modelled temporaries.
    overhead: float
    choice: Choice


def model_scale(compiled: Memory, plain: Candidate) -> float:
    """Where the compiler needs less than the model (sharded values, say), it does throughout."""
    return min(compiled.temporaries / max(plain.peak, 1), 1)


class Ladder:
    def __init__(
        self, pool: Sequence[Candidate], measure: Callable[[Choice], Memory], optional: bool = False
    ) -> None:
        """The fastest of `pool` recomputes nothing. An `optional` ladder is tried after another,
        and only its rungs that the model gives a chance are compiled."""
        self._least_error = _LEAST_ERROR if optional else 0.0
        peaks, overheads = np.array([candidate[:2] for candidate in pool], float).T
        options = [pool[at] for at in frontier(peaks, overheads, len(pool))]
        self._measure, self._leanest = measure, options[0]
        plain = measure(options[-1].choice)
        self._fixed = plain.peak - plain.temporaries
        self._scale = model_scale(plain, options[-1])
        span = math.log(max(options[-1].peak, 1) / max(options[0].peak, 1))
        stride = min(math.log(_STATION_RATIO), span / _FEWEST_STATIONS)

        # Of the candidates within one step of each other in memory, the fastest makes the rung.
        steps: dict[int, Candidate] = {}
        for option in options[:-1]:
            height = math.log(max(option.peak, 1) / max(options[0].peak, 1))
            steps[int(_RUNGS_PER_STATION * height / (stride or 1) + 0.5)] = option
        heights = sorted(steps, reverse=True)
        self._rungs = [options[-1], *(steps[height] for height in heights)]
        leanest = {height // _RUNGS_PER_STATION: at for at, height in enumerate(heights, 1)}
        self._stations = [0, *leanest.values()]

    def least(self) -> Candidate:
        """The candidate that needs the least memory."""
        rung = self._stations[self._least_station()]
        peak = self._memory(rung).peak
        # The last rung is the fastest of several. Where the model is off, try the leanest of them.
        off = peak > self._expect(len(self._rungs) - 1, 1.1)
        return (
            self._leanest
            if off and self._measure(self._leanest.choice).peak < peak
            else self._rungs[rung]
        )

    def improve(self, best: Candidate | None, budget: int) -> Candidate | None:
        """The faster of `best` and what is found within `budget`."""
        if best is None:
            return self.fit(budget)
        faster = (at for at, rung in enumerate(self._rungs) if rung.overhead < best.overhead)
        if all(self._expect(at, self._least_error) > budget for at in faster):
            return best
        return min(best, self.fit(budget) or best, key=lambda candidate: candidate.overhead)

    def fit(self, budget: int) -> Candidate | None:
        """The fastest candidate found within `budget`, or None."""
        stations, last = self._stations, len(self._stations) - 1
        likely = (s for s in range(1, last) if self._expect(stations[s], _USUAL_ERROR) <= budget)
        station = next(likely, last)
        while station < last and not self._memory(stations[station]).fits(budget):
            station += 1
        if station == last:
            station = self._least_station()
            if not self._memory(stations[station]).fits(budget):
                return None
        while station and self._fits(stations[station - 1], budget, stations[station]):
            station -= 1
        known = stations[station]
        between = range(stations[station - 1] + 1 if station else 0, known)
        return self._rungs[next((at for at in between if self._fits(at, budget, known)), known)]

    def _least_station(self) -> int:
        """The leanest station, unless the model is so wrong there that a faster one may beat it."""
        peaks = {0: self._memory(0).peak}
        for station in range(len(self._stations) - 1, 0, -1)[:_MOST_TRIES_FOR_LEAST]:
            rung, best = self._stations[station], min(peaks, key=peaks.__getitem__)
            if len(peaks) > 1 and (self._expect(rung, 1.1) >= peaks[best] or best > station + 2):
                break
            peaks[station] = self._memory(rung).peak
        return min(sorted(peaks), key=peaks.__getitem__)

    def _fits(self, rung: int, budget: int, known: int) -> bool:
        """Whether `rung` fits. It is compiled only if the error at the `known` rung gives hope."""
        modelled = self._scale * self._rungs[known].peak
        error = max(self._memory(known).temporaries / max(modelled, 1), self._least_error)
        return self._expect(rung, error) <= budget and self._memory(rung).fits(budget)

    def _memory(self, rung: int) -> Memory:
        return self._measure(self._rungs[rung].choice)

    def _expect(self, rung: int, error: float) -> float:
        return self._fixed + error * self._scale * self._rungs[rung].peak
