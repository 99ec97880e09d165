"""What planning and a restart cost, in compilations of the plain gradient."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import optax

import jaxckpt
from benchmarks.measure import compile_gradient, peak, report, temporaries
from benchmarks.workloads import gpt
from jaxckpt._step.driver import planning
from jaxckpt._step.driver.layout_offers import LayoutOffers


def timed(fun, *args, **kwargs):
    jax.clear_caches()
    start = time.perf_counter()
    return fun(*args, **kwargs), time.perf_counter() - start


def score(layers):
    loss, *args = gpt(abstract=True, layers=layers)
    plain, seconds = timed(compile_gradient, loss, *args)
    fixed = peak(plain) - temporaries(plain)
    budgets = {f"1/{n}": fixed + temporaries(plain) // n for n in (2, 5)} | {"min": "min"}
    costs = {
        label: timed(jaxckpt.plan, loss, *args, budget=budget)[1] / seconds
        for label, budget in budgets.items()
    }
    checks = {label: cost <= 3 for label, cost in costs.items()}
    return report(f"{layers} layers", {"plain_seconds": seconds} | costs, checks)


def second_shape():
    """A step's second batch, which is a row shorter, in compilations of that batch's plain step."""
    loss, params, tokens = gpt(abstract=True)
    short = tokens.update(shape=(len(tokens) - 1, tokens.shape[1]))
    step = jaxckpt.train_step(loss, optax.adamw(1e-3), budget="300MiB")
    state = step.init(params)
    step.compile(state, tokens)

    def by_hand(state, tokens):
        value, grads = jax.value_and_grad(loss)(state.params, tokens)
        updates, opt_state = optax.adamw(1e-3).update(grads, state.opt_state, state.params)
        return optax.apply_updates(state.params, updates), opt_state, value

    seconds = timed(lambda: jax.jit(by_hand).lower(state, short).compile())[1]
    cost = timed(step.compile, state, short)[1] / seconds
    return report("a second shape", {"plain_seconds": seconds, "cost": cost}, {"cost": cost <= 1.5})


def cpu_seconds(cache):
    """From `train_step` to a compiled step, or with no `cache` given, for the plain gradient."""
    loss, params, tokens = gpt(abstract=True, layers=6, width=128, length=256)
    jax.devices()
    start = time.process_time()
    if cache is None:
        compile_gradient(loss, params, tokens)
    else:
        os.environ["JAXCKPT_CACHE_DIR"] = cache
        step = jaxckpt.train_step(loss, optax.adamw(1e-3), budget="40MiB")
        step.compile(step.init(params, batch=tokens), tokens)
    return time.process_time() - start


def start_and_restart():
    """Each figure is from a new process."""
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool,
    ):
        plain, first, again = pool.map(cpu_seconds, [None, cache, cache])
    figures = {"plain_seconds": plain, "start": first / plain, "restart": again / plain}
    checks = {"start": figures["start"] <= 6, "restart": figures["restart"] <= 1.5}
    return report("a step", figures, checks)


def layout_cost():
    """The CPU time of choosing a layout on 64 devices, over that of compiling the gradient."""
    jax.config.update("jax_num_cpu_devices", 64)
    shape = {"layers": 32, "width": 1024, "heads": 16, "length": 4096, "rows": 2}
    (loss, params, tokens), seconds = gpt(abstract=True, **shape), []
    start = time.process_time()
    compile_gradient(loss, params, tokens)
    plain = time.process_time() - start

    def choose(program, *_):
        start = time.process_time()
        _ = LayoutOffers.of(program).by_speed
        seconds.append(time.process_time() - start)
        raise StopIteration  # The rest of planning is no part of this figure.

    step = jaxckpt.train_step(loss, optax.adamw(1e-3), mesh=jax.make_mesh((64,), ("data",)))
    with mock.patch.object(planning, "in_best_layout", choose), contextlib.suppress(StopIteration):
        step.init(params, batch=tokens)
    return seconds[0] / plain


def choosing_a_layout():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cost = pool.submit(layout_cost).result()
    return report("a layout", {"cost": cost}, {"cost": cost <= 1})


if __name__ == "__main__":
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    jax.devices()  # Starting the back end is no part of either figure.
    misses = start_and_restart() + sum(map(score, (8, 80))) + second_shape() + choosing_a_layout()
    sys.exit(bool(misses))
