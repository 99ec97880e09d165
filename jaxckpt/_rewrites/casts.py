"""Moving the cast of stacked weights into the scan that reads them, to cast a layer at a time.
Before the scan, the cast copies the stack, and its derivative copies the stack's gradient."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr, Var

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node


def cast_within_scans(graph: Graph, tidy: Callable[[Graph], Graph]) -> Graph:
    """Move casts of inputs into scans, and `tidy` the new bodies. The old casts remain, unused."""
    casts = {node.outputs[0]: node for node in graph.nodes if _casts_an_input(graph, node)}
    for node in graph.nodes:  # If anything else reads a cast, the copy is made anyway.
        stop = node.flow.carries.stop if isinstance(node.flow, Scan) else len(node.inputs)
        for value in node.inputs[:stop]:
            casts.pop(value, None)
    casts = {value: node for value, node in casts.items() if value not in graph.outputs}
    nodes = [
        _with_casts(node, casts, tidy) if casts.keys() & node.inputs else node
        for node in graph.nodes
    ]
    return dataclasses.replace(graph, nodes=nodes)


def _casts_an_input(graph: Graph, node: Node) -> bool:
    if node.name != "convert_element_type" or node.params["sharding"] is not None:
        return False
    before, after = (graph.avals[value] for value in (*node.inputs, *node.outputs))
    is_cast = is_inexact(before) and is_inexact(after) and before.dtype != after.dtype
    return is_cast and node.inputs[0] in graph.inputs


def _with_casts(scan: Node, casts: Mapping[int, Node], tidy: Callable[[Graph], Graph]) -> Node:
    """`scan`, reading the operands of `casts` in place of their results."""
    body, constants = _compat.open_jaxpr(scan.params["jaxpr"])
    inputs, operands, rows = list(scan.inputs), list(scan.eqn.invars), list(body.invars)
    first = []
    for at, value in enumerate(scan.inputs):
        if (cast := casts.get(value)) is not None:
            inputs[at], operands[at] = cast.inputs[0], cast.eqn.invars[0]
            stack: Any = operands[at].aval
            after = rows[at]
            rows[at] = Var(after.aval.update(dtype=stack.dtype, weak_type=stack.weak_type))
            first.append(cast.eqn.replace(invars=[rows[at]], outvars=[after]))
    jaxpr = ClosedJaxpr(body.replace(invars=rows, eqns=[*first, *body.eqns]), constants)
    eqn = scan.eqn.replace(invars=operands, params=scan.eqn.params | {"jaxpr": jaxpr})
    return Node(eqn, tuple(inputs), scan.outputs, scan.source, (build_graph(jaxpr, tidy),))
