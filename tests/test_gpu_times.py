"""What the model charges a GPU for. `benchmarks/frontiers.py` checks its figures."""

import jax
import jax.numpy as jnp
import pytest
from jax.stages import Lowered

import jaxckpt
from benchmarks.workloads import convolve, gpt
from jaxckpt._plan import outcome_of
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.model.costs import Profiler
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import UNTIMED, Target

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


def test_a_narrow_convolution_is_slower_for_its_arithmetic():
    wide, narrow = (
        seconds(convolve, (64, n, 64, c), (3, 3, c, c)) for n, c in [(4, 256), (1024, 16)]
    )
    assert 10 < narrow / wide < 20


@pytest.mark.parametrize(("budget", "untimed"), [("1GiB", [False]), ("min", [True, False])])
def test_only_a_program_that_may_run_has_its_kernels_timed(budget, untimed, monkeypatch):
    options, compile = [], Lowered.compile
    monkeypatch.setattr(Target, "times_kernels", True)
    monkeypatch.setattr(Lowered, "compile", lambda x, own: options.append(own) or compile(x, own))
    jaxckpt.plan(*gpt(layers=1, width=32, length=32, abstract=True), budget=budget)
    assert [UNTIMED.items() <= x.items() for x in options][:2] == untimed


def test_a_plain_program_that_is_chosen_after_all_is_measured_as_it_runs(monkeypatch):
    monkeypatch.setattr(Target, "times_kernels", True)
    monkeypatch.setattr("jaxckpt._search.fit._expects_plain", lambda *_: False)
    outcome = outcome_of(jaxckpt.plan(lambda x: jnp.sin(x).sum(), jnp.ones(4), budget="1GiB"))
    assert outcome.choice == outcome.problem.plain
    assert not UNTIMED.items() <= outcome.compiler.listing(outcome.choice)._options.items()
