"""The largest jobs of the manual, trained for a few steps on the GPU that is here.

`python -m benchmarks.device_large JOB` gives JAX's allocator only the job's memory, and plans for
`"device"`. So a plan that is too large runs out of memory. The weights are random, and each step
has the same batch, so the loss must fall. `1.5b` and `1.5b-streamed` have the same losses.
"""

import functools
import os
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxckpt
from benchmarks import workloads
from benchmarks.compact import cast
from benchmarks.device_plans import real_peak
from benchmarks.device_steps import documents_like, random_like
from benchmarks.measure import GIB, MIB, report
from benchmarks.state import MIXED


class Job(NamedTuple):
    size: str
    gib: float
    host_gib: int = 0
    is_compact: bool = False
    rows: int = 4
    length: int = 2048
    lora: bool = False


JOBS = {
    "1.5b": Job("1.5b", 32),
    "1.5b-streamed": Job("1.5b", 11, 32),
    "1.5b-compact": Job("1.5b", 11, is_compact=True),
    "8b-compact": Job("8b", 44, is_compact=True),
    "8b-streamed": Job("8b", 16, 104),
    "8b-long": Job("8b", 16, 48, rows=1, length=122_880, lora=True),
}


def limit_memory(job):
    """This must come before JAX starts."""
    query = "nvidia-smi -i 0 --query-gpu=memory.total,memory.reserved --format=csv,noheader,nounits"
    total, reserved = map(int, subprocess.check_output(query.split()).split(b","))
    card = (total - reserved) * MIB  # JAX's share is of what the driver leaves.
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(job.gib * GIB / card)
    if job.host_gib:
        os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] = str(job.host_gib)
        os.environ["XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"] = "true"


def started(job, budget="device"):
    """The step, its first state, and the batch."""
    model = workloads.llama(job.size, rows=job.rows, length=job.length, lora=job.lora)
    (loss, params, tokens, *frozen), optimizer, fields = model, optax.adamw(2e-5), MIXED
    if job.is_compact:
        params, optimizer = cast(params, jnp.bfloat16), jaxckpt.compact(optimizer)
        fields = {"clip_norm": MIXED["clip_norm"]}
    memory = {"max_host_memory": job.host_gib * GIB}
    step = jaxckpt.train_step(loss, optimizer, budget=budget, memory=memory, **fields)
    make_params, *make_frozen = (functools.partial(random_like, x) for x in (params, *frozen))
    batch = documents_like(tokens)
    return (
        step,
        step.init(make_params, model_state=next(iter(make_frozen), None), batch=batch),
        batch,
    )


def losses_and_seconds(step, state, batch, steps):
    losses = []
    for _ in range(steps):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, batch))
        losses.append(float(metrics["loss"]))
    return losses, time.perf_counter() - start


def train(name, budget="device"):
    job, start = JOBS[name], time.perf_counter()
    step, state, batch = started(job, budget)
    step.compile(state, batch)
    figures, plan = {"start_seconds": time.perf_counter() - start}, step.plan(state, batch)
    print(str(plan).partition("\n\n")[0], flush=True)
    losses, seconds = losses_and_seconds(step, state, batch, 2 if job.lora else 3)
    figures |= {
        "planned_gib": plan.peak_bytes / GIB,
        "real_gib": real_peak() / GIB,  # With what the compiler took to time kernels.
        "host_gib": plan.host_bytes / GIB,
        "seconds": seconds,
        "first_loss": losses[0],
        "last_loss": losses[-1],
    }
    return report(
        f"{jax.devices()[0].device_kind}, {name}", figures, {"loss": losses[-1] < losses[0]}
    )


if __name__ == "__main__":
    if sys.argv[1:] not in ([name] for name in JOBS):
        sys.exit(f"Name one job: {', '.join(JOBS)}")
    limit_memory(JOBS[sys.argv[1]])
    sys.exit(train(sys.argv[1]))
