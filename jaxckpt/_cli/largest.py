"""`--largest`: the largest size of a model that fits, from few plans.

A plan that fits says little, since the planner trades spare memory for speed. A plan that does not
fit gives the least memory that its size needs. So the search grows until a size is too large, and
then follows the line through two such sizes down to the limit: the secant method, with bisection
where that stalls.

The search assumes that memory grows with the size. That is only roughly so: a size that no slice
divides may need twice as much as its neighbours. So round sizes are tried first, and others only
between two of those.
"""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxckpt._common.sizes import format_bytes
from jaxckpt._errors import BudgetError, FunctionError, JaxckptError
from jaxckpt._plan import Plan

# The sizes to start from, if the function refuses its own default.
_STARTS = sorted({*range(1, 17), 100, 1000, *(odd << n for odd in (1, 3) for n in range(15))})
_CEILING = 2**31 - 1  # JAX indexes with 32 bits.
_OVERSHOOT = 3  # A plan often fits several times the size that the peak so far suggests.
_MOST_GROWTH = 16  # The largest factor in one step, since more layers take longer to compile.
_FLAT_GROWTH = 4096  # If this many times the size needs no more memory, there is no limit.
_SHARE_IN_DOUBT = 0.8  # In doubt, go this share of the way down to the predicted size.
_ROUND_BITS = 5  # A round size has at most this many significant bits.
_EXACT_PLANS = 16  # After this many plans, the answer may be short by `_TOLERANCE`.
_TOLERANCE = 0.01
_FARTHEST = 4096  # How far from a guess sizes are tried one by one.
_MOST_SECONDS_REFUSED = 30  # A refusal takes no compilation, but it may take a trace.


class Largest(NamedTuple):
    value: int
    plan: Plan
    limited_by: str | None  # "memory", "function", or None if no limit was found.
    verdict: str


class LargestSearch:
    """The search for the largest size at which `plan_at` returns a plan.

    `plan_at` raises `BudgetError` if a size is too large. Any other `JaxckptError` means that the
    model refuses that size.
    """

    def __init__(self, name: str, plan_at: Callable[[int], Plan], limit: int) -> None:
        self._name, self._plan_at, self._limit = name, plan_at, limit
        self._best: Plan | None = None
        self._peaks: dict[int, int] = {}  # The peak of each size that fits.
        self._plain_peaks: dict[int, int] = {}
        self._too_large: dict[int, BudgetError] = {}
        self._refused: dict[int, str] = {}
        self._seconds_refused = 0.0
        # The sizes left to try lie strictly between these two.
        self._low, self._high = 0, _CEILING + 1
        self._guesses_low = False  # Whether a size has fitted that was predicted to be too large.

    def run(self, start: int) -> Largest:
        start = min(start, _CEILING)
        first = next((size for size in (start, *_STARTS) if self._try(size)), None)
        if first is None:
            raise FunctionError(
                f"--largest: no value of {self._name} that was tried can be planned. Give it a "
                f"default that works. With {self._name}={start}, {self._refused[start]}"
            )
        gaps: list[int] = []
        while not self._is_done():
            if self._high > _CEILING:
                guess = self._grown()
            else:
                gaps.append(self._high - self._low)
                has_stalled = len(gaps) > 3 and 2 * gaps[-1] > gaps[-4]
                predicted = None if has_stalled else self._extrapolated()
                guess = self._middle() if predicted is None else self._rounded(predicted)
            guess = min(max(guess, self._low + 1), self._high - 1)
            sizes = itertools.chain(_sizes_near(guess, first), self._one_by_one(guess))
            near = (size for size in sizes if self._low < size < self._high)
            if not any(map(self._try, near)):  # The model refuses every size near the guess.
                if self._best is None:
                    self._low = guess
                else:
                    self._high = guess
        return self._result()

    def _one_by_one(self, guess: int) -> Iterator[int]:
        """Sizes outwards from `guess`, for a model that takes only a few, such as squares."""
        for distance in range(1, _FARTHEST):
            if self._seconds_refused > _MOST_SECONDS_REFUSED:
                return
            yield from (guess - distance, guess + distance)

    def _try(self, size: int) -> bool:
        """Plan for `size` and narrow the search. Return False if the model refuses that size."""
        if size in self._refused:
            return False
        start = time.perf_counter()
        try:
            plan = self._plan_at(size)
        except BudgetError as error:
            # A copy, because the traceback would keep the compiled programs alive.
            self._too_large[size] = BudgetError(str(error), error.smallest_bytes)
            self._high = size
            print(f"jaxckpt: {self._shortfall(size)}", file=sys.stderr)
        except JaxckptError as error:
            self._refused[size] = str(error)
            self._seconds_refused += time.perf_counter() - start
            return False
        else:
            self._peaks[size], self._plain_peaks[size] = plan.peak_bytes, plan.baseline_bytes
            self._low, self._best = size, plan
            peak = format_bytes(plan.peak_bytes)
            print(f"jaxckpt: {self._name}={size} fits, in {peak}", file=sys.stderr)
        return True

    def _is_done(self) -> bool:
        gap = self._high - self._low
        if gap <= 1:
            return True
        if self._high > _CEILING:
            plain = self._plain_peaks
            far_below = (size for size in plain if size * _FLAT_GROWTH <= self._low)
            return any(plain[size] >= plain[self._low] for size in far_below)
        plans = len(self._peaks) + len(self._too_large)
        return plans >= _EXACT_PLANS and gap <= _TOLERANCE * self._low

    def _grown(self) -> int:
        """A multiple of the largest size that fits, so that it keeps that size's divisors."""
        factor = _OVERSHOOT * self._limit // max(self._peaks[self._low], 1)
        return self._low * min(max(factor, 2), _MOST_GROWTH)

    def _extrapolated(self) -> int | None:
        """The size at which the leanest plan should reach the limit, or None if unknown."""
        points = [(size, self._too_large[size].smallest_bytes) for size in sorted(self._too_large)]
        if not points or points[0][1] <= self._limit:  # The device's memory did not run out.
            return None
        if len(points) == 1:  # The smallest size that fits had the least room to spend.
            points.append(min(self._peaks.items(), default=(0, 0)))
        (size, peak), (other_size, other_peak) = points[:2]
        slope = (other_peak - peak) / (other_size - size)
        if slope <= 0:  # This happens beside a size that divides badly.
            return None
        excess = (peak - self._limit) / slope
        self._guesses_low |= self._best is not None and size - excess < self._low
        # If in doubt aim high, since only a size that is too large improves the next guess.
        if self._guesses_low or len(self._too_large) == 1:
            excess *= _SHARE_IN_DOUBT
        guess = math.floor(size - excess)
        if self._best is None:
            return max(guess, 1)
        spare = math.floor((self._limit - self._best.peak_bytes) / slope)  # Room for a larger size.
        return max(guess, self._low + spare) if guess >= self._low else None

    def _rounded(self, size: int) -> int:
        """A round size beside `size` if one is left to try, or else `size`."""
        step = 2 ** max(size.bit_length() - _ROUND_BITS, 0)
        below = size - size % step
        return next((x for x in (below, below + step) if self._low < x < self._high), size)

    def _middle(self) -> int:
        """The roundest size near the middle of the range that is left."""
        quarter = (self._high - self._low) // 4
        bottom, top = self._low + quarter, self._high - 1 - quarter
        ever_finer = (top - top % 2**bits for bits in reversed(range(top.bit_length())))
        return next(size for size in ever_finer if size > bottom)

    def _shortfall(self, size: int) -> str:
        needed = self._too_large[size].smallest_bytes
        if needed <= self._limit:  # For instance, the host's memory ran out.
            return f"{self._name}={size} does not fit"
        return f"{self._name}={size} needs {format_bytes(needed, round_up=True)}"

    def _result(self) -> Largest:
        name, value = self._name, self._low
        if self._best is None:
            error = self._too_large[size := min(self._too_large)]
            message = f"--largest: not even {name}={size} fits. {error}"
            raise BudgetError(message, error.smallest_bytes)
        if self._too_large:
            limited_by, reason = "memory", f"{self._shortfall(min(self._too_large))}."
        elif self._high <= _CEILING:
            limited_by = "function"
            cause = self._refused[self._high].partition("\n")[0].removeprefix("plan: ")
            reason = f"There is memory for more, but with {name}={self._high}, {cause}"
        else:
            verdict = f"No limit was found: {name}={value} fits, and nothing larger was tried."
            return Largest(value, self._best, None, verdict)
        verdict = f"The largest that fits is {name}={value}. {reason}"
        return Largest(value, self._best, limited_by, verdict)


def _sizes_near(guess: int, accepted: int) -> Iterator[int]:
    """`guess`, and then ever rounder sizes on both sides, for a model that refuses it.

    The model took the size `accepted`, so any divisor that it demands divides that size. Steps of a
    power of two from `accepted` also reach sizes such as 128 k + 1. Last come the powers of two.
    """
    small = [n for n in range(1, math.isqrt(accepted) + 1) if accepted % n == 0]
    powers = [2**bits for bits in range(guess.bit_length())]
    for step in sorted({*small, *(accepted // n for n in small), *powers}):
        below = guess - (guess - accepted) % step
        yield below
        if below < guess:
            yield below + step
    yield from (powers[-1], 2 * powers[-1])
