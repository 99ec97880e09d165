"""The first state of a run: checked, copied and placed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import spec_of
from jaxckpt._common.trees import by_path, flatten, is_array
from jaxckpt._errors import ConfigError
from jaxckpt._loss_scale import LossScale
from jaxckpt._settings import StepSettings
from jaxckpt._step.placement import DATA, Placement, data_dimension
from jaxckpt._step.state import TrainState, check_arrays
from jaxckpt._targets.target import find_target


def first_state(
    given: tuple[Any, Any, Any],
    optimizer: optax.GradientTransformation,
    settings: StepSettings,
    placement: Placement,
) -> TrainState:
    """The state for the `given` parameters, key and model state. Shapes give a state of shapes."""
    _check(*given, placement)

    def make(params: Any, key: Any, model_state: Any) -> TrainState:
        params = jax.tree.map(_own, params)
        if settings.compute_dtype is not None:  # These are the master weights.
            params = jax.tree.map(lambda leaf: leaf.astype(sum_dtype(leaf.dtype)), params)
        return TrainState(
            params=params,
            opt_state=_own_all(lambda: optimizer.init(params)),
            model_state=jax.tree.map(_own, model_state),
            key=jax.tree.map(_own, key),
            step=jnp.zeros((), jnp.int32),
            loss_scale=LossScale.start() if settings.compute_dtype == "float16" else None,
        )

    def make_replicas(*given: Any) -> TrainState:
        state = make(*given)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (placement.devices, *x.shape)), state)

    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(given))
    if placement.mesh is None:
        return jax.eval_shape(make, *given) if abstract else make(*given)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    build = make_replicas if placement.replicas else make
    if traced:
        return build(*given)
    shapes = Placement(placement.mesh, data_parallel=False, replicas=False).state_shapes(given)
    with placement.context():
        shardings = _shardings(jax.eval_shape(make, *shapes), shapes, placement)
        # Under `jit`, each device makes its own part only.
        start = jax.jit(build, out_shardings=shardings)
        if abstract or not find_target(mesh=placement.mesh).present:
            return start.eval_shape(*shapes)
        placed = jax.device_put(given, jax.tree.map(lambda shape: shape.sharding, shapes))
        return _own_all(lambda: start(*placed))


def _shardings(state: TrainState, given: tuple[Any, Any, Any], placement: Placement) -> TrainState:
    """A leaf of the optimizer's state follows the parameter whose shape and path it ends with."""
    params, _, model_state = given
    leaders = {(path, x.shape): spec_of(x) for path, x in jax.tree.leaves_with_path(params)}

    def follow(path: tuple[Any, ...], leaf: Any) -> P:
        endings = ((path[at:], leaf.shape) for at in range(len(path) + 1))
        return next((leaders[ending] for ending in endings if ending in leaders), P())

    specs = jax.tree.map(lambda _: P(), state).replace(
        params=jax.tree.map(spec_of, params),
        opt_state=jax.tree.map_with_path(follow, state.opt_state),
        model_state=jax.tree.map(spec_of, model_state),
    )
    return jax.tree.map(
        lambda s: placement.sharding(P(DATA, *s) if placement.replicas else s), specs
    )


def _check(params: Any, key: Any, model_state: Any, placement: Placement) -> None:
    advice = "Keep it out of the state, and close over it."
    for name, tree in (("params", params), ("model_state", model_state)):
        check_arrays(tree, name, advice)
        placement.check_same_mesh(tree, name)
        for path, leaf in by_path(tree, name).items():
            if placement.replicas and data_dimension(leaf) is not None:
                raise ConfigError(
                    f'train_step: {path} is sharded over "data", but under NO_SYNC each replica '
                    'needs a whole copy. Replicate it, or use sync="synchronous".'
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


def _own(leaf: Any) -> jax.Array:
    """A copy that can be donated, of a type that an update leaves as it is."""
    array = jnp.array(leaf, copy=True)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _own_all(make: Callable[[], Any]) -> Any:
    """`_own` for each leaf of the tree that `make()` returns, with one spare copy at a time."""
    leaves, treedef = flatten(make())
    for at, leaf in enumerate(leaves):
        leaves[at] = _own(leaf)
    return treedef.unflatten(leaves)
