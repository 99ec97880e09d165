"""`accumulate` against `optax.MultiSteps`, and `train_step` against steps written by hand."""

import statistics
import sys
import time

import jax
import jax.numpy as jnp
import optax

import jaxckpt
from benchmarks.measure import report
from benchmarks.workloads import gpt


def time_ratio(ours, theirs, rounds):
    """The median of our time over theirs. Each is a function of a state, and its first state."""
    runs, states = (list(column) for column in zip(ours, theirs, strict=True))

    def seconds(side):
        start = time.perf_counter()
        states[side] = jax.block_until_ready(runs[side](states[side]))
        return time.perf_counter() - start

    ratios = []
    for turn in range(rounds + 1):  # They take turns to go first, and the first round compiles.
        times = {side: seconds(side) for side in (turn % 2, 1 - turn % 2)}
        ratios.append(times[0] / times[1])
    return statistics.median(ratios[1:])


def window():
    """Eight microsteps with clipping and AdamW, on 16 M parameters."""
    grads = [jnp.full((1024, 1024), 0.01) for _ in range(16)]

    def side(optimizer):
        @jax.jit(donate_argnums=0)
        def microstep(state, grads):
            updates, opt_state = optimizer.update(grads, state[1], state[0])
            return optax.apply_updates(state[0], updates), opt_state

        def run(state):
            for _ in range(8):
                state = microstep(state, grads)
            return state

        params = jax.tree.map(jnp.ones_like, grads)
        return run, (params, optimizer.init(params))

    adamw = optax.adamw(1e-3)
    ours = side(jaxckpt.accumulate(adamw, 8, clip_norm=1.0))
    theirs = side(optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), adamw), 8))
    copies = sum(x.size for x in jax.tree.leaves(ours[1][1])) / sum(g.size for g in grads)
    figures = {"time_vs_multisteps": time_ratio(ours, theirs, 11), "accumulators": copies - 2}
    checks = {"time": figures["time_vs_multisteps"] <= 0.65, "state": round(copies) == 3}
    return report("window of 8", figures, checks)


def whole_step(label, microbatches, most, rounds, **size):
    loss, params, batch = gpt(**size)
    adamw, gradient = optax.adamw(1e-3), jax.value_and_grad(loss)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    if microbatches > 1:
        rows, mean = len(batch) // microbatches, optax.microbatching.AccumulationType.MEAN
        gradient = optax.microbatch(gradient, 1, rows, mean)

    @jax.jit(donate_argnums=0)
    def by_hand(state, batch):
        value, grads = gradient(state[0], batch)
        norm = optax.tree.norm(grads)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        new = optax.apply_updates(state[0], updates), opt_state
        return optax.tree.where(jnp.isfinite(norm), new, state), (value, norm)

    step = jaxckpt.train_step(
        loss, adamw, clip_norm=1.0, checkpointing="disabled", microbatches=microbatches
    )
    ours = lambda state: step(state, batch)[0], step.init(params)
    theirs = lambda state: by_hand(state, batch)[0], (params, optimizer.init(params))
    ratio = time_ratio(ours, theirs, rounds)
    return report(label, {"time_vs_hand": ratio}, {"time": ratio <= most})


if __name__ == "__main__":
    tiny = {"layers": 2, "width": 32, "length": 16, "vocabulary": 64}
    misses = [
        window(),
        whole_step("step", 1, 1.03, 41, layers=4, length=64),
        whole_step("tiny step", 1, 1.03, 2001, **tiny),
        whole_step("4 microbatches", 4, 1.0, 41, layers=4, length=64),
    ]
    sys.exit(any(misses))
