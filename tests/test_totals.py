"""A total over parts is rounded and scaled as the whole is, however large its terms are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from tests.forced import forcing

SIGNS = np.float32(np.where(np.arange(8)[:, None] < 4, 1, -1)) * np.ones((8, 8), np.float32)
MESH = {"mesh": jax.sharding.Mesh(np.array(jax.devices()[:4]), "data")}


def cancelling(x):
    """Each half of the rows overflows float16, and all of them sum to 64 times their mean."""
    return (x + 4096 * SIGNS).astype(jnp.float16).sum().astype(jnp.float32)


def in_a_branch(fun, x):
    return jax.lax.cond(jnp.isfinite(x).all(), fun, lambda _: jnp.float32(0), x)


@pytest.mark.parametrize("fields", [MESH, {"microbatches": 2}], ids=["mesh", "microbatches"])
def test_terms_that_cancel_are_not_rounded_to_16_bits(fields):
    def loss(w, x):
        return cancelling(w * x), {"total": jax.checkpoint(cancelling)(x)}

    step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
    state, x = step.init(np.float32(1)), np.full((8, 8), 4, np.float32)
    assert "by the compiler" not in str(step.plan(state, x))
    state, metrics = step(state, x)
    assert (metrics["loss"], metrics["total"], state.params) == (256, 256, 1 - 256)


def test_an_optimizer_on_shards_divides_the_total_and_not_its_terms():
    def ratio(w):
        return (w**2 * (SIGNS > 0)).sum() / 0.0  # Half of the terms would be 0 / 0.

    def update(grads, state, params):
        sums = jax.tree.map(jnp.add, state[0], grads)
        return grads, (sums, jnp.minimum(in_a_branch(ratio, params[0]), 7))

    def init(params):
        return jax.tree.map(jnp.zeros_like, params), jnp.zeros(())

    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x.sum()

    with forcing([Sharding, EarlyUpdate]) as choices:
        optimizer = optax.GradientTransformation(init, update)
        step = jaxckpt.train_step(loss, optimizer, budget="1GiB", skip_nonfinite=False, **MESH)
        state, _ = step(step.init([SIGNS / 8] * 4, batch=SIGNS), SIGNS)
    assert list(map(type, choices[0].variants)) == [Sharding, EarlyUpdate]
    assert state.opt_state[1] == 7


def test_the_maximum_of_a_float_that_has_no_infinity_is_a_number():
    def loss(w, x):
        return (w * x).mean(), {"most": x.astype(jnp.float8_e4m3fn).max()}

    step = jaxckpt.train_step(loss, optax.sgd(1.0), combine_metrics={"most": "max"}, **MESH)
    batches = [-np.arange(2, 9, dtype=np.float32), -np.arange(3, 10, dtype=np.float32)]
    assert float(step.evaluate_all(step.init(np.float32(1)), batches)["most"]) == -2


@pytest.mark.parametrize("fields", [MESH, {"microbatches": 2}], ids=["mesh", "microbatches"])
def test_a_checkpoint_in_the_loss_divides_the_total_and_not_its_terms(fields):
    def loss(w, x):
        ratio = jax.checkpoint(lambda x, w: x.sum() / (w - 1))  # Half of the terms would be 0 / 0.
        added = jax.checkpoint(lambda x, start: start + x.sum())(x, x.sum() / (w - 1))
        return (w * x).mean(), {"capped": jnp.minimum(jnp.stack([ratio(x, w), added]), 7)}

    step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
    assert step(step.init(np.float32(1)), SIGNS + 1)[1]["capped"].tolist() == [7, 7]
