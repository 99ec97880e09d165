"""`train_step` on several devices, with a mesh and without."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from benchmarks.measure import error, peak, temporaries
from jaxckpt import Loss
from tests.hlo import collectives, reduced_values
from tests.models import deep, deep_loss, layer, normal, scanned_loss, weights

SGD, MOMENTUM = optax.sgd(1.0), optax.sgd(0.5, momentum=0.9)
SYNCED = ["synchronous", "overlapped"]


def make_mesh(data=4, model=None, kind=AxisType.Auto):
    shape = {"data": data} | ({"model": model} if model else {})
    devices = jax.devices()[: data * (model or 1)]
    return jax.make_mesh(tuple(shape.values()), tuple(shape), (kind,) * len(shape), devices=devices)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def kind(request):
    return request.param


def masked_loss(params, batch):
    x = jax.lax.scan(lambda x, w: (layer(x, w), None), batch["x"], params["stack"])[0]
    errors = (jnp.tanh(x @ params["head"].T + params["bias"]) ** 2).mean(1)
    mean = (errors * batch["mask"]).sum() / batch["mask"].sum()
    return Loss(mean, batch["mask"].sum(), {"double": 2 * mean})


def masked_problem():
    params = {"stack": jnp.stack(weights(4)), "head": weights(5)[4] / 4, "bias": normal(32)}
    mask = (np.arange(20) % 3 > 0) & (np.arange(20) > 4)  # The first device has padding only.
    return params, {"x": np.asarray(normal(20, 32)), "mask": mask}


def assert_one_devices_update(step, params, batch):
    """Two steps with momentum and clipping, against plain JAX on the whole batch."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), MOMENTUM)
    state, plain, rows = step.init(params), jax.device_get(params), jax.device_get(batch)
    opt_state, start = optimizer.init(plain), plain
    gradient = jax.jit(jax.value_and_grad(lambda p: masked_loss(p, rows).value))
    for _ in range(2):
        state, metrics = step(state, batch)
        value, grads = gradient(plain)
        updates, opt_state = optimizer.update(grads, opt_state)
        plain = optax.apply_updates(plain, updates)
        got = [metrics["loss"], metrics["double"], metrics["grad_norm"]]
        np.testing.assert_allclose(got, [value, 2 * value, optax.tree.norm(grads)], rtol=1e-4)
    moved = [jax.tree.map(np.subtract, jax.device_get(p), start) for p in (state.params, plain)]
    assert error(*moved) < 1e-3
    return state


@pytest.mark.parametrize("sync", SYNCED)
@pytest.mark.parametrize("microbatches", [1, 3])
def test_replicas_give_one_devices_update_and_reduce_once(kind, sync, microbatches):
    params, batch = masked_problem()
    fields = {"sync": sync, "microbatches": microbatches, "accumulation": "checkpointing"}
    step = jaxckpt.train_step(
        masked_loss, MOMENTUM, mesh=make_mesh(kind=kind), clip_norm=0.1, **fields
    )
    program = step.compile(assert_one_devices_update(step, params, batch), batch)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    assert size <= reduced_values(program) <= size + 4  # With the loss, and the totals within it.
    assert {found.kind for found in collectives(program)} == {"all-reduce"}
    assert any(found.in_loop for found in collectives(program)) == (sync == "overlapped")
    assert len(step._plans._planned) == 1


LAYOUTS = {
    "fsdp": {"stack": P(None, "data"), "head": P(None, "data"), "bias": P("data")},
    "fsdp by layer": {"stack": P("data"), "head": P("data"), "bias": P()},
    "tensor": {"stack": P(None, None, "model"), "head": P("model"), "bias": P("model")},
    "both": {"stack": P(None, "data", "model"), "head": P(("data", "model")), "bias": P()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sync", [None, "overlapped"])
@pytest.mark.slow
def test_sharded_parameters_and_their_moments_keep_their_sharding(layout, sync):
    mesh, (params, batch) = make_mesh(2, 2), masked_problem()
    params = jax.device_put(params, {k: NamedSharding(mesh, s) for k, s in LAYOUTS[layout].items()})
    batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
    fields = {"mesh": mesh, "sync": sync} if sync else {}
    step = jaxckpt.train_step(masked_loss, MOMENTUM, clip_norm=0.1, microbatches=2, **fields)
    state = assert_one_devices_update(step, params, batch)
    for name, leaf in params.items():
        for kept in (state.params[name], state.opt_state[0].trace[name]):
            assert kept.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)
    assert len(step._plans._planned) == 1


@pytest.mark.parametrize("with_mesh", [True, False])
def test_explicit_axes_may_shard_parameters(with_mesh):
    def loss(params, x):
        hidden = jnp.tanh(x @ params["up"])
        rows = P() if with_mesh or not jax.typeof(x).sharding.mesh.axis_names else P("data")
        explicit = bool(jax.sharding.get_abstract_mesh().axis_names)
        return (
            jnp.dot(hidden, params["down"], out_sharding=rows if explicit else None) ** 2
        ).mean()

    mesh, x = make_mesh(2, 2, AxisType.Explicit), normal(8, 32)
    params = dict(zip(["up", "down"], weights(2), strict=True))
    specs = {"up": P("data" if with_mesh else None, "model"), "down": P("model")}
    sharded = jax.device_put(params, {k: NamedSharding(mesh, s) for k, s in specs.items()})
    step = jaxckpt.train_step(loss, SGD, mesh=mesh if with_mesh else None, microbatches=2)
    state, _ = step(step.init(sharded), jax.device_put(x, NamedSharding(mesh, P("data"))))
    grads = jax.tree.map(np.subtract, jax.device_get(params), jax.device_get(state.params))
    assert error(grads, jax.grad(loss)(params, x)) < 1e-4
    assert state.params["up"].sharding.is_equivalent_to(sharded["up"].sharding, 2)


@pytest.mark.parametrize(
    "form", ["list", "scanned", "iterated", "indexed", "by layer", "fori", "normalized"]
)
@pytest.mark.slow
def test_under_fsdp_no_device_holds_the_model_or_its_gradient(form):
    def figures(devices):
        mesh = make_mesh(devices)
        spec, shape = (
            (P("data"), (256, 256)) if form == "list" else (P(None, "data"), (16, 256, 256))
        )
        losses = {
            "scanned": scanned_loss,
            "indexed": lambda stack, x: deep_loss([stack[at] for at in range(16)], x),
            "fori": lambda stack, x: jax.lax.fori_loop(
                0, 16, lambda at, x: layer(x, stack[at]), x
            ).sum(),
            "normalized": lambda stack, x: deep_loss([w / jnp.linalg.norm(w) for w in stack], x),
        }
        spec = P("data") if form == "by layer" else spec
        params = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
        step = jaxckpt.train_step(losses.get(form, deep_loss), SGD, mesh=mesh)
        state, x = step.init([params] * 16 if form == "list" else params), np.ones((8, 256), "f")
        return step.plan(state, x).peak_bytes, temporaries(step.compile(state, x))

    (two, _), (four, spare) = figures(2), figures(4)
    assert four < 0.7 * two
    assert spare < 16 * 256 * 256 * 4


@pytest.mark.parametrize("count", [2, 3, 8])  # The last is more than a device has rows.
def test_splitting_a_sharded_batch_moves_no_data(kind, count):
    loss, params, x = deep(depth=1, rows=16)
    sharded = jax.device_put(x, NamedSharding(make_mesh(kind=kind), P("data")))
    step = jaxckpt.train_step(loss, SGD, microbatches=count)
    state = step.init(params)
    moves = {found.kind for found in collectives(step.compile(state, sharded))} - {"all-reduce"}
    assert not moves
    grads = jax.tree.map(np.subtract, params, jax.device_get(step(state, sharded)[0].params))
    assert error(grads, jax.grad(loss)(params, x)) < 1e-4


@pytest.mark.parametrize("sync", [*SYNCED, "no_sync"])
@pytest.mark.slow
def test_a_budget_is_for_each_device(sync):
    loss, params, x = deep(rows=2048)
    step = jaxckpt.train_step(loss, SGD, budget="800KiB", mesh=make_mesh(), sync=sync)
    state = step.init(params)
    plan = step.plan(state, x)
    assert peak(step.compile(state, x)) == plan.peak_bytes <= 800 * 1024 < plan.baseline_bytes


def test_without_sync_each_replica_trains_its_own_copy(kind):
    mesh = make_mesh(2, kind=kind)
    step = jaxckpt.train_step(lambda w, x: (w * x).sum(), SGD, mesh=mesh, sync="no_sync")
    state, metrics = step(step.init(jnp.zeros((1, 2))), jnp.ones((2, 2)))
    assert metrics["drift"].tolist() == [0, 0]
    state, metrics = step(state, x := jnp.array([[0.0, 0], [6, 8]]))
    assert state.params.tolist() == [[[-1, -1]], [[-7, -9]]]
    assert (metrics["drift"].tolist(), metrics["loss"].tolist()) == ([5, 5], [0, -14])
    assert not collectives(step.compile(state, x))


def test_drift_estimates_the_distance_between_large_models():
    step = jaxckpt.train_step(lambda w, x: (w * x[0]).sum(), SGD, mesh=make_mesh(2), sync="no_sync")
    _, metrics = step(step.init(jnp.zeros((100, 100))), jnp.ones((2, 100, 100)).at[0].set(-1))
    np.testing.assert_allclose(metrics["drift"], 100, rtol=0.3)


def test_standard_gives_one_devices_sum():
    fields = {"accumulation": "standard", "microbatches": 2, "mesh": make_mesh(2)}
    step = jaxckpt.train_step(lambda w, x: (w * x).mean(), SGD, **fields)
    assert step(step.init(0.0), jnp.array([1.0, 3, 5, 7]))[0].params == -8


def test_nnx_dropout_differs_between_devices_and_steps():
    model = nnx.Sequential(nnx.Linear(1, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    step = jaxckpt.nnx.train_step(lambda m, x: m(x).sum(), SGD, mesh=make_mesh(2))
    state, biases = step.init(model), [0]
    for _ in range(2):
        state, _ = step(state, jnp.zeros((2, 1)))
        biases.append(np.array(step.model(state).layers[0].bias[...]) - biases[-1])
    assert set(biases[1].tolist()) == {0, -2, -4}  # Dropped in both rows, in one, or in none.
    assert (biases[1] != biases[2]).any()


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
def test_sharded_stacks_may_be_indexed_normalized_and_used_in_a_branch(spec):
    def loss(stack, x):
        x = jax.lax.fori_loop(0, 4, lambda at, x: layer(x, stack[at]), x)
        x = layer(x, stack[1] / jnp.linalg.norm(stack[1]) + stack[2])

        def row(x):  # With one row each, devices take different branches.
            return jax.lax.cond(x[0] > 0, layer, lambda x, w: -x, x, stack[3])

        return (jax.lax.map(row, x) ** 2).mean()

    mesh, stack, x = make_mesh(), jnp.stack(weights(4)), normal(4, 32)
    step = jaxckpt.train_step(loss, SGD, mesh=mesh)
    state, _ = step(step.init(jax.device_put(stack, NamedSharding(mesh, spec))), x)
    expected = jax.jit(jax.grad(loss))(stack, x)
    assert error(stack - jax.device_get(state.params), expected) < 1e-4


def test_replicas_never_split_an_array_that_is_not_per_row_silently():
    mesh, table = make_mesh(2), jnp.arange(2.0)
    step = jaxckpt.train_step(
        lambda w, b: (w * b["table"][b["ids"]]).mean(), SGD, mesh=mesh, sync="no_sync"
    )
    batch = {"ids": jnp.ones(4, int), "table": table}
    with pytest.raises(jaxckpt.ConfigError, match=r"batch\['table'\] has 2 rows.*P\(\)"):
        step(step.init(0.0), batch)
    batch["table"] = jax.device_put(table, NamedSharding(mesh, P()))
    assert step(step.init(0.0), batch)[0].params.tolist() == [-1, -1]


@pytest.mark.parametrize(("sync", "spec"), [("synchronous", P("data")), ("no_sync", P("model"))])
def test_an_optimizer_with_factored_moments_works_on_explicit_axes(sync, spec):
    mesh, w, x = make_mesh(2, 2, AxisType.Explicit), normal(128, 128), jnp.ones((2, 1))
    tx = optax.adafactor(0.1)
    step = jaxckpt.train_step(lambda w, x: (w**3).sum() * x.mean(), tx, mesh=mesh, sync=sync)
    state, _ = step(step.init(jax.device_put(w, NamedSharding(mesh, spec))), x)
    expected = jax.jit(lambda w: w + tx.update(3 * w**2, tx.init(w), w)[0])(w)
    assert np.allclose(jax.device_get(state.params), expected, atol=1e-5)


def test_the_loss_may_compute_a_constant_while_it_is_traced():
    def loss(w, x):
        with jax.ensure_compile_time_eval():
            scale = jnp.arange(4.0).sum()
        return (scale * w * x).mean()

    step = jaxckpt.train_step(loss, SGD, mesh=make_mesh(2))
    assert step(step.init(1.0), jnp.arange(2.0))[1]["loss"] == 3


def test_one_devices_nan_skips_the_update_on_all():
    step = jaxckpt.train_step(lambda w, x: (w * x).mean(), SGD, mesh=make_mesh(2))
    state, metrics = step(step.init(1.0), jnp.array([1, jnp.nan]))
    assert metrics["skipped"]
    assert [shard.data for shard in state.params.addressable_shards] == [1, 1]


def test_bad_input_is_explained():
    mesh, (loss, params, x) = make_mesh(), deep(depth=1, rows=6)
    with pytest.raises(jaxckpt.ConfigError, match=r"^mesh: 4 is not a Mesh"):
        jaxckpt.train_step(loss, SGD, mesh=4)
    step = jaxckpt.train_step(loss, SGD, mesh=mesh, sync="no_sync", microbatches=2)
    with pytest.raises(
        jaxckpt.ConfigError, match=r"6 rows, which do not divide over the 4 replicas"
    ):
        step(step.init(params), x)
    with pytest.raises(jaxckpt.ConfigError, match=r"params\[0\] is sharded over \"data\".*NO_SYNC"):
        step.init(jax.device_put(params, NamedSharding(mesh, P("data"))))
