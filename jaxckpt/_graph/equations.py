"""Questions about an equation that look at every equation within it."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._graph.control_flow import Cond, control_flow
from jaxckpt._graph.primitives import Trait, primitive_named

# What a kernel does to its own references stays inside it.
KERNEL = "pallas_call"


def equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn`, and every equation within it."""
    yield eqn
    for jaxpr in () if eqn.primitive.name == KERNEL else _compat.inner_jaxprs(eqn):
        yield from equations_of(jaxpr)


def equations_of(closed: Any) -> Iterator[JaxprEqn]:
    """Every equation within a jaxpr."""
    for eqn in closed.eqns:
        yield from equations(eqn)


def runs_once(eqn: JaxprEqn) -> bool:
    """Whether `eqn` must be neither repeated, merged, moved nor dropped."""
    return any(
        _has(inner, Trait.RUNS_ONCE) or _compat.has_effects(inner.effects)
        for inner in equations(eqn)
    )


def has_visible_effect(eqn: JaxprEqn) -> bool:
    """Whether `eqn` has an effect other than `checkify.check`, which compiles to mere values."""
    innermost = (x for x in equations(eqn) if not _compat.inner_jaxprs(x))
    return runs_once(eqn) and {x.primitive.name for x in innermost if runs_once(x)} != {"check"}


def communicates(eqn: JaxprEqn) -> bool:
    """Whether `eqn` or its derivative exchanges values over a named axis."""
    return any(_has(inner, Trait.COMMUNICATES) for inner in equations(eqn))


def names_axis(eqn: JaxprEqn, axis: str) -> bool:
    """Whether `eqn` is a collective over `axis`, or asks for its index on that axis."""
    return axis in jax.tree.leaves((eqn.params.get("axes"), eqn.params.get("axis_name")))


def _has(eqn: JaxprEqn, trait: Trait) -> bool:
    return trait in primitive_named(eqn.primitive.name).traits


def makes_checks(closed: Any) -> bool:
    """Whether a jaxpr has a `checkify.check`, and so compiles only under `checkify.checkify`."""
    checks = (eqn for eqn in equations_of(closed) if eqn.primitive.name == "check")
    return any(not eqn.params["debug"] for eqn in checks)


def flops(eqn: JaxprEqn) -> int:
    """The FLOPs of the matmuls and convolutions in `eqn`, with every trip of a scan counted."""
    name, params = eqn.primitive.name, eqn.params
    operands: list[Any] = [var.aval for var in eqn.invars]
    results: list[Any] = [var.aval for var in eqn.outvars]
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * results[0].size * math.prod(operands[0].shape[axis] for axis in contracted)
    if name == "ragged_dot_general":
        (contracted, _), _ = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        is_by_group = not params["ragged_dot_dimension_numbers"].rhs_group_dimensions
        size = results[0].size // max(operands[2].shape[-1], 1) if is_by_group else results[0].size
        return 2 * size * math.prod(operands[0].shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        features = operands[1].shape[params["dimension_numbers"].rhs_spec[0]]
        depth = operands[1].size // max(features, 1)
        return 2 * results[0].size * depth // math.prod(params["lhs_dilation"])
    inner = [sum(map(flops, jaxpr.eqns)) for jaxpr in _compat.inner_jaxprs(eqn)]
    if not inner:
        return primitive_named(name).cost.inside(eqn).flops
    flow = control_flow(eqn)
    return max(inner) if isinstance(flow, Cond) else flow.trips * sum(inner)


def live_flops(closed: Any, wanted: list[bool] | None = None) -> int:
    """The FLOPs that a jaxpr's outputs, or the `wanted` ones, depend on."""
    jaxpr, _ = _compat.open_jaxpr(closed)
    pruned, _ = dce_jaxpr(jaxpr, wanted or [True] * len(jaxpr.outvars))
    return sum(map(flops, pruned.eqns))
