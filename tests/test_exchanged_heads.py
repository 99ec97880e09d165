"""Heads that devices exchange for tokens: with a dimension for the devices, they can be sliced."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from benchmarks.measure import error
from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import axis_ids, path_of
from jaxckpt._axes.regions import checked_region
from jaxckpt._levers import Slices
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision
from jaxckpt._search.layouts.prices import Prices
from jaxckpt._search.variant import Choice
from jaxckpt._step.driver import planning
from jaxckpt._variants.remade import Remaking
from tests.fuzz.layouts import forcing_layouts, with_kernel
from tests.fuzz.parts import KEEPING, gradient_in
from tests.models import normal

WIDTH, DEPTH = 128, 4


def loss(layers, x):
    for w in layers:
        if w[0].shape == w[1].shape:  # One projection for all, and a gain that the heads share.
            fused = (x @ jnp.concatenate(w[:3], 1)).reshape(1, len(x), -1, 3 * DEPTH)
            q, k, v = jnp.split(fused * jnp.broadcast_to(w[3][0, : 3 * DEPTH], fused.shape), 3, -1)
        else:
            q, k, v = ((x @ each).reshape(1, len(x), -1, DEPTH) for each in w[:3])
        first, second = jnp.split(q * jax.lax.rsqrt((q**2).mean(-1, keepdims=True) + 1), 2, -1)
        q = jnp.concatenate([second, -first], -1) * jnp.cos(jnp.arange(len(x)))[:, None, None]
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = jnp.tanh(x + mixed.reshape(len(x), -1) @ w[3])
    return (x**2).mean()


def in_slices_of_heads(problem):
    """Slice the first attention along the axis that has its heads, as far as that goes."""
    variants = problem.in_order([*problem.given, Remaking()])
    graph = problem.graph_for(Choice((), variants))
    axes, at = axes_of(graph), [node.name for node in graph.nodes].index("attention")
    axis = next(axis for axis in axis_ids(axes) if at in path_of(axes, axis).mappings)
    mappings, stop = path_of(axes, axis)
    names = [graph.nodes[each].name for each in mappings]
    assert "dot_general" in names and names.count("all_to_all") >= 2
    length = checked_region(axes, mappings, range(stop)).length
    choice = Choice((Slices(0, stop, axis, length, 1, ordered=True),), variants)
    return Decision(choice, 0.0, None, problem, Compiler(problem))


@pytest.mark.slow
@pytest.mark.parametrize("key_heads", [4, 8, 16])
def test_devices_exchange_a_few_heads_at_a_time(key_heads, monkeypatch):
    monkeypatch.setattr(Prices, "of_weight", lambda *_: 0)  # So that the tokens are split.
    monkeypatch.setattr(Prices, "_of_collective", lambda self, sent, _: self.of_sending(sent) / 99)
    monkeypatch.setattr(planning, "fit_or_refuse", in_slices_of_heads)
    shapes = [(WIDTH, DEPTH * n) for n in (16, key_heads, key_heads)] + [(DEPTH * 16, WIDTH)]
    layers, x = (
        [[normal(*shape, seed=at) / 11 for at, shape in enumerate(shapes)]] * 2,
        normal(512, WIDTH),
    )
    mesh = jax.make_mesh((4,), ("data",))
    with forcing_layouts(), with_kernel("mosaic"):
        step = jaxckpt.train_step(loss, KEEPING, mesh=mesh, budget="min", skip_nonfinite=False)
        state = step.init(layers, batch=x)
        text, found = step.compile(state, x).as_text(), gradient_in(step(state, x)[0])
    assert re.search(r'all-to-all\(.*op_name="[^"]*while/body', text)
    assert error(found, jax.jit(jax.grad(loss))(layers, x)) < 1e-4
