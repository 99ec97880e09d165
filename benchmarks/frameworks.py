"""Models built from other libraries' own layers. Each builder returns `(loss, params, batch)`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def tokens(rows, length):
    return jnp.asarray(np.random.default_rng(0).integers(0, 128, (rows, length + 1)))


def next_token_loss(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def linen_transformer(depth=6, rows=16):
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x, mask = nn.Embed(128, 64)(ids), nn.make_causal_mask(ids)
            for _ in range(depth):
                attention = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1)
                x += attention(nn.LayerNorm()(x), mask=mask, deterministic=False)
                hidden = nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))
                x += nn.Dropout(0.1, deterministic=False)(nn.Dense(64)(hidden))
            return nn.Dense(128)(x)

    def loss(params, batch):
        logits = Model().apply(params, batch[:, :-1], rngs={"dropout": jax.random.key(1)})
        return next_token_loss(logits, batch)

    batch = tokens(rows, 128)
    return loss, jax.jit(Model().init)(jax.random.key(0), batch[:1, :-1]), batch


def linen_gru(depth=2, rows=16):
    import flax.linen as nn

    model = nn.Sequential([*(nn.RNN(nn.GRUCell(64)) for _ in range(depth)), nn.Dense(8)])

    def loss(params, series):
        return ((model.apply(params, series[:, :-1]) - series[:, 1:]) ** 2).mean()

    series = normal(rows, 301, 8)
    return loss, jax.jit(model.init)(jax.random.key(0), series[:1]), series


def nnx_resnet(depth=8, rows=16):
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.convs = nnx.List(nnx.Conv(16, 16, (3, 3), rngs=rngs) for _ in range(2))
            self.norms = nnx.List(nnx.BatchNorm(16, rngs=rngs) for _ in range(2))

        def __call__(self, x):
            hidden = nnx.silu(self.norms[0](self.convs[0](x)))
            return nnx.silu(x + self.norms[1](self.convs[1](hidden)))

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Block(rngs) for _ in range(depth)))
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, images):
        return ((nnx.merge(graphdef, params, rest, copy=True)(images) - images) ** 2).mean()

    return loss, params, normal(rows, 32, 32, 16)


def equinox_transformer(depth=6, rows=16):
    import equinox as eqx

    def block(key):
        first, second = jax.random.split(key)
        mlp = eqx.nn.MLP(64, 64, 256, 1, jax.nn.gelu, key=second)
        return eqx.nn.LayerNorm(64), eqx.nn.MultiheadAttention(4, 64, key=first), mlp

    blocks = [block(key) for key in jax.random.split(jax.random.key(0), depth)]
    params, static = eqx.partition(blocks, eqx.is_inexact_array)

    def encode(blocks, x):
        for norm, attention, mlp in blocks:
            hidden = jax.vmap(norm)(x)
            x = x + attention(hidden, hidden, hidden)
            x = x + jax.vmap(mlp)(jax.vmap(norm)(x))
        return x

    def loss(params, batch):
        return (jax.vmap(encode, (None, 0))(eqx.combine(params, static), batch) ** 2).mean()

    return loss, params, normal(rows, 128, 64)


def haiku_resnet(depth=2, rows=16):
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(images):
        net = hk.nets.ResNet(
            (depth,) * 4,
            num_classes=10,
            resnet_v2=True,
            channels_per_group=(32, 64, 64, 128),
            initial_conv_config={"output_channels": 16, "kernel_shape": 3, "stride": 1},
        )
        return net(images, is_training=True)

    images = normal(rows, 48, 48, 3)
    params, state = jax.jit(model.init)(jax.random.key(0), images[:1])
    params = jax.tree.map(lambda p: p + 0.1 * normal(*p.shape), params)  # The head starts at zero.
    return lambda p, x: (model.apply(p, state, x)[0] ** 2).mean(), params, images


def keras_convnext(depth=6, rows=16):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(16, 3, padding="same")(images)
    for _ in range(depth):
        hidden = layers.LayerNormalization()(layers.Conv2D(16, 3, padding="same")(x))
        hidden = layers.Dropout(0.1)(layers.Dense(64, activation="gelu")(hidden))
        x = x + layers.Dense(16)(hidden)
    model = keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    rest = [variable.value for variable in model.non_trainable_variables]

    def loss(params, batch):
        return (model.stateless_call(params, rest, batch, training=True)[0] ** 2).mean()

    return loss, [variable.value for variable in model.trainable_variables], normal(rows, 32, 32, 3)


def diffrax_ode(depth=2, rows=256):
    import diffrax
    import equinox as eqx

    field = eqx.nn.MLP(32, 32, 128, depth, jax.nn.softplus, key=jax.random.key(0))
    params, static = eqx.partition(field, eqx.is_inexact_array)

    def solve(field, start):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: field(y)),
            diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=None,
            y0=start,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 1, 10)),
            stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
        ).ys

    def loss(params, paths):
        solved = jax.vmap(solve, (None, 0))(eqx.combine(params, static), paths[:, 0])
        return ((solved - paths) ** 2).mean()

    return loss, params, normal(rows, 10, 32)


MODELS = {
    build.__name__: build
    for build in (
        linen_transformer,
        linen_gru,
        nnx_resnet,
        equinox_transformer,
        haiku_resnet,
        keras_convnext,
        diffrax_ode,
    )
}
