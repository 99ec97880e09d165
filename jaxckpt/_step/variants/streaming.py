"""The variant in which some of the state, or of the gradient, waits in host memory, and comes to
the device a part at a time. `_schedule/streaming/stream.py` does that.

The alternatives put ever more on the host, starting with what crosses least often for the memory
that it frees: the moments, the frozen weights, the gradients, and the weights.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxckpt._common.shardings import device_bytes, spec_of
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.variant import Stage, Variant
from jaxckpt._step.inputs.storage import part_bytes
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import positions_of
from jaxckpt._step.variants.early_update import EarlyUpdate

_KEPT_SHARE = 0.005  # The smallest leaves stay on the device, up to this share of the weights.
_STEP = 0.4  # Each alternative frees about this share of the weights' size more than the last.
_PARTS_AT_ONCE = 8  # About how many parts are in transfer at any time.


@dataclasses.dataclass(frozen=True)
class Streaming(Variant[StepProgram]):
    state: tuple[int, ...] | None  # None in files of format 2, for all of the optimizer's arrays.
    gradients: tuple[int, ...] = ()

    activity = "streaming from the host"
    stored_as = "offload_optimizer"  # Plan files store this name, so it must not change.
    stage = Stage.FALLBACK
    places_state = True

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable[Self]:
        if not program.target.hardware.host_bytes_per_second:
            return []
        job = program.job
        leaves, places = jax.tree.leaves(job.state), positions_of(job.state)
        sizes = [device_bytes(x) for x in leaves]
        params, others = jax.tree.leaves(places.params), jax.tree.leaves(places.model_state)
        frozen = program.unchanged_leaves
        weights = np.sort([sizes[at] for at in params + others])
        least = weights[weights.cumsum() >= _KEPT_SHARE * weights.sum()][0]

        def large(positions: Iterable[int]) -> list[int]:
            found = (at for at in positions if leaves[at].shape and 2 * sizes[at] >= least)
            return sorted(found, key=lambda at: -sizes[at])

        def own_spec(leaf: Any) -> Any:
            return job.placement.manual_spec(leaf) if job.placement.synchronizes else jax.P()

        def movable(positions: Iterable[int]) -> list[int]:
            return large(job.movable.intersection(positions) - program.storage.state_on_host)

        def steps(positions: Sequence[int]) -> Iterator[list[int]]:
            """Yield ever longer prefixes of `positions`."""
            levels = np.cumsum([sizes[at] for at in positions]) // (_STEP * weights.sum())
            for count, rise in enumerate(np.diff(levels, prepend=0), 1):
                if rise or count == len(positions):
                    yield list(positions[:count])

        # Unless `init` planned the step, the user's code may expect the weights on the device.
        moments = large(set(jax.tree.leaves(places.opt_state)) - program.storage.state_on_host)
        first = moments + movable(frozen)
        trained = movable(set(params) - set(frozen))
        gradient_of = {leaf: at for at, leaf in enumerate(job.frozen.trained(params))}
        # The sums on the host are not partitioned by the compiler.
        summed = large(at for at in gradient_of if spec_of(leaves[at]) == own_spec(leaves[at]))
        states = [*steps(moments), *(moments + x for x in steps(movable(frozen)))]
        states += [first + x for x in steps(trained)]
        ways = [(state, list[int]()) for state in states]
        if not job.settings.returns_gradient:
            ways += [(first, x) for x in steps(summed)]
            ways += [(first + x, summed) for x in steps(trained)]
        return [
            cls(tuple(sorted(state)), tuple(sorted(gradient_of[at] for at in gradients)))
            for state, gradients in ways
        ]

    def goes_with(self, other: Variant[Any]) -> bool:
        """Refuse to keep gradients on the host with an early update, which never has them all."""
        return not (self.gradients and isinstance(other, EarlyUpdate))

    def estimate(self, program: StepProgram) -> Estimate:
        """The parts in flight. The program itself counts the freed arguments and the transfers."""
        held = _PARTS_AT_ONCE * part_bytes(program.job.state)
        if self.gradients and program.microbatches == 1:  # Then all gradients are sums.
            held += program.gradient_bytes
        return Estimate(kept=held, peak=held)

    def build(self, program: StepProgram) -> StepProgram:
        state, shapes = self.state, program.job.state
        if state is None:
            moments = jax.tree.leaves(positions_of(shapes).opt_state)
            state = tuple(at for at in moments if jax.tree.leaves(shapes)[at].shape)
        return program.with_storage(
            state_on_host=program.storage.state_on_host.union(state),
            gradients_on_host=frozenset(self.gradients),
        )

    @classmethod
    def from_stored(cls, stored: Any) -> Self | None:
        return cls(None) if stored is True else super().from_stored(stored)
