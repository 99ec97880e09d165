"""Running a loss on weights that are sharded over a named axis, with no device holding them all.

Each weight is gathered just before the operation that uses it, and gathered again in the backward
pass rather than kept. The derivative of a gather reduces and scatters that weight's gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._graph.ir import Graph, Node
from jaxckpt._graph.primitives import RULES, UNKNOWN, Kind, runs_once
from jaxckpt._graph.rebuild import recall, rescan, scan_operands
from jaxckpt._update import wide


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a weight, with the cheap operations that wait for it to be gathered."""

    array: jax.Array
    dimension: int
    waiting: tuple[tuple[str, Callable[[jax.Array], jax.Array]], ...] = ()

    @property
    def elementwise(self) -> bool:
        """Whether what waits may just as well wait on a slice."""
        return all(name == "convert_element_type" for name, _ in self.waiting)

    def of(self, array: jax.Array, dimension: int | None = None) -> "Shard":
        return Shard(array, self.dimension if dimension is None else dimension, self.waiting)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gather(axis: str, dimension: int, array: jax.Array, has_weight: jax.Array) -> jax.Array:
    return jax.lax.all_gather(array, axis, axis=dimension, tiled=True)


def _gather_forward(axis: str, dimension: int, array: jax.Array, has_weight: jax.Array) -> Any:
    return jax.lax.all_gather(array, axis, axis=dimension, tiled=True), has_weight


def _gather_backward(axis: str, dimension: int, has_weight: jax.Array, whole: jax.Array) -> Any:
    # A mean over no rows is NaN, and must not reach the other devices' shards.
    terms = jnp.where(has_weight | jnp.isfinite(whole), whole, 0).astype(wide(whole.dtype))
    part = jax.lax.psum_scatter(terms, axis, scatter_dimension=dimension, tiled=True)
    return part.astype(whole.dtype), None


_gather.defvjp(_gather_forward, _gather_backward)


@dataclasses.dataclass(frozen=True)
class Gatherer:
    axis: str
    has_weight: jax.Array  # Whether this device's loss counts at all.

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        """The outputs of `graph`, traced on whole arrays, for `args` that may be shards."""
        values = graph.constants | dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            operands = [values[value] for value in node.inputs]
            values.update(zip(node.outputs, self._bind(graph, node, operands), strict=True))
        return [self._whole(values[value]) for value in graph.outputs]

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, Shard):
            return value
        whole = _gather(self.axis, value.dimension, value.array, self.has_weight)
        for _, apply in value.waiting:
            whole = apply(whole)
        return whole

    def _bind(self, graph: Graph, node: Node, operands: list[Any]) -> Sequence[Any]:
        # A vector costs less to keep than to gather twice.
        operands = [self._whole(x) if _is_vector(x) else x for x in operands]
        shards = [x for x in operands if isinstance(x, Shard)]
        if not shards:
            return node.bind(operands)
        if node.name == "scan":
            return self._scan(node, operands)
        if node.bodies and node.name in ("remat2", "cond"):
            given = operands[len(operands) - len(node.bodies[0].inputs) :]
            bodies = [functools.partial(self._call, body, given) for body in node.bodies]
            return recall(node, [*bodies], _arrays(operands))
        if runs_once(node.eqn):
            return node.bind([self._whole(x) for x in operands])
        alone = all(v in graph.constants for v in node.inputs[1:]) and operands[0] is shards[0]
        if alone and (picked := _pick(graph, node, shards[0])) is not None:
            return picked
        if alone and len(node.outputs) == 1 and RULES.get(node.name, UNKNOWN).kind <= Kind.CHEAP:
            step = (node.name, lambda whole: node.bind([whole, *operands[1:]])[0])
            return [dataclasses.replace(shards[0], waiting=(*shards[0].waiting, step))]

        def use(*arrays: Any) -> Sequence[Any]:
            return node.bind([self._whole(x) for x in _with_arrays(operands, arrays)])

        # The barrier keeps the compiler from gathering every weight before the first layer runs.
        return jax.checkpoint(use)(*jax.lax.optimization_barrier(_arrays(operands)))

    def _call(self, body: Graph, operands: list[Any], *arrays: Any) -> tuple[Any, ...]:
        return tuple(self.run(body, _with_arrays(operands, arrays)))

    def _scan(self, node: Node, operands: list[Any]) -> list[Any]:
        """Stacked weights are gathered a trip at a time. Those that every trip reads, once."""
        consts, carry, xs = scan_operands(node, operands)
        consts, carry = [self._whole(x) for x in consts], [self._whole(x) for x in carry]
        xs = [self._by_trip(x) for x in xs]
        rows = [x.of(x.array, x.dimension - 1) if isinstance(x, Shard) else x for x in xs]

        def trip(carry: list[Any], arrays: list[Any]) -> list[Any]:
            return self.run(node.bodies[0], [*consts, *carry, *_with_arrays(rows, arrays)])

        carry, ys = rescan(node, trip, carry, _arrays(xs), node.trips)
        return [*carry, *ys]

    def _by_trip(self, stack: Any) -> Any:
        """`stack`, such that each of its rows is a shard, or else whole."""
        if not isinstance(stack, Shard) or not stack.elementwise:
            return self._whole(stack)
        if stack.dimension > 0:
            return stack
        devices = jax.lax.axis_size(self.axis)
        for dimension, size in list(enumerate(stack.array.shape))[1:]:
            if size % devices == 0:  # Trade whole layers for a part of each.
                traded = jax.lax.all_to_all(stack.array, self.axis, dimension, 0, tiled=True)
                return stack.of(traded, dimension)
        return self._whole(stack)


def _pick(graph: Graph, node: Node, shard: Shard) -> list[Shard] | None:
    """The results of an operation that picks layers from a stack, before the stack is gathered."""
    params, at = node.eqn.params, shard.dimension
    if not shard.elementwise:
        return None
    if node.name == "unstack" and params["axis"] != at:
        return [shard.of(row, at - (params["axis"] < at)) for row in node.bind([shard.array])]
    if node.name == "squeeze" and at not in params["dimensions"]:
        before = sum(axis < at for axis in params["dimensions"])
        return [shard.of(node.bind([shard.array])[0], at - before)]
    if (
        node.name == "slice"
        and len({graph.avals[v].shape[at] for v in node.inputs + node.outputs}) == 1
    ):
        limits = list(params["limit_indices"])
        limits[at] = shard.array.shape[at]
        part = jax.lax.slice(shard.array, params["start_indices"], limits, params["strides"])
        return [shard.of(part)]
    return None


def _is_vector(value: Any) -> bool:
    return isinstance(value, Shard) and value.array.ndim < 2


def _arrays(values: Sequence[Any]) -> list[Any]:
    return [x.array if isinstance(x, Shard) else x for x in values]


def _with_arrays(values: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [x.of(a) if isinstance(x, Shard) else a for x, a in zip(values, arrays, strict=True)]


def early_value(graph: Graph, value: int, args: Sequence[Any]) -> Any:
    """`value` by itself, or None if it depends on a shard or on something that runs once."""
    needed, nodes = {value}, []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    values = graph.constants | dict(zip(graph.inputs, args, strict=True))
    if any(runs_once(n.eqn) for n in nodes) or any(
        isinstance(values.get(v), Shard) for v in needed
    ):
        return None
    for node in reversed(nodes):
        values.update(zip(node.outputs, node.bind([values[v] for v in node.inputs]), strict=True))
    return values[value]
