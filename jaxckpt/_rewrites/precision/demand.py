"""Finding activations: values that reach a product through operations that 16 bits suit.

Sums, exponentials, roots and logarithms are not among those operations. So a normalization's
statistics, a softmax's scores and all that comes after the last product stay wide.
"""

from typing import Any

from jaxckpt._graph.custom import CUSTOM_DERIVATIVES, primal
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import PRODUCTS

VIEWS = frozenset(
    {"reshape", "transpose", "broadcast_in_dim", "squeeze", "copy", "stop_gradient", "name"}
    | {"slice", "rev", "sharding_constraint", "reshard"}
)
MAY_BE_NARROW = (
    VIEWS
    | {"add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"}
    | {"select_n", "tanh", "logistic", "erf", "erfc", "expm1", "sin", "cos", "square"}
    | {"integer_pow", "gather", "dynamic_slice", "dynamic_update_slice", "concatenate", "pad"}
    | {"split", "stack", "unstack", "tile", "reduce_window_max", "reduce_window_sum"}
)


def activations(graph: Graph, of_outputs: list[bool]) -> set[int]:
    """The activations of `graph`. `of_outputs` says which of its outputs are activations."""
    found = {value for value, on in zip(graph.outputs, of_outputs, strict=True) if on}
    for node in reversed(graph.nodes):
        is_reached = not found.isdisjoint(node.outputs)
        if is_layer(node):
            found.update(node.inputs)
        elif node.name in MAY_BE_NARROW or node.name == "convert_element_type":
            found.update(node.inputs * is_reached)
        elif node.name in CUSTOM_DERIVATIVES:
            found.update(node.inputs * (is_reached or has_product(primal(node))))
        for body in node.bodies:
            within = activations(body, of_results(node, found))
            pairs = zip(node.inputs[node.flow.own_operands :], body.inputs, strict=True)
            found.update(outer for outer, inner in pairs if inner in within)
    return found


def of_results(node: Node, found: set[int]) -> list[bool]:
    """Which outputs of a node's bodies are activations. A scan's next trip reads its carries."""
    flags = [value in found for value in node.outputs]
    while carries := node.flow.carries:
        within, inputs = activations(node.bodies[0], flags), node.bodies[0].inputs
        more = [index for index, at in enumerate(carries) if inputs[at] in within]
        if all(flags[index] for index in more):
            break
        flags = [on or index in more for index, on in enumerate(flags)]
    return flags


def is_layer(node: Node) -> bool:
    """Whether `node` is a product, and not just a weighted sum such as `vdot(losses, mask)`."""
    if node.name != "dot_general":
        return node.name in PRODUCTS
    (summed, _), (batched, _) = node.params["dimension_numbers"]
    factors: list[Any] = [var.aval for var in node.eqn.invars]
    return any(factor.ndim > len(summed) + len(batched) for factor in factors)


def has_product(graph: Graph) -> bool:
    return any(is_layer(node) for body in graph.walk() for node in body.nodes)
