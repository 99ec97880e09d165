"""The example in `examples/`, on a tiny random GPT-2 and on the pretrained one if it is here."""

import codecs
import importlib
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import text_batches

pytestmark = pytest.mark.manual

TEXT = "".join(f"Café no. {n}:\n{'to be or not ' * (n % 5)}\n\n" for n in range(40))
SMALL = ["--rows", "8", "--length", "64", "--steps", "4", "--learning-rate", "0.01"]


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("tokenizers", reason="it needs jaxckpt[finetune]")
    return importlib.import_module("finetune_gpt2")


@pytest.fixture(scope="module")
def tiny(example, tmp_path_factory):
    """A model's folder as the Hub has them, with random weights and a token for each byte."""
    start, folder = tmp_path_factory.mktemp("start"), tmp_path_factory.mktemp("tiny")
    # Byte-level tokenizers spell the 68 unprintable bytes with the code points from 256 on.
    codes = [*range(33, 127), *range(161, 173), *range(174, 324)]
    bytewise = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    pairs = dict(type="BPE", vocab={chr(code): at for at, code in enumerate(codes)}, merges=[])
    tokenizer = dict(version="1.0", added_tokens=[], model=pairs)
    tokenizer |= {"pre_tokenizer": bytewise, "decoder": bytewise}
    (start / "tokenizer.json").write_text(json.dumps(tokenizer))
    sizes = {"vocab_size": 257, "n_positions": 64, "n_embd": 16, "n_head": 2, "n_layer": 2}
    config = sizes | {"model_type": "gpt2", "eos_token_id": 256}
    (start / "config.json").write_text(json.dumps(config))
    model, tokens = example.gpt2.GPT2(**sizes), np.zeros((1, 1), np.int32)
    params = jax.jit(model.init)(jax.random.key(0), tokens, tokens == 0)["params"]
    example.gpt2.save(example.gpt2.Pretrained(start, model, None, 256), params, folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("mark", "encoding", "ending"),
    [
        (b"", "utf-8", "\n"),
        (b"", "utf-8", "\r"),
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
        (codecs.BOM_UTF32_LE, "utf-32-le", "\n"),
    ],
)
def test_a_text_is_the_same_however_it_was_saved(text, mark, encoding, ending):
    text.write_bytes(mark + TEXT.replace("\n", ending).encode(encoding))
    assert text_batches.read_text(text) == TEXT
    assert text_batches.read_text(text, encoding) == TEXT


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", [], "is empty"),
        (b"To be.", [], r"too short.* 6 tokens in 1 row.*--rows 1"),
        (TEXT.encode("cp1252"), [], "not text in utf-8.*--encoding"),
        (b"T\0o\0", [], "not text in utf-8.*--encoding"),
        (b"To be.", ["--encoding", "klingon"], "not a text encoding"),
        (b"To be.", ["--length", "65"], "--length 64"),
        (b"To be.", ["--budget", "lots"], "--budget.*lots"),
        (None, [], "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_explained(example, tiny, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example.main([str(tmp_path / "text.txt"), "--model", str(tiny), *SMALL, *options])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: data[:40], "damaged"),
        ("model.safetensors", lambda data: data[:-40], "damaged"),
        ("config.json", lambda data: data.replace(b"gpt2", b"bert"), "is a bert model"),
        ("config.json", lambda data: data.replace(b"n_embd", b"width"), "damaged.*n_embd"),
        ("config.json", lambda data: data.replace(b"16", b"32"), "from the same model"),
    ],
)
def test_a_bad_model_is_explained(example, tiny, text, tmp_path, file, change, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / file).unlink()
    if change is not None:
        (folder / file).write_bytes(change((tiny / file).read_bytes()))
    with pytest.raises(SystemExit, match=message):
        example.main([str(text), "--model", str(folder), *SMALL])


def test_rows_hold_the_whole_text_and_padding_counts_for_nothing(example, tiny):
    pretrained = example.gpt2.find(str(tiny))
    rows = text_batches.to_rows(TEXT, pretrained.tokenizer, 48)
    assert max(map(len, rows)) == 48 > min(map(len, rows))
    assert pretrained.tokenizer.decode([token for row in rows for token in row]) == TEXT.strip()

    params, loss = (
        example.gpt2.read_weights(pretrained),
        jax.jit(example.token_loss, static_argnums=0),
    )
    two = [rows[0][:5], rows[1][:20]]
    short, long = (
        loss(pretrained.model, params, text_batches.padded([row], len(row), 256))[0] for row in two
    )
    both, weight = loss(pretrained.model, params, text_batches.padded(two, 48, 256))
    assert weight == 25
    np.testing.assert_allclose(both, (5 * short + 20 * long) / 25, rtol=1e-5)


def test_the_planned_run_follows_the_plain_one_and_saves_what_it_learned(
    example, tiny, text, tmp_path
):
    saved, figures = tmp_path / "trained", tmp_path / "figures.json"
    command = [sys.executable, example.__file__, text, "--model", tiny, *SMALL, "--compare"]
    options = ["--microbatches", "2", "--save", saved, "--json", figures, "--prompt", "to be"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    plain, planned = map(json.loads(figures.read_text()).get, ["plain", "planned"])
    np.testing.assert_allclose(planned["losses"], plain["losses"], rtol=1e-4)
    assert planned["compiled_bytes"] < plain["compiled_bytes"] < plain["real_bytes"]
    assert "peak resident memory" in done.stdout

    trained = example.gpt2.find(str(saved))
    batch = next(
        text_batches.batches(text_batches.to_rows(TEXT, trained.tokenizer, 64), 8, 64, 256)
    )
    loss = example.token_loss(trained.model, example.gpt2.read_weights(trained), batch)[0]
    assert loss < planned["losses"][0] - 0.5


def test_the_pretrained_weights_know_english(example):
    from huggingface_hub import try_to_load_from_cache

    gpt2 = example.gpt2
    weights = try_to_load_from_cache(gpt2.DEFAULT, gpt2.WEIGHTS)
    if not isinstance(weights, str):
        pytest.skip(f"{gpt2.DEFAULT} is not downloaded: run examples/finetune_gpt2.py once")
    pretrained = gpt2.find(weights.removesuffix(gpt2.WEIGHTS))
    params = gpt2.read_weights(pretrained)
    assert gpt2.continuation(pretrained, params, "The president of the United", 1, 0) == " States"

    sentence = "The children went to school in the morning, and came home in the afternoon."
    tokens = pretrained.tokenizer.encode(sentence).ids
    loss = jax.jit(example.token_loss, static_argnums=0)
    english, backwards = (
        loss(pretrained.model, params, text_batches.padded([row], 24, pretrained.end_of_text))[0]
        for row in (tokens, tokens[::-1])
    )
    # Guessing among the 50,257 tokens would lose 10.8.
    assert english < 3.5 < 6 < backwards
