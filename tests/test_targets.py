"""Planning for hardware that is not there. The compilers' own tests are in `on_target.py`."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import pallas

import jaxckpt
from benchmarks.measure import error, peak
from jaxckpt import BudgetError, ConfigError
from jaxckpt._levers.offload import OffloadedSegment
from jaxckpt._levers.slices import Slices
from jaxckpt._plan import outcome_of
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.lever import uses
from jaxckpt._search.measurements import Memory
from jaxckpt._step.variants.microbatches import Microbatches
from jaxckpt._step.variants.streaming import Streaming
from jaxckpt._targets import hardware
from jaxckpt._targets.target import Target, _kind_of
from tests.models import (
    assert_same_gradient,
    check_plan,
    deep,
    gradient,
    layer,
    normal,
    scanned_loss,
    weights,
)

INSTALLED = {
    "tpu": importlib.util.find_spec("libtpu") is not None,
    "cuda": any("cuda" in p.name for p in importlib.metadata.entry_points(group="jax_plugins")),
}
TARGETS = [("tpu-v5e", "tpu"), ("gpu-h100", "cuda")]


@pytest.mark.parametrize(("target", "extra"), TARGETS)
def test_the_real_compiler_confirms_plans(target, extra):
    if not INSTALLED[extra]:
        pytest.skip(f"the compiler is not installed: jaxckpt[{extra}]")
    # A compiler reads its environment once, so it gets a process of its own.
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.on_target", target]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment)
    assert done.returncode == 0


@pytest.mark.parametrize(("target", "extra"), TARGETS)
def test_a_missing_compiler_names_its_extra(target, extra, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    with pytest.raises(ConfigError, match=rf"jaxckpt\[{extra}\]"):
        jaxckpt.target_devices(target)


@pytest.mark.parametrize(
    ("target", "says"), [("tpu-v5", "cpu, tpu-v4.*gpu-b200. Did you mean"), ("tpu-v4:two", "2x4")]
)
def test_an_unknown_target_lists_the_known_ones(target, says):
    with pytest.raises(ConfigError, match=says):
        jaxckpt.train_step(jnp.vdot, optax.sgd(1.0), target=target)


@pytest.mark.parametrize(
    ("device_kind", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "gpu-a100-80gb"),
        ("NVIDIA A100 80GB PCIe", "gpu-a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "gpu-a100"),
        ("NVIDIA A10G", "gpu-a10g"),
        ("NVIDIA L4", "gpu-l4"),
        ("NVIDIA L40S", "gpu-l40s"),
        ("NVIDIA H200", "gpu-h200"),
        ("NVIDIA B200", "gpu-b200"),
        ("TPU v6 lite", "tpu-v6e"),
        ("TPU7x", "tpu-v7x"),
    ],
)
def test_a_device_is_known_by_its_name(device_kind, name):
    assert _kind_of(types.SimpleNamespace(device_kind=device_kind)) == name
    assert hardware.is_same_hardware(device_kind, name)  # As older plan files have it.


def test_a_pallas_kernel_for_an_absent_tpu_is_written_as_for_export():
    """It fails if JAX drops the hook. `on_target.py` compiles such a kernel."""
    from jax._src.tpu_custom_call import get_ir_version

    def version(for_export):
        compiler = types.SimpleNamespace(platform_version="")
        module = types.SimpleNamespace(get_backend=lambda optional: compiler)
        context = types.SimpleNamespace(is_forward_compat=lambda: for_export, module_context=module)
        return get_ir_version(context)

    if jax.__version_info__ < (0, 11):
        pytest.skip("this release goes by the compiler's date")
    with Target("tpu-v5e", hardware.HARDWARE["tpu-v5e"], (), present=False).lowering():
        assert version(for_export=False) == version(for_export=True)
    assert version(for_export=False) is None


def test_offloading_on_the_cpu_is_said_to_save_nothing():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")

    def loss(params, x):
        for w in params:
            x = jax.checkpoint(layer, policy=policy)(x, w)
        return x.sum()

    plan = jaxckpt.plan(loss, *deep(depth=2)[1:])
    assert "saves nothing on this back end" in str(plan)
    assert (plan.host_bytes, plan.peak_bytes) == (0, peak(gradient(loss, *deep(depth=2)[1:])))


@pytest.mark.parametrize(
    ("scanned", "microbatches"),
    [(True, 1), *(pytest.param(False, n, marks=pytest.mark.slow) for n in (1, "auto"))],
)
def test_an_offloading_step_computes_the_plain_update(scanned, microbatches, monkeypatch, tmp_path):
    """The CPU runs such programs though it gains nothing, so here the planner is told it does."""
    cpu = dataclasses.replace(hardware.HARDWARE["cpu"], host_bytes_per_second=1e12)
    monkeypatch.setitem(hardware.HARDWARE, "cpu", cpu)

    def favouring_every_means(self, choice):
        size = 10**6 // (1 + len(choice.variants) + uses(choice.recipe, OffloadedSegment))
        return Memory(size, size), 0

    monkeypatch.setattr(Compiler, "_compile", favouring_every_means)
    monkeypatch.setattr(Slices, "suits", lambda _: False)  # They leave nothing to offload.
    monkeypatch.setattr(
        Microbatches, "alternatives", lambda _: [Microbatches(2)] * (microbatches == "auto")
    )
    loss, params, x = deep(rows=1024)
    loss, params = (scanned_loss, jnp.stack(params)) if scanned else (loss, params)
    tx = optax.sgd(1.0, momentum=0.5)
    step = jaxckpt.train_step(loss, tx, budget="min", microbatches=microbatches)
    state, opt_state, gradient = step.init(params), tx.init(params), jax.jit(jax.grad(loss))
    plan = step.plan(state, x)
    recipe, variants = outcome_of(plan).choice
    assert "offloaded" in str(plan)
    assert uses(recipe, OffloadedSegment)
    assert any(isinstance(variant, Streaming) for variant in variants)
    assert (Microbatches(2) in variants) == (microbatches == "auto")
    plan.save(tmp_path / "plan.json")
    step = jaxckpt.train_step(loss, tx, saved=tmp_path / "plan.json", microbatches=microbatches)
    assert outcome_of(step.plan(state, x)).choice == (recipe, variants)
    for _ in range(2):
        state, _ = step(state, x / 9)
        updates, opt_state = tx.update(gradient(params, x / 9), opt_state)
        params = optax.apply_updates(params, updates)
    assert error(state.params, params) < 1e-4
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state.opt_state)} == {
        "pinned_host"
    }


@pytest.mark.slow
def test_a_pallas_kernel_and_attention_are_recomputed_unbroken():
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.sin(x_ref[...])

    @jax.custom_vjp
    def sine(x):
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))

    def loss(params, x):
        for w in params:
            heads = sine(x @ w).reshape(4, 64, 4, 8)
            x = x + jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(
                x.shape
            )
        return (x**2).mean()

    assert check_plan(loss, weights(6), normal(256, 32)) < 0.6


def test_a_saved_plan_is_used_with_no_search(tmp_path, compilations, monkeypatch):
    loss, *args = deep(depth=4, rows=1024)
    made = jaxckpt.plan(loss, *args, budget="1MiB")
    made.save(tmp_path / "plan.json")
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", "")
    compilations.clear()
    loaded = jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json")
    assert (str(loaded), len(compilations)) == (str(made), 1)
    assert_same_gradient(loaded.fn, loss, *args)
    with pytest.raises(BudgetError, match=r"plan\.json"):
        jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json", budget="100KiB")


def test_a_plan_of_format_1_still_opens():
    def loss(ws, x):
        for w in ws:
            x = jax.lax.sin(jax.lax.dot(x, w))
        return jax.lax.reduce_sum(x, (0, 1))

    args = deep()[1:]
    plan = jaxckpt.plan(loss, *args, saved=Path(__file__).with_name("plan_format_1.json"))
    assert plan.peak_bytes <= 800 * 1024 < plan.baseline_bytes
    assert_same_gradient(plan.fn, loss, *args)


def test_a_saved_step_is_refused_for_other_shapes_or_another_program(tmp_path):
    (loss, params, x), path = deep(depth=3), tmp_path / "step.json"
    step = jaxckpt.train_step(loss, optax.adam(1.0), budget="300KiB", microbatches="auto")
    step.plan(state := step.init(params), x).save(path)

    def plan(loss, x):
        return jaxckpt.train_step(loss, optax.adam(1.0), saved=path, microbatches="auto").plan(
            state, x
        )

    assert plan(loss, x).peak_bytes == step.plan(state, x).peak_bytes
    with pytest.raises(
        ConfigError, match=r"batch was float32\[512, 32\], and is float32\[513, 32\]"
    ):
        plan(loss, jax.ShapeDtypeStruct((513, 32), x.dtype))
    with pytest.raises(ConfigError, match=r"step\.json.*other operations"):
        plan(lambda p, x: 2 * loss(p, x), x)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"jaxckpt_plan": 5}, "format 5. Upgrade"),
        ({"checksum": ""}, "damaged"),
        ({"plan": 1}, "damaged"),
    ],
)
def test_a_damaged_or_newer_plan_file_is_refused(change, says, tmp_path):
    jaxckpt.plan(*deep(depth=1)).save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=says):
        jaxckpt.plan(*deep(depth=1), saved=path)
