"""The check: compiling a choice's program, and reading its memory from the compiler."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxckpt import _compat
from jaxckpt._graph.ir import nbytes
from jaxckpt._graph.primitives import equations, live_flops
from jaxckpt._planner.cache import Cache, digest
from jaxckpt._planner.recipe import Choice
from jaxckpt._targets import Target

_SMALL_CONSTANT = 1024  # No JAX release counts closed-over arrays as small as this.


class Memory(NamedTuple):
    peak: int  # What a budget is compared with.
    temporaries: int
    aliased: int = 0  # Results that take the place of donated arguments.


class Checker:
    """Measures the programs that `program` makes from choices.

    `held` bytes are alive beside each of them, and count against the budget.
    """

    def __init__(
        self,
        program: Callable[[Choice], jax.stages.Traced],
        plain: Choice,
        target: Target,
        identity: object,
        held: int,
        on_compile: Callable[[], object],
    ) -> None:
        self._program, self._target, self._on_compile = program, target, on_compile
        self.plain, traced = plain, program(plain)
        self.plain_flops = live_flops(traced.jaxpr)
        self._uncounted = held + _uncounted_bytes(traced.jaxpr)
        self._lowered = {plain: traced.lower()}
        module: Any = self._lowered[plain].compiler_ir()
        # The values of large constants do not change memory, and would be slow to print.
        text = module.operation.get_asm(large_elements_limit=64, large_resource_limit=64)
        self._cache = Cache(text, identity, self._uncounted, target.compiler_options)
        self._compiled: dict[Choice, jax.stages.Compiled] = {}

    def target(self, choice: Choice) -> Target:
        return dataclasses.replace(self._target, lean_schedule=choice.lean_schedule)

    def measure(self, choice: Choice) -> Memory:
        key, target = digest(choice), self.target(choice)
        if key not in self._cache.entries:
            self._on_compile()
            compiled = self._lower(choice).compile(target.probe_options)
            if target.probe_options == target.compiler_options:
                self._compiled[choice] = compiled
            sizes: Any = compiled.memory_analysis()
            temporaries, aliased = sizes.temp_size_in_bytes, sizes.alias_size_in_bytes
            fixed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + self._uncounted
            self._cache.put(key, [fixed + temporaries - aliased, temporaries, aliased])
        return Memory(*self._cache.entries[key])

    def executable(self, choice: Choice) -> jax.stages.Compiled:
        """The program of `choice`, compiled to be run."""
        options = self.target(choice).compiler_options
        return self._compiled.get(choice) or self._lower(choice).compile(options)

    def _lower(self, choice: Choice) -> jax.stages.Lowered:
        choice = choice._replace(lean_schedule=False)
        if choice not in self._lowered:
            self._lowered[choice] = self._program(choice).lower()
        return self._lowered[choice]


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
            for param in eqn.params.values():
                yield from param.consts if isinstance(param, ClosedJaxpr) else ()
