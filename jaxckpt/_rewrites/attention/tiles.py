"""Attention in tiles, in plain JAX: the algorithm of Dao et al., "FlashAttention" (2022).

Each tile of queries goes through the keys with a running softmax, and the backward pass makes each
tile's weights again from the rows' statistics.

`tiling.py` chooses the tiles, and `reach.py` says which of them cannot count.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._common.barriers import value_barrier
from jaxckpt._common.trees import replaced
from jaxckpt._rewrites.attention.formulas import cast
from jaxckpt._rewrites.attention.reach import largest_product, reach_of_rows
from jaxckpt._rewrites.attention.spec import STATISTICS, Spec
from jaxckpt._rewrites.attention.tiling import Tiles, Tiling

_FEWEST_ROWS = 8


def _loop(first: Any, stop: Any, step: Any, carry: Any) -> Any:
    if isinstance(stop, int) and stop == first + 1:  # No loop, so that XLA can fuse across it.
        return step(jnp.int32(first), carry)
    return jax.lax.fori_loop(first, stop, lambda at, x: step(jnp.int32(at), x), carry)


def _each_tile_of_rows(tiling: Tiling, step: Callable[[Any, Tiles, Any], Any], carry: Any) -> Any:
    """Run `step(index, keys, carry)` for each tile of queries, with the keys that it can reach."""
    for strip in tiling.strips:

        def of_rows(index: Any, carry: Any, strip: Any = strip) -> Any:
            return step(index, strip.keys_of(index), carry)

        carry = _loop(strip.rows.start, strip.rows.stop, of_rows, carry)
    return carry


def _made_after(operand: Any, zeros: Any) -> Any:
    """Make `zeros` depend on `operand`, or a CPU allocates every layer's zeros at the start."""
    is_nan = jnp.isnan(operand[(0,) * operand.ndim])
    return jax.tree.map(lambda x: x + 0 * is_nan.astype(x.dtype), zeros)


def _product(pattern: str, a: Any, b: Any, like: Any, precision: Any, dtype: Any) -> jax.Array:
    """An einsum over the last two dimensions. It sums over the others where `like` has size 1."""

    def batch(array: Any) -> str:
        sizes = zip(string.ascii_uppercase, array.shape[:-2], strict=False)
        return "".join(letter for letter, size in sizes if size > 1)

    def squeezed(array: Any) -> Any:
        return array.reshape(*(size for size in array.shape[:-2] if size > 1), *array.shape[-2:])

    equation = pattern.format(batch(a), batch(b), batch(like))
    result = jnp.einsum(
        equation, squeezed(a), squeezed(b), precision=precision, preferred_element_type=dtype
    )
    return result.reshape(*like.shape[:-2], *result.shape[-2:])


def _raw_scores(spec: Spec, query: Any, key: Any) -> jax.Array:
    return _product("{}qd,{}kd->{}qk", query, key, query, spec.precisions[0], spec.raw_dtype)


def _scores(spec: Spec, raw: Any, operands: Sequence[Any]) -> jax.Array:
    """The scores, behind a barrier: XLA may round a masked score for the maximum and not for the
    exponential. That matters only in a row that sees no key, which a static reach rules out."""
    scores = cast(spec.scores.evaluate(raw, operands), spec.wide)
    return scores if spec.reach else value_barrier(scores)


def _weighted_values(spec: Spec, terms: Any, value: Any, operands: Sequence[Any]) -> jax.Array:
    weights = spec.weights.evaluate(terms, operands)
    return _product("{}qk,{}kd->{}qd", weights, value, weights, spec.precisions[1], spec.wide)


def _as_shift(largest: Any) -> Any:
    return jnp.where(largest == -jnp.inf, 0, largest)


def _as_divisor(spec: Spec, total: Any) -> Any:
    """The total to divide by. A row of minus infinity gives NaN, unless its weights are zeroed."""
    zeroes = any(part.name == "select_n" for part in spec.weights.parts())
    return jnp.where(total == 0, 1, total) if zeroes else total


def forward(spec: Spec, query: Any, key: Any, value: Any, *operands: Any) -> tuple[Any, Any]:
    """The result, and the rows' statistics."""
    tiling, largest = spec.tiling(query, key, value), largest_product(query, key, spec.wide)
    rows = tiling.rows

    def zeros(like: Any, depth: int, dtype: Any) -> jax.Array:
        return jnp.zeros_like(like, dtype, (*like.shape[:-1], depth))

    def of_rows(index: Any, keys: Tiles, results: tuple[Any, Any]) -> tuple[Any, Any]:
        queries, *own = (rows.take(x, index, -2) for x in (query, *operands))

        def of_keys(index: Any, running: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            before, total, mixed = running
            tile = [keys.take(x, index, -1) for x in own]
            raw = _raw_scores(spec, queries, keys.take(key, index, -2))
            scores = keys.once(_scores(spec, raw, tile), index, -1, -jnp.inf)
            best = jnp.maximum(before, scores.max(-1, keepdims=True))
            terms, decay = (jnp.exp(x - _as_shift(best)) for x in (scores, before))
            more = _weighted_values(spec, terms, keys.take(value, index, -2), tile)
            return best, decay * total + terms.sum(-1, keepdims=True), decay * mixed + more

        if tiling.is_static:
            reach, tiles = (0, key.shape[-2]), (0, keys.number)
        else:
            first, stop = reach_of_rows(spec, keys, largest, own)
            reach, tiles = (first * keys.size, stop * keys.size), (first.min(), stop.max())
        none = zeros(queries, 1, spec.wide)
        running = none - jnp.inf, none, zeros(queries, value.shape[-1], spec.wide)
        best, total, mixed = _loop(*tiles, of_keys, running)
        total = _as_divisor(spec, total)
        statistics = jnp.concatenate(
            [none + jnp.asarray(x, spec.wide) for x in (_as_shift(best), total, *reach)], -1
        )
        made = zip(results, ((mixed / total).astype(spec.dtype), statistics), strict=True)
        return tuple(rows.put(whole, tile, index, -2) for whole, tile in made)

    results = zeros(query, value.shape[-1], spec.dtype), zeros(query, STATISTICS, spec.wide)
    return _each_tile_of_rows(tiling, of_rows, _made_after(query, results))


class _QueryTile(NamedTuple):
    """A tile of queries in the backward pass."""

    queries: Any
    given: Any  # The cotangent of their result.
    shift: Any
    total: Any
    operands: list[Any]


class _WeightTile(NamedTuple):
    """A tile of weights, made again, with the cotangent of its softmax."""

    keys: Any
    values: Any
    softmax: Any
    weights: Any
    of_softmax: Any
    of_learned: list[Any]  # The cotangents of the learned operands, through the weights' formula.
    through_scores: Callable[..., Any]  # From the scores' cotangent to the product's and operands'.


def _tile_again(
    spec: Spec, rows: _QueryTile, keys: Tiles, index: Any, key: Any, value: Any, learned: list[int]
) -> _WeightTile:
    own_keys, values = (keys.take(x, index, -2) for x in (key, value))
    tile = [keys.take(x, index, -1) for x in rows.operands]

    def derivative(fun: Any, x: Any) -> Any:
        def in_learned(x: Any, some: list[Any]) -> Any:
            return fun(x, replaced(tile, learned, some))

        return jax.vjp(in_learned, x, [tile[at] for at in learned])

    raw = _raw_scores(spec, rows.queries, own_keys)
    scores, through_scores = derivative(functools.partial(_scores, spec), raw)
    scores = keys.once(scores, index, -1, -jnp.inf)
    softmax = jnp.exp(jnp.minimum(scores - rows.shift, 0)) * (1 / rows.total)
    weights = spec.weights.evaluate(softmax, tile)
    of_weights = _product(
        "{}qd,{}kd->{}qk", rows.given, values, weights, spec.precisions[1], weights.dtype
    )
    # In 16 bits, a compiler may round these cotangents in one sweep and not in the next.
    _, through_weights = derivative(spec.weights.widened(spec.wide).evaluate, softmax)
    of_softmax, of_learned = through_weights(cast(of_weights, spec.wide))
    return _WeightTile(own_keys, values, softmax, weights, of_softmax, of_learned, through_scores)


def _mean_cotangent(
    tiles: tuple[Any, Any], tile_at: Callable[[Any], _WeightTile], like: Any
) -> jax.Array:
    """Each row's mean of its softmax's cotangents, weighted by that softmax."""

    def add(index: Any, sums: list[Any]) -> list[Any]:
        tile = tile_at(index)
        terms = tile.softmax * tile.of_softmax, tile.softmax
        return [a + b.sum(-1, keepdims=True) for a, b in zip(sums, terms, strict=True)]

    weighted, total = _loop(*tiles, add, [jnp.zeros_like(like)] * 2)
    return weighted / jnp.where(total == 0, 1, total)


def backward(
    spec: Spec, varied: Sequence[int], cotangent: Any, result: Any, statistics: Any, *arrays: Any
) -> list[Any]:
    """The cotangents of the `varied` ones of `arrays`: queries, keys, values and operands."""
    query, key, value, *operands = arrays
    tiling, learned = spec.tiling(query, key, value), [at - 3 for at in varied if at >= 3]
    rows, largest = tiling.rows, largest_product(query, key, spec.wide) if spec.is_block else None
    scores_product, values_product = (
        functools.partial(_product, precision=each, dtype=spec.wide) for each in spec.precisions
    )

    def of_rows(index: Any, keys: Tiles, sums: list[Any]) -> list[Any]:
        queries, own_result, own_statistics, *own = (
            rows.take(x, index, -2) for x in (query, result, statistics, *operands)
        )
        given = rows.once(rows.take(cotangent, index, -2), index, -2, 0)
        shift, total, first, stop = jnp.split(own_statistics, STATISTICS, -1)
        if spec.is_block:  # The statistics are those of all blocks.
            first, stop = (x * keys.size for x in reach_of_rows(spec, keys, largest, own))
        tiles: tuple[Any, Any] = (
            (0, keys.number) if tiling.is_static else keys.between(first.min(), stop.max())
        )

        def tile_at(index: Any) -> _WeightTile:
            these = _QueryTile(queries, given, shift, total, own)
            return _tile_again(spec, these, keys, index, key, value, learned)

        # A softmax's derivative subtracts the weighted mean of its cotangents from each one. That
        # mean also follows from the result, but a sharp softmax magnifies the result's rounding.
        if spec.rounds and not spec.is_block:
            mean = _mean_cotangent(tiles, tile_at, total)
        else:
            mean = (given.astype(spec.wide) * own_result).sum(-1, keepdims=True)

        def of_keys(index: Any, sums: list[Any]) -> list[Any]:
            tile = tile_at(index)
            of_raw, of_learned = tile.through_scores(tile.softmax * (tile.of_softmax - mean))
            of_keys = scores_product("{}qk,{}qd->{}kd", of_raw, queries, tile.keys)
            of_values = values_product("{}qk,{}qd->{}kd", tile.weights, given, tile.values)
            return [
                sums[0] + scores_product("{}qk,{}kd->{}qd", of_raw, tile.keys, queries),
                keys.add(sums[1], of_keys, index, -2),
                keys.add(sums[2], of_values, index, -2),
                *(
                    keys.add(x, a + b, index, -1)
                    for x, a, b in zip(sums[3:], of_learned, tile.of_learned, strict=True)
                ),
            ]

        of_query, of_key, of_value, *of_learned = sums
        inner = [jnp.zeros_like(queries, spec.wide), of_key, of_value]
        inner += [jnp.zeros_like(own[at], spec.wide) for at in learned]
        of_queries, of_key, of_value, *of_own = _loop(*tiles, of_keys, inner)
        pairs = zip((of_query, *of_learned), (of_queries, *of_own), strict=True)
        of_query, *of_learned = (rows.add(whole, tile, index, -2) for whole, tile in pairs)
        return [of_query, of_key, of_value, *of_learned]

    summed = (key, value, *(operands[at] for at in learned))
    sums = [jnp.zeros_like(query), *(jnp.zeros_like(x, spec.wide) for x in summed)]
    sums = _each_tile_of_rows(tiling, of_rows, _made_after(cotangent, sums))
    found = dict(zip((0, 1, 2, *(at + 3 for at in learned)), sums, strict=True))
    return [found[at].astype(arrays[at].dtype) for at in varied]


def differentiable(spec: Spec, query: Any, key: Any, value: Any, *operands: Any) -> jax.Array:
    """The result, in a form that JAX can take any derivative of. No tile is skipped."""
    size = max(spec.tiling(query, key, value).scores // key.shape[-2], _FEWEST_ROWS)
    rows = Tiles(query.shape[-2], min(size, query.shape[-2]))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(index: Any) -> jax.Array:
        queries, *own = (rows.take(x, index, -2) for x in (query, *operands))
        scores = _scores(spec, _raw_scores(spec, queries, key), own)
        terms = jnp.exp(scores - _as_shift(jax.lax.stop_gradient(scores).max(-1, keepdims=True)))
        total = _as_divisor(spec, terms.sum(-1, keepdims=True))
        return (_weighted_values(spec, terms, value, own) / total).astype(spec.dtype)

    result = jnp.zeros_like(query, spec.dtype, (*query.shape[:-1], value.shape[-1]))
    return _loop(0, rows.number, lambda at, whole: rows.put(whole, attend(at), at, -2), result)
