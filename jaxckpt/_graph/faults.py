"""Faults: errors in the planner's own code. One may cost memory or time, but never stops a run.

Every optimization is optional. If one raises, the planner goes on without it at that place, and
warns once. The user's code is traced outside of these guards, so its errors still propagate.
"""

import collections
import contextlib
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import jax
from jax.extend.source_info_util import SourceInfo

from jaxckpt._graph.source import Line, Places, line_of
from jaxckpt._text import printable

_MOST_PLACES = 3  # An activity that fails in more places is given up everywhere.
_LONGEST_QUOTE = 300


class Located(Protocol):
    """An operation, and where the user's code has it. A graph's node is one."""

    @property
    def name(self) -> str: ...
    @property
    def source(self) -> SourceInfo: ...


class PlannerWarning(UserWarning):
    """The planner failed at some operation, and went on without that optimization."""


class Faults:
    """The faults of one plan, step or rewritten function, whose public name is `caller`."""

    def __init__(self, caller: str = "jaxckpt") -> None:
        self._caller, self._has_warned = caller, False
        self._places: dict[str, list[tuple[str, Line | None]]] = collections.defaultdict(list)
        self._given_up: set[str] = set()

    @property
    def have_occurred(self) -> bool:
        return self._has_warned or bool(self._given_up) or any(self._places.values())

    @contextlib.contextmanager
    def tolerated(self, activity: str, nodes: Sequence[Located]) -> Iterator[None]:
        """Report an error within this block, and go on after the block."""
        try:
            yield
        except PlannerWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            self.report(activity, nodes, error)

    def report(self, activity: str, nodes: Sequence[Located], error: BaseException) -> None:
        """Warn of `error`, unless a warning was given before. Name the first line of `nodes`."""
        if self._has_warned:
            return
        line = next(filter(None, (line_of(node.source) for node in nodes)), None)
        operation = f" ({nodes[0].name})" if len(nodes) == 1 else ""
        origin = traceback.extract_tb(error.__traceback__)[-1]
        message = (
            f"{self._caller}: jaxckpt failed while {activity} at {Places(()).name(line)}"
            f"{operation}, and does without that there. Results are unaffected, but the gradient "
            "may need more memory or time. Please report this bug, with that line of your code, "
            f"the version of JAX ({jax.__version__}) and this error from "
            f"{Path(origin.filename).name}:{origin.lineno}: {repr(error)[:_LONGEST_QUOTE]}"
        )
        warnings.warn_explicit(printable(message), PlannerWarning, *(line or (__file__, 0)))
        self._has_warned = True

    def ban(self, activity: str, node: Located | None = None) -> None:
        """Keep the search from trying `activity` on `node`, or with no node, anywhere. Other layers
        that run the same line would fail alike, so the ban covers them too."""
        if node is None or len(self._places[activity]) == _MOST_PLACES:
            self._given_up.add(activity)
        else:
            self._places[activity].append((node.name, line_of(node.source)))

    def bans(self, activity: str, node: Located | None = None) -> bool:
        """Whether `activity` is banned on `node`, or with no node, everywhere."""
        if activity in self._given_up:
            return True
        places = self._places.get(activity)
        return bool(node and places and (node.name, line_of(node.source)) in places)

    def bans_somewhere(self, activity: str) -> bool:
        return activity in self._given_up or bool(self._places.get(activity))
