import gc
import html.parser
import io
import linecache
import re
import subprocess
import sys
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import jaxckpt
from jaxckpt._graph.hlo import Module
from jaxckpt._plan import outcome_of
from jaxckpt._report import page
from jaxckpt._report.liveness import lifetimes
from tests.models import deep, layer, normal, scanned_loss

pytestmark = pytest.mark.usefixtures("with_own_source_lines")

BUDGET = 1_000_000
NASTY = "_<img src=x onerror=f()>$\\frac{$\x1b[2J漢\u0e01"
ESCAPED = "_<img src=x onerror=f()>$\\frac{$\\x1b[2J"


@pytest.fixture(scope="module")
def plan():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXCKPT_CACHE_DIR", "")
        return jaxckpt.plan(*deep(depth=5), budget=BUDGET)


def small():
    return deep(depth=3, rows=256)


def labels(figure):
    figure.savefig(io.BytesIO())  # Bad mathtext raises, and a missing glyph warns.
    return [text.get_text() for text in figure.legends[0].get_texts()]


def tops(figure):
    return [round(max(axes.get_lines()[0].get_ydata())) for axes in figure.axes]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def sources(self):
        return [attrs[key] for _, attrs in self.tags for key in ("src", "href") if key in attrs]


def test_memory_rises_and_falls_to_the_compiled_peaks_by_source_line(plan):
    settings = dict(matplotlib.rcParams.copy().find_all("^(?!backend)"))
    figure = plan.plot()
    assert isinstance(figure, Figure)
    assert tops(figure) == [plan.baseline_bytes, plan.peak_bytes]
    curve, budget = (line.get_ydata() for line in figure.axes[0].get_lines())
    assert max(curve[0], curve[-1]) < plan.baseline_bytes / 2
    assert list(budget) == [BUDGET, BUDGET]
    largest = labels(figure)[0]
    assert largest.startswith(f"models.py:{layer.__code__.co_firstlineno + 1}  (up to ")
    assert "largest f32[512,32]" in largest
    assert largest.endswith("jax.nn.gelu(jnp.sin(x) @ w)")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams.copy().find_all("^(?!backend)")) == settings


def branching_loss(w, x):
    return jax.lax.cond(x[0, 0] > 0, lambda: layer(layer(x, w), w), lambda: layer(x, w)).sum()


@pytest.mark.parametrize(
    ("loss", "params"),
    [deep(depth=4)[:2], (scanned_loss, normal(20, 32, 32)), (branching_loss, normal(32, 32))],
)
def test_the_live_buffers_add_up_to_the_compilers_temporaries(loss, params):
    compiled = jax.jit(jax.grad(loss)).lower(params, normal(2048, 32)).compile()
    buffers, widths = lifetimes(Module(compiled.as_text(), ()))
    alive = np.zeros(len(widths))
    for buffer in buffers:
        alive[buffer.first : buffer.last + 1] += buffer.array.size
    assert alive.max() == pytest.approx(compiled.memory_analysis().temp_size_in_bytes, rel=0.15)


def test_a_tpus_scratch_space_is_not_counted_and_its_loops_are():
    listing = """HloModule m, is_scheduled=true

%test (p: (s32[])) -> pred[] {
  %limit = s32[]{:T(128)} constant(16)
  ROOT %less = pred[]{:T(512)} compare(%i, %limit), direction=LT
}

%body (p: (f32[8])) -> (f32[8]) {
  %p = (f32[8]{0:T(128)}) parameter(0)
  %x = f32[8]{0:T(128)} get-tuple-element(%p), index=0
  %near = bf16[64,8]{1,0:T(8,128)(2,1)S(1)} exponential(%x)
  %far = bf16[32,8]{1,0:T(8,128)(2,1)} sine(%near)
  ROOT %t = (f32[8]{0:T(128)}) tuple(%x)
}

ENTRY %main (a: f32[8]) -> (f32[8]) {
  %a = f32[8]{0:T(128)} parameter(0)
  %t = (f32[8]{0:T(128)}) tuple(%a)
  ROOT %w = (f32[8]{0:T(128)}) while(%t), condition=%test, body=%body
}
"""
    buffers, widths = lifetimes(Module(listing, ()))
    assert {buffer.array[:2] for buffer in buffers} == {("bf16[32,8]", 512)}
    assert sum(widths) == 16 * 512


def test_the_frontier_marks_the_plan_the_plain_program_and_the_budget(plan, compilations):
    figure = plan.plot_frontier()
    lines = {line.get_label().split(":")[0]: line.get_xydata() for line in figure.axes[0].lines}
    assert lines["this plan"].tolist() == [[plan.peak_bytes, plan.overhead]]
    assert lines["plain"].tolist() == [[plan.baseline_bytes, 0]]
    assert lines["budget"][0, 0] == BUDGET
    memory, time = np.diff(lines["the model's estimate"], axis=0).T
    assert len(memory) > 2 and (memory > -1).all() and (time < 0).all()
    assert len(labels(figure)) == len(lines)
    assert not compilations


def test_the_page_needs_no_other_file(plan, tmp_path, compilations):
    plan.save_html(tmp_path / "plan.html")
    shown = Page((tmp_path / "plan.html").read_text("utf-8"))
    assert [source[:22] for source in shown.sources] == ["data:image/png;base64,"] * 3
    for part in (f"{plan.baseline_bytes / 2**20:.1f} MiB", "recomputed", "models.py:", "segments"):
        assert part in shown.text
    assert len(Page(plan._repr_html_()).sources) == 2
    assert not compilations
    with pytest.raises(jaxckpt.ConfigError, match=r"cannot write .*missing"):
        plan.save_html(tmp_path / "missing" / "plan.html")


def test_cached_and_saved_plans_are_drawn_but_a_notebook_does_not_wait(
    tmp_path, monkeypatch, compilations
):
    first = jaxckpt.plan(*small(), budget="min")
    first.save(tmp_path / "plan.json")
    cached = jaxckpt.plan(*small(), budget="min")
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", "")
    saved = jaxckpt.plan(*small(), saved=tmp_path / "plan.json")
    monkeypatch.setattr(page, "_PATIENCE", 0)
    for plan, missing in ((cached, 2), (saved, 1)):
        compilations.clear()
        assert "plot() compiles what is missing" in Page(plan._repr_html_()).text
        assert not compilations
        assert tops(plan.plot()) == [first.baseline_bytes, first.peak_bytes]
        assert len(compilations) == missing


def test_a_plain_program_that_the_compiler_refuses_shows_its_peak(monkeypatch):
    original, calls = jax.stages.Lowered.compile, []

    def refuse_the_first(self, *args):
        calls.append(self)
        if self is calls[0]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: HLO temp 2.0M")
        return original(self, *args)

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse_the_first)
    plan = jaxckpt.plan(*small(), budget="1MiB")
    figure = plan.plot()
    assert tops(figure) == [plan.baseline_bytes, plan.peak_bytes]
    assert "refuses" in figure.axes[0].texts[0].get_text()
    assert any(label.endswith("refused") for label in labels(plan.plot_frontier()))


def test_a_step_over_a_mesh_is_drawn_after_its_context_has_ended():
    loss, params, batch = deep(depth=1, rows=16)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    for _ in ("searched", "cached"):
        step = jaxckpt.train_step(loss, optax.sgd(1.0), mesh=mesh, microbatches="auto")
        plan = step.plan(step.init(params), batch)
    assert tops(plan.plot()) == [plan.peak_bytes]  # The plain program is the plan.
    assert any("off the scale" in label for label in labels(plan.plot_frontier()))


def test_a_program_with_no_temporaries_is_drawn_and_its_arguments_are_let_go():
    params = jnp.ones(3)
    plan, alive = jaxckpt.plan(lambda p: p[0], params), weakref.ref(params)
    del params
    gc.collect()
    assert alive() is None
    assert tops(plan.plot()) == [plan.peak_bytes]
    assert "It needs no value" in plan._repr_html_()


def test_a_files_name_and_code_stay_text(tmp_path, monkeypatch):
    code = "def loss(w, x):\n    return jnp.tanh(jnp.sin(x @ w) @ w).sum()  # </code><b>$^$\n"
    scope, name = {"jnp": jnp}, f'{NASTY}".py'
    monkeypatch.setitem(linecache.cache, name, (0, None, code.splitlines(), name))
    exec(compile(code, name, "exec"), scope)
    plan = jaxckpt.plan(scope["loss"], normal(8, 8), normal(512, 8))
    assert labels(plan.plot())[0].startswith(f'{ESCAPED}\\u6f22\\u0e01".py:2')
    plan.save_html(tmp_path / "plan.html")
    shown = Page((tmp_path / "plan.html").read_text("utf-8"))
    assert shown.text.count(f'{ESCAPED}漢\u0e01".py:2') > 1  # In the legend, and in the table.
    assert "# </code><b>$^$" in shown.text
    assert all(source.startswith("data:") for source in shown.sources)


def store_of(*gradients):
    store = jaxckpt.GradientCheckpointer()
    for gradient in gradients:
        store.accumulate({name: np.float32([value]) for name, value in gradient.items()})
        store.flush()
    return store


def test_snapshots_plot_every_leaf_and_name_the_suspects_first():
    calm = {f"layer {n}": 100 + n for n in range(8)} | {"spikes": 1, "breaks": 1, "dead": 0}
    figure = store_of(calm, calm | {"spikes": 50}, calm | {"breaks": np.nan}).plot()
    names = labels(figure)
    assert names[:3] == ["breaks", "spikes", "layer 7"]
    assert names[6:] == ["5 more", "NaN or infinite", "zero"]
    curves = [line.get_xydata().tolist() for line in figure.axes[0].lines if line.get_ls() == "-"]
    assert len(curves) == len(calm)
    assert curves[1] == [[1, 1], [2, 50], [3, 1]]


@pytest.mark.parametrize("norm", [0, np.inf, 1])
def test_a_layers_name_stays_text(norm):
    names = labels(store_of({"$\\frac{$\x1b漢\ud800": norm, "_hidden": norm}).plot())
    assert set(names[:2]) == {"$\\frac{$\\x1b\\u6f22\\ud800", "_hidden"}


@pytest.mark.parametrize("depth", [1, 12])
def test_long_paths_have_labels_that_name_the_layer(depth):
    around = "MultiHeadDotProductAttention_0/" * depth
    paths = [f"params/{around}Block_{n}/{around}query/kernel" for n in range(4)]
    names = labels(store_of({path: 4 - n for n, path in enumerate(paths)}).plot())
    for n, name in enumerate(names):
        assert f"/Block_{n}/" in name.replace("\n", "") and name.endswith("kernel")
    assert depth > 1 or [name.replace("\n", "") for name in names] == paths


def test_paths_that_read_alike_have_distinct_labels():
    store = jaxckpt.GradientCheckpointer()
    store.accumulate({"a/b": np.float32(2), "a": {"b": np.float32(1)}})
    store.flush()
    assert labels(store.plot()) == ["a/b", "a/b (2)"]


def plan_over_files(*files):
    """A plan for a loss that calls line 2 of each file."""
    scopes = [{"jnp": jnp} for _ in files]
    for file, scope in zip(files, scopes, strict=True):
        exec(compile("def f(w, x):\n    return jnp.tanh(x @ w)", file, "exec"), scope)

    def loss(w, x):
        for scope in scopes:
            x = scope["f"](w, x)
        return x.sum()

    return jaxckpt.plan(loss, normal(8, 8), normal(512, 8))


def test_files_of_one_name_are_told_apart_and_cells_are_named_as_cells():
    files = "/m/enc/layers.py", "/m/dec/layers.py", "/m/head.py", "/t/ipykernel_7/139393.py"
    plan = plan_over_files(*files)
    places = {"enc/layers.py:2", "dec/layers.py:2", "head.py:2", "cell line 2"}
    assert places <= {row.rpartition("  ")[2] for row in str(plan).splitlines()}
    assert places <= {label.partition("  ")[0] for label in labels(plan.plot())}


def test_several_cells_go_by_their_numbers():
    table = str(plan_over_files("<ipython-input-3-ab12>", "<ipython-input-5-cd34>"))
    assert "cell 3 line 2" in table and "cell 5 line 2" in table


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.sin(nn.Dense(8, name="up_3")(x)), None


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return scanned(name="stack")(Block()(Block()(x)[0])[0], None)[0].sum()


def test_the_table_names_modules_and_layers_that_are_alike_share_a_row():
    x = normal(512, 8)
    table = str(jaxckpt.plan(Net().apply, jax.eval_shape(Net().init, jax.random.key(0), x), x))
    assert re.search(r"32.0 KiB +2 +f32\[512,8\] +add +Net/Block_\*/up_3 +test_reports.py", table)
    assert re.search(r"48.0 KiB +3 +f32\[512,8\] +add +Net/stack/up_3 +test_reports.py", table)


def test_a_scopes_name_stays_text_and_jaxs_own_scopes_are_no_modules():
    def loss(w, x):
        return jnp.sin(jax.vmap(lambda row: jnp.einsum("i,ij->j", row, w))(x)).sum()

    arguments = normal(8, 8), normal(512, 8)
    assert "module" not in str(jaxckpt.plan(loss, *arguments))
    plan = jaxckpt.plan(jax.named_scope(NASTY)(loss), *arguments)
    assert ESCAPED in str(plan) and ESCAPED in Page(page._values(outcome_of(plan))).text


def test_the_table_spends_no_row_on_a_single_number():
    def loss(w, x):
        return jnp.log(jnp.sin(x @ w).var())

    table = str(jaxckpt.plan(loss, normal(8, 8), normal(512, 8)))
    assert "f32[512,8]" in table and "f32[]" not in table and "others" not in table


def test_the_page_explains_each_fate_that_it_lists(plan, monkeypatch):
    rows = [(fate, "1 B", "1", "u8[]", "add", "a.py:1") for fate in ("fate", "offloaded", "sliced")]
    monkeypatch.setattr(page, "value_table", lambda *_: rows)
    text = Page(page._values(outcome_of(plan))).text
    assert "Offloaded values" in text and "Sliced values" in text and "Kept" not in text


def test_files_are_written_whole_or_not_at_all(plan, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (home := tmp_path / "plans").mkdir()
    plan.save("~/plans/plan.json")
    assert jaxckpt.plan(*deep(depth=5), saved="~/plans/plan.json").peak_bytes == plan.peak_bytes
    bad = {5: "not a path", "a\0b": "not a path", home: "a directory", "~no-one/x": "not exist"}
    for path, says in bad.items():
        for save in (plan.save, plan.save_html):
            with pytest.raises(jaxckpt.ConfigError, match=says):
                save(path)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(home), "replace", full)
    with pytest.raises(jaxckpt.ConfigError, match="No space left"):
        plan.save(home / "other.json")
    assert [file.name for file in home.iterdir()] == ["plan.json"]


def test_a_link_is_written_through(plan, tmp_path):
    (link := tmp_path / "latest.json").symlink_to("plan.json")
    plan.save(link)
    assert link.is_symlink() and "jaxckpt_plan" in (tmp_path / "plan.json").read_text()


def test_an_empty_store_says_so():
    assert store_of().plot().axes[0].get_title("left") == "No snapshots yet"


@pytest.mark.manual  # It starts a second interpreter.
def test_importing_loads_no_report_and_drawing_loads_no_pyplot():
    script = """if True:
        import sys, jaxckpt
        late = "matplotlib", "jaxckpt._report", "jaxckpt._cli"
        print([name for name in sys.modules if name.startswith(late)])
        jaxckpt.GradientCheckpointer().plot()._repr_png_()
        print("matplotlib.pyplot" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.split() == [b"[]", b"False"]
