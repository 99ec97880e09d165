"""The compiler's figures and the tuning times of each choice, cached on disk. Compiling is slow,
while the search is quick and repeatable, and needs no cache."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib

from jaxckpt._common.files import replace_text
from jaxckpt._search.variant import Choice

DIRECTORY_VARIABLE = "JAXCKPT_CACHE_DIR"
_MILLISECONDS = "milliseconds"  # The entry for how long the latest compilation took.
_TIMES, _MILLION = "times", 10**6

# The code that decides what program a choice becomes, and how its memory is read. The plain
# program's own text is part of the key. The model is here because a step searches for the
# recipe of its smaller microbatches while it is built.
_CODE_OF_PROGRAMS = [
    *(f"{folder}/**/*.py" for folder in ("_graph", "_axes", "_rewrites", "_partition", "_levers")),
    *(f"{folder}/**/*.py" for folder in ("_compact", "_schedule", "_variants", "_search/model")),
    *(f"_step/{folder}/*.py" for folder in (".", "inputs", "program", "variants")),
    *(f"_common/{name}.py" for name in ("barriers", "dtypes", "shardings", "tangents")),
    *(f"_common/{name}.py" for name in ("trees", "varying")),
    *(f"_search/{name}.py" for name in ("compiler", "gradient_program", "lever", "run_recipe")),
    *(f"_search/{name}.py" for name in ("chain", "graph_search", "overlapped", "unchecked")),
    *(f"_targets/{name}.py" for name in ("absent", "hardware", "target")),
    *(f"{name}.py" for name in ("_accumulate", "_compat", "_hazards", "_loss_scale", "_update")),
]


class Memory(NamedTuple):
    """The memory of one compiled program, in bytes."""

    peak: int  # What a budget is compared with.
    temporaries: int
    aliased: int = 0  # Results that take the place of donated arguments.
    host: int = 0
    refused: bool = False  # The compiler ran out of memory, and `peak` is its own figure.
    is_guess: bool = False  # The compiler gave no figure, so `peak` is just above the device's.
    crowds_host: bool = False  # The program keeps more on the host than it may.
    host_needs: int = 0  # `host`, with the gaps that the allocator leaves.
    overlapped: int = 0  # The bytes of transfers that a GPU's schedule runs beside work.

    @property
    def rank(self) -> tuple[bool, int]:
        """A sort key: the leanest first, and a program that cannot run after all that can."""
        return not self.fits(None), self.peak

    @property
    def known_temporaries(self) -> int | None:
        return None if self.is_guess else self.temporaries

    def fits(self, budget: int | None) -> bool:
        return (budget is None or self.peak <= budget) and not (self.refused or self.crowds_host)

    def exceeds(self, room: int) -> bool:
        """Whether the program is too large for a device of `room` bytes, which is 0 if unknown."""
        return self.refused or 0 < room < self.peak


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def files_of_programs() -> list[Path]:
    package = Path(__file__).parents[1]
    return sorted(file for pattern in _CODE_OF_PROGRAMS for file in package.glob(pattern))


@functools.cache
def _code_version() -> str:
    """A digest of the files in `_CODE_OF_PROGRAMS`, so that any edit empties the cache."""
    return digest(*(file.read_bytes() for file in files_of_programs()))


class Measurements:
    """The measured choices of the program that `identity` names. A cache file that is damaged or
    out of reach counts as empty."""

    def __init__(self, *identity: object) -> None:
        flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
        versions = (_code_version(), jax.__version__, jaxlib.__version__)
        self._name = digest(identity, os.cpu_count(), flags, versions)
        if (directory := os.environ.get(DIRECTORY_VARIABLE)) is None:
            import platformdirs  # So that a bare checkout can plan without it.

            directory = platformdirs.user_cache_dir("jaxckpt")
        if jax.process_count() > 1:  # Compilers may confer, so all must compile the same programs.
            directory = ""
        self._path = Path(directory).expanduser() / f"{self._name}.json" if directory else None
        self._entries = self._read()
        self._assumed: dict[Choice, Memory] = {}

    def get(self, choice: Choice) -> Memory | None:
        """The memory of `choice`, if it has been measured in this process or an earlier one."""
        numbers = self._entries.get(digest(choice))
        return self._assumed.get(choice) if numbers is None else Memory._make(numbers)

    def put(self, choice: Choice, memory: Memory, seconds: float) -> None:
        """Store the `memory` of `choice`, which took `seconds` to compile."""
        self._entries[digest(choice)] = list(memory)
        if not memory.refused:
            self._entries[_MILLISECONDS] = [round(1000 * seconds)]
        self._write()

    def times(self, choices: Sequence[Choice]) -> list[float] | None:
        """The ratios of time that `put_times` stored for the same choices, if any."""
        numbers = self._entries.get(digest(_TIMES, *choices))
        return None if numbers is None else [each / _MILLION for each in numbers]

    def put_times(self, choices: Sequence[Choice], ratios: Sequence[float]) -> None:
        self._entries[digest(_TIMES, *choices)] = [round(each * _MILLION) for each in ratios]
        self._write()

    def assume(self, choice: Choice, memory: Memory) -> None:
        """Use `memory` for a choice that has no stored measurement. It is not written to disk."""
        self._assumed[choice] = memory

    @property
    def seconds_to_compile(self) -> float:
        """How long the latest compilation took, or 0 if there has been none."""
        return self._entries.get(_MILLISECONDS, [0])[0] / 1000

    def _read(self) -> dict[str, list[int]]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            stored = json.loads(self._path.read_bytes() if self._path else "{}")
            if stored["checksum"] == digest(self._name, stored["entries"]):
                return stored["entries"]
        return {}

    def _write(self) -> None:
        if self._path is None:
            return
        text = json.dumps({"checksum": digest(self._name, self._entries), "entries": self._entries})
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(self._path, text)
