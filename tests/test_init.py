"""`step.init`: a state that is made, moved or taken over, straight in its place."""

import functools
import gzip
import io
import itertools
import mmap
import random
import types
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt._step.variants.sharding import Sharding
from tests.forced import forcing
from tests.models import normal, weights, wide_loss
from tests.test_parallel import make_mesh

ADAM, X = optax.adam(1e-2), normal(8, 32)


@pytest.fixture
def sharding():
    with forcing([Sharding]):
        yield


def sharded_step(loss=wide_loss, kind=AxisType.Auto, make=jaxckpt.train_step, **fields):
    return make(loss, ADAM, mesh=make_mesh(kind=kind), budget="1GiB", **fields)


@pytest.mark.usefixtures("sharding")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_function_makes_the_same_weights_in_their_place(kind, compilations):
    model = nn.Sequential([nn.Dense(256), nn.tanh, nn.Dense(256), nn.tanh, nn.Dense(32)])
    step = sharded_step(lambda p, x: (model.apply(p, x) ** 2).mean(), kind)
    state = step.init(lambda: model.init(jax.random.key(0), X), batch=X)
    made = compilations[-1].compile().memory_analysis()
    assert made.output_size_in_bytes < 256 * 256 * 4 / 2
    wanted = model.init(jax.random.key(0), X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6), state.params, wanted)
    assert step(state, X)[0].step == 1


@pytest.mark.usefixtures("sharding")
def test_a_function_makes_an_nnx_model():
    def make():
        return nnx.LoRALinear(32, 64, lora_rank=4, rngs=nnx.Rngs(0))

    def loss(model, x):
        return (model(x) ** 2).mean()

    step = sharded_step(loss, make=jaxckpt.nnx.train_step, wrt=nnx.LoRAParam)
    state, metrics = step(step.init(make, batch=X), X)
    np.testing.assert_allclose(metrics["loss"], loss(make(), X), rtol=1e-5)
    assert any(step.model(state).kernel[...].sharding.spec)


@pytest.mark.usefixtures("sharding")
@pytest.mark.parametrize(
    "load",
    [
        lambda w: w,
        jnp.asarray,
        lambda w: np.asarray(jnp.ones(())) * w,
        lambda w: jnp.asarray(w.T).T,
    ],
    ids=range(4),
)
def test_a_function_may_load_with_numpy(load):
    stored = jax.device_get(weights(2))
    state = sharded_step().init(lambda: [load(w) for w in stored], batch=X)
    np.testing.assert_array_equal(state.params, stored)
    assert state.params[0].sharding.spec == P("data")


@pytest.mark.parametrize(
    "load",
    [
        jnp.array,
        jax.device_put,
        lambda w: jnp.ones(()) * w.T[::2],
        lambda w: jnp.array(np.broadcast_to(w[0], w.shape)),
        lambda w: jnp.array(np.asarray(w.data.toreadonly())),
    ],
)
def test_a_function_that_refills_a_buffer_is_told_to_copy_it(load):
    def make(load):
        buffer, layers = np.empty((32, 32), np.float32), []
        for fill in (0, 1, 0):
            buffer[:] = fill
            layers.append(load(buffer))
        return jnp.stack(layers)

    step = jaxckpt.train_step(lambda w, x: w.sum(), optax.sgd(1.0))
    with pytest.raises(jaxckpt.JaxckptError, match=r"buffer\.copy\(\)"):
        step.init(lambda: make(load))
    state = step.init(lambda: make(lambda buffer: load(buffer.copy())))
    np.testing.assert_array_equal(state.params.mean((1, 2)), [0, 1, 0])


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.complex128])
@pytest.mark.parametrize(
    "load",
    [jnp.array, jnp.asarray, jax.device_put, jnp.ones(()).__mul__, jax.jit(jnp.copy), jnp.ravel],
)
def test_a_function_that_refills_a_buffer_of_64_bits_gives_each_of_its_contents(load, dtype):
    def make():
        buffer, layers = np.empty((4, 4), dtype), []
        for fill in (0, 1, 2):
            buffer[:] = fill
            layers.append(load(buffer).real.astype(float).reshape(-1))
        return jnp.stack(layers)

    state = jaxckpt.train_step(lambda w, x: w.sum(), optax.sgd(1.0)).init(make)
    np.testing.assert_array_equal(state.params.mean(1), [0, 1, 2])


def test_a_function_that_ties_loaded_weights_is_called_once():
    stored = jax.device_get(weights(2))
    left = [np.array(w) for w in stored]

    def make():
        w = left.pop()
        return [jnp.asarray(w), jnp.asarray(w).T]

    np.testing.assert_array_equal(sharded_step().init(make).params, [stored[1], stored[1].T])


def mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@pytest.mark.parametrize(
    "opened",
    [
        functools.partial(open, mode="rb"),
        functools.partial(open, mode="r+b"),
        functools.partial(open, mode="rb", buffering=0),
        lambda path: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(path.read_bytes()))),
        mapped,
    ],
)
def test_a_function_that_is_called_again_reads_an_open_file_from_the_same_place(opened, tmp_path):
    stored = np.asarray(weights(2))
    (tmp_path / "weights").write_bytes(stored.tobytes())
    with opened(tmp_path / "weights") as file:

        def make():
            w = np.frombuffer(file.read(stored[0].nbytes), np.float32).reshape(32, 32)
            return [w * np.asarray(jnp.ones(()))]

        np.testing.assert_array_equal(sharded_step().init(make).params, stored[:1])


def test_a_function_that_is_called_again_reads_a_text_file_from_the_same_place(tmp_path):
    (tmp_path / "weights").write_text("0\n1\n2\n")
    step = jaxckpt.train_step(lambda w, x: w.sum(), optax.sgd(1.0))
    with open(tmp_path / "weights") as file:

        def make():
            return float(file.readline()) * np.asarray(jnp.ones(1))

        assert step.init(make).params == 0
        next(file)
        with pytest.raises(jaxckpt.JaxckptError, match="reach a TextIOWrapper"):
            step.init(make)


@pytest.mark.parametrize("batch", [None, np.ones(4, np.float32)])
def test_weights_on_another_device_train_there(batch):
    device, ones = jax.devices()[2], np.ones(4, np.float32)
    step = jaxckpt.train_step(lambda w, x, key: (w * x).sum(), optax.sgd(0.25))
    key = jax.device_put(jax.random.key(0), jax.devices()[0])
    state = step.init(jax.device_put(ones, device), key=key, batch=batch)
    for _ in range(2):
        state, _ = step(state, ones)
    assert step.evaluate(state, ones)["loss"] == 2
    assert all(x.devices() == {device} for x in jax.tree.leaves(state))


@pytest.mark.parametrize(("home", "other", "steps"), [(0, 1, 0), (2, 0, 0), (2, 1, 1)])
def test_a_batch_on_another_device_than_the_weights_is_refused(home, other, steps):
    here, there = (jax.device_put(np.ones(4, np.float32), jax.devices()[x]) for x in (home, other))
    step = jaxckpt.train_step(lambda w, x: (w * x).sum(), optax.sgd(0.25))
    state = step.init(here)
    for _ in range(steps):
        state, _ = step(state, here)
    for call in (step, step.evaluate):
        with pytest.raises(jaxckpt.ConfigError, match=f"the batch is on {there.device}"):
            call(state, there)
    assert step(state, here)[0].params.devices() == here.devices()


@pytest.mark.parametrize("batch", [None, X])
def test_a_state_from_a_mesh_is_restored_onto_one_device(batch, tmp_path):
    step, alone = sharded_step(), jaxckpt.train_step(wide_loss, ADAM)
    state = step(step.init(weights(2), batch=X), X)[0]
    shapes = alone.init(jax.eval_shape(lambda: weights(2)), batch=batch)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", shapes)
    assert all(x.devices() == {jax.devices()[0]} for x in jax.tree.leaves(restored))
    np.testing.assert_allclose(alone(restored, X)[1]["loss"], step(state, X)[1]["loss"], rtol=1e-5)


def test_a_state_on_an_explicit_mesh_is_moved_to_a_step_that_has_none():
    step, alone = sharded_step(kind=AxisType.Explicit), jaxckpt.train_step(wide_loss, ADAM)
    wanted = alone(alone.init(weights(2), batch=X), X)[1]["loss"]
    np.testing.assert_array_equal(alone(step.init(weights(2), batch=X), X)[1]["loss"], wanted)


def test_the_optimizers_state_is_made_by_one_program_on_the_device_of_the_weights():
    """Arrays that are made and dropped on the way would leave gaps in a GPU's memory."""
    are_traced, device = [], jax.devices()[1]

    def init(params):
        are_traced.append(isinstance(params, jax.core.Tracer))
        return jnp.zeros(params.shape), params

    tx = optax.GradientTransformation(init, lambda grads, state, params=None: (grads, state))
    step = jaxckpt.train_step(lambda w, x: (w * x).sum(), tx)
    state = step.init(jax.device_put(jnp.ones(4), device))
    assert all(are_traced)
    assert [x.devices() for x in state.opt_state] == [{device}] * 2
    np.testing.assert_array_equal(step(state, np.ones(4, np.float32))[0].opt_state[1], 1)


@pytest.mark.usefixtures("sharding")
@pytest.mark.parametrize("spec", [P(None, "data"), P()])
def test_a_sharding_that_the_function_asks_for_is_kept(spec):
    asked = NamedSharding(make_mesh(), spec)

    def make():
        return [jax.lax.with_sharding_constraint(jnp.eye(32), asked), jnp.eye(32)]

    state = sharded_step().init(make, batch=X)
    assert [w.sharding.spec for w in state.params] == [spec, P("data")]


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda key: key, "no arguments: missing a required argument: 'key'.*lambda: model.init"),
        (lambda: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (lambda: None, "holds no array"),
    ],
)
def test_a_function_that_cannot_make_them(make, says):
    with pytest.raises(jaxckpt.JaxckptError, match=says):
        jaxckpt.train_step(wide_loss, ADAM).init(make, batch=X)


def test_other_ways_to_give_a_function():
    step, wanted = jaxckpt.train_step(wide_loss, ADAM), 2 * np.eye(32)
    partial = jax.tree_util.Partial(lambda scale: [scale * jnp.eye(32)], jnp.float32(2))
    np.testing.assert_array_equal(step.init(partial).params[0], wanted)
    np.testing.assert_array_equal(jax.jit(lambda: step.init(partial))().params[0], wanted)


@pytest.mark.usefixtures("sharding")
def test_a_function_may_close_over_a_sharded_batch():
    model, step = (
        nn.Dense(32),
        sharded_step(lambda p, x: p["params"]["kernel"].sum(), AxisType.Explicit),
    )
    x = jax.device_put(X, NamedSharding(make_mesh(kind=AxisType.Explicit), P("data")))
    state = step.init(lambda: model.init(jax.random.key(0), x), batch=x)
    wanted = model.init(jax.random.key(0), X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6), state.params, wanted)


@pytest.mark.usefixtures("sharding")
def test_an_optimizer_starts_on_weights_that_are_sharded_by_type():
    mesh, optimizer = make_mesh(kind=AxisType.Explicit), optax.flatten(ADAM)
    step = jaxckpt.train_step(
        lambda w, x: (w[:32] * x[0]).sum(), optimizer, mesh=mesh, budget="1GiB"
    )
    assert step(step.init(normal(33, 32), batch=X), X)[0].step == 1


def test_a_state_from_elsewhere_is_moved_or_explained_and_never_lost():
    step = jaxckpt.train_step(wide_loss, ADAM)
    step.init(weights(2), batch=X)
    sharded = jax.device_put(weights(2), NamedSharding(make_mesh(), P("data")))
    state = jaxckpt.train_step(wide_loss, ADAM, mesh=make_mesh()).init(sharded)
    with pytest.raises(jaxckpt.ConfigError, match="batch is only a shape"):
        step(state, jax.eval_shape(lambda: X))
    np.testing.assert_allclose(step(state, X)[1]["loss"], wide_loss(weights(2), X), rtol=1e-5)
    with pytest.raises(jaxckpt.ConfigError, match="not that of this step's optimizer"):
        step(jaxckpt.train_step(wide_loss, optax.sgd(1.0)).init(weights(2)), X)


PLACES = {
    "one device": lambda w: w,
    "everywhere": lambda w: jax.device_put(w, NamedSharding(make_mesh(), P())),
    "two devices": lambda w: jax.device_put(w, NamedSharding(make_mesh(2), P())),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("copy", [True, False])
def test_the_callers_arrays_stay_valid_unless_they_are_taken(copy, place):
    def loss(params, x, key, model_state):
        return wide_loss([*params, model_state["base"]], x)

    tied, base = map(PLACES[place], weights(2))
    key, step = jax.random.key(0), jaxckpt.train_step(loss, ADAM, mesh=make_mesh())
    state = step.init([tied, tied], key=key, model_state={"base": base, "key": key}, copy=copy)
    _, metrics = step(state, X)
    first, second = weights(2)
    np.testing.assert_allclose(metrics["loss"], wide_loss([first, first, second], X), rtol=1e-5)
    assert [x.is_deleted() for x in (tied, base, key)] == [not copy] * 3


def test_frozen_weights_that_are_taken_over_never_move():
    base = normal(32, 32)
    address = base.unsafe_buffer_pointer()
    step = jaxckpt.train_step(lambda w, x, model_state: wide_loss([w, model_state], x), ADAM)
    state = step.init(normal(32, 32), model_state=base, batch=X, copy=False)
    assert step(state, X)[0].model_state.unsafe_buffer_pointer() == address


def test_a_refusal_takes_nothing():
    params = weights(1)
    with pytest.raises(jaxckpt.BudgetError):
        jaxckpt.train_step(wide_loss, ADAM, budget=1024).init(params, batch=X, copy=False)
    assert not params[0].is_deleted()


@pytest.mark.parametrize("fields", [{"sync": "no_sync"}, {"accumulation": "mixed_precision"}])
def test_other_kinds_of_state_start_from_a_function_too(fields):
    step = jaxckpt.train_step(wide_loss, ADAM, mesh=make_mesh(), **fields)
    made = step.init(lambda: [jnp.eye(32, dtype=jnp.bfloat16)], batch=X)
    given = step.init([np.eye(32, dtype=jnp.bfloat16)])
    jax.tree.map(np.testing.assert_array_equal, step(made, X)[0], step(given, X)[0])


def test_it_cannot_plan_under_jit():
    step = jaxckpt.train_step(wide_loss, ADAM)
    with pytest.raises(jaxckpt.ConfigError, match="Call it directly"):
        jax.eval_shape(lambda params: step.init(params, batch=X), weights(1))


SHARED = np.random.default_rng(0)


@pytest.mark.parametrize("source", ["closure", "attribute", "global", "NumPy's", "Python's"])
def test_a_function_that_needs_values_draws_what_a_plain_call_draws(source):
    def maker():
        own, holder = np.random.default_rng(1), types.SimpleNamespace(rng=np.random.RandomState(2))
        SHARED.bit_generator.state = own.bit_generator.state
        np.random.seed(3)
        random.seed(4)
        draw = {
            "closure": own.normal,
            "attribute": lambda: holder.rng.normal(),
            "global": lambda: SHARED.normal(),
            "NumPy's": lambda: np.random.normal(),
            "Python's": lambda: random.random(),
        }[source]
        return lambda: np.sin(jnp.full(2, draw()) + 1)

    got = jaxckpt.train_step(wide_loss, ADAM).init(maker()).params
    np.testing.assert_array_equal(got, maker()())


@pytest.mark.parametrize(
    "make", [iter, lambda x: iter(list(x)), lambda x: (n for n in x), lambda _: itertools.count()]
)
def test_a_function_is_never_called_again_on_an_iterator_that_it_has_moved(make):
    step, numbers, idle = jaxckpt.train_step(wide_loss, ADAM), make(range(9)), make(range(9))
    assert step.init(lambda: jnp.ones(()) + next(numbers)).params == 1
    assert step.init(lambda: np.abs(jnp.ones(()) * bool(idle))).params == 1
    with pytest.raises(jaxckpt.JaxckptError, match="Make that iterator inside the function"):
        step.init(lambda: np.abs(jnp.ones(()) * next(numbers)))


def test_a_function_that_needs_values_may_load_in_threads():
    def make():
        with ThreadPoolExecutor(2) as pool:
            return [np.asarray(jnp.ones(())) * w for w in pool.map(np.eye, [32, 32])]

    np.testing.assert_array_equal(sharded_step().init(make).params, [np.eye(32)] * 2)


def test_a_function_keeps_its_writes_to_a_ref():
    def make():
        count = jax.new_ref(jnp.zeros(32))

        def layer():
            count[...] += 1
            return count[...]

        return [layer(), layer()]

    params = jaxckpt.train_step(wide_loss, ADAM).init(make).params
    assert [float(x[0]) for x in params] == [1, 2]
