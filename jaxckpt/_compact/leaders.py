"""Which parameter each leaf of an optimizer's state belongs to."""

from typing import Any

import jax
import numpy as np

from jaxckpt._common.trees import structure_of
from jaxckpt._compact.packing import compact_states


def leaders_of(params: Any, opt_state: Any) -> dict[int, int]:
    """Map positions in `opt_state` to positions in `params`. A leaf belongs to the parameter that
    has its shape, and whose path ends the leaf's path. Scales belong where their moment does."""
    leaves = jax.tree.leaves_with_path(params)
    known, found = {(path, np.shape(x)): at for at, (path, x) in enumerate(leaves)}, {}
    for at, (path, leaf) in enumerate(jax.tree.leaves_with_path(opt_state)):
        endings = ((path[start:], np.shape(leaf)) for start in range(len(path) + 1))
        if (ending := next(filter(known.__contains__, endings), None)) is not None:
            found[at] = known[ending]
    treedef = structure_of(opt_state)
    for state in compact_states(treedef.unflatten(range(treedef.num_leaves))):
        for moment, scales in zip(jax.tree.leaves(state.inner_state), state.scales, strict=True):
            for at in jax.tree.leaves(scales):
                found.pop(at, None)
                found |= {at: found[moment]} if moment in found else {}
    return found
