"""Fine-tune a pretrained Llama on a text file, with LoRA or all weights, under a memory budget.

pip install ".[finetune]"
python examples/finetune_llama.py my_text.txt --checkpoints my_run --save my_model
python examples/finetune_llama.py --model llama-3.1-8b --target gpu-l4 --rows 1 --length 2048
"""

import argparse
import dataclasses
import hashlib
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama
import llama_files
import optax
import packing
import plain_jax
from checkpoints import Checkpoints, ResumeError
from command_line import check_budget, count, count_or_auto, local_folder, new_folder, say
from flax import nnx
from model_files import CONFIG, ModelError, find_folder, read_tokenizer
from text_batches import Batch, TextError, read_text

import jaxckpt

CLIP_NORM = 1.0
DTYPES = "float32", "bfloat16", "float16"
SHAPES = {"llama-3.1-8b": llama.LLAMA_3_1_8B}
Rows = list[packing.Row]


def loss_fn(model: llama.Llama, batch: Batch) -> jaxckpt.Loss:
    logits = model(batch["inputs"], batch["positions"], batch["segments"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    tokens = jnp.sum(batch["weights"])
    mean = (losses * batch["weights"]).sum() / jnp.maximum(tokens, 1)
    # The weight is for the mean over the held-out batches.
    return jaxckpt.Loss(mean, tokens, metrics={"tokens": tokens})


def trained_variables(options: argparse.Namespace) -> type[nnx.Variable]:
    return nnx.LoRAParam if options.rank else nnx.Param


def make_step(options: argparse.Namespace) -> Any:
    devices = jaxckpt.target_devices(options.target) if options.target else jax.devices()
    precision: dict[str, Any] = {}
    if options.dtype != "float32":
        precision = {
            "accumulation": "mixed_precision",
            "compute_dtype": options.dtype,
            "keep_precision": ["params/*norm/weight"],  # 16 bits would round their small updates.
        }
    optimizer = optax.adamw(options.learning_rate)
    return jaxckpt.nnx.train_step(
        loss_fn,
        jaxckpt.compact(optimizer) if options.compact else optimizer,
        wrt=trained_variables(options),
        budget=options.budget,
        mesh=jax.sharding.Mesh(devices, "data") if len(devices) > 1 else None,
        target=options.target,
        clip_norm=CLIP_NORM,
        microbatches=options.microbatches,
        combine_metrics={"tokens": "sum"},
        **precision,
    )


def for_training(options: argparse.Namespace, config: llama.Config) -> llama.Config:
    """Frozen weights keep the file's dtype. Trained ones need float32 to take small updates, or
    else `compact`."""
    if options.length > (most := config.max_position_embeddings):
        raise ModelError(f"{options.model!r} has {most} positions. Give --length {most}.")
    trained = "bfloat16" if options.compact else "float32"
    return config if options.rank else dataclasses.replace(config, dtype=trained)


def make_model(options: argparse.Namespace, config: llama.Config, weights: Any = None) -> Any:
    model = llama.Llama(config, rank=options.rank, dtype=options.dtype, packed=options.four_bits)
    if weights is not None:
        nnx.update(model, weights)
    return model


def full_batch(options: argparse.Namespace) -> Batch:
    """A batch of the largest shape, to plan for."""
    return packing.to_batch([[]] * options.rows, options.length)


def start(options: argparse.Namespace, folder: Path, config: llama.Config) -> tuple[Any, Any]:
    """The step and its first state."""
    step, weights = make_step(options), llama_files.read_weights(folder, config, options.four_bits)
    batch = full_batch(options)
    # The function is only traced, so the model's random weights are never made. After planning,
    # each device gets its part of the pretrained weights, and makes its part of LoRA's.
    state = step.init(lambda: make_model(options, config, weights), batch=batch, copy=False)
    say(f"{step.plan(state, batch)}\n")
    return step, state


def read_rows(options: argparse.Namespace, folder: Path, config: llama.Config) -> tuple[Rows, Rows]:
    """The rows to train on, and those to evaluate on."""
    tokenizer = read_tokenizer(folder)

    def documents_in(file: Path) -> list[list[int]]:
        text = read_text(file, options.encoding)
        documents = packing.to_documents(text, tokenizer, config.bos_token_id, config.eos_token_id)
        if (largest := max(map(max, documents))) >= config.vocab_size:
            raise ModelError(
                f"{options.model!r} has {config.vocab_size} tokens, but its tokenizer gave number "
                f"{largest}. Take the tokenizer and {CONFIG} from the same model."
            )
        return documents

    rows = packing.pack(documents_in(options.text), options.length)
    if options.held_out is not None:
        return rows, packing.pack(documents_in(options.held_out), options.length)
    if len(rows) < 2:
        raise TextError(
            f"{str(options.text)!r} fills only one row, so none can be held out. Give more text, "
            "a smaller --length, or --held-out."
        )
    kept = len(rows) - max(1, len(rows) // 20)
    return rows[:kept], rows[kept:]


def open_checkpoints(
    options: argparse.Namespace, folder: Path, config: llama.Config, rows: Rows
) -> Checkpoints:
    """The budget, microbatches and devices may change, since no update depends on them."""
    names = "rank", "rows", "length", "learning_rate", "dtype"
    settings = {f"--{name.replace('_', '-')}": getattr(options, name) for name in names}
    settings["--four-bits"] = options.four_bits or None
    settings["--compact"] = options.compact or None
    settings["text's digest"] = hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]
    settings["model's digest"] = llama_files.digest(folder)
    checkpoints = Checkpoints(options.checkpoints, settings | dataclasses.asdict(config))
    if (done := checkpoints.batches_done) > options.steps:
        raise ResumeError(
            f"{str(options.checkpoints)!r} holds a run that has done {done} steps already. Give "
            f"--steps {done} or more, or a new --checkpoints."
        )
    return checkpoints


def train(
    options: argparse.Namespace, folder: Path, config: llama.Config, rows: Rows, held_out: Rows
) -> dict[str, Any]:
    """Run the steps that are left, and return the whole run's losses by step."""
    checkpoints = options.checkpoints and open_checkpoints(options, folder, config, rows)
    step, state = start(options, folder, config)
    done = 0
    figures: dict[str, Any] = {"losses": {}, "held_out": {}}
    if checkpoints and checkpoints.batches_done:
        state, done = checkpoints.resume(state), checkpoints.batches_done
        figures = checkpoints.figures
        say(f"Resuming after step {done}.")

    def evaluate() -> None:
        batches = packing.in_order(held_out, options.rows, options.length)
        figures["held_out"][str(done)] = loss = float(step.evaluate_all(state, batches)["loss"])
        say(f"step {done}  held-out loss {loss:.5f}")

    evaluate()
    batches = packing.shuffled(rows, options.rows, options.length, skip=done)
    while done < options.steps:
        state, metrics = step(state, next(batches))
        done += 1
        figures["losses"][str(done)] = loss = float(metrics["loss"])
        skipped = ", skipped" if metrics["skipped"] else ""
        say(f"step {done}  loss {loss:.5f}  on {float(metrics['tokens']):.0f} tokens{skipped}")
        if done % options.every == 0 or done == options.steps:
            evaluate()
            if checkpoints:
                checkpoints.save(done, state, figures)
    if options.save is not None:
        if options.compact:  # Add to each weight what its 16 bits have dropped.
            plain = optax.adamw(options.learning_rate)
            params, _ = jaxckpt.convert_state(plain, state.params, state.opt_state, jnp.float32)
            state = state.replace(params=params)
        llama_files.save(step.model(state), folder, options.save, options.save_dtype)
        say(f"Saved the model in {str(options.save)!r}.")
    return figures


def train_plainly(
    options: argparse.Namespace, folder: Path, config: llama.Config, rows: Rows
) -> dict[str, float]:
    """The losses of the same run without jaxckpt, on one device."""
    config = config if options.rank else dataclasses.replace(config, dtype="float32")
    model = make_model(options, config, llama_files.read_weights(folder, config, options.four_bits))
    parts: Any = nnx.split(model, trained_variables(options), ...)
    graphdef, params, frozen = parts
    frozen = jax.device_put(frozen)

    def loss(params: Any, frozen: Any, batch: Batch) -> jax.Array:
        return loss_fn(nnx.merge(graphdef, params, frozen), batch).value

    tx = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.adamw(options.learning_rate))
    step, state = plain_jax.start(loss, tx, params)
    losses = {}
    batches = packing.shuffled(rows, options.rows, options.length)
    for done, batch in enumerate(itertools.islice(batches, options.steps), 1):
        state, metrics = step(state, frozen, batch)
        losses[str(done)] = value = float(metrics["loss"])
        say(f"plain step {done}  loss {value:.5f}")
    return losses


def from_shapes(options: argparse.Namespace) -> tuple[Any, Any, Batch]:
    """The step for `--target`, its state and a batch. It reads none of the model's weights."""
    stored = SHAPES.get(options.model)
    stored = stored or llama_files.read_config(find_folder(options.model, [CONFIG]))
    config, step, batch = for_training(options, stored), make_step(options), full_batch(options)
    shapes = jax.eval_shape(lambda: make_model(options, config))
    return step, step.init(shapes, batch=batch), batch


def plan_only(options: argparse.Namespace) -> None:
    step, state, batch = from_shapes(options)
    say(step.plan(state, batch))


def fine_tune(options: argparse.Namespace) -> None:
    # What can go wrong with the options does so before the download and the training.
    for file in filter(None, [options.text, options.held_out]):
        read_text(file, options.encoding)
    for output in filter(None, [options.save, options.json and options.json.parent]):
        output.mkdir(parents=True, exist_ok=True)
    folder = llama_files.find(options.model)
    config = for_training(options, llama_files.read_config(folder))
    rows, held_out = read_rows(options, folder, config)
    say(f"Fine-tuning {options.model} on {len(rows):,} rows, with {len(held_out):,} held out.\n")

    figures = train(options, folder, config, rows, held_out)
    if options.compare:
        try:
            figures["plain"] = plain = train_plainly(options, folder, config, rows)
        except jax.errors.JaxRuntimeError as error:
            say(f"The plain step did not finish, as happens when memory runs out: {error}")
        else:
            gap = max(abs(loss - plain[at]) for at, loss in figures["losses"].items())
            say(f"The losses differ by at most {gap:.1e}.")
    if options.json is not None:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, nargs="?", help="the file to train on, with a document a paragraph")
    add("--model", default=llama_files.DEFAULT, help="a name on the Hub, or a folder")
    add("--budget", default="device", help='for the whole step: a size, "min" or "device"')
    add("--target", help="only plan, for hardware such as gpu-l4")
    weights = parser.add_mutually_exclusive_group().add_argument
    weights("--rank", type=count, default=16, help="LoRA's")
    weights("--all-weights", action="store_true", help="train them all, with no LoRA")
    add("--four-bits", action="store_true", help="keep the frozen matrices in 4 bits, as QLoRA")
    add("--compact", action="store_true", help="AdamW's moments in 8 bits, and all weights in 16")
    add("--steps", type=count, default=20, help="how many batches, those before a resume included")
    add("--rows", type=count, default=8, help="rows in a batch")
    add("--length", type=count, default=256, help="tokens in a row")
    add("--microbatches", type=count_or_auto, default=1, help='parts of a batch, or "auto"')
    add("--learning-rate", type=float, help="AdamW's; None is 5e-4 with LoRA, and else 5e-5")
    add("--dtype", choices=DTYPES, help="None is by the hardware")
    add("--held-out", type=Path, metavar="FILE", help="to evaluate on, in place of the last 5%%")
    add("--every", type=count, default=100, help="steps between evaluations and checkpoints")
    add("--checkpoints", type=local_folder, metavar="FOLDER", help="to save the run in, and resume")
    add("--save", type=new_folder, metavar="FOLDER", help="where to write the trained model")
    add("--save-dtype", choices=DTYPES, default="float32", help="16 bits round small updates away")
    add("--compare", action="store_true", help="also run the steps in plain JAX")
    add("--encoding", help="the files', if it is not UTF-8 and they have no byte-order mark")
    add("--json", type=Path, metavar="FILE", help="where to write the losses")
    options = parser.parse_args(argv)
    if options.target is None and options.text is None:
        parser.error("give a text file to train on, or a --target to plan for")
    if options.target is None and options.model in SHAPES:
        parser.error(f"{options.model} is only a shape. Give a --target, or a model with weights")
    if options.all_weights and options.four_bits:
        parser.error("--four-bits needs LoRA, since such weights cannot be trained")
    if options.all_weights:
        options.rank = 0
    if options.learning_rate is None:
        options.learning_rate = 5e-4 if options.rank else 5e-5
    if not 0 < options.learning_rate < float("inf"):
        parser.error(f"--learning-rate: {options.learning_rate} is not a number above 0")
    if options.dtype is None:
        platform = options.target or jax.default_backend()
        options.dtype = "float32" if platform == "cpu" else "bfloat16"
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    try:
        check_budget(options.budget)
        (plan_only if options.target else fine_tune)(options)
    except (TextError, ModelError, ResumeError, jaxckpt.JaxckptError, OSError) as error:
        sys.exit(f"finetune_llama: {error}")


if __name__ == "__main__":
    main()
