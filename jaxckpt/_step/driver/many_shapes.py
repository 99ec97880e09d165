"""Telling the user once that a step keeps compiling, and how to stop that."""

import itertools
import logging
from typing import Any

import jax

from jaxckpt._common.trees import by_path, flatten
from jaxckpt._graph.graph import type_text
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._text import printable

FEW = 4  # A step compiles for so many kinds of batch without a word.
_BUCKET_RATIO = 1.5  # Sizes that are further apart are in buckets already.


class ShapeWatch:
    def __init__(self) -> None:
        self._seen: list[Feed] = []
        self.has_seen_many = False

    def note(self, batch: Any) -> None:
        """Count the shapes of a batch for which a program is about to be made."""
        if self.has_seen_many or flatten(feed := Feed.of(batch)) in map(flatten, self._seen):
            return
        self._seen.append(feed)
        sizes = sorted(sum(x.size for x in jax.tree.leaves(each)) for each in self._seen)
        close = sum(b <= _BUCKET_RATIO * a for a, b in itertools.pairwise(sizes))
        if len(sizes) > FEW and close > 1:  # An epoch's last batch may be close to the others.
            self.has_seen_many = True
            logging.getLogger("jaxckpt").warning("%s", printable(self._advice()))

    def _advice(self) -> str:
        opening = f"train_step: it has now compiled for {len(self._seen)} kinds of batch."
        batches = [by_path(each.batch, "batch") for each in self._seen]
        for path in batches[-1]:
            types = dict.fromkeys(type_text(each[path]) for each in batches if path in each)
            if len(types) > 2:
                return (
                    f"{opening} {path} has been {', '.join(types)}. Bucket the lengths: pad each "
                    "batch to the next of a few sizes, such as powers of two, and mask the padding "
                    "in the loss."
                )
        names = ", ".join(self._seen[-1].arguments)
        if len({jax.tree.structure(each.arguments) for each in self._seen}) > 2:
            return (
                f"{opening} Of the keywords ({names}), give those that vary as numbers or arrays."
            )
        return (
            f"{opening} Bucket them: pad the batch and any array among the keywords to a few sizes."
        )
