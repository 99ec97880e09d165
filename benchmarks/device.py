"""Plans run on the GPU that is here: the allocator's peak, and the time against hand placement.

`python -m benchmarks.device [WORKLOAD ...]` exits with 1 if a target is missed. Timing kernels
takes memory too, and an allocator's peak cannot be reset, so one process compiles a program and
another runs it.
"""

import multiprocessing
import os
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

import jaxckpt
from benchmarks.measure import MIB, compile_gradient, error, in_rounds, peak, report, temporaries
from benchmarks.workloads import gpt, gpt2_small, lstm, resnet, unet

MEDIUM = {"layers": 16, "width": 1024, "heads": 16, "length": 1024, "vocabulary": 32768}
WORKLOADS = {
    "gpt2_small": gpt2_small,
    "gpt_scanned": partial(gpt, scanned=True, dtype=jnp.bfloat16, **MEDIUM),
    "gpt_cudnn": partial(gpt, scanned=True, cudnn=True, dtype=jnp.bfloat16, **MEDIUM),
    "resnet": partial(resnet, rows=256, side=64),
    "unet": partial(unet, rows=32, side=256),
    "lstm": partial(lstm, rows=1024),
}
BUDGETS = ("half", "hand", "min")


def compile_programs(name, budget):
    """By label: a serialized program, the peak that was promised, and figures of its plan."""
    loss, *args = WORKLOADS[name](abstract=True)
    programs = {}
    if budget == "half":
        plain = programs["plain"] = compile_gradient(loss, *args)
        size = peak(plain) - temporaries(plain) // 2
    elif budget == "hand":
        hand_loss = WORKLOADS[name](jax.checkpoint, abstract=True)[0]
        size = peak(programs.setdefault("by hand", compile_gradient(hand_loss, *args)))
    else:
        size = budget
    start = time.perf_counter()
    plan = jaxckpt.plan(loss, *args, budget=size)
    figures = {"estimated": 1 + plan.overhead, "plan_seconds": time.perf_counter() - start}
    print(name, budget, plan, flush=True)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    others = {label: (serialize(each), peak(each), {}) for label, each in programs.items()}
    return others | {budget: (serialize(ours), plan.peak_bytes, figures)}


def sample(leaf):
    """Every seventh entry, on the host."""
    return np.asarray(leaf).ravel()[::7].copy()


def run_programs(name, compiled):
    """Print a row for each, and return the misses."""
    _, *args = WORKLOADS[name](abstract=False)
    programs, peaks, results = {}, {}, {}
    for label in sorted(compiled, key=lambda label: compiled[label][1]):  # The peak only rises.
        programs[label] = deserialize_and_load(*compiled[label][0])
        results[label] = jax.tree.map(sample, programs[label](*args))
        peaks[label] = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    seconds = dict(zip(programs, in_rounds(programs.values(), args).values(), strict=True))
    errors = {label: error(result, results["plain"]) for label, result in results.items()}
    misses = 0
    for label in ("plain", "by hand", *BUDGETS):
        _, promised, figures = compiled[label]
        figures = {
            "planned_mib": promised / MIB,
            "real_mib": peaks[label] / MIB,
            "ms": 1000 * np.median(seconds[label]),
            "vs_plain": np.median(seconds[label] / seconds["plain"]),
            "vs_hand": np.median(seconds[label] / seconds["by hand"]),
            "error": errors[label],
        } | figures
        checks = {
            "peak": peaks[label] <= 1.02 * promised,
            "time": label != "hand" or figures["vs_hand"] <= 1.05,
            "gradient": errors[label] <= max(3 * errors["by hand"], 1e-2),
        }
        misses += report(f"{name} {label}", figures, checks)
    return misses


def in_fresh_processes(fun, jobs, at_once):
    with multiprocessing.get_context("spawn").Pool(at_once, maxtasksperchild=1) as pool:
        return pool.starmap(fun, jobs, chunksize=1)


if __name__ == "__main__":
    os.environ |= {"JAXCKPT_CACHE_DIR": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if jax.default_backend() != "gpu":
        sys.exit("This needs a GPU, and JAX finds none.")
    compiled = {name: {} for name in sys.argv[1:] or WORKLOADS}
    jobs = [(name, budget) for name in compiled for budget in BUDGETS]
    found = in_fresh_processes(compile_programs, jobs, os.cpu_count())
    for (name, _), programs in zip(jobs, found, strict=True):
        compiled[name] |= programs
    del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    sys.exit(bool(sum(in_fresh_processes(run_programs, compiled.items(), 1))))
