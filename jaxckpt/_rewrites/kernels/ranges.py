"""A band and segments, as one range of keys for each query.

With the keys sorted by segment id and then by position, the keys that a query sees lie side by
side, whatever the ids are. Here is a causal mask whose segment 7 comes in two pieces:

    ids          7  7  3  3  7        sorted keys    2  3  0  1  4
    query        0  1  2  3  4
    first        2  2  0  0  2
    stop         3  4  1  2  5
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._rewrites.kernels.kernel import Form, Heads

FARTHEST = 2**30  # Beyond any row, and still within 32 bits when a position is added.


class Ranges(NamedTuple):
    """The keys that each query sees. Each array has the batch's rows, or one row for all."""

    order: Any  # For each place among the sorted keys, that key's position. None if none moves.
    first: Any  # For each query, the place of the first key that it sees.
    stop: Any  # For each query, the place after the last key that it sees.


def key_ranges(form: Form, heads: Heads) -> Ranges:
    queries, keys = heads.lengths
    own, ids, order = jnp.arange(queries, dtype=np.int32)[None], heads.key_ids, None
    own = own if heads.positions is None else heads.positions
    first = jnp.clip(own - int(min(form.behind, FARTHEST)), 0, keys)
    stop = jnp.clip(own + int(min(form.ahead, FARTHEST)) + 1, first, keys)
    if ids is None:
        return Ranges(None, first, stop)
    positions = jnp.broadcast_to(jnp.arange(keys, dtype=np.int32), ids.shape)
    if not form.has_sorted_ids:
        ids, positions = jax.lax.sort_key_val(ids, positions)
        order = positions
    ends = (_count_before((ids, positions), (heads.query_ids, x)) for x in (first, stop))
    return Ranges(order, *ends)


def _count_before(pairs: tuple[Any, Any], wanted: tuple[Any, Any]) -> jax.Array:
    """For each `wanted` pair of an id and a position, how many of the sorted `pairs` are less.
    This is a binary search, since `searchsorted` takes no pairs."""
    length, count = pairs[0].shape[1], jnp.zeros_like(wanted[0])
    for bit in reversed(range(length.bit_length())):
        more = count + 2**bit
        id, position = (taken(x, jnp.minimum(more, length) - 1) for x in pairs)
        is_less = (id < wanted[0]) | ((id == wanted[0]) & (position < wanted[1]))
        count = jnp.where(is_less & (more <= length), more, count)
    return count


def taken(array: Any, places: Any) -> Any:
    """The entries of each row at its own `places`. If either argument is None, `array` itself."""
    if array is None or places is None:
        return array
    places = jnp.expand_dims(places, range(2, array.ndim))
    return jnp.take_along_axis(
        array, places, 1, mode="promise_in_bounds", wrap_negative_indices=False
    )


def inverse(order: Any) -> Any:
    """The places that undo `order`."""
    if order is None:
        return None
    places = jnp.arange(order.shape[1], dtype=order.dtype)
    return jax.vmap(lambda row: places.at[row].set(places, unique_indices=True))(order)


def empty_rows(form: Form, heads: Heads) -> Any:
    """For each query, whether it sees no key. None if every query is sure to see one."""
    empty = [] if heads.valid_queries is None else [~heads.valid_queries]
    has_range = form.leaves_no_row_out(*heads.lengths, has_ids=heads.key_ids is not None)
    if heads.valid_keys is not None or not has_range:
        order, first, stop = key_ranges(form, heads)
        if heads.valid_keys is not None:
            valid = jnp.pad(taken(heads.valid_keys, order), [(0, 0), (1, 0)])
            first, stop = (taken(valid.cumsum(1, np.int32), x) for x in (first, stop))
        empty.append(first == stop)
    return empty[0] | empty[-1] if empty else None
