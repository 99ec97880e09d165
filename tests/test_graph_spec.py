"""The check between rewrites finds a rewrite that is wrong."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._graph.rewrite import Rewrite, graph_of, rewritten
from jaxckpt._rewrites import tidying
from tests.graph_spec import check_rewrite

X = jax.ShapeDtypeStruct((3,), jnp.float32)


def logged_loss(x):
    jax.debug.callback(lambda: None)
    return jnp.sin(jnp.cos(x)).sum()


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda g: {"nodes": g.nodes[::-1]}, "not made yet"),
        (lambda g: {"nodes": [*g.nodes, g.nodes[-1]]}, "makes a value again"),
        (lambda g: {"nodes": g.nodes[:-1]}, "never made"),
        (lambda g: {"nodes": g.nodes[1:]}, "an effect"),
        (lambda g: {"avals": [x.update(shape=(4,)) for x in g.avals]}, "other types"),
        (lambda g: {"outputs": g.inputs}, "the graph's types"),
    ],
)
def test_each_kind_of_broken_graph_is_named(change, says):
    graph, _ = graph_of(logged_loss, X)
    with pytest.raises(AssertionError, match=says):
        check_rewrite(graph, dataclasses.replace(graph, **change(graph)))


class Narrowing(Rewrite):
    def run(self, graph, args):
        return [x.astype(jnp.bfloat16) for x in run_graph(graph, args, graph.bind)]


@pytest.mark.parametrize("count", [1, 2])
def test_a_rewrite_after_differentiation_is_checked_in_any_place_of_its_list(count):
    with pytest.raises(AssertionError):
        jax.eval_shape(rewritten(jax.grad(logged_loss), [Narrowing()] * count), X)


def test_a_rewrite_that_tidies_is_checked(monkeypatch):
    def backwards(graph):
        return dataclasses.replace(graph, nodes=graph.nodes[::-1])

    monkeypatch.setattr(tidying, "fold_transposes", backwards)
    with pytest.warns(PlannerWarning, match="not made yet"):
        jax.eval_shape(jax.grad(jaxckpt.remat(logged_loss, "checkpointing")), X)
