"""Heads that devices exchange for tokens, so that attention can take a few of them at a time.

An all-to-all deals out the heads in blocks, and so ends their axis. Here the nodes from a
projection to that all-to-all, or from it to a projection, get one dimension for the devices and one
for the heads of each. A loop over the second then holds only its own heads, from the first matmul
to the last (as in "Untied Ulysses", arXiv 2602.21196).
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.node_parts import bind_part
from jaxckpt._axes.pieces import depends_on_position
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import ATTENTION, ATTENTION_FORWARD, AxisMapping
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values
from jaxckpt._rewrites.editing import Tidy, leaving, repeatedly, replaced_by
from jaxckpt._rewrites.unfolding import dot_of_unfolded, unfolded
from jaxckpt._rewrites.wide import NodesAround, is_large

_END = object()  # The `inside` of a node's mapping, if the axis begins or ends at that node.


def unfold_exchanged_heads(graph: Graph, tidy: Tidy, at_any_cost: bool) -> Graph:
    def rewrite(graph: Graph, at: int) -> Graph | None:
        node = graph.nodes[at]
        if not _trades_axes(node):
            return None
        for value, side in ((node.inputs[0], "split_axis"), (node.outputs[0], "concat_axis")):
            if is_large(graph, value) and (heads := _Heads.of(graph, at, value, node.params[side])):
                return replaced_by(graph, heads.around.mappings, heads.run, tidy)
        return None

    has_attention = any(node.name == ATTENTION for node in graph.nodes)
    return repeatedly(graph, rewrite) if at_any_cost and has_attention else graph


def _trades_axes(node: Node) -> bool:
    if node.name != "all_to_all" or node.params["axis_index_groups"] or not node.params["tiled"]:
        return False
    return bool(node.params["split_axis"] != node.params["concat_axis"])


@dataclasses.dataclass(frozen=True)
class _Heads:
    """The nodes with all devices' heads, beside an all-to-all, or several for a fused qkv."""

    around: NodesAround
    devices: int

    @classmethod
    def of(cls, graph: Graph, exchange: int, value: int, dim: int) -> "_Heads | None":
        node = graph.nodes[exchange]
        around = NodesAround(graph, elements(graph, value), functools.partial(_end, node))
        shapes = [
            graph.avals[v].shape[node.params["split_axis"]] for v in (*node.inputs, *node.outputs)
        ]
        heads = cls(around, shapes[0] // shapes[1])
        return heads if around.spread(value, dim) and heads._can_unfold() else None

    def _can_unfold(self) -> bool:
        graph, mappings = self.around.graph, self.around.mappings
        names = {graph.nodes[at].name for at in mappings}
        for at in self._inner:
            node, mapping = graph.nodes[at], mappings[at]
            is_local = all(isinstance(x, int) for x in mapping.outputs)
            if not is_local or depends_on_position(node, mapping):
                return False
            if most_slices(node.eqn, mapping) % self.devices:
                return False
        firsts = {at for at in self._ends if mappings[at].outputs != (None,)}
        last = {v for at in self._ends if at not in firsts for v in graph.nodes[at].outputs}
        is_read_within = any(not last.isdisjoint(graph.nodes[at].inputs) for at in mappings)
        is_read_within |= any(
            graph.makers.get(graph.nodes[at].inputs[0]) in mappings for at in firsts
        )
        return "dot_general" in names and not (
            is_read_within or {ATTENTION, ATTENTION_FORWARD} & names
        )

    @property
    def _ends(self) -> list[int]:
        return sorted(at for at, x in self.around.mappings.items() if x.inside is _END)

    @property
    def _inner(self) -> list[int]:
        return sorted(at for at, x in self.around.mappings.items() if x.inside is not _END)

    def run(self, values: Values) -> Values:
        graph, dims, mappings = self.around.graph, self.around.dims, self.around.mappings
        made, by_device = Values(), Values()  # `by_device` has a leading dimension of devices.

        def stacked(value: int, dim: Any) -> Any:
            if dim is None:
                return values[value]
            if value in by_device:
                return by_device[value]
            return jnp.moveaxis(unfolded(values[value], dim, self.devices), dim, 0)

        def in_place(value: int, dim: Any) -> Any:
            return jnp.moveaxis(stacked(value, dim), 0, dim)

        for at in self._ends:
            if isinstance(dim := mappings[at].outputs[0], int):
                node = graph.nodes[at]
                joined = _exchanged(node, unfolded(values[node.inputs[0]], dim, 1), dim)
                by_device[node.outputs[0]] = jnp.moveaxis(joined, dim, 0)
        for at in self._inner:
            node, mapping = graph.nodes[at], mappings[at]
            operands = list(map(stacked, node.inputs, mapping.inputs))
            results = self._for_each_device(node, mapping, operands)
            by_device.update(zip(node.outputs, results, strict=True))
        for at in self._ends:
            node, states = graph.nodes[at], mappings[at].inputs
            if node.name == "dot_general":
                operands = list(map(in_place, node.inputs, states))
                made[node.outputs[0]] = dot_of_unfolded(node, operands, states)
            elif isinstance(own := states[0], int):
                made[node.outputs[0]] = _exchanged(node, in_place(node.inputs[0], own), own)
        return {
            v: (made[v] if v in made else in_place(v, dims[v])).reshape(graph.avals[v].shape)
            for v in leaving(graph, mappings)
        }

    def _for_each_device(self, node: Node, mapping: AxisMapping, operands: list[Any]) -> Any:
        length = most_slices(node.eqn, mapping)
        window = Window(np.int32(0), length // self.devices, length, 1)
        axes = [None if dim is None else 0 for dim in mapping.inputs]
        return jax.vmap(
            lambda *parts: bind_part(node, mapping, parts, window), axes, axis_size=self.devices
        )(*operands)


def _exchanged(node: Node, x: Any, dim: int) -> Any:
    """Run an all-to-all on `x`, which has two dimensions in place of `dim`."""
    axes = {name: node.params[name] for name in ("split_axis", "concat_axis")}
    return node.with_params(**{name: at + (at > dim) for name, at in axes.items()}).bind([x])[0]


def _end(exchange: Node, node: Node, value: int, dim: int) -> AxisMapping | None:
    """The mapping of an all-to-all like `exchange`, or of a matmul that sums over the heads."""
    if _trades_axes(node) and node.params["axis_name"] == exchange.params["axis_name"]:
        is_read = value in node.inputs
        if dim == node.params["split_axis" if is_read else "concat_axis"]:
            return AxisMapping((dim if is_read else None,), (None if is_read else dim,), _END)
    if node.name == "dot_general" and node.inputs.count(value) == 1:
        summed, side = node.params["dimension_numbers"][0], node.inputs.index(value)
        if dim in summed[side]:
            place = list(summed[side]).index(dim)
            return AxisMapping(tuple(int(x[place]) for x in summed), (None,), _END)
    return None
