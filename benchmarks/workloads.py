"""The models that the benchmarks measure.

Each builder returns ``(loss, params, batch)``. ``wrap`` is applied to every repeated block:
the default leaves the model as its author wrote it, and ``jax.checkpoint`` gives the
hand-placed baseline. With ``abstract=True`` the arguments are shapes, so nothing is allocated.
"""

import jax
import jax.numpy as jnp
import numpy as np


def unchanged(block):
    return block


class Arrays:
    """Seeded weights and data, or only their shapes."""

    def __init__(self, abstract, dtype=jnp.float32):
        self.abstract, self.dtype, self.rng = abstract, dtype, np.random.default_rng(0)

    def normal(self, *shape, fan_in=1):
        if self.abstract:
            return jax.ShapeDtypeStruct(shape, self.dtype)
        return jnp.asarray(self.rng.normal(size=shape) / np.sqrt(fan_in), self.dtype)

    def dense(self, *shape):
        return self.normal(*shape, fan_in=shape[-2])

    def kernel(self, inputs, outputs):
        return self.normal(3, 3, inputs, outputs, fan_in=9 * inputs)

    def integers(self, *shape, below):
        if self.abstract:
            return jax.ShapeDtypeStruct(shape, jnp.int32)
        return jnp.asarray(self.rng.integers(0, below, shape), jnp.int32)


def normalize(x, axes=-1):
    x = x - x.mean(axes, keepdims=True)
    return x * jax.lax.rsqrt((x**2).mean(axes, keepdims=True) + 1e-5)


def convolve(x, kernel, stride=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout
    )


def cross_entropy(logits, labels):
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probs, labels[..., None], -1).mean()


def gpt(
    wrap=unchanged,
    abstract=False,
    *,
    layers=8,
    width=256,
    heads=4,
    length=256,
    rows=8,
    vocabulary=512,
    scanned=False,
    dtype=jnp.float32,
    scan=jax.lax.scan,
    kernel=None,
):
    make = Arrays(abstract, dtype)

    def attend(q, k, v):
        if kernel:
            return kernel(q, k, v)
        scores = jnp.einsum("bthd,bshd->bhts", q, k) * (width // heads) ** -0.5
        scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -1e9)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    def layer(*stack):
        weights = {name: make.dense(*stack, width, width) for name in "qkvo"}
        return weights | {
            "up": make.dense(*stack, width, 4 * width),
            "down": make.dense(*stack, 4 * width, width),
        }

    @wrap
    def block(x, p):
        h = normalize(x)
        q, k, v = ((h @ p[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
        x = x + attend(q, k, v).reshape(x.shape) @ p["o"]
        return x + jax.nn.gelu(normalize(x) @ p["up"]) @ p["down"]

    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]]
        if scanned:
            x, _ = scan(lambda x, p: (block(x, p), None), x, params["layers"])
        else:
            for p in params["layers"]:
                x = block(x, p)
        return cross_entropy(normalize(x) @ params["head"], tokens[:, 1:])

    params = {
        "embed": make.dense(vocabulary, width),
        "head": make.dense(width, vocabulary),
        "layers": layer(layers) if scanned else [layer() for _ in range(layers)],
    }
    return loss, params, make.integers(rows, length + 1, below=vocabulary)


def gpt_scanned(wrap=unchanged, abstract=False, *, scan=jax.lax.scan):
    return gpt(wrap, abstract, scanned=True, scan=scan)


def gpt2_small(wrap=unchanged, abstract=True):
    """GPT-2's published shape: the logits, not the layers, set the floor."""
    return gpt(
        wrap,
        abstract,
        layers=12,
        width=768,
        heads=12,
        length=1024,
        vocabulary=50304,
        dtype=jnp.bfloat16,
    )


def resnet(wrap=unchanged, abstract=False, *, depth=6, rows=32, side=32):
    """Uneven stages, and batch statistics that tie the rows together."""
    make, widths = Arrays(abstract), (16, 32, 64)

    @wrap
    def block(x, p):
        h = jax.nn.relu(normalize(convolve(x, p[0]), (0, 1, 2)))
        return jax.nn.relu(x + normalize(convolve(h, p[1]), (0, 1, 2)))

    def loss(params, batch):
        x = batch["images"]
        for index, stage in enumerate(params["stages"]):
            x = convolve(x, stage["entry"], 2 if index else 1)
            for p in stage["blocks"]:
                x = block(x, p)
        return cross_entropy(x.mean((1, 2)) @ params["head"], batch["labels"])

    stages = [
        {
            "entry": make.kernel(before, width),
            "blocks": [[make.kernel(width, width) for _ in range(2)] for _ in range(depth)],
        }
        for before, width in zip((3, *widths), widths, strict=False)
    ]
    batch = {"images": make.normal(rows, side, side, 3), "labels": make.integers(rows, below=10)}
    return loss, {"stages": stages, "head": make.dense(widths[-1], 10)}, batch


def unet(wrap=unchanged, abstract=False, *, rows=8, side=64):
    """Long skip connections: no point in the graph has a single live value."""
    make, width, levels = Arrays(abstract), 16, 3

    @wrap
    def block(x, kernels):
        for kernel in kernels:
            x = jax.nn.silu(normalize(convolve(x, kernel), (1, 2)))
        return x

    def loss(params, images):
        x, skips = images, []
        for kernels in params["down"]:
            skips.append(block(x, kernels))
            x = skips[-1][:, ::2, ::2]
        for kernels in params["up"]:
            x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1)
            x = block(x, kernels)
        return ((convolve(x, params["head"]) - images) ** 2).mean()

    def kernels(inputs):
        return [make.kernel(inputs, width), *(make.kernel(width, width) for _ in range(3))]

    params = {
        "down": [kernels(width if level else 3) for level in range(levels)],
        "up": [kernels(2 * width) for _ in range(levels)],
        "head": make.kernel(width, 3),
    }
    return loss, params, make.normal(rows, side, side, 3)


def lstm(wrap=unchanged, abstract=False, *, length=2039, rows=32, scan=jax.lax.scan):
    """One long scan of prime length: the carries themselves fill the memory."""
    make, width = Arrays(abstract), 128

    def loss(params, series):
        @wrap
        def cell(carry, pair):
            (h, c), (x, target) = carry, pair
            i, f, g, o = jnp.split(x[:, None] @ params["in"] + h @ params["loop"], 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), (((h @ params["head"])[:, 0] - target) ** 2).mean()

        zeros = jnp.zeros((len(series), width))
        return scan(cell, (zeros, zeros), (series.T[:-1], series.T[1:]))[1].mean()

    params = {
        "in": make.dense(1, 4 * width),
        "loop": make.dense(width, 4 * width),
        "head": make.dense(width, 1),
    }
    return loss, params, make.normal(rows, length + 1)


# Layers, width, hidden width, heads, key heads and vocabulary.
LLAMAS = {
    "tiny": (4, 256, 1024, 4, 2, 2048),
    "0.2b": (12, 768, 2048, 12, 12, 50304),
    "1.5b": (16, 2048, 8192, 32, 8, 128256),
    "3.6b": (28, 3072, 8192, 24, 8, 128256),
    "8b": (32, 4096, 14336, 32, 8, 128256),
    "70b": (80, 8192, 28672, 64, 8, 128256),
}


def causal(q, k, v, tokens):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def packed(q, k, v, tokens):
    """Each token 0 begins a document, and no token sees another document."""
    document = (tokens == 0).cumsum(1)
    is_same = document[:, None, :, None] == document[:, None, None]
    return jax.nn.dot_product_attention(q, k, v, mask=is_same, is_causal=True)


def whole_head(x, head, labels):
    return cross_entropy(x @ head, labels)


def llama(
    size="8b",
    *,
    rows=4,
    length=2048,
    lora=False,
    abstract=True,
    attend=causal,
    wrap=unchanged,
    score=whole_head,
):
    """Llama 3's shapes, in float32, for a step in mixed precision.

    With ``lora``, the parameters are adapters of rank 16, and a fourth result is the frozen
    bfloat16 model, which the loss takes as ``model_state``.
    """
    layers, width, hidden, heads, key_heads, vocabulary = LLAMAS[size]
    make, depth = Arrays(abstract, jnp.bfloat16 if lora else jnp.float32), width // heads

    def scale(x, gain):
        variance = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(variance + 1e-5).astype(x.dtype) * gain

    def rotate(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -jnp.arange(0, 1, 2 / depth)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)

    def block(tokens, x, weights):
        p, adapters = weights

        def project(h, name):
            if name not in adapters:
                return h @ p[name]
            down, up = (factor.astype(h.dtype) for factor in adapters[name])
            return h @ p[name] + h @ down @ up

        h = scale(x, p["gains"][0])
        q, k, v = (project(h, name).reshape(*x.shape[:2], -1, depth) for name in "qkv")
        attended = attend(rotate(q), rotate(k), v, tokens)
        x = x + attended.reshape(x.shape) @ p["o"]
        h = scale(x, p["gains"][1])
        return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], None

    def forward(model, adapters, tokens):
        layer = wrap(lambda x, weights: block(tokens[:, :-1], x, weights))
        x, _ = jax.lax.scan(layer, model["embed"][tokens[:, :-1]], (model["layers"], adapters))
        return score(scale(x, model["gain"]), model["head"], tokens[:, 1:])

    outputs = {
        "q": width,
        "k": key_heads * depth,
        "v": key_heads * depth,
        "o": width,
        "gate": hidden,
        "up": hidden,
    }
    stack = {name: make.dense(layers, width, size) for name, size in outputs.items()}
    stack |= {"down": make.dense(layers, hidden, width), "gains": make.normal(layers, 2, width)}
    model = {
        "embed": make.normal(vocabulary, width),
        "head": make.dense(width, vocabulary),
        "gain": make.normal(width),
        "layers": stack,
    }
    tokens = make.integers(rows, length + 1, below=vocabulary)
    if not lora:
        return (lambda model, tokens: forward(model, {}, tokens)), model, tokens
    wide = Arrays(abstract)
    adapters = {
        name: (wide.dense(layers, width, 16), wide.dense(layers, 16, outputs[name]))
        for name in "qv"
    }

    def loss(adapters, tokens, *, model_state):
        return forward(model_state, adapters, tokens)

    return loss, adapters, tokens, model


WORKLOADS = {build.__name__: build for build in (gpt, gpt_scanned, resnet, unet, lstm)}
