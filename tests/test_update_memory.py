"""Steps whose memory is the weights': early updates, frozen leaves, casts and accumulators."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak
from jaxckpt._plan import outcome_of
from jaxckpt._step.variants.early_update import EarlyUpdate
from tests.forced import plain_training
from tests.models import nbytes, normal, weights, wide

ADAMW = optax.adamw(1e-2, eps=1e-4)


def scanned_and_tied():
    def loss(params, x):
        x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x @ params["e"], params["s"])[0]
        return ((x @ params["e"].T) ** 2).mean()

    first, *others = weights(17, 128)
    return loss, {"e": first, "s": jnp.stack(others)}, normal(8, 128)


def tied_embedding():
    def loss(params, tokens):
        logits = jnp.tanh(params["e"][tokens] @ params["w"]) @ params["e"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    return loss, {"e": normal(4096, 128), "w": normal(128, 128)}, jnp.arange(8)


def muon():
    def numbers(params):
        dimensions = optax.contrib.MuonDimensionNumbers
        return jax.tree.map(lambda x: dimensions(x.ndim - 2, x.ndim - 1), params)

    return optax.contrib.muon(1e-2, muon_weight_dimension_numbers=numbers)


def plain_peak(loss, optimizer, params, x):
    def step(params, opt_state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    given = params, optimizer.init(params), x
    return peak(jax.jit(step, donate_argnums=(0, 1)).lower(*given).compile())


def passes_of(plan):
    return [v.passes for v in outcome_of(plan).choice.variants if isinstance(v, EarlyUpdate)]


def assert_trains_as_optax(step, loss, optimizer, params, batches, clip_norm=None):
    state, norms = step.init(params), []
    for batch in batches:
        state, metrics = step(state, batch)
        norms.append(metrics["grad_norm"])
    wanted, _, figures = plain_training(loss, optimizer, params, batches, clip_norm)
    moved = (jax.tree.map(jnp.subtract, each, params) for each in (state.params, wanted))
    assert error(*moved) < 2e-3
    np.testing.assert_allclose(norms, [norm for _, norm in figures], rtol=1e-3)
    return state


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (scanned_and_tied, ADAMW),
        pytest.param(wide, optax.sgd(0.1, momentum=0.9), marks=pytest.mark.slow),
        pytest.param(wide, ADAMW, marks=pytest.mark.slow),
        *(
            pytest.param(model, optimizer, marks=pytest.mark.slow)
            for model in (wide, scanned_and_tied)
            for optimizer in (optax.adafactor(1e-2), muon(), optax.lamb(1e-2, eps=1e-4))
        ),
    ],
)
def test_clipping_and_skipping_need_no_whole_gradient(model, optimizer):
    loss, params, x = model()
    budget = nbytes((params, optimizer.init(params))) + int(0.6 * nbytes(params))
    step = jaxckpt.train_step(loss, optimizer, clip_norm=0.5, budget=budget)
    batches = [x, x.at[0, 0].set(jnp.nan), -x]
    state = assert_trains_as_optax(step, loss, optimizer, params, batches, clip_norm=0.5)
    assert peak(step.compile(state, x)) <= budget
    assert state.step == 2
    assert passes_of(step.plan(state, x))[0] >= 2
    assert "a few at a time" in str(step.plan(state, x))


def test_an_optimizer_that_ties_all_leaves_keeps_its_whole_gradient():
    (loss, params, x), optimizer = wide(depth=4), optax.flatten(ADAMW)
    step = jaxckpt.train_step(loss, optimizer, skip_nonfinite=False)
    state = assert_trains_as_optax(step, loss, optimizer, params, [x, -x])
    assert not passes_of(step.plan(state, x))


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(0.1), ADAMW, pytest.param(optax.adafactor(1e-2), marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("model", [lambda: wide(depth=3), scanned_and_tied, tied_embedding])
def test_with_nothing_to_wait_for_it_needs_no_more_than_plain_jit(model, optimizer):
    loss, params, x = model()
    step = jaxckpt.train_step(loss, optimizer, skip_nonfinite=False)
    assert peak(step.compile(step.init(params), x)) <= 1.02 * plain_peak(loss, optimizer, params, x)


def test_nor_does_it_in_a_budget_with_room_to_spare():
    (loss, params, x), optimizer = wide(depth=3), optax.sgd(0.1)
    step = jaxckpt.train_step(loss, optimizer, skip_nonfinite=False, budget="1GiB")
    state = assert_trains_as_optax(step, loss, optimizer, params, [x])
    assert peak(step.compile(state, x)) <= 1.02 * plain_peak(loss, optimizer, params, x)
    assert step.plan(state, x).overhead == 0


def test_without_skipping_a_nan_is_applied():
    loss, params, x = wide(depth=2)
    step = jaxckpt.train_step(loss, optax.sgd(0.1), skip_nonfinite=False)
    state, metrics = step(step.init(params), x * jnp.nan)
    assert (state.step, metrics["skipped"], jnp.isnan(state.params[0]).all()) == (1, False, True)


def test_float16_cannot_do_without_skipping():
    fields = {"accumulation": "mixed_precision", "compute_dtype": "float16"}
    with pytest.raises(jaxckpt.ConfigError, match="Leave skip_nonfinite on"):
        jaxckpt.train_step(lambda p, x: p, ADAMW, skip_nonfinite=False, **fields)


FROZEN = [True] * 7 + [False]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.partition({True: optax.set_to_zero(), False: optax.sgd(0.1)}, FROZEN),
        optax.chain(optax.transforms.freeze(FROZEN), optax.sgd(0.1)),
        optax.chain(optax.sgd(0.1), optax.transforms.freeze(FROZEN)),
    ],
)
def test_frozen_leaves_get_no_gradient_and_no_share_in_the_norm(optimizer):
    loss, params, x = wide(depth=8)
    step = jaxckpt.train_step(loss, optimizer, clip_norm=0.01)
    state, metrics = step(step.init(params), x)
    last = jax.grad(loss)(params, x)[-1]
    np.testing.assert_allclose(metrics["grad_norm"], jnp.linalg.norm(last), rtol=1e-4)
    np.testing.assert_array_equal(state.params[:7], params[:7])
    assert error(params[7] - state.params[7], 1e-3 * last / jnp.linalg.norm(last)) < 1e-2
    assert peak(step.compile(state, x)) < 1.3 * nbytes(params)


FREEZING = optax.chain(optax.sgd(0.1), optax.transforms.freeze([True, False]))


@pytest.mark.parametrize(
    ("optimizer", "counted"),
    [
        (optax.apply_if_finite(FREEZING, 2), slice(1, 2)),
        (optax.MultiSteps(FREEZING, 1), slice(1, 2)),
        (optax.chain(FREEZING, optax.clip(1.0)), slice(1, 2)),
        (optax.sgd(0.0), slice(2)),
        (optax.chain(FREEZING, optax.add_decayed_weights(0.1)), slice(1, 2)),
    ],
)
def test_what_is_frozen_is_seen_through_wrappers(optimizer, counted):
    loss, params, x = wide(depth=2, width=8)
    step = jaxckpt.train_step(loss, optimizer)
    norm = optax.tree.norm(jax.grad(loss)(params, x)[counted])
    np.testing.assert_allclose(step(step.init(params), x)[1]["grad_norm"], norm, rtol=1e-4)


def test_a_snapshot_still_holds_the_gradient_of_a_frozen_leaf():
    loss, params, x = wide(depth=2, width=8)
    optimizer = optax.chain(optax.transforms.freeze([True, False]), optax.sgd(0.1))
    step = jaxckpt.train_step(loss, optimizer, snapshots={}, snapshot_every=1)
    step(step.init(params), x)
    recorded = step.snapshots.replay(step.snapshots.checkpoints[0].id)
    assert error(jax.tree.leaves(recorded), jax.grad(loss)(params, x)) < 1e-2


def test_a_cast_before_a_scan_is_made_a_layer_at_a_time():
    def loss(stack, x):
        given = x.astype(jnp.bfloat16), stack.astype(jnp.bfloat16)
        out = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), *given)[0]
        return (out.astype(jnp.float32) ** 2).mean()

    args = jnp.stack(weights(32, 128)), normal(8, 128)
    plan = jaxckpt.plan(loss, *args, budget=int(2.25 * args[0].nbytes))
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert peak(ours) <= 2.25 * args[0].nbytes < plan.baseline_bytes
    assert error(ours(*args), jax.jit(jax.value_and_grad(loss))(*args)) < 2e-2


@pytest.mark.parametrize("model", [wide, scanned_and_tied])
def test_microbatches_add_into_their_accumulator(model):
    (loss, params, x), optimizer = model(), optax.sgd(0.1)
    step = jaxckpt.train_step(loss, optimizer, microbatches=4)
    state = assert_trains_as_optax(step, loss, optimizer, params, [x])
    assert peak(step.compile(state, x)) < 2.3 * nbytes(params)
