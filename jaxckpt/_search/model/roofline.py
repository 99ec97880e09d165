"""How long an operation takes: by its arithmetic and its memory traffic."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._graph.collectives import sending
from jaxckpt._graph.equations import KERNEL, equations, flops
from jaxckpt._graph.graph import nbytes, padding
from jaxckpt._graph.primitives import UNKNOWN_COST, Fusion, HiddenCosts, Trait, primitive_named
from jaxckpt._targets.hardware import LAUNCHES_PER_WAIT, Hardware

_ONE_SWEEP = UNKNOWN_COST._replace(sweeps=1)  # A fused kernel stores no intermediate value.


def seconds(eqn: JaxprEqn, hardware: Hardware) -> float:
    """The time of `eqn`. Loops within it count as one trip."""
    total = 0.0
    for inner in equations(eqn):
        primitive, kernel_flops = primitive_named(_compat.name_of(inner)), _kernel_flops(inner)
        if sent := sending(inner):
            total += hardware.sending_seconds(*sent)
            continue
        if kernel_flops is not None:
            rule, work = _ONE_SWEEP, float(kernel_flops)
        elif Trait.PURE in primitive.traits or not _compat.inner_jaxprs(inner):
            rule, work = primitive.cost, flops(inner) * _slowdown(inner, hardware)
        else:  # The equations within it are counted by themselves.
            continue
        touched = inner.outvars + (inner.invars if rule.fusion >= Fusion.REDUCE else [])
        traffic = rule.sweeps * sum(nbytes(var.aval, hardware.tile) for var in touched)
        total += _roofline(work, traffic, rule.inside(inner), hardware)
    return total


def derivative_seconds(eqn: JaxprEqn, hardware: Hardware) -> float | None:
    """The time of the derivative of `eqn`, or None if the registry has no cost for it."""
    if (rule := primitive_named(_compat.name_of(eqn)).cost.inside_derivative) is None:
        return None
    inside, touched = rule(eqn), sum(nbytes(var.aval) for var in (*eqn.invars, *eqn.outvars))
    return _roofline(inside.flops * _slowdown(eqn, hardware), 2 * touched, inside, hardware)


def _roofline(flops: float, traffic: float, inside: HiddenCosts, hardware: Hardware) -> float:
    """The roofline time of one operation. `traffic` is the bytes of its operands and results."""
    arithmetic = inside.slowdown * flops / hardware.flops_per_second
    moving, within = (x / hardware.bytes_per_second for x in (traffic, inside.traffic))
    if not hardware.runs_kernels:
        return arithmetic + moving + within
    # A GPU's kernel computes while it moves its operands. In a series of kernels, each bound
    # limits some of them, so the time lies between the bounds' maximum and their sum.
    launching = (inside.launches + LAUNCHES_PER_WAIT * inside.waits) * hardware.launch_seconds("")
    if inside.slowdown > 1:
        return max(arithmetic, moving) + within + launching
    return math.hypot(max(arithmetic, moving), within, launching)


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


def _slowdown(eqn: JaxprEqn, hardware: Hardware) -> float:
    """By what factor a matmul is slower for its dtype, and for not filling the matrix unit."""
    operands: list[Any] = [var.aval for var in eqn.invars[:2]]
    is_wide = any(getattr(x, "dtype", None) == "float32" for x in operands)
    slowdown = hardware.float32_slowdown if is_wide else 1
    if eqn.primitive.name == "conv_general_dilated":
        outputs, inputs = (operands[1].shape[x] for x in eqn.params["dimension_numbers"][1][:2])
        return slowdown * hardware.convolution_slowdown(math.sqrt(max(inputs * outputs, 1)))
    if eqn.primitive.name != "dot_general":
        return slowdown
    (contracted, _), _ = eqn.params["dimension_numbers"]
    result: Any = eqn.outvars[0].aval
    depth, width = math.prod(operands[0].shape[axis] for axis in contracted), (1, *result.shape)[-1]
    return slowdown * padding(depth, hardware.matrix_unit) * padding(width, hardware.matrix_unit)
