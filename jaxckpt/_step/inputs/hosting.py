"""Which of a step's arrays wait in host memory, and what it costs to bring them to the device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._common.shardings import device_bytes, is_on_host, spec_of
from jaxckpt._common.trees import flatten
from jaxckpt._schedule.streaming.stream import Place, streamed
from jaxckpt._step.inputs.placement import data_axis
from jaxckpt._step.state import TrainState, positions_of
from jaxckpt._targets.target import Target

_PARTS = 128  # A part, which is what is streamed at a time, is the weights' size over this.


@dataclasses.dataclass(frozen=True)
class Hosting:
    """Leaves by position: among those of the state, and among those of the gradient."""

    state: frozenset[int] = frozenset()
    gradients: frozenset[int] = frozenset()

    @classmethod
    def as_in(cls, state: TrainState) -> "Hosting":
        return cls(frozenset(at for at, x in enumerate(jax.tree.leaves(state)) if is_on_host(x)))

    def __bool__(self) -> bool:
        return bool(self.state or self.gradients)

    def __or__(self, other: "Hosting") -> "Hosting":
        return Hosting(self.state | other.state, self.gradients | other.gradients)

    def crossing_bytes(
        self,
        state: TrainState,
        gradients: list[Any],
        unchanged: frozenset[int],
        runs: int,
        passes: int,
    ) -> int:
        """An estimate for one step, of that many `runs` of the loss with backward `passes` each.
        The parameters at `unchanged` are never written."""
        places, leaves = positions_of(state), jax.tree.leaves(state)
        params, others = jax.tree.leaves(places.params), jax.tree.leaves(places.model_state)
        read = self.state.intersection(params + others)
        updated = self.state.difference(others, (params[at] for at in unchanged))
        # A sum is cleared, added to in each run, and read twice for its norm and once to update.
        return (
            runs * (1 + passes) * device_bytes([leaves[at] for at in read])
            + 2 * device_bytes([leaves[at] for at in updated])
            + (2 * runs + 4) * device_bytes([gradients[at] for at in self.gradients])
        )


def on_host(tree: Any, positions: frozenset[int], target: Target) -> Any:
    """Shapes, with those leaves in host memory."""
    leaves, treedef = flatten(tree)
    return treedef.unflatten(
        x.update(sharding=target.on_host(x.sharding)) if at in positions else x
        for at, x in enumerate(leaves)
    )


def part_bytes(state: TrainState) -> int:
    return max(device_bytes((state.params, state.model_state)) // _PARTS, 1)


def indivisible(shapes: Any, data_is_manual: bool) -> list[int]:
    """The leaves whose rows the compiler spreads over devices, so that none has a run of them."""

    def is_spread(leaf: Any) -> bool:
        axes = set(jax.tree.leaves(tuple(spec_of(leaf))[:1]))
        return bool(axes and axes - {data_axis(leaf.sharding.mesh) if data_is_manual else None})

    return [at for at, leaf in enumerate(jax.tree.leaves(shapes)) if is_spread(leaf)]


def making(fun: Callable[..., Any], results: Any, size: int, given: Any = ()) -> Callable[..., Any]:
    """`fun(*given)`, which makes those of its `results` that are for the host in parts of `size`.
    Both are shapes."""
    if not any(map(is_on_host, jax.tree.leaves((results, given)))):
        return fun
    whole = indivisible(results, data_is_manual=False)
    leaves = enumerate(jax.tree.leaves(results))
    places = [Place(is_on_host(leaf), is_divisible=at not in whole) for at, leaf in leaves]
    return streamed(fun, places, size, indivisible(given, data_is_manual=False))


def reading_from_host(
    fun: Callable[..., Any], stored: TrainState, data_is_manual: bool
) -> Callable[..., Any]:
    """`fun(state, batch)`, which returns no state, for one like `stored`."""
    if not any(map(is_on_host, jax.tree.leaves(stored))):
        return fun
    return streamed(fun, [], part_bytes(stored), indivisible(stored, data_is_manual))


def streaming_step(
    step: Callable[..., Any], stored: TrainState, data_is_manual: bool
) -> Callable[..., Any]:
    """`step(state, batch)`, whose first result is the next state, for a state like `stored`."""
    places = [Place(is_on_host(leaf), at) for at, leaf in enumerate(jax.tree.leaves(stored))]
    return streamed(step, places, part_bytes(stored), indivisible(stored, data_is_manual))
