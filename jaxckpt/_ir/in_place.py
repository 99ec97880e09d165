"""Keeping an update of part of an array apart from what makes the update.

XLA's CPU compiler may fuse `x.at[1:].set(x[:-1])` into one loop that runs in place, and so reads
what it has just written (github.com/openxla/xla/issues/49176). It takes a reshape beside the
update, which slices and nested scans add. With a barrier, the update is made before it is written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt._common.barriers import cotangent_barrier


def without_overlap(
    name: str, bind: Callable[[Sequence[Any]], Sequence[Any]], operands: Sequence[Any]
) -> Sequence[Any]:
    """`bind(operands)`, which applies the primitive called `name`."""
    if name == "dynamic_slice":  # Its transpose is such an update.
        return cotangent_barrier(list(bind(operands)))
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        update, operands = 1 if name == "dynamic_update_slice" else 2, list(operands)
        operands[update] = jax.lax.optimization_barrier(operands[update])
    return bind(operands)
