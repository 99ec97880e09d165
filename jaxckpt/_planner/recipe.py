"""A recipe says what to recompute. It is plain data, and `rewrite` is its only interpreter."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np


class Segment(NamedTuple):
    """Nodes `start` to `stop` in one checkpoint, which keeps `saved` or holds further steps."""

    start: int
    stop: int
    saved: tuple[int, ...] = ()
    inner: "Recipe" = ()


class Run(NamedTuple):
    """Consecutive trips of a scan. With several numbers, each outer level is a checkpoint."""

    shape: tuple[int, ...]
    body: "Recipe"

    @property
    def trips(self) -> int:
        return math.prod(self.shape)


class Loop(NamedTuple):
    """The scan at node `start`, as `runs` in the order in which they run."""

    start: int
    runs: tuple[Run, ...]


class Call(NamedTuple):
    """The `cond`, `shard_map`, `jit` or user's checkpoint at node `start`, with new bodies."""

    start: int
    bodies: tuple["Recipe", ...]


Step: TypeAlias = Segment | Loop | Call
Recipe: TypeAlias = tuple[Step, ...]  # In order. Nodes that no step covers run as they are.


class Choice(NamedTuple):
    """All that the planner decides."""

    microbatches: int = 1
    recipe: Recipe = ()
    lean_schedule: bool = False  # The compiler orders operations for memory rather than for speed.


class Option(NamedTuple):
    """A recipe, with the model's estimates for it."""

    kept: float  # Bytes held from its forward pass until its backward pass.
    peak: float  # The most bytes held at once, `kept` included.
    seconds: float  # Extra time.
    flops: float  # Extra matmul and convolution FLOPs.
    recipe: Recipe


PLAIN = Option(0, 0, 0, 0, ())


def frontier(size: np.ndarray, seconds: np.ndarray, most: int) -> np.ndarray:
    """The indices of up to `most` points that none beats in both size and time, leanest first."""
    order = np.argsort(size * (1 + 1e-9 * seconds / (seconds.max() + 1e-30)))  # Ties: the faster.
    times = seconds[order]
    best = order[np.append(True, times[1:] < np.minimum.accumulate(times)[:-1])]
    if len(best) <= most:
        return best
    logs = np.log1p(size[best])
    marks = np.linspace(logs[0], logs[-1], most)
    return best[np.unique(np.maximum(np.searchsorted(logs, marks, side="right") - 1, 0))]


def best_options(
    options: Iterable[Option], size: Callable[[Option], float], most: int
) -> list[Option]:
    """The `frontier` of `options`."""
    pool = list(options)
    sizes, seconds = np.array([size(o) for o in pool]), np.array([o.seconds for o in pool])
    return [pool[at] for at in frontier(sizes, seconds, most)]
