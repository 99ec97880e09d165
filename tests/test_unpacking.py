"""Weights that the model unpacks exist one at a time."""

import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, temporaries
from tests.models import mostly_slow

WIDTH, ROWS = 256, 4
ONE_WEIGHT = WIDTH * WIDTH * 4


def four_bits(stored, adapter):
    codes, scales = stored
    levels = jnp.linspace(-1, 1, 16)[jnp.stack([codes & 15, codes >> 4], -1)]
    return (levels.reshape(-1, 64) * scales.reshape(-1, 1)).reshape(*codes.shape[:-1], -1)


def scaled(stored, adapter):
    codes, scales = stored
    return codes.astype(jnp.float32) * scales


def merged(stored, adapter):
    return stored + 0.5 * adapter[0] @ adapter[1]


def stored_weights(kind, layers, rng):
    shape = layers, WIDTH, WIDTH
    if kind == "merged":
        return np.float32(rng.normal(size=shape) / 16)
    if kind == "4 bits":
        codes = rng.integers(256, size=(layers, WIDTH, WIDTH // 2), dtype=np.uint8)
        return codes, np.float32(rng.random((layers, WIDTH * WIDTH // 64)) / 4)
    codes = rng.integers(-8, 8, shape).astype(np.int8 if kind == "int8" else jnp.float8_e4m3fn)
    return codes, np.float32(rng.random((layers, 1, WIDTH)) / 32)


def model(kind, form, layers):
    """A loss that unpacks its weights `form`, and its arguments."""
    unpack = {"4 bits": four_bits, "merged": merged}.get(kind, scaled)

    def layer(x, pair):
        weight, (down, up) = pair
        return jnp.tanh(x @ weight + x @ down @ up), None

    def loss(adapters, x, model_state):
        if form == "before a scan":
            return jax.lax.scan(layer, x, (unpack(model_state, adapters), adapters))[0].sum()
        weights = map(unpack, model_state, adapters)
        for pair in zip(list(weights) if form == "at first" else weights, adapters, strict=True):
            x, _ = layer(x, pair)
        return x.sum()

    rng = np.random.default_rng(0)
    shapes = (layers, WIDTH, 2), (layers, 2, WIDTH)
    adapters = tuple(np.float32(rng.normal(size=shape) / 16) for shape in shapes)
    stacks = adapters, stored_weights(kind, layers, rng)
    if form != "before a scan":
        picks = [operator.itemgetter(at) for at in range(layers)]
        stacks = [[jax.tree.map(pick, each) for pick in picks] for each in stacks]
    return loss, stacks[0], np.float32(rng.normal(size=(ROWS, WIDTH))), stacks[1]


KINDS, FORMS = ["4 bits", "int8", "float8", "merged"], ["in turn", "at first", "before a scan"]
QUICK = [("4 bits", "before a scan"), ("merged", "at first")]


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        pytest.param(kind, form, marks=[] if (kind, form) in QUICK else pytest.mark.slow)
        for kind in KINDS
        for form in FORMS
    ],
)
def test_eight_layers_need_room_for_few_weights_and_keep_their_gradient(kind, form):
    loss, *args = model(kind, form, layers=8)
    plain = compile_gradient(loss, *args)
    assert temporaries(plain) > 6 * ONE_WEIGHT
    plan = jaxckpt.plan(loss, *args, budget="min")
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    # A merged weight also has its adapters' product and a gradient. The CPU keeps float8 in 16
    # bits, even the whole stack of a scan.
    most = {"merged": 4, "float8": 6 if form == "before a scan" else 3}.get(kind, 2)
    assert temporaries(ours) < most * ONE_WEIGHT
    assert error(ours(*args), plain(*args)) < 1e-4


def test_a_step_needs_no_more_than_a_checkpoint_and_a_barrier_on_each_layer():
    loss, adapters, x, frozen = model("4 bits", "in turn", layers=6)

    @jax.checkpoint
    def layer(*operands):
        x, stored, (down, up) = jax.lax.optimization_barrier(operands)
        return jnp.tanh(x @ four_bits(stored, None) + x @ down @ up)

    def by_hand(adapters, x, frozen):
        for pair in zip(frozen, adapters, strict=True):
            x = layer(x, *pair)
        return x.sum()

    expert = compile_gradient(by_hand, adapters, x, frozen, options=jaxckpt.compiler_options())
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="min")
    state = step.init(adapters, model_state=frozen, batch=x)
    assert temporaries(step.compile(state, x)) < 1.2 * temporaries(expert)
    moved = jax.tree.map(np.subtract, adapters, step(state, x)[0].params)
    assert error(moved, expert(adapters, x, frozen)[1]) < 1e-4


# Each takes a stack of 4 x 8 x 8 and the trained parameters, and gives another such stack.
STEPS = {
    "scales by layer": lambda w, p: w * p["scales"],
    "shares a scale": lambda w, p: w * p["shared"],
    "counts layers": lambda w, p: w / (1 + jnp.arange(4.0))[:, None, None],
    "scales by block": lambda w, p: (w.reshape(-1, 8) * p["scales"].reshape(-1, 1)).reshape(
        w.shape
    ),
    "transposes": lambda w, p: w.swapaxes(1, 2),
    "moves the layers": lambda w, p: jnp.sin(w.transpose(1, 2, 0)).transpose(2, 0, 1),
    "merges": lambda w, p: w + p["down"] @ p["up"],
    "rounds": lambda w, p: w.astype(jnp.bfloat16).astype(jnp.float32),
}
MIXING = {"reverses": lambda w, p: w[::-1], "adds the first": lambda w, p: w + w[0]}


@pytest.mark.parametrize("seed", mostly_slow(range(24), every=8))
def test_a_stack_that_is_unpacked_in_any_way_keeps_its_gradient(seed):
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    names = rng.sample([*STEPS, *STEPS, *MIXING], 3)
    options = {"reverse": rng.random() < 0.5, "unroll": rng.choice([1, 1, 2])}
    shapes = {"scales": (4, 1, 8), "shared": (8,), "down": (4, 8, 1), "up": (4, 1, 8), "x": (3, 8)}
    params = {name: np.float32(arrays.normal(size=shape)) for name, shape in shapes.items()}
    codes = arrays.integers(-4, 4, (4, 8, 8), dtype=np.int8)

    def loss(params, codes):
        stack = codes.astype(jnp.float32) / 8
        for name in names:
            stack = (STEPS | MIXING)[name](stack, params)

        def layer(x, pair):
            return jnp.tanh(x @ pair[0] + pair[1]), x.sum()

        last, sums = jax.lax.scan(layer, params["x"], (stack, params["up"]), **options)
        return (last**2).sum() + sums[1]

    ours = jax.jit(jax.value_and_grad(jaxckpt.remat(loss, "checkpointing"))).lower(params, codes)
    if MIXING.keys().isdisjoint(names):
        assert "tensor<4x8x8xf32>" not in ours.as_text()
    expected = jax.jit(jax.value_and_grad(loss))(params, codes)
    assert error(ours.compile()(params, codes), expected) < (0.02 if "rounds" in names else 1e-4)
