"""`jaxckpt snapshots`: what a directory holds, as tables or as JSON. It never writes."""

import dataclasses
import datetime
import json
import math
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from jaxckpt._common.sizes import format_bytes
from jaxckpt._config import CheckpointerConfig
from jaxckpt._errors import SnapshotError
from jaxckpt._snapshots.archive import Archive
from jaxckpt._snapshots.manifest import GradientCheckpoint, describe, json_number
from jaxckpt._snapshots.shelves import DirectoryShelf
from jaxckpt._text import printable

_HEADERS = ["id", "step", "reason", "created", "norm", "raw norm", "size", "stored", "not finite"]


def run(options: Namespace) -> None:
    action, directory, as_json = options.action, options.directory, options.json
    if not directory.strip() or not DirectoryShelf(directory).exists():
        raise SnapshotError(f"{directory!r} is not a directory. Give the one that a run wrote to.")
    archive = Archive(CheckpointerConfig(), directory)
    if action == "list":
        return _list(archive, as_json)
    wanted = 1 if action == "show" else 2
    ids = getattr(options, "ids", []) if getattr(options, "id", None) is None else [options.id]
    if not ids:
        ids = archive.shelf.ids()[-wanted:]
        if len(ids) < wanted:
            raise SnapshotError(
                f"{directory!r} holds {len(ids)} snapshots. {action} needs {wanted}."
            )
    if len(ids) != wanted:
        raise SnapshotError("diff: give two ids, or none for the newest two.")
    return _show(archive, ids[0], as_json) if action == "show" else _diff(archive, ids, as_json)


def _list(archive: Archive, as_json: bool) -> None:
    kept = archive.checkpoints()
    if as_json:
        _print_json([_figures(checkpoint) for checkpoint in kept])
    else:
        print(_overview(kept) if kept else "No snapshots.")
    for id in archive.damaged(kept):
        archive.manifest(id)  # This raises and names the damage, after the listing.


def _show(archive: Archive, id: int, as_json: bool) -> None:
    checkpoint = describe(archive.manifest(id))
    archive.leaves(id)  # Raises if the values are damaged, so that no figure is shown then.
    leaves = {path: dataclasses.asdict(leaf) for path, leaf in checkpoint.leaves.items()}
    if as_json:
        return _print_json(_figures(checkpoint) | {"leaves": leaves})
    paths = sorted(leaves, key=lambda path: _worst_first(leaves[path]["norm"]))
    headers = ["path", "shape", "dtype", "norm", "minimum", "maximum", "NaNs", "infinities"]
    print(_overview([checkpoint]), end="\n\n")
    print(_table(headers, [[path, *leaves[path].values()] for path in paths]))


def _diff(archive: Archive, ids: Sequence[int], as_json: bool) -> None:
    distances = sorted(archive.diff(*ids).items(), key=lambda pair: _worst_first(pair[1]))
    if as_json:
        return _print_json(dict(distances))
    print(_table(["path", f"distance from {ids[0]} to {ids[1]}"], distances))


def _worst_first(norm: float) -> float:
    return -math.inf if math.isnan(norm) else -norm


def _figures(checkpoint: GradientCheckpoint) -> dict[str, Any]:
    figures = {name: value for name, value in vars(checkpoint).items() if name != "leaves"}
    return figures | {"nonfinite": checkpoint.nonfinite}


def _overview(checkpoints: list[GradientCheckpoint]) -> str:
    rows = [
        [
            *(each.id, each.step, each.reason, _date(each.created_at), each.norm, each.raw_norm),
            *(format_bytes(each.nbytes), format_bytes(each.stored_bytes), len(each.nonfinite)),
        ]
        for each in checkpoints
    ]
    return _table(_HEADERS, rows)


def _date(seconds: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%SZ}"
    except (OverflowError, OSError, ValueError):
        return str(seconds)


def _cell(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)
    return printable(text)


def _table(headers: list[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    words = ("path", "shape", "dtype", "reason", "created")
    sides = ["left" if header in words else "right" for header in headers]
    return tabulate(cells, headers, "plain", disable_numparse=True, colalign=sides)


def _print_json(value: Any) -> None:
    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(part) for key, part in item.items()}
        if isinstance(item, list):
            return [strict(part) for part in item]
        return json_number(item) if isinstance(item, float) else item

    print(json.dumps(strict(value), allow_nan=False))
