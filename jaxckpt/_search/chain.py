"""Choosing a way from the first cut to the last, by dynamic programming from the end backwards.

It is a shortest-path problem with two costs, memory and time. So for each cut the program keeps a
whole frontier: of the ways from there to the end, those that none beats in both. This generalizes
the chain model of Beaumont et al., "Optimal checkpointing for heterogeneous chains" (2019).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._model.estimate import Estimate, frontier

# Few moves are ever chosen, so their recipes are made on demand.
MakeRecipe = Callable[[], tuple[Any, ...]]


class Moves(NamedTuple):
    """Ways to get from the cut `start` to later ones."""

    start: int
    ends: np.ndarray
    estimates: Estimate  # Of arrays, as long as `ends`.
    recipes: Sequence[MakeRecipe]

    @staticmethod
    def between(
        start: int, end: int, estimates: Estimate, recipes: Sequence[MakeRecipe]
    ) -> "Moves":
        """Moves that all have one end. A field of `estimates` may be one number for them all."""
        ends, *fields = np.broadcast_arrays(np.full(len(recipes), end), *estimates)
        return Moves(start, ends, Estimate(*fields), recipes)

    def where(self, chosen: np.ndarray) -> "Moves":
        recipes = [recipe for recipe, on in zip(self.recipes, chosen, strict=True) if on]
        return Moves(self.start, self.ends[chosen], self.estimates.at(chosen), recipes)


class MoveTable:
    """All moves so far, by the cut at which they start."""

    def __init__(self, cuts: int) -> None:
        no_ends, no_estimates = np.zeros(0, int), Estimate.stack([])
        self.by_start = [Moves(start, no_ends, no_estimates, []) for start in range(cuts)]

    def add(self, moves: Moves) -> None:
        start, known = moves.start, self.by_start[moves.start]
        self.by_start[start] = Moves(
            start,
            np.append(known.ends, moves.ends),
            Estimate(*np.concatenate([known.estimates, moves.estimates], 1)),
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
        self, table: MoveTable, end: int, *, most_points: int, most_flops: float, copies: int = 1
    ) -> None:
        self.end, self._moves = end, table.by_start[:end]
        self._most_points, self._most_flops, self._copies = most_points, most_flops, copies
        # Arrays by cut and by point of its frontier. An infinite time marks a place as unused.
        self._points = Estimate(*np.zeros((len(Estimate._fields), end + 1, most_points)))
        self._points.seconds[:] = np.inf
        self._points.seconds[end, 0] = 0
        self._first_move, self._next_point = np.zeros((2, end + 1, most_points), int)
        for start in reversed(range(end)):
            self._solve(self._moves[start])

    def _solve(self, moves: Moves) -> None:
        """Find the frontier of one cut, given those of all later ones."""
        usable = np.flatnonzero(moves.ends <= self.end)
        # One row for each first move, and one column for each way to go on from its end.
        ways = moves.estimates.at(usable, None).then(self._points.at(moves.ends[usable]))
        valid = np.flatnonzero(np.isfinite(ways.seconds) & (ways.flops <= self._most_flops))
        if not len(valid):
            return
        size = ways.peak.take(valid) + (self._copies - 1) * ways.kept.take(valid)
        best = valid[frontier(size, ways.seconds.take(valid), self._most_points)]
        places = moves.start, slice(len(best))
        for points, found in zip(self._points, ways, strict=True):
            points[places] = found.take(best)
        rows, self._next_point[places] = np.divmod(best, self._most_points)
        self._first_move[places] = usable[rows]

    def estimates(self, start: int) -> Estimate:
        """The frontier from `start`, leanest first."""
        return self._points.at(start, np.isfinite(self._points.seconds[start]))

    def recipe(self, start: int, point: int) -> tuple[Any, ...]:
        """That of one point of the frontier from `start`."""
        recipe: tuple[Any, ...] = ()
        while start != self.end:
            moves, move = self._moves[start], self._first_move[start, point]
            recipe += moves.recipes[move]()
            start, point = moves.ends[move], self._next_point[start, point]
        return recipe
