"""The magnitude, or *size*, of each value's cotangent, as far as the graph alone shows it.

A loss has the cotangent 1, and its terms with constant weights have constant cotangents. A value
that only metrics read has none. Behind a logarithm, the size depends on the data and may be 1e-38.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Trait

UNKNOWN = math.nan  # Sums and products with it are unknown too.


def with_cotangents(graph: Graph, of_outputs: Sequence[float]) -> Graph:
    """Fill in the `cotangents` of `graph` and its bodies. A size of 0 means no cotangent at all."""
    sizes = flow_back(graph, zip(graph.outputs, of_outputs, strict=True))

    def with_bodies(node: Node) -> Node:
        bodies = tuple(with_cotangents(body, _of_body(node, sizes)) for body in node.bodies)
        return dataclasses.replace(node, bodies=bodies) if bodies else node

    known = {v: sizes[v] for v in range(len(graph.avals)) if math.isfinite(sizes[v])}
    return dataclasses.replace(graph, nodes=list(map(with_bodies, graph.nodes)), cotangents=known)


def flow_back(
    graph: Graph, seeds: Iterable[tuple[int, float]], members: Iterable[int] | None = None
) -> Mapping[int, float]:
    """The size of each cotangent, as the `seeds` flow back through all nodes or the `members`."""
    sizes = collections.defaultdict[int, float](float)
    for value, size in seeds:
        sizes[value] += size
    constants = graph.cached(scalar_constants)
    for node in reversed(graph.nodes if members is None else [graph.nodes[at] for at in members]):
        if _has_derivative(graph, node) and any(sizes[value] for value in node.outputs):
            of_operands = _of_operands(node, sizes, constants)
            for value, size in zip(node.inputs, of_operands, strict=True):
                sizes[value] += size if is_inexact(graph.avals[value]) else 0
    return sizes


def varied_values(graph: Graph, inputs: Iterable[int]) -> set[int]:
    """The values that may have a derivative in these inputs."""
    found = set(inputs)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs) and _has_derivative(graph, node):
            found.update(value for value in node.outputs if is_inexact(graph.avals[value]))
    return found


def _has_derivative(graph: Graph, node: Node) -> bool:
    if node.name == "sign":  # The sign of a complex number turns with that number.
        return jnp.issubdtype(graph.avals[node.inputs[0]].dtype, jnp.complexfloating)
    return Trait.NO_DERIVATIVE not in node.primitive.traits


def scalar_constants(graph: Graph) -> dict[int, float]:
    """The magnitudes of the values that are one finite number throughout, other than 0."""
    found = {}
    for value, constant in graph.constants.items():
        aval = graph.avals[value]
        is_scalar = isinstance(aval, jax.core.ShapedArray) and not aval.shape
        is_known = not isinstance(constant, jax.core.Tracer)
        if is_scalar and is_known and jnp.issubdtype(aval.dtype, jnp.number):
            size = abs(np.asarray(constant).item())
            if 0 < size < math.inf:
                found[value] = float(size)
    for node in graph.nodes:
        keeps = Trait.KEEPS_CONSTANTS in node.primitive.traits
        if keeps and node.inputs[0] in found and is_inexact(graph.avals[node.outputs[0]]):
            found[node.outputs[0]] = found[node.inputs[0]]
    return found


def _of_operands(
    node: Node, sizes: Mapping[int, float], constants: Mapping[int, float]
) -> list[float]:
    if node.bodies:
        return _through_bodies(node, sizes)
    size = sizes[node.outputs[0]]
    if node.name == "mul":
        factors = [constants.get(other, UNKNOWN) for other in node.inputs[::-1]]
    elif node.name == "div":
        factors = [1 / constants.get(node.inputs[1], UNKNOWN), UNKNOWN]
    elif Trait.PASSES_COTANGENT in node.primitive.traits and len(node.outputs) == 1:
        factors = [1] * len(node.inputs)
    else:
        return [UNKNOWN] * len(node.inputs)
    return [size * factor or UNKNOWN for factor in factors]  # An underflow is not "none at all".


def _of_body(node: Node, sizes: Mapping[int, float]) -> list[float]:
    """The sizes of the cotangents of the outputs of a node's bodies."""
    given = [sizes[value] for value in node.outputs]
    if not isinstance(node.flow, Scan):
        return given
    carries = len(node.flow.carries)
    return [UNKNOWN if at < carries or size else 0 for at, size in enumerate(given)]


def _through_bodies(node: Node, sizes: Mapping[int, float]) -> list[float]:
    totals = np.zeros(len(node.inputs))
    for body in node.bodies:
        inner = flow_back(body, zip(body.outputs, _of_body(node, sizes), strict=True))
        totals[node.flow.own_operands :] += [inner[value] for value in body.inputs]
    if not node.flow.trips:  # A scan of no trips returns its carries unchanged.
        totals[:] = UNKNOWN
    return totals.tolist()
