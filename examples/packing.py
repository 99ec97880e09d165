"""From a text to batches whose rows are packed with several documents each."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from text_batches import Batch

# A segment is a document, or a part of a long one. All its tokens but the last are inputs, and all
# but the first are targets.
Segment = list[int]
Row = list[Segment]
OPEN_ROWS = 32  # A segment goes into the first of the last so many rows that has room for it.


def to_documents(text: str, tokenizer: Any, begin: int, end: int) -> list[list[int]]:
    """Each paragraph's tokens, between the tokens `begin` and `end`."""
    paragraphs = re.split(r"\n\s*\n", text.strip())
    encoded = tokenizer.encode_batch(paragraphs, add_special_tokens=False)
    return [[begin, *paragraph.ids, end] for paragraph in encoded]


def pack(documents: list[list[int]], length: int) -> list[Row]:
    """Rows of up to `length` targets. A document is cut only if it is longer than a row."""
    rows: list[Row] = []
    room: list[int] = []
    for document in documents:
        for start in range(0, len(document) - 1, length):
            segment = document[start : start + length + 1]
            size, recent = len(segment) - 1, range(len(rows))[-OPEN_ROWS:]
            at = next((at for at in recent if size <= room[at]), len(rows))
            if at == len(rows):
                rows.append([])
                room.append(length)
            rows[at].append(segment)
            room[at] -= size
    return rows


def to_batch(rows: list[Row], length: int) -> Batch:
    """Segments are numbered from 1, and positions restart in each. Padding has 0 everywhere."""
    names = "inputs", "targets", "positions", "segments"
    batch = {name: np.zeros((len(rows), length), np.int32) for name in names}
    for at, row in enumerate(rows):
        start = 0
        for number, segment in enumerate(row, 1):
            size = len(segment) - 1
            place = at, slice(start, start + size)
            batch["inputs"][place], batch["targets"][place] = segment[:-1], segment[1:]
            batch["positions"][place], batch["segments"][place] = np.arange(size), number
            start += size
    return batch | {"weights": (batch["segments"] > 0).astype(np.float32)}


def in_order(rows: list[Row], count: int, length: int) -> Iterator[Batch]:
    """Each row once, in batches of `count`. The last has whatever rows are left."""
    for start in range(0, len(rows), count):
        yield to_batch(rows[start : start + count], length)


def shuffled(rows: list[Row], count: int, length: int, skip: int = 0) -> Iterator[Batch]:
    """Epochs without end, alike in each run, less their first `skip` batches."""
    first_epoch, skip = divmod(skip, -(-len(rows) // count))
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng(epoch).permutation(len(rows))
        yield from in_order([rows[at] for at in order[skip * count :]], count, length)
        skip = 0
