"""Fewer checkpoints for equinox's loop: the gradient, and what they cost."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from jaxckpt._levers.solver import repeats
from tests.models import assert_same_gradient, normal


@pytest.mark.parametrize(("count", "steps"), [(2, 100), (4, 400), (12, 100)])
def test_the_repeated_steps_are_near_those_that_equinox_runs(count, steps):
    calls = []

    def step(carry):
        jax.debug.callback(calls.append, carry[0])
        return carry[0] + 1, jnp.sin(carry[1])

    def solve(x):
        options = {"kind": "checkpointed", "checkpoints": count}
        return eqxi.while_loop(lambda carry: carry[0] < steps, step, (0, x), **options)[1]

    jax.jit(jax.grad(solve))(1.0)
    jax.effects_barrier()
    assert repeats(count, steps) == pytest.approx(len(calls) / steps, rel=0.15)


def test_a_plan_with_fewer_checkpoints_keeps_the_gradient_and_says_what_more_steps_cost():
    def loss(w, y):
        def step(carry):
            return carry[0] + 1, carry[1] + jnp.tanh(jnp.roll(carry[1], 1, 0) @ w) / 20

        options = {"kind": "checkpointed", "max_steps": 4096}
        return eqxi.while_loop(lambda carry: carry[0] < 40, step, (0, y), **options)[1].var()

    args = normal(16, 16) / 4, normal(256, 16)
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert plan.peak_bytes < plan.baseline_bytes / 4
    assert "checkpoints, at test_solver.py" in str(plan) and "Of 1000 steps" in str(plan)
    assert_same_gradient(plan.fn, loss, *args)
