"""GPT-2 small on accelerators that are not there, by their real compilers.

`python -m benchmarks.targets tpu-v5e` needs `jaxckpt[tpu]`, and `gpu-h100` needs `jaxckpt[cuda]`.
With `--errors`, it prints the cost model's error on a smaller GPT for each target named.
"""

import math
import re
import sys
import time

import jax
import jax.numpy as jnp

import jaxckpt
from benchmarks.measure import MIB, compile_gradient, peak, report, temporaries, work
from benchmarks.workloads import gpt, gpt2_small
from jaxckpt._levers import LEVERS
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.graph_search import Search
from jaxckpt._search.model.costs import Profiler
from jaxckpt._search.model.graph_model import Context, Limits
from jaxckpt._search.run_recipe import run_traced
from jaxckpt._targets.target import find_target

# The budget in MiB, the most work (None for that of checkpoints by hand), and the most M cycles.
GOALS = {
    "tpu-v5e": [(3687, 1.15, 210), (1400, 1.7, math.inf)],
    "gpu-h100": [(3133, None, None), (1400, 1.7, None)],
}


def compile_for(target, loss, *args, **options):
    mesh = jax.sharding.Mesh(jaxckpt.target_devices(target)[:1], "device")
    shapes = jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())), args)
    options |= {"xla_gpu_autotune_level": 0} if target.startswith("gpu") else {}
    return compile_gradient(loss, *shapes, options=options)


def cycles(compiled):
    """The TPU compiler's own estimate, over all fused operations and every trip of each loop."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*\n((?:  .*\n)+)", compiled.as_text(), re.M))

    def total(name):
        own = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', bodies[name])))
        loops = re.findall(r"condition=(%[\w.-]+), body=(%[\w.-]+)", bodies[name])
        called = re.findall(r"calls=(%[\w.-]+)", bodies[name])
        repeated = (
            int(re.search(r"constant\((\d+)\)", bodies[condition])[1]) * total(body)
            for condition, body in loops
        )
        return own + sum(repeated) + sum(map(total, called))

    return total("ENTRY")


def score(target):
    loss, *args = gpt2_small()
    plain_work, misses = work(loss, *args), 0
    by_hand = work(gpt2_small(jax.checkpoint)[0], *args) / plain_work
    for budget, most_work, most_cycles in GOALS[target]:
        start = time.perf_counter()
        plan = jaxckpt.plan(loss, *args, budget=budget * MIB, target=target)
        seconds = time.perf_counter() - start
        ours = compile_for(target, plan.fn, *args, **plan.compiler_options)
        figures = {
            "plain_mib": plan.baseline_bytes / MIB,
            "peak_mib": peak(ours) / MIB,
            "work": work(plan.fn, *args) / plain_work,
            "overhead": plan.overhead,
            "plan_seconds": seconds,
        }
        if "\n  attention " in str(plan):  # The work of tiles or a kernel is not in the program.
            del figures["work"]
        checks = {
            "fits": peak(ours) == plan.peak_bytes <= budget * MIB,
            "work": figures.get("work", 1 + plan.overhead) <= (most_work or by_hand),
        }
        if target.startswith("tpu"):
            figures["m_cycles"] = cycles(ours) / 1e6
            checks["cycles"] = figures["m_cycles"] <= most_cycles
        misses += report(f"{target} {budget} MiB", figures, checks)
    return misses


def errors(target):
    """Compiled over modelled, for the recipe that the model puts at a third of the temporaries."""
    size = {"layers": 2, "width": 768, "heads": 12, "length": 1024, "vocabulary": 2048}
    loss, *args = gpt(abstract=True, dtype=jnp.bfloat16, **size)
    plain, hardware = compile_for(target, loss, *args), find_target(target)
    traced = trace(loss, args, {}, jaxckpt.MemoryOptimizationConfig(), "errors")
    graph = traced.graph
    profile = Profiler(hardware).profile(graph, set(graph.inputs), set(graph.outputs))
    context = Context(holds_gradients=False, plain_peak=lambda: temporaries(plain))
    levers = [lever for lever in LEVERS if not lever.is_fallback]
    options = Search(levers, Limits(hardware.hardware, work(loss, *args))).options(profile, context)
    option = min(options, key=lambda option: abs(option.estimate.peak - temporaries(plain) / 3))
    ours = compile_for(
        target, lambda *args: run_traced(traced, option.recipe, jax.tree.leaves(args)), *args
    )
    figures = {"memory": temporaries(ours) / option.estimate.peak}
    if target.startswith("tpu"):
        modelled = 1 + option.estimate.seconds / profile.gradient_seconds
        figures["time"] = cycles(ours) / cycles(plain) / modelled
    return report(target, figures, {})


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--errors"] or GOALS
    sys.exit(bool(sum(map(errors if "--errors" in sys.argv else score, names))))
