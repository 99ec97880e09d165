"""How long an operation takes: its arithmetic, plus its memory traffic."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._ir.equations import KERNEL, equations, flops
from jaxckpt._ir.graph import nbytes, padding
from jaxckpt._ir.primitives import UNKNOWN_COST, Fusion, Trait, primitive_named
from jaxckpt._targets.hardware import Hardware

_ONE_PASS = UNKNOWN_COST._replace(passes=1)  # A fused kernel's inside never reaches memory.


def seconds(eqn: JaxprEqn, hardware: Hardware) -> float:
    """The time of `eqn`. Loops within it count as one trip."""
    total = 0.0
    for inner in equations(eqn):
        primitive, kernel_flops = primitive_named(_compat.name_of(inner)), _kernel_flops(inner)
        if inner.primitive.name in ("all_gather", "reduce_scatter"):
            whole = max(nbytes(var.aval) for var in (*inner.invars, *inner.outvars))
            total += hardware.exchange_seconds(whole, inner.params["axis_size"])
            continue
        if kernel_flops is not None:
            rule, work = _ONE_PASS, float(kernel_flops)
        elif Trait.PURE in primitive.traits or not _compat.inner_jaxprs(inner):
            rule, work = primitive.cost, flops(inner) * _idle_lanes(inner, hardware)
        else:  # The equations within it are counted by themselves.
            continue
        touched = inner.outvars + (inner.invars if rule.fusion >= Fusion.REDUCE else [])
        traffic = rule.passes * sum(nbytes(var.aval, hardware.tile) for var in touched)
        traffic += rule.inside(inner).traffic
        total += work / hardware.flops_per_second + traffic / hardware.bytes_per_second
    return total


def _kernel_flops(eqn: JaxprEqn) -> int | None:
    """The FLOPs of a fused kernel, or None if `eqn` is not one."""
    name, params = eqn.primitive.name, eqn.params
    if name == KERNEL:
        if (estimate := params.get("cost_estimate")) is not None:
            return estimate.flops
        grid = (size for size in params["grid_mapping"].grid if isinstance(size, int))
        return flops(eqn) * math.prod(grid)
    if name.startswith("dot_product_attention_fwd"):  # cuDNN's, with [batch, time, head, depth].
        query, key = (list(getattr(var.aval, "shape", [])) for var in eqn.invars[:2])
        return 4 * math.prod(query) * key[1]
    return None


def _idle_lanes(eqn: JaxprEqn, hardware: Hardware) -> float:
    """By what factor a matmul is slower for not filling the matrix unit."""
    if eqn.primitive.name != "dot_general":
        return 1
    (contracted, _), _ = eqn.params["dimension_numbers"]
    left: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    depth, width = math.prod(left.shape[axis] for axis in contracted), (1, *result.shape)[-1]
    return padding(depth, hardware.matrix_unit) * padding(width, hardware.matrix_unit)
