"""The files that outlast a process: decisions, measurements and compiled programs.

They hold code, so a file counts only if it is this user's and nobody else may write it. A file that
is damaged, missing or cannot be written is a miss, which costs only time.
"""

import contextlib
import enum
import functools
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

import jax
import jaxlib

from jaxckpt._common.files import replacing

DIRECTORY_VARIABLE = "JAXCKPT_CACHE_DIR"
MOST_BYTES = 2 * 2**30
_MOST_FILES = 4096  # Each write looks at them all.
_SUFFIX, _PARTIAL = ".jaxckpt", ".jaxckpt-partial"
_OURS = re.compile(r"[0-9a-f]{64}.*\.jaxckpt(-partial)?")  # The directory may hold other files.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def environment() -> object:
    """All that may change a plan or its memory, besides the program and its devices."""
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    options = {
        name: value
        for name, value in sorted(jax.config.values.items())
        if name.startswith("jax_") and isinstance(value, str | int | float | enum.Enum)
        if not re.search("cache|log_|logging|dump|pallas|mosaic", name)
    }
    return _code_version(), jax.__version__, jaxlib.__version__, os.cpu_count(), flags, options


@functools.cache
def _code_version() -> str:
    """A digest of jaxckpt's source, so that any edit empties the cache."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def directory() -> Path | None:
    """Where the cache lies, or None if the user has turned it off."""
    if (name := os.environ.get(DIRECTORY_VARIABLE)) is None:
        import platformdirs  # So that a bare checkout can plan without it.

        name = platformdirs.user_cache_dir("jaxckpt")
    return Path(os.path.expanduser(name)) if name else None


def read(key: str) -> bytes | None:
    """What was last written under the digest `key`, if it is still there and whole."""
    if (folder := directory()) is None:
        return None
    with contextlib.suppress(OSError), open(path := folder / f"{key}{_SUFFIX}", "rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, data):
                with contextlib.suppress(OSError):  # The disk may be read-only.
                    os.utime(path)
                return data
    return None


def write(key: str, data: bytes) -> None:
    """Store `data` whole or not at all, and drop the files that were used longest ago."""
    if (folder := directory()) is None or (room := _most_bytes() - len(data) - _CHECKSUM_BYTES) < 0:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _shrink(folder, room)
        handle, scratch = tempfile.mkstemp(_PARTIAL, key, folder)  # Only its owner may open it.
        with replacing(folder / f"{key}{_SUFFIX}", Path(scratch)), open(handle, "wb") as file:
            file.writelines([_checksum(key, data), data])


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (status.st_uid == os.geteuid() and not is_shared)


def _most_bytes() -> int:
    limit = jax.config.values["jax_compilation_cache_max_size"]
    return MOST_BYTES if limit < 0 else limit


def _shrink(folder: Path, room: int) -> None:
    files = []
    for path in filter(lambda each: _OURS.fullmatch(each.name), folder.iterdir()):
        with contextlib.suppress(FileNotFoundError):  # Another process has dropped it.
            files.append((path.stat(), path))
    for count, (status, path) in enumerate(sorted(files, key=lambda x: -x[0].st_mtime_ns), 1):
        if (room := room - status.st_size) < 0 or count >= _MOST_FILES:
            with contextlib.suppress(OSError):
                path.unlink()
