"""What `compact` fits, and what it costs in time.

`python -m benchmarks.compact` times the demo's step on the CPU. With `gpu-h100`, and then any of
`JOBS` or `update`, it plans bfloat16 Llamas with nothing on the host, and bounds the update's time.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from benchmarks.floor import floor
from benchmarks.measure import GIB, report, time_ratio
from benchmarks.workloads import llama
from jaxckpt._cli.gpt import GPT

ADAMW = optax.adamw(3e-4)
JOBS = {"1.5b": (4, "11GiB", 1), "8b": (4, "44GiB", 1), "70b": (8, "device", 8)}  # Rows, cards.


def cast(shapes, dtype):
    return jax.tree.map(lambda x: x.update(dtype=dtype), shapes)


def fits(kind, name):
    rows, budget, count = JOBS[name]
    loss, params, batch = llama(name, rows=rows)
    fields = {"target": kind, "budget": budget, "clip_norm": 1.0, "memory": {"max_host_memory": 0}}
    if count > 1:
        fields["target"] = f"{kind}:{count}"
        fields["mesh"] = jax.sharding.Mesh(jaxckpt.target_devices(fields["target"]), "data")
    start, step = time.perf_counter(), jaxckpt.train_step(loss, jaxckpt.compact(ADAMW), **fields)
    plan = step.plan(step.init(cast(params, jnp.bfloat16), batch=batch), batch)
    print(plan, end="\n\n")
    figures = {"peak_gib": plan.peak_bytes / GIB, "plan_seconds": time.perf_counter() - start}
    return report(f"{kind} {name}", figures, {"host": not plan.host_bytes})


def update_bound(kind):
    """A step whose gradient is its batch, on the weights of the 1.5 B model, is all update."""

    def seconds(optimizer, dtype):
        def loss(params, grads):
            return sum(
                (x * y).sum() for x, y in zip(*map(jax.tree.leaves, (params, grads)), strict=True)
            )

        params = cast(llama("1.5b")[1], dtype)
        step = jaxckpt.train_step(loss, optimizer, target=kind, clip_norm=1.0)
        return floor(step.compile(step.init(params), params).as_text())["seconds"]

    ours, plain = seconds(jaxckpt.compact(ADAMW), jnp.bfloat16), seconds(ADAMW, jnp.float32)
    figures = {"ms": 1e3 * ours, "float32_ms": 1e3 * plain}
    return report(f"{kind} update", figures, {"time": ours <= plain})


def on_the_cpu():
    model, tokens = GPT(vocabulary=256), np.random.default_rng(0).integers(0, 256, (16, 129))
    params = jax.jit(model.init)(jax.random.key(0), tokens[:1, :-1])

    def loss(params, tokens):
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def stepping(optimizer):
        step = jaxckpt.train_step(loss, optimizer, clip_norm=1.0)
        step.init(params)
        return lambda: step(step.latest, tokens)

    ratio = time_ratio(stepping(jaxckpt.compact(ADAMW)), stepping(ADAMW), rounds=41)
    return report("the demo's step", {"time": ratio}, {"time": ratio <= 1.05})


if __name__ == "__main__":
    if not (kind := next(iter(sys.argv[1:]), None)):
        sys.exit(on_the_cpu())
    names = sys.argv[2:] or [*JOBS, "update"]
    sys.exit(bool(sum(update_bound(kind) if x == "update" else fits(kind, x) for x in names)))
