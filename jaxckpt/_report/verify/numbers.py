"""The arithmetic of a check: random directions, sizes and distances."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.dtypes import in_sum_dtype, is_inexact, sum_dtype


def direction(like: list[Any], seed: Any, steps: Any) -> list[jax.Array]:
    """A random direction: normal numbers for each leaf, scaled by its entry of `steps`."""
    keys = jax.random.split(jax.random.key(seed), len(like))
    leaves = []
    for at, (leaf, key) in enumerate(zip(like, keys, strict=True)):
        numbers = jax.random.normal(key, leaf.shape, sum_dtype(leaf.dtype))
        scaled = (numbers * steps[at].astype(numbers.dtype)).astype(leaf.dtype)
        leaves.append(jnp.zeros_like(leaf) + scaled)  # The zeros bring the leaf's sharding.
    return leaves


@jax.jit
def slopes_by_leaf(gradient: list[Any], seed: int, steps: Any) -> jax.Array:
    """Each leaf's share of `gradient . direction`."""
    pairs = zip(gradient, direction(gradient, seed, steps), strict=True)
    return jnp.stack(
        [jnp.sum(in_sum_dtype(g) * in_sum_dtype(v)).real.astype(float) for g, v in pairs]
    )


@jax.jit
def finite_norms(leaves: list[Any]) -> jax.Array:
    def norm(leaf: jax.Array) -> jax.Array:
        sizes = jnp.nan_to_num(jnp.abs(in_sum_dtype(leaf)), posinf=0)
        largest = sizes.max(initial=0)  # Divide by this first, or squares could overflow.
        return largest * jnp.sqrt(jnp.sum((sizes / jnp.where(largest > 0, largest, 1)) ** 2))

    return jnp.stack([norm(leaf).astype(float) for leaf in leaves])


def nudged(tree: Any, seed: Any, eps: float) -> Any:
    """`tree`, with each float moved by about a share `eps`, or by its last bit if that is more.
    Whole numbers stay, since they may be labels or masks."""
    leaves, treedef = jax.tree.flatten(tree)
    for at, leaf in enumerate(leaves):
        if is_inexact(leaf):
            key = jax.random.fold_in(jax.random.key(seed), at)
            share = max(eps, float(jnp.finfo(leaf.dtype).eps))
            noise = share * jax.random.normal(key, leaf.shape, sum_dtype(leaf.dtype))
            moved = (in_sum_dtype(leaf) * (1 + noise)).astype(leaf.dtype)
            leaves[at] = jnp.where(in_sum_dtype(leaf) == jnp.round(in_sum_dtype(leaf)), leaf, moved)
    return jax.tree.unflatten(treedef, leaves)


def distance(got: Any, expected: Any) -> float:
    """The norm of the difference, relative to `expected`. Infinite if NaNs or infinities differ."""
    if jax.dtypes.issubdtype(got.dtype, jax.dtypes.prng_key):
        got, expected = jax.random.key_data(got), jax.random.key_data(expected)
    ours, theirs = (np.asarray(x).astype(complex).ravel() for x in (got, expected))
    finite = np.isfinite(theirs)
    same = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    if not (same and np.isfinite(ours[finite]).all()):
        return math.inf
    difference, size = (np.linalg.norm(x) for x in (ours[finite] - theirs[finite], theirs[finite]))
    return float(difference and difference / (size or difference))
