"""Running a graph by a recipe. The result is an ordinary JAX function."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxckpt._dtypes import is_coarse
from jaxckpt._graph.ir import Graph
from jaxckpt._graph.trace import Trace
from jaxckpt._planner.blame import ACTIVITIES
from jaxckpt._planner.levers import LEVERS
from jaxckpt._planner.ordering import gradients_together
from jaxckpt._planner.recipe import Recipe, Segment, Slices
from jaxckpt._planner.slicing import run_slices

_SAVED = "jaxckpt.saved"
_SAVE_NAMED = jax.checkpoint_policies.save_only_these_names(_SAVED)
_OFFLOADED = "jaxckpt.offloaded"
_SAVE_AND_OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[_SAVED],
    names_which_can_be_offloaded=[_OFFLOADED],
    offload_src="device",
    offload_dst="pinned_host",
)
_APPLY = {lever.step: lever.apply for lever in LEVERS}


def run(trace: Trace, recipe: Recipe, arrays: Sequence[Any], forgiving: bool = False) -> Any:
    """The traced function's result for `arrays`, computed by `recipe`. If `forgiving`, a step that
    raises is left out, with a warning."""
    if not recipe:
        outputs = trace.run_unchanged(arrays)
    else:
        outputs = (_interpret_forgiving if forgiving else interpret)(trace.graph, recipe, arrays)
    return trace.result.fill([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs])


def _interpret_forgiving(graph: Graph, recipe: Recipe, args: Sequence[Any]) -> list[Any]:
    values, done = graph.constants | dict(zip(graph.inputs, args, strict=True)), 0
    for step in recipe:
        graph.run_nodes(range(done, step.start), values)
        done = step.stop if isinstance(step, Segment | Slices) else step.start + 1
        try:
            _run_span(graph, Segment(step.start, done, (), (step,)), values)
        except Exception as error:
            graph.run_nodes(range(step.start, done), values)  # If this raises, it is the user's.
            graph.faults.report(ACTIVITIES[type(step)], graph.nodes[step.start : done], error)
    graph.run_nodes(range(done, len(graph.nodes)), values)
    return graph.results(values)


def interpret(
    graph: Graph, recipe: Recipe, args: Sequence[Any], in_loop: bool = False
) -> list[Any]:
    values = graph.constants | dict(zip(graph.inputs, args, strict=True))
    # Between segments a barrier also keeps the order, so only a lone one can do without.
    barrier = not (in_loop and len(recipe) == 1)
    _run_span(graph, Segment(0, len(graph.nodes), (), recipe), values, barrier)
    return graph.results(values)


def _run_span(graph: Graph, span: Segment, values: dict[int, Any], barrier: bool = True) -> None:
    """Run the nodes of `span`, and add their results to `values`."""
    steps = {step.start: step for step in span.inner}
    names = dict.fromkeys(span.saved, _SAVED) | dict.fromkeys(span.offloaded, _OFFLOADED)
    values.update({v: _named(values[v], names[v]) for v in span.offloaded if v in values})
    at = span.start
    while at < span.stop:
        node, step = graph.nodes[at], steps.get(at)
        if isinstance(step, Segment | Slices):
            if isinstance(step, Segment) or not run_slices(graph, step, values, _run_span):
                segment = step if isinstance(step, Segment) else Segment(*step[:2], (), step.inner)
                _run_checkpoint(graph, segment, values, barrier)
            at = step.stop
            continue
        operands = graph.operands(at, values)
        if step is None or not node.bodies:  # In a slice, the node may have run before the loop.
            results = graph.apply(at, operands)
        else:
            with node.context(), node.eqn.ctx.manager:
                results = _APPLY[type(step)](node, step, operands, interpret)
        for value, result in zip(node.outputs, results, strict=True):
            values[value] = _named(result, names[value]) if value in names else result
        at += 1


def _named(x: Any, name: str) -> Any:
    """`x`, for a checkpoint's policy to save. JAX passes what it saves through `reduce_precision`,
    which refuses a complex value and changes an 8-bit one. The latter is recomputed instead."""
    dtype = jax.typeof(x).dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(_named(jax.lax.real(x), name), _named(jax.lax.imag(x), name))
    return x if is_coarse(dtype) else checkpoint_name(x, name)


def _run_checkpoint(graph: Graph, segment: Segment, values: dict[int, Any], barrier: bool) -> None:
    nodes = graph.nodes[segment.start : segment.stop]
    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    constants = {value: values[value] for value in read if value in graph.constants}
    inputs = [value for value in read if value not in constants]
    returned = set(graph.outputs)
    outputs = [v for v in made if v in returned or graph.last_use.get(v, -1) >= segment.stop]

    def recomputed(*args: Any) -> list[Any]:
        local = constants | dict(zip(inputs, args, strict=True))
        _run_span(graph, segment, local)
        return [local[value] for value in outputs]

    policy = _SAVE_AND_OFFLOAD if segment.offloaded else _SAVE_NAMED if segment.saved else None
    checkpoint = jax.checkpoint(recomputed, policy=policy, prevent_cse=barrier)
    ordered = segment.ordered and barrier
    args = gradients_together(graph, inputs, values) if ordered else map(values.get, inputs)
    values.update(zip(outputs, checkpoint(*args), strict=True))
