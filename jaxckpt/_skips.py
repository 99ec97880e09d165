"""Stopping a run in which every update is skipped."""

import dataclasses
from collections.abc import Sequence

from jaxckpt._errors import JaxckptError

MOST_IN_A_ROW = 100
_MOST_NAMED = 8


@dataclasses.dataclass
class Streak:
    """The updates skipped for their gradients since the last one that was applied."""

    length: int = 0
    leaves: set[int] = dataclasses.field(default_factory=set)  # Positions of the leaves at fault.

    def clear(self) -> None:
        self.length, self.leaves = 0, set()

    def check(self, caller: str, paths: Sequence[str]) -> None:
        """If the streak is too long, reset it and raise."""
        if self.length < MOST_IN_A_ROW:
            return
        length, names = self.length, [paths[at] for at in sorted(self.leaves)]
        others = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        self.clear()
        raise JaxckptError(
            f"{caller}: {length} updates in a row were skipped, because the gradient of "
            f"{', '.join(names[:_MOST_NAMED])}{others} is not finite, or far too large. The "
            "weights are as they were. Look for a NaN in the data, or a norm, root or logarithm of "
            "0 in the loss: jax.debug_nans finds the line. To train without such values, put "
            "optax.zero_nans() first in the optimizer's chain."
        )
