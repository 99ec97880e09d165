"""Attention with fewer heads than devices: each device has some queries, and a kernel runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error
from jaxckpt._axes.split import Split
from jaxckpt._partition import striped
from jaxckpt._partition.striped import Stripes
from jaxckpt._rewrites.attention.operation import attend
from jaxckpt._rewrites.kernels.kernel import Form, Heads
from jaxckpt._rewrites.kernels.trial import flaw_in
from jaxckpt._search.layouts.prices import Prices
from tests.fuzz.layouts import forcing_layouts, with_kernel, with_rings
from tests.fuzz.parts import KEEPING, gradient_in
from tests.kernel_stand_ins import MosaicStandIn
from tests.models import mostly_slow, normal
from tests.test_kernels import ARRAYS, IDS, MASKS, loss_with, without_tiles  # noqa: F401

ONE_HEAD = [ARRAYS[0][1:, :, :1], ARRAYS[1][1:], ARRAYS[2][1:]]


def check(loss, arrays, ids, sizes, monkeypatch):
    monkeypatch.setattr(Prices, "_of_collective", lambda *_: 0)  # So that small sizes are split.
    mesh = jax.make_mesh(sizes, ("a", "b")[: len(sizes)], devices=jax.devices()[: np.prod(sizes)])
    with with_kernel("mosaic"), forcing_layouts():
        step = jaxckpt.train_step(loss, KEEPING, mesh=mesh, skip_nonfinite=False)
        state = step.init(arrays, batch=ids)
        text, program = str(step.plan(state, ids)), step.compile(state, ids).as_text()
        found = gradient_in(step(state, ids)[0])
    length, share = ids.shape[1], -(-ids.shape[1] // mesh.size)
    assert "fused" in text and f"{share},{length}]" in program
    assert f"{length},{length}]" not in program
    assert error(found, jax.jit(jax.grad(loss))(arrays, ids)) < 1e-4


def in_a_ring(way, loss, arrays, sizes, monkeypatch):
    """The printed plan, the compiled program and the gradient."""
    monkeypatch.setattr(Prices, "_of_collective", lambda *_: 0)
    mesh = jax.make_mesh(sizes, ("a", "b")[: len(sizes)])
    with with_kernel(way), forcing_layouts(), with_rings():
        step = jaxckpt.train_step(loss, KEEPING, mesh=mesh, skip_nonfinite=False)
        state = step.init(arrays, batch=IDS[:1])
        text, program = str(step.plan(state, IDS[:1])), step.compile(state, IDS[:1]).as_text()
        assert "keys going round" in text
        return text, program, gradient_in(step(state, IDS[:1])[0])


@pytest.mark.usefixtures("without_tiles")
@pytest.mark.parametrize("name", mostly_slow(MASKS, every=14))
def test_a_kernel_runs_each_devices_queries_under_any_mask(name, monkeypatch):
    check(loss_with(MASKS[name]), ONE_HEAD, IDS[:1], (4,), monkeypatch)


@pytest.mark.slow
@pytest.mark.usefixtures("without_tiles")
@pytest.mark.parametrize("sizes", [(3,), (2, 2)])
@pytest.mark.parametrize("name", ["packing and padding", "window"])
def test_queries_that_do_not_divide_or_lie_on_two_axes(name, sizes, monkeypatch):
    check(loss_with(MASKS[name], cap=2.0), ONE_HEAD, IDS[:1], sizes, monkeypatch)


RINGS = ["packing", "none", "causal", "window", "counted documents in a window", "ahead"]
RINGS += ["both ways", "documents in pieces", "short documents"]


@pytest.mark.parametrize(
    "case",
    mostly_slow(
        [(way, name, (4,)) for name in RINGS for way in ("mosaic", "")]
        + [(way, name, (2, 2)) for name in ("packing", "window") for way in ("mosaic", "gpu")],
        every=99,
    ),
)
def test_large_keys_go_round_a_ring(case, monkeypatch):
    way, name, sizes = case
    loss = loss_with(MASKS[name], cap=2.0 if "window" in name else None)
    text, program, found = in_a_ring(way, loss, ONE_HEAD, sizes, monkeypatch)
    assert ("fused" in text) == (way == "mosaic") and "round a ring" in text
    assert "collective-permute" in program
    assert error(found, jax.jit(jax.grad(loss))(ONE_HEAD, IDS[:1])) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.parametrize("way", ["mosaic", "gpu"])
def test_offsets_cost_a_ring_little_accuracy(way, cap, monkeypatch):
    loss = loss_with(MASKS["causal"], cap=cap)
    offsets = 3 * normal(3, 64, seed=4) * np.array([[0], [1], [1]])
    narrow = [(x + y).astype("bfloat16") for x, y in zip(ONE_HEAD, offsets, strict=True)]
    plain, exact = (
        jax.jit(jax.grad(loss))(optax.tree.cast(narrow, x), IDS[:1])
        for x in ("bfloat16", "float32")
    )
    found = in_a_ring(way, loss, narrow, (4,), monkeypatch)[2]
    assert all(error(a, c) < 2 * error(b, c) for a, b, c in zip(found, plain, exact, strict=True))


@pytest.mark.slow
def test_in_a_ring_one_document_does_not_blur_another(monkeypatch):
    def loss(arrays, ids):
        query, key, value = arrays
        scores = jnp.einsum("bthd,bsd->bhts", query, key, preferred_element_type="float32") / 4
        visible = MASKS["packing"](np.arange(512)[:, None], np.arange(512), ids)
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e9)).astype(value.dtype)
        mixed = jnp.einsum("bhts,bsd->bthd", weights, value).astype("float32")
        return jnp.sin(mixed[:, :200]).sum()

    far = 100 * normal(64, seed=4) * (IDS[:1, :, None] > 0)
    narrow = optax.tree.cast([ONE_HEAD[0], ONE_HEAD[1] + far, ONE_HEAD[2]], "bfloat16")
    exact = jax.jit(jax.grad(loss))(optax.tree.cast(narrow, "float32"), IDS[:1])
    assert error(in_a_ring("mosaic", loss, narrow, (4,), monkeypatch)[2], exact) < 0.01


@pytest.mark.slow
def test_a_ring_has_a_forward_derivative(monkeypatch):
    monkeypatch.setattr(Prices, "_of_collective", lambda *_: 0)
    seen, mesh = [], jax.sharding.Mesh(jax.devices(), "a")
    monkeypatch.setattr(striped, "attend", lambda *args: seen.append(args) or attend(*args))
    in_a_ring("", loss_with(MASKS["causal"]), ONE_HEAD, (4,), monkeypatch)
    spec, *types = seen[-1]

    def on_device(query, key, value):
        own = jnp.arange(512).reshape(4, 4, -1)[:, jax.lax.axis_index("a")].ravel()
        sides = [jnp.arange(512) if x.shape[-1] > 1 else own for x in types[3:]]
        operands = [x.reshape(like.shape) for x, like in zip(sides, types[3:], strict=True)]

        def run(*arrays):
            return attend(spec, *arrays, *operands)

        arrays = [
            x[0, own].reshape(y.shape) for x, y in zip((query, key, value), types, strict=False)
        ]
        result, tangent = jax.jvp(run, arrays, [0 * arrays[0], 0 * arrays[1], arrays[2]])
        return abs(result - tangent).max()[None]  # It is linear in the values.

    fun = jax.shard_map(
        on_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("a"), check_vma=False
    )
    assert jax.jit(fun)(*ONE_HEAD).max() < 1e-4


@pytest.mark.parametrize(
    ("form", "is_dealt", "share"),
    [(Form(ahead=0), True, 5 / 8), (Form(ahead=0, behind=64), False, 9 / 64)],
)
def test_the_backward_pass_visits_few_keys_beyond_the_band(form, is_dealt, share):
    groups = Stripes(Split.of_layout(8, "data"), 4096, is_dealt).groups(form, 4096)
    assert sum((x.stop - x.first) * x.keys for x in groups) == share * 512 * 4096


@pytest.mark.slow
def test_the_trial_finds_a_kernel_that_ignores_positions():
    class Careless(MosaicStandIn):
        def forward(self, form, heads):
            return super().forward(form, heads._replace(positions=jnp.arange(64)[None]))

    query, key = (jax.ShapeDtypeStruct((1, n, 1, 8), jnp.bfloat16) for n in (64, 256))
    ids = [jax.ShapeDtypeStruct((1, n), np.int32) for n in (64, 256)]
    types, form = Heads(query, key, key, *ids, positions=ids[0]), Form(ahead=0, has_same_ids=True)
    assert flaw_in(MosaicStandIn(None), form, types) == ""
    assert "differs" in flaw_in(Careless(None), form, types)


def test_keys_that_count_as_rows_leave_attention_its_tiles():
    def loss(w, batch):
        query, key, value = ((batch[name] @ w)[:, :, None] for name in ("x", "memory", "memory"))
        return jax.nn.dot_product_attention(query, key, value).var()

    step = jaxckpt.train_step(loss, KEEPING, mesh=jax.sharding.Mesh(jax.devices(), "data"))
    batch = {"x": normal(1, 2048, 8), "memory": normal(1, 4096, 8)}
    plan = step.plan(step.init(normal(8, 8), batch=batch), batch)
    assert plan.peak_bytes < 4 * 2048 * 4096 / jax.device_count()  # One device's scores.


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["min", "device"])
def test_tokens_that_count_as_rows_get_a_ring(budget):
    def loss(w, x):
        query, key, value = ((x @ each)[:, :, None] for each in w)
        return jax.nn.dot_product_attention(query, key, value, is_causal=True).var()

    mesh, x = jax.sharding.Mesh(jax.devices(), "data"), normal(1, 4096, 128)
    w = [normal(128, 128, seed=seed) / 11 for seed in range(3)]
    with with_rings():
        step = jaxckpt.train_step(loss, KEEPING, mesh=mesh, budget=budget, skip_nonfinite=False)
        state = step.init(w, batch=x)
        assert "round a ring" in str(step.plan(state, x))
        assert error(gradient_in(step(state, x)[0]), jax.jit(jax.grad(loss))(w, x)) < 1e-4
