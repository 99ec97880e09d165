"""Steps whose state waits in host memory. The CPU runs the very programs that a chip would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error
from jaxckpt._common.shardings import is_on_host
from jaxckpt._ir.equations import equations_of
from jaxckpt._plan import outcome_of
from jaxckpt._variants.early_update import EarlyUpdate
from jaxckpt._variants.sharding import Sharding
from jaxckpt._variants.streaming import Streaming
from tests.forced import forcing, plain_training, with_a_host
from tests.models import nbytes, normal, weights
from tests.test_parallel import make_mesh

ADAMW = optax.adamw(1e-2, eps=1e-4)
WORDS, WIDTH = 1031, 16  # No count of parts divides the words.


@pytest.fixture(autouse=True)
def _host():
    with with_a_host():
        yield


def layer(x, w):
    return x + jnp.tanh(x @ w), None


def loss(params, batch):
    x = jax.lax.scan(layer, params["embed"][batch["tokens"]], params["stack"])[0]
    for w in params["unrolled"]:
        x, _ = layer(x, w)
    return ((x - batch["y"]) ** 2).mean()


def make_params():
    layers = weights(10, WIDTH)
    return {"embed": normal(WORDS, WIDTH), "stack": jnp.stack(layers[:8]), "unrolled": layers[8:]}


PARAMS = jax.device_get(make_params())
BATCH = {"tokens": np.array([0, 5, 5, 517, 1023, 1024, 1030, -1], np.int32), "y": normal(8, WIDTH)}
BATCHES = [BATCH, BATCH | {"y": BATCH["y"] * jnp.nan}, BATCH | {"y": -BATCH["y"]}]


def streaming(kinds=(), optimizer=ADAMW, params=PARAMS, batch=BATCH, fun=loss, **fields):
    """A step with all that it can on the host, and its state."""
    with forcing([*kinds, Streaming]):
        step = jaxckpt.train_step(fun, optimizer, budget="1GiB", **fields)
        return step, step.init(params, batch=batch)


def transfers(step, state, batch=BATCH):
    """The size of each array that crosses between the two memories."""
    outcome = outcome_of(step.plan(state, batch))
    with outcome.program.loss.placement.context():
        jaxpr = outcome.program.trace(outcome.choice.recipe).jaxpr
    moves = (eqn for eqn in equations_of(jaxpr) if eqn.primitive.name == "device_put")
    return [nbytes(var.aval) for eqn in moves for var in eqn.outvars]


@pytest.mark.parametrize(
    ("kinds", "optimizer", "fields"),
    [
        ([EarlyUpdate], ADAMW, {}),
        ([], ADAMW, {"microbatches": 2}),
        pytest.param([], ADAMW, {}, marks=pytest.mark.slow),
        pytest.param([Sharding, EarlyUpdate], ADAMW, {"mesh": 2}, marks=pytest.mark.slow),
        pytest.param([Sharding], ADAMW, {"mesh": 2, "microbatches": 2}, marks=pytest.mark.slow),
        pytest.param([], ADAMW, {"mesh": 2, "microbatches": 3}, marks=pytest.mark.slow),
        pytest.param([EarlyUpdate], optax.lamb(1e-2, eps=1e-4), {}, marks=pytest.mark.slow),
        pytest.param(
            [], optax.adafactor(1e-2, min_dim_size_to_factor=8), {}, marks=pytest.mark.slow
        ),
    ],
)
def test_it_gives_the_update_of_plain_optax(kinds, optimizer, fields):
    fields = fields | ({"mesh": make_mesh(fields["mesh"])} if "mesh" in fields else {})
    step, state = streaming(kinds, optimizer, clip_norm=0.1, **fields)
    skipped = []
    for batch in BATCHES:
        state, metrics = step(state, batch)
        skipped.append(bool(metrics["skipped"]))
    assert skipped == [False, True, False]
    assert all(map(is_on_host, jax.tree.leaves(state.params)))
    params, opt_state, figures = plain_training(loss, optimizer, PARAMS, BATCHES, 0.1)
    got = jax.device_get((state.params, state.opt_state))
    assert error(*(jax.tree.map(np.subtract, each, PARAMS) for each in (got[0], params))) < 2e-3
    assert error(got[1], opt_state) < 1e-3
    np.testing.assert_allclose(metrics["grad_norm"], figures[-1][1], rtol=1e-4)
