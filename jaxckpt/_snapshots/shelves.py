"""Shelves, which keep snapshots in memory or a directory. None ever shows half a snapshot."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from jaxckpt._common.files import blank_directory
from jaxckpt._errors import ConfigError, SnapshotError
from jaxckpt._snapshots.bucket import Bucket
from jaxckpt._snapshots.disk import Disk

MANIFEST = "manifest.json"
_FOLDER = re.compile(r"jaxckpt-([0-9]{8}|[1-9][0-9]{8,})")
_MARKER = re.compile(rf"\.{_FOLDER.pattern}\.tmp")


class MemoryShelf:
    name = "memory"

    def __init__(self) -> None:
        self._kept: dict[int, dict[str, bytes]] = {}
        self._open: dict[str, bytes] = {}

    def ids(self) -> list[int]:
        return sorted(self._kept)

    def read(self, id: int, file: str) -> bytes:
        if (files := self._kept.get(id)) is None:
            raise FileNotFoundError(file)
        return files[file]

    def locked(self) -> bool:
        return True

    def lock(self) -> None:
        """Do nothing: no other writer can reach this shelf."""

    def unlock(self) -> None:
        """Do nothing: there is no lock."""

    def begin(self, id: int) -> None:
        self._open = {}

    def write(self, id: int, file: str, data: bytes) -> None:
        self._open[file] = data

    def publish(self, id: int) -> None:
        self._kept[id], self._open = self._open, {}

    def abandon(self, id: int) -> None:
        self._open = {}

    def remove(self, id: int) -> None:
        del self._kept[id]


class DirectoryShelf:
    """A folder for each snapshot, on a disk or in a bucket.

    A bucket cannot rename a folder, so a snapshot is written under its final name. A marker, which
    is an empty file beside the folder, hides the snapshot while it is being written or removed.
    """

    def __init__(self, directory: object) -> None:
        self._files = _files_at(directory)
        self.name = self._files.name

    def exists(self) -> bool:
        with self._listing():
            return self._files.exists()

    def ids(self) -> list[int]:
        with self._listing():
            names = self._files.names()
        return sorted(_ids(_FOLDER, names) - _ids(_MARKER, names))

    def read(self, id: int, file: str) -> bytes:
        return self._files.read(f"{_folder(id)}/{PurePath(file).name}")

    def locked(self) -> bool:
        return self._files.locked()

    def lock(self) -> None:
        self._files.lock()

    def unlock(self) -> None:
        self._files.unlock()

    def begin(self, id: int) -> None:
        for unfinished in _ids(_MARKER, self._files.names()):  # A killed writer left them.
            try:
                self._erase(unfinished)
            except OSError:
                if unfinished == id:  # Only this id's leftovers are in the way.
                    raise
        self._hide(id)
        self._files.make_folder(_folder(id))

    def write(self, id: int, file: str, data: bytes) -> None:
        self._files.create(f"{_folder(id)}/{file}", data)

    def publish(self, id: int) -> None:
        if not self.locked():  # The folder may now be another writer's.
            raise FileNotFoundError("the directory or its lock was lost during the write")
        self._files.sync(_folder(id))
        try:
            self._files.delete(_marker(id))
            self._files.sync()
        except OSError:
            with contextlib.suppress(OSError):
                self._hide(id)
            if id not in self.ids():  # A snapshot that cannot be hidden again counts as published.
                raise

    def abandon(self, id: int) -> None:
        """Remove a snapshot, unless it has been published."""
        with contextlib.suppress(OSError):  # A hidden snapshot is erased by the next flush.
            if _marker(id) in self._files.names():
                self._erase(id)

    def remove(self, id: int) -> None:
        with contextlib.suppress(OSError):  # The new snapshot is safe. The next flush tries again.
            self._hide(id)
            self._erase(id)

    def _hide(self, id: int) -> None:
        self._files.create(_marker(id), b"")
        self._files.sync()

    def _erase(self, id: int) -> None:
        """Remove a hidden snapshot. Its marker goes last, so that no part of it is ever seen."""
        self._files.delete(_folder(id))
        self._files.sync()
        self._files.delete(_marker(id))

    @contextlib.contextmanager
    def _listing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SnapshotError(
                f"Cannot list {self.name}: {error.strerror or error}. "
                "Give a directory that can be read."
            ) from error


Shelf = MemoryShelf | DirectoryShelf


def _files_at(directory: object) -> Disk | Bucket:
    name = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not isinstance(name, str) or "\0" in name:
        raise ConfigError(f"directory: {directory!r} is not a path. Give None for memory.")
    name = name.removeprefix("file://")
    if not name.strip():
        raise blank_directory(directory, "directory")
    if re.match(r"\s*[a-z][a-z0-9:]+://", name, re.I):
        return Bucket(name.strip())
    if re.match(r"(gs|gcs|s3|az|abfs|hf|memory):/", name):  # No one would look on the disk.
        raise ConfigError(
            f"directory: {name!r} is a URL that has lost a slash, as it does in a pathlib.Path. "
            f"Give the string {name.replace(':/', '://', 1)!r}."
        )
    return Disk(name)


def _folder(id: int) -> str:
    return f"jaxckpt-{id:08}"


def _marker(id: int) -> str:
    return f".{_folder(id)}.tmp"


def _ids(pattern: re.Pattern[str], names: list[str]) -> set[int]:
    return {int(match[1]) for match in map(pattern.fullmatch, names) if match}
