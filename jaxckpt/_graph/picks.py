"""Picking one entry of each long row, as a cross-entropy picks each label's logit.

JAX's derivative of that gather scatters into an array of zeros as large as the logits, which the
next operations then read. A comparison with each entry's position gives the same cotangent, and
the compiler fuses it into those readers, so that array is never made.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxckpt import _compat

_LONG_ROW = 1024


def picks_from_rows(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is such a gather, with its indices and its result in the order of the rows."""
    if eqn.primitive.name != "gather":
        return False
    operands: list[Any] = [var.aval for var in eqn.invars]
    (table, indices), numbers = operands, eqn.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or set(eqn.params["slice_sizes"]) != {1}:
        return False
    length = table.shape[numbers.start_index_map[0]]
    paired = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    rows = [size for dim, size in enumerate(table.shape) if dim in paired[0]]
    return (
        length >= _LONG_ROW
        and table.size == length * indices.size == length * math.prod(rows)
        and all(list(dims) == sorted(dims) for dims in paired)
        and jnp.issubdtype(table.dtype, jnp.floating)
        and indices.dtype in (jnp.int32, jnp.int64)
        and not (any(table.sharding.spec) or any(indices.sharding.spec))
    )


def with_dense_derivative(
    params: Any, bind: Callable[[Sequence[Any]], Sequence[Any]], operands: Sequence[Any]
) -> list[Any]:
    (dim,) = params["dimension_numbers"].start_index_map
    clips = params["mode"].name == "CLIP"  # In any other mode, JAX's scatter drops a stray index.

    def densely(table: Any, indices: Any) -> jax.Array:
        shape = list(table.shape)
        shape[dim] = 1
        indices = jnp.clip(indices, 0, table.shape[dim] - 1) if clips else indices
        positions = jax.lax.broadcasted_iota(indices.dtype, table.shape, dim)
        return jnp.where(positions == indices.reshape(shape), table, 0).sum(dim, table.dtype)

    if _compat.transposes_checkpoints():  # Without a checkpoint, a scan keeps the comparison.
        densely = jax.checkpoint(densely, prevent_cse=False)

    @jax.custom_jvp
    def pick(table: Any, indices: Any) -> Any:
        return bind([table, indices])[0]

    @pick.defjvp
    def pick_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        result = pick(*primals)
        return result, densely(tangents[0], primals[1]).reshape(result.shape)

    return [pick(*operands)]
