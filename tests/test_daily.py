"""What a real run meets: its last batch, arguments, metrics, evaluation, and odd dtypes."""

import dataclasses
import gc
import weakref

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from benchmarks.measure import peak
from jaxckpt import Config, ConfigError, JaxckptError, Loss
from jaxckpt._search.graph_search import Search
from tests.models import normal
from tests.test_parallel import make_mesh

slow = pytest.mark.slow
RULES = {"count": "sum", "worst": "max", "best": "min", "rows": "concatenate"}


def mesh_of(devices):
    return make_mesh(devices) if devices else None


def square(w, x):
    return ((w * x) ** 2).mean()


def reporting(w, batch, *, beta=1.0, table=None):
    rows = jnp.tanh(batch["x"] @ w).sum(1) * beta + (0 if table is None else table.sum())
    tokens = batch["tokens"].sum()
    metrics = {"count": tokens, "worst": rows.max(), "best": batch["tokens"].min()}
    metrics |= {"rows": {"own": rows, "flat": batch["x"].ravel()}}
    return Loss((rows * batch["tokens"]).sum() / tokens, tokens, metrics)


def batch_of(rows):
    """The first row has no tokens, and the counts are too large for a float32."""
    return {"x": normal(rows, 4), "tokens": np.arange(rows, dtype=np.int32) * (2**24 + 1)}


@pytest.mark.parametrize(
    ("devices", "rows", "microbatches", "more"),
    [
        (0, 3, 4, {}),
        (0, 8, 3, {}),
        (4, 10, 2, {}),
        (4, 3, 2, {}),
        pytest.param(4, 8, 4, {}, marks=slow),
        pytest.param(4, 7, 1, {}, marks=slow),
        pytest.param(2, 13, 3, {"sync": "overlapped"}, marks=slow),
        pytest.param(2, 9, "auto", {"budget": "min"}, marks=slow),
    ],
)
def test_any_batch_gives_the_update_and_the_metrics_of_all_its_rows(
    devices, rows, microbatches, more
):
    w, batch, arguments = normal(4, 4), batch_of(rows), {"beta": 0.5, "table": jnp.arange(5.0)}
    step = jaxckpt.train_step(
        reporting,
        optax.sgd(1.0),
        mesh=mesh_of(devices),
        microbatches=microbatches,
        combine_metrics=RULES,
        **more,
    )
    whole = reporting(w, batch, **arguments)
    gradient = jax.grad(lambda w: reporting(w, batch, **arguments).value)(w)
    evaluated = step.evaluate(state := step.init(w), batch, **arguments)
    state, metrics = step(state, batch, **arguments)
    np.testing.assert_allclose(state.params, w - gradient, atol=1e-5)
    del metrics["grad_norm"], metrics["skipped"]
    for found in (metrics, evaluated):
        chex.assert_trees_all_close(found, {"loss": whole.value} | whole.metrics, rtol=1e-5)
        assert int(found["count"]) == int(batch["tokens"].sum())


@slow
@pytest.mark.parametrize("explicit", [False, True])
def test_rows_keep_their_order_where_the_compiler_shards_them(explicit):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh, w, batch = jax.make_mesh((2,), ("data",), (kind,)), normal(4, 4), batch_of(10)
    step = jaxckpt.train_step(reporting, optax.sgd(1.0), microbatches=2, combine_metrics=RULES)
    state = step.init(jax.device_put(w, jax.NamedSharding(mesh, jax.P())))
    metrics = step(state, jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data"))))[1]
    chex.assert_trees_all_close(metrics["rows"], reporting(w, batch).metrics["rows"], rtol=1e-5)


@pytest.mark.parametrize("accumulation", ["average", pytest.param("standard", marks=slow)])
def test_padding_reaches_neither_sharded_weights_nor_the_model_state(accumulation):
    def loss(w, x, model_state):
        return Loss(jnp.tanh(x @ w).mean(), model_state=model_state + 1)

    mesh, w, x = make_mesh(4), normal(4, 4), normal(6, 4)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=mesh, accumulation=accumulation)
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P("data")))
    state = step(step.init(sharded, model_state=0), x)[0]
    np.testing.assert_allclose(state.params, w - jax.grad(lambda w: loss(w, x, 0)[0])(w), atol=1e-6)
    assert state.model_state == 1


def test_numbers_are_traced_once_and_a_flag_once_for_each_value():
    traces = []

    def loss(w, x, *, beta, doubled=False):
        traces.append(doubled)
        return beta * (w * x).mean() * (2 if doubled else 1)

    step, x = jaxckpt.train_step(loss, optax.sgd(1.0), microbatches=2), jnp.ones(4)
    state = step.init(jnp.zeros(()), batch=x)
    for beta, doubled in [(0.5, {}), (2.0, {}), (1.0, {"doubled": True}), (3.0, {"doubled": True})]:
        state = step(state, x, beta=beta, **doubled)[0]
    assert state.params == -10.5 and traces == [False, True]
    assert step.plan(state, x, beta=1.0).verify(state, x, beta=1.0).gradient_error < 1e-5
    with pytest.raises(ConfigError, match="gets `key` from the state"):
        step(state, x, key=1)
    with pytest.raises(ConfigError, match="beta is a set"):
        step(state, x, beta={1})
    with pytest.raises(ConfigError, match="too large for JAX's integers"):
        step(state, x, beta=2**31)
    with pytest.raises(ConfigError, match=r"argument \['beta'\] is an array of the state"):
        step(state, x, beta=state.params)
    with pytest.raises(ConfigError, match="batch has no rows"):
        step(state, x[:0], beta=1.0)
    with pytest.raises(JaxckptError, match="takes no 'bach'"):
        step.init(0.0, bach=x)


def test_evaluation_fits_the_budget_beside_the_moments_and_changes_nothing():
    def loss(w, x, key):
        return jnp.tanh(x @ w + jax.random.normal(key)).mean()

    def without_noise(w, x):
        return jax.nn.logsumexp(x @ w, 1).mean()

    w, x = normal(8, 256), normal(2048, 8)
    step = jaxckpt.train_step(loss, optax.adam(0.1), budget="400KiB")
    state = step.init(w, key=jax.random.key(0))
    found = step.evaluate(state, x, loss_fn=without_noise)
    np.testing.assert_allclose(found["loss"], without_noise(w, x), rtol=1e-5)
    (planned,) = step._plans._evaluations.of(without_noise).values()
    assert peak(planned.compiled) + 2 * w.nbytes <= 400 * 1024 < x.shape[0] * w.nbytes // 8
    np.testing.assert_array_equal(state.params, w)


def test_evaluation_gives_a_wrapped_loss_what_it_takes():
    class Reference(eqx.Module):
        offset: jax.Array

        def __call__(self, w, x):
            return square(w, x) + self.offset

    own = eqx.filter_jit(lambda w, x, model_state=0: square(w, x) + model_state)
    step, x = jaxckpt.train_step(own, optax.sgd(0.1)), jnp.ones(2)
    state, others = step.init(1.0, model_state=100.0), [Reference(jnp.ones(())), jax.jit(square)]
    found = [step.evaluate(state, x, loss_fn=each)["loss"] for each in [None, own, *others]]
    assert found == [101, 101, 2, 1]


def test_an_nnx_model_is_evaluated_in_another_mode_and_keeps_its_statistics():
    def evaluating(model, x, *, scale):
        model.eval()
        return scale * square(1, model(x))

    step = jaxckpt.nnx.train_step(lambda model, x: square(1, model(x)), optax.sgd(0.1))
    # No other test has this width. For a shape that it has compiled, JAX raises its own error.
    state, x = step.init(nnx.BatchNorm(13, rngs=nnx.Rngs(0))), normal(8, 13) + 3
    found = step.evaluate(state, x, loss_fn=evaluating, scale=2.0)
    np.testing.assert_allclose(found["loss"], 2 * square(1, x), rtol=1e-4)
    np.testing.assert_allclose(step.evaluate(state, x)["loss"], 1, rtol=1e-3)
    model = step.model(state)
    assert not model.mean[...].any()
    step(state, x)
    with pytest.raises(JaxckptError, match=r"^step.model: .* again with the latest state"):
        model(x)
    with pytest.raises(JaxckptError, match="was donated"):
        step.model(state)


def test_a_model_that_a_step_has_used_up_says_so_and_one_under_jit_works():
    step, x = jaxckpt.train_step(lambda p, x: square(p["w"], x), optax.sgd(0.1)), jnp.ones(2)
    state = step.init({"w": jnp.ones(())})
    assert jax.jit(lambda state: step.model(state)["w"])(state) == 1
    model = step.model(state)
    step(state, x)
    for use in (np.asarray, lambda w: square(w, x), lambda w: jax.jit(square)(w, x)):
        with pytest.raises(JaxckptError, match=r"^step.model: "):
            use(model["w"])


def test_a_saved_plan_takes_a_smaller_batch_with_no_search(tmp_path, monkeypatch):
    def loss(w, x):
        return jnp.sin(jnp.tanh(x @ w)).mean()

    w, x = normal(8, 256) / 8, normal(1024, 8)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="400KiB")
    step.plan(step.init(w), x).save(tmp_path / "plan.json")
    monkeypatch.setattr(Search, "options", None)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), saved=tmp_path / "plan.json")
    state = step(step.init(w, batch=x[:768]), x[:768])[0]
    np.testing.assert_allclose(w - state.params, jax.grad(loss)(w, x[:768]), atol=1e-6)
    assert peak(step.compile(state, x[:768])) <= 400 * 1024
    with pytest.raises(ConfigError, match="made for another program or other shapes"):
        step(state, normal(2048, 8))


def test_mixed_precision_leaves_what_is_named_exact():
    seen = {}

    def loss(params, batch, *, beta):
        seen.update(jax.tree.map(lambda x: x.dtype.name, params | batch | {"beta": beta}))
        return square(params["layer"]["w"] * params["layer"]["scale"], batch["x"])

    def run(*patterns):
        step = jaxckpt.train_step(
            loss, optax.sgd(0.1), accumulation="mixed_precision", keep_precision=patterns
        )
        batch = {"x": jnp.ones(2), "reference": {"chosen": jnp.ones(2)}}
        step.plan(step.init({"layer": {"w": 1.0, "scale": 1.0}}), batch, beta=np.float32(1))

    run("batch/reference", "params/*/scale")
    assert seen == {
        "layer": {"w": "bfloat16", "scale": "float32"},
        "x": "float32",
        "reference": {"chosen": "float32"},
        "beta": "float32",
    }
    with pytest.raises(ConfigError, match=r"matches no array. Did you mean 'batch/x'"):
        run("batch/y")


@pytest.mark.parametrize("devices", [0, pytest.param(2, marks=slow)])
def test_complex_weights_descend(devices):
    def run(**given):
        step = jaxckpt.train_step(
            lambda z, x: (abs(z - x) ** 2).mean(), optax.sgd(0.25), mesh=mesh_of(devices), **given
        )
        state = step.init(jnp.zeros((), jnp.complex64))
        step.plan(state, jnp.full(2, 1j))
        return step(state, jnp.full(4, 1 + 2j))[0].params

    np.testing.assert_allclose([run(), run(conjugate=False)], [0.5 + 1j, 0.5 - 1j], 1e-5)


@pytest.mark.parametrize(
    ("devices", "more"),
    [
        (0, {"microbatches": 2, "clip_norm": 1e-3}),
        pytest.param(2, {"microbatches": 2}, marks=slow),
        pytest.param(2, {"sync": "overlapped", "accumulation": "mixed_precision"}, marks=slow),
    ],
)
def test_a_float8_history_takes_the_maximum_and_is_not_clipped(devices, more):
    model, kept = nn.Dense(4, dot_general_cls=nn.Fp8DotGeneralOp), "_overwrite_with_gradient"
    x = jnp.ones((4, 4)).at[0, 0].set(8.0)
    variables = model.init(jax.random.key(0), x)
    overwrite = optax.stateless(lambda grads, params: jax.tree.map(jnp.subtract, grads, params))
    tx = optax.partition({"params": optax.sgd(0.1), kept: overwrite}, {k: k for k in variables})
    step = jaxckpt.train_step(
        lambda v, x: square(1, model.apply(v, x)), tx, mesh=mesh_of(devices), **more
    )
    after = step(step.init(variables), x)[0].params[kept]["Fp8DotGeneralOp_0"]
    assert (after["input_amax_history"].max(), after["input_scale"]) == (8, 1)
    step = jaxckpt.train_step(lambda v, x: square(1, model.apply(v, x)), jaxckpt.accumulate(tx, 2))
    with pytest.raises(ConfigError, match="would average and clip the scales"):
        step.plan(step.init(variables), x)


def test_settings_that_cannot_work_are_refused(tmp_path):
    def run(loss, **rules):
        fields = {"accumulation": "standard", "microbatches": 2, "combine_metrics": rules}
        step = jaxckpt.train_step(loss, optax.sgd(0.1), **fields)
        step.plan(step.init(1.0), jnp.ones(4))

    with pytest.raises(ConfigError, match="'total', for 'n', is not one of mean, sum"):
        run(square, n="total")
    with pytest.raises(ConfigError, match=r"no metric 'token'. Did you mean 'tokens'"):
        run(lambda w, x: Loss(w, metrics={"tokens": 1}), token="sum")
    with pytest.raises(JaxckptError, match=r"\['n'\] is to be concatenated, but has shape \(\)"):
        run(lambda w, x: Loss(w, metrics={"n": 1}), n="concatenate")
    (file := tmp_path / "run.toml").write_text(
        'keep_precision = ["batch/x"]\nconjugate = true\n[combine_metrics]\ntokens = "Sum"\n'
    )
    expected = Config(combine_metrics={"tokens": "sum"}, keep_precision="batch/x", conjugate=True)
    assert {Config.load(file)} == {expected}


def test_per_example_gradients_are_told_to_be_aggregated_first():
    tx, w = jaxckpt.accumulate(optax.sgd(1.0), 2), {"w": jnp.ones(3), "b": jnp.ones(())}
    grads = jax.tree.map(lambda x: jnp.stack([x] * 4), w)
    with pytest.raises(ConfigError, match=r"per-example gradients, .* optax.chain\(aggregator"):
        tx.update(grads, tx.init(w), w)
    chained = optax.chain(optax.contrib.differentially_private_aggregate(9.0, 0.0, 0), tx)
    state = chained.update(grads, chained.init(w), w)[1]
    assert chained.update(grads, state, w)[0]["b"] == -1


def test_a_collective_over_the_losss_own_vmap_does_not_see_padding():
    def centered(w, x):
        within_row = jax.vmap(lambda x: x - jax.lax.pmean(x, "i"), 1, 1, axis_name="i")
        return (within_row(w * x) ** 2).mean()

    w, x = jnp.arange(3.0), jnp.sin(jnp.arange(21.0)).reshape(7, 3)
    step = jaxckpt.train_step(centered, optax.sgd(1.0), mesh=jax.make_mesh((4,), ("data",)))
    state, _ = step(step.init(w), x)
    np.testing.assert_allclose(state.params, w - jax.grad(centered)(w, x), atol=1e-6)


def test_a_metric_that_only_evaluation_reports_keeps_its_rule():
    def counting(w, x):
        return jaxckpt.Loss(w * x.mean(), metrics={"correct": (x > 0).sum()})

    rules, x = {"correct": "sum"}, jnp.ones(8)
    step = jaxckpt.train_step(
        lambda w, x: w * x.mean(), optax.sgd(1.0), microbatches=4, combine_metrics=rules
    )
    with pytest.warns(UserWarning, match=r"no metric 'correct'.*step\.evaluate") as warned:
        state, _ = step(step.init(jnp.ones(())), x)
    assert warned[0].filename == __file__
    assert step.evaluate(state, x, loss_fn=counting)["correct"] == 8


def test_an_integer_that_is_taken_for_a_size_is_named():
    step = jaxckpt.train_step(lambda w, x, count: w * x[:count].mean(), optax.sgd(1.0))
    with pytest.raises(IndexError, match="the integer `count` is traced"):
        step(step.init(jnp.ones(())), jnp.ones(8), count=2)


def test_the_model_of_something_else_than_a_state_is_refused():
    step = jaxckpt.train_step(jnp.vdot, optax.sgd(1.0))
    with pytest.raises(ConfigError, match=r"Make it with step\.init"):
        step.model(step.init(jnp.ones(2)).params)


def test_an_evaluation_lives_as_long_as_its_loss_and_is_compiled_once():
    class Scaled:
        def __init__(self):
            self.table = jnp.arange(4096.0)

        def loss(self, w, x):
            return (w * x).sum() * self.table.sum()

    step, scaled = jaxckpt.train_step(square, optax.sgd(1.0)), Scaled()
    state, table = step.init(1.0), weakref.ref(scaled.table)
    runners = []
    for _ in range(2):
        step.evaluate(state, jnp.ones(2), loss_fn=scaled.loss)
        runners += map(id, step._plans._evaluations.of(scaled.loss).values())
    del scaled
    gc.collect()
    assert runners[0] == runners[1] and table() is None


def test_equal_losses_share_an_evaluation_and_only_the_newest_are_held():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        factor: float

        def __call__(self, w, x):
            return (w * x).sum() * self.factor

    step, first = jaxckpt.train_step(square, optax.sgd(1.0)), Scaled(2.0)
    assert step.evaluate(step.init(1.0), jnp.ones(2), loss_fn=first)["loss"] == 4
    assert step._plans._evaluations.of(Scaled(2.0))
    first = weakref.ref(first)
    assert not any(step._plans._evaluations.of(Scaled(factor)) for factor in range(3, 9))
    gc.collect()
    assert first() is None


def test_an_integer_metric_stays_exact():
    step = jaxckpt.train_step(lambda w, x: Loss(w, metrics={"id": x.max()}), optax.sgd(1.0))
    state, x = step.init(1.0), np.int32([2**24 + 1])
    assert step.evaluate(state, x)["id"].item() == step(state, x)[1]["id"].item() == 2**24 + 1


def test_an_argument_that_was_changed_in_place_is_seen_anew():
    class Options:
        pass

    step = jaxckpt.train_step(lambda w, _, options: w * options.inner.beta, optax.sgd(0.0))
    state, options = step.init(1.0), Options()
    options.inner, options.itself = Options(), options
    for beta in (2.0, 3.0):
        options.inner.beta = beta
        state, metrics = step(state, jnp.ones(1), options=options)
        assert metrics["loss"] == beta


def test_lookahead_trains_or_says_what_it_needs():
    tx, x = optax.lookahead(optax.sgd(0.25), 2, 0.5), jnp.ones(2)
    step = jaxckpt.train_step(lambda p, x: square(p.fast, x), tx)
    state = step.init(optax.LookaheadParams.init_synced(jnp.ones(())))
    assert step(step(state, x)[0], x)[0].params == (0.625, 0.625)  # Halfway from 1 to 1 / 4.
    step = jaxckpt.train_step(square, tx)
    with pytest.raises(ConfigError, match=r"LookaheadParams\.init_synced"):
        step(step.init(1.0), x)


@pytest.mark.parametrize(
    ("given", "needs"),
    [
        ({"compute_dtype": "bfloat16"}, "mixed_precision"),
        ({"keep_precision": "batch"}, "mixed_precision"),
        ({"sync": "overlapped"}, "mesh="),
        ({"bucket_size": "25MiB"}, "overlapped"),
    ],
)
def test_a_setting_that_would_do_nothing_says_what_it_needs(given, needs):
    with pytest.warns(UserWarning, match=f"{next(iter(given))} has no effect without .*{needs}"):
        jaxckpt.train_step(square, optax.sgd(1.0), Config(**given), clip_norm=1.0)


def test_no_name_in_an_error_can_command_a_terminal():
    def loss(w, x):
        return w if x.sum() else -w

    loss.__name__ = "\x1b]0;title\x07"
    with pytest.raises(JaxckptError, match=r"\\x1b\]0;title\\x07 cannot be traced") as caught:
        jaxckpt.plan(loss, 1.0, jnp.ones(2))
    assert "\x1b" not in f"{caught.value}{caught.value.__cause__}{ConfigError(loss.__name__)}"
