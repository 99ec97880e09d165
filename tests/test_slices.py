"""Plans that run a part of the loss a slice at a time."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxckpt
from benchmarks.measure import compile_gradient, error, temporaries, work
from benchmarks.workloads import convolve, gpt, normalize
from jaxckpt._axes.linearity import linearity
from jaxckpt._levers.segment import Segment
from jaxckpt._partition import sharded_weights
from tests.models import assert_same_gradient, check_plan, gradient, in_slices, normal


def some_labels(rows):
    return jnp.arange(rows) * 7 % 1024


def head(w, x, labels=None):
    """Its logits are 64 times the size of its input."""
    labels = some_labels(len(x)) if labels is None else labels
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()


def head_arguments(rows=512):
    return normal(16, 1024) / 4, normal(rows, 16)


def test_logits_are_sliced_at_no_extra_work_and_the_plan_says_so():
    args = head_arguments()
    plain = jaxckpt.plan(head, *args)
    plan = jaxckpt.plan(head, *args, budget=plain.peak_bytes // 4)
    assert work(plan.fn, *args) == work(head, *args)
    assert_same_gradient(plan.fn, head, *args)
    assert re.search(r"slices +\d+ along axis 0 of f32\[512,1024\], at ", str(plan))
    assert re.search(r"sliced +.* f32\[512,1024\]", str(plan))


def test_logits_that_are_shifted_and_flattened_are_sliced_by_token():
    def loss(params, x):
        logits = jnp.tanh(x @ params["w"] + params["bias"])[:, :-1].reshape(-1, 1024)
        labels = some_labels(512).reshape(2, 256)[:, 1:].ravel()
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    w, x = head_arguments()
    assert check_plan(loss, {"w": w, "bias": normal(1024)}, x.reshape(2, 256, 16)) < 0.1


def test_scanned_layers_with_checkpoints_of_their_own_are_sliced_within():
    def layer(h, w):
        return h + jax.nn.softmax(h @ w @ h.swapaxes(1, 2)) @ h / 2, None

    def loss(stack, x):
        return (jax.lax.scan(jax.checkpoint(layer), x, stack)[0] ** 2).mean()

    assert check_plan(loss, normal(2, 8, 8) / 8, normal(2, 512, 8)) < 0.15


def test_a_float16_mean_is_rounded_once():
    def loss(w, x):
        return jnp.log(jnp.mean((jnp.tanh(x @ w) * 3e-3).astype(jnp.float16) ** 2).astype(float))

    args = head_arguments()
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert "slices" in str(plan)
    np.testing.assert_allclose(jax.jit(plan.fn)(*args), jax.jit(loss)(*args), rtol=1e-3)


def test_a_sharded_weight_is_gathered_for_each_slice():
    mesh, (w, x) = jax.make_mesh((2,), ("data",)), head_arguments(1024)
    batch = x, some_labels(1024)
    step = jaxckpt.train_step(lambda w, b: head(w, *b), optax.sgd(1.0), budget="min", mesh=mesh)
    state = step.init(jax.device_put(w, jax.NamedSharding(mesh, jax.P("data"))))
    plan = step.plan(state, batch)
    assert plan.peak_bytes < plan.baseline_bytes / 3
    expected = jax.jit(jax.grad(head))(w, *batch)
    assert error(w - np.asarray(step(state, batch)[0].params), expected) < 1e-3


def test_a_convolution_on_rows_with_explicit_sharding_is_sliced():
    def loss(w, x):
        return jnp.tanh(convolve(x, w)).sum()

    w, x = normal(3, 3, 2, 4), normal(8, 3, 3, 2)
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        args = jax.device_put(w, jax.P()), jax.device_put(x, jax.P("data"))
        assert_same_gradient(in_slices(loss, 4), loss, *args)


def test_a_prime_number_of_rows_leaves_a_remainder():
    assert check_plan(head, *head_arguments(rows=509)) < 0.1


@pytest.mark.slow
def test_one_row_is_sliced_along_its_sequence():
    loss, *args = gpt(layers=1, width=16, heads=2, length=512, rows=1, vocabulary=64)
    scores = 2 * 512 * 512 * 4
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert temporaries(gradient(plan.fn, *args)) < scores / 2
    assert_same_gradient(plan.fn, loss, *args)


def contrastive(w, x):
    left, right = (jnp.tanh(half @ w) @ w.T for half in (x, x[::-1]))
    scores = left @ right.T
    return -(jnp.diag(jax.nn.log_softmax(scores, 0) + jax.nn.log_softmax(scores, 1))).mean()


def batch_statistics(w, x):
    return head(w, normalize(jnp.tanh(x @ w), 0) @ w.T)


@pytest.mark.parametrize("loss", [contrastive, batch_statistics])
def test_rows_that_are_tied_together_keep_their_gradient(loss):
    w, x = head_arguments(256)
    assert check_plan(loss, w / 8, x, sliced=True) < 0.25


def test_dropout_draws_the_same_masks_without_holding_them():
    def loss(w, x, key):
        logits = x @ w
        return (jnp.tanh(logits * jax.random.bernoulli(key, 0.5, logits.shape)) ** 2).mean()

    assert check_plan(loss, *head_arguments(), jax.random.key(0)) < 0.1


@pytest.mark.parametrize("early", [False, True])
def test_gradients_are_summed_in_float32(early):
    x = jnp.ones((64, 1), jnp.bfloat16).at[0].set(256)

    def loss(w, x):
        return (x @ w).astype(jnp.float32).sum()

    w = jnp.ones((1, 1), jnp.bfloat16)
    assert jax.grad(in_slices(loss, 1, early))(w, x.at[1].set(2)).item() == 256 + 2 + 62


def test_a_cotangent_that_is_clipped_or_scaled_arrives_as_it_would():
    @jax.custom_vjp
    def clip(x):
        return x

    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def clipping(w, x):
        return (clip(x @ clip(w)) ** 2).sum()

    def tiny(w, x):
        return (jnp.sin((x @ w).astype(jnp.float16) * 1e-4) * 1e-4).astype(jnp.float32).sum()

    args = normal(4, 3), normal(12, 4)
    for loss, scale in ((clipping, 0.1), (tiny, 2.0**14)):
        ours, plain = (
            jax.grad(lambda *args, f=f, scale=scale: scale * f(*args))(*args)
            for f in (in_slices(loss, 5, early=True), loss)
        )
        assert plain.any()
        np.testing.assert_allclose(ours, plain, rtol=1e-4)


@pytest.mark.parametrize("early", [False, True])
def test_slices_are_an_ordinary_function(early):
    def loss(w, x):
        h = jax.nn.softmax(convolve(x, w))
        return (h**3).sum() / 7, (h.max(), h.mean((1, 2)))

    def first(f):
        return lambda w, x: f(w, x)[0]

    def everything(f):
        def transformed(w, x):
            return (
                f(w, x),
                jax.jvp(f, (w, x), (w, x)),
                jax.vmap(jax.grad(first(f), 1), (0, None))(jnp.stack([w, -w]), x),
                jax.grad(lambda w: (jax.grad(first(f))(w, x) ** 2).sum())(w),
                jax.grad(lambda w: f(w, x)[1][1][0, 0])(w),
            )

        return jax.jit(transformed)(normal(3, 3, 2, 2), normal(5, 3, 3, 2))

    ours = in_slices(loss, 1, early, lambda graph: (Segment(0, 2),))
    assert error(everything(ours), everything(loss)) < 1e-4


def test_a_function_that_only_looks_like_the_planned_one_keeps_its_gradient():
    axis = [1]

    def loss(w, x):
        return (jnp.tanh(x @ w).cumsum(axis[0]) ** 2).mean()

    args = normal(16, 512), normal(512, 16)
    plan = jaxckpt.plan(loss, *args, budget="min")
    assert "slices" in str(plan)
    axis[0] = 0
    assert_same_gradient(plan.fn, loss, *args)
    assert_same_gradient(plan.fn, loss, args[0], args[1][:100])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_are_sliced_where_they_are(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    w, x = head_arguments()
    with jax.set_mesh(mesh):
        args = jax.device_put(w, jax.P()), *jax.device_put((x, some_labels(512)), jax.P("data"))
        plan = jaxckpt.plan(head, *args, budget="min")
        ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
        assert temporaries(ours) < temporaries(compile_gradient(head, *args)) / 3
        assert not re.search("all-gather|all-to-all|collective-permute", ours.as_text())
        result = ours(*args)
    assert error(result, jax.jit(jax.value_and_grad(head))(w, x)) < 1e-4


def test_rows_pass_through_a_sum_over_devices():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,))

    def local(w, x):
        return (jax.lax.psum(jnp.tanh(x @ w) @ w.T, "model") ** 2).sum()

    args = normal(4, 8), normal(6, 4)
    for check, early in ((True, True), (False, False)):
        specs = {"in_specs": (jax.P(None, "model"), jax.P()), "out_specs": jax.P()}
        ours, plain = (
            jax.shard_map(f, mesh=mesh, check_vma=check, **specs)
            for f in (in_slices(local, 4, early), local)
        )
        assert_same_gradient(ours, plain, *args)


def test_a_step_slices_each_of_two_sizes_of_microbatch(tmp_path):
    def loss(w, batch):
        return jaxckpt.Loss(head(w, *batch), metrics={"largest": (batch[0] @ w).max()})

    w, x = head_arguments(511)
    batch, results = (x, some_labels(511)), []
    for settings in ({}, {"budget": "min"}, {"saved": tmp_path / "plan.json"}):
        step = jaxckpt.train_step(loss, optax.sgd(1.0), microbatches=2, **settings)
        state = step.init(w)
        if settings:
            plan = step.plan(state, batch)
            plan.save(tmp_path / "plan.json")
            assert plan.peak_bytes < plan.baseline_bytes / 3
        state, metrics = step(state, batch)
        results.append((state.params - w, metrics["largest"]))
    assert max(error(result, results[0]) for result in results[1:]) < 1e-4


def test_only_our_own_gather_is_taken_to_have_a_linear_rule():
    def namesake(how, array):
        return array

    namesake.__name__ = namesake.__qualname__ = sharded_weights._all_gather.__name__
    impostor = jax.custom_vjp(namesake, nondiff_argnums=(0,))
    impostor.defvjp(lambda *args: (args[1], None), lambda *args: (jnp.sign(args[2]), None))
    how = sharded_weights._Exchange("data", 0, jnp.float32, jnp.float32)

    def runs_in_parts(function):
        trace = jax.make_jaxpr(lambda x: function(how, x), axis_env=[("data", 2)])
        return linearity(trace(jnp.ones(4)).eqns[-1]).in_parts

    assert runs_in_parts(sharded_weights._gather)
    assert not runs_in_parts(impostor)
