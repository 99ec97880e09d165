"""From a text file to padded batches of tokens, each with a weight."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextError(Exception):
    """A file cannot be trained on."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with no byte-order mark and with Unix line endings."""
    advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16-le."
    try:
        data = path.read_bytes()
        marked = (name for mark, name in _MARKS.items() if data.startswith(mark))
        encoding = encoding or next(marked, "utf-8")
        text = data.decode(encoding)
    except OSError as error:
        raise TextError(f"cannot read {str(path)!r}: {error.strerror}.") from error
    except LookupError as error:
        raise TextError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise TextError(f"{str(path)!r} is not text in {encoding}. {advice}") from error
    if "\0" in text:  # UTF-16 with no mark passes for UTF-8.
        raise TextError(f"{str(path)!r} is not text in {encoding}. {advice}")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if not text.strip():
        raise TextError(f"{str(path)!r} is empty. Give a file with some text in it.")
    return text


def to_rows(text: str, tokenizer: Any, length: int) -> list[list[int]]:
    """Rows of up to `length` tokens. A paragraph is cut only if it is longer than a row."""
    # GPT-2 expects a break's tokens as they are before a word, so a break begins its paragraph.
    paragraphs = re.split(r"(?<=[^\n])(?=\n\n)", text.strip())
    rows: list[list[int]] = [[]]
    for paragraph in tokenizer.encode_batch(paragraphs):
        tokens = paragraph.ids
        for start in range(0, len(tokens), length):
            piece = tokens[start : start + length]
            if len(rows[-1]) + len(piece) > length:
                rows.append([])
            rows[-1] += piece
    return rows


def padded(rows: list[list[int]], length: int, end_of_text: int) -> Batch:
    """Each row's tokens as targets, with the token before each as its input."""
    tokens = np.full((len(rows), length + 1), end_of_text, np.int32)
    for at, row in enumerate(rows):
        tokens[at, 1 : len(row) + 1] = row
    real = np.arange(length)[None] < np.array([[len(row)] for row in rows])
    return {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "real": real,
        "weights": real.astype(np.float32),
    }


def batches(rows: list[list[int]], count: int, length: int, end_of_text: int) -> Iterator[Batch]:
    """Batches of `count` rows without end, shuffled anew for each pass and alike in each run."""
    random = np.random.default_rng(0)
    while True:
        order = random.permutation(len(rows))
        for start in range(0, len(rows) - count + 1, count):
            yield padded([rows[at] for at in order[start : start + count]], length, end_of_text)
