import importlib.util
import json
import re
import subprocess
from pathlib import Path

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


def test_the_install_cell_takes_a_checkout_or_a_wheel_or_says_what_to_do(tmp_path, monkeypatch):
    notebooks = [json.loads(path.read_text("utf-8")) for path in NOTEBOOKS]
    (cell,) = {"".join(code_cells(notebook)[0]["source"]) for notebook in notebooks}
    installed = []
    monkeypatch.setattr(subprocess, "run", lambda command, check: installed.append(command[-1]))
    exec(cell, {})  # It is importable, so there is nothing to do.
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.chdir(CHECKOUT / "notebooks")
    exec(cell, {})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="wheel or checkout"):
        exec(cell, {})
    (wheel := tmp_path / "jaxckpt-0.1.0-py3-none-any.whl").touch()
    exec(cell, {})
    assert installed == [CHECKOUT, wheel]
