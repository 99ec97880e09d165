import json
import os
import subprocess
import sys

import numpy as np
import pytest

from jaxckpt._cli.gpt import GPT
from jaxckpt._cli.main import main
from jaxckpt._snapshots.store import GradientCheckpointer


def test_the_demo_learns_within_half_of_the_plain_memory():
    command = [sys.executable, "-m", "jaxckpt", "demo", "--steps", "8", "--json"]
    done = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"XLA_FLAGS": ""}
    )
    figures = json.loads(done.stdout)
    assert figures["peak_bytes"] <= figures["budget_bytes"] <= figures["baseline_bytes"] / 2
    assert figures["last_loss"] < 0.8 * figures["first_loss"]


def test_the_demo_reads_any_encoding_and_shows_its_plan(tmp_path, capsys):
    (text := tmp_path / "déjà vu.txt").write_text("Ça va très bien.\r\n" * 20, "utf-16")
    assert main(["demo", "--text", str(text), "--steps", "1", "--budget", "1GB"]) == 0
    assert "gpt.py:" in (shown := capsys.readouterr().out)
    assert "step 1  loss" in shown


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--budget", "-1GiB"], "negative"),
        (["--budget", "8 gigs"], "unknown unit"),
        (["--budget", "1MiB"], "the smallest budget that works is"),
        (["--config", "missing.toml"], "'missing.toml': cannot read"),
        (["--steps", "0"], "--steps"),
        (["--text", "missing.txt"], "cannot read 'missing.txt'"),
        (["--text", "short.txt"], "too short"),
    ],
)
def test_bad_input_is_one_line_with_no_traceback(arguments, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("To be")
    assert main(["demo", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line


@pytest.fixture
def grads(tmp_path):
    with GradientCheckpointer(directory=tmp_path / "grads") as store:
        for a, b in ([0, 0], [1]), ([3, 4], [1]), ([3, 4], [np.nan]):
            store.accumulate({"a": np.float32(a), "b\x1b[2J\n": np.float32(b)})
            store.flush(created_at=86400)
    return tmp_path / "grads"


def test_snapshots_as_json(grads, capsys):
    def run(action, *ids):
        assert main(["snapshots", action, str(grads), *ids, "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    assert [row["norm"] for row in run("list")] == [1, pytest.approx(26**0.5), "nan"]
    assert run("show")["nonfinite"] == ["b\x1b[2J\n"]
    assert run("show", "0")["leaves"]["a"]["maximum"] == 0
    assert run("diff", "0", "1") == {"a": 5, "b\x1b[2J\n": 0}
    assert run("diff") == {"a": 0, "b\x1b[2J\n": "nan"}


@pytest.mark.parametrize("action", ["show", "diff"])
def test_tables_put_the_worst_leaf_first_and_keep_text_as_text(grads, capsys, action):
    assert main(["snapshots", action, str(grads)]) == 0
    *_, worst, other = capsys.readouterr().out.splitlines()
    assert (worst.split()[0], other.split()[0]) == (r"b\x1b[2J\n", "a")


def test_a_damaged_snapshot_is_named_after_the_others_are_listed(grads, capsys):
    (grads / "jaxckpt-00000001" / "manifest.json").write_text("{")
    assert main(["snapshots", "list", str(grads)]) == 1
    shown, error = capsys.readouterr()
    assert shown.count("1970-01-02") == 2
    assert "Snapshot 1" in error


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["list", "missing"], "not a directory"),
        (["show", "."], "holds 0 snapshots"),
        (["show", "grads", "9"], "0, 1, 2"),
        (["diff", "grads", "1"], "two ids"),
    ],
)
def test_a_bad_snapshots_command_is_one_line(grads, monkeypatch, capsys, arguments, says):
    monkeypatch.chdir(grads.parent)
    assert main(["snapshots", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line


def test_the_demo_takes_its_settings_from_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxckpt._cli.demo.GPT", lambda vocabulary: GPT(vocabulary, 1, 8, 1))
    (tmp_path / "run.yaml").write_text(
        "memory: {max_memory_usage: 1 GB}\nsnapshots: {}\nsnapshot_every: 2\nsnapshot_directory: g"
    )
    assert main(["demo", "--config", "run.yaml", "--steps", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["budget_bytes"] == 10**9
    assert [each.step for each in GradientCheckpointer(None, "g").checkpoints] == [2, 4]
