"""Parts of a leaf whose last group is short, since no group size divides its length.

Such a leaf is padded to whole groups while it is packed or unpacked, and cropped again. In a loop
over the groups, only the last trip has anything to pad or crop.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.deferred import Reader
from jaxckpt._axes.node_parts import bind_part, mapping_to_make
from jaxckpt._axes.pieces import depends_on_position
from jaxckpt._axes.window import Window
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node


def common_units(sizes: Sequence[int]) -> int:
    """Into how many units dimensions of these sizes can all be cut. The last may be short."""
    least = min(sizes)
    return least if all(_can_be_cut(size, least) for size in sizes) else math.gcd(*sizes)


def _can_be_cut(size: int, units: int) -> bool:
    return (units - 1) * math.ceil(size / units) < size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupWindow(Window):
    """A window on dimensions whose last unit may be short."""

    is_last: bool = dataclasses.field(metadata={"static": True})

    def _unit(self, whole: int) -> int:
        return math.ceil(whole / self.length)

    def narrow(self, whole: int) -> int:
        return self.size * self._unit(whole) - self.is_last * (-whole % self.length)

    def take(self, x: Any, dim: int) -> jax.Array:
        start = self.start * self._unit(x.shape[dim])
        return jax.lax.dynamic_slice_in_dim(x, start, self.narrow(x.shape[dim]), dim)

    def put(self, whole: Any, part: Any, dim: int) -> jax.Array:
        start = self.start * self._unit(whole.shape[dim])
        return jax.lax.dynamic_update_slice_in_dim(whole, part, start, dim)


def mapping_in_groups(graph: Graph, node: Node, dim: int, units: int) -> AxisMapping | None:
    """How `node` makes its only result's part along `dim`, in a `GroupWindow` of `units`."""
    size = graph.avals[node.outputs[0]].shape[dim]
    if (sizes := _resizes_end(node, dim)) is not None:
        short, full = sorted(sizes)
        if short < full == units * math.ceil(short / units) and _can_be_cut(short, units):
            return AxisMapping((dim, None)[: len(node.inputs)], (dim,))
    if size % units == 0:
        return mapping_to_make(graph, node, dim, units)
    if not (mapping := mapping_to_make(graph, node, dim, size)):
        return None
    pairs = zip(node.inputs, mapping.inputs, strict=True)
    is_alike = all(graph.avals[x].shape[at] == size for x, at in pairs if isinstance(at, int))
    return mapping if is_alike and not depends_on_position(node, mapping) else None


def _resizes_end(node: Node, dim: int) -> tuple[int, int] | None:
    """The sizes before and after, if `node` only pads or crops the end of `dim`."""
    if node.name == "pad":
        is_at_end = not any(low or between for low, _, between in node.params["padding_config"])
    elif node.name == "slice":
        strides = node.params["strides"] or ()
        is_at_end = not any(node.params["start_indices"]) and set(strides) <= {1}
    else:
        return None
    variables: list[Any] = [node.eqn.invars[0], node.eqn.outvars[0]]
    before, after = (var.aval.shape for var in variables)
    is_alone = [at for at, size in enumerate(before) if size != after[at]] == [dim]
    return (before[dim], after[dim]) if is_at_end and is_alone else None


class GroupReader(Reader):
    @staticmethod
    def bind(node: Node, mapping: AxisMapping, operands: Sequence[Any], window: Window) -> Any:
        dim = mapping.outputs[0]
        if not (isinstance(dim, int) and (sizes := _resizes_end(node, dim))):
            return bind_part(node, mapping, operands, window)
        x, missing = operands[0], window.narrow(sizes[1]) - window.narrow(sizes[0])
        fill = operands[1] if node.name == "pad" else jnp.zeros((), x.dtype)
        return [jax.lax.pad(x, fill, replaced([(0, 0, 0)] * x.ndim, [dim], [(0, missing, 0)]))]
