"""Models that are larger than the chip, planned from shapes for one v5e or its memory.

`python -m benchmarks.streaming tpu-v5e`, or `gpu-h100`, and then any of `JOBS`.
"""

import sys
import time
from typing import NamedTuple

import jax
import optax

import jaxckpt
from benchmarks.measure import GIB, report
from benchmarks.state import MIXED
from benchmarks.workloads import llama

V5E = int(15.74 * GIB)


class Job(NamedTuple):
    model: tuple
    budget: int | str
    host: int
    host_is_too_small: bool = False


JOBS = {
    "1.5b": Job(llama("1.5b", rows=4), V5E, 48 * 10**9),
    "lora": Job(llama("8b", rows=4, lora=True), 8 * GIB, 24 * GIB),
    "8b": Job(llama("8b", rows=4), V5E, 128 * GIB),
    "small_host": Job(llama("8b", rows=4), V5E, 16 * GIB, host_is_too_small=True),
}


def on_target(target, name, job):
    (loss, params, batch, *frozen), budget, host, must_fail = job
    fields = MIXED | {"target": target, "budget": budget, "memory": {"max_host_memory": host}}
    if len(devices := jaxckpt.target_devices(target)) > 1:
        fields["mesh"] = jax.sharding.Mesh(devices, "data")
    start, step = time.perf_counter(), jaxckpt.train_step(loss, optax.adamw(3e-4), **fields)
    try:
        state = step.init(params, model_state=frozen[0] if frozen else None, batch=batch)
    except jaxckpt.BudgetError as error:
        print(error, end="\n\n")
        figures = {"plan_seconds": time.perf_counter() - start}
        checks = {
            "fits": must_fail,
            "names_host": not must_fail or "host's memory ran out" in str(error),
        }
        return report(f"{target} {name}", figures, checks)
    seconds, plan = time.perf_counter() - start, step.plan(state, batch)
    print(plan, end="\n\n")
    figures = {
        "plain_gib": plan.baseline_bytes / GIB,
        "peak_gib": plan.peak_bytes / GIB,
        "host_gib": plan.host_bytes / GIB,
        "plan_seconds": seconds,
    }
    fits = (budget == "device" or plan.peak_bytes <= budget) and plan.host_bytes <= host
    return report(f"{target} {name}", figures, {"fits": fits and not must_fail})


if __name__ == "__main__":
    sys.exit(bool(sum(on_target(sys.argv[1], name, JOBS[name]) for name in sys.argv[2:] or JOBS)))
