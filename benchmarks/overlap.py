"""How much of the cost of synchronization `"overlapped"` hides, over two real processes.

They talk over Gloo, on a loopback that is shaped to 2 Gbit/s in a network namespace of its own.
That takes Linux, `unshare`, and iproute2's `ip` and `tc`.
"""

import os
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from benchmarks.measure import report

LAYERS, WIDTH, ROWS, BUCKET = 12, 768, 512, "2MiB"
STRATEGIES = ("no_sync", "synchronous", "overlapped")
SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 1mb latency 400ms"


def loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


def worker(rank):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize("127.0.0.1:29500", 2, rank, cluster_detection_method="deactivate")
    mesh, random = jax.sharding.Mesh(jax.devices(), "data"), np.random.default_rng(0)
    params = list(random.normal(size=(LAYERS, WIDTH, WIDTH)).astype("f") / WIDTH**0.5)
    rows = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.device_put(random.normal(size=(2 * ROWS, WIDTH)).astype("f"), rows)
    buckets = {"overlapped": {"bucket_size": BUCKET}}
    steps = {
        sync: jaxckpt.train_step(
            loss, optax.sgd(1e-3), mesh=mesh, sync=sync, **buckets.get(sync, {})
        )
        for sync in STRATEGIES
    }
    states = {sync: step.init(params) for sync, step in steps.items()}

    def seconds(sync):
        start = time.perf_counter()
        states[sync], _ = jax.block_until_ready(steps[sync](states[sync], x))
        return time.perf_counter() - start

    rounds = [[seconds(sync) for sync in STRATEGIES] for _ in range(17)][2:]
    alone, after, during = map(statistics.median, zip(*rounds, strict=True))
    hidden = (after - during) / (after - alone)
    figures = dict(zip(STRATEGIES, (alone, after, during), strict=True)) | {"hidden": hidden}
    return rank == 0 and report("seconds a step", figures, {"overlap": hidden >= 0.25})


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(worker(int(sys.argv[1])))
    run = '"$0" -m benchmarks.overlap'
    script = f"{SHAPE} && {{ {run} 1 & {run} 0; status=$?; wait; exit $status; }}"
    command = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", script, sys.executable]
    sys.exit(subprocess.run(command, timeout=600).returncode)
