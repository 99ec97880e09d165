"""Trains an NNX model, to show that the flax and the JAX that an install picked work together."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxckpt


def loss(model: nnx.Module, x: jax.Array) -> jax.Array:
    return ((model(x) - jnp.sin(x)) ** 2).mean()


rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(4, 256, rngs=rngs),
    nnx.Dropout(0.1, rngs=rngs),
    nnx.gelu,
    nnx.Linear(256, 4, rngs=rngs),
)
x = rngs.normal((1024, 4))
step = jaxckpt.nnx.train_step(loss, optax.adam(1e-2), budget="1MiB")
state, losses = step.init(model), []
print(step.plan(state, x).verify(state, x))
for _ in range(20):
    state, metrics = step(state, x)
    losses.append(float(metrics["loss"]))
print(f"NNX on jax {jax.__version__}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
assert losses[-1] < losses[0] / 2
