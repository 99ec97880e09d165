"""Running packed rows through cuDNN, a few documents of each row at a time.

Each slot for a document, used or not, costs cuDNN the memory and some of the time of a whole row.
With 128 slots, one row of 32,768 tokens of an 8 B Llama needs 129 GiB. So a call has few slots, and
a loop makes as many calls as the batch needs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


def starts_of(ids: Any) -> jax.Array:
    """Whether each token is the first of a run of equal ids."""
    return jnp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)


class Group(NamedTuple):
    """Some consecutive documents of each row. cuDNN numbers them through the whole batch, and
    keeps a row of statistics for each."""

    lengths: Any  # [rows, documents], with -1 after a row's last.
    offsets: Any  # [rows, documents + 1], likewise.
    has_token: Any  # [rows, tokens]
    numbers: Any  # [rows, tokens]: the number of each token's document, or one beyond all.
    positions: Any  # [rows, tokens]: where each token is within its document.

    @classmethod
    def of(cls, documents: Any, size: int) -> Self:
        """The documents from 0 up to `size`. `documents` counts upwards along each row."""
        bounds = (documents[:, None] < jnp.arange(size + 1)[:, None]).sum(-1, np.int32)
        lengths, has_token = jnp.diff(bounds), (documents >= 0) & (documents < size)
        is_used = lengths > 0
        counts = is_used.sum(1, keepdims=True)
        first = jnp.take_along_axis(bounds, documents.clip(0, size), 1)
        return cls(
            lengths=jnp.where(is_used, lengths, -1),
            offsets=jnp.where(jnp.pad(is_used, [(0, 0), (0, 1)]), bounds, -1),
            has_token=has_token,
            numbers=jnp.where(has_token, counts.cumsum(0) - counts + documents, lengths.size),
            positions=jnp.where(has_token, jnp.arange(documents.shape[1]) - first, 0),
        )

    def by_token(self, statistics: Any) -> Any:
        """From `[documents, heads, tokens]` to `[rows, tokens, heads]`."""
        return statistics[self.numbers, :, self.positions]

    def by_document(self, statistics: Any) -> Any:
        _, tokens, heads = statistics.shape
        blank = jnp.zeros((self.lengths.size, heads, tokens), statistics.dtype)
        return blank.at[self.numbers, :, self.positions].set(statistics, mode="drop")


def in_groups(
    run: Callable[[Group], tuple[Any, ...]], ids: Any, size: int, blank: tuple[Any, ...]
) -> tuple[Any, ...]:
    """`blank`, by row and token, with each token's entries from the `run` of its group."""
    documents = starts_of(ids).cumsum(1, np.int32) - 1

    def add_group(trip: Any, found: tuple[Any, ...]) -> tuple[Any, ...]:
        group = Group.of(documents - trip * size, size)
        return tuple(
            jnp.where(jnp.expand_dims(group.has_token, range(2, old.ndim)), new, old)
            for new, old in zip(run(group), found, strict=True)
        )

    return jax.lax.fori_loop(0, documents.max() // size + 1, add_group, blank)
