"""Plan files of earlier releases keep opening. Never write these files again: they stand for those
that users have. The losses use `lax` alone, which every release of JAX traces alike."""

from pathlib import Path
from unittest import mock

import jax
import optax
import pytest
from jax import lax

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak
from jaxckpt._graph.primitives import PRIMITIVES
from jaxckpt._levers import LEVERS, OffloadedSegment, ScanRuns, Segment
from jaxckpt._levers.scan import Run
from jaxckpt._search.cache import digest
from jaxckpt._search.plan_files import PlanFile, read_plan
from jaxckpt._step.driver.planning import VARIANTS
from jaxckpt._step.variants.microbatches import Microbatches
from jaxckpt._step.variants.streaming import Streaming
from tests.forced import plain_training, with_a_host
from tests.models import normal, weights
from tests.test_parallel import make_mesh

FILES = Path(__file__).with_name("plan_files")


def layers(ws, x):
    for w in ws:
        x = lax.sin(lax.dot(x, w))
    return x


def shifted_logits(params, x):
    logits = lax.dot(layers(params[:-1], x), params[-1])
    return lax.reduce_sum(lax.sin(lax.slice(logits, (1, 0), logits.shape)), (0, 1))


def pairs_of_rows(params, x):
    z = layers(params[:-1], x)
    scores = lax.dot_general(z, z, (((1,), (1,)), ((), ())))
    return lax.reduce_sum(lax.sin(lax.slice(scores, (0, 0), (256, 512))), (0, 1))


ARGS = [*weights(6), normal(32, 256) / 8], normal(512, 32)
CASES = [("format_1", shifted_logits), ("format_2", shifted_logits), ("format_2", pairs_of_rows)]


@pytest.mark.parametrize(("format", "loss"), CASES)
def test_a_plan_opens_and_can_be_saved_again(format, loss, tmp_path, caplog):
    path = FILES / f"{format}_{loss.__name__}.json"
    for _ in range(2):
        plan = jaxckpt.plan(loss, *ARGS, saved=path)
        plan.save(path := tmp_path / "again.json")
    assert caplog.text.count("is made again") == 1
    ours = compile_gradient(plan.fn, *ARGS, options=plan.compiler_options)
    assert peak(ours) == plan.peak_bytes < plan.baseline_bytes
    assert error(ours(*ARGS), jax.value_and_grad(loss)(*ARGS)) < 1e-4


@pytest.mark.parametrize(("format", "loss"), CASES)
def test_a_steps_plan_opens(format, loss):
    path = FILES / f"{format}_{loss.__name__}_step.json"
    step = jaxckpt.train_step(loss, optax.sgd(1.0), saved=path)
    state, metrics = step(step.init(ARGS[0]), ARGS[1])
    grads = jax.tree.map(lax.sub, ARGS[0], state.params)
    assert error((metrics["loss"], grads), jax.value_and_grad(loss)(*ARGS)) < 1e-4


def cast_before_a_scan(stack, x):
    x, stack = (lax.convert_element_type(each, "bfloat16") for each in (x, stack))
    x, _ = lax.scan(lambda x, w: (lax.sin(lax.dot(x, w)), None), x, stack)
    return lax.reduce_sum(lax.convert_element_type(x, "float32"), (0, 1))


def test_a_plan_opens_that_was_made_before_casts_moved_into_scans(tmp_path):
    loss, args = cast_before_a_scan, (jax.numpy.stack(weights(16)), ARGS[1])
    path = FILES / "format_2_cast_before_a_scan.json"
    for _ in range(2):
        plan = jaxckpt.plan(loss, *args, saved=path)
        plan.save(path := tmp_path / "again.json")
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert peak(ours) == plan.peak_bytes < plan.baseline_bytes
    assert error(ours(*args), jax.value_and_grad(loss)(*args)) < 3e-2


def attention(ws, x):
    rows, keys = (lax.broadcasted_iota("int32", (len(x), len(x)), dim) for dim in (0, 1))
    for w in ws:
        scores = lax.dot_general(lax.dot(x, w), x, (((1,), (1,)), ((), ())))
        scores = lax.select(lax.ge(rows, keys), scores, lax.full_like(scores, -1e9))
        shift = lax.broadcast_in_dim(lax.reduce_max(scores, (1,)), scores.shape, (0,))
        terms = lax.exp(lax.sub(scores, lax.stop_gradient(shift)))
        total = lax.broadcast_in_dim(lax.reduce_sum(terms, (1,)), scores.shape, (0,))
        x = lax.sin(lax.dot(lax.div(terms, total), x))
    return lax.reduce_sum(lax.sin(x), (0, 1))


ATTENTION_ARGS = weights(3), normal(1024, 32) / 2


@pytest.mark.parametrize(("loss", "args"), [(shifted_logits, ARGS), (attention, ATTENTION_ARGS)])
def test_a_plan_of_format_3_opens(loss, args):
    plan = jaxckpt.plan(loss, *args, saved=FILES / f"format_3_{loss.__name__}.json")
    assert ("attention in tiles" in str(plan)) == (loss is attention)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    assert peak(ours) == plan.peak_bytes < plan.baseline_bytes
    assert error(ours(*args), jax.value_and_grad(loss)(*args)) < 1e-4


def test_an_older_plan_that_has_outgrown_its_budget_is_made_again(monkeypatch):
    file = read_plan(FILES / "format_3_shifted_logits.json")
    stored = file.document | {"choice": {"kind": "Choice", "recipe": []}}
    monkeypatch.setattr("jaxckpt._plan.read_plan", lambda _: PlanFile("plan.json", stored, 3))
    plan = jaxckpt.plan(shifted_logits, *ARGS, saved="plan.json")
    assert plan.peak_bytes <= stored["budget_bytes"] < plan.baseline_bytes


def mean_of_layers(ws, x):
    return lax.div(lax.reduce_sum(layers(ws, x), (0, 1)), float(x.size))


def in_weights_dtype(ws, x):
    return lax.reduce_sum(layers(ws, lax.sin(x).astype(ws[0].dtype)), (0, 1))


STEP_ARGS = weights(8, 128), normal(16, 128)


def assert_trains(step):
    """Returns the state after one step."""
    params, x = STEP_ARGS
    state, _ = step(step.init(params, batch=x), x)
    expected = plain_training(mean_of_layers, optax.adam(1e-2), params, [x])[:2]
    assert error(jax.device_get((state.params, state.opt_state)), expected) < 1e-3
    return state


def test_a_plan_of_format_3_shards_the_state_and_has_microbatches():
    path, fields = FILES / "format_3_sharded_step.json", {"mesh": make_mesh(4), "microbatches": 2}
    state = assert_trains(
        jaxckpt.train_step(mean_of_layers, optax.adam(1e-2), saved=path, **fields)
    )
    assert all("data" in w.sharding.spec for w in state.params)


def test_a_plan_of_format_3_streams_the_state():
    with with_a_host():
        path = FILES / "format_3_streamed_step.json"
        state = assert_trains(jaxckpt.train_step(mean_of_layers, optax.adam(1e-2), saved=path))
    assert {w.sharding.memory_kind for w in state.params} == {"pinned_host"}


def test_a_plan_of_format_3_in_mixed_precision_is_made_again_to_its_budget():
    path, (params, x) = FILES / "format_3_mixed_step.json", STEP_ARGS
    step = jaxckpt.train_step(
        in_weights_dtype, optax.sgd(1.0), accumulation="mixed_precision", saved=path
    )
    state = step.init(params)
    assert step.plan(state, x).peak_bytes <= read_plan(path).document["budget_bytes"]
    moved = jax.tree.map(lax.sub, params, step(state, x)[0].params)
    assert error(moved, jax.grad(in_weights_dtype)(params, x)) < 0.1


@pytest.mark.parametrize("has_recipe", [False, True])
def test_a_plan_that_is_made_again_keeps_its_layout_for_a_state_that_is_made_already(has_recipe):
    file = read_plan(FILES / "format_3_sharded_step.json")
    assert file.document["choice"]["recipe"]
    choice = file.document["choice"] | ({} if has_recipe else {"recipe": []})
    file = PlanFile("plan.json", file.document | {"choice": choice}, 3)
    with mock.patch("jaxckpt._step.driver.train_step.read_plan", lambda _: file):
        step = jaxckpt.train_step(
            mean_of_layers, optax.adam(1e-2), saved="plan.json", mesh=make_mesh(4), microbatches=2
        )
    state, _ = step(step.init(STEP_ARGS[0]), STEP_ARGS[1])
    assert all("data" in w.sharding.spec for w in state.params)
    assert ("recomputes nothing" in str(step.plan(state, STEP_ARGS[1]))) != has_recipe


def test_what_decides_a_graphs_nodes_has_not_changed():
    """If it must, raise the `FORMAT` of plan files, so that they keep opening."""
    tidied = [(name, each) for name, each in sorted(PRIMITIVES.items()) if each.tidied]
    facts = [(name, each.cost.fusion.name, each.is_elementwise) for name, each in tidied]
    assert digest(facts)[:16] == "9304c4b0a8670967"


def test_a_file_with_an_offload_a_scan_and_variants_is_read_as_it_was_written():
    segment = {"kind": "Segment", "start": 0, "stop": 4, "saved": [7], "inner": []}
    body = [segment | {"offloaded": []}, segment | {"start": 4, "stop": 9, "offloaded": [2]}]
    scan = {"kind": "Loop", "start": 3, "runs": [{"kind": "Run", "shape": [2, 3], "body": body}]}
    settings = {"microbatches": 4, "lean_schedule": False, "offload_optimizer": True}
    file = PlanFile("plan.json", {"choice": {"kind": "Choice", "recipe": [scan], **settings}}, 2)
    segments = Segment(0, 4, (7,)), OffloadedSegment(4, 9, (7,), offloaded=(2,))
    recipe, variants = file.choice(LEVERS, VARIANTS)
    assert recipe == (ScanRuns(3, (Run((2, 3), segments),)),)
    assert variants == (Microbatches(4), Streaming(state=None))
