"""Fused attention. Splash is interpreted, and lowered for a TPU but not compiled."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from benchmarks.measure import error
from benchmarks.workloads import gpt
from jaxckpt._attention import kernels, tiles
from jaxckpt._ir.faults import PlannerWarning
from jaxckpt._variants import attention
from tests.fuzz.attention import TRANSFORMATIONS, StandIn
from tests.models import assert_same_gradient, mostly_slow, normal
from tests.test_attention import attending, specs_in

LENGTH = 512
POSITIONS = np.arange(LENGTH, dtype=np.int32)
IDS = np.stack([POSITIONS // 200, POSITIONS // 300])
ARRAYS = normal(2, LENGTH, 2, 64) / 2, normal(2, LENGTH, 64, seed=1), normal(2, LENGTH, 64, seed=2)
MASKS = {
    "packing": lambda i, j, ids: (i >= j) & (ids[:, None, :, None] == ids[:, None, None]),
    "none": lambda i, j, ids: True,
    "causal": lambda i, j, ids: i >= j,
    "ahead": lambda i, j, ids: i + 130 >= j,
    "window": lambda i, j, ids: (i >= j) & (i - j < 150),
    "both ways": lambda i, j, ids: jnp.abs(i - j) <= 70,
    "padding": lambda i, j, ids: (ids < 1)[:, None, None],
}


def loss_with(mask, cap=None, precision=None):
    def loss(arrays, ids):
        query, key, value = arrays
        scores = jnp.einsum("bthd,bsd->bhts", query, key, precision=precision) * 0.3
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        visible = mask(jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1]), ids)
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e9))
        return jnp.sin(jnp.einsum("bhts,bsd->bthd", weights, value).astype(jnp.float32)).sum()

    return loss


@pytest.fixture
def interpreted(monkeypatch):
    """Splash, as the CPU's kernel. The trial has tests of its own."""
    monkeypatch.setitem(kernels.KERNELS, "splash", kernels.Splash("cpu", interpret=True))
    monkeypatch.setattr(kernels, "is_trusted", lambda *_: True)


@pytest.fixture
def tiles_that_ran(monkeypatch):
    ran, raw_scores = [], tiles._raw_scores

    def noting(*args):
        jax.debug.callback(lambda: ran.append(1))
        return raw_scores(*args)

    monkeypatch.setattr(tiles, "_raw_scores", noting)
    return ran


@pytest.mark.parametrize(
    "case", mostly_slow([*((name, None) for name in MASKS), ("causal", 2.0)], every=99), ids=str
)
def test_splash_agrees_with_plain_attention(case, interpreted, tiles_that_ran):
    loss = loss_with(MASKS[case[0]], cap=case[1])
    assert_same_gradient(attending(loss, "splash"), loss, ARRAYS, IDS)
    jax.effects_barrier()
    assert not tiles_that_ran


@pytest.mark.slow
def test_a_batch_with_an_empty_row_runs_in_tiles(interpreted, tiles_that_ran):
    loss = loss_with(lambda i, j, ids: (i >= j) & (ids > 0)[:, None, None])
    assert specs_in(loss, ARRAYS, IDS, kernel="splash")[0].kernel
    assert_same_gradient(attending(loss, "splash"), loss, ARRAYS, IDS)
    jax.effects_barrier()
    assert tiles_that_ran


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jvp", "forward over reverse", "reverse over reverse", "vmap"])
def test_splash_has_the_derivatives_that_it_lacks(name, interpreted):
    loss = loss_with(MASKS["causal"])
    got, expected = (
        jax.jit(lambda x, f=f: TRANSFORMATIONS[name](lambda x: f(x, IDS), x))(ARRAYS)
        for f in (attending(loss, "splash"), loss)
    )
    assert error(got, expected) < 1e-4


def test_splash_is_lowered_for_a_tpu_once_in_each_pass_and_the_cpu_runs_tiles():
    loss, arrays = loss_with(MASKS["packing"]), [x.astype(jnp.bfloat16) for x in ARRAYS]
    gradient = jax.jit(jax.value_and_grad(attending(loss, "splash")))
    text = jax.export.export(gradient, platforms=["tpu"])(arrays, IDS).mlir_module()
    assert text.count("@tpu_custom_call") == 3  # Forward, and for the queries and the keys.
    assert error(gradient(arrays, IDS), jax.jit(jax.value_and_grad(loss))(ARRAYS, IDS)) < 0.05


def test_what_a_kernel_does_not_take_runs_in_tiles(monkeypatch):
    def kernels_for(loss, arrays=ARRAYS, dtype=jnp.bfloat16):
        arrays = [x.astype(dtype) for x in arrays]
        found = (specs_in(loss, arrays, IDS, kernel=name) for name in ("splash", "cudnn"))
        return [spec.kernel for (spec,) in found if spec.kernel]

    causal = loss_with(MASKS["causal"])
    assert kernels_for(causal) == kernels_for(loss_with(MASKS["window"])) == ["splash", "cudnn"]
    assert kernels_for(causal, dtype=jnp.float32) == ["splash"]
    assert kernels_for(loss_with(MASKS["packing"])) == ["splash"]
    assert kernels_for(loss_with(MASKS["causal"], cap=5)) == ["splash"]
    assert kernels_for(causal, [x[:, :500, ..., :32] for x in ARRAYS]) == ["cudnn"]
    assert kernels_for(loss_with(MASKS["causal"], precision="highest"), dtype=jnp.float32) == []
    assert kernels_for(loss_with(lambda i, j, ids: i > j)) == []  # Its first row is empty.
    assert kernels_for(loss_with(lambda i, j, ids: (i >= j) | (j < 9))) == []


@pytest.mark.parametrize("name", ["window", "none"])
def test_cudnn_is_asked_for_the_same_attention(name, monkeypatch):
    """JAX's own implementation stands in for it."""
    loss, attend = loss_with(MASKS[name]), jax.nn.dot_product_attention
    (spec,) = specs_in(loss, ARRAYS, IDS)
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *args, implementation, **more: attend(*args, **more)
    )
    heads = kernels.Heads(ARRAYS[0].swapaxes(1, 2), *ARRAYS[1:])
    result = kernels.KERNELS["cudnn"].run(spec.standard, heads)
    np.testing.assert_allclose(jnp.sin(result).sum(), loss(ARRAYS, IDS), rtol=1e-4)


@dataclasses.dataclass(frozen=True)
class Present(StandIn):
    mistake: str = ""

    def is_present(self):
        return True

    def run(self, standard, heads):
        if self.mistake == "raises":
            raise RuntimeError("no such driver")
        return super().run(standard._replace(ahead=math.inf) if self.mistake else standard, heads)


@pytest.mark.parametrize(
    ("mistake", "words"), [("looks ahead", "differs from plain"), ("raises", "no such driver")]
)
def test_a_kernel_that_fails_its_trial_is_not_used(mistake, words, monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "own", Present("cpu", mistake))
    loss = loss_with(MASKS["causal"])
    with pytest.warns(PlannerWarning, match=words):
        assert not specs_in(loss, ARRAYS, IDS, kernel="own")[0].kernel
    assert not specs_in(loss, ARRAYS, IDS, kernel="own")[0].kernel  # It warns only once.


@pytest.mark.slow
def test_splash_passes_its_trial_under_jit(monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "splash", kernels.Splash("cpu", interpret=True))
    found, loss = [], loss_with(MASKS["packing"], cap=3)
    jax.eval_shape(lambda x: found.extend(specs_in(loss, x, IDS, kernel="splash")), ARRAYS)
    assert found[0].kernel


@pytest.mark.slow
def test_the_planner_takes_the_kernel_unless_that_is_turned_off(monkeypatch, tmp_path):
    monkeypatch.setitem(kernels.KERNELS, "splash", kernels.Splash("cpu", interpret=True))
    monkeypatch.setitem(attention.BY_PLATFORM, "cpu", "splash")
    loss, *args = gpt(layers=1, width=128, heads=2, length=2048, rows=1, vocabulary=16)
    plan = jaxckpt.plan(loss, *args, budget="90MiB")
    assert "attention fused, by splash attention, at workloads.py" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert_same_gradient(jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json").fn, loss, *args)
    memory = jaxckpt.MemoryOptimizationConfig(enable_fused_attention=False)
    assert "attention in tiles" in str(jaxckpt.plan(loss, *args, budget="90MiB", memory=memory))
