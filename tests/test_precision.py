"""Mixed precision: the batch stays exact, and the program between the weights is narrow."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

import jaxckpt
from benchmarks.measure import error
from jaxckpt import Config, Loss, _compat
from jaxckpt._graph.equations import equations_of
from jaxckpt._graph.primitives import PRODUCTS
from jaxckpt._rewrites.precision.mixed_loss import in_precision
from jaxckpt._settings import StepSettings
from tests.models import mostly_slow, normal

DTYPES = ["bfloat16", "float16"]
IMAGE = np.abs(normal(4, 8, 8, 3)) * 80
KERNELS = [normal(3, 3, 3, 6) / 5, normal(3, 3, 6, 6, seed=1) / 7]
STACK, ROWS = normal(3, 6, 6) / 3, normal(5, 6, seed=2)


def convolved(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def by_linen(kernels, image):
    x = (image - image.mean()) / np.float32([50, 60, 70])
    for w in kernels:
        layer = nn.Conv(6, (3, 3), use_bias=False)
        x = jnp.tanh(nn.max_pool(nn.relu(layer.apply({"params": {"kernel": w}}, x)), (2, 2)))
    return (x.reshape(-1, 6) @ kernels[1][0, 0]).var()


def by_lax(kernels, image):
    return convolved(jnp.tanh(convolved(image / 255.0, kernels[0])), kernels[1]).var()


def layer(x, w):
    return x + jax.nn.gelu(x @ w + w[0]) @ w


def normalized(stack, x):
    for w in stack:
        x = layer(jax.nn.standardize(x), w)
    return (x @ stack[0]).var()


def scanned(stack, x):
    return (
        lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, stack)[0] @ stack[0]
    ).var()


def recurrent(stack, x):
    def cell(h, row):
        return jnp.tanh(h @ stack[0] + row @ stack[1]), h

    return (lax.scan(cell, jnp.zeros(6, x.dtype), x)[1] @ stack[2]).var()


def branching(stack, x):
    x = lax.cond(x.sum() < 1e3, lambda: jnp.tanh(x @ stack[0]), lambda: x)
    return (x @ stack[1]).var()


@jax.custom_vjp
def own_layer(x, w):
    return jnp.tanh(x @ w)


def own_backward(kept, ct):
    x, w, y = kept
    ct = 2 * ct * (1 - y * y)  # It is not JAX's own.
    return ct @ w.T, x.T @ ct


own_layer.defvjp(lambda x, w: (y := own_layer(x, w), (x, w, y)), own_backward)


def attending(stack, x):
    q, k, v = (jnp.tanh(x @ w) for w in stack)
    scores = jnp.where(np.tri(len(x), dtype=bool), q @ k.T, jnp.finfo(q.dtype).min)
    return (jax.nn.softmax(scores) @ v @ stack[0]).var()


def noisy(stack, x):
    noise = jax.random.normal(jax.random.key(0), x.shape)
    return ((jnp.tanh(noise @ stack[0]) @ stack[1] - x) ** 2).mean()


MODELS = {
    "an image that is normalized": (by_linen, KERNELS, IMAGE),
    "bytes": (by_linen, KERNELS, IMAGE.astype("uint8")),
    "lax's convolution": (by_lax, KERNELS, IMAGE),
    "normalized": (normalized, STACK, ROWS),
    "scanned": (scanned, STACK, ROWS),
    "recurrent": (recurrent, STACK, ROWS),
    "branching": (branching, STACK, ROWS),
    "own rule": (lambda s, x: (own_layer(own_layer(x, s[0]), s[1]) @ s[2]).var(), STACK, ROWS),
    "attending": (attending, STACK, ROWS),
    "noise": (noisy, STACK, ROWS),
}


def mixed(loss, dtype="bfloat16", **fields):
    config = Config(accumulation="mixed_precision", compute_dtype=dtype, **fields)
    return in_precision(loss, StepSettings.of(config))


def dtypes_read_by(names, fun, *args):
    jaxpr, _ = _compat.open_jaxpr(jax.make_jaxpr(fun)(*args))
    eqns = equations_of(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
    return {str(x.aval.dtype) for eqn in eqns if eqn.primitive.name in names for x in eqn.invars}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", mostly_slow(DTYPES, every=2))
def test_products_and_the_activations_between_them_are_narrow(name, dtype):
    loss, *args = MODELS[name]
    ours = jax.value_and_grad(mixed(loss, dtype))
    assert dtypes_read_by(PRODUCTS | {"tanh", "reduce_window_max"}, ours, *args) == {dtype}
    tolerance = 24 * float(jnp.finfo(dtype).eps)
    assert error(jax.jit(ours)(*args), jax.jit(jax.value_and_grad(loss))(*args)) < tolerance


def test_statistics_and_scores_are_wide():
    for name in ("normalized", "attending"):
        loss, *args = MODELS[name]
        assert dtypes_read_by({"rsqrt", "exp", "reduce_sum"}, mixed(loss), *args) == {"float32"}


def test_what_the_model_or_the_settings_keep_wide_stays_so():
    def widened(stack, tokens):
        return (stack[0][tokens].astype("f") * 0.3 @ stack[1].astype("f")).sum()

    def exact(stack, x):
        return jnp.dot(x, stack[0], precision="highest").sum()

    kept = mixed(lambda p, x: (x @ p["a"]).sum(), keep_precision="params/a")
    assert dtypes_read_by(PRODUCTS, mixed(widened), STACK, jnp.arange(3)) == {"float32"}
    assert "float32" in dtypes_read_by(PRODUCTS, mixed(exact), STACK, ROWS)
    assert dtypes_read_by(PRODUCTS, kept, {"a": STACK[0]}, ROWS) == {"float32"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("product", [jnp.matmul, lambda x, w: convolved(x[None], w[None, None])[0]])
def test_masks_counts_timesteps_and_references_reach_the_loss_unrounded(dtype, product):
    def loss(w, batch):
        mask, reference = batch["mask"], batch["reference"]
        pooled = product(batch["x"], w).sum(1, keepdims=True) / batch["count"]
        hidden = (product(batch["x"], w) + 1e4 * pooled) @ w
        margin = hidden[0, 0, 0] * 0 - reference[0] + reference[1]
        metrics = {"tokens": mask.sum(), "margin": margin, "phase": jnp.sin(batch["t"] * 0.37)}
        return Loss((hidden[..., 0] ** 2 * mask).sum() / mask.sum(), metrics=metrics)

    batch = {"x": normal(4, 20001, 2), "mask": jnp.ones((4, 20001)), "t": jnp.float32(997)}
    batch |= {"reference": jnp.array([-1203.7, -1196.1]), "count": jnp.float32(1e6)}
    step = jaxckpt.train_step(
        loss, optax.sgd(0.1), accumulation="mixed_precision", compute_dtype=dtype
    )
    expected, got = loss(normal(2, 2), batch), step(step.init(normal(2, 2)), batch)[1]
    assert got["loss"] == pytest.approx(float(expected.value), rel=3e-2)
    for name, value in expected.metrics.items():
        assert got[name] == pytest.approx(float(value), rel=1e-5), name


def test_a_weakly_typed_batch_is_not_rounded_either():
    assert mixed(lambda w, x: w - x)(jnp.float32(1), jnp.full((), 1204.5)) == -1203.5


def test_a_rule_that_closes_over_the_batch_still_trains():
    def loss(stack, x):
        factor = x.mean()
        scaled = jax.custom_vjp(lambda h: h)
        scaled.defvjp(lambda h: (h, None), lambda _, ct: (ct * factor.astype(ct.dtype),))
        return scaled(x @ stack[0]).var()

    assert error(jax.grad(mixed(loss))(STACK, ROWS), jax.grad(loss)(STACK, ROWS)) < 2e-2


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_normalization_is_as_exact_as_the_products_around_it(dtype):
    model = nn.Sequential(
        [
            nn.Dense(8, use_bias=False),
            nn.LayerNorm(1e-12),
            nn.BatchNorm(False),
            nn.silu,
            nn.Dense(1),
        ]
    )
    x = normal(4000, 3).at[0].set(0)
    variables = model.init(jax.random.key(0), x)

    def loss(params, x):
        y, _ = model.apply(variables | {"params": params}, x, mutable=True)
        return ((y[1:] - 1) ** 2).mean() * 256

    ours, plain = (jax.jit(jax.grad(f))(variables["params"], x) for f in (mixed(loss, dtype), loss))
    assert error(ours["layers_2"], plain["layers_2"]) < 2e-2


@pytest.mark.parametrize("total", [jnp.vdot, lambda losses, mask: (mask[None] @ losses)[0]])
def test_a_masked_sum_that_is_spelt_as_a_product_is_wide(total):
    def loss(w, batch):
        return total(jax.nn.logsumexp(batch[0] @ w, 1), batch[1]) / batch[1].sum()

    args = STACK[0], (normal(40000, 6), jnp.ones(40000))
    assert error(mixed(loss, "float16")(*args), loss(*args)) < 1e-3
