"""What `import jaxckpt` adds to importing jax and optax, each time in a new process.

A module loads when one of its names is first used, so the cost of using every name is shown too.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.measure import report

RUNS = 9
SCRIPT = """
from time import perf_counter as now

start = now()
import jax, optax
base = now()
import jaxckpt
ours = now()
from jaxckpt import *
print([base - start, ours - base, now() - base])
"""


def measure(bytecode):
    # An installed package has its bytecode, which a checkout may lack.
    variables = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, env=variables))


def score():
    with tempfile.TemporaryDirectory() as bytecode:
        runs = [measure(bytecode) for _ in range(RUNS + 1)][1:]
    figures = {
        "jax_and_optax_seconds": statistics.median(base for base, _, _ in runs),
        "import_adds": statistics.median(ours / base for base, ours, _ in runs),
        "every_name_adds": statistics.median(every / base for base, _, every in runs),
    }
    return report("import", figures, {"import_adds": figures["import_adds"] <= 0.1})


if __name__ == "__main__":
    sys.exit(bool(score()))
