"""Making a state safe to donate."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.shardings import is_on_host
from jaxckpt._common.trees import flatten, replaced
from jaxckpt._step.state import TrainState, positions_of

_copies = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))


def hyperparameters(shapes: TrainState, has_replicas: bool) -> list[int]:
    """The positions of the optimizer's numbers, such as a learning rate, which users log later."""
    leaves = jax.tree.leaves(shapes)
    return [
        at
        for at in jax.tree.leaves(positions_of(shapes).opt_state)
        if leaves[at].ndim == has_replicas and jnp.issubdtype(leaves[at].dtype, jnp.floating)
        if not is_on_host(leaves[at])
    ]


def sparing(state: TrainState, treedef: Any, positions: list[int]) -> TrainState:
    """`state`, which must have this `treedef`, with copies to donate in place of some leaves."""
    leaves = treedef.flatten_up_to(state)
    return treedef.unflatten(replaced(leaves, positions, _copies([leaves[x] for x in positions])))


def without_twins(state: TrainState, earlier: TrainState | None) -> TrainState:
    """`state`, with a copy of each array that it holds twice, as after
    `state.replace(model_state=state.params)`. No array of `earlier` has a twin there."""
    if not (twins := _twins_in(state, earlier)):
        return state
    leaves, treedef = flatten(state)
    copies = [jax.device_put(leaves[at], leaves[at].sharding, may_alias=False) for at in twins]
    return treedef.unflatten(replaced(leaves, twins, copies))


def _twins_in(state: TrainState, earlier: TrainState | None) -> list[int]:
    leaves = jax.tree.leaves(state)
    known = set(map(id, jax.tree.leaves(earlier)))
    alike: dict[tuple[Any, Any], list[int]] = collections.defaultdict(list)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            alike[leaf.shape, leaf.dtype] += [] if leaf.is_deleted() else [at]
    twins = []
    for (shape, _), places in alike.items():
        # Two arrays may share a buffer, but asking for its address can wait for the device.
        has_new = shape and len(places) > 1 and any(id(leaves[at]) not in known for at in places)
        firsts: dict[int, int] = {}
        for at in places:
            if firsts.setdefault((_address if has_new else id)(leaves[at]), at) != at:
                twins.append(at)
    return twins


def _address(array: Any) -> int:
    shards = array.addressable_shards if array.size else ()
    return shards[0].data.unsafe_buffer_pointer() if shards else id(array)
