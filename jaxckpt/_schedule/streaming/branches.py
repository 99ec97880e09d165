"""Turning a branch around the state into a selection, which can work on a part at a time.

An optimizer that updates only sometimes, as `optax.MultiSteps` does, holds all of its state in one
`cond`. Here both sides run, and each result is picked from one of them.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax

from jaxckpt import _compat
from jaxckpt._graph.control_flow import Cond
from jaxckpt._graph.equations import equations, runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._graph.opened import opened_graph
from jaxckpt._graph.rewrite import Rewrite


@dataclasses.dataclass(frozen=True)
class SelectBranches(Rewrite):
    shapes: Collection[tuple[int, ...]]  # Only a branch with a result of such a shape is changed.

    def applies_to(self, graph: Graph) -> bool:
        return any(self._selects(graph, node) for node in graph.nodes)

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        def apply(at: int, operands: list[Any]) -> Sequence[Any]:
            node = graph.nodes[at]
            if not self._selects(graph, node):
                return node.bind(operands)
            with node.context():
                return self._selected(node, operands)

        return run_graph(graph, args, apply)

    def _selects(self, graph: Graph, node: Node) -> bool:
        is_branch = (isinstance(node.flow, Cond) and node.bodies) or _flag_of(node.eqn) is not None
        shapes = (getattr(graph.avals[value], "shape", ()) for value in node.outputs)
        if not (is_branch and any(shape in self.shapes for shape in shapes)):
            return False
        # A loop on the side that is not taken might never end.
        loops = (eqn for eqn in equations(node.eqn) if eqn.primitive.name == "while")
        return not runs_once(node.eqn) and all(_flag_of(eqn) is not None for eqn in loops)

    def _selected(self, node: Node, operands: list[Any]) -> list[Any]:
        if (flag := _flag_of(node.eqn)) is None:
            which, jaxprs, given, sides = operands[0], node.flow.jaxprs, operands[1:], []
        else:
            jaxprs, given = [node.params["body_jaxpr"]], operands[node.params["cond_nconsts"] :]
            sides = [given[node.params["body_nconsts"] :]]
            which = sides[0][flag]
        sides += [self.run(opened_graph(jaxpr), given) for jaxpr in jaxprs]
        return [jax.lax.select_n(which, *each) for each in zip(*sides, strict=True)]


def _flag_of(eqn: Any) -> int | None:
    """For a `while_loop` of at most one trip, the position of the carry that is its condition."""
    if eqn.primitive.name != "while":
        return None
    condition, body = (_compat.open_jaxpr(eqn.params[k])[0] for k in ("cond_jaxpr", "body_jaxpr"))
    carries = condition.invars[eqn.params["cond_nconsts"] :]
    at = next((at for at, var in enumerate(carries) if var is condition.outvars[0]), None)
    if at is None or carries[at].aval.shape:
        return None
    flag = body.invars[eqn.params["body_nconsts"] + at]
    negations = (
        e.outvars[0] for e in body.eqns if e.primitive.name == "not" and e.invars[0] is flag
    )
    return at if any(var is body.outvars[at] for var in negations) else None
