"""`compact` within a step: its memory, and how it combines with what the planner does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import peak
from jaxckpt._common.shardings import device_bytes
from jaxckpt._step.driver.layout_offers import LayoutOffers
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._step.variants.streaming import Streaming
from tests.forced import forcing, plain_training, with_a_host
from tests.fuzz.layouts import forcing_layouts
from tests.models import normal

INNER = optax.adamw(1e-4, eps=1e-4)
TX, MESH = jaxckpt.compact(INNER), jax.sharding.Mesh(jax.devices(), ("data",))
slow = pytest.mark.slow


def loss(params, x):
    params = optax.tree.cast(params, jnp.float32)
    x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x @ params["in"], params["stack"])[0]
    return ((x + params["bias"]) ** 2).mean()


def halves(**leaves):
    return optax.tree.cast(leaves, jnp.bfloat16)


PARAMS = halves(**{"in": normal(1031, 256) / 32}, stack=normal(8, 256, 256) / 32, bias=normal(256))
BATCHES = [normal(8, 1031, seed=at) for at in range(3)]


def check(optimizer=TX, params=PARAMS, **fields):
    """Train beside the same optimizer in a plain loop. A rare rounding may go the other way."""
    step = jaxckpt.train_step(loss, optimizer, **fields)
    state = step.init(params, batch=BATCHES[0])
    for batch in BATCHES:
        state, _ = step(state, batch)
    expected = plain_training(loss, optimizer, PARAMS, BATCHES, fields.get("clip_norm"))[:2]

    def moved(params, opt_state):
        true = jaxckpt.convert_state(optimizer, params, opt_state, jnp.float32)[0]
        return optax.tree.sub(true, optax.tree.cast(PARAMS, jnp.float32))

    got, expected = moved(*jax.device_get((state.params, state.opt_state))), moved(*expected)
    assert optax.tree.norm(optax.tree.sub(got, expected)) < 0.02 * optax.tree.norm(expected)
    return step, state


def test_no_leaf_is_unpacked_whole_and_a_bad_batch_changes_nothing():
    step, state = check(clip_norm=0.1)
    temporaries = peak(step.compile(state, BATCHES[0])) - device_bytes(state)
    assert temporaries < 9 * optax.tree.size(PARAMS)  # The loss's own casts and gradients take 8.
    before = jax.device_get((state.params, state.opt_state))
    state, metrics = step(state, BATCHES[0] * np.nan)
    assert metrics["skipped"]
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.opt_state), before)


@slow
@pytest.mark.parametrize(
    ("kinds", "fields"),
    [
        ([EarlyUpdate], {"clip_norm": 0.1}),
        ([Streaming], {"microbatches": 2}),
        ([EarlyUpdate, Streaming], {}),
        ([Sharding], {"mesh": MESH}),
        ([Sharding, EarlyUpdate], {"mesh": MESH, "clip_norm": 0.1}),
        ([Sharding, Streaming], {"mesh": MESH}),
    ],
)
def test_it_combines_with_each_variant(kinds, fields, monkeypatch):
    monkeypatch.setattr(LayoutOffers, "of", lambda _: None)
    with with_a_host(), forcing(kinds) as choices:
        _, state = check(budget="1GiB", **fields)
    assert {*kinds} <= set(map(type, choices[0].variants))
    if "mesh" in fields:
        assert device_bytes(state) < 1.02 * 5.125 * optax.tree.size(PARAMS) / MESH.size


@slow
@pytest.mark.parametrize("spec", [jax.P(None, "data"), jax.P(None, None, "data"), jax.P("data")])
def test_a_stack_may_be_sharded_along_any_axis(spec):
    stack = jax.device_put(PARAMS["stack"], jax.NamedSharding(MESH, spec))
    _, state = check(params=PARAMS | {"stack": stack}, mesh=MESH)
    assert {x.sharding.spec for x in jax.tree.leaves(state) if x.ndim == 3} == {spec}


@slow
@pytest.mark.parametrize("devices", [3, 4])
def test_it_works_under_a_layout(devices):
    with forcing_layouts():
        check(mesh=jax.sharding.Mesh(jax.devices()[:devices], ("data",)))


@slow
def test_a_padded_state_is_converted_without_its_padding():
    params, mesh = {"w": normal(1031, 1031) / 32}, jax.sharding.Mesh(jax.devices()[:3], "data")
    step = jaxckpt.train_step(lambda p, x: (x @ p["w"]).var(), INNER, mesh=mesh, budget="15MiB")
    state = step(step.init(params, batch=BATCHES[0][:3]), BATCHES[0][:3])[0]
    assert state.params["w"].shape != params["w"].shape
    weights, opt_state = jaxckpt.convert_state(TX, state.params, state.opt_state, jnp.bfloat16)
    assert jax.tree.map(jnp.shape, opt_state) == jax.tree.map(jnp.shape, TX.init(halves(**params)))
    np.testing.assert_allclose(np.float32(weights["w"]), step.model(state)["w"], rtol=0.01)


@slow
def test_it_works_within_accumulate():
    check(jaxckpt.accumulate(TX, 3))


@slow
def test_mixed_precision_widens_only_the_weights_that_have_no_remainder():
    labels = {"in": "compact", "stack": "compact", "bias": "plain"}
    optimizer = optax.partition({"compact": TX, "plain": INNER}, labels)
    step = jaxckpt.train_step(loss, optimizer, accumulation="mixed_precision")
    state, metrics = step(step.init(PARAMS), BATCHES[0])
    assert state.params["in"].dtype == jnp.bfloat16 and not metrics["skipped"]
    assert (state.params["bias"] != PARAMS["bias"]).all()


@slow
def test_a_refusal_says_what_the_state_would_take():
    shapes = [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 4

    def refusal(optimizer):
        step = jaxckpt.train_step(
            lambda ws, x: sum((x @ w).sum() for w in ws), optimizer, budget=99
        )
        with pytest.raises(jaxckpt.BudgetError) as error:
            step.init(shapes, batch=normal(2, 1024))
        return str(error.value)

    assert "they take 24.5 MiB, and 20.5 MiB if the weights are bfloat16" in refusal(INNER)
    assert "jaxckpt.compact" not in refusal(TX)
