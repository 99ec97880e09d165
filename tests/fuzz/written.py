"""The operations that cannot be derived from a signature, by the primitive that each is for."""

import functools

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.lax import linalg
from jax.ad_checkpoint import checkpoint_name
from jax.extend.random import threefry2x32_p

DEVICES = "devices"  # The mesh's axis.
WRITTEN = {}
MESH_NEEDED = {}  # The kind of mesh that a primitive appears under.


def uses(*names, mesh=None):
    def register(operation):
        for name in names:
            WRITTEN.setdefault(name, []).append(operation)
            if mesh:
                MESH_NEEDED[name] = mesh
        return operation

    return register


def _narrow_float(s):
    return s.pick(jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)


def _rounded(x, dtype):
    return x.astype(dtype).astype(x.dtype)


# Elementwise.


@uses("convert_element_type")
def _round_trip(s, a, b):
    return _rounded(jnp.tanh(a) * s.pick(1, 1e-2, 300), _narrow_float(s)) * jnp.tanh(b) / 4


@uses("convert_element_type")
def _quantized_weight(s, a, b):
    return a @ _rounded(s.w, _narrow_float(s))


@uses("convert_element_type")
def _narrow_product(s, a, b):
    dtype = _narrow_float(s)
    left, right = (jnp.tanh(a) * s.pick(1, 0.02)).astype(dtype), s.w.astype(dtype)
    return jnp.matmul(left, right, preferred_element_type=a.dtype)


uses("reduce_precision")(lambda s, a, b: lax.reduce_precision(a, 8, s.pick(3, 7)))
uses("reduce_precision")(lambda s, a, b: a @ lax.reduce_precision(s.w, 8, 2))
uses("integer_pow")(lambda s, a, b: lax.integer_pow(jnp.tanh(a) + 2, s.pick(-2, 0, 3)))
uses("select_n")(lambda s, a, b: jnp.where(s.pick(a > b, s.flag), a, b))
uses("add_any")(lambda s, a, b: jax.jvp(lambda x: x * jnp.sin(x), (a,), (b,))[1])
uses("name")(lambda s, a, b: checkpoint_name(a, "mine"))
uses("device_put")(lambda s, a, b: jax.device_put(a))
uses("polynomial")(lambda s, a, b: lax.polynomial(jnp.tanh(a), [b, 2.0, a]))
uses("polygamma", "zeta")(
    lambda s, a, b: (
        lax.polygamma(1.0, x := jnp.tanh(a.astype(float)) + 2) + lax.zeta(3.0, lax.stop_gradient(x))
    )
)
uses("igamma", "igammac", "regularized_incomplete_beta")(
    lambda s, a, b: (
        lax.igamma(2.0, x := jnp.tanh(a.astype(float)) / 3 + 0.5)
        - lax.igammac(3.0, x)
        + lax.betainc(2.0, 3.0, x)
    )
)
uses("igamma_grad_a")(
    lambda s, a, b: lax.igamma_grad_a(
        *lax.stop_gradient([jnp.tanh(x.astype(float)) + 2 for x in (a, b)])
    )
)
uses("copy")(lambda s, a, b: jnp.copy(a))
uses("stop_gradient")(lambda s, a, b: a * lax.stop_gradient(b))
uses("nextafter")(lambda s, a, b: lax.nextafter(lax.stop_gradient(a), lax.stop_gradient(b)))
uses("optimization_barrier")(lambda s, a, b: lax.optimization_barrier((a, b @ s.w, s.w))[:2])


@uses("stop_gradient")
def _behind_an_infinite_derivative(s, a, b):
    return a + lax.stop_gradient(jnp.sqrt(b - lax.stop_gradient(b)))


@uses("bitcast_convert_type")
def _bits(s, a, b):
    whole = jnp.floor(lax.stop_gradient(a)).astype(jnp.float32)
    return lax.bitcast_convert_type(whole, s.pick(jnp.uint8, jnp.int32)) % 7


# Shapes.

uses("broadcast_in_dim")(
    lambda s, a, b: jnp.broadcast_to(a[:, None, :1], (len(a), 2, *a.shape[1:]))
)
uses("broadcast_in_dim")(lambda s, a, b: a * jnp.broadcast_to(s.w[0], a.shape))
uses("iota")(lambda s, a, b: a * jnp.cos(lax.broadcasted_iota(a.dtype, a.shape, s.axis())))
uses("reshape")(lambda s, a, b: jnp.sin(a.reshape(-1, len(s.w)) @ s.w).reshape(a.shape))
uses("reshape")(lambda s, a, b: a.reshape(s.pick((len(a), -1), (-1, 1), a.shape[::-1])))
uses("squeeze")(lambda s, a, b: lax.squeeze(a.sum(axis := s.axis(), keepdims=True), [axis]))
uses("slice")(lambda s, a, b: lax.slice_in_dim(a, s.pick(0, 1), None, 2, s.axis()))
uses("split")(lambda s, a, b: lax.split(a, (1, a.shape[axis := s.axis()] - 1), axis))
uses("concatenate")(lambda s, a, b: jnp.concatenate([a, b], s.axis()))
uses("concatenate")(lambda s, a, b: lax.concatenate([a[:, :0], b], 1) + a[:0].sum(0, keepdims=True))
uses("stack")(lambda s, a, b: jnp.stack([a, b], s.axis()))
uses("tile")(lambda s, a, b: jnp.tile(a, s.rng.sample([1, 1, 2], 3)))


@uses("pad")
def _pad(s, a, b):
    edges = s.rng.sample([(0, 0, 0), (0, 0, 0), s.pick((1, -1, 0), (0, 1, 1))], 3)
    return lax.pad(a, s.w[0, 0], edges)


@uses("dynamic_slice", "dynamic_update_slice")
def _dynamic(s, a, b):
    axis, start = s.axis(), s.flag.astype(int)
    part = lax.dynamic_slice_in_dim(b, start, max(a.shape[axis] - 2, 1), axis)
    return lax.dynamic_update_slice_in_dim(a, part, 2 * start, axis)


def _window(first, combine):
    def operation(s, a, b):
        return lax.reduce_window(a, first, combine, s.rng.sample([1, 1, 2], 3), (1, 1, 1), "SAME")

    return operation


uses("reduce_window_sum")(_window(0.0, lax.add))
uses("reduce_window_max")(_window(-np.inf, lax.max))
uses("reduce_window_min")(_window(np.inf, lax.min))


@uses("gather")
def _take(s, a, b):
    axis = s.axis()
    return jnp.take_along_axis(a, s.indices(a.shape, 0, a.shape[axis]), axis)


@uses("gather")
def _look_up(s, a, b):
    rows, columns = s.indices((2, 4), -2, 8)  # Some are out of bounds.
    return a.at[rows, columns].get(**s.pick({"mode": "clip"}, {"mode": "fill", "fill_value": 2}))


uses("gather")(lambda s, a, b: a * s.w[s.indices(a.shape[:2], 0, len(s.w))])
uses("scatter")(lambda s, a, b: a.at[:, np.array([0])].set(b[:, -1:]))


@uses("scatter-add")
def _scatter(s, a, b):
    return jax.vmap(lambda x, y, i: x.at[i].add(y))(a, b, s.indices(a.shape[:2], 0, a.shape[1]))


@uses("scatter-add", "scatter-sub")
def _segment_sum(s, a, b):
    segments = s.indices(a.shape[: s.pick(1, 2)], -1, 5)  # Some are out of bounds.
    updates = a if segments.ndim == 1 else a[:, :, None] * b[0]
    start = b[:3].at[segments]
    return start.add(updates), start.subtract(jnp.sin(updates), mode="clip")


@uses("scatter-mul", "scatter-min", "scatter-max")
def _other_scatters(s, a, b):
    rows = a.at[np.array([2, 0])]
    return (
        rows.multiply(b[:2], unique_indices=True),
        rows.min(b[:2]),
        a.at[np.array([1, 1])].max(b[:2]),
    )


@uses("reduce", "reduce_xor")
def _general_reduction(s, a, b):
    def both(x, y):
        return x[0] + y[0], jnp.maximum(x[1], y[1])

    first = np.zeros((), a.dtype), np.full((), -np.inf, a.dtype)
    return lax.reduce((a, b), first, both, [s.axis()]), lax.reduce_xor(a > b, [s.axis()])


@uses("reduce_window")
def _general_window(s, a, b):
    return _window(np.ones((), a.dtype), lambda x, y: x * y)(s, lax.stop_gradient(jnp.tanh(a)), b)


@uses("select_and_scatter_add", "select_and_gather_add")
def _derivatives_of_pooling(s, a, b):
    sizes = s.rng.sample([1, 1, 2], 3)

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, sizes, (1, 1, 1), "SAME")

    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jax.vjp(pool, a)[1](b), jax.jvp(pool, (a,), (b,))[1]


@uses("fft")
def _spectrum(s, a, b):
    axes = s.pick((2,), (1, 2), (0,))
    spectrum = jnp.fft.rfftn(a.astype(float), axes=axes)
    return (
        jnp.fft.irfftn(
            spectrum * jnp.tanh(spectrum.real).astype(spectrum.dtype),
            [a.shape[at] + 1 for at in axes],
            axes,
        )
        / 8
    )


# Linear algebra.


def _matrices(a):
    """Symmetric and positive, with eigenvalues that lie well apart."""
    x = jnp.tanh(a.astype(float)).sum(2, keepdims=True) * jnp.cos(np.arange(3.0)) / a.shape[2]
    return x[..., None] * x[..., None, :] / 4 + jnp.diag(jnp.arange(1.0, 4.0))


def _vectors(b):
    return jnp.tanh(b.astype(float))[..., None, :] * jnp.arange(1.0, 4.0)[:, None]


def _constant(a):
    return lax.stop_gradient(_matrices(a))


uses("cholesky")(lambda s, a, b: jnp.linalg.cholesky(_matrices(a)))
uses("qr")(lambda s, a, b: jnp.linalg.qr(_matrices(a)))
uses("eigh")(lambda s, a, b: jnp.linalg.eigvalsh(_matrices(a)))
uses("eig")(lambda s, a, b: jnp.linalg.eigvals(_matrices(a)).prod(-1))
uses("svd")(lambda s, a, b: jnp.linalg.svdvals(_matrices(a)))
uses("schur")(lambda s, a, b: jnp.abs(lax.linalg.schur(_constant(a))[0]).sum((2, 3)))
uses("hessenberg")(lambda s, a, b: lax.linalg.hessenberg(_constant(a))[0][..., 0, :])
uses("tridiagonal")(lambda s, a, b: lax.linalg.tridiagonal(_constant(a))[1])
uses("symmetric_product")(
    lambda s, a, b: lax.linalg.symmetric_product(_constant(a), _constant(b), symmetrize_output=True)
)
uses("lu", "custom_linear_solve")(lambda s, a, b: jnp.linalg.solve(_matrices(a), _vectors(b)))
uses("custom_linear_solve")(
    lambda s, a, b: jnp.linalg.solve(
        _matrices(s.w[None])[0, 0], _vectors(b)[..., 0].reshape(-1, 3).T
    )
)
uses("lu_pivots_to_permutation")(
    lambda s, a, b: lax.linalg.lu_pivots_to_permutation(
        jnp.where(a > 0, a.shape[2] - 1, 0).astype(jnp.int32), a.shape[2]
    )
)


@uses("geqrf", "householder_product", "ormqr", "geqp3")
def _reflectors(s, a, b):
    packed, scales = linalg.geqrf(_constant(a))
    pivoted = linalg.geqp3(_constant(a), jnp.zeros((*a.shape[:2], 3), jnp.int32))[0]
    product = linalg.ormqr(packed, scales, _constant(b))
    return lax.linalg.householder_product(packed, scales), product, pivoted


@uses("triangular_solve")
def _triangular(s, a, b):
    left = s.pick(False, True)
    vectors = _vectors(b) if left else _vectors(b).mT
    return lax.linalg.triangular_solve(_matrices(a), vectors, left_side=left, lower=True)


@uses("tridiagonal_solve")
def _banded(s, a, b):
    matrices = _matrices(a)
    lower, upper = (
        matrices[..., 0] * np.array([0, 1, 1.0], np.float32),
        matrices[..., 2] * np.array([1, 1, 0.0], np.float32),
    )
    return lax.linalg.tridiagonal_solve(lower, matrices.sum(-1) + 4, upper, _vectors(b))


# Products.


@uses("ragged_dot_general")
def _experts(s, a, b):
    rows = a.reshape(-1, a.shape[2])
    sizes = jnp.asarray(s.indices(3, 0, len(rows) // 3 + 1)) * jnp.array(
        [1, s.pick(0, 1), 1], jnp.int32
    )
    return lax.ragged_dot(rows, jnp.stack([s.w, -s.w.T, s.w / 2]), sizes).reshape(a.shape)


@uses("conv_general_dilated")
def _depthwise(s, a, b):
    kernel, layout = jnp.tile(s.w[:2, None], (1, 1, s.pick(1, 2))), ("NWC", "WIO", "NWC")
    kernel = jnp.concatenate([kernel * scale for scale in s.pick([1], [1, -0.5, 0.25, 2])])
    return lax.conv_general_dilated(a, kernel, (1,), "SAME", None, None, layout, a.shape[2])


uses("dot_general")(lambda s, a, b: a @ s.pick(s.w, s.w.T))
uses("dot_general")(lambda s, a, b: jnp.sum(jnp.sin(a), (0, 1)) @ s.w)


@uses("dot_general")
def _einsum(s, a, b):
    return jnp.einsum(s.pick("abc,abd->cd", "abc,adc->abd", "abc,dbc->ad", "abc,abc->b"), a, b) / 8


@uses("dot_general", "slice")
def _head(s, a, b):
    logits = a @ jnp.tile(s.w, (1, 8))
    logits = s.pick(jnp.tanh, lambda z: z + jnp.tile(s.w[0], 8)[None, None], lambda z: z * z)(
        logits
    )
    return logits[1:].reshape(-1, logits.shape[-1]) if s.pick(False, True) else logits[1:]


@uses("dot_general", "slice")
def _one_array_on_both_sides(s, a, b):
    z = a.reshape(-1, 1)
    return jnp.einsum("id,jd->ij", z, z)[1:3]


@uses("conv_general_dilated")
def _convolution(s, a, b):
    if s.pick(False, True):
        return lax.conv(a, b, (1,), "SAME") / 8
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(a, jnp.stack([s.w, -s.w.T]), (1,), "SAME", None, None, layout)


# Random numbers.


@uses("random_bits")
def _noise(s, a, b):
    shape = s.pick(a.shape, (1, 1, a.shape[2]))
    if s.pick(False, True):
        return a * jax.random.bernoulli(s.key, 0.7, shape)
    return jax.random.bits(s.key, shape, s.pick(jnp.uint8, jnp.uint16, jnp.uint32, "uint")) % 5


@uses("random_split", "random_fold_in")
def _key_for_each_row(s, a, b):
    def drop(key, row):
        key = jax.random.fold_in(jax.random.split(key)[1], 3)
        return row * jax.random.bernoulli(key, 0.7, row.shape)

    return jax.vmap(drop)(jax.random.split(s.key, len(a)), a)


@uses("random_seed", "random_wrap", "random_unwrap")
def _keys_from_data(s, a, b):
    generator = s.pick("threefry2x32", "rbg")
    keys = jax.vmap(lambda n: jax.random.key(n, impl=generator))((a[:, 0, 0] > 0).astype(int))
    keys = jax.random.wrap_key_data(jax.random.key_data(keys), impl=generator)
    return a * jax.vmap(lambda key: jax.random.bernoulli(key, 0.7, a.shape[1:]))(keys)


@uses("threefry2x32")
def _hash(s, a, b):
    return threefry2x32_p.bind(*[(a > 0).astype(jnp.uint32)] * 4)[0] % 5


@uses("wide")
def _wide_value(s, a, b):
    """For the rewrites of `_tracing`. It is no primitive."""
    z, axis = (
        a @ jnp.tile(s.w, (1, 16)) * np.cos(np.arange(16 * len(s.w))).astype(a.dtype),
        s.pick(0, 1),
    )
    z = s.pick(lambda z: z, jnp.tanh, jax.nn.log_softmax, lambda z: s.body(a, s.w)[..., :1] * z)(z)
    edges = [(s.pick(0, 1), s.pick(-1, 2)) if dim == axis else (0, 0) for dim in range(3)]
    cut = s.pick(
        lambda: lax.slice_in_dim(z, s.pick(0, 1), s.pick(None, -1), axis=axis)[
            ..., : s.pick(None, -3)
        ],
        lambda: jnp.roll(z, 1, axis) * s.pick(1, z),
        lambda: lax.pad(z, s.w[0, 0], [(*each, 0) for each in edges]),
        lambda: jnp.concatenate([z, b @ jnp.tile(s.w, (1, 16))], axis),
        lambda: z[1:] - z[:-1],
        lambda: z,
    )()
    cut = s.pick(cut, cut.reshape(-1, cut.shape[-1]))
    readers = [jax.nn.logsumexp, jnp.max, jnp.argmax, lambda x, _: jnp.sin(x).sum()]
    return s.pick(*readers)(cut, -1), s.pick(*readers, lambda *_: ())(z, -1)


@uses("wide")
def _normalized_both_ways(s, a, b):
    z = jnp.cos(a.reshape(-1, 1, 1) - b.reshape(1, -1, 1) * s.w[0, :2])
    normalize = s.pick(jax.nn.softmax, functools.partial(jax.nn.logsumexp, keepdims=True))

    def along(axis):
        rows = s.pick(None, *{0, 1, 2} - {axis})
        if rows is None:
            return normalize(z, axis)
        return jax.vmap(lambda x: normalize(x, axis - (rows < axis)), rows, rows)(z)

    return (along(0) * along(1) * z).sum((1, 2)).reshape(a.shape)


@uses("wide")
def _wide_in_a_loop(s, a, b):
    x, y = a.reshape(-1, 1), jnp.tile(b.reshape(1, -1), (1, 2))
    kernel, both_ways = jnp.cos(x - y), s.pick(False, True)

    def trip(h, scale):
        total = jax.nn.logsumexp(kernel + h, 1) * scale
        h = jnp.tanh(
            jax.nn.logsumexp(kernel - total[:, None], 0) if both_ways else h + total.mean()
        )
        return h, h

    scales = jnp.cos(jnp.arange(8, dtype=a.dtype))
    last, states = lax.scan(trip, jnp.tanh(y[0]), scales, reverse=s.pick(False, True))
    return last, s.pick(jnp.max, jnp.mean)(jnp.sin(states * scales[:, None]), s.pick(1, None))


@uses("wide")
def _wide_stack(s, a, b):
    def trip(h, _):
        return jnp.sin(h @ s.w), (h, h * b)

    last, (states, others) = lax.scan(trip, a, length=6, reverse=s.pick(False, True))
    states = s.pick(states, jnp.concatenate([a[None], states[:]]), jnp.moveaxis(states, 0, 2))
    return (
        last,
        s.pick(jnp.max, jnp.mean)((states - 1) ** 2),
        s.pick((), jnp.sin(others @ s.w).sum((1, 2, 3))),
    )


@uses("totals")
def _total_that_feeds_back(s, a, b):
    """For the lever of passes. It is no primitive."""
    axis, h = s.pick(0, 0, 1, 2, (0, 1)), s.body(a, s.w)
    masked = jnp.where(np.arange(len(h))[:, None, None] < s.pick(0, 2), -np.inf, h)
    return s.pick(
        lambda: jax.nn.standardize(h, axis),
        lambda: h - h.mean(axis, keepdims=True),
        lambda: jax.nn.softmax(masked, 0) * b,
        lambda: jax.nn.log_softmax(h, axis),
        lambda: (jax.nn.logsumexp(masked, 0), h.sum(0)),
        lambda: jax.nn.logsumexp(h, axis, keepdims=True),
        lambda: h / (1 + jnp.abs(h).max(axis, keepdims=True)),
    )()


# Control flow.


@uses("scan")
def _layers(s, a, b):
    def layer(carry, w):
        h, key, untouched = carry
        h = jnp.sin(s.body(h, w))
        return (h, jax.random.split(key)[0], untouched), (h**2).sum() / s.pick(7, w[0, 0])

    stack = s.w * jnp.cos(jnp.arange(s.pick(0, 1, 4, 7), dtype=a.dtype))[:, None, None]
    options = {"reverse": s.pick(False, True), "unroll": s.pick(1, 1, 2)}
    (h, key, b), sums = lax.scan(layer, (a, s.key, b), stack, **options)
    return h * jax.random.bernoulli(key, 0.7, s.pick(h.shape, (1, *h.shape[1:]))) + b, sums


@uses("scan")
def _recurrence(s, a, b):
    def cell(h, row):
        h = jnp.tanh(h @ s.w + row[0]) * jax.random.bernoulli(row[1], 0.9, h.shape)
        return h, (h, row[1])

    keys = jax.random.split(s.key, len(a))
    rows, keys = lax.scan(cell, s.pick(b[0], 0 * lax.stop_gradient(b[0])), (a, keys))[1]
    return rows * jax.random.uniform(keys[0], (), a.dtype)


@uses("cond")
def _branches(s, a, b):
    branches = [lambda a, b: s.body(a, s.w), lambda a, b: a, lambda a, b: b, lambda a, b: 0 * a]
    return lax.cond(s.flag, *s.rng.sample(branches, 2), a, b)


@uses("remat2")
def _checkpoint(s, a, b):
    policy = s.pick(None, jax.checkpoint_policies.dots_saveable)
    return jax.checkpoint(lambda a, b, w: (s.body(a, w), b), policy=policy)(a, b, s.w)


uses("jit")(lambda s, a, b: jax.jit(lambda a, w: s.body(a, w))(a, s.w))


@uses("while")
def _foreign_loop(s, a, b):
    """For `_graph/vmapped.py`. Something may be done to the cotangent of a row or the weight."""
    of_row, of_weight = (s.pick(jnp.sin, jnp.sin, _with_cotangent(_distortion(s))) for _ in "rw")
    trips_vary, axis, result_axis = s.pick(True, True, False), s.pick(0, 0, 1), s.pick(0, 1)

    @jax.jit
    def row(x, y, w):
        w, limit = of_weight(w), 1 + (y > 0).sum() % 3 if trips_vary else 2

        def trip(carry):
            return jnp.tanh(of_row(carry[0]) @ w) + y, carry[1] + 1

        loop = eqxi.while_loop(
            lambda c: c[1] < limit, trip, (x, 0), max_steps=3, kind="checkpointed"
        )
        return loop[0]

    return jax.vmap(row, (axis, axis, None), result_axis)(a, b, s.w)


@uses("while")
def _iterations(s, a, b):
    """It has no reverse derivative, so none passes it."""

    def grow(x, start):
        def goes_on(carry):
            return (carry[1] < 5) & (jnp.abs(carry[0]).sum() < 3 * x.size)

        return lax.while_loop(goes_on, lambda c: (c[0] + jnp.sign(x), c[1] + 1), (start, 0))

    x, start = lax.stop_gradient((a, jnp.sign(b)))
    if s.pick(False, False, True):
        return (
            a
            * lax.while_loop(
                lambda c: c[1] < 2, lambda c: (jnp.sin(c[0] + x), c[1] + 1), (start, 0)
            )[0]
        )
    last, trips = s.pick(jax.vmap, jax.vmap, lambda f: jax.vmap(jax.vmap(f)), lambda f: f)(grow)(
        x, start
    )
    return a * last.astype(a.dtype) / 4, trips


@uses("cond", "platform_index")
def _by_platform(s, a, b):
    square = a[..., None] * b[:, :, None]
    mixing = s.pick(jnp.cos, lambda x: x.cumsum(0))
    return jnp.diagonal(square, axis1=2, axis2=3), lax.platform_dependent(
        a, tpu=jnp.sin, default=mixing
    )


# Custom derivatives. Each is the derivative of nothing, so that it shows if it is lost.


def _distortion(s):
    """Something to do to a cotangent."""
    narrow, axis = _narrow_float(s), s.pick(0, -1)
    return s.pick(
        lambda g: 2 * g,
        lambda g: jnp.clip(g, -0.01, 0.01),
        lambda g: g - g.mean(axis, keepdims=True),
        lambda g: _rounded(g, narrow),
        lambda g: lax.reduce_precision(g, 8, 2),
    )


def _with_cotangent(distort):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (distort(g),))
    return function


@uses("custom_vjp_call")
def _dense(s, a, b):
    of_input, of_weight = _distortion(s), _distortion(s)

    def backward(kept, g):
        return of_input(g @ kept[1].T), of_weight(jnp.einsum("abi,abj->ij", kept[0], g))

    dense = jax.custom_vjp(lambda x, w: x @ w)
    dense.defvjp(lambda x, w: (x @ w, (x, w)), backward)
    return dense(a, s.w)


uses("custom_vjp_call")(lambda s, a, b: a @ _with_cotangent(_distortion(s))(s.w))
uses("custom_vjp_call")(lambda s, a, b: _with_cotangent(_distortion(s))(a))
uses("custom_jvp_call")(lambda s, a, b: jax.nn.relu(a) + jnp.logaddexp(a, b))


@uses("custom_jvp_call")
def _own_tangent(s, a, b):
    narrow, axis, zeros = _narrow_float(s), s.pick(0, -1), s.pick(False, False, True)
    change = s.pick(
        lambda t: 2 * t,
        lambda t: t.cumsum(axis % t.ndim),
        lambda t: _rounded(t, narrow),
    )
    inner = _with_cotangent(_distortion(s)) if s.pick(False, False, True) else jnp.sin

    def rule(xs, ts):
        return function(*xs), change(jax.jvp(inner, xs, ts)[1])

    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvp(rule, symbolic_zeros=zeros)
    return a @ function(s.w) if s.pick(False, True) else function(a)


# Devices.

uses("shard_map", "psum", mesh="unchecked")(lambda s, a, b: lax.psum(a, DEVICES) / 2 - b)
uses("psum_invariant", "pvary", mesh="checked")(lambda s, a, b: lax.psum(a, DEVICES) / 2 - b)


@uses("all_gather", mesh="unchecked")
def gathered(s, a, b):
    if s.pick(False, True):
        return lax.all_gather(a, DEVICES)[1]
    return lax.all_gather(a, DEVICES, axis=a.ndim - 1, tiled=True)[..., 1::2]


uses("ppermute", mesh="checked")(lambda s, a, b: lax.ppermute(a, DEVICES, [(0, 1), (1, 0)]))
uses("all_to_all", mesh="checked")(lambda s, a, b: lax.all_to_all(jnp.stack([a, b]), DEVICES, 0, 0))
uses("reduce_scatter", mesh="unchecked")(
    lambda s, a, b: lax.psum_scatter(jnp.stack([a, b]), DEVICES, tiled=s.pick(False, True)).reshape(
        a.shape
    )
)
uses("sharding_constraint", mesh="auto")(
    lambda s, a, b: lax.with_sharding_constraint(a, s.pick(jax.P(DEVICES), jax.P()))
)
uses("reshard", mesh="explicit")(lambda s, a, b: jax.reshard(a, jax.P()) * jnp.sin(b))
uses("jit", mesh="auto")(
    lambda s, a, b: jax.jit(lambda a, w: s.body(a, w), out_shardings=jax.P(DEVICES))(a, s.w)
)
