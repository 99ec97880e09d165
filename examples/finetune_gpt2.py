"""Fine-tune a pretrained GPT-2 on a text file, under a memory budget.

pip install ".[finetune]"
python examples/finetune_gpt2.py my_text.txt --budget 2.5GiB --compare
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import optax
import plain_jax
import psutil
from command_line import check_budget, count, count_or_auto, new_folder, say
from tabulate import tabulate
from text_batches import Batch, TextError, batches, read_text, to_rows

import jaxckpt

MIB = 2**20
CLIP_NORM = 1.0
Rows = list[list[int]]
# The compiled step, its first state, and its peak bytes by the compiler.
Start = tuple[Callable[[Any, Batch], tuple[Any, dict[str, Any]]], Any, int]


def token_loss(model: gpt2.GPT2, params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The weighted mean loss of the batch's tokens, and their weight."""
    logits = model.apply({"params": params}, batch["inputs"], batch["real"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    weight = jnp.sum(batch["weights"])
    return (losses * batch["weights"]).sum() / jnp.maximum(weight, 1), weight


def planned_step(options: argparse.Namespace, model: gpt2.GPT2, params: Any, batch: Batch) -> Start:
    step = jaxckpt.train_step(
        lambda params, batch: token_loss(model, params, batch)[0],
        optax.adamw(options.learning_rate),
        budget=options.budget,
        clip_norm=CLIP_NORM,
        microbatches=options.microbatches,
    )
    state = step.init(params)
    plan = step.plan(state, batch)
    say(f"{plan}\n")
    step.compile(state, batch)
    return step, state, plan.peak_bytes


def plain_step(options: argparse.Namespace, model: gpt2.GPT2, params: Any, batch: Batch) -> Start:
    """The same step without jaxckpt."""
    tx = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.adamw(options.learning_rate))
    step, state = plain_jax.start(lambda *inputs: token_loss(model, *inputs)[0], tx, params)
    compiled = step.lower(state, batch).compile()
    sizes: Any = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return compiled, state, held + sizes.temp_size_in_bytes


def real_peak() -> tuple[str, int]:
    """What is measured, and the most bytes of it that this process has held."""
    device = jax.local_devices()[0]
    if device.platform != "cpu" and (stats := device.memory_stats()):
        # A TPU reserves a program's temporaries apart from its arrays.
        return "device memory", stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0)
    if sys.platform == "win32":
        return "resident memory", psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return "resident memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def train(name: str, options: argparse.Namespace, folder: Path, rows: Rows) -> dict[str, Any]:
    """Run the `"plain"` or the `"planned"` step, and return its figures."""
    pretrained = gpt2.find(str(folder))
    data = batches(rows, options.rows, options.length, pretrained.end_of_text)
    start, batch = plain_step if name == "plain" else planned_step, next(data)
    step, state, compiled = start(options, pretrained.model, gpt2.read_weights(pretrained), batch)
    losses, seconds = [], []
    for done in range(1, options.steps + 1):
        began = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - began)
        losses.append(float(metrics["loss"]))
        say(f"{name} step {done}  loss {losses[-1]:.4f}  on {batch['real'].sum()} tokens")
        batch = next(data)
    measure, peak = real_peak()
    if name == "planned" and options.save is not None:
        gpt2.save(pretrained, state.params, options.save)
        say(f"Saved the model in {str(options.save)!r}.")
    if name == "planned" and options.prompt is not None:
        say(f"\n{options.prompt}{gpt2.continuation(pretrained, state.params, options.prompt)}")
    return {
        "losses": losses,
        "compiled_bytes": compiled,
        "measure": measure,
        "real_bytes": peak,
        "step_seconds": statistics.median(seconds),
    }


def in_a_new_process(*arguments: Any) -> dict[str, Any]:
    """`train`, where no other run has raised the peak."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(train, *arguments).result()


def report(runs: dict[str, dict[str, Any]]) -> str:
    """The runs side by side."""
    figures, planned = runs.values(), runs["planned"]
    curves = zip(*(run["losses"] for run in figures), strict=True)
    rows = [[f"loss at step {at}", *(f"{x:.5f}" for x in row)] for at, row in enumerate(curves, 1)]
    for label, field, unit, digits in [
        ("compiled peak, MiB", "compiled_bytes", MIB, 0),
        (f"peak {planned['measure']}, MiB", "real_bytes", MIB, 0),
        ("seconds a step", "step_seconds", 1, 2),
    ]:
        rows.append([label, *(f"{run[field] / unit:.{digits}f}" for run in figures)])
    align = ["left", *["right"] * len(runs)]
    table = tabulate(rows, ["", *runs], disable_numparse=True, colalign=align)
    if "plain" not in runs:
        return table
    gap = max(abs(a - b) for a, b in zip(runs["plain"]["losses"], planned["losses"], strict=True))
    return f"{table}\n\nThe losses differ by at most {gap:.1e}."


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="the file to train on")
    add("--model", default=gpt2.DEFAULT, help="a name on the Hub, or a folder")
    add("--budget", default="min", help='for the whole step: a size, "min" or "device"')
    add("--compare", action="store_true", help="also run the step in plain JAX")
    add("--steps", type=count, default=20, help="how many updates")
    add("--rows", type=count, default=8, help="rows in a batch")
    add("--length", type=count, default=256, help="tokens in a row")
    add("--microbatches", type=count_or_auto, default=1, help='parts of a batch, or "auto"')
    add("--learning-rate", type=float, default=5e-5, help="AdamW's")
    add("--encoding", help="the file's, if it is not UTF-8 and has no byte-order mark")
    add("--prompt", help="a text for the trained model to continue")
    add("--save", type=new_folder, metavar="FOLDER", help="where to write the trained model")
    add("--json", type=Path, metavar="FILE", help="where to write the figures")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> None:
    # What can go wrong with the options does so before the download and the training.
    check_budget(options.budget)
    text = read_text(options.text, options.encoding)
    for folder in (options.save, options.json and options.json.parent):
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
    pretrained = gpt2.find(options.model)
    if options.length > (most := pretrained.model.n_positions):
        raise gpt2.ModelError(f"{options.model!r} has {most} positions. Give --length {most}.")
    rows = to_rows(text, pretrained.tokenizer, options.length)
    size = f"{sum(map(len, rows)):,} tokens in {len(rows):,} rows of up to {options.length}"
    if len(rows) < options.rows:
        raise TextError(
            f"{str(options.text)!r} is too short for a batch of {options.rows} rows: it has "
            f"{size}. Give more text, a smaller --length, or --rows {len(rows)}."
        )
    say(f"Fine-tuning {options.model} on {size}.\n")

    arguments = options, pretrained.folder, rows
    runs = {"planned": (in_a_new_process if options.compare else train)("planned", *arguments)}
    if options.compare:
        try:
            runs = {"plain": in_a_new_process("plain", *arguments)} | runs
        except (concurrent.futures.BrokenExecutor, jax.errors.JaxRuntimeError) as error:
            say(f"The plain step did not finish, as happens when memory runs out: {error}")
    say(f"\n{report(runs)}")
    if options.json is not None:
        options.json.write_text(json.dumps(runs, indent=2) + "\n")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (TextError, gpt2.ModelError, jaxckpt.JaxckptError, OSError) as error:
        sys.exit(f"finetune_gpt2: {error}")
    except concurrent.futures.BrokenExecutor:
        sys.exit("finetune_gpt2: the training process was killed. Try a smaller --budget.")


if __name__ == "__main__":
    main()
