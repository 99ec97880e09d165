"""A reader beside a live writer."""

import itertools
import json
from concurrent import futures

import pytest

from jaxckpt import SnapshotError
from jaxckpt._cli.main import main
from jaxckpt._snapshots.shelves import DirectoryShelf
from jaxckpt._snapshots.store import GradientCheckpointer
from tests.stand_in import new_bucket
from tests.test_snapshots import f32, save


class Race:
    """A writer that can replace all its snapshots between any two of a reader's looks."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.reader = folder, GradientCheckpointer(None, folder)
        self.writer = GradientCheckpointer({"max_checkpoints": 2}, folder)
        self.newest, self._looks, self._when = -1, 0, None
        self.replace_all()
        for name in "ids", "read":
            monkeypatch.setattr(DirectoryShelf, name, self._watched(getattr(DirectoryShelf, name)))

    def replace_all(self):
        for _ in range(2):
            self.newest = save(self.writer, {"w": f32(self.newest + 1)}).id

    def outcomes(self, read):
        """What `read` returns or raises if the writer cuts in before its 1st look, its 2nd, ..."""
        for moment in itertools.count(1):
            yield self.outcome(read, lambda look, moment=moment: look == moment)
            if self._looks < moment:
                assert moment > 2
                return

    def outcome(self, read, when):
        self._looks, self._when = 0, when
        try:
            return read()
        except SnapshotError as error:
            return error
        finally:
            self._when = None

    def _watched(self, look):
        def watched(shelf, *args):
            if (when := self._when) is not None:
                self._looks, self._when = self._looks + 1, None  # The writer's looks do not count.
                if when(self._looks):
                    self.replace_all()
                self._when = when
            return look(shelf, *args)

        return watched


@pytest.fixture(params=["disk", "bucket"])
def race(request, tmp_path, monkeypatch):
    folder = tmp_path if request.param == "disk" else new_bucket(tmp_path, monkeypatch)
    return Race(folder, monkeypatch)


def test_stats_count_what_is_kept_and_call_nothing_damaged(race):
    for stats in race.outcomes(race.reader.stats):
        assert (stats.damaged, stats.total_checkpoints) == ([], 2)
        assert stats.total_steps >= race.newest - 1


def test_a_list_is_one_that_the_directory_held(race):
    for kept in race.outcomes(lambda: race.reader.checkpoints):
        assert [each.id for each in kept] == [race.newest - 1, race.newest]


def test_there_is_always_a_latest(race):
    for latest in race.outcomes(race.reader.latest):
        assert latest.id == race.newest


@pytest.mark.parametrize("call", ["replay", "diff"])
def test_values_are_right_or_the_error_gives_the_ids_kept(race, call):
    def read():
        id = race.newest
        if call == "diff":
            return race.reader.diff(id - 1, id) == {"w": 1}
        return race.reader.replay(id)["w"] == id

    for outcome in race.outcomes(read):
        if isinstance(outcome, SnapshotError):
            assert "damaged" not in str(outcome)
            assert f"The ids kept are {race.newest - 1}, {race.newest}." in str(outcome)
        else:
            assert outcome


def test_the_list_command_succeeds(race, capsys):
    for status in race.outcomes(lambda: main(["snapshots", "list", str(race.folder), "--json"])):
        shown, error = capsys.readouterr()
        assert (status, error, len(json.loads(shown))) == (0, "", 2)


@pytest.mark.parametrize("action", ["show", "diff"])
def test_the_other_commands_succeed_or_give_the_ids_kept(race, capsys, action):
    for status in race.outcomes(lambda: main(["snapshots", action, str(race.folder)])):
        error = capsys.readouterr().err
        assert status == 0 or ("The ids kept are" in error and "damaged" not in error)


def test_a_reader_that_is_always_overtaken_still_returns(race):
    assert race.outcome(race.reader.stats, lambda look: True).damaged == []


@pytest.mark.parametrize("race", ["disk"], indirect=True)
def test_real_damage_is_reported_beside_a_writer(race):
    race.writer = GradientCheckpointer({"max_checkpoints": 99}, race.folder)
    (race.folder / "jaxckpt-00000000" / "manifest.json").write_text("{")
    for stats in race.outcomes(race.reader.stats):
        assert stats.damaged == [0]
        if race.newest > 20:  # Each new snapshot gives the reader one more look.
            break


def test_a_snapshot_that_is_taken_back_and_published_again_is_not_damaged(race, monkeypatch):
    read, failures = DirectoryShelf.read, [FileNotFoundError()]

    def absent_once(*args):
        if failures:
            raise failures.pop()
        return read(*args)

    monkeypatch.setattr(DirectoryShelf, "read", absent_once)
    assert race.reader.replay(1)["w"] == 1


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_reader_beside_a_writing_thread_sees_no_damage(tmp_path, on_disk):
    writer = GradientCheckpointer({"max_checkpoints": 2}, tmp_path if on_disk else None)
    reader = GradientCheckpointer(None, tmp_path) if on_disk else writer
    save(writer, f32(0))
    with futures.ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [save(writer, f32(n)) for n in range(1, 150)])
        while not writing.done():
            assert reader.stats().damaged == []
    assert reader.latest() == writing.result()[-1]
