"""Plan files of earlier releases keep opening. Never write these files again: they stand for those
that users have. The losses use `lax` alone, which every release of JAX traces alike."""

from pathlib import Path

import jax
import optax
import pytest
from jax import lax

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak
from jaxckpt._ir.primitives import PRIMITIVES
from jaxckpt._levers import LEVERS, OffloadedSegment, ScanRuns, Segment
from jaxckpt._levers.scan import Run
from jaxckpt._search.measurements import digest
from jaxckpt._search.plan_files import PlanFile
from jaxckpt._train.planning import VARIANTS
from jaxckpt._variants.microbatches import Microbatches
from jaxckpt._variants.streaming import Streaming
from tests.models import normal, weights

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
def test_a_plan_opens_and_can_be_saved_again(format, loss, tmp_path):
    path = FILES / f"{format}_{loss.__name__}.json"
    for _ in range(2):
        plan = jaxckpt.plan(loss, *ARGS, saved=path)
        plan.save(path := tmp_path / "again.json")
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


def test_the_plan_of_another_program_is_still_refused():
    with pytest.raises(jaxckpt.ConfigError, match="other operations"):
        jaxckpt.plan(pairs_of_rows, *ARGS, saved=FILES / "format_1_shifted_logits.json")


def test_what_decides_a_graphs_nodes_has_not_changed():
    """If it must, add a version to `jaxckpt/_ir/versions.py`, so that plan files keep opening."""
    tidied = [(name, each) for name, each in sorted(PRIMITIVES.items()) if each.tidied]
    facts = [(name, each.cost.fusion.name, each.is_elementwise) for name, each in tidied]
    assert digest(facts)[:16] == "315e10b3af3e13ec"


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
