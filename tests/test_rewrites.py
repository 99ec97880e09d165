"""Rewrites of the graph that let a wide value be sliced. Each keeps results and gradients."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from benchmarks.measure import error, temporaries
from jaxckpt._levers.passes import Passes
from jaxckpt._levers.scan import ScanRuns
from jaxckpt._plan import outcome_of
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.lever import all_levers, uses
from jaxckpt._search.run_recipe import run_recipe
from jaxckpt._variants.remade import Remaking
from tests.fuzz.recipes import watching
from tests.models import EVERYTHING, assert_same_gradient, check_plan, gradient, normal, recipe_of

entropy, slow = optax.softmax_cross_entropy_with_integer_labels, pytest.mark.slow
COPIES_THE_TABLE = pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="The compiled program holds a second table, which is as large as these logits.",
    raises=jaxckpt.BudgetError,
)
HEAD, LABELS = (normal(2, 64, 4), normal(512, 4, seed=1)), jnp.arange(128).reshape(2, 64)
SPELLINGS = {
    "accuracy": lambda z, y: (
        entropy(z[:, :-1], y[:, 1:]).mean() + (z.argmax(-1)[:, :-1] == y[:, 1:]).mean()
    ),
    "flattened": lambda z, y: (
        entropy(z[:, :-1].reshape(-1, 512), y[:, 1:].ravel()).mean() + (z.argmax(-1) == y).mean()
    ),
    "z-loss": lambda z, y: (
        entropy(z[:, :-1], y[:, 1:]).mean() + (jax.nn.logsumexp(z, -1) ** 2).mean()
    ),
    "late shift": lambda z, y: (
        -jnp.take_along_axis(jax.nn.log_softmax(z)[:, :-1], y[:, 1:, None], -1).mean()
    ),
    "padded vocabulary": lambda z, y: entropy(z[:, :-1, :-23], y[:, 1:]).mean(),
    "rolled": lambda z, y: entropy(jnp.roll(z, 1, 1), y).mean(),
    "padded": lambda z, y: entropy(jnp.pad(z[:, :-1], ((0, 0), (1, 0), (0, 0))), y).mean(),
    "preferences": lambda z, y: jax.nn.softplus(
        entropy(z[:1], y[:1]) - entropy(z[1:], y[1:])
    ).mean(),
}


@pytest.mark.parametrize(
    "name", [name if name == "flattened" else pytest.param(name, marks=slow) for name in SPELLINGS]
)
def test_logits_are_sliced_however_the_loss_is_spelt(name):
    most = 0.15 if name == "preferences" and jax.__version_info__ < (0, 11) else 0.1
    assert check_plan(lambda p, y: SPELLINGS[name](jnp.tanh(p[0]) @ p[1].T, y), HEAD, LABELS) < most


def test_a_row_that_is_cropped_away_may_be_infinite():
    def loss(w, h):
        z = h @ w
        return jax.nn.logsumexp(z[:-1], -1).mean() + z.argmax(-1).mean()

    args = normal(4, 256), normal(16, 4).at[-1, 0].set(1e38)
    graph = trace(loss, args, {}, EVERYTHING, "test").graph
    assert [node.name for node in graph.nodes].count("dot_general") == 2
    assert_same_gradient(lambda *xs: run_recipe(graph, (), xs)[0], loss, *args)


@pytest.mark.parametrize("normalize", [jax.nn.softmax, lambda x: jax.nn.logsumexp(x, 0)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_softmax_under_vmap_keeps_its_axes(normalize, axis):
    def loss(z):
        both = (jax.vmap(normalize, axis, -1)(x) for x in (z, z.transpose(2, 0, 1)))
        return sum(jnp.sum(x * normal(*x.shape)) for x in both)

    z = normal(6, 6, 6)
    graph = trace(loss, (z,), {}, EVERYTHING, "test").graph
    assert_same_gradient(lambda z: run_recipe(graph, (), [z])[0], loss, z)


def test_a_tied_embedding_is_not_copied():
    def loss(h, batch):
        return entropy(jnp.tanh(h) @ batch[0].T, batch[1]).mean()

    table = normal(2048, 64)
    plan = jaxckpt.plan(loss, normal(128, 64), (table, LABELS.ravel()), budget="min")
    assert plan.peak_bytes < 2 * table.nbytes


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_transposed_weight_gives_the_same_product(order):
    def loss(w, x):
        w = w.transpose(order)
        products = (jnp.einsum(each, w, x) for each in ("abc,cd->abd", "abc,ac->ab", "abc,ba->c"))
        return sum(jnp.sum(y * normal(*y.shape)) for y in (*products, x @ w))

    args = normal(3, 3, 3), normal(3, 3, seed=1)
    graph = trace(loss, args, {}, EVERYTHING, "test").graph
    assert_same_gradient(lambda *xs: run_recipe(graph, (), xs)[0], loss, *args)


@pytest.mark.parametrize(
    ("layout", "multiplier", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), 1, ((2, 2), "SAME", None, None)),
        (("NCHW", "OIHW", "CHNW"), 2, ((1, 3), ((2, -1), (0, 3)), (2, 1), (1, 2))),
    ],
)
def test_a_depthwise_kernels_gradient_is_not_taken_for_all_pairs(layout, multiplier, options):
    def loss(params):
        return jnp.sin(jax.lax.conv_general_dilated(*params, *options, layout, 128)).sum()

    sizes = {"N": 2, "H": 5, "W": 4, "C": 128}, {"H": 3, "W": 2, "I": 1, "O": 128 * multiplier}
    params = [normal(*map(size.get, dims)) for size, dims in zip(sizes, layout, strict=False)]
    graph = trace(loss, (params,), {}, EVERYTHING, "test").graph

    def rewritten(params):
        return run_recipe(graph, (), params)[0]

    assert_same_gradient(rewritten, loss, params)
    assert temporaries(gradient(rewritten, params)) < 128 * params[1].nbytes / 2


def network(weights, x):
    for w in weights[:-1]:
        x = jnp.tanh(x @ w)
    return x @ weights[-1]


def test_a_teacher_may_be_called_first():
    def loss(student, batch):
        target = jax.nn.softmax(network(batch["teacher"], batch["x"]))
        hidden = jnp.roll(network(student[:-1], batch["x"]), 1, 0)  # No rows pass the student.
        return -(target * jax.nn.log_softmax(hidden @ student[-1])).sum(-1).mean()

    student = [*(normal(4, 4, seed=seed) for seed in range(3)), normal(4, 512)]
    batch = {"teacher": [w / 2 for w in student], "x": normal(128, 4)}
    assert check_plan(loss, student, batch) < 0.1


def contrastive(w, batch):
    scores, labels = (batch[0] @ w) @ batch[1].T, jnp.arange(len(batch[0]))
    return (entropy(scores, labels) + entropy(scores.T, labels)).mean()


def batch_norm(w, x):
    return (jax.nn.relu(jax.nn.standardize(jax.nn.softmax(x @ w), 0)) ** 2).mean()


def forces(w, edges):
    def energy(positions):
        h = positions
        for _ in range(2):
            messages = jnp.tanh((h[edges[0]] - positions[edges[1]]) @ w) @ w.T
            h = h + jax.ops.segment_sum(messages, edges[1], len(h)) / 64
        return (h**2).sum()

    return (jax.grad(energy)(normal(16, 3)) ** 2).mean()


@pytest.mark.parametrize(
    ("loss", "args"),
    [
        (contrastive, (normal(4, 4), (normal(512, 4), normal(512, 4, seed=1)))),
        pytest.param(batch_norm, (normal(4, 256), normal(1024, 4)), marks=slow),
        pytest.param(
            forces, (normal(3, 64), jnp.arange(4096).reshape(2, -1) ** 2 % 13), marks=slow
        ),
        pytest.param(
            lambda h, b: entropy(h @ b[0].T, b[1]).mean(),
            (normal(2, 2), (normal(2**16, 2), jnp.array([7, 60000]))),
            marks=[slow, COPIES_THE_TABLE],
        ),
    ],
    ids=["contrastive", "batch statistics", "forces", "vocabulary"],
)
def test_a_total_that_feeds_back_is_taken_in_a_pass_of_its_own(loss, args, tmp_path):
    least = jaxckpt.plan(loss, *args, budget=jaxckpt.plan(loss, *args).peak_bytes // 2)
    assert uses(recipe_of(least), Passes) and "passes" in str(least)
    least.save(tmp_path / "plan.json")
    assert_same_gradient(jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json").fn, loss, *args)


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-1, 1),))


def test_a_rule_before_or_between_passes_gets_its_whole_cotangent():
    def loss(w, x):
        h = x @ clipping(w)
        h -= clipping(2 * clipping(h.mean(0)))
        return jnp.sin(h / clipping((h**2).mean(0) + 1)).sum()

    args = normal(4, 64), normal(8, 4, seed=1)
    graph = trace(loss, args, {}, EVERYTHING, "test").graph
    recipe = (Passes(0, len(graph.nodes), (1, 0), 8, 2),)
    with watching() as (fired, _):
        assert_same_gradient(lambda *xs: run_recipe(graph, recipe, xs)[0], loss, *args)
    assert "passes" in fired


@pytest.mark.parametrize("rule", [lambda total: total, clipping], ids=["no rule", "a rule"])
def test_a_saturated_softmax_in_passes_hides_no_small_gradient(rule):
    """In each column one row wins outright, so the softmax's two terms cancel exactly."""

    def loss(w, x):
        logits = 2.0**30 * (h := x @ w)
        terms = jnp.exp(logits - jax.lax.stop_gradient(logits.max(0)))
        return (jnp.sin(terms / rule(terms.sum(0))) + h).sum()

    args = normal(4, 1024), normal(8, 4, seed=1)
    graph = trace(loss, args, {}, EVERYTHING, "test").graph
    recipe = (Passes(0, len(graph.nodes), (0, 0), 8, 2),)
    with watching() as (fired, _):
        assert_same_gradient(lambda *xs: run_recipe(graph, recipe, xs)[0], loss, *args)
    assert "passes" in fired


def test_a_sum_of_exponentials_across_the_sliced_axis_is_no_running_total():
    def loss(x, w):
        scores = x @ w
        shift = jnp.sin(scores.sum()) * x[:, :1]
        return jnp.exp(scores - jnp.cumsum(shift, 0)).sum(1).var()

    args = normal(8, 4), normal(4, 256) / 4
    graph = trace(loss, args, {}, EVERYTHING, "test").graph
    recipe = (Passes(0, len(graph.nodes), (0, 0), 8, 1),)
    with watching() as (fired, _):
        assert_same_gradient(lambda *xs: run_recipe(graph, recipe, xs)[0], loss, *args)
    assert "passes" in fired


def simulation(speed, start, steps=400):
    def advance(u, _):
        return (u := u + 0.1 * speed * jnp.sin(jnp.roll(u, 1) - u)), u

    return (
        jnp.concatenate([start[None], jax.lax.scan(advance, start, length=steps)[1]]) ** 2
    ).mean()


def test_what_reads_a_stack_moves_into_its_scan():
    args = normal(2048), normal(2048, seed=1)
    assert check_plan(simulation, *args) * jaxckpt.plan(simulation, *args).peak_bytes < 400 * 2048


@slow
def test_a_long_scan_nests_deeply_and_in_stairs():
    args, loss = (normal(4096), normal(4096, seed=1)), functools.partial(simulation, steps=1000)
    plan = jaxckpt.plan(loss, *args, budget="min")
    scans = (
        x for each in outcome_of(plan).usual_candidates() for x in all_levers(each.choice.recipe)
    )
    runs = [lever.runs for lever in scans if isinstance(lever, ScanRuns)]
    assert all(sum(run.trips for run in each) == 1000 for each in runs)
    assert max(len(run.shape) for each in runs for run in each) > 3 and max(map(len, runs)) > 2
    assert plan.peak_bytes < 45 * args[1].nbytes
    assert_same_gradient(plan.fn, loss, *args, tolerance=1e-2)


def sinkhorn(w, points):
    cost = (((points[0] @ w)[:, None] - points[1]) ** 2).sum(-1)

    def iteration(g, _):
        f = -jax.nn.logsumexp(g - cost, 1)
        return -jax.nn.logsumexp(f[:, None] - cost, 0), None

    return jax.lax.scan(iteration, jnp.zeros(len(cost)), length=3)[0].mean()


@slow
def test_a_matrix_that_each_trip_reads_is_made_in_each(tmp_path):
    args = normal(2, 2), (normal(512, 2), normal(512, 2, seed=1))
    plan = jaxckpt.plan(sinkhorn, *args, budget=512 * 512 * 4)
    assert Remaking() in outcome_of(plan).choice.variants and "remade" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert_same_gradient(
        jaxckpt.plan(sinkhorn, *args, saved=tmp_path / "plan.json").fn, sinkhorn, *args
    )
    step = jaxckpt.train_step(sinkhorn, optax.sgd(1.0), budget=512 * 512 * 4)
    state, _ = step(step.init(args[0]), args[1])
    assert error(args[0] - state.params, jax.grad(sinkhorn)(*args)) < 1e-3


def test_a_mask_that_all_layers_share_is_made_for_each():
    def loss(weights, x, segments):
        mask = segments[:, None] == segments
        for w in weights:
            x = jax.nn.softmax(jnp.where(mask, (x @ w) @ (x @ w.T).T, -9)) @ x
        return x.sum()

    args = [normal(2, 2)] * 3, normal(64, 2), jnp.arange(64) // 20
    traced = trace(loss, args, {}, EVERYTHING, "test")
    for graph in (traced.graph, dataclasses.replace(traced, at_any_cost=True).graph):
        assert [node.name for node in graph.nodes].count("eq") == 3
    assert_same_gradient(lambda *xs: run_recipe(graph, (), jax.tree.leaves(xs))[0], loss, *args)
