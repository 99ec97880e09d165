"""What the model charges a GPU for. `benchmarks/frontiers.py` checks its figures."""

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.model.costs import Profiler
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import Target

H100 = HARDWARE["gpu-h100"]


def seconds(fun, *shapes):
    args = [jax.ShapeDtypeStruct(each, jnp.bfloat16) for each in shapes]
    graph = trace(fun, args, {}, jaxckpt.MemoryOptimizationConfig(), "test").graph
    profiler = Profiler(Target("gpu-h100", H100, (), present=False))
    return profiler.profile(graph, set(graph.inputs), set(graph.outputs)).gradient_seconds


def test_a_large_matmul_takes_its_arithmetic():
    expected = 3 * 2 * 8192**3 / H100.flops_per_second
    assert seconds(jnp.matmul, (8192, 8192), (8192, 8192)) == pytest.approx(expected, rel=0.01)


def test_a_chain_of_cheap_operations_is_one_kernel():
    shape = 8192, 8192
    assert seconds(lambda x: jnp.sin(2 * x + 1) * x, shape) == pytest.approx(
        seconds(jnp.sin, shape)
    )


def test_thin_trips_pay_for_their_launches():
    def in_trips(w, x):
        return jax.lax.map(lambda rows: rows @ w, x)

    thick, thin = (seconds(in_trips, (256, 256), (n, 2**16 // n, 256)) for n in (2, 1024))
    assert thin > 1024 * 3 * H100.launch_seconds("dot_general") > 20 * thick
