"""The variant in which each device of `"data"` holds a part of the state, or of the gradient.

The alternatives are the stages of Rajbhandari et al., "ZeRO" (2020), each with those before it: the
moments, the gradients, the frozen weights, and all weights. After those come the same stages with
the leaves that must be padded, and then with a layout's further axes.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxckpt._axes.split import Split
from jaxckpt._common.shardings import device_bytes, spec_of
from jaxckpt._common.trees import flatten
from jaxckpt._graph.graph import nbytes
from jaxckpt._search.lever import Remark
from jaxckpt._search.variant import Stage, Variant
from jaxckpt._step.inputs.placement import dimension_on, sharded_along
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import followers, positions_of

_WHOLE_SHARE = 0.05  # The smallest leaves stay whole, until they add this much to a device's part.

Dimensions = tuple[tuple[int, int], ...]  # Pairs of a leaf's position and a dimension.


@dataclasses.dataclass(frozen=True)
class Sharding(Variant[StepProgram]):
    state: Dimensions
    gradients: Dimensions  # For the gradients whose weights stay whole.
    further: tuple[tuple[str, Dimensions], ...] = ()  # As `state`, for other axes of the mesh.

    activity = "sharding the state"
    stored_as = "sharding"
    stage = Stage.FALLBACK
    places_state = True
    precedes_offload = True  # Estimates overrate offloading: devices share the host's link.

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable["Sharding"]:
        job, found = program.job, list[Sharding]()
        if job.placement.synchronizes and job.placement.devices > 1:
            split = job.placement.split
            found += cls._stages(program, _dimensions(program, split))
            if job.may_pad and not job.settings.returns_gradient:  # A snapshot would hold padding.
                found += cls._stages(program, _dimensions(program, split, may_pad=True))
        others = [x for x in job.placement.splits if x.axis != job.placement.axis]
        last = found[-1] if found else cls((), ())
        for split in others:
            dims = _dimensions(last.build(program), split)
            free = dims.keys() & job.movable - program.changed_leaves
            more = str(split.axis), tuple((at, dims[at]) for at in sorted(free))
            last = dataclasses.replace(last, further=(*last.further, more)) if free else last
        found = list(dict.fromkeys([*found, last]))
        return [each for each in found if each.state or each.gradients or each.further]

    @classmethod
    def _stages(cls, program: StepProgram, dims: dict[int, int]) -> list["Sharding"]:
        job, leaves = program.job, jax.tree.leaves(program.job.state)
        positions = positions_of(job.state)
        even = {
            at for at, dim in dims.items() if job.placement.split.divides(leaves[at].shape[dim])
        }
        free = dims.keys() & job.movable - program.changed_leaves
        params, moments = (jax.tree.leaves(x) for x in (positions.params, positions.opt_state))
        frozen = program.unchanged_leaves
        # Whole moments would have to gather a sharded gradient again.
        scatters = job.movable.issuperset(dims.keys() & moments)

        def stage(some: Collection[int], gradients: bool = scatters) -> "Sharding":
            sharded = free.intersection(some)
            trained = enumerate(job.frozen.trained(params) if gradients else ())
            return cls(
                state=tuple((at, dims[at]) for at in sorted(sharded)),
                gradients=tuple((i, dims[at]) for i, at in trained if at in even - sharded),
            )

        found = [stage(moments), stage(moments + frozen), stage(moments + frozen + params)]
        if job.settings.microbatches != 1:  # Whole gradients are exchanged only once a step.
            found.insert(0, stage(moments, gradients=False))
        return found

    def build(self, program: StepProgram) -> StepProgram:
        """Shard the state. A leaf that is sharded already, as a saved plan may find, stays so."""
        (leaves, treedef), frozen = flatten(program.job.state), program.job.frozen
        data = program.job.placement.axis
        for axis, dims in ((data, self.state), *self.further):
            for at, dim in dims:
                if _is_whole(leaves[at], dim, axis):
                    leaves[at] = sharded_along(leaves[at], dim, axis)
        state = treedef.unflatten(leaves)
        trained = frozen.trained(state.params)
        scatters = tuple(x for x in self.gradients if _is_whole(trained[x[0]], x[1], data))
        job = program.job.with_same_loss(state=state)
        return dataclasses.replace(program.with_storage(scatters=scatters), job=job)

    def remarks(self) -> Iterator[Remark]:
        yield "sharded", "as the planner chose"


def _is_whole(leaf: Any, dim: int, axis: str | None) -> bool:
    """Whether `axis` can shard `dim`: it shards none of `leaf`, and `dim` is unsharded."""
    return dimension_on(leaf, axis) is None and not any(spec_of(leaf)[dim : dim + 1])


def _dimensions(program: StepProgram, split: Split, may_pad: bool = False) -> dict[int, int]:
    """For each leaf of the state that can be sharded and is worth it, the best dimension."""
    state, devices = program.job.state, split.count
    sizes = np.sort([device_bytes(x) for x in jax.tree.leaves((state.params, state.model_state))])
    least_bytes = sizes[sizes.cumsum() >= _WHOLE_SHARE * sizes.sum() / devices][0]
    # A moment is sharded with its weight, even if a narrower dtype makes it small.
    shapes = {x.shape for x in jax.tree.leaves(state.params) if device_bytes(x) >= least_bytes}
    tile, found = program.target.hardware.tile, {}
    for at, leaf in enumerate(jax.tree.leaves(state)):
        if at in program.job.frozen.overwritten:  # The parameters come first in a state.
            continue
        if leaf.shape in shapes or device_bytes(leaf) >= least_bytes:
            found[at] = _best_dimension(leaf, split, tile, may_pad)
    leaves = jax.tree.leaves(state)
    for leader, others in followers(state).items():  # Compact scales follow their moment.
        for at in (at for at in others if leaves[at].shape != leaves[leader].shape):
            dim = found.get(leader)
            is_alike = dim is not None and leaves[at].shape[dim] == leaves[leader].shape[dim]
            fits = dim is not None and (is_alike or split.divides(leaves[at].shape[dim]))
            found[at] = dim if fits and _is_whole(leaves[at], dim or 0, split.axis) else None
    return {at: dim for at, dim in found.items() if dim is not None}


def _best_dimension(leaf: Any, split: Split, tile: tuple[int, int], may_pad: bool) -> int | None:
    """The divisible dimension whose shards are padded least. The earliest wins a tie, as it is
    gathered with no transpose. The first of three or more may count layers, and so comes last."""

    def rank(dim: int) -> tuple[bool, int]:
        part = split.part_type(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), dim)
        return dim == 0 and leaf.ndim > 2, nbytes(part, tile)

    free = [dim for dim in range(leaf.ndim) if _is_whole(leaf, dim, split.axis)]
    even = [dim for dim in free if split.divides(leaf.shape[dim])]
    uneven = [dim for dim in free if may_pad and split.can_split(leaf.shape[dim])]
    return min(even or uneven, key=rank, default=None)
