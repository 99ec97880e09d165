"""Which leaves of a compact state a step updates in loops."""

import jax

from jaxckpt._common.shardings import device_bytes, spec_of
from jaxckpt._compact.leaf_loops import PART_SIZES, LeafLoops
from jaxckpt._compact.packing import compact_states
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._step.inputs.storage import Storage
from jaxckpt._step.program.job import Job
from jaxckpt._step.state import followers


def leaf_loops(job: Job, storage: Storage, loss: Graph, is_early: bool) -> list[Rewrite]:
    """The rewrite that updates large compact leaves in loops, if any. It leaves out host leaves,
    which streaming divides, stacks that an early update divides into layers, and leaves that the
    compiler shards, which no loop can divide."""
    placement, platform = job.placement, job.target.hardware.platform
    if not compact_states(job.state.opt_state):
        return []
    if job.evaluates or placement.replicas or storage.gradients_on_host:
        return []
    leaves, manual = jax.tree.leaves(job.state), placement.manual_axes
    layers = {(node.flow.trips,) for node in loss.nodes if is_early and node.flow.trips > 1}
    groups = [
        [at, *others]
        for at, others in followers(job.state).items()
        if device_bytes(leaves[at]) >= 2 * PART_SIZES[platform] * leaves[at].dtype.itemsize
        and leaves[at].shape[:1] not in layers
        and storage.state_on_host.isdisjoint([at, *others])
        and set(jax.tree.leaves(tuple(spec_of(leaves[at])))) <= set(manual)
    ]
    return [LeafLoops(groups, platform)] if groups else []
