"""The files in a local or mounted directory, and its lock."""

import gc
import os
import shutil
from pathlib import Path

import filelock

from jaxckpt._errors import SnapshotError


class Disk:
    """The files in a directory, by paths relative to it. `Bucket` has the same methods."""

    def __init__(self, directory: str) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(directory)))
        self.name = repr(str(self._root))
        self._lock_path = self._root / ".jaxckpt.lock"
        self._lock: filelock.BaseFileLock | None = None
        self._locked_file: os.stat_result | None = None

    def exists(self) -> bool:
        return self._root.is_dir()

    def names(self) -> list[str]:
        try:
            return os.listdir(self._root)
        except FileNotFoundError:
            return []

    def read(self, path: str) -> bytes:
        return (self._root / path).read_bytes()

    def create(self, path: str, data: bytes) -> None:
        """Write a new file, and never replace an existing one."""
        with open(self._root / path, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

    def make_folder(self, path: str) -> None:
        (self._root / path).mkdir()

    def delete(self, path: str) -> None:
        """Remove a file or a whole folder, if it exists. A link's target is left alone."""
        target = self._root / path
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def sync(self, folder: str = "") -> None:
        """Make the names in a folder outlast a power cut."""
        _sync_directory(self._root / folder)

    def locked(self) -> bool:
        """Whether this writer holds the lock. A lock on a deleted file keeps no one out."""
        if self._locked_file is None:
            return False
        try:
            return os.path.samestat(self._locked_file, self._lock_path.stat())
        except OSError:
            return False

    def lock(self) -> None:
        """Take the directory's lock, which the system releases if the process dies."""
        if self.locked():
            return
        self.unlock()
        made = [path for path in (self._root, *self._root.parents) if not path.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        for path in made:
            _sync_directory(path.parent)
        # Store the lock before taking it, so that after Ctrl-C the next call can release it.
        lock = self._lock = filelock.FileLock(self._lock_path, thread_local=False)
        try:
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                gc.collect()  # A writer that a notebook dropped may live on in a reference cycle.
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


def _sync_directory(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
