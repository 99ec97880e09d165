"""Snapshots beside a bare Orbax save and restore, how they scale, and what recording costs."""

import sys
import tempfile
import threading
import time

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import psutil

import jaxckpt
from benchmarks.measure import report
from benchmarks.workloads import gpt2_small
from jaxckpt._cli.gpt import GPT
from jaxckpt._snapshots.store import GradientCheckpointer


def noise(shapes):
    random = np.random.default_rng(0)
    return {str(n): 1e-3 * random.standard_normal(s, np.float32) for n, s in enumerate(shapes)}


def seconds(run, *args):
    start = time.perf_counter()
    run(*args)
    return time.perf_counter() - start


def save(store, grads):
    store.accumulate(grads)
    return store.flush()


def ours(grads):
    with tempfile.TemporaryDirectory() as folder, GradientCheckpointer(None, folder) as store:
        return seconds(save, store, grads), seconds(store.replay, 0)


def orbax(grads):
    with tempfile.TemporaryDirectory() as folder, ocp.PyTreeCheckpointer() as bare:
        return seconds(bare.save, f"{folder}/0", grads), seconds(bare.restore, f"{folder}/0")


def ratios(top, bottom, rounds=9):
    """The median ratios of the times to write and to read, after a round to warm up."""
    rows = [np.divide(top(), bottom()) for _ in range(rounds + 1)]
    return np.median(rows[1:], axis=0)


def growth(run, *args):
    """How far resident memory rises during a call."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    run(*args)
    done.set()
    watcher.join()
    return max(sizes) - sizes[0]


def gpt2():
    params = gpt2_small()[1] | {"head": None}  # GPT-2 ties its head to its embedding.
    grads = noise(leaf.shape for leaf in jax.tree.leaves(params))
    size = sum(leaf.nbytes for leaf in grads.values())
    with tempfile.TemporaryDirectory() as folder, GradientCheckpointer(None, folder) as store:
        copies = growth(save, store, grads) / size
        stored = store.latest().stored_bytes / size
    flush, replay = ratios(lambda: ours(grads), lambda: orbax(grads), rounds=3)
    figures = {"values": size / 4, "flush": flush, "replay": replay}
    # The store's own copy is the one; the rest is the few parts that are being compressed.
    checks = {"flush": flush <= 1.25, "replay": replay <= 1.25, "copies": copies <= 1.1}
    return report("GPT-2 over Orbax", figures | {"copies": copies, "stored": stored}, checks)


def scaling(label, small, large):
    small, large = noise(small), noise(large)
    flush, replay = ratios(lambda: ours(large), lambda: ours(small))
    checks = {"flush": flush <= 12, "replay": replay <= 12}
    return report(label, {"flush": flush, "replay": replay}, checks)


def recording(every=50, rounds=3):
    """The demo's model, batch and budget. The two steps take turns, one update at a time."""
    model = GPT(vocabulary=256)
    tokens = np.random.default_rng(0).integers(0, 256, (16, 129), np.int32)
    params = jax.jit(model.init)(jax.random.key(0), tokens[:1, :-1])

    def loss(params, tokens):
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def make(**settings):
        return jaxckpt.train_step(loss, optax.adamw(1e-4), clip_norm=1.0, **settings)

    def update(side):
        states[side], metrics = steps[side](states[side], tokens)
        float(metrics["loss"])
        if side:  # Charge all of the writing to this side, as if none of it overlapped.
            steps[side].snapshots._settle()

    plain = make(checkpointing="disabled")
    budget = plain.plan(jax.eval_shape(plain.init, params), tokens).baseline_bytes // 2
    with tempfile.TemporaryDirectory() as folder:
        settings = {"snapshots": {}, "snapshot_every": every, "snapshot_directory": folder}
        steps = [make(budget=budget), make(budget=budget, **settings)]
        states = [step.init(params) for step in steps]
        update(0), update(1)
        times = np.zeros((rounds * every, 2))
        for turn in range(rounds * every):
            for side in (turn % 2, 1 - turn % 2):
                times[turn, side] = seconds(update, side)
        kept = len(steps[1].snapshots.checkpoints)
        steps[1].snapshots.close()
    # Medians shed a busy machine's noise, so the rare updates that write get one of their own.
    turns, writes = times[:, 1] / times[:, 0], (np.arange(len(times)) + 2) % every == 0
    ratio = ((every - 1) * np.median(turns[~writes]) + np.median(turns[writes])) / every
    checks = {"time": ratio < 1.02, "snapshots": kept >= rounds}
    return report("demo with recording", {"time": ratio, "snapshots": kept}, checks)


ROWS = {
    "gpt2": gpt2,
    "leaves": lambda: scaling("10 times the leaves", [(2048,)] * 300, [(2048,)] * 3000),
    "bytes": lambda: scaling("10 times the bytes", [(10**6,)] * 10, [(10**7,)] * 10),
    "recording": recording,
}

if __name__ == "__main__":
    sys.exit(sum(ROWS[name]() for name in sys.argv[1:] or ROWS) > 0)
