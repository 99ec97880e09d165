"""Plans run on the device that is here: gradients, the real peak, and time against hand placement.

`python -m benchmarks.device [WORKLOAD ...]` prints a table for the manual, and exits with 1 if a
target is missed. On a CPU the models are small, and there is no real peak, kernel or offload.

Timing kernels takes memory too, and an allocator's peak cannot be reset, so one process compiles
the programs and another runs them. Only one holds the device at a time, as a TPU demands.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from tabulate import tabulate

import jaxckpt
from benchmarks.measure import MIB, compile_gradient, error, in_rounds, peak
from benchmarks.workloads import gpt, gpt2_small, lstm, resnet, unet

MEDIUM = {"layers": 8, "width": 1024, "heads": 8, "length": 2048, "rows": 2, "vocabulary": 32768}
SMALL = {"layers": 3, "width": 64, "heads": 2, "length": 512, "rows": 2}
# For an accelerator, and for a CPU.
WORKLOADS = {
    "gpt": (partial(gpt, scanned=True, **MEDIUM), partial(gpt, scanned=True, **SMALL)),
    "gpt2_small": (gpt2_small, gpt),
    "resnet": (partial(resnet, rows=256, side=64), resnet),
    "unet": (partial(unet, rows=32, side=256), unet),
    "lstm": (partial(lstm, rows=1024), lstm),
}
PLAIN, BY_HAND, FUSED = "plain", "by hand", "by hand, fused"
LIKE_HAND, LEAST = "plan in that memory", 'plan for "min"'


def cudnn(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def splash(q, k, v):
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    mask = kernels.MultiHeadMask([kernels.CausalMask((q.shape[1],) * 2)] * q.shape[2])
    kernel = kernels.make_splash_mha_single_device(mask, block_sizes=kernels.BlockSizes(*[512] * 8))
    heads = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    return jax.vmap(kernel)(*heads).swapaxes(1, 2)


def fused_kernel():
    """None on a CPU, and on a GPU as old as the T4."""
    device = jax.devices()[0]
    if device.platform == "gpu":
        return cudnn if float(device.compute_capability) >= 8 else None
    return splash if device.platform == "tpu" else None


def workload(name):
    build = WORKLOADS[name][jax.default_backend() == "cpu"]
    return partial(build, dtype=jnp.bfloat16) if name == "gpt" and fused_kernel() else build


def compile_programs(name):
    """By label: a serialized program, and what is known of it before it runs."""
    build, programs = workload(name), {}
    loss, *args = build(abstract=True)

    def add(label, fun, options, **known):
        compiled = compile_gradient(fun, *args, options=options)
        programs[label] = serialize(compiled), {"planned": peak(compiled)} | known
        return peak(compiled)

    add(PLAIN, loss, None)
    size = add(BY_HAND, build(jax.checkpoint, abstract=True)[0], jaxckpt.compiler_options())
    if name == "gpt" and (kernel := fused_kernel()):
        size = add(FUSED, build(jax.checkpoint, abstract=True, kernel=kernel)[0], None)
    for label, budget in ((LIKE_HAND, size), (LEAST, "min")):
        start = time.perf_counter()
        plan = jaxckpt.plan(loss, *args, budget=budget)
        seconds = time.perf_counter() - start
        print(str(plan).partition("\n\n")[0], end="\n\n", flush=True)
        known = {"planned": plan.peak_bytes, "host": plan.host_bytes, "planning": seconds}
        add(label, plan.fn, plan.compiler_options, **known)
    return programs


def sample(leaf):
    """Every seventh entry, on the host."""
    return np.asarray(leaf).ravel()[::7].copy()


def run_programs(name, compiled):
    """The device's name, and a row of the table for each program."""
    _, *args = workload(name)(abstract=False)
    device, programs, peaks, results = jax.devices()[0], {}, {}, {}
    for label in sorted(compiled, key=lambda x: compiled[x][1]["planned"]):  # The peak only rises.
        programs[label] = deserialize_and_load(*compiled[label][0], execution_devices=[device])
        results[label] = jax.tree.map(sample, programs[label](*args))
        peaks[label] = (device.memory_stats() or {}).get("peak_bytes_in_use")
    seconds = dict(zip(programs, in_rounds(programs.values(), args).values(), strict=True))
    errors = {label: error(result, results[PLAIN]) for label, result in results.items()}
    hand, rows = FUSED if FUSED in compiled else BY_HAND, []
    is_cpu = device.platform == "cpu"
    for label, (_, known) in compiled.items():
        ratio = np.median(seconds[label] / seconds[hand])
        checks = {
            "peak": (peaks[label] or 0) <= 1.02 * known["planned"],
            "time": label != LIKE_HAND or ratio <= 1.05 or is_cpu,  # Too small there to tell.
            "gradient": errors[label] <= max(3 * errors[hand], 1e-4 if is_cpu else 1e-2),
            "offload": (name, label) != ("gpt", LEAST) or known["host"] > 0 or is_cpu,
        }
        rows.append(
            {
                "Model": name,
                "Program": label,
                "Compiled, MiB": known["planned"] / MIB,
                "Real, MiB": peaks[label] and peaks[label] / MIB,
                "Host, MiB": known.get("host", 0) / MIB,
                "Time, ms": 1000 * np.median(seconds[label]),
                "Over by hand": ratio,
                "Error": errors[label],
                "Planning, s": known.get("planning"),
                "Missed": ", ".join(what for what, holds in checks.items() if not holds),
            }
        )
    return device.device_kind, rows


def in_a_fresh_process(fun, *args):
    """Unlike a `multiprocessing.Pool`, this raises if the process is killed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fun, *args).result()


if __name__ == "__main__":
    names, table = sys.argv[1:] or ["gpt"], []
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"There is no workload {unknown.pop()!r}. Choose from {', '.join(WORKLOADS)}.")
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    for name in names:
        kind, rows = in_a_fresh_process(
            run_programs, name, in_a_fresh_process(compile_programs, name)
        )
        table += rows
    print(f"On {kind}, with jax {jax.__version__}:\n")
    print(tabulate(table, "keys", "github", floatfmt=".4g"))
    sys.exit(any(row["Missed"] for row in table))
