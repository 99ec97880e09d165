"""A step of Llama-3-8B's shape, with AdamW and FSDP, planned for a TPU slice from shapes alone."""

import time

import jax
import jax.numpy as jnp
import optax

import jaxckpt

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128256
ROWS, LENGTH, DEPTH = 16, 2048, WIDTH // HEADS


def normalize(x, gain):
    variance = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(variance + 1e-5).astype(x.dtype) * gain


def rotate(x):
    angles = jnp.arange(LENGTH)[:, None, None] * 5e5 ** -jnp.arange(0, 1, 2 / DEPTH)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def block(x, p):
    h = normalize(x, p["gains"][0])
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], -1, DEPTH) for name in "qkv")
    attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x = x + attended.reshape(x.shape) @ p["o"]
    h = normalize(x, p["gains"][1])
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], None


def loss(params, tokens):
    x, _ = jax.lax.scan(block, params["embed"][tokens[:, :-1]], params["layers"])
    logits = (normalize(x, params["gain"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def shapes(mesh):
    def weight(*shape):  # Sharded along the last axis.
        spec = jax.P(*[None] * (len(shape) - 1), "data")
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, spec))

    outputs = {"q": WIDTH, "k": KV_HEADS * DEPTH, "v": KV_HEADS * DEPTH, "o": WIDTH}
    outputs |= {"gate": HIDDEN, "up": HIDDEN}
    layers = {name: weight(LAYERS, WIDTH, size) for name, size in outputs.items()}
    layers |= {"down": weight(LAYERS, HIDDEN, WIDTH), "gains": weight(LAYERS, 2, WIDTH)}
    ends = {"embed": weight(VOCABULARY, WIDTH), "head": weight(WIDTH, VOCABULARY)}
    return ends | {"layers": layers, "gain": weight(WIDTH)}


if __name__ == "__main__":
    start = time.perf_counter()
    mesh = jax.sharding.Mesh(jaxckpt.target_devices("tpu-v5e:4x4"), "data")
    step = jaxckpt.train_step(
        loss, optax.adamw(3e-4), mesh=mesh, budget="device", accumulation="mixed_precision"
    )
    print(step.plan(step.init(shapes(mesh)), jax.ShapeDtypeStruct((ROWS, LENGTH + 1), jnp.int32)))
    print(f"\nPlanned in {time.perf_counter() - start:.0f} s.")
