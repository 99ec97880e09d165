import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error, peak
from jaxckpt import Config, Loss, MemoryOptimizationConfig
from tests.models import EVERYTHING, deep, layer, normal, weights

SGD = optax.sgd(1.0)


STANDARD = {"accumulation": "standard", "microbatches": 2}


def linear(w, x):
    """Its gradient is the mean of the rows."""
    return (x * w).mean(0).sum()


def test_a_budget_covers_the_whole_step_and_keeps_its_result():
    loss, params, x = deep(depth=4, rows=1024)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2))

    @jax.jit
    def by_hand(params, opt_state):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value, optax.tree.norm(grads)

    step = jaxckpt.train_step(loss, optax.adamw(1e-2), budget="1MiB", clip_norm=0.5)
    state, opt_state = step.init(params), optimizer.init(params)
    plan = step.plan(state, x)
    assert peak(step.compile(state, x)) == plan.peak_bytes <= 2**20 < plan.baseline_bytes
    for _ in range(3):
        state, metrics = step(state, x)
        params, opt_state, value, norm = by_hand(params, opt_state)
        np.testing.assert_allclose([metrics["loss"], metrics["grad_norm"]], [value, norm], 1e-4)
    assert error(state.params, params) < 1e-4
    assert state.step == 3


def test_with_no_budget_the_strategy_decides():
    loss, params, x = deep(depth=4)

    def peak_bytes(**fields):
        step = jaxckpt.train_step(loss, SGD, memory=EVERYTHING, **fields)
        return peak(step.compile(step.init(params), x))

    assert (
        peak_bytes(accumulation="checkpointing")
        < peak_bytes()
        < peak_bytes(checkpointing="disabled")
    )


def test_nothing_is_recomputed_to_meet_a_budget_when_disabled():
    loss, params, x = deep(depth=4, rows=1024)
    step = jaxckpt.train_step(loss, SGD, Config(checkpointing="disabled"), budget="1MiB")
    with pytest.raises(jaxckpt.BudgetError, match=r"^train_step: .*Recomputation is off"):
        step(step.init(params), x)


def test_it_traces_once_for_each_batch_shape_and_takes_shapes(compilations):
    chex.clear_trace_counter()
    loss = chex.assert_max_traces(lambda w, x, key: linear(w, x), n=2)
    step = jaxckpt.train_step(loss, optax.adam(0.1), budget="min", microbatches=2)
    state = step.init(1.0, key=jax.random.key(0))
    batches = [np.ones(4), jnp.ones(6), jnp.ones(4)]
    compiled = step.compile(*jax.eval_shape(lambda: (state, batches[0])))
    for batch in batches[:2]:
        state, _ = step(state, batch)
    compilations.clear()
    for batch in batches:
        state, _ = step(state, batch)
    assert not compilations
    assert step.compile(state, batches[0]) is compiled


def test_a_batch_of_another_dtype_gets_a_program_of_its_own():
    step = jaxckpt.train_step(linear, SGD)
    state = step.init(0.0)
    for batch in (jnp.ones(2), jnp.full(2, 3), jnp.ones(2)):
        state, _ = step(state, batch)
    assert state.params == -5


def test_the_state_is_donated_and_the_callers_arrays_are_not():
    w, rate = jnp.ones(3), jnp.asarray(1.0)
    optimizer = optax.inject_hyperparams(optax.sgd)(rate)
    step = jaxckpt.train_step(lambda p, x: linear(p["a"] + p["b"], x), optimizer)
    first = step.init({"a": w, "b": w})
    step(first, jnp.ones((2, 3)))
    assert first.params["a"].is_deleted()
    assert w.sum() + rate == 4
    with pytest.raises(jaxckpt.JaxckptError, match=r"donated.*enable_in_place_operations=False"):
        step(first, jnp.ones((2, 3)))


def test_donation_can_be_turned_off():
    def run(in_place):
        memory = MemoryOptimizationConfig(enable_in_place_operations=in_place)
        step = jaxckpt.train_step(linear, optax.adam(1.0), memory=memory)
        state, x = step.init(jnp.ones(1024)), jnp.ones((1, 1024))
        step(state, x)
        return state.params.is_deleted(), step.plan(state, x).peak_bytes

    (donated, small), (kept, large) = run(True), run(False)
    assert (donated, kept) == (True, False)
    assert large - small >= 2 * 4096


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_update_and_each_standard_microbatch_has_its_own_key(make_key):
    def loss(w, x, key):
        return linear(w, x) * jax.random.uniform(key)

    step = jaxckpt.train_step(loss, SGD, microbatches=3, accumulation="standard")
    state = step.init(jnp.zeros(4), key=make_key(0))
    first = np.array((state := step(state, jnp.eye(4))[0]).params)
    second = step(state, jnp.eye(4))[0].params - first
    assert len(np.unique(np.round([first, second], 5))) == 6  # Two rows share a microbatch.


@pytest.mark.parametrize(
    ("bad", "weight", "leaves"), [(jnp.nan, 1, 1), (jnp.inf, 1, 1), (1.0, 0, 1), (jnp.nan, 1, 8)]
)
def test_a_skipped_update_changes_nothing_but_the_key(bad, weight, leaves):
    def loss(ws, batch, key, model_state):
        return Loss(linear(sum(ws), batch[0]), batch[1], model_state=model_state + 1)

    keep = MemoryOptimizationConfig(enable_in_place_operations=False)
    step = jaxckpt.train_step(loss, optax.adam(1.0), memory=keep)
    before = step.init([1.0] * leaves, key=jax.random.PRNGKey(0), model_state=0)
    after, metrics = step(before, (jnp.full(2, bad), weight))
    assert metrics["skipped"]
    assert (after.key != before.key).any()
    chex.assert_trees_all_equal(after.replace(key=None), before.replace(key=None))
    state, metrics = step(after, (jnp.ones(2), 1))
    assert (state.model_state, state.step, metrics["skipped"]) == (1, 1, False)


@pytest.mark.parametrize("size", [1e30, 3e38])
def test_a_huge_finite_gradient_is_clipped_not_skipped(size):
    step = jaxckpt.train_step(linear, SGD, clip_norm=1.0)
    state, metrics = step(step.init(jnp.zeros(4)), jnp.full((1, 4), size))
    np.testing.assert_allclose(state.params, -0.5, rtol=1e-5)
    assert np.isfinite(metrics["grad_norm"])


def test_the_optimizer_receives_the_loss():
    step = jaxckpt.train_step(lambda w, x: w**2, optax.polyak_sgd())
    assert step(step.init(2.0), None)[0].params == 1  # 2 - 4 * 4 / 4**2


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8])
def test_microbatches_give_the_whole_batchs_update(count):
    loss, params, x = deep(depth=2, rows=8)
    step = jaxckpt.train_step(loss, SGD, microbatches=count, accumulation="checkpointing")
    state, metrics = step(step.init(params), x)
    value, grads = jax.value_and_grad(loss)(params, x)
    assert error(jax.tree.map(jnp.subtract, params, state.params), grads) < 1e-4
    np.testing.assert_allclose(metrics["loss"], value, rtol=1e-5)


def masked(w, batch):
    x, mask = batch["x"], batch["mask"]
    mean = (x * mask).sum() / mask.sum()  # NaN where a microbatch is all padding.
    return Loss(mean * w * batch["scale"], mask.sum(), {"mean": mean})


@pytest.mark.parametrize(
    ("accumulation", "count", "expected"),
    [("average", 3, -2), ("average", 1, -2), ("standard", 3, -8), ("standard", 1, -8)],
)
def test_microbatches_and_metrics_are_weighted(accumulation, count, expected):
    x, mask = jnp.array([4.0, 9, 9, 9, 9, 0, 0]), jnp.array([1, 0, 0, 0, 0, 1, 2])
    batch = {"x": x, "mask": mask, "scale": 2.0}
    step = jaxckpt.train_step(masked, SGD, microbatches=count, accumulation=accumulation)
    state, metrics = step(step.init(0.0), batch)
    assert (state.params, metrics["mean"], metrics["skipped"]) == (expected, 1, False)


def test_standard_sums_unweighted_microbatches():
    step = jaxckpt.train_step(linear, SGD, microbatches=2, accumulation="standard")
    assert step(step.init(0.0), jnp.array([1.0, 3, 5, 7]))[0].params == -8


@pytest.mark.parametrize(
    ("accumulation", "count", "expected"),
    [("average", 1, 0.1), ("average", 2, 0.1), ("checkpointing", 2, 0.1), ("standard", 2, 0.19)],
)
def test_batch_statistics_move_once_for_each_loss(accumulation, count, expected):
    norm, x = nn.BatchNorm(use_running_average=False, momentum=0.9), jnp.array([[0.0], [2]] * 2)

    def loss(params, x, model_state):
        y, new = norm.apply({"params": params, **model_state}, x, mutable="batch_stats")
        return Loss(jnp.sin(y).mean(), model_state=new)

    variables = norm.init(jax.random.key(0), x)
    step = jaxckpt.train_step(loss, SGD, microbatches=count, accumulation=accumulation)
    state, _ = step(step.init(variables.pop("params"), model_state=variables), x)
    np.testing.assert_allclose(state.model_state["batch_stats"]["mean"], expected, rtol=1e-5)


def test_frozen_weights_cost_nothing_but_themselves():
    def loss(w, x, model_state):
        return Loss(w * (x @ model_state).mean(), model_state=model_state)

    frozen = jnp.ones((512, 512))
    step = jaxckpt.train_step(loss, optax.adam(1.0), microbatches=2)
    state, x = step.init(1.0, model_state=frozen), jnp.ones((2, 512))
    assert step.plan(state, x).peak_bytes < 1.1 * frozen.nbytes
    assert step(state, x)[1]["grad_norm"] == 512


def test_checkpointing_lowers_the_memory_of_microbatches():
    loss, params, x = deep(depth=16, rows=1024)

    def peak_bytes(accumulation):
        step = jaxckpt.train_step(loss, SGD, microbatches=2, accumulation=accumulation)
        return peak(step.compile(step.init(params), x))

    assert peak_bytes("checkpointing") < 0.5 * peak_bytes("average")


@pytest.mark.slow
def test_auto_splits_only_when_it_pays_and_goes_below_recomputation():
    # No slice passes a rule that is told which tangents are zero, but a microbatch does.
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda xs, tangents: (xs[0], tangents[0]), symbolic_zeros=True)

    def loss(params, x):
        for w in params:
            x = same(layer(x, w))
        return (x**2).mean()

    _, params, x = deep(depth=4, rows=2048)
    start = jaxckpt.train_step(loss, SGD, budget="min")
    state = start.init(params)
    budget = start.plan(state, x).peak_bytes // 2
    assert jaxckpt.train_step(loss, SGD, microbatches="auto").plan(state, x).overhead == 0
    step = jaxckpt.train_step(loss, SGD, microbatches="auto", budget=budget)
    assert "microbatches" in str(step.plan(state, x))
    assert peak(step.compile(state, x)) <= budget
    grads = jax.tree.map(jnp.subtract, params, step(state, x)[0].params)
    assert error(grads, jax.grad(loss)(params, x)) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_computes_narrow_over_float32_parameters(dtype):
    def loss(w, x):
        assert (w.dtype, x.dtype) == (dtype, jnp.float32)
        return (x * w).astype(jnp.float32).mean() * 2.0**-30  # Underflows in float16 unscaled.

    step = jaxckpt.train_step(loss, SGD, accumulation="mixed_precision", compute_dtype=dtype)
    state, metrics = step(step.init(jnp.zeros((), dtype)), jnp.full(4, 3.0))
    assert (state.params, state.params.dtype) == (-3 * 2.0**-30, jnp.float32)
    assert ("loss_scale" in metrics) == (dtype == "float16")


def test_float16_overflow_halves_the_scale_and_zero_gradients_stay_finite():
    fields = {"accumulation": "mixed_precision", "compute_dtype": "float16", "microbatches": 2}
    step = jaxckpt.train_step(linear, optax.adam(1.0), **fields)
    state, first = step(step.init(1.0), jnp.full(2, 2.0))
    state, second = step(state, jnp.zeros(2))
    assert (first["skipped"], second["skipped"], second["loss_scale"]) == (True, False, 32768)
    assert state.params == 1


def test_the_states_dtypes_never_change():
    step = jaxckpt.train_step(linear, optax.adafactor(0.1), microbatches=2)
    state = step.init(jnp.ones(4, jnp.bfloat16))
    types = jax.tree.map(jax.typeof, state)
    assert jax.tree.map(jax.typeof, step(state, normal(2, 4))[0]) == types


def test_a_model_may_have_functions_and_flags_among_its_leaves():
    mlp = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0))
    model, x = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5, inference=True)]), normal(4, 4)

    def loss(model, x):
        return (jax.vmap(model)(x) ** 2).mean()

    step = jaxckpt.train_step(loss, SGD, microbatches=2)
    trained = step.model(step(step.init(model), x)[0])
    grads = eqx.filter_grad(loss)(model, x)
    updates, _ = (tx := jaxckpt.accumulate(SGD, 1)).update(grads, tx.init(grads), model)
    np.testing.assert_allclose(loss(trained, x), loss(eqx.apply_updates(model, updates), x), 1e-5)


def test_a_microbatch_of_no_weight_leaves_statistics_alone():
    def loss(w, batch, model_state):
        result = masked(w, batch)
        return result._replace(model_state=model_state / 2 + result.metrics["mean"])

    step = jaxckpt.train_step(loss, SGD, microbatches=2)
    batch = {"x": jnp.array([3.0, 9]), "mask": jnp.array([1, 0]), "scale": 1}
    assert step(step.init(0.0, model_state=2.0), batch)[0].model_state == 4


def test_an_empty_array_in_the_batch_is_not_its_row_count():
    step = jaxckpt.train_step(lambda w, batch: linear(w, batch[1]), SGD)
    assert step(step.init(0.0), (jnp.ones((0, 3)), jnp.ones(2)))[0].params == -1


def test_float64_stays_exact():
    with jax.enable_x64():
        step = jaxckpt.train_step(linear, jaxckpt.accumulate(SGD, 1), microbatches=3)
        assert step(step.init(0.0), jnp.ones(7))[0].params.item() == pytest.approx(-1, 1e-15)


def test_optimizers_that_take_no_loss_run_and_those_that_need_more_say_so():
    sam = optax.contrib.sam(SGD, optax.chain(optax.contrib.normalize(), SGD))
    step = jaxckpt.train_step(linear, sam)
    assert step(step.init(0.0), jnp.ones(2))[0].step == 1
    step = jaxckpt.train_step(linear, optax.lbfgs())
    with pytest.raises(jaxckpt.ConfigError, match=r"value_fn.*jaxckpt\.plan"):
        step(step.init(0.0), jnp.ones(2))


def test_a_rule_that_closes_over_a_traced_value_trains_and_explains_a_refusal():
    def loss(w, x):
        positive, passing = x > 0, jax.custom_vjp(lambda y: y)
        passing.defvjp(lambda y: (y, None), lambda _, g: (g * positive,))
        return passing(w * x).sum()

    step, x = jaxckpt.train_step(loss, SGD, accumulation="checkpointing"), jnp.array([2.0, -3])
    assert step(step.init(0.0), x)[0].params == -2
    with pytest.raises(jaxckpt.BudgetError, match=r"test_step.py:\d+ has a rule that closes over"):
        jaxckpt.plan(loss, jnp.zeros(()), x, budget=1)


@pytest.mark.parametrize("parallel", [False, True])
def test_it_records_on_schedule_and_when_an_update_is_skipped_or_spikes(parallel):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data") if parallel else None
    fields = {"snapshots": {}, "snapshot_every": 4, "microbatches": 2, "clip_norm": 0.5}
    step = jaxckpt.train_step(linear, SGD, mesh=mesh, **fields)
    state = step.init(0.0)
    for size in (1, 1, jnp.nan, 1, 2, 1, 50):
        state, metrics = step(state, jnp.full(4, float(size)))
    assert set(metrics) == {"loss", "grad_norm", "skipped"}
    kept = step.snapshots.checkpoints
    assert [snapshot.step for snapshot in kept] == [2, 4, 6]
    np.testing.assert_equal([step.snapshots.replay(s.id, like=0.0) for s in kept], [np.nan, 2, 50])


def test_a_run_of_skips_does_not_evict_what_explains_it():
    step = jaxckpt.train_step(linear, SGD, snapshots={"max_checkpoints": 4}, snapshot_every=1)
    state = step.init(0.0)
    for size in (7.0, *[jnp.nan] * 6):
        state, _ = step(state, jnp.full(1, size))
    assert step.snapshots.replay(0, like=0.0) == 7


def test_a_snapshot_directory_that_cannot_be_used_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    step = jaxckpt.train_step(linear, SGD, snapshots={}, snapshot_directory=tmp_path / "file")
    with pytest.raises(jaxckpt.SnapshotError, match="file"):
        step(step.init(0.0), jnp.ones(1))


def test_the_budget_counts_the_gradients_that_recording_holds():
    def planned(**fields):
        step = jaxckpt.train_step(linear, SGD, **fields)
        state, x = step.init(jnp.ones(1024)), jnp.ones((1, 1024))
        return step.plan(state, x).peak_bytes - peak(step.compile(state, x))

    assert (planned(), planned(snapshots={})) == (0, 4096)


@pytest.mark.slow
def test_the_report_says_what_each_setting_saved():
    def loss(params, x):
        offsets = [jnp.cos(x * scale) for scale in range(len(params))]
        for w, offset in zip(params, offsets, strict=True):
            x = layer(x, w) * offset + jnp.cos(w).sum() * jnp.cos(w).sum()
        return x.sum()

    def report(**off):
        step = jaxckpt.train_step(loss, SGD, budget="min", memory=off)
        return str(step.plan(step.init(weights(2)), normal(512, 32)))

    whole = report()
    assert "8.0 KiB by updating the state in place" in whole
    for field in (
        "gradient_checkpointing",
        "in_place_operations",
        "tensor_reuse",
        "lifetime_optimization",
    ):
        assert f"(enable_{field})" in whole
        assert f"(enable_{field})" not in report(**{f"enable_{field}": False})


def test_it_runs_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        step = jaxckpt.train_step(lambda w, x: (w * x).mean(), SGD, clip_norm=9, microbatches=2)
        state, _ = step(step.init(jnp.zeros((), jnp.bfloat16)), jnp.ones(3, jnp.bfloat16))
    assert state.params == -1


@pytest.mark.parametrize(
    ("loss", "fields", "params", "batch", "says"),
    [
        (lambda w, x: w * x, {}, 1.0, np.ones(2), r"shape \(2,\)"),
        (lambda w, x: (w, w), {}, 1.0, None, "jaxckpt.Loss"),
        (lambda w, x: Loss(w, x), {}, 1.0, np.ones(2), "Loss.weight"),
        (lambda w, x: Loss(w, metrics={"loss": w}), {}, 1.0, None, "Rename"),
        (lambda w, x: Loss(w, model_state={"n": w}), {}, 1.0, None, r"model_state\['n'\]"),
        (linear, {"clipnorm": 1}, 1.0, None, "Did you mean 'clip_norm'"),
        (linear, {"snapshot_directory": "grads"}, 1.0, None, "nothing would be recorded"),
        (linear, {"budget": "-1MB"}, 1.0, None, "^budget: .*negative"),
        (linear, {}, {"n": np.arange(2)}, None, r"params\['n'\].*model_state"),
        (lambda w, x, key: w, {}, 1.0, None, "'key'.*step.init"),
        (linear, {}, 1.0, {"file": "a.txt"}, r"batch\['file'\] is a str"),
        (linear, STANDARD, 1.0, 1.0, "no array with rows"),
        (linear, STANDARD, 1.0, [np.ones(2), np.ones(3)], r"batch\[1\] has 3 rows"),
    ],
)
def test_bad_input_is_explained(loss, fields, params, batch, says):
    with pytest.raises(jaxckpt.JaxckptError, match=says):
        step = jaxckpt.train_step(loss, SGD, **fields)
        step(step.init(params), batch)


@pytest.mark.parametrize("size", [3.0, 3e25])
def test_many_small_leaves_are_clipped_by_their_joint_norm(size):
    def loss(params, x):
        return sum((w * x).sum() for w in params)

    step = jaxckpt.train_step(loss, optax.sgd(1.0), clip_norm=1.0)
    state, metrics = step(step.init([jnp.zeros((2, 2))] * 16), jnp.full((2, 2), size))
    np.testing.assert_allclose(metrics["grad_norm"], 8 * size, rtol=1e-6)
    np.testing.assert_allclose(state.params, -1 / 8, rtol=1e-6)
