import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jaxckpt import SnapshotError
from jaxckpt._snapshots.disk import Disk
from jaxckpt._snapshots.store import GradientCheckpointer
from tests.stand_in import new_bucket
from tests.test_snapshots import f32, save

ROOT = Path(__file__).parent.parent


def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def folder(tmp_path):
    """Three snapshots: all 0, all 1 and all 2."""
    with GradientCheckpointer(directory=tmp_path / "grads") as store:
        for n in range(3):
            save(store, {"w": np.full(5000, n, np.float32)})
    return tmp_path / "grads"


def test_a_later_writer_carries_on_and_keeps_other_files(folder):
    others = [folder / name for name in ("notes.txt", "0", "jaxckpt-1", ".jaxckpt-mine.tmp")]
    for path in others:
        path.write_text("mine")
    with GradientCheckpointer({"max_checkpoints": 1}, folder) as store:
        checkpoint = save(store, f32(1))
    assert (checkpoint.id, checkpoint.step) == (3, 4)
    assert store.checkpoints == [checkpoint]
    assert [path.read_text() for path in others] == ["mine"] * 4


def test_a_second_writer_is_refused_but_may_read(folder):
    first, second = GradientCheckpointer(None, folder), GradientCheckpointer(None, folder)
    save(first, f32(3))
    with pytest.raises(SnapshotError, match="Another writer"):
        save(second, f32(4))
    assert second.replay(3) == 3
    first.close()
    assert second.replay(second.flush().id) == 4


@pytest.mark.parametrize("file", ["manifest.json", "0-0.safetensors"])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "remove"])
def test_damage_names_the_snapshot_and_spares_the_others(folder, file, damage):
    data = bytearray((path := folder / "jaxckpt-00000001" / file).read_bytes())
    if damage == "flip":
        data[len(data) // 2] ^= 1
    path.write_bytes({"cut": data[:-3], "empty": b""}.get(damage, data))
    if damage == "remove":
        path.unlink()
    store = GradientCheckpointer(None, folder)
    with pytest.raises(SnapshotError, match=r"Snapshot 1 .* damaged"):
        store.replay(1)
    assert store.diff(0, 2) == {"w": pytest.approx(2 * 5000**0.5)}
    assert store.stats().damaged == ([1] if file == "manifest.json" else [])
    assert save(store, f32(1)).id == 3


@pytest.mark.parametrize("id", [0, 2])
def test_a_newer_format_is_refused_by_name_and_not_evicted(folder, id):
    path = folder / f"jaxckpt-{id:08}" / "manifest.json"
    path.write_text(json.dumps({"format": "jaxckpt-snapshot", "version": 2}))
    store = GradientCheckpointer({"max_checkpoints": 1}, folder)
    for call in lambda: store.replay(id), lambda: store.checkpoints, lambda: save(store, f32(1)):
        with pytest.raises(SnapshotError, match="jaxckpt-snapshot version 2"):
            call()
    assert path.exists()


def test_version_1_keeps_opening(tmp_path):
    """These files must never be written again: they stand for those that users have."""
    shutil.copytree(ROOT / "tests" / "snapshot_format_1", tmp_path / "old")
    store = GradientCheckpointer(None, tmp_path / "old")
    back = store.replay(0)
    np.testing.assert_array_equal(back["layers"][0]["a/b"], np.arange(2000, dtype=np.float32))
    assert back["half"].dtype.name == "bfloat16"
    np.testing.assert_array_equal(back["half"].astype(float), [1.5, np.nan])
    assert (store.latest().created_at, store.latest().nonfinite) == (1000, ["half"])


# The marker and the directory, then the part, the manifest, their folder and the directory again.
@pytest.mark.parametrize("room", range(6))
def test_a_full_disk_loses_nothing(folder, monkeypatch, room):
    store = GradientCheckpointer({"max_checkpoints": 3, "clip_norm": 1}, folder)
    store.accumulate(f32(3, 4))
    before, calls = sorted(folder.glob("jaxckpt-*")), []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SnapshotError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        store.flush()
    assert sorted(folder.glob("jaxckpt-*")) == before
    assert store.flush().raw_norm == 5
    np.testing.assert_allclose(store.replay(3), [0.6, 0.8])


def test_a_snapshot_that_cannot_be_taken_back_is_not_also_pending(folder, monkeypatch):
    store = GradientCheckpointer(None, folder)
    marker = folder / ".jaxckpt-00000003.tmp"

    def failing_once_published(call):
        def fail(*args):
            if (folder / "jaxckpt-00000003").exists() and not marker.exists():
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return call(*args)

        return fail

    monkeypatch.setattr(os, "fsync", failing_once_published(os.fsync))
    monkeypatch.setattr(Disk, "create", failing_once_published(Disk.create))
    assert store.replay(save(store, f32(1)).id) == 1
    assert store.pending == []


def test_a_flush_makes_no_second_copy(tmp_path):
    grads = np.random.default_rng(0).random(2**25, np.float32)
    tracemalloc.start()
    save(GradientCheckpointer({"clip_norm": 1}, tmp_path), grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grads.nbytes < peak < 1.6 * grads.nbytes


def test_a_mount_that_cannot_rename_holds_snapshots(folder, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))  # As Cloud Storage FUSE does.

    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    with GradientCheckpointer({"max_checkpoints": 1}, folder) as store:
        assert store.replay(save(store, f32(7)).id) == 7
    assert [path.name for path in folder.glob("*jaxckpt-*")] == ["jaxckpt-00000003"]


def test_a_hidden_folder_that_an_earlier_release_left_is_cleared(folder):
    shutil.copytree(folder / "jaxckpt-00000002", folder / ".jaxckpt-00000003.tmp")
    store = GradientCheckpointer(None, folder)
    assert (save(store, f32(7)).id, store.replay(3)) == (3, 7)
    assert not list(folder.glob(".*.tmp"))


def test_evicting_a_link_leaves_what_it_names(folder, tmp_path):
    (link := folder / "jaxckpt-00000000").rename(tmp_path / "kept")
    link.symlink_to(tmp_path / "kept")
    save(GradientCheckpointer({"max_checkpoints": 3}, folder), f32(7))
    assert not link.exists() and (tmp_path / "kept" / "manifest.json").exists()


# It stops before each change to the directory, which is then just what a kill would leave.
STOPPING_WRITER = """
import sys, numpy as np
from jaxckpt._snapshots.store import GradientCheckpointer
import os, signal
def stop(event, args):
    creates = event == "open" and args[1] == "x"
    if creates or event in ("os.mkdir", "os.remove", "os.rmdir"):
        print(returned, flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
store, returned = GradientCheckpointer({"max_checkpoints": 3}, sys.argv[1]), 2
sys.addaudithook(stop)
for n in range(3, 99):
    store.accumulate({"w": np.full(5000, n, np.float32)})
    returned = store.flush().id
"""


@pytest.mark.skipif(os.name != "posix", reason="It needs SIGSTOP.")
def test_a_kill_at_any_moment_loses_nothing_and_shows_no_half(folder):
    reader = GradientCheckpointer(None, folder)
    with python(STOPPING_WRITER, folder) as writer:
        try:
            for line in writer.stdout:
                os.waitpid(writer.pid, os.WUNTRACED)
                returned, ids = int(line), [each.id for each in reader.checkpoints]
                assert returned in ids and len(ids) >= 3 and not reader.stats().damaged
                assert all((reader.replay(id)["w"] == id).all() for id in ids)
                if returned == 4 and any(folder.glob("jaxckpt-00000005/*.safetensors")):
                    break
                writer.send_signal(signal.SIGCONT)
            with pytest.raises(SnapshotError, match="Another writer"):
                save(reader, f32(1))
        finally:
            writer.kill()
    assert reader.flush().id == 5
    assert not list(folder.glob(".*.tmp"))


PEER = """
import sys, jax, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
folder, port, me = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address
)
from jaxckpt import Config, SnapshotError
from jaxckpt._snapshots.store import GradientCheckpointer
from jaxckpt._step.driver.recording import Recorder
import tests.stand_in

def spread(x, *spec):
    sharding = NamedSharding(Mesh(jax.devices(), "data"), P(*spec))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

w = np.float32([[1, 0], [0, 1], [2, 0], [0, 1]])
grads = {"w": spread(w, "data"), "b": spread(np.float32([3]))}
for directory in None, folder + "/flushed":
    store = GradientCheckpointer({"clip_norm": 2}, directory)
    store.accumulate(grads)
    checkpoint = store.flush()
    assert (checkpoint.raw_norm, checkpoint.norm) == pytest.approx((4, 2))
    for shard in store.replay(0, grads)["w"].addressable_shards:
        np.testing.assert_allclose(shard.data, w[shard.index] / 2, 1e-6)
    if directory is None:
        pytest.raises(SnapshotError, store.replay, 0).match("only its own shards")

def full(*args):
    raise OSError(28, "No space left on device")

store.accumulate(grads)
if me == 1:
    store._archive.shelf.write = full
pytest.raises(SnapshotError, store.flush).match("No space left")
assert store.pending == ["b", "w"]

recorder = Recorder(Config(snapshots={}, snapshot_every=2, snapshot_directory=folder + "/recorded"))
for step in range(1, 5):
    skipped = spread(np.array([False, False, False, step == 3]), "data")
    recorder.make_room()
    recorder.offer(grads, spread(np.array(4.0, np.float32)), skipped, step)
"""


@pytest.mark.slow
@pytest.mark.parametrize("in_bucket", [False, True])
def test_two_processes_write_one_snapshot_and_finish_at_exit(tmp_path, monkeypatch, in_bucket):
    root = new_bucket(tmp_path, monkeypatch) if in_bucket else tmp_path
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with python(PEER, root, port, 0) as first, python(PEER, root, port, 1) as second:
        try:
            assert (first.wait(120), second.wait(120)) == (0, 0)
        finally:
            first.kill(), second.kill()
    flushed = GradientCheckpointer(None, f"{root}/flushed")
    assert [(each.id, each.stored_bytes) for each in flushed.checkpoints] == [(0, 9 * 4)]
    recorded = GradientCheckpointer(None, f"{root}/recorded")
    assert [each.step for each in recorded.checkpoints] == [2, 3, 4]
    np.testing.assert_equal(recorded.replay(2), {"w": [[1, 0], [0, 1], [2, 0], [0, 1]], "b": [3]})
