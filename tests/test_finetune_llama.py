"""The Llama example in `examples/`, on tiny random weights and against a reference in NumPy."""

import itertools
import json
import subprocess
import sys

import finetune_llama
import jax
import jax.numpy as jnp
import llama
import llama_files
import numpy as np
import packing
import pytest
from flax import nnx
from model_files import ModelError, read_tokenizer
from safetensors.numpy import load_file, save_file

# Of the four pairs of a head, this keeps the first, blends the second and slows the others.
SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALING |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "rope_scaling": SCALING,
    "torch_dtype": "bfloat16",
}
BLOCK = {
    "input_layernorm": (24,),
    "self_attn.q_proj": (32, 24),
    "self_attn.k_proj": (16, 24),
    "self_attn.v_proj": (16, 24),
    "self_attn.o_proj": (24, 32),
    "post_attention_layernorm": (24,),
    "mlp.gate_proj": (40, 24),
    "mlp.up_proj": (40, 24),
    "mlp.down_proj": (24, 40),
}
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
WORDS = ["?", "<s>", "</s>", "to", "be", "or", "not"]
# With 16 tokens a row, that is 11 rows to train on and one held out.
TEXT = "\n\n".join("to be or not " * (1 + n % 2) for n in range(24))
SMALL = ["--rows", "8", "--length", "16", "--learning-rate", "0.01"]


def write_model(folder, sharded=True, **changes):
    """A model's folder as the Hub has them. Returns its tensors."""
    shapes = {f"model.layers.{at}.{name}": x for at in range(2) for name, x in BLOCK.items()}
    shapes |= {"model.embed_tokens": (32, 24), "model.norm": (24,)}
    if not changes.get("tie_word_embeddings"):
        shapes["lm_head"] = (32, 24)
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.3, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    files = dict(zip(tensors, itertools.cycle(SHARDS if sharded else ["model.safetensors"])))
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    if sharded:
        (folder / llama_files.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    model = {"type": "WordLevel", "vocab": {x: at for at, x in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    tokenizer["pre_tokenizer"] = {"type": "WhitespaceSplit"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tensors


def reference_logits(tensors, tokens, scaled=True):
    """One document's logits in float64, a layer and a head at a time."""
    weights = {name.removesuffix(".weight"): x.astype(np.float64) for name, x in tensors.items()}
    frequencies = 100.0 ** -(np.arange(4) / 4)
    if scaled:
        blend = (32 * frequencies[1] / (2 * np.pi) - 1) / (4 - 1)
        frequencies *= [1, blend + (1 - blend) / 8, 1 / 8, 1 / 8]
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), frequencies))

    def norm(x, weight):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weight

    def head(x, at):
        return x[:, 8 * at : 8 * at + 8]

    def turned(x):
        return (x[:, :4] + 1j * x[:, 4:]) * turn

    x = weights["model.embed_tokens"][tokens]
    for layer in range(2):
        w = {name.split(".")[-1]: weights[f"model.layers.{layer}.{name}"] for name in BLOCK}
        q, k, v = (norm(x, w["input_layernorm"]) @ w[f"{name}_proj"].T for name in "qkv")
        mixed = []
        for at in range(4):
            scores = (turned(head(q, at)) @ turned(head(k, at // 2)).conj().T).real / np.sqrt(8)
            shares = np.tril(np.exp(scores))
            mixed.append(shares / shares.sum(-1, keepdims=True) @ head(v, at // 2))
        x = x + np.hstack(mixed) @ w["o_proj"].T
        gate, up = (
            norm(x, w["post_attention_layernorm"]) @ w[f"{name}_proj"].T for name in ("gate", "up")
        )
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["down_proj"].T
    return norm(x, weights["model.norm"]) @ weights.get("lm_head", weights["model.embed_tokens"]).T


def reference_loss(tensors, documents):
    losses = []
    for document in documents:
        logits = reference_logits(tensors, document[:-1])
        right = logits[np.arange(len(logits)), document[1:]]
        losses.extend(np.log(np.exp(logits).sum(-1)) - right)
    return np.mean(losses)


def logits_of(folder, batch):
    config = llama_files.read_config(folder)
    model = jax.eval_shape(lambda: llama.Llama(config))
    nnx.update(model, llama_files.read_weights(folder, config))
    inputs = batch["inputs"], batch["positions"], batch["segments"]
    return np.asarray(jax.jit(llama.Llama.__call__)(model, *inputs))


@pytest.mark.parametrize(
    ("sharded", "changes", "scaled"),
    [(True, {}, True), (False, {"tie_word_embeddings": True, "rope_scaling": None}, False)],
    ids=["as Llama 3.1", "as SmolLM2"],
)
def test_packed_documents_get_the_logits_that_each_has_alone(tmp_path, sharded, changes, scaled):
    tensors = write_model(tmp_path, sharded, **changes)
    first, second = [*range(1, 8)], [*range(30, 10, -1)]
    logits = logits_of(tmp_path, packing.to_batch([[first, second]], 28))[0]
    alone = [reference_logits(tensors, document[:-1], scaled) for document in (first, second)]
    np.testing.assert_allclose(logits[:25], np.vstack(alone), atol=1e-4)
    assert np.isfinite(logits).all()


def test_both_spellings_of_a_config_are_read(tmp_path):
    write_model(tmp_path)
    old = llama_files.read_config(tmp_path)
    new = {"rope_parameters": SCALING | {"rope_theta": 100.0}, "dtype": "bfloat16"}
    write_model(tmp_path, rope_scaling=None, rope_theta=None, torch_dtype=None, **new)
    assert llama_files.read_config(tmp_path) == old
    assert (old.eos_token_id, old.dtype, old.rope_scaling.factor) == (2, "bfloat16", 8)


def test_the_built_in_shape_has_eight_billion_parameters():
    shapes = jax.tree.leaves(jax.eval_shape(lambda: llama.Llama(llama.LLAMA_3_1_8B)))
    block = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336 + 2 * 4096
    assert sum(x.size for x in shapes) == 32 * block + 2 * 128256 * 4096 + 4096 == 8_030_261_248


def test_packing_keeps_every_target_once_and_restarts_positions():
    rows = packing.pack([[1, 10, 2], [1, 11, 2], [1, 20, 21, 22, 23, 24, 25, 2], [1, 12, 2]], 5)
    batch = {name: x.tolist() for name, x in packing.to_batch(rows, 5).items()}
    assert batch["inputs"] == [[1, 10, 1, 11, 0], [1, 20, 21, 22, 23], [24, 25, 1, 12, 0]]
    assert batch["targets"] == [[10, 2, 11, 2, 0], [20, 21, 22, 23, 24], [25, 2, 12, 2, 0]]
    assert batch["positions"] == [[0, 1, 0, 1, 0], [0, 1, 2, 3, 4], [0, 1, 0, 1, 0]]
    assert batch["segments"] == [[1, 1, 2, 2, 0], [1, 1, 1, 1, 1], [1, 1, 2, 2, 0]]
    assert batch["weights"] == [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1], [1, 1, 1, 1, 0]]


def test_a_short_document_fills_the_gap_in_an_earlier_row():
    first, second, short = [1, 10, 11, 2], [1, 20, 21, 22, 2], [1, 30, 2]
    assert packing.pack([first, second, short], 5) == [[first, short], [second]]


def test_an_epoch_has_each_row_once_and_can_be_entered_anywhere():
    def targets(skip):
        batches = packing.shuffled([[[0, n]] for n in range(7)], 3, 1, skip)
        return [batch["targets"][:, 0].tolist() for batch in itertools.islice(batches, 9 - skip)]

    whole = targets(0)
    assert list(map(len, whole)) == [3, 3, 1] * 3
    assert sorted(itertools.chain(*whole[3:6])) == list(range(7))
    assert whole[:3] != whole[3:6]
    assert all(targets(skip) == whole[skip:] for skip in range(9))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type = 'gpt2'.*only 'llama'"),
        ({"attention_bias": True}, "attention_bias = True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type = 'yarn'"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"intermediate_size": 48}, r"down_proj.weight of shape \(24, 48\).*same model"),
        ({"num_hidden_layers": 1}, "more than 1 layers"),
    ],
)
def test_a_model_that_would_give_wrong_results_is_refused(tmp_path, changes, message):
    write_model(tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        llama_files.read_weights(tmp_path, llama_files.read_config(tmp_path))


@pytest.mark.parametrize("file", [SHARDS[1], llama_files.INDEX])
def test_a_cut_or_missing_file_is_named(tmp_path, file):
    write_model(tmp_path)
    config = llama_files.read_config(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-40])
    with pytest.raises(ModelError, match=f"{file} is damaged"):
        llama_files.read_weights(tmp_path, config)
    (tmp_path / file).unlink()
    with pytest.raises(ModelError, match=f"has no .*{file}"):
        llama_files.read_weights(tmp_path, config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a text file"),
        (["text.txt", "--model", "llama-3.1-8b"], "only a shape"),
        (["text.txt", "--learning-rate", "nan"], "not a number above 0"),
        (["text.txt", "--checkpoints", "gs://bucket/run"], "is a URL"),
    ],
)
def test_a_bad_option_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit):
        finetune_llama.parse(arguments)
    assert message in capsys.readouterr().err


@pytest.fixture
def command(tmp_path):
    """The script's arguments for a tiny model and a text."""
    pytest.importorskip("tokenizers", reason="it needs jaxckpt[finetune]")
    (tmp_path / "model").mkdir()
    write_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT)
    files = [tmp_path / "text.txt", "--model", tmp_path / "model", "--json", tmp_path / "out.json"]
    return [*map(str, files), *SMALL]


@pytest.mark.manual
@pytest.mark.parametrize("options", [["--rank", "2", "--microbatches", "2"], ["--all-weights"]])
def test_a_run_on_four_devices_follows_plain_jax_and_saves_what_it_learned(
    command, tmp_path, capsys, options
):
    saved = tmp_path / "trained"
    finetune_llama.main([*command, *options, "--steps", "4", "--compare", "--save", str(saved)])
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["losses"] == pytest.approx(figures["plain"], rel=1e-4)
    assert f"step 2  loss {figures['losses']['2']:.5f}  on 42 tokens" in capsys.readouterr().out

    held_out = [[1, 3, 4, 5, 6, 2], [1, 3, 4, 5, 6, 3, 4, 5, 6, 2]]
    before = reference_loss(write_model(tmp_path), held_out)
    after = reference_loss(load_file(saved / "model.safetensors"), held_out)
    assert figures["held_out"]["0"] == pytest.approx(before, rel=1e-5)
    assert figures["held_out"]["4"] == pytest.approx(after, rel=1e-5)
    assert llama_files.read_config(saved).dtype == "float32"
    assert after < before - 0.5


@pytest.mark.manual
def test_a_run_in_four_bits_follows_plain_jax_and_saves_the_weights_that_it_used(command, tmp_path):
    saved, options = tmp_path / "trained", ["--rank", "2", "--four-bits", "--steps", "4"]
    finetune_llama.main([*command, *options, "--compare", "--save", str(saved)])
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["losses"] == pytest.approx(figures["plain"], rel=1e-4)

    held_out = [[1, 3, 4, 5, 6, 2], [1, 3, 4, 5, 6, 3, 4, 5, 6, 2]]
    exact = reference_loss(write_model(tmp_path), held_out)
    assert 1e-4 < abs(figures["held_out"]["0"] / exact - 1) < 0.1
    after = reference_loss(load_file(saved / "model.safetensors"), held_out)
    assert figures["held_out"]["4"] == pytest.approx(after, rel=1e-5)


@pytest.mark.manual
def test_a_compact_run_follows_float32_resumes_and_saves_its_true_weights(command, tmp_path):
    saved, options = tmp_path / "trained", ["--all-weights", "--compact"]
    options += ["--checkpoints", str(tmp_path / "run")]
    finetune_llama.main([*command, *options, "--steps", "2"])
    finetune_llama.main([*command, *options, "--steps", "4", "--compare", "--save", str(saved)])
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["losses"] == pytest.approx(figures["plain"], rel=5e-3)
    weights = load_file(saved / "model.safetensors").values()
    assert all((x != x.astype(jnp.bfloat16).astype(x.dtype)).any() for x in weights)


@pytest.mark.manual
def test_a_killed_run_resumes_with_the_losses_of_an_unbroken_one(command, tmp_path):
    script = [sys.executable, finetune_llama.__file__, *command, "--every", "3"]
    checkpoints = ["--checkpoints", str(tmp_path / "run")]
    # This run is too long to end before the kill, which may land within a save.
    killed = [*script, *checkpoints, "--steps", "100000"]
    with subprocess.Popen(killed, stdout=subprocess.PIPE, encoding="utf-8") as process:
        is_past_a_checkpoint = any(line.startswith("step 4 ") for line in process.stdout)
        process.kill()
    assert is_past_a_checkpoint
    done = max(int(x.name) for x in (tmp_path / "run").iterdir() if x.name.isdecimal())

    def losses(*options):
        subprocess.run([*script, *options, "--steps", str(done + 4)], check=True)
        return list(json.loads((tmp_path / "out.json").read_text())["losses"].items())

    resumed = losses(*checkpoints)
    assert len(resumed) == done + 4
    assert dict(resumed) == dict(losses())

    with pytest.raises(SystemExit, match=f"has done {done + 4} steps already"):
        finetune_llama.main([*command, *checkpoints, "--steps", "1"])
    with pytest.raises(SystemExit, match=r"--rows is 8, not 4.*new --checkpoints"):
        finetune_llama.main([*command, *checkpoints, "--rows", "4"])
    (tmp_path / "text.txt").write_text(f"not to be\n\n{TEXT}")
    with pytest.raises(SystemExit, match="text's digest"):
        finetune_llama.main([*command, *checkpoints])
    (tmp_path / "text.txt").write_text(TEXT)
    shard = tmp_path / "model" / SHARDS[0]
    save_file({name: x / 2 for name, x in load_file(shard).items()}, shard)
    with pytest.raises(SystemExit, match="model's digest"):
        finetune_llama.main([*command, *checkpoints])


@pytest.mark.manual
def test_a_folder_with_something_else_in_it_is_not_taken_for_checkpoints(command, tmp_path):
    (notes := tmp_path / "runs" / "0" / "notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    with pytest.raises(SystemExit, match="no usable checkpoint 0"):
        finetune_llama.main([*command, "--checkpoints", str(tmp_path / "runs"), "--steps", "1"])
    assert notes.read_text() == "mine"


@pytest.mark.manual
def test_a_tokenizer_that_was_saved_to_cut_and_pad_does_neither(tmp_path):
    write_model(tmp_path)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 3}, "direction": "Right", "pad_to_multiple_of": None}
    pad |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "?"}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(stored | {"truncation": cut, "padding": pad})
    )
    documents = packing.to_documents("to\n\nto be or not", read_tokenizer(tmp_path), 1, 2)
    assert documents == [[1, 3, 2], [1, 3, 4, 5, 6, 2]]


@pytest.mark.manual
def test_planning_for_a_target_needs_only_the_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    finetune_llama.main(["--model", str(tmp_path), "--target", "cpu", "--budget", "1GiB", *SMALL])
    assert "in a budget of 1.0 GiB" in capsys.readouterr().out


@pytest.mark.manual
@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" \n", [], "is empty"),
        ("to be", [], "only one row.*--held-out"),
        (TEXT, ["--held-out", "absent.txt"], "cannot read 'absent.txt'"),
        (TEXT, ["--length", "65"], "--length 64"),
        (TEXT, ["--budget", "lots"], "--budget.*lots"),
    ],
    ids=["empty", "short", "held out", "length", "budget"],
)
def test_bad_input_is_explained(command, tmp_path, text, options, message):
    (tmp_path / "text.txt").write_text(text)
    with pytest.raises(SystemExit, match=message):
        finetune_llama.main([*command, *options])
