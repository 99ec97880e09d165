"""The process's real peak resident memory, beside the compiled figure. Linux only.

Each budget runs in a process of its own. The figure is how far resident memory rises while one
gradient is computed, beside the compiled temporaries plus results. The runtime's own memory comes
on top, so what is checked is that the two fall by as much.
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


def in_a_new_process(budget):
    command = [sys.executable, "-m", "benchmarks.resident", budget]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def score():
    plain = in_a_new_process("2GiB")
    misses = report("plain", plain, {})
    for budget in ("1GiB", "512MiB", "min"):
        figures = in_a_new_process(budget)
        compiled, resident = (plain[name] - figures[name] for name in plain)
        ratio = resident / compiled
        misses += report(budget, figures | {"fall_vs_compiled": ratio}, {"fall": 0.9 < ratio < 1.1})
    return misses


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        sys.exit(bool(score()))
