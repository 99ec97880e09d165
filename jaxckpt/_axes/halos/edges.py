"""Making the edges of a loop's values before the loop starts.

A roll puts an array's last rows before its first, so the first trip needs what the last one makes.
Those few rows are made beforehand, from a thin window at each end of the axis. The two windows go
through the nodes side by side, since each may need an edge of the other.
"""

from typing import Any

from jaxckpt._axes.halos.strip import Strip
from jaxckpt._axes.halos.strip_graph import within_strips
from jaxckpt._axes.halos.trip_rows import Layout, edge_layout
from jaxckpt._common.trees import replaced
from jaxckpt._graph.halos import Edge
from jaxckpt._graph.interpreter import Values, run_nodes


def edge_values(layout: Layout, given: Values) -> Values:
    """The result of each edge along the axis of `layout`, from the loop's whole inputs."""
    graph, mappings = layout.graph, layout.region.mappings
    if not any(isinstance(mapping.halo, Edge) for mapping in mappings.values()):
        return {}
    known, found = graph.constants | given, Values()
    made = {value for at in mappings for value in graph.nodes[at].outputs}
    read = {value for at in mappings for value in graph.nodes[at].inputs}
    run_nodes(graph, graph.nodes_for(read - made, known), known)
    ends = {
        at_start: within_strips([Strip(edge_layout(layout, at_start), range(1), 0)], (), (), ())
        for at_start in (True, False)
    }
    values = {at_start: dict(known) for at_start in ends}
    for at, mapping in mappings.items():
        node, edge = graph.nodes[at], mapping.halo
        if isinstance(edge, Edge):
            with node.context():
                x = ends[edge.is_at_start].read(
                    node.inputs[0], values[edge.is_at_start], [(edge.dim, edge.rows)]
                )
            params: dict[str, Any] = {
                name: tuple(replaced(node.params[name], [edge.dim], [row]))
                for name, row in (("start_indices", 0), ("limit_indices", edge.stop - edge.first))
            }
            (found[node.outputs[0]],) = node.with_params(**params).bind([x])
        for at_start, end in ends.items():
            if at in end.edges:
                values[at_start][end.edges[at]] = found[node.outputs[0]]
            run_nodes(end, [at], values[at_start])
    return found
