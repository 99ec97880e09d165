"""Snapshots under a URL. No test reaches a real bucket."""

import itertools
import json
import signal
import sys
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt import ConfigError, GradientCheckpointer, SnapshotError
from jaxckpt._cli.main import main
from jaxckpt._snapshots.shelves import DirectoryShelf
from tests.stand_in import StandIn, new_bucket, objects
from tests.test_snapshot_deletion import before_the_next
from tests.test_snapshot_files import ROOT, python
from tests.test_snapshots import f32, save


@pytest.fixture
def url(tmp_path, monkeypatch):
    return new_bucket(tmp_path, monkeypatch)


def contents(url):
    """Each snapshot's one value, as a new reader finds them. None may be damaged."""
    reader = GradientCheckpointer(None, url)
    assert reader.stats().damaged == []
    return {each.id: reader.replay(each.id).item() for each in reader.checkpoints}


def objects_of(*ids):
    files = "0-0.safetensors", "manifest.json"
    return [f"bucket/grads/jaxckpt-{id:08}/{file}" for id in ids for file in files]


def around_changes(patch, wrapper):
    """Makes each change to the bucket a call of `wrapper(change)`."""
    for name in "pipe_file", "rm_file":
        method = getattr(StandIn, name)

        def wrapped(*args, method=method, **kwargs):
            return wrapper(lambda: method(*args, **kwargs))

        patch.setattr(StandIn, name, wrapped)


def test_a_bucket_keeps_the_newest_and_its_other_objects(url):
    StandIn().pipe_file("bucket/grads/notes.txt", b"mine", "create")
    reader = GradientCheckpointer(None, url + "/")
    for n in range(4):
        with GradientCheckpointer({"max_checkpoints": 2}, url) as store:
            checkpoint = save(store, f32(10 * n))
        assert (reader.latest(), checkpoint.id, checkpoint.step) == (checkpoint, n, n + 1)
    assert contents(url) == {2: 20, 3: 30}
    assert objects() == [*objects_of(2, 3), "bucket/grads/notes.txt"]


def test_version_1_opens_in_a_bucket(url):
    old = ROOT / "tests" / "snapshot_format_1"
    for file in old.glob("*/*"):
        name = f"bucket/grads/{file.parent.name}/{file.name}"
        StandIn().pipe_file(name, file.read_bytes(), "create")
    store = GradientCheckpointer(None, url)
    assert store.latest().checksum == GradientCheckpointer(None, old).latest().checksum
    np.testing.assert_array_equal(store.replay(0)["layers"][0]["a/b"], np.arange(2000))
    assert save(store, f32(1)).id == 1


class Killed(BaseException):
    pass


def raise_at(moment, error, *, lands, lasts):
    """Fails the change with that number, after it `lands` or before, and if it `lasts` the rest."""
    numbers = itertools.count()

    def wrapper(change):
        number = next(numbers)
        if number < moment or (number > moment and not lasts):
            return change()
        if lands:
            change()
        raise error

    return wrapper


# A flush creates a marker and two files and deletes the marker. Eviction then creates a marker,
# and deletes two files, their folder's name and the marker.
CHANGES, PUBLISHING = 9, 3


@pytest.mark.parametrize("moment", range(CHANGES))
def test_a_kill_shows_no_half_and_the_next_writer_clears_up(url, monkeypatch, moment):
    killed = GradientCheckpointer({"max_checkpoints": 1}, url)
    save(killed, f32(0))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        around_changes(patch, raise_at(moment, Killed, lands=False, lasts=True))
        save(killed, f32(10))
    expected = {0: 0} if moment <= PUBLISHING else {0: 0, 1: 10} if moment == 4 else {1: 10}
    assert contents(url) == expected
    with GradientCheckpointer({"max_checkpoints": 1}, url) as restarted:
        id = save(restarted, f32(20)).id
    assert (contents(url), objects()) == ({max(expected) + 1: 20}, objects_of(id))


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("moment", range(CHANGES))
def test_a_failed_request_leaves_the_gradient_stored_or_pending(url, monkeypatch, moment, lands):
    store = GradientCheckpointer({"max_checkpoints": 1}, url)
    save(store, f32(0))
    store.accumulate(f32(10))
    around_changes(monkeypatch, raise_at(moment, RuntimeError("503"), lands=lands, lasts=False))
    if moment <= PUBLISHING:
        with pytest.raises(SnapshotError, match=r"standin://bucket/grads.*503.*still pending"):
            store.flush()
        assert contents(url) == {0: 0}
    assert (store.flush().id, store.pending, contents(url)[1]) == (1, [], 10)


def test_an_upload_that_the_driver_repeats_is_no_conflict(url, monkeypatch):
    around_changes(monkeypatch, lambda change: (change(), change()))
    save(GradientCheckpointer(None, url), f32(7))
    assert contents(url) == {0: 7}


@pytest.mark.skipif(sys.platform == "win32", reason="It signals a thread.")
def test_ctrl_c_waits_for_the_request_that_is_under_way(url, monkeypatch):
    store = GradientCheckpointer(None, url)
    save(store, f32(0))
    numbers, landed = itertools.count(), []

    def interrupt_the_part(change):
        if next(numbers) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        landed.append(change())

    around_changes(monkeypatch, interrupt_the_part)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save(store, f32(10))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert len(landed) == next(numbers)
    assert (contents(url), store.flush().id) == ({0: 0}, 1)


def test_the_newest_writer_takes_over_until_it_closes(url):
    first, second = GradientCheckpointer(None, url), GradientCheckpointer(None, url)
    save(first, f32(0))
    save(second, f32(10))
    with pytest.raises(SnapshotError, match="Another writer has taken over"):
        save(first, f32(20))
    second.close()
    first.flush()
    assert contents(url) == {0: 0, 1: 10, 2: 20}


@pytest.mark.parametrize("moment", ["write", "publish"])
def test_a_writer_that_is_replaced_during_a_flush_spoils_nothing(url, monkeypatch, moment):
    first, second = GradientCheckpointer(None, url), GradientCheckpointer(None, url)
    before_the_next(monkeypatch, moment, lambda: save(second, f32(10)))
    with pytest.raises(SnapshotError, match=r"[Aa]nother writer"):
        save(first, f32(20))
    assert contents(url) == {0: 10}
    first.close()
    first.flush()
    assert contents(url) == {0: 10, 1: 20}


def test_a_writer_carries_on_in_a_bucket_that_was_emptied(url, caplog):
    store = GradientCheckpointer(None, url)
    save(store, f32(0))
    StandIn().rm("bucket/grads", recursive=True)
    save(store, f32(10))
    assert contents(url) == {1: 10}
    assert "The ids lost are 0." in caplog.text


def test_a_step_from_a_config_file_records_what_the_command_reads(url, tmp_path, capsys):
    file = tmp_path / "run.yaml"
    file.write_text(f"snapshots: {{}}\nsnapshot_every: 1\nsnapshot_directory: {url}")
    config = jaxckpt.Config.load(file)
    step = jaxckpt.train_step(lambda p, x: (p["w"] * x).sum(), optax.sgd(1.0), config)
    state = step.init({"w": jnp.ones(1)})
    for x in 3.0, 7.0:
        state, _ = step(state, jnp.array([x]))
    step.snapshots.close()

    def command(action):
        assert main(["snapshots", action, url, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert [each["norm"] for each in command("list")] == [3, 7]
    assert (command("show")["leaves"]["w"]["maximum"], command("diff")) == (7, {"w": 4})
    assert main(["snapshots", "list", url + "-typo"]) == 1
    assert "is not a directory" in capsys.readouterr().err


LEAVING = """
import sys, time, numpy as np, jaxckpt
from concurrent.futures import ThreadPoolExecutor
from jaxckpt._step.driver.recording import Recorder
assert "fsspec" not in sys.modules
from tests.stand_in import StandIn
upload, pool = StandIn.pipe_file, ThreadPoolExecutor(1)
def through_an_executor(*args, **kwargs):  # asyncio looks up a host's address in one.
    time.sleep(0.05)
    pool.submit(upload, *args, **kwargs).result()
StandIn.pipe_file = through_an_executor
recorder = Recorder(jaxckpt.Config(snapshots={}, snapshot_directory=sys.argv[1]))
recorder.make_room()
recorder.offer(np.float32([7]), 1.0, True, 1)
"""


def test_a_recording_reaches_the_bucket_at_exit(url):
    with python(LEAVING, url) as process:
        assert process.wait(120) == 0
    assert contents(url) == {0: 7}


def test_a_bucket_that_cannot_be_used_says_why(url, monkeypatch):
    with pytest.raises(SnapshotError, match=r"standin://typo/grads.*bucket does not exist"):
        save(GradientCheckpointer(None, "standin://typo/grads"), f32(1))

    def no_credentials(*args, **kwargs):
        raise RuntimeError("no credentials")

    monkeypatch.setattr(StandIn, "__init__", no_credentials)
    store = GradientCheckpointer(None, url)  # It does not connect yet.
    for call in store.latest, DirectoryShelf(url).exists, lambda: save(store, f32(1)):
        with pytest.raises(SnapshotError, match=r"standin://bucket/grads.*no credentials"):
            call()


@pytest.mark.parametrize("error", [TimeoutError("503"), PermissionError("403")])
def test_a_request_that_fails_is_not_taken_for_damage(url, monkeypatch, error):
    store, read = GradientCheckpointer(None, url), StandIn.cat_file
    save(store, f32(0))
    save(store, f32(1))

    def failing(self, path):
        if "00000001/" in path:
            raise error
        return read(self, path)

    with monkeypatch.context() as patch:
        patch.setattr(StandIn, "cat_file", failing)
        for call in store.latest, store.stats, lambda: save(store, f32(2)):
            with pytest.raises(SnapshotError, match=f"Snapshot 1 .* could not be fetched: {error}"):
                call()
    assert store.flush().step == 3
    assert contents(url) == {0: 0, 1: 1, 2: 2}


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ConfigError, match=r"driver for 'gs://bucket/grads'.*install gcsfs"):
        GradientCheckpointer(directory="gs://bucket/grads")


@pytest.mark.parametrize(
    ("directory", "says"),
    [
        ("nonesuch://bucket/grads", "no driver"),
        ("simplecache::standin://bucket/grads", "no driver"),
        (" nonesuch://bucket/grads", "no driver"),
        ("standin://", "not a place in a bucket"),
        ("standin://bucket/run-*", "not a place in a bucket"),
        (Path("gs://bucket/grads"), "Give the string 'gs://bucket/grads'"),
        ("a\0b", "not a path"),
        (5, "not a path"),
    ],
)
def test_a_bad_directory_is_refused_at_once(directory, says):
    with pytest.raises(ConfigError, match=says):
        GradientCheckpointer(directory=directory)


@pytest.mark.parametrize("blank", ["", " \t"])
def test_a_blank_directory_is_refused_under_its_own_name(blank):
    with pytest.raises(ConfigError, match=r"^directory: .* is blank.*leave it out"):
        GradientCheckpointer(directory=blank)
    with pytest.raises(ConfigError, match=r"^snapshot_directory: .* is blank.*leave it out"):
        jaxckpt.train_step(jnp.vdot, optax.sgd(1.0), snapshots={}, snapshot_directory=blank)


def test_a_file_url_is_a_local_directory(tmp_path):
    save(GradientCheckpointer(None, f"file://{tmp_path}/grads"), f32(7))
    assert contents(tmp_path / "grads") == {0: 7}


def test_a_marker_that_stays_in_silence_loses_no_flush(url, monkeypatch):
    store = GradientCheckpointer(None, url)
    with monkeypatch.context() as patch, pytest.raises(SnapshotError, match="still pending"):
        patch.setattr(StandIn, "rm_file", lambda *_: None)
        save(store, f32(7))
    store.flush()
    assert contents(url) == {0: 7}
