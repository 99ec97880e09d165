"""Telling the user once that a step keeps compiling, and how to stop that."""

import logging
from typing import Any

import jax

from jaxckpt._common.trees import by_path, flatten
from jaxckpt._graph.graph import type_text
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._text import printable

FEW = 4  # A step compiles for so many kinds of batch without a word.


class ShapeWatch:
    def __init__(self) -> None:
        self._seen: list[Feed] = []

    @property
    def has_seen_many(self) -> bool:
        return len(self._seen) > FEW

    def note(self, batch: Any) -> None:
        """Count the shapes of a batch for which a program is about to be made."""
        if self.has_seen_many or flatten(feed := Feed.of(batch)) in map(flatten, self._seen):
            return
        self._seen.append(feed)
        if self.has_seen_many:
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
