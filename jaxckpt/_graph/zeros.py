"""Which values of an optimizer's graph are always zero."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Cond
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Trait

_KEEP_ZERO = frozenset(
    {"neg", "add", "add_any", "sub", "abs", "square", "conj", "name", "psum", "psum_invariant"}
)


def zero_results(update: Any, count: int) -> list[bool]:
    """For each result of the jaxpr `update`, whether it is always zero. The first `count` inputs
    are gradients."""
    graph = build_graph(update)
    zeros = _zeros(graph, set(), set(graph.inputs[:count]))
    return [value in zeros for value in graph.outputs]


def zero_values(graph: Graph, given: set[int]) -> set[int]:
    """The values that are zero wherever those in `given` are."""
    return _zeros(graph, given, set())


def _zeros(graph: Graph, given: set[int], of_gradients: set[int]) -> set[int]:
    """The values that are zero throughout, if the inputs in `given` are. A learning rate of 0
    freezes nothing, so a gradient times a scalar zero does not count."""
    numbers = {
        value: np.asarray(x)
        for value, x in graph.constants.items()
        if not isinstance(x, jax.Array) and np.ndim(x) == 0
    }
    zeros = given | {value for value, x in numbers.items() if x == 0}
    varied = graph.made_from(of_gradients)
    for node in graph.nodes:
        if node.name == "convert_element_type" and node.inputs[0] in numbers:
            numbers[node.outputs[0]] = numbers[node.inputs[0]]
        if isinstance(node.flow, Cond) and node.bodies:
            found = [_zeros_of_branch(body, node.inputs[1:], zeros, varied) for body in node.bodies]
            zeros.update(itertools.compress(node.outputs, map(all, zip(*found, strict=True))))
        elif _keeps_zero(graph, node, zeros, varied, numbers):
            zeros.update(node.outputs)
    return zeros


def _zeros_of_branch(
    body: Graph, operands: Sequence[int], zeros: set[int], varied: set[int]
) -> list[bool]:
    pairs = list(zip(body.inputs, operands, strict=True))
    own_zeros = {own for own, outer in pairs if outer in zeros}
    found = _zeros(body, own_zeros, {own for own, outer in pairs if outer in varied})
    return [value in found for value in body.outputs]


def _keeps_zero(
    graph: Graph, node: Node, zeros: set[int], varied: set[int], numbers: dict[int, Any]
) -> bool:
    zero = [value for value in node.inputs if value in zeros]
    others = [value for value in node.inputs if value not in zeros]
    if not zero:
        return False
    if node.name == "select_n":
        return zeros.issuperset(node.inputs[1:])
    if node.name == "mul" or (node.name == "div" and node.inputs[0] in zeros):
        return any(graph.avals[value].ndim for value in zero) or varied.isdisjoint(others)
    if node.name in ("max", "min"):  # As in clipping.
        sign = 1 if node.name == "min" else -1
        return all(value in numbers and sign * numbers[value] > 0 for value in others)
    keeps = Trait.KEEPS_CONSTANTS in node.primitive.traits or node.name in _KEEP_ZERO
    is_power = node.name == "integer_pow" and node.params["y"] > 0
    return (keeps or is_power) and not others
