"""Plans run on the device that is here: gradients, real peaks, times, and the model's constants.

`python -m benchmarks.device [WORKLOAD ...] [--json FILE]` needs only a checkout, JAX, optax, chex,
psutil and tqdm. It prints each row as soon as it is done, the most telling first, and exits with 1
if a workload fails or misses a target. On a CPU the models are small, and there is no real peak,
kernel or offload.

Timing kernels takes memory too, and an allocator's peak cannot be reset, so one process compiles a
workload and another runs it. Only one holds the device at a time, as a TPU demands.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax

from benchmarks import device_constants, device_plans, device_steps
from benchmarks.measure import report

# Each stage is given a folder that the workload's stages share, and yields rows for `report`.
WORKLOADS = {
    "constants": [device_constants.measure],
    **{
        name: [partial(device_steps.compile_step, name), partial(device_steps.run_packed, name)]
        for name in ("llama", "long")
    },
    "streamed": [device_steps.compile_streamed, device_steps.run_streamed],
} | {
    name: [partial(device_plans.compile_programs, name), partial(device_plans.run_programs, name)]
    for name in device_plans.WORKLOADS
}
USUAL = ["constants", "llama", "streamed", "gpt"]  # These fit Colab's cards.


def run_stage(stage, folder, rows_file):
    os.environ["JAXCKPT_CACHE_DIR"] = str(folder)
    misses = 0
    for label, figures, checks in stage(folder):
        misses += report(label, figures, checks)
        if rows_file:
            missed = [name for name, holds in checks.items() if not holds]
            where = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
            with rows_file.open("a") as file:
                print(json.dumps({"row": label, **figures, "missed": missed, **where}), file=file)
    sys.exit(2 if misses else 0)  # An exception gives 1.


def run_workload(name, seconds, rows_file):
    """Whether it met its targets. It may also crash or hang, and the next one still runs."""
    with tempfile.TemporaryDirectory() as folder:
        for stage in WORKLOADS[name]:
            process = multiprocessing.get_context("spawn").Process(
                target=run_stage, args=(stage, Path(folder), rows_file)
            )
            process.start()
            process.join(seconds)
            if is_late := process.is_alive():
                process.kill()
                process.join()
            if process.exitcode not in (0, 2):
                why = f"ran past {seconds} s" if is_late else f"exit code {process.exitcode}"
                print(f"{name:22} FAILED({why})", flush=True)
                return False
    return process.exitcode == 0


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=USUAL, help=", ".join(WORKLOADS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets a line for each row")
    parser.add_argument("--seconds", type=int, default=240, help="the most for each process")
    given = parser.parse_args(argv)
    if unknown := set(given.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}. Choose from {', '.join(WORKLOADS)}")
    return not all([run_workload(name, given.seconds, given.json) for name in given.workloads])


if __name__ == "__main__":
    sys.exit(main())
