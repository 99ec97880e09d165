"""The first state of a run: checked, and created directly in its sharding and memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import (
    divided_like,
    is_lone,
    is_on_host,
    mesh_of,
    named_sharding,
    spec_of,
)
from jaxckpt._common.trees import by_path, flatten, is_array, replaced
from jaxckpt._compact.packing import compact_states
from jaxckpt._errors import ConfigError
from jaxckpt._loss_scale import LossScale
from jaxckpt._search.executables import kept_on_disk
from jaxckpt._settings import StepSettings
from jaxckpt._step.inputs.moving import moved
from jaxckpt._step.inputs.padding import resized, true_shapes
from jaxckpt._step.inputs.placement import Placement, data_dimension, one_replica
from jaxckpt._step.inputs.storage import Storage, part_bytes, streamed
from jaxckpt._step.start.makers import Makers
from jaxckpt._step.state import TrainState, check_arrays, followers, positions_of

# Quicker compilations are not cached on disk. Each copy of a leaf is one.
_WORTH_KEEPING = 0.1  # In seconds.


@dataclasses.dataclass(frozen=True)
class FirstState:
    given: tuple[Any, Any, Any]  # The parameters, key and model state.
    makers: Makers  # For the given leaves that are yet to be made.
    optimizer: optax.GradientTransformation
    settings: StepSettings
    placement: Placement

    def __post_init__(self) -> None:
        _check(*self.given, self.placement)

    @property
    def is_traced(self) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self.given))

    @property
    def is_abstract(self) -> bool:
        shapes = (x for x in jax.tree.leaves(self.given) if isinstance(x, jax.ShapeDtypeStruct))
        return any(shape not in self.makers for shape in shapes)

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The state's shapes. The optimizer's state is sharded as the parameters were given."""
        placement = self.placement
        if placement.mesh is None:
            return jax.eval_shape(self.unplaced, *jax.tree.map(_on_device, self.given))
        without_replicas = Placement(placement.mesh, data_parallel=False, replicas=False)
        given = without_replicas.state_shapes(self.given)
        with placement.context():
            shardings = _shardings(jax.eval_shape(self._one_state, *given), given, placement)
            return jax.jit(self.unplaced, out_shardings=shardings).eval_shape(*given)

    def movable(self) -> frozenset[int]:
        """The leaves of the state that the user gave no sharding, by position."""
        pairs = self._given_by_position().items()
        free = [at for at, leaf in pairs if named_sharding(leaf) is None or is_lone(mesh_of(leaf))]
        return frozenset(free + jax.tree.leaves(positions_of(self.shapes).opt_state))

    def pinned(self) -> Storage:
        """The leaves that the user gave a sharding in host memory."""
        pairs = self._given_by_position().items()
        return Storage(frozenset(at for at, leaf in pairs if is_on_host(leaf)) - self.movable())

    def _given_by_position(self) -> dict[int, Any]:
        positions, (params, _, model_state) = positions_of(self.shapes), self.given
        places = jax.tree.leaves((positions.params, positions.model_state))
        return dict(zip(places, jax.tree.leaves((params, model_state)), strict=True))

    def unplaced(self, *given: Any) -> TrainState:
        """The state as a plain function of what was given."""
        state, count = self._one_state(*given), self.placement.devices
        if not self.placement.replicas:
            return state
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), state)

    def made(self, shapes: TrainState, copy: bool, room: int | None) -> TrainState:
        """Make the state as `shapes` has it. Each device makes or gets only its own part, with
        `room` bytes for temporaries if that is known."""
        with kept_on_disk(least_seconds=_WORTH_KEEPING):
            return self._made(shapes, copy, room)

    def _made(self, shapes: TrainState, copy: bool, room: int | None) -> TrainState:
        wanted = shapes.params, shapes.key, shapes.model_state
        if self.placement.replicas:
            wanted = jax.tree.map(one_replica, wanted)
        leaves, treedef = flatten(self.given)
        targets = jax.tree.leaves(wanted)
        unmade = [at for at, leaf in enumerate(leaves) if leaf in self.makers]
        others = [at for at, leaf in enumerate(leaves) if leaf not in self.makers]
        arrays = moved([leaves[at] for at in others], [targets[at] for at in others], take=not copy)
        size, places = part_bytes(shapes), [targets[at] for at in unmade]
        made = self.makers.make([leaves[at] for at in unmade], places, room, size)
        given = treedef.unflatten(replaced(replaced(leaves, others, arrays), unmade, made))
        # Under `jit`, each device makes its own part only. Nor is any array dropped on the way,
        # which would leave a gap in a GPU's memory that a step's temporaries cannot use.
        start, rest = self.unplaced, shapes
        if not self.placement.replicas:
            rest = _without_given(shapes)
            start = functools.partial(self._all_but_given, shapes)
        with self.placement.context():
            start = _with_auto_axes(streamed(start, rest, size, wanted), rest)
            state = jax.jit(start, out_shardings=jax.tree.map(lambda x: x.sharding, rest))(*given)
        if self.placement.replicas:
            return state
        return state.replace(params=given[0], key=given[1], model_state=given[2])

    @functools.cached_property
    def _have_remainders(self) -> list[bool]:
        """For each parameter, whether a compact optimizer keeps what its 16 bits drop."""
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), self.given[0]
        )
        states = compact_states(jax.eval_shape(self.optimizer.init, shapes))
        found = [state.remainders_of(shapes) for state in states]
        return [any(x[at] is not None for x in found) for at in range(len(jax.tree.leaves(shapes)))]

    def _one_state(self, params: Any, key: Any, model_state: Any) -> TrainState:
        params, key, model_state = jax.tree.map(_own, (params, key, model_state))
        if self.settings.compute_dtype is not None:  # These are the master weights.
            leaves, treedef = flatten(params)
            pairs = zip(leaves, self._have_remainders, strict=True)
            params = treedef.unflatten(
                x if has else x.astype(sum_dtype(x.dtype)) for x, has in pairs
            )
        return self._around(params, key, model_state)

    def _around(self, params: Any, key: Any, model_state: Any) -> TrainState:
        return TrainState(
            params=params,
            opt_state=jax.tree.map(_own, self.optimizer.init(params)),
            model_state=model_state,
            key=key,
            step=jnp.zeros((), jnp.int32),
            loss_scale=LossScale.start() if self.settings.compute_dtype == "float16" else None,
        )

    def _all_but_given(self, shapes: TrainState, params: Any, *others: Any) -> TrainState:
        """The rest of the state, as `shapes` has it. The optimizer sees no padding."""
        params = jax.tree.map(
            lambda x, true: resized(x, true.shape), params, true_shapes(shapes).params
        )
        leaves = jax.tree.leaves(_without_given(self._around(params, *others)))
        targets, treedef = flatten(_without_given(shapes))
        return treedef.unflatten(map(resized, leaves, (target.shape for target in targets)))


def _with_auto_axes(fun: Callable[..., TrainState], shapes: TrainState) -> Callable[..., Any]:
    """Run `fun` under Auto axes, since optimizers are not written for Explicit ones."""
    if not (axes := jax.sharding.get_abstract_mesh().explicit_axes):
        return fun
    return jax.sharding.auto_axes(fun, out_sharding=jax.tree.map(spec_of, shapes), axes=axes)


def _without_given(state: TrainState) -> TrainState:
    return state.replace(params=None, key=None, model_state=None)


def _shardings(state: TrainState, given: tuple[Any, Any, Any], placement: Placement) -> TrainState:
    """The state's shardings. A moment follows its parameter."""
    params, _, model_state = given
    leaders, leaves = jax.tree.leaves(params), jax.tree.leaves(state)
    pairs = ((x, leaders[at]) for at, found in followers(state).items() for x in found)
    moments = {x: divided_like(leaves[x], leader) for x, leader in pairs}
    specs = jax.tree.map(lambda _: P(), state).replace(
        params=jax.tree.map(spec_of, params),
        opt_state=jax.tree.map(lambda at: moments.get(at, P()), positions_of(state).opt_state),
        model_state=jax.tree.map(spec_of, model_state),
    )
    return jax.tree.map(
        lambda s: placement.sharding(P(placement.axis, *s) if placement.replicas else s), specs
    )


def _check(params: Any, key: Any, model_state: Any, placement: Placement) -> None:
    advice = "Keep it out of the state, and close over it."
    for name, tree in (("params", params), ("model_state", model_state)):
        check_arrays(tree, name, advice)
        placement.check_same_mesh(tree, name)
        for path, leaf in by_path(tree, name).items():
            if placement.replicas and data_dimension(leaf) is not None:
                raise ConfigError(
                    f'train_step: {path} is sharded over "{placement.axis}", but under NO_SYNC '
                    'each replica needs a whole copy. Replicate it, or use sync="synchronous".'
                )
    if not jax.tree.leaves(params):
        raise ConfigError("train_step: params holds no array, so there is nothing to train.")
    for path, leaf in by_path(params, "params").items():
        if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.inexact):
            raise ConfigError(
                f"train_step: {path} has dtype {dtype}, which has no gradient. "
                "Make it floating point, or move it to model_state. For an NNX model, "
                "jaxckpt.nnx.train_step does that."
            )
    if key is not None:
        typed = is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if not (key.ndim == 0 if typed else is_array(key) and key.dtype == np.uint32 and key.ndim):
            raise ConfigError(f"key: {key!r} is not one random key. Give jax.random.key(seed).")


def _on_device(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_on_host(leaf) else leaf


def _own(leaf: Any) -> jax.Array:
    """A copy of `leaf` that can be donated. Its type is not weak, so an update keeps that type."""
    array = jnp.array(leaf, copy=True)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array
