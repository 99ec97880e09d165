"""Combining the evaluations of many batches."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.trees import difference
from jaxckpt._errors import ConfigError, FunctionError
from jaxckpt._graph.source import is_watched
from jaxckpt._loss import Loss
from jaxckpt._step.program.evaluation import WEIGHT
from jaxckpt._step.program.metrics import MetricRules, Metrics, Tally


def evaluate_batches(
    evaluate: Callable[[Any], Metrics],
    batches: Iterable[Any],
    rules: MetricRules,
    has_replicas: bool,
) -> Metrics:
    """Evaluate each batch, and combine the metrics. Replicas' stay apart along a leading axis."""
    from tqdm import tqdm

    if isinstance(batches, dict | jax.Array | np.ndarray) or not isinstance(batches, Iterable):
        raise ConfigError(
            f"step.evaluate_all: `batches` is a {type(batches).__name__}, not an iterable of them. "
            "For one batch, use step.evaluate."
        )
    each = jax.vmap if has_replicas else lambda fun: fun
    add = jax.jit(each(functools.partial(_added, rules)))
    tally, first, rows = None, dict[str, Any](), []
    for batch in tqdm(batches, "jaxckpt: evaluating", disable=not is_watched(), leave=False):
        metrics = evaluate(batch)
        rows.append(rules.rows(metrics))
        others = {name: x for name, x in metrics.items() if name not in rows[-1]}
        first = first or others
        if problem := difference(others, "metrics", first, "those of the first batch"):
            raise FunctionError(
                f"step.evaluate_all: {problem}. Reduce each metric over its rows, or give it the "
                'rule "concatenate" in combine_metrics.'
            )
        own = {name: x for name, x in others.items() if name not in ("loss", WEIGHT)}
        tally = add(tally, Loss(others["loss"], others[WEIGHT], own))
    if tally is None:
        raise ConfigError("step.evaluate_all: there is no batch. Was the iterator used up before?")
    total = each(lambda tally: tally.total({}))(tally)
    joined = jax.tree.map(functools.partial(_joined, axis=int(has_replicas)), *rows)
    return jax.block_until_ready({"loss": total.value} | dict(total.metrics or {}) | joined)


def _added(rules: MetricRules, tally: Tally | None, loss: Loss) -> Tally:
    return (Tally.empty(rules, loss) if tally is None else tally).plus(rules, loss)


def _joined(*parts: jax.Array, axis: int) -> jax.Array:
    """Concatenate a metric's `parts`, where a scalar counts as one row."""
    return jnp.concatenate([x if x.ndim > axis else x[..., None] for x in parts], axis)
