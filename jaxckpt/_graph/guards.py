"""Guards against XLA optimizations that could break a rewritten program but not the plain one.

A maximum's derivative looks for the elements that equal it, and divides by their count. XLA may
compute the elements anew for that search, and round them another way. Then none is found, and the
gradient is NaN. With a barrier, both read the same array.

On the CPU, XLA may fuse `x.at[1:].set(x[:-1])` into one loop that runs in place, and so reads what
it has just written (github.com/openxla/xla/issues/49176). That needs a reshape beside the update,
which slices and nested scans add. With a barrier, the update is made before it is written.

From jaxlib 0.12, XLA may fold the factor of a mean into a function such as `rsqrt`, and take it
away from the mean's other readers in that fusion. A layer norm's derivative is such a reader, once
it is recomputed, from 4096 rows on. With a barrier, the mean is computed outside that fusion.

XLA may fuse a product, unrounded, into the subtraction of its maximum. The largest term then misses
0 by up to half a digit, and a softmax of a row that was masked and then scaled is NaN. With a
barrier, the product is rounded first.

XLA may give an FFT the layout of its neighbours, but can run only a row-major one. A constraint on
each side keeps it so.

`guarded` also applies `depthwise.py`, `picks.py` and `pools.py`, which are for speed and memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxckpt import _compat
from jaxckpt._common.barriers import cotangent_barrier, value_barrier
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.depthwise import is_taken_densely, with_taps
from jaxckpt._graph.equations import equations
from jaxckpt._graph.picks import picks_from_rows, with_dense_derivative
from jaxckpt._graph.pools import is_small_pool, with_fused_derivative

_TAKE_FACTORS = frozenset({"rsqrt", "sqrt", "exp", "expm1", "log", "log1p", "logistic", "erf"})
_MOST_STEPS = 8  # How many nodes back from such a function a mean is looked for.


def guarded(
    graph: Any, node: Any, bind: Callable[[Sequence[Any]], Sequence[Any]], operands: Sequence[Any]
) -> Sequence[Any]:
    """Run a `node` of the whole `graph`, or a slice of it, by `bind` and with its guards."""
    operands = list(operands)
    if is_taken_densely(node.eqn, operands):
        with node.context():
            return with_taps(node.params, bind, operands)
    if picks_from_rows(node.eqn) and _has_whole_rows(graph, node, operands[0]):
        with node.context():
            return with_dense_derivative(node.params, bind, operands)
    if is_small_pool(node.eqn):
        with node.context():
            return with_fused_derivative(node.eqn, bind, operands)
    if node.name == "fft":
        return [_row_major(x) for x in bind([_row_major(operands[0])])]
    if _scales_masked_scores(graph, node) and _has_its_maximum_taken(graph, node.outputs[0]):
        return [_on_the_cpu(value_barrier, bind(operands)[0])]
    if node.name == "dynamic_slice":  # The transpose of a slice is an update.
        return cotangent_barrier(list(bind(operands)))
    if node.name == "dynamic_update_slice" or node.name.startswith("scatter"):
        update = 1 if node.name == "dynamic_update_slice" else 2
        operands[update] = jax.lax.optimization_barrier(operands[update])
    elif node.name in ("reduce_max", "reduce_min") and graph.may_have_cotangent(node.outputs[0]):
        operands[0] = value_barrier(operands[0])
    elif may_lose_a_factor(graph, node):
        operands[0] = jax.lax.optimization_barrier(operands[0])
    return bind(operands)


def may_lose_a_factor(graph: Any, node: Any) -> bool:
    return node.name in _TAKE_FACTORS and _compat.misplaces_factors() and _is_mean(graph, node)


def _scales_masked_scores(graph: Any, node: Any) -> bool:
    """Whether `node` may scale masked scores. Only a mask's fill is large enough to round badly."""
    makers = (graph.nodes[graph.makers[v]].name for v in node.inputs if v in graph.makers)
    return node.name in ("mul", "div") and not {"add", "sub", "select_n"}.isdisjoint(makers)


def _has_its_maximum_taken(graph: Any, value: int) -> bool:
    """Whether a reader takes the maximum of `value`, if only within a rule like `softmax`'s."""

    def takes_it(node: Any) -> bool:
        inner = equations(node.eqn) if node.name == "custom_jvp_call" else [node.eqn]
        return any(eqn.primitive.name == "reduce_max" for eqn in inner)

    readers = (graph.nodes[at] for at in graph.readers.get(value, ()))
    return is_inexact(graph.avals[value]) and any(map(takes_it, readers))


def _on_the_cpu(guard: Callable[[Any], Any], x: Any) -> Any:
    if not isinstance(x, jax.core.Tracer):  # An eager operation is never fused, so needs no guard.
        return x
    return jax.lax.platform_dependent(x, cpu=guard, default=lambda x: x)


def _has_whole_rows(graph: Any, node: Any, table: Any) -> bool:
    """Whether `table` is unsliced along the dimension that is picked from. Otherwise the indices
    must be shifted into the slice, which only `bind` does."""
    (dim,) = node.params["dimension_numbers"].start_index_map
    return bool(table.shape[dim] == graph.avals[node.inputs[0]].shape[dim])


def _row_major(x: Any) -> jax.Array:
    def constrained(x: jax.Array) -> jax.Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    return _on_the_cpu(constrained, x)


def _is_mean(graph: Any, reader: Any) -> bool:
    """Whether `reader` reads an array of scaled reductions, or one made from it in a few steps."""
    size, names, values = graph.avals[reader.inputs[0]].size, set[str](), set(reader.inputs)
    if size <= 1:
        return False
    for _ in range(_MOST_STEPS):
        makers = [graph.nodes[graph.makers[value]] for value in values if value in graph.makers]
        names.update(node.name for node in makers)
        operands = (value for node in makers for value in node.inputs)
        values = {v for v in operands if graph.sizes[v] and graph.avals[v].size == size}
    return bool(names & {"mul", "div"}) and any(name.startswith("reduce_") for name in names)
