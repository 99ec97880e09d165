"""`plan.verify` passes a right plan, and catches a wrong one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from benchmarks.measure import peak
from jaxckpt import ConfigError, JaxckptError
from jaxckpt._axes.split import Window
from jaxckpt._levers import early_gradient
from jaxckpt._report.verify import verifier
from jaxckpt._targets.target import Target
from tests.models import deep, deep_loss, normal, recipe_of, weights


def head(params, x):
    return jax.nn.logsumexp(jnp.tanh(x @ params["w"]) * 3 + params["bias"], -1).mean()


ARGS = {"w": normal(8, 256), "bias": normal(256)}, normal(512, 8)


def with_room(monkeypatch, room):
    monkeypatch.setattr(Target, "memory_limit", lambda *_: room)


def break_gradients(monkeypatch):
    """Slices give the right value, and for one leaf a gradient that is 2% too large."""
    right = early_gradient.EarlyGradient._with_gradients

    def wrong(*args, **kwargs):
        results, (first, *others) = right(*args, **kwargs)
        return results, [first * 1.02, *others]

    monkeypatch.setattr(early_gradient.EarlyGradient, "_with_gradients", wrong)


def test_it_runs_where_the_plain_gradient_does_not_fit(monkeypatch, compilations):
    args = [w / 4 for w in weights(16)], normal(512, 32)
    plan = jaxckpt.plan(deep_loss, *args, budget="min")
    with_room(monkeypatch, plan.baseline_bytes // 2)
    compilations.clear()
    found = plan.verify(*args)
    assert found.value_error < 1e-5
    assert found.gradient_error < 1e-4
    assert found.unchecked == ()
    assert max(peak(each.compile()) for each in list(compilations)) < plan.baseline_bytes // 2


@pytest.mark.parametrize("plain_fits", [True, False])
def test_it_catches_a_rewrite_with_a_wrong_gradient(plain_fits, monkeypatch):
    break_gradients(monkeypatch)
    plan = jaxckpt.plan(head, *ARGS, budget="256KiB")
    assert any(getattr(lever, "early", None) for lever in recipe_of(plan))
    if not plain_fits:
        monkeypatch.setattr(
            "jaxckpt._report.verify.verifier._Verifier._reverse_slopes", does_not_fit
        )
    with pytest.raises(JaxckptError, match=r"the gradient differs from plain JAX's by 0\.0"):
        plan.verify(*ARGS)


def does_not_fit(*_, **__):
    raise verifier._UncheckedError("does not fit the device")


def test_it_catches_a_rewrite_with_a_wrong_value(monkeypatch):
    right = Window.stack

    def first_slice_twice(*args):
        stacked, rest = right(*args)
        return stacked.at[1].set(stacked[0] * 2), rest

    monkeypatch.setattr(Window, "stack", first_slice_twice)
    with pytest.raises(JaxckptError, match=r"the loss \(.* against .*\) differs"):
        jaxckpt.plan(head, *ARGS, budget="min").verify(*ARGS)


@pytest.mark.parametrize("spoil", [jax.lax.stop_gradient, lambda b: b + 0 * jnp.sqrt(b - b)])
def test_it_catches_a_small_leaf_that_is_lost_or_not_finite(spoil):
    def loss(params, x):
        return head(params | {"bias": params["bias"] / 1000}, x)

    plan = jaxckpt.plan(loss, *ARGS, budget="min")
    wrong = dataclasses.replace(plan, fn=lambda p, x: plan.fn(p | {"bias": spoil(p["bias"])}, x))
    with pytest.raises(JaxckptError, match="the gradient differs"):
        wrong.verify(*ARGS)


def test_it_compares_the_other_results():
    def loss(params, x, key):
        return head(params, x), {"name": "head", "top": x.max(), "key": jax.random.split(key)[0]}

    args = *ARGS, jax.random.key(0)
    plan = jaxckpt.plan(loss, *args, budget="min", has_aux=True)
    assert plan.verify(*args).unchecked == ()
    wrong = dataclasses.replace(plan, fn=lambda p, x, key: loss(p, x, jax.random.key(1)))
    with pytest.raises(JaxckptError, match=r"aux\['key'\] differs"):
        wrong.verify(*args)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_rounding_is_no_alarm(dtype, monkeypatch):
    def loss(params, x):
        return head(params, jnp.where(x > -2, x, -1e30).clip(-2))  # In float16 that is infinite.

    monkeypatch.setattr("jaxckpt._report.verify.verifier._Verifier._reverse_slopes", does_not_fit)
    with jax.enable_x64(dtype == "float64"):
        args = jax.tree.map(lambda x: jnp.asarray(x, dtype), ARGS)
        found = jaxckpt.plan(loss, *args, budget="min").verify(*args)
    assert found.unchecked == ()
    assert found.gradient_error < 100 * jnp.finfo(dtype).eps


def test_complex_weights_are_no_alarm():
    args = jax.lax.complex(normal(8, 64), normal(8, 64, seed=1)), ARGS[1]
    plan = jaxckpt.plan(lambda w, x: jnp.abs(jnp.sin(x @ w / 8)).mean(), *args, budget="min")
    assert plan.verify(*args).gradient_error < 1e-4


def test_what_is_zero_but_for_rounding_is_no_alarm():
    def loss(w, x, target):
        h = jnp.tanh(x @ w)
        return ((h - target) ** 2).mean(), (h - target.mean()).sum()

    w, x = ARGS[0]["w"], ARGS[1]
    args = w, x, jnp.asarray(np.tanh(np.float64(x) @ np.float64(w)), jnp.float32)
    plan = jaxckpt.plan(loss, *args, budget="min", has_aux=True)
    # It is as right, and rounds otherwise.
    plan = dataclasses.replace(plan, fn=lambda w, x, target, fn=plan.fn: fn(w * 3, x / 3, target))
    found = plan.verify(*args)
    assert any("the gradient" in each and "last bits" in each for each in found.unchecked)


def test_the_users_own_nan_is_not_called_a_bug(monkeypatch):
    def loss(params, x):
        h = x @ params["w"]
        return jnp.where(h > 0, jnp.sqrt(h), 0).mean()

    plan = jaxckpt.plan(loss, *ARGS, budget="min")
    assert "in plain JAX it is not finite" in plan.verify(*ARGS).unchecked[0]
    monkeypatch.setattr(verifier._Verifier, "_reverse_slopes", does_not_fit)
    with pytest.raises(JaxckptError, match="plain gradient may not be finite either"):
        plan.verify(*ARGS)


@pytest.mark.parametrize(("dtype", "factor"), [("bfloat16", 2), ("float32", 1.05)])
@pytest.mark.slow
def test_one_wrong_leaf_among_many_is_caught_whatever_the_metrics_dtype(dtype, factor):
    def loss(params, x):
        value = sum(jnp.tanh(x @ w).astype(float).mean() for w in params)
        return value, value.astype(jnp.bfloat16)

    def wrong(params, x):
        return loss(
            [
                params[0] + (factor - 1) * (params[0] - jax.lax.stop_gradient(params[0])),
                *params[1:],
            ],
            x,
        )

    args = jax.tree.map(lambda x: x.astype(dtype), (weights(24, 8), ARGS[1][:32]))
    plan = jaxckpt.plan(loss, *args, has_aux=True)
    with pytest.raises(JaxckptError, match="the gradient differs"):
        dataclasses.replace(plan, fn=wrong).verify(*args)


def test_a_float16_step_is_checked_at_its_loss_scale(monkeypatch):
    def loss(params, x):
        return head(params, x).astype(float) * 1e-3

    monkeypatch.setattr(verifier._Verifier, "_reverse_slopes", does_not_fit)
    settings = {"accumulation": "mixed_precision", "compute_dtype": "float16"}
    step = jaxckpt.train_step(loss, optax.sgd(1.0), **settings)
    state = step.init(ARGS[0])
    assert step.plan(state, ARGS[1]).verify(state, ARGS[1]).gradient_error < 0.05


@pytest.mark.slow
def test_it_says_what_it_could_not_check(monkeypatch):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))

    def loss(params, x):
        return deep_loss([clip(w) for w in params], x)

    _, *args = deep()
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert plan.verify(*args).gradient_error < 1e-4  # By the plain gradient, which fits.
    assert "planned shapes" in plan.verify(args[0], args[1][:100]).unchecked[0]
    assert "not finite" in plan.verify(args[0], args[1] * np.nan).unchecked[0]
    with_room(monkeypatch, plan.baseline_bytes // 2)
    found = plan.verify(*args)
    assert (found.gradient_error, found.value_error < 1e-5) == (None, True)
    (sentence,) = found.unchecked
    assert "custom_vjp" in sentence
    assert "the plain gradient does not fit" in sentence
    with_room(monkeypatch, 1)
    assert dataclasses.astuple(plan.verify(*args))[:2] == (None, None)


def test_it_needs_real_arguments():
    plan = jaxckpt.plan(head, *ARGS)
    with pytest.raises(ConfigError, match="real arrays"):
        plan.verify(*jax.eval_shape(lambda: ARGS))
    with pytest.raises(ConfigError, match="give the arguments"):
        plan.verify()


@pytest.mark.parametrize(
    "settings",
    [
        {"microbatches": 2},
        {"microbatches": 2, "accumulation": "standard"},
        {"mesh": 2},
        {"mesh": 2, "sync": "no_sync"},
        {"mesh": 2, "shard": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_steps_plan_is_checked_as_the_step_runs_it(settings, monkeypatch):
    def loss(params, x, key):
        return jaxckpt.Loss(head(params, x * jax.random.bernoulli(key, 0.9, x.shape)), len(x))

    (params, x), settings = ARGS, dict(settings)
    if "mesh" in settings:
        settings["mesh"] = mesh = jax.make_mesh((2,), ("data",))
    if settings.pop("shard", False):
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("data")))
    step = jaxckpt.train_step(loss, optax.adam(1.0), budget="min", **settings)
    state = step.init(params, key=jax.random.key(0))
    plan = step.plan(state, x)
    found = plan.verify(state, x)
    assert found.gradient_error < 1e-4
    assert ["first" in each for each in found.unchecked] == [True] * ("accumulation" in settings)
    with pytest.raises(ConfigError, match="the state from step"):
        plan.verify(params, x)
    with pytest.raises(ConfigError, match="like those of"):
        plan.verify(state, x[:256])
    monkeypatch.setattr(
        Window, "stack", lambda *args, right=Window.stack: right(args[0], 2 * args[1], args[2])
    )
    with pytest.raises(JaxckptError, match="differs"):
        plan.verify(state, x)
    assert not step(state, x)[1]["skipped"].any()


@pytest.mark.slow
def test_an_nnx_model_is_checked_and_left_as_it_was():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 256, rngs=rngs), nnx.BatchNorm(256, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    )
    before = jax.tree.leaves(nnx.state(model))
    plan = jaxckpt.nnx.plan(lambda m, x: jnp.exp(m(x) / 2).mean(), model, ARGS[1], budget="min")
    found = plan.verify(model, ARGS[1])
    assert (found.gradient_error < 1e-3, found.unchecked) == (True, ())
    assert list(map(id, jax.tree.leaves(nnx.state(model)))) == list(map(id, before))
