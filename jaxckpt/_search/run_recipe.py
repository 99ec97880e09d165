"""Running a graph by a recipe. The result is an ordinary JAX function."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Apply, Values, first_values, run_nodes
from jaxckpt._rewrites.trace import Trace
from jaxckpt._search.lever import Recipe


def run_traced(trace: Trace, recipe: Recipe, arrays: Sequence[Any], forgiving: bool = False) -> Any:
    """The traced function's result for `arrays`, computed by `recipe`. If `forgiving`, a lever that
    raises is left out, with a warning."""
    if not recipe:
        outputs = trace.run_unchanged(arrays)
    else:
        outputs = (_run_forgiving if forgiving else run_recipe)(trace.graph, recipe, arrays)
    return trace.result.fill([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs])


def run_recipe(
    graph: Graph, recipe: Recipe, args: Sequence[Any], in_loop: bool = False
) -> list[Any]:
    """Run `graph` by `recipe`. With `in_loop`, a loop keeps it apart from its recomputation."""
    values = first_values(graph, args)
    # A barrier also keeps levers in order, so only a lone lever can do without one.
    needs_barrier = not (in_loop and len(recipe) == 1)
    run_span(graph, range(len(graph.nodes)), recipe, values, needs_barrier=needs_barrier)
    return graph.results(values)


def run_span(
    graph: Graph,
    span: range,
    recipe: Recipe,
    values: Values,
    *,
    needs_barrier: bool = True,
    apply: Apply | None = None,
) -> None:
    """Run the nodes of `span`, and add their results to `values`. `apply` is the interpreter's
    hook, for the nodes that no lever covers."""
    done = span.start
    for lever in recipe:
        run_nodes(graph, range(done, lever.start), values, apply)
        lever.run(graph, values, needs_barrier)
        done = lever.span.stop
    run_nodes(graph, range(done, span.stop), values, apply)


def _run_forgiving(graph: Graph, recipe: Recipe, args: Sequence[Any]) -> list[Any]:
    values, done = first_values(graph, args), 0
    for lever in recipe:
        run_nodes(graph, range(done, lever.start), values)
        try:
            lever.run(graph, values, needs_barrier=True)
        except Exception as error:
            run_nodes(graph, lever.span, values)  # An error here is the user's.
            graph.faults.report(lever.activity, [graph.nodes[at] for at in lever.span], error)
        done = lever.span.stop
    run_nodes(graph, range(done, len(graph.nodes)), values)
    return graph.results(values)
