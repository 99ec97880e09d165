"""What makes planning quick: fewer candidates, and compilations that run meanwhile."""

import sys
import threading
import types

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from benchmarks.workloads import gpt
from jaxckpt._plan import outcome_of
from jaxckpt._search import compiler
from jaxckpt._search.graph_search import Search
from jaxckpt._search.ladder import worth_compiling
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.problem import Candidate
from jaxckpt._targets.target import find_target
from tests.models import normal

MIB = 2**20
W, X = normal(8, 256) / 8, normal(1024, 8)


def loss(w, x):
    return jnp.sin(jnp.tanh(x @ w)).mean()


def test_a_candidate_gives_way_to_a_leaner_one_only_at_the_same_work():
    problem = types.SimpleNamespace(
        gradient_flops=1000,
        relative_time=lambda x: 1 + x.estimate.seconds + x.estimate.peak / 100,
        program=types.SimpleNamespace(target=find_target()),
    )
    pool = {
        "slow": Estimate(peak=1, seconds=0.5, flops=100),
        "more work": Estimate(peak=5, seconds=0.1, flops=100),
        "lean": Estimate(peak=10, seconds=0.08, flops=10),
        "roomy": Estimate(peak=20, seconds=0.05),
        "plain": Estimate(peak=40),
    }
    kept = worth_compiling([Candidate(x, name) for name, x in pool.items()], problem)
    assert [each.choice for each in kept] == ["slow", "more work", "lean", "plain"]


def test_on_the_cpu_memory_that_saves_no_work_is_left_unused(compilations):
    x = jax.ShapeDtypeStruct((2**17, 8), "float32")
    plan = jaxckpt.plan(loss, W, x, budget="100MiB")
    assert plan.baseline_bytes > 100 * MIB and plan.peak_bytes < 50 * MIB
    assert len(compilations) == 2


def test_the_plan_is_the_same_with_cores_to_spare(monkeypatch, compilations):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", "")
    choices, counts = [], []
    for has_cores in (False, True):
        monkeypatch.setattr(compiler, "has_cores_for_two", lambda has=has_cores: has)
        monkeypatch.setattr(compiler, "_MOST_AT_ONCE", 99)
        compilations.clear()
        choices.append(outcome_of(jaxckpt.plan(loss, W, X, budget="400KiB")).choice)
        counts.append(len(compilations))
    assert choices[0] == choices[1] and counts[0] < counts[1]


def test_an_error_in_the_background_is_raised_as_it_came(monkeypatch):
    threads = []

    def fail(self, *args):
        threads.append(threading.current_thread())
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: the user's kernel")

    monkeypatch.setattr(jax.stages.Lowered, "compile", fail)
    with pytest.raises(jax.errors.JaxRuntimeError, match="the user's kernel"):
        jaxckpt.plan(loss, W, X, budget="min")
    assert threads[0] is not threading.current_thread()


def test_tiles_are_searched_before_the_plain_program_is_waited_for(monkeypatch):
    events, options, measure = [], Search.options, compiler.Compiler.measure

    def searching(self, profile, context):
        events.append("tiles" if "attention" in {x.name for x in profile.graph.nodes} else "other")
        return options(self, profile, context)

    def waiting(self, choice):
        events.append("wait")
        return measure(self, choice)

    monkeypatch.setattr(Search, "options", searching)
    monkeypatch.setattr(compiler.Compiler, "measure", waiting)
    size = {"layers": 1, "width": 16, "heads": 1, "length": 2048, "rows": 1, "vocabulary": 16}
    jaxckpt.plan(*gpt(abstract=True, **size), budget="min")
    assert events.index("tiles") < events.index("wait")


@pytest.mark.parametrize(
    ("shell", "is_shown"),
    [(None, False), (types.SimpleNamespace(), False), (types.SimpleNamespace(kernel=1), True)],
    ids=["only imported", "a script under IPython", "a notebook"],
)
def test_progress_shows_in_a_notebook_and_not_in_a_log(shell, is_shown, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    jaxckpt.plan(loss, W, X)
    assert ("jaxckpt: planning, compilation 1" in capsys.readouterr().err) == is_shown


def test_a_shorter_batch_takes_slices_that_leave_no_remainder_to_compile(compilations):
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="700KiB", microbatches=1)
    state, short = step.init(W), X[:1000]
    (planned,) = outcome_of(step.plan(state, X)).choice.recipe
    assert 1000 % planned.size
    before = len(compilations)
    text = step.compile(state, short).as_text()
    assert len(compilations) == before + 1
    assert f"f32[{1000 % planned.size},256]" not in text
    expected = W - jax.grad(loss)(W, short)
    assert jnp.allclose(step(state, short)[0].params, expected, atol=1e-6)
