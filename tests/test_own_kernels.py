"""Plans around a kernel of the user's: a `custom_vjp` that no axis passes."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak, temporaries
from jaxckpt._graph.equations import equations_of
from jaxckpt._levers import OffloadedSegment, Segment
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from tests.models import normal

LENGTH, WIDTH = 1024, 16


def by_rows(fun, *arrays):
    return jax.lax.map(lambda rows: fun(*rows), arrays, batch_size=32)


def forward(query, key):
    def row(query):
        total = jax.nn.logsumexp(key @ query)
        return jnp.exp2((key @ query - total) / jnp.log(2.0)) @ key, total

    result, totals = by_rows(row, query)
    return result, (query, key, result, totals)


def backward(kept, cotangent):
    query, key, result, totals = kept

    def add(of_key, rows):
        query, result, total, given = rows
        weights = jnp.exp(query @ key.T - total[:, None])
        of_scores = weights * (given @ key.T - (given * result).sum(1, keepdims=True))
        return of_key + of_scores.T @ query + weights.T @ given, of_scores @ key

    tiles = [x.reshape(-1, 32, *x.shape[1:]) for x in (query, result, totals, cotangent)]
    of_key, of_query = jax.lax.scan(add, jnp.zeros_like(key), tiles)
    return of_query.reshape(query.shape), of_key


kernel = jax.custom_vjp(lambda query, key: forward(query, key)[0])
kernel.defvjp(forward, backward)


def loss(layers, x):
    def layer(x, p):
        x = x + kernel(jnp.tanh(x @ p["before"]) @ p["query"], jnp.sin(x))
        return x + jnp.tanh(x @ p["up"]) @ p["down"], None

    return (jax.lax.scan(layer, x, layers)[0] ** 2).mean()


SHAPES = {"before": (WIDTH, 512), "query": (512, WIDTH), "up": (WIDTH, 512), "down": (512, WIDTH)}
ARGS = {name: normal(3, *x) / x[0] ** 0.5 for name, x in SHAPES.items()}, normal(LENGTH, WIDTH)


def forward_passes(fun, *args):
    """Nothing else has an `exp2`."""
    jaxpr = jax.make_jaxpr(jax.value_and_grad(fun))(*args)
    return sum(eqn.primitive.name == "exp2" for eqn in equations_of(jaxpr))


def test_what_is_around_it_is_sliced_and_it_runs_once():
    plain = compile_gradient(loss, *ARGS)
    saved = 85 if jax.__version_info__ < (0, 11) else 90  # That compiler needs more here.
    plan = jaxckpt.plan(loss, *ARGS, budget=peak(plain) - temporaries(plain) * saved // 100)
    assert str(plan).count("along axis 0 of f32[1024,512]") == 2
    assert forward_passes(plan.fn, *ARGS) == 1
    ours = compile_gradient(plan.fn, *ARGS, options=plan.compiler_options)
    assert error(ours(*ARGS), plain(*ARGS)) < 1e-4


@pytest.mark.parametrize("offloads", [False, True])
def test_a_checkpoint_keeps_or_offloads_its_result_once(offloads):
    def plain(x):
        return jnp.cos(kernel(jnp.tanh(x), jnp.sin(x))).sum()

    def in_segment(x, keeps=True):
        program = trace(plain, [x], {}, jaxckpt.MemoryOptimizationConfig(), "test")
        (saved,) = (node.outputs for node in program.graph.nodes if node.name == "custom_vjp_call")
        lever = functools.partial(OffloadedSegment, offloaded=saved) if offloads else Segment
        recipe = (lever(0, len(program.graph.nodes), saved, kernels=saved * keeps),)
        return run_traced(program, recipe, program.arrays)

    x = ARGS[1]
    assert forward_passes(in_segment, x) == 1
    assert forward_passes(functools.partial(in_segment, keeps=False), x) == 2
    kept = jax.eval_shape(lambda x: jax.tree.leaves(jax.vjp(in_segment, x)[1]), x)
    assert sorted(each.shape for each in kept) == [(LENGTH,), x.shape, x.shape]
    got, expected = (
        jax.jit(lambda x, f=f: jax.jvp(jax.grad(f), [x], [x]))(x) for f in (in_segment, plain)
    )
    assert error(got, expected) < 1e-4
