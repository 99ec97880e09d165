"""The check: compiling a choice's program, and reading its memory from the compiler."""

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


class Checker:
    """Measures the programs that `program` makes from choices."""

    def __init__(
        self,
        program: Callable[[Choice], jax.stages.Traced],
        plain: Choice,
        target: Target,
        identity: object,
        on_compile: Callable[[], object],
    ) -> None:
        self._program, self.target, self._on_compile = program, target, on_compile
        self.plain, traced = plain, program(plain)
        self.plain_flops = live_flops(traced.jaxpr)
        self._uncounted = _uncounted_bytes(traced.jaxpr)
        self._lowered = {digest(plain): traced.lower()}
        module: Any = self._lowered[digest(plain)].compiler_ir()
        # The values of large constants do not change memory, and would be slow to print.
        text = module.operation.get_asm(large_elements_limit=64, large_resource_limit=64)
        self._cache = Cache(text, identity, target.compiler_options)
        self._compiled: dict[str, jax.stages.Compiled] = {}

    def measure(self, choice: Choice) -> Memory:
        key = digest(choice)
        if key not in self._cache.entries:
            self._on_compile()
            compiled = self._lower(choice).compile(self.target.probe_options)
            if self.target.probe_options == self.target.compiler_options:
                self._compiled[key] = compiled
            analysis: Any = compiled.memory_analysis()
            held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
            held += self._uncounted - analysis.alias_size_in_bytes
            self._cache.put(key, [held + analysis.temp_size_in_bytes, analysis.temp_size_in_bytes])
        return Memory(*self._cache.entries[key])

    def executable(self, choice: Choice) -> jax.stages.Compiled:
        """The program of `choice`, compiled to be run."""
        compiled = self._compiled.get(digest(choice))
        return compiled or self._lower(choice).compile(self.target.compiler_options)

    def _lower(self, choice: Choice) -> jax.stages.Lowered:
        key = digest(choice)
        if key not in self._lowered:
            self._lowered[key] = self._program(choice).lower()
        return self._lowered[key]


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
