"""Opening JAX's `softmax` and `logsumexp`, where only the axis that they normalize can be sliced.

From jax 0.12 each is one custom derivative, which the normalized axis cannot go through. Written
out, each is a maximum and a sum that later operations read, and each total gets a pass over slices.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values
from jaxckpt._rewrites.editing import Tidy, repeatedly, replaced_by
from jaxckpt._rewrites.wide import is_large

_FEW_ROWS, _LONG_ROW = 32, 1024


def open_softmaxes(graph: Graph, tidy: Tidy) -> Graph:
    """Write out the softmaxes that have few rows to slice, or that normalize a matrix both ways."""
    ways, stuck = collections.defaultdict[int, set[Any]](set), set[Any]()
    found = {node: dim for node in graph.nodes if (dim := _normalized_dim(graph, node)) is not None}
    sources = {node: _origin(graph, node.inputs[0], dim) for node, dim in found.items()}
    for source, dim in sources.values():
        ways[source].add(dim)
    for node, dim in found.items():
        row = graph.avals[node.inputs[0]].shape[dim]
        has_few_rows = row >= _LONG_ROW and elements(graph, node.inputs[0]) < _FEW_ROWS * row
        if has_few_rows or len(ways[sources[node][0]]) > 1:
            stuck.add((node.eqn, node.outputs))

    def rewrite(graph: Graph, at: int) -> Graph | None:
        node = graph.nodes[at]
        if (node.eqn, node.outputs) not in stuck or (dim := _normalized_dim(graph, node)) is None:
            return None

        def run(values: Values) -> Values:
            is_softmax = _compat.normalizer_in(node.eqn) == "softmax"
            with node.context():
                result = _written_out(values[node.inputs[0]], dim, is_softmax)
                return {node.outputs[0]: result.reshape(graph.avals[node.outputs[0]].shape)}

        return replaced_by(graph, [at], run, tidy)

    return repeatedly(graph, rewrite) if stuck else graph


def _written_out(x: jax.Array, dim: int, is_softmax: bool) -> jax.Array:
    shift = jax.lax.stop_gradient(x.max(dim, keepdims=True))
    shift = shift if is_softmax else jnp.where(jnp.isfinite(shift), shift, 0)
    terms = jnp.exp(x - shift)
    total = terms.sum(dim, keepdims=True)
    return terms / total if is_softmax else jnp.log(total) + shift


def _normalized_dim(graph: Graph, node: Node) -> int | None:
    """The dimension that `node` normalizes, or None unless it is a `softmax` or `logsumexp` of one
    wide real array, with no mask and no weights."""
    if not _compat.normalizer_in(node.eqn) or len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    aval = graph.avals[node.inputs[0]]
    if aval.dtype not in (jnp.float32, jnp.float64) or any(aval.sharding.spec):
        return None
    eqns = list(equations(node.eqn))
    maxima = [eqn.params["axes"] for eqn in eqns if eqn.primitive.name == "reduce_max"]
    if len(maxima) != 1 or len(maxima[0]) != 1 or any(map(_reorders, eqns)):
        return None
    return int(maxima[0][0]) if is_large(graph, node.inputs[0]) else None


def _reorders(eqn: JaxprEqn) -> bool:
    """Whether `eqn` reorders dimensions. After `vmap`, a function of the same name may do so."""
    keys = {"transpose": "permutation", "reshape": "dimensions"}
    order = eqn.params.get(keys.get(eqn.primitive.name, "broadcast_dimensions")) or ()
    return list(order) != sorted(order)


def _origin(graph: Graph, value: int, dim: int) -> tuple[int, int]:
    """The earliest value that `value` is an elementwise function of, and `dim` in that value."""
    while value in graph.makers:
        node, shape = graph.nodes[graph.makers[value]], graph.avals[value].shape
        alike = [each for each in node.inputs if graph.avals[each].shape == shape]
        if node.name == "transpose":
            value, dim = node.inputs[0], node.params["permutation"][dim]
        elif node.primitive.is_elementwise and alike:
            value = min(alike)
        else:
            break
    return value, dim
