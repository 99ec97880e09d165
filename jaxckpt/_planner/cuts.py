"""Where to cut: the points between nodes at which little is alive."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxckpt._graph.costs import Profile
from jaxckpt._graph.primitives import Kind

_FEWEST_WINDOWS = 48  # So that a program with few matmuls or none still has cuts to choose from.
_MOST_CUTS = 400


def choose_cuts(profile: Profile, saved: Collection[int], alone: Sequence[bool]) -> np.ndarray:
    """The points worth cutting at: both ends, both sides of each node that may have to stand
    `alone`, and between any two heavy nodes the narrowest point, with and without `saved` values.
    """
    graph, end = profile.graph, len(profile.graph.nodes)
    live = graph.live_bytes()
    unsaved = graph.live_bytes(saved) + 1e-3 * live
    heavy = [at + 1 for at, cost in enumerate(profile.costs) if cost.kind is Kind.HEAVY]
    longest = max(end // _FEWEST_WINDOWS, 1) if 4 * len(heavy) < _FEWEST_WINDOWS else 48
    cuts: set[int] = set()
    for window in np.split(np.arange(end + 1), heavy):
        for part in np.array_split(window, max(len(window) // longest, 1)):
            cuts.update(int(part[np.argmin(width[part])]) for width in (live, unsaved))
    required = {0, end, *(at + side for at, on in enumerate(alone) if on for side in (0, 1))}
    points = np.array(sorted(cuts))
    return np.array(sorted(required.union(points[narrowest(live[points], _MOST_CUTS)].tolist())))


def narrowest(widths: np.ndarray, most: int) -> np.ndarray:
    """The indices of up to `most` small `widths`, spread evenly."""
    groups = np.array_split(np.arange(len(widths)), min(most, len(widths)))
    return np.array([group[np.argmin(widths[group])] for group in groups])
