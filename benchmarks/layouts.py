"""Jobs for eight devices that splitting the rows cannot serve, each beside an expert's layout.

`python -m benchmarks.layouts [NAME ...]` compares one device's peak, work and bytes sent, and the
step's time. jaxckpt gets the unedited loss, no sharding, and 1.1 of the expert's memory.
A builder returns ``(loss, params, batch, params' specs, batch's specs)``. `pin` is the expert's.
"""

import sys

import jax
import jax.numpy as jnp
import optax
from jax import P

import jaxckpt
from benchmarks.measure import MIB, error, peak, report, time_ratio
from benchmarks.programs import convolve, dense_layers, mlp, normalize, seeded
from benchmarks.traffic import on_one_device
from benchmarks.workloads import cross_entropy

ALL = "data"


def unpinned(x, *spec):
    return x


def one_long_row(pin=unpinned):
    """Tokens are spread over the devices, and heads within attention."""
    rng, normal = seeded()

    def loss(p, tokens):
        x = pin(p["embed"][tokens[:, :-1]], None, ALL)
        for w in p["layers"]:
            heads = (pin(normalize(x) @ w[name], None, ALL).reshape(1, -1, 8, 16) for name in "qkv")
            q, k, v = (pin(a, None, None, ALL) for a in heads)
            attended = pin(jax.nn.dot_product_attention(q, k, v), None, None, ALL)
            x = x + pin(attended.reshape(x.shape), None, ALL) @ w["o"]
            x = pin(x + jax.nn.gelu(normalize(x) @ w["up"]) @ w["down"], None, ALL)
        return cross_entropy(x @ p["head"], tokens[:, 1:])

    shapes = dict.fromkeys("qkvo", (128, 128)) | {"up": (128, 512), "down": (512, 128)}
    layers = [
        {name: normal(*shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}
        for _ in range(2)
    ]
    params = {"embed": normal(256, 128), "head": normal(128, 256, scale=0.05), "layers": layers}
    return loss, params, jnp.asarray(rng.integers(0, 256, (1, 2049)), jnp.int32), P(), P()


def wide_layers(pin=unpinned):
    """Few rows and large weights: hidden units are spread, so no weight ever travels."""
    _, normal = seeded()

    def loss(layers, x):
        for up, down in layers:
            x = pin(x + pin(jax.nn.gelu(normalize(x) @ up), None, ALL) @ down)
        return (x**2).mean()

    params = [(normal(512, 2048, scale=0.04), normal(2048, 512, scale=0.02)) for _ in range(4)]
    return loss, params, normal(32, 512), [(P(None, ALL), P(ALL))] * 4, P()


def experts(pin=unpinned):
    """Each device keeps two experts, and the tokens travel to them."""
    _, normal = seeded()

    def loss(layers, x):
        for p in layers:
            gates = jax.nn.softmax(x @ p["router"])
            chosen = jax.nn.one_hot(gates.argmax(-1), 16)
            dispatch = chosen[..., None] * jax.nn.one_hot((chosen.cumsum(1) - 1).astype(int), 8)
            routed = pin(pin(jnp.einsum("btec,btd->becd", dispatch, x), ALL), None, ALL)
            hidden = jax.nn.gelu(jnp.einsum("becd,edh->bech", routed, p["up"]))
            answers = pin(pin(jnp.einsum("bech,ehd->becd", hidden, p["down"]), None, ALL), ALL)
            x = pin(x + jnp.einsum("btec,becd->btd", dispatch * gates[..., None], answers), ALL)
        return (x**2).mean()

    params = [
        {
            "router": normal(128, 16, scale=0.1),
            "up": normal(16, 128, 512, scale=0.09),
            "down": normal(16, 512, 128, scale=0.04),
        }
        for _ in range(2)
    ]
    return (
        loss,
        params,
        normal(8, 64, 128),
        [{"router": P(), "up": P(ALL), "down": P(ALL)}] * 2,
        P(ALL),
    )


def one_large_image(pin=unpinned):
    """Each device has a band of the image, and its neighbours' edge rows."""
    _, normal = seeded()

    def loss(kernels, image):
        x = image
        for kernel in kernels:
            x = pin(jax.nn.silu(convolve(x, kernel)), None, ALL)
        return ((x - image) ** 2).mean()

    return (
        loss,
        [normal(3, 3, 16, 16, scale=0.1) for _ in range(6)],
        normal(1, 256, 128, 16),
        P(),
        P(None, ALL),
    )


def one_large_graph(pin=unpinned):
    """Edges are spread. Nodes and edges share no leading axis."""
    rng, normal = seeded()

    def loss(layers, graph):
        x = graph["nodes"]
        for layer in layers:
            pairs = jnp.concatenate([x[graph["from"]], x[graph["to"]]], -1)
            x = pin(x + jax.ops.segment_sum(pin(mlp(layer, pairs), ALL), graph["to"], len(x)) / 32)
        return (x**2).mean()

    graph = {"nodes": normal(1001, 32)} | {
        end: jnp.asarray(rng.integers(0, 1001, 32768), jnp.int32) for end in ("from", "to")
    }
    params = [dense_layers(normal, 64, 128, 32) for _ in range(3)]
    return loss, params, graph, P(), {"nodes": P(), "from": P(ALL), "to": P(ALL)}


def contrastive(pin=unpinned):
    """Rows are spread, and each is still compared with every other."""
    _, normal = seeded()

    def loss(towers, pairs):
        a, b = (normalize(pin(mlp(tower, x), ALL)) for tower, x in zip(towers, pairs, strict=True))
        scores = pin(a @ pin(b).T / 8, ALL)
        return (
            jax.nn.logsumexp(scores, 0) + jax.nn.logsumexp(scores, 1) - (a * b).sum(-1) / 4
        ).mean()

    return (
        loss,
        [dense_layers(normal, 64, 512, 64) for _ in range(2)],
        (normal(2048, 64), normal(2048, 64)),
        P(),
        P(ALL),
    )


LAYOUTS = {
    build.__name__: build
    for build in (one_long_row, wide_layers, experts, one_large_image, one_large_graph, contrastive)
}


def score(name):
    mesh, build = jax.sharding.Mesh(jax.devices(), ALL), LAYOUTS[name]
    loss, params, batch, *specs = build()
    params, batch = jax.device_get((params, batch))

    def pin(x, *spec):
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(*spec)))

    def descend(params, batch):
        return jax.tree.map(jnp.subtract, params, jax.grad(pinned)(params, batch))

    pinned = build(pin)[0]
    places = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    weights, placed = jax.device_put([params, batch], places)
    expert = jax.jit(descend, out_shardings=places[0], donate_argnums=0)
    expert = expert.lower(weights, placed).compile()
    budget = int(1.1 * peak(expert))
    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=mesh, budget=budget, skip_nonfinite=False)
    state = step.init(params, batch=batch)
    ours = step.compile(state, batch)
    fed = jax.device_put(batch, ours.input_shardings[0][1])
    state = step(state, fed)[0]
    moved = jax.tree.map(jnp.subtract, params, jax.device_get(state.params))
    (flops, sent), (its_flops, its_sent) = (on_one_device(x, mesh.size) for x in (ours, expert))

    def our_step():
        nonlocal state
        state = step(state, fed)[0]
        return state

    def its_step():
        nonlocal weights
        weights = expert(weights, placed)
        return weights

    figures = {
        "expert_mib": peak(expert) / MIB,
        "memory": peak(ours) / peak(expert),
        "work": flops / its_flops,
        "sent": sent / its_sent,
        "error": error(moved, jax.jit(jax.grad(loss))(params, batch)),
        "time": time_ratio(our_step, its_step),
    }
    limits = {"memory": 1.1, "work": 1.15, "sent": 1.5, "error": 2e-3}
    return report(name, figures, {key: figures[key] <= most for key, most in limits.items()})


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    sys.exit(sum(map(score, sys.argv[1:] or LAYOUTS)))
