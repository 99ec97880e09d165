"""Random networks with halos and carried states, in random strips, beside plain JAX.

All is in float64, so that a single wrong row of a window cannot pass for rounding.
"""

import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxckpt
from jaxckpt._axes.halos.halo_axes import halo_axes_of, halo_path, halos_within
from jaxckpt._axes.halos.paces import paces_of
from jaxckpt._axes.halos.trip_rows import BACKWARD, FORWARD, OVERLAPPING
from jaxckpt._graph.control_flow import ShardMap
from jaxckpt._levers import Call
from jaxckpt._levers.strip_costs import strips_may_go_early
from jaxckpt._levers.strips import Strips
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from tests.fuzz.recipes import random_recipe, random_segments
from tests.fuzz.trial import TRANSFORMATIONS, unless_refused

CHANNELS = 2
LAYERS = {}  # By name, a function from `rng`, the weights and an array [rows, *space, channels].


def layer(function):
    LAYERS[function.__name__] = function
    return function


def _space(x):
    return range(1, x.ndim - 1)


def _weights(w, *shape):
    return jnp.resize(w, shape) * jnp.cos(np.arange(math.prod(shape)).reshape(shape))


def _convolve(w, x, taps, strides, padding, **options):
    groups = options.get("feature_group_count", 1)
    rank, kernel = x.ndim, _weights(w, *taps, CHANNELS // groups, CHANNELS)
    image = (0, rank - 1, *_space(x))
    numbers = lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=numbers, **options
    )


def _each(rng, x, *choices):
    return [rng.choice(choices) for _ in _space(x)]


def _crop(x, dim, *bounds):
    return x[(*[slice(None)] * dim, slice(*bounds))]


def _pads(x, dim, widths):
    return [widths if at == dim else (0,) * len(widths) for at in range(x.ndim)]


@layer
def same_convolution(rng, w, x):
    groups = rng.choice([1, 1, CHANNELS])
    taps, ones = _each(rng, x, 1, 2, 3, 5), _each(rng, x, 1)
    return jnp.tanh(_convolve(w, x, taps, ones, "SAME", feature_group_count=groups))


@layer
def any_convolution(rng, w, x):
    padding = list(zip(_each(rng, x, -1, 0, 1, 3), _each(rng, x, -1, 0, 2), strict=True))
    spread = {"lhs_dilation": _each(rng, x, 1, 1, 2, 3), "rhs_dilation": _each(rng, x, 1, 1, 2)}
    return _convolve(w, x, _each(rng, x, 1, 2, 3), _each(rng, x, 1, 1, 2, 3), padding, **spread)


@layer
def causal_convolution(rng, w, x):
    taps, ones = _each(rng, x, 2, 4), _each(rng, x, 1)
    if rng.random() < 0.5:
        padded = jnp.pad(x, [(0, 0), *((n - 1, 0) for n in taps), (0, 0)])
        return _convolve(w, padded, taps, ones, "VALID")
    return _convolve(w, x, taps, ones, [(n - 1, n - 1) for n in taps])[tuple(map(slice, x.shape))]


@layer
def pool(rng, w, x):
    start, combine = rng.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    window, strides = (1, *_each(rng, x, 2, 3), 1), (1, *_each(rng, x, 1, 2), 1)
    return lax.reduce_window(x, start, combine, window, strides, rng.choice(["SAME", "VALID"]))


@layer
def resize(rng, w, x):
    sizes = [int(x.shape[dim] * rng.choice([0.5, 1.5, 2])) for dim in _space(x)]
    method = rng.choice(["nearest", "linear", "cubic"])
    return jax.image.resize(x, (len(x), *sizes, CHANNELS), method)


@layer
def repeat(rng, w, x):
    return x.repeat(2, rng.choice(_space(x)))


@layer
def stride(rng, w, x):
    return _crop(x, rng.choice(_space(x)), rng.choice([0, 1, 3]), None, rng.choice([1, 2, 3]))


@layer
def difference(rng, w, x):
    return jnp.diff(jnp.sin(x), rng.choice([1, 2]), rng.choice(_space(x)))


@layer
def shift(rng, w, x):
    by = rng.choice([-2, 1, 1, 3])
    return x * w[0] + lax.pad(x, w[1], _pads(x, rng.choice(_space(x)), (by, -by, 0)))


@layer
def spread(rng, w, x):
    return lax.pad(x, w[2], _pads(x, rng.choice(_space(x)), (1, rng.choice([0, 2]), 1)))


@layer
def roll(rng, w, x):
    return sum(w[dim] * jnp.roll(x, rng.choice([-1, 1, 2]), dim) for dim in _space(x)) + x * x


@layer
def border(rng, w, x):
    mode = rng.choice(["reflect", "wrap", "edge", "symmetric"])
    padded = jnp.pad(x, [(0, 0), *[(1, 1)] * (x.ndim - 2), (0, 0)], mode)
    return _convolve(w, padded, _each(rng, x, 3), _each(rng, x, 1), "VALID")


@layer
def join(rng, w, x):
    dim = rng.choice(_space(x))
    few = jnp.full_like(x, w[3], shape=_crop(x, dim, 3).shape)
    return jnp.concatenate(rng.choice([[few, x], [x, few], [x, jnp.sin(x)]]), dim)


@layer
def update(rng, w, x):
    inner = (slice(None), *_each(rng, x, slice(1, -1), slice(2, None), slice(None), 0, -1))
    return getattr(x.at[inner], rng.choice(["set", "add"]))(rng.choice([jnp.cos(x)[inner], w[0]]))


@layer
def cumulative(rng, w, x):
    total = rng.choice([lax.cumsum, lax.cumsum, lax.cumprod, lax.cumlogsumexp])
    return jnp.sin(total(1 + jnp.tanh(x) / 9, rng.choice(_space(x)), reverse=rng.random() < 0.2))


def _recur(rng, w, x):
    def step(state, row):
        state = jnp.tanh(state @ _weights(w, CHANNELS, CHANNELS) + row)
        return state, state * w[1]

    rows = jnp.moveaxis(x, 1, 0)
    first = jnp.full_like(rows, w[4], shape=rows.shape[1:])
    return lax.scan(step, first, rows, reverse=rng.random() < 0.15, unroll=rng.choice([1, 1, 2]))


@layer
def recurrence(rng, w, x):
    return jnp.moveaxis(_recur(rng, w, x)[1], 0, 1) + x


@layer
def chunked_recurrence(rng, w, x):
    length, size = x.shape[1], rng.choice([2, 4])
    padded = jnp.pad(x, _pads(x, 1, (0, -length % size)))
    chunks = padded.reshape(len(x), -1, size, *x.shape[2:])
    return jnp.moveaxis(_recur(rng, w, chunks)[1], 0, 1).reshape(padded.shape)[:, :length]


@layer
def singular(rng, w, x):
    """NaN on a row of zeros, so that a window must never compute on padding."""
    return jnp.log(jnp.abs(x * x + 1e-3 * w[0] ** 2 + 0.1)) + x / jnp.sqrt((x + 9) ** 2)


@layer
def positions(rng, w, x):
    ramp = lax.broadcasted_iota(x.dtype, x.shape, rng.choice(_space(x)))
    keep = jax.random.bernoulli(jax.random.key(rng.randrange(9)), 0.8, x.shape)
    return jnp.where(keep, jax.nn.softplus(x), jnp.sin(ramp * w[0]))


@layer
def fused_projection(rng, w, x):
    parts = rng.choice([2, 3])
    wide = x @ _weights(w, CHANNELS, 4 * parts) + _weights(w, 4 * parts)
    gate, *others = jnp.split(rng.choice([jax.nn.silu(wide), wide]), parts, -1)
    gate = jnp.flip(gate, range(x.ndim - 1))  # So that no other axis goes through.
    return (jnp.tanh(gate) * sum(others)) @ _weights(w, 4, CHANNELS)


@layer
def unpacked_weight(rng, w, x):
    codes = (99 * _weights(jax.lax.stop_gradient(w), CHANNELS, CHANNELS)).astype(jnp.int8)
    return x @ (codes * w[:CHANNELS] / 99 + jnp.outer(w[:CHANNELS], w[-CHANNELS:]))


@layer
def normalize(rng, w, x):
    dims = rng.choice([-1, -1, tuple(_space(x))])
    return x - x.mean(dims, keepdims=True) * w[2]


@layer
def clipped_cotangent(rng, w, x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))
    return identity(x)


def _some_layers(rng, names=None):
    chosen, seed = rng.choices(names or _SIMPLE, k=rng.randint(1, 2)), rng.random()

    def run(w, x):
        own = random.Random(seed)
        for name in chosen:
            x = LAYERS[name](own, w, x)
        return x

    return run


_SIMPLE = list(LAYERS)
_SAME_SHAPE = ["same_convolution", "causal_convolution", "shift", "recurrence", "cumulative"]
_SAME_SHAPE += ["chunked_recurrence", "positions", "singular"]


@layer
def skip(rng, w, x):
    ones, twos = _each(rng, x, 1), _each(rng, x, 2)
    low = _some_layers(rng, _SAME_SHAPE)(w, _convolve(w, x, _each(rng, x, 3), twos, "SAME"))
    high = _convolve(w, low, _each(rng, x, 3), ones, [(1, 2)] * len(ones), lhs_dilation=twos)
    both = jnp.concatenate([x, high[tuple(map(slice, x.shape))]], -1)
    return both @ _weights(w, 2 * CHANNELS, CHANNELS)


@layer
def checkpoint(rng, w, x):
    return jax.checkpoint(_some_layers(rng))(w, x)


@layer
def stack_of_layers(rng, w, x):
    run = _some_layers(rng, _SAME_SHAPE)
    run = jax.checkpoint(run) if rng.random() < 0.3 else run
    return lax.scan(lambda x, w: (run(w, x), None), x, jnp.stack([w, w / 2, -w]))[0]


@layer
def branch(rng, w, x):
    return lax.cond(w[0] > 0, jnp.sin, lambda x: x * w[1], x)


def _ending(rng, w, x):
    kind = rng.choice(["mean", "mean", "rows", "lines", "product", "maximum", "last", "state"])
    if kind == "state":
        return jnp.sum(_recur(rng, w, x)[0] ** 2)
    return {
        "mean": lambda: jnp.mean(jnp.sin(x)) + jnp.mean(x * x) / 3,
        "rows": lambda: jnp.log1p(jnp.sum(x * x, tuple(_space(x)))).mean(),
        "lines": lambda: jnp.sin(x.sum(rng.choice(_space(x)))).sum(),
        "product": lambda: jnp.vdot(x, jnp.cos(x)),
        "maximum": lambda: jnp.max(x + jnp.sin(np.arange(x.size).reshape(x.shape))) + x.mean(),
        "last": lambda: jnp.sum(x[:, -1] ** 2) + x.mean(),
    }[kind]()


@dataclasses.dataclass
class Network:
    seed: int
    shape: tuple
    layers: list
    on_mesh: bool

    def loss(self, params, batch):
        def local(params, batch):
            rng, x = random.Random(self.seed), batch * params["x"]
            for name in self.layers:
                x = LAYERS[name](rng, params["w"], x)
            metrics = {"mean": x.mean(), "count": jnp.sum(x > 0.123), "signs": (x > 0.123)[None]}
            return _ending(rng, params["w"], x), metrics if self.seed % 2 else {}

        if not self.on_mesh:
            return local(params, batch)

        def shard(params, batch):
            return lax.pmean(local(params, batch[0])[0], "data")

        mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        run = jax.shard_map(shard, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        return run(params, jnp.stack([batch, batch / 2])), {}

    def arguments(self):
        normal = np.random.default_rng(self.seed).standard_normal
        return {"w": normal(7) / 2, "x": normal(self.shape)}, normal(self.shape)


def random_strips(rng, graph):
    """A lever that passes its check, or None if this draw does not."""
    axes = halo_axes_of(graph)
    found = [
        (at, index)
        for at, node in enumerate(graph.nodes)
        for index, mapping in enumerate(axes.mappings(node))
        if any(halos_within(mapping)) and not axes.is_formula(node)
    ]
    if not found:
        return None
    seed, index = rng.choice(found[: rng.choice([2, 4, len(found)])])
    count = len(axes.mappings(graph.nodes[seed]))
    others = rng.sample([x for x in range(count) if x != index], min(rng.randint(0, 2), count - 1))

    def size(index):
        grain = paces_of(graph, seed, index).grain
        return rng.randint(1, 9) * rng.choice([1, grain, grain])

    start = rng.choice([0, 0, rng.randint(0, seed)])
    stop = min(halo_path(graph, seed, each).stop for each in (index, *others))
    stop = rng.choice([stop, stop, stop, rng.randint(seed + 1, stop)])
    lever = Strips(
        start,
        stop,
        (seed, index),
        length=0,
        size=size(index),
        ordered=rng.random() < 0.5,
        fenced=rng.random() < 0.5,
        inner=rng.choice([(), _inner_recipe(rng, graph, start, stop)]),
        order=rng.choice([OVERLAPPING, OVERLAPPING, FORWARD, FORWARD, BACKWARD]),
        nest=rng.randint(1, 3),
        across=tuple((other, size(other)) for other in others),
    )
    if (found := lever.laid_out(graph)) is None or len(found[1][-1].division.bounds) < 2:
        return None
    scalars = (v for at in found[0].scaled.mappings for v in graph.nodes[at].outputs)
    early = [v for v in scalars if strips_may_go_early(graph, found[0], lever.span, v)]
    return dataclasses.replace(lever, early=rng.choice([*early, *early, None]))


def _inner_recipe(rng, graph, start, stop):
    """Checkpoints, or a recipe for a call or a scan."""
    for lever in ("scan", "call"):
        recipe = random_recipe(rng, graph, None, lever, within="checkpoint")
        if recipe and start <= recipe[0].start < stop and rng.random() < 0.7:
            return recipe
    return random_segments(rng, graph, start, stop)


def _recipe(rng, graph):
    for at, node in enumerate(graph.nodes):
        if isinstance(node.flow, ShardMap):
            lever = random_strips(rng, node.bodies[0])
            return lever, (Call(at, ((lever,),)),)
    lever = random_strips(rng, graph)
    return lever, (lever,)


def run_network(seed):
    """Raises if the strips differ from plain JAX. Seeds go through the layers in turn."""
    rng, everything = random.Random(seed), jaxckpt.MemoryOptimizationConfig()
    with jax.enable_x64(True):
        for _ in range(40):
            space = rng.choice([[45], [64], [37], [24, 20], [19, 26], [32, 9], [17, 18, 6]])
            layers = [list(LAYERS)[seed % len(LAYERS)], *rng.choices(list(LAYERS), k=3)]
            layers = rng.sample(layers[: (count := rng.randint(2, 4))], count)
            shape = rng.choice([1, 1, 3]), *space, CHANNELS
            network = Network(rng.randrange(10**6), shape, layers, on_mesh=rng.random() < 0.1)
            args = network.arguments()
            if not unless_refused(lambda: jax.eval_shape(network.loss, *args)):  # noqa: B023
                continue
            graph = trace(network.loss, args, {}, everything, "fuzz").graph
            draws = (_recipe(rng, graph) for _ in range(30))
            lever, recipe = next((each for each in draws if each[0]), (None, None))
            if lever is None:
                continue
            name = rng.choice([*TRANSFORMATIONS, *["grad"] * 12])
            if "clipped_cotangent" in str(layers) or "checkpoint" in layers:
                name = rng.choice(["grad", "vmap"])
            try:
                if _compare(network, recipe, TRANSFORMATIONS[name], everything):
                    return network, lever
            except Exception as error:
                error.add_note(f"Seed {seed}: {name} of {network} by {recipe}")
                raise
    raise AssertionError(f"Seed {seed} found no network that strips apply to.")


def _compare(network, recipe, transform, memory):
    """False if plain JAX cannot run the network."""

    def ours(*args):
        traced = trace(network.loss, args, {}, memory, "fuzz")
        return run_traced(traced, recipe, traced.arrays)

    args, options = network.arguments(), jaxckpt.compiler_options()
    plain = unless_refused(
        lambda: jax.jit(transform(network.loss), compiler_options=options)(*args)
    )
    if plain is None or not all(np.isfinite(x).all() for x in jax.tree.leaves(plain)):
        return False
    got = jax.jit(transform(ours), compiler_options=options)(*args)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(plain), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, 0, 1e-9 * np.abs(b).max(initial=0) + 1e-12)
    return True
