"""One device's share of a weighted gradient, and its sum over devices."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxckpt import _compat
from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._common.trees import flatten
from jaxckpt._common.varying import AxisNames, vary
from jaxckpt._schedule.overlap import Overlap
from jaxckpt._update import add_maximum, times


@dataclasses.dataclass(frozen=True)
class Sync:
    """How gradients are summed over `axes`."""

    axes: AxisNames
    bucket_bytes: int | None  # None to reduce after the backward pass.
    # The positions of the leaves that the backward pass has reduce-scattered already.
    scattered: frozenset[int] = frozenset()
    # The leaves to scatter as soon as they are made: from a position to a dimension.
    scatters: Mapping[int, int] = dataclasses.field(default_factory=dict)
    together: bool = True  # The reductions after the backward pass all wait for its end.
    maxima: frozenset[int] = frozenset()  # The leaves that combine by their maximum instead.
    # For each leaf, the further axes of a layout over which it is still to be combined.
    further: Mapping[int, AxisNames] = dataclasses.field(default_factory=dict)

    def add_gradient(
        self,
        sums: Any,
        pull_back: Callable[[jax.Array], Any],
        value: jax.Array,
        weight: jax.Array | float,
        *,
        reduce: bool,
    ) -> Any:
        """Add `weight` times the gradient of `value` to `sums`, which may be None. With `reduce`,
        sum the result over devices."""
        backward, shapes = jax.make_jaxpr(pull_back, return_shape=True)(value)
        leaves, treedef = flatten(shapes)
        seed, factor = jnp.ones_like(value), weight
        if isinstance(weight, jax.Array) and _compat.uses_named_axes(backward.effects):
            # Collectives mix the devices' cotangents, so the weight must go into the seed.
            factor = jax.lax.pmean(weight, self.axes)
            seed = times(seed, weight / jnp.where(factor == 0, 1, factor))
        seed = vary(seed, self.axes)

        def add(total: Any, gradient: Any, own: jax.Array | float = weight) -> jax.Array:
            term = times(jnp.asarray(gradient, sum_dtype(jnp.result_type(gradient))), factor)
            if isinstance(own, jax.Array):  # A mean over no rows is NaN, and must add nothing.
                term = jnp.where((own == 0) & ~jnp.isfinite(term), 0, term)
            return vary(term if total is None else total + term, self.axes)

        totals: list[Any] = [None] * len(leaves) if sums is None else jax.tree.leaves(sums)
        whole = self._whole(totals)
        early = whole if reduce and self.bucket_bytes is not None else {}
        if early:
            gradients = Overlap(self.axes, self.bucket_bytes or 0, add).run(backward, [seed], early)
        else:
            gradients = jaxpr_as_fun(backward)(seed)

        def add_late(at: int, gradient: Any) -> jax.Array:
            if at in self.maxima:
                return add_maximum(totals[at], gradient, weight)
            if at not in self.scatters:
                return add(totals[at], gradient, weight if at in whole else factor)
            total, axis = totals[at], str(self.axes[0])
            shard = _compat.psum_scatter(add(None, gradient), axis, self.scatters[at])
            return shard if total is None else total + shard

        added = [g if at in early else add_late(at, g) for at, g in enumerate(gradients)]
        added = self._reduce(added) if reduce and not early else added
        return treedef.unflatten(self._finished(added) if reduce else added)

    def reduce(self, sums: Any) -> Any:
        """Combine `sums` over devices, after the backward pass."""
        leaves, treedef = flatten(sums)
        return treedef.unflatten(self._finished(self._reduce(leaves)))

    def _finished(self, leaves: Sequence[Any]) -> list[Any]:
        def finish(at: int, leaf: Any) -> Any:
            further = tuple(self.further.get(at, ()))
            if at in self.maxima:
                return jax.lax.pmax(leaf, (*self.axes, *further))
            return jax.lax.psum(leaf, further) if further else leaf

        return list(itertools.starmap(finish, enumerate(leaves)))

    def _reduce(self, leaves: Sequence[Any]) -> list[Any]:
        whole = self._whole(leaves)
        if self.together:
            reduced = jax.lax.psum(jax.lax.optimization_barrier(whole), self.axes)
        else:
            reduced = {at: jax.lax.psum(leaf, self.axes) for at, leaf in whole.items()}
        return [reduced.get(at, leaf) for at, leaf in enumerate(leaves)]

    def _whole(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """The leaves of which each device gets the whole sum, by position."""
        others = self.scattered | self.scatters.keys() | self.maxima
        return {at: leaf for at, leaf in enumerate(leaves) if at not in others}
