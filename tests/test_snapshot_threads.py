"""One store, used from several threads."""

import contextlib
import threading
from concurrent import futures

import numpy as np
import pytest

from jaxckpt import SnapshotError
from jaxckpt._snapshots.shelves import DirectoryShelf, MemoryShelf
from jaxckpt._snapshots.store import GradientCheckpointer
from tests.test_recording import offer, recorder_of
from tests.test_snapshots import f32, save


@pytest.fixture(params=["memory", "disk"])
def directory(request, tmp_path):
    return tmp_path / "grads" if request.param == "disk" else None


@pytest.fixture
def gate(monkeypatch):
    """Holds a flush just before it publishes. `reached` says so, and `opened` lets it go on."""
    reached, opened = threading.Event(), threading.Event()
    for shelf in MemoryShelf, DirectoryShelf:

        def held(self, id, publish=shelf.publish):
            reached.set()
            assert opened.wait(60)
            publish(self, id)

        monkeypatch.setattr(shelf, "publish", held)
    yield reached, opened
    opened.set()


def together(*jobs):
    with futures.ThreadPoolExecutor(len(jobs)) as pool:
        return [job.result() for job in [pool.submit(job) for job in jobs]]


def beside_a_flush(store, gate, call):
    """The future of `call`, which starts while a flush is held."""
    reached, opened = gate
    with futures.ThreadPoolExecutor(2) as pool:
        flush = pool.submit(store.flush)
        assert reached.wait(60)
        other = pool.submit(call)
        futures.wait([other], 0.1)  # Its chance to cut in. A call that waits passes either way.
        opened.set()
    assert flush.result().id == 0
    return other


def test_no_term_of_a_sum_is_lost():
    store, ones = GradientCheckpointer(), np.ones(300_000, np.float32)
    together(*[lambda: [store.accumulate(ones) for _ in range(100)]] * 4)
    assert store.flush().step == 400
    np.testing.assert_array_equal(store.replay(0), 400 * ones)


def test_a_gradient_that_arrives_during_a_flush_goes_to_the_next(directory, gate):
    store = GradientCheckpointer(None, directory)
    store.accumulate(f32(1))
    beside_a_flush(store, gate, lambda: store.accumulate(f32(10))).result()
    assert store.flush().step == 2
    assert (store.replay(0), store.replay(1)) == (1, 10)


def test_two_flushes_store_a_gradient_once(directory, gate):
    store = GradientCheckpointer(None, directory)
    store.accumulate(f32(1))
    with pytest.raises(SnapshotError, match="nothing is pending"):
        beside_a_flush(store, gate, store.flush).result()
    assert len(store.checkpoints) == 1


def test_close_keeps_the_lock_until_a_flush_has_ended(tmp_path, gate):
    store, successor = GradientCheckpointer(None, tmp_path), GradientCheckpointer(None, tmp_path)
    store.accumulate(f32(1))

    def close_and_look():
        store.close()
        return successor.checkpoints

    assert len(beside_a_flush(store, gate, close_and_look).result()) == 1
    assert save(successor, f32(2)).id == 1


def test_every_method_at_once_beside_a_recorder(directory):
    recorder = recorder_of(1, snapshots={"max_checkpoints": 999}, snapshot_directory=directory)
    store, ones = recorder.store, np.ones(20_000, np.float32)
    save(store, {"a": ones, "b": ones})

    def accumulate():
        for _ in range(40):
            store.accumulate({"a": ones, "b": ones})

    def flush():
        for _ in range(15):
            store.accumulate({"a": ones, "b": ones})
            with contextlib.suppress(SnapshotError):  # The other thread may have flushed it.
                store.flush()
            store.close()

    def record():
        for step in range(1, 16):
            offer(recorder, step)

    def look():
        steps = []
        for _ in range(15):
            assert store.pending in ([], ["a", "b"])
            assert store.diff(0, store.latest().id)
            steps.append(store.stats().total_steps)
        assert steps == sorted(steps)

    together(accumulate, accumulate, flush, flush, record, look)
    save(store, {"a": ones, "b": ones})
    kept = store.checkpoints
    assert [each.step for each in kept if each.reason == "interval"] == list(range(1, 16))
    flushed = [store.replay(each.id) for each in kept if each.reason == "flush"]
    assert all(np.array_equal(each["a"], each["b"]) for each in flushed)
    np.testing.assert_array_equal(sum(each["a"] for each in flushed), (2 + 80 + 30) * ones)
    assert store.stats().total_steps == 2 + 80 + 30 + 15
