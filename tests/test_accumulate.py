import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import jaxckpt
from jaxckpt import ConfigError, accumulate, scale_loss
from tests.models import normal

SGD = optax.sgd(1.0)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Feeds gradients, or pairs of one and its keywords. Returns the updates and the last state."""

    def feed(tx, calls, params=0.0):
        params = jax.tree.map(jnp.asarray, params)
        update = jax.jit(tx.update) if request.param == "jit" else tx.update
        state, seen = tx.init(params), []
        for call in calls:
            grads, keywords = call if isinstance(call, tuple) else (call, {})
            updates, state = update(jax.tree.map(jnp.asarray, grads), state, params, **keywords)
            params = optax.apply_updates(params, updates)
            seen.append(jax.tree.map(lambda u: u.tolist(), updates))
        return seen, state

    return feed


@pytest.mark.parametrize(
    ("strategy", "expected"), [("average", -1), ("checkpointing", -1), ("standard", -4)]
)
def test_microbatches_count_by_their_weight(run, strategy, expected):
    calls = [(4.0, {"weight": 1}), (0.0, {"weight": 3})]
    assert run(accumulate(SGD, 2, strategy), calls)[0] == [0, expected]


def test_it_clips_once_after_combining(run):
    updates, state = run(accumulate(SGD, 2, clip_norm=1), [10.0, -9.0, 10.0, -2.0])
    assert (updates, state.grad_norm) == ([0, -0.5, 0, -1], 4)


def test_weight_decay_applies_once_a_window(run):
    tx = accumulate(optax.chain(optax.add_decayed_weights(0.01), SGD), 4)
    assert run(tx, [0.0] * 4, params=1.0)[0] == pytest.approx([0, 0, 0, -0.01])


def test_a_rate_schedule_counts_updates(run):
    assert run(accumulate(optax.sgd(lambda t: t + 1.0), 2), [1.0] * 4)[0] == [0, -1, 0, -2]


def test_the_window_may_follow_a_schedule(run):
    assert run(accumulate(SGD, lambda t: t + 1), [1.0] * 6)[0] == [-1, 0, -1, 0, 0, -1]


def test_flush_closes_a_window_and_opens_a_fresh_one(run):
    updates, state = run(accumulate(SGD, 4), [1.0, (3.0, {"flush": True}), *[5.0] * 5])
    assert updates == [0, -2, 0, 0, 0, -5, 0]
    assert (state.microstep, state.updates, state.skipped, state.emitted) == (1, 2, 0, False)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.chain(optax.identity(), tx)])
def test_the_closing_calls_extra_arguments_reach_the_optimizer(run, wrap):
    tx = wrap(accumulate(optax.chain(optax.polyak_sgd(), optax.identity()), 2))
    assert run(tx, [(2.0, {"value": 9.0}), (2.0, {"value": 1.0})])[0] == [0, -0.5]


def test_the_states_dtypes_never_change():
    chex.clear_trace_counter()
    tx, params = accumulate(optax.adafactor(0.1), 2), jnp.ones((4, 4), jnp.bfloat16)
    update, state = jax.jit(chex.assert_max_traces(tx.update, n=1)), tx.init(params)
    for _ in range(4):
        _, state = update(normal(4, 4), state, params)
    chex.assert_trees_all_equal_dtypes(state, tx.init(params))


def test_bfloat16_gradients_are_summed_in_float32(run):
    grads = [jnp.bfloat16(g) for g in (256, 1, 1, 1, 1)]
    assert run(accumulate(SGD, 5, "standard"), grads, jnp.bfloat16(0))[0][-1] == -260


def test_one_nan_skips_its_window_whole(run):
    tx, params = accumulate(optax.adam(1.0), 2), [0.0, 0.0]
    updates, state = run(tx, [[jnp.nan, 1.0], [1.0, 1.0]], params)
    assert (updates, state.skipped, state.updates) == ([[0, 0]] * 2, 1, 0)
    chex.assert_trees_all_equal(state.inner_state, tx.init(params).inner_state)
    updates, _ = run(tx, [[jnp.nan, 1.0], *[[1.0, -1.0]] * 3], params)
    assert updates[-1] == pytest.approx([-1, 1], 1e-4)


def test_skipping_can_be_turned_off(run):
    assert np.isnan(run(accumulate(SGD, 1, skip_nonfinite=False), [jnp.nan])[0][0])


def test_no_weight_adds_nothing_and_a_window_of_none_is_skipped(run):
    empty = (jnp.nan, {"weight": 0})
    updates, state = run(accumulate(SGD, 2), [empty, 3.0, empty, empty])
    assert (updates, state.skipped) == ([0, -3, 0, 0], 1)


def test_a_finite_gradients_norm_never_overflows(run):
    updates, state = run(accumulate(SGD, 1, clip_norm=5), [[3e30, 4e30]], [0.0, 0.0])
    assert updates == [pytest.approx([-3, -4])]
    assert state.grad_norm == pytest.approx(5e30)


@pytest.mark.parametrize(("steps", "accumulators"), [(1, 0), (2, 1)])
def test_there_is_one_accumulator_or_none(steps, accumulators):
    state = accumulate(SGD, steps).init(jnp.ones(7))
    assert sum(leaf.shape == (7,) for leaf in jax.tree.leaves(state)) == accumulators


def test_state_and_parameters_can_be_donated():
    tx = accumulate(optax.contrib.schedule_free(SGD, 1.0), 2)
    params = jnp.ones(3)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state):
        updates, state = tx.update(jnp.ones(3), state, params)
        return optax.apply_updates(params, updates), state

    assert step(*step(params, tx.init(params)))[1].updates == 1


def test_it_composes_with_masked_and_partition(run):
    params, calls = {"a": 0.0, "b": 0.0}, [{"a": 1.0, "b": 1.0}, {"a": 3.0, "b": 3.0}]
    masked = optax.masked(accumulate(SGD, 2), {"a": True, "b": False})
    assert run(masked, calls, params)[0] == [{"a": 0, "b": 1}, {"a": -2, "b": 3}]
    parts = {"slow": accumulate(SGD, 2), "fast": accumulate(SGD, 1)}
    partition = optax.partition(parts, {"a": "slow", "b": "fast"})
    assert run(partition, calls, params)[0] == [{"a": 0, "b": -1}, {"a": -2, "b": -3}]


def test_it_composes_with_inject_hyperparams(run):
    inside = accumulate(optax.inject_hyperparams(optax.sgd)(2.0), 2)
    outside = optax.inject_hyperparams(accumulate)(SGD, steps=2, clip_norm=1.5)
    assert run(inside, [1.0, 3.0])[0] == [0, -4]
    assert run(outside, [1.0, 3.0])[0] == [0, -1.5]


def test_it_works_in_a_linen_train_state():
    tx = accumulate(SGD, 2, "mixed_precision")
    state = train_state.TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)

    @jax.jit
    def step(state, x):
        grads = jax.grad(lambda p: scale_loss(p["w"] * x, state))(state.params)
        return state.apply_gradients(grads=grads)

    assert step(step(state, 1.0), 3.0).params["w"] == -2


def test_it_works_in_an_nnx_optimizer():
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, accumulate(SGD, 2, "mixed_precision"), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, weight):
        grads = nnx.grad(lambda m: scale_loss(m(x).sum(), optimizer))(model)
        optimizer.update(model, grads, weight=weight)

    step(model, optimizer, jnp.array([4.0]), 1)
    step(model, optimizer, jnp.array([0.0]), 3)
    assert model.kernel[0, 0] == -1


def test_float16_with_adam_and_zero_gradients_gives_no_nan(run):
    tx = accumulate(optax.adam(1.0), 1, "mixed_precision")
    assert run(tx, [jnp.float16(0)] * 2, 1.0)[0] == [0, 0]


@pytest.mark.parametrize(
    ("gradient", "updates", "scale"),
    [
        (1.0, 1999, 2**16),
        (1.0, 2000, 2**17),
        (1.0, 10**6, 2.0**48),
        (jnp.inf, 1, 2**15),
        (jnp.inf, 99, 1),
    ],
)
def test_the_loss_scale_adapts_within_bounds(gradient, updates, scale):
    tx = accumulate(SGD, 1, "mixed_precision")
    state = jax.lax.fori_loop(0, updates, lambda _, s: tx.update(gradient, s)[1], tx.init(0.0))
    assert state.loss_scale == scale


@pytest.mark.parametrize("seed", range(8))
def test_any_split_of_a_masked_batch_gives_the_whole_batchs_update(seed):
    rng = np.random.default_rng(seed)
    x, mask, w = (
        normal(12, 5, 3, seed=seed),
        rng.random((12, 5)) < rng.random((12, 1)) - 0.2,
        normal(3),
    )
    parts = np.split(np.arange(12), np.sort(rng.choice(range(1, 12), rng.integers(6), False)))

    @jax.jit
    @jax.grad
    def gradient(w, mask):
        return (jnp.sin(x @ w) * mask).sum() / mask.sum()

    inner = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5, momentum=0.9))
    whole = optax.chain(optax.clip_by_global_norm(0.3), inner)
    tx = accumulate(inner, len(parts), clip_norm=0.3)
    state = tx.init(w)
    for rows in parts:
        part = mask & np.isin(np.arange(12), rows)[:, None]
        updates, state = tx.update(gradient(w, part), state, w, weight=part.sum())
    expected, _ = whole.update(gradient(w, mask), whole.init(w), w)
    np.testing.assert_allclose(updates, expected, atol=1e-6)


def update(grads, **keywords):
    tx, params = accumulate(SGD, 2), {"w": jnp.ones(2)}
    return tx.update(grads, tx.init(params), **keywords)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: accumulate(SGD, 0), "^steps: 0 "),
        (lambda: accumulate(SGD, lambda t: t).init(0.0), "^steps: .* 0"),
        (lambda: accumulate(SGD, 2, clip_norm=-1), "^clip_norm: .*not positive"),
        (lambda: accumulate(optax.sgd, 2), "^inner: "),
        (lambda: update({"w": jnp.ones(1)}), r"grads\['w'\] has shape \(1,\).*\(2,\)"),
        (lambda: update({"v": jnp.ones(2)}), r"params\['w'\] has no counterpart"),
        (lambda: update({"w": jnp.ones(2)}, weight=jnp.ones(2)), "^weight: .*shape"),
        (lambda: update({"w": jnp.ones(2)}, weight=-1), "^weight: .*negative"),
        (lambda: scale_loss(1.0, SGD.init(0.0)), "^scale_loss: "),
    ],
)
def test_bad_input_is_explained(call, says):
    with pytest.raises(ConfigError, match=says):
        call()


@pytest.mark.parametrize(
    ("strategy", "weighted", "expected"),
    [
        ("average", True, -1),
        ("average", False, -1),
        ("standard", True, -4),
        ("standard", False, -4),
        ("mixed_precision", False, -1),
    ],
)
def test_it_may_be_the_optimizer_of_train_step(strategy, weighted, expected):
    def loss(w, x):
        return jaxckpt.Loss((w * x).mean(), len(x) if weighted else None)

    step = jaxckpt.train_step(loss, accumulate(SGD, 2, strategy))
    state, skipped = step.init(0.0), []
    for x in ([jnp.nan], [1.0], [4.0], [0.0] * 3):
        state, metrics = step(state, jnp.array(x))
        skipped.append(bool(metrics["skipped"]))
    assert (state.params, state.step, skipped) == (expected, 1, [False, True, False, False])


def test_train_step_refuses_to_clip_each_microstep():
    step = jaxckpt.train_step(lambda w, x: w * x, accumulate(SGD, 2), clip_norm=1)
    with pytest.raises(ConfigError, match=r"clip_norm.*microbatches="):
        step(step.init(0.0), 1.0)
