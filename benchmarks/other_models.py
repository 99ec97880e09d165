"""What `"min"` does for unedited models of other libraries."""

import os
import statistics
import sys

import jaxckpt
from benchmarks.frameworks import MODELS
from benchmarks.measure import MIB, compile_gradient, error, peak, report, temporaries, work


def score(name):
    loss, *args = MODELS[name]()
    plan, plain = jaxckpt.plan(loss, *args, budget="min"), compile_gradient(loss, *args)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    figures = {
        "plain_mib": temporaries(plain) / MIB,
        "times_smaller": temporaries(plain) / temporaries(ours),
        "work": work(plan.fn, *args) / work(loss, *args),
        "error": error(ours(*args), plain(*args)),
    }
    checks = {
        "peak": peak(ours) == plan.peak_bytes,
        "memory": figures["times_smaller"] >= 1,
        "work": figures["work"] <= 2,
        "gradient": figures["error"] < 1e-2,
    }
    return report(name, figures, checks), figures["times_smaller"]


if __name__ == "__main__":
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    misses, cuts = zip(*map(score, sys.argv[1:] or MODELS), strict=True)
    median = statistics.median(cuts)
    short = report("median", {"times_smaller": median}, {"memory": median >= 4})
    sys.exit(bool(sum(misses) + short))
