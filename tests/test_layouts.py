"""Steps that split other axes than the rows, over one axis of a mesh or several."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P

import jaxckpt
from benchmarks import layouts
from benchmarks.measure import error
from jaxckpt._common.shardings import device_bytes, span_of
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._search.layouts import solving
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._step.variants.streaming import Streaming
from jaxckpt._targets.hardware import HARDWARE
from tests.forced import forcing, plain_training, with_a_host
from tests.fuzz.layouts import forcing_layouts
from tests.models import normal, small_transformer, transformer_loss

ADAM = optax.adam(1e-2, eps=1e-3)
slow = pytest.mark.slow


def mesh_of(*sizes, names=("data", "model")):
    return jax.make_mesh(sizes, names[: len(sizes)], devices=jax.devices()[: np.prod(sizes)])


def wide_loss(layers, x):
    for up, down in layers:
        x = x + jnp.tanh(x @ up) @ down
    return (x**2).mean()


WIDE = [(normal(256, 1024, seed=at) / 16, normal(1024, 256, seed=at) / 32) for at in range(2)]
FEW_ROWS = normal(8, 256)


def check_training(loss, params, batches, optimizer=ADAM, **fields):
    """Train beside plain JAX, and return the step, its last state and its plan's text."""
    step = jaxckpt.train_step(loss, optimizer, **fields)
    state = step.init(params, batch=batches[0])
    text = str(step.plan(state, batches[0]))
    expected, _, figures = plain_training(loss, optimizer, params, batches, fields.get("clip_norm"))
    for batch, (value, norm) in zip(batches, figures, strict=True):
        state, metrics = step(state, batch)
        np.testing.assert_allclose([metrics["loss"], metrics["grad_norm"]], [value, norm], 1e-3)
    assert error(jax.device_get(step.model(state)), expected) < 1e-4
    return step, state, text


def test_few_rows_and_wide_layers_split_the_hidden_units_and_send_no_weight():
    _, state, text = check_training(wide_loss, WIDE, [FEW_ROWS] * 2, mesh=mesh_of(4), clip_norm=0.1)
    for tree in (state.params, state.opt_state[0].mu):
        assert [x.sharding.spec for x in tree[0]] == [P(None, "data"), P("data")]
    line = wide_loss.__code__.co_firstlineno + 2
    assert f'"data" (4 devices) splits axis 1 of f32[8,1024], at test_layouts.py:{line}' in text
    assert "and 0 B to sum the gradients" in text and "P(None, 'data')" in text


def test_many_rows_stay_data_parallel():
    step = jaxckpt.train_step(wide_loss, ADAM, mesh=mesh_of(4))
    batch = jax.ShapeDtypeStruct((8192, 256), "float32")
    state = step.init(jax.eval_shape(lambda: WIDE), batch=batch)
    assert "layout" not in str(step.plan(state, batch)).split()
    assert not any(any(x.sharding.spec) for x in jax.tree.leaves(state))


@pytest.mark.parametrize("length", [512, pytest.param(2047, marks=slow)])
def test_one_long_row_is_split_by_tokens_and_by_heads(length):
    params, tokens = small_transformer(1, length)
    *_, text = check_training(transformer_loss, params, [tokens], mesh=mesh_of(4))
    assert f"splits axis 0 of f32[4,{length},16]" in text and "attention in tiles" in text
    assert length < 2047 or f"splits axis 1 of f32[1,{length}," in text


@slow
def test_an_epochs_last_batch_is_split_by_rows_like_the_others():
    batches = [normal(4096, 256), FEW_ROWS[:1]]
    step, state, _ = check_training(wide_loss, WIDE[:1], batches, mesh=mesh_of(4))
    assert "layout" not in str(step.plan(state, batches[1])).split()


@slow
def test_with_too_few_heads_the_queries_are_dealt_out_in_stripes():
    def loss(w, x):
        q, k, v = ((x @ each)[None, :, None] for each in w)
        return jnp.sin(jax.nn.dot_product_attention(q, k, v, is_causal=True)).mean()

    weights, x = list(normal(3, 32, 32) / 6), normal(2048, 32)
    with forcing_layouts():
        *_, text = check_training(loss, weights, [x], mesh=mesh_of(4))
    assert "by all-gather" in text and "by all-to-all" in text and "in tiles" in text


@pytest.mark.parametrize(("height", "devices"), [(256, 4), pytest.param(251, 3, marks=slow)])
def test_one_image_is_split_into_bands_that_exchange_their_edges(height, devices):
    loss, kernels, *_ = layouts.one_large_image()
    images = [normal(1, height, 119, 16)]
    *_, text = check_training(loss, kernels[:3], images, mesh=mesh_of(devices))
    assert "by halos" in text


@slow
def test_two_axes_of_a_mesh_are_both_used_and_later_batches_follow():
    batches = [FEW_ROWS, FEW_ROWS[:5], FEW_ROWS]
    step, state, text = check_training(wide_loss, WIDE, batches, mesh=mesh_of(2, 2))
    assert '"data" (2 devices)' in text and '"model" (2 devices)' in text
    assert device_bytes(state.params) == device_bytes(WIDE) / 4
    expected = wide_loss(jax.device_get(state.params), FEW_ROWS)
    np.testing.assert_allclose(step.evaluate(state, FEW_ROWS)["loss"], expected, 1e-5)
    assert step.plan(state, FEW_ROWS).verify(state, FEW_ROWS).gradient_error < 1e-4


@slow
def test_an_axis_that_the_user_has_sharded_over_is_left_to_the_compiler():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    params = jax.device_put(WIDE, jax.NamedSharding(mesh, P("model")))
    _, state, text = check_training(wide_loss, params, [FEW_ROWS], mesh=mesh)
    assert "layout" not in text.split() and state.params[0][0].sharding.spec == P("model")


@slow
@pytest.mark.parametrize("factors", [False, True])
def test_a_saved_plan_carries_the_layout(factors, tmp_path):
    (params, tokens), fields = small_transformer(2, 512), {"mesh": mesh_of(4), "budget": "min"}
    with forcing_layouts(factors=factors):
        step, state, text = check_training(transformer_loss, params, [tokens], **fields)
    step.plan(state, tokens).save(path := tmp_path / "plan.json")
    *_, again = check_training(transformer_loss, params, [tokens], saved=path, mesh=fields["mesh"])
    assert re.findall("layout.*|peak.*", again) == re.findall("layout.*|peak.*", text)
    assert ("data_part" in again) == factors
    with pytest.raises(jaxckpt.ConfigError, match="another program"):
        other = jaxckpt.train_step(
            lambda *args: 2 * transformer_loss(*args), ADAM, saved=path, mesh=fields["mesh"]
        )
        other.init(params, batch=tokens)


@slow
def test_a_saved_layout_moves_weights_that_lie_along_another_dimension(tmp_path):
    mesh, square = mesh_of(4), [tuple(normal(2, 512, 512) / 22)]
    batch = normal(8, 512)
    step, state, _ = check_training(wide_loss, square, [batch], mesh=mesh)
    step.plan(state, batch).save(path := tmp_path / "plan.json")
    params = jax.device_put(square, jax.NamedSharding(mesh, P("data")))
    step = jaxckpt.train_step(wide_loss, ADAM, mesh=mesh, saved=path)
    state, _ = step(step.init(params), batch)
    assert state.params[0][0].sharding.spec == P(None, "data")
    expected = plain_training(wide_loss, ADAM, square, [batch])[0]
    assert error(jax.device_get(state.params), expected) < 1e-4


@slow
@pytest.mark.parametrize("sizes", [(4,), (2, 2)])
@pytest.mark.parametrize(
    ("kinds", "fields"),
    [
        ([Sharding], {"microbatches": 2}),
        ([Sharding], {"sync": "overlapped"}),
        ([Sharding, EarlyUpdate], {"clip_norm": 0.1}),
        ([Sharding, Streaming], {}),
    ],
)
def test_a_layout_combines_with_the_other_variants(kinds, fields, sizes):
    params, tokens = small_transformer(2, 64, width=128, hidden=1024, layers=4)
    fields = fields | {"mesh": mesh_of(*sizes), "budget": "1GiB"}
    with with_a_host(), forcing_layouts(), forcing(kinds) as choices:
        check_training(transformer_loss, params, [tokens] * 2, **fields)
    assert isinstance(choices[0].variants[-1], kinds[-1]) or kinds == [Sharding]


def test_an_outer_axis_is_priced_by_the_network():
    mesh, hardware = jax.sharding.AbstractMesh((4, 8), ("a", "b")), HARDWARE["gpu-l4"]
    outer, inner = (hardware.sending_seconds(1e9, 4, span_of(mesh, axis)) for axis in "ab")
    assert outer > 2 * inner


@slow
def test_a_solver_that_fails_leaves_the_rows_split(monkeypatch):
    monkeypatch.setattr(solving, "cheapest_ways", lambda *_: 1 / 0)
    with pytest.warns(PlannerWarning, match="choosing a layout"):
        check_training(wide_loss, WIDE, [FEW_ROWS], mesh=mesh_of(4))


@pytest.mark.parametrize("is_set", [False, pytest.param(True, marks=slow)])
def test_plain_jax_can_look_up_rows_of_a_sharded_model(is_set):
    def generate(params, tokens):
        return (params["table"][tokens] @ params["table"].T).argmax(-1)

    def loss(params, tokens):
        return jax.nn.logsumexp(params["table"][tokens] @ params["table"].T, -1).mean()

    params, tokens, mesh = {"table": normal(4096, 128) / 9}, np.arange(8), mesh_of(4)
    step, state, _ = check_training(loss, params, [tokens], mesh=mesh)
    assert any(state.params["table"].sharding.spec)
    expected = generate(jax.device_get(state.params), tokens)
    with jax.set_mesh(mesh if is_set else None):
        for run in (generate, jax.jit(generate)):
            np.testing.assert_array_equal(run(step.model(state), tokens), expected)
    model = step.model(state)
    step(state, tokens)
    with pytest.raises(jaxckpt.JaxckptError, match="donated to a later step"):
        generate(model, tokens)


def stack_loss(layers, x):
    for w in layers:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


STACK, SIX_ROWS = list(normal(6, 128, 128) / 11), normal(6, 128)
PADDED = {"mesh": mesh_of(3), "budget": int(2.2 * device_bytes(STACK))}


@slow
@pytest.mark.parametrize("name", ["adam", "adafactor"])
def test_no_optimizer_sees_the_padding_of_weights_that_do_not_divide(name):
    optimizer = {"adam": ADAM, "adafactor": optax.adafactor(1e-2, factored=False, momentum=0.9)}[
        name
    ]
    step, state, _ = check_training(stack_loss, STACK, [SIX_ROWS] * 2, optimizer, **PADDED)
    assert state.params[0].shape == (129, 128) and not np.asarray(state.params[0])[128].any()
    expected = stack_loss(step.model(state), SIX_ROWS)
    np.testing.assert_allclose(step.evaluate(state, SIX_ROWS)["loss"], expected, 1e-5)
    assert step.plan(state, SIX_ROWS).verify(state, SIX_ROWS).gradient_error < 1e-4


@slow
def test_padding_is_neither_trained_by_a_new_step_nor_imposed_on_a_new_leaf():
    step, state, _ = check_training(stack_loss, STACK, [SIX_ROWS], **PADDED)
    other = jaxckpt.train_step(stack_loss, ADAM, mesh=PADDED["mesh"])
    assert other.init(state.params).params[0].shape == (128, 128)
    head = np.asarray(normal(128, 10))
    state = state.replace(params=[*state.params[:-1], head])
    expected = stack_loss(step.model(state), SIX_ROWS)
    assert step.model(state)[-1].shape == (128, 10)
    np.testing.assert_allclose(step.evaluate(state, SIX_ROWS)["loss"], expected, 1e-5)


@slow
@pytest.mark.parametrize("factors", [False, True])
def test_a_state_on_two_axes_is_made_in_place_and_goes_on_in_another_step(factors):
    mesh = mesh_of(4) if factors else mesh_of(2, 2)
    first, second = (jaxckpt.train_step(wide_loss, ADAM, mesh=mesh) for _ in range(2))
    with forcing_layouts(factors=factors):
        state = first.init(lambda: jax.tree.map(jnp.sin, WIDE), batch=FEW_ROWS)
    expected = wide_loss(first.model(state), FEW_ROWS)
    again = second.init(first.model(state))
    np.testing.assert_allclose(wide_loss(second.model(again), FEW_ROWS), expected, 1e-5)
    np.testing.assert_allclose(second(state, FEW_ROWS)[1]["loss"], expected, 1e-5)


@slow
@pytest.mark.parametrize("devices", [(3, 4), (4, 3)])
@pytest.mark.parametrize("way", ["pickle", "orbax"])
def test_a_padded_checkpoint_restores_onto_another_count_of_devices(way, devices, tmp_path):
    first, second = (PADDED | {"mesh": mesh_of(count)} for count in devices)
    _, state, _ = check_training(stack_loss, STACK, [SIX_ROWS], **first)
    step = jaxckpt.train_step(stack_loss, ADAM, **second)
    shapes = step.init(jax.eval_shape(lambda: STACK), batch=SIX_ROWS)
    if way == "pickle":
        state = pickle.loads(pickle.dumps(jax.device_get(state)))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", state)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "state", shapes, strict=False)
    expected = plain_training(stack_loss, ADAM, STACK, [SIX_ROWS] * 2)[0]
    assert error(jax.device_get(step.model(step(state, SIX_ROWS)[0])), expected) < 1e-4
