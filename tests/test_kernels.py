"""Fused attention. Splash is interpreted, and the GPU's kernels have stand-ins. `on_target.py`
compiles the real ones."""

import dataclasses
import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from benchmarks.measure import error
from benchmarks.workloads import gpt
from jaxckpt import _compat
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._plan import outcome_of
from jaxckpt._rewrites.attention import tiles
from jaxckpt._rewrites.kernels import choice, mosaic
from jaxckpt._rewrites.kernels.cudnn import Cudnn
from jaxckpt._rewrites.kernels.kernel import Form, Heads, Made
from jaxckpt._rewrites.kernels.offsets import without_offset
from jaxckpt._rewrites.kernels.splash import Splash
from jaxckpt._rewrites.kernels.trial import flaw_in
from jaxckpt._rewrites.trace import trace
from jaxckpt._variants import attention
from tests.forced import plain_training
from tests.fuzz.attention import TRANSFORMATIONS
from tests.kernel_stand_ins import HOPPER, CudnnStandIn, MosaicStandIn, standing_in
from tests.models import assert_same_gradient, mostly_slow, normal
from tests.test_attention import attending, rewritten, specs_in

LENGTH = 512
POSITIONS = np.arange(LENGTH, dtype=np.int32)
IDS = np.stack([POSITIONS // 200, POSITIONS // 300])
ARRAYS = normal(2, LENGTH, 2, 64) / 2, normal(2, LENGTH, 64, seed=1), normal(2, LENGTH, 64, seed=2)
NARROW = [x.astype(jnp.bfloat16) for x in ARRAYS]


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None]


def of_keys(valid):
    return valid[:, None, None]


MASKS = {
    "packing": lambda i, j, ids: (i >= j) & same(ids),
    "none": lambda i, j, ids: True,
    "causal": lambda i, j, ids: i >= j,
    "window": lambda i, j, ids: (i >= j) & (i - j < 20),
    "padding": lambda i, j, ids: of_keys(ids < 1),
    "packing and padding": lambda i, j, ids: (i >= j) & same(ids) & of_keys(ids != 1),
    "lengths": lambda i, j, ids: of_keys(ids < 1) & (ids < 1)[:, None, :, None],
    "counted documents in a window": lambda i, j, ids: (
        (i >= j) & (i - j < 30) & same((ids == POSITIONS % 70).cumsum(1))
    ),
    # cuDNN has no such bands.
    "ahead": lambda i, j, ids: i + 130 >= j,
    "both ways": lambda i, j, ids: (i - j <= 9) & (j - i <= 20),
    # And leaves such batches to tiles.
    "padding first": lambda i, j, ids: (i >= j) & of_keys(ids > 0),
    "holes": lambda i, j, ids: of_keys(ids != 1),
    "documents in pieces": lambda i, j, ids: (i >= j) & (i - j < 25) & same((POSITIONS + ids) & 1),
    "short documents": lambda i, j, ids: same((POSITIONS + ids) // 3),
}
NO_BAND_OF_CUDNN, NO_BATCH_OF_CUDNN = list(MASKS)[8:10], list(MASKS)[10:]


def loss_with(mask, cap=None, precision=None, masking=lambda x, seen: jnp.where(seen, x, -1e9)):
    def loss(arrays, ids):
        query, key, value = arrays
        scores = jnp.einsum("bthd,bsd->bhts", query, key, precision=precision) * 0.3
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        visible = mask(jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1]), ids)
        weights = jax.nn.softmax(masking(scores, visible))
        return jnp.sin(jnp.einsum("bhts,bsd->bthd", weights, value).astype(jnp.float32)).sum()

    return loss


@dataclasses.dataclass(frozen=True)
class Interpreted(Splash):
    platform, interprets = "cpu", True


@pytest.fixture
def interpreted(monkeypatch):
    """Splash, as the CPU's kernel. The trial has tests of its own."""
    monkeypatch.setitem(choice.KERNELS, "splash", Interpreted)
    monkeypatch.setattr(choice, "flaw_in", lambda *_: "")


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(mosaic, "_BLOCK", 8)  # So that these windows are narrow.
    with standing_in("gpu"):
        yield


@pytest.fixture
def without_tiles(monkeypatch):
    """A batch that runs in tiles gives NaN."""
    raw_scores = tiles._raw_scores
    monkeypatch.setattr(tiles, "_raw_scores", lambda *args: raw_scores(*args) * np.nan)


@pytest.mark.parametrize("name", mostly_slow(MASKS, every=4))
def test_mosaic_runs_every_ordinary_mask(name, on_a_gpu, without_tiles):
    loss = loss_with(MASKS[name], cap=2.0 if "window" in name else None)
    assert_same_gradient(attending(loss, "mosaic"), loss, ARRAYS, IDS)
    text = jax.jit(jax.grad(attending(loss, "mosaic"))).lower(ARRAYS, IDS).as_text()
    assert "stablehlo.while" not in text and "stablehlo.case" not in text


@pytest.mark.parametrize("name", mostly_slow(list(MASKS)[:8], every=5))
def test_cudnn_runs_lengths_packing_and_soft_caps(name, on_a_gpu, without_tiles):
    loss = loss_with(MASKS[name], cap=2.0 if "window" in name else None)
    assert_same_gradient(attending(loss, "cudnn"), loss, ARRAYS, IDS)


@pytest.mark.parametrize("name", mostly_slow(NO_BATCH_OF_CUDNN, every=4))
def test_a_batch_that_cudnn_cannot_take_runs_in_tiles(name, on_a_gpu):
    loss = loss_with(MASKS[name])
    assert specs_in(loss, ARRAYS, IDS, kernel="cudnn")[0].kernel
    assert_same_gradient(attending(loss, "cudnn"), loss, ARRAYS, IDS)


@pytest.mark.parametrize("name", mostly_slow(list(MASKS)[:11], every=99))
def test_splash_agrees_with_plain_attention(name, interpreted, without_tiles):
    loss = loss_with(MASKS[name], cap=2.0 if name == "causal" else None)
    assert_same_gradient(attending(loss, "splash"), loss, ARRAYS, IDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["documents in pieces", "both ways", "padding first"])
def test_odd_lengths_and_a_deep_value_in_two_parts(name, on_a_gpu, without_tiles, monkeypatch):
    positions = np.arange(601, dtype=np.int32)
    monkeypatch.setitem(globals(), "POSITIONS", positions)
    arrays = normal(2, 601, 2, 8), normal(2, 601, 8, seed=1), normal(2, 601, 7, seed=2)
    loss, ids = loss_with(MASKS[name]), np.stack([positions // 200, positions // 300])
    assert specs_in(loss, arrays, ids, kernel="mosaic")[0].kernel.value_parts == 2
    assert_same_gradient(attending(loss, "mosaic"), loss, arrays, ids)


@pytest.mark.parametrize("name", mostly_slow(["uneven", "none", "causal", "padding", "both"], 9))
def test_cudnn_runs_odd_lengths_and_many_documents(name, on_a_gpu, without_tiles):
    masks = MASKS | {"uneven": MASKS["packing"], "both": lambda i, j, ids: same(ids)}
    positions = np.arange(601, dtype=np.int32)
    arrays = normal(2, 601, 2, 8), normal(2, 601, 8, seed=1), normal(2, 601, 8, seed=2)
    loss, ids = loss_with(masks[name]), np.stack([positions // 200, positions // 33])
    assert_same_gradient(attending(loss, "cudnn"), loss, arrays, ids)


def added(scores, valid):
    return scores + (1 - valid) * -1e9


def test_padding_given_as_numbers_runs_as_a_kernel(on_a_gpu, without_tiles):
    loss = loss_with(lambda i, j, valid: of_keys(valid), masking=added)
    assert_same_gradient(attending(loss, "mosaic"), loss, ARRAYS, np.float32(IDS < 1))


LEAST = np.finfo(np.float32).min
PADDING_FIRST = MASKS["padding first"]
# A mask, and how it is applied. In the first ones, some queries see no key.
SPELLINGS = {
    "the least number added": (PADDING_FIRST, lambda x, seen: x + jnp.where(seen, 0, LEAST)),
    "-1e10 added": (PADDING_FIRST, lambda x, seen: (x + jnp.where(seen, 0, -1e10)) / 2),
    "a weak fill": (PADDING_FIRST, lambda x, seen: jnp.where(seen, x, -1e4)),
    "what is hidden": (
        lambda i, j, ids: (j > i) | of_keys(ids == 1),
        lambda x, hidden: jnp.where(hidden, -1e9, x),
    ),
    "a weak fill added": (MASKS["padding"], lambda x, seen: x + (1 - seen) * -1e4),
    "a constant window": (
        lambda *_: np.triu(np.tri(LENGTH), -40),
        lambda x, seen: jnp.where(seen == 0, -jnp.inf, x),
    ),
}


@pytest.mark.parametrize("name", mostly_slow(SPELLINGS, every=3))
def test_other_spellings_run_as_a_kernel(name, on_a_gpu, without_tiles):
    loss = loss_with(SPELLINGS[name][0], masking=SPELLINGS[name][1])
    assert_same_gradient(attending(loss, "mosaic"), loss, ARRAYS, IDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-1e10 added", "a weak fill"])
def test_a_batch_whose_scores_come_near_the_fill_runs_in_tiles(name, on_a_gpu):
    loss = loss_with(SPELLINGS[name][0], masking=SPELLINGS[name][1])
    assert specs_in(loss, ARRAYS, IDS, kernel="mosaic")[0].falls_back
    # These scores are exact, and all lie below the fill, or are too large for it to swallow.
    arrays = jnp.ones_like(ARRAYS[0]), -640 * jnp.ones_like(ARRAYS[1]), ARRAYS[2]
    arrays = arrays[0], arrays[1].at[:, ::2].multiply(2), arrays[2]
    got, expected = (jax.grad(f)(arrays, IDS)[2] for f in (attending(loss, "mosaic"), loss))
    assert error(got, expected) < 1e-3


def test_positions_that_are_an_argument_are_not_taken_for_a_mask(on_a_gpu):
    loss = loss_with(lambda i, j, at: (i >= j) & (of_keys(at) > at[:, None, :, None] - 64))
    assert not specs_in(loss, ARRAYS, IDS, kernel="mosaic")[0].kernel


def test_an_offset_comes_out_of_the_keys_exactly_and_never_makes_them_larger():
    offsets = np.array([0, 1, 8, -30, 300, -7e3, 1e-3, 4], np.float32)
    for dtype in ("bfloat16", "float16"):
        key = (normal(2, 300, 2, 8) + offsets).astype(dtype).at[0, 5, 0, 4].set(jnp.inf)
        heads = Heads(jnp.ones_like(key), key, normal(*key.shape).astype(dtype))
        moved, made = without_offset(None, Form(), heads, Made(None, jnp.zeros((2, 2, 300))))
        before, after = (np.float64(x)[1] for x in (key, moved.key))
        assert (np.ptp(before - after, 0) == 0).all() and (abs(after) <= abs(before)).all()
        assert abs(after[..., 3:5]).max() < 12 and np.isfinite(made.log_totals).all()
        assert pytest.approx((after - before).sum(-1), rel=1e-6) == made.log_totals[1].T


OFFSETS = {
    "causal": ("mosaic", "causal", None),
    "packing": ("cudnn", "packing", None),
    "large padding": ("mosaic", "padding", None),
    "soft cap": ("mosaic", "packing and padding", 30.0),
    "splash": ("splash", "causal", None),
    "splash with a soft cap": ("splash", "causal", 30.0),
}


@pytest.mark.parametrize("name", mostly_slow(OFFSETS, every=6))
def test_offsets_of_both_keys_and_values_cost_a_kernel_little_accuracy(name, request):
    kernel, mask, cap = OFFSETS[name]
    request.getfixturevalue("interpreted" if kernel == "splash" else "on_a_gpu")
    # Each document has offsets of its own.
    offsets = 3 * normal(2, 3, 64, seed=4)[:, IDS * ("packing" in mask)]
    hidden = 999 * (IDS > 0)[..., None] * (name == "large padding")
    pairs = zip(ARRAYS[1:], offsets, strict=True)
    narrow = [NARROW[0], *((x + offset + hidden).astype("bfloat16") for x, offset in pairs)]

    def loss(arrays, ids):
        query, key, value = arrays
        scores = jnp.einsum("bthd,bsd->bhts", query, key, preferred_element_type="float32") / 4
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        visible = MASKS[mask](POSITIONS[:, None], POSITIONS, ids)
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e9)).astype(value.dtype)
        mixed = jnp.einsum("bhts,bsd->bthd", weights, value)
        return (mixed * normal(*mixed.shape, seed=5).astype("bfloat16")).sum(dtype="float32")

    assert specs_in(loss, narrow, IDS, kernel=kernel)[0].kernel
    exact = jax.jit(jax.grad(loss))([x.astype("float32") for x in narrow], IDS)
    ours, plain = (jax.jit(jax.grad(f))(narrow, IDS) for f in (attending(loss, kernel), loss))
    assert all(error(a, c) < 3 * error(b, c) for a, b, c in zip(ours, plain, exact, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("other", [0, 1 - 2e-7, 2.0])
def test_such_a_batch_runs_in_tiles_if_it_has_other_numbers_or_a_row_of_padding(other, on_a_gpu):
    loss = loss_with(lambda i, j, valid: of_keys(valid), masking=lambda x, m: x + (1 - m) * -1e5)
    valid = np.float32(np.where(IDS < 1, [[other], [1]], 0) + (other > 0) * (POSITIONS == 9))
    got, expected = (jax.grad(f)(ARRAYS, valid) for f in (attending(loss, "mosaic"), loss))
    assert error(got, expected) < 0.03  # Beside that fill, scores are rounded to a 128th.


@pytest.mark.slow
def test_such_a_mask_has_a_derivative_of_its_own(on_a_gpu):
    loss = loss_with(lambda i, j, valid: of_keys(valid), masking=added)
    both = (jax.jit(jax.grad(f, 1)) for f in (attending(loss, "mosaic"), loss))
    assert error(*(each(ARRAYS, np.float32(IDS < 1)) for each in both)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jvp", "forward over reverse", "reverse over reverse", "vmap"])
def test_a_kernel_has_the_derivatives_that_it_lacks(name, on_a_gpu):
    loss = loss_with(MASKS["packing"])
    got, expected = (
        jax.jit(lambda x, f=f: TRANSFORMATIONS[name](lambda x: f(x, IDS), x))(ARRAYS)
        for f in (attending(loss, "mosaic"), loss)
    )
    assert error(got, expected) < 1e-4


def test_splash_is_lowered_for_a_tpu_once_in_each_pass_and_the_cpu_runs_tiles(monkeypatch):
    monkeypatch.setattr(choice, "flaw_in", lambda *_: "")
    loss = loss_with(MASKS["packing"])
    gradient = jax.jit(jax.value_and_grad(attending(loss, "splash")))
    text = jax.export.export(gradient, platforms=["tpu"])(NARROW, IDS).mlir_module()
    assert text.count("@tpu_custom_call") == 3  # Forward, and for the queries and the keys.
    assert error(gradient(NARROW, IDS), jax.jit(jax.value_and_grad(loss))(ARRAYS, IDS)) < 0.05


@pytest.mark.parametrize("name", mostly_slow(["packing", "window", "padding"], every=3))
def test_jax_lowers_what_cudnn_is_asked_for_once_in_each_pass(name, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as binding

    monkeypatch.setattr(binding, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(binding, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(_compat, "CUDNN_PACKS_SHARED_KEYS", True)
    monkeypatch.setattr(choice, "flaw_in", lambda *_: "")
    monkeypatch.setattr(Cudnn, "fitted", classmethod(lambda cls, *_: cls()))
    is_capped = _compat.CUDNN_MODIFIES_SCORES and name == "window"
    loss = loss_with(MASKS[name], cap=5.0 if is_capped else None)
    gradient = jax.jit(jax.value_and_grad(attending(loss, "cudnn")))
    text = gradient.trace(NARROW, IDS).lower(lowering_platforms=("cuda",)).as_text()
    # Under a cap, the backward pass runs the forward one again, on values with no offset.
    assert text.count("__cudnn$fmhaSoftmax") == 2 + is_capped and text.count("SoftmaxBackward") == 1


def test_what_no_kernel_takes_runs_in_tiles(on_a_gpu):
    def takers(mask, **options):
        loss = loss_with(mask, **options)
        return [x for x in ("mosaic", "cudnn") if specs_in(loss, ARRAYS, IDS, kernel=x)[0].kernel]

    assert takers(MASKS["causal"]) == ["mosaic", "cudnn"]
    assert [takers(MASKS[name]) for name in NO_BAND_OF_CUDNN] == [["mosaic"]] * 2
    assert takers(MASKS["causal"], precision="highest") == []
    assert takers(MASKS["causal"], masking=lambda x, seen: jnp.where(seen, x, -50)) == []
    assert takers(lambda i, j, ids: (i >= j) | (j < 9)) == []


def heads_of(length=512, depth=64, key_heads=2, dtype="bfloat16", ids=False, padding=False):
    query, key = (jax.ShapeDtypeStruct((2, length, n, depth), dtype) for n in (4, key_heads))
    numbers, flags = (jax.ShapeDtypeStruct((2, length), x) for x in ("int32", "bool"))
    return Heads(query, key, key, *[numbers if ids else None] * 2, None, flags if padding else None)


def test_each_card_and_release_gets_only_what_its_cudnn_has(monkeypatch):
    def takes(capability, form=Form(ahead=0, has_same_ids=True), **sizes):  # noqa: B008
        device = types.SimpleNamespace(platform="gpu", compute_capability=capability)
        return Cudnn.fitted(device, True, form, heads_of(**sizes)) is not None

    assert takes("8.9", length=511, padding=True) and not takes("7.5")
    assert takes("9.0", depth=256) and not takes("8.0", depth=256)
    assert not takes("9.0", dtype="float32") and not takes("8.0", ids=True, key_heads=4)
    assert Cudnn.fitted(HOPPER, False, Form(), heads_of()) is None
    for is_new in (False, True):
        monkeypatch.setattr(_compat, "CUDNN_PACKS_SHARED_KEYS", is_new)
        monkeypatch.setattr(_compat, "CUDNN_MODIFIES_SCORES", is_new)
        assert takes("9.0", ids=True) == takes("9.0", Form(cap=5)) == is_new
        assert takes("9.0", ids=True, key_heads=4)


def test_a_t4_gets_no_kernel_and_no_warning():
    t4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5")
    names = choice.names_for("gpu", is_present=True)
    assert (
        choice.chosen_kernel(
            choice.Kernels(names, t4, True), Form(ahead=0), heads_of(dtype="float16")
        )
        is None
    )


@pytest.mark.parametrize(
    ("mask", "length", "other"),
    [("packing", 8192, ["cudnn"]), ("causal", 8192, ["mosaic"]), ("packing", 2048, [])],
)
def test_long_rows_are_offered_the_faster_kernel_and_the_leaner(mask, length, other, monkeypatch):
    monkeypatch.setattr(choice, "flaw_in", lambda *_: "")
    arrays = [jax.ShapeDtypeStruct((2, length, *x.shape[2:]), x.dtype) for x in NARROW]
    problem = outcome_of(jaxckpt.plan(loss_with(MASKS[mask]), NARROW, IDS)).problem
    args = arrays, jax.ShapeDtypeStruct((2, length), "int32")
    traced = trace(loss_with(MASKS[mask]), args, {}, problem.program.memory, "test")
    with standing_in("gpu", is_present=True):
        target = attention.find_target("gpu-h100")
        program = dataclasses.replace(problem.program, loss=traced, target=target)
        offers = list(attention.FusedAttention.alternatives(program))
        specs = [attention._with_kernels(x.build(program).traced_loss.jaxpr)[0] for x in offers]
    assert [x.kernel for x in offers] == ["cudnn mosaic", *other]
    work = {
        type(x.params["spec"].kernel): x.params["spec"].work(
            *(var.aval for var in x.invars[2:5]), backwards=True
        )
        for x in specs
    }
    if other:
        fast, lean = work[CudnnStandIn], work[MosaicStandIn]
        assert fast.flops * fast.slowdown < lean.flops * lean.slowdown
        assert fast.scratch_bytes > lean.scratch_bytes


def test_a_kernel_that_takes_every_batch_comes_first(on_a_gpu):
    def chosen(**masks):
        form, names = Form(ahead=0, has_same_ids=True), ["cudnn", "mosaic"]
        return type(choice.chosen_kernel(choice.Kernels(names), form, heads_of(**masks)))

    assert (chosen(), chosen(ids=True)) == (CudnnStandIn, MosaicStandIn)


@dataclasses.dataclass(frozen=True)
class Mistaken(MosaicStandIn):
    mistake = ""

    def _mask(self, form, mask, query, key):
        if self.mistake == "raises":
            raise RuntimeError("no such driver")
        return super()._mask(form, mask._replace(**{self.mistake: None}), query, key)


@pytest.mark.parametrize(
    "case",
    mostly_slow([("first", "differs"), ("raises", "no such driver"), ("valid_keys", "differs")], 2),
)
def test_a_kernel_that_fails_its_trial_is_not_used(case, monkeypatch):
    mistake, words = case
    monkeypatch.setitem(choice.KERNELS, "own", type("Own", (Mistaken,), {"mistake": mistake}))
    loss = loss_with(MASKS["packing and padding"])
    with pytest.warns(PlannerWarning, match=words):
        assert not specs_in(loss, ARRAYS, IDS, kernel="own")[0].kernel


@pytest.mark.slow
@pytest.mark.parametrize("kind", [MosaicStandIn, CudnnStandIn])
def test_a_long_rows_trial_is_short_and_keeps_its_band_and_its_remainder(kind, on_a_gpu):
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Watched(kind):
        def forward(self, form, heads):
            seen.append((heads.lengths, form.behind))
            return super().forward(form, heads)

    form = Form(0.125, cap=30, behind=4000, ahead=0, has_same_ids=True, empty_factor=math.nan)
    sizes = heads_of(length=2**15 + 3, depth=8, key_heads=4, ids=True, padding=True)
    assert flaw_in(Watched.fitted(None, True, form, sizes), form, sizes) == ""
    assert set(seen) == {((2051, 2051), 250)}


@pytest.mark.slow
def test_splash_passes_its_trial_under_jit(monkeypatch):
    monkeypatch.setitem(choice.KERNELS, "splash", Interpreted)
    found, loss = [], loss_with(MASKS["packing and padding"], cap=3)
    jax.eval_shape(lambda x: found.extend(specs_in(loss, x, IDS, kernel="splash")), ARRAYS)
    assert found[0].kernel


def test_a_kernel_makes_the_graph_that_tiles_do(on_a_gpu):
    """So a saved plan still fits a machine on which the kernel fails its trial."""
    loss = loss_with(MASKS["packing"])
    graphs = (rewritten(loss, ARRAYS, IDS, kernel=x).graph for x in ("", "mosaic", "cudnn"))
    assert len({graph.fingerprint for graph in graphs}) == 1


@pytest.fixture
def with_a_kernel(monkeypatch):
    """The planner is offered one on the CPU."""
    monkeypatch.setitem(choice.KERNELS, "mosaic", MosaicStandIn)
    monkeypatch.setattr(choice, "flaw_in", lambda *_: "")
    monkeypatch.setattr(attention, "names_for", lambda *_: ["mosaic"])


LONG = functools.partial(gpt, layers=1, width=16, heads=2, length=1024, rows=1, vocabulary=16)


def test_a_plan_with_room_takes_the_kernel_unless_that_is_turned_off(with_a_kernel, tmp_path):
    loss, *args = LONG()
    plan = jaxckpt.plan(loss, *args, budget="1GiB")
    assert "attention fused, by Tokamax's Mosaic kernel, at workloads.py" in str(plan)
    assert plan.overhead < 0 and "less time, estimated" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert_same_gradient(jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json").fn, loss, *args)
    memory = {"enable_fused_attention": False}
    assert jaxckpt.plan(loss, *args, budget="1GiB", memory=memory).fn is loss
    assert "fused" not in str(
        jaxckpt.plan(loss, *args, saved=tmp_path / "plan.json", memory=memory)
    )
    assert_same_gradient(plan.fn, loss, args[0], args[1].repeat(2, 0))


@pytest.mark.slow
def test_with_a_kernel_a_larger_budget_never_has_a_larger_overhead(with_a_kernel):
    loss, *args = LONG(layers=2)
    least = jaxckpt.plan(loss, *args, budget="min")
    budgets = least.peak_bytes * np.array([1.5, 4, 30, 1000])
    found = [least.overhead, *(jaxckpt.plan(loss, *args, budget=int(x)).overhead for x in budgets)]
    assert found == sorted(found, reverse=True) and found[-1] < 0


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"budget": "1GiB"}, {"microbatches": 2}])
def test_a_step_takes_the_kernel_with_or_without_a_budget(fields, with_a_kernel):
    loss, params, tokens = LONG(rows=2)
    step = jaxckpt.train_step(loss, optax.sgd(1.0), **fields)
    state = step.init(params)
    assert "attention fused" in str(step.plan(state, tokens))
    expected = plain_training(loss, optax.sgd(1.0), params, [tokens])[0]
    got = jax.device_get(step(state, tokens)[0].params)
    assert error(*(jax.tree.map(np.subtract, x, params) for x in (got, expected))) < 1e-3
