"""Which of a graph's values come from host memory, so that a loop around them fetches them anew."""

from typing import NamedTuple

from jaxckpt._graph.graph import Graph
from jaxckpt._graph.primitives import Fusion


class Fetches(NamedTuple):
    inputs: frozenset[int] = frozenset()  # The graph's inputs that wait on the host.
    most_kept: int = 0  # A loop fetches only once if it reads at most this many bytes.

    def bytes_by_value(self, graph: Graph) -> dict[int, float]:
        """The bytes fetched to read each such input, or a cheap result of one, such as a cast."""
        found = {value: float(graph.sizes[value]) for value in self.inputs}
        for node in graph.nodes:
            if len(node.inputs) == 1 and node.inputs[0] in found:
                source, is_cheap = node.inputs[0], node.primitive.cost.fusion <= Fusion.CHEAP
                each = found[source] / max(graph.avals[source].size, 1)
                found |= {v: each * graph.avals[v].size for v in node.outputs if is_cheap}
        return found
