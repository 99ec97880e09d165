"""A writer whose directory is deleted under it."""

import os
import shutil

import pytest

from jaxckpt import SnapshotError
from jaxckpt._snapshots.shelves import DirectoryShelf
from jaxckpt._snapshots.store import GradientCheckpointer
from tests.test_recording import offer, recorder_of
from tests.test_snapshots import f32, save

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows keeps a locked file.")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run" / "grads"


@pytest.fixture
def store(folder):
    """It has evicted snapshot 0, keeps 1 and 2, and has a 7 pending."""
    store = GradientCheckpointer({"max_checkpoints": 2}, folder)
    for n in range(3):
        save(store, f32(n))
    store.accumulate(f32(7))
    return store


def losses(caplog):
    """The ids that each warning gave as lost."""
    return [message.partition("The ids lost are ")[2] for message in caplog.messages]


def before_the_next(monkeypatch, method, action):
    original, actions = getattr(DirectoryShelf, method), [action]

    def patched(*args):
        if actions:
            actions.pop()()
        return original(*args)

    monkeypatch.setattr(DirectoryShelf, method, patched)


ACCIDENTS = {
    "deleted": (shutil.rmtree, ["1, 2."]),
    "parent deleted": (lambda folder: shutil.rmtree(folder.parent), ["1, 2."]),
    "moved": (lambda folder: folder.rename(folder.with_name("old")), ["1, 2."]),
    "made anew": (lambda folder: (shutil.rmtree(folder), folder.mkdir()), ["1, 2."]),
    "emptied": (lambda folder: [shutil.rmtree(x) for x in folder.glob("jaxckpt-*")], ["1, 2."]),
    "newest deleted": (lambda folder: shutil.rmtree(folder / "jaxckpt-00000002"), ["2."]),
    "lock deleted": (lambda folder: (folder / ".jaxckpt.lock").unlink(), []),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_a_flush_carries_on_and_names_what_was_lost_once(store, folder, caplog, accident):
    happen, lost = ACCIDENTS[accident]
    happen(folder)
    assert store.stats().total_steps == 4
    checkpoint = store.flush()
    assert (checkpoint.id, checkpoint.step, store.replay(3)) == (3, 4, 7)
    with pytest.raises(SnapshotError, match="Another writer"):
        save(GradientCheckpointer(None, folder), f32(1))
    assert save(store, f32(8)).id == 4
    assert losses(caplog) == lost


@pytest.mark.parametrize("moment", ["begin", "write", "publish"])
def test_a_deletion_during_a_flush_loses_nothing_pending(
    store, folder, monkeypatch, caplog, moment
):
    before_the_next(monkeypatch, moment, lambda: shutil.rmtree(folder))
    checkpoint = store.flush()
    assert (store.checkpoints, store.replay(3), store.pending) == ([checkpoint], 7, [])
    assert losses(caplog) == ["1, 2."]


def test_a_writer_that_took_the_new_directory_is_left_alone(store, folder, monkeypatch):
    other = GradientCheckpointer(None, folder)

    def take_over():
        shutil.rmtree(folder)
        for n in range(4):  # Its last id is the one that `store` is writing.
            save(other, f32(10 * n))

    before_the_next(monkeypatch, "publish", take_over)
    with pytest.raises(SnapshotError, match="Another writer"):
        store.flush()
    assert [other.replay(id) for id in range(4)] == [0, 10, 20, 30]
    other.close()
    assert store.replay(store.flush().id) == 7


def test_a_directory_that_cannot_be_made_again_keeps_the_gradients_pending(store, folder, caplog):
    shutil.rmtree(folder)
    folder.write_text("in the way")
    with pytest.raises(SnapshotError, match="still pending") as error:
        store.flush()
    assert "are intact" not in str(error.value)
    folder.unlink()
    assert store.replay(store.flush().id) == 7
    assert losses(caplog) == ["1, 2."]


def test_what_a_later_writer_evicts_is_not_called_lost(store, folder, caplog):
    store.close()
    with GradientCheckpointer({"max_checkpoints": 1}, folder) as later:
        save(later, f32(1))
    assert store.flush().id == 4
    assert losses(caplog) == []


def test_recording_carries_on(folder, caplog):
    recorder = recorder_of(1, snapshot_directory=folder)
    offer(recorder, 1)
    assert recorder.store.latest().id == 0
    shutil.rmtree(folder)
    offer(recorder, 2)
    assert [(each.id, each.step) for each in recorder.store.checkpoints] == [(1, 2)]
    assert losses(caplog) == ["0."]
