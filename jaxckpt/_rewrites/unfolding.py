"""Giving an array, or a matmul's operands, two dimensions in place of one."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxckpt._graph.graph import Node


def unfolded(x: Any, dim: int, count: int) -> Any:
    """`x` with `count` parts along `dim`, and the entries of each part in the next dimension."""
    return jax.lax.reshape(x, (*x.shape[:dim], count, x.shape[dim] // count, *x.shape[dim + 1 :]))


def dot_of_unfolded(node: Node, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
    """Run a matmul whose operands are unfolded along `dims`, or left as they were for a None."""

    def renumbered(numbers: Sequence[int], own: int | None) -> tuple[int, ...]:
        if own is None:
            return tuple(numbers)
        return tuple(y for x in numbers for y in ((x, x + 1) if x == own else (x + (x > own),)))

    numbers = tuple(tuple(map(renumbered, x, dims)) for x in node.params["dimension_numbers"])
    return node.with_params(dimension_numbers=numbers, out_sharding=None).bind(list(operands))[0]
