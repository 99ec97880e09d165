"""Losses at the edge of what the planner assumes. Each gives plain JAX's results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxckpt
from benchmarks.measure import compile_gradient, error, work
from jaxckpt._levers.early_gradient import with_known_results
from jaxckpt._levers.segment import Segment
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from tests.models import (
    EVERYTHING,
    deep,
    deep_loss,
    gradient,
    in_slices,
    is_sliced,
    normal,
    recipe_of,
)

pytestmark = pytest.mark.compiler_bugs
W, X = normal(8, 256) * 0.3, normal(1024, 8, seed=1)


def assert_same(got, expected):
    """Also in where they are infinite or NaN."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        scale = np.abs(np.nan_to_num(b, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4 * scale)


def least(loss, *args, sliced=True):
    """The plan for "min", which has been compared with plain JAX."""
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert is_sliced(plan) if sliced else recipe_of(plan)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert_same(ours(*args), compile_gradient(loss, *args)(*args))
    return plan


def in_one_checkpoint(fun, **fields):
    """`fun` in one segment, which saves every value."""

    def run(*args):
        program = trace(fun, args, {}, EVERYTHING, "test")
        made = tuple(value for node in program.graph.nodes for value in node.outputs)
        segment = dataclasses.replace(Segment(0, len(program.graph.nodes), made), **fields)
        return run_traced(program, (segment,), args)

    return run


@pytest.mark.parametrize("cut", [lambda s: s[:256], lambda s: s.reshape(2, 256, 512)])
def test_one_array_on_both_sides_of_a_matmul(cut):
    def loss(w, x):
        z = jnp.tanh(x @ w)
        return jax.nn.logsumexp(cut(jnp.einsum("id,jd->ij", z, z)), -1).mean()

    args = W[:, :8], X[:512]
    least(loss, *args)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), memory=EVERYTHING)
    state, metrics = step(step.init(args[0]), args[1])
    assert_same((metrics["loss"], args[0] - state.params), gradient(loss, *args)(*args))


SHIFTS = {
    "set": lambda h, at: h.at[:, 2:].set(h[:, :4]),
    "add": lambda h, at: h.at[:, 2:].add(h[:, :4]),
    "dynamic": lambda h, at: jax.lax.dynamic_update_slice_in_dim(
        h, jax.lax.dynamic_slice_in_dim(h, at, 4, 1), 2 * at, 1
    ),
    "in the gradient": lambda h, at: (
        h + jnp.pad(jax.lax.dynamic_slice_in_dim(h, 2 * at, 4, 1), ((0, 0), (0, 2), (0, 0)))
    ),
}


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("shift", SHIFTS)
def test_an_array_that_is_shifted_onto_itself_is_not_overwritten_midway(shift, size):
    def loss(h, at):
        return jnp.sin(SHIFTS[shift](h, at) @ W[:6]).mean()

    args = normal(5, 6, 6), jnp.int32(1)
    got = gradient(in_slices(loss, size), *args)(*args)
    assert_same(got, jax.value_and_grad(loss)(*args))


@pytest.mark.parametrize(
    ("generator", "partitionable", "x64"),
    [("rbg", True, False), ("threefry2x32", False, False), ("threefry2x32", True, True)],
)
def test_a_key_that_a_scan_carries_draws_the_same_numbers(generator, partitionable, x64):
    def loss(w, x, key):
        def layer(carry, _):
            return (jnp.tanh(carry[0]), jax.random.split(carry[1])[0]), None

        (h, key), _ = jax.lax.scan(layer, (x @ w, key), length=3)
        return jnp.mean(jnp.tanh(h * jax.random.bernoulli(key, 0.5, h.shape[1:])) ** 2)

    with jax.threefry_partitionable(partitionable), jax.enable_x64(x64):
        least(loss, W, X, jax.random.key(0, impl=generator))


@pytest.mark.slow
def test_a_typed_key_is_split_in_each_layer():
    def loss(w, x, key):
        for _ in range(2):
            key, own = jax.random.split(key)
            h = jnp.tanh(x @ w)
            x = (h * jax.random.bernoulli(own, 0.9, h.shape)) @ w.T
            x = x - x.mean(0)
        return jnp.mean(x**2)

    least(loss, W, X[:512], jax.random.key(0))


def sum_of_exponentials(w, x):
    return jnp.sum(jnp.exp(x @ w))


NEAR_OVERFLOW = jnp.zeros((8, 256)).at[0, 0].set(1), X.at[3, 0].set(86)


@pytest.mark.parametrize("shrink", [jnp.log, lambda total: total * 1e-20 + X[0, 0] * 0])
def test_a_sum_whose_cotangent_is_tiny_does_not_overflow(shrink):
    least(lambda w, x: shrink(sum_of_exponentials(w, x)), *NEAR_OVERFLOW)


def test_remat_assumes_nothing_of_the_cotangent_that_it_will_get():
    memory = jaxckpt.MemoryOptimizationConfig(max_memory_usage="min")
    ours, plain = (
        gradient(lambda w, x, f=f: jnp.log(f(w, x)), *NEAR_OVERFLOW)
        for f in (jaxckpt.remat(sum_of_exponentials, memory=memory), sum_of_exponentials)
    )
    assert ours.memory_analysis().temp_size_in_bytes < W.shape[1] * len(X)
    assert_same(ours(*NEAR_OVERFLOW), plain(*NEAR_OVERFLOW))


@pytest.mark.parametrize(
    "finish",
    [
        lambda terms, w, mask: terms.mean(),
        lambda terms, w, mask: (terms * mask).sum() / mask.sum(),
        lambda terms, w, mask: 0.9 * terms.mean() + 1e-4 * jnp.sqrt((w**2).sum()),
    ],
)
def test_a_mean_loss_still_takes_each_slices_gradient_at_once(finish):
    def loss(w, x, mask):
        return finish(jax.nn.logsumexp(x @ w, -1), w, mask)

    args = W, X, (X[:, 0] > 0).astype(float)
    plan = jaxckpt.plan(loss, *args, budget="256KiB")
    assert is_sliced(plan)
    assert work(plan.fn, *args) == work(loss, *args)
    assert_same(gradient(plan.fn, *args)(*args), gradient(loss, *args)(*args))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("scale", [lambda total, n: total / n, lambda total, n: total * (1 / n)])
def test_a_sum_over_zero_is_infinite(scale, wrap):
    loss = wrap(lambda w, x, n: scale(jnp.sum(jnp.tanh(x @ w)), n))
    args = W, X, jnp.float32(0)
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert is_sliced(plan)
    expected = loss(*args)
    assert jnp.isinf(expected)
    assert gradient(plan.fn, *args)(*args)[0] == jax.jit(plan.fn)(*args) == expected


def to_float8(x):
    return x.astype(jnp.float8_e4m3fn).astype(x.dtype)


def dense_that_rounds(rounded):
    dense = jax.custom_vjp(lambda x, w: x @ w)
    dense.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda kept, g: (g @ kept[1].T, rounded(kept[0].T @ g))
    )
    return dense


@jax.custom_jvp
def dense_with_a_rounded_tangent(x, w):
    return x @ w


dense_with_a_rounded_tangent.defjvp(
    lambda xs, ts: (xs[0] @ xs[1], ts[0] @ xs[1] + xs[0] @ to_float8(ts[1]))
)


@pytest.mark.parametrize(
    "dense",
    [
        dense_that_rounds(to_float8),
        dense_that_rounds(lambda g: (g / 256).astype(jnp.float16).astype(g.dtype) * 256),
        dense_with_a_rounded_tangent,
        jax.checkpoint(lambda x, w: x @ to_float8(w)),
        lambda x, w: jax.checkpoint(lambda x, w: x @ w.astype(x.dtype))(
            x, w.astype(jnp.float8_e4m3fn)
        ),
    ],
)
def test_a_weights_gradient_is_rounded_once(dense):
    def loss(w, x):
        return 8 * jnp.mean(jnp.tanh(dense(x, w)) ** 2)

    plan = jaxckpt.plan(loss, W, X, budget="min")
    ours, plain = (gradient(f, W, X)(W, X)[1] for f in (plan.fn, loss))
    assert (ours != plain).mean() < 0.02  # A sum in another order may round the other way.


def test_a_saved_value_of_8_bits_is_not_changed():
    def loss(w, x):
        narrow = x.astype(jnp.float8_e4m3fn)  # Its largest and smallest numbers are not IEEE's.
        return jnp.dot(narrow, w.astype(narrow.dtype), preferred_element_type=float).sum() / 4

    args = jnp.ones((2, 1)), jnp.array([[448.0, 2**-8]])
    assert_same(gradient(in_one_checkpoint(loss), *args)(*args), gradient(loss, *args)(*args))


def test_a_branch_may_return_its_operand():
    def loss(w, x, flag):
        h = jax.lax.cond(flag, jnp.tanh, lambda h: h, jnp.tanh(x @ w))
        return (jnp.tanh(h @ w) ** 2).mean()

    least(loss, normal(64, 64) / 8, normal(4096, 64), jnp.array(True))


def test_both_branches_may_return_their_operand():
    def loss(w, x, flag):
        return jnp.tanh(jax.lax.cond(flag, lambda h: h, lambda h: h, x @ w)).mean()

    least(loss, W, X, jnp.array(True))


def spectral_loss(w, x):
    for scale in w:
        spectrum = jnp.fft.rfft(x)
        x = jnp.tanh(jnp.fft.irfft(spectrum * spectrum * scale) + x)
    return (x**2).mean()


def test_complex_values_are_saved_and_recomputed():
    args = jax.lax.complex(normal(6, 33), normal(6, 33, seed=1)) / 64, normal(256, 64)
    expected = jax.value_and_grad(spectral_loss)(*args)
    least(spectral_loss, *args, sliced=False)
    assert_same(gradient(in_one_checkpoint(spectral_loss), *args)(*args), expected)
    step = jaxckpt.train_step(spectral_loss, optax.sgd(1.0), memory=EVERYTHING, conjugate=True)
    assert_same(step(step.init(args[0]), args[1])[1]["loss"], expected[0])


def test_what_gets_no_gradient_is_not_given_zeros():
    """The derivative of a norm at 0 is infinite, and times zero it would be NaN."""

    def loss(w, x):
        norms = jnp.linalg.norm(x, axis=1, keepdims=True)
        return jnp.tanh(x @ w + jax.lax.stop_gradient(norms)).mean()

    def gradient_in_x(fun):
        return jax.jit(jax.grad(fun, 1))(W, X[:8].at[0].set(0))

    graph = trace(loss, (W, X[:8]), {}, EVERYTHING, "test").graph
    start = 1 + next(at for at, node in enumerate(graph.nodes) if node.name == "sqrt")
    expected = gradient_in_x(loss)
    assert np.isfinite(expected).all()
    assert_same(gradient_in_x(in_one_checkpoint(loss, start=start, ordered=True)), expected)
    assert_same(gradient_in_x(in_slices(loss, 2, early=True, start=start)), expected)


def test_remat_leaves_alone_a_rule_that_closes_over_a_value():
    def loss(w, x):
        h = jnp.tanh(x @ w)
        slope = jax.lax.stop_gradient(h.mean())
        scaled = jax.custom_jvp(lambda y: y)
        scaled.defjvp(lambda ys, ts: (ys[0], ts[0] * slope))
        return jnp.sin(scaled(h)).mean()

    assert_same(jax.grad(jaxckpt.remat(loss, "checkpointing"))(W, X), jax.grad(loss)(W, X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_plan_under_vmap_says_that_its_budget_leaves_the_batch_out(wrap):
    def one_gradient(x):
        return jax.grad(jaxckpt.plan(sum_of_exponentials, W, x, budget="1MiB").fn)(W, x)

    with pytest.warns(UserWarning, match=r"under jax.vmap.*does not count the batch"):
        grads = jax.vmap(wrap(one_gradient))(jnp.stack([X, -X]))
    assert_same(grads[1], jax.grad(sum_of_exponentials)(W, -X))


def checked_loss(params, x):
    checkify.check(x.max() < 100, "an input is too large")
    return deep_loss(params, x)


def test_a_loss_with_checks_is_planned_and_still_checks():
    loss, params, x = deep(depth=4)
    plan = jaxckpt.plan(checked_loss, params, x, budget="min")
    assert plan.peak_bytes < plan.baseline_bytes / 2
    ours = jax.jit(checkify.checkify(jax.grad(plan.fn)))
    failure, grads = ours(params, x)
    assert failure.get() is None
    assert error(grads, jax.grad(loss)(params, x)) < 1e-4
    assert "too large" in ours(params, 100 * x)[0].get()
    assert plan.verify(params, x).unchecked == ()


@pytest.mark.parametrize("devices", [None, 2])
def test_a_step_raises_a_failed_check_and_keeps_the_state(devices):
    loss, params, x = deep(depth=2)
    mesh = devices and jax.make_mesh((devices,), ("data",))
    step = jaxckpt.train_step(checked_loss, optax.sgd(1.0), microbatches=2, mesh=mesh)
    state = step.init(params)
    with pytest.raises(checkify.JaxRuntimeError, match="too large"):
        step(state, x.at[-1].set(100))
    assert step.plan(state, x).verify(state, x).gradient_error < 1e-4
    state, metrics = step(state, x)
    assert set(metrics) == {"loss", "grad_norm", "skipped"}
    moved = jax.tree.map(np.subtract, params, jax.device_get(state.params))
    assert error(moved, jax.grad(loss)(params, x)) < 1e-4


@pytest.mark.parametrize("function", [jax.lax.rsqrt, jnp.sqrt, jnp.log])
def test_a_recomputed_normalization_of_many_rows(function):
    """With no guard, jaxlib 0.12's CPU compiler gets the first one's gradient wrong by half."""

    def loss(x, weights):
        centered = x - x.mean(-1, keepdims=True)
        return (weights * centered * function((centered**2).mean(-1, keepdims=True))).sum()

    args = normal(4096, 32), normal(4096, 32, seed=1)
    program = trace(loss, args, {}, jaxckpt.MemoryOptimizationConfig(), "test")
    recipe = (Segment(0, len(program.graph.nodes)),)
    ours = jax.jit(jax.grad(lambda *arrays: run_traced(program, recipe, arrays)))
    with jax.disable_jit():
        expected = jax.grad(loss)(*args)
    assert error(ours(*args), expected) < 1e-4
    step = jaxckpt.train_step(loss, optax.sgd(1.0), checkpointing="disabled")
    assert error(args[0] - step(step.init(args[0]), args[1])[0].params, expected) < 1e-4


@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_an_extreme_finds_the_element_that_it_came_from(extreme):
    """With no guard, the compiler rounds the elements in two ways, and the gradient is NaN."""

    def loss(w, x):
        scores = jax.nn.log_softmax(x @ w * np.linspace(1, 3, 64, dtype=np.float32))
        return jnp.sin(extreme(scores, -1)).sum() + jnp.sin(scores).sum()

    args = normal(4, 64), normal(24, 4, 4, seed=1)
    assert_same(gradient(in_slices(loss, 2), *args)(*args), jax.value_and_grad(loss)(*args))


def test_a_softmax_of_rows_that_are_masked_and_then_scaled_stays_finite():
    """With no guard, the compiler rounds them for the maximum alone, at some shapes."""

    def loss(w, x):
        scores = (x @ w + jnp.where(x[:, :1] > 0, 0, -1e30)) * 0.3
        return jnp.sin(9 * jax.nn.softmax(scores)).sum()

    args = normal(4, 100), normal(8, 4, seed=1)
    with jax.disable_jit():
        expected = jax.value_and_grad(loss)(*args)
    assert_same(gradient(in_slices(loss, 2), *args)(*args), expected)


def test_a_weights_gradient_is_clipped_once_within_the_rule_of_a_custom_jvp():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-1e-4, 1e-4),))
    wrapped = jax.custom_jvp(lambda w: w)
    wrapped.defjvp(lambda ws, changes: jax.jvp(clipped, ws, changes))

    def loss(w, x):
        return jnp.sin(jax.checkpoint(lambda w, x: jnp.tanh(x @ wrapped(w)))(w, x)).mean()

    plan = jaxckpt.plan(loss, W, X, budget="min")
    assert_same(jax.grad(plan.fn)(W, X), jax.grad(loss)(W, X))


def test_sharded_keys_may_leave_a_loop():
    def loss(w, x, keys):
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 1)
        return jnp.tanh(x @ w).mean(), keys

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        x, keys = jax.device_put((X, jax.random.split(jax.random.key(0), len(X))), jax.P("data"))
        ours = jax.jit(in_slices(loss, 256))(W, x, keys)
        assert (ours[1] == loss(W, x, keys)[1]).all()


def test_a_second_derivative_in_passes_follows_a_custom_rule_as_plain_jax_does():
    """Plain JAX differentiates the rule's forward function, whatever the rule says."""
    halved = jax.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def total(args):
        return [jnp.sum(halved(args[0] ** 2))]

    def taken_early(args):
        return with_known_results(total, args, total(jax.lax.stop_gradient(args)), has_rules=True)

    def second(fun):
        return jax.grad(jax.grad(lambda x: jnp.sin(fun([x])[0])))(jnp.array(0.7))

    np.testing.assert_allclose(second(taken_early), second(total), rtol=1e-5)
