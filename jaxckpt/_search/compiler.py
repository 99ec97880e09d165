"""Compiling a choice's program, and reading its memory from the compiler."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import psutil
from jax.extend.core import ClosedJaxpr

from jaxckpt import _compat
from jaxckpt._common import error_text
from jaxckpt._graph.axis_rules import ATTENTION
from jaxckpt._graph.equations import equations_of, live_flops
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.graph import nbytes
from jaxckpt._graph.source import Line, line_of
from jaxckpt._search import progress
from jaxckpt._search.background import Background
from jaxckpt._search.blame import built
from jaxckpt._search.cache import digest
from jaxckpt._search.executables import NotKept, kept_on_disk, only_from_disk
from jaxckpt._search.host_traffic import Traffic, traffic_of
from jaxckpt._search.lever import Recipe
from jaxckpt._search.listing import Listing
from jaxckpt._search.measurements import Measurements, Memory
from jaxckpt._search.overlapped import overlapped_bytes
from jaxckpt._search.problem import Problem, Variants
from jaxckpt._search.variant import Choice, Program
from jaxckpt._targets.limits import of_each_process
from jaxckpt._targets.target import UNTIMED, Target

_CORES_FOR_TWO = 4  # For two compilations at once. XLA uses several cores for each.
_SMALL_CONSTANT = 1024  # No JAX release counts closed-over arrays as small as this.
# A search that needs more compilations goes on with quick ones. For "min", the first mostly wins.
_MOST_IN_FULL, _MOST_IN_FULL_FOR_LEAST = 3, 1
_MOST_AT_ONCE = 2  # Each compilation may take gigabytes of the host's memory.


class Lowering(NamedTuple):
    """A program that is ready to compile, and what its trace shows."""

    lowered: jax.stages.Lowered
    traffic: Traffic
    attention: list[tuple[str, Line | None]]


class _TextFacts(NamedTuple):
    digest: str
    has_barriers: bool


def has_cores_for_two() -> bool:
    return (psutil.cpu_count() or 1) >= _CORES_FOR_TWO


class Compiler:
    """Lowers and compiles a problem's choices, and records their memory in `measurements`.

    `skims_plain` says that the plain program is unlikely to be run. A GPU then does not time its
    kernels, which would take long, need room for their operands, and end with no figure where the
    program is far too large. `seeks_least` says that the budget is "min".
    """

    def __init__(
        self, problem: Problem, skims_plain: bool = False, seeks_least: bool = False
    ) -> None:
        self._problem, self._skims_plain = problem, skims_plain
        self._most_in_full = _MOST_IN_FULL_FOR_LEAST if seeks_least else _MOST_IN_FULL
        self.plain_is_untimed = skims_plain and problem.program.target.times_kernels
        self._plain = problem.program_for(problem.given)
        # Keyed by program, so that choices that differ only in compiler options share a lowering.
        self._lowerings: dict[tuple[Program, Recipe], Lowering] = {}
        # What `measure` has found. Unlike `measurements`, this needs no plain program.
        self.measured: dict[Choice, Memory] = {}
        self._listings: dict[Choice, Listing] = {}
        self._executables: dict[Choice, jax.stages.Compiled] = {}
        # The compiler's message, for each refusal that gave no figure for the device's memory.
        self.complaints: dict[Choice, str] = {}
        self.background = Background()

    def checking_plain(self) -> Self:
        """Lower the plain program now, so that any error is the user's."""
        self.lower(self._problem.plain)
        return self

    def for_reports(self, problem: Problem, choice: Choice) -> "Compiler":
        """A compiler of `choice` and the plain program, with no executable. `problem` is this one's
        without its arrays."""
        other = Compiler(problem, skims_plain=True)
        for each in (problem.plain, choice):
            program = problem.program_for(each.variants)
            other._lowerings[program, each.recipe] = self.lowering(each)
            other._listings[each] = self.listing(each)
        other.measured, other.measurements = dict(self.measured), self.measurements.copy()
        other._uncounted, other._plain_text = self._uncounted, self._plain_text
        return other

    # Facts about the plain program. They are lazy, since `measure_to_run` needs few of them.

    @functools.cached_property
    def _plain_traced(self) -> jax.stages.Traced:
        return self._plain.trace(())

    @functools.cached_property
    def plain_flops(self) -> int:
        return live_flops(self._plain_traced.jaxpr)

    @functools.cached_property
    def offloads_in_vain(self) -> bool:
        """Whether the program asks to offload, on a back end where that saves nothing."""
        has_host = self._plain.target.hardware.host_bytes_per_second
        return not has_host and _moves_to_host(self._plain_traced.jaxpr)

    @functools.cached_property
    def _uncounted(self) -> int:
        if _compat.counts_closed_over_arrays():
            return self._plain.held_bytes
        return self._plain.held_bytes + self._closed_over

    @functools.cached_property
    def _plain_text(self) -> _TextFacts:
        text = self._text(self._problem.plain)
        return _TextFacts(digest(text), "optimization_barrier" in text)

    def fixed_bytes(self, variants: Variants) -> int:
        """A program's memory besides its temporaries, by the shapes alone."""
        program = self._problem.program_for(variants)
        return program.fixed_bytes + program.held_bytes + self._closed_over

    @functools.cached_property
    def _closed_over(self) -> int:
        return _closed_over_bytes(self._plain_traced.jaxpr)

    def _text(self, choice: Choice) -> str:
        module: Any = self.lower(choice).compiler_ir()
        # The values of large constants do not change memory, and would be slow to print.
        return module.operation.get_asm(large_elements_limit=64, large_resource_limit=64)

    def digest_of(self, choice: Choice) -> str:
        """Programs that share this digest need the same memory."""
        is_plain = choice == self._problem.plain
        return self._plain_text.digest if is_plain else digest(self._text(choice))

    @functools.cached_property
    def measurements(self) -> Measurements:
        target, fingerprint = self._plain.target, self._plain.profile.graph.fingerprint
        compiler = target.identity, self.plain_is_untimed
        plain = self.digest_of(self._problem.plain)
        return Measurements(plain, fingerprint, self._uncounted, compiler)

    def measure_to_run(self, choice: Choice) -> Memory:
        """Compile `choice` as it will run, even if cached, and measure it. A refusal is raised."""
        self.measured[choice] = self._agreed(self._memory(choice, self.executable(choice)))
        return self.measure(choice)

    def measure(self, choice: Choice) -> Memory:
        """The memory of `choice`. Its program is compiled only if it was not measured before."""
        if (memory := self.known(choice)) is None:
            is_plain = choice == self._problem.plain  # Its errors are the user's own.
            with progress.shown():
                progress.compiling("the plain program" if is_plain else "a candidate")
                memory, seconds = (
                    self._compile(choice) if is_plain else built(choice, self._compile)
                )
            memory = self._agreed(memory)
            if choice not in self.complaints:  # Another time there may be room for such a one.
                self.measurements.put(choice, memory, seconds)
        self.measured[choice] = memory
        if not memory.host:
            return memory
        program = self._problem.program_for(choice.variants)
        needs = program.target.host_needs(*program.host_blocks(memory.host))
        crowds_host = memory.crowds_host or needs > self._problem.host_limit
        return memory._replace(crowds_host=crowds_host, host_needs=needs)

    def plain_temporaries(self) -> int | None:
        """The plain program's temporaries, or None if they are unknown. An error is left for
        `measure` to raise, since the search would take it for a fault of its own."""
        try:
            return self.measure(self._problem.plain).known_temporaries
        except Exception:
            return None

    def start(self, choice: Choice) -> None:
        """Start compiling `choice` in the background, unless it has been measured."""
        if not self.known(choice):
            self.background.start(choice, self.listing(choice).compile)

    def start_beside(self, needed: Choice, guess: Choice) -> None:
        """If there are enough cores, compile `needed` and `guess`, which may be needed next, at
        once. Only what is then measured counts, so no plan depends on the number of cores."""
        # Kernels are timed on one card, and compilers in several processes confer.
        is_alone = jax.process_count() == 1 and not self._plain.target.times_kernels
        if self.known(needed) or not (is_alone and has_cores_for_two()):
            return
        try:
            self.start(needed)
            if self.background.running() < _MOST_AT_ONCE:
                self.start(guess)
        except PlannerWarning:
            raise
        except Exception:  # `measure` meets the error again, if that choice matters.
            return

    def known(self, choice: Choice) -> Memory | None:
        """The memory of `choice`, if no compilation is needed to tell."""
        return self.measured.get(choice) or self.measurements.get(choice)

    def lower(self, choice: Choice) -> jax.stages.Lowered:
        return self.lowering(choice).lowered

    def lowering(self, choice: Choice) -> Lowering:
        program = self._problem.program_for(choice.variants)
        if (program, choice.recipe) not in self._lowerings:
            is_plain = program is self._plain and not choice.recipe
            traced = self._plain_traced if is_plain else program.trace(choice.recipe)
            with program.target.lowering():
                lowered = traced.lower()
            traffic = traffic_of(traced.jaxpr, program.target.hardware, program.devices)
            attention = _attention_in(traced.jaxpr) if any(choice) else []
            self._lowerings[program, choice.recipe] = Lowering(lowered, traffic, attention)
        return self._lowerings[program, choice.recipe]

    def listing(self, choice: Choice) -> Listing:
        if choice not in self._listings:
            options = self._probe_options(choice)
            is_final = options == self._target(choice).final_options
            options |= _variant_options(choice)
            self._listings[choice] = Listing(self.lower(choice), options, is_final)
        return self._listings[choice]

    def executable(self, choice: Choice) -> jax.stages.Compiled:
        """The program of `choice`, compiled to be run."""
        if choice not in self._executables:
            with progress.shown(), kept_on_disk():
                progress.now("loading or compiling the chosen program")
                self._executables[choice] = self._to_run(choice)
        return self._executables[choice]

    def load_together(self, choice: Choice) -> None:
        """Take the executable of `choice` from the cache, if all processes have the same one."""
        loaded: Any = None
        with contextlib.suppress(NotKept), only_from_disk():
            loaded = self._to_run(choice)
        fingerprint = loaded and loaded.runtime_executable().fingerprint
        if self._problem.all_have(fingerprint) and loaded:
            self._executables[choice] = loaded
        else:  # JAX would give the loaded program again. All trace anew, for equal source lines.
            self.drop_lowerings()

    def _to_run(self, choice: Choice) -> jax.stages.Compiled:
        options = self._target(choice).final_options | _variant_options(choice)
        return self.lower(choice).compile(options)

    def keep_only(self, choice: Choice | None) -> None:
        """Free the other executables, which hold device memory for their code and constants."""
        self._executables = {x: found for x, found in self._executables.items() if x == choice}

    def drop_lowerings(self) -> None:
        self._lowerings, self._listings = {}, {}
        vars(self).pop("_plain_traced", None)

    def options_for_user(self, choice: Choice) -> dict[str, Any]:
        """The compiler options that the user's outermost `jit` must be given."""
        return self._target(choice).compiler_options | _variant_options(choice)

    def _agreed(self, memory: Memory) -> Memory:
        """The worst memory that any process measured, so that all choose the same program."""
        if not self._problem.spans_processes:
            return memory
        return max(map(Memory._make, of_each_process(memory)), key=lambda each: each.rank)

    def _target(self, choice: Choice) -> Target:
        has_barriers = choice != self._problem.plain or self._plain_text.has_barriers
        return dataclasses.replace(
            self._problem.program.target,
            has_barriers=has_barriers,
            uses_host=self.lowering(choice).traffic.moved > 0,
            streams_state=bool(self._problem.program_for(choice.variants).host_needs),
        )

    def _probe_options(self, choice: Choice) -> dict[str, Any]:
        """The options with which to measure `choice`. A step's first candidates are compiled in
        full, since one of them is likely to be run."""
        target, problem = self._target(choice), self._problem
        if self._skims_plain and choice == problem.plain:
            return target.probe_options | (UNTIMED if self.plain_is_untimed else {})
        is_early = sum(each.is_final for each in self._listings.values()) < self._most_in_full
        is_step = not problem.program.returns_gradients
        return target.final_options if is_step and is_early else target.probe_options

    def _compile(self, choice: Choice) -> tuple[Memory, float]:
        """Compile `choice`, and return its memory and the seconds that compiling took."""
        listing = self.listing(choice)
        try:
            compiled, seconds = self.background.result(choice, listing.compile)
        except jax.errors.JaxRuntimeError as error:
            if not error_text.is_out_of_memory(error):
                raise
            return self._refused(choice, error), 0
        if listing.is_final:
            self._executables[choice] = compiled
        return self._memory(choice, compiled), seconds

    def _memory(self, choice: Choice, compiled: jax.stages.Compiled) -> Memory:
        sizes: Any = compiled.memory_analysis()
        temporaries, aliased = sizes.temp_size_in_bytes, sizes.alias_size_in_bytes
        fixed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + self._uncounted
        host = sizes.host_argument_size_in_bytes + sizes.host_output_size_in_bytes
        host += sizes.host_temp_size_in_bytes - sizes.host_alias_size_in_bytes
        memory = Memory(fixed + temporaries - aliased, temporaries, aliased, host)
        if (target := self._target(choice)).uses_host and target.hardware.runs_kernels:
            return memory._replace(overlapped=overlapped_bytes(compiled.as_text() or ""))
        return memory

    def _refused(self, choice: Choice, error: Exception) -> Memory:
        """A refused program's memory: the compiler's figure, or else more than the device has."""
        program, refusal = self._problem.program_for(choice.variants), error_text.refusal_in(error)
        fixed, is_of_device = program.fixed_bytes + self._uncounted, refusal.space == "hbm"
        if choice == self._problem.plain and not is_of_device:
            raise error  # No plan changes other memories, such as a kernel's VMEM.
        if is_of_device and refusal.total > fixed:
            return Memory(refusal.total, refusal.total - fixed, refused=True)
        self.complaints[choice] = error_text.first_line(error)
        peak, is_of_host = max(program.target.room, fixed) + 1, refusal.space == "host"
        host = refusal.total * is_of_host
        return Memory(
            peak, peak - fixed, host=host, refused=True, is_guess=True, crowds_host=is_of_host
        )


def _attention_in(closed: Any) -> list[tuple[str, Line | None]]:
    """Each attention's description and line, at its sliced shapes, which decide its tiles."""
    eqns = (eqn for eqn in equations_of(closed) if eqn.primitive.name == ATTENTION)
    found = (
        (eqn.params["spec"].described(*(x.aval for x in eqn.invars[2:5])), line_of(eqn.source_info))
        for eqn in eqns
    )
    return list(dict.fromkeys(found))


def _variant_options(choice: Choice) -> dict[str, Any]:
    return {k: v for variant in choice.variants for k, v in variant.compiler_options.items()}


def _moves_to_host(closed: Any) -> bool:
    transfers = (eqn for eqn in equations_of(closed) if eqn.primitive.name == "device_put")
    return any("host" in str(eqn.params["devices"]).lower() for eqn in transfers)


def _closed_over_bytes(closed: Any) -> int:
    """The bytes of closed-over arrays, which `memory_analysis()` leaves out before jax 0.11."""
    _, arrays = _compat.open_jaxpr(closed)
    for eqn in equations_of(closed):
        for param in _compat.params_of(eqn).values():
            arrays += param.consts if isinstance(param, ClosedJaxpr) else ()
    sizes = {id(array): nbytes(array) for array in arrays}
    return sum(size for size in sizes.values() if size > _SMALL_CONSTANT)
