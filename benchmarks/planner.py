"""Plans against the plain program and against checkpoints placed by hand.

`python -m benchmarks.planner [WORKLOAD ...]` exits with 1 if a target is missed.
"""

import os
import statistics
import sys
import time

import jax

import jaxckpt
from benchmarks.measure import (
    MIB,
    compile_gradient,
    error,
    peak,
    report,
    temporaries,
    time_ratio,
    work,
)
from benchmarks.workloads import WORKLOADS

MOST_WORK_AT_HALF = {"lstm": 1.25}
MOST_OF_HAND_AT_MIN = {"lstm": 0.13}
LEAST_CUT_AT_MIN = {"gpt": 25, "gpt_scanned": 15, "unet": 12}
MOST_OF_PLAIN_WHEN_BALANCED = {"gpt": 0.65, "gpt_scanned": 0.65}


def score(name):
    """Print a row for each budget. Returns the misses, and our time over the hand placement's."""
    loss, *args = WORKLOADS[name]()
    hand_loss = WORKLOADS[name](jax.checkpoint, abstract=True)[0]
    options = jaxckpt.compiler_options()
    hand = compile_gradient(hand_loss, *args, options=options)
    start = time.perf_counter()
    plain = compile_gradient(loss, *args)
    compilation = time.perf_counter() - start
    expected, plain_work = plain(*args), work(loss, *args)
    hand_work = work(hand_loss, *args) / plain_work
    for label, program, flops in (("plain", plain, 1), ("by hand", hand, hand_work)):
        report(f"{name} {label}", {"temp_mib": temporaries(program) / MIB, "work": flops}, {})

    half = peak(plain) - temporaries(plain) // 2
    least = MOST_OF_HAND_AT_MIN.get(name, 1) * temporaries(hand)
    least = min(least, temporaries(plain) / LEAST_CUT_AT_MIN.get(name, 1))
    balanced = MOST_OF_PLAIN_WHEN_BALANCED.get(name, 0.85) * temporaries(plain)
    targets = {  # The budget, the most temporaries, and the most work.
        "roomy": (peak(plain), temporaries(plain), 1),
        "half": (half, temporaries(plain) / 2 + 1, MOST_WORK_AT_HALF.get(name, 1.08)),
        "hand": (peak(hand), temporaries(hand), hand_work),
        "min": ("min", least, 2),
        "balanced": (None, balanced, 1.01),
    }
    misses, times = 0, {}
    for label, (budget, most_memory, most_work) in targets.items():
        start = time.perf_counter()
        plan = budget and jaxckpt.plan(loss, *args, budget=budget)
        planning = (time.perf_counter() - start) / compilation
        fun = plan.fn if plan else jaxckpt.remat(loss, "balanced")
        ours = compile_gradient(fun, *args, options=plan.compiler_options if plan else options)
        figures = {
            "temp_mib": temporaries(ours) / MIB,
            "work": work(fun, *args) / plain_work,
            "error": error(ours(*args), expected),
            "planning_vs_compilation": planning,
        }
        if label == "hand":
            figures["time_vs_hand"] = times[label] = time_ratio(ours, hand, *args)
        checks = {
            "peak": not plan or peak(ours) == plan.peak_bytes,
            "memory": temporaries(ours) <= most_memory,
            "work": figures["work"] <= most_work,
            "gradient": figures["error"] < 1e-3,
            "planning": planning <= 6,
        }
        misses += report(f"{name} {label}", figures, checks)
    return misses, times["hand"]


if __name__ == "__main__":
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    misses, times = zip(*map(score, sys.argv[1:] or WORKLOADS), strict=True)
    mean = statistics.geometric_mean(times)
    slow = report("geometric mean", {"time_vs_hand": mean}, {"time": mean <= 1.05})
    sys.exit(bool(sum(misses) + slow))
