"""`jaxckpt demo`: a small GPT learns a text, byte by byte, under a budget."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

from jaxckpt._cli.gpt import GPT
from jaxckpt._common.sizes import format_bytes, to_budget
from jaxckpt._config import Config, to_count
from jaxckpt._errors import ConfigError
from jaxckpt._plan import outcome_of
from jaxckpt._step.driver.train_step import TrainStep, train_step
from jaxckpt._step.inputs.placement import data_mesh
from jaxckpt._strategies import GradSyncStrategy

_ROWS, _LENGTH = 16, 128


def read_text(path: Path | None) -> np.ndarray:
    """The bytes of `path` in any encoding, or by default those of Python's own manual."""
    if path is None:
        from pydoc_data.topics import topics

        return np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    try:
        text = np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        raise ConfigError(f"--text: cannot read {str(path)!r}: {error.strerror}.") from error
    if len(text) <= _LENGTH:
        raise ConfigError(
            f"--text: {str(path)!r} is too short, at {len(text)} bytes. "
            f"Give a file of more than {_LENGTH}."
        )
    return text


def make_step(loss_fn: Any, optimizer: Any, config: Config, budget: Any = None) -> TrainStep:
    """The step for `config`. If `sync` is set, the step gets a mesh, which `sync` needs."""
    mesh = None if config.sync is GradSyncStrategy.SYNCHRONOUS else data_mesh(jax.devices())
    return train_step(loss_fn, optimizer, config, budget=budget, mesh=mesh)


def run(options: Namespace) -> None:
    config = Config(clip_norm=1.0) if options.config is None else Config.load(options.config)
    limit = None if options.budget is None else to_budget(options.budget, "--budget")
    steps, text = to_count(options.steps, "--steps"), read_text(options.text)
    random = np.random.default_rng(0)
    say = (lambda line: None) if options.json else tqdm.write

    def next_batch() -> np.ndarray:
        starts = random.integers(0, len(text) - _LENGTH, (_ROWS, 1))
        return text[starts + np.arange(_LENGTH + 1)].astype(np.int32)

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    model, batch = GPT(vocabulary=256), next_batch()
    params = jax.jit(model.init)(jax.random.key(0), batch[:1, :-1])
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    say(f"Training a GPT of {size:,} parameters on {format_bytes(len(text))} of text.\n")
    rate = optax.warmup_cosine_decay_schedule(1e-3, 6e-3, steps // 20, steps + 1, 6e-4)
    optimizer = optax.adamw(rate, b2=0.99)
    if limit is None and options.config is None:
        plain = train_step(loss_fn, optimizer, clip_norm=1.0, checkpointing="disabled")
        limit = plain.plan(jax.eval_shape(plain.init, params), batch).baseline_bytes // 2

    step = make_step(loss_fn, optimizer, config, limit)
    state = step.init(params)
    plan = step.plan(state, batch)
    say(f"{plan}\n")

    losses = []
    with tqdm(range(1, steps + 1), unit="step", disable=not sys.stderr.isatty()) as progress:
        for done in progress:
            state, metrics = step(state, next_batch())
            losses.append(float(np.mean(metrics["loss"])))
            progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if done in (1, steps) or done % max(steps // 10, 1) == 0:
                say(f"step {done:>{len(str(steps))}}  loss {losses[-1]:.3f}")

    say(
        f"\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f} in "
        f"{format_bytes(plan.peak_bytes)}, where the plain step needs "
        f"{format_bytes(plan.baseline_bytes)}."
    )
    store = step.snapshots
    kept = [] if store is None else store.checkpoints
    if store is not None:
        place = config.snapshot_directory
        say(f"Gradient snapshots in {'memory' if place is None else repr(place)}: {len(kept)}.")
    if options.json:
        figures = {
            "budget_bytes": outcome_of(plan).budget or plan.peak_bytes,
            "peak_bytes": plan.peak_bytes,
            "baseline_bytes": plan.baseline_bytes,
            "first_loss": losses[0],
            "last_loss": losses[-1],
        }
        if store is not None:
            figures["snapshots"] = len(kept)
        print(json.dumps(figures))
