"""What a real device's allocator and compiler say, and what the search makes of it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from benchmarks.measure import peak
from jaxckpt import BudgetError, _compat
from jaxckpt._plan import outcome_of
from jaxckpt._targets import hardware
from jaxckpt._targets.target import Target, find_target
from tests.models import deep, normal

AUTOTUNER = "INTERNAL: Autotuning failed for HLO: dot with error: Out of memory while allocating"
VMEM = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem. Scoped allocation of 17.00M"


def refusing(monkeypatch, text, refuses=lambda size: size > 2**20):
    original = jax.stages.Lowered.compile

    def compile_or_refuse(self, *options, **keywords):
        compiled = original(self, *options, **keywords)
        if refuses(peak(compiled)):
            raise jax.errors.JaxRuntimeError(text)
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_refuse)


@dataclasses.dataclass
class Card:
    stats: dict
    process_index: int = 0

    def memory_stats(self):
        return self.stats


def gpus(*stats):
    cards = tuple(map(Card, stats))
    return dataclasses.replace(find_target(), hardware=hardware.HARDWARE["gpu-t4"], devices=cards)


def test_the_devices_budget_is_its_limit_less_what_else_is_in_use():
    target = gpus(*({"bytes_limit": 1000, "bytes_in_use": used} for used in (100, 300)))
    assert target.memory_limit(resident=100) == 800


@pytest.mark.parametrize(("to_place", "budget"), [(0, 700), (20, 720), (200, 750)])
def test_the_gaps_in_a_pool_count_only_for_arrays_that_are_yet_to_be_made(to_place, budget):
    pool = {"bytes_limit": 750, "pool_bytes": 750}
    target = gpus(pool | {"bytes_in_use": 400, "largest_free_block_bytes": 300})
    assert target.memory_limit(400, to_place) == budget


@pytest.mark.parametrize(
    ("preallocate", "stats", "budget"),
    [
        ("true", {"bytes_limit": 750, "pool_bytes": 750}, 750),
        ("true", {"bytes_limit": 1000, "pool_bytes": 750}, 750),  # A pool that may grow.
        ("false", {"bytes_limit": 750, "pool_bytes": 2}, 750),
        ("false", {"bytes_limit": 0}, hardware.HARDWARE["gpu-t4"].memory_bytes),  # cuda_async.
        ("true", None, hardware.HARDWARE["gpu-t4"].memory_bytes),  # The platform's allocator.
    ],
)
def test_the_devices_budget_under_each_policy(preallocate, stats, budget, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    assert gpus(stats).memory_limit() == budget


def test_closed_over_weights_are_not_counted_twice(monkeypatch):
    table = normal(512, 512)
    monkeypatch.setattr(Target, "memory_limit", lambda _, resident=0, to_place=0: 2**30 + resident)
    plan = jaxckpt.plan(lambda w: (w @ table).sum(), jax.ShapeDtypeStruct((512,), jnp.float32))
    counted = table.nbytes if _compat.counts_closed_over_arrays() else 0
    assert outcome_of(plan).budget == 2**30 + counted


def test_a_tpus_figure_is_the_baseline(monkeypatch):
    refusing(monkeypatch, "RESOURCE_EXHAUSTED: for HLO temporaries (2.00M)")
    plan = jaxckpt.plan(*deep(depth=4, rows=1024), budget="1GiB")
    assert plan.peak_bytes <= 2**20 and plan.baseline_bytes == 2 * 2**20  # Arguments included.
    assert "which the compiler refuses" in str(plan)


@pytest.mark.parametrize("budget", ["min", "1GiB"])
def test_a_refusal_with_no_figure_is_a_step_of_the_search_and_is_not_cached(budget, monkeypatch):
    with monkeypatch.context() as patch:
        refusing(patch, AUTOTUNER, lambda size: size > 2**19)
        assert jaxckpt.plan(*deep(depth=4, rows=1024), budget=budget).peak_bytes <= 2**19
    assert jaxckpt.plan(*deep(depth=4, rows=1024), budget="1GiB").overhead == 0


def test_a_refused_plan_is_never_the_leanest(monkeypatch):
    least = jaxckpt.plan(*deep(depth=4, rows=1024), budget="min").peak_bytes
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", "")
    refusing(monkeypatch, VMEM, lambda size: size <= least)
    plan = jaxckpt.plan(*deep(depth=4, rows=1024), budget="min")
    assert least < plan.peak_bytes < plan.baseline_bytes


def test_an_overflow_of_vmem_shows_the_compilers_message(monkeypatch):
    refusing(monkeypatch, VMEM, lambda size: True)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"vmem\. Scoped allocation of 17"):
        jaxckpt.plan(*deep(depth=2), budget="1MiB")


@pytest.mark.slow
def test_an_overflow_of_the_host_shows_the_compilers_message(monkeypatch):
    text = "RESOURCE_EXHAUSTED: Ran out of memory in memory space host. Used 2.00M of 1.00M host."
    refusing(monkeypatch, text)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Used 2\.00M of 1\.00M host"):
        jaxckpt.plan(*deep(depth=4, rows=1024), budget="1GiB")
    monkeypatch.undo()
    refusing(monkeypatch, text, lambda size: size <= 2**20)
    with pytest.raises(BudgetError, match=r"host's memory ran out.*Used 2\.00M of 1\.00M host"):
        jaxckpt.plan(*deep(depth=4, rows=1024), budget="500KiB")


@pytest.mark.parametrize("budget", ["min", "1KiB", "1GiB"])
def test_a_device_that_refuses_every_plan_is_said_to_take_no_budget(budget, monkeypatch):
    refusing(monkeypatch, "RESOURCE_EXHAUSTED: for HLO temporaries (2.00M)", lambda size: True)
    with pytest.raises(BudgetError, match=r"no budget works on cpu.*more or larger devices"):
        jaxckpt.plan(*deep(depth=2), budget=budget)


def test_a_device_that_is_too_small_for_every_plan_is_said_to_take_no_budget(monkeypatch):
    cpu = dataclasses.replace(hardware.HARDWARE["cpu"], memory_bytes=2**16)
    monkeypatch.setitem(hardware.HARDWARE, "cpu", cpu)
    with pytest.raises(BudgetError, match=r"no budget works on cpu.*exceeds its 64"):
        jaxckpt.plan(*deep(depth=2), budget="1KiB")


@jax.custom_vjp
def unit_cotangent(x):
    return x


unit_cotangent.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))


@pytest.mark.parametrize(
    ("mix", "expected"),
    [
        (
            jax.checkpoint(lambda z: jnp.sort(jnp.sort(z, 0), 1)),
            r"because of sort at test_refusals",
        ),
        (unit_cotangent, r"because of unit_cotangent at test_refusals.*without that rule"),
    ],
)
def test_a_refusal_names_the_users_operation(mix, expected):
    def loss(w, x):
        return jnp.sum(mix(jnp.tanh(x @ w)) ** 2)

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 64), (64, 8)])
    with pytest.raises(jaxckpt.BudgetError, match=expected) as refused:
        jaxckpt.plan(loss, *shapes, budget=5000)
    assert not any(name in str(refused.value) for name in ("remat2", "custom_vjp_call", "barrier"))
