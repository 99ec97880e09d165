"""The disk cache. The search is quick and repeatable, so what is stored is what is slow:
the compiler's verdict on each recipe that was tried for a program."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path

import jax
import jaxlib
import platformdirs

DIRECTORY_VARIABLE = "JAXCKPT_CACHE_DIR"
_MAKE_NO_PROGRAMS = ("_cli", "_report", "_snapshots")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _code_version() -> str:
    """Changes with any change to how a recipe becomes a program, released or not."""
    package = Path(__file__).parents[1]
    files = (f for f in sorted(package.rglob("*.py")) if f.parent.name not in _MAKE_NO_PROGRAMS)
    return digest(*(file.read_bytes() for file in files))


class Cache:
    """Numbers by key, for one program. A file that is damaged or out of reach counts as empty."""

    def __init__(self, *program: object) -> None:
        flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
        versions = (_code_version(), jax.__version__, jaxlib.__version__)
        self._name = digest(program, os.cpu_count(), flags, versions)
        directory = os.environ.get(DIRECTORY_VARIABLE, platformdirs.user_cache_dir("jaxckpt"))
        if jax.process_count() > 1:  # Compilers may confer, so all must compile the same programs.
            directory = ""
        self._path = Path(directory).expanduser() / f"{self._name}.json" if directory else None
        self.entries = self._read()

    def _read(self) -> dict[str, list[int]]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            stored = json.loads(self._path.read_bytes() if self._path else "{}")
            if stored["checksum"] == digest(self._name, stored["entries"]):
                return stored["entries"]
        return {}

    def put(self, key: str, numbers: list[int]) -> None:
        self.entries[key] = numbers
        if self._path is None:
            return
        text = json.dumps({"checksum": digest(self._name, self.entries), "entries": self.entries})
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
                whole = Path(scratch, "entry")
                whole.write_text(text)
                whole.replace(self._path)
