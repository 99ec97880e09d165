"""A large table of which a batch looks up few rows is updated with no second table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error
from jaxckpt._common.shardings import device_bytes
from tests.forced import plain_training
from tests.models import mostly_slow, normal

PARAMS = {"table": normal(32768, 32), "head": normal(32, 4) / 6}
# With repeats, the first and the last row, and negative indices.
BATCHES = [np.random.default_rng(at).integers(-9, 9, (8, 6)) * (1 + 900 * at) for at in range(3)]
MESH = jax.sharding.Mesh(jax.devices(), ("data",))


def once(params, ids):
    return jnp.tanh(params["table"][ids].sum(1) @ params["head"]).var()


def twice(params, ids):
    beyond = jnp.take(params["table"], ids * 7, 0, mode="fill", fill_value=0)
    nearest = jnp.take(params["table"], ids * 9, 0, mode="clip")
    return once(params, ids) + (beyond * nearest).mean()


CASES = {
    "sgd": (once, optax.sgd(0.5), {}),
    "clipped": (twice, optax.sgd(optax.linear_schedule(1, 0, 9)), {"clip_norm": 0.01}),
    "adagrad": (twice, optax.chain(optax.clip_by_global_norm(0.01), optax.adagrad(1.0)), {}),
    "mesh": (twice, optax.sgd(0.5), {"mesh": MESH}),
    "clip": (once, optax.chain(optax.clip(1e-3), optax.sgd(0.5)), {}),
}


def tight_step(loss, optimizer, **fields):
    budget = int(1.1 * device_bytes((PARAMS, optimizer.init(PARAMS))))
    step = jaxckpt.train_step(loss, optimizer, budget=budget, **fields)
    return step, step.init(PARAMS)


@pytest.mark.parametrize("name", mostly_slow(CASES, every=5))
def test_only_the_rows_that_are_read_are_updated(name):
    loss, optimizer, fields = CASES[name]
    step, state = tight_step(loss, optimizer, **fields)
    assert "only of the rows" in str(step.plan(state, BATCHES[0]))
    *expected, figures = plain_training(loss, optimizer, PARAMS, BATCHES, fields.get("clip_norm"))
    for batch, (_, norm) in zip(BATCHES, figures, strict=True):
        state, metrics = step(state, batch)
        np.testing.assert_allclose(metrics["grad_norm"], norm, 1e-4)
    moved = (optax.tree.sub(x, PARAMS) for x in (jax.device_get(state.params), expected[0]))
    assert error(*moved) < 1e-3
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), state.opt_state, expected[1])


@pytest.mark.slow
def test_so_are_they_in_mixed_precision():
    step, state = tight_step(once, optax.sgd(0.5), accumulation="mixed_precision")
    whole = jaxckpt.train_step(once, optax.sgd(0.5), accumulation="mixed_precision")
    found = step(state, BATCHES[1])[0], whole(whole.init(PARAMS), BATCHES[1])[0]
    assert error(*(optax.tree.sub(each.params, PARAMS) for each in found)) < 0.02


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_is_skipped():
    step, state = tight_step(lambda params, ids: once(params, ids) / ids.prod(), optax.sgd(0.5))
    state, metrics = step(state, BATCHES[0] * 0)
    assert metrics["skipped"] and error(state.params, PARAMS) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        (once, optax.sgd(0.5, 0.9)),
        (once, optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))),
        (once, optax.noisy_sgd(0.5, key=0)),
        (lambda params, ids: once(params, ids) + params["table"].var(), optax.sgd(0.5)),
    ],
)
def test_it_is_not_done_where_unread_rows_change(loss, optimizer):
    step = jaxckpt.train_step(loss, optimizer, budget="min")
    assert "only of the rows" not in str(step.plan(step.init(PARAMS), BATCHES[0]))


@pytest.mark.slow
def test_an_optimizer_that_prints_the_norm_is_refused_without_a_fault():
    def printing(grads, _):
        jax.debug.print("{}", optax.tree.norm(grads))
        return grads

    step, state = tight_step(once, optax.chain(optax.stateless(printing), optax.sgd(0.5)))
    with pytest.raises(jaxckpt.BudgetError):
        step(state, BATCHES[0])
