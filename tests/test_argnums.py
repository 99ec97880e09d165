"""What `plan` differentiates in, budgets below "min", and what a plan says stands in its way."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxckpt
from benchmarks.measure import error, peak, work
from jaxckpt import BudgetError, ConfigError
from tests.models import normal


def embed(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w.T)


W, X = normal(4, 256) / 4, normal(512, 4)


@pytest.mark.parametrize("argnums", [1, (-1, 0)])
def test_the_budget_covers_the_gradient_in_those_arguments(argnums, tmp_path):
    def loss(w, x):
        return embed(w, x).sum()

    plan = jaxckpt.plan(loss, W, X, budget="300KiB", argnums=argnums)
    ours = jax.jit(jax.value_and_grad(plan.fn, argnums), compiler_options=plan.compiler_options)
    assert peak(ours.lower(W, X).compile()) <= 300 * 1024 < plan.baseline_bytes
    assert error(ours(W, X), jax.value_and_grad(loss, argnums)(W, X)) < 1e-4
    assert plan.verify(W, X).gradient_error < 1e-3
    plan.save(tmp_path / "plan.json")
    with pytest.raises(ConfigError, match="argnums was"):
        jaxckpt.plan(loss, W, X, saved=tmp_path / "plan.json")


def scanned(w, x):
    rows = jax.lax.scan(lambda x, _: (embed(w, jnp.roll(x, 1, 0)), None), x, length=3)[0]
    return {"rows": rows, "best": rows.argmax(1), "name": None}


@pytest.mark.parametrize("fun", [embed, scanned])
def test_with_none_it_covers_the_function_itself(fun):
    plan = jaxckpt.plan(fun, W, X, budget="128KiB", argnums=())
    ours = jax.jit(plan.fn, compiler_options=plan.compiler_options).lower(W, X).compile()
    assert peak(ours) == plan.peak_bytes <= 128 * 1024 < plan.baseline_bytes
    assert error(ours(W, X), fun(W, X)) < 1e-5
    assert plan.verify(W, X).value_error < 1e-5 and "slices" in str(plan)


def test_an_nnx_model_may_be_evaluated_or_differentiated_in_its_input():
    def apply(model, x):
        return embed(model.kernel[...], x)

    def loss(model, x):
        return apply(model, x).sum()

    model = nnx.Linear(4, 256, rngs=nnx.Rngs(0))
    plan = jaxckpt.nnx.plan(apply, model, X, budget="128KiB", argnums=())
    assert plan.baseline_bytes > 128 * 1024 and error(plan.fn(model, X), apply(model, X)) < 1e-5
    plan = jaxckpt.nnx.plan(loss, model, X, budget="300KiB", argnums=-1)
    assert error(*(nnx.grad(each, argnums=1)(model, X) for each in (plan.fn, loss))) < 1e-4
    assert plan.verify(model, X).gradient_error < 1e-3
    with pytest.raises(ConfigError, match=r"argnums=\(1,\) names no floating-point array"):
        jaxckpt.nnx.plan(loss, model, X.astype(int), argnums=1)


def test_the_gradient_in_a_python_number_is_verified():
    plan = jaxckpt.plan(lambda x, scale: jnp.sin(scale * x).sum(), W, 2.0, argnums=1)
    assert plan.verify(W, 2.0).gradient_error < 1e-3


@pytest.mark.parametrize("argnums", [2, (0, -2), "0", True, None])
def test_argnums_are_checked(argnums):
    with pytest.raises(ConfigError, match=r"^argnums: .*\(\) for no gradient"):
        jaxckpt.plan(jnp.vdot, X, X, argnums=argnums)


@pytest.mark.slow
def test_a_budget_may_go_below_min_at_more_work():
    def loss(w, x):
        h = jax.nn.log_softmax(jax.nn.log_softmax(x @ w, 0), 1)
        return jnp.sin(jax.nn.log_softmax(h, 0)).sum()

    args = normal(64, 512) / 8, normal(2048, 64)
    least = jaxckpt.plan(loss, *args, budget="min")
    below = jaxckpt.plan(loss, *args, budget=least.peak_bytes // 2)
    assert work(least.fn, *args) <= 2 * work(loss, *args) < work(below.fn, *args)
    assert below.verify(*args).gradient_error < 1e-3
    with pytest.raises(BudgetError) as refusal:
        jaxckpt.plan(loss, *args, budget=1)
    assert refusal.value.smallest_bytes <= below.peak_bytes and '"min"' not in str(refusal.value)


def test_a_refusal_names_what_ends_the_axis_and_fits_its_advice_to_one_row():
    def loss(w, x):
        ranks = jnp.sort(jnp.tanh(x @ w).ravel())
        return (ranks * jnp.linspace(0, 1, ranks.size)).mean()

    line = f"test_argnums.py:{loss.__code__.co_firstlineno + 1}"
    with pytest.raises(
        BudgetError, match=f"not sliced, because of sort at {line}: it mixes"
    ) as many:
        jaxckpt.plan(loss, W, X, budget="64KiB")
    with pytest.raises(BudgetError) as one:
        jaxckpt.plan(loss, W, X[None], budget="64KiB")
    assert "smaller batch" in str(many.value) and "batch or" not in str(one.value)
    assert f"because of sort at {line}" in str(jaxckpt.plan(loss, W, X, budget="min"))


def test_each_axis_has_its_own_obstacle():
    def loss(w, x):
        z = jnp.tanh(x @ w)
        return jnp.sort(z - z[::-1], 1)[:, ::2].sum()

    (line,) = (x for x in str(jaxckpt.plan(loss, W, X, budget="min")).splitlines() if "whole" in x)
    assert "because of sort at" in line and "another axis, because of rev at" in line
