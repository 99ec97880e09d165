"""Steps whose state waits in host memory. The CPU runs the very programs that a chip would."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error
from jaxckpt._common.shardings import is_on_host
from jaxckpt._levers.scan import ScanRuns
from jaxckpt._levers.slices import Slices
from jaxckpt._plan import outcome_of
from jaxckpt._search.candidates import Candidates
from jaxckpt._search.host_traffic import transfers_in
from jaxckpt._search.lever import uses
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._step.variants.streaming import Streaming
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import Target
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
    with outcome.program.job.placement.context():
        jaxpr = outcome.program.trace(outcome.choice.recipe).jaxpr
    return [size for size, _, _ in transfers_in(jaxpr)]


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


def assert_trains_like_plain(
    step, state, fun=loss, params=PARAMS, batches=BATCHES[::2], optimizer=ADAMW
):
    for batch in batches:
        state, _ = step(state, batch)
    wanted = plain_training(fun, optimizer, params, batches)[0]
    changes = (jax.tree.map(np.subtract, x, params) for x in (jax.device_get(state.params), wanted))
    assert error(*changes) < 2e-3
    return state


@pytest.mark.parametrize("kinds", [[EarlyUpdate], pytest.param([], marks=pytest.mark.slow)])
def test_a_stack_and_an_embedding_cross_in_parts(kinds):
    step, state = streaming(kinds)
    assert max(transfers(step, state)) <= nbytes(PARAMS["stack"][0]) < nbytes(PARAMS) / 64
    outcome = outcome_of(step.plan(state, BATCH))
    estimated = outcome.program.transfer_seconds * HARDWARE["cpu"].host_bytes_per_second
    assert 0.7 < (outcome.traffic.to_device + outcome.traffic.to_host) / estimated < 1.2


@pytest.mark.parametrize(
    "optimizer",
    [
        jaxckpt.accumulate(ADAMW, 2),
        pytest.param(optax.MultiSteps(ADAMW, 2).gradient_transformation(), marks=pytest.mark.slow),
        pytest.param(optax.apply_if_finite(ADAMW, 2), marks=pytest.mark.slow),
    ],
)
def test_an_optimizer_that_updates_only_sometimes_is_streamed_too(optimizer):
    step, state = streaming(optimizer=optimizer)
    assert max(transfers(step, state)) < nbytes(PARAMS["stack"])
    assert_trains_like_plain(step, state, batches=[BATCH] * 3, optimizer=optimizer)


@pytest.mark.slow
def test_rows_are_picked_by_a_narrow_index_and_keys_are_looked_up():
    def fun(params, batch, *, model_state):
        rows = jax.lax.dynamic_slice_in_dim(params["embed"], batch["start"][0], 8)
        noise = jax.vmap(jax.random.uniform)(model_state[batch["tokens"]])
        return ((rows - batch["y"]) ** 2 * noise[:, None]).mean()

    keys, params = jax.random.split(jax.random.key(0), 4096), {"embed": PARAMS["embed"]}
    batch = BATCH | {"start": np.full(8, 251, np.uint8)}
    with forcing([Streaming]):
        step = jaxckpt.train_step(fun, ADAMW, budget="1GiB")
        state = step.init(params, model_state=keys, batch=batch)
    assert_trains_like_plain(step, state, partial(fun, model_state=keys), params, [batch])


@pytest.mark.slow
def test_explicit_axes_and_starting_again_from_streamed_weights():
    step, state = streaming(mesh=jax.make_mesh((2, 2), ("data", "model")))
    state = assert_trains_like_plain(step, state)
    again = step.init(state.params, batch=BATCH)
    jax.tree.map(np.testing.assert_array_equal, again.params, state.params)


def test_a_function_makes_the_state_on_the_host_in_parts(compilations):
    def make():
        return {"w": jax.random.normal(jax.random.key(0), (64, 32, 32)), "ones": jnp.ones((32, 32))}

    def fun(params, x):
        return (jax.lax.scan(layer, x @ params["ones"], params["w"])[0] ** 2).mean()

    _, state = streaming([EarlyUpdate], params=make, batch=normal(8, 32), fun=fun)
    assert all(is_on_host(x) for x in jax.tree.leaves((state.params, state.opt_state)) if x.ndim)
    np.testing.assert_allclose(state.params["w"], make()["w"], atol=1e-6)
    assert not np.any(state.opt_state[0].nu["w"])
    assert "stablehlo.while" in compilations[-1].as_text()


def test_a_loop_over_slices_is_charged_for_fetching_the_weights_again():
    batch = {"tokens": np.arange(4096, dtype=np.int32), "y": normal(4096, WIDTH)}
    outcome = outcome_of((step := jaxckpt.train_step(loss, ADAMW)).plan(step.init(PARAMS), batch))
    slow = dataclasses.replace(HARDWARE["cpu"], host_bytes_per_second=1e6)

    def slices_embedding(variant):
        program = outcome.problem.program
        program = dataclasses.replace(
            program, target=dataclasses.replace(program.target, hardware=slow)
        )
        problem = dataclasses.replace(outcome.problem, program=program)
        plain = outcome.plain_memory.temporaries
        found = Candidates(problem, outcome.plain_flops, lambda: plain).usual((variant,))
        lookup = next(at for at, x in enumerate(outcome.profile.graph.nodes) if x.name == "gather")
        levers = (lever for each in found for lever in each.choice.recipe)
        return any(isinstance(x, Slices) and lookup in x.span for x in levers)

    assert slices_embedding(Streaming(())) and not slices_embedding(Streaming((0,)))


@pytest.mark.slow
def test_a_short_last_batch_leaves_the_state_on_the_host():
    short = jax.tree.map(lambda x: x[:3], BATCH)
    state = assert_trains_like_plain(*streaming([EarlyUpdate]), batches=[BATCH, short, BATCH])
    assert is_on_host(state.params["embed"])


@pytest.mark.slow
def test_a_short_last_batch_after_moments_that_moved_at_the_first_step():
    with forcing([Streaming]):
        step = jaxckpt.train_step(loss, ADAMW, budget="1GiB")
        state, _ = step(step.init(PARAMS), BATCH)
    assert is_on_host(state.opt_state[0].mu["embed"]) and not is_on_host(state.params["embed"])
    short = jax.tree.map(lambda x: x[:3], BATCH)
    state = step(step(state, short)[0], BATCH)[0]
    assert error(state.params, plain_training(loss, ADAMW, PARAMS, [BATCH, short, BATCH])[0]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("lever", [Slices, ScanRuns])
def test_it_combines_with_slices_and_nested_scans(lever):
    batch = {"tokens": np.arange(512, dtype=np.int32), "y": normal(512, WIDTH)}

    def leanest(recipes):
        return next(recipe for recipe in recipes if uses(recipe, lever))

    with forcing([Streaming], pick_recipe=leanest):
        step = jaxckpt.train_step(loss, ADAMW, budget="1GiB")
        state = step.init(PARAMS, batch=batch)
    assert max(transfers(step, state, batch)) < nbytes(PARAMS["stack"])
    assert_trains_like_plain(step, state, batches=[batch, batch])


def test_frozen_weights_are_fetched_and_never_written():
    def fun(params, batch, *, model_state):
        return loss(model_state | params, batch)

    own, frozen = {"unrolled": PARAMS["unrolled"]}, {k: PARAMS[k] for k in ("embed", "stack")}
    with forcing([Streaming], pick=lambda found: next(x for x in found if len(x.state) == 6)):
        step = jaxckpt.train_step(fun, ADAMW, budget="1GiB")
        state = step.init(own, model_state=frozen, batch=BATCH)
    assert all(map(is_on_host, state.model_state.values()))
    assert outcome_of(step.plan(state, BATCH)).traffic.to_host == nbytes(state.opt_state[0][1:])
    plain = partial(fun, model_state=jax.device_put(frozen))
    state = assert_trains_like_plain(step, state, plain, own)
    jax.tree.map(np.testing.assert_array_equal, state.model_state, frozen)


@pytest.mark.slow
def test_a_leaf_that_the_user_put_on_the_host_stays_there():
    mesh = make_mesh(2)
    there = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    params = PARAMS | {"embed": jax.device_put(PARAMS["embed"], there)}
    step = jaxckpt.train_step(loss, ADAMW, mesh=mesh, budget="1GiB")
    state = assert_trains_like_plain(step, step.init(params, batch=BATCH))
    assert is_on_host(state.params["embed"]) and not is_on_host(state.params["stack"])


@pytest.mark.slow
def test_its_state_is_recorded_verified_saved_and_restored(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    step, state = streaming(snapshots=jaxckpt.CheckpointerConfig(), snapshot_every=1)
    assert step.plan(state, BATCH).verify(state, BATCH).gradient_error < 1e-4
    step.plan(state, BATCH).save(tmp_path / "plan.json")
    state, _ = step(state, BATCH)
    recorded = step.snapshots.replay(step.snapshots.latest().id, PARAMS)
    assert error(recorded, jax.grad(loss)(PARAMS, BATCH)) < 1e-4
    step = jaxckpt.train_step(loss, ADAMW, step.config, saved=tmp_path / "plan.json")
    shapes = step.init(jax.eval_shape(make_params), batch=BATCH)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", shapes)
    assert is_on_host(state.params["embed"])
    wanted = plain_training(loss, ADAMW, PARAMS, [BATCH, BATCH])[0]
    assert error(jax.device_get(step(state, BATCH)[0].params), wanted) < 1e-4


@pytest.mark.slow
def test_a_gradient_that_does_not_fit_the_device_is_left_unchecked(monkeypatch):
    step, state = streaming([EarlyUpdate])
    monkeypatch.setattr(Target, "memory_limit", lambda *_: int(1.5 * nbytes(PARAMS)))
    found = step.plan(state, BATCH).verify(state, BATCH)
    assert found.value_error < 1e-5 and found.gradient_error is None
    assert found.unchecked == ("The gradient: as a whole, it does not fit the device.",)


@pytest.mark.slow
def test_replicas_keep_their_moments_on_the_host():
    def trained(kinds):
        with forcing(kinds):
            step = jaxckpt.train_step(loss, ADAMW, budget="1GiB", mesh=make_mesh(2), sync="no_sync")
            return step(step.init(PARAMS, batch=BATCH), BATCH)[0]

    ours, plain = trained([Streaming]), trained([])
    assert is_on_host(ours.opt_state[0].mu["embed"])
    assert error(*jax.device_get((ours.params, plain.params))) < 1e-5
