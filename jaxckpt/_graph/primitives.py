"""The registry of primitives. A primitive with no entry is safe: it is left as it is, and taken to
be costly. `without_rules.py` says why some of JAX's own have no axis rule.

An entry has three parts, and a mistake in each has a different price.

- `traits`, `sums`, `shape_param` and the two rules decide results. A mistake is a wrong gradient,
  so the fuzzer and `tests/test_axes.py` run every entry against plain JAX.
- `tidied`, with the `fusion` of a tidied primitive, decides which nodes a graph has. Plan files
  index those, so a release that changes it raises their `FORMAT`.
- The rest of `cost` only shapes estimates.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxckpt._graph import axis_rules as rules
from jaxckpt._graph import halo_rules
from jaxckpt._graph.axis_rules import AxisRule
from jaxckpt._graph.halo_rules import HaloRule

# The matmuls and convolutions.
PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})


class Trait(enum.Flag):
    """Facts about a primitive that results depend on."""

    # The primitive may run twice, and its derivative is JAX's own, linear in the cotangent.
    PURE = enum.auto()
    RUNS_ONCE = enum.auto()  # No effect is declared, but a second run could give another result.
    COMMUNICATES = enum.auto()  # The primitive or its derivative communicates over a named axis.
    NO_DERIVATIVE = enum.auto()  # No cotangent comes back to a real operand.
    PASSES_COTANGENT = enum.auto()  # The operands' cotangents are as large as the result's.
    KEEPS_CONSTANTS = enum.auto()  # An operand that is one number throughout gives that number.
    REARRANGES = enum.auto()  # Elements are moved or repeated, with no arithmetic.
    # Applied to each term of a sum, the primitive may give NaN or infinity where, applied to the
    # total, it would not.
    SCALES = enum.auto()
    NAMES_RESULTS = enum.auto()  # The results are named `KERNEL_RESULT`, for checkpoints to save.


class Fusion(enum.IntEnum):
    """How the compiler treats an operation, from the cheapest to the dearest."""

    VIEW = 0  # The same bytes under another shape.
    CHEAP = 1  # Fused into each of its consumers, and so never stored.
    COSTLY = 2  # Fused, but stored rather than computed twice.
    REDUCE = 3  # Fused with the makers of its operands, and then stored.
    HEAVY = 4  # Not fused: both its operands and its result are stored.


class Reads(enum.Enum):
    """What an operation's derivative reads."""

    FIXED = enum.auto()  # Operands with no derivative, such as indices: the operation is linear.
    NOTHING = enum.auto()
    OTHER = enum.auto()  # For each differentiated operand, the other one.
    OPERANDS = enum.auto()
    RESULT = enum.auto()
    BOTH = enum.auto()  # The operands and the result.


class HiddenCosts(NamedTuple):
    """The costs of one operation that its operands and results do not show."""

    flops: int = 0
    traffic: float = 0  # The bytes that are read from memory or written to it.
    scratch_bytes: int = 0  # The memory that the operation's derivative needs while it runs.
    unsliced_bytes: int = 0  # The part of `scratch_bytes` that slicing does not shrink.
    launches: float = 0  # How many kernels a GPU launches.
    waits: float = 0  # How often a GPU's host waits to learn whether a loop goes on.
    slowdown: float = 1  # The time of a FLOP here, over that in a large matmul.


class CostRule(NamedTuple):
    fusion: Fusion
    reads: Reads
    # The time, in sweeps over the result, and over the operands unless the operation fuses. These
    # are rough ratios on a CPU, where a sweep is a copy through memory.
    sweeps: float = 0.15
    factors: int = 0  # How many more arrays of the result's size its derivative prepares.
    inside: Callable[[Any], HiddenCosts] = lambda eqn: HiddenCosts()
    inside_derivative: Callable[[Any], HiddenCosts] | None = None  # By default, twice `inside`.


UNKNOWN_COST = CostRule(Fusion.HEAVY, Reads.BOTH, sweeps=10)


class Primitive(NamedTuple):
    traits: Trait = Trait(0)
    axis_rule: AxisRule | None = None  # Which axes go through. With None, none does.
    # For a linear primitive, each set of operands that may be terms. The result is then a term too.
    sums: tuple[tuple[int, ...], ...] = ()
    # The parameter that holds a shape, and whether that is of its first "operand" or "result".
    shape_param: tuple[str, str] | None = None
    tidied: bool = False  # Rewrites of the graph may drop, merge and move such nodes.
    cost: CostRule = UNKNOWN_COST
    halo_rule: HaloRule | None = None  # Which further axes go through, with a halo or a state.

    @property
    def is_elementwise(self) -> bool:
        return self.axis_rule is rules.elementwise

    def is_movable(self, up_to: Fusion) -> bool:
        """Whether this primitive is `tidied`, and its `Fusion` is no dearer than `up_to`."""
        return self.tidied and self.cost.fusion <= up_to


PRIMITIVES: dict[str, Primitive] = {}
_UNKNOWN = Primitive()


def primitive_named(name: str) -> Primitive:
    return PRIMITIVES.get(name, _UNKNOWN)


_NO_TRAIT = Trait(0)


def _pure(
    names: str,
    cost: CostRule,
    rule: AxisRule | None,
    traits: Trait = _NO_TRAIT,
    *,
    sums: tuple[tuple[int, ...], ...] = (),
    shape_param: tuple[str, str] | None = None,
    tidied: bool = False,
    halo: HaloRule | None = None,
) -> None:
    entry = Primitive(Trait.PURE | traits, rule, sums, shape_param, tidied, cost, halo)
    PRIMITIVES.update(dict.fromkeys(names.split(), entry))


_tidied = functools.partial(_pure, tidied=True)

_VIEW = CostRule(Fusion.VIEW, Reads.NOTHING, sweeps=0.01)
_GENERATED = CostRule(Fusion.CHEAP, Reads.NOTHING, sweeps=0.01)
_CHEAP = CostRule(Fusion.CHEAP, Reads.NOTHING)
_INDEXED = CostRule(Fusion.CHEAP, Reads.FIXED)
_ARITHMETIC = CostRule(Fusion.CHEAP, Reads.OPERANDS)
_TRANSCENDENTAL = CostRule(Fusion.COSTLY, Reads.OPERANDS, sweeps=0.6)
_REDUCTION = CostRule(Fusion.REDUCE, Reads.NOTHING, sweeps=0.5)
_SELECTION = CostRule(Fusion.REDUCE, Reads.BOTH, sweeps=0.5)
_POOLING = CostRule(Fusion.REDUCE, Reads.OPERANDS, sweeps=2)
_RANDOM = CostRule(Fusion.REDUCE, Reads.NOTHING, sweeps=8)
_PRODUCT = CostRule(Fusion.HEAVY, Reads.OTHER, sweeps=1)
_SCATTER = CostRule(Fusion.HEAVY, Reads.FIXED, sweeps=3)
_TRANSFER = CostRule(Fusion.HEAVY, Reads.NOTHING, sweeps=10)

_PASSES = Trait.PASSES_COTANGENT
_MOVES = _PASSES | Trait.REARRANGES
_RESHAPES = _MOVES | Trait.KEEPS_CONSTANTS
_CASTS = _PASSES | Trait.KEEPS_CONSTANTS | Trait.SCALES
_FIRST, _EITHER, _BOTH = ((0,),), ((0,), (1,)), ((0, 1),)

# Elementwise operations.
_each = rules.elementwise
_tidied("copy sharding_constraint", _VIEW, _each, _PASSES)
_tidied("name", _VIEW, _each, _PASSES, sums=_FIRST)
_tidied("stop_gradient", _VIEW, _each, Trait.NO_DERIVATIVE)
_tidied("add add_any sub", _CHEAP, _each, _PASSES, sums=_BOTH)
_tidied("neg", _CHEAP, _each, _PASSES, sums=_FIRST)
_tidied("convert_element_type", _CHEAP, _each, _CASTS, sums=_FIRST)
_tidied("sign floor ceil round", _CHEAP, _each, Trait.NO_DERIVATIVE)
_tidied("reduce_precision real imag complex conj is_finite eq ne lt le gt ge", _CHEAP, _each)
_tidied("and or not xor shift_left shift_right_logical shift_right_arithmetic", _CHEAP, _each)
_tidied("select_n", _INDEXED, _each)
_tidied("mul", CostRule(Fusion.CHEAP, Reads.OTHER), _each, Trait.SCALES, sums=_EITHER)
_tidied("div", _ARITHMETIC, _each, Trait.SCALES, sums=_FIRST)
_tidied("rem integer_pow square abs clamp", _ARITHMETIC, _each)
_tidied("max min", CostRule(Fusion.CHEAP, Reads.BOTH), _each)
_tidied("exp exp2 expm1 tan cbrt sqrt", CostRule(Fusion.COSTLY, Reads.RESULT, 0.6), _each)
_tidied("logistic tanh", CostRule(Fusion.COSTLY, Reads.RESULT, 0.6, factors=1), _each)
_tidied("rsqrt pow erf_inv", CostRule(Fusion.COSTLY, Reads.BOTH, 0.6), _each)
_tidied("log log1p sin cos sinh cosh asin acos atan atan2", _TRANSCENDENTAL, _each)
_tidied("asinh acosh atanh erf erfc lgamma digamma nextafter", _TRANSCENDENTAL, _each)
_pure("clz population_count mulhi", _CHEAP, _each)
_pure("one_minus_square fma fmuladd polynomial", _ARITHMETIC, _each)
_pure("log2 log2p1 exp2m1 sinpi cospi tanpi asinpi acospi atanpi atan2pi", _TRANSCENDENTAL, _each)
_pure("bessel_i0e bessel_i1e igamma igammac igamma_grad_a", UNKNOWN_COST, _each)
_pure("polygamma zeta regularized_incomplete_beta", UNKNOWN_COST, _each)

# Shapes.
_tidied(
    "reshape", _VIEW, rules.reshape, _RESHAPES, sums=_FIRST, shape_param=("new_sizes", "result")
)
_tidied("squeeze", _VIEW, rules.dropping("dimensions"), _MOVES, sums=_FIRST)
_tidied("expand_dims", _VIEW, None)
_tidied(
    "broadcast_in_dim",
    _GENERATED,
    rules.broadcast,
    _RESHAPES,
    sums=_FIRST,
    shape_param=("shape", "result"),
)
_tidied("iota", _GENERATED, rules.iota, shape_param=("shape", "result"))
_tidied("transpose", _CHEAP._replace(sweeps=1), rules.transpose, _MOVES, sums=_FIRST)
_tidied("bitcast_convert_type", _CHEAP, rules.leading)
_tidied("concatenate", _CHEAP, rules.along("dimension"), _PASSES, halo=halo_rules.concatenation)
_tidied("stack", _CHEAP, rules.stack, _PASSES)
_tidied("unstack", _CHEAP, rules.dropping("axis"))
_tidied("split", _CHEAP, rules.along("axis"))
_tidied("rev", _CHEAP, rules.along("dimensions"))
_tidied("pad", _CHEAP, rules.pad, halo=halo_rules.pad)
_tidied("tile", _CHEAP, rules.resize)

# Indexing.
_tidied(
    "slice",
    _CHEAP,
    rules.resize,
    sums=_FIRST,
    shape_param=("limit_indices", "operand"),
    halo=halo_rules.crop,
)
_tidied("dynamic_slice", _INDEXED, rules.resize, shape_param=("slice_sizes", "operand"))
_tidied("dynamic_update_slice", _INDEXED, rules.update)
_tidied(
    "gather",
    CostRule(Fusion.COSTLY, Reads.FIXED, sweeps=1),
    rules.gather,
    shape_param=("slice_sizes", "operand"),
    halo=halo_rules.lookup,
)
_tidied("scatter", _SCATTER, rules.scatter, halo=halo_rules.update)
_tidied("scatter-add", _SCATTER, rules.scatter_sum, halo=halo_rules.update)
_pure("scatter-sub", _SCATTER, rules.scatter_sum, halo=halo_rules.update)
_pure("scatter-mul scatter-min scatter-max", UNKNOWN_COST, rules.scatter)

# Reductions, and other operations along an axis.
_tidied("reduce_sum", _REDUCTION, rules.reduce_sum, _PASSES, sums=_FIRST)
_tidied("reduce_max", _SELECTION, rules.reduce_max)
_tidied("reduce_min", _SELECTION, rules.reduce_min)
_tidied("reduce_or", _REDUCTION, rules.reduce_or)
_tidied("reduce_and", _REDUCTION, rules.reduce_and)
_tidied("reduce_prod", _SELECTION, rules.dropping("axes"))
_pure("reduce_xor", _REDUCTION, rules.dropping("axes"))
_pure("reduce", UNKNOWN_COST, rules.general_reduction)
_tidied("argmax argmin", _REDUCTION, rules.dropping("axes"))
_tidied("cumsum", _REDUCTION, rules.along("axis"), halo=halo_rules.cumulative(jnp.add))
_pure("cumprod", UNKNOWN_COST, rules.along("axis"), halo=halo_rules.cumulative(jnp.multiply))
_pure("cumlogsumexp", UNKNOWN_COST, rules.along("axis"), halo=halo_rules.cumulative(jnp.logaddexp))
_pure("cummax cummin top_k", UNKNOWN_COST, rules.along("axis"))
_pure("sort", UNKNOWN_COST, rules.along("dimension"))
_tidied("reduce_window_sum", _REDUCTION, rules.window, halo=halo_rules.pool(0))
_tidied("reduce_window_max", _POOLING, rules.window, halo=halo_rules.pool(-jnp.inf))
_tidied("reduce_window_min", _POOLING, rules.window, halo=halo_rules.pool(jnp.inf))
_pure("reduce_window select_and_scatter_add select_and_gather_add", UNKNOWN_COST, rules.window)
_pure("fft", CostRule(Fusion.HEAVY, Reads.NOTHING, sweeps=4), rules.fft)

# Products.
_tidied(
    "dot_general", _PRODUCT, rules.dot, Trait.SCALES, sums=_EITHER, halo=halo_rules.banded_product
)
_tidied("conv_general_dilated", _PRODUCT, rules.convolution, halo=halo_rules.convolution)
_pure("ragged_dot_general", CostRule(Fusion.HEAVY, Reads.OPERANDS, sweeps=1), rules.ragged_dot)


# Attention. These are jaxckpt's own, and their `spec` says what they cost.
def _attention(eqn: Any, first: int, backwards: bool) -> HiddenCosts:
    """The work of an attention whose queries, keys and values are the operands from `first` on."""
    types = (var.aval for var in eqn.invars[first : first + 3])
    return eqn.params["spec"].work(*types, backwards=backwards)


def _only_memory(inside: HiddenCosts) -> HiddenCosts:
    return HiddenCosts(scratch_bytes=inside.scratch_bytes, unsliced_bytes=inside.unsliced_bytes)


_pure(
    rules.ATTENTION_FORWARD,
    CostRule(
        Fusion.HEAVY,
        Reads.NOTHING,
        sweeps=1,
        inside=lambda eqn: _attention(eqn, 0, backwards=False)._replace(scratch_bytes=0),
        inside_derivative=lambda eqn: _attention(eqn, 0, backwards=True),
    ),
    rules.attention,
    Trait.NAMES_RESULTS,
)
_pure(
    rules.ATTENTION,
    CostRule(
        Fusion.HEAVY,
        Reads.OPERANDS,
        sweeps=0.01,
        inside=lambda eqn: _only_memory(_attention(eqn, 2, backwards=True)),
    ),
    rules.attention,
)
_pure(
    rules.ATTENTION_BACKWARD,
    CostRule(Fusion.HEAVY, Reads.NOTHING, 1, inside=lambda eqn: _attention(eqn, 3, backwards=True)),
    None,
)

# Linear algebra.
_pure("cholesky lu qr geqrf geqp3 householder_product ormqr", UNKNOWN_COST, rules.batched(2))
_pure("eig eigh svd schur hessenberg tridiagonal symmetric_product", UNKNOWN_COST, rules.batched(2))
_pure("tridiagonal_solve lu_pivots_to_permutation", UNKNOWN_COST, rules.batched(1))
_pure("triangular_solve", UNKNOWN_COST, rules.triangular_solve)

# Random numbers.
_tidied("random_wrap random_unwrap", _VIEW, rules.leading)
_tidied("random_bits random_split random_fold_in", _RANDOM, rules.from_keys)
_tidied(rules.PART_OF_BITS, _RANDOM, rules.part_of_bits)
_tidied("random_seed threefry2x32", _RANDOM, None)

# Devices.
_tidied("pvary", _VIEW, _each, _PASSES | Trait.KEEPS_CONSTANTS | Trait.COMMUNICATES)
_tidied("reshard", _TRANSFER, _each, _PASSES)
_tidied("psum psum_invariant", _TRANSFER, rules.collective, _PASSES | Trait.COMMUNICATES)
_tidied("all_gather", _TRANSFER, rules.exchange("all_gather_dimension"), Trait.COMMUNICATES)
_tidied("reduce_scatter", _TRANSFER, rules.exchange("scatter_dimension"), Trait.COMMUNICATES)
_tidied("all_to_all", _TRANSFER, rules.exchange("split_axis", "concat_axis"), Trait.COMMUNICATES)
_tidied("ppermute", _TRANSFER, rules.exchange(), Trait.COMMUNICATES)

_pure("device_put", _TRANSFER, rules.placement)
_pure("platform_index", _GENERATED, None)

# Impure primitives.
PRIMITIVES.update(dict.fromkeys(["rng_uniform", "new_ref", "freeze"], Primitive(Trait.RUNS_ONCE)))
