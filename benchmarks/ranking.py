"""How well the cost model predicts: some candidates of each frontier, compiled and timed here.

`python -m benchmarks.ranking [WORKLOAD ...]` takes the workloads of `benchmarks.device` on an
accelerator. With `--target NAME` it compiles for that one, and checks memory alone.
"""

import argparse
import os
import sys

import jax
import numpy as np
from scipy.stats import spearmanr

import jaxckpt
from benchmarks import device_plans, workloads
from benchmarks.measure import MIB, in_rounds, report
from jaxckpt._plan import outcome_of
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.ladder import pareto_candidates


def spread_out(candidates, points=8):
    """Those nearest to memories that are evenly spaced in the logarithm."""
    logs = np.log([each.estimate.peak for each in candidates])
    marks = np.linspace(logs.min(), logs.max(), points)
    return [candidates[at] for at in dict.fromkeys(abs(logs - x).argmin() for x in marks)]


def score(name, target):
    is_cpu = target is None and jax.default_backend() == "cpu"
    build = workloads.WORKLOADS[name] if is_cpu else device_plans.WORKLOADS[name][0]
    loss, *args = build(abstract=target is not None)
    outcome = outcome_of(jaxckpt.plan(loss, *args, budget="min", target=target))
    problem, compiler = outcome.problem, Compiler(outcome.problem)
    candidates = spread_out(pareto_candidates(outcome.usual_candidates()))
    compiled = np.array([compiler.measure(each.choice).temporaries for each in candidates])
    errors = compiled / [each.estimate.peak for each in candidates]
    columns = {"temp_mib": compiled / MIB, "over_model": errors}
    figures = {"least_error": errors.min(), "most_error": errors.max()}
    if target is None:
        params, rest = (dict(x) for x in problem.program.split_arguments())
        for at, leaf in enumerate(jax.tree.leaves(args)):
            (params if at in params else rest)[at] = leaf
        choices = dict.fromkeys([problem.plain, *(each.choice for each in candidates)])
        seconds = in_rounds(map(compiler.executable, choices), (params, rest))
        seconds = dict(zip(choices, seconds.values(), strict=True))
        plain = seconds[problem.plain]
        measured = np.array([np.median(seconds[each.choice] / plain) for each in candidates])
        estimated = np.array([problem.relative_time(each) for each in candidates])
        columns |= {"estimated": estimated, "measured": measured}
        over = estimated * problem.plain_seconds / (measured * np.median(plain))
        figures |= {"least_time": over.min(), "most_time": over.max()}
        figures["rank_correlation"] = spearmanr(estimated, measured).statistic
    for at in range(len(candidates)):
        report("", {label: column[at] for label, column in columns.items()}, {})
    return report(name, figures, {"memory": abs(errors - 1).max() <= 0.25})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--target")
    given = parser.parse_args()
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    is_cpu = given.target is None and jax.default_backend() == "cpu"
    names = given.workloads or (workloads if is_cpu else device_plans).WORKLOADS
    sys.exit(bool(sum(score(name, given.target) for name in names)))
