"""How much a collective sends."""

import math
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxckpt._common.shardings import span_of
from jaxckpt._graph.equations import names_axis
from jaxckpt._graph.graph import nbytes

# How many times each collective sends its largest array round a ring.
_ROUNDS = {"all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "psum": 2}


class Sending(NamedTuple):
    """The arguments of `Hardware.sending_seconds`."""

    sent: float
    devices: int
    span: int


def sending(eqn: JaxprEqn) -> Sending | None:
    """What each device sends, or None unless `eqn` is a collective over axes of a mesh."""
    if (name := eqn.primitive.name) not in _ROUNDS and name != "ppermute":
        return None
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    mesh, largest = avals[-1].sharding.mesh, max(map(nbytes, avals))
    if not (axes := [axis for axis in mesh.axis_names if names_axis(eqn, axis)]):
        return None
    devices, span = math.prod(map(mesh.shape.get, axes)), span_of(mesh, axes[0])
    if name == "ppermute":
        return Sending(largest, 2, span)
    return Sending(_ROUNDS[name] * largest * (devices - 1) / devices, devices, span)
