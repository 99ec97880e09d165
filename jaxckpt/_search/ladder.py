"""Finding the fastest recipe that really fits, in few compilations.

The model's frontier is thinned to a ladder that does not depend on the budget: rungs from the plain
program down to the leanest, of which every few are stations. A budget walks from station to station
until one fits and the next faster does not, then tries the rungs between those two, corrected by
the model's error at the station. Every test on the way is one that a larger budget passes too, so a
larger budget never ends on a slower rung, however unevenly the compiler behaves.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from jaxckpt._search.measurements import Memory
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.variant import Choice

_STATION_RATIO = 1.2  # The ratio of memory between stations. So rungs are about 5% apart.
_FEWEST_STATIONS = 6
_RUNGS_PER_STATION = 4
_MOST_TRIES_FOR_LEAST = 5
# An error is the compiled temporaries over the modelled ones. These are typical of the benchmarks.
_LEAST_ERROR, _SMALL_ERROR, _LARGE_ERROR = 0.9, 1.04, 1.1
_ERROR_AT_FIRST = 1.12  # The first rung to be compiled should fit, so that few more are needed.
_LEAST_ERROR_OF_GUESS = 0.7  # Where nothing has calibrated the model.
_LITTLE_WORK = 0.015  # As a share of the plain program's.
# Likewise of its time. On a CPU, caches change a program's time by more than the model can tell.
_LITTLE_TIME, _LITTLE_TIME_ON_CPU = 0.005, 0.015
_DOUBT = 1.05  # A rung that gains little must seem to fit with this to spare, to be compiled.
_SAME_ERROR = 0.05  # Two errors in bytes are alike if they differ by less than this share.
_FAR_BEHIND = 1.15  # A ladder whose leanest rung needs this much more than another's is given up.


def pareto_candidates(pool: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that no other beats in both memory and time, leanest first."""
    estimates = Estimate.stack([candidate.estimate for candidate in pool])
    return [pool[at] for at in frontier(estimates.peak, estimates.seconds, len(pool))]


def worth_compiling(pool: Sequence[Candidate], problem: Problem) -> list[Candidate]:
    """The Pareto candidates, less each one for which a leaner one is as good: the leaner does
    hardly more work, and is no slower once the time that its memory saves is counted. The fastest
    stays, since the others are measured against it."""
    (*others, fastest), kept = pareto_candidates(pool), list[Candidate]()
    more_flops = _LITTLE_WORK * problem.gradient_flops
    more_time = little_time(problem)
    for each in others:
        is_matched = bool(kept) and (
            kept[-1].estimate.flops <= each.estimate.flops + more_flops
            and problem.relative_time(kept[-1]) <= problem.relative_time(each) + more_time
        )
        kept += [] if is_matched else [each]
    return [*kept, fastest]


def little_time(problem: Problem) -> float:
    is_cpu = problem.program.target.hardware.platform == "cpu"
    return _LITTLE_TIME_ON_CPU if is_cpu else _LITTLE_TIME


def model_scale(compiled: Memory, plain: Candidate) -> float:
    """The plain program's compiled over modelled temporaries, at most 1. If the compiler needs less
    than the model there (for sharded values, say), it does for every recipe."""
    return 1 if compiled.is_guess else min(compiled.temporaries / max(plain.estimate.peak, 1), 1)


class Ladder:
    def __init__(
        self,
        candidates: Sequence[Candidate],
        measure: Callable[[Choice], Memory],
        start_beside: Callable[[Choice, Choice], None],
        optional: bool = False,
        plain: Candidate | None = None,
        top: Memory | None = None,
        small_gain: float = 0,
    ) -> None:
        """Each of `candidates` is faster than the one before, and the last recomputes nothing. An
        `optional` ladder compiles only the rungs that the model gives a chance. If `plain` is
        given, the model is calibrated on it, and the last candidate compiles only if it may fit.
        `top` is a guess at the last candidate's memory, if that is not worth compiling.
        `small_gain` is the seconds that are not worth a compilation which may fail."""
        self._small_gain = small_gain
        self._least_error = optional * (_LEAST_ERROR_OF_GUESS if top else _LEAST_ERROR)
        *others, fastest = candidates
        self._measure, self._start_beside, self._leanest = measure, start_beside, candidates[0]
        self._top = top or measure((plain or fastest).choice)
        self._fixed = self._top.peak - self._top.temporaries
        self._scale = model_scale(self._top, plain or fastest)

        self._first_station = 0 if top or (plain and plain.choice != fastest.choice) else 1

        def height(candidate: Candidate) -> float:
            return math.log(max(candidate.estimate.peak, 1) / max(self._leanest.estimate.peak, 1))

        station_height = min(math.log(_STATION_RATIO), height(fastest) / _FEWEST_STATIONS) or 1
        # Of the candidates that round to one level, the fastest comes last and makes the rung.
        by_level = {
            int(_RUNGS_PER_STATION * height(candidate) / station_height + 0.5): candidate
            for candidate in others
        }
        levels = sorted(by_level, reverse=True)
        self._rungs = [fastest, *(by_level[level] for level in levels)]
        # A station is the leanest rung of its group of levels, named by its index among the rungs.
        stations = {level // _RUNGS_PER_STATION: rung for rung, level in enumerate(levels, 1)}
        # A rung far below the next is the answer for many budgets, so it is a station too.
        gaps = enumerate(itertools.pairwise(levels), 2)
        lonely = (rung for rung, (above, level) in gaps if above - level >= _RUNGS_PER_STATION)
        self._stations = sorted({0, *stations.values(), *lonely})

    def least(self, to_beat: float = math.inf) -> Candidate:
        """The candidate that needs the least memory, or one that is far from the peak `to_beat`."""
        first = self._memory(self._stations[-1]) if to_beat < math.inf else None
        if first and first.fits(None) and first.peak > _FAR_BEHIND * to_beat:
            return self._rungs[self._stations[-1]]
        rung = self._stations[self._least_station()]
        found = self._memory(rung)
        # The last rung is the fastest of several. Where the model is off, try the leanest of them.
        is_off = not found.fits(int(self._expect(len(self._rungs) - 1, _SMALL_ERROR)))
        if is_off and self._measure(self._leanest.choice).rank < found.rank:
            return self._leanest
        return self._rungs[rung]

    def improve(self, best: Candidate | None, budget: int) -> Candidate | None:
        """The faster of `best` and this ladder's fastest candidate within `budget`."""
        if best is None:
            return self.fit(budget)
        seconds = best.estimate.seconds
        faster = (at for at, rung in enumerate(self._rungs) if rung.estimate.seconds < seconds)
        if all(self._expect(at, self._least_error) > budget for at in faster):
            return best
        return min(best, self.fit(budget) or best, key=lambda candidate: candidate.estimate.seconds)

    def fit(self, budget: int) -> Candidate | None:
        """The fastest candidate found within `budget`, or None."""
        stations, last = self._stations, len(self._stations) - 1
        likely = (
            s
            for s in range(self._first_station, last)
            if self._expect(stations[s], _ERROR_AT_FIRST) <= budget
        )
        station = next(likely, last)
        while station < last:
            rung = stations[station]
            is_sure = self._expect(rung, _LARGE_ERROR) <= budget and rung > 1
            guess = rung - 1 if is_sure else stations[station + 1]
            self._start_beside(self._rungs[rung].choice, self._rungs[guess].choice)
            if self._memory(rung).fits(budget):
                break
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
        """The station that compiles leanest. Faster ones are tried where the model is far off."""
        found = {0: self._top}

        def leanest() -> int:
            """The best station so far. Guessed peaks are all alike, so the model ranks those."""
            return min(found, key=lambda at: (found[at].rank, -at if found[at].is_guess else at))

        for station in range(len(self._stations) - 1, 0, -1)[:_MOST_TRIES_FOR_LEAST]:
            rung, best = self._stations[station], leanest()
            is_hopeless = self._expect(rung, _LARGE_ERROR) >= found[best].peak or best > station + 2
            # A leaner rung may fail where a faster one does not, by what it keeps on the host.
            if len(found) > 1 and is_hopeless and not found[station + 1].crowds_host:
                break
            found[station] = self._memory(rung)
            if self._top.is_guess and len(found) == 3 and self._rises_as_modelled(station):
                break
        return leanest()

    def _rises_as_modelled(self, station: int) -> bool:
        """Whether `station` needs about as much more than the next as the model says. The model's
        error is then a constant, and no faster station will need less."""
        rungs = self._stations[station : station + 2]
        (own, leaner), (a, b) = map(self._memory, rungs), (self._expect(x, 1) for x in rungs)
        slack = max((a - b) / 2, _SAME_ERROR * (leaner.peak - b))
        return own.fits(None) and leaner.fits(None) and own.peak - leaner.peak >= a - b - slack

    def _fits(self, rung: int, budget: int, known: int) -> bool:
        """Whether `rung` fits. It compiles only if the model's error at `known` gives hope."""
        modelled = self._scale * self._rungs[known].estimate.peak
        error = max(self._memory(known).temporaries / max(modelled, 1), self._least_error)
        gain = self._rungs[known].estimate.seconds - self._rungs[rung].estimate.seconds
        error *= _DOUBT if gain < self._small_gain else 1
        return self._expect(rung, error) <= budget and self._memory(rung).fits(budget)

    def _memory(self, rung: int) -> Memory:
        return self._measure(self._rungs[rung].choice)

    def _expect(self, rung: int, error: float) -> float:
        """The peak that `rung` would compile to, if the model had this `error` there."""
        return self._fixed + error * self._scale * self._rungs[rung].estimate.peak
