"""Random attention, and near misses of it, at lengths of a few dozen.

Each is rewritten, run by a random recipe, and compared with plain JAX. Some get a GPU's tiles, and
some a fused kernel whose innermost call is a stand-in. Hidden places may hold large values, and
attention may be sharp. In 16 bits, the measure is plain JAX's own distance from float32.
"""

import contextlib
import functools
import math
import random
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.measure import error
from jaxckpt import MemoryOptimizationConfig
from jaxckpt._graph.equations import equations_of
from jaxckpt._rewrites.attention import matching, method, work
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from jaxckpt._variants.attention import FusedAttention
from tests.fuzz.recipes import random_recipe
from tests.kernel_stand_ins import standing_in


@contextlib.contextmanager
def at_small_sizes():
    lengths = dict.fromkeys(["_LEAST_QUERIES", "_LEAST_KEYS", "_ENOUGH_KEYS"], 16)
    with (
        mock.patch.multiple(matching, **lengths),
        mock.patch.object(method, "_SCORES_PER_LAUNCH_BYTE", 0),
        mock.patch.object(work, "_SMALLEST_SIDE", 4),
        mock.patch("jaxckpt._rewrites.kernels.mosaic._BLOCK", 2),
        mock.patch("jaxckpt._rewrites.kernels.cudnn._TOKENS_PER_DOCUMENT", 8),
    ):
        yield


def _same(ids, i, j):
    return ids[:, None, : i.size, None] == ids[:, None, None, : j.size]


# From positions `i` and `j`, a window `w`, and the data `d`, to what is visible.
MASKS = {
    "tril": lambda i, j, w, d: jnp.tril(jnp.ones((i.size, j.size), bool), w - 3),
    "not triu": lambda i, j, w, d: ~jnp.triu(jnp.ones((i.size, j.size), bool), 1),
    "cropped": lambda i, j, w, d: jnp.tril(jnp.ones((64, 64)))[w : w + i.size, : j.size] > 0,
    "tiled": lambda i, j, w, d: jnp.tile(i + 1 >= j, (4, 1, 1)),
    "causal": lambda i, j, w, d: i >= j,
    "strict": lambda i, j, w, d: j < i,
    "window": lambda i, j, w, d: (i - j < w) & (j <= i),
    "outside": lambda i, j, w, d: ~((i - j > w) | (j > i + 1)),
    "near": lambda i, j, w, d: jnp.abs(i - j) <= w,
    "far": lambda i, j, w, d: jnp.abs(i - j) > w,
    "chunks": lambda i, j, w, d: i // w == j // w,
    "every other": lambda i, j, w, d: 2 * j <= i,
    "prefix": lambda i, j, w, d: (i >= j) | (j < w),
    "NumPy": lambda i, j, w, d: np.tri(i.size, j.size, dtype=bool),
    "segments": lambda i, j, w, d: (
        d["ids"][:, None, : i.size, None] == d["ids"][:, None, None, : j.size]
    ),
    "counted": lambda i, j, w, d: _same((d["scattered"] == 0).cumsum(1), i, j),
    "scattered": lambda i, j, w, d: _same(d["scattered"], i, j),
    "other ids": lambda i, j, w, d: (
        d["ids"][:, None, : i.size, None] == d["scattered"][:, None, None, : j.size]
    ),
    "holes": lambda i, j, w, d: d["scattered"][:, None, None, : j.size] > 0,
    "keys": lambda i, j, w, d: d["ids"][:, None, None, : j.size] < 2,
    "first keys": lambda i, j, w, d: d["ids"][:, None, None, : j.size] > 0,
    "queries": lambda i, j, w, d: d["ids"][:, None, : i.size, None] < 3,
    "given": lambda i, j, w, d: d["noise"] > -1,
    "by head": lambda i, j, w, d: i - j < w * (1 + jnp.arange(4)[:, None, None]),
}


ORDINARY = ["causal"] * 2 + ["window", "near", "segments", "counted", "scattered", "other ids"]
ORDINARY += ["holes", "keys", "first keys", "queries"]


def _shifted(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


def _by_reciprocal(x):
    terms = _shifted(x)
    return terms * (1 / terms.sum(-1))[..., None]


def _by_hand(x, total=lambda terms: terms.sum(-1, keepdims=True)):
    terms = _shifted(x)
    return terms / total(terms)


@jax.custom_jvp
def _straight_through(x):
    return jax.nn.softmax(x)


_straight_through.defjvp(lambda xs, ts: (jax.nn.softmax(xs[0]), ts[0]))

SOFTMAXES = {
    "softmax": jax.nn.softmax,
    "wide": lambda x: jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype),
    "by hand": _by_hand,
    "reciprocal": _by_reciprocal,
    "shifted twice": lambda x: jax.nn.softmax(x - lax.stop_gradient(x.max(-1, keepdims=True))),
    "log": lambda x: jnp.exp(jax.nn.log_softmax(x)),
    "transposed": lambda x: jax.nn.softmax(x.swapaxes(0, -1), 0).swapaxes(0, -1),
    "mapped": jax.vmap(jax.nn.softmax, 1, 1),
    "flat": lambda x: jax.nn.softmax(x.reshape(-1, x.shape[-1])).reshape(x.shape),
}
# None of these may be taken for attention.
NEAR_MISSES = {
    "over queries": lambda x: jax.nn.softmax(x, -2),
    "over both": lambda x: jax.nn.softmax(x, (-2, -1)),
    "over heads too": lambda x: jax.nn.softmax(x, (1, -1)),
    "over halves": lambda x: jax.nn.softmax(x.reshape(*x.shape[:-1], 2, -1)).reshape(x.shape),
    "plus one": lambda x: _by_hand(x, lambda terms: 1 + terms.sum(-1, keepdims=True)),
    "by the mean": lambda x: _by_hand(x, lambda terms: terms.mean(-1, keepdims=True)),
    "by columns": lambda x: _by_hand(x, lambda terms: 1 + terms.sum(-2, keepdims=True)),
    "fixed total": lambda x: _by_hand(x, lambda t: lax.stop_gradient(t.sum(-1, keepdims=True))),
    "other total": lambda x: _by_hand(x, lambda _: _shifted(x / 2).sum(-1, keepdims=True)),
    "other shift": lambda x: (
        _shifted(x) / jnp.exp(x - x.max(-1, keepdims=True) - 1).sum(-1, keepdims=True)
    ),
    "some terms": lambda x: _by_hand(
        x, lambda t: jnp.where(jnp.arange(x.shape[-1]) != 1, t, 0).sum(-1, keepdims=True)
    ),
    "no total": _shifted,
    "sigmoid": jax.nn.sigmoid,
    "sine": lambda x: jax.nn.softmax(jnp.sin(jnp.maximum(x, -9))),
    "fixed scores": lambda x: jax.nn.softmax(lax.stop_gradient(x)),
    "own rule": _straight_through,
    "squared": lambda x: jax.nn.softmax(x) ** 2,
    "smoothed": lambda x: jax.nn.softmax(x) + 0.01,
    "reversed": lambda x: jax.nn.softmax(x)[..., ::-1],
    "dropout": lambda x: jax.nn.softmax(x) * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape),
    "read again": jax.nn.softmax,
}


def _grouped(q, k):
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(*q.shape[:2], 2, 2, -1), k)
    return scores.reshape(len(q), 4, *scores.shape[-2:])


def _merged(x):
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


def _twice(x):
    return x.repeat(2, 2)


# Two products each. Queries have four heads, and keys and values two.
LAYOUTS = {
    "einsum": (
        lambda q, k: jnp.einsum("bthd,bshd->bhts", q, _twice(k)),
        lambda w, v: jnp.einsum("bhts,bshd->bthd", w, _twice(v)),
    ),
    "keys first": (
        lambda q, k: (_twice(k).swapaxes(1, 2) @ q.transpose(0, 2, 3, 1)).mT,
        lambda w, v: (_twice(v).transpose(0, 2, 3, 1) @ w.mT).transpose(0, 3, 1, 2),
    ),
    "grouped": (
        _grouped,
        lambda w, v: jnp.einsum("bkgts,bskd->btkgd", w.reshape(-1, 2, 2, *w.shape[2:]), v),
    ),
    "one key head": (
        lambda q, k: jnp.einsum("bthd,bsd->bhts", q, k[:, :, 0]),
        lambda w, v: jnp.einsum("bhts,bsgd->bthgd", w, v),
    ),
    "merged": (
        lambda q, k: (_merged(q) @ _merged(_twice(k)).mT).reshape(-1, 4, q.shape[1], k.shape[1]),
        lambda w, v: w.reshape(-1, *w.shape[2:]) @ _merged(_twice(v)),
    ),
    "shared values": (_grouped, lambda w, v: w @ v[0, :, 0]),
}
SCALINGS = {
    "none": lambda x, p: x,
    "scale": lambda x, p: x / math.sqrt(3),
    "negative": lambda x, p: -0.5 * x,
    "cap": lambda x, p: 2 * jnp.tanh(x * 0.7 / 2),
    "temperature": lambda x, p: x * jnp.exp(p["heads"]),
    "bias": lambda x, p: x + p["bias"],
    "slopes": lambda x, p: x - jnp.abs(p["heads"]) * jnp.arange(x.shape[-1], dtype=x.dtype) / 8,
    "large": lambda x, p: x * 30,
    "sharp": lambda x, p: x * 4,
}
AROUND = {
    "nothing": lambda f, x: f(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: lax.scan(lambda x, _: (x + 0.1, f(x)), x, length=2)[1],
    "both": lambda f, x: lax.map(jax.checkpoint(f), jnp.stack([x, -x])),
    "cond": lambda f, x: lax.cond(x.sum() < 1e3, f, lambda x: -f(x), x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, -x])),
}


def _along(params):
    return jax.tree.map(jnp.cos, params)


def _norm(tree):
    return sum(jnp.sum(x.astype(jnp.float32) ** 2) for x in jax.tree.leaves(tree))


TRANSFORMATIONS = {
    "gradient": lambda f, p: jax.value_and_grad(f)(p),
    "jvp": lambda f, p: jax.jvp(f, (p,), (_along(p),)),
    "forward over reverse": lambda f, p: jax.jvp(jax.grad(f), (p,), (_along(p),)),
    "reverse over reverse": lambda f, p: jax.grad(lambda p: _norm(jax.grad(f)(p)))(p),
    "reverse over forward": lambda f, p: jax.grad(lambda x: jax.jvp(f, (x,), (_along(p),))[1])(p),
    "vmap": lambda f, p: jax.vmap(jax.grad(f))(jax.tree.map(lambda x: jnp.stack([x, x / 2]), p)),
}


class Case(NamedTuple):
    layout: str
    scaling: str
    masks: tuple
    masking: str
    fill: float
    softmax: str
    around: str
    transformation: str
    dtype: str
    rows: int
    queries: int
    keys: int
    window: int
    way: str  # A kernel's name, "gpu" for a GPU's tiles, or nothing.
    hidden: float = 0  # What the keys and values hold that no query sees, unless it is 0.


def draw(rng):
    def mostly_first(options):
        return rng.choice([next(iter(options)), rng.choice(list(options))])

    is_near_miss, keys = rng.random() < 0.25, rng.choice([32, 36, 38])
    dtype = "float32" if is_near_miss else rng.choice(["float32"] * 2 + ["bfloat16"])
    way = rng.choice(["", "gpu", "mosaic", "mosaic", "cudnn"])
    masks = ORDINARY if way in ("mosaic", "cudnn") and rng.random() < 0.8 else list(MASKS)
    return Case(
        layout=rng.choice(list(LAYOUTS)),
        scaling=rng.choice([rng.choice(list(SCALINGS)), "scale", "cap", "sharp"]),
        masks=tuple(rng.sample(masks, rng.choice([0, 1, 1, 2, 2, 3]))),
        masking="where"
        if is_near_miss
        else rng.choice(["where", "add", "zeroed", "gated", "argument"]),
        fill=rng.choice([-1e9, -1e9, -1e30, -1e30, -math.inf, -1e4, -5.0]),
        softmax=rng.choice(list(NEAR_MISSES if is_near_miss else SOFTMAXES)),
        around=mostly_first(AROUND),
        transformation=mostly_first(TRANSFORMATIONS) if dtype == "float32" else "gradient",
        dtype=dtype,
        rows=rng.choice([1, 3]),
        queries=rng.choice([keys, keys, 17, 24]),
        keys=keys,
        window=rng.randint(2, 12),
        way=way,
        hidden=rng.choice([0, -99]),
    )


def build(case, seed):
    """A loss, its parameters and its data."""
    rng, (first, second) = np.random.default_rng(seed), LAYOUTS[case.layout]

    def visible(data):
        i, j = jnp.arange(case.queries)[:, None], jnp.arange(case.keys)
        masks = [MASKS[name](i, j, case.window, data) for name in case.masks]
        return functools.reduce(jnp.logical_and, masks, True)

    def loss(params, data):
        mask = visible(data)

        def attend(query):
            scores = SCALINGS[case.scaling](first(query, params["key"]), params)
            if case.masking == "add":
                scores += jnp.where(mask, 0, case.fill).astype(scores.dtype)
            elif case.masking != "argument":
                scores = jnp.where(mask, scores, case.fill)
            if case.masking == "argument":
                weights = jax.nn.softmax(scores, where=mask)
            else:
                weights = (SOFTMAXES | NEAR_MISSES)[case.softmax](scores)
            weights = jnp.where(mask, weights, 0) if case.masking == "zeroed" else weights
            weights = weights * params["heads"] if case.masking == "gated" else weights
            result = second(weights, params["value"])
            return result + weights.max() if case.softmax == "read again" else result

        result = AROUND[case.around](attend, params["query"]).astype(jnp.float32)
        # Squares, since terms that cancel would leave no scale for the loss's own error.
        return (jnp.sin(result + jnp.arange(result.size).reshape(result.shape)) ** 2).sum()

    shapes = {
        "query": (case.rows, case.queries, 4, 3),
        "key": (case.rows, case.keys, 2, 3),
        "value": (case.rows, case.keys, 2, 5),
        "heads": (4, 1, 1),
        "bias": (4, case.queries, case.keys),
    }
    params = {name: jnp.asarray(rng.normal(size=x), case.dtype) for name, x in shapes.items()}
    ids = rng.integers(0, 4, (case.rows, case.keys), np.int32)
    data = {"ids": np.sort(ids), "scattered": ids}
    data["noise"] = rng.normal(size=shapes["bias"][1:]).astype("f")
    mask = np.broadcast_to(visible(data), (case.rows, 4, case.queries, case.keys))
    # A row with no key, or a weak mask, would read them. So would every row, if values are shared.
    if case.hidden and case.fill <= -1e9 and mask.any(-1).all() and case.layout != "shared values":
        has_visible_effect = mask.any((1, 2))[:, :, None, None]
        params |= {
            x: jnp.where(has_visible_effect, params[x], case.hidden) for x in ("key", "value")
        }
    return loss, params, data


def run_case(seed):
    """Returns the case, and the `Spec` of its attention or None."""
    rng = random.Random(seed)
    case = draw(rng)
    loss, params, data = build(case, seed)
    scores = rng.choice([2**9, 2**11, 2**20]) if case.way else 2**20

    def traced(params):
        program = trace(loss, (params, data), {}, MemoryOptimizationConfig(), "test")
        return FusedAttention(scores, kernel=case.way * (case.way != "gpu")).rewrite(program)

    def transformed(fun, params):
        return jax.jit(functools.partial(TRANSFORMATIONS[case.transformation], fun))(params)

    def ours(params):
        program = traced(params)
        return run_traced(program, recipe, program.arrays)

    with at_small_sizes(), standing_in(case.way):
        program = traced(params)
        specs = [eqn.params["spec"] for eqn in equations_of(program.jaxpr) if "spec" in eqn.params]
        assert bool(specs) == (case.softmax in SOFTMAXES), f"It is misjudged: {case}"
        if not specs:
            return case, None
        lever = rng.choice(["checkpoint", "slices", "early", "nested", "scan", "call"])
        recipe = random_recipe(rng, program.graph, "attention", lever)
        got = transformed(ours, params)
    plain = functools.partial(loss, data=data)
    expected, tolerance = transformed(plain, params), 2e-4
    if not all(np.isfinite(x.astype("f")).all() for x in jax.tree.leaves(expected)):
        assert not all(np.isfinite(x.astype("f")).all() for x in jax.tree.leaves(got)) or (
            np.isfinite(plain(params))
        ), f"It hides a NaN: {case}"
        return case, specs[0]
    if case.dtype == "bfloat16":
        narrow, expected = expected, transformed(plain, optax.tree.cast(params, "float32"))
        # A kernel takes its gradient from its rounded result. Its adapter is checked in float32.
        times = 30 if specs[0].kernel else 3
        tolerance = times * max(error(narrow, expected), float(jnp.finfo(case.dtype).eps))
    elif case.scaling in ("large", "sharp") or case.masking == "add":
        # Scores that are large, or beside a fill that is added, are rounded coarsely.
        nudged = jax.tree.map(lambda x: x * (1 + float(jnp.finfo(case.dtype).eps)), params)
        tolerance += 8 * error(transformed(plain, nudged), expected)
    assert (found := error(got, expected)) <= tolerance, f"Off by {found}: {case}, {recipe}"
    return case, specs[0]
