"""Attention is recognized however it is spelt, and runs in tiles with plain JAX's results."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak, temporaries
from benchmarks.workloads import gpt
from jaxckpt._graph.equations import equations_of
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._levers import OffloadedSegment, ScanRuns, Segment, Slices
from jaxckpt._plan import outcome_of
from jaxckpt._rewrites.attention import tiles
from jaxckpt._rewrites.attention.standard import Standard
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.candidates import Candidates
from jaxckpt._search.run_recipe import run_traced
from jaxckpt._variants.attention import FusedAttention, TiledAttention
from tests.forced import plain_training, with_a_host
from tests.fuzz.attention import NEAR_MISSES, Case, at_small_sizes, build, run_case
from tests.kernel_stand_ins import standing_in
from tests.models import assert_same_gradient, gradient, mostly_slow, normal
from tests.test_parallel import make_mesh

LENGTH = 256
MEMORY = jaxckpt.MemoryOptimizationConfig()
X = normal(2, LENGTH, 32)
IDS = np.stack([np.arange(LENGTH) // 100, np.arange(LENGTH) // 200]).astype(np.int32)


def rewritten(fun, *args, kernel=""):
    return FusedAttention(2**20, kernel=kernel).rewrite(trace(fun, args, {}, MEMORY, "test"))


def attending(fun, kernel=""):
    def run(*args):
        program = rewritten(fun, *args, kernel=kernel)
        assert any(eqn.primitive.name == "attention" for eqn in equations_of(program.jaxpr))
        return run_traced(program, (), program.arrays)

    return run


def specs_in(fun, *args, kernel=""):
    eqns = equations_of(rewritten(fun, *args, kernel=kernel).jaxpr)
    return [eqn.params["spec"] for eqn in eqns if eqn.primitive.name == "attention"]


def by_jax(**options):
    def attend(x, ids):
        q, k, v = x.reshape(2, LENGTH, 4, 8), x[..., None, 8:16], x[..., None, :8]
        k, v = (jnp.concatenate([each, -each], 2) for each in (k, v))
        given = {name: make(ids) if callable(make) else make for name, make in options.items()}
        return jax.nn.dot_product_attention(q, k, v, **given)

    return attend


def by_linen(x, ids):
    import flax.linen as nn

    mask = nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(ids, ids, jnp.equal))
    return nn.MultiHeadDotProductAttention(4).init_with_output(jax.random.key(0), x, mask=mask)[0]


def by_nnx(x, ids):
    from flax import nnx

    layer = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    return layer(x, mask=nnx.make_attention_mask(ids < 2, ids < 2))


def by_equinox(x, ids):
    import equinox as eqx

    layer = eqx.nn.MultiheadAttention(4, 32, key=jax.random.key(0))
    return jax.vmap(lambda x: layer(x, x, x, mask=jnp.tril(jnp.ones((LENGTH, LENGTH), bool))))(x)


def by_keras(name):
    layers = []

    def attend(x, ids):
        os.environ["KERAS_BACKEND"] = "jax"
        import keras

        if not layers:
            keras.utils.set_random_seed(0)  # Other weights may put the loss too near to zero.
            with jax.ensure_compile_time_eval():
                sizes = (4, 8) if name == "MultiHeadAttention" else (8, 4, 2)
                layers.append(getattr(keras.layers, name)(*sizes))
                layers[0].build(x.shape, x.shape)
        # Asked for its weights, Keras spells attention itself. Nothing reads them here.
        return layers[0](x, x, use_causal_mask=True, return_attention_scores=True)[0]

    return attend


def by_logsumexp(x, ids):
    scores = 0.1 * x @ x.mT
    return jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True)) @ x


# A function, and its band, segments, and counts of conditions on keys and queries.
SPELLINGS = {
    "causal": (by_jax(is_causal=True), (np.inf, 0, False, 0, 0)),
    "window": (by_jax(local_window_size=(40, 3)), (40, 3, False, 0, 0)),
    "lengths": (
        by_jax(key_value_seq_lengths=lambda ids: 50 + ids.sum(1) // 2),
        (np.inf, np.inf, False, 1, 0),
    ),
    "linen": (by_linen, (np.inf, 0, True, 0, 0)),
    "nnx": (by_nnx, (np.inf, np.inf, False, 1, 1)),
    "equinox": (by_equinox, (np.inf, 0, False, 0, 0)),
    "keras": (by_keras("MultiHeadAttention"), (np.inf, 0, False, 0, 0)),
    "keras, grouped": (by_keras("GroupQueryAttention"), (np.inf, 0, False, 0, 0)),
    "logsumexp": (by_logsumexp, (np.inf, np.inf, False, 0, 0)),
}


@pytest.mark.parametrize("name", mostly_slow(SPELLINGS, every=3))
def test_it_is_recognized_in_each_library_and_no_mask_is_whole(name):
    attend, expected = SPELLINGS[name]

    def loss(x, ids):
        return jnp.sin(attend(x, ids)).sum()

    (spec,) = specs_in(loss, X, IDS)
    found: Standard = spec.standard
    counts = len(found.valid_keys), len(found.valid_queries)
    assert (found.form.behind, found.form.ahead, bool(found.segments), *counts) == expected
    made = (var for eqn in equations_of(rewritten(loss, X, IDS).jaxpr) for var in eqn.outvars)
    assert max(var.aval.size for var in made) < LENGTH**2
    assert_same_gradient(attending(loss), loss, X, IDS)


@pytest.mark.parametrize("seed", mostly_slow(range(40), every=10))
@pytest.mark.compiler_bugs
def test_random_attention_agrees_with_plain_jax(seed):
    run_case(seed)


def test_no_near_miss_is_taken_for_attention():
    def is_recognized(softmax):
        fields = "einsum", "scale", ("causal",), "where", -1e9, softmax, "nothing", "", "float32"
        return bool(specs_in(*build(Case(*fields, 2, 32, 32, 4, ""), seed=0)))

    with at_small_sizes():
        assert list(filter(is_recognized, ["softmax", *NEAR_MISSES])) == ["softmax"]


def masked(mask, fill=-1e9, scale=0.1):
    def loss(x):
        return jnp.sin(jax.nn.softmax(scale * x @ x.mT + jnp.where(mask(), 0, fill)) @ x).sum()

    return loss


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (masked(lambda: jnp.tri(LENGTH, dtype=bool)), 10),
        (masked(lambda: IDS[:1, :, None] == IDS[:1, None]), 2 + 4 + 3 + 3),
        # Row 0 sees no key, and so all of them.
        (masked(lambda: jnp.tri(LENGTH, k=-1, dtype=bool)), 13),
        # Scores as large as this show through the mask.
        (masked(lambda: jnp.tri(LENGTH, dtype=bool), fill=-200, scale=5), 16),
    ],
    ids=["causal", "packed", "an empty row", "a weak mask"],
)
def test_tiles_are_skipped_only_where_they_cannot_count(loss, expected, monkeypatch):
    visits, raw_scores = [], tiles._raw_scores

    def counting(*args):
        jax.debug.callback(lambda: visits.append(1))
        return raw_scores(*args)

    monkeypatch.setattr(tiles, "_raw_scores", counting)
    got = jax.block_until_ready(jax.jit(jax.grad(attending(loss)))(X))
    jax.effects_barrier()
    assert len(visits) == 2 * expected  # Of 4 x 4, in each pass.
    assert error(got, jax.jit(jax.grad(loss))(X)) < 1e-3


@pytest.mark.parametrize("wrap", [jax.checkpoint, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_a_mask_that_layers_share_is_never_whole(wrap):
    length = 2048

    def loss(stack, x, ids):
        mask = (ids[:, None] == ids) & jnp.tri(length, dtype=bool)

        def layer(x, w):
            return x + jax.nn.softmax(jnp.where(mask, x @ w @ x.T, -1e9)) @ x, None

        return (jax.lax.scan(wrap(layer), x, stack)[0] ** 2).mean()

    args = normal(2, 8, 8) / 8, normal(length, 8), np.arange(length) // 300
    assert temporaries(gradient(attending(loss), *args)) < length**2 * 0.75
    assert_same_gradient(attending(loss), loss, *args)


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e30, np.finfo("f").min])
def test_a_factor_may_follow_the_mask(fill):
    """XLA would round the product for the maximum, and not for the exponential."""

    def loss(x, ids):
        mask = jnp.where((ids[:, None] == ids[..., None]) & (ids > 0)[:, None], 0, fill)
        return jnp.sin(jax.nn.softmax((x @ x.mT + mask) / 24**0.5) @ x).sum()

    assert_same_gradient(attending(loss), loss, X, IDS)


@pytest.mark.slow
def test_in_16_bits_an_offset_of_the_keys_costs_little_accuracy():
    def loss(query, dtype=jnp.bfloat16):
        arrays = (x.astype(dtype) for x in (query, key, value))
        return (jax.nn.dot_product_attention(*arrays) * normal(*key.shape, seed=3)).sum()

    shape = 1, LENGTH, 2, 16
    query, key, value = (
        (normal(*shape, seed=n) + 3 * bool(n)).astype("bfloat16") for n in range(3)
    )
    exact = jax.jit(jax.grad(partial(loss, dtype=jnp.float32)))(query)
    ours, plain = (jax.jit(jax.grad(each))(query) for each in (attending(loss), loss))
    assert error(ours, exact) < 3 * error(plain, exact)


@pytest.mark.parametrize("kind", ["sharp", "large padding"])
def test_in_16_bits_tiles_are_as_exact_as_plain_jax(kind):
    is_real, x = np.arange(LENGTH) < 150, X[0]
    query, key = (4 * x, 4 * x) if kind == "sharp" else (X[1], jnp.where(is_real[:, None], x, -999))

    def loss(arrays):
        mask = (is_real | (kind == "sharp"))[None, None, None]
        result = jax.nn.dot_product_attention(*(x[None, :, None] for x in arrays), mask=mask)
        return (result[0, :, 0] * normal(LENGTH, 32, seed=3)).sum()

    arrays = optax.tree.cast([query, key, key], "bfloat16")
    exact = jax.jit(jax.grad(loss))(optax.tree.cast(arrays, "float32"))
    ours, plain = (jax.jit(jax.grad(each))(arrays) for each in (attending(loss), loss))
    assert error(ours, exact) < 3 * error(plain, exact)


ROWS, KEYS = (np.arange(LENGTH, dtype=np.int32).reshape(x) for x in [(-1, 1), -1])
STATIC_MASKS = {
    "causal": lambda: jnp.arange(LENGTH)[:, None] >= KEYS,
    "prefix": lambda: (jnp.arange(LENGTH)[:, None] >= KEYS) | (KEYS < 40),
    "window": lambda: jnp.abs(jnp.arange(LENGTH)[:, None] - KEYS) < 20,
    "chunks": lambda: ROWS // 50 == KEYS // 50,
}


@pytest.mark.parametrize("name", mostly_slow(STATIC_MASKS, every=2))
def test_on_a_gpu_a_static_mask_skips_keys_in_loops_of_known_length(name):
    loss = masked(STATIC_MASKS[name])

    def in_small_tiles(x):
        program = TiledAttention(2**14).rewrite(trace(loss, (x,), {}, MEMORY, "test"))
        return run_traced(program, (), program.arrays)

    with standing_in("gpu"):
        gradient = jax.make_jaxpr(jax.grad(in_small_tiles))(X)
        assert_same_gradient(in_small_tiles, loss, X)
    names = {eqn.primitive.name for eqn in equations_of(gradient)}
    assert "while" not in names and "scan" in names
    (eqn,) = (x for x in equations_of(gradient) if x.primitive.name == "attention")
    assert "skipping" in eqn.params["spec"].described(X, X, X)


def test_a_gpus_tiles_grow_when_slices_leave_fewer_heads():
    def loss(x):
        return jax.nn.dot_product_attention(x, x, x, is_causal=True).sum()

    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, "float32")

    with standing_in("gpu"):
        program = trace(loss, (shape(16, 4096, 16, 64),), {}, MEMORY, "test")
        eqns = equations_of(TiledAttention(2**27).rewrite(program).jaxpr)
    (spec,) = (eqn.params["spec"] for eqn in eqns if eqn.primitive.name == "attention")
    for rows in (16, 1):
        scores = rows * 16 * spec.tiling(*[shape(rows, 16, 4096, 64)] * 3).scores
        assert 2**24 <= scores <= 2**27


def test_short_rows_are_rewritten_only_for_a_kernel():
    def is_rewritten(dtype, short):
        x = jax.ShapeDtypeStruct((2, 128, 2, 64), dtype)
        program = trace(lambda x: jax.nn.dot_product_attention(x, x, x).sum(), (x,), {}, MEMORY, "")
        return FusedAttention(2**20, short=short).rewrite(program).jaxpr is not program.jaxpr

    assert is_rewritten("bfloat16", short=True)
    assert not is_rewritten("bfloat16", short=False) and not is_rewritten("float32", short=True)


def test_strict_promotion_is_no_obstacle():
    def loss(x):
        return (
            jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool)[None], x @ x.mT, -1e9)) @ x
        ).sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert specs_in(loss, X)
        gradient = jax.grad(attending(loss))
        assert jax.eval_shape(lambda x: jax.jvp(gradient, [x], [x])[1], X).shape == X.shape


SMALL = partial(gpt, layers=1, width=16, heads=2, length=1024, vocabulary=16)


def test_a_plan_uses_tiles_reports_them_and_is_saved(tmp_path):
    loss, *args = SMALL(rows=1)
    plain = compile_gradient(loss, *args)
    plan = jaxckpt.plan(loss, *args, budget=peak(plain) // 2)
    assert "attention in tiles of 128 queries and keys, skipping 44%, at workloads.py" in str(plan)
    assert plan.overhead == 0
    plan.save(tmp_path / "plan.json")
    saved = jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json")
    ours = compile_gradient(saved.fn, *args, options=saved.compiler_options)
    assert peak(ours) == plan.peak_bytes < peak(plain) / 8
    assert error(ours(*args), plain(*args)) < 1e-4
    assert jaxckpt.plan(loss, *args, budget=peak(plain)).fn is loss


@pytest.mark.slow
def test_a_fault_in_the_tiles_costs_only_them(monkeypatch):
    monkeypatch.setattr(tiles, "backward", lambda *_: 1 / 0)
    loss, *args = SMALL(rows=1)
    with pytest.warns(PlannerWarning, match="running attention in tiles"):
        plan = jaxckpt.plan(loss, *args, budget="8MiB")
    assert "attention in" not in str(plan)
    assert_same_gradient(plan.fn, loss, *args)


@pytest.mark.slow
@pytest.mark.parametrize("lever", [Segment, OffloadedSegment])
def test_a_checkpoint_around_others_saves_the_result_of_attention(lever):
    loss, *args = SMALL(rows=1)

    def in_nest(*args, saves=True):
        program = rewritten(loss, *args)
        nodes = program.graph.nodes
        (node,) = (each for each in nodes if each.name == "attention_forward")
        inner = (Segment(0, nodes.index(node) + 2, saved=node.outputs),)
        nest = lever(0, len(nodes), inner=inner, kernels=node.outputs * saves)
        return run_traced(program, (nest,), program.arrays)

    def loops(fun):
        eqns = equations_of(jax.make_jaxpr(jax.value_and_grad(fun))(*args))
        return sum(eqn.primitive.name == "while" for eqn in eqns)

    assert (loops(in_nest), loops(partial(in_nest, saves=False))) == (2, 3)
    assert_same_gradient(in_nest, loss, *args)


@pytest.mark.slow
def test_a_plan_verifies_and_stays_right_at_other_shapes_and_without_a_gradient():
    loss, *args = SMALL(rows=1)
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert "attention" in str(plan) and not plan.verify(*args).unchecked
    assert_same_gradient(plan.fn, loss, *SMALL(rows=2)[1:])
    forward = jaxckpt.plan(loss, *args, budget="2MiB", argnums=())
    np.testing.assert_allclose(jax.jit(forward.fn)(*args), loss(*args), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"microbatches": 2}, {"mesh": 2, "clip_norm": 0.1}])
def test_a_step_uses_them(fields):
    loss, params, tokens = SMALL(rows=3 if "microbatches" in fields else 2, scanned=True, layers=2)
    fields = fields | ({"mesh": make_mesh(fields["mesh"])} if "mesh" in fields else {})
    step = jaxckpt.train_step(loss, optax.sgd(1.0), budget="12MiB", **fields)
    state = step.init(params, batch=tokens)
    assert "attention in tiles" in str(step.plan(state, tokens))
    expected = plain_training(loss, optax.sgd(1.0), params, [tokens], fields.get("clip_norm"))[0]
    got = jax.device_get(step(state, tokens)[0].params)
    assert error(*(jax.tree.map(np.subtract, x, params) for x in (got, expected))) < 1e-3


@pytest.mark.slow
def test_it_runs_within_a_checked_shard_map():
    attend, mesh = SPELLINGS["window"][0], make_mesh(2)

    def loss(x, ids):
        fun = jax.shard_map(
            lambda x: attend(x[0], ids)[None],
            mesh=mesh,
            in_specs=jax.P("data"),
            out_specs=jax.P("data"),
        )
        return jnp.sin(fun(x)).sum()

    args = normal(2, *X.shape), IDS
    with jax.set_mesh(mesh):
        assert specs_in(loss, *args)
        assert_same_gradient(attending(loss), loss, *args)


@pytest.mark.slow
def test_no_candidate_offloads_attention_that_it_makes_in_slices():
    """The compilers of accelerators refuse such a program, and the CPU's does not."""

    def loss(ws, x):
        def layer(x, w):
            q, k, v = ((x @ each).reshape(1, 2048, 8, 32) for each in w)
            return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), None

        return jax.lax.scan(layer, x, ws)[0].var()

    shapes = (jax.ShapeDtypeStruct(x, "float32") for x in [(8, 3, 256, 256), (1, 2048, 256)])
    with with_a_host():
        outcome = outcome_of(jaxckpt.plan(loss, *shapes, budget="100GiB"))
        found = Candidates(outcome.problem, outcome.plain_flops, lambda: None)
        recipes = [each.choice.recipe for each in found.with_fallback_levers()]
    (tiled,) = outcome.problem.offers(TiledAttention)
    nodes = outcome.problem.program_for((tiled,)).profile.graph.nodes
    (body,) = (body for node in nodes for body in node.bodies)
    scans = (scan for recipe in recipes for scan in recipe if isinstance(scan, ScanRuns))
    levers = {lever for scan in scans for run in scan.runs for lever in run.body}
    nests = [x for x in levers if isinstance(x, OffloadedSegment) and x.kernels]
    loops = [(x, inner) for x in nests for inner in x.inner if isinstance(inner, Slices)]
    assert nests and not any(body.makers[x.kernels[0]] in loop.span for x, loop in loops)
