"""A step of Llama-3-8B's shape, with AdamW and FSDP, planned for a TPU slice from shapes alone."""

import time

import jax
import optax

import jaxckpt
from benchmarks.workloads import llama

loss, model, tokens = llama("8b", rows=16)


def shapes(mesh):
    """The weights as one would shard them by hand: each along its last axis."""

    def sharded(weight):
        spec = jax.P(*[None] * (weight.ndim - 1), "data")
        return weight.update(sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(sharded, model)


if __name__ == "__main__":
    start = time.perf_counter()
    mesh = jax.sharding.Mesh(jaxckpt.target_devices("tpu-v5e:4x4"), "data")
    step = jaxckpt.train_step(
        loss, optax.adamw(3e-4), mesh=mesh, budget="device", accumulation="mixed_precision"
    )
    print(step.plan(step.init(shapes(mesh)), tokens))
    print(f"\nPlanned in {time.perf_counter() - start:.0f} s.")
