"""`python -m tests.fuzz FIRST STOP`: run these seeds, and say what they covered and found."""

import collections
import os
import sys
import traceback
import warnings

import jax

import tests.conftest  # noqa: F401 (It sets JAX up as the tests have it.)
from jaxckpt._ir.faults import PlannerWarning
from jaxckpt._ir.primitives import PRIMITIVES
from tests.fuzz.trial import run_trial


def main(first, stop):
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    warnings.simplefilter("error", PlannerWarning)
    trials, failed = {}, []
    for seed in range(first, stop):
        try:
            trials[seed] = run_trial(seed)
        except Exception as error:
            failed.append(seed)
            print(
                f"Seed {seed} failed.",
                *traceback.format_exception(error, limit=-4, chain=False),
                flush=True,
            )
        if seed % 50 == 0:  # JAX keeps every program that it has compiled.
            jax.clear_caches()
            print(f"At seed {seed}.", flush=True)
    for field in ("lever", "transformation", "is_sharp"):
        print(field, dict(collections.Counter(getattr(trial, field) for trial in trials.values())))
    for field in ("dtype", "key", "mesh", "extreme"):
        print(
            field,
            dict(collections.Counter(getattr(trial.program, field) for trial in trials.values())),
        )
    print("agreed only without jit:", *(seed for seed, t in trials.items() if t.needed_no_jit))
    print("settled in float64:", *(seed for seed, t in trials.items() if t.needed_float64))
    with_rules = {name for name, primitive in PRIMITIVES.items() if primitive.axis_rule}
    print("never sliced:", *sorted(with_rules.difference(*(t.sliced for t in trials.values()))))
    print(f"{len(trials)} programs agreed with plain JAX, and {len(failed)} did not:", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
