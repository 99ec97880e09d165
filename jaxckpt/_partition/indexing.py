"""Indexing each row by its own number, as `scores[arange(n), labels]` does.

The axis rules see a lookup of arbitrary rows. Here the index is followed back to its `arange`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt._graph.axis_rules import AxisMapping, other_dims
from jaxckpt._graph.graph import Graph, Node


class OwnRows(NamedTuple):
    """A mapping's `inside` that makes one column of the indices count from 0 in each part."""

    column: int
    dim: int  # The dimension of the indices along which that column counts.

    def bind(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        indices = operands[1]
        with node.context():
            columns = [indices[..., at : at + 1] for at in range(indices.shape[-1])]
            columns[self.column] = jax.lax.broadcasted_iota(
                indices.dtype, columns[0].shape, self.dim
            )
            indices = jax.lax.concatenate(columns, indices.ndim - 1)
        return node.bind([operands[0], indices, *operands[2:]])


def by_own_rows(graph: Graph, node: Node) -> Iterator[AxisMapping]:
    is_gather = node.name == "gather"
    if not (is_gather or node.name.startswith("scatter")):
        return
    numbers, indices = node.params["dimension_numbers"], node.inputs[1]
    table, shape = graph.avals[node.inputs[0]].shape, graph.avals[indices].shape
    joined = graph.made_by(indices, "concatenate")
    if joined is None or len(joined.inputs) != shape[-1]:
        return
    if is_gather:
        sources, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
        rows = other_dims(graph.avals[node.outputs[0]].ndim, numbers.offset_dims)
    else:
        sources, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        rows = other_dims(graph.avals[node.inputs[2]].ndim, numbers.update_window_dims)
    for column, source in enumerate(map(int, sources)):
        dim = _counts_along(graph, joined.inputs[column])
        is_column = joined.params["dimension"] == len(shape) - 1 != dim
        if dim is not None and is_column and source in dropped and shape[dim] == table[source]:
            if is_gather:
                yield AxisMapping((source, dim), (rows[dim],), OwnRows(column, dim))
            else:
                yield AxisMapping((source, dim, rows[dim]), (source,), OwnRows(column, dim))


def _counts_along(graph: Graph, value: int) -> int | None:
    """The dimension along which each entry of `value` is its own position, if there is one."""
    shape = graph.avals[value].shape
    if isinstance(constant := graph.constants.get(value), np.ndarray):
        grids = enumerate(np.indices(shape, sparse=True))
        dims = (dim for dim, grid in grids if shape[dim] > 1 and (constant == grid).all())
        return next(dims, None)
    if value not in graph.makers:
        return None
    node = graph.nodes[graph.makers[value]]
    if node.name == "iota":
        return int(node.params["dimension"])
    if node.name == "select_n" and _is_test_for_negative(graph, *node.inputs[:2]):
        return _counts_along(graph, node.inputs[1])
    is_wide = node.name == "convert_element_type" and graph.avals[value].dtype.itemsize >= 4
    if is_wide or node.name in ("broadcast_in_dim", "copy", "stage"):
        if (dim := _counts_along(graph, node.inputs[0])) is None or node.name != "broadcast_in_dim":
            return dim
        new = int(node.params["broadcast_dimensions"][dim])
        return new if shape[new] == graph.avals[node.inputs[0]].shape[dim] else None
    return None


def _is_test_for_negative(graph: Graph, test: int, value: int) -> bool:
    """Whether `test` is `value < 0`, which JAX computes to wrap a negative index around."""
    node = graph.made_by(test, "lt")
    if node is None or node.inputs[0] != value:
        return False
    zero = graph.constants.get(node.inputs[1])
    return not (isinstance(zero, jax.Array | None) or np.any(zero))
