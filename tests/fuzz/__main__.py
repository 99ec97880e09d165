"""`python -m tests.fuzz [steps|attention|parts|halos|layouts] FIRST STOP`: run these seeds.

They are losses and their plans, whole training steps, attention and its near misses, losses on a
mesh and in microbatches, networks in strips, or losses under random layouts.
"""

import collections
import os
import sys
import traceback
import warnings

import jax

import tests.conftest  # noqa: F401 (It sets JAX up as the tests have it.)
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.primitives import PRIMITIVES
from tests.fuzz.attention import run_case
from tests.fuzz.halos import run_network
from tests.fuzz.layouts import run_layout
from tests.fuzz.operations import OWN
from tests.fuzz.parts import run_parts
from tests.fuzz.steps import run_job
from tests.fuzz.trial import run_trial


def run_seeds(run, seeds):
    """The results by seed, and the seeds that failed."""
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    warnings.simplefilter("error", PlannerWarning)
    trials, failed = {}, []
    for seed in seeds:
        try:
            trials[seed] = run(seed)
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
    return trials, failed


def steps(seeds):
    jobs, failed = run_seeds(run_job, seeds)
    for field in ("optimizer", "mesh", "given_as"):
        print(field, dict(collections.Counter(getattr(job, field) for job, _ in jobs.values())))
    used = ("+".join(each.stored_as for each in choice.variants) for _, choice in jobs.values())
    print("variants", dict(collections.Counter(used)))
    print(f"{len(jobs)} steps agreed with plain optax, and {len(failed)} did not:", *failed)
    return bool(failed)


def attention(seeds):
    cases, failed = run_seeds(run_case, seeds)
    ways = (spec and (repr(spec), "static" * bool(spec.reach)) for _, spec in cases.values())
    print("ran as", dict(collections.Counter(ways)))
    print(f"{len(cases)} cases agreed with plain JAX, and {len(failed)} did not:", *failed)
    return bool(failed)


def parts(seeds):
    cases, failed = run_seeds(run_parts, seeds)
    for said in ("every device gets", "values of one", "totals taken first", "by the compiler"):
        print(f"{said!r} in {sum(said in plan for _, plan in cases.values())} plans")
    print(f"{len(cases)} losses agreed with one device, and {len(failed)} did not:", *failed)
    return bool(failed)


def halos(seeds):
    cases, failed = run_seeds(run_network, seeds)
    ways = ((x.order, 1 + len(x.across), x.early is not None) for _, x in cases.values())
    print("order, axes and early", dict(collections.Counter(ways)))
    print(f"{len(cases)} networks agreed with plain JAX, and {len(failed)} did not:", *failed)
    return bool(failed)


def layouts(seeds):
    cases, failed = run_seeds(run_layout, seeds)
    ways = ((kind, len(taken[0].axes) if taken else 0) for kind, taken in cases.values())
    print("kind and axes", dict(collections.Counter(ways)))
    print(f"{len(cases)} losses agreed with one device, and {len(failed)} did not:", *failed)
    return bool(failed)


def losses(seeds):
    trials, failed = run_seeds(run_trial, seeds)
    for field in ("lever", "transformation", "is_sharp"):
        print(field, dict(collections.Counter(getattr(trial, field) for trial in trials.values())))
    for field in ("dtype", "key", "mesh", "extreme"):
        print(
            field,
            dict(collections.Counter(getattr(trial.program, field) for trial in trials.values())),
        )
    print("agreed only without jit:", *(seed for seed, t in trials.items() if t.needed_no_jit))
    print("settled in float64:", *(seed for seed, t in trials.items() if t.needed_float64))
    with_rules = {name for name, primitive in PRIMITIVES.items() if primitive.axis_rule} - OWN
    print("never sliced:", *sorted(with_rules.difference(*(t.sliced for t in trials.values()))))
    print(f"{len(trials)} programs agreed with plain JAX, and {len(failed)} did not:", *failed)
    return bool(failed)


if __name__ == "__main__":
    *kind, first, stop = sys.argv[1:]
    run = (
        {each.__name__: each for each in (steps, attention, parts, halos, layouts)}[kind[0]]
        if kind
        else losses
    )
    sys.exit(run(range(int(first), int(stop))))
