"""Checking a path that the user gave, and writing a file whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxckpt._errors import ConfigError


def to_path(path: object, caller: str) -> Path:
    """Check that `path` is a path, and expand its `~`."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str):
        raise ConfigError(f"{caller}: a {type(path).__name__} is not a path. Give a file's name.")
    if not name or "\0" in name:
        raise ConfigError(f"{caller}: {name!r} is not a path. Give a file's name.")
    return Path(os.path.expanduser(name))  # pathlib's would raise for an unknown user's `~`.


def blank_directory(value: object, field: str) -> ConfigError:
    """The error for a snapshot directory whose name is blank."""
    return ConfigError(
        f"{field}: {value!r} is blank, perhaps from a variable that is not set. "
        "Name a directory or a bucket, or leave it out to keep snapshots in host memory."
    )


def to_destination(path: object, caller: str) -> Path:
    """`path` as a `Path`. Raises if it is a directory, or if its directory does not exist."""
    file = to_path(path, caller)
    opening = f"{caller}: cannot write {str(file)!r}"
    if os.path.isdir(file):
        raise ConfigError(f"{opening}: it is a directory. Name a file in it.")
    if not os.path.isdir(file.parent):
        raise ConfigError(f"{opening}: its directory does not exist. Make it, or name another.")
    return file


def write_text(path: object, text: str, caller: str) -> None:
    file = to_destination(path, caller)
    with _writing(file, caller):
        if _is_replaceable(file):
            _replace_text(file, text)
        else:
            file.write_text(text, encoding="utf-8")


def _replace_text(file: Path, text: str) -> None:
    """Write `file` atomically: a reader sees the old text or the new, and never a part."""
    scratch = file.with_name(f".jaxckpt-{uuid.uuid4().hex}.partial")
    with replacing(file, scratch):
        scratch.write_text(text, encoding="utf-8")
        with contextlib.suppress(OSError):  # There may be no earlier file.
            shutil.copymode(file, scratch)


@contextlib.contextmanager
def replacing(file: Path, scratch: Path) -> Iterator[None]:
    """A context for writing `scratch`, which then takes the place of `file`, or else is removed."""
    try:
        yield
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)


def discard(file: Path, caller: str) -> None:
    """Remove an earlier run's `file`. A link stays, and its target is emptied."""
    with _writing(file, caller):
        if _is_replaceable(file):
            file.unlink(missing_ok=True)
        elif file.is_file():
            file.write_bytes(b"")


def _is_replaceable(file: Path) -> bool:
    """Whether `file` may be renamed over. A link, a pipe or /dev/null must be written through."""
    return not file.is_symlink() and (file.is_file() or not file.exists())


@contextlib.contextmanager
def _writing(file: Path, caller: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"{caller}: cannot write {str(file)!r}: {error.strerror}. "
            "Name a file in a directory that can be written, and has room."
        ) from error
