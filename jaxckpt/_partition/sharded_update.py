"""Running a function of whole arrays, such as an optimizer, on one device's shards of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._axes.node_parts import bind_part, mapping_in_parts
from jaxckpt._axes.split import Split
from jaxckpt._common.trees import flatten, structure_of
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import run_graph

Dims = Sequence[int | None]  # For each leaf, the dimension that is sharded.


class _Part(NamedTuple):
    array: Any
    dim: int


def on_shards(fun: Callable[..., Any], args: Any, axis: str, dims: Dims, result_dims: Dims) -> Any:
    """`fun(*args)`, within a `shard_map` over `axis`. Results beyond `result_dims` are whole.

    Each operation runs on shards if its rule for axes allows that, and else on gathered arrays.
    """
    leaves, treedef = flatten(args)
    given = [x if dim is None else _Part(x, dim) for x, dim in zip(leaves, dims, strict=True)]
    shards = _Shards(axis)
    types = jax.eval_shape(lambda: [shards.along(x, None) for x in given])
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*treedef.unflatten(types))
    graph = build_graph(jaxpr)
    results = run_graph(graph, given, lambda at, xs: shards.bind(graph, graph.nodes[at], xs))
    wanted = [*result_dims, *[None] * (len(results) - len(result_dims))]
    return structure_of(shapes).unflatten(map(shards.along, results, wanted))


class _Shards:
    def __init__(self, axis: str) -> None:
        self._axis = axis
        self._index, self._count = jax.lax.axis_index(axis), jax.lax.axis_size(axis)

    def along(self, value: Any, dim: Any) -> Any:
        """This device's shard of `value` along `dim`, or for None the whole."""
        if isinstance(value, _Part):
            if value.dim == dim:
                return value.array
            value = jax.lax.all_gather(value.array, self._axis, axis=value.dim, tiled=True)
        return value if dim is None else Split.equal(self._count).take(value, dim, self._index)

    def bind(self, graph: Graph, node: Node, operands: list[Any]) -> Sequence[Any]:
        mapping = self._mapping(graph, node, operands)
        if mapping is None:
            return node.bind([self.along(x, None) for x in operands])
        parts = list(map(self.along, operands, mapping.inputs))
        results = bind_part(node, mapping, parts, Split.equal(self._count).window(self._index))
        avals = [graph.avals[value] for value in node.outputs]
        return list(map(self._finished, results, mapping.outputs, avals))

    def _mapping(self, graph: Graph, node: Node, operands: list[Any]) -> AxisMapping | None:
        """If the operands' shards do not go together, the largest one's decides."""
        dims = [x.dim if isinstance(x, _Part) else None for x in operands]
        if all(dim is None for dim in dims):
            return None
        sizes = [x.array.size if isinstance(x, _Part) else 0 for x in operands]
        largest = [dim if at == sizes.index(max(sizes)) else None for at, dim in enumerate(dims)]
        found = (mapping_in_parts(graph, node, each, self._count) for each in (dims, largest))
        return next(filter(None, found), None)

    def _finished(self, part: Any, state: Any, aval: Any) -> Any:
        if isinstance(state, int):
            return _Part(part, state)
        if state is Partial.SUM:
            return jax.lax.psum(part, self._axis).astype(aval.dtype)
        return Split.equal(self._count, self._axis).gather(part, state, aval)
