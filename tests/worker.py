"""One of two processes that train together: `python -m tests.worker RANK PORT`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from tests.models import deep, normal, small_transformer, transformer_loss, wide_loss

HEARTBEAT_SECONDS = 10


def train(mesh, sync, sharded):
    """The plan, and the losses of two steps under a budget that calls for recomputation."""
    loss, params, x = deep(depth=3, rows=1024)
    spec = jax.P("data") if sharded else jax.P()
    params = jax.device_put(jax.device_get(params), jax.NamedSharding(mesh, spec))
    budget = "device" if sharded else "min"
    step = jaxckpt.train_step(
        loss, optax.sgd(0.1), mesh=mesh, sync=sync, budget=budget, tune=sharded
    )
    state, losses = step.init(params), []
    for _ in range(2):
        state, metrics = step(state, np.asarray(x))
        losses.append(float(metrics["loss"]))
    return str(step.plan(state, x)), losses, lambda: float(step(state, np.asarray(x))[1]["loss"])


def train_as_planned(mesh, budget):
    """The same for a state that the planner places, and that no process makes whole."""

    def make():
        return list(jax.random.normal(jax.random.key(0), (8, 64, 64)) / 8)

    x, optimizer = np.asarray(normal(8, 64)), optax.adam(1e-2, eps=1e-4)
    step = jaxckpt.train_step(wide_loss, optimizer, mesh=mesh, budget=budget, clip_norm=0.1)
    state, losses = step.init(make, batch=x), []
    for _ in range(3):
        state, metrics = step(state, x)
        losses.append(float(metrics["loss"]))
    return str(step.plan(state, x)), losses


def masked_mean(w, x):
    return (jnp.tanh(x @ w).sum(1) * (x[:, 0] > 0)).sum() / (x[:, 0] > 0).sum()


def contrastive(w, x):
    return -jnp.diag(jax.nn.log_softmax(jnp.tanh(x @ w) @ x.T)).mean()


def train_whole_batches(loss, **fields):
    """The losses of full batches and a last one."""
    step = jaxckpt.train_step(loss, optax.sgd(0.5), **fields)
    state, losses = step.init(np.asarray(normal(8, 8))), []
    for rows in (8, 8, 5):
        state, metrics = step(state, np.asarray(normal(rows, 8, seed=1)))
        losses.append(float(metrics["loss"]))
    return losses


def train_on_one_row(**fields):
    """The plan and the losses of a language model whose tokens the devices must split."""
    params, tokens = jax.device_get(small_transformer(rows=1, length=512))
    step = jaxckpt.train_step(transformer_loss, optax.sgd(0.5), **fields)
    state, losses = step.init(params, batch=tokens), []
    for _ in range(3):
        state, metrics = step(state, tokens)
        losses.append(float(metrics["loss"]))
    return str(step.plan(state, tokens)), losses


@contextlib.contextmanager
def two_processes(module, caches):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        workers = []
        for rank, cache in enumerate(caches):
            worker = subprocess.Popen(
                [sys.executable, "-m", module, str(rank), str(port)],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"JAXCKPT_CACHE_DIR": str(cache)},
                stdout=subprocess.PIPE,
                text=True,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


def results_of(worker):
    return json.loads(worker.communicate(timeout=240)[0].split("results ")[1].splitlines()[0])


def join(rank, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=1,  # No peer is left to wait for by then.
    )


if __name__ == "__main__":
    rank, port = map(int, sys.argv[1:])
    join(rank, port)
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    runs = [train(mesh, "overlapped", False), train(mesh, "synchronous", True)]
    runs.append(train_as_planned(mesh, "260KiB"))
    for loss in (masked_mean, contrastive):
        runs.append(("", train_whole_batches(loss, mesh=mesh, microbatches=2)))
    runs.append(train_on_one_row(mesh=mesh))
    print("results", json.dumps([run[:2] for run in runs]), flush=True)
    if rank == 1:
        os._exit(0)  # With no farewell, as when a machine is lost.
    runs[0][2]()
