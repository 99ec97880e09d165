"""Moving the unpacking of stacked weights into the scan that reads them, a layer in each trip."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxckpt._axes.deferred import DeferredParts, Reader
from jaxckpt._axes.graph_axes import mappings_by_rule, most_slices
from jaxckpt._axes.split import Split
from jaxckpt._common.dtypes import is_narrow
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values, run_graph
from jaxckpt._graph.tidy import drop_unused
from jaxckpt._graph.unpacking import unpacked_weights, unpacking_nodes
from jaxckpt._rewrites.editing import Tidy, repeatedly, replaced_by

_Part = tuple[int, int]  # A value, and its dimension of layers.


def unpack_within_scans(graph: Graph, tidy: Tidy) -> Graph:
    def rewrite(graph: Graph, at: int) -> Graph | None:
        flow = graph.nodes[at].flow
        if not isinstance(flow, Scan) or flow.trips < 2:
            return None
        scan = _UnpackingScan(graph, at)
        new = replaced_by(graph, [at], scan.run, tidy, scan.reads) if scan.unpacked else None
        return new and drop_unused(new)

    return repeatedly(graph, rewrite)


class _UnpackingScan:
    """A scan whose trips get the stored layers, and make those of the `unpacked` stacks."""

    def __init__(self, graph: Graph, at: int) -> None:
        self._graph, self._scan, self._flow = graph, graph.nodes[at], Scan(graph.nodes[at].params)
        self._split = Split.equal(self._flow.trips)
        _, _, self._stacks = self._flow.split(self._scan.inputs)
        # If anything else reads a stack, the whole of it is made anyway.
        own = (v for v in self._stacks if graph.readers[v] == [at] and v not in graph.outputs)
        self.unpacked = [v for v in own if v in unpacked_weights(graph) and self._mapping(v, 0)]
        self._sources: list[tuple[int, Any]] = []  # Each value, with its dimension or None.
        self._parts(lambda *source: self._sources.append(source))
        self.reads = [value for value, _ in self._sources]

    def _parts(self, source: Callable[[int, Any], Any]) -> dict[int, Any]:
        parts = DeferredParts(self._graph, self._mapping, source)
        return {stack: parts.part(stack, 0) for stack in self.unpacked}

    def _mapping(self, value: int, dim: int) -> AxisMapping | None:
        """How a trip makes its layer of `value`, or None if that is to be made before the scan."""
        graph = self._graph
        if graph.makers.get(value) not in unpacking_nodes(graph):
            return None
        node = graph.nodes[graph.makers[value]]
        mapping = next((each for each in mappings_by_rule(node) if each.outputs == (dim,)), None)
        if mapping is None or most_slices(node.eqn, mapping) % self._split.count:
            return None
        if any(any(graph.avals[v].sharding.spec) for v in (*node.inputs, value)):
            return None
        # The gradient of a narrow float that all trips share would be summed in its own dtype.
        shared = (v for v, own in zip(node.inputs, mapping.inputs, strict=True) if own is None)
        is_rounded = any(is_narrow(graph.avals[v]) and v not in graph.constants for v in shared)
        return None if is_rounded else mapping

    def run(self, values: Values) -> Values:
        graph, scan, flow, (body,) = self._graph, self._scan, self._flow, self._scan.bodies
        consts, first, _ = flow.split([values[value] for value in scan.inputs])
        parts = self._parts(lambda value, dim: values[value] if dim is None else value)
        wanted = [(value, dim) for value, dim in self._sources if dim is not None]
        wanted += [(stack, 0) for stack in self._stacks if stack not in parts]
        xs = {(value, dim): self._by_trip(values[value], dim) for value, dim in wanted}

        def trip(carry: list[Any], given: tuple[Any, dict[_Part, Any]]) -> Sequence[Any]:
            index, rows = given

            def stored_part(value: int, dim: int) -> Any:
                row = rows[value, dim]
                return row if row.ndim == graph.avals[value].ndim else row[None]

            reader = Reader(stored_part, self._split.window(index))
            layer = [reader.read(parts[v])[0] if v in parts else rows[v, 0] for v in self._stacks]
            return run_graph(body, [*consts, *carry, *layer], body.bind)

        with scan.context():
            last, ys = flow.scan(trip, first, (jnp.arange(flow.trips), xs), flow.trips)
        return dict(zip(scan.outputs, [*last, *ys], strict=True))

    def _by_trip(self, array: Any, dim: int) -> Any:
        """`array` with a first dimension of trips. A plain stack stays as it is, so that it can
        still be gathered or streamed a layer at a time."""
        is_stack = dim == 0 and len(array) == self._split.count
        return array if is_stack else self._split.window(0).stack(array, dim)[0]
