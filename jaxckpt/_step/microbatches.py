"""Splitting a batch, and combining the gradients of its parts in a compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._errors import ConfigError
from jaxckpt._loss import Loss
from jaxckpt._step.objective import with_changes
from jaxckpt._step.state import TrainState
from jaxckpt._trees import by_path
from jaxckpt._update import add_weighted, empty_sums, times

_MOST_COUNTS = 8  # How many counts "auto" weighs. Each costs a trace and a search.


class Group(NamedTuple):
    """Microbatches of one size, with their gradient and the types of their loss."""

    trips: int
    rows: int
    gradient: Callable[[TrainState, Any, jax.Array | None], tuple[Any, Loss]]
    shapes: Loss


def count_rows(batch: Any) -> int:
    """The size of the leading axis. Scalars have none, and go to every microbatch."""
    sizes = {path: x.shape[0] for path, x in by_path(batch, "batch").items() if x.shape}
    if not sizes:
        raise ConfigError("microbatches: the batch holds no array with rows to split.")
    first, rows = next(iter(sizes.items()))
    for path, size in sizes.items():
        if size != rows:
            raise ConfigError(
                f"microbatches: {path} has {size} rows, but {first} has {rows}. Give every array "
                "the same leading size, and put what is not per row in model_state."
            )
    return rows


def split_rows(batch: Any, count: int) -> list[tuple[int, int]]:
    """How many microbatches there are of each size: of two sizes at most, the larger first."""
    rows = count_rows(batch)
    if count > rows:
        path = next(path for path, x in by_path(batch, "batch").items() if x.shape)
        raise ConfigError(
            f"microbatches: {count} is more than the {rows} rows of {path}. "
            f"Give {rows} at most, or a larger batch."
        )
    size, larger = divmod(rows, count)
    return [(n, size) for n, size in ((larger, size + 1), (count - larger, size)) if n]


def counts_to_weigh(rows: int) -> list[int]:
    """Counts above 1, spread up to `rows`. One that divides needs one loop rather than two."""
    counts = set()
    for step in range(1, _MOST_COUNTS + 1):
        ideal = max(rows ** (step / _MOST_COUNTS), min(2.0, rows))
        near = range(int(ideal / 1.3) + 1, min(int(ideal * 1.3), rows) + 1)
        divisors = [count for count in near if rows % count == 0] or [round(ideal)]
        counts.add(min(divisors, key=lambda count: abs(count - ideal)))
    return sorted(counts - {0, 1})


def microbatch_shapes(batch: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])) if x.shape else x, batch)


def combine(
    groups: list[Group], state: TrainState, batch: Any, key: jax.Array | None, mean: bool
) -> tuple[Any, Loss]:
    """The gradient and loss of the whole batch, as a weighted `mean` or else a weighted sum.

    The loss's value and metrics are weighted means in either case.
    """
    total = sum(group.trips for group in groups)

    def weigh(group: Group, loss: Loss) -> jax.Array:
        default = group.rows if mean else 1
        return jnp.asarray(default, jnp.float32) if loss.weight is None else loss.weight

    if total == 1:
        grads, loss = groups[0].gradient(state, batch, key)
        if not mean and loss.weight is not None:
            grads = add_weighted(empty_sums(grads), grads, loss.weight)
        return grads, loss._replace(weight=weigh(groups[0], loss))

    def run(group: Group, first_index: int, first_row: int, sums: Any) -> Any:
        def trip(sums: Any, index: jax.Array) -> tuple[Any, None]:
            totals, weight, changed = sums
            start = first_row + index * group.rows
            rows = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, group.rows) if x.shape else x,
                batch,
            )
            own_key = None if key is None else jax.random.fold_in(key, first_index + index)
            current = state.replace(model_state=with_changes(state.model_state, changed))
            grads, loss = group.gradient(current, rows, own_key)
            share = weigh(group, loss)
            totals = add_weighted(totals, (grads, loss.value, loss.metrics), share)
            return (totals, weight + share, changed | loss.model_state), None

        return jax.lax.scan(trip, sums, jnp.arange(group.trips))[0]

    shapes, leaves = groups[0].shapes, jax.tree.leaves(state.model_state)
    reported = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (shapes.value, shapes.metrics))
    changing = {at: leaves[at] for group in groups for at in group.shapes.model_state}
    sums = ((empty_sums(state.params), *reported), jnp.zeros((), jnp.float32), changing)
    index = row = 0
    for group in groups:
        sums = run(group, index, row, sums)
        index, row = index + group.trips, row + group.trips * group.rows
    (grads, value, metrics), weight, changed = sums
    share = 1 / jnp.where(weight > 0, weight, 1)
    means, value, metrics = jax.tree.map(lambda x: times(x, share), (grads, value, metrics))
    return means if mean else grads, Loss(value, weight, metrics, changed)
