"""Slices of a jitted function under `vmap`, whose loop is another library's."""

import functools

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from benchmarks.frameworks import diffrax_ode
from jaxckpt._axes.bodies import axes_of
from jaxckpt._levers.slices import Slices
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_recipe
from tests.fuzz.recipes import watching
from tests.models import EVERYTHING, assert_same_gradient, normal

ARGS = normal(4, 4), normal(7, 4, seed=1)
loop = functools.partial(eqxi.while_loop, max_steps=5, kind="checkpointed")


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jax.tree.map(lambda x: x.clip(-0.01, 0.01), g),))


def grow(w, x):
    """Each row takes a number of trips of its own."""
    return loop(lambda h: h.sum() < 2, lambda h: h + jax.nn.sigmoid(h @ w), x)


def with_its_time(w, x):
    """The rows share that."""
    return loop(lambda c: c[1] < 1, lambda c: (jnp.sin(c[0] @ w) * c[1], c[1] + 0.4), (x, 0.1))


def in_fixed_steps(w, x):
    return with_its_time(w, x)[0]


def over_rows(row, **options):
    mapped = jax.vmap(jax.jit(row), (None, 0), **options)
    return lambda w, x: jnp.sin(mapped(w, x)).sum()


def graph_of(loss):
    return trace(loss, ARGS, {}, EVERYTHING, "test").graph


@pytest.mark.parametrize("row", [in_fixed_steps, lambda w, x: clipped(grow(w, x))])
def test_slices_of_rows_have_the_gradient_of_the_whole(row):
    loss = over_rows(row)
    jax.eval_shape(loss, *ARGS)  # JAX has seen it before, and has cached its trace.
    graph = graph_of(loss)
    recipe = (Slices(0, len(graph.nodes), (0, 0), 7, 3, 1),)
    with watching() as (_, sliced):
        assert_same_gradient(lambda *xs: run_recipe(graph, recipe, xs)[0], loss, *ARGS)
    assert "while" in sliced


def scaled_by_the_time(w, x):
    rows = jax.vmap(jax.jit(with_its_time), (None, 0), (0, None))
    return jnp.multiply(*rows(w, x)).sum()


def with_noise(w, x):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), x.argmax())
    return grow(w, x) + jax.random.normal(key)


@pytest.mark.parametrize(
    "loss",
    [
        over_rows(lambda w, x: grow(clipped(w), x)),
        over_rows(lambda w, x: grow(w, w[0]) * x),
        over_rows(lambda w, x: grow(w.astype(jnp.float8_e4m3fn).astype(float), x)),
        over_rows(lambda w, x: grow(w, x - jax.lax.pmean(x, "rows")), axis_name="rows"),
        over_rows(with_noise),
        over_rows(lambda w, x: grow(*clipped((w, x)))),
        over_rows(lambda w, x: grow(w, x) / eqxi.unvmap_max(1 + (x > 0).sum())),
        scaled_by_the_time,
    ],
)
def test_rows_that_share_something_stay_together(loss):
    graph = graph_of(loss)
    calls = [node for node in graph.nodes if node.name in ("jit", "custom_vjp_call")]
    assert calls and not any(map(axes_of(graph).mappings, calls))


@pytest.mark.slow
def test_a_diffrax_solve_fits_a_budget_and_its_plan_can_be_saved(tmp_path):
    loss, *args = diffrax_ode(depth=1, rows=64)
    plan = jaxckpt.plan(loss, *args, budget="2MiB")
    assert plan.peak_bytes <= 2 * 2**20 < plan.baseline_bytes / 2
    plan.save(tmp_path / "plan.json")
    assert_same_gradient(jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json").fn, loss, *args)


def test_jax_has_its_own_function_again_after_tracing():
    from jax._src.interpreters import batching

    graph_of(over_rows(grow))
    assert batching.batch_jaxpr2.__module__ == batching.__name__
