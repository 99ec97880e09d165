"""One loss has one meaning: with a mesh or microbatches, it is plain JAX's on the whole batch."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify, pallas
from jax.sharding import AxisType

import jaxckpt
from benchmarks.measure import error, temporaries
from jaxckpt import Loss
from jaxckpt._graph.equations import equations_of
from jaxckpt._loss import as_loss
from tests.hlo import collectives
from tests.models import mostly_slow, normal

slow = pytest.mark.slow
W = normal(8, 8) / 3


def mesh_of(count=4, name="data", kind=AxisType.Explicit):
    return jax.make_mesh((count,), (name,), (kind,), devices=jax.devices()[:count])


WAYS = {
    "both": {"mesh": mesh_of(3), "microbatches": 2},
    "mesh": {"mesh": mesh_of()},
    "microbatches": {"microbatches": 4},
}


def one_step(loss, params, batch, fields, **given):
    """The gradient, the metrics and the model state."""
    step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
    state, metrics = jax.device_get(step(step.init(params, **given), batch))
    return jax.tree.map(np.subtract, params, state.params), metrics, state.model_state


def assert_as_plain(loss, params, batch, fields, plain=None, **given):
    def run(params):
        keys = {"key": jax.random.split(given["key"])[1]} if "key" in given else {}
        result = as_loss((plain or loss)(params, batch, **given | keys))
        return result.value, result

    grads, expected = jax.jit(jax.grad(run, has_aux=True))(params)
    got, metrics, model_state = one_step(loss, params, batch, fields, **given)
    assert error(got, grads) < 1e-4
    for name, value in {"loss": expected.value, **(expected.metrics or {})}.items():
        assert metrics[name].dtype == value.dtype
        np.testing.assert_allclose(metrics[name], value, 1e-4, 1e-6)
    if expected.model_state is not None:
        assert error(model_state, expected.model_state) < 1e-4


def plan_of(loss, params, batch, **fields):
    step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
    return step.plan(step.init(params), batch)


def padded_rows(rows=16):
    scales = np.arange(1, rows + 1, dtype=np.float32)[:, None, None] / 8
    mask = np.arange(6) < np.arange(3, rows + 3)[:, None] % 7
    return {"x": normal(rows, 6, 8) * scales, "mask": mask, "y": np.arange(rows) * 5 % 8}


def masked_mean(w, batch):
    return (((batch["x"] @ w) ** 2).mean(-1) * batch["mask"]).sum() / batch["mask"].sum()


def features(w, batch):
    return jnp.tanh(batch["x"][:, 0] @ w)


def picked(w, batch):
    chosen = jax.nn.log_softmax(features(w, batch))[jnp.arange(len(batch["y"])), batch["y"]]
    return (chosen * batch["mask"][:, 1]).sum() / jnp.maximum(batch["mask"][:, 1].sum(), 1)


def smoothed(w, batch):
    scores = features(w, batch)
    targets = jnp.full_like(scores, 0.01).at[jnp.arange(len(scores)), batch["y"]].set(0.9)
    return (targets * jax.nn.log_softmax(scores)).sum(1).mean()


def two_kinds_of_term(w, batch):
    count = batch["mask"].sum()
    mean = jnp.where(count > 0, masked_mean(w, batch), 0)
    return mean + features(w, batch).sum() / 9 + (w**2).sum() / 7


def groups(w, batch):
    rewards = batch["x"][:, 1, 0].reshape(2, -1)
    advantages = (rewards - rewards.mean(1, keepdims=True)).ravel()
    return (advantages * features(w, batch).sum(1)).mean()


def recurrent(w, batch):
    def cell(carry, x):
        h = jnp.tanh(carry[0] @ w + x)
        return (h, carry[1] + (h**2).mean()), None

    return lax.scan(cell, (jnp.zeros_like(batch["x"][:, 0]), 0.0), batch["x"].swapaxes(0, 1))[0][1]


def with_a_key_handed_on(w, batch):
    """The scan's key is whole, and the same in every part."""

    def layer(carry, _):
        key, own = jax.random.split(carry[1])
        return (jnp.tanh(carry[0] @ w) * jax.random.uniform(own, carry[0].shape), key), None

    (h, key), _ = lax.scan(layer, (features(w, batch), jax.random.key(0)), length=2)
    h, w = lax.optimization_barrier((h, w))
    return (h @ w.T * jax.random.normal(jax.random.split(key)[0], h.shape)).mean()


def bucketed(w, batch):
    h = features(w, batch)
    return (h * jnp.digitize(h, jnp.linspace(-1, 1, 5))).mean()


def row_by_row(w, batch):
    return lax.map(lambda x: jnp.tanh(x @ w).max(), batch["x"]).mean()


def with_metrics(w, batch):
    h = features(w, batch)
    metrics = {"rows": h[:, 0], "largest": h.max(), "count": (h > 0).sum(), "median": jnp.median(h)}
    return (h**2).mean(), metrics


@jax.custom_vjp
def rounded(w):
    return jnp.round(4 * w) / 4


@jax.custom_vjp
def clipped(w):
    return w


rounded.defvjp(lambda w: (rounded(w), abs(w) < 0.5), lambda near, g: (jnp.where(near, g, 0),))
clipped.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-0.01, 0.01),))

SEPARABLE = [masked_mean, picked, smoothed, two_kinds_of_term, groups, recurrent, row_by_row]
SEPARABLE += [
    bucketed,
    with_a_key_handed_on,
    with_metrics,
    lambda w, batch: masked_mean(rounded(w), batch),
]


def contrastive(w, batch):
    scores = features(w, batch) @ batch["x"][:, 1].T
    return -jnp.diag(jax.nn.log_softmax(scores) + jax.nn.log_softmax(scores, 0)).mean()


def preference(w, batch):
    both = jnp.concatenate([batch["x"][:, 0], batch["x"][:, 1]])
    chosen, rejected = jnp.split(jnp.tanh(both @ w).sum(1), 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def normalized_in_a_scan(w, batch):
    layer = jax.checkpoint(lambda x, _: (jnp.tanh(jax.nn.standardize(x @ w, 0)), None))
    return (lax.scan(layer, batch["x"][:, 0], length=3)[0] ** 3).mean()


def normalized_in_a_branch(w, batch):
    h = features(w, batch)
    return (lax.cond(h.max() > 0, lambda: jax.nn.standardize(h, 0), lambda: h) ** 3).mean()


@jax.custom_vjp
def centred(x):
    return x - x.mean(0)


centred.defvjp(lambda x: (centred(x), None), lambda _, g: (g - g.mean(0),))


def through_a_ref(w, batch):
    extra, h = jax.new_ref(0.0), features(w, batch)
    extra[...] += (h**2).mean()
    return h.mean() + extra[...]


TIED = [through_a_ref, contrastive, preference, normalized_in_a_scan, normalized_in_a_branch]
TIED += [
    lambda w, batch: jnp.sqrt(masked_mean(w, batch)),
    lambda w, batch: (centred(features(w, batch)) ** 3).mean(),
    lambda w, batch: masked_mean(clipped(w), batch),
    lambda w, batch: clipped(features(w, batch)).max(),
    lambda w, batch: jnp.sort(features(w, batch), 0)[-3:].sum(),
]
CASES = [(at, way) for at in range(len(SEPARABLE + TIED)) for way in WAYS]


@pytest.mark.parametrize("case", mostly_slow(CASES, every=6), ids=str)
def test_any_loss_has_the_gradient_of_the_whole_batch(case):
    assert_as_plain((SEPARABLE + TIED)[case[0]], W, padded_rows(), WAYS[case[1]])


@pytest.mark.parametrize("at", mostly_slow(range(len(SEPARABLE)), every=4))
def test_independent_rows_run_once_in_one_loop_and_no_device_gets_anothers(at):
    plan = str(plan_of(SEPARABLE[at], W, padded_rows(), mesh=mesh_of(2), microbatches=2))
    assert "2 microbatches; below are the values of one" in plan
    assert "every device gets" not in plan or SEPARABLE[at] is with_metrics


def test_the_plan_says_where_rows_are_tied():
    plan = str(plan_of(contrastive, W, padded_rows(), mesh=mesh_of(2)))
    assert (
        "every device gets all of f32[8,16] (512 B), because of dot_general at test_whole" in plan
    )
    plan = str(plan_of(preference, W, padded_rows(), microbatches=2))
    assert "totals taken first" in plan and "keeps f32[32] (128 B) whole, because of split" in plan


@pytest.mark.parametrize("rows", mostly_slow([11, 1, 2, 3, 7], every=5))
@pytest.mark.parametrize("way", WAYS)
def test_a_last_batch_may_have_any_number_of_rows(rows, way):
    def loss(w, batch):
        h = features(w, batch)
        h = (h - h.mean(0)) * clipped(h) if way == "mesh" else h
        return masked_mean(w, batch) + (h**3).mean(), {"rows": h, "count": batch["mask"].sum()}

    assert_as_plain(loss, W, padded_rows(rows), WAYS[way])


@pytest.mark.parametrize("way", mostly_slow(WAYS, every=3))
@pytest.mark.parametrize("over_rows", [jax.vmap, lambda f: functools.partial(lax.map, f)])
def test_a_rule_makes_no_gradient_from_a_repeated_row(way, over_rows):
    pushed = jax.custom_vjp(lambda x: x)
    pushed.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g) + 0.1,))

    def loss(w, x):
        return over_rows(lambda row: jnp.sin(pushed(row @ w)).sum())(x).mean()

    assert_as_plain(loss, W, normal(7, 8), WAYS[way])


@pytest.mark.parametrize("fields", [{}, pytest.param(WAYS["both"], marks=slow)])
def test_a_rule_may_index_a_constant(fields):
    def loss(w, x):
        scaled = jax.custom_vjp(lambda x, table: x * table[0])
        scaled.defvjp(
            lambda x, t: (x * t[0], t), lambda t, g: (g * t[0 * g.argmax(1)][:, None], None)
        )
        return jnp.tanh(scaled(x @ w, jnp.array([2.0, 3.0]))).mean()

    assert_as_plain(loss, W, normal(12, 8), fields)


@slow
def test_a_budget_that_just_fits_a_full_batch_fits_the_last_one():
    def loss(w, x):
        return (jnp.tanh(jnp.tanh(x @ w) @ w.T) ** 2).mean()

    w, fields = normal(64, 256), {"mesh": mesh_of(), "microbatches": 2}
    budget = plan_of(loss, w, normal(64, 64), budget="min", **fields).peak_bytes
    assert_as_plain(loss, w, normal(61, 64), fields | {"budget": budget})


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.BatchNorm(False)(nn.Dense(8, use_bias=False)(x))
            x = nn.Dropout(0.2, deterministic=False)(jnp.tanh(x))
        return x


@pytest.mark.parametrize("way", mostly_slow(WAYS, every=3))
def test_batch_statistics_and_dropout_are_one_devices(way):
    def loss(params, x, *, key, model_state):
        variables = {"params": params, **model_state}
        y, changed = Network().apply(variables, x, rngs={"dropout": key}, mutable=["batch_stats"])
        return Loss(((y - x) ** 2).mean(), model_state=changed)

    state = Network().init(jax.random.key(0), normal(16, 8))
    params, key = state.pop("params"), jax.random.key(1)
    assert_as_plain(loss, params, normal(16, 8), WAYS[way], key=key, model_state=state)


@slow
def test_so_are_those_of_an_nnx_model():
    def trained(**fields):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        step = jaxckpt.nnx.train_step(lambda m, x: (m(x) ** 3).mean(), optax.sgd(1.0), **fields)
        state = step.init(model)
        for _ in range(2):
            state, _ = step(state, normal(16, 8))
        return jax.device_get(nnx.state(step.model(state), (nnx.Param, nnx.BatchStat)))

    assert error(trained(**WAYS["both"]), trained()) < 1e-4


def test_a_device_draws_only_its_own_random_numbers_and_can_slice_them():
    def loss(w, x, *, key):
        h = x @ w
        return jnp.tanh(h * jax.random.bernoulli(key, 0.5, h.shape)).sum(1).mean()

    w, x, key = normal(4, 512), normal(1024, 4), jax.random.key(0)
    fields = {"mesh": mesh_of(), "budget": "min"}
    assert_as_plain(loss, w, x, fields, key=key)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
    assert temporaries(step.compile(step.init(w, key=key), x)) < 1024 * 512 / 4


def uneven(w, batch):
    labelled = (batch["table"][batch["y"]] * jnp.tanh(batch["x"] @ w).sum(1)).mean()
    return labelled + jnp.cos(batch["more"] @ w).mean() * batch["scale"]


def time_major(w, x):
    return (lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), x[0], x)[0] ** 2).mean()


def generated(w, x, *, key):
    return jnp.tanh(x @ w).mean() - jnp.tanh(jax.random.normal(key, x.shape) @ w @ w).mean()


UNEVEN = {"x": normal(8, 8), "y": np.arange(8)[::-1], "table": normal(8), "more": normal(24, 8)}
BATCHES = {
    "unlike sizes and a table": (uneven, UNEVEN | {"scale": np.float32(2)}, {}),
    "time-major": (time_major, normal(4, 8, 8), {}),
    "noise that meets no row": (generated, normal(8, 8), {"key": jax.random.key(0)}),
}


@pytest.mark.parametrize("name", BATCHES)
def test_the_rows_of_any_batch_are_found(name):
    loss, batch, given = BATCHES[name]
    assert_as_plain(loss, W, batch, {"mesh": mesh_of(2), "microbatches": 2}, **given)

    def work(**fields):
        step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
        return step.plan(step.init(W, **given), batch)._outcome.profile.flops

    assert work(mesh=mesh_of()) == work() / 4 == work(microbatches=4)


@pytest.mark.parametrize("way", mostly_slow(WAYS, every=3))
def test_effects_and_checks_run_once_and_see_all_rows(way):
    seen = []

    def loss(w, x):
        rows = jnp.tanh(x @ w).sum(1)
        jax.debug.callback(seen.append, rows)
        checkify.check(x.min() > -9, "the least is {}", x.min())
        return rows.mean()

    step, x = jaxckpt.train_step(loss, optax.sgd(1.0), **WAYS[way]), normal(11, 8)
    state, _ = jax.block_until_ready(step(step.init(W), x))
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [np.tanh(x @ W).sum(1)], atol=1e-5)
    with pytest.raises(checkify.JaxRuntimeError, match="the least is -10"):
        step(state, x.at[10, 0].set(-10))


@pytest.mark.parametrize("names", [("fsdp", "model"), pytest.param(("x", "y"), marks=slow)])
def test_a_mesh_may_have_any_names_and_the_loss_may_constrain_along_them(names):
    mesh = jax.make_mesh((2, 2), names, (AxisType.Auto,) * 2)

    def loss(w, x, pin=lax.with_sharding_constraint):
        h = pin(jnp.tanh(x @ w), jax.NamedSharding(mesh, jax.P(*names)))
        return (jax.jit(lambda h: pin(h, jax.P(names)))(h) ** 2).mean()

    plain = functools.partial(loss, pin=lambda x, _: x)
    assert_as_plain(loss, W, normal(16, 8), {"mesh": mesh}, plain)
    assert "compiler" not in str(plan_of(loss, W, normal(16, 8), mesh=mesh))


def test_the_axis_is_bound_with_size_one():
    def loss(w, x):
        h = lax.all_gather(x @ w, "data", tiled=True)
        shift = lax.axis_index("data") + lax.axis_size("data")
        return (jnp.tanh(h - lax.pmean(h.mean(0), "data") + shift) ** 2).mean()

    def plain(w, x):
        return (jnp.tanh(x @ w - (x @ w).mean(0) + 1) ** 2).mean()

    assert_as_plain(loss, W, normal(16, 8), WAYS["both"], plain)


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_compiler_partitions_what_cannot_run_in_a_shard_map(kind):
    diffrax = pytest.importorskip("diffrax")

    def loss(w, x):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))
        solve = functools.partial(diffrax.diffeqsolve, term, diffrax.Euler(), 0, 1, 0.25, args=w)
        return (jax.vmap(lambda y: solve(y, max_steps=4).ys[0])(x) ** 2).mean()

    fields = {"mesh": mesh_of(2, kind=kind), "microbatches": 2}
    assert_as_plain(loss, W, normal(8, 8), fields)
    step = jaxckpt.train_step(loss, optax.sgd(0.1), **fields)
    state = step.init(W, batch=normal(8, 8))
    for rows in (8, 8, 5):
        state, metrics = step(state, normal(rows, 8))
    assert np.isfinite(metrics["loss"]) and "by the compiler" in str(step.plan(state, normal(8, 8)))


@slow
def test_so_it_does_for_a_loss_with_explicit_shardings_or_a_shard_map_of_its_own():
    def plain(w, x):
        return (jnp.tanh(x @ w) ** 2).mean()

    def resharded(w, x):
        return plain(w, jax.reshard(x, jax.P("data")))

    def mapped(w, x):
        specs = {"in_specs": (jax.P(None, "model"), jax.P()), "out_specs": jax.P()}
        own = jax.shard_map(
            lambda *xs: lax.pmean(plain(*xs), "model"), axis_names={"model"}, **specs
        )
        return own(w, x)

    assert_as_plain(resharded, W, normal(8, 8), {"mesh": mesh_of(2), "microbatches": 2}, plain)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    for rows in (8, 7):
        assert_as_plain(mapped, W, normal(rows, 8), {"mesh": mesh, "microbatches": 2}, plain)


def in_blocks(kernel):
    def call(x):
        block = pallas.BlockSpec((2, 8), lambda i: (i, 0))
        options = {"in_specs": [block], "out_specs": block, "interpret": True}
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(kernel, like, grid=(len(x) // 2,), **options)(x)

    return call


def doubling(x, out):
    out[...] = 2 * x[...]


def numbering(x, out):
    out[...] = x[...] + pallas.program_id(0)


def on_the_host(fun):
    return lambda x: jax.pure_callback(fun, x, x, vmap_method="expand_dims")


KERNELS = {
    "by its blocks": (in_blocks(doubling), True),
    "it asks where it is": (in_blocks(numbering), False),
    "by a trial": (on_the_host(np.sin), True),
    "it fails its trial": (on_the_host(lambda x: np.cumsum(x, 0)), False),
    "only large numbers tie it": (on_the_host(lambda x: x / max(1, abs(x).max())), False),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_runs_on_a_part_only_if_its_rows_are_shown_to_be_apart(name):
    kernel, is_apart = KERNELS[name]
    function = jax.custom_vjp(kernel)
    function.defvjp(lambda x: (kernel(x), None), lambda _, g: (kernel(g),))

    def loss(w, x):
        return jnp.sin(function(x @ w)).mean()

    fields = {"mesh": mesh_of(2), "microbatches": 2}
    assert_as_plain(loss, W, normal(16, 8), fields)
    plan = str(plan_of(loss, W, normal(16, 8), **fields))
    assert ("it runs code that jaxckpt cannot read" in plan) != is_apart
    assert ("a trial found them independent" in plan) == (name == "by a trial")


def test_cudnns_attention_runs_on_each_devices_rows(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as binding

    monkeypatch.setattr(binding, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(binding, "check_compute_capability", lambda _: True)

    def loss(w, x):
        return binding.dot_product_attention(*[(x * w).astype("bfloat16")] * 3).sum(dtype=float)

    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=mesh_of())
    share = step._plans.programs.training(loss, step.init(1.0), normal(8, 128, 2, 64)).share
    calls = [x for x in equations_of(share.traced.jaxpr) if "attention" in x.primitive.name]
    assert [x.invars[0].aval.shape[0] for x in calls] == [2]


def test_a_plain_mean_exchanges_only_the_gradient_and_its_totals():
    step = jaxckpt.train_step(masked_mean, optax.sgd(1.0), mesh=mesh_of(), microbatches=2)
    found = collectives(step.compile(step.init(W), padded_rows()))
    assert {(x.kind, x.in_loop) for x in found} == {("all-reduce", False)}
    assert sum(x.values for x in found) == W.size + 2


@slow
def test_with_batch_statistics_a_devices_memory_falls_with_their_count():
    def loss(w, x):
        return (lax.scan(lambda x, w: (jax.nn.standardize(x @ w, 0), None), x, w)[0] ** 3).mean()

    def needs(count):
        step = jaxckpt.train_step(
            loss, optax.sgd(1.0), mesh=mesh_of(count), checkpointing="disabled"
        )
        return temporaries(step.compile(step.init(normal(4, 8, 8)), normal(4096, 8)))

    assert needs(4) < 0.27 * needs(1)


@slow
def test_sharded_weights_stay_sharded_in_the_loops_of_tied_rows():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.sqrt((x**2).mean())

    mesh, weights = mesh_of(), [normal(128, 128, seed=seed) / 9 for seed in range(16)]
    sharded = jax.device_put(weights, jax.NamedSharding(mesh, jax.P("data")))
    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=mesh, microbatches=2)
    state, x = step.init(sharded), normal(8, 128)
    assert temporaries(step.compile(state, x)) < 16 * 128 * 128 * 4
    got = jax.tree.map(np.subtract, weights, jax.device_get(step(state, x)[0].params))
    assert error(got, jax.grad(loss)(weights, x)) < 1e-3


@pytest.mark.parametrize("rows", [16, pytest.param(7, marks=slow)])
def test_standard_accumulation_sums_the_same_microbatches_on_any_mesh(rows):
    batch, fields = padded_rows(rows), {"accumulation": "standard", "microbatches": 3}
    pieces = (jax.tree.map(lambda x: x[at], batch) for at in np.array_split(np.arange(rows), 3))  # noqa: B023
    expected = sum(jax.grad(contrastive)(W, piece) for piece in pieces)
    for more in ({}, {"mesh": mesh_of()}):
        assert error(one_step(contrastive, W, batch, fields | more)[0], expected) < 1e-4


def test_verify_compares_a_step_with_the_plain_loss_on_the_whole_batch(monkeypatch):
    def verified():
        step = jaxckpt.train_step(masked_mean, optax.sgd(1.0), **WAYS["both"])
        return step.plan(state := step.init(W), padded_rows()).verify(state, padded_rows())

    assert not (report := verified()).unchecked and report.gradient_error < 1e-4
    keep = "jaxckpt._axes.split.Split.without_repeats"
    monkeypatch.setattr(keep, lambda self, x, *_: x)
    with pytest.raises(jaxckpt.JaxckptError, match="differs"):
        verified()


def test_evaluate_all_weighs_each_batch_and_combines_metrics_by_their_rules():
    def loss(w, batch):
        count = batch["mask"].sum()
        metrics = {"tokens": count, "most": count, "y": batch["y"], "mean": masked_mean(w, batch)}
        return Loss(masked_mean(w, batch), count, metrics)

    rules, rows = {"tokens": "sum", "most": "max", "y": "concatenate"}, padded_rows(11)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=mesh_of(2), combine_metrics=rules)
    ends = [(0, 4), (4, 5), (5, 9), (9, 11)]  # The second has no token, and so a loss of NaN.
    batches = [{name: x[a:b] for name, x in rows.items()} for a, b in ends]
    got = step.evaluate_all(step.init(W), iter(batches))
    np.testing.assert_allclose([got["loss"], got["mean"]], masked_mean(W, rows), 1e-5)
    assert (got["tokens"], got["most"]) == (rows["mask"].sum(), 18) and len(got) == 5
    np.testing.assert_array_equal(got["y"], rows["y"])


def test_a_batch_weighs_as_many_rows_as_its_loss_shows_it_to_have():
    def looked_up(w, batch):
        return jnp.tanh(batch["table"][batch["ids"]] @ w).mean()

    x, table = normal(4, 6, 8), {"table": normal(50, 8)}
    cases = [
        (time_major, lambda at: x[:, at]),
        (looked_up, lambda at: table | {"ids": np.arange(6)[at]}),
    ]
    for loss, rows in cases:
        step = jaxckpt.train_step(loss, optax.sgd(1.0))
        got = step.evaluate_all(step.init(W), map(rows, (slice(4), slice(4, 6))))["loss"]
        np.testing.assert_allclose(got, loss(W, rows(slice(6))), 1e-5)


@pytest.mark.parametrize(
    ("batches", "says"),
    [
        ([], "there is no batch"),
        (normal(4), "use step.evaluate"),
        ([normal(2), normal(3)], "concat"),
    ],
)
def test_evaluate_all_says_what_it_cannot_use(batches, says):
    step = jaxckpt.train_step(lambda w, x: (w * x.sum(), {"x": x}), optax.sgd(1.0))
    with pytest.raises(jaxckpt.JaxckptError, match=says):
        step.evaluate_all(step.init(1.0), batches)


def test_a_fill_value_counts_once_where_devices_repeat_rows():
    def loss(w, batch):
        scores = features(w, batch).at[jnp.array([0, 4, 9, 4, -7]), jnp.array([1, 2, 3, 99, 0])]
        return scores.get(mode="fill", fill_value=1.0).sum() ** 2

    assert_as_plain(loss, W, padded_rows(5), WAYS["mesh"])
