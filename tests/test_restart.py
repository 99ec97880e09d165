"""A restart searches nothing and compiles nothing, and never gets a stale program."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt._search import cache as store
from jaxckpt._targets.target import Target
from tests.models import normal
from tests.restarted import counting
from tests.worker import results_of, two_processes

W, X = normal(8, 256) / 8, normal(1024, 8)


def loss(w, x):
    return jnp.sin(jnp.tanh(x @ w)).mean()


def start(loss=loss, rate=1.0, **fields):
    """What a new process would do: its counts, and the weights after one step."""
    step = jaxckpt.train_step(loss, optax.sgd(rate), **{"budget": "700KiB"} | fields)
    state = step.init(W, batch=None)
    with counting() as counts:
        step.compile(state, X)
    return counts, step(state, X)[0].params


def assert_follows(loss, weights, rate=1.0):
    np.testing.assert_allclose(weights, W - rate * jax.grad(loss)(W, X), atol=1e-6)


@pytest.mark.parametrize("budget", ["700KiB", "min", "device", None])
def test_a_restart_searches_and_compiles_nothing(budget):
    (first, _), (second, weights) = start(budget=budget), start(budget=budget)
    assert first["compilations"] and not second
    assert_follows(loss, weights)


def test_a_restart_of_a_tuned_step_searches_nothing_even_if_the_plain_program_fits():
    (first, _), (second, weights) = (start(budget="device", tune=True) for _ in range(2))
    assert first["searches"] and not second
    assert_follows(loss, weights)


def test_a_restart_reports_the_same_plan():
    first = jaxckpt.plan(loss, W, X, budget="400KiB")
    with counting() as counts:
        text = str(jaxckpt.plan(loss, W, X, budget="400KiB"))
    assert text == str(first) and not counts


@pytest.mark.parametrize("kind", ["number", "array", "rule", "operation"])
def test_a_changed_loss_gets_its_own_program(kind):
    def loss_with(n):
        array = np.full(256, n if kind == "array" else 1, np.float32)

        @jax.custom_vjp
        def same(x):
            return x

        same.defvjp(lambda x: (x, None), lambda _, g: (g * (n if kind == "rule" else 1),))
        last = jnp.cos if (kind, n) == ("operation", 2) else jnp.sin
        return lambda w, x: last(same(x @ w) * array * (n if kind == "number" else 1)).mean()

    for n in (1, 2, 1):
        assert_follows(loss_with(n), start(loss_with(n))[1])


def test_two_runs_that_differ_in_a_number_both_restart_at_once():
    start(rate=1.0), start(rate=0.5)
    for rate in (1.0, 0.5):
        counts, weights = start(rate=rate)
        assert not counts
        assert_follows(loss, weights, rate)


def test_a_changed_setting_gets_its_own_program():
    start()
    assert optax.tree.norm(start(clip_norm=1e-3)[1] - W) == pytest.approx(1e-3, rel=1e-2)
    assert start(budget="300KiB")[0]["searches"]


@pytest.mark.parametrize("change", ["XLA flag", "JAX flag", "JAX", "jaxckpt"])
def test_a_changed_flag_or_version_plans_anew(change, monkeypatch):
    start()
    if change == "XLA flag":
        monkeypatch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} --xla_cpu_enable_fast_math=1")
    elif change == "JAX":
        monkeypatch.setattr(jax, "__version__", "9")
        monkeypatch.setattr("jax._src.cache_key.jaxlib_version_str", "9")
    elif change == "jaxckpt":
        monkeypatch.setattr(store, "_code_version", lambda: "9")
    with jax.default_matmul_precision("highest" if change == "JAX flag" else None):
        counts = start()[0]
    assert counts["searches"] and counts["compilations"]


def test_the_devices_budget_plans_anew_only_if_it_has_changed_much(monkeypatch):
    searches = []
    for free in (700_000, 710_000, 200_000, 10**8, 10**9):
        monkeypatch.setattr(Target, "memory_limit", lambda *_, free=free: free)
        with counting() as counts:
            plan = jaxckpt.plan(loss, W, X)
        assert plan.peak_bytes <= free and (plan.fn is loss) == (free > 10**7)
        searches.append(bool(counts["searches"]))
    assert searches == [True, False, True, False, False]


def test_the_users_own_cache_gets_the_programs(tmp_path, cache):
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    own = {
        "compilation_cache_dir": str(tmp_path / "own"),
        "persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[f"jax_{name}"] for name in own}
    try:
        for name, value in own.items():
            jax.config.update(f"jax_{name}", value)
        reset_cache()
        assert start()[0] and not start()[0]
    finally:
        for name, value in before.items():
            jax.config.update(f"jax_{name}", value)
        reset_cache()
    assert list((tmp_path / "own").glob("jit_train_step*"))
    assert dict(start()[0]) == {"compilations": 1}


def test_no_program_is_kept_if_jaxs_cache_is_turned_off():
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert start()[0]["compilations"] and start()[0]["compilations"]
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


def test_the_cache_is_private_and_trusts_no_file_that_others_can_write(cache):
    start()
    assert not any(stat.S_IMODE(x.stat().st_mode) & 0o077 for x in (cache, *cache.iterdir()))
    for file in cache.iterdir():
        file.chmod(0o666)
    assert start()[0]["searches"] and not start()[0]


def test_the_cache_drops_what_was_used_longest_ago_and_no_other_file(cache, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    keys = [store.digest(n) for n in range(4)]
    for age, key in enumerate(keys[:3]):
        store.write(key, bytes(1000))
        os.utime(*cache.glob(f"{key}*"), (age, age))
    (cache / "notes.txt").write_bytes(bytes(5000))
    store.read(keys[0])
    store.write(keys[3], bytes(1000))
    store.write(store.digest("too large"), bytes(4000))
    assert [store.read(key) is not None for key in keys] == [True, False, True, True]
    assert (cache / "notes.txt").exists() and len(list(cache.iterdir())) == 4


def test_a_reader_sees_a_whole_entry_while_others_write():
    key = store.digest("one")

    def write_and_read(n):
        store.write(key, bytes([n]) * 100_000)
        return store.read(key)

    with ThreadPoolExecutor(4) as pool:
        assert all(len(x) == 100_000 == x.count(x[0]) for x in pool.map(write_and_read, range(64)))


def test_a_full_disk_costs_only_time(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store, "_checksum", full)
        assert_follows(loss, start()[1])
    assert not list(cache.iterdir())


def run_processes(caches):
    with two_processes("tests.restarted", caches) as workers:
        return [results_of(worker) for worker in workers]


@pytest.mark.slow
def test_two_processes_restart_at_once_and_both_search_if_one_has_lost_its_cache(tmp_path):
    first, again, replaced = (run_processes([tmp_path / "a", tmp_path / x]) for x in "bbc")
    assert all(counts["searches"] for counts, _ in first + replaced)
    assert [counts for counts, _ in again] == [{}, {}]
    for file in (tmp_path / "c").iterdir():
        if b"_Record" not in file.read_bytes():  # The decision stays, and the programs go.
            file.unlink()
    evicted = run_processes([tmp_path / "a", tmp_path / "c"])
    assert [counts for counts, _ in evicted] == [{"compilations": 1}] * 2
    assert len({tuple(losses) for _, losses in first + again + replaced + evicted}) == 1
