import json
import os
import subprocess
import sys

import pytest

from jaxckpt._cli.main import main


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
