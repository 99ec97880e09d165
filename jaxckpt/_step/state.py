"""The state of a training run."""

import dataclasses
from typing import Any

import jax
import optax

from jaxckpt._common.trees import by_path, is_array, structure_of
from jaxckpt._errors import ConfigError
from jaxckpt._loss_scale import LossScale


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

    Examples:
        >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
        >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
        >>> int(state.step), state.key
        (0, None)
    """

    params: Any
    opt_state: optax.OptState
    model_state: Any
    key: jax.Array | None
    step: jax.Array
    loss_scale: LossScale | None = None

    def replace(self, **changes: Any) -> "TrainState":
        """A copy with some fields changed.

        Args:
            **changes: The new values, by the fields' names.

        Returns:
            The copy. It shares the other fields' arrays.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
            >>> float(state.replace(params=jnp.ones(())).params)
            1.0
        """
        return dataclasses.replace(self, **changes)


def positions_of(state: TrainState) -> TrainState:
    """`state`, with each leaf's position among all its leaves."""
    treedef = structure_of(state)
    return treedef.unflatten(range(treedef.num_leaves))


def check_arrays(tree: Any, name: str, advice: str) -> None:
    for path, leaf in by_path(tree, name).items():
        if not (is_array(leaf) or isinstance(leaf, bool | int | float | complex)):
            raise ConfigError(
                f"train_step: {path} is a {type(leaf).__name__}, not an array. {advice}"
            )
