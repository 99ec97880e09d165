"""Choosing over a chain of cuts, by dynamic programming from its end to its start."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxckpt._planner.recipe import Option, Recipe, frontier
from jaxckpt._planner.segments import FLOPS, KEPT, PEAK, SECONDS


@dataclasses.dataclass
class Moves:
    """The ways to get from one cut to a later one."""

    ends: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    estimates: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 4)))
    # Few moves are ever chosen, so their recipes are made on demand.
    recipes: list[Callable[[], Recipe]] = dataclasses.field(default_factory=list)

    def add(
        self, ends: Sequence[int], estimates: np.ndarray, recipes: Sequence[Callable[[], Recipe]]
    ) -> None:
        self.ends = np.append(self.ends, np.asarray(ends, int))
        self.estimates = np.vstack([self.estimates, np.reshape(estimates, (-1, 4))])
        self.recipes.extend(recipes)

    def copy(self) -> "Moves":
        return dataclasses.replace(self, recipes=list(self.recipes))

    def add_options(self, end: int, options: Sequence[Option]) -> None:
        recipes = [functools.partial(tuple, option.recipe) for option in options]
        self.add([end] * len(options), np.array([option[:4] for option in options]), recipes)


class Chain:
    """The frontier of memory against time from each cut to the cut `end`.

    What a move keeps is held while all later moves run, so late moves can afford to keep more.
    Memory is the peak plus `weight` times what is kept, for a chain that runs more than once.
    """

    def __init__(
        self, moves: Sequence[Moves], end: int, *, most: int, weight: float, most_flops: float
    ) -> None:
        self.moves, self.end = moves, end
        self.table = np.zeros((4, end + 1, most))
        self.table[SECONDS] = np.inf  # Marks the unused places.
        self.table[SECONDS, end, 0] = 0
        self.links = np.zeros((end + 1, most, 2), int)  # The move, and the point that follows it.
        for start in reversed(range(end)):
            usable = np.flatnonzero(moves[start].ends <= end)
            first = moves[start].estimates[usable].T[:, :, None]
            rest = self.table[:, moves[start].ends[usable]]
            joined = first + rest
            joined[PEAK] = np.maximum(first[PEAK], first[KEPT] + rest[PEAK])
            joined = joined.reshape(4, -1)
            valid = np.flatnonzero(np.isfinite(joined[SECONDS]) & (joined[FLOPS] <= most_flops))
            size = joined[PEAK, valid] + weight * joined[KEPT, valid]
            best = valid[frontier(size, joined[SECONDS, valid], most)]
            self.table[:, start, : len(best)] = joined[:, best]
            self.links[start, : len(best)] = np.stack([usable[best // most], best % most], -1)

    def estimates(self, start: int) -> np.ndarray:
        """One row for each point of the frontier from `start`, leanest first."""
        return self.table[:, start, np.isfinite(self.table[SECONDS, start])].T

    def recipe(self, start: int, point: int) -> Recipe:
        steps: Recipe = ()
        while start != self.end:
            move, point = self.links[start, point]
            steps += self.moves[start].recipes[move]()
            start = self.moves[start].ends[move]
        return steps
