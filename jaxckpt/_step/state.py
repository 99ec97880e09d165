"""The state of a training run."""

import dataclasses
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax

from jaxckpt._common.trees import by_path, flatten, is_array, structure_of
from jaxckpt._compact.leaders import leaders_of
from jaxckpt._errors import ConfigError
from jaxckpt._graph.axis_rules import Shape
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedState(TrainState):
    """A state in which some leaves end in zeros, so that the devices divide them."""

    # For each of those leaves: its path, its shape, and its shape without the zeros.
    padding: tuple[tuple[str, Shape, Shape], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    alive: ClassVar[MutableMapping[int, "PaddedState"]] = weakref.WeakValueDictionary()  # By id.

    def __post_init__(self) -> None:
        self.alive[id(self)] = self


def positions_of(state: TrainState) -> TrainState:
    """A state like `state`, in which each leaf is its own position among the leaves."""
    treedef = structure_of(state)
    return treedef.unflatten(range(treedef.num_leaves))


def followers(state: TrainState) -> dict[int, list[int]]:
    """For each parameter, its leaves in the optimizer's state. All are given by position."""
    count = len(jax.tree.leaves(state.params))  # They come first in a state.
    found: dict[int, list[int]] = {at: [] for at in range(count)}
    for at, leader in leaders_of(state.params, state.opt_state).items():
        found[leader].append(count + at)
    return found


class Edited(NamedTuple):
    """What a loss gives as its `model_state` if it has also written to its parameters."""

    model_state: Any
    params: Any


def changeable(state: TrainState) -> list[Any]:
    """The leaves that a loss may change."""
    return jax.tree.leaves(Edited(state.model_state, state.params))


def parted_changes(state: TrainState, changed: Mapping[int, Any]) -> Edited:
    """Divide changes, by position in `changeable`, between the model state and the parameters."""
    count = len(jax.tree.leaves(state.model_state))
    return Edited(
        {at: leaf for at, leaf in changed.items() if at < count},
        {at - count: leaf for at, leaf in changed.items() if at >= count},
    )


def with_changes(tree: Any, changed: Mapping[int, jax.Array]) -> Any:
    leaves, treedef = flatten(tree)
    return treedef.unflatten(changed.get(at, leaf) for at, leaf in enumerate(leaves))


def check_arrays(tree: Any, name: str, advice: str) -> None:
    for path, leaf in by_path(tree, name).items():
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUTMm":
            raise ConfigError(f"train_step: {path} has dtype {leaf.dtype}, not numbers. {advice}")
        if not (is_array(leaf) or isinstance(leaf, bool | int | float | complex)):
            raise ConfigError(
                f"train_step: {path} is a {type(leaf).__name__}, not an array. {advice}"
            )
