"""Where snapshots are kept: in memory, or in a directory. Each appears whole or not at all."""

import contextlib
import gc
import os
import re
import shutil
from pathlib import Path

import filelock

from jaxckpt._errors import ConfigError, SnapshotError

MANIFEST = "manifest.json"
_SNAPSHOT = re.compile(r"jaxckpt-([0-9]{8}|[1-9][0-9]{8,})")
_UNFINISHED = re.compile(rf"\.{_SNAPSHOT.pattern}\.tmp")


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
        """No one else can reach this shelf."""

    def unlock(self) -> None:
        """No one else can reach this shelf."""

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
    def __init__(self, directory: object) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise ConfigError(f"directory: {directory!r} is not a path. Give None for memory.")
        if re.match(r"[a-z][a-z0-9]+://", os.fspath(directory), re.I):
            raise ConfigError(f"directory: {directory!r} is a URL. Give a mounted directory.")
        self._root = Path(os.path.abspath(os.path.expanduser(directory)))
        self.name = repr(str(self._root))
        self._lock_path = self._root / ".jaxckpt.lock"
        self._lock: filelock.BaseFileLock | None = None
        self._locked_file: os.stat_result | None = None

    def ids(self) -> list[int]:
        try:
            matches = map(_SNAPSHOT.fullmatch, os.listdir(self._root))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise SnapshotError(
                f"Cannot list {self.name}: {error.strerror}. Give a directory that can be read."
            ) from error
        return sorted(int(match[1]) for match in matches if match)

    def read(self, id: int, file: str) -> bytes:
        return (self._final(id) / Path(file).name).read_bytes()

    def locked(self) -> bool:
        """Whether this is the one writer. A lock on a file that was deleted keeps no one out."""
        if self._locked_file is None:
            return False
        try:
            return os.path.samestat(self._locked_file, self._lock_path.stat())
        except OSError:
            return False

    def lock(self) -> None:
        """Become the one writer. The system lets go of the lock when its process dies."""
        if self.locked():
            return
        self.unlock()
        made = [path for path in (self._root, *self._root.parents) if not path.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        for path in made:
            _sync_directory(path.parent)
        # It is kept before it is taken, so that after Ctrl-C the next call can let go of it.
        lock = self._lock = filelock.FileLock(self._lock_path, thread_local=False)
        try:
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                gc.collect()  # A writer that a notebook has dropped may wait in a cycle.
                lock.acquire(timeout=0.5)
        except filelock.Timeout:
            raise SnapshotError(
                f"Another writer is using {self.name}. Close it, or use another directory."
            ) from None
        self._locked_file = self._lock_path.stat()

    def unlock(self) -> None:
        self._locked_file = None
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def begin(self, id: int) -> None:
        for name in filter(_UNFINISHED.fullmatch, os.listdir(self._root)):
            shutil.rmtree(self._root / name, ignore_errors=True)  # A killed writer left it.
        self._hidden(id).mkdir()

    def write(self, id: int, file: str, data: bytes) -> None:
        with open(self._hidden(id) / file, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

    def publish(self, id: int) -> None:
        if not self.locked():  # The hidden folder may now be another writer's.
            raise FileNotFoundError("the directory or its lock file was deleted during the write")
        _sync_directory(self._hidden(id))
        self._hidden(id).rename(self._final(id))
        try:
            _sync_directory(self._root)
        except OSError:
            with contextlib.suppress(OSError):
                self._final(id).rename(self._hidden(id))
            if not self._final(id).exists():  # One that cannot be taken back counts as published.
                raise

    def abandon(self, id: int) -> None:
        shutil.rmtree(self._hidden(id), ignore_errors=True)

    def remove(self, id: int) -> None:
        with contextlib.suppress(OSError):  # The new snapshot is safe. The next flush tries again.
            self._final(id).rename(self._hidden(id))
            self.abandon(id)

    def _final(self, id: int) -> Path:
        return self._root / f"jaxckpt-{id:08}"

    def _hidden(self, id: int) -> Path:
        return self._root / f".jaxckpt-{id:08}.tmp"


Shelf = MemoryShelf | DirectoryShelf


def _sync_directory(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
