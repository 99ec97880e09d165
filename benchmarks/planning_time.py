"""What planning costs with no cache, in compilations of the plain gradient, at 8 and 80 layers."""

import os
import sys
import time

import jax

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
    checks = {label: cost <= 6 for label, cost in costs.items()}
    return report(f"{layers} layers", {"plain_seconds": seconds} | costs, checks)


if __name__ == "__main__":
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    jax.devices()  # Starting the back end is no part of either figure.
    sys.exit(bool(sum(map(score, (8, 80)))))
