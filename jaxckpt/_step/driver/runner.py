"""Running a compiled step."""

import dataclasses
import functools
from typing import Any

import jax

from jaxckpt._common.trees import flatten, structure_of
from jaxckpt._step.driver.donating import sparing
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.moving import is_in_place, moved
from jaxckpt._step.state import TrainState


@dataclasses.dataclass(frozen=True)
class Runner:
    """A compiled program, and where its arguments must lie. It holds no function of the user's."""

    compiled: jax.stages.Compiled
    stored_state: TrainState  # Shapes.
    feeding: Feeding | None  # With None, the batch stays where it is.
    spared: list[int]  # The positions of the state's leaves that stay valid.

    @functools.cached_property
    def _treedef(self) -> Any:
        return structure_of(self.stored_state)

    def __call__(self, state: TrainState, batch: Any) -> Any:
        state = sparing(state, self._treedef, self.spared) if self.spared else state
        return self.compiled(state, batch if self.feeding is None else self.feeding.placed(batch))

    def evaluate(self, state: TrainState, batch: Any) -> Any:
        """Run on a copy of the state if a leaf is not in its place. `state` stays as it is."""
        if is_elsewhere(state, self.stored_state):
            state = moved_state(state, self.stored_state, take=False)
        return self(self._treedef.unflatten(jax.tree.leaves(state)), batch)


def is_elsewhere(state: TrainState, shapes: TrainState) -> bool:
    return not all(map(is_in_place, *map(jax.tree.leaves, (state, shapes))))


def moved_state(state: TrainState, shapes: TrainState, take: bool) -> TrainState:
    targets, treedef = flatten(shapes)
    return treedef.unflatten(moved(jax.tree.leaves(state), targets, take=take))
