"""Ctrl-C at any moment leaves each gradient stored or pending, once."""

import itertools
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt._snapshots.shelves import DirectoryShelf, MemoryShelf
from jaxckpt._snapshots.store import GradientCheckpointer
from tests.test_recording import offer, recorder_of
from tests.test_snapshot_files import python
from tests.test_snapshots import f32, save

PACKAGE = str(Path(jaxckpt.__file__).parent)


@pytest.fixture(params=["memory", "disk"])
def fresh(request, tmp_path):
    """Each call gives another empty directory, or None for memory."""
    numbers = itertools.count()
    return lambda: tmp_path / f"grads-{next(numbers)}" if request.param == "disk" else None


def interrupted(call, line):
    """Call with a Ctrl-C at the `line`th of the package's lines to be run. Says if there is one."""
    lines = set()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in lines:
            lines.add(place)
            if len(lines) == line:
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return len(lines) >= line  # Python drops an interrupt in a generator's clean-up.


def at_every_line(attempt):
    """The set of results of `attempt(interrupt)`, with the Ctrl-C at each line in turn."""
    results, reached = set(), [True]
    for line in itertools.count(1):
        results.add(attempt(lambda call, line=line: reached.append(interrupted(call, line))))
        if not reached[-1]:
            return results


def pair(value):
    return {"a": f32(value), "b": f32(value)}


def total(store):
    """What a store has been given, once a last gradient of 0 is flushed: a, b and the count."""
    save(store, pair(0))
    grads = [store.replay(each.id) for each in store.checkpoints]
    a, b = (sum(each[key].item() for each in grads) for key in "ab")
    return a, b, store.stats().total_steps - 1


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, 3])  # The first flush takes the lock, and the 4th evicts.
def test_flush(fresh, earlier):
    def attempt(interrupt):
        store = GradientCheckpointer({"max_checkpoints": 3}, fresh())
        for _ in range(earlier):
            save(store, pair(0))
        store.accumulate(pair(1))
        interrupt(store.flush)
        return bool(store.pending), total(store)

    once = (1, 1, earlier + 1)
    assert at_every_line(attempt) == {(True, once), (False, once)}


@pytest.mark.parametrize("earlier", [0, 1])
def test_accumulate_adds_every_leaf_or_none(fresh, earlier):
    def attempt(interrupt):
        store = GradientCheckpointer(None, fresh())
        for _ in range(earlier):
            store.accumulate(pair(1))
        interrupt(lambda: store.accumulate(pair(10)))
        return total(store)

    assert at_every_line(attempt) == {(earlier,) * 3, (earlier + 10, earlier + 10, earlier + 1)}


def test_reads_and_close_leave_the_store_usable(fresh):
    def attempt(interrupt):
        store = GradientCheckpointer(None, fresh())
        save(store, pair(1))
        store.accumulate(pair(10))
        interrupt(lambda: (store.pending, store.stats(), store.close()))
        return total(store)

    assert at_every_line(attempt) == {(11, 11, 2)}


def test_a_recording_is_made_once_or_never_started(fresh):
    def attempt(interrupt):
        recorder = recorder_of(1, snapshot_directory=fresh())
        interrupt(lambda: (offer(recorder, 1), recorder.store.latest()))
        offer(recorder, 2)
        steps = tuple(each.step for each in recorder.store.checkpoints)
        room = recorder._queue._host_room  # Any that leaked would stall a later step.
        assert room.acquire(blocking=False) and room.acquire(blocking=False)
        return steps

    assert at_every_line(attempt) == {(2,), (1, 2)}


@pytest.mark.parametrize(("moment", "stored"), [("begin", 0), ("publish", 0), ("remove", 1)])
def test_a_real_signal_leaves_the_gradient_stored_or_pending(fresh, monkeypatch, moment, stored):
    store = GradientCheckpointer({"max_checkpoints": 1}, fresh())
    save(store, pair(0))
    store.accumulate(pair(1))
    for shelf in MemoryShelf, DirectoryShelf:
        monkeypatch.setattr(shelf, moment, lambda *_: signal.raise_signal(signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            store.flush()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (store.latest().id, bool(store.pending)) == (stored, not stored)


def test_any_error_after_publishing_leaves_nothing_pending(fresh, monkeypatch):
    store = GradientCheckpointer({"max_checkpoints": 1}, fresh())
    save(store, pair(0))

    def fail(*args):
        raise MemoryError

    for shelf in MemoryShelf, DirectoryShelf:
        monkeypatch.setattr(shelf, "remove", fail)
    with pytest.raises(MemoryError):
        save(store, pair(1))
    assert (store.pending, store.replay(1)["a"]) == ([], 1)


AT_EXIT = """
import atexit, sys, numpy as np, jaxckpt
store = jaxckpt.GradientCheckpointer(directory=sys.argv[1])
store.accumulate(np.float32(7))
atexit.register(store.flush)
raise KeyboardInterrupt
"""


def test_what_is_pending_can_be_flushed_at_exit(tmp_path):
    with python(AT_EXIT, tmp_path) as process:
        process.wait(120)
    np.testing.assert_equal(GradientCheckpointer(None, tmp_path).replay(0), 7)
