"""One update from one combined gradient: its norm, clipping, the optimizer, and skipping."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt._common.dtypes import in_sum_dtype, sum_dtype
from jaxckpt._common.varying import types_vary, vary_like, varying
from jaxckpt._errors import ConfigError

T = TypeVar("T")


def times(leaf: jax.Array, factor: chex.Numeric) -> jax.Array:
    return leaf * jnp.asarray(factor).astype(leaf.dtype)


def empty_sums(like: chex.ArrayTree) -> chex.ArrayTree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, sum_dtype(jnp.result_type(x))), like)


def add_weighted(sums: chex.ArrayTree, terms: chex.ArrayTree, weight: jax.Array) -> chex.ArrayTree:
    """`sums + weight * terms`. With a weight of 0 nothing is added, not even a NaN."""

    def add(total: jax.Array, term: jax.Array) -> jax.Array:
        return total + jnp.where(weight == 0, 0, times(term.astype(total.dtype), weight))

    return jax.tree.map(add, sums, terms)


def add_maximum(total: jax.Array | None, term: jax.Array, weight: chex.Numeric) -> jax.Array:
    """The maximum of `total` and `term`, which are not negative. A weight of 0 ignores `term`."""
    term = jnp.where(weight == 0, 0, in_sum_dtype(term))
    return term if total is None else jnp.maximum(total, term)


def mean_of(sums: T, weight: jax.Array) -> T:
    """Divide weighted sums by their total `weight`. If that is 0, they stay 0."""
    share = 1 / jnp.where(weight > 0, weight, 1)
    return jax.tree.map(lambda total: times(total, share), sums)


class Norm(NamedTuple):
    """A global norm as `scaled / scale`, since it may be too large for a float."""

    scaled: jax.Array
    scale: jax.Array
    by_leaf: jax.Array  # Each leaf's norm times `scale`. May be 0 if no square overflows.

    @property
    def finite(self) -> jax.Array:
        """Whether every value of the gradient is finite."""
        return jnp.isfinite(self.scaled)

    @property
    def value(self) -> jax.Array:
        largest = jnp.finfo(self.scaled.dtype).max
        return jnp.where(self.finite, jnp.minimum(self.scaled / self.scale, largest), self.scaled)


def global_norm(
    grads: T, finish: Callable[[T], Any] = lambda grads: grads, sizes: Sequence[int] = ()
) -> Norm:
    """The global norm of `finish(grads)`, which is recomputed for each sweep and so never stored.
    With `sizes`, that gradient is one vector: the concatenation of leaves of those sizes.

    Squares overflow long before values do. Only then is a second sweep, scaled down, needed.
    """

    def second_sweep() -> Norm:
        leaves = jnp.split(finish(grads), np.cumsum(sizes)[:-1]) if sizes else finish(grads)
        return _norm(leaves, scale, lambda x: _sum_of_squares(x * scale))

    first = _norm(finish(grads), 1.0, _sum_of_squares)
    first = first._replace(by_leaf=jnp.zeros(len(sizes) or len(first.by_leaf), first.scale.dtype))
    # Were the scale a constant, the compiler could move it out of the square, where it underflows.
    scale = jnp.where(first.finite, first.scale, _scale_against_overflow(first))
    return either(first.finite, lambda: first, second_sweep)


def norm_in_one_sweep(grads: chex.ArrayTree) -> Norm:
    """`global_norm` in one sweep: no leaf is read again after the total, so none has to be kept."""

    def scaled_squares(x: jax.Array) -> jax.Array:
        # Small values are negligible beside an overflow. The `where` keeps the scale in the square.
        # They become `scale`, which squares to 0: the compiler would merge real zeros with a
        # loop's initial sums, and then store them.
        return _sum_of_squares(jnp.where(abs(x) < 1, scale, x * scale))

    first = plain_norm(grads)
    scale = _scale_against_overflow(first)
    second = _norm(grads, scale, scaled_squares)
    first = first._replace(by_leaf=jnp.zeros_like(first.by_leaf))
    return jax.tree.map(lambda a, b: jnp.where(first.finite, a, b), first, second)


def plain_norm(grads: chex.ArrayTree) -> Norm:
    """The global norm, infinite if the squares overflow. It is for reports, and decides nothing."""
    # Without the two negations, the compiler merges these squares with Adam's, and stores them.
    return _norm(grads, 1.0, lambda x: -jnp.sum(-x * x))


def finite_part(grads: T) -> T:
    """`grads` with 0 for NaNs and infinities. Clipping uses this if the optimizer may mend them."""
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), grads)


def _scale_against_overflow(norm: Norm) -> float:
    return 2.0 ** (-jnp.finfo(norm.scaled.dtype).maxexp * 5 // 8)


def _sum_of_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(x))


def _norm(grads: chex.ArrayTree, scale: chex.Numeric, squares: Callable[[Any], Any]) -> Norm:
    """The norm of `grads` times `scale`. `squares(x)` must sum the squares of `x * scale`."""
    leaves = jax.tree.leaves(grads)
    dtypes = (sum_dtype(x.real.dtype) for x in leaves)
    dtype = max(dtypes, key=lambda each: each.itemsize, default=jnp.dtype(jnp.float32))
    magnitudes = (jnp.abs(x) if jnp.iscomplexobj(x) else x for x in leaves)
    sums = [squares(x.astype(dtype)) for x in magnitudes]
    total = sum(sums, jnp.zeros((), dtype))
    return Norm(jnp.sqrt(total), jnp.asarray(scale, dtype), jnp.sqrt(jnp.array(sums, dtype)))


def clip(grads: chex.ArrayTree, norm: Norm, limit: chex.Numeric | None) -> chex.ArrayTree:
    if limit is None:
        return grads
    over = norm.value > limit
    scale, factor = jnp.where(over, norm.scale, 1), jnp.where(over, limit / norm.scaled, 1)
    return jax.tree.map(lambda g: times(times(g.astype(sum_dtype(g.dtype)), scale), factor), grads)


def as_given(combined: chex.ArrayTree, given: chex.ArrayTree) -> chex.ArrayTree:
    """The combined gradient in the dtypes that the optimizer would see without jaxckpt.

    Float16 stays wide: an unscaled gradient and Adam's epsilon are both zero in it.
    """
    return jax.tree.map(
        lambda g, like: g.astype(sum_dtype(g.dtype) if like.dtype == jnp.float16 else like.dtype),
        combined,
        given,
    )


def either(condition: jax.Array, yes: Callable[[], T], no: Callable[[], T]) -> T:
    """`lax.cond`, which compiles nothing when it is called outside `jit`."""
    if not isinstance(condition, jax.core.Tracer):
        return yes() if condition else no()
    if not types_vary():
        return jax.lax.cond(condition, yes, no)
    yes_types, no_types = (jax.make_jaxpr(branch)().out_avals for branch in (yes, no))
    return jax.lax.cond(
        condition, lambda: vary_like(yes(), no_types), lambda: vary_like(no(), yes_types)
    )


def run_if(condition: jax.Array, change: Callable[[T], T], carry: T) -> T:
    """`change(carry)` if `condition` holds, or else `carry`. Meant for rare conditions."""
    if not isinstance(condition, jax.core.Tracer):
        return change(carry) if condition else carry
    types = None
    if types_vary():
        after = jax.make_jaxpr(change)(carry).out_avals
        carry = vary_like(carry, after, varying(jax.typeof(condition)))
        types = [jax.typeof(leaf) for leaf in jax.tree.leaves(carry)]

    def trip(pair: tuple[Any, T]) -> tuple[Any, T]:
        changed = change(pair[1])
        return ~pair[0], changed if types is None else vary_like(changed, types)

    # A loop of one trip or none leaves its carry in place, where a `cond` would copy it.
    return jax.lax.while_loop(lambda pair: pair[0], trip, (condition, carry))[1]


def in_dtypes_of(old: T, new: T) -> T:
    """`new` in the dtypes of `old`, so that a state's type never changes."""

    def leaf(old: Any, new: Any) -> Any:
        old, new = jnp.asarray(old), jnp.asarray(new)
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    return jax.tree.map(leaf, old, new)


def with_extra_args(optimizer: object, field: str) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ConfigError(
            f"{field}: {reprlib.repr(optimizer)} is not an optax transformation. "
            "Give one such as optax.adamw(3e-4)."
        )
    return optax.with_extra_args_support(optimizer)
