"""Small models, and comparisons with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak, temporaries
from jaxckpt._graph.regions import Axes
from jaxckpt._graph.trace import trace
from jaxckpt._planner import rewrite
from jaxckpt._planner.recipe import Slices

EVERYTHING = jaxckpt.MemoryOptimizationConfig(checkpoint_memory_threshold=0)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def weights(depth, width=32):
    return [normal(width, width, seed=seed) / width**0.5 for seed in range(depth)]


def layer(x, w):
    return x + jax.nn.gelu(jnp.sin(x) @ w)


def deep_loss(params, x):
    for w in params:
        x = layer(x, w)
    return (x**2).mean()


def tied_loss(params, x):
    """Every layer mixes the rows, so that only recomputation can save memory."""
    for w in params:
        x = layer(jnp.roll(x, 1, 0), w)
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
        graph, axes = program.graph, Axes.of(program.graph)
        whole = [s for s in axes.threads() if axes.thread(s)[1] == len(graph.nodes)]
        seed = max(whole, key=lambda seed: len(axes.thread(seed)[0]))
        length = axes.region(axes.thread(seed)[0], range(start, len(graph.nodes))).length
        scalar = graph.outputs[0] if early else None
        step = Slices(start, len(graph.nodes), seed, length, size, ordered=True, fenced=True)
        step = step._replace(inner=inner(graph), early=scalar)
        return rewrite.run(program, (step,), program.arrays)

    return sliced


def check_plan(loss, *args, budget="min", tolerance=1e-4):
    """Plan, confirm the figures and the gradient, and return the share of temporaries left."""
    plan = jaxckpt.plan(loss, *args, budget=budget)
    plain = compile_gradient(loss, *args, options=jaxckpt.plan(loss, *args).compiler_options)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert (plan.peak_bytes, plan.baseline_bytes) == (peak(ours), peak(plain))
    assert plan.peak_bytes <= (plan.baseline_bytes if budget == "min" else budget)
    assert error(ours(*args), plain(*args)) < tolerance
    assert "peak" in str(plan)
    return temporaries(ours) / max(temporaries(plain), 1)
