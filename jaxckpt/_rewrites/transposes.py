"""Folding the transposition of a weight into the matmul that reads it, as of a tied embedding.

Beside a loop over slices, the compiler would otherwise keep the weight again in each layout.
"""

import dataclasses

from jaxckpt._common.trees import replaced
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.tidy import drop_unused
from jaxckpt._rewrites.wide import weights


def fold_transposes(graph: Graph) -> Graph:
    nodes = [_folded(graph, _folded(graph, node, 0), 1) for node in graph.nodes]
    is_same = nodes == list(graph.nodes)
    return graph if is_same else drop_unused(dataclasses.replace(graph, nodes=nodes))


def _folded(graph: Graph, matmul: Node, side: int) -> Node:
    if matmul.name != "dot_general" or matmul.inputs[side] not in weights(graph):
        return matmul
    if (maker := graph.made_by(matmul.inputs[side], "transpose")) is None:
        return matmul
    order, numbers = maker.params["permutation"], matmul.params["dimension_numbers"]
    paired = [dim for dims in numbers for dim in dims[side]]
    free = [old for dim, old in enumerate(order) if dim not in paired]
    if free != sorted(free):  # The result would have the free dimensions in another order.
        return matmul
    numbers = tuple(
        tuple(replaced(dims, [side], [tuple(int(order[dim]) for dim in dims[side])]))
        for dims in numbers
    )
    eqn = matmul.eqn.replace(
        invars=replaced(matmul.eqn.invars, [side], maker.eqn.invars),
        params=matmul.eqn.params | {"dimension_numbers": numbers},
    )
    inputs = tuple(replaced(matmul.inputs, [side], maker.inputs))
    return dataclasses.replace(matmul, eqn=eqn, inputs=inputs)
