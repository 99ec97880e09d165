"""What planning costs with no cache, in compilations of the plain gradient, at 8 and 80 layers."""

import os
import sys
import time

import jax
import optax

import jaxckpt
from benchmarks.measure import compile_gradient, peak, report, temporaries
from benchmarks.workloads import gpt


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


if __name__ == "__main__":
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    jax.devices()  # Starting the back end is no part of either figure.
    sys.exit(bool(sum(map(score, (8, 80))) + second_shape()))
