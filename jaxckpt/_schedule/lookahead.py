"""A scan in which each trip fetches the next trip's layer, so that the fetch runs beside its work.

The layer comes from other devices or from the host, and reaches the next trip in the carry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxckpt._graph.control_flow import Scan


class Trip(NamedTuple):
    index: Any
    next_index: Any  # The last trip has `index` here, and fetches its own layer again, unused.
    carry: list[Any]
    x: Any
    fetched: list[Any]  # What the previous trip fetched for this one.


class TripResults(NamedTuple):
    carry: list[Any]
    fetched: list[Any]  # What this trip fetched for `next_index`.
    ys: list[Any]


def scan_with_lookahead(
    flow: Scan,
    run_trip: Callable[[Trip], TripResults],
    fetch_first: Callable[[int], list[Any]],
    carry: list[Any],
    xs: Any,
) -> tuple[list[Any], list[Any]]:
    """Scan with the length and direction of `flow`, and return the last carry and the stacked
    results. `fetch_first` gets the first trip's index, and runs before the loop."""
    count, last = len(carry), flow.trips - 1
    first, step = (last, -1) if flow.params["reverse"] else (0, 1)

    def body(carried: list[Any], given: tuple[Any, Any]) -> list[Any]:
        index, x = given
        next_index = jnp.clip(index + step, 0, last)
        made = run_trip(Trip(index, next_index, carried[:count], x, carried[count:]))
        return [*made.carry, *made.fetched, *made.ys]

    start = [*carry, *fetch_first(first)]
    ends, ys = flow.scan(body, start, (jnp.arange(flow.trips), xs), flow.trips)
    return ends[:count], ys
