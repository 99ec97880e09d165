"""Attention with fewer heads than devices: each device has some queries, and a kernel runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from benchmarks.measure import error
from jaxckpt._axes.split import Split
from jaxckpt._partition.striped import Stripes
from jaxckpt._rewrites.kernels.kernel import Form, Heads
from jaxckpt._rewrites.kernels.trial import flaw_in
from jaxckpt._search.layouts.prices import Prices
from tests.fuzz.layouts import forcing_layouts, with_kernel
from tests.fuzz.parts import KEEPING, gradient_in
from tests.kernel_stand_ins import MosaicStandIn
from tests.models import mostly_slow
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
