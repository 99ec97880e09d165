"""The state of a training run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt._errors import ConfigError
from jaxckpt._graph.trace import is_array
from jaxckpt._loss_scale import LossScale
from jaxckpt._trees import by_path, flatten


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """All that a training step carries from one update to the next, as a pytree of arrays.

    Attributes:
        params: The parameters.
        opt_state: The optimizer's state.
        model_state: What the loss reads or changes but the optimizer does not, or None.
        key: The random key, or None.
        step: How many updates were applied. Skipped ones do not count.
        loss_scale: The dynamic loss scale when computing in float16, and otherwise None.
    """

    params: Any
    opt_state: optax.OptState
    model_state: Any
    key: jax.Array | None
    step: jax.Array
    loss_scale: LossScale | None = None

    def replace(self, **changes: Any) -> "TrainState":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


def check_arrays(tree: Any, name: str, advice: str) -> None:
    for path, leaf in by_path(tree, name).items():
        if not (is_array(leaf) or isinstance(leaf, bool | int | float | complex)):
            raise ConfigError(
                f"train_step: {path} is a {type(leaf).__name__}, not an array. {advice}"
            )


def check_start(params: Any, key: Any, model_state: Any) -> None:
    advice = "Keep it out of the state: close over it, as equinox.partition or nnx.split allow."
    check_arrays(params, "params", advice)
    check_arrays(model_state, "model_state", advice)
    if not jax.tree.leaves(params):
        raise ConfigError("train_step: params holds no array, so there is nothing to train.")
    for path, leaf in by_path(params, "params").items():
        if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.inexact):
            raise ConfigError(
                f"train_step: {path} has dtype {dtype}, which has no gradient. "
                "Make it floating point, or move it to model_state."
            )
    if key is not None:
        typed = is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if not (key.ndim == 0 if typed else is_array(key) and key.dtype == np.uint32 and key.ndim):
            raise ConfigError(f"key: {key!r} is not one random key. Give jax.random.key(seed).")


def own(leaf: Any) -> jax.Array:
    """A copy that can be donated, of a type that an update leaves as it is."""
    array = jnp.array(leaf, copy=True)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def own_all(make: Callable[[], Any]) -> Any:
    """`own` for each leaf of the tree that `make()` returns, with one spare copy at a time."""
    leaves, treedef = flatten(make())
    for at, leaf in enumerate(leaves):
        leaves[at] = own(leaf)
    return treedef.unflatten(leaves)
