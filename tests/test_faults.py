"""A fault in the planner costs memory, and never the run."""

import re
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.primitives import PRIMITIVES
from jaxckpt._levers import ScanRuns, Segment, Slices, scan
from jaxckpt._levers.slice_loop import SliceLoop
from jaxckpt._rewrites import tidying
from jaxckpt._search.model import costs, span_memory
from jaxckpt._step.variants.microbatches import Microbatches
from jaxckpt._variants.scheduler import LeanSchedule
from tests.models import (
    EVERYTHING,
    deep,
    gradient,
    is_sliced,
    layer,
    normal,
    scanned_loss,
    tied_loss,
    weights,
)


def broken(*args, **kwargs):
    raise KeyError("a bug")


def two_towers(params, x):
    first = jnp.tanh(x @ params[0]) @ params[0].T
    first = first[::-1]
    second = jax.lax.erf(first @ params[1])
    return (second**2).mean()


ERF_LINE = f"test_faults.py:{two_towers.__code__.co_firstlineno + 3}"
TOWERS = [normal(8, 512) / 3, normal(8, 64) / 3], normal(512, 8)


def warned_once(call):
    with pytest.warns(PlannerWarning) as caught:
        result = call()
    (warning,) = caught
    message = str(warning.message)
    assert re.search(r"at \w+\.py:\d+.*Please report.*a bug", message)
    return result, message


def planned_despite_a_fault(loss, *args):
    """A plan that is right and keeps its figure, with no second warning, and the warning."""
    plan, message = warned_once(lambda: jaxckpt.plan(loss, *args, budget="min"))
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert peak(ours) == plan.peak_bytes
    assert error(ours(*args), jax.value_and_grad(loss)(*args)) < 1e-4
    assert "peak" in str(plan)
    return plan, message


def break_axes_of_erf(monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "erf", PRIMITIVES["erf"]._replace(axis_rule=broken))


def break_slices_of_erf(monkeypatch):
    body = SliceLoop.one_slice

    def fails_on_erf(loop, *args):
        if any(loop.graph.nodes[at].name == "erf" for at in loop.region.mappings):
            broken()
        return body(loop, *args)

    monkeypatch.setattr(SliceLoop, "one_slice", fails_on_erf)


@pytest.mark.parametrize("stage", ["estimate", "rewrite"])
def test_a_lever_that_fails_at_one_place_is_still_used_at_others(stage, monkeypatch):
    if stage == "estimate":
        break_axes_of_erf(monkeypatch)
    else:
        break_slices_of_erf(monkeypatch)
    plan, message = planned_despite_a_fault(two_towers, *TOWERS)
    assert f"{ERF_LINE} (erf)" in message
    assert is_sliced(plan)
    assert plan.peak_bytes < plan.baseline_bytes / 3


@pytest.mark.parametrize(
    ("owner", "name", "saves"),
    [
        (tidying, "share_equal_values", True),
        (Slices, "enclosing_moves", True),
        (Slices, "run", True),
        (costs, "seconds", False),
        (span_memory, "estimate_spans", False),
        (jax, "checkpoint", False),
    ],
)
def test_a_part_that_fails_everywhere_is_done_without(owner, name, saves, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    plan, _ = planned_despite_a_fault(*deep(depth=4))
    assert (plan.peak_bytes < plan.baseline_bytes) == saves


@pytest.mark.parametrize("stage", ["estimate", "rewrite"])
def test_a_scan_that_cannot_be_rewritten_is_left_alone(stage, monkeypatch):
    if stage == "estimate":
        monkeypatch.setattr(scan, "_splits", broken)
    else:
        monkeypatch.setattr(ScanRuns, "rebuild", broken)
    _, message = planned_despite_a_fault(scanned_loss, jnp.stack(weights(4)), normal(512, 32))
    assert "(scan)" in message


def test_a_fault_that_only_the_backward_pass_meets_is_found(monkeypatch):
    trap = jax.custom_vjp(lambda x: x)
    trap.defvjp(lambda x: (x, None), broken)
    checkpoint = jax.checkpoint

    def trapped(fun, **options):
        return lambda *args: jax.tree.map(trap, checkpoint(fun, **options)(*args))

    monkeypatch.setattr(jax, "checkpoint", trapped)
    loss, *args = deep(depth=2)
    planned_despite_a_fault(loss, *args)
    ours, _ = warned_once(lambda: gradient(jaxckpt.remat(loss, memory=EVERYTHING), *args))
    assert error(ours(*args), jax.value_and_grad(loss)(*args)) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"budget": "min", "microbatches": "auto"}])
def test_a_step_trains_despite_a_fault(settings, monkeypatch):
    monkeypatch.setattr(Segment, "run", broken)
    monkeypatch.setattr(Slices, "run", broken)
    loss, params, x = deep(depth=2, rows=64)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), memory=EVERYTHING, **settings)
    (state, _), message = warned_once(lambda: step(step.init(params), x))
    assert message.startswith("train_step: ")
    assert error(jax.tree.map(jnp.subtract, params, state.params), jax.grad(loss)(params, x)) < 1e-4


@pytest.mark.parametrize("part", ["alternatives", "estimate", "build"])
def test_a_variant_that_cannot_be_weighed_is_done_without(part, monkeypatch):
    monkeypatch.setattr(Microbatches, part, broken)
    loss, params, x = deep(depth=2, rows=64)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="min", microbatches="auto")
    plan, message = warned_once(lambda: step.plan(step.init(params), x))
    assert "splitting the batch" in message
    assert plan.peak_bytes < plan.baseline_bytes


@pytest.mark.slow
def test_a_variant_that_fails_to_compile_costs_no_lever(monkeypatch):
    args = tied_loss, weights(4), normal(512, 32)
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", "")
    monkeypatch.setattr(LeanSchedule, "suits", lambda *_: False)
    without = jaxckpt.plan(*args, budget="min")
    monkeypatch.setattr(LeanSchedule, "suits", lambda *_: True)
    monkeypatch.setattr(LeanSchedule, "compiler_options", {"a bug": True})
    plan, message = planned_despite_a_fault(*args)
    assert "rescheduling" in message
    assert plan.peak_bytes == without.peak_bytes


def test_a_rule_of_the_users_that_only_takes_the_whole_batch_is_given_that():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g.reshape(64, 32),))
    _, params, x = deep(depth=2, rows=64)

    def loss(params, x):
        return tied_loss(params, identity(x @ params[0]))

    step = jaxckpt.train_step(loss, optax.sgd(1.0), microbatches=4)
    state, _ = step(step.init(params), x)
    assert error(jax.tree.map(jnp.subtract, params, state.params), jax.grad(loss)(params, x)) < 1e-5


def test_a_fault_after_planning_costs_only_that_step_of_the_plan(monkeypatch, tmp_path):
    plan = jaxckpt.plan(two_towers, *TOWERS, budget="min")
    plan.save(tmp_path / "plan.json")
    break_slices_of_erf(monkeypatch)
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", "")
    ours, _ = warned_once(lambda: gradient(plan.fn, *TOWERS))
    assert error(ours(*TOWERS), jax.value_and_grad(two_towers)(*TOWERS)) < 1e-4
    again, _ = warned_once(lambda: jaxckpt.plan(two_towers, *TOWERS, saved=tmp_path / "plan.json"))
    assert plan.peak_bytes < again.peak_bytes < again.baseline_bytes


def test_in_these_tests_a_fault_is_an_error(monkeypatch):
    break_axes_of_erf(monkeypatch)
    with pytest.raises(PlannerWarning, match="following an axis"):
        jaxckpt.plan(two_towers, *TOWERS, budget="min")


@pytest.mark.parametrize("where", ["loss", "rule"])
def test_the_users_own_errors_reach_them_with_no_warning(where):
    identity = jax.custom_vjp(broken if where == "loss" else lambda x: x)
    identity.defvjp(lambda x: (x, None), broken)

    def loss(params, x):
        return layer(identity(layer(x, params[0])), params[1]).mean()

    _, params, x = deep(depth=2)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), memory=EVERYTHING)
    for call in (
        lambda: jaxckpt.plan(loss, params, x, budget="min"),
        lambda: jax.grad(jaxckpt.remat(loss, memory=EVERYTHING))(params, x),
        lambda: step(step.init(params), x),
    ):
        with warnings.catch_warnings(record=True, action="always") as said:
            with pytest.raises(KeyError, match="a bug"):
                call()
            assert not said
