"""Which line of the user's code made a value."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

from jax.extend.source_info_util import SourceInfo

_PACKAGE = Path(__file__).parents[1]
_FRAMEWORKS = re.compile(
    r"(site|dist)-packages[/\\](jax|jaxlib|flax|optax|chex|equinox|haiku|keras|einops|jaxtyping"
    r"|opt_einsum)[/\\]"
)
# What ipykernel, Colab and IPython's terminal call the file of a cell.
_CELL = re.compile(r"(?:ipykernel_\d+[/\\]|ipython-input-)(\d+)(?:-\w+)?(?:\.py|>)$")


class Line(NamedTuple):
    file: str
    number: int


def is_installed(name: str) -> bool:
    return "-packages" in name


@functools.cache
def is_user_file(name: str) -> bool:
    """Whether a file is neither a framework's, Python's own nor jaxckpt's."""
    if name.startswith(f"{_PACKAGE}{os.sep}"):
        return Path(name).parent.name == "_cli"  # The demo's model stands for a user's.
    if is_installed(name):
        return not _FRAMEWORKS.search(name)
    return not name.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def level_of_user() -> int:
    """The `stacklevel` at which the caller's warning names the innermost line of user code."""
    files = [frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe(1))]
    return next((level for level, file in enumerate(files, 1) if is_user_file(file)), 1)


def line_of(source: SourceInfo) -> Line | None:
    """The line of the innermost frame of `source` that is the user's, if there is one."""
    traceback: Any = source.traceback
    for frame in traceback.frames if traceback else ():
        if is_user_file(frame.file_name):
            return Line(frame.file_name, frame.line_num)
    return None


def user_line(source: SourceInfo) -> str:
    """The user's line as `file.py:line`, for a message that names no other line."""
    return Places(()).name(line_of(source))


class Places:
    """Names for a program's lines: as short as can be, while no two files share one."""

    def __init__(self, lines: Iterable[Line | None]) -> None:
        self.lines = {line for line in lines if line is not None}
        self._files = {Path(line.file) for line in self.lines}

    def name(self, line: Line | None) -> str:
        """A line's short name, such as `layers.py:3`, `encoder/layers.py:3` or `cell line 3`."""
        if line is None:
            return "an unknown line"
        file = Path(line.file)
        others = self._files - {file}
        if cell := _CELL.search(line.file):
            several = any(_CELL.search(str(other)) for other in others)
            which = f" {_execution_count(line.file) or cell[1]}" if several else ""
            return f"cell{which} line {line.number}"
        parts, length = file.parts, 1
        while length < len(parts) and any(o.parts[-length:] == parts[-length:] for o in others):
            length += 1
        return f"{Path(*parts[-length:]).as_posix()}:{line.number}"


def ipython_shell() -> object | None:
    """The shell that runs this code, if any. A script may import IPython and run none."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def _execution_count(file: str) -> str | None:
    """The number that a notebook shows beside a cell, if IPython knows it."""
    compiler = getattr(ipython_shell(), "compile", None)
    label = getattr(compiler, "format_code_name", lambda file: None)(file)  # ("Cell", "In[3]")
    return count[0] if label and (count := re.search(r"\d+", label[1])) else None


def is_watched() -> bool:
    """Whether progress would be seen: in a terminal, or in a notebook."""
    return hasattr(ipython_shell(), "kernel") or bool(sys.stderr and sys.stderr.isatty())
