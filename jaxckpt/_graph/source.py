"""Which line of the user's code made a value."""

import functools
import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from jax.extend.source_info_util import SourceInfo

_PACKAGE = Path(__file__).parents[1]
_FRAMEWORKS = re.compile(
    r"(site|dist)-packages[/\\](jax|jaxlib|flax|optax|chex|equinox|haiku|keras|einops|jaxtyping"
    r"|opt_einsum)[/\\]"
)


@functools.cache
def is_user_file(name: str) -> bool:
    """Whether a file is neither a framework's, Python's own nor jaxckpt's."""
    if name.startswith(f"{_PACKAGE}{os.sep}"):
        return Path(name).parent.name == "_cli"  # The demo's model stands for a user's.
    if "-packages" in name:
        return not _FRAMEWORKS.search(name)
    return not name.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def user_line(source: SourceInfo) -> str:
    """`file.py:line` of the innermost frame that is the user's."""
    traceback: Any = source.traceback
    for frame in traceback.frames if traceback else ():
        if is_user_file(frame.file_name):
            return f"{Path(frame.file_name).name}:{frame.line_num}"
    return "an unknown line"
