"""The check: compiling a choice's program, and reading its memory from the compiler."""

import contextlib
import copy
import dataclasses
import re
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxckpt import _compat
from jaxckpt._graph.ir import nbytes
from jaxckpt._graph.primitives import equations, live_flops
from jaxckpt._planner.blame import built
from jaxckpt._planner.cache import Cache, digest
from jaxckpt._planner.recipe import Choice
from jaxckpt._targets.target import Target

_SMALL_CONSTANT = 1024  # No JAX release counts closed-over arrays as small as this.
_MILLISECONDS = "milliseconds"  # The cache's entry for how long the latest compilation took.


class Memory(NamedTuple):
    peak: int  # What a budget is compared with.
    temporaries: int
    aliased: int = 0  # Results that take the place of donated arguments.
    host: int = 0
    refused: bool = False  # The compiler ran out of device memory, and `peak` is its own account.

    def fits(self, budget: int) -> bool:
        return self.peak <= budget and not self.refused

    def exceeds(self, room: int) -> bool:
        """Whether it is too much for a device that holds `room` bytes, or 0 if that is unknown."""
        return self.refused or 0 < room < self.peak


@dataclasses.dataclass(frozen=True)
class Subject:
    """A family of programs: one for each choice."""

    program: Callable[[Choice], jax.stages.Traced]
    target: Target
    identity: str  # Differs if the same choice would mean something else.
    fixed: int  # Its arguments and results, by their shapes, for when the compiler does not say.
    plain: Choice = dataclasses.field(default_factory=Choice)
    held: int = 0  # Bytes that are alive beside it, and count against the budget.


class Checker:
    """Measures the programs of a subject."""

    def __init__(self, subject: Subject, on_compile: Callable[[], object] = lambda: None) -> None:
        self.subject, self._on_compile, self.plain = subject, on_compile, subject.plain
        traced, target = subject.program(subject.plain), subject.target
        self.plain_flops = live_flops(traced.jaxpr)
        self._uncounted = subject.held + _uncounted_bytes(traced.jaxpr)
        self._lowered = {self.plain: traced.lower()}
        module: Any = self._lowered[self.plain].compiler_ir()
        # The values of large constants do not change memory, and would be slow to print.
        text = module.operation.get_asm(large_elements_limit=64, large_resource_limit=64)
        self._asks_to_offload = _moves_to_host(traced.jaxpr)
        self._has_barriers = "optimization_barrier" in text
        compiler = target.name, target.devices[0].client.platform_version, target.final_options
        self._cache = Cache(text, subject.identity, self._uncounted, compiler)
        self._assumed: dict[Choice, Memory] = {}
        self._compiled: dict[Choice, jax.stages.Compiled] = {}
        self._listings: dict[Choice, bytes] = {}

    def target(self, choice: Choice) -> Target:
        return dataclasses.replace(
            self.subject.target,
            has_barriers=self._has_barriers or bool(choice.recipe),
            lean_schedule=choice.lean_schedule,
        )

    @property
    def offloads_in_vain(self) -> bool:
        """Whether the program asks to offload on a back end where that saves nothing."""
        return self._asks_to_offload and not self.subject.target.hardware.host_bytes_per_second

    def assume(self, choice: Choice, memory: Memory) -> None:
        """Take `memory` for a choice that has not been measured, rather than compile it."""
        self._assumed[choice] = memory

    def measure(self, choice: Choice) -> Memory:
        if (key := digest(choice)) not in self._cache.entries:
            if choice in self._assumed:
                return self._assumed[choice]
            self._on_compile()
            memory = self._compile(choice) if choice == self.plain else built(choice, self._compile)
            self._cache.put(key, list(memory))
        return Memory._make(self._cache.entries[key])

    def recall(self, choice: Choice) -> Memory | None:
        """The memory of `choice`, if it has been measured in this process or an earlier one."""
        numbers = self._cache.entries.get(digest(choice))
        return self._assumed.get(choice) if numbers is None else Memory._make(numbers)

    def listing(self, choice: Choice, patience: float) -> str | None:
        """The compiled program as scheduled HLO. None if the compiler refuses it, or if it would
        have to be compiled, and that is known to take more than `patience` seconds."""
        # Listings are not cached on disk: an edit that only moves lines would leave them stale.
        (milliseconds,) = self._cache.entries.get(_MILLISECONDS, [0])
        wanted = choice not in self._listings and not self.measure(choice).refused
        if wanted and milliseconds <= 1000 * patience:
            self._compile(choice)
            self._compiled.pop(choice, None)
        packed = self._listings.get(choice)
        return None if packed is None else zlib.decompress(packed).decode()

    def keep_only(self, choice: Choice) -> "Checker":
        """A checker for `choice` and the plain program alone. It keeps no executable alive, nor
        the arrays that the subject was traced with."""
        kept, choices = copy.copy(self), (self.plain, choice)
        kept._lowered = {c._replace(lean_schedule=False): self.lower(c) for c in choices}
        kept._listings = {c: text for c, text in self._listings.items() if c in choices}
        kept.subject = dataclasses.replace(self.subject, program=_no_program)
        kept._compiled, kept._on_compile = {}, lambda: None
        return kept

    def _compile(self, choice: Choice) -> Memory:
        target, lowered = self.target(choice), self.lower(choice)
        started = time.perf_counter()
        try:
            compiled = lowered.compile(target.probe_options)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("RESOURCE_EXHAUSTED"):
                raise
            fixed, room = self.subject.fixed + self._uncounted, target.hardware.memory_bytes
            temporaries = max(_bytes_asked_for(str(error)), room + 1 - fixed, 1)
            return Memory(fixed + temporaries, temporaries, refused=True)
        self._cache.entries[_MILLISECONDS] = [round(1000 * (time.perf_counter() - started))]
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Only the pictures need it.
            if text := compiled.as_text():
                self._listings[choice] = zlib.compress(text.encode(), 1)
        if target.probe_options == target.final_options:
            self._compiled[choice] = compiled
        sizes: Any = compiled.memory_analysis()
        temporaries, aliased = sizes.temp_size_in_bytes, sizes.alias_size_in_bytes
        fixed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + self._uncounted
        host = sizes.host_argument_size_in_bytes + sizes.host_output_size_in_bytes
        host += sizes.host_temp_size_in_bytes - sizes.host_alias_size_in_bytes
        return Memory(fixed + temporaries - aliased, temporaries, aliased, host)

    def executable(self, choice: Choice) -> jax.stages.Compiled:
        """The program of `choice`, compiled to be run."""
        options = self.target(choice).final_options
        return self._compiled.get(choice) or self.lower(choice).compile(options)

    def lower(self, choice: Choice) -> jax.stages.Lowered:
        choice = choice._replace(lean_schedule=False)
        if choice not in self._lowered:
            self._lowered[choice] = self.subject.program(choice).lower()
        return self._lowered[choice]


def _no_program(choice: Choice) -> jax.stages.Traced:
    raise LookupError(f"This checker was not kept for {choice}.")


def _bytes_asked_for(refusal: str) -> int:
    """The temporaries that a compiler's refusal names, or 0."""
    found = re.search(r"(?:temporaries \(|HLO temp +|to allocate )([\d.]+) ?([KMGT])", refusal)
    return int(float(found[1]) * 1024 ** (1 + "KMGT".index(found[2]))) if found else 0


def _moves_to_host(closed: Any) -> bool:
    eqns = (eqn for outer in _compat.open_jaxpr(closed)[0].eqns for eqn in equations(outer))
    places = (eqn.params["devices"] for eqn in eqns if eqn.primitive.name == "device_put")
    return any("host" in str(place).lower() for place in places)


def _uncounted_bytes(closed: Any) -> int:
    """The closed-over arrays that `memory_analysis()` leaves out."""
    if _compat.counts_closed_over_arrays():
        return 0
    sizes = {id(array): nbytes(array) for array in _constants(closed)}
    return sum(size for size in sizes.values() if size > _SMALL_CONSTANT)


def _constants(closed: Any) -> Iterator[Any]:
    jaxpr, consts = _compat.open_jaxpr(closed)
    yield from consts
    for outer in jaxpr.eqns:
        for eqn in equations(outer):
            for param in _compat.params_of(eqn).values():
                yield from param.consts if isinstance(param, ClosedJaxpr) else ()
