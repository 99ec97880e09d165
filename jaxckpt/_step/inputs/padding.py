"""Padding the leaves of a state whose sharded dimension the devices do not divide.

JAX's arrays have equal shards, so such a leaf is stored with zeros at its end. A plan works with
the true shapes, and neither the loss nor the optimizer ever sees the zeros.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.shardings import named_sharding, shape_of, shard_counts
from jaxckpt._common.trees import by_path, structure_of
from jaxckpt._step.state import PaddedState, TrainState


def _as(kind: type[TrainState], state: TrainState, **more: Any) -> TrainState:
    return kind(*(getattr(state, field.name) for field in dataclasses.fields(TrainState)), **more)


def padded(state: TrainState) -> TrainState:
    """The shapes in which a state with these true shapes is stored."""

    def stored(leaf: Any) -> Any:
        pairs = zip(leaf.shape, shard_counts(leaf), strict=True)
        shape = tuple(count * math.ceil(size / count) for size, count in pairs)
        return leaf if shape == leaf.shape else leaf.update(shape=shape)

    new = jax.tree.map(stored, state)
    pairs = zip(by_path(state, "state").items(), jax.tree.leaves(new), strict=True)
    shapes = tuple((path, own.shape, leaf.shape) for (path, leaf), own in pairs if own is not leaf)
    return _as(PaddedState, new, padding=shapes) if shapes else state


def true_shapes(state: TrainState) -> TrainState:
    """The inverse of `padded`. The leaves that have no padding stay as they are."""
    return _with_true_shapes(state, lambda leaf, shape: shape_of(leaf).update(shape=shape))


def unpadded(state: TrainState) -> TrainState:
    """`state`, with each padded leaf cropped. Such a leaf may not fit one device, so it is
    returned as a NumPy array if this process holds all its shards."""
    return _with_true_shapes(state, _cropped)


def without_known_padding(tree: Any) -> Any:
    """`tree`, with the padding cropped from each leaf that belongs to a live `PaddedState`."""
    shapes: dict[int, tuple[Any, Any]] = {}
    for state in list(PaddedState.alive.values()):
        leaves = by_path(state, "state")
        shapes |= {id(leaves.get(path)): (own, true) for path, own, true in state.padding}

    def cropped(leaf: Any) -> Any:
        own, true = shapes.get(id(leaf), (None, None))
        return _cropped(leaf, true) if true and np.shape(leaf) == own else leaf

    return jax.tree.map(cropped, tree) if shapes else tree


def _cropped(leaf: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, leaf.dtype)
    is_here = isinstance(leaf, jax.Array) and leaf.is_fully_addressable
    return resized(np.asarray(leaf) if is_here else leaf, shape)


def _with_true_shapes(state: TrainState, change: Any) -> TrainState:
    if not isinstance(state, PaddedState):
        return state
    # A leaf that the user has replaced by one of another shape has no padding.
    shapes, plain = {(path, own): true for path, own, true in state.padding}, _as(TrainState, state)
    leaves = by_path(plain, "state").items()
    return structure_of(plain).unflatten(
        change(leaf, true) if (true := shapes.get((path, np.shape(leaf)))) else leaf
        for path, leaf in leaves
    )


def resized(leaf: Any, shape: tuple[int, ...]) -> Any:
    """`leaf`, cropped or padded with zeros at its ends."""
    if np.shape(leaf) == shape:
        return leaf
    widths = [(0, max(new - old, 0)) for old, new in zip(leaf.shape, shape, strict=True)]
    if not isinstance(leaf, jax.Array):
        return np.pad(leaf, widths)[tuple(map(slice, shape))]
    sharding: Any = named_sharding(leaf)
    if sharding is None:
        return jnp.pad(leaf, widths)[tuple(map(slice, shape))]
    with jax.set_mesh(sharding.mesh):  # The devices do not divide the true shape.
        whole = jax.device_put(leaf, jax.NamedSharding(sharding.mesh, jax.P()))
        return jnp.pad(whole, widths)[tuple(map(slice, shape))]
