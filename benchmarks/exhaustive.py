"""Plans against the best of an exhaustive search, on models small enough to try everything.

Each block is left alone or checkpointed under each stock policy, and where rows are independent,
the batch is also run in 2, 4 and 8 parts. Every combination is compiled and timed, in plain JAX.
Each one that no other beats in both memory and time then gives its peak as the budget of a plan.
"""

import functools
import itertools
import statistics
import sys

import jax
import jax.numpy as jnp

import jaxckpt
from benchmarks.measure import (
    MIB,
    compile_gradient,
    in_rounds,
    peak,
    report,
    temporaries,
    time_ratio,
)
from benchmarks.workloads import gpt, resnet, unchanged

BLOCKS = 3
WRAPS = (
    unchanged,
    jax.checkpoint,
    functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
)
MODELS = {  # And the numbers of parts that leave its gradient as it is.
    "gpt": (functools.partial(gpt, layers=BLOCKS, width=128), (1, 2, 4, 8)),
    "resnet": (functools.partial(resnet, depth=1), (1,)),
}


def in_turn(wraps):
    """A `wrap` that gives each call of a block the next of `wraps`."""
    turns = itertools.cycle(wraps)
    return lambda block: lambda *args: next(turns)(block)(*args)


def in_parts(loss, count):
    def gradient(params, batch):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, part)), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        total, _ = jax.lax.scan(add, zeros, batch.reshape(count, -1, *batch.shape[1:]))
        return jax.tree.map(lambda x: x / count, total)

    return gradient if count > 1 else jax.value_and_grad(loss)


def score(name):
    build, counts = MODELS[name]
    (loss, *args), tried = build(), []
    for count, *wraps in itertools.product(counts, *[WRAPS] * BLOCKS):
        gradient = in_parts(build(in_turn(wraps), abstract=True)[0], count)
        compiled = jax.jit(gradient).lower(*args).compile(jaxckpt.compiler_options())
        tried.append((peak(compiled), in_rounds([compiled], args, 3)[compiled].min(), compiled))
    ratios, record = [], float("inf")
    for budget, seconds, best in sorted(tried, key=lambda found: found[:2]):
        if seconds < record:
            record, plan = seconds, jaxckpt.plan(loss, *args, budget=budget)
            ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
            ratios.append(time_ratio(ours, best, *args, rounds=15))
            sizes = {"best_mib": temporaries(best) / MIB, "our_mib": temporaries(ours) / MIB}
            report(name, sizes | {"time_vs_best": ratios[-1]}, {})
    figures = {"tried": len(tried), "mean": statistics.geometric_mean(ratios), "worst": max(ratios)}
    return report(name, figures, {"time": figures["mean"] <= 1.05})


if __name__ == "__main__":
    sys.exit(bool(sum(map(score, sys.argv[1:] or MODELS))))
