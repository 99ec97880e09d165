"""Plan files of earlier releases keep opening. Never write these files again: they stand for those
that users have. The losses use `lax` alone, which every release of JAX traces alike."""

from pathlib import Path

import jax
import optax
import pytest
from jax import lax

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak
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


def test_the_plan_of_another_program_is_still_refused():
    with pytest.raises(jaxckpt.ConfigError, match="other operations"):
        jaxckpt.plan(pairs_of_rows, *ARGS, saved=FILES / "format_1_shifted_logits.json")
