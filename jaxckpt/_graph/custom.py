"""A custom derivative as graphs: its function, and its rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import replaced
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.derivative import Derivative, trace_beside, trace_derivative
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.tidy import drop_unused

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# The name by which a checkpoint can save what a kernel makes, from within any other levers.
KERNEL_RESULT = "jaxckpt.kernel"


def differentiable(node: Node) -> tuple[list[int], list[int]]:
    """The positions of the operands, and of the results, that have derivatives."""
    eqn = node.eqn
    operands = [at for at, var in enumerate(eqn.invars) if is_inexact(var.aval)]
    results = [at for at, var in enumerate(eqn.outvars) if is_inexact(var.aval)]
    return [at for at in operands if at >= node.params["num_consts"]], results


def primal(node: Node) -> Graph:
    return build_graph(node.params["call_jaxpr"], drop_unused)


def rules(node: Node) -> list[Graph]:
    """The graphs of a custom derivative's rules, or none if they cannot be traced by themselves. A
    `custom_jvp` has one, from operands and tangents to results and tangents. A `custom_vjp` has
    two: from operands to results and residuals, and from residuals and cotangents to cotangents."""
    operands, results = differentiable(node)
    avals = [var.aval for var in node.eqn.invars]
    trees: list[Any] = []

    def of_operands(args: Sequence[Any]) -> Callable[..., Any]:
        def apply(*varied: Any) -> Any:
            outputs = node.bind(replaced(args, operands, varied))
            return [outputs[at] for at in results], outputs

        return apply

    def with_tangents(args: list[Any], tangents: list[Any]) -> Any:
        varied = [args[at] for at in operands]
        _, changes, outputs = jax.jvp(of_operands(args), varied, tangents, has_aux=True)
        return outputs, changes

    def forward(*args: Any) -> Any:
        varied = (args[at] for at in operands)
        _, pull_back, outputs = jax.vjp(of_operands(args), *varied, has_aux=True)
        residuals, tree = jax.tree.flatten(pull_back)
        trees.append(tree)
        return outputs, residuals

    def backward(residuals: list[Any], cotangents: list[Any]) -> Any:
        return trees[0].unflatten(residuals)(cotangents)

    try:
        if node.name == "custom_jvp_call":
            jaxprs = [trace_beside(node, with_tangents, avals, [avals[at] for at in operands])[0]]
        else:
            jaxprs = [trace_beside(node, forward, *avals)[0]]
            made, count = jaxprs[0].out_avals, len(node.outputs)
            jaxprs += [trace_beside(node, backward, made[count:], [made[at] for at in results])[0]]
    except Exception:  # If the rule is needed and broken, JAX says so when the gradient is taken.
        return []
    graphs = [build_graph(jaxpr, drop_unused) for jaxpr in jaxprs]
    constants = (x for graph in graphs for body in graph.walk() for x in body.constants.values())
    return [] if any(isinstance(x, jax.core.Tracer) for x in constants) else graphs


def has_closure(graph: Graph) -> bool:
    """Whether a custom derivative closes over a traced value, so that no graph can run it."""
    for body, node in {id(x.eqn): (g, x) for g in graph.walk() for x in g.nodes}.values():
        if node.name in CUSTOM_DERIVATIVES and not _compat.normalizer_in(node.eqn):
            varied = [at in differentiable(node)[0] for at in range(len(node.inputs))]
            if (trace_derivative(body, node, varied) or Derivative()).closes_over_tracers:
                return True
    return False
