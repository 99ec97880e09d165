"""The process's real peak resident memory, beside the compiled figure. Linux only.

Each budget runs in a process of its own. The figure is how far resident memory rises while one
gradient is computed, so it should equal the compiled temporaries plus the results.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax

import jaxckpt
from benchmarks.measure import MIB, compile_gradient, report
from benchmarks.workloads import gpt


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(budget):
    loss, *args = jax.block_until_ready(gpt(rows=32))
    plan = jaxckpt.plan(loss, *args, budget=budget)
    compiled = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_bytes("VmRSS")
    jax.block_until_ready(compiled(*args))
    analysis = compiled.memory_analysis()
    return {
        "compiled_mib": (analysis.temp_size_in_bytes + analysis.output_size_in_bytes) / MIB,
        "resident_mib": (status_bytes("VmHWM") - before) / MIB,
    }


def score(budget):
    command = [sys.executable, "-m", "benchmarks.resident", budget]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ratio = figures["resident_mib"] / figures["compiled_mib"]
    return report(budget, figures | {"ratio": ratio}, {"in step": 0.75 < ratio < 1.25})


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        sys.exit(bool(sum(map(score, ("2GiB", "1GiB", "512MiB", "min")))))
