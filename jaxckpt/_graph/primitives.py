"""What is known about each primitive. A gap costs no correctness, but an entry must be pure."""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat


class Kind(enum.IntEnum):
    """How the compiler treats an operation, from the cheapest to the dearest."""

    VIEW = 0  # The same bytes under another shape.
    CHEAP = 1  # Fused into each of its consumers, and so never stored.
    COSTLY = 2  # Fused, but stored rather than computed twice.
    REDUCE = 3  # Its operands are fused into it, and its result is stored.
    HEAVY = 4  # Both its operands and its result are stored.


class Reads(enum.Enum):
    """What an operation's derivative reads."""

    FIXED = enum.auto()  # Operands with no derivative, such as indices: the operation is linear.
    NOTHING = enum.auto()
    OTHER = enum.auto()  # For each differentiated operand, the other one.
    OPERANDS = enum.auto()
    RESULT = enum.auto()
    BOTH = enum.auto()  # The operands and the result.


class Rule(NamedTuple):
    kind: Kind
    reads: Reads
    passes: float = 0.15  # Time, in passes over its result, and over its operands unless it fuses.
    factors: int = 0  # How many more arrays of the result's size its derivative prepares.


def _rules(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_COLLECTIVES = "psum psum_invariant all_gather all_to_all ppermute reduce_scatter"
RULES = {
    **_rules(
        "reshape squeeze expand_dims name stop_gradient copy pvary sharding_constraint "
        "random_wrap random_unwrap",
        Rule(Kind.VIEW, Reads.NOTHING, 0.01),
    ),
    **_rules("broadcast_in_dim iota", Rule(Kind.CHEAP, Reads.NOTHING, 0.01)),
    **_rules(
        "add add_any sub neg convert_element_type bitcast_convert_type reduce_precision slice "
        "split pad rev concatenate stack unstack tile real imag complex conj eq ne lt le gt ge "
        "and or not xor shift_left shift_right_logical shift_right_arithmetic sign floor ceil "
        "round is_finite",
        Rule(Kind.CHEAP, Reads.NOTHING),
    ),
    "transpose": Rule(Kind.CHEAP, Reads.NOTHING, 1),
    **_rules("select_n dynamic_slice dynamic_update_slice", Rule(Kind.CHEAP, Reads.FIXED)),
    "gather": Rule(Kind.COSTLY, Reads.FIXED, 1),
    "mul": Rule(Kind.CHEAP, Reads.OTHER),
    **_rules("div rem integer_pow square abs clamp", Rule(Kind.CHEAP, Reads.OPERANDS)),
    **_rules("max min", Rule(Kind.CHEAP, Reads.BOTH)),
    **_rules("exp exp2 expm1 tan cbrt sqrt", Rule(Kind.COSTLY, Reads.RESULT, 0.6)),
    **_rules("logistic tanh", Rule(Kind.COSTLY, Reads.RESULT, 0.6, factors=1)),
    **_rules("rsqrt pow erf_inv", Rule(Kind.COSTLY, Reads.BOTH, 0.6)),
    **_rules(
        "log log1p sin cos sinh cosh asin acos atan atan2 asinh acosh atanh erf erfc lgamma "
        "digamma nextafter",
        Rule(Kind.COSTLY, Reads.OPERANDS, 0.6),
    ),
    **_rules(
        "random_bits random_split random_fold_in random_seed threefry2x32",
        Rule(Kind.REDUCE, Reads.NOTHING, 8),
    ),
    **_rules(
        "reduce_sum reduce_and reduce_or argmax argmin cumsum reduce_window_sum",
        Rule(Kind.REDUCE, Reads.NOTHING, 0.5),
    ),
    **_rules("reduce_max reduce_min reduce_prod", Rule(Kind.REDUCE, Reads.BOTH, 0.5)),
    **_rules("reduce_window_max reduce_window_min", Rule(Kind.REDUCE, Reads.OPERANDS, 2)),
    **_rules("scatter scatter-add", Rule(Kind.HEAVY, Reads.FIXED, 3)),
    **_rules(f"{_COLLECTIVES} reshard", Rule(Kind.HEAVY, Reads.NOTHING, 10)),
    **_rules("dot_general conv_general_dilated", Rule(Kind.HEAVY, Reads.OTHER, 1)),
}
UNKNOWN = Rule(Kind.HEAVY, Reads.BOTH, 10)

# What a kernel does to its own references stays inside it.
KERNEL = "pallas_call"

# These declare no effect, but a second run could give another result.
_UNREPEATABLE = frozenset({"rng_uniform", "new_ref", "freeze"})


def equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn`, and every equation within it."""
    yield eqn
    for jaxpr in () if eqn.primitive.name == KERNEL else _compat.inner_jaxprs(eqn):
        for inner in jaxpr.eqns:
            yield from equations(inner)


def runs_once(eqn: JaxprEqn) -> bool:
    """Whether `eqn` must be neither repeated, merged, moved nor dropped."""
    return any(
        inner.primitive.name in _UNREPEATABLE or _compat.has_effects(inner.effects)
        for inner in equations(eqn)
    )


def communicates(eqn: JaxprEqn) -> bool:
    """Whether `eqn` or its derivative exchanges values over a named axis."""
    names = {inner.primitive.name for inner in equations(eqn)}
    return not names.isdisjoint([*_COLLECTIVES.split(), "pvary"])


def makes_checks(closed: Any) -> bool:
    """Whether a jaxpr has a `checkify.check`, and so compiles only under `checkify.checkify`."""
    eqns = (eqn for outer in _compat.open_jaxpr(closed)[0].eqns for eqn in equations(outer))
    return any(eqn.primitive.name == "check" and not eqn.params["debug"] for eqn in eqns)


def flops(eqn: JaxprEqn) -> int:
    """The FLOPs of the matmuls and convolutions in `eqn`, with every trip of a scan counted."""
    name, params = eqn.primitive.name, eqn.params
    operands: list[Any] = [var.aval for var in eqn.invars]
    results: list[Any] = [var.aval for var in eqn.outvars]
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * results[0].size * math.prod(operands[0].shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        features = operands[1].shape[params["dimension_numbers"].rhs_spec[0]]
        depth = operands[1].size // max(features, 1)
        return 2 * results[0].size * depth // math.prod(params["lhs_dilation"])
    inner = [sum(map(flops, jaxpr.eqns)) for jaxpr in _compat.inner_jaxprs(eqn)]
    return max(inner) if name == "cond" else params.get("length", 1) * sum(inner) if inner else 0


def live_flops(closed: Any, wanted: list[bool] | None = None) -> int:
    """The FLOPs that a jaxpr's outputs, or the `wanted` ones, depend on."""
    jaxpr, _ = _compat.open_jaxpr(closed)
    pruned, _ = dce_jaxpr(jaxpr, wanted or [True] * len(jaxpr.outvars))
    return sum(map(flops, pruned.eqns))
