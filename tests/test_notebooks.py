import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

CHECKOUT = Path(__file__).parents[1]
NOTEBOOKS = sorted((CHECKOUT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def assert_finished(notebook):
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not re.search(r"/(tmp|home|root|Users)/\w+/|site-packages|https?:", json.dumps(outputs))


@each_notebook
def test_a_notebook_is_committed_with_its_pictures_and_no_trace_of_a_machine(path):
    assert_finished(json.loads(path.read_text("utf-8")))


@pytest.mark.manual
@each_notebook
def test_a_notebook_runs_and_its_own_assertions_hold(path):
    from notebooks.execute import execute

    assert_finished(execute(path))


class Machine:
    """What the install cell can see and do. It starts with no jaxckpt and no accelerator."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.versions, self.device_files, self.loaded = {"jax": "0.7.2"}, [], {}
        self.backend, self.pip_error, self.installs = "cpu", "", []

    def run_cell(self):
        notebooks = [json.loads(path.read_text("utf-8")) for path in NOTEBOOKS]
        (cell,) = {"".join(code_cells(notebook)[0]["source"]) for notebook in notebooks}
        glob = Path.glob

        def with_devices(folder, pattern):
            return self.device_files if folder == Path("/dev") else glob(folder, pattern)

        with self.monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", self.run)
            patch.setattr(importlib.metadata, "version", self.version)
            patch.setattr(Path, "glob", with_devices)
            patch.delitem(sys.modules, "jax")
            for name, module in self.loaded.items():
                patch.setitem(sys.modules, name, module)
            exec(cell, {})

    def version(self, name):
        if name not in self.versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return self.versions[name]

    def run(self, command, **options):
        if "pip" not in command:
            return SimpleNamespace(stdout=f"{self.backend}\n", stderr="the plugin's complaint")
        self.installs.append(command[command.index("--quiet") + 1 :])
        self.versions |= {"jax": "0.12.1", "jaxckpt": "0.1.0"}
        return SimpleNamespace(returncode=int(bool(self.pip_error)), stderr=self.pip_error)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.chdir(CHECKOUT / "notebooks")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    return Machine(monkeypatch)


@pytest.mark.parametrize("folder", [CHECKOUT, CHECKOUT / "notebooks"])
def test_the_install_cell_installs_a_checkout_once(machine, monkeypatch, folder):
    monkeypatch.chdir(folder)
    machine.run_cell()
    machine.run_cell()
    assert machine.installs == [[CHECKOUT]]


def test_the_install_cell_takes_a_wheel_or_says_what_to_do(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="wheel or checkout"):
        machine.run_cell()
    (wheel := tmp_path / "jaxckpt-0.1.0-py3-none-any.whl").touch()
    machine.pip_error = "No space left"
    with pytest.raises(RuntimeError, match="No space left"):
        machine.run_cell()
    assert machine.installs == [[wheel]]


@pytest.mark.parametrize(
    ("plugin", "extra", "device_file", "backend"),
    [
        ("jax-cuda12-plugin", "cuda12", "/dev/nvidia0", "gpu"),
        ("jax-cuda13-plugin", "cuda13", "/dev/nvidia1", "gpu"),
        ("libtpu", "tpu", "/dev/accel0", "tpu"),
        ("libtpu", "tpu", "/dev/vfio/0", "tpu"),
    ],
)
def test_the_install_cell_upgrades_the_plugin_and_stops_if_the_accelerator_is_lost(
    machine, monkeypatch, plugin, extra, device_file, backend
):
    machine.versions[plugin], machine.device_files, machine.backend = "1", [device_file], backend
    machine.run_cell()
    assert machine.installs == [[CHECKOUT, f"jax[{extra}]"]]
    for machine.backend in ("cpu", ""):  # It falls back, or crashes.
        with pytest.raises(RuntimeError, match=rf"(?s)jax\[{extra}\]==0.12.1.*plugin's complaint"):
            machine.run_cell()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    machine.run_cell()


def test_a_plugin_with_no_accelerator_is_upgraded_and_the_cpu_will_do(machine):
    machine.versions["jax-cuda12-plugin"] = "0.7.2"
    machine.device_files = ["/dev/nvidiactl", "/dev/vfio/vfio"]
    machine.run_cell()
    assert machine.installs == [[CHECKOUT, "jax[cuda12]"]]


def test_the_install_cell_asks_for_a_restart_until_there_has_been_one(machine):
    machine.loaded["jax"] = SimpleNamespace(__version__="0.7.2")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"0\.7\.2 is still loaded\. Restart"):
            machine.run_cell()
    machine.loaded.clear()
    machine.run_cell()


def test_a_kernel_that_has_loaded_jax_is_asked_itself_since_it_may_hold_the_tpu(machine):
    machine.versions["libtpu"], machine.device_files = "1", ["/dev/accel0"]
    machine.loaded["jax"] = jax = SimpleNamespace(default_backend=lambda: "tpu")
    machine.run_cell()
    machine.backend, jax.default_backend = "tpu", lambda: "cpu"
    with pytest.raises(RuntimeError, match="JAX cannot use it"):
        machine.run_cell()
