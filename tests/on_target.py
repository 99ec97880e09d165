"""Checks against an accelerator's real compiler: `python -m tests.on_target tpu-v5e`."""

import re
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import pallas

import jaxckpt
from benchmarks.measure import peak
from benchmarks.targets import compile_for
from benchmarks.workloads import gpt, lstm
from jaxckpt._targets.hardware import HARDWARE
from tests.test_memory_model import compiled_and_modelled, model_errors

ASYNCHRONOUS = r"all-reduce-start\(|(async|call)-start\(|(?i:async.?collective.?start)"


def loss(stack, x):
    def layer(x, w):
        return jnp.roll(x, 1, 0) + jnp.tanh(x @ w), None  # Rows mix, so it cannot be sliced.

    return (jax.lax.scan(layer, x, stack)[0].astype(jnp.float32) ** 2).mean()


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.bfloat16)


def check_a_plan(target):
    args = shape(64, 128, 128), shape(2**16, 128)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
        plan = jaxckpt.plan(loss, *args, budget="min", target=target)
    compiled = compile_for(target, plan.fn, *args, **plan.compiler_options)
    assert peak(compiled) == plan.peak_bytes < plan.baseline_bytes / 8, plan
    assert compiled.memory_analysis().host_temp_size_in_bytes == plan.host_bytes > 0, plan
    if target.startswith("gpu"):
        assert plan.compiler_options["xla_gpu_enable_latency_hiding_scheduler"]
        roomy = jaxckpt.plan(loss, *args, budget=int(1.15 * plan.peak_bytes), target=target)
        assert re.search(r"overlap +9\d% of that traffic", str(roomy)), roomy


def check_that_logits_are_sliced(target):
    def head(w, x):
        return jax.nn.logsumexp((x @ w).astype(jnp.float32), -1).mean()

    args = shape(128, 2**14), shape(2**14, 128)
    plan = jaxckpt.plan(head, *args, budget="128MiB", target=target)
    compiled = compile_for(target, plan.fn, *args, **plan.compiler_options)
    assert peak(compiled) == plan.peak_bytes < plan.baseline_bytes / 4


def check_that_a_long_layer_offloads_only_what_the_host_holds(target):
    fun, *args = gpt(
        abstract=True, scanned=True, layers=32, length=2**15, rows=1, dtype=jnp.bfloat16
    )
    carries = 32 * 2**15 * 256 * 2
    memory = jaxckpt.MemoryOptimizationConfig(max_host_memory=int(1.2 * carries))
    plan = jaxckpt.plan(fun, *args, budget="min", target=target, memory=memory)
    assert "attention" in str(plan) and 0 < plan.host_bytes <= 1.2 * carries, plan


def check_the_memory_model(target):
    """In the GPT's slices the weights' gradients weigh most, and in the LSTM its data does."""
    wide = gpt(abstract=True, layers=2, width=1024, length=128, rows=32)
    for model in (wide, lstm(abstract=True, rows=1024)):
        assert model_errors(*model, target=target) == pytest.approx([1, 1], abs=0.25)


def check_that_a_scan_is_not_split_where_that_holds_its_data_twice(target):
    def recurrent(params, x):
        def cell(h, row):
            return jnp.tanh(jnp.sin(jnp.roll(h, 1, 0) @ params[1] + row @ params[0])), None

        data = x[..., :64] @ jax.lax.stop_gradient(params[0]).T  # It cannot be made in parts.
        return jax.lax.scan(cell, jnp.zeros((16, 64)), data)[0].sum()

    sizes = (512, 64), (64, 64), (250, 16, 512)
    w, u, x = (jax.ShapeDtypeStruct(each, jnp.float32) for each in sizes)
    (leanest, _), _ = compiled_and_modelled(recurrent, (w, u), x, target=target)
    assert leanest < 1.5 * 250 * 16 * 512 * 4


def four_devices(target):
    devices = jaxckpt.target_devices(target + (":2x2" if target.startswith("tpu") else ":4"))
    return jax.sharding.Mesh(devices, "data")


def check_that_the_planner_shards_the_state(target):
    """Few rows meet weights that stay in parts. For many rows, the weights are gathered."""
    stack = jax.ShapeDtypeStruct((32, 2048, 2048), jnp.float32)  # 512 MiB
    for rows, mebibytes, are_gathered in ((64, 700, False), (2**15, 1200, True)):
        step = jaxckpt.train_step(
            loss,
            optax.adamw(1e-3),
            mesh=four_devices(target),
            budget=mebibytes * 2**20,
            accumulation="mixed_precision",
        )
        state = step.init(stack, batch=(x := shape(rows, 2048)))
        plan = step.plan(state, x)
        assert "data" in state.params.sharding.spec and not plan.host_bytes, plan
        assert ("batch P('data')" in str(plan)) == are_gathered, plan
        assert peak(step.compile(state, x)) <= mebibytes * 2**20


def check_that_a_model_is_streamed(target):
    def embedded(params, tokens, *, model_state):
        return loss(params, model_state[tokens])

    stack = jax.ShapeDtypeStruct((64, 1024, 1024), jnp.float32)  # 256 MiB, as the table is.
    table, tokens = shape(2**17, 1024), jax.ShapeDtypeStruct((64,), jnp.int32)

    def planned(host):
        fields = {"accumulation": "mixed_precision", "memory": {"max_host_memory": host}}
        step = jaxckpt.train_step(
            embedded, optax.adamw(1e-3), target=target, budget="200MiB", clip_norm=1.0, **fields
        )
        return step.plan(step.init(stack, model_state=table, batch=tokens), tokens)

    plan = planned("2GiB")
    assert plan.peak_bytes <= 200 * 2**20 and plan.host_bytes >= 2**30, plan
    with pytest.raises(jaxckpt.BudgetError, match="host's memory ran out"):
        planned("512MiB")


def check_that_frozen_weights_alone_are_streamed(target):
    def adapted(bias, x, *, model_state):
        return loss(model_state, x + bias)

    step = jaxckpt.train_step(adapted, optax.adam(1e-3), target=target, budget="64MiB")
    state = step.init(shape(1024), model_state=shape(64, 1024, 1024), batch=(x := shape(64, 1024)))
    assert step.plan(state, x).host_bytes == 2**27


def check_the_other_targets(target):
    platform = HARDWARE[target].platform
    for name in (name for name, each in HARDWARE.items() if each.platform == platform):
        args = [jax.ShapeDtypeStruct(sizes, jnp.float32) for sizes in ((2, 128, 128), (8, 128))]
        assert jaxckpt.plan(loss, *args, target=name).peak_bytes > 0


def check_a_pallas_kernel(target):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def scaled(w, x):
        return (pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x) @ w).sum()

    assert jaxckpt.plan(scaled, shape(128, 128), shape(128, 128), target=target).peak_bytes > 0


def check_a_sharded_step(target):
    step = jaxckpt.train_step(
        lambda ws, x: sum(jnp.tanh(x := x @ w).astype(jnp.float32).mean() for w in ws),
        optax.sgd(1.0),
        mesh=four_devices(target),
        sync="overlapped",
        bucket_size="1MiB",
    )
    state, x = step.init([shape(1024, 1024)] * 3), shape(4096, 1024)
    assert re.search(ASYNCHRONOUS, step.compile(state, x).as_text())
    with pytest.raises(jaxckpt.JaxckptError, match=f"planned for {target}, which is not here"):
        step(state, x)


def check_that_a_step_travels(target):
    def noisy(w, x, key):
        keep = jax.random.bernoulli(key, 0.9, x.shape)
        return jax.lax.select(keep, x @ w / 0.9, jnp.zeros_like(x)).sum()

    def document(**where):
        step = jaxckpt.train_step(noisy, optax.adam(1.0), **where)
        state = step.init(jnp.ones((8, 8)), key=jax.random.key(0))
        return step.plan(state, jnp.ones((8, 8)))._made_for

    assert document(target=target) == document() | {"the hardware": target}


if __name__ == "__main__":
    check_a_plan(sys.argv[1])
    check_that_logits_are_sliced(sys.argv[1])
    check_a_sharded_step(sys.argv[1])
    check_that_the_planner_shards_the_state(sys.argv[1])
    check_that_a_model_is_streamed(sys.argv[1])
    check_that_frozen_weights_alone_are_streamed(sys.argv[1])
    check_that_a_long_layer_offloads_only_what_the_host_holds(sys.argv[1])
    check_that_a_step_travels(sys.argv[1])
    check_the_other_targets(sys.argv[1])
    if sys.argv[1].startswith("tpu"):
        check_a_pallas_kernel(sys.argv[1])
    else:
        check_the_memory_model(sys.argv[1])
        check_that_a_scan_is_not_split_where_that_holds_its_data_twice(sys.argv[1])
    assert jnp.ones(2).sum() == 2  # The process's own devices still work.
