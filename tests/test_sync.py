"""`synced_value_and_grad` and `accumulate(axis_name=...)`, inside `pmap` and `shard_map`."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxckpt
from benchmarks.measure import error
from jaxckpt import Loss, accumulate, synced_value_and_grad
from tests.hlo import collectives, reduced_values
from tests.models import deep, deep_loss, layer, normal, scanned_loss, weights

SYNCED = ["synchronous", "overlapped"]


def on_devices(fun, how, count=2, options=None):
    """`fun(shared, own)`, with one row of `own` on each device. Results get a device axis."""
    if how == "pmap":
        return jax.pmap(fun, "data", in_axes=(None, 0), devices=jax.devices()[:count])
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((count,), ("data",), (kind,), devices=jax.devices()[:count])

    def local(shared, own):
        return jax.tree.map(lambda x: x[None], fun(shared, jax.tree.map(lambda x: x[0], own)))

    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    mapped = jax.shard_map(local, mesh=mesh, check_vma=how != "unchecked", **specs)
    placed = jax.NamedSharding(mesh, P("data"))
    return jax.jit(lambda s, own: mapped(s, jax.device_put(own, placed)), compiler_options=options)


@pytest.fixture(params=["pmap", "auto", "explicit", "unchecked"])
def how(request):
    return request.param


@pytest.mark.parametrize(
    ("strategy", "expected"), [("synchronous", [2, 2]), ("overlapped", [2, 2]), ("no_sync", [1, 3])]
)
def test_local_gradients_of_1_and_3(how, strategy, expected):
    fun = synced_value_and_grad(lambda w, x: (w * x, x), "data", strategy, has_aux=True)
    (value, aux), grad = on_devices(fun, how)(1.0, jnp.array([1.0, 3.0]))
    assert (value.tolist(), grad.tolist(), aux.tolist()) == (expected, expected, [1, 3])


@pytest.mark.parametrize("strategy", SYNCED)
def test_devices_count_by_their_weight_and_not_at_all_with_none(how, strategy):
    fun = synced_value_and_grad(lambda w, own: Loss(w * own[0], own[1]), "data", strategy)
    value, grad = on_devices(fun, how, 3)(1.0, jnp.array([[4.0, 1], [0, 3], [jnp.nan, 0]]))
    assert value.tolist() == grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("strategy", SYNCED)
def test_the_losss_own_collectives_are_weighted_too(how, strategy):
    x, weight = normal(2), jnp.array([1.0, 3.0])

    def local(w, own):
        return Loss(jnp.sin(w * own[0] - jax.lax.pmean(jnp.exp(w * own[0]), "data")), own[1])

    def whole(w):
        return (jnp.sin(w * x - jnp.exp(w * x).mean()) * weight).sum() / 4

    grad = on_devices(synced_value_and_grad(local, "data", strategy), how)(0.5, (x, weight))[1]
    np.testing.assert_allclose(grad, jax.grad(whole)(0.5), rtol=1e-5)


def test_a_loss_that_is_averaged_already_stays_right(how):
    fun = synced_value_and_grad(lambda w, x: jax.lax.pmean(w * x, "data"), "data")
    assert on_devices(fun, how)(1.0, jnp.array([1.0, 3.0]))[1].tolist() == [2, 2]


@pytest.mark.parametrize("strategy", SYNCED)
def test_several_axes_give_results_that_are_typed_as_replicated(strategy):
    mesh, axes = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2), ("a", "b")
    fun = synced_value_and_grad(scanned_loss, axes, strategy)
    args = jnp.stack(weights(3)).astype(jnp.bfloat16), normal(8, 32)
    ours = jax.jit(jax.shard_map(fun, mesh=mesh, in_specs=(P(), P(axes)), out_specs=P()))(*args)
    assert ours[1].dtype == jnp.bfloat16
    assert error(ours, jax.value_and_grad(scanned_loss)(*args)) < 0.01


def compiled(loss, strategy, params, x, **keywords):
    fun = synced_value_and_grad(loss, "data", strategy, **keywords)
    options, x = jaxckpt.compiler_options(sync=strategy), x.reshape(2, -1, 32)
    program = on_devices(fun, "auto", options=options).lower(params, x).compile()
    return program, jax.tree.map(lambda g: g[0], program(params, x)[1])


def test_the_three_strategies_are_three_programs():
    loss, *args = deep(rows=16)
    programs = {
        strategy: compiled(loss, strategy, *args, bucket_size="8KiB")[0]
        for strategy in (*SYNCED, "no_sync")
    }
    assert not collectives(programs["no_sync"])

    def order(strategy):  # R for a reduction of gradients, and m for a matmul.
        entry = programs[strategy].as_text().split("ENTRY")[1].splitlines()
        kinds = {"R": r"\[(2048|32,32)\].* all-reduce\(", "m": r'op_name="[^"]*dot_general"'}
        return "".join(k for line in entry for k, p in kinds.items() if re.search(p, line))

    assert re.fullmatch("m+R", order("synchronous"))
    assert order("overlapped").count("R") == 4
    assert "m" in order("overlapped").split("R")[1]


def test_buckets_fill_in_the_order_of_the_backward_pass():
    def loss(params, x):
        return deep_loss([params[name] for name in "bdac"], x)

    params = dict(zip("abcd", weights(4), strict=True))
    fun = synced_value_and_grad(loss, "data", "overlapped", bucket_size="8KiB")
    jaxpr = jax.make_jaxpr(fun, axis_env=[("data", 2)])(params, normal(4, 32)).jaxpr
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def bucket(var):
        eqn = makers[var]
        return jaxpr.eqns.index(eqn) if eqn.primitive.name == "psum" else bucket(eqn.invars[0])

    a, b, c, d = map(bucket, jaxpr.outvars[1:])
    assert c == a < d == b


@pytest.mark.parametrize("recompute", ["plain", "remat", "plan", "least"])
def test_scanned_layers_are_reduced_once_and_inside_the_loop(recompute):
    params, x = jnp.stack(weights(37)) / 4, normal(512, 32)
    plan = functools.partial(jaxckpt.plan, scanned_loss, params, x[:256])
    loss = {
        "plain": lambda: scanned_loss,
        "remat": lambda: jaxckpt.remat(jax.checkpoint(scanned_loss), "checkpointing"),
        "plan": lambda: plan(budget="2MiB").fn,
        "least": lambda: plan(budget="min").fn,
    }[recompute]()
    program, grads = compiled(loss, "overlapped", params, x)
    assert error(grads, jax.grad(scanned_loss)(params, x)) < 1e-4
    assert params.size <= reduced_values(program) <= params.size + 2
    # At "min" the scan runs in slices, and a layer's gradient is whole only after the last one.
    in_loop = {found.in_loop for found in collectives(program) if found.values > 2}
    assert in_loop == {recompute != "least"}


def test_stacked_weights_that_are_also_used_elsewhere_are_reduced_whole():
    def loss(params, x):
        return scanned_loss(params, layer(x, params[0]))

    params, x = jnp.stack(weights(3)), normal(8, 32)
    assert error(compiled(loss, "overlapped", params, x)[1], jax.grad(loss)(params, x)) < 1e-5


def accumulated(tx, how, grads, weights):
    """The updates and the skips on each device, for `grads[device][microstep]`."""

    def run(params, own):
        def microstep(state, call):
            updates, state = tx.update(call[0], state, params, weight=call[1])
            return state, updates

        state, updates = jax.lax.scan(microstep, tx.init(params), own)
        return updates, state.skipped

    own = jnp.array(grads, jnp.float32), jnp.array(weights, jnp.float32)
    return jax.tree.map(np.ndarray.tolist, jax.device_get(on_devices(run, how)(0.0, own)))


@pytest.mark.parametrize(("strategy", "expected"), [("average", -2), ("standard", -16)])
def test_accumulate_sums_over_devices(how, strategy, expected):
    tx = accumulate(optax.sgd(1.0, 0.9), 2, strategy, axis_name="data")
    updates, _ = accumulated(tx, how, [[4, 0], [3, 6]], [[1, 4], [2, 1]])
    assert updates == [[0, expected]] * 2


@pytest.mark.parametrize("steps", [1, 2])
def test_all_devices_skip_together(how, steps):
    tx = accumulate(optax.sgd(1.0), steps, axis_name="data")
    updates, skipped = accumulated(tx, how, [[1, 1, 1, 1], [3, np.nan, 3, 3]], np.ones((2, 4)))
    assert (updates, skipped) == ([[-2, 0, -2, -2] if steps == 1 else [0, 0, 0, -2]] * 2, [1, 1])


def test_accumulate_reduces_only_when_the_window_closes_and_keeps_parameters_replicated():
    tx, mesh = accumulate(optax.adam(1.0), 2, axis_name="data"), jax.make_mesh((4,), ("data",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    def step(params, grads, flush):
        return params + tx.update(grads, tx.init(params), params, flush=flush)[0]

    grads = jax.device_put(jnp.ones(32), jax.NamedSharding(mesh, P("data")))
    program = step.lower(jnp.zeros(8), grads, True).compile()
    assert [found.in_loop for found in collectives(program)] == [True]
    chex.assert_trees_all_close(program(jnp.zeros(8), grads, True), -np.ones(8), rtol=1e-4)


def test_a_state_with_a_device_axis_carries_the_window_between_calls(how):
    tx = accumulate(optax.sgd(1.0, 0.5), 2, axis_name="data")
    step = on_devices(lambda params, own: tx.update(own[0], own[1], params), how)
    state = jax.tree.map(lambda x: jnp.stack([x, x]), tx.init(0.0))
    _, state = step(0.0, (jnp.array([1.0, 2.0]), state))
    assert step(0.0, (jnp.array([3.0, 6.0]), state))[0].tolist() == [-3, -3]


def test_an_axis_that_is_not_bound_is_explained():
    with pytest.raises(jaxckpt.ConfigError, match=r"'batch' is not bound \(bound here: 'data'\)"):
        on_devices(synced_value_and_grad(jnp.multiply, "batch"), "auto")(1.0, jnp.ones(2))
    tx = accumulate(optax.sgd(1.0), 2, axis_name="data")
    with pytest.raises(jaxckpt.ConfigError, match=r"^accumulate: .*'data' is not bound.*pmap"):
        tx.update(1.0, tx.init(1.0))
