"""Models that are larger than the chip, planned from shapes for one v5e or its memory.

`python -m benchmarks.streaming tpu-v5e`, or `gpu-h100`, and then any of `JOBS`.
"""

import sys
import time

import optax

import jaxckpt
from benchmarks.measure import report
from benchmarks.state import GIB, MIXED
from benchmarks.workloads import llama

V5E = int(15.74 * GIB)
# The model, the budget, the limit of the host, and whether it must fit.
JOBS = {
    "1.5b": (llama("1.5b", rows=4), V5E, 48 * 10**9, True),
    "lora": (llama("8b", rows=4, lora=True), 8 * GIB, 24 * GIB, True),
    "8b": (llama("8b", rows=4), V5E, 128 * GIB, True),
    "small_host": (llama("8b", rows=4), V5E, 16 * GIB, False),
}


def on_target(target, name):
    (loss, params, batch, *frozen), budget, host, must_fit = JOBS[name]
    fields = MIXED | {"target": target, "budget": budget, "memory": {"max_host_memory": host}}
    start, step = time.perf_counter(), jaxckpt.train_step(loss, optax.adamw(3e-4), **fields)
    try:
        state = step.init(params, model_state=frozen[0] if frozen else None, batch=batch)
    except jaxckpt.BudgetError as error:
        print(error, end="\n\n")
        figures = {"plan_seconds": time.perf_counter() - start}
        checks = {"fits": not must_fit, "names_host": "host's memory ran out" in str(error)}
        return report(f"{target} {name}", figures, checks)
    seconds, plan = time.perf_counter() - start, step.plan(state, batch)
    print(plan, end="\n\n")
    figures = {
        "plain_gib": plan.baseline_bytes / GIB,
        "peak_gib": plan.peak_bytes / GIB,
        "host_gib": plan.host_bytes / GIB,
        "plan_seconds": seconds,
    }
    fits = plan.peak_bytes <= budget and plan.host_bytes <= host
    return report(f"{target} {name}", figures, {"fits": fits == must_fit})


if __name__ == "__main__":
    sys.exit(bool(sum(on_target(sys.argv[1], name) for name in sys.argv[2:] or JOBS)))
