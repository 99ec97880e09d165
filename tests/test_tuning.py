"""`tune=True`. A clock that the tests control decides the winner, so that nothing here is timed."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxckpt
from benchmarks.measure import compile_gradient, peak, temporaries
from jaxckpt import ConfigError
from jaxckpt._search import tuning
from jaxckpt._search.graph_search import Search
from jaxckpt._search.problem import Problem
from tests.models import assert_same_gradient, normal
from tests.test_parallel import make_mesh

W, X = normal(8, 256) / 8, normal(1024, 8)


def loss(w, x):
    return jnp.sin(jnp.tanh(x @ w)).mean()


@pytest.fixture
def clock(monkeypatch):
    """A program takes `clock.seconds(its temporaries)`. By default the leanest is the fastest."""
    clock = types.SimpleNamespace(now=0, runs=[], seconds=lambda size: 1 + size / 2**20)
    call = jax.stages.Compiled.__call__

    def timed(self, *args):
        clock.runs.append(temporaries(self))
        clock.now += clock.seconds(temporaries(self))
        return call(self, *args)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", timed)
    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_the_fastest_wins_and_is_cached_and_saved(clock, compilations, tmp_path):
    plan = jaxckpt.plan(loss, W, X, budget="1GiB", tune=True)
    plain, leanest = max(clock.runs), min(clock.runs)
    assert len(set(clock.runs)) > 2 and len(clock.runs) == 5 * len(set(clock.runs))  # Three rounds.
    assert plan.overhead == pytest.approx(clock.seconds(leanest) / clock.seconds(plain) - 1, 1e-4)
    assert "less time, measured\n" in str(plan) and plan.overhead < 0
    clock.runs.clear(), compilations.clear()
    assert jaxckpt.plan(loss, W, X, budget="1GiB", tune=True).overhead == plan.overhead
    assert not clock.runs and not compilations
    plan.save(tmp_path / "plan.json")
    saved = jaxckpt.plan(loss, W, X, saved=tmp_path / "plan.json", tune=True)
    assert (saved.overhead, saved.peak_bytes, clock.runs) == (plan.overhead, plan.peak_bytes, [])
    assert temporaries(compile_gradient(saved.fn, W, X, options=saved.compiler_options)) == leanest
    assert_same_gradient(plan.fn, loss, W, X[:1000])


@pytest.mark.slow
def test_a_tie_keeps_the_plain_program_and_nothing_over_the_budget_runs(clock):
    clock.seconds = lambda size: 1 + size * 1e-9
    plan = jaxckpt.plan(loss, W, X, budget="1GiB", tune=True)
    assert plan.fn is loss and plan.overhead == 0
    clock.runs.clear()
    plan = jaxckpt.plan(loss, W, X, budget="600KiB", tune=True)
    assert 0 < max(clock.runs) < 600 * 1024 and "measured against an estimate" in str(plan)


def test_noise_in_one_round_does_not_decide(clock):
    delays = iter([0] * 7 + [50] + [0] * 99)

    def taking(seconds):
        def run():
            clock.now += seconds + next(delays)

        return run

    problem = types.SimpleNamespace(spans_processes=False)
    assert tuning.race([taking(2), taking(1), taking(4)], problem) == pytest.approx([1, 0.5, 2])


def printing(w, x):
    jax.debug.print("{}", x[0, 0])
    return loss(w, x)


def test_what_it_cannot_run_unseen_is_refused(capsys):
    with pytest.raises(ConfigError, match=r"effect at test_tuning.py:\d+ many times"):
        jaxckpt.plan(printing, W, X, tune=True)
    step = jaxckpt.train_step(printing, optax.sgd(1.0), tune=True)
    with pytest.raises(ConfigError, match=r"^train_step: tune=True would run the effect"):
        step(state := step.init(W), X)
    assert not state.params.is_deleted() and not capsys.readouterr().out
    with pytest.raises(ConfigError, match="needs real arrays"):
        jaxckpt.plan(loss, W, jax.eval_shape(lambda: X), tune=True)
    with pytest.raises(ConfigError, match="call plan outside of"):
        jax.jit(lambda x: jaxckpt.plan(lambda w: loss(w, x), W, tune=True))(X)
    with pytest.raises(ConfigError, match=r"^tune: "):
        jaxckpt.plan(loss, W, X, tune="yes")


@pytest.mark.parametrize("check_is_in_rule", [False, True])
def test_a_check_does_not_hide_an_effect_of_the_backward_pass(check_is_in_rule):
    def check(x):
        checkify.check(x[0, 0] < 99, "too large")
        return x

    logged = jax.custom_vjp(check if check_is_in_rule else lambda x: x)
    logged.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.print("{}", g[0, 0]) or g,))

    def layers(w, x):
        def layer(h, _):
            return logged(jnp.tanh(h if check_is_in_rule else check(h))), None

        return jax.lax.scan(layer, x @ w, length=2)[0].mean()

    step = jaxckpt.train_step(layers, optax.sgd(1.0), tune=True)
    with pytest.raises(ConfigError, match="would run the effect"):
        step(step.init(W), X)


def checked(w, x, key):
    checkify.check(x[0, 0] < 99, "too large")
    return loss(w, x)


def noisy(w, x, key):
    return loss(w * jax.random.normal(key, w.shape), x)


@pytest.mark.parametrize(
    ("fun", "has_room", "devices"),
    [
        (noisy, False, 0),
        pytest.param(noisy, True, 0, marks=pytest.mark.slow),
        pytest.param(noisy, False, 2, marks=pytest.mark.slow),
        pytest.param(checked, True, 0, marks=pytest.mark.slow),
    ],
)
def test_a_step_is_tuned_once_and_trains_as_an_untuned_one(
    fun, has_room, devices, clock, monkeypatch
):
    if not has_room:
        monkeypatch.setattr(Problem, "device_budget", lambda self: 0)
    mesh, states = make_mesh(devices) if devices else None, []
    for tune in (False, True):
        step = jaxckpt.train_step(
            fun, optax.adam(0.1, eps=1e-3), budget="1GiB", mesh=mesh, tune=tune
        )
        state = step(step.init(W, key=jax.random.key(0), batch=X), X)[0]
        runs = len(clock.runs)
        states.append(step(state, X)[0])
        assert len(clock.runs) == runs + 1
    plan = step.plan(states[1], X)
    assert plan.overhead < 0 and peak(step.compile(states[1], X)) == plan.peak_bytes
    assert states[1].step == 2 and states[0].key == states[1].key
    np.testing.assert_allclose(states[1].params, states[0].params, atol=1e-5)


def test_a_batch_like_an_earlier_one_needs_no_search(compilations, monkeypatch):
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="400KiB")
    state = step(step.init(W), X)[0]
    monkeypatch.setattr(Search, "options", None)
    for rows, is_plain in [(768, False), (2048, False), (64, True)]:
        compilations.clear()
        before = jnp.copy(state.params)
        state = step(state, x := normal(rows, 8))[0]
        assert len(compilations) <= 1 + is_plain  # On the CPU, a search compiles its winner again.
        np.testing.assert_allclose(before - state.params, jax.grad(loss)(before, x), atol=1e-6)
        plan = step.plan(state, x)
        assert peak(step.compile(state, x)) == plan.peak_bytes <= 400 * 1024
        assert (plan.peak_bytes == plan.baseline_bytes) == is_plain


def watching(seen):
    def update(updates, state, params=None):
        jax.debug.callback(seen.append, updates[0])
        return updates, state

    return optax.chain(optax.GradientTransformation(lambda _: (), update), optax.adam(0.1))


def test_an_optimizers_effect_is_run_neither_for_tuning_nor_for_a_skipped_update():
    seen, params = [], [jnp.ones(())] * 16

    def fun(ws, x):
        return sum(ws) * x.mean()

    step = jaxckpt.train_step(fun, watching(seen), tune=True)
    with pytest.raises(ConfigError, match="an effect of the optimizer"):
        step(step.init(params), X)
    step = jaxckpt.train_step(fun, watching(seen))
    assert step(step.init(params), X * jnp.nan)[1]["skipped"]
    jax.effects_barrier()
    assert not seen


def test_an_interrupt_hands_back_the_state_that_tuning_took(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Problem, "device_budget", lambda self: 0)
    monkeypatch.setattr(tuning, "race", interrupt)
    step = jaxckpt.train_step(loss, optax.sgd(0.1), budget="1GiB", tune=True)
    with pytest.raises(KeyboardInterrupt) as raised:
        step(step.init(W), X[:8])
    np.testing.assert_array_equal(raised.value.state.params, W)


@pytest.mark.slow
def test_a_shorter_batch_of_wide_rows_runs_plain_where_that_fits():
    def planned_for(*rows, budget):
        step = jaxckpt.train_step(loss, optax.sgd(1.0), budget=budget)
        state = step.init(jax.ShapeDtypeStruct((1024, 256), "float32"))
        return [step.plan(state, jax.ShapeDtypeStruct((n, 1024), "float32")) for n in rows][-1]

    plain = planned_for(1600, budget="1GiB").peak_bytes
    assert planned_for(1750, 1600, budget=plain).overhead == 0


def test_a_smaller_batch_runs_plain_unless_tuning_saw_that_lose(clock):
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="700KiB", tune=True)
    assert "against an estimate" in str(step.plan(state := step.init(W), X))
    assert step.plan(state, X[:272]).overhead == 0


@pytest.mark.slow
def test_a_smaller_batch_follows_a_plan_tuned_with_no_budget_whether_saved_or_not(clock, tmp_path):
    step = jaxckpt.train_step(loss, optax.sgd(1.0), tune=True)
    (tuned := step.plan(state := step.init(W), X)).save(path := tmp_path / "plan.json")
    steps = step, jaxckpt.train_step(loss, optax.sgd(1.0), saved=path)
    live, saved = (each.plan(state, X[:768]) for each in steps)
    assert live.overhead == saved.overhead == tuned.overhead < 0
    assert live.peak_bytes == saved.peak_bytes and "budget of" not in f"{live}{saved}"


@pytest.mark.slow
def test_a_small_first_batch_does_not_use_up_the_tuning(clock):
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="1GiB", tune=True)
    state = step(step(step.init(W), X[:2])[0], X)[0]
    assert "less time, measured" in str(step.plan(state, X))
    clock.runs.clear()
    assert step(state, normal(2048, 8))[0].step == 3 and len(clock.runs) == 1


def test_a_plan_that_cannot_be_tuned_yet_says_so(monkeypatch):
    monkeypatch.setattr(Problem, "device_budget", lambda self: 0)
    step = jaxckpt.train_step(loss, optax.sgd(0.1), budget="1GiB", tune=True)
    with pytest.warns(UserWarning, match="not tuned yet.*Call the step once"):
        step.plan(step.init(W), X[:8])
