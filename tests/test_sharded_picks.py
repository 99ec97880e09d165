"""Rows that are picked from a sharded weight, at places that may differ between devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error
from tests.models import normal

MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]), "data")
BATCH = {"x": normal(8, 16), "ids": np.int32([3, 0, 7, 7, 1, 5, 2, 4])}


def one_for_each_row(table, batch):
    return jnp.sin(table * batch["x"]).sum()


def looked_up_row_by_row(table, batch):
    return jax.lax.map(lambda row: jnp.sin(table[row["ids"]] @ row["x"]), batch).sum()


def counted_in_a_loop(table, batch):
    return jax.lax.fori_loop(0, 8, lambda at, x: jnp.sin(x * table[at]), batch["x"]).sum()


@pytest.mark.parametrize("loss", [one_for_each_row, looked_up_row_by_row, counted_in_a_loop])
def test_each_device_gets_the_rows_that_it_asks_for(loss):
    table = normal(8, 16, seed=1)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=MESH)
    state = step.init(jax.device_put(table, jax.NamedSharding(MESH, jax.P(None, "data"))))
    if loss is counted_in_a_loop:  # All devices ask for the same row, so only that is gathered.
        assert "f32[8,16]" not in step.compile(state, BATCH).as_text()
    state, metrics = step(state, BATCH)
    expected = jax.jit(jax.value_and_grad(loss))(table, BATCH)
    assert error((metrics["loss"], table - jax.device_get(state.params)), expected) < 1e-5


def test_rows_that_mix_are_gathered_rather_than_the_weights_being_cut():
    def loss(stack, x):
        return jax.lax.scan(lambda x, w: (jnp.roll(x, 1, 0) + x @ w, None), x, stack)[0].sum()

    sharding = jax.NamedSharding(MESH, jax.P(None, "data"))
    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=MESH)
    state = step.init(jax.ShapeDtypeStruct((6, 512, 512), jnp.float32, sharding=sharding))
    text = step.compile(state, jax.ShapeDtypeStruct((8, 512), jnp.float32)).as_text()
    assert "f32[6,128,512]" in text
    assert "f32[6,512,512]" not in text
