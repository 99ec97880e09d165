"""Moving what reads a scan's stacked results into the scan, where those results then never stack.

A simulation that returns every state, and takes its misfit afterwards, then takes it step by step.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.node_parts import bind_part
from jaxckpt._axes.pieces import depends_on_position
from jaxckpt._axes.split import Split
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values, run_graph
from jaxckpt._rewrites.editing import Tidy, leaving, repeatedly, replaced_by
from jaxckpt._rewrites.wide import NodesAround, is_large

_LEAST_TRIPS = 4
# Each trip reads the readers' weights, and adds to their gradients.
_MOST_WEIGHTS = 2  # A limit on the readers' weights, as a multiple of the scan's own.


def read_within_scans(graph: Graph, tidy: Tidy, at_any_cost: bool) -> Graph:
    def rewrite(graph: Graph, at: int) -> Graph | None:
        scan = graph.nodes[at]
        if not isinstance(scan.flow, Scan) or scan.flow.trips < _LEAST_TRIPS or runs_once(scan.eqn):
            return None
        stacks = [v for v in scan.outputs[len(scan.flow.carries) :] if v in graph.readers]
        stack = max(stacks, key=lambda value: elements(graph, value), default=None)
        if stack is None or not is_large(graph, stack):
            return None

        def special(node: Node, value: int, dim: int) -> AxisMapping | None:
            results = tuple(0 if each in stacks else None for each in node.outputs)
            is_own = node is scan and value in stacks and not dim
            return AxisMapping((None,) * len(node.inputs), results) if is_own else None

        around = NodesAround(graph, elements(graph, stack), special)
        if not around.spread(stack, 0):
            return None
        fused = _ScanWithReaders(graph, at, around.mappings)
        if not fused.can_run() or not (at_any_cost or fused.is_cheap()):
            return None
        return replaced_by(graph, around.mappings, fused.run, tidy)

    return repeatedly(graph, rewrite)


class _ScanWithReaders:
    """A scan, and the readers of its stacked results that are to run in each of its trips."""

    def __init__(self, graph: Graph, at: int, mappings: dict[int, AxisMapping]) -> None:
        self._graph, self._scan, self._flow = graph, graph.nodes[at], Scan(graph.nodes[at].params)
        self._readers = {each: mappings[each] for each in sorted(mappings) if each != at}
        self._leaving = leaving(graph, mappings)
        stacks = self._scan.outputs[len(self._flow.carries) :]
        self._states: dict[int, Any] = dict.fromkeys(stacks, 0)
        read: list[tuple[int, Any]] = []
        for each, mapping in self._readers.items():
            self._states.update(zip(graph.nodes[each].outputs, mapping.outputs, strict=True))
            read += zip(graph.nodes[each].inputs, mapping.inputs, strict=True)
        # The values that the readers get from outside, each with its dimension of trips.
        self._read = [pair for pair in dict.fromkeys(read) if pair[0] not in self._states]

    def can_run(self) -> bool:
        """Whether the readers divide into trips, read no last carry, and feed the scan nothing."""
        graph, trips = self._graph, self._flow.trips
        return (
            all(most_slices(graph.nodes[at].eqn, m) % trips == 0 for at, m in self._readers.items())
            and not any(value in self._scan.outputs for value, _ in self._read)
            and self._states.keys().isdisjoint(self._scan.inputs)
        )

    def is_cheap(self) -> bool:
        graph, own = self._graph, self._scan.inputs[: self._flow.carries.stop]
        whole = [value for value, dim in self._read if dim is None]
        terms = [v for v in self._leaving if not isinstance(self._states.get(v, 0), int)]
        return graph.total_size([*whole, *terms]) <= _MOST_WEIGHTS * graph.total_size(own)

    def run(self, values: Values) -> Values:
        graph, scan, flow, (body,) = self._graph, self._scan, self._flow, self._scan.bodies
        consts, first, xs = flow.split([values[value] for value in scan.inputs])
        split = Split.equal(flow.trips)
        parts = {
            (v, dim): split.window(0).stack(values[v], dim)[0]
            for v, dim in self._read
            if isinstance(dim, int)
        }
        stacked = [value for value in self._leaving if value in self._states]

        def trip(carry: list[Any], given: Any) -> Sequence[Any]:
            index, row, known = given
            index = np.int32(0) if index is None else index
            made = run_graph(body, [*consts, *carry, *row], body.bind)
            pairs = zip(scan.outputs[len(first) :], made[len(first) :], strict=True)
            known = known | {(value, 0): jnp.asarray(y)[None] for value, y in pairs}
            for at, mapping in self._readers.items():
                node = graph.nodes[at]
                reads = zip(node.inputs, mapping.inputs, strict=True)
                operands = [values[v] if dim is None else known[v, dim] for v, dim in reads]
                results = bind_part(node, mapping, operands, split.window(index))
                keys = zip(node.outputs, mapping.outputs, strict=True)
                known.update(zip(keys, results, strict=True))
            return [*made[: len(first)], *(known[value, self._states[value]] for value in stacked)]

        with scan.context():
            readers = self._readers.items()
            needs_index = any(
                m.inside or depends_on_position(graph.nodes[at], m) for at, m in readers
            )
            indices = jnp.arange(flow.trips, dtype=jnp.int32) if needs_index else None
            last, ys = flow.scan(trip, first, (indices, xs, parts), flow.trips)
        pairs = zip(stacked, ys, strict=True)
        results = {v: split.combine(y, self._states[v], graph.avals[v]) for v, y in pairs}
        return results | dict(zip(scan.outputs, last, strict=False))
