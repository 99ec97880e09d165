"""What a loss may contain: loops, branches, effects, custom derivatives and the like."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import jaxckpt
from benchmarks.measure import temporaries, work
from tests.models import (
    assert_same_gradient,
    check_plan,
    deep,
    deep_loss,
    gradient,
    layer,
    normal,
    weights,
)


def rnn(length, **options):
    def loss(w, xs):
        def cell(carry, x):
            h, count = carry
            h = jnp.tanh(h @ w + x[:, None])
            return (h, count + 1), h[:, 0].sum() * count

        (h, _), ys = jax.lax.scan(cell, (jnp.ones((64, 32)), 0), xs, **options)
        return (w.sum() + h.sum() + (ys * jnp.cos(jnp.arange(length))).sum()) / (length + 1)

    return loss, 0.7 * weights(1)[0], normal(length, 64)


@pytest.mark.parametrize(
    ("length", "options"), [(1024, {}), (1021, {}), (1021, {"reverse": True}), (301, {"unroll": 4})]
)
@pytest.mark.slow
def test_a_long_scan_needs_far_less_memory(length, options):
    loss, *args = rnn(length, **options)
    assert check_plan(loss, *args) < 0.15
    ours = jaxckpt.remat(loss, "checkpointing")
    assert temporaries(gradient(ours, *args)) < 0.15 * temporaries(gradient(loss, *args))
    assert_same_gradient(ours, loss, *args)


@pytest.mark.parametrize("length", [0, 1, 2])
def test_a_short_scan_keeps_its_gradient(length):
    loss, *args = rnn(length)
    assert check_plan(loss, *args) <= 1
    assert_same_gradient(jaxckpt.remat(loss, "checkpointing"), loss, *args)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.slow
def test_a_scans_trips_are_split_between_recipes(reverse):
    loss, *args = rnn(500, reverse=reverse)
    budget = jaxckpt.plan(loss, *args).baseline_bytes // 3
    assert check_plan(loss, *args, budget=budget) < 0.34
    plan = jaxckpt.plan(loss, *args, budget=budget)
    assert " + " in str(plan)
    assert work(plan.fn, *args) < 1.3 * work(loss, *args)


def test_nested_scans_are_planned_inside():
    def loss(ws, x):
        def step(x, _):
            return jnp.tanh(jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0] / 4), None

        return jax.lax.scan(step, x, length=37)[0].sum()

    assert check_plan(loss, jnp.stack(weights(5)) / 2, normal(64, 32), tolerance=1e-3) < 0.05


def in_shard_map(mesh):
    def local(params, x):
        return jax.lax.pmean(deep_loss(params, x - jax.lax.pmean(x.mean(), "data")), "data")

    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda p, x: jax.lax.cond(x[0, 0] > 0, f, lambda p, x: f(p[:2], -x), p, x),
        lambda f: jax.jit(f, out_shardings=normal(1).sharding),
    ],
    ids=["jit", "checkpoint", "cond", "jit with shardings"],
)
@pytest.mark.slow
def test_a_model_is_planned_inside_a_call(wrap):
    loss, *args = deep()
    assert check_plan(wrap(loss), *args) < 0.55


@pytest.mark.parametrize("axis", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.slow
def test_a_model_is_planned_inside_shard_map(axis):
    _, params, x = deep(rows=2048)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",), (axis,))):
        assert check_plan(in_shard_map(mesh), params, jax.device_put(x, P("data"))) < 0.55


def test_the_users_checkpoints_keep_recomputing():
    def loss(params, x):
        for w in params:
            x = jax.checkpoint(layer)(x, w)
        return x.sum()

    _, *args = deep(depth=16)
    ours = jaxckpt.remat(
        loss, memory=jaxckpt.MemoryOptimizationConfig(checkpoint_memory_threshold=0)
    )
    assert work(ours, *args) == work(loss, *args)
    assert temporaries(gradient(ours, *args)) <= temporaries(gradient(loss, *args))
    assert check_plan(loss, *args) < 0.8


def with_each_layer(extra):
    def loss(params, x):
        for at, w in enumerate(params):
            x = extra(layer(layer(x, w), w), at)
        return (x**2).mean()

    return loss


@jax.custom_vjp
def flip(x):
    return x


flip.defvjp(lambda x: (x, x), lambda x, g: (-g * jnp.cos(x),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(4 * x) / 4


rounded.defjvp(lambda x, t: (rounded(x[0]), 0.5 * t[0]))


def counted(x, _):
    limit = jax.lax.stop_gradient(x).max()
    return x / jax.lax.while_loop(lambda n: n < limit, lambda n: n * 2, 1.0)


@pytest.mark.parametrize(
    "extra",
    [
        lambda x, _: flip(x),
        lambda x, _: x + 1e-6 * rounded(1e5 * jnp.tanh(x)),
        lambda x, at: x * jax.random.bernoulli(jax.random.key(at), 0.5, x.shape),
        lambda x, at: x * jax.random.bernoulli(jax.random.key(at, impl="rbg"), 0.5, x.shape),
        lambda x, _: x * jnp.take_along_axis(jnp.tanh(x), x.argmax(1, keepdims=True), 1),
        lambda x, _: x * np.linspace(0, 1, 32, dtype=np.float32),
        lambda x, _: jnp.fft.fft(x).real / 8,
        counted,
    ],
    ids=["custom_vjp", "custom_jvp", "mask", "rbg", "integers", "constant", "complex", "while"],
)
@pytest.mark.slow
def test_the_gradient_is_the_plain_one(extra):
    assert check_plan(with_each_layer(extra), weights(4), normal(512, 32), tolerance=1e-3) < 0.7


def test_bfloat16_differs_by_rounding_only():
    loss, *args = deep(depth=4)
    args = jax.tree.map(lambda x: x.astype(jnp.bfloat16), args)
    assert check_plan(loss, *args, tolerance=0.05) < 0.7


@pytest.mark.slow
def test_a_key_may_be_an_argument():
    def loss(params, x, key):
        noise = jax.random.split(key, len(params))
        return with_each_layer(lambda x, at: x * jax.random.uniform(noise[at], x.shape))(params, x)

    assert check_plan(loss, weights(4), normal(512, 32), jax.random.key(0)) < 0.7


def debug_callback(record, x):
    jax.debug.callback(record, x[0, 0])
    return x


def ordered_io(record, x):
    io_callback(record, None, jax.lax.stop_gradient(x[0, 0]), ordered=True)
    return x


def in_a_forward_rule(record, x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (debug_callback(record, x), None), lambda _, g: (g,))
    return identity(x)


def in_a_scan(record, x):
    return jax.lax.scan(lambda x, _: (debug_callback(record, jnp.sin(x)), None), x, length=9)[0]


@pytest.mark.parametrize("effect", [debug_callback, ordered_io, in_a_forward_rule, in_a_scan])
def test_effects_run_as_often_as_in_the_plain_program(effect):
    seen = []
    loss = with_each_layer(lambda x, at: effect(lambda _: seen.append(at), x))
    args = weights(2), normal(512, 32)

    def effects(fun):
        seen.clear()
        jax.block_until_ready(gradient(fun, *args)(*args))
        jax.effects_barrier()
        return sorted(seen)

    plan = jaxckpt.plan(loss, *args, budget="min")
    assert plan.overhead > 0
    assert effects(plan.fn) == effects(jaxckpt.remat(loss, "checkpointing")) == effects(loss) != []


def test_a_reference_is_updated_once():
    total = jax.new_ref(0.0)

    def count(x, _):
        total[...] += 1
        return x

    args = weights(4), normal(64, 32)
    jax.jit(jax.grad(jaxckpt.remat(with_each_layer(count), "checkpointing")))(*args)
    assert total[...] == 4


def test_a_stateful_random_number_is_drawn_once():
    def loss(x):  # Linear, so its value is its gradient times x, if both saw one draw.
        return (x * jax.lax.rng_uniform(1.0, 2.0, x.shape)).sum()

    value, grad = jax.jit(jax.value_and_grad(jaxckpt.remat(loss, "checkpointing")))(jnp.ones(8))
    np.testing.assert_allclose(value, grad.sum(), rtol=1e-6)


@pytest.mark.parametrize("loss", [lambda x: x, lambda x: 1.0, lambda x: jnp.zeros(())])
def test_a_program_with_nothing_in_it_has_a_plan(loss):
    assert jaxckpt.plan(loss, jnp.ones(()), budget="min").overhead == 0
    assert jax.grad(jaxckpt.remat(loss, "checkpointing"))(1.0) == jax.grad(loss)(1.0)
