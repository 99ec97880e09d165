"""What `tune=True` gains.

`python -m benchmarks.tuning [WORKLOAD ...]` tunes with room to spare, and in the memory of
checkpoints by hand. Each winner is then timed anew.
"""

import os
import sys

import jax

import jaxckpt
from benchmarks.measure import compile_gradient, peak, report, time_ratio
from benchmarks.workloads import WORKLOADS


def score(name):
    loss, *args = WORKLOADS[name]()
    hand_loss = WORKLOADS[name](jax.checkpoint, abstract=True)[0]
    rivals = {
        "plain": compile_gradient(loss, *args),
        "hand": compile_gradient(hand_loss, *args, options=jaxckpt.compiler_options()),
    }
    figures = {}
    for label, rival in rivals.items():
        plan = jaxckpt.plan(loss, *args, budget=peak(rival), tune=True)
        ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
        figures[f"vs_{label}"] = time_ratio(ours, rival, *args)
    checks = {
        "plain": figures["vs_plain"] <= (0.85 if name == "gpt" else 1.05),
        "hand": figures["vs_hand"] <= 1,
    }
    return report(name, figures, checks)


if __name__ == "__main__":
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    sys.exit(bool(sum(map(score, sys.argv[1:] or WORKLOADS))))
