"""The README and the manual say what is true of the package."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxckpt
from jaxckpt._levers import Segment, Slices
from jaxckpt._plan import outcome_of
from jaxckpt._search.graph_search import Search
from jaxckpt._search.model.graph_model import Context, GraphModel, Limits
from tests.page import SKIPPED, blocks, namespace

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PLANNER = ROOT / "docs/planner.md"  # Its code runs in a test of its own.


def has_code(page):
    return any(info.startswith("python") for _, info, _ in blocks(page.read_text("utf-8")))


def run_page(page):
    # A page may change JAX's settings or load a compiler, so it gets a process of its own.
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MPLBACKEND": "agg", "PYTHONPATH": path}
    command = [sys.executable, "-X", "utf8", "-m", "tests.page", str(page)]
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [page for page in PAGES if has_code(page) and page != PLANNER], ids=lambda p: p.name
)
def test_a_pages_code_runs(page):
    done = run_page(page)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.splitlines()[-1])
    assert done.returncode == 0, done.stderr


@pytest.mark.manual
def test_the_planners_worked_example_has_the_planners_own_figures():
    scope = namespace()
    for _, info, code in blocks(PLANNER.read_text("utf-8")):
        if info == "python":
            exec(code, scope)
    plan = scope["plan"]

    def mib(size):
        return round(size / 2**20, 1)

    def figures(estimate):
        kept, peak = round(estimate.kept / 2**20), round(estimate.peak / 2**20)
        return kept, peak, round(estimate.seconds * 1e3, 2)

    outcome, context = outcome_of(plan), Context(holds_gradients=False)
    limits = Limits(outcome.program.target.hardware, 3 * outcome.profile.flops)
    spans = GraphModel(outcome.profile, context, limits).spans
    assert figures(spans.plain.at(0, 3)) == (9, 13, 0)
    assert figures(spans.checkpointed.at(0, 3, 1)) == (5, 13, 0.67)
    assert figures(spans.checkpointed.at(0, 3, -1)) == (1, 13, 2.96)
    for levers, points in [
        ([Segment], {(31, 0), (27, 0.7), (15, 5.8), (9, 30.4)}),
        ([Segment, Slices], {(15.6, 0.3), (7.8, 0.9), (3.9, 2.0)}),
    ]:
        found = [each.estimate for each in Search(levers, limits).options(outcome.profile, context)]
        assert points <= {(mib(each.peak), round(each.seconds * 1e3, 1)) for each in found}
    assert [(lever.stop, lever.size) for lever in outcome.choice.recipe] == [(11, 1024)]
    assert (mib(plan.peak_bytes), mib(plan.baseline_bytes)) == (9.8, 32.8)


@pytest.mark.manual
def test_a_broken_block_fails_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- setup\nx = 1\n-->\n\n```sh\nls\n```\n\n```python\nassert x == 2\n```\n")
    done = run_page(page)
    assert done.returncode == 1
    assert re.search(r'page\.md", line 10.*AssertionError', done.stderr, re.DOTALL)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaxckpt\.(\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(listed) == {*jaxckpt.__all__, *(f"nnx.{name}" for name in jaxckpt.nnx.__all__)}


@pytest.mark.manual
def test_the_readmes_links_lead_somewhere():
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert [link for link in links if not (ROOT / link).exists()] == []
