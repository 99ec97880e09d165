import functools
import inspect
import math

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxckpt
from benchmarks.measure import temporaries, work
from benchmarks.workloads import gpt
from jaxckpt import MemoryOptimizationConfig
from tests.models import (
    EVERYTHING,
    assert_same_gradient,
    deep,
    deep_loss,
    gradient,
    layer,
    normal,
    weights,
)

checkpointing = functools.partial(jaxckpt.remat, strategy="checkpointing")


def memory_of(fun, *args):
    return temporaries(gradient(fun, *args))


@pytest.mark.parametrize(
    ("strategy", "dot", "sin"),
    [
        ("disabled", True, True),
        ("standard", True, True),
        ("average", True, True),
        ("mixed-precision", True, True),
        ("balanced", True, False),
        ("checkpointing", False, False),
    ],
)
def test_each_policy_saves_what_its_strategy_says(strategy, dot, sin):
    policy = jaxckpt.policy(strategy)
    assert (policy(jax.lax.dot_general_p), policy(jax.lax.sin_p)) == (dot, sin)


def test_a_deep_network_wrapped_once_needs_less_memory():
    loss, *args = deep(depth=16)
    assert memory_of(checkpointing(loss), *args) < 0.4 * memory_of(loss, *args)
    assert work(checkpointing(loss), *args) <= 4 / 3 * work(loss, *args)
    assert_same_gradient(checkpointing(loss), loss, *args)


@pytest.mark.parametrize("scanned", [False, True])
def test_balanced_saves_memory_and_repeats_no_matmul(scanned):
    loss, *args = gpt(abstract=True, layers=4, scanned=scanned)
    balanced = jaxckpt.remat(loss)
    assert memory_of(balanced, *args) < 0.7 * memory_of(loss, *args)
    assert work(balanced, *args) == work(loss, *args)


def test_balanced_leaves_values_under_the_memory_threshold():
    loss, *args = deep()  # Its values take 64 KiB each.

    def recomputes(threshold):
        memory = MemoryOptimizationConfig(checkpoint_memory_threshold=threshold)
        return "prevent_cse" in str(jax.make_jaxpr(jaxckpt.remat(loss, memory=memory))(*args))

    assert recomputes("63KiB")
    assert not recomputes("64KiB")


def test_the_memory_threshold_counts_every_trip_of_a_loop():
    def loss(w, x):  # 16 KiB a trip, and 4 MiB in all.
        return jax.lax.scan(lambda x, _: (jnp.tanh(layer(x, w)), None), x, length=256)[0].sum()

    args = weights(1)[0], normal(128, 32)
    assert memory_of(jaxckpt.remat(loss), *args) < 0.5 * memory_of(loss, *args)


def test_an_infinite_compute_threshold_repeats_matmuls():
    loss, *args = deep()
    memory = MemoryOptimizationConfig(
        checkpoint_memory_threshold=0, checkpoint_compute_threshold=math.inf
    )
    assert work(jaxckpt.remat(loss, memory=EVERYTHING), *args) == work(loss, *args)
    assert work(jaxckpt.remat(loss, memory=memory), *args) > 1.2 * work(loss, *args)


def test_a_budget_outranks_the_thresholds():
    loss, *args = deep(depth=16)
    tight, roomy = (MemoryOptimizationConfig(budget) for budget in ("min", "1GiB"))
    assert memory_of(jaxckpt.remat(loss, memory=tight), *args) < 0.4 * memory_of(loss, *args)
    assert work(checkpointing(loss, memory=roomy), *args) == work(loss, *args)


def test_nothing_is_recomputed_when_that_is_turned_off():
    off = MemoryOptimizationConfig(enable_gradient_checkpointing=False)
    assert jaxckpt.remat(deep_loss, "disabled") is deep_loss
    assert checkpointing(deep_loss, memory=off) is deep_loss


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, p, x: f(p, x),
        lambda f, p, x: jax.grad(f, argnums=(0, 1))(p, x),
        lambda f, p, x: jax.jit(lambda p: jax.jvp(lambda p: f(p, x), (p,), (p,)))(p),
        lambda f, p, x: jax.jit(jax.vmap(jax.grad(f), (None, 0)))(p, x.reshape(4, -1, 32)),
        lambda f, p, x: jax.jit(jax.grad(lambda p: jax.grad(f, 1)(p, x).sum()))(p),
        lambda f, p, x: jax.pmap(jax.grad(f), in_axes=(None, 0))(p, x.reshape(4, -1, 32)),
        lambda f, p, x: jax.jit(
            jax.grad(lambda p: jax.lax.map(lambda x: f(p, x), x.reshape(4, -1, 32)).sum())
        )(p),
        lambda f, p, x: jax.jit(
            jax.shard_map(
                jax.grad(lambda p, x: jax.lax.pmean(f(p, x), "data")),
                mesh=jax.sharding.Mesh(jax.devices(), "data"),
                in_specs=(P(), P("data")),
                out_specs=P(),
            )
        )(p, x),
    ],
    ids=["call", "grad", "jvp", "vmap", "second order", "pmap", "scan", "shard_map"],
)
def test_it_works_under_transformations(transform):
    loss, *args = deep(depth=4, rows=16)
    ours, plain = transform(checkpointing(loss), *args), transform(loss, *args)
    chex.assert_trees_all_close(ours, plain, rtol=1e-4, atol=1e-5)


def test_it_may_close_over_tracers():
    loss, *args = deep(depth=4, rows=16)
    assert_same_gradient(lambda p, x: checkpointing(lambda: loss(p, x))(), loss, *args)


def test_it_sees_a_closed_over_value_change():
    scale = [1.0]
    fun = checkpointing(lambda x: jnp.sin(x * scale[0]))
    assert jax.grad(fun)(0.0) == 1
    scale[0] = 3.0
    assert jax.grad(fun)(0.0) == 3


@pytest.mark.parametrize("train", [True, False])
def test_a_flag_stays_static_by_position_or_keyword(train):
    def loss(params, x, train=False):
        return deep_loss(params, 2 * x if train else x)

    _, params, x = deep(depth=2, rows=4)
    expected, wrapped = jax.grad(loss)(params, x, train), jax.grad(checkpointing(loss))
    chex.assert_trees_all_close(wrapped(params, x, train), expected, rtol=1e-5)
    chex.assert_trees_all_close(wrapped(params, x, train=train), expected, rtol=1e-5)


def test_functions_and_strings_pass_in_and_out():
    @checkpointing
    def apply(model, x):
        """Applies."""
        return {"y": model["activation"](model["w"] * x), "name": model["name"], "n": 3}

    def model(w):
        return {"w": w, "activation": jnp.sin, "name": "tiny"}

    assert apply(model(jnp.zeros(())), 2.0) == {"y": 0, "name": "tiny", "n": 3}
    assert jax.grad(lambda w: apply(model(w), 2.0)["y"])(0.0) == 2
    assert (apply.__doc__, *inspect.signature(apply).parameters) == ("Applies.", "model", "x")


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_change_to_an_nnx_module_is_never_lost(closed_over):
    norm = nnx.BatchNorm(32, rngs=nnx.Rngs(0))
    with pytest.raises(jaxckpt.JaxckptError, match=r"jaxckpt\.nnx"):
        jaxckpt.remat(lambda module, x: (norm if closed_over else module)(x))(norm, normal(4, 32))


def test_an_nnx_module_that_changes_nothing_is_a_pytree_like_any_other():
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))

    def loss(model, x):
        return jnp.tanh(model(x)).sum()

    assert_same_gradient(checkpointing(loss), loss, model, normal(4, 32))


def test_a_strategy_in_place_of_the_function_is_explained():
    with pytest.raises(jaxckpt.ConfigError, match=r"functools\.partial"):
        jaxckpt.remat("balanced")
