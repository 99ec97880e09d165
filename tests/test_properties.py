"""Seeded properties, over random programs and over a compiler that behaves at random."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import axis_ids, path_of
from jaxckpt._levers.slices import Slices
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.ladder import Ladder
from jaxckpt._search.measurements import Memory
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.problem import Candidate
from jaxckpt._search.run_recipe import run_traced
from tests.fuzz.recipes import watching
from tests.models import EVERYTHING, assert_same_gradient, check_plan, mostly_slow, normal, weights


def random_program(rng, size, depth=0):
    """A function of shared weights and one array. Each step reads any of the earlier values."""
    kinds = ["dense", "dense", "gate", "norm", "mask", "stop"]
    kinds += ["scan", "scan", "cond", "jit", "checkpoint"] if depth < 2 else []
    steps = []
    for at in range(size):
        kind = rng.choice(kinds)
        body = random_program(rng, 2, depth + 1) if kinds.index(kind) > 5 else None
        sources = (at if rng.random() < 0.8 else rng.randint(0, at), rng.randint(0, at))
        steps.append((kind, body, sources, rng.randrange(1000)))

    def program(ws, x):
        values = [x]
        for kind, body, (first, second), n in steps:
            values.append(operation(kind, body, n, ws, values[first], values[second]))
        return (values[-1] + values[len(values) // 2]) / 2

    return program


def operation(kind, body, n, ws, a, b):
    if kind == "dense":
        return jnp.tanh(a @ ws[n % len(ws)])
    if kind == "gate":
        return a * jax.nn.sigmoid(b)
    if kind == "norm":
        return jax.nn.softmax(a) + a - b.mean(0)
    if kind == "mask":
        return a * jax.random.bernoulli(jax.random.key(n), 0.8, a.shape)
    if kind == "stop":
        return jnp.sin(a + jax.lax.stop_gradient(b))
    if kind == "cond":
        return jax.lax.cond(b[0, 0] > -9 if n % 2 else b[0, 0] > 9, body, lambda _, x: -x, ws, a)
    if kind == "scan":

        def trip(x, shift):
            x = jnp.sin(body(ws, x) + shift) / 2
            return x, x[0]

        shifts = b[: (1, 3, 7, 12)[n % 4]]
        last, rows = jax.lax.scan(trip, a, shifts, reverse=n % 3 == 0)
        return last + rows[0] - rows[-1] / 2
    return (jax.jit if kind == "jit" else jax.checkpoint)(body)(ws, a)


@pytest.mark.parametrize("seed", [*(pytest.param(n, marks=pytest.mark.slow) for n in range(5)), 5])
def test_random_programs_keep_their_gradient(seed):
    rng = random.Random(seed)
    program, args = random_program(rng, 5), (weights(3), normal(64, 32))

    def loss(ws, x):
        return (program(ws, jnp.tanh(x @ ws[0])) ** 2).mean()

    least = jaxckpt.plan(loss, *args, budget="min")
    budget = rng.choice(["min", rng.randint(least.peak_bytes, least.baseline_bytes)])
    assert check_plan(loss, *args, budget=budget, tolerance=1e-3) <= 1
    strategy = rng.choice(["balanced", "checkpointing"])
    ours = jaxckpt.remat(loss, strategy, memory=EVERYTHING)
    assert_same_gradient(ours, loss, *args, tolerance=1e-3)


MIXERS = [  # Each takes two arrays of one shape, a weight, and the axis that it may mix along.
    lambda a, b, w, axis: jnp.tanh(jnp.moveaxis(jnp.moveaxis(a, axis, -1) @ w, -1, axis)),
    lambda a, b, w, axis: a * jax.nn.sigmoid(b),
    lambda a, b, w, axis: a - b.mean(axis, keepdims=True),
    lambda a, b, w, axis: jax.nn.softmax(a, axis) + jax.nn.relu(b),
    lambda a, b, w, axis: jnp.sin(a.cumsum(axis)),
    lambda a, b, w, axis: a + b.max(axis, keepdims=True) / 2,
    lambda a, b, w, axis: jnp.roll(a, 1, axis),
    lambda a, b, w, axis: a + jnp.swapaxes(b, axis, axis - 1),
    lambda a, b, w, axis: a * jax.random.bernoulli(jax.random.key(axis), 0.8, a.shape),
    lambda a, b, w, axis: a * jnp.cos(jax.lax.broadcasted_iota(float, a.shape, axis)),
    lambda a, b, w, axis: jnp.sin(a.reshape(-1, len(w)) @ w).reshape(a.shape),
    lambda a, b, w, axis: jnp.moveaxis(
        jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, b[0], jnp.moveaxis(a, axis, 0))[1],
        0,
        axis,
    ),
]


def mixing_loss(rng, size):
    """A loss of a square weight and a cube, whose steps mix along random axes."""
    steps = [(rng.choice(MIXERS), rng.randint(0, at), rng.randrange(3)) for at in range(size)]

    def loss(w, x):
        values = [x @ w]
        for mixer, other, axis in steps:
            values.append(mixer(values[-1], values[other], w, axis))
        return (values[-1] ** 2).mean()

    return loss


def random_slices(rng, axes, start, stop, depth):
    """Any span, axis and size at all. Those that cannot be sliced must run whole."""
    within = [axis for axis in axis_ids(axes) if start <= axis.node < stop]
    axis = max(rng.choices(within, k=4), key=lambda axis: len(path_of(axes, axis).mappings))
    mappings, end = path_of(axes, axis)
    first = rng.randint(start, max(start, min(mappings)))
    last = min(stop, max(end + rng.choice([0, 0, 0, 1]), axis.node + 1))
    inner = (random_slices(rng, axes, first, last, depth - 1),) if depth else ()
    step = Slices(first, last, axis, 6, rng.choice([1, 2, 4]), rng.choice([1, 1, 2]), inner=inner)
    return dataclasses.replace(
        step, early=rng.choice([None, *axes.graph.outputs]), fenced=rng.random() < 0.5
    )


@pytest.mark.parametrize("seed", mostly_slow(range(16), every=2))
def test_random_slices_of_programs_that_mix_along_random_axes_keep_their_gradient(seed):
    rng = random.Random(seed)
    loss, args = mixing_loss(rng, 4), (normal(6, 6) / 3, normal(6, 6, 6))
    program = trace(loss, args, {}, EVERYTHING, "test")
    for _ in range(20):  # Until one is really sliced. Those before it must run whole.
        step = random_slices(rng, axes_of(program.graph), 0, len(program.graph.nodes), seed % 2)
        with watching() as (fired, _):
            assert_same_gradient(lambda *xs, s=step: run_traced(program, (s,), xs), loss, *args)
        if "slices" in fired:
            return
    pytest.fail("Nothing was sliced.")


@pytest.mark.parametrize("seed", range(3))
def test_plans_for_programs_that_mix_along_random_axes_keep_their_gradient(seed):
    loss = mixing_loss(random.Random(seed), 4)
    assert check_plan(loss, normal(48, 48) / 7, normal(48, 48, 48), tolerance=1e-3) <= 1


def test_min_tries_no_faster_rung_once_a_large_error_is_seen_to_be_constant():
    peaks = range(1000, 2200, 50)
    pool = [Candidate(Estimate(peak=peak, seconds=-peak), choice=peak) for peak in peaks]
    tried = set()

    def measure(peak):
        tried.add(peak)
        temporaries = 4000 + peak // 10  # What the model leaves out hides most of what it saves.
        return Memory(temporaries, temporaries)

    guess = Memory(peaks[-1], peaks[-1], refused=True, is_guess=True)
    assert Ladder(pool, measure, lambda *choices: None, top=guess).least().choice == peaks[0]
    assert len(tried) == 2


@pytest.mark.parametrize("noise", [0.05, 0.3, 1.0])
def test_the_promises_hold_however_unevenly_the_compiler_behaves(noise):
    for seed in range(60):
        rng = random.Random(seed)
        peaks = sorted((rng.uniform(100, 1000) for _ in range(rng.randint(1, 40))), reverse=True)
        pool = [
            Candidate(Estimate(peak=peak, seconds=at), choice=at) for at, peak in enumerate(peaks)
        ]

        @functools.cache
        def measure(choice, rng=rng, peaks=peaks):
            temporaries = int(peaks[choice] * rng.lognormvariate(0, noise))
            return Memory(50 + temporaries, temporaries)

        ladder, plain = Ladder(pool[::-1], measure, lambda *choices: None), measure(0).peak
        least = ladder.least()
        assert measure(least.choice).peak <= plain
        seconds = least.estimate.seconds
        for budget in range(measure(least.choice).peak, plain, 7):
            found = ladder.fit(budget) or least
            assert measure(found.choice).peak <= budget
            assert found.estimate.seconds <= seconds
            seconds = found.estimate.seconds
