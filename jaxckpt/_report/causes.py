"""Why an axis ends at a node: the user's operation that ends it, the reason, and what may help."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt import _compat
from jaxckpt._axes.bodies import axes_of, shifted
from jaxckpt._axes.halos.halo_axes import halo_axes_of
from jaxckpt._axes.paths import AxisPath, follow_forward
from jaxckpt._common.dtypes import is_coarse
from jaxckpt._graph import custom
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.halos import Edge
from jaxckpt._graph.names import operation_name, traced_away
from jaxckpt._graph.primitives import Trait
from jaxckpt._graph.source import line_of
from jaxckpt._graph.vmapped import holds_foreign_loop, one_row
from jaxckpt._graph.without_rules import REASONS

_MIXES = "it mixes positions along the axis"


class Cause(NamedTuple):
    node: Node  # The node whose line is to be named.
    name: str
    reason: str
    advice: str = ""


def cause_at_end(graph: Graph, path: AxisPath, given: dict[int, Any]) -> Cause:
    """Why `path` ends. `given` has the slice state of each value that the path began with."""
    states, totals, put_off = dict(given), set[int](), []
    for at in range(min(path.mappings, default=path.stop), path.stop):
        node = graph.nodes[at]
        if mapping := path.mappings.get(at):
            states.update(zip(node.outputs, mapping.outputs, strict=True))
            totals.update(v for v in node.outputs if isinstance(states[v], Partial))
        elif any(isinstance(states.get(value), int) for value in node.inputs):
            put_off.append(node)  # This node and its readers run after the loop over slices.
        elif not totals.isdisjoint(node.inputs):
            totals.update(node.outputs)
    node = graph.nodes[path.stop]
    dims = _dims(node, states)
    if put_off and totals.isdisjoint(node.inputs) and axes_of(graph).mapping_for(node, dims):
        node = put_off[0]
    if totals.isdisjoint(node.inputs):
        return cause_of(graph, node, _dims(node, states))
    return Cause(
        node,
        operation_name(node),
        "it needs a total over all slices, and taking that first would repeat much work",
        "a layer norm takes no such total",
    )


def _dims(node: Node, states: Mapping[int, Any]) -> list[int | None]:
    return [x if isinstance(x := states.get(value), int) else None for value in node.inputs]


def cause_of(graph: Graph, node: Node, dims: Sequence[int | None]) -> Cause:
    """Why no axis goes through `node` along these `dims` of its operands."""
    if node.name == "all_gather":  # The partitioner gathers rows for an operation that mixes them.
        reader = _first_to_compute(graph, node)
        return Cause(reader, operation_name(reader), "it needs the parts of all devices")
    name = operation_name(node)
    if traced_away(node) == "associative_scan":
        advice = "a lax.scan over chunks, with the associative scan within each, can be sliced"
        return Cause(node, "associative_scan", _MIXES, advice)
    if one_row(node.eqn) is not None:
        reason = "only the axis of its vmap goes through"
        return Cause(node, name, reason, "its rows must share no result, generator or custom_vjp")
    if holds_foreign_loop(node.eqn):
        advice = "a solver with fewer stages keeps less, and a vmap over rows can be sliced"
        return Cause(node, name, "it is another library's loop", advice)
    if _compat.normalizer_in(node.eqn):
        return Cause(node, name, _MIXES)
    if any(dim is not None for dim in dims) and halo_axes_of(graph).mapping_for(node, dims):
        reason = "its slices need their neighbours' rows or state, and no loop for that pays here"
        has_layers = isinstance(node.flow, Scan) and 0 not in dims[node.flow.carries.stop :]
        advice = "layers in a Python loop can each have a halo of their own" if has_layers else ""
        return Cause(node, name, reason, advice)
    if edge := next(_edges_within(node), None):
        reason = f"strips cannot take the far edge of an array within a {name}"
        advice = "padding with zeros can be sliced there, and any padding outside it"
        return Cause(edge, "a mirrored pad or a roll", reason, advice)
    if inner := _cause_within(node, dims):
        return inner if line_of(inner.node.source) else inner._replace(node=node)
    if node.name in custom.CUSTOM_DERIVATIVES:
        reason = "the rule of its custom derivative mixes positions, or cannot be read"
        return Cause(node, name, reason, "without that rule, it may be sliced")
    avals = (graph.avals[value] for value in (*node.inputs, *node.outputs))
    if any(is_coarse(aval.dtype) for aval in avals if hasattr(aval, "dtype")):
        return Cause(node, name, "a gradient in 8 bits is too coarse to sum from slices")
    if node.name == "while":
        return Cause(node, name, "its trips depend on each other", "a lax.scan may be sliced")
    if node.name in REASONS:
        return Cause(node, name, REASONS[node.name])
    is_known = node.primitive.axis_rule is not None or bool(node.bodies)
    return Cause(node, name, _MIXES if is_known else "jaxckpt has no rule for it")


def _first_to_compute(graph: Graph, node: Node) -> Node:
    """The first reader of the results of `node` that does more than move them."""
    while readers := [at for value in node.outputs for at in graph.readers.get(value, ())]:
        node = graph.nodes[min(readers)]
        if Trait.REARRANGES not in node.primitive.traits:
            break
    return node


def _edges_within(node: Node) -> Iterator[Node]:
    """The crops in the bodies of `node` that take a few rows from one end of an activation."""
    for body in node.bodies:
        axes = halo_axes_of(body)
        for each in (x for x in body.nodes if x.name == "slice"):
            if any(isinstance(x.halo, Edge) for x in axes.halos(each)) and _is_joined(body, each):
                yield each


def _is_joined(graph: Graph, node: Node) -> bool:
    """Whether the result of `node`, perhaps reversed, is concatenated to something."""
    readers = (graph.nodes[at] for at in graph.readers.get(node.outputs[0], ()))
    return any(
        x.name == "concatenate" or (x.name == "rev" and _is_joined(graph, x)) for x in readers
    )


def _cause_within(node: Node, dims: Sequence[Any]) -> Cause | None:
    """The operation that ends the axis within a checkpoint, a loop or the like, if there is one."""
    bodies = [custom.primal(node)] if node.name in custom.CUSTOM_DERIVATIVES else node.bodies
    dims = dims[node.flow.own_operands :]
    if isinstance(node.flow, Scan):
        first = node.flow.carries.stop
        dims = [*dims[:first], *shifted(dims[first:], -1)]
    for body in bodies:
        given = {
            v: dim for v, dim in zip(body.inputs, dims, strict=True) if dim is not None and dim >= 0
        }
        if given and (path := follow_forward(axes_of(body), given, {})).stop < len(body.nodes):
            return cause_at_end(body, path, given)
    return None
