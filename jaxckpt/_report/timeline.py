"""A program's memory over its run, by the line of the user's that made each buffer."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxckpt._graph.hlo import Array, Module
from jaxckpt._graph.source import Line
from jaxckpt._report.liveness import schedule
from jaxckpt._search.measurements import Memory

_COLUMNS = 600


class Timeline(NamedTuple):
    held: dict[Line | None, np.ndarray]  # Bytes in equal parts of the run. None is all other lines.
    largest: dict[Line | None, Array]
    scale: float  # The compiler's temporaries, over the most that is alive at once.

    @property
    def total(self) -> np.ndarray:
        return np.sum(list(self.held.values()), axis=0)


def timeline(module: Module, memory: Memory) -> Timeline | None:
    """The temporaries, scaled so that their top is the compiler's figure. None if there are
    temporaries and none was found, as with a compiler whose text has changed."""
    buffers, widths = schedule(module)
    if not buffers:
        return None if memory.temporaries > 1024 else Timeline({None: np.zeros(_COLUMNS)}, {}, 1)
    changes: dict[Line | None, np.ndarray] = {}
    largest: dict[Line | None, Array] = {}
    for buffer in buffers:
        line, size = buffer.line, buffer.array.size
        if line not in changes:
            changes[line], largest[line] = np.zeros(len(widths) + 1), buffer.array
        changes[line][buffer.first] += size
        changes[line][buffer.last + 1] -= size
        largest[line] = max(largest[line], buffer.array, key=lambda array: array.size)
    held = {line: np.cumsum(change[:-1]) for line, change in changes.items()}
    total = np.sum(list(held.values()), axis=0)

    # Each column shows its fullest moment, so that no peak falls between two.
    ends = np.cumsum(np.add(widths, 1e-6))
    edges = np.searchsorted(ends, np.linspace(0, ends[-1], _COLUMNS + 1)).clip(max=len(ends) - 1)
    moments = [a + total[a : b + 1].argmax() for a, b in itertools.pairwise(edges)]
    scale = memory.temporaries / total.max()
    return Timeline({line: scale * each[moments] for line, each in held.items()}, largest, scale)
