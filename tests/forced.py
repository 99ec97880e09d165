"""Steps that follow a choice of the test's, and plain optax to compare them with."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np
import optax

from jaxckpt._search.candidates import Candidates, alternatives, go_together
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision
from jaxckpt._search.variant import Choice
from jaxckpt._step.driver import planning
from jaxckpt._targets.hardware import HARDWARE


def with_a_host():
    """The CPU can offload, but gains nothing by it. Here the planner is told that it does."""
    cpu = dataclasses.replace(HARDWARE["cpu"], host_bytes_per_second=1e12)
    return mock.patch.dict(HARDWARE, cpu=cpu)


@contextlib.contextmanager
def forcing(kinds, pick=lambda options: options[-1], pick_recipe=lambda recipes: (), pads=False):
    """Steps with a budget use a variant of each of `kinds` that is offered. Yields the choices."""
    choices = []

    def decide(problem):
        if pads:
            job = problem.program.job.with_same_loss(may_pad=True)
            problem = dataclasses.replace(
                problem, program=dataclasses.replace(problem.program, job=job)
            )
        variants = problem.given
        for kind in (kind for kind in kinds if kind in problem.variants):
            offered = [
                each for each in alternatives(problem, kind) if go_together((*variants, each))
            ]
            variants += (pick(offered),) if offered else ()
        compiler, more = Compiler(problem), variants[len(problem.given) :]
        found = Candidates(problem, compiler.plain_flops, lambda: 0).usual(more)
        variants = problem.in_order(variants)
        recipes = [each.choice.recipe for each in found if each.choice.variants == variants]
        choices.append(Choice(pick_recipe(recipes), variants))
        compiler.measure(choices[-1])
        return Decision(choices[-1], 0.0, None, problem, compiler)

    with mock.patch.object(planning, "fit_or_refuse", decide):
        yield choices


def plain_training(loss, optimizer, params, batches, clip_norm=None, skips=True):
    """The parameters, the optimizer's state, and each step's loss and norm, by plain JAX."""
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, opt_state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        norm = optax.tree.norm(grads)
        if clip_norm is not None:
            grads = optax.clip_by_global_norm(clip_norm).update(grads, None)[0]
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), (value, norm)

    state, figures = (params, optimizer.init(params)), []
    for batch in batches:
        new, figure = step(*state, batch)
        state = state if skips and not np.isfinite(figure[1]) else new
        figures.append(figure)
    return jax.device_get((*state, figures))
