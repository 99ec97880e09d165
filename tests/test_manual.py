"""The README and the manual say what is true of the package."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxckpt
from tests.page import SKIPPED, blocks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def has_code(page):
    return any(info.startswith("python") for _, info, _ in blocks(page.read_text("utf-8")))


def run_page(page):
    # A page may change JAX's settings or load a compiler, so it gets a process of its own.
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MPLBACKEND": "agg", "PYTHONPATH": path}
    command = [sys.executable, "-X", "utf8", "-m", "tests.page", str(page)]
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


@pytest.mark.manual
@pytest.mark.parametrize("page", list(filter(has_code, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    done = run_page(page)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.splitlines()[-1])
    assert done.returncode == 0, done.stderr


@pytest.mark.manual
def test_a_broken_block_fails_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- setup\nx = 1\n-->\n\n```sh\nls\n```\n\n```python\nassert x == 2\n```\n")
    done = run_page(page)
    assert done.returncode == 1
    assert re.search(r'page\.md", line 10.*AssertionError', done.stderr, re.DOTALL)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaxckpt\.([^_]\S*)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(listed) == {*jaxckpt.__all__, *(f"nnx.{name}" for name in jaxckpt.nnx.__all__)}


@pytest.mark.manual
def test_the_readmes_links_lead_somewhere():
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert [link for link in links if not (ROOT / link).exists()] == []
