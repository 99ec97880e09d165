"""Combining the metrics of several losses, each by its own rule."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._axes.combining import FOLDS, neutral
from jaxckpt._common.dtypes import in_sum_dtype, is_inexact, sum_dtype
from jaxckpt._common.trees import by_path, difference
from jaxckpt._errors import ConfigError, FunctionError, did_you_mean
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.source import level_of_user
from jaxckpt._loss import Loss
from jaxckpt._update import add_weighted, mean_of

Metrics = dict[str, Any]
_FOLDED = {"sum": Partial.SUM, "max": Partial.MAX, "min": Partial.MIN}


@dataclasses.dataclass(frozen=True)
class MetricRules:
    by_name: Mapping[str, str]  # A metric that is not named is a mean.

    def typed(self, metrics: Mapping[str, Any]) -> Metrics:
        """Cast each metric to a dtype that is wide enough to combine it. Integers stay exact."""

        def leaf(rule: str, value: Any) -> jax.Array:
            value = jnp.asarray(value, jnp.result_type(value))
            if rule == "mean":
                return value if jnp.issubdtype(value.dtype, jnp.integer) else in_sum_dtype(value)
            if rule == "sum" and is_inexact(value):
                return in_sum_dtype(value)
            return value[None].sum(0) if rule == "sum" else value  # A sum widens a narrow integer.

        return self._each(leaf, metrics)

    def means(self, metrics: Metrics) -> Metrics:
        return self._with_rule(metrics, "mean")

    def rows(self, metrics: Metrics) -> Metrics:
        return self._with_rule(metrics, "concatenate")

    def start(self, shapes: Metrics) -> Metrics:
        """The first value of each metric that is a sum, a maximum or a minimum."""
        return self._each(
            lambda rule, x: jnp.full(x.shape, neutral(_FOLDED[rule], x.dtype), x.dtype),
            self._with_rule(shapes, *_FOLDED),
        )

    def merged(self, totals: Metrics, metrics: Metrics, weight: Any) -> Metrics:
        """Fold `metrics` into `totals`. A loss of weight 0 has no rows, so its NaNs are ignored."""

        def leaf(rule: str, total: jax.Array, value: jax.Array) -> jax.Array:
            is_real = ~((weight == 0) & jnp.isnan(value))
            return jnp.where(is_real, FOLDS[_FOLDED[rule]](total, value), total)

        return self._each(leaf, totals, metrics)

    def check_named(self, metrics: Metrics) -> None:
        """Warn of a rule that names no metric, since `evaluate` may use it. Raise for a typo."""
        for name in self.by_name.keys() - metrics.keys():
            missing = f"combine_metrics: the loss reports no metric {name!r}."
            if hint := did_you_mean(name, metrics.keys() - self.by_name.keys()):
                raise ConfigError(missing + hint)
            warnings.warn(
                f"{missing} Its rule applies only if a loss given to step.evaluate reports it.",
                stacklevel=level_of_user(),
            )

    def check_shapes(self, by_rows: Mapping[int, Metrics]) -> None:
        """Raise unless the metrics can be combined. `by_rows` has their shapes by row count."""

        def for_one_row(rows: int, metrics: Metrics) -> Metrics:
            for path, x in by_path(self.rows(metrics), "metrics").items():
                if not x.shape or x.shape[0] % rows:
                    raise FunctionError(
                        f"train_step: {path} is to be concatenated, but has shape {x.shape} for "
                        f"{rows} rows. Give it a leading axis of rows."
                    )
            return metrics | jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((x.shape[0] // rows, *x.shape[1:]), x.dtype),
                self.rows(metrics),
            )

        first, *others = (for_one_row(*each) for each in by_rows.items())
        for other in others:
            if problem := difference(other, "metrics", first, "metrics"):
                raise FunctionError(
                    f"train_step: on batches of two sizes, {problem}. Reduce each metric over "
                    'its rows, or give it the rule "concatenate" in combine_metrics.'
                )

    def _with_rule(self, metrics: Metrics, *rules: str) -> Metrics:
        return {name: x for name, x in metrics.items() if self.by_name.get(name, "mean") in rules}

    def _each(self, leaf: Callable[..., Any], first: Mapping[str, Any], *rest: Metrics) -> Metrics:
        """Map `leaf(rule, ...)` over the leaves of each metric in `first`."""

        def metric(name: str) -> Any:
            rule, trees = self.by_name.get(name, "mean"), (each[name] for each in (first, *rest))
            return jax.tree.map(lambda *leaves: leaf(rule, *leaves), *trees)

        return {name: metric(name) for name in first}


class Tally(NamedTuple):
    """The running totals of the losses so far, without the metrics that are to be concatenated."""

    means: Any  # Weighted sums of the loss, and of the metrics that are means.
    folded: Metrics  # The metrics that are sums, maxima or minima.
    weight: jax.Array

    @classmethod
    def empty(cls, rules: MetricRules, like: Loss) -> "Tally":
        metrics = dict(like.metrics or {})
        means = like.value, rules.means(metrics)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, sum_dtype(x.dtype)), means)
        return cls(zeros, rules.start(metrics), jnp.zeros((), float))

    def plus(self, rules: MetricRules, loss: Loss) -> "Tally":
        metrics, weight = dict(loss.metrics or {}), jnp.asarray(loss.weight)
        means = add_weighted(self.means, (loss.value, rules.means(metrics)), weight)
        return Tally(means, rules.merged(self.folded, metrics, weight), self.weight + weight)

    def total(self, rows: Metrics) -> Loss:
        value, means = mean_of(self.means, self.weight)
        return Loss(value, self.weight, means | self.folded | rows)
