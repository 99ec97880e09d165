"""Running a kernel so that a query which sees no key, as padding does, gets plain JAX's result.

A mask that selects one number for all hidden scores leaves such a query equal weights. Its result
is then the mean of all values, and no gradient reaches its scores. A mask that adds a number so
large that rounding swallows the scores gives the same result, but a gradient reaches the scores.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made
from jaxckpt._rewrites.kernels.ranges import empty_rows


def conditions(kernel: Kernel, form: Form, heads: Heads) -> list[jax.Array]:
    """What must hold of a batch for `forward` and `backward` to be right."""
    found = [kernel.takes_batch(heads)]
    if form.outweighed < math.inf:
        found.append(_largest_score(form, heads) < form.outweighed)
    swallowed = 0 if form.empty_factor is None else form.swallowed or math.inf
    if swallowed < math.inf and (empty := empty_rows(form, heads)) is not None:
        found.append(~empty.any() | (bool(swallowed) and _largest_score(form, heads) < swallowed))
    return [each for each in found if each is not None]


def _largest_score(form: Form, heads: Heads) -> jax.Array:
    """An upper bound on the magnitude of the scores."""
    query, key = (jnp.linalg.norm(x.astype(jnp.float32), axis=-1).max() for x in heads[:2])
    return jnp.minimum(form.scale * query * key, form.cap or math.inf)


def forward(kernel: Kernel, form: Form, heads: Heads) -> Made:
    made = kernel.forward(form, heads)
    if (is_empty := _to_mend(form, heads)) is None:
        return made
    mean = _mean(form, heads.query.shape[2], heads.value).astype(made.result.dtype)
    return made._replace(result=jnp.where(is_empty, mean, made.result))


def backward(
    kernel: Kernel, form: Form, heads: Heads, made: Made, cotangent: Any
) -> tuple[Any, ...]:
    if (is_empty := _to_mend(form, heads)) is None:
        return kernel.backward(form, heads, made, cotangent)
    result, of_others = (jnp.where(is_empty, 0, x) for x in (made.result, cotangent))
    made = made._replace(result=result)
    of_query, of_key, of_value = kernel.backward(form, heads, made, of_others)
    mean = functools.partial(_mean, form, heads.query.shape[2])
    of_mean = jnp.where(is_empty, cotangent, 0).sum(1, jnp.float32, keepdims=True)
    (more,) = jax.vjp(mean, heads.value)[1](of_mean)
    has_any = is_empty.any(1, keepdims=True)
    if form.swallowed is not None:
        pull_back = jax.vjp(functools.partial(_first_order, form, heads.value), *heads[:2])[1]
        own, shared = pull_back(jnp.where(is_empty, cotangent, 0).astype(jnp.float32))
        of_query = jnp.where(is_empty, own, of_query)
        of_key = of_key + jnp.where(has_any, shared, 0)
    return of_query, of_key, of_value + jnp.where(has_any, more, 0)


def _first_order(form: Form, value: Any, query: Any, key: Any) -> jax.Array:
    """The first-order term of attention's result around scores of 0, where weights are equal."""
    value, query, key = (x.astype(jnp.float32) for x in (value, query, key))
    slopes = jnp.einsum("bkhd,bkhe->bhde", key, value - value.mean(1, keepdims=True))
    slopes = slopes.repeat(query.shape[2] // key.shape[2], 1) * (form.scale / key.shape[1])
    return jnp.einsum("bqhd,bhde->bqhe", query, form.empty_factor * slopes)


def _to_mend(form: Form, heads: Heads) -> Any:
    empty = None if form.empty_factor is None else empty_rows(form, heads)
    return None if empty is None else empty[:, :, None, None]


def _mean(form: Form, query_heads: int, value: Any) -> jax.Array:
    mean = form.empty_factor * value.mean(1, jnp.float32, keepdims=True)
    return mean.repeat(query_heads // value.shape[2], 2)
