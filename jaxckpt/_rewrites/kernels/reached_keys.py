"""A kernel for queries that are given with their positions, as one device's share of a row is.

The forward pass skips the keys beyond each query's range, but the backward pass visits every key.
So the backward pass runs on a few groups of queries, each with only the keys that it can reach.
"""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel, Made
from jaxckpt._rewrites.kernels.ranges import FARTHEST


class Group(NamedTuple):
    """Queries that lie side by side, and whose positions rise."""

    first: int
    stop: int
    keys: int  # How many keys they can reach, from the earliest that the first of them sees.


@dataclasses.dataclass(frozen=True)
class OnReachedKeys(Kernel):
    kernel: Kernel
    groups: tuple[Group, ...]

    @property
    def title(self) -> str:  # type: ignore[override]
        return self.kernel.title

    @property
    def platform(self) -> str:  # type: ignore[override]
        return self.kernel.platform

    @property
    def backward_slowdown(self) -> float:  # type: ignore[override]
        return self.kernel.backward_slowdown

    @classmethod
    def fitted(cls, device: Any, is_present: bool, form: Form, types: Heads) -> None:
        """Return None: this wrapper is built around a kernel that has been fitted already."""

    def runs_on(self, device: Any) -> bool:
        return self.kernel.runs_on(device)

    def lowering(self) -> contextlib.AbstractContextManager[Any]:
        return self.kernel.lowering()

    def takes_batch(self, heads: Heads) -> jax.Array | None:
        return self.kernel.takes_batch(heads)

    def forward(self, form: Form, heads: Heads) -> Made:
        return self.kernel.forward(form, heads)

    def backward(self, form: Form, heads: Heads, made: Made, cotangent: Any) -> tuple[Any, ...]:
        def parts(*arrays: Any) -> list[Heads]:
            return [_part(form, heads.with_arrays(*arrays), group) for group in self.groups]

        found = []
        for part, (first, stop, _) in zip(parts(*heads[:3]), self.groups, strict=True):
            own = Made(made.result[:, first:stop], made.log_totals[..., first:stop])
            found.append(self.kernel.backward(form, part, own, cotangent[:, first:stop]))
        pull_back = jax.vjp(lambda *arrays: [part[:3] for part in parts(*arrays)], *heads[:3])[1]
        return tuple(pull_back(found))


def _part(form: Form, heads: Heads, group: Group) -> Heads:
    start: Any = 0
    if form.behind < math.inf:
        earliest = heads.positions[0, group.first] - int(min(form.behind, FARTHEST))
        start = jnp.clip(earliest, 0, heads.lengths[1] - group.keys)

    def of_queries(x: Any) -> Any:
        return None if x is None else x[:, group.first : group.stop]

    def of_keys(x: Any) -> Any:
        return None if x is None else jax.lax.dynamic_slice_in_dim(x, start, group.keys, 1)

    return Heads(
        query=of_queries(heads.query),
        key=of_keys(heads.key),
        value=of_keys(heads.value),
        query_ids=of_queries(heads.query_ids),
        key_ids=of_keys(heads.key_ids),
        valid_queries=of_queries(heads.valid_queries),
        valid_keys=of_keys(heads.valid_keys),
        positions=of_queries(heads.positions) - start,
    )
