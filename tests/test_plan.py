import functools
import io
import re
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, peak, temporaries, work
from benchmarks.workloads import gpt
from jaxckpt import BudgetError, ConfigError, MemoryOptimizationConfig
from tests.models import (
    assert_same_gradient,
    check_plan,
    deep,
    deep_loss,
    gradient,
    layer,
    normal,
    tied_loss,
    weights,
)


def test_the_plain_program_is_the_plan_when_it_fits(compilations):
    loss, *args = deep(depth=4)
    plan = jaxckpt.plan(loss, *args)
    assert (plan.fn, plan.overhead, len(compilations)) == (loss, 0, 1)
    assert jaxckpt.plan(loss, *args, budget=peak(gradient(loss, *args))).fn is loss


@pytest.mark.slow
def test_a_transformer_fits_half_its_temporaries_in_few_compilations(compilations):
    loss, *args = gpt(layers=4, width=64, length=64)
    plain = gradient(loss, *args)
    budget = peak(plain) - temporaries(plain) // 2
    plan = jaxckpt.plan(loss, *args, budget=budget)
    # The compiler of jax 0.10 needs more than the model says, which costs one more try.
    assert len(compilations) <= 1 + 5 + (jax.__version_info__ < (0, 11))
    assert work(plan.fn, *args) < 1.15 * work(loss, *args)
    check_plan(loss, *args, budget=budget)


@pytest.mark.slow
def test_the_quick_check_reports_the_memory_of_the_optimized_program():
    loss, *args = gpt(abstract=True, layers=2, scanned=True)
    plan = jaxckpt.plan(loss, *args, budget="min")
    options = plan.compiler_options | {"xla_backend_optimization_level": 3}
    assert peak(compile_gradient(plan.fn, *args, options=options)) == plan.peak_bytes


@pytest.mark.slow
def test_min_nests_checkpoints_within_twice_the_work():
    loss, args = tied_loss, deep(depth=32)[1:]
    assert check_plan(loss, *args) < 0.15
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert "levels deep" in str(plan)
    assert work(plan.fn, *args) <= 2 * work(loss, *args)


@pytest.mark.slow
def test_min_beats_hand_placement_where_the_model_is_far_off():
    def diffuse(x, w):
        return x + 0.1 * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0) - 2 * x) + w[0] * jnp.sin(x) * x

    def loss(step):
        return lambda params, x: (functools.reduce(step, params, x) ** 2).mean()

    args = deep(depth=12)[1:]
    by_hand = gradient(loss(jax.checkpoint(diffuse)), *args)
    assert jaxckpt.plan(loss(diffuse), *args, budget="min").peak_bytes <= peak(by_hand)


@pytest.mark.slow
def test_a_larger_budget_never_has_a_larger_overhead():
    loss, *args = deep(depth=6)
    least = jaxckpt.plan(loss, *args, budget="min")
    budgets = np.linspace(least.peak_bytes, least.baseline_bytes, 10).astype(int)
    plans = [jaxckpt.plan(loss, *args, budget=budget) for budget in budgets]
    overheads = [least.overhead] + [plan.overhead for plan in plans]
    assert overheads == sorted(overheads, reverse=True)
    assert len(set(overheads)) > 3
    assert all(plan.peak_bytes <= budget for plan, budget in zip(plans, budgets, strict=True))


def test_a_budget_that_is_too_small_names_one_that_works():
    loss, *args = deep(depth=5)
    with pytest.raises(BudgetError, match=r"f32\[512,32\] \(64.0 KiB\) at models.py:\d+") as caught:
        jaxckpt.plan(loss, *args, budget="100KiB")
    smallest = caught.value.smallest_bytes
    assert smallest <= jaxckpt.plan(loss, *args, budget="min").peak_bytes
    printed = re.search(r"works is (\S+ \S+)", str(caught.value)).group(1)
    assert jaxckpt.plan(loss, *args, budget=smallest).peak_bytes <= smallest
    assert jaxckpt.plan(loss, *args, budget=printed).overhead > 0


def test_a_budget_is_refused_when_recomputation_is_off():
    loss, *args = deep(depth=4)
    plain = peak(gradient(loss, *args))
    off = MemoryOptimizationConfig(plain - 1, enable_gradient_checkpointing=False)
    with pytest.raises(BudgetError, match="Recomputation is off") as caught:
        jaxckpt.plan(loss, *args, memory=off)
    assert caught.value.smallest_bytes == plain


def test_shapes_are_enough_however_large():
    params = [jax.ShapeDtypeStruct((32, 32), jnp.float32)] * 8
    x = jax.ShapeDtypeStruct((2**28, 32), jnp.float32)  # 32 GiB
    assert 32 * 2**30 < jaxckpt.plan(deep_loss, params, x, budget="min").peak_bytes < 400 * 2**30


def test_bytes_are_counted_for_each_device():
    loss, params, x = deep(depth=4, rows=4096)
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    budget = peak(gradient(loss, params, x)) // 8
    assert check_plan(loss, params, sharded, budget=budget) < 0.6


def test_the_function_stays_correct_under_other_shapes():
    loss, params, x = deep(depth=4)
    plan = jaxckpt.plan(loss, params, x, budget="min")
    assert_same_gradient(plan.fn, loss, params[:3], x[:7])


def test_aux_comes_through():
    def loss(params, x):
        return deep_loss(params, x), {"best": layer(x, params[0]).argmax(), "name": None}

    _, *args = deep(depth=4)
    plan = jaxckpt.plan(loss, *args, budget="min", has_aux=True)
    ours = jax.jit(jax.value_and_grad(plan.fn, has_aux=True)).lower(*args)
    ours = ours.compile(plan.compiler_options)
    assert peak(ours) == plan.peak_bytes < plan.baseline_bytes
    plain = jax.jit(jax.value_and_grad(loss, has_aux=True))(*args)
    chex.assert_trees_all_close(ours(*args), plain, rtol=1e-4, atol=1e-4)


def test_python_numbers_are_planned_as_jit_passes_them():
    def loss(params, x, scale, count, flip):
        return deep_loss(params, jnp.where(flip, -x, x) * scale) / count

    assert check_plan(loss, *deep(depth=4)[1:], 0.5, 3, True) < 0.6


def test_static_arguments_and_leaves_stay_static():
    def loss(model, x, train, depth):
        return deep_loss(model["w"][:depth], model["first"](x) if train else x)

    _, params, x = deep(depth=4)
    plan = jaxckpt.plan(
        loss, {"w": params, "first": jnp.cos, "name": "m"}, x, True, 3, budget="min"
    )

    def bound(fun):
        return lambda w, x: fun({"w": w, "first": jnp.cos, "name": "m"}, x, True, 3)

    assert (
        peak(compile_gradient(bound(plan.fn), params, x, options=plan.compiler_options))
        == plan.peak_bytes
        < plan.baseline_bytes
    )
    assert_same_gradient(bound(plan.fn), bound(loss), params, x)


def test_closed_over_arrays_count_against_the_budget():
    table = normal(512, 512)
    plan = jaxckpt.plan(lambda x: jnp.sin(x @ table).sum(), normal(1, 512))
    assert table.nbytes < plan.peak_bytes < 2.5 * table.nbytes


def test_equal_values_are_computed_once():
    def loss(params, x):
        return sum(deep_loss(params[at : at + 4], jnp.cos(x)) for at in (0, 4))

    def cosines(reuse):
        memory = MemoryOptimizationConfig(enable_tensor_reuse=reuse)
        fun = jaxckpt.remat(loss, "checkpointing", memory=memory)
        return str(jax.make_jaxpr(fun)(*deep()[1:])).count(" cos ")

    assert (cosines(True), cosines(False)) == (1, 2)


def test_values_made_from_inputs_are_made_late():
    def loss(params, x):
        offsets = [jnp.cos(x * scale) for scale in range(len(params))]
        for w, offset in zip(params, offsets, strict=True):
            x = layer(x, w) * offset
        return x.sum()

    def least(late):
        memory = MemoryOptimizationConfig("min", enable_lifetime_optimization=late)
        return jaxckpt.plan(loss, *deep(depth=12)[1:], memory=memory).peak_bytes

    assert least(True) < 0.8 * least(False)


def test_the_table_shows_what_is_kept_and_recomputed_at_the_users_lines():
    def loss(params, x):
        for w in params:
            x = layer(x[::-1], w)
        return (x**2).mean()

    table = str(jaxckpt.plan(loss, *deep(depth=4)[1:], budget="min"))
    line = layer.__code__.co_firstlineno + 1
    for fate, at in (("kept", r"test_plan.py:\d+"), ("recomputed", f"models.py:{line}")):
        assert re.search(rf"{fate} +[\d.]+ [KM]iB +\d+ +f32\[512,32\] +\w+ +{at}", table)


def test_a_loss_that_needs_the_devices_around_it_is_refused():
    def on_each_device(w, x):
        return jaxckpt.plan(lambda w: jax.lax.pmean(x @ w, "data").sum(), w).fn(w)

    with pytest.raises(jaxckpt.JaxckptError, match=r"axis of a pmap.*jaxckpt\.remat"):
        jax.pmap(on_each_device, "data")(normal(4, 2, 2), normal(4, 2, 2))


def test_a_file_name_cannot_steer_the_terminal():
    scope = {"jnp": jnp}
    exec(compile("def loss(x): return jnp.sin(jnp.exp(x)).sum()", "a\x1b[2J.py", "exec"), scope)
    assert "a\\x1b[2J.py:1" in str(jaxckpt.plan(scope["loss"], normal(4)))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    jaxckpt.plan(*deep(depth=2), budget="min")
    assert ("planning" in screen.getvalue()) == terminal


def test_a_cached_plan_compiles_nothing(compilations):
    first = jaxckpt.plan(*deep(depth=4), budget="min")
    compilations.clear()
    assert str(jaxckpt.plan(*deep(depth=4), budget="min")) == str(first)
    assert not compilations
    assert jaxckpt.plan(*deep(depth=4, rows=256), budget="min").peak_bytes < first.peak_bytes


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:40], lambda x: x[:-2] + b"11"])
def test_a_damaged_cache_entry_is_planned_again(damage, cache, compilations):
    first = jaxckpt.plan(*deep(depth=1))
    for entry in cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert jaxckpt.plan(*deep(depth=1)).peak_bytes == first.peak_bytes
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_does_no_harm(cache):
    cache.write_text("a file in the directory's place")
    assert jaxckpt.plan(*deep(depth=1)).peak_bytes > 0


@pytest.mark.parametrize(
    ("loss", "options", "says"),
    [
        (lambda x: x, {}, r"shape \(4,\).*\.mean\(\)"),
        (lambda x: (x.sum(), x), {}, "has_aux=True"),
        (lambda x: x.sum(), {"has_aux": True}, "pair"),
        (lambda x: None, {}, "Return the loss"),
        (lambda x: x.argmax(), {}, "int32"),
        (lambda x: x.sum() if x[0] > 0 else 0.0, {}, "(?s)cannot be traced.*jax.lax.cond"),
        (lambda x: np.sin(x).sum(), {}, "(?s)cannot be traced.*jax.numpy"),
    ],
)
def test_a_function_that_is_no_loss_is_explained(loss, options, says):
    with pytest.raises(jaxckpt.JaxckptError, match=says):
        jaxckpt.plan(loss, normal(4), **options)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"budget": -5}, "^budget: -5 is negative"),
        ({"budget": "2 GiBs"}, "^budget: .*'GiB'"),
        ({"budget": "minn"}, '^budget: .*"min"'),
        ({"target": "abacus"}, "^target: .*cpu"),
    ],
)
def test_a_bad_argument_is_explained(options, says):
    with pytest.raises(ConfigError, match=says):
        jaxckpt.plan(deep_loss, weights(1), normal(4, 32), **options)
