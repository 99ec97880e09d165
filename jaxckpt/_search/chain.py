"""Choosing a way from the first cut to the last, by dynamic programming from the end backwards.

It is a shortest-path problem with two costs, memory and time. So each cut keeps a whole frontier:
the ways from there to the end that no other way beats in both costs. This generalizes the chain
model of Beaumont et al., "Optimal checkpointing for heterogeneous chains" (2019).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._search.model.estimate import Estimate, frontier

# Few moves are ever chosen, so their recipes are made on demand.
MakeRecipe = Callable[[], tuple[Any, ...]]


class Moves(NamedTuple):
    """Ways to get from the cut `start` to later ones."""

    start: int
    ends: np.ndarray
    estimates: Estimate  # Its fields are arrays, as long as `ends`.
    recipes: Sequence[MakeRecipe]

    @staticmethod
    def between(
        start: int, end: int, estimates: Estimate, recipes: Sequence[MakeRecipe]
    ) -> "Moves":
        """Make moves that all have one end. A field of `estimates` may be one shared number."""
        fields = np.empty((len(estimates), len(recipes)))
        for row, field in zip(fields, estimates, strict=True):
            row[:] = field
        return Moves(start, np.full(len(recipes), end), Estimate(*fields), recipes)

    def where(self, chosen: np.ndarray) -> "Moves":
        recipes = [recipe for recipe, on in zip(self.recipes, chosen, strict=True) if on]
        return Moves(self.start, self.ends[chosen], self.estimates.at(chosen), recipes)


class _Departures(NamedTuple):
    """All moves from one cut."""

    ends: np.ndarray
    estimates: np.ndarray  # The fields of an `Estimate` as rows, so that one call picks from all.
    recipes: Sequence[MakeRecipe]


class MoveTable:
    """All moves so far, by the cut at which they start."""

    def __init__(self, cuts: int) -> None:
        none = _Departures(np.zeros(0, int), np.zeros((len(Estimate._fields), 0)), [])
        self.by_start = [none] * cuts

    def add(self, moves: Moves) -> None:
        known = self.by_start[moves.start]
        self.by_start[moves.start] = _Departures(
            np.concatenate([known.ends, moves.ends]),
            np.concatenate([known.estimates, moves.estimates], 1),
            [*known.recipes, *moves.recipes],
        )

    def copy(self) -> "MoveTable":
        table = MoveTable(0)
        table.by_start = list(self.by_start)
        return table


class Chain:
    """The frontier from each cut to the cut `end`, of up to `most_points` points.

    What a move keeps is held while all later moves run, so late moves can afford to keep more. If
    the graph runs several times, its other `copies` hold what they keep meanwhile.
    """

    def __init__(
        self,
        table: MoveTable,
        end: int,
        *,
        most_points: int,
        most_flops: float,
        most_host: float = math.inf,
        copies: int = 1,
    ) -> None:
        self.end, self._moves = end, table.by_start[:end]
        self._most_points, self._most_flops, self._copies = most_points, most_flops, copies
        self._most_host = most_host
        # By field of an estimate, by cut, and by point of that cut's frontier.
        self._points = np.zeros((len(Estimate._fields), end + 1, most_points))
        self._counts = np.zeros(end + 1, int)  # For each cut, how many points are in use.
        self._counts[end] = 1
        self._first_move, self._next_point = np.zeros((2, end + 1, most_points), int)
        for start in reversed(range(end)):
            self._solve(start)

    def _solve(self, start: int) -> None:
        """Find the frontier of the cut `start`, from the frontiers of all later cuts."""
        ends, estimates, _ = self._moves[start]
        (usable,) = (ends <= self.end).nonzero()
        # Each way is a first move, and a point of the frontier at that move's end.
        is_in_use = np.arange(self._most_points) < self._counts[ends[usable], None]
        rows, points = is_in_use.nonzero()
        moves = usable[rows]
        places = ends[moves] * self._most_points + points
        rest = self._points.reshape(len(estimates), -1).take(places, 1)
        ways = Estimate(*estimates.take(moves, 1)).then(Estimate(*rest))
        (valid,) = ((ways.flops <= self._most_flops) & (ways.host <= self._most_host)).nonzero()
        if not len(valid):
            return
        size = ways.peak + (self._copies - 1) * ways.kept if self._copies > 1 else ways.peak
        best = valid[frontier(size[valid], ways.seconds[valid], self._most_points)]
        self._counts[start] = count = len(best)
        self._points[:, start, :count] = ways.at(best)
        self._first_move[start, :count], self._next_point[start, :count] = moves[best], points[best]

    def estimates(self, start: int) -> Estimate:
        """The frontier from `start`, leanest first."""
        return Estimate(*self._points[:, start, : self._counts[start]])

    def recipe(self, start: int, point: int) -> tuple[Any, ...]:
        """The recipe of one point of the frontier from `start`."""
        recipe: tuple[Any, ...] = ()
        while start != self.end:
            moves, move = self._moves[start], self._first_move[start, point]
            recipe += moves.recipes[move]()
            start, point = moves.ends[move], self._next_point[start, point]
        return recipe
