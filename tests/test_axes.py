"""Every axis that the registry and the analysis find is run in slices, against the whole."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxckpt import MemoryOptimizationConfig
from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import axis_ids, path_of
from jaxckpt._axes.regions import checked_region
from jaxckpt._graph.primitives import PRIMITIVES, Trait, primitive_named
from jaxckpt._levers.slices import Slices
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from tests.fuzz.operations import OWN, Scope, operations, primitives_in
from tests.fuzz.operations import PRIMITIVES as FUZZED
from tests.fuzz.written import MESH_NEEDED
from tests.models import mostly_slow, normal

KEY = jax.random.key(1)
INDICES = np.array([[3, 0, 1, 1, 2, 0], [0, 2, 3, 3, 1, 1]] * 2)


@jax.custom_vjp
def clipped(x, w, decayed):
    return jnp.sin(x) @ w


clipped.defvjp(
    lambda x, w, decayed: (jnp.sin(x) @ w, (x, w, decayed)),
    lambda kept, g: (
        jnp.clip(g @ kept[1].T, -0.5, 0.5),
        jnp.einsum("abi,abj->ij", kept[0], g),
        kept[2],
    ),
)


@jax.custom_vjp
def centers_its_cotangent(x):
    return x * 2


centers_its_cotangent.defvjp(lambda x: (x * 2, None), lambda _, g: (g - g.mean(0),))


@jax.custom_jvp
def accumulates_its_tangent(x):
    return x * 2


accumulates_its_tangent.defjvp(lambda xs, ts: (xs[0] * 2, ts[0].cumsum(1)))


def recurrent(x):
    def cell(carry, row):
        h, count = carry
        h = jnp.tanh(h @ x[0, :5] + row) * count
        return (h, count + 1), (h, (h**2).mean())

    return lax.scan(cell, (jnp.zeros((6, 5)), 1.0), x)


def doubled(x):
    return lax.while_loop(lambda x: jnp.abs(x).max() < 7, lambda x: 2 * x, x)


def per_row_keys(x):
    def drop(key, row):
        key = jax.random.wrap_key_data(jax.random.key_data(jax.random.split(key)[1]))
        return row * jax.random.bernoulli(jax.random.fold_in(key, 3), 0.5, row.shape)

    return jax.vmap(drop)(jax.random.split(KEY, 4), x)


# For an `x` of shape [4, 6, 5]: a function, and the dimensions of `x` that pass all through it.
CASES = {
    "broadcast": (lambda x: jnp.broadcast_to(x[:, None, :, :1], (4, 2, 6, 3)), {0, 1}),
    "transpose": (lambda x: x.transpose(2, 0, 1), {0, 1, 2}),
    "merge": (lambda x: x.reshape(24, 5), {0, 2}),
    "split": (lambda x: x.reshape(2, 2, 1, 30).squeeze(2), {0, 1}),
    "sums": (lambda x: (x.sum((0, 2)) / 3, (x > 0).sum(), x.mean()), {0, 1, 2}),
    "ties": (lambda x: (jnp.round(x).max((0, 1)), jnp.round(x).min()), {0, 1, 2}),
    "tied maximum": (lambda x: (x - lax.stop_gradient(x - jnp.round(x))).max((0, 1)), {0, 1, 2}),
    "booleans": (lambda x: ((x > 1).any(0), (x > -2).all(1), x.argmax(2), x.argmin(2)), {0, 1}),
    "product": (lambda x: x.prod(1), {0, 2}),
    "matmul": (lambda x: jnp.einsum("abc,adc->abd", x, normal(4, 3, 5)), {0, 1, 2}),
    "pairs of rows": (lambda x: jnp.einsum("abc,dbc->ad", x, x), {1, 2}),
    "convolution": (lambda x: lax.conv(x, normal(2, 6, 3), (2,), "SAME"), {0, 1}),
    "kernel": (lambda x: lax.conv(normal(2, 6, 9), x, (1,), "VALID"), {0, 1}),
    "take": (lambda x: jnp.take_along_axis(x, INDICES[..., None], 2), {0, 1, 2}),
    "lookup": (lambda x: x[np.arange(4), INDICES[:, 0]], {0, 1, 2}),
    "out of bounds": (
        lambda x: x.at[np.array([9, 1, 3]), np.array([0, 7, 2])].get(mode="fill", fill_value=2),
        {0, 1, 2},
    ),
    "scatter": (lambda x: x.at[:, 1].set(x[:, 0]).at[:, :, 2].add(1), {0}),
    "scatter by row": (lambda x: jax.vmap(lambda x, i: x.at[i].add(x))(x, INDICES), {0, 2}),
    "NumPy's integers": (
        lambda x: lax.transpose(x, np.array([2, 0, 1])).sum(np.int64(0)),
        {0, 1, 2},
    ),
    "edges": (lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1, ::-1], {0}),
    "dynamic": (
        lambda x: lax.dynamic_update_slice(
            x, lax.dynamic_slice(x, (1, 2, 0), (4, 2, 5)), (0, 1, 0)
        ),
        {0, 2},
    ),
    "joins": (lambda x: jnp.concatenate(jnp.split(jnp.tile(x, (1, 2, 1)), 3, 1), 2), {0}),
    "stacks": (lambda x: jnp.stack(jnp.unstack(x, axis=1), 0), {0, 2}),
    "scans": (
        lambda x: lax.cumlogsumexp(lax.cummax(lax.cummin(x.cumsum(1).cumprod(1), 1), 1), 1),
        {0, 2},
    ),
    "order": (lambda x: (jnp.sort(x, 1), lax.top_k(x, 2)), {0}),
    "windows": (
        lambda x: [
            lax.reduce_window(x, first, op, (1, 2, 1), (1, 1, 1), "SAME")
            for first, op in ((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min))
        ],
        {0, 2},
    ),
    "bits": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), {0, 1, 2}),
    "mask": (lambda x: jnp.where(jnp.tril(jnp.ones((6, 5), bool)), x, jnp.arange(5.0)), {0, 1, 2}),
    "dropout": (lambda x: x * jax.random.bernoulli(KEY, 0.5, x.shape), {0, 1, 2}),
    "keys": (per_row_keys, {0, 1, 2}),
    "softmax": (lambda x: jax.nn.softmax(jax.nn.relu(x), 1), {0, 2}),
    "batch statistics": (lambda x: x - x.mean(0), {1, 2}),
    "custom_vjp": (lambda x: clipped(x, normal(5, 5), 2.0), {0, 1, 2}),
    "its weight": (lambda x: clipped(x, x[0, :5], x[1, 1, 1]), set()),
    "mixing backward": (centers_its_cotangent, {1, 2}),
    "mixing forward": (accumulates_its_tangent, {0, 2}),
    "scan": (recurrent, set()),
    "rows of a scan": (
        lambda x: lax.scan(lambda h, r: (jnp.sin(h + r), r.sum()), jnp.zeros((6, 5)), x),
        {1, 2},
    ),
    "cond": (lambda x: lax.cond(True, lambda x: x.cumsum(0), jnp.zeros_like, x), {1, 2}),
    "checkpoint": (jax.checkpoint(lambda x: jnp.sin(x).cumsum(2)), {0, 1}),
    "barrier": (lambda x: lax.optimization_barrier((x, x.cumsum(0), normal(3))), {1, 2}),
    "no rule": (lambda x: lax.approx_max_k(x, 2)[0], set()),
    "empty": (
        lambda x: lax.associative_scan(jnp.add, x[:, :2], axis=1) + x[:, :0].sum(1, keepdims=True),
        {0, 2},
    ),
    "segments": (
        lambda x: (x[0, :3].at[INDICES].add(x), jnp.ones((4, 5)).at[INDICES].subtract(x)),
        {2},
    ),
    "segment_sum": (lambda x: jax.ops.segment_sum(x, INDICES[:, 0], 3), {0, 1, 2}),
    "other scatters": (
        lambda x: (
            x.at[INDICES[0]]
            .max(0.1)
            .at[INDICES[1]]
            .min(0.5)
            .at[1]
            .multiply(x[0], unique_indices=True)
        ),
        {1, 2},
    ),
    "depthwise": (
        lambda x: lax.conv_general_dilated(
            x, normal(12, 1, 3), (1,), "SAME", feature_group_count=6
        ),
        {0, 1},
    ),
    "fft": (lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2), {0, 1}),
    "ragged": (
        lambda x: lax.ragged_dot(x.reshape(24, 5), normal(3, 5, 2), jnp.array([7, 0, 15])),
        {0, 2},
    ),
    "diagonal": (lambda x: jax.vmap(jnp.diagonal)(x[:, :5]), {0}),
    "solve": (lambda x: jnp.linalg.solve(x.mT @ x + jnp.eye(5), x.mT), {0}),
    "many right sides": (
        lambda x: jnp.linalg.solve(normal(4, 4) + 4 * jnp.eye(4), x.reshape(4, 30)),
        {1},
    ),
    "rows of a while_loop": (lambda x: x * jax.vmap(doubled)(lax.stop_gradient(x)), {0}),
    "one while_loop": (lambda x: x * doubled(lax.stop_gradient(x)), set()),
}


def traced(name):
    def fun(x):
        return jax.tree.leaves(CASES[name][0](x * 1.5))

    return trace(fun, [normal(4, 6, 5)], {}, MemoryOptimizationConfig(), "test")


def results_and_gradient(program, recipe, x):
    def scalar(x):
        results = run_traced(program, recipe, [x])
        return sum(jnp.sin(y).sum() for y in results if y.dtype == jnp.float32) + 0.0, results

    return jax.grad(scalar, has_aux=True)(x)


@pytest.mark.parametrize("name", mostly_slow(CASES, every=2))
def test_slices_give_the_results_and_gradient_of_the_whole(name):
    assert check_every_axis(traced(name)) == CASES[name][1]


def check_every_axis(program):
    """Returns the dimensions of the argument that pass through all of the program."""
    axes, recipes, passing = axes_of(program.graph), [], set()
    (first,) = program.graph.readers[program.graph.inputs[0]]
    for axis in axis_ids(axes):
        mappings, stop = path_of(axes, axis)
        length = checked_region(axes, mappings, range(stop)).length
        if first in mappings and stop == len(program.graph.nodes):
            passing.add(mappings[first].inputs[0])
        # Slices of 2 with a remainder, or single ones, or in two blocks as on two devices.
        size, blocks = {5: (2, 1), 6: (2, 2)}.get(length, (1, 1))
        recipes += [(Slices(0, stop, axis, length, size, blocks),)] if length > 1 else []

    def every_axis(x):
        return [results_and_gradient(program, recipe, x) for recipe in [(), *recipes]]

    whole, *sliced = jax.jit(every_axis)(*program.arrays)
    for ours in sliced:
        for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(whole), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
    return passing


ELEMENTWISE = [n for n in FUZZED if primitive_named(n).is_elementwise and n not in MESH_NEEDED]


@pytest.mark.parametrize("name", mostly_slow(ELEMENTWISE, every=8))
def test_every_axis_passes_an_elementwise_operation(name):
    program = through(name)
    assert name in primitives_in(program.jaxpr.eqns)
    assert check_every_axis(program) == {0, 1, 2}


# The fuzzer's operations serve for these.
BATCHED = [
    "cholesky",
    "qr",
    "eigh",
    "eig",
    "svd",
    "schur",
    "hessenberg",
    "tridiagonal",
    "symmetric_product",
    "geqrf",
    "triangular_solve",
    "tridiagonal_solve",
    "lu_pivots_to_permutation",
    "device_put",
]
ALONG_SOME = ["reduce", "reduce_window", "select_and_scatter_add"]


def through(name):
    operation = operations(name)[0]

    def fun(x):
        x = x * 1.5
        # Among other things, this seed picks a float that has 16 bits rather than 8.
        results = operation(Scope(random.Random(1), None, KEY, True, None), x, jnp.cos(x))
        return [jnp.abs(each + 2).astype(jnp.float32) for each in jax.tree.leaves(results)]

    return trace(fun, [normal(4, 6, 5)], {}, MemoryOptimizationConfig(), "test")


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHED + ALONG_SOME)
def test_a_batch_passes_linear_algebra_and_general_reductions(name):
    passing = check_every_axis(through(name))
    assert passing >= {0, 1} if name in BATCHED else passing


def test_the_cases_cover_the_registry():
    programs = [*map(traced, CASES), *map(through, BATCHED + ALONG_SOME)]
    seen = primitives_in(eqn for program in programs for eqn in program.jaxpr.eqns)
    others = {n for n, each in PRIMITIVES.items() if each.axis_rule and not each.is_elementwise}
    collectives = {n for n in others if Trait.COMMUNICATES in PRIMITIVES[n].traits}
    assert others - seen - OWN == collectives  # The fuzzer runs those, since they need a mesh.
