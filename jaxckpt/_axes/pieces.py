"""One primitive, applied to slices of its operands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxckpt._axes.combining import COMBINING, has_own_type, only_in_first
from jaxckpt._axes.linearity import with_rules
from jaxckpt._axes.window import Window
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import PART_OF_BITS, AxisMapping, Partial
from jaxckpt._graph.bits import bits_at, part_of_bits
from jaxckpt._graph.graph import Node

DRAWS = "random_bits", PART_OF_BITS


class SlicedAxis(NamedTuple):
    """An axis through one node, and the slice of it that is running."""

    mapping: AxisMapping
    window: Window


def bind_piece(node: Node, operands: Sequence[Any], axes: Sequence[SlicedAxis]) -> Sequence[Any]:
    """The part of `node`'s results that lies in the slice of each of these `axes`."""
    with node.context(), node.eqn.ctx.manager:
        if node.name == "iota":
            positions = _positions(node, axes, node.eqn.params["dimension"])
            return [positions.astype(_result(node).dtype)]
        is_split = node.name == "random_bits" and any(_splits_one_draw(x) for x, _ in axes)
        if is_split or (node.name == PART_OF_BITS and axes):
            return [_random_bits(node, operands, axes)]
    if node.name == "gather":
        return [_gather(node, operands, axes)]
    if node.name == "conv_general_dilated":
        return _convolve(node, operands)
    if node.name in ("scatter-add", "scatter-sub"):
        operands = [_counted_once(node, operands[0], axes), *operands[1:]]
    if node.name == "ragged_dot_general":
        operands = [*operands[:2], _group_sizes(node, operands[2], axes)]
    results = _bind_resized(node, operands, axes)
    for mapping, _ in axes:
        partial = mapping.outputs[0] if mapping.outputs else None
        if isinstance(partial, Partial) and has_own_type(partial):
            return [COMBINING[partial].start(node, operands, results[0])]
    return results


def depends_on_position(node: Node, mapping: AxisMapping) -> bool:
    """Whether a slice of `node` may need to know where in the axis it lies."""
    names = {eqn.primitive.name for eqn in with_rules(node.eqn)}
    indexes = any(name.startswith(("gather", "scatter")) for name in names)
    may_sum = mapping.inside is not None or Partial.SUM in mapping.outputs
    # A body may keep a whole term in the first slice only.
    is_open = bool(node.bodies) or "custom_vjp_call" in names
    return (
        is_open
        or (indexes and may_sum)
        or bool(names & {"iota", *DRAWS, "ragged_dot_general"})
        or _has_constants(mapping)
    )


def _has_constants(mapping: AxisMapping) -> bool:
    """Whether a program within the operation has constant arrays, which a slice may need to cut."""
    graphs = (body.axes.graph for body in (mapping.inside.bodies if mapping.inside else ()))
    return any(graph.avals[value].shape for graph in graphs for value in graph.constants)


def _result(node: Node) -> Any:
    return node.eqn.outvars[0].aval


def _bind_resized(node: Node, operands: Sequence[Any], axes: Sequence[SlicedAxis]) -> Sequence[Any]:
    """Bind `node`, with the slice's sizes in any parameter that holds a shape."""
    if node.primitive.shape_param is None:
        return node.bind(operands)
    name, side = node.primitive.shape_param
    shape = list(node.eqn.params[name])
    for mapping, window in axes:
        dim = mapping.outputs[0] if side == "result" else mapping.inputs[0]
        if isinstance(dim, int) and shape[dim] > 1:
            shape[dim] = window.narrow(shape[dim])
    changes: dict[str, Any] = {name: tuple(shape)}
    if node.name == "reshape" and any(_result(node).sharding.spec):
        changes["sharding"] = _result(node).sharding  # JAX may not infer it for the new sizes.
    return node.with_params(**changes).bind(operands)


def _convolve(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    channels = operands[0].shape[node.params["dimension_numbers"].lhs_spec[1]]
    if channels < node.params["feature_group_count"]:  # A slice of a depthwise one.
        return node.with_params(feature_group_count=channels).bind(operands)
    return node.with_fast_layouts().bind(operands)


def _positions(
    node: Node, axes: Sequence[SlicedAxis], dim: int, dtype: Any = jnp.int32
) -> jax.Array:
    """For each element of the result's slice, its position along `dim` in the whole result."""
    whole = _result(node)
    windows = {mapping.outputs[0]: window for mapping, window in axes}
    shape = [windows[at].narrow(n) if at in windows else n for at, n in enumerate(whole.shape)]
    sharding = whole.sharding if any(whole.sharding.spec) else None
    index = jax.lax.broadcasted_iota(dtype, shape, dim, out_sharding=sharding)
    return windows[dim].to_whole(index, whole.shape[dim]) if dim in windows else index


def _splits_one_draw(mapping: AxisMapping) -> bool:
    """Whether a slice takes a part of one key's numbers, rather than some keys or a whole copy."""
    return mapping.inputs[0] is None and isinstance(mapping.outputs[0], int)


def _first_and_strides(node: Node, operands: Sequence[Any]) -> tuple[Any, list[int]]:
    """The position of a draw's first element within the whole draw, and the whole's strides."""
    if node.name == PART_OF_BITS:
        return operands[1], list(node.params["strides"])
    shape = _result(node).shape[operands[0].ndim :]
    return jnp.uint32(0), [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _random_bits(node: Node, operands: Sequence[Any], axes: Sequence[SlicedAxis]) -> jax.Array:
    """Draw a slice's bits. Threefry hashes positions, so they are the very bits of the whole."""
    first, strides = _first_and_strides(node, operands)
    for dim, stride in enumerate(strides, operands[0].ndim):
        first = first + _positions(node, axes, dim, jnp.uint32) * jnp.uint32(stride)
    return bits_at(operands[0], first, _result(node))


def draw_part(node: Node, operands: Sequence[Any], axis: SlicedAxis) -> jax.Array | None:
    """A slice of random bits as one node, for a graph that is to be sliced again. None for any
    other operation, and for a slice that is not in one piece."""
    (mapping, window), whole = axis, _result(node)
    if node.name not in DRAWS or not _splits_one_draw(mapping) or window.blocks > 1:
        return None
    dim = cast(int, mapping.outputs[0])
    shape = replaced(whole.shape, [dim], [window.narrow(whole.shape[dim])])
    with node.context(), node.eqn.ctx.manager:
        first, strides = _first_and_strides(node, operands)
        step = whole.shape[dim] // window.length * strides[dim - operands[0].ndim]
        first = first + window.start.astype(jnp.uint32) * jnp.uint32(step)
        return part_of_bits(operands[0], first, whole.update(shape=tuple(shape)), strides)


def _counted_once(node: Node, operand: Any, axes: Sequence[SlicedAxis]) -> Any:
    """The operand that a scatter adds to. Where slices make terms, all but the first get zeros."""
    with node.context():
        for mapping, window in axes:
            if mapping.outputs[0] is Partial.SUM and mapping.inputs[0] is None:
                operand = only_in_first(operand, window.start)
    return operand


def _group_sizes(node: Node, sizes: Any, axes: Sequence[SlicedAxis]) -> Any:
    """How many rows of each group of a `ragged_dot` lie in the slice."""
    rows = _result(node).shape[0]
    for mapping, window in axes:
        if mapping.outputs[0] == 0:
            with node.context():
                own = window.to_whole(jnp.arange(window.narrow(rows), dtype=jnp.int32), rows)
                ends = jnp.cumsum(sizes, dtype=jnp.int32)
                before_end = (own < ends[:, None]).sum(1, dtype=sizes.dtype)
                return before_end - jnp.pad(before_end[:-1], (1, 0))
    return sizes


def _gather(node: Node, operands: Sequence[Any], axes: Sequence[SlicedAxis]) -> jax.Array:
    (table, indices), numbers = operands, node.eqn.params["dimension_numbers"]
    if not (summed := [x for x in axes if x.mapping.outputs[0] is Partial.SUM]):
        return _bind_resized(node, operands, axes)[0]
    whole: Any = node.eqn.invars[0].aval
    indices, found = jnp.asarray(indices), jnp.array(True)
    is_filled = _is_filled(node, indices)
    for mapping, window in summed:
        dim = mapping.inputs[0]
        column, size = numbers.start_index_map.index(dim), whole.shape[dim]
        index = indices[..., column]
        local, here = window.from_whole(jnp.clip(index, 0, size - 1), size)
        # Several slices may hold one row, so the fill value comes from the first slice alone.
        local = jnp.where(is_filled, index, jnp.where(here, local, 0))
        indices = indices.at[..., column].set(local)
        found &= jnp.where(is_filled, window.start == 0, here)
    promises = {"unique_indices": False, "indices_are_sorted": False}
    (result,) = _bind_resized(node.with_params(**promises), [table, indices], axes)
    return jnp.where(jnp.expand_dims(found, numbers.offset_dims), result, 0)


def _is_filled(node: Node, indices: jax.Array) -> Any:
    """Which `indices` of the whole gather are out of bounds, and get its fill value."""
    if node.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return False
    whole: Any = node.eqn.invars[0].aval
    dims, most = node.params["dimension_numbers"].start_index_map, jnp.iinfo(indices.dtype).max
    last = [min(whole.shape[dim] - node.params["slice_sizes"][dim], most) for dim in dims]
    outside = (indices < 0) | (indices > jnp.array(last, indices.dtype, ndmin=indices.ndim))
    return outside.any(-1)
