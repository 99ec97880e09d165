"""The values that follow from a graph's constants alone, such as the weights of a resize."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._common.eager import in_new_thread
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import run_nodes
from jaxckpt._graph.primitives import Fusion, Trait

_MOST_BYTES = 2**28  # No value is computed if it takes a larger array than this.
_SHARDINGS = ("sharding", "out_sharding")


def constant_value(graph: Graph, value: int) -> np.ndarray | None:
    """The array that `value` always is, or None if it depends on an input or is dear to compute."""
    if value not in graph.cached(_derived):
        return None
    known = graph.cached(_computed)
    if value not in known:
        known[value] = in_new_thread(_compute, graph, value, jax.config.jax_enable_x64)
    return known[value]


def _computed(graph: Graph) -> dict[int, np.ndarray]:
    return {}


def _derived(graph: Graph) -> set[int]:
    # A constant that is a device's array may be a frozen weight, or lie on several hosts.
    found = {v for v, x in graph.constants.items() if not isinstance(x, jax.Array)}
    for node in graph.nodes:
        is_local = node.name == "pvary" or Trait.COMMUNICATES not in node.primitive.traits
        is_cheap = node.primitive.is_movable(Fusion.REDUCE) and "shard" not in node.name
        is_small = graph.total_size(node.outputs) <= _MOST_BYTES
        if is_local and is_cheap and is_small and found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def _compute(graph: Graph, value: int, has_x64: bool) -> np.ndarray:
    def apply(at: int, operands: list[Any]) -> Sequence[Any]:
        eqn = graph.nodes[at].eqn
        if eqn.primitive.name in ("pvary", "name"):
            return operands
        params = {name: None if name in _SHARDINGS else x for name, x in eqn.params.items()}
        results = eqn.primitive.bind(*operands, **params)
        return results if eqn.primitive.multiple_results else [results]

    def make() -> Any:
        values = dict(graph.constants)
        run_nodes(graph, graph.nodes_for([value], values), values, apply)
        return values[value]

    with jax.enable_x64(has_x64):
        return np.asarray(graph.constants[value] if value in graph.constants else jax.jit(make)())
