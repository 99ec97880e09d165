"""The bytes that a program moves between host and device, and the time of its other work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._graph.control_flow import control_flow
from jaxckpt._graph.equations import KERNEL, live_flops
from jaxckpt._graph.graph import nbytes
from jaxckpt._graph.primitives import Trait, primitive_named
from jaxckpt._search.model.roofline import seconds
from jaxckpt._targets.hardware import Hardware

_NO_WORK = frozenset({"device_put", "empty", "optimization_barrier"})


class Traffic(NamedTuple):
    """The bytes that one device moves in one run of a program, and the time of its work."""

    to_device: int = 0
    to_host: int = 0
    working_seconds: float = 0  # Estimated, without the transfers. It is 0 if there are none.
    matmul_seconds: float = 0  # The part of `working_seconds` that is arithmetic.

    @property
    def moved(self) -> int:
        return self.to_device + self.to_host


def traffic_of(closed: Any, hardware: Hardware, devices: int) -> Traffic:
    """The traffic of the jaxpr `closed`, which the compiler spreads over `devices`."""
    moves = list(transfers_in(closed)) if hardware.host_bytes_per_second else []
    if not moves:
        return Traffic()
    there = sum(size * times for size, times, to_host in moves if to_host)
    here = sum(size * times for size, times, to_host in moves if not to_host)
    working = sum(
        times * seconds(eqn, hardware)
        for eqn, times in _operations(_without_dead_code(closed))
        if eqn.primitive.name not in _NO_WORK and not any(map(_is_on_host, eqn.outvars))
    )
    matmuls = live_flops(closed) / hardware.flops_per_second
    return Traffic(here // devices, there // devices, working / devices, matmuls / devices)


def transfers_in(closed: Any) -> Iterator[tuple[int, int, bool]]:
    """Yield each transfer's bytes, how often it runs, and whether it goes to the host."""
    empty = set()  # An `empty` array only reserves room on the host, and moves no bytes.
    for eqn, times in _operations(_without_dead_code(closed)):
        if eqn.primitive.name == "empty":
            empty.add(id(eqn.outvars[0]))
        elif eqn.primitive.name == "device_put":
            for before, after in zip(eqn.invars, eqn.outvars, strict=True):
                if _is_on_host(before) != _is_on_host(after) and id(before) not in empty:
                    yield nbytes(after.aval), times, _is_on_host(after)


def _without_dead_code(closed: Any) -> Any:
    jaxpr, _ = _compat.open_jaxpr(closed)
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _operations(jaxpr: Any, times: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """The innermost equations, and how often each runs. Every branch of a `cond` counts."""
    for eqn in _compat.open_jaxpr(jaxpr)[0].eqns:
        name = _compat.name_of(eqn)
        is_whole = name == KERNEL or Trait.PURE in primitive_named(name).traits
        if not (bodies := [] if is_whole else _compat.inner_jaxprs(eqn)):
            yield eqn, times
        for body in bodies:
            yield from _operations(body, times * control_flow(eqn).trips)


def _is_on_host(var: Any) -> bool:
    return getattr(var.aval, "memory_space", None) == jax.memory.Space.Host
