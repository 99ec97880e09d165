"""Attention in tiles, in plain JAX: the algorithm of Dao et al., "FlashAttention" (2022).

Each tile of queries goes through the keys with a running softmax, and the backward pass makes each
tile's weights again from the rows' statistics.

No mask is trusted to hide anything. The formula for the scores is monotonic, so its values at the
least and the largest possible product bound every score. A tile is skipped only if those bounds
show that all its weights round to zero. A row that is masked entirely therefore reads every key, as
it does in plain JAX.
"""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._attention.formulas import INPUT, cast
from jaxckpt._attention.spec import STATISTICS, Spec
from jaxckpt._common.barriers import value_barrier
from jaxckpt._common.trees import replaced

_ROUNDING = 1.05  # A product may round up, beyond its bound.
_FEWEST_ROWS = 8


class _Tiles(NamedTuple):
    """Those along one axis. The last one overlaps the one before, if `size` leaves a remainder."""

    length: int
    size: int

    @property
    def number(self) -> int:
        return math.ceil(self.length / self.size)

    def start(self, index: Any) -> Any:
        return jnp.minimum(index * self.size, self.length - self.size)

    def take(self, array: Any, index: Any, dim: int) -> Any:
        if array.shape[dim] == 1:
            return array
        return jax.lax.dynamic_slice_in_dim(array, self.start(index), self.size, array.ndim + dim)

    def put(self, array: Any, tile: Any, index: Any, dim: int) -> Any:
        if array.shape[dim] == 1:
            return tile
        return jax.lax.dynamic_update_slice_in_dim(array, tile, self.start(index), array.ndim + dim)

    def add(self, array: Any, tile: Any, index: Any, dim: int) -> Any:
        return self.put(array, self.take(array, index, dim) + tile.astype(array.dtype), index, dim)

    def once(self, tile: Any, index: Any, dim: int, fill: float) -> Any:
        """`tile`, with `fill` where it overlaps."""
        if self.length % self.size == 0:
            return tile
        is_new = self.start(index) + jnp.arange(self.size, dtype=np.int32) >= index * self.size
        return jnp.where(is_new[:, None] if dim == -2 else is_new, tile, fill)


def _tiles(spec: Spec, query: Any, key: Any) -> tuple[_Tiles, _Tiles]:
    queries, keys = query.shape[-2], key.shape[-2]
    return _Tiles(queries, min(spec.tile, queries)), _Tiles(keys, min(spec.tile, keys))


def _each(first: Any, stop: Any, step: Any, carry: Any) -> Any:
    return jax.lax.fori_loop(first, stop, lambda at, x: step(jnp.int32(at), x), carry)


def _made_after(operand: Any, zeros: Any) -> Any:
    """`zeros`, which the CPU's scheduler would otherwise make for all layers at the very start."""
    is_nan = jnp.isnan(operand[(0,) * operand.ndim])
    return jax.tree.map(lambda x: x + 0 * is_nan.astype(x.dtype), zeros)


def _product(pattern: str, a: Any, b: Any, like: Any, precision: Any, dtype: Any) -> jax.Array:
    """An einsum over the last two dimensions. It sums over the others where `like` has size 1."""

    def batch(array: Any) -> str:
        sizes = zip(string.ascii_uppercase, array.shape[:-2], strict=False)
        return "".join(letter for letter, size in sizes if size > 1)

    def squeezed(array: Any) -> Any:
        return array.reshape(*(size for size in array.shape[:-2] if size > 1), *array.shape[-2:])

    if jnp.bfloat16 in (a.dtype, b.dtype) and like.dtype == jnp.bfloat16:
        a, b = a.astype(like.dtype), b.astype(like.dtype)  # A cotangent may be wider.
    equation = pattern.format(batch(a), batch(b), batch(like))
    result = jnp.einsum(
        equation, squeezed(a), squeezed(b), precision=precision, preferred_element_type=dtype
    )
    return result.reshape(*like.shape[:-2], *result.shape[-2:])


def _raw_scores(spec: Spec, query: Any, key: Any) -> jax.Array:
    dtype = next(part.dtype for part in spec.scores.parts() if part.name == INPUT)
    return _product("{}qd,{}kd->{}qk", query, key, query, spec.precisions[0], dtype)


def _scores(spec: Spec, raw: Any, operands: Sequence[Any]) -> jax.Array:
    """Without the barrier, XLA may round them for the maximum and not for the exponential."""
    return value_barrier(cast(spec.scores.evaluate(raw, operands), spec.wide))


def _mixed(spec: Spec, terms: Any, value: Any, operands: Sequence[Any]) -> jax.Array:
    weights = spec.weights.evaluate(terms, operands)
    return _product("{}qk,{}kd->{}qd", weights, value, weights, spec.precisions[1], spec.wide)


def _as_shift(largest: Any) -> Any:
    return jnp.where(largest == -jnp.inf, 0, largest)


def _as_divisor(spec: Spec, total: Any) -> Any:
    """A row of minus infinity gives NaN, unless its weights are then set to zero."""
    zeroes = any(part.name == "select_n" for part in spec.weights.parts())
    return jnp.where(total == 0, 1, total) if zeroes else total


def _largest_product(spec: Spec, query: Any, key: Any) -> jax.Array:
    a, b = (jnp.linalg.norm(x.astype(spec.wide), axis=-1).max() for x in (query, key))
    return (_ROUNDING * a * b).reshape((1,) * query.ndim)


def _bounds(spec: Spec, keys: _Tiles, largest: Any, operands: Sequence[Any]) -> tuple[Any, Any]:
    """For each tile of keys and each row, the least and the most that its best score can be."""
    # Or a scan over layers would make every tile's mask once, and keep them all.
    largest, operands = jax.lax.optimization_barrier((largest, operands))

    def of_tile(index: Any) -> tuple[Any, Any]:
        tile = [keys.take(x, index, -1) for x in operands]
        ends = [cast(spec.scores.evaluate(x, tile), spec.wide) for x in (-largest, largest)]
        return jnp.minimum(*ends).max(-1, keepdims=True), jnp.maximum(*ends).max(-1, keepdims=True)

    return jax.lax.map(of_tile, jnp.arange(keys.number, dtype=np.int32))


def _reach(spec: Spec, keys: _Tiles, largest: Any, operands: Sequence[Any]) -> tuple[Any, Any]:
    """For each row, the first tile of keys that may count, and the one after the last."""
    if all(x.shape[-1] == 1 for x in operands):
        return np.int32(0), np.int32(keys.number)
    least, most = _bounds(spec, keys, largest, operands)
    vanishing = math.log(jnp.finfo(spec.wide).smallest_subnormal) - 1
    counts = ~(most < least.max(0, keepdims=True) + vanishing)  # So does NaN.
    first, from_end = (x.argmax(0).astype(np.int32) for x in (counts, counts[::-1]))
    return first, keys.number - from_end


def least_best_score(spec: Spec, query: Any, key: Any, operands: Sequence[Any]) -> jax.Array:
    """A bound, over all rows."""
    (rows, keys), largest = _tiles(spec, query, key), _largest_product(spec, query, key)

    def of_rows(index: Any) -> Any:
        least, _ = _bounds(spec, keys, largest, [rows.take(x, index, -2) for x in operands])
        return least.max(0).min()

    return jax.lax.map(of_rows, jnp.arange(rows.number, dtype=np.int32)).min()


def forward(spec: Spec, query: Any, key: Any, value: Any, *operands: Any) -> tuple[Any, Any]:
    """The result, and the rows' statistics."""
    (rows, keys), largest = _tiles(spec, query, key), _largest_product(spec, query, key)

    def zeros(like: Any, depth: int, dtype: Any) -> jax.Array:
        return jnp.zeros_like(like, dtype, (*like.shape[:-1], depth))

    def of_rows(index: Any, results: tuple[Any, Any]) -> tuple[Any, Any]:
        queries, *own = (rows.take(x, index, -2) for x in (query, *operands))

        def of_keys(index: Any, running: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            before, total, mixed = running
            tile = [keys.take(x, index, -1) for x in own]
            raw = _raw_scores(spec, queries, keys.take(key, index, -2))
            scores = keys.once(_scores(spec, raw, tile), index, -1, -jnp.inf)
            best = jnp.maximum(before, scores.max(-1, keepdims=True))
            terms, decay = (jnp.exp(x - _as_shift(best)) for x in (scores, before))
            more = _mixed(spec, terms, keys.take(value, index, -2), tile)
            return best, decay * total + terms.sum(-1, keepdims=True), decay * mixed + more

        first, stop = _reach(spec, keys, largest, own)
        none = zeros(queries, 1, spec.wide)
        running = none - jnp.inf, none, zeros(queries, value.shape[-1], spec.wide)
        best, total, mixed = _each(first.min(), stop.max(), of_keys, running)
        total = _as_divisor(spec, total)
        statistics = jnp.concatenate(
            [none + x.astype(spec.wide) for x in (_as_shift(best), total, first, stop)], -1
        )
        made = zip(results, ((mixed / total).astype(spec.dtype), statistics), strict=True)
        return tuple(rows.put(whole, tile, index, -2) for whole, tile in made)

    results = zeros(query, value.shape[-1], spec.dtype), zeros(query, STATISTICS, spec.wide)
    return _each(0, rows.number, of_rows, _made_after(query, results))


def backward(
    spec: Spec, varied: Sequence[int], cotangent: Any, result: Any, statistics: Any, *arrays: Any
) -> list[Any]:
    """The cotangents of those of `arrays` that are `varied`: queries, keys, values and operands."""
    query, key, value, *operands = arrays
    rows, keys = _tiles(spec, query, key)
    learned = [at - 3 for at in varied if at >= 3]
    mean_key = key.mean(-2, spec.wide, keepdims=True)

    def of_rows(index: Any, sums: list[Any]) -> list[Any]:
        queries, own_result, own_statistics, *own = (
            rows.take(x, index, -2) for x in (query, result, statistics, *operands)
        )
        given = rows.once(rows.take(cotangent, index, -2), index, -2, 0)
        shift, total, first, stop = jnp.split(own_statistics, STATISTICS, -1)
        # A softmax's derivative takes the weighted mean of its cotangents from each of them.
        mean = (given.astype(spec.wide) * own_result.astype(spec.wide)).sum(-1, keepdims=True)

        def of_keys(index: Any, sums: list[Any]) -> list[Any]:
            own_keys, values = (keys.take(x, index, -2) for x in (key, value))
            tile = [keys.take(x, index, -1) for x in own]

            def derivative(fun: Any, x: Any) -> Any:
                def in_learned(x: Any, some: list[Any]) -> Any:
                    return fun(x, replaced(tile, learned, some))

                return jax.vjp(in_learned, x, [tile[at] for at in learned])

            raw = _raw_scores(spec, queries, own_keys)
            scores, through_scores = derivative(functools.partial(_scores, spec), raw)
            scores = keys.once(scores, index, -1, -jnp.inf)
            softmax = jnp.exp(jnp.minimum(scores - shift, 0)) * (1 / total)
            weights, through_weights = derivative(spec.weights.evaluate, softmax)

            scores_product, values_product = (
                functools.partial(_product, precision=each, dtype=spec.wide)
                for each in spec.precisions
            )
            of_weights = values_product("{}qd,{}kd->{}qk", given, values, weights).astype(
                weights.dtype
            )
            of_softmax, learned_by_weights = through_weights(of_weights)
            of_scores = softmax * (of_softmax - mean)
            of_raw, learned_by_scores = through_scores(of_scores)
            of_queries, excess, slope = sums[0]
            return [
                (
                    of_queries + scores_product("{}qk,{}kd->{}qd", of_raw, own_keys, queries),
                    excess + of_scores.sum(-1, keepdims=True),
                    slope + through_scores(softmax)[0].sum(-1, spec.wide, keepdims=True),
                ),
                keys.add(
                    sums[1], scores_product("{}qk,{}qd->{}kd", of_raw, queries, own_keys), index, -2
                ),
                keys.add(
                    sums[2], values_product("{}qk,{}qd->{}kd", weights, given, values), index, -2
                ),
                *(
                    keys.add(x, a + b, index, -1)
                    for x, a, b in zip(sums[3:], learned_by_scores, learned_by_weights, strict=True)
                ),
            ]

        of_query, of_key, of_value, *of_learned = sums
        none = jnp.zeros_like(mean)
        inner = [(jnp.zeros_like(queries, spec.wide), none, none), of_key, of_value]
        inner += [jnp.zeros_like(own[at], spec.wide) for at in learned]
        reach = jnp.maximum(first.min(), 0).astype(np.int32), stop.max().astype(np.int32)
        (of_queries, excess, slope), of_key, of_value, *of_own = _each(*reach, of_keys, inner)
        if result.dtype != spec.wide:
            # Each row of the scores' cotangents sums to zero, but for the rounding of the result.
            # An offset that all keys share, as from a bias, would magnify that excess.
            of_queries -= excess * slope * mean_key
        pairs = zip((of_query, *of_learned), (of_queries, *of_own), strict=True)
        of_query, *of_learned = (rows.add(whole, tile, index, -2) for whole, tile in pairs)
        return [of_query, of_key, of_value, *of_learned]

    summed = (key, value, *(operands[at] for at in learned))
    sums = [jnp.zeros_like(query), *(jnp.zeros_like(x, spec.wide) for x in summed)]
    sums = _made_after(cotangent, sums)
    places = (0, 1, 2, *(at + 3 for at in learned))
    found = dict(zip(places, _each(0, rows.number, of_rows, sums), strict=True))
    return [found[at].astype(arrays[at].dtype) for at in varied]


def differentiable(spec: Spec, query: Any, key: Any, value: Any, *operands: Any) -> jax.Array:
    """The result, in a form that JAX can take any derivative of. It skips nothing."""
    size = max(spec.tile**2 // key.shape[-2], _FEWEST_ROWS)
    rows = _Tiles(query.shape[-2], min(size, query.shape[-2]))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(index: Any) -> jax.Array:
        queries, *own = (rows.take(x, index, -2) for x in (query, *operands))
        scores = _scores(spec, _raw_scores(spec, queries, key), own)
        terms = jnp.exp(scores - _as_shift(jax.lax.stop_gradient(scores).max(-1, keepdims=True)))
        total = _as_divisor(spec, terms.sum(-1, keepdims=True))
        return (_mixed(spec, terms, value, own) / total).astype(spec.dtype)

    result = jnp.zeros_like(query, spec.dtype, (*query.shape[:-1], value.shape[-1]))
    return _each(0, rows.number, lambda at, whole: rows.put(whole, attend(at), at, -2), result)
