"""Deferring a cheap operation until its result is read, whole or one window at a time.

The result is then never stored. That is how a cast weight is made only where a layer uses it, and
how a decayed moment is made a layer at a time. The caller decides what waits, and where the arrays
that it is made from come from: other devices, the host, or the carry of a scan.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt._axes.node_parts import bind_part
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.graph import Graph, Node


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredCall:
    """A node that has not run yet. An operand may be the `Deferred` result of another call."""

    node: Node
    operands: Sequence[Any]
    mapping: AxisMapping | None = None  # How the node runs in a window. With None, only whole.


@dataclasses.dataclass(eq=False, kw_only=True)
class Deferred:
    call: DeferredCall
    position: int = 0  # The value's position among the results of `call`.


class DeferredParts:
    """Defers the nodes that make parts of a graph's values, as far back as the caller allows.

    `mapping_of(value, dim)` says how a part is made, or with None that it is taken from an array.
    `source(value, dim)` then gives what a `Reader` is to read, or for a `dim` of None the array.
    """

    def __init__(
        self,
        graph: Graph,
        mapping_of: Callable[[int, int], AxisMapping | None],
        source: Callable[[int, Any], Any],
    ) -> None:
        self._graph, self._mapping_of, self._source = graph, mapping_of, source
        self.known: dict[tuple[int, Any], Any] = {}  # By value and dimension.

    def defer(self, at: int, mapping: AxisMapping) -> DeferredCall:
        node = self._graph.nodes[at]
        call = DeferredCall(node, list(map(self.part, node.inputs, mapping.inputs)), mapping)
        for position, result in enumerate(zip(node.outputs, mapping.outputs, strict=True)):
            self.known[result] = Deferred(call=call, position=position)
        return call

    def part(self, value: int, dim: Any) -> Any:
        if (value, dim) not in self.known:
            if dim is None or (mapping := self._mapping_of(value, dim)) is None:
                return self._source(value, dim)
            self.defer(self._graph.makers[value], mapping)
        return self.known[value, dim]


class Reader:
    """Reads values in one `window`, or with None whole, and runs each call only once.

    `source(value, dim)` reads a value that is not deferred. `dim` is the window's dimension.
    """

    def __init__(self, source: Callable[[Any, int], Any], window: Window | None = None) -> None:
        self._source, self.window = source, window
        self.known: dict[DeferredCall, Sequence[Any]] = {}

    def read(self, value: Any, dim: int = 0) -> Any:
        if isinstance(value, Deferred):
            return self.results(value.call)[value.position]
        return self._source(value, dim)

    def results(self, call: DeferredCall) -> Sequence[Any]:
        if call not in self.known:
            self.known[call] = self._run(call)
        return self.known[call]

    def _run(self, call: DeferredCall) -> Sequence[Any]:
        if self.window is None or call.mapping is None:
            return call.node.bind(list(map(self.read, call.operands)))
        pairs = zip(call.operands, call.mapping.inputs, strict=True)
        operands = [self.read(x, dim) if isinstance(dim, int) else x for x, dim in pairs]
        return self.bind(call.node, call.mapping, operands, self.window)

    bind = staticmethod(bind_part)
