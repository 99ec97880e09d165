import gc
import math
import shutil
import threading
import weakref
from concurrent import futures

import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import Config, SnapshotError
from jaxckpt._snapshots.shelves import MemoryShelf
from jaxckpt._step.driver.recording import Recorder
from tests.test_snapshot_files import python


def recorder_of(every, **fields):
    return Recorder(Config(**{"snapshots": {}, "snapshot_every": every} | fields))


def offer(recorder, step, norm=1.0, skipped=False):
    recorder.make_room()
    grads = jnp.asarray(np.float32([norm]))
    recorder.offer({"w": grads}, norm, np.bool_(skipped), np.int32(step))
    return weakref.ref(grads)


class Unready:
    """A step count that the device has not produced yet."""

    def __init__(self):
        self.ready = threading.Event()

    def __array__(self, dtype=None, copy=None):
        assert self.ready.wait(60)
        return np.array(1)


def test_it_records_intervals_skips_and_spikes():
    recorder = recorder_of(4)
    store = recorder.store
    for step, norm in enumerate([1, 1, 1, 1, 1], 1):
        offer(recorder, step, norm)
    offer(recorder, 5, math.nan, skipped=True)
    offer(recorder, 6, 3.0)  # Not above 3 times the mean of 1.
    offer(recorder, 7, 4.5)  # Above 3 times the mean of 8 / 6.
    offer(recorder, 8)
    recorded = [(each.step, each.reason) for each in store.checkpoints]
    assert recorded == [(4, "interval"), (5, "skipped"), (7, "spike"), (8, "interval")]
    assert store.replay(2)["w"] == 4.5
    assert store.stats().nonfinite == {1: ["w"]}


def test_the_first_updates_are_no_spikes():
    recorder = recorder_of(100)
    for step in range(1, 6):
        offer(recorder, step, 10.0**step)
    assert recorder.store.checkpoints == []


def test_offering_never_waits_and_room_is_one_gradient():
    recorder, first, second = recorder_of(1), Unready(), Unready()
    grads = jnp.ones(3)
    recorder.offer(grads, 1.0, False, first)
    alive = weakref.ref(grads)
    del grads
    recorder.make_room()
    recorder.offer(jnp.ones(3), 1.0, False, second)
    with futures.ThreadPoolExecutor(1) as trainer:
        room = trainer.submit(recorder.make_room)
        assert not futures.wait([room], 0.1).done
        first.ready.set()
        room.result()
    assert alive() is None
    second.ready.set()
    assert len(recorder.store.checkpoints) == 2


def test_a_slow_disk_holds_up_training_only_at_two_host_copies(monkeypatch):
    disk, write = threading.Event(), MemoryShelf.write
    monkeypatch.setattr(MemoryShelf, "write", lambda *args: disk.wait(60) and write(*args))
    recorder = recorder_of(10)
    alive = [offer(recorder, step) for step in range(1, 32)]
    assert all(ref() is None for ref in alive[:29])
    with futures.ThreadPoolExecutor(1) as trainer:
        assert not futures.wait([trainer.submit(recorder.make_room)], 0.1).done
        disk.set()
    assert [each.step for each in recorder.store.checkpoints] == [10, 20, 30]


def test_the_directory_waits_until_it_is_needed_and_is_freed_with_the_recorder(tmp_path):
    recorder = recorder_of(2, snapshot_directory=tmp_path / "grads")
    assert not (tmp_path / "grads").exists()
    offer(recorder, 1)
    assert recorder.store.latest() is None
    offer(recorder, 2)
    assert recorder.store.latest().id == 0
    recorder = recorder_of(2, snapshot_directory=tmp_path / "grads")
    offer(recorder, 4)
    assert recorder.store.latest().id == 1


def test_a_failed_write_is_raised_once_and_recording_goes_on(tmp_path):
    recorder = recorder_of(1, snapshot_directory=(path := tmp_path / "grads"))
    recorder.make_room()
    shutil.rmtree(path)
    path.write_text("in the way")
    offer(recorder, 1)
    futures.wait([recorder._queue._last])
    with pytest.raises(SnapshotError, match=r"not recorded.*grads"):
        recorder.make_room()
    path.unlink()
    offer(recorder, 2)
    assert [each.step for each in recorder.store.checkpoints] == [2]


def test_recording_uses_the_pool_and_leaves_what_is_pending():
    recorder = recorder_of(1, memory={"pool_frequency_threshold": 1})
    recorder.store.accumulate({"mine": np.ones(9)})
    for step in range(1, 4):
        alive = offer(recorder, step)
        assert list(recorder.store.latest().leaves) == ["w"]
    gc.collect()
    assert alive() is None
    assert (recorder.store.stats().pool_hits, recorder.store.pending) == (2, ["mine"])


LEAVING = """
import sys, time, numpy as np, jaxckpt
from jaxckpt._step.driver.recording import Recorder
class Late:
    def __array__(self, dtype=None, copy=None):
        time.sleep(0.3)
        return np.array(1)
for directory in sys.argv[1:]:
    recorder = Recorder(jaxckpt.Config(snapshots={}, snapshot_directory=directory))
    recorder.offer(np.ones(2**22, np.float32), 1.0, True, Late())
sys.stderr = sys.stdout
"""


def test_at_exit_the_queue_is_finished_and_a_failure_is_told(tmp_path):
    (tmp_path / "file").touch()
    with python(LEAVING, tmp_path / "grads", tmp_path / "file") as process:
        assert "A gradient was not recorded" in process.communicate(timeout=120)[0]
    assert recorder_of(1, snapshot_directory=tmp_path / "grads").store.latest().norm == 2**11
