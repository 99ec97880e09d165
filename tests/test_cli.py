import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.measure import compile_gradient, peak
from jaxckpt._cli.gpt import GPT
from jaxckpt._cli.main import main
from jaxckpt._snapshots.store import GradientCheckpointer
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._targets.hardware import HARDWARE
from tests.forced import forcing


@pytest.mark.manual
def test_the_demo_learns_within_half_of_the_plain_memory():
    command = [sys.executable, "-m", "jaxckpt", "demo", "--steps", "8", "--json"]
    done = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"XLA_FLAGS": ""}
    )
    figures = json.loads(done.stdout)
    assert figures["peak_bytes"] <= figures["budget_bytes"] <= figures["baseline_bytes"] / 2
    assert figures["last_loss"] < 0.8 * figures["first_loss"]


@pytest.mark.slow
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
        pytest.param(["--budget", "1MiB"], "smallest budget that works is", marks=pytest.mark.slow),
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


MODEL = """
import os, sys
import jax, jax.numpy as jnp, optax, jaxckpt
from sibling_of_model import WIDTH

print("importing", sys.argv)
shape = lambda *sizes: jax.ShapeDtypeStruct(sizes, jnp.float32)

def loss(ws, x):
    for w in ws:
        x = jnp.tanh(jnp.sin(x) @ w)
    return x.mean()

def build():
    os.write(1, b"building")
    return loss, [shape(WIDTH, WIDTH)] * 3, shape(512, WIDTH)

def with_sgd():
    return *build(), optax.sgd(1.0)

def with_key():
    def noisy(w, x, *, key):
        return jaxckpt.Loss((x @ w * jax.random.normal(key)).sum(), 3.0)
    return noisy, shape(4, 4), shape(8, 4)

pair = lambda: build()[:2]
broken = lambda: {}["\\x1b[2J"]
leaves = lambda: sys.exit(0)
tiny = lambda: (lambda w, x: (w * x).sum(), shape(64), shape(64))
triple = lambda: (lambda w, x: (loss(w, x), 1, 2), *build()[1:])

def with_batch_norm():
    from flax import nnx
    make = lambda: nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    return lambda model, x: (model(x) ** 3).mean(), nnx.eval_shape(make), shape(8, 4)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model in a directory of its own, below the working one."""
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "sibling_of_model.py").write_text("WIDTH = 16")
    (tmp_path / "src" / "my_model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    yield "src/my_model.py"
    for name in [name for name in sys.modules if "my_model" in name or "of_model" in name]:
        del sys.modules[name]


def plan_json(capfd, *arguments, status=0):
    assert main(["plan", *arguments]) == status
    return json.loads(capfd.readouterr().out)


def test_plan_prints_only_json_with_the_compilers_figures(model, capfd):
    figures = plan_json(capfd, "--json", f"{model}:build")
    loss, *args = sys.modules["my_model"].build()
    plain = compile_gradient(loss, *args, options=figures["compiler_options"])
    assert figures["fits"] is True
    assert figures["peak_bytes"] == figures["baseline_bytes"] == peak(plain)


@pytest.mark.usefixtures("with_own_source_lines")
def test_plan_refuses_with_a_budget_that_works_and_then_writes_its_files(model, capfd):
    assert main(["plan", f"{model}:build", "--budget", "1KiB", "--json"]) == 1
    shown, errors = capfd.readouterr()
    smallest = json.loads(shown)["smallest_bytes"]
    assert f"({smallest} bytes)" in errors.splitlines()[-1]
    files = ["--html", "plan.html", "--json", "plan.json"]
    assert main(["plan", f"{model}:build", "--budget", str(smallest), *files]) == 0
    assert capfd.readouterr().out.startswith("Plan for cpu")
    figures = json.loads(Path("plan.json").read_text())
    assert figures["peak_bytes"] <= figures["budget_bytes"] == smallest < figures["baseline_bytes"]
    assert "my_model.py:11" in Path("plan.html").read_text("utf-8")


def test_plan_with_a_config_covers_the_optimizer_and_writes_nothing(model, capfd, monkeypatch):
    monkeypatch.chdir("src")
    Path("run.yaml").write_text("microbatches: 2\nsnapshots: {}\nsnapshot_directory: grads")
    adamw = plan_json(capfd, "my_model:build", "--config", "run.yaml", "--json")
    sgd = plan_json(capfd, "my_model:with_sgd", "--config", "run.yaml", "--json")
    moments = 2 * 3 * 16 * 16 * 4
    assert adamw["peak_bytes"] - sgd["peak_bytes"] == pytest.approx(moments, rel=0.2)
    assert adamw["microbatches"] == 2
    assert not Path("grads").exists()


def test_plan_shards_a_step_and_gives_its_parts_and_specs(model, capfd):
    Path("run.toml").write_text('sync = "overlapped"')
    with forcing([Sharding]):
        figures = plan_json(
            capfd, f"{model}:build", "--config", "run.toml", "--budget", "1GiB", "--json"
        )
    assert sum(figures["peak_parts"].values()) == figures["peak_bytes"]
    assert figures["peak_parts"]["weights"] == 3 * 16 * 16 * 4 / jax.device_count()
    assert figures["specs"]["params[0]"] == ["data"]


@pytest.mark.slow
def test_plan_can_make_the_state_compact(model, capfd):
    Path("src/sibling_of_model.py").write_text("WIDTH = 64")
    figures = plan_json(capfd, f"{model}:build", "--compact", "--json")
    assert figures["peak_parts"]["optimizer state"] == 3 * 64 * 64 * 2.125 + 8  # And two counts.


def test_plan_takes_a_steps_loss_and_a_file_in_a_package(model, capfd):
    Path("src/__init__.py").touch()
    Path(model).write_text(MODEL.replace("from sibling", "from .sibling"))
    Path("src").rename("my_models")
    Path("run.toml").write_text('sync = "overlapped"')
    for more in ([], ["--config", "run.toml"]):
        assert plan_json(capfd, "my_models/my_model.py:with_key", *more, "--json")["fits"]


def test_a_step_with_no_budget_must_still_fit_the_device(model, capfd, monkeypatch):
    monkeypatch.setitem(HARDWARE, "cpu", dataclasses.replace(HARDWARE["cpu"], memory_bytes=100))
    Path("run.toml").touch()
    refusal = plan_json(capfd, f"{model}:with_key", "--config", "run.toml", "--json", status=1)
    assert refusal["smallest_bytes"] > 100
    assert "more than cpu holds" in refusal["error"]


@pytest.mark.parametrize("budget", ["min", "1GiB", "1"])
def test_no_budget_is_advised_if_the_device_holds_no_plan(model, capfd, monkeypatch, budget):
    monkeypatch.setitem(HARDWARE, "cpu", dataclasses.replace(HARDWARE["cpu"], memory_bytes=100))
    refusal = plan_json(capfd, f"{model}:tiny", "--budget", budget, "--json", status=1)
    assert refusal["fits"] is False
    assert refusal["error"].endswith("more or larger devices.")


def test_a_budget_above_the_device_is_refused_with_one_that_works(model, capfd, monkeypatch):
    room = plan_json(capfd, f"{model}:build", "--json")["peak_bytes"] - 1
    monkeypatch.setitem(HARDWARE, "cpu", dataclasses.replace(HARDWARE["cpu"], memory_bytes=room))
    refusal = plan_json(capfd, f"{model}:build", "--budget", "1GiB", "--json", status=1)
    assert refusal["smallest_bytes"] <= room
    assert '--budget "device"' in refusal["error"]


@pytest.mark.parametrize(
    "arguments", [[], ["--budget", "lots"], ["--json", "src", "--html", "old.html"]]
)
def test_a_failed_plan_leaves_no_earlier_success(model, arguments):
    files = [Path("old.html")] if "--json" in arguments else [Path("old.html"), Path("old.json")]
    for file in files:
        file.write_text("fits")
    outputs = ["--html", "old.html", "--json", "old.json"]
    assert main(["plan", f"{model}:broken", *outputs, *arguments]) == 1
    assert not any(file.exists() for file in files)


def test_plan_takes_an_nnx_module_that_changes_its_state(model, capfd):
    Path("run.toml").touch()
    for more in ([], ["--config", "run.toml"]):
        assert plan_json(capfd, f"{model}:with_batch_norm", *more, "--json")["fits"]


def test_the_version_is_the_installed_one(capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"jaxckpt": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "jaxckpt 1.2.3\n"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["src/my_model.py"], "names no function"),
        (["missing.py:build"], "no file 'missing.py'"),
        (["missing.module:build"], "no module 'missing.module'"),
        (["src.my_model:build"], "ModuleNotFoundError at my_model.py:4"),
        (["src/my_model.py:biuld"], "Did you mean 'build'?"),
        (["src/my_model.py:WIDTH"], "Name a function"),
        (["src/my_model.py:loss"], "takes arguments (ws, x)"),
        (["src/my_model.py:pair"], "returned 2 values"),
        (["src/my_model.py:broken"], r"KeyError at my_model.py:27: '\x1b[2J'"),
        (["src/my_model.py:leaves"], "exited at my_model.py:28"),
        (["src/my_model.py:build", "--target", "tpu-v5"], "Did you mean"),
        (["src/my_model.py:build", "--budget", "-1GB"], "negative"),
        (["src/my_model.py:build", "--html", "missing/plan.html"], "does not exist"),
        (["src/my_model.py:triple"], "return a pair (loss, aux)."),
        (["src/my_model.py:broken", "--html", "~no-one/plan.html"], "does not exist"),
        (["src/my_model.py:broken", "--html", "src"], "it is a directory"),
        (["src/my_model.py:broken", "--json", "src"], "it is a directory"),
        (["src/my_model.py:broken", "--html", ""], "not a path"),
        (["src/my_model.py:broken", "--html", "-"], "cannot be printed"),
        (["src/my_model.py:broken", "--html", "src/my_model.py"], "already uses"),
    ],
)
def test_a_bad_plan_command_names_the_cause_with_no_traceback(model, capfd, arguments, says):
    assert main(["plan", *arguments]) == 1
    shown, errors = capfd.readouterr()
    assert says in errors.splitlines()[-1]
    assert not shown and "Traceback" not in errors
