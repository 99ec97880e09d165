import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from tests.models import normal
from tests.test_parallel import make_mesh

SGD = optax.sgd(1.0)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.dense = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.sin(self.dense(self.norm(x))))


def loss(model, x):
    return (model(x) ** 2).mean()


def arrays(state):
    return [
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(state)
    ]


@pytest.mark.parametrize("accumulation", ["average", "checkpointing", "standard"])
def test_the_step_matches_a_loop_by_hand_with_dropout_and_batch_statistics(accumulation):
    model, x = Model(), normal(8, 4)
    step = jaxckpt.nnx.train_step(loss, SGD, microbatches=2, accumulation=accumulation)
    trained = step.model(step(step.init(model), x)[0])
    grads = [nnx.grad(loss)(model, rows) for rows in jnp.split(x, 1 + (accumulation == "standard"))]
    params = jax.tree.map(lambda p, *terms: p - sum(terms), nnx.state(model, nnx.Param), *grads)
    nnx.update(model, params)
    assert trained.dropout.rngs.count[...] == len(grads)
    chex.assert_trees_all_close(arrays(nnx.state(trained)), arrays(nnx.state(model)), atol=1e-6)


def test_only_what_wrt_matches_is_trained():
    model = Model()
    step = jaxckpt.nnx.train_step(loss, optax.adam(0.1), wrt=nnx.LoRAParam, microbatches=2)
    state, _ = step(step.init(model), normal(8, 4))
    trained = step.model(state)
    assert {leaf.shape for leaf in jax.tree.leaves(state.opt_state)} == {(), (4, 2), (2, 4)}
    np.testing.assert_array_equal(trained.dense.kernel[...], model.dense.kernel[...])
    assert trained.dense.lora.lora_b[...].any()


def test_frozen_weights_compute_in_the_narrow_dtype_too():
    def narrow_loss(model, x):
        assert model.dense.kernel.dtype == jnp.bfloat16
        return loss(model, x)

    step = jaxckpt.nnx.train_step(
        narrow_loss, SGD, wrt=nnx.LoRAParam, accumulation="MixedPrecision"
    )
    state, _ = step(step.init(model := Model()), normal(8, 4))
    np.testing.assert_array_equal(step.model(state).dense.kernel[...], model.dense.kernel[...])


@pytest.mark.parametrize("transform", [nnx.grad, lambda f: nnx.jit(nnx.grad(f)), lambda f: f])
def test_remat_keeps_the_gradient_and_the_changes(transform):
    ours, plain, x = Model(), Model(), normal(8, 4)
    for _ in range(2):
        got = transform(jaxckpt.nnx.remat(loss, "checkpointing"))(ours, x)
        chex.assert_trees_all_close(got, transform(loss)(plain, x), atol=1e-6)
    chex.assert_trees_all_close(arrays(nnx.state(ours)), arrays(nnx.state(plain)), atol=1e-6)


def test_remat_keeps_what_a_model_adds_to_itself_and_leaves_flags_static():
    def sowing(model, x, *, double):
        model.seen = nnx.Intermediate(x)
        return model(2 * x if double else x)

    model, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), normal(2, 4)
    np.testing.assert_allclose(jaxckpt.nnx.remat(sowing)(model, x, double=True), model(2 * x), 1e-6)
    np.testing.assert_array_equal(model.seen[...], x)


def test_remat_takes_a_module_itself():
    ours, plain, x = Model(), Model(), normal(8, 4)
    np.testing.assert_allclose(jaxckpt.nnx.remat(ours, "checkpointing")(x), plain(x), atol=1e-6)
    chex.assert_trees_all_close(arrays(nnx.state(ours)), arrays(nnx.state(plain)), atol=1e-6)


def test_a_frozen_weight_that_the_loss_changes_stays_changed():
    def averaging(model, x):
        model.dense.bias[...] += 1
        return loss(model, x)

    step = jaxckpt.nnx.train_step(averaging, SGD, wrt=nnx.LoRAParam, microbatches=2)
    assert step.model(step(step.init(Model()), normal(8, 4))[0]).dense.bias[0] == 1


def test_a_plan_keeps_the_gradient_and_the_changes_in_less_memory():
    def twice(model, x):
        return loss(model, model(x)), x.sum()

    ours, plain, x = Model(), Model(), normal(4096, 4)
    shapes = nnx.eval_shape(Model), jax.ShapeDtypeStruct(x.shape, x.dtype)
    plan = jaxckpt.nnx.plan(twice, *shapes, wrt=nnx.LoRAParam, budget="min", has_aux=True)
    assert plan.peak_bytes < plan.baseline_bytes
    got, expected = (
        nnx.jit(nnx.grad(fun, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True))(model, x)
        for fun, model in [(plan.fn, ours), (twice, plain)]
    )
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-6)
    chex.assert_trees_all_close(arrays(nnx.state(ours)), arrays(nnx.state(plain)), atol=1e-6)


def test_bad_input_is_explained():
    with pytest.raises(jaxckpt.ConfigError, match=r"optimizer\.tx"):
        jaxckpt.nnx.train_step(loss, nnx.Optimizer(Model(), SGD, wrt=nnx.Param))
    with pytest.raises(jaxckpt.ConfigError, match=r"jaxckpt\.nnx\.train_step"):
        jaxckpt.train_step(loss, SGD).init(Model())
    with pytest.raises(jaxckpt.ConfigError, match=r"^nnx\.plan: dict is not an nnx\.Module"):
        jaxckpt.nnx.plan(loss, {}, normal(8, 4))
    with pytest.raises(jaxckpt.ConfigError, match=r"^wrt: .*none"):
        jaxckpt.nnx.train_step(loss, SGD, wrt=nnx.Cache).init(Model())
    step, model = jaxckpt.nnx.train_step(loss, SGD), Model()
    step.init(model)
    step.init(Model())
    model.eval()
    with pytest.raises(jaxckpt.ConfigError, match="another structure or mode"):
        step.init(model)


class Clipped(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.array([[3.0, -4.0], [0.123456, 0.5]]))

    def __call__(self, x):
        self.weight[...] = jnp.clip(self.weight[...], -1, 1)
        return x @ self.weight[...]


@pytest.mark.parametrize(
    ("fields", "tolerance"),
    [
        ({"microbatches": 2}, 1e-6),
        ({"accumulation": "mixed_precision"}, 1e-5),
        pytest.param({"mesh": make_mesh(2), "budget": "min"}, 1e-6, marks=pytest.mark.slow),
    ],
)
def test_the_update_starts_from_what_the_model_wrote_to_its_weights(fields, tolerance):
    x, expected, tx = normal(4, 2), Clipped(), optax.adamw(1e-3, weight_decay=1.0)
    nnx.Optimizer(expected, tx, wrt=nnx.Param).update(expected, nnx.grad(loss)(expected, x))
    step = jaxckpt.nnx.train_step(loss, tx, **fields)
    got = step.model(step(step.init(Clipped(), batch=x), x)[0])
    np.testing.assert_allclose(got.weight[...], expected.weight[...], atol=tolerance)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
@pytest.mark.parametrize("pops", [False, True])
def test_what_a_model_has_sown_before_reaches_no_later_loss(pops):
    class Tapped(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "penalty", (x**2).mean())
            self.sow(nnx.Intermediate, "last", x, lambda _, new: new)
            return super().__call__(x)

    def penalized(model, x):
        value = loss(model, x) + sum(model.penalty.get_value())
        if pops:
            nnx.pop(model, nnx.Intermediate)
        return value

    model, x = Tapped(4, 4, rngs=nnx.Rngs(0)), normal(8, 4)
    expected = float(penalized(nnx.clone(model), x))
    model(5 * x[:3])
    step = jaxckpt.nnx.train_step(penalized, optax.sgd(0.0))
    state = step.init(model)
    for _ in range(2):
        state, metrics = step(state, x)
        assert metrics["loss"] == pytest.approx(expected)


class Drifting(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(()))

    def __call__(self, x):
        self.weight[...] += x.mean()
        return self.weight[...] ** 2 / 2


def test_separate_microbatches_each_see_what_the_one_before_wrote_to_a_weight():
    step = jaxckpt.nnx.train_step(
        Drifting.__call__, optax.sgd(0.25), accumulation="standard", microbatches=4
    )
    state = step(step.init(Drifting()), jnp.arange(1.0, 5))[0]
    assert step.model(state).weight[...] == 10 - 0.25 * (1 + 3 + 6 + 10)


def test_a_skipped_window_drops_what_the_model_wrote_to_a_weight():
    step = jaxckpt.nnx.train_step(Drifting.__call__, jaxckpt.accumulate(optax.sgd(0.25), 1))
    state = step(step.init(Drifting()), jnp.full(4, jnp.nan))[0]
    assert step.model(step(state, jnp.ones(4))[0]).weight[...] == 0.75
