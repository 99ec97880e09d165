"""Layouts that keep convolutions fast within a loop.

XLA's CPU compiler has a fast kernel for one layout only, and converts to it only outside loops.
Within a loop, the two convolutions of a gradient are ten times slower. So each tangent is written
in the layout that becomes the fast one when JAX transposes it. Other compilers fold the extra
transposes away.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.lax import ConvDimensionNumbers

from jaxckpt._graph.fast_tangents import with_tangents


def has_fast_layouts(eqn: Any) -> bool:
    if eqn.primitive.name != "conv_general_dilated":
        return False
    # JAX infers a result's Explicit sharding by position, and so only in the layout as written.
    params, types = eqn.params, [var.aval for var in (*eqn.invars, *eqn.outvars)]
    sharded = params["out_sharding"] is not None or any(any(t.sharding.spec) for t in types)
    return not sharded and params["feature_group_count"] * params["batch_group_count"] == 1


def in_fast_layouts(eqn: Any, operands: Sequence[Any]) -> jax.Array:
    rank = len(eqn.params["dimension_numbers"].lhs_spec)
    middle, front = range(1, rank - 1), range(rank - 2)
    # A layout lists the batch, feature and spatial dimensions. A kernel's lists the output, input
    # and spatial ones.
    nhwc, chwn = (0, rank - 1, *middle), (rank - 1, 0, *middle)
    hwio, hwoi = (rank - 1, rank - 2, *front), (rank - 2, rank - 1, *front)
    convolution = with_tangents(
        partial(_in_layout, eqn, ConvDimensionNumbers(nhwc, hwio, nhwc)),
        in_first=partial(_in_layout, eqn, ConvDimensionNumbers(nhwc, hwoi, nhwc)),
        in_second=partial(_in_layout, eqn, ConvDimensionNumbers(chwn, chwn, hwoi)),
    )
    return convolution(*operands)


def _in_layout(eqn: Any, layout: ConvDimensionNumbers, image: Any, kernel: Any) -> jax.Array:
    def moved(x: Any, old: Sequence[int], new: Sequence[int]) -> jax.Array:
        return jax.lax.transpose(x, np.array(old)[np.argsort(new)].tolist())

    own = eqn.params["dimension_numbers"]
    operands = moved(image, own[0], layout[0]), moved(kernel, own[1], layout[1])
    result = eqn.primitive.bind(*operands, **eqn.params | {"dimension_numbers": layout})
    return moved(result, layout[2], own[2])
