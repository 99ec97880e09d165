"""A convolutional network with BatchNorm, in linen's usual loop."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(3):
            x = nn.Conv(16, (3, 3), use_bias=False)(x)
            x = nn.silu(nn.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(10)(x.mean((1, 2)))


class TrainState(train_state.TrainState):
    batch_stats: Any


@jax.jit
def train_step(state, batch):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, updates = state.apply_fn(variables, batch["image"], True, mutable="batch_stats")
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
        return loss, updates

    grad_fn = jax.value_and_grad(loss_fn, has_aux=True)
    (loss, updates), grads = grad_fn(state.params)
    return state.apply_gradients(grads=grads, batch_stats=updates["batch_stats"]), loss


random = np.random.default_rng(0)
batches = [
    {"image": random.normal(size=(32, 32, 32, 3)), "label": random.integers(0, 10, 32)}
    for _ in range(3)
]
model = Network()
variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), batches[0]["image"], False)
state = TrainState.create(apply_fn=model.apply, tx=optax.sgd(0.1, momentum=0.9), **variables)
losses = []
for batch in batches:
    state, loss = train_step(state, batch)
    losses.append(float(loss))
print(losses)
