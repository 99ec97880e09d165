"""A run that is saved and restored with Orbax continues bit for bit."""

import chex
import jax
import optax
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from tests import test_nnx
from tests.models import deep_loss, normal, weights


def assert_resumes(make, directory):
    """`make` returns a fresh step and its first state."""
    step, state = make()
    for seed in range(3):
        state = step(state, normal(8, 32, seed=seed))[0]
    fresh_step, fresh_state = make()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(directory / "state", fresh_state)
    for seed in range(3, 6):
        state = step(state, normal(8, 32, seed=seed))[0]
        restored = fresh_step(restored, normal(8, 32, seed=seed))[0]
    chex.assert_trees_all_equal(test_nnx.arrays(restored), test_nnx.arrays(state))


@pytest.mark.parametrize(
    "fields", [{}, {"accumulation": "mixed_precision", "compute_dtype": "float16"}]
)
def test_a_train_state(fields, tmp_path):
    def loss(params, x, key, model_state):
        noisy = x * jax.random.bernoulli(key, 0.9, x.shape)
        return jaxckpt.Loss(deep_loss(params, noisy), model_state=model_state + x.mean())

    def make():
        step = jaxckpt.train_step(loss, optax.adamw(1e-2), microbatches=2, **fields)
        return step, step.init(weights(1), key=jax.random.key(0), model_state=0.0)

    assert_resumes(make, tmp_path)


def test_an_nnx_train_state(tmp_path):
    def make():
        step = jaxckpt.nnx.train_step(lambda m, x: test_nnx.loss(m, x[:, :4]), optax.adam(1e-2))
        return step, step.init(test_nnx.Model())

    assert_resumes(make, tmp_path)


def test_the_middle_of_a_window(tmp_path):
    tx = jaxckpt.accumulate(optax.adamw(1e-2), 2, "mixed_precision")

    @jax.jit
    def step(state, x):
        params, opt_state = state
        grads = jax.grad(lambda p: jaxckpt.scale_loss(deep_loss(p, x), opt_state))(params)
        updates, opt_state = tx.update(grads, opt_state, params, weight=abs(x[0, 0]))
        return (optax.apply_updates(params, updates), opt_state), None

    assert_resumes(lambda: (step, (weights(1), tx.init(weights(1)))), tmp_path)
