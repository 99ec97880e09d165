"""LoRA adapters on frozen layers with dropout, in NNX's usual loop."""

import numpy as np
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.LoRALinear(32, 128, lora_rank=4, rngs=rngs)
        self.down = nnx.LoRALinear(128, 32, lora_rank=4, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.down(nnx.gelu(self.up(x))))


def loss_fn(model, batch):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    grad_fn = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, nnx.LoRAParam))
    loss, grads = grad_fn(model, batch)
    optimizer.update(model, grads)
    return loss


random = np.random.default_rng(0)
batches = [{name: random.normal(size=(4096, 32)) for name in "xy"} for _ in range(3)]
rngs = nnx.Rngs(0)
model = nnx.Sequential(*(Block(rngs) for _ in range(3)))
optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.LoRAParam)
losses = []
for batch in batches:
    loss = train_step(model, optimizer, batch)
    losses.append(float(loss))
print(losses)
