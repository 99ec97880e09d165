"""Data parallelism with a replicated linen `TrainState` under `pmap`."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import jax_utils
from flax.training import common_utils, train_state


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x += nn.Dense(32)(nn.gelu(nn.Dense(128)(x)))
        return x


@functools.partial(jax.pmap, axis_name="batch")
def train_step(state, batch):
    def loss_fn(params):
        return ((state.apply_fn({"params": params}, batch["x"]) - batch["y"]) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    loss, grads = jax.lax.pmean((loss, grads), "batch")
    return state.apply_gradients(grads=grads), loss


random = np.random.default_rng(0)
rows = 4096 * jax.local_device_count()
batches = [{name: random.normal(size=(rows, 32)) for name in "xy"} for _ in range(3)]
model = Network()
params = jax.jit(model.init)(jax.random.key(0), batches[0]["x"][:1])["params"]
tx = optax.sgd(0.01, momentum=0.9)
state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=tx)
state = jax_utils.replicate(state)
losses = []
for batch in batches:
    state, loss = train_step(state, common_utils.shard(batch))
    losses.append(float(loss[0]))
print(losses)
