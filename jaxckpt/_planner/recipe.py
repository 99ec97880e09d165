"""A recipe says what to recompute. It is plain data, and `rewrite` is its only interpreter."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np


class Segment(NamedTuple):
    """Nodes `start` to `stop` in one checkpoint, which keeps `saved` or holds further steps."""

    start: int
    stop: int
    saved: tuple[int, ...] = ()
    inner: "Recipe" = ()
    offloaded: tuple[int, ...] = ()  # Kept in host memory: values that it makes, and its inputs.
    ordered: bool = (
        False  # Its backward pass is over, weights' gradients too, before the next begins.
    )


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


class Slices(NamedTuple):
    """Nodes `start` to `stop` as a loop over slices of one axis, which may hold further steps."""

    start: int
    stop: int
    axis: tuple[int, int]  # Its `Seed`.
    length: int
    size: int  # Of a slice. A last one may be smaller.
    blocks: int = 1  # Each slice takes an equal share of this many parts, which devices may hold.
    ordered: bool = False  # As a segment is.
    fenced: bool = False  # The compiler is kept from allocating its results ahead of time.
    inner: "Recipe" = ()
    # A scalar result whose gradient each slice takes at once, so that no slice runs twice.
    early: int | None = None

    @property
    def trips(self) -> int:
        return -(-self.length // self.size)


Step: TypeAlias = Segment | Loop | Call | Slices
Recipe: TypeAlias = tuple[Step, ...]  # In order. Nodes that no step covers run as they are.


class Choice(NamedTuple):
    """All that the planner decides."""

    microbatches: int = 1
    recipe: Recipe = ()
    lean_schedule: bool = False  # The compiler orders operations for memory rather than for speed.
    offload_optimizer: bool = False  # The optimizer's state waits in host memory between updates.


def children(step: Step) -> list[Recipe]:
    if isinstance(step, Segment | Slices):
        return [step.inner]
    return [run.body for run in step.runs] if isinstance(step, Loop) else list(step.bodies)


def with_children(step: Step, recipes: Sequence[Recipe]) -> Step:
    """`step`, with these in place of its `children`."""
    if isinstance(step, Segment | Slices):
        return step._replace(inner=recipes[0])
    if isinstance(step, Call):
        return step._replace(bodies=tuple(recipes))
    runs = (run._replace(body=body) for run, body in zip(step.runs, recipes, strict=True))
    return step._replace(runs=tuple(runs))


def slices(recipe: Recipe) -> bool:
    return any(isinstance(step, Slices) or any(map(slices, children(step))) for step in recipe)


def offloads(recipe: Recipe) -> bool:
    return any(getattr(s, "offloaded", ()) or any(map(offloads, children(s))) for s in recipe)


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
    size = size - min(size.min(), 0)  # Offloading its input, a span keeps less than nothing.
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
