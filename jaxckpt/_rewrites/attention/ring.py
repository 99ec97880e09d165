"""Attention whose keys and values go round the devices, so that none holds them all (Liu et al.,
"Ring Attention", 2023).

Each device attends to one device's block at a time, by a kernel or in tiles, and merges the results
by their log-sum-exp. In the backward pass, each block's gradient travels with it. The attention
must be standard, and each query must see some key.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._rewrites.attention.fused import HeadsLayout
from jaxckpt._rewrites.attention.spec import STATISTICS, Ring, Spec
from jaxckpt._rewrites.kernels.kernel import Made
from jaxckpt._rewrites.kernels.offsets import with_moved_keys, with_moved_values
from jaxckpt._rewrites.kernels.ranges import key_ranges

OfBlock = Callable[..., Any]  # Runs attention's forward or backward pass on one block.


def forward(of_block: OfBlock, spec: Spec, query: Any, *others: Any) -> tuple[Any, Any]:
    def visit(arrays: list[Any], _: Any, running: tuple[Any, Any]) -> tuple[Any, Any]:
        mixed, before = running
        result, statistics = of_block(query, *arrays, spec=spec.of_block)
        shift, total = statistics.mT[..., :1], abs(statistics.mT[..., 1:2])
        is_empty = _sees_no_key(spec.of_block, query, *arrays)
        own = jnp.where(is_empty, -jnp.inf, shift + jnp.log(total))
        after = jnp.logaddexp(before, own)
        merged = jnp.exp(before - after) * mixed + jnp.exp(own - after) * result
        return (), (jnp.where(is_empty, mixed, merged), after)

    mixed = jnp.zeros((*query.shape[:-1], others[1].shape[-1]), spec.wide)
    _, (mixed, log_totals) = _round(spec, visit, others, (), (mixed, mixed[..., :1] - jnp.inf))
    return mixed.astype(spec.dtype), _statistics(log_totals)


def backward(
    passes: tuple[OfBlock, OfBlock], spec: Spec, varied: Sequence[int], cotangent: Any, *args: Any
) -> list[Any]:
    """`args` are the result, the statistics and the arrays of the forward pass."""
    arrays = args[2:]
    result, statistics, query, *others = (
        _without_offset(passes[0], spec, *args) if spec.rounds else args
    )

    def visit(others: list[Any], of_keys: list[Any], of_query: Any) -> tuple[Any, Any]:
        given = cotangent, result, statistics, query, *others
        own, *more = passes[1](*given, spec=spec.of_block, varied=(0, 1, 2))
        return [a + b for a, b in zip(of_keys, more, strict=True)], of_query + own

    of_query, *of_keys = (jnp.zeros(x.shape, spec.wide) for x in (query, *others[:2]))
    of_keys, of_query = _round(spec, visit, others, of_keys, of_query)
    found = of_query, *map(_summed_like, of_keys, arrays[1:3]), *map(jnp.zeros_like, arrays[3:])
    return [found[at].astype(arrays[at].dtype) for at in varied]


def _without_offset(of_block: OfBlock, spec: Spec, *args: Any) -> tuple[Any, ...]:
    """`args` with centred keys or values, and the same derivative: see `kernels/offsets.py`."""
    ring, (result, statistics, query, key, value, *operands) = spec.ring, args
    assert ring and spec.standard
    own = [_of_block(ring, x, jax.lax.axis_index(ring.axis)) for x in operands]
    layout, form = HeadsLayout(spec, query, key, value, *own), spec.standard.form
    if form.cap is not None:
        moved = with_moved_values(layout.heads, (ring.axis,)).value
        arrays = query, key, layout.from_heads(moved, is_of_keys=True), *operands
        return *forward(of_block, spec, *arrays), *arrays
    made = Made(None, layout.to_heads(statistics.mT)[..., 0].mT)
    heads, made = with_moved_keys(form, layout.heads, made, (ring.axis,))
    statistics = _statistics(layout.from_heads(made.log_totals.mT[..., None]))
    return (
        result,
        statistics,
        query,
        layout.from_heads(heads.key, is_of_keys=True),
        value,
        *operands,
    )


def _statistics(log_totals: Any) -> Any:
    """Statistics that a kernel and tiles both read: a shift, and a total of 1."""
    return jnp.where(np.arange(STATISTICS) == 0, log_totals, 1).mT


def _summed_like(gradient: Any, like: Any) -> Any:
    return gradient.sum([dim for dim, size in enumerate(like.shape) if size == 1], keepdims=True)


def gathered(ring: Ring, block: Any) -> Any:
    """All devices' keys or values, in the order of their positions."""
    dim = block.ndim - 2
    stripes = block.reshape(*block.shape[:dim], ring.stripes, -1, block.shape[-1])
    return jax.lax.collapse(jax.lax.all_gather(stripes, ring.axis, axis=dim + 1), dim, dim + 3)


def _round(spec: Spec, visit: Any, arrays: Sequence[Any], travels: Any, stays: Any) -> Any:
    """Run `visit(arrays, travels, stays)` on each block, with that block's part of the operands
    among `arrays`. The carry `travels` goes round with the keys and values, and ends on the device
    where it began. The carry `stays` never leaves its device."""
    ring, (key, value, *operands, positions) = spec.ring, arrays
    assert ring and spec.standard
    ahead, own = spec.standard.form.ahead, jax.lax.axis_index(ring.axis)

    def trip(hop: Any, carry: Any) -> Any:
        block = (own - hop.astype(np.int32)) % ring.devices
        parts = [_of_block(ring, x, block) for x in operands]
        places = _places(ring, positions, block, key.shape[-2], ahead)
        travels, stays = visit([*carry[0], *parts, places], *carry[1:])
        return *_passed_on(ring, (carry[0], travels), 1), stays

    carry = (key, value), travels, stays
    _, travels, stays = jax.lax.fori_loop(0, ring.hops, trip, carry)
    return _passed_on(ring, travels, -ring.hops), stays


def _passed_on(ring: Ring, tree: Any, steps: int) -> Any:
    pairs = [(at, (at + steps) % ring.devices) for at in range(ring.devices)]
    return jax.lax.ppermute(tree, ring.axis, pairs) if steps % ring.devices else tree


def _of_block(ring: Ring, operand: Any, block: Any) -> Any:
    if operand.shape[-1] == 1:
        return operand
    stripes = operand.reshape(*operand.shape[:-1], ring.stripes, ring.devices, -1)
    return stripes[..., block, :].reshape(*operand.shape[:-1], -1)


def _places(ring: Ring, positions: Any, block: Any, size: int, ahead: float) -> Any:
    """The queries' positions relative to the block, since a kernel counts its keys from 0."""
    if ring.stripes == 1:
        return positions - block * size
    stripe, last = size // ring.stripes, positions + int(ahead)
    seen = last // size * stripe + jnp.clip(last % size + 1 - block * stripe, 0, stripe)
    return seen - 1 - int(ahead)


def _sees_no_key(spec: Spec, *arrays: Any) -> Any:
    assert spec.standard
    layout = HeadsLayout(spec, *arrays)
    _, first, stop = key_ranges(spec.standard.form, layout.heads)
    shape = *layout.heads.query.shape[:-1], 1
    return layout.from_heads(jnp.broadcast_to((first == stop)[..., None, None], shape))
