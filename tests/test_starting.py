"""Nothing is planned twice, a long wait is explained, and small slips do not stop a run."""

import functools
import logging
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from benchmarks.workloads import gpt
from jaxckpt._search import progress
from jaxckpt._step.driver import many_shapes
from tests.models import normal

W, X = normal(8, 8), normal(16, 8)


def loss(w, x):
    return ((x @ w) ** 2).mean()


def test_init_with_another_seed_plans_nothing_again(compilations):
    traces = []
    step = jaxckpt.train_step(
        lambda *x: traces.append(0) or loss(*x), optax.sgd(1), budget="device"
    )
    for seed in range(3):
        state, _ = step(step.init(w := normal(8, 8, seed=seed), batch=X), X)
        np.testing.assert_allclose(state.params, w - jax.grad(loss)(w, X), atol=1e-5)
    assert len(traces) == len(compilations) == 1


class Net(nnx.Module):
    def __init__(self, seed, scale=2.0):
        start = nnx.initializers.normal(0.1)
        self.layer = nnx.Linear(8, 8, kernel_init=start, rngs=nnx.Rngs(seed))
        self.act, self.gelu = (lambda x: x * scale), functools.partial(nnx.gelu, approximate=False)

    def __call__(self, x):
        return self.act(self.gelu(self.layer(x)))


class JittingNet(Net):
    def __init__(self, seed, scale=2.0):
        super().__init__(seed, scale)
        factors = jnp.full(8, scale)
        self.act, self.gelu = jax.jit(lambda x: x * factors), jax.checkpoint(jax.jit(nnx.gelu))


def equinox_net(seed, scale=2.0):
    return eqx.nn.MLP(8, 8, 8, 1, activation=lambda x: x * scale, key=jax.random.key(seed))


def filtering_net(seed, scale=2.0):
    net, times = Net(seed), eqx.filter_jit(lambda x: x * scale)
    net.act = lambda x: times(x)
    return net


@pytest.mark.parametrize("make", [Net, JittingNet, equinox_net, filtering_net])
def test_a_second_model_from_one_builder_shares_the_step_unless_it_computes_otherwise(make):
    def of_model(model, x):
        return jax.vmap(model)(x).var()

    step = (jaxckpt if make is equinox_net else jaxckpt.nnx).train_step(of_model, optax.sgd(1))
    for seed in range(2):
        metrics = step(step.init(make(seed)), X)[1]
        np.testing.assert_allclose(metrics["loss"], of_model(make(seed), X), rtol=1e-5)
    with pytest.raises(jaxckpt.ConfigError, match="another structure"):
        step.init(make(0, scale=3.0))


@pytest.mark.parametrize("settings", [types.SimpleNamespace(), types.ModuleType("settings")])
def test_a_second_model_sees_a_setting_that_has_changed_since_the_first(settings):
    settings.scale = 1.0

    def make():
        return nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), lambda x: x * settings.scale)

    step = jaxckpt.nnx.train_step(lambda model, x: model(x).var(), optax.sgd(1))
    step.init(nnx.eval_shape(make), batch=X)
    for scale in (1.0, 3.0):
        settings.scale = scale
        metrics = step(step.init(make(), batch=X), X)[1]
        np.testing.assert_allclose(metrics["loss"], make()(X).var(), rtol=1e-5)


def test_attention_in_a_tight_budget_compiles_no_plain_program_until_a_report(compilations):
    sizes = {"layers": 1, "width": 16, "heads": 2, "length": 2048, "rows": 1, "vocabulary": 16}
    plan = jaxckpt.plan(*gpt(abstract=True, **sizes), budget="8MiB")
    before = len(compilations)
    assert plan.baseline_bytes > 64 * 2**20 and len(compilations) == before + 1


def test_a_step_that_fits_as_it_is_compiles_once(compilations):
    step = jaxckpt.train_step(loss, optax.adam(1), budget="device")
    step(step.init(W), X)
    assert len(compilations) == 1


def test_many_lengths_are_told_once_to_bucket_and_still_have_reports(caplog, monkeypatch):
    monkeypatch.setattr(many_shapes, "FEW", 2)
    step = jaxckpt.train_step(lambda w, batch: loss(w, batch["x"]), optax.sgd(0.0))
    state = step.init(W)
    for rows in (5, 6, 5, 6, 7, 4, 7):
        state, metrics = step(state, {"x": X[:rows]})
        np.testing.assert_allclose(metrics["loss"], loss(W, X[:rows]), rtol=1e-5)
    (message,) = caplog.messages
    assert "f32[5,8], f32[6,8], f32[7,8]. Bucket the lengths" in message
    assert "peak" in str(step.plan(state, {"x": X[:4]}))


def test_lengths_in_buckets_get_no_advice(caplog, monkeypatch):
    monkeypatch.setattr(many_shapes, "FEW", 2)
    step = jaxckpt.train_step(loss, optax.sgd(0.0))
    for rows in (4, 8, 16):
        step(step.init(W), X[:rows])
    assert not caplog.messages


def test_a_keyword_with_ever_new_values_is_named(caplog, monkeypatch):
    monkeypatch.setattr(many_shapes, "FEW", 2)
    step = jaxckpt.train_step(lambda w, x, name: loss(w, x), optax.sgd(0.0))
    for name in "abc":
        step(step.init(W), X, name=name)
    assert "keywords (name)" in caplog.text


def test_planning_logs_what_it_does(caplog):
    with caplog.at_level(logging.INFO, "jaxckpt"):
        jaxckpt.plan(loss, W, X, budget="min")
    assert "now searching" in caplog.text and "now compiling the plain program" in caplog.text


def test_a_long_compilation_shows_in_a_log_of_warnings(monkeypatch):
    heard, compile, handler = threading.Event(), jax.stages.Lowered.compile, logging.Handler()
    handler.emit = lambda record: "now compiling" in record.getMessage() and heard.set()
    monkeypatch.setattr(logging.getLogger("jaxckpt"), "handlers", [handler])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *x: heard.wait(30) and compile(*x))
    jaxckpt.plan(loss, W, X)
    assert heard.is_set()


@pytest.mark.parametrize("text", [["a"] * 16, np.array(["a"] * 16), np.array(["a"] * 16, object)])
def test_text_in_a_batch_is_told_to_go(text):
    step = jaxckpt.train_step(lambda w, batch: loss(w, batch["x"]), optax.sgd(1))
    state, _ = step(step.init(W), {"x": X})
    with pytest.raises(jaxckpt.ConfigError, match=r"batch\['text'\].*remove it from the batch"):
        step(state, {"x": X, "text": text})


@pytest.mark.parametrize("on_mesh", [False, True])
def test_the_weights_can_become_the_model_state(on_mesh):
    def near_reference(w, x, model_state):
        return loss(w, x) + ((w - model_state) ** 2).sum()

    mesh = jax.make_mesh((4,), ("data",)) if on_mesh else None
    step = jaxckpt.train_step(near_reference, optax.sgd(0.1), mesh=mesh)
    state = step.init(W, model_state=W)
    for same in (lambda x: x, lambda x: jax.device_put(x, x.sharding), lambda x: x):
        before = np.array(state.params)
        state, _ = step(state.replace(model_state=same(state.params)), X)
        np.testing.assert_array_equal(state.model_state, before)
        expected = before - 0.1 * jax.grad(loss)(before, X)
        np.testing.assert_allclose(state.params, expected, atol=1e-5)


def test_the_model_state_can_be_updated_in_place():
    step = jaxckpt.train_step(lambda p, x, model_state: loss(p["w"], x), optax.sgd(0.1))
    state = step.init({"w": W}, model_state={"w": W})
    for _ in range(2):
        before = np.array(state.params["w"])
        state.model_state.update(state.params)
        state, _ = step(state, X)
        np.testing.assert_array_equal(state.model_state["w"], before)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_learning_rate_can_be_read_after_later_steps(on_mesh):
    optimizer = optax.inject_hyperparams(optax.adam)(lambda count: 1 / (1 + jnp.float32(count)))
    step = jaxckpt.train_step(
        loss, optimizer, mesh=jax.make_mesh((4,), ("d",)) if on_mesh else None
    )
    state, rates = step.init(W), []
    for _ in range(3):
        state, _ = step(old := state, X)
        rates.append(state.opt_state.hyperparams["learning_rate"])
    np.testing.assert_allclose(rates, [1, 1 / 2, 1 / 3], rtol=1e-6)
    with pytest.raises(jaxckpt.JaxckptError, match="was donated"):
        step(old, X)


def test_a_restored_state_is_evaluated_where_init_has_planned_it(compilations):
    params, x = [normal(64, 64, seed=at) / 8 for at in range(8)], normal(8, 64)

    def deep(params, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x).var()

    mesh, size = jax.make_mesh((4,), ("data",)), sum(w.nbytes for w in params)
    step = jaxckpt.train_step(deep, optax.adam(1e-2), mesh=mesh, budget=2 * size)
    state = step.init(params, batch=x)
    assert "data" in state.params[0].sharding.spec
    expected, before = step.evaluate(state, x)["loss"], len(compilations)
    jax.eval_shape(step.init, params)  # As for shapes to restore into.
    assert step.evaluate(jax.device_get(state), x)["loss"] == expected
    assert len(compilations) == before
