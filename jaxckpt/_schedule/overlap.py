"""Reducing gradients bucket by bucket, as the backward pass finishes them.

This rewrites the traced backward pass rather than the loss. So the order is the real one, and each
gradient is reduced once, however the loss was checkpointed. The gradient of stacked layers comes
out of a scan, and its reduction moves into that scan's body.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.varying import AxisNames
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Checkpoint, Scan, control_flow
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._graph.opened import behind_barrier

# Maps a gradient's position among the outputs to the earlier sum to reduce with it, or to None.
Sums = Mapping[int, Any]


@dataclasses.dataclass(frozen=True)
class Overlap:
    axes: AxisNames
    bucket_bytes: int
    add: Callable[[Any, Any], jax.Array]  # From an earlier sum and a gradient to what is reduced.

    def run(self, jaxpr: Any, args: Sequence[Any], sums: Sums) -> list[Any]:
        """Run `jaxpr`. Each output in `sums` is added to its earlier sum, and reduced."""
        return _OverlappedRun(self, build_graph(jaxpr), sums).run(args)

    def reduce(self, bucket: list[jax.Array]) -> list[jax.Array]:
        mesh = jax.sharding.get_abstract_mesh()
        # Flattening an array that is sharded over another axis would gather it.
        sharded = any(n > 1 for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
        if sharded or len(bucket) == 1 or len({jax.typeof(x.ravel()[:0]) for x in bucket}) > 1:
            return jax.lax.psum(bucket, self.axes)
        joined = jax.lax.psum(jnp.concatenate([x.ravel() for x in bucket]), self.axes)
        parts = jax.lax.split(joined, [x.size for x in bucket])
        return [part.reshape(x.shape) for part, x in zip(parts, bucket, strict=True)]


class _OverlappedRun:
    """One run of a graph, which fills a bucket with gradients and reduces it when it is full."""

    def __init__(self, overlap: Overlap, graph: Graph, sums: Sums) -> None:
        self.overlap, self.graph, self.sums = overlap, graph, sums
        self.uses = collections.Counter(graph.outputs)
        self.uses.update(value for node in graph.nodes for value in node.inputs)
        # By node: the `Sums` that move into or through it, and the outputs to reduce after it.
        self.inside: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        self.due: dict[int | None, list[int]] = collections.defaultdict(list)
        for position, total in sums.items():
            if self._leaves_a_loop(value := graph.outputs[position]):
                self._move_inside(value, total)
            else:
                self.due[graph.makers.get(value)].append(position)
        self.bucket: dict[int, jax.Array] = {}
        self.reduced: dict[int, jax.Array] = {}

    def _leaves_a_loop(self, value: int) -> bool:
        """Whether `value` only rearranges scans' stacked results, which nothing else reads."""
        if value not in self.graph.makers or self.uses[value] > 1:
            return False
        node = self.graph.nodes[self.graph.makers[value]]
        if isinstance(node.flow, Scan):
            return node.outputs.index(value) >= len(node.flow.carries)
        if isinstance(node.flow, Checkpoint):
            return any(isinstance(control_flow(eqn), Scan) for eqn in equations(node.eqn))
        rearranges = node.name in ("concatenate", "convert_element_type") or (
            node.name == "reshape" and node.eqn.params["dimensions"] is None
        )
        real = jnp.issubdtype(self.graph.avals[value].dtype, jnp.floating)
        return rearranges and real and all(map(self._leaves_a_loop, node.inputs))

    def _move_inside(self, value: int, total: Any) -> None:
        at = self.graph.makers[value]
        node = self.graph.nodes[at]
        self.inside[at][node.outputs.index(value)] = total
        if isinstance(node.flow, Scan | Checkpoint):
            return
        shapes = [self.graph.avals[operand].shape for operand in node.inputs]
        if total is None:
            parts: list[Any] = [None] * len(shapes)
        elif node.name == "concatenate":
            axis = node.eqn.params["dimension"]
            parts = list(jax.lax.split(total, [shape[axis] for shape in shapes], axis))
        else:
            parts = [total.reshape(shapes[0])]
        for operand, part in zip(node.inputs, parts, strict=True):
            self._move_inside(operand, part)

    def run(self, args: Sequence[Any]) -> list[Any]:
        outputs = run_graph(self.graph, args, self._apply)
        for position in self.due.get(None, ()):  # Constants and inputs, such as a zero, come last.
            self._fill(position, outputs[position])
        self._flush()
        return [self.reduced.get(position, x) for position, x in enumerate(outputs)]

    def _apply(self, at: int, operands: list[Any]) -> Sequence[Any]:
        node = self.graph.nodes[at]
        results = self._bind(node, operands, self.inside.get(at))
        for position in self.due.get(at, ()):
            self._fill(position, results[node.outputs.index(self.graph.outputs[position])])
        return results

    def _bind(self, node: Node, operands: list[Any], sums: Sums | None) -> Sequence[Any]:
        if sums is None or node.name in ("concatenate", "reshape"):
            return node.bind(operands)
        if node.name == "convert_element_type":  # A reduced gradient stays in its wide dtype.
            return operands
        self._flush()  # Finished gradients need not wait for a whole loop.
        if isinstance(node.flow, Checkpoint):
            return self.overlap.run(node.params["jaxpr"], behind_barrier(node, operands), sums)
        flow = Scan(node.params)
        consts, carry, xs = flow.split(operands)

        def trip(carry: list[Any], rows: tuple[list[Any], Sums]) -> list[Any]:
            x, own_sums = rows
            return _OverlappedRun(self.overlap, node.bodies[0], own_sums).run([*consts, *carry, *x])

        carry, ys = flow.scan(trip, carry, (xs, sums), flow.trips)
        return [*carry, *ys]

    def _fill(self, position: int, gradient: Any) -> None:
        term = self.overlap.add(self.sums[position], gradient)
        if sum(x.nbytes for x in (term, *self.bucket.values())) > self.overlap.bucket_bytes:
            self._flush()
        self.bucket[position] = term

    def _flush(self) -> None:
        if self.bucket:
            reduced = self.overlap.reduce(list(self.bucket.values()))
            self.reduced.update(zip(self.bucket, reduced, strict=True))
            self.bucket = {}
