"""Which keys can count for a query.

The formula for the scores is monotonic, so its values at the least and the largest possible product
bound every score. A tile is skipped only if those bounds show that all its weights round to zero. A
row that is masked entirely therefore reads every key, as it does in plain JAX.

Where the formula reads nothing but constants, such as positions, the reach is worked out while
tracing. The loops then have static lengths, and a GPU's host need not wait to learn them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.eager import in_new_thread
from jaxckpt._rewrites.attention.formulas import Formula, cast
from jaxckpt._rewrites.attention.spec import Spec
from jaxckpt._rewrites.attention.standard import HIDDEN
from jaxckpt._rewrites.attention.tiling import Reach, Tiles
from jaxckpt._rewrites.kernels.kernel import Form

_ROUNDING = 1.05  # A product may round up, beyond its bound.
_BLOCK, _FEWEST_BLOCKS = 128, 8
_MOST_EVALUATED = 2**32  # In scores. Evaluating so many takes a few seconds.


def largest_product(query: Any, key: Any, wide: Any) -> jax.Array:
    a, b = (jnp.linalg.norm(x.astype(wide), axis=-1).max() for x in (query, key))
    return (_ROUNDING * a * b).reshape((1,) * query.ndim)


def _bounds(
    scores: Formula, wide: Any, keys: Tiles, largest: Any, operands: Sequence[Any]
) -> tuple[Any, Any]:
    """For each tile of keys and each row, the least and the most that its best score can be."""
    # Without this barrier, a scan over layers would make every tile's mask once, and keep them all.
    largest, operands = jax.lax.optimization_barrier((largest, operands))

    def of_tile(index: Any) -> tuple[Any, Any]:
        tile = [keys.take(x, index, -1) for x in operands]
        ends = [cast(scores.evaluate(x, tile), wide) for x in (-largest, largest)]
        return jnp.minimum(*ends).max(-1, keepdims=True), jnp.maximum(*ends).max(-1, keepdims=True)

    return jax.lax.map(of_tile, jnp.arange(keys.number, dtype=np.int32))


def _counting(least: Any, most: Any, is_block: bool = False) -> tuple[Any, Any]:
    """From `_bounds`: for each row, the first tile that may count, and the one after the last. In
    a ring's block, a row that sees no key gets no tiles, since it sees keys in another block."""
    least = jnp.maximum(least, HIDDEN / 2) if is_block else least
    vanishing = math.log(jnp.finfo(least.dtype).smallest_subnormal) - 1
    counts = ~(most < least.max(0, keepdims=True) + vanishing)  # A NaN counts too.
    first, from_end = (x.argmax(0).astype(np.int32) for x in (counts, counts[::-1]))
    has_any = counts.any(0)
    return jnp.where(has_any, first, len(counts)), jnp.where(has_any, len(counts) - from_end, 0)


def reach_of_rows(
    spec: Spec, keys: Tiles, largest: Any, operands: Sequence[Any]
) -> tuple[Any, Any]:
    """For each row, the first tile of keys that may count, and the one after the last."""
    if all(x.shape[-1] == 1 for x in operands):
        return np.int32(0), np.int32(keys.number)
    return _counting(*_bounds(spec.scores, spec.wide, keys, largest, operands), spec.is_block)


def _block(keys: int) -> int:
    return min(_BLOCK, keys // _FEWEST_BLOCKS)


def reach_of_band(form: Form, queries: int, keys: int) -> Reach:
    """The reach of a band around the diagonal, in which every query must see a key."""
    block = _block(keys)
    starts = np.arange(0, queries, block)
    firsts = np.floor(np.clip(starts - form.behind, 0, keys) / block) * block
    stops = np.minimum(np.ceil(np.minimum(starts + block + form.ahead, keys) / block) * block, keys)
    return Reach(queries, block, *(tuple(x.astype(int).tolist()) for x in (firsts, stops)))


def reach_of_constants(
    scores: Formula, wide: Any, queries: int, keys: int, operands: Sequence[np.ndarray]
) -> Reach | None:
    """The reach of a formula that reads only these constant `operands`. None if what it hides
    depends on the size of the scores, if a query sees no key, or if it is too large to evaluate."""
    batch = math.prod(np.broadcast_shapes(*(x.shape[:-2] for x in operands)))
    if batch * queries * keys > _MOST_EVALUATED:
        return None
    stored = tuple((x.shape, x.dtype, x.tobytes()) for x in operands)
    return in_new_thread(_evaluated, scores, wide, queries, keys, stored)


@functools.lru_cache(8)  # Layers share their masks.
def _evaluated(scores: Formula, wide: Any, queries: int, keys: int, stored: Any) -> Reach | None:
    block = _block(keys)
    rows, columns = Tiles(queries, min(block, queries)), Tiles(keys, block)

    @jax.jit
    def evaluate(largest: Any, operands: list[Any]) -> tuple[Any, ...]:
        def of_rows(index: Any) -> tuple[Any, ...]:
            own = [rows.take(x, index, -2) for x in operands]
            least, most = _bounds(scores, wide, columns, largest, own)
            first, stop = _counting(least, most)
            return first.min(), stop.max(), least.max(0).min()

        return jax.lax.map(of_rows, jnp.arange(rows.number, dtype=np.int32))

    operands = [np.frombuffer(data, dtype).reshape(shape) for shape, dtype, data in stored]
    # Like a kernel, this assumes that real scores stay well above the mask's fill value.
    small, large = (
        jax.device_get(evaluate(np.full((1,) * operands[0].ndim, size, wide), operands))
        for size in (1, -HIDDEN / 3)
    )
    hides_less = large[1].sum() - large[0].sum() > 1.25 * (small[1].sum() - small[0].sum())
    if hides_less or not small[2].min() > HIDDEN / 8:
        return None
    firsts, stops = np.minimum(large[0] * block, keys - block), np.minimum(large[1] * block, keys)
    return Reach(queries, block, tuple(firsts.tolist()), tuple(stops.tolist()))
