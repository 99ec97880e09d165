"""Attention against a GPU's real compiler, with no GPU: `python -m tests.on_gpu`.

It needs `jaxckpt[cuda,finetune]`. With cards after it, such as `gpu-b200`, it compiles every mask
for each of them, and nothing else.
"""

import itertools
import re
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

import jaxckpt
from benchmarks.floor import floor
from benchmarks.measure import peak
from benchmarks.targets import compile_for
from tests.on_target import four_devices, shape
from tests.test_plan_files import FILES, attention

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import finetune_llama

CARDS = "gpu-a100", "gpu-l4", "gpu-h100"  # In this order, Mosaic would not compile them by itself.


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None]


def real(ids):
    return ids[:, None, None] > 0


# A mask, and what else is unusual.
CASES = {
    "packing, a cap, an odd length": (
        lambda i, j, ids: (i >= j) & same(ids) & real(ids),
        {"cap": 30.0, "length": 2001},
    ),
    "depth 256": (lambda i, j, ids: (i >= j) & same(ids.cumsum(1)), {"depth": 256}),
    "both ways": (lambda i, j, ids: (abs(i - j) <= 64) & real(ids), {}),
    "none": (lambda i, j, ids: True, {"depth": 80}),
    "causal": (lambda i, j, ids: i >= j, {"dtype": jnp.float16, "depth": 128}),
    "padding": (lambda i, j, ids: real(ids), {}),
    "lengths": (lambda i, j, ids: (i >= j) & (j < ids[:, :1, None, None]), {"depth": 32}),
    "both padded": (lambda i, j, ids: real(ids) & real(ids).mT, {"length": 777}),
    "window": (lambda i, j, ids: (i >= j) & (i - j < 1024), {"cap": 50.0, "depth": 256}),
    "packing in a window": (lambda i, j, ids: (i >= j) & (i - j < 200) & same(ids), {}),
    "packing both ways": (lambda i, j, ids: same(ids), {"depth": 128}),
}


def attending(mask, cap=None, length=2048, depth=64, dtype=jnp.bfloat16):
    def loss(arrays, ids):
        query, key, value = (x.repeat(8 // x.shape[2], 2) for x in arrays)
        scores = jnp.einsum("bthd,bshd->bhts", query, key).astype(jnp.float32) / depth**0.5
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        visible = mask(jnp.arange(length)[:, None], jnp.arange(length), ids)
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)).astype(dtype)
        return jnp.sin(jnp.einsum("bhts,bshd->bthd", weights, value).astype(jnp.float32)).sum()

    arrays = [jax.ShapeDtypeStruct((4, length, heads, depth), dtype) for heads in (8, 2, 2)]
    return loss, arrays, jax.ShapeDtypeStruct((4, length), jnp.int32)


def assert_fused(compiled, length, waits=0):
    """No mask is whole, and the host waits for nothing but a step's test of its gradient."""
    counts = floor(text := compiled.as_text())
    assert counts["fused"] >= 2 and counts["waits"] <= waits, counts
    assert not re.search(rf"pred\[[\d,]*\b{length},{length}\]", text)


def check_a_mask(card, name):
    mask, options = CASES[name]
    loss, *args = attending(mask, **options)
    plan = jaxckpt.plan(loss, *args, target=card)
    compiled = compile_for(card, plan.fn, *args, **plan.compiler_options)
    assert_fused(compiled, args[1].shape[1])
    assert peak(compiled) == plan.peak_bytes < plan.baseline_bytes / 2 and plan.overhead < 0, plan


def check_that_a_t4_gets_tiles_with_static_bounds():
    loss, *args = attending(CASES["causal"][0], dtype=jnp.float16)
    plan = jaxckpt.plan(loss, *args, target="gpu-t4", budget="600MiB")
    counts = floor(compile_for("gpu-t4", plan.fn, *args).as_text())
    assert "attention in tiles" in str(plan) and not counts["waits"], plan


def check_linen_with_widened_scores_and_arguments_on_a_mesh():
    def loss(x, real):
        mask = linen.make_attention_mask(real, real)
        weights = linen.dot_product_attention_weights(x, x, mask=mask, dtype=jnp.float32)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(x.dtype), x).astype(jnp.float32).var()

    args = shape(4, 2048, 8, 64), jax.ShapeDtypeStruct((4, 2048), bool)
    plan = jaxckpt.plan(loss, *args, target="gpu-h100")
    assert_fused(compile_for("gpu-h100", plan.fn, *args), 2048)


def check_a_step_on_a_mesh():
    loss, arrays, ids = attending(CASES["packing in a window"][0])

    def of_weights(w, batch):
        return loss([x @ w for x in batch[0]], batch[1])

    step = jaxckpt.train_step(of_weights, optax.sgd(1.0), mesh=four_devices("gpu-h100"))
    assert_fused(step.compile(step.init(shape(64, 64)), (arrays, ids)), 2048, waits=1)


def check_that_one_head_on_four_devices_keeps_the_kernel(length):
    def loss(w, batch):
        (x, ids), positions = batch, jnp.arange(length)
        query, key, value = ((x @ each)[:, :, None] for each in w)
        mask = (positions[:, None] >= positions) & same(ids)
        return jax.nn.dot_product_attention(query, key, value, mask=mask).astype("float32").var()

    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=four_devices("gpu-h100"))
    batch = shape(1, length, 128), jax.ShapeDtypeStruct((1, length), jnp.int32)
    state = step.init([shape(128, 128)] * 3, batch=batch)
    assert f"splits axis 0 of bf16[{length},128]" in str(plan := step.plan(state, batch)), plan
    assert ("round a ring" in str(plan)) == (length >= 2**17), plan
    assert_fused(step.compile(state, batch), length, waits=1)


def check_that_an_older_plan_gains_the_kernel():
    args, path = ([shape(128, 128)] * 3, shape(8192, 128)), FILES / "format_3_attention_gpu.json"
    plan = jaxckpt.plan(attention, *args, target="gpu-h100", saved=path)
    assert "fused" in str(plan) and plan.peak_bytes <= 64 * 2**20, plan


def check_the_fine_tune(card):
    options = finetune_llama.parse(
        ["--model", "llama-3.1-8b", "--target", card, "--rows", "1", "--length", "2048"]
    )
    step, state, batch = finetune_llama.from_shapes(options)
    assert_fused(step.compile(state, batch), 2048, waits=1)


def check_that_four_bits_fit_a_t4():
    shape = ["--model", "llama-3.1-8b", "--target", "gpu-t4", "--rows", "1", "--length", "2048"]
    options = finetune_llama.parse([*shape, "--four-bits", "--dtype", "float16"])
    step, state, batch = finetune_llama.from_shapes(options)
    assert peak(step.compile(state, batch)) <= 11.2 * 2**30


def check_that_another_generation_is_told_to_use_a_new_process():
    loss, *args = attending(CASES["causal"][0])
    with pytest.warns(UserWarning, match="needs a new process for this card"):
        assert "fused" not in str(jaxckpt.plan(loss, *args, target="gpu-b200"))


if __name__ == "__main__":
    warnings.filterwarnings("error", "jaxckpt|.*jaxckpt failed")
    if cards := sys.argv[1:]:
        for card, name in itertools.product(cards, CASES):
            print(card, name, flush=True)
            check_a_mask(card, name)
        sys.exit()
    for card, name in zip(CARDS, CASES, strict=False):
        check_a_mask(card, name)
    check_that_another_generation_is_told_to_use_a_new_process()
    check_that_a_t4_gets_tiles_with_static_bounds()
    check_linen_with_widened_scores_and_arguments_on_a_mesh()
    check_a_step_on_a_mesh()
    for length in (2**15, 2**17):
        check_that_one_head_on_four_devices_keeps_the_kernel(length)
    check_that_an_older_plan_gains_the_kernel()
    check_the_fine_tune("gpu-l4")
    check_that_four_bits_fit_a_t4()
