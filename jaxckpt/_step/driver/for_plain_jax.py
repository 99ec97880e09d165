"""The arrays of `step.model`, which plain JAX can compute on wherever a plan has put them."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxckpt import _compat
from jaxckpt._common.shardings import is_on_host, mesh_of, named_sharding, spec_of
from jaxckpt._errors import UsedUpError
from jaxckpt._step.driver.checks import check_not_donated, check_state
from jaxckpt._step.inputs.padding import unpadded
from jaxckpt._step.inputs.placement import FACTOR, data_axis, without_factor
from jaxckpt._step.state import TrainState


def model_of(state: TrainState, is_users_layout: bool) -> TrainState:
    """The model's part of `state`, with its arrays set to explain the error after a donation."""
    check_state(state)
    state_of_model = state.replace(opt_state=None, key=None, step=None, loss_scale=None)
    check_not_donated(state_of_model)
    state = _for_plain_jax(state_of_model, is_users_layout)
    error = functools.partial(
        UsedUpError,
        "step.model: this model shares its arrays with a state that was donated to a later step, "
        "so they are gone. Call step.model(state) again with the latest state. To keep a model, "
        "copy it first, with jax.tree.map(jnp.copy, ...) or jax.device_get.",
    )
    for leaf in jax.tree.leaves(state):
        _compat.raise_once_deleted(leaf, error)
    return state


def _for_plain_jax(state: TrainState, is_users_layout: bool) -> TrainState:
    """`state`, with no padding, nothing in pinned memory, and no sharding in any array's type.
    With `is_users_layout`, the model was written for the shardings that it has."""
    state = jax.tree.map(_off_the_host, unpadded(state))
    mesh = mesh_of(state)
    if mesh is None or (is_users_layout and FACTOR not in mesh.shape):
        return state
    if not (FACTOR in mesh.shape or any(any(spec_of(x)) for x in jax.tree.leaves(state))):
        return state
    current = jax.sharding.get_mesh()  # If one is set, JAX computes only on arrays that are on it.
    if current.size == mesh.size and current.explicit_axes:
        return jax.device_put(state, NamedSharding(current, jax.P()))
    sizes = {name: size for name, size in mesh.shape.items() if name != FACTOR}
    sizes[data_axis(mesh)] *= mesh.shape.get(FACTOR, 1)
    devices = mesh.devices.reshape(tuple(sizes.values()))
    auto = Mesh(devices, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))

    def moved(leaf: Any) -> Any:
        if auto == mesh or named_sharding(leaf) is None:
            return leaf
        return jax.device_put(leaf, without_factor(leaf, auto))  # Equal shards are not copied.

    return jax.tree.map(moved, state)


def _off_the_host(leaf: Any) -> Any:
    """A streamed leaf as a NumPy array, since the device may have no room for it now."""
    if not isinstance(leaf, jax.Array) or not is_on_host(leaf):
        return leaf
    if leaf.is_fully_addressable:
        return np.array(leaf)
    return jax.device_put(leaf, leaf.sharding.with_memory_kind("device"))
