"""Memory against time, for plans and for the other ways to save memory.

`python -m benchmarks.comparison [WORKLOAD ...]` draws one plot a workload in `docs/images`, and
exits with 1 if a stock policy placed by hand is both smaller and 3% faster than a plan.
`gpt2_small` is compiled for a TPU v5e and timed by that compiler's estimate, so it needs
`jaxckpt[tpu]` and must be named. `--torch PYTHON` names an interpreter that has PyTorch, to add it
to the plot of `gpt`.
"""

import argparse
import functools
import itertools
import json
import subprocess
import sys
from pathlib import Path

import equinox.internal
import jax
import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

import jaxckpt
from benchmarks.measure import MIB, compile_gradient, in_rounds, peak, report, temporaries
from benchmarks.targets import GOALS, compile_for, cycles
from benchmarks.workloads import WORKLOADS, gpt2_small
from jaxckpt._report.drawing import COLORS, INK, new_figure, style_axes

IMAGES = Path(__file__).parents[1] / "docs" / "images"
POLICIES = ("nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable")
CHECKPOINTS = {"gpt_scanned": (2, 4), "lstm": (16, 64, 512)}  # For equinox's scan.
STYLES = {
    "jaxckpt": (COLORS[0], "o-"),
    "plain JAX": (INK, "*"),
    **{
        f"by hand, {name}": (COLORS[1], marker)
        for name, marker in zip(POLICIES, "s^D", strict=True)
    },
    "equinox's checkpointed scan": (COLORS[2], "v:"),
    "XLA's own pass": (COLORS[3], "P"),
    "PyTorch, over its own baseline": (COLORS[5], "x:"),
}


def by_hand(build, policy):
    wrap = functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    return build(wrap, abstract=True)[0]


def on_the_cpu(name):
    """For each method, its points: temporaries and time, both over the plain program's. XLA has no
    pass of its own for the CPU."""
    build = WORKLOADS[name]
    loss, *args = build()
    plain, options = compile_gradient(loss, *args), jaxckpt.compiler_options()
    hands = {p: compile_gradient(by_hand(build, p), *args, options=options) for p in POLICIES}
    programs = {f"by hand, {policy}": [compiled] for policy, compiled in hands.items()}
    for count in CHECKPOINTS.get(name, ()):
        scan = functools.partial(equinox.internal.scan, kind="checkpointed", checkpoints=count)
        compiled = compile_gradient(build(abstract=True, scan=scan)[0], *args, options=options)
        programs.setdefault("equinox's checkpointed scan", []).append(compiled)

    fixed, least = peak(plain) - temporaries(plain), min(map(temporaries, hands.values()))
    budgets = {*map(peak, hands.values()), fixed + least // 2, fixed + least // 4}
    floor = jaxckpt.plan(loss, *args, budget="min")
    plans = [jaxckpt.plan(loss, *args, budget=b) for b in sorted(budgets) if b >= floor.peak_bytes]
    programs["jaxckpt"] = [
        compile_gradient(plan.fn, *args, options=plan.compiler_options)
        for plan in {plan.peak_bytes: plan for plan in (floor, *plans)}.values()
    ]

    seconds = in_rounds([plain, *itertools.chain(*programs.values())], args)

    def ratio(ours, theirs):
        return float(np.median(seconds[ours] / seconds[theirs]))

    points = {
        method: sorted((temporaries(c) / temporaries(plain), ratio(c, plain)) for c in compiled)
        for method, compiled in programs.items()
    }
    pairs = itertools.product(programs["jaxckpt"], hands.values())
    ratios = [ratio(ours, hand) for ours, hand in pairs if peak(hand) < peak(ours)]
    return points, temporaries(plain), max(ratios, default=0)


def on_a_tpu():
    target, (loss, *args) = "tpu-v5e", gpt2_small()
    plain = compile_for(target, loss, *args)

    def point(fun, **options):
        compiled = compile_for(target, fun, *args, **options)
        return temporaries(compiled) / temporaries(plain), cycles(compiled) / cycles(plain)

    points = {f"by hand, {policy}": [point(by_hand(gpt2_small, policy))] for policy in POLICIES}
    hands = [point for (point,) in points.values()]
    points["XLA's own pass"] = [point(loss, xla_tpu_max_hbm_size_mib=4000)]
    plans = (jaxckpt.plan(loss, *args, budget=b * MIB, target=target) for b, *_ in GOALS[target])
    points["jaxckpt"] = sorted(point(plan.fn) for plan in plans)
    ratios = [b / d for a, b in points["jaxckpt"] for c, d in hands if c < a]
    return points, temporaries(plain), max(ratios, default=0)


def in_pytorch(python):
    script = Path(__file__).with_name("torch_gpt.py")
    return json.loads(subprocess.run([python, script], stdout=subprocess.PIPE, check=True).stdout)


def draw(name, points, plain_bytes):
    figure = new_figure(7.5, 3.4)
    axes, clock = figure.subplots(), "Estimated cycles" if name == "gpt2_small" else "Time"
    x_label = f"Temporaries, over the plain program's {plain_bytes / MIB:.0f} MiB"
    where = "for a TPU v5e" if name == "gpt2_small" else "on the CPU"
    style_axes(axes, f"{name} {where}", x_label, f"{clock}, over the plain program's")
    for method, (color, style) in STYLES.items():
        if method in points:
            size = 11 if style == "*" else 6
            axes.plot(*zip(*points[method], strict=True), style, color=color, ms=size, label=method)
    axes.set(
        xscale="log", ylim=(0, 1.1 * max(time for found in points.values() for _, time in found))
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
    figure.set_size_inches(7.5, 3.9)
    figure.savefig(IMAGES / f"comparison-{name}.png")


def score(name, torch):
    points, plain_bytes, slowest = on_a_tpu() if name == "gpt2_small" else on_the_cpu(name)
    if torch and name == "gpt":
        points["PyTorch, over its own baseline"] = in_pytorch(torch)
    for method, found in points.items():
        print(f"  {method:42}", *(f"({memory:.3f}, {time:.2f})" for memory, time in found))
    draw(name, points | {"plain JAX": [(1, 1)]}, plain_bytes)
    return report(name, {"time_vs_smaller_policies": slowest}, {"time": slowest * 0.97 <= 1})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--torch", metavar="PYTHON")
    given = parser.parse_args()
    sys.exit(bool(sum(score(name, given.torch) for name in given.workloads)))
