"""The memory model against the compiler. `on_target.py` runs the same for an accelerator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from benchmarks.workloads import lstm
from jaxckpt._plan import outcome_of
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.ladder import pareto_candidates
from jaxckpt._search.model.span_memory import after_borrowing, before_borrowing


def compiled_and_modelled(loss, *args, target=None):
    """The temporaries of the leanest candidate, and of one a third of the way."""
    outcome = outcome_of(jaxckpt.plan(loss, *args, budget="64GiB", target=target))
    frontier, compiler = pareto_candidates(outcome.usual_candidates()), Compiler(outcome.problem)
    chosen = frontier[0], frontier[len(frontier) // 3]
    return [(compiler.measure(each.choice).temporaries, each.estimate.peak) for each in chosen]


def model_errors(loss, *args, target=None):
    return [real / model for real, model in compiled_and_modelled(loss, *args, target=target)]


@pytest.mark.slow
def test_a_scan_in_slices_holds_whole_gradients_of_its_weights():
    assert model_errors(*lstm(abstract=True)) == pytest.approx([1, 1], abs=0.25)


def test_a_scan_in_slices_stays_flat_where_a_nest_would_sum_its_weights_twice():
    def loss(params, x):
        def cell(h, row):
            return jnp.tanh(h @ params[1] + row @ params[0]), None

        return (jax.lax.scan(cell, jnp.zeros((64, 384)), x.swapaxes(0, 1))[0] ** 2).sum()

    w, u, x = (jax.ShapeDtypeStruct(s, "float32") for s in ((64, 384), (384, 384), (64, 47, 64)))
    summary = str(jaxckpt.plan(loss, (w, u), x, budget="min"))
    assert re.search(r"slices +\d+ along", summary) and re.search(r"scan +47 trips", summary)


@pytest.mark.slow
def test_splitting_a_scan_needs_its_computed_data_twice():
    def loss(params, x):
        def cell(h, row):
            return jnp.tanh(jnp.sin(jnp.roll(h, 1, 0) @ params[1] + row @ params[0])), None

        return jax.lax.scan(cell, jnp.zeros((16, 64)), jnp.log1p(x * x))[0].sum()

    w, u, x = (jax.ShapeDtypeStruct(s, "float32") for s in ((512, 64), (64, 64), (250, 16, 512)))
    assert model_errors(loss, (w, u), x) == pytest.approx([1, 1], abs=0.25)


def test_borrowing_keeps_the_order_of_peaks_and_can_be_undone():
    peaks = np.geomspace(1, 1e4, 30)
    after = after_borrowing(peaks, spare=100).tolist()
    assert after == sorted(set(after)) and after[0] > 0 and after[-1] == 1e4 - 100
    assert [before_borrowing(peak, spare=100) for peak in after] == pytest.approx(peaks)
