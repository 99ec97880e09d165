"""The longest sequence at which one row of `gpt` has its gradient within a budget."""

import sys

import jax

import jaxckpt
from benchmarks.measure import MIB, compile_gradient, peak, report
from benchmarks.workloads import gpt, unchanged

BUDGET = 512 * MIB
STEP = 128  # Lengths are multiples of this.


def compiled(wrap):
    def fits(length):
        loss, *args = gpt(wrap, abstract=True, rows=1, length=length)
        return peak(compile_gradient(loss, *args, options=jaxckpt.compiler_options())) <= BUDGET

    return fits


def planned(length):
    loss, *args = gpt(abstract=True, rows=1, length=length)
    try:
        plan = jaxckpt.plan(loss, *args, budget=BUDGET)
    except jaxckpt.BudgetError:
        return False
    return peak(compile_gradient(plan.fn, *args, options=plan.compiler_options)) <= BUDGET


def longest(fits, start):
    """By doubling from `start`, which must fit, then halving the gap to an eighth."""
    low, high = 0, start
    while fits(high):
        low, high = high, 2 * high
    while high - low > max(STEP, low // 8):
        middle = (low + high) // 2 // STEP * STEP
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


if __name__ == "__main__":
    lengths = {"plain": longest(compiled(unchanged), 512)}
    lengths["by_hand"] = longest(compiled(jax.checkpoint), 1024)
    lengths["planned"] = longest(planned, 8192)
    enough = {"length": lengths["planned"] >= 4 * lengths["by_hand"]}
    sys.exit(report(f"{BUDGET // MIB} MiB", lengths, enough))
