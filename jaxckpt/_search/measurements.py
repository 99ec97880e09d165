"""The compiler's figures and the tuning times of each choice. They are cached, so that a search for
another budget compiles only what is new."""

import copy
import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from jaxckpt._search import cache
from jaxckpt._search.cache import digest
from jaxckpt._search.variant import Choice

_MILLISECONDS = "milliseconds"  # The entry for how long the latest compilation took.
_TIMES, _MILLION = "times", 10**6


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


class Measurements:
    """The measured choices of the program that `identity` names."""

    def __init__(self, *identity: object) -> None:
        # Compilers in several processes confer, so all must compile the same programs.
        self._key = digest(identity, cache.environment()) if jax.process_count() == 1 else None
        self._entries = self._read()

    def copy(self) -> Self:
        other = copy.copy(self)
        other._entries = dict(self._entries)
        return other

    def get(self, choice: Choice) -> Memory | None:
        """The memory of `choice`, if it has been measured in this process or an earlier one."""
        numbers = self._entries.get(digest(choice))
        return None if numbers is None else Memory._make(numbers)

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

    @property
    def seconds_to_compile(self) -> float:
        """How long the latest compilation took, or 0 if there has been none."""
        return self._entries.get(_MILLISECONDS, [0])[0] / 1000

    def _read(self) -> dict[str, list[int]]:
        return json.loads((self._key and cache.read(self._key)) or "{}")

    def _write(self) -> None:
        if self._key is not None:
            cache.write(self._key, json.dumps(self._read() | self._entries).encode())
