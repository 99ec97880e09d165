"""`compact` in a loop of the user's own: what it packs, how it rounds, and converting a run."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from optax import contrib

import jaxckpt
from benchmarks.measure import error, temporaries
from jaxckpt import ConfigError
from jaxckpt._common.shardings import device_bytes
from jaxckpt._compact import looped, transformation
from jaxckpt._compact.leaf_loops import LeafLoops
from tests.models import mostly_slow, normal

PARAMS = {"w": normal(64, 128) / 8, "b": normal(128, seed=1)}
HALVES = optax.tree.cast(PARAMS, jnp.bfloat16)
ADAM = optax.adam(1e-3)


def gradient(step, like):
    """Noise around a direction, whatever the weights are."""

    def leaf(x):
        return jnp.sin(x.size * normal(*x.shape)) + jax.random.normal(jax.random.key(step), x.shape)

    return jax.tree.map(lambda x: leaf(x).astype(jnp.bfloat16).astype(x.dtype), like)


def trained(tx, params, steps, state=None, first=0, gradient=gradient):
    def trip(carry, step):
        updates, state = tx.update(gradient(step, carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    state = tx.init(params) if state is None else state
    return jax.lax.scan(trip, (params, state), first + jnp.arange(steps))[0]


def change(tx, params, state, start):
    """How far the true weights have moved from `start`."""
    true = jaxckpt.convert_state(tx, params, state, jnp.float32)[0]
    return jax.tree.map(lambda a, b: a - b.astype(a.dtype), true, start)


# Each optimizer, and the dtypes in which its leaves of a weight's size are kept.
OPTIMIZERS = {
    "adamw": (optax.adamw(1e-3, weight_decay=0.1), "int8 uint8"),
    "momentum": (optax.sgd(1e-3, 0.9), "int8"),
    "lion": (optax.lion(1e-3), "int8"),
    "adagrad": (optax.adagrad(1e-2), "uint8"),
    "adamax": (optax.adamax(1e-3), "int8 uint8"),
    "adabelief": (optax.adabelief(1e-3), "int8 uint8"),
    "amsgrad": (optax.amsgrad(1e-3), "int8 uint8 uint8"),
    "yogi": (optax.yogi(1e-3), "int8 uint8"),
    "lamb": (optax.lamb(1e-3), "int8 uint8"),
    "muon": (contrib.muon(1e-3), "int8"),
    "factored": (optax.adafactor(1e-2, min_dim_size_to_factor=8), ""),
    "centered": (optax.rmsprop(1e-3, centered=True, momentum=0.5), "float32 float32 int8"),
    "a copy of the weights": (contrib.schedule_free_adamw(1e-3), "uint8 float32"),
    "hyperparameters": (optax.inject_hyperparams(optax.adam)(1e-3), "int8 uint8"),
    "a root of a function of the momentum": (
        optax.chain(
            optax.sgd(1e-3, 0.9),
            optax.stateless_with_tree_map(
                lambda m, _: m / jnp.sqrt(1 + jnp.vecdot(m, m))[..., None]
            ),
        ),
        "float32",
    ),
    "a logarithm of the momentum": (
        optax.chain(
            optax.sgd(1e-3, 0.9), optax.stateless_with_tree_map(lambda m, _: jnp.log(1 + m))
        ),
        "float32",
    ),
    "flattened": (optax.flatten(ADAM), "int8 uint8"),
    "a cond": (optax.apply_if_finite(ADAM, 3), "int8 uint8"),
    "MultiSteps": (optax.MultiSteps(ADAM, 2), "int8 uint8 float32"),
    "accumulate": (jaxckpt.accumulate(ADAM, 2), "int8 uint8 float32"),
}


@pytest.mark.parametrize("name", mostly_slow(OPTIMIZERS, every=9))
def test_only_moments_are_packed_and_the_weights_move_as_in_float32(name):
    inner, dtypes = OPTIMIZERS[name]
    params, state = trained(jaxckpt.compact(inner), HALVES, 60)
    large = (x for x in jax.tree.leaves(state.inner_state) if x.size >= 4096)
    assert " ".join(str(x.dtype) for x in large) == dtypes
    start = optax.tree.cast(HALVES, jnp.float32)
    expected = jax.tree.map(jnp.subtract, trained(inner, start, 60)[0], start)
    found = change(inner, params, state, start)
    assert optax.tree.norm(optax.tree.sub(found, expected)) < 0.04 * optax.tree.norm(expected)


def test_adam_on_bfloat16_takes_five_bytes_and_an_eighth():
    weight = jax.ShapeDtypeStruct((4, 512, 1024), jnp.bfloat16)
    state = jax.eval_shape(jaxckpt.compact(ADAM).init, weight)
    assert device_bytes((weight, state)) == 5.125 * weight.size + 8  # And two counts.


@pytest.mark.parametrize(
    "shape", mostly_slow([(4099,), (67, 71), (96, 50, 1), (3, 5, 7, 11, 13)], every=4)
)
def test_any_shape_works_and_an_outlier_harms_only_its_group(shape):
    grad = normal(*shape).at[(0,) * len(shape)].set(1e12)
    _, state = trained(jaxckpt.compact(ADAM), jnp.zeros(shape), 1, gradient=lambda *_: grad)
    assert state.inner_state[0].mu.dtype == np.int8
    moments = jaxckpt.convert_state(ADAM, grad, state)[1][0]
    is_off = (abs(moments.mu - grad / 10) > 0.01) | (
        abs((1000 * moments.nu) ** 0.5 - abs(grad)) > 0.05
    )
    assert is_off.sum() <= 32 and (moments.nu > 0).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
def test_updates_far_below_a_weights_last_digit_do_not_drift_in_100_000_steps(dtype):
    start = jnp.array([1, -1, 0.37, 3, 1e-3, 0, -2e-5, 0.24], dtype)
    rates = np.array([1e-7, -3e-6, 1e-5, 2e-8, 7e-8, 1e-9, -1e-9, -1e-6], np.float32)
    inner = optax.sgd(1.0)
    params, state = trained(jaxckpt.compact(inner), start, 100_000, gradient=lambda *_: rates)
    expected = np.float64(start) - 100_000 * np.float64(rates)
    digit = float(jnp.finfo(dtype).eps) * np.maximum(abs(expected), abs(np.float64(start)))
    digit = np.maximum(digit, float(jnp.finfo(dtype).smallest_subnormal))
    assert (abs(np.float64(params) - expected) <= digit).all()
    assert (abs(change(inner, params, state, start) + 100_000 * rates) <= digit / 4).all()


@pytest.mark.slow
def test_a_small_moment_beside_a_large_one_follows_its_gradient():
    sizes = jnp.tile(jnp.logspace(0, -2, 32), 128)

    def noise(step, like):  # All but the largest become ten times smaller halfway.
        falls = (step > 2_000) & (sizes < 1)
        return jnp.where(falls, 0.1, 1) * sizes * jax.random.normal(jax.random.key(step), (4096,))

    weight = jnp.zeros(4096)
    state = trained(jaxckpt.compact(ADAM), weight, 12_000, gradient=noise)[1]
    found = jaxckpt.convert_state(ADAM, weight, state)[1][0].nu
    expected = trained(ADAM, weight, 12_000, gradient=noise)[1][0].nu
    ratios = np.reshape(found / expected, (128, 32)).mean(0)
    assert abs(ratios.mean() - 1) < 0.1 and ratios.min() > 0.5 and ratios.max() < 2


@pytest.mark.parametrize("way", ["pickle", pytest.param("orbax", marks=pytest.mark.slow)])
def test_a_resumed_run_continues_bit_for_bit(way, tmp_path):
    half = trained(jaxckpt.compact(ADAM), HALVES, 5)
    if way == "pickle":
        params, state = pickle.loads(pickle.dumps(jax.device_get(half)))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", half)
            checkpointer.wait_until_finished()
            like = HALVES, jaxckpt.compact(ADAM).init(HALVES)
            params, state = checkpointer.restore(tmp_path / "run", like)
    resumed = trained(jaxckpt.compact(ADAM), params, 5, state, first=5)
    jax.tree.map(np.testing.assert_array_equal, resumed, trained(jaxckpt.compact(ADAM), HALVES, 10))


@pytest.mark.parametrize(
    "wrap", mostly_slow([lambda x: x, lambda x: jaxckpt.accumulate(x, 2)], every=2)
)
def test_a_run_goes_on_in_compact_form_and_back(wrap):
    plain, small = wrap(ADAM), wrap(jaxckpt.compact(ADAM))
    params, state = jaxckpt.convert_state(small, *trained(plain, PARAMS, 21), jnp.bfloat16)
    assert params["w"].dtype == jnp.bfloat16
    params, state = jaxckpt.convert_state(plain, *trained(small, params, 20, state, 21), "float32")
    ends = trained(plain, params, 20, state, 41)[0], trained(plain, PARAMS, 61)[0]
    assert error(*(optax.tree.sub(x, PARAMS) for x in ends)) < 0.03


def test_a_frozen_weight_has_no_remainder_and_a_small_one_has():
    inner = optax.partition({"on": ADAM, "off": optax.set_to_zero()}, {"w": "off", "b": "on"})
    params, state = trained(jaxckpt.compact(inner), HALVES, 3)
    assert state.remainders["w"] is None and state.remainders["b"].any()
    np.testing.assert_array_equal(params["w"], HALVES["w"])


def test_the_state_lies_as_the_parameters_do():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    weight = jax.device_put(HALVES["w"], jax.NamedSharding(mesh, jax.P("a", "b")))
    state = jaxckpt.compact(ADAM).init(weight)
    assert {x.sharding.spec for x in jax.tree.leaves(state) if x.ndim} == {jax.P("a", "b")}


@pytest.mark.slow
def test_nnx_trains_with_it():
    def run(tx, dtype):
        model = nnx.Linear(64, 128, param_dtype=dtype, rngs=nnx.Rngs(0))
        nnx.update(model, {"kernel": HALVES["w"].astype(dtype)})
        optimizer, x = nnx.Optimizer(model, tx, wrt=nnx.Param), normal(32, 64)
        step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: (m(x) ** 2).mean())(m)))
        for _ in range(50):
            step(model, optimizer)
        return float((model(x) ** 2).mean())

    slow = optax.adam(1e-4)
    assert run(jaxckpt.compact(slow), jnp.bfloat16) == pytest.approx(run(slow, jnp.float32), 0.005)


def test_misuse_is_explained():
    tx = jaxckpt.compact(ADAM)
    with pytest.raises(ConfigError, match="not an optax transformation"):
        jaxckpt.compact(optax.adam)
    with pytest.raises(ConfigError, match="compact already"):
        jaxckpt.compact(tx).init(HALVES)
    with pytest.raises(ConfigError, match=r"need update\(grads, state, params\)"):
        tx.update(HALVES, tx.init(HALVES))
    with pytest.raises(ConfigError, match="convert_state"):
        tx.update(HALVES, ADAM.init(HALVES), HALVES)
    with pytest.raises(ConfigError, match="Only add compact"):
        jaxckpt.convert_state(tx, PARAMS, optax.sgd(1.0, 0.9).init(PARAMS))


@pytest.mark.slow
def test_neighbours_of_a_far_larger_gradient_move_as_in_float32():
    def lopsided(step, like):
        return gradient(step, like) * jnp.where(jnp.arange(4096) % 32, 1, 1e4)

    found, expected = (
        trained(tx, jnp.zeros(4096), 500, gradient=lopsided)[0]
        for tx in (jaxckpt.compact(ADAM), ADAM)
    )
    assert abs(jnp.vdot(found, expected) / jnp.vdot(expected, expected) - 1) < 0.15


@pytest.mark.slow
def test_a_square_that_overflows_and_an_infinite_weight_make_no_nan():
    def huge(step, like):
        return jnp.ones_like(like).at[0].set(1e20).at[-1].set(0)

    weight = jnp.ones(4096, jnp.bfloat16).at[-1].set(-jnp.inf)
    weight, _ = trained(jaxckpt.compact(ADAM), weight, 30, gradient=huge)
    assert jnp.isfinite(weight[:-1]).all() and weight[-1] == -jnp.inf


@pytest.mark.slow
@pytest.mark.parametrize("width", [96, 128])
def test_an_explicit_axis_may_shard_the_groups_or_cut_through_them(width):
    mesh, weight = jax.make_mesh((4,), ("a",)), normal(64, width).astype(jnp.bfloat16)
    tx = jaxckpt.compact(ADAM)

    def twice(weight):
        return trained(tx, weight, 2, gradient=lambda _, like: like)

    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(twice)(jax.device_put(weight, jax.P(None, "a"))))
    assert error(found, jax.jit(twice)(weight)) < 0.01


LARGE = {"w": normal(64, 2**15).astype(jnp.bfloat16), "b": HALVES["b"]}


def one_step(tx, params, state, grads, rate=1.0):
    updates, state = tx.update(grads, state, params, value=rate)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize(
    "name", mostly_slow(["alone", "accumulate", "cond", "closure", "gpu"], every=5)
)
def test_a_large_leaf_is_updated_in_parts_within_any_loop(name, monkeypatch):
    def update(params, state, grads, rate):
        tx = jaxckpt.compact(optax.adamw(rate if name == "closure" else 0.01))
        tx = jaxckpt.accumulate(tx, lambda _: 1) if name == "accumulate" else tx
        tx = optax.apply_if_finite(tx, 3) if name == "cond" else tx
        return tx.init(params) if state is None else one_step(tx, params, state, grads)

    def run():
        args = LARGE, update(LARGE, None, None, 0.01), gradient(0, LARGE), 0.01
        compiled = jax.jit(lambda *xs: update(*xs), donate_argnums=1).lower(*args).compile()
        return compiled(*args), temporaries(compiled) / LARGE["w"].size

    if name == "gpu":  # A GPU's loops, at the CPU's size.
        monkeypatch.setitem(looped.PART_SIZES, "gpu", looped.PART_SIZES["cpu"])
        monkeypatch.setattr(looped, "LeafLoops", lambda groups, _: LeafLoops(groups, "gpu"))
    found, held = run()
    monkeypatch.setattr(transformation, "in_loops", lambda fun, _, *args: fun(*args))
    expected, held_whole = run()
    assert held < held_whole - 3
    assert error(found[0], expected[0]) < 1e-4 and error(found[1], expected[1]) < 1e-3


@pytest.mark.parametrize(
    "shape", mostly_slow([(2**21 - 9,), (1_000_003, 3), (1, 2_000_003), (1031, 2053)], every=4)
)
def test_a_large_leaf_whose_last_group_is_short_is_updated_in_parts(shape, monkeypatch):
    tx, weight = jaxckpt.compact(ADAM), normal(*shape).astype(jnp.bfloat16)
    args = *trained(tx, weight, 1), gradient(1, weight)

    def run():
        compiled = jax.jit(lambda *xs: one_step(tx, *xs)).lower(*args).compile()
        return compiled(*args), temporaries(compiled) / weight.size

    found, held = run()
    monkeypatch.setattr(transformation, "in_loops", lambda fun, _, *args: fun(*args))
    expected, _ = run()
    # For any loop, that compiler first casts the whole weight and its gradient to float32.
    casts = 8 if jax.__version_info__ < (0, 11) else 0
    assert held - casts < 4  # A float32 moment alone would take that.
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.mean(ours != theirs) < 1e-3  # A rare rounding may go the other way.
        np.testing.assert_array_equal(ours.ravel()[-3:], theirs.ravel()[-3:])


@pytest.mark.parametrize(("start", "stop", "missing"), [(0, -5, 5), (1, None, 1), (0, -300, 300)])
def test_an_optimizer_may_crop_and_pad_the_end_of_a_large_leaf(start, stop, missing):
    def shifted(u, _=None):
        return jnp.pad(u[start:stop], (0, missing))

    tx = jaxckpt.compact(optax.chain(optax.sgd(1.0, momentum=0.9), optax.stateless(shifted)))
    grads = normal(2**18)
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads), grads)
    np.testing.assert_array_equal(updates, shifted(-grads))


@pytest.mark.slow
def test_a_large_leaf_may_be_sharded_or_under_vmap():
    tx, rows = (
        jaxckpt.compact(ADAM),
        jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a")),
    )
    step, grads = jax.jit(functools.partial(one_step, tx)), gradient(0, LARGE)
    expected = step(*(args := (LARGE, tx.init(LARGE), grads)))
    twice = jax.vmap(step)(*jax.tree.map(lambda x: jnp.stack([x, x]), args))
    assert error(jax.tree.map(lambda x: x[1], twice), expected) < 1e-3
    params, grads = jax.device_put((LARGE, grads), rows)
    compiled = step.lower(*(args := (params, tx.init(params), grads))).compile()
    assert "all-gather" not in compiled.as_text() and error(compiled(*args), expected) < 1e-3
    specs = jax.tree.map(lambda x: x.sharding.spec, args)
    by_hand = jax.jit(jax.shard_map(step, mesh=rows.mesh, in_specs=specs, out_specs=specs[:2]))
    assert "while" in by_hand.lower(*args).as_text() and error(by_hand(*args), expected) < 1e-3


@pytest.mark.slow
def test_lookahead_goes_around_it():
    params = optax.LookaheadParams.init_synced(PARAMS)
    with pytest.raises(ConfigError, match=r"lookahead\) around compact"):
        jaxckpt.compact(optax.lookahead(ADAM, 3, 0.5)).init(params)
    ours, plain = (
        trained(optax.lookahead(tx, 3, 0.5), params, 6, gradient=lambda n, x: gradient(n, x.fast))[
            0
        ]
        for tx in (jaxckpt.compact(ADAM), ADAM)
    )
    assert error(optax.tree.sub(ours, params), optax.tree.sub(plain, params)) < 0.05


@pytest.mark.slow
def test_a_large_leaf_keeps_shared_counts_custom_derivatives_and_leaves_that_are_no_arrays():
    def rounding(grads, _):
        straight = jax.custom_jvp(lambda x: x.round())
        straight.defjvp(lambda xs, tangents: (jnp.round(*xs), *tangents))
        return jax.tree.map(straight, grads)

    tx = jaxckpt.compact(optax.chain(optax.stateless(rounding), optax.scale_by_schedule(jnp.exp)))
    w = normal(512, 512)
    state = tx.init({"w": w, "f": None})

    def update(w):
        return tx.update({"w": w, "f": None}, state, {"w": w, "f": jnp.tanh})

    assert (jax.jit(jax.grad(lambda w: update(w)[0]["w"].sum()))(w) == 1).all()
    updates, after = jax.jit(jax.vmap(update, out_axes=(0, None)))(jnp.stack([w, w]))
    assert after.roundings == 1 and (updates["w"] == w.round()).all()
