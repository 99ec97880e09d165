"""One primitive, applied to slices of its operands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from jaxckpt._dtypes import wide
from jaxckpt._graph.axes import Part, Way
from jaxckpt._graph.convolutions import convolve
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.ir import Node
from jaxckpt._graph.window import Window
from jaxckpt._varying import vary, varying


class Cut(NamedTuple):
    way: Way
    window: Window


# The parameters that hold a shape, and whether it is the result's or the first operand's.
_SHAPES = {
    "broadcast_in_dim": ("shape", "outputs"),
    "dynamic_slice": ("slice_sizes", "inputs"),
    "gather": ("slice_sizes", "inputs"),
    "iota": ("shape", "outputs"),
    "reshape": ("new_sizes", "outputs"),
    "slice": ("limit_indices", "inputs"),
}


def bind_piece(node: Node, operands: Sequence[Any], cuts: Sequence[Cut]) -> Sequence[Any]:
    """The part of `node`'s results that lies in all of `cuts`, each along an axis of its own."""
    with node.context(), node.eqn.ctx.manager:
        if node.name == "iota":
            return [
                _positions(node, cuts, node.eqn.params["dimension"]).astype(_result(node).dtype)
            ]
        if node.name == "random_bits" and any(_cuts_one_draw(way) for way, _ in cuts):
            return [_random_bits(node, operands[0], cuts)]
    if node.name == "gather":
        return [_gather(node, operands, cuts)]
    if node.name == "conv_general_dilated":
        return convolve(node, operands)
    results = _bind_resized(node, operands, cuts)
    if any(way.outputs[0] in (Part.MAX, Part.MIN) for way, _ in cuts if way.outputs):
        return [_with_ties(node, operands[0], results[0])]
    return results


def _result(node: Node) -> Any:
    return node.eqn.outvars[0].aval


def _bind_resized(node: Node, operands: Sequence[Any], cuts: Sequence[Cut]) -> Sequence[Any]:
    if node.name not in _SHAPES:
        return node.bind(operands)
    name, side = _SHAPES[node.name]
    shape = list(node.eqn.params[name])
    for way, window in cuts:
        if isinstance(dim := getattr(way, side)[0], int) and shape[dim] > 1:
            shape[dim] = window.narrow(shape[dim])
    changes: dict[str, Any] = {name: tuple(shape)}
    if node.name == "reshape" and any(_result(node).sharding.spec):
        changes["sharding"] = _result(node).sharding  # JAX may not infer it for the new sizes.
    return node.with_params(**changes).bind(operands)


def _positions(node: Node, cuts: Sequence[Cut], dim: int, dtype: Any = jnp.int32) -> jax.Array:
    """For each element of the result's slice, its position along `dim` in the whole result."""
    whole = _result(node)
    windows = {way.outputs[0]: window for way, window in cuts}
    shape = [windows[at].narrow(n) if at in windows else n for at, n in enumerate(whole.shape)]
    sharding = whole.sharding if any(whole.sharding.spec) else None
    index = jax.lax.broadcasted_iota(dtype, shape, dim, out_sharding=sharding)
    return windows[dim].to_whole(index, whole.shape[dim]) if dim in windows else index


def _cuts_one_draw(way: Way) -> bool:
    """Whether a slice takes a part of one key's numbers, rather than some keys or a whole copy."""
    return way.inputs[0] is None and isinstance(way.outputs[0], int)


def _random_bits(node: Node, keys: jax.Array, cuts: Sequence[Cut]) -> jax.Array:
    """Threefry hashes each element's position, so a slice draws the very numbers of the whole."""
    whole, data = _result(node), jax.random.key_data(keys)
    counts: Any = sum(
        _positions(node, cuts, dim, jnp.uint32) * jnp.uint32(math.prod(whole.shape[dim + 1 :]))
        for dim in range(keys.ndim, whole.ndim)
    )
    words = (jnp.expand_dims(data[..., at], range(keys.ndim, whole.ndim)) for at in (0, 1))
    zeros = jnp.zeros_like(counts)
    operands = [*(word + zeros for word in words), zeros, counts]
    first, second = threefry2x32_p.bind(*(vary(x, varying(whole)) for x in operands))
    return (first ^ second).astype(whole.dtype)


def _gather(node: Node, operands: Sequence[Any], cuts: Sequence[Cut]) -> jax.Array:
    (table, indices), numbers = operands, node.eqn.params["dimension_numbers"]
    whole: Any = node.eqn.invars[0].aval
    found: Any = None
    for way, window in cuts:
        if way.outputs[0] is Part.SUM:
            column, size = numbers.start_index_map.index(way.inputs[0]), whole.shape[way.inputs[0]]
            index = jnp.asarray(indices)[..., column]
            nearest = jnp.clip(index, 0, size - 1)
            local, here = window.from_whole(nearest, size)
            # An index that is out of bounds stays so, in the slice at that end.
            local = jnp.where(here, local + index - nearest, 0)
            indices = jnp.asarray(indices).at[..., column].set(local)
            found = here if found is None else found & here
    if found is None:
        return _bind_resized(node, operands, cuts)[0]
    promises = {"unique_indices": False, "indices_are_sorted": False}
    (result,) = _bind_resized(node.with_params(**promises), [table, indices], cuts)
    return jnp.where(jnp.expand_dims(found, numbers.offset_dims), result, 0)


def _with_ties(node: Node, operand: jax.Array, best: jax.Array) -> jax.Array:
    """A slice's extreme, and along a last dimension how many elements share its gradient."""
    if not is_inexact(best):
        return best
    axes, dtype = node.eqn.params["axes"], wide(best.dtype)
    ties = jnp.sum(operand == jnp.expand_dims(best, axes), axes, dtype)
    return jnp.stack([best.astype(dtype), ties], -1)


def merge_extremes(candidates: jax.Array, part: Part) -> jax.Array:
    """The candidate of several slices, stacked, in the form of one slice's."""
    best = jnp.max if part is Part.MAX else jnp.min
    if not is_inexact(candidates):
        return best(candidates, 0)

    @jax.custom_jvp
    def extreme(values: jax.Array, shares: jax.Array) -> jax.Array:
        return best(values, 0)

    extreme.defjvp(lambda args, changes: (extreme(*args), jnp.sum(changes[0] * args[1], 0)))
    values, ties = candidates[..., 0], jax.lax.stop_gradient(candidates[..., 1])
    ties = jnp.where(values == best(values, 0, keepdims=True), ties, 0)
    total = ties.sum(0, keepdims=True)
    shares = ties / jnp.maximum(total, 1)  # A NaN ties with nothing.
    return jnp.stack([extreme(values, shares), total[0]], -1)
