"""Sharding that the planner chooses, and the reports on it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from benchmarks.measure import error, peak
from jaxckpt._common.shardings import device_bytes
from jaxckpt._graph.equations import equations_of
from jaxckpt._plan import outcome_of
from jaxckpt._report.parts import parts_of
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._targets.hardware import Hardware
from tests.forced import forcing, plain_training
from tests.models import nbytes, normal, scanned_loss, weights, wide
from tests.test_parallel import make_mesh

ADAM = optax.adam(1e-2, eps=1e-4)
LOSS, PARAMS, X = wide(depth=8, width=64)


def start(times_weights, mesh=None, params=PARAMS, **fields):
    budget = int(times_weights * nbytes(PARAMS))
    step = jaxckpt.train_step(LOSS, ADAM, mesh=mesh or make_mesh(), budget=budget, **fields)
    return step, step.init(params, batch=X)


def is_sharded(tree):
    return device_bytes(tree) < nbytes(tree)


def assert_took_steps(state, count, loss=LOSS, params=PARAMS, x=X):
    wanted = plain_training(loss, ADAM, params, [x] * count)[0]
    moved = (jax.tree.map(np.subtract, jax.device_get(p), params) for p in (state.params, wanted))
    assert error(*moved) < 2e-3


@pytest.mark.parametrize(
    ("budget", "kind", "sharded"),
    [
        (9, AxisType.Auto, [False, False]),
        pytest.param(3.2, AxisType.Auto, None, marks=pytest.mark.slow),
        (1.5, AxisType.Explicit, [True, True]),
    ],
)
def test_it_shards_as_much_as_the_budget_needs(budget, kind, sharded):
    step, state = start(budget, make_mesh(kind=kind))
    assert peak(step.compile(state, X)) <= budget * nbytes(PARAMS)
    found = [is_sharded(state.params), is_sharded(state.opt_state)]
    assert found == sharded or (sharded is None and found[1])
    assert_took_steps(step(step(state, X)[0], X)[0], 2)


def test_each_leaf_is_split_along_an_axis_that_divides():
    params = {"a": normal(63, 64), "b": normal(64, 63), "odd": normal(63, 63), "small": normal(4)}

    def loss(p, x):
        return (jnp.tanh(x @ p["b"] @ p["odd"] @ p["a"] / 500) ** 2).mean() + p["small"].sum()

    with forcing([Sharding]):
        step = jaxckpt.train_step(loss, ADAM, mesh=make_mesh(), budget="1GiB")
        state = step.init(params, batch=X)
    specs = {name: leaf.sharding.spec for name, leaf in state.params.items()}
    assert specs == {"a": P(None, "data"), "b": P("data"), "odd": P(), "small": P()}
    assert_took_steps(step(state, X)[0], 1, loss, params)


def test_a_sharding_that_the_user_gave_is_kept():
    mesh = make_mesh()
    given = [
        jax.device_put(w, NamedSharding(mesh, s))
        for w, s in zip(PARAMS[:2], [P(), P(None, "data")], strict=True)
    ]
    with forcing([Sharding]):
        _, state = start(99, mesh, [*given, PARAMS[2]])
    assert [w.sharding.spec for w in state.params] == [P(), P(None, "data"), P("data")]


def test_frozen_weights_are_sharded_too():
    def loss(w, x, model_state):
        return LOSS([*model_state, w], x)

    budget = int(0.95 * nbytes(PARAMS))
    step = jaxckpt.train_step(loss, ADAM, mesh=make_mesh(), budget=budget)
    state = step.init(PARAMS[-1], model_state=jax.device_get(PARAMS[:-1]), batch=X)
    assert is_sharded(state.model_state) and peak(step.compile(state, X)) <= budget
    assert_took_steps(step(state, X)[0], 1, lambda w, x: loss(w, x, PARAMS[:-1]), PARAMS[-1])


@pytest.mark.parametrize("fields", [{}, {"accumulation": "mixed_precision"}])
def test_nnx_lora_over_a_sharded_base(fields):
    mesh, x = make_mesh(2), normal(8, 16)
    model = nnx.LoRALinear(16, 16, lora_rank=2, rngs=nnx.Rngs(0))
    wanted = (model(x) ** 2).mean()
    model.kernel.set_value(jax.device_put(model.kernel[...], NamedSharding(mesh, P("data"))))
    step = jaxckpt.nnx.train_step(
        lambda model, x: (model(x) ** 2).mean(), ADAM, wrt=nnx.LoRAParam, mesh=mesh, **fields
    )
    state, metrics = step(step.init(model), x)
    np.testing.assert_allclose(metrics["loss"], wanted, rtol=2e-2 if fields else 1e-5)
    assert step.model(state).kernel[...].sharding.spec == P("data")


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_next_gather_does_not_wait_for_this_layer(is_scanned, monkeypatch):
    monkeypatch.setattr(Hardware, "overlaps_exchanges", True)
    loss, params = (scanned_loss, jnp.stack(PARAMS)) if is_scanned else (LOSS, PARAMS)
    with forcing([Sharding]):
        step = jaxckpt.train_step(loss, ADAM, mesh=make_mesh(), budget="1GiB")
        state = step.init(params, batch=X)
    outcome = outcome_of(step.plan(state, X))
    jaxpr = outcome.program.trace(outcome.choice.recipe).jaxpr
    work = [e for e in equations_of(jaxpr) if e.primitive.name in ("all_gather", "dot_general")]
    assert [e.primitive.name for e in work[:3]] == ["all_gather", "all_gather", "dot_general"]
    assert_took_steps(step(state, X)[0], 1, loss, params)


def test_float16_skips_on_all_shards_together():
    fields = {"accumulation": "mixed_precision", "compute_dtype": "float16"}
    with forcing([Sharding, EarlyUpdate]) as choices:
        step, state = start(99, params=PARAMS[:4], **fields)
    assert len(choices[0].variants) == 2
    state, metrics = step(state, X.at[-1].set(jnp.nan))
    assert metrics["skipped"] and state.loss_scale.scale == metrics["loss_scale"] / 2
    np.testing.assert_array_equal(state.params, PARAMS[:4])
    norm = optax.tree.norm(jax.grad(LOSS)(PARAMS[:4], X))
    np.testing.assert_allclose(step(state, X)[1]["grad_norm"], norm, rtol=2e-2)


def test_a_device_adds_nothing_if_the_model_gives_it_no_weight():
    def loss(params, batch):
        out = jnp.tanh(batch["x"] @ params[0]) @ params[1]
        trust = jax.lax.stop_gradient(jax.nn.sigmoid(out[:, 0])) * batch["mask"]
        return jaxckpt.Loss((trust * (out**2).mean(1)).sum() / trust.sum(), trust.sum())

    batch = {"x": X, "mask": jnp.arange(len(X)) > 1}
    with forcing([Sharding]):
        step = jaxckpt.train_step(loss, ADAM, mesh=make_mesh(), budget="1GiB")
        state = step(step.init(PARAMS[:2], batch=batch), batch)[0]
    assert is_sharded(state.params)
    assert_took_steps(state, 1, lambda *args: loss(*args).value, PARAMS[:2], batch)


def test_a_sharded_plan_verifies():
    with forcing([Sharding, EarlyUpdate], pick_recipe=lambda recipes: recipes[-1]):
        step, state = start(99, params=PARAMS[:3])
    assert step.plan(state, X).verify(state, X).gradient_error < 1e-3


@pytest.mark.slow
def test_a_state_moves_between_plans_and_so_does_a_checkpoint(tmp_path):
    (tight, state), (roomy, _) = start(1.5), start(9, make_mesh(2))
    state = tight(state, X)[0]
    shapes = jax.eval_shape(lambda: PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        for step in (tight, roomy):
            restored = checkpointer.restore(tmp_path / "state", step.init(shapes, batch=X))
            assert is_sharded(restored.params) == (step is tight)
            assert_took_steps(step(restored, X)[0], 2)
    state = roomy(state, X)[0]
    assert not is_sharded(state.params)
    state = tight(state, X[:4])[0]  # Nor is the batch that of `init`.
    assert is_sharded(state.params) and state.step == 3


def test_a_sharded_plan_is_saved_and_used_again(tmp_path, compilations):
    with forcing([Sharding, EarlyUpdate], pick_recipe=lambda recipes: recipes[-1]):
        step, state = start(99, params=PARAMS[:3])
    assert is_sharded(state.params)
    step.plan(state, X).save(path := tmp_path / "plan.json")
    compilations.clear()
    again, fresh = start(99, params=PARAMS[:3], saved=path)
    assert jax.tree.map(lambda x: x.sharding, fresh) == jax.tree.map(lambda x: x.sharding, state)
    assert_took_steps(again(fresh, X)[0], 1, params=PARAMS[:3])
    assert len(compilations) <= 2


def test_the_report_splits_the_peak_and_prints_the_specs(tmp_path):
    step, state = start(1.5)
    plan = step.plan(state, X)
    outcome = outcome_of(plan)
    sizes = {
        p.name: p.size for p in parts_of(outcome.program, outcome.choice.recipe, outcome.memory)
    }
    assert list(sizes) == ["weights", "optimizer state", "gradients", "activations", "the rest"]
    assert sum(sizes.values()) == plan.peak_bytes and min(sizes.values()) > 0
    assert sizes["weights"] == nbytes(PARAMS) / 4
    assert re.search(r'weights +32.0 KiB  sharded over "data", of 128.0 KiB in all', str(plan))
    assert re.search(r"params\[\*\] +8  f32\[64,64\]  P\('data'\)\n  Unless", str(plan))
    plan.save_html(tmp_path / "plan.html")
    assert "<td>P(&#x27;data&#x27;)</td>" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    ("devices", "batch", "placed", "advice"),
    [
        (None, X, False, "giving train_step a mesh"),
        (4, None, False, r"step\.init\(\.\.\., batch=batch\)"),
        (4, X, True, "weights with no sharding"),
        (4, X, False, "more devices"),
    ],
)
def test_a_refusal_says_what_fills_the_memory_and_what_would_help(devices, batch, placed, advice):
    mesh, params = devices and make_mesh(devices), weights(1, 64)
    step = jaxckpt.train_step(LOSS, ADAM, mesh=mesh, budget=4096)
    params = jax.device_put(params, NamedSharding(mesh, P())) if placed else params
    parts = "weights .*optimizer state .*gradients .*activations .*the rest "
    with pytest.raises(jaxckpt.BudgetError, match=f"{parts}.*{advice}"):
        step(step.init(params, batch=batch), X)
