"""The search of `--largest` on formulas for memory, and the command on small models."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxckpt
from jaxckpt._cli.largest import LargestSearch
from jaxckpt._cli.main import main
from jaxckpt._errors import FunctionError
from jaxckpt._step.variants.streaming import Streaming
from tests.forced import forcing, with_a_host

LIMIT = 10**6


def search(least, start=8, accepts=lambda size: True, host_holds=math.inf):
    """The result, and the sizes that were planned. Like the planner, a plan fills its budget."""
    planned = []

    def plan_at(size):
        if not accepts(size):
            raise FunctionError(f"no {size}\x1b")
        planned.append(size)
        if least(size) > LIMIT or size > host_holds:
            raise jaxckpt.BudgetError("too small", least(size))
        plain = least(1) + 10 * (least(size) - least(1))
        return SimpleNamespace(peak_bytes=min(plain, LIMIT), baseline_bytes=plain)

    return LargestSearch("rows", plan_at, LIMIT).run(start), planned


def linear(size):
    return 200_000 + 170 * size


@pytest.mark.parametrize("start", [1, 8, 1000, 50_000])
@pytest.mark.parametrize(
    ("least", "most_plans"),
    [
        (linear, 12),
        (lambda size: 1000 + 20 * size + size**2 // 9, 15),
        (lambda size: int(9000 * size**0.5), 16),
        (lambda size: 30_000 * math.ceil(size / 128), 18),
    ],
)
def test_the_answer_is_that_of_brute_force_from_few_plans(least, most_plans, start):
    found, planned = search(least, start)
    best = max(size for size in range(1, 20_000) if least(size) <= LIMIT)
    is_exact = len(planned) < 16
    assert best * (1 if is_exact else 0.99) <= found.value <= best
    assert found.value in planned and found.limited_by == "memory"
    assert len(set(planned)) == len(planned) <= most_plans


@pytest.mark.parametrize(
    ("accepts", "start"),
    [
        (lambda size: size % 128 == 0, 512),
        (lambda size: size % 128 == 0, 1),
        (lambda size: size % 6 == 0, 8),
        (lambda size: size % 100 == 0, 30_000),
        (lambda size: size % 128 == 1, 129),
        (lambda size: size.bit_count() == 1, 16),
        (lambda size: size >= 4500, 90_001),
    ],
)
def test_sizes_that_the_model_refuses_are_passed_over(accepts, start):
    found, planned = search(linear, start, accepts)
    assert found.value == max(n for n in range(1, 5000) if accepts(n) and linear(n) <= LIMIT)
    assert found.limited_by == "memory" and len(planned) <= 10


def test_a_size_that_divides_badly_does_not_end_the_search_early():
    found, _ = search(lambda size: linear(size) * (2 if size % 16 else 1), start=16)
    assert 0.97 * LIMIT < linear(found.value) <= LIMIT and found.value % 16 == 0


def test_a_models_own_limit_is_found_and_named():
    found, _ = search(linear, accepts=lambda size: size <= 2048)
    assert (found.value, found.limited_by) == (2048, "function")
    assert found.verdict.endswith(r"with rows=2049, no 2049\x1b")


def test_the_host_may_be_what_runs_out():
    found, _ = search(linear, host_holds=300)
    assert found.verdict == "The largest that fits is rows=300. rows=301 does not fit."


@pytest.mark.parametrize("least", [lambda size: 1000, lambda size: 1000 + size.bit_length()])
def test_a_search_with_no_limit_ends_and_says_so(least):
    found, planned = search(least)
    assert found.limited_by is None and found.verdict.startswith("No limit")
    assert found.value == max(planned) < 2**31 and len(planned) < 10


def test_if_nothing_fits_the_smallest_size_is_refused():
    with pytest.raises(jaxckpt.BudgetError, match="not even rows=4 fits") as refusal:
        search(lambda size: LIMIT + size, 64, lambda size: size % 4 == 0)
    assert refusal.value.smallest_bytes == LIMIT + 4


MODEL = """
import jax, jax.numpy as jnp, optax

shape = lambda *sizes: jax.ShapeDtypeStruct(sizes, jnp.float32)

def build(rows=8, name="linear"):
    return lambda w, x: (x @ w).sum(), shape(64), shape(rows, 64)

def broken(rows, width=4):
    raise KeyError(rows)

def adapted(optimizer=None):
    loss = lambda w, x, model_state: jnp.tanh(x @ model_state @ w).mean()
    return loss, shape(256, 2), shape(4, 256), optimizer, shape(256, 256)

adapted_step = lambda: adapted(optax.adam(1.0))
misplaced = lambda: (*build(), {"frozen": shape(4)})

def lora():
    from flax import nnx
    model = nnx.eval_shape(lambda: nnx.LoRALinear(256, 256, lora_rank=2, rngs=nnx.Rngs(0)))
    return lambda model, x: model(x).var(), model, shape(4, 256), optax.adam(1.0), nnx.LoRAParam
"""
FROZEN_BYTES = 256 * 256 * 4


@pytest.fixture
def plan(tmp_path, monkeypatch, capfd):
    """Runs the command on a function of `MODEL`, and returns its JSON and what it printed."""
    monkeypatch.chdir(tmp_path)
    Path("sized_model.py").write_text(MODEL)

    def run(function, *arguments, status=0):
        command = ["plan", f"sized_model.py:{function}", *arguments, "--json", "plan.json"]
        assert main(command) == status
        sys.modules.pop("sized_model")
        file = Path("plan.json")
        return json.loads(file.read_text()) if file.exists() else None, capfd.readouterr()

    return run


def test_the_largest_fits_and_the_next_does_not(plan):
    figures, shown = plan("build", "--largest", "rows", "--budget", "20KiB")
    rows = figures["largest"]
    assert rows * 64 * 4 < figures["peak_bytes"] <= 20 * 1024 < (rows + 8) * 64 * 4
    assert shown.out.startswith(f"The largest that fits is rows={rows}. rows={rows + 1} needs ")
    assert figures["limited_by"] == "memory" and f"rows={rows} fits" in shown.err


@pytest.mark.slow
def test_rows_are_found_for_a_mesh_within_the_budget_of_the_config(plan):
    Path("run.yaml").write_text("sync: overlapped\nmemory: {max_memory_usage: 8KiB}")
    figures, shown = plan("build", "--largest", "rows", "--config", "run.yaml")
    assert figures["largest"] % jax.device_count() == 0 and figures["budget_bytes"] == 8192
    assert f"rows={figures['largest'] + 1} needs" in shown.out  # Padding needs room for a sum.


def test_with_no_size_for_a_budget_the_device_is_the_limit(plan, monkeypatch):
    monkeypatch.setattr("jaxckpt._targets.target.available_bytes", lambda: 4096)
    figures, _ = plan("build", "--largest", "rows", "--budget", "min")
    assert figures["budget_bytes"] == 4096 > figures["largest"] * 64 * 4 > 2048


def test_the_json_says_if_nothing_fits(plan):
    figures, shown = plan("build", "--largest", "rows", "--budget", "100", status=1)
    assert (figures["fits"], figures["largest"]) == (False, None)
    assert "not even rows=1 fits" in shown.err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["build", "--largest", "row"], "no keyword 'row'. Did you mean 'rows'?"),
        (["build", "--largest", "name"], "name is 'linear' by default"),
        (["build", "--largest", "rows", "--target", "tpu-v5"], "Did you mean"),
        (["broken", "--largest", "width"], "takes arguments (rows)"),
        (["broken", "--largest", "rows"], "raised KeyError at sized_model.py:10: 1"),
        (["misplaced"], "a dict in the place of the optimizer"),
    ],
)
def test_a_bad_function_or_keyword_is_one_line(plan, arguments, says):
    figures, shown = plan(*arguments, status=1)
    (line,) = shown.err.splitlines()
    assert says in line and figures is None


@pytest.mark.parametrize("function", ["adapted", "adapted_step", "lora"])
def test_frozen_weights_are_held_once_with_no_gradient_or_moments(plan, function):
    figures, _ = plan(function)
    assert FROZEN_BYTES < figures["peak_bytes"] < 1.5 * FROZEN_BYTES


def test_frozen_weights_may_be_streamed(plan):
    with with_a_host(), forcing([Streaming]):
        figures, _ = plan("adapted_step", "--budget", "1GiB")
    assert figures["peak_parts"]["weights"] < FROZEN_BYTES / 10


def test_a_default_beyond_what_jax_can_index_is_only_a_start():
    assert search(linear, start=7_000_000_000)[0].value == search(linear)[0].value


@pytest.mark.parametrize("start", [18, 50, 152])
@pytest.mark.parametrize(("most", "expected"), [(20, 18), (100, 50), (120, 101), (10**4, 152)])
def test_a_model_that_takes_only_a_few_sizes_gets_the_largest_of_those(start, most, expected):
    depths = {18, 34, 50, 101, 152}
    found, _ = search(lambda size: LIMIT * size // most, start, depths.__contains__)
    assert found.value == expected
