"""A fused projection that is split into equal parts, as in `jnp.split(x @ w, 2, -1)`.

That split would end the axis of hidden units or heads. So the weight is viewed with one dimension
for the parts and one for the units within them, and the parts are unstacked from the result. It is
still one matmul, but can be a tenth slower, so it is left alone if its rows can be sliced instead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.halos.halo_axes import halo_axes_of
from jaxckpt._axes.paths import follow_forward
from jaxckpt._common.trees import replaced
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values
from jaxckpt._rewrites.editing import Tidy, repeatedly, replaced_by
from jaxckpt._rewrites.unfolding import dot_of_unfolded, unfolded
from jaxckpt._rewrites.wide import is_large_activation

_LONG_AXIS = 8
_FAR_ENOUGH = 32  # In nodes.


def unstack_projections(graph: Graph, tidy: Tidy) -> Graph:
    def rewrite(graph: Graph, at: int) -> Graph | None:
        node = graph.nodes[at]
        if node.name != "split" or len(node.outputs) < 2 or len(set(node.params["sizes"])) > 1:
            return None
        if not is_large_activation(graph, node.inputs[0]):
            return None
        nodes = _makers(graph, at)
        values = (
            value for x in nodes for value in (*graph.nodes[x].inputs, *graph.nodes[x].outputs)
        )
        if not nodes or any(any(graph.avals[value].sharding.spec) for value in values):
            return None
        if _has_another_axis(graph, at):
            return None
        run = functools.partial(_in_parts, graph, nodes, node)
        return replaced_by(graph, [*nodes, at], run, tidy)

    return repeatedly(graph, rewrite)


def _has_another_axis(graph: Graph, at: int) -> bool:
    """Whether a long axis goes through the split and well beyond, with halos if need be."""
    split, until = graph.nodes[at], min(at + _FAR_ENOUGH, len(graph.nodes))
    for mapping in axes_of(graph).mappings(split):
        if most_slices(split.eqn, mapping) >= _LONG_AXIS:
            states = dict(zip(split.outputs, mapping.outputs, strict=True))
            path = follow_forward(halo_axes_of(graph), states, {at: mapping}, until=until)
            if path.stop >= until:
                return True
    return False


def _makers(graph: Graph, split: int) -> list[int]:
    """The matmuls and elementwise nodes whose results only `split` needs. Empty with no matmul."""
    node, found, dim = graph.nodes[split], {split}, graph.nodes[split].params["axis"]
    shape, due = graph.avals[node.inputs[0]].shape, set(node.inputs)
    while due := {v for v in due if v in graph.makers and graph.avals[v].shape == shape}:
        due.remove(value := max(due, key=graph.makers.__getitem__))
        maker = graph.nodes[at := graph.makers[value]]
        readers = graph.readers[value]  # A matmul reads its operands as they were.
        is_multiplied = any(graph.nodes[reader].name == "dot_general" for reader in readers)
        if value in graph.outputs or is_multiplied or not found.issuperset(readers):
            continue
        if maker.primitive.is_elementwise and maker.primitive.tidied and "shard" not in maker.name:
            found.add(at)
            due.update(maker.inputs)
        elif maker.name == "dot_general" and (source := _source(graph, maker, dim)):
            # The compiler may copy the weight, so that must be smaller than what slicing can save.
            if elements(graph, maker.inputs[source[0]]) >= elements(graph, value):
                return []
            found.add(at)
    has_matmul = any(graph.nodes[at].name == "dot_general" for at in found)
    return sorted(found - {split}) if has_matmul else []


def _source(graph: Graph, matmul: Node, dim: int) -> tuple[int, int] | None:
    """Which operand of `matmul` alone has the result's `dim`, and where."""
    for mapping in axes_of(graph).mappings(matmul):
        sources = [(side, own) for side, own in enumerate(mapping.inputs) if isinstance(own, int)]
        if mapping.outputs == (dim,) and len(sources) == 1:
            return sources[0]
    return None


def _in_parts(graph: Graph, nodes: list[int], split: Node, values: Values) -> Values:
    dim, count, made = split.params["axis"], len(split.outputs), Values()
    results: Sequence[Any]

    def viewed(x: Any, dim: int) -> Any:
        return unfolded(x, dim, count if x.shape[dim] > 1 else 1) if jnp.ndim(x) else x

    for node in (graph.nodes[at] for at in nodes):
        with node.context():
            if node.name == "dot_general" and (source := _source(graph, node, dim)):
                (side, own), operands = source, [values[value] for value in node.inputs]
                operands[side] = viewed(operands[side], own)
                results = [dot_of_unfolded(node, operands, replaced([None, None], [side], [own]))]
            else:
                results = node.bind(
                    [made[v] if v in made else viewed(values[v], dim) for v in node.inputs]
                )
        made.update(zip(node.outputs, results, strict=True))
    with split.context():
        return dict(zip(split.outputs, jnp.unstack(made[split.inputs[0]], axis=dim), strict=True))
