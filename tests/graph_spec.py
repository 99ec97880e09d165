"""What must hold of a graph between any two rewrites. Every test and fuzzer checks it."""

import functools

import jax

from jaxckpt._graph import rewrite
from jaxckpt._graph.equations import runs_once
from jaxckpt._rewrites.tidying import Tidying
from jaxckpt._rewrites.trace import Trace


def _types(avals):
    return [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in avals]


def _types_of(graph, values):
    return _types(graph.avals[value] for value in values)


def check_graph(graph):
    """Each value is made once, before it is read, and has the type that its equations say."""
    known = {*graph.inputs, *graph.constants}
    for at, node in enumerate(graph.nodes):
        place = f"node {at} ({node.name})"
        assert known.issuperset(node.inputs), f"{place} reads a value that is not made yet"
        assert known.isdisjoint(node.outputs), f"{place} makes a value again"
        traced = _types(var.aval for var in (*node.eqn.invars, *node.eqn.outvars))
        assert _types_of(graph, node.inputs + node.outputs) == traced, f"{place} has other types"
        known.update(node.outputs)
    assert known.issuperset(graph.outputs), "a result is never made"


def check_rewrite(before, after):
    """The new graph takes and returns the same types, and has the same effects in their order."""

    def signature(graph):
        return _types_of(graph, graph.inputs), _types_of(graph, graph.outputs)

    def effects(graph):
        return [node.name for node in graph.nodes if node.eqn.effects and runs_once(node.eqn)]

    check_graph(after)
    assert signature(after) == signature(before), "the rewrite changes the graph's types"
    assert effects(after) == effects(before), "the rewrite drops, repeats or moves an effect"


def _checked(tidy):
    def run(graph):
        if (after := tidy(graph)) is not graph:
            check_rewrite(graph, after)
        return after

    return run


def check_every_rewrite():
    """From here on, those before differentiation and those after it are checked."""
    tidyings, replaced_by = Tidying.rewrites, Trace.replaced_by
    call, run_rewritten = rewrite.Rewrite.__call__, rewrite.run_rewritten

    def loss_replaced_by(loss, *args):
        after = replaced_by(loss, *args)
        assert _types(after.jaxpr.out_avals[:1]) == _types(loss.jaxpr.out_avals[:1])
        return after

    def checked_run(graph, rewrites, args):
        check_graph(graph)
        results = run_rewritten(graph, rewrites, args)
        if _types(map(jax.typeof, args)) == _types_of(graph, graph.inputs):  # Or it is on shards.
            assert _types(map(jax.typeof, results)) == _types_of(graph, graph.outputs)
        return results

    Tidying.rewrites = lambda self: list(map(_checked, tidyings(self)))
    Trace.replaced_by, rewrite.run_rewritten = loss_replaced_by, checked_run
    rewrite.Rewrite.__call__ = lambda self, graph: _checked(functools.partial(call, self))(graph)
