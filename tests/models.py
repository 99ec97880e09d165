"""Small models, and comparisons with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak, temporaries
from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import axis_ids, path_of
from jaxckpt._axes.regions import checked_region
from jaxckpt._levers.along_axis import AlongAxis
from jaxckpt._levers.slices import Slices
from jaxckpt._plan import outcome_of
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.lever import uses
from jaxckpt._search.run_recipe import run_traced
from tests.fuzz.recipes import watching

EVERYTHING = jaxckpt.MemoryOptimizationConfig(checkpoint_memory_threshold=0)


def mostly_slow(cases, every):
    """Parameters for a test, of which the quick run takes only one in `every`."""
    return [
        pytest.param(x, marks=[pytest.mark.slow] * bool(at % every)) for at, x in enumerate(cases)
    ]


def _draw(shape, seed):
    """NumPy makes inputs, since JAX compiles each operation that it runs."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def normal(*shape, seed=0):
    return jnp.asarray(_draw(shape, seed))


def weights(depth, width=32):
    return [jnp.asarray(_draw((width, width), seed) / width**0.5) for seed in range(depth)]


def layer(x, w):
    return x + jax.nn.gelu(jnp.sin(x) @ w)


def deep_loss(params, x):
    for w in params:
        x = layer(x, w)
    return (x**2).mean()


def tied_loss(params, x):
    """Every layer mixes the rows, so that only recomputation can save memory."""
    for w in params:
        x = layer(jnp.roll(x, len(x) // 2, 0), w)
    return (x**2).mean()


def scanned_loss(stack, x):
    return (jax.lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0] ** 2).mean()


def deep(depth=8, rows=512):
    return deep_loss, weights(depth), normal(rows, 32)


def gradient(fun, *args):
    return compile_gradient(fun, *args, options=jaxckpt.compiler_options())


def assert_same_gradient(ours, plain, *args, tolerance=1e-4):
    assert error(gradient(ours, *args)(*args), gradient(plain, *args)(*args)) < tolerance


def in_slices(fun, size, early=False, inner=lambda graph: (), start=0):
    """`fun`, in slices of its longest axis that passes through all of it from node `start`."""

    def sliced(*args):
        program = trace(fun, args, {}, jaxckpt.MemoryOptimizationConfig(), "test")
        graph, axes = program.graph, axes_of(program.graph)
        paths = {axis: path_of(axes, axis) for axis in axis_ids(axes)}
        whole = [axis for axis in paths if paths[axis].stop == len(graph.nodes)]
        axis = max(whole, key=lambda axis: len(paths[axis].mappings))
        length = checked_region(axes, paths[axis].mappings, range(start, len(graph.nodes))).length
        more = {"inner": inner(graph), "early": graph.outputs[0] if early else None}
        lever = Slices(
            start, len(graph.nodes), axis, length, size, ordered=True, fenced=True, **more
        )
        with watching() as (fired, _):
            results = run_traced(program, (lever,), program.arrays)
        assert "slices" in fired, "A span that cannot be sliced runs as a checkpoint."
        return results

    return sliced


def recipe_of(plan):
    return outcome_of(plan).choice.recipe


def is_sliced(plan):
    return uses(recipe_of(plan), AlongAxis)


def check_plan(loss, *args, budget="min", tolerance=1e-4, sliced=False):
    """Plan, confirm the figures and the gradient, and return the share of temporaries left."""
    plan = jaxckpt.plan(loss, *args, budget=budget)
    assert is_sliced(plan) or not sliced
    lowered = jax.jit(jax.value_and_grad(loss)).lower(*args)
    has_checkpoints = "optimization_barrier" in lowered.as_text()
    plain = lowered.compile(jaxckpt.compiler_options() if has_checkpoints else None)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert (plan.peak_bytes, plan.baseline_bytes) == (peak(ours), peak(plain))
    assert plan.peak_bytes <= (plan.baseline_bytes if budget == "min" else budget)
    assert error(ours(*args), plain(*args)) < tolerance
    assert "peak" in str(plan)
    return temporaries(ours) / max(temporaries(plain), 1)


def wide_loss(params, x):
    for w in params:
        x = x + jnp.tanh(x @ w)
    return (x**2).mean()


def wide(depth=12, width=128, rows=8):
    """Weights, and not activations, fill the memory."""
    return wide_loss, weights(depth, width), normal(rows, width, seed=99)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def small_transformer(rows, length, width=64, key_heads=4, hidden=256, layers=2):
    """The weights of `transformer_loss`, which has four heads of queries, and some tokens."""
    keys = width // 4 * key_heads
    shapes = {"q": (width, width), "k": (width, keys), "v": (width, keys), "o": (width, width)}
    shapes |= {"up": (width, hidden), "down": (hidden, width)}
    stacks = {
        name: normal(layers, *shape, seed=seed) / shape[0] ** 0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }
    tokens = np.random.default_rng(0).integers(0, 32, (rows, length + 1), np.int32)
    return {"embed": normal(32, width) / 4, "layers": stacks}, tokens


def transformer_loss(params, tokens):
    def block(x, w):
        depth = x.shape[-1] // 4
        q, k, v = ((x @ w[name]).reshape(*x.shape[:2], -1, depth) for name in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        return x + jnp.tanh(x @ w["up"]) @ w["down"], None

    x, _ = jax.lax.scan(block, params["embed"][tokens[:, :-1]], params["layers"])
    scores = jax.nn.log_softmax(x @ params["embed"].T)
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()
