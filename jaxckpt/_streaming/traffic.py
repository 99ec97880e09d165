"""How many bytes a program moves between the host's memory and the device's."""

from typing import Any, NamedTuple

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._ir.control_flow import Cond, control_flow
from jaxckpt._ir.graph import nbytes


class Traffic(NamedTuple):
    """For one device and one run."""

    to_device: int = 0
    to_host: int = 0


def traffic_of(closed: Any) -> Traffic:
    """Every trip of a scan counts, and the busiest branch of a `cond`."""
    jaxpr, _ = _compat.open_jaxpr(closed)
    return _within(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _within(jaxpr: Any) -> Traffic:
    eqns = _compat.open_jaxpr(jaxpr)[0].eqns
    # An empty array that goes to the host only makes room there.
    empty = {id(eqn.outvars[0]) for eqn in eqns if eqn.primitive.name == "empty"}
    return _total([_of_equation(eqn, empty) for eqn in eqns])


def _of_equation(eqn: Any, empty: set[int]) -> Traffic:
    if eqn.primitive.name == "device_put":
        pairs = zip(eqn.invars, eqn.outvars, strict=True)
        return _total(
            [_moved(before.aval, after.aval) for before, after in pairs if id(before) not in empty]
        )
    flow, inner = control_flow(eqn), list(map(_within, _compat.inner_jaxprs(eqn)))
    return max(inner, key=sum) if isinstance(flow, Cond) else _total(inner, flow.trips)


def _moved(before: Any, after: Any) -> Traffic:
    was, is_now = (aval.memory_space == jax.memory.Space.Host for aval in (before, after))
    return Traffic(nbytes(after) * (was and not is_now), nbytes(after) * (is_now and not was))


def _total(each: list[Traffic], times: int = 1) -> Traffic:
    return Traffic(*(times * sum(column) for column in zip(*each, strict=True)))
