"""Which updates the step and `accumulate` skip, and how a run that only skips ends."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error, peak
from jaxckpt import JaxckptError, Loss
from jaxckpt._hazards import Hazards
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._step.variants.streaming import Streaming
from tests.forced import forcing, with_a_host
from tests.models import mostly_slow, normal, wide
from tests.test_parallel import make_mesh

slow = pytest.mark.slow
PARAMS, X = {"bias": jnp.zeros(3), "weight": normal(4)}, normal(8, 4)
FROZEN = {"bias": True, "weight": False}


def norm_at_zero(params, x):
    """The gradient of the bias is NaN."""
    return ((x @ params["weight"] - 1) ** 2).mean() + jnp.linalg.norm(params["bias"])


def root_at_zero(params, x):
    """It is infinite here."""
    return ((x @ params["weight"] - 1) ** 2).mean() + jnp.sqrt(jnp.abs(params["bias"])).sum()


def trained(loss, tx, params=PARAMS, x=X, steps=3, **fields):
    step = jaxckpt.train_step(loss, tx, **fields)
    state = step.init(params)
    for _ in range(steps):
        state, metrics = step(state, x)
    return jax.device_get((state, metrics))


def looped(loss, tx, params=PARAMS, x=X, steps=3, wrap=lambda f: f):
    state, update, gradient = tx.init(params), wrap(tx.update), jax.jit(jax.grad(loss))
    for _ in range(steps):
        updates, state = update(gradient(params, x), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


MENDING = {
    "zero_nans": (norm_at_zero, optax.chain(optax.zero_nans(), optax.adam(0.1))),
    "clip": (root_at_zero, optax.chain(optax.clip(1.0), optax.sgd(0.1))),
    "frozen last": (norm_at_zero, optax.chain(optax.adam(0.1), optax.transforms.freeze(FROZEN))),
    "frozen": (norm_at_zero, optax.selective_transform(optax.adam(0.1), freeze_mask=FROZEN)),
    "apply_if_finite": (norm_at_zero, optax.apply_if_finite(optax.adam(0.1), 10)),
}


@pytest.mark.parametrize("name", MENDING)
@pytest.mark.parametrize(
    "fields",
    [
        {"snapshots": {}},
        pytest.param({}, marks=slow),
        pytest.param({"microbatches": 2, "mesh": make_mesh(2)}, marks=slow),
    ],
)
def test_a_gradient_that_spoils_nothing_skips_nothing(name, fields):
    state, metrics = trained(*MENDING[name], **fields)
    params, opt_state = looped(*MENDING[name])
    chex.assert_trees_all_close((state.params, state.opt_state), (params, opt_state), atol=1e-5)
    assert state.step == 3 and not metrics["skipped"]


@pytest.mark.parametrize("name", mostly_slow(MENDING, every=2))
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jitted", "eager"])
def test_nor_does_it_in_accumulate(name, wrap):
    loss, inner = MENDING[name]
    params, state = looped(loss, jaxckpt.accumulate(inner, 2), steps=4, wrap=wrap)
    chex.assert_trees_all_close(params, looped(loss, inner, steps=2)[0], atol=1e-5)
    assert (state.updates, state.skipped) == (2, 0)


@slow
@pytest.mark.parametrize("kinds", [[EarlyUpdate], [Sharding], [Sharding, EarlyUpdate, Streaming]])
def test_a_trial_of_the_update_runs_in_any_variant(kinds):
    def loss(stack, x):
        h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)
        return (h**2).mean()

    # The gradient is infinite in one place, which clipping mends. A NaN in the batch spoils all.
    def rooted(stack, x):
        return loss(stack, x) + jnp.sqrt(stack[0, 0, 0] - jax.lax.stop_gradient(stack[0, 0, 0]))

    tx, stack, x = optax.chain(optax.clip(1.0), optax.adam(0.1)), normal(6, 32, 32), normal(8, 32)
    mesh = make_mesh(2) if Sharding in kinds else None
    with with_a_host(), forcing(kinds) as choices:
        step = jaxckpt.train_step(rooted, tx, budget="1GiB", mesh=mesh)
        state = step.init(stack / 6, batch=x)
        for batch in (x, x * np.nan):
            state, _ = step(state, batch)
    assert set(map(type, choices[-1].variants)) == set(kinds) and state.step == 1
    assert error(jax.device_get(state.params), looped(rooted, tx, stack / 6, x, 1)[0]) < 1e-3


SPOILING = {
    "clip keeps a NaN": optax.chain(optax.clip(1.0), optax.sgd(0.1)),
    "a frozen leaf spoils the norm": optax.chain(
        optax.clip_by_global_norm(1.0), optax.sgd(0.1), optax.transforms.freeze(FROZEN)
    ),
    "it is mended after the moments": optax.chain(optax.adam(0.1), optax.zero_nans()),
}


@pytest.mark.parametrize("name", SPOILING)
def test_what_the_optimizer_does_not_mend_is_skipped(name):
    state, metrics = trained(norm_at_zero, SPOILING[name])
    params, window = looped(norm_at_zero, jaxckpt.accumulate(SPOILING[name], 1), wrap=jax.jit)
    chex.assert_trees_all_equal(state.params, params, PARAMS)
    chex.assert_tree_all_finite((state.opt_state, window.inner_state))
    assert metrics["skipped"] and window.skipped == 3


@pytest.mark.parametrize(
    ("tx", "skips"),
    [
        (optax.adam(0.1), True),
        (optax.sgd(1e-30), False),
        (optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(), True),
        pytest.param(
            optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)), True, marks=slow
        ),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), False),
    ],
)
def test_a_finite_gradient_is_skipped_only_if_its_square_would_spoil_a_moment(tx, skips):
    def steep(w, x):
        return (w * (1e30 * x[0, :2])).sum()

    assert trained(steep, tx, jnp.ones(2), steps=1)[1]["skipped"] == skips
    assert looped(steep, jaxckpt.accumulate(tx, 1), jnp.ones(2), steps=1)[1].skipped == skips


def test_clipping_goes_by_the_values_that_the_optimizer_keeps():
    tx = optax.chain(optax.zero_nans(), optax.sgd(1.0))
    expected, _ = looped(
        norm_at_zero, optax.chain(optax.zero_nans(), optax.clip_by_global_norm(0.01), tx)
    )
    ours = trained(norm_at_zero, tx, clip_norm=0.01)[0].params
    window = looped(norm_at_zero, jaxckpt.accumulate(tx, 1, clip_norm=0.01), wrap=jax.jit)[0]
    chex.assert_trees_all_close(ours, window, expected, atol=1e-6)


def test_an_overflow_in_float16_is_skipped_though_the_optimizer_would_hide_it():
    fields = {"accumulation": "mixed_precision", "compute_dtype": "float16"}
    tx = optax.chain(optax.zero_nans(), optax.clip(1.0), optax.sgd(0.1))
    state, metrics = trained(lambda w, x: (x @ w).sum(), tx, normal(4), steps=1, **fields)
    assert metrics["skipped"] and state.loss_scale.scale == 2**15


def test_an_optimizer_with_an_effect_runs_once_in_each_step():
    seen = []
    noting = optax.stateless(lambda grads, _: (jax.debug.callback(seen.append, 0), grads)[1])
    tx = optax.chain(optax.zero_nans(), noting, optax.sgd(0.1))
    assert trained(norm_at_zero, tx)[0].step == 3
    assert looped(norm_at_zero, jaxckpt.accumulate(tx, 1), wrap=jax.jit)[1].updates == 3
    jax.effects_barrier()
    assert len(seen) == 6


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
        optax.sgd(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.lion(0.1),
        optax.contrib.muon(0.1),
    ],
)
def test_an_ordinary_optimizer_needs_no_trial(tx):
    params = [normal(4, 4), normal(4)]
    assert not Hazards.of(jax.make_jaxpr(tx.update)(params, tx.init(params), params), 2).may_mend


@slow
def test_a_trial_needs_no_second_state():
    loss, params, x = wide()

    def needs(tx):
        step = jaxckpt.train_step(loss, tx)
        return peak(step.compile(step.init(params), x))

    assert needs(optax.chain(optax.clip(1.0), optax.adam(0.1))) < 1.1 * needs(optax.adam(0.1))


@pytest.mark.parametrize(
    ("tx", "fields"),
    [
        (optax.adam(0.1), {}),
        (jaxckpt.accumulate(optax.sgd(0.1), 3), {}),
        pytest.param(optax.sgd(0.1), {"mesh": make_mesh(2), "sync": "no_sync"}, marks=slow),
    ],
)
def test_a_run_that_only_skips_stops_and_names_the_leaves(tx, fields):
    step, skipped = jaxckpt.train_step(norm_at_zero, tx, **fields), 0
    state = step.init(PARAMS)
    with pytest.raises(JaxckptError, match=r"100 updates .* of params\['bias'\] is not finite"):
        for _ in range(400):
            state, metrics = step(state, X)
            skipped += bool(metrics["skipped"].any())
    assert skipped == 100 and step.latest is state
    np.testing.assert_array_equal(state.params["weight"].ravel()[:4], PARAMS["weight"])


def test_accumulate_stops_too_outside_jit():
    with pytest.raises(JaxckptError, match=r"accumulate: 100 updates .* params\['bias'\] is"):
        looped(norm_at_zero, jaxckpt.accumulate(optax.sgd(0.1), 1), steps=100)


def test_one_update_in_a_hundred_keeps_a_run_going_and_no_weight_only_warns():
    step = jaxckpt.train_step(lambda w, x: Loss(w * x[0], x[1]), optax.sgd(0.1))
    state = step.init(1.0)
    for index in range(350):
        state, _ = step(state, np.float32([np.nan if index % 100 != 17 else 1, 1]))
    assert state.step == 4
    with pytest.warns(UserWarning, match="Loss.weight was 0") as caught:
        for _ in range(300):
            jax.block_until_ready(state := step(state, np.float32([1, 0]))[0])
    assert len(caught) == 1


def test_an_accumulate_around_a_part_lets_no_scale_and_no_nan_reach_the_rest():
    inner = jaxckpt.accumulate(optax.sgd(1.0), 1, "mixed_precision")
    parts = optax.partition({"a": inner, "b": optax.sgd(1.0, 0.5)}, {"a": "a", "b": "b"})
    tx = optax.chain(optax.clip_by_global_norm(10.0), parts)
    step = jaxckpt.train_step(lambda p, x: (p["a"] + p["b"]) * x.mean(), tx)
    state, metrics = step(step.init({"a": 0.0, "b": 0.0}), jnp.full(4, jnp.nan))
    assert metrics["skipped"]
    assert step(state, jnp.ones(4))[0].params == {"a": -1, "b": -1}


@pytest.mark.parametrize(("grad", "weight"), [(1e21, 1), (np.nan, 1), (1.0, 0)])
def test_a_call_that_would_harm_what_lies_outside_accumulate_is_skipped_whole(grad, weight):
    parts = {"a": jaxckpt.accumulate(optax.adam(0.1), 2), "b": optax.adam(0.1)}
    step = jaxckpt.train_step(
        lambda p, x: Loss(p["a"] + p["b"] * x[0], x[1]),
        optax.partition(parts, {"a": "a", "b": "b"}),
    )
    before = jax.device_get(step(step.init({"a": 0.0, "b": 0.0}), jnp.ones(2))[0])
    after, metrics = step(before, jnp.array([grad, weight]))
    assert metrics["skipped"]
    chex.assert_trees_all_equal(after, before)


def test_a_scalar_moment_before_accumulate_gets_no_nan():
    def update(grads, mean, params=None):
        mean = (mean + optax.tree.norm(grads)) / 2
        return optax.tree.scale(1 / mean, grads), mean

    normalized = optax.GradientTransformation(lambda _: jnp.ones(()), update)
    tx = optax.chain(normalized, jaxckpt.accumulate(optax.sgd(1.0), 1))
    step = jaxckpt.train_step(lambda w, x: w * x.mean(), tx)
    state, metrics = step(step.init(0.0), jnp.full(4, jnp.nan))
    assert metrics["skipped"]
    assert step(state, jnp.ones(4))[0].params == -1
