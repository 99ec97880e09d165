"""Axes with a halo or a carried state: each rule's windows against the whole, and whole plans."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxckpt
from benchmarks import programs
from benchmarks.measure import compile_gradient, error, temporaries, work
from jaxckpt._axes.halos.halo_axes import halo_axes_of, halo_path, halos_within
from jaxckpt._axes.halos.trip_rows import BACKWARD, FORWARD, OVERLAPPING
from jaxckpt._graph.primitives import PRIMITIVES
from jaxckpt._levers import Strips
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from tests.models import assert_same_gradient, check_plan, mostly_slow, normal

X, W = normal(2, 47, 3), normal(3, 3, 3, seed=1) / 3
MEMORY = jaxckpt.MemoryOptimizationConfig()


def convolve(x, w, stride=1, padding="SAME", **options):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, w, [stride], padding, dimension_numbers=layout, **options)


def pool(start, combine):
    return lambda x, w: lax.reduce_window(x, start, combine, (1, 3, 1), (1, 2, 1), "SAME")


def recur(x, w, reverse=False):
    def step(state, row):
        state = jnp.tanh(state @ w[0] + row)
        return state, state

    last, states = lax.scan(step, jnp.ones((2, 3)) * w[1, 0], x.swapaxes(0, 1), reverse=reverse)
    return states.swapaxes(0, 1), last


BOTH_WAYS = OVERLAPPING, FORWARD
# For each primitive with a halo rule: a function that applies it along axis 1, and its orders.
CASES = {
    "conv_general_dilated": (lambda x, w: convolve(x, w, 2, [(3, 0)], lhs_dilation=[3]), BOTH_WAYS),
    "reduce_window_sum": (pool(0.0, lax.add), BOTH_WAYS),
    "reduce_window_max": (pool(-np.inf, lax.max), BOTH_WAYS),
    "reduce_window_min": (pool(np.inf, lax.min), BOTH_WAYS),
    "pad": (lambda x, w: lax.pad(x, w[0, 0, 0], [(0, 0, 0), (2, -1, 1), (0, 0, 0)]), BOTH_WAYS),
    "slice": (lambda x, w: x[:, 3:-1:2], BOTH_WAYS),
    "concatenate": (lambda x, w: convolve(jnp.concatenate([w[:2], x], 1), w), BOTH_WAYS),
    "gather": (lambda x, w: jax.image.resize(x, (2, 94, 3), "nearest"), BOTH_WAYS),
    "dot_general": (lambda x, w: jax.image.resize(x, (2, 141, 3), "cubic"), BOTH_WAYS),
    "scatter": (lambda x, w: x.at[:, 0].set(w[0, 0]), BOTH_WAYS),
    "scatter-add": (lambda x, w: x.at[:, 1:-1].add(x[:, 2:]), BOTH_WAYS),
    "scatter-sub": (lambda x, w: x.at[:, 2:].subtract(x[:, 1:-1]), BOTH_WAYS),
    "cumsum": (lambda x, w: jnp.cumsum(x, 1), [FORWARD]),
    "cumprod": (lambda x, w: lax.cumprod(1 + x / 9, 1, reverse=True), [BACKWARD]),
    "cumlogsumexp": (lambda x, w: lax.cumlogsumexp(x, 1), [FORWARD]),
    "scan": (lambda x, w: recur(x, w, reverse=True)[0], [BACKWARD]),
    "roll": (lambda x, w: jnp.roll(x, 2, 1) * x + jnp.roll(x, -1, 1), [OVERLAPPING]),
}


def in_strips(loss, order, size=6, **options):
    """`loss` in strips along the first axis with a halo that goes through all of it."""

    def run(*args):
        traced = trace(loss, args, {}, MEMORY, "test")
        graph = traced.graph
        for at, node in enumerate(graph.nodes):
            for index, mapping in enumerate(halo_axes_of(graph).mappings(node)):
                stop = len(graph.nodes)
                if any(halos_within(mapping)) and halo_path(graph, at, index).stop == stop:
                    lever = Strips(0, stop, (at, index), 0, size, order=order, **options)
                    if (found := lever.laid_out(graph)) and len(found[1][-1].division.bounds) > 2:
                        return run_traced(traced, (lever,), traced.arrays)
        raise LookupError("No axis goes through.")

    return run


def around(operation):
    return lambda p: jnp.sin(operation(jnp.tanh(p["x"] @ p["w"][0]), p["w"])).sum()


@pytest.mark.parametrize("name", mostly_slow(CASES, every=3))
def test_windows_give_the_results_and_gradient_of_the_whole(name):
    operation, orders = CASES[name]
    for order in orders:
        assert_same_gradient(
            in_strips(around(operation), order), around(operation), {"x": X, "w": W}
        )


def test_the_cases_cover_the_registry():
    assert {name for name, primitive in PRIMITIVES.items() if primitive.halo_rule} <= CASES.keys()


@pytest.mark.parametrize(("name", "order"), [("cumsum", OVERLAPPING), ("scan", FORWARD)])
def test_an_operation_refuses_an_order_that_would_change_its_result(name, order):
    with pytest.raises(LookupError):
        jax.eval_shape(in_strips(around(CASES[name][0]), order), {"x": X, "w": W})


def test_no_window_computes_on_padding():
    """Each row is divided by its norm, which is NaN for a row of zeros."""

    def loss(w, x):
        for _ in range(2):
            x = convolve(x / jnp.linalg.norm(x, axis=-1, keepdims=True), w)
        return jnp.log(x * x + 1).mean()

    assert_same_gradient(in_strips(loss, OVERLAPPING), loss, W, X)


def test_a_scan_hands_on_its_state_and_returns_the_last():
    def loss(w, x):
        states, last = recur(convolve(x, w, padding=[(2, 0)]), w)
        return jnp.sum(convolve(states, w) ** 2) + jnp.sum(last**3)

    assert_same_gradient(in_strips(loss, FORWARD, size=2, nest=3), loss, W, X)


def with_rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return identity


@pytest.mark.parametrize("dropped", [3, 20])
def test_a_rule_that_adds_a_term_sees_the_rows_that_are_cropped_away(dropped):
    def loss(w):
        pulled = with_rule(jnp.add)(jnp.tanh(convolve(X, w)))
        return jnp.sin(convolve(jnp.cumsum(pulled, 1)[:, :-dropped], w)).sum()

    assert_same_gradient(in_strips(loss, FORWARD), loss, W)


@pytest.mark.slow
def test_a_rule_that_clips_is_not_run_again_for_each_strip_of_another_axis():
    clipped = with_rule(lambda x, g: jnp.clip(g, -1, 1))

    def loss(p, x):
        x = jnp.cumsum(jnp.tanh(x @ p["w"]), 1) / 99 * clipped(jnp.tanh(p["gain"]))
        return jnp.sin(jnp.tanh(x) @ p["w"].T).sum()

    params = {"w": normal(4, 64), "gain": normal(512, 64)}
    check_plan(loss, params, normal(64, 512, 4), budget="min")


@pytest.mark.slow
def test_a_checkpoint_that_names_each_operands_barrier_can_be_handed_a_state():
    def layer(x, w):
        return jnp.tanh(convolve(x, w, padding=[(2, 0)]))

    def loss(w):
        return jnp.sin(jax.checkpoint(layer, prevent_cse=(True, False))(X * w[0, 0], w)).sum()

    assert_same_gradient(in_strips(loss, FORWARD), loss, W)


def test_ties_in_a_pool_give_the_gradient_to_the_first_as_in_plain_jax():
    def loss(x):
        return jnp.sum(pool(-np.inf, lax.max)(x, None) * np.arange(24)[:, None])

    assert_same_gradient(in_strips(loss, OVERLAPPING), loss, np.sign(X))


def stack(w, image):
    for kernel in w:
        image = jax.nn.silu(programs.convolve(image, kernel))
    return jnp.mean(image**2)


KERNELS, IMAGES = list(normal(3, 3, 3, 8, 8) / 8), normal(2, 256, 256, 8)


def test_one_image_is_planned_in_tiles_and_the_plan_can_be_saved(tmp_path):
    plan = jaxckpt.plan(stack, KERNELS, IMAGES[:1], budget="min")
    assert "along axes 1 and 2 of f32[1,256,256,8]" in str(plan) and "which overlap" in str(plan)
    assert work(plan.fn, KERNELS, IMAGES[:1]) <= 2 * work(stack, KERNELS, IMAGES[:1])
    plan.save(tmp_path / "plan.json")
    again = jaxckpt.plan(stack, KERNELS, IMAGES[:1], saved=tmp_path / "plan.json")
    ours, plain = (compile_gradient(f, KERNELS, IMAGES[:1]) for f in (again.fn, stack))
    assert temporaries(ours) < temporaries(plain) / 5
    assert error(ours(KERNELS, IMAGES[:1]), plain(KERNELS, IMAGES[:1])) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["mesh", "microbatches"])
def test_a_step_runs_each_part_of_its_batch_in_strips(parts):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    options = {"mesh": mesh} if parts == "mesh" else {"microbatches": 2}
    step = jaxckpt.train_step(stack, optax.sgd(1.0), budget="min", **options)
    state = step.init(KERNELS, batch=IMAGES)
    assert "strips" in str(step.plan(state, IMAGES))
    moved = jax.tree.map(np.subtract, KERNELS, jax.device_get(step(state, IMAGES)[0].params))
    assert error(moved, jax.jit(jax.grad(stack))(KERNELS, IMAGES)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
def test_one_long_row_goes_through_a_stack_of_recurrent_layers_in_order(scanned):
    def layer(x, w):
        def step(state, row):
            state = jnp.tanh(state @ w["loop"] + row)
            return state, state

        mixed = convolve(x, w["taps"], padding=[(3, 0)])
        states = lax.scan(step, jnp.zeros((1, 32)), mixed.swapaxes(0, 1))[1].swapaxes(0, 1)
        return x + jnp.cumsum(states, 1) / 4095, None

    def loss(w, x):
        x, _ = lax.scan(layer, x, w) if scanned else (x, None)
        for at in () if scanned else range(3):
            x, _ = layer(x, jax.tree.map(lambda leaf, at=at: leaf[at], w))
        return jnp.mean(x**2)

    w = {"taps": normal(3, 4, 32, 32) / 12, "loop": normal(3, 32, 32, seed=1) / 12}
    assert check_plan(loss, w, normal(1, 4095, 32)) < 1 / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["many_paths", "linear_attention", "one_image", "ode"])
def test_the_least_memory_is_near_an_experts(name):
    loss, *args = programs.PROGRAMS[name]()
    plan, expert = jaxckpt.plan(loss, *args, budget="min"), programs.PROGRAMS[name](by_hand=True)[0]
    ours, hand = (
        compile_gradient(f, *args, options=plan.compiler_options) for f in (plan.fn, expert)
    )
    assert temporaries(ours) <= 1.5 * temporaries(hand)
    assert error(ours(*args), compile_gradient(loss, *args)(*args)) < 1e-4


@pytest.mark.slow
def test_hidden_units_go_through_the_split_of_a_fused_projection():
    def loss(w, x):
        values, gates = jnp.split(x @ w["in"] + w["bias"], 2, -1)
        return jnp.mean(((jnp.sort(values, 0) * jax.nn.silu(gates)) @ w["out"]) ** 2)

    w = {"in": normal(8, 1024) / 3, "bias": normal(1024), "out": normal(512, 8) / 20}
    assert check_plan(loss, w, normal(256, 8), sliced=True) < 1 / 8


def mirrored(layer_wrapper):
    def layer(x, w):
        return jnp.tanh(convolve(jnp.pad(x, [(0, 0), (1, 1), (0, 0)], "reflect"), w, 1, "VALID"))

    def loss(ws, x):
        for w in ws:
            x = layer_wrapper(layer)(x, w)
        return jnp.mean(x**2)

    return loss, list(normal(3, 3, 64, 64) / 14), normal(1, 16384, 64)


@pytest.mark.slow
def test_the_mirrored_pad_of_the_input_is_made_in_strips_too():
    assert check_plan(*mirrored(lambda layer: layer)) < 1 / 10


@pytest.mark.slow
def test_a_mirrored_pad_within_a_checkpoint_is_named_as_the_obstacle():
    plan = jaxckpt.plan(*mirrored(jax.checkpoint), budget="min")
    line = mirrored.__code__.co_firstlineno + 2
    assert f"because of a mirrored pad or a roll at test_halos.py:{line}" in str(plan)
