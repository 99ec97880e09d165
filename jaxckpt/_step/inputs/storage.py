"""Where a step stores its state and its gradient, and how what is on the host is streamed."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.shardings import device_bytes, is_on_host, spec_of
from jaxckpt._common.trees import flatten
from jaxckpt._graph.rewrite import rewritten
from jaxckpt._schedule.streaming.stream import Place, Stream
from jaxckpt._step.inputs.placement import sharded_along
from jaxckpt._step.state import TrainState
from jaxckpt._targets.target import Target

_PARTS = 128  # Streaming moves parts of the weights' total size divided by this.


@dataclasses.dataclass(frozen=True)
class Storage:
    """Which leaves are on the host, and which gradients are scattered, all by position."""

    state_on_host: frozenset[int] = frozenset()
    gradients_on_host: frozenset[int] = frozenset()
    # The gradients that are sharded though their weights are not: a position and a dimension each.
    scatters: tuple[tuple[int, int], ...] = ()

    @classmethod
    def as_in(cls, state: TrainState) -> "Storage":
        return cls(frozenset(at for at, x in enumerate(jax.tree.leaves(state)) if is_on_host(x)))

    @property
    def uses_host(self) -> bool:
        return bool(self.state_on_host or self.gradients_on_host)

    @property
    def moves_gradients(self) -> bool:
        """Whether some gradient goes to the host, or to its shards, as soon as it is made."""
        return bool(self.scatters or self.gradients_on_host)

    def gradients(self, trained: Sequence[Any]) -> list[Any]:
        """The shapes of the summed gradient of the `trained` weights."""
        shapes = [leaf.update(dtype=sum_dtype(leaf.dtype)) for leaf in trained]
        for at, dim in self.scatters:
            shapes[at] = sharded_along(shapes[at], dim)
        return shapes


def on_host(tree: Any, positions: frozenset[int], target: Target) -> Any:
    """The shapes in `tree`, with the leaves at `positions` in host memory."""
    leaves, treedef = flatten(tree)
    return treedef.unflatten(
        x.update(sharding=target.on_host(x.sharding)) if at in positions else x
        for at, x in enumerate(leaves)
    )


def part_bytes(state: TrainState) -> int:
    return max(device_bytes((state.params, state.model_state)) // _PARTS, 1)


def indivisible(shapes: Any, manual_axes: Collection[str] = ()) -> list[int]:
    """The positions of the leaves that stream whole, since the compiler shards their first axis."""

    def is_spread(leaf: Any) -> bool:
        return any(axis not in manual_axes for axis in jax.tree.leaves(tuple(spec_of(leaf))[:1]))

    return [at for at, leaf in enumerate(jax.tree.leaves(shapes)) if is_spread(leaf)]


def streamed(
    fun: Callable[..., Any], results: Any, size: int, given: Any = ()
) -> Callable[..., Any]:
    """Rewrite `fun` to stream its host arguments and results in parts of `size` bytes. `given` and
    `results` are their shapes."""
    if not any(map(is_on_host, jax.tree.leaves((results, given)))):
        return fun
    whole = indivisible(results)
    leaves = enumerate(jax.tree.leaves(results))
    places = [Place(is_on_host(leaf), is_divisible=at not in whole) for at, leaf in leaves]
    return rewritten(fun, [Stream(places, size, indivisible(given))])
