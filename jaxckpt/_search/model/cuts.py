"""Where to cut: the points between nodes at which little is alive."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxckpt._graph.primitives import Fusion
from jaxckpt._search.model.costs import Profile

# Each stretch of nodes gives one or two cuts. These limits trade the search's time for its reach.
_LONGEST_STRETCH = 48
_FEWEST_STRETCHES = 48  # So that a program with few matmuls or none still has cuts to choose from.
_MOST_CUTS = 400


def choose_cuts(profile: Profile, saved: Collection[int], alone: Sequence[bool]) -> np.ndarray:
    """The points worth cutting at: both ends, both sides of each node that may have to stand
    `alone`, and between any two heavy nodes the narrowest point, with and without `saved` values.
    """
    graph, end = profile.graph, len(profile.graph.nodes)
    live = graph.live_bytes()
    unsaved = graph.live_bytes(free=saved) + 1e-3 * live  # The small term breaks ties.
    after_heavy = [at + 1 for at, cost in enumerate(profile.costs) if cost.fusion is Fusion.HEAVY]
    has_few_heavy = 4 * len(after_heavy) < _FEWEST_STRETCHES
    longest = max(end // _FEWEST_STRETCHES, 1) if has_few_heavy else _LONGEST_STRETCH
    cuts: set[int] = set()
    for between in np.split(np.arange(end + 1), after_heavy):
        for stretch in np.array_split(between, max(len(between) // longest, 1)):
            cuts.update(int(stretch[np.argmin(width[stretch])]) for width in (live, unsaved))
    required = {0, end, *(at + side for at, on in enumerate(alone) if on for side in (0, 1))}
    points = np.array(sorted(cuts))
    return np.array(sorted(required.union(points[narrowest(live[points], _MOST_CUTS)].tolist())))


def narrowest(widths: np.ndarray, most: int) -> np.ndarray:
    """The indices of up to `most` small `widths`, spread evenly."""
    groups = np.array_split(np.arange(len(widths)), min(most, len(widths)))
    return np.array([group[np.argmin(widths[group])] for group in groups])
