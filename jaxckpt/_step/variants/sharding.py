"""The variant in which each device of `"data"` holds a part of the state, or of the gradient.

The alternatives are the stages of Rajbhandari et al., "ZeRO" (2020), each with those before it: the
moments, the gradients, the frozen weights, and all weights.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxckpt._common.shardings import device_bytes, spec_of
from jaxckpt._common.trees import flatten
from jaxckpt._graph.graph import nbytes
from jaxckpt._search.lever import Remark
from jaxckpt._search.variant import Stage, Variant
from jaxckpt._step.inputs.placement import data_dimension, sharded_along
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import positions_of

_WHOLE_SHARE = 0.05  # The smallest leaves stay whole, until they add this much to a device's part.

Dimensions = tuple[tuple[int, int], ...]  # Pairs of a leaf's position and a dimension.


@dataclasses.dataclass(frozen=True)
class Sharding(Variant[StepProgram]):
    state: Dimensions
    gradients: Dimensions  # For the gradients whose weights stay whole.

    activity = "sharding the state"
    stored_as = "sharding"
    stage = Stage.FALLBACK
    places_state = True
    precedes_offload = True  # Devices share one host, whose link the estimate gives each in full.

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable["Sharding"]:
        job = program.job
        if not job.placement.synchronizes or job.placement.devices == 1:
            return []
        dims, positions = _dimensions(program), positions_of(job.state)
        free = dims.keys() & job.movable - program.changed_leaves
        params, moments = (jax.tree.leaves(x) for x in (positions.params, positions.opt_state))
        frozen = program.unchanged_leaves
        # Whole moments would have to gather a sharded gradient again.
        scatters = job.movable.issuperset(dims.keys() & moments)

        def stage(leaves: Collection[int], gradients: bool = scatters) -> "Sharding":
            sharded = free.intersection(leaves)
            trained = enumerate(job.frozen.trained(params) if gradients else ())
            return cls(
                state=tuple((at, dims[at]) for at in sorted(sharded)),
                gradients=tuple((i, dims[at]) for i, at in trained if at in dims.keys() - sharded),
            )

        found = [stage(moments), stage(moments + frozen), stage(moments + frozen + params)]
        if job.settings.microbatches != 1:  # Whole gradients are exchanged only once a step.
            found.insert(0, stage(moments, gradients=False))
        return [each for each in dict.fromkeys(found) if each.state or each.gradients]

    def build(self, program: StepProgram) -> StepProgram:
        """Shard the state. A leaf that is sharded already, as a saved plan may find, stays so."""
        (leaves, treedef), frozen = flatten(program.job.state), program.job.frozen
        for at, dim in self.state:
            if _is_whole(leaves[at], dim):
                leaves[at] = sharded_along(leaves[at], dim)
        state = treedef.unflatten(leaves)
        trained = frozen.trained(state.params)
        scatters = tuple((at, dim) for at, dim in self.gradients if _is_whole(trained[at], dim))
        job = program.job.with_same_loss(state=state)
        return dataclasses.replace(program.with_storage(scatters=scatters), job=job)

    def remarks(self) -> Iterator[Remark]:
        yield "sharded", "as the planner chose"


def _is_whole(leaf: Any, dim: int) -> bool:
    """Whether the data axis can shard `dim`: it shards none of `leaf`, and `dim` is unsharded."""
    return data_dimension(leaf) is None and not any(spec_of(leaf)[dim : dim + 1])


def _dimensions(program: StepProgram) -> dict[int, int]:
    """For each leaf of the state that can be sharded and is worth it, the best dimension."""
    state, devices = program.job.state, program.job.placement.devices
    sizes = np.sort([device_bytes(x) for x in jax.tree.leaves((state.params, state.model_state))])
    least_bytes = sizes[sizes.cumsum() >= _WHOLE_SHARE * sizes.sum() / devices][0]
    # A moment may be narrower than its weight, and goes with it all the same.
    shapes = {x.shape for x in jax.tree.leaves(state.params) if device_bytes(x) >= least_bytes}
    tile, found = program.target.hardware.tile, {}
    for at, leaf in enumerate(jax.tree.leaves(state)):
        if at in program.job.frozen.overwritten:  # The parameters come first in a state.
            continue
        if leaf.shape in shapes or device_bytes(leaf) >= least_bytes:
            found[at] = _best_dimension(leaf, devices, tile)
    return {at: dim for at, dim in found.items() if dim is not None}


def _best_dimension(leaf: Any, devices: int, tile: tuple[int, int]) -> int | None:
    """The divisible dimension whose shards are padded least. The earliest wins a draw, as it is
    gathered with no transpose. The first of three or more may count layers, and so comes last."""

    def rank(dim: int) -> tuple[bool, int]:
        shape = [size // devices if at == dim else size for at, size in enumerate(leaf.shape)]
        return dim == 0 and leaf.ndim > 2, nbytes(jax.ShapeDtypeStruct(shape, leaf.dtype), tile)

    even = (dim for dim, size in enumerate(leaf.shape) if size and size % devices == 0)
    return min((dim for dim in even if _is_whole(leaf, dim)), key=rank, default=None)
