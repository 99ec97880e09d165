"""Writing a report."""

import os
from pathlib import Path

from jaxckpt._errors import ConfigError


def write_text(path: str | os.PathLike[str], text: str, caller: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"{caller}: a {type(path).__name__} is not a path. Give a file's name.")
    try:
        Path(path).expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"{caller}: cannot write {os.fspath(path)!r}: {error.strerror}. "
            "Name a file in a directory that exists and can be written."
        ) from error
