"""A snapshot's manifest: the file that describes everything but its values.

`docs/snapshots.md` specifies the format. A change that an older reader would misread needs a new
`VERSION`, and every older version must keep opening.
"""

import dataclasses
import json
import math
from typing import Any

import jax
import numpy as np
import xxhash

from jaxckpt._errors import SnapshotError

FORMAT, VERSION = "jaxckpt-snapshot", 1
Manifest = dict[str, Any]


class NewerFormatError(SnapshotError):
    """A snapshot is intact, but a later release wrote it in a newer format."""


@dataclasses.dataclass(frozen=True)
class LeafStats:
    """One stored leaf's statistics. `minimum` and `maximum` are of its finite values, or None."""

    shape: tuple[int, ...]
    dtype: str
    norm: float
    minimum: float | None
    maximum: float | None
    nans: int
    infinities: int


@dataclasses.dataclass(frozen=True)
class GradientCheckpoint:
    """What is known of one snapshot. `GradientCheckpointer.replay` gives its values.

    Attributes:
        id: Counts from 0.
        step: The calls of `accumulate` so far, or in a training step, the applied updates.
        created_at: Seconds since 1970.
        norm: The global norm, as stored.
        raw_norm: The same before clipping.
        nbytes: The size of the values.
        stored_bytes: The same after compression.
        checksum: Of the keys, shapes, dtypes and values.
        reason: `"flush"`, or why a step recorded it: `"interval"`, `"spike"` or `"skipped"`.
        leaves: Each leaf's shape, dtype and statistics, by path.

    Examples:
        >>> store = jaxckpt.GradientCheckpointer()
        >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
        >>> store.flush().leaves["w"].maximum
        4.0
    """

    id: int
    step: int
    created_at: float
    norm: float
    raw_norm: float
    nbytes: int
    stored_bytes: int
    checksum: str
    reason: str
    leaves: dict[str, LeafStats] = dataclasses.field(repr=False, compare=False)

    @property
    def nonfinite(self) -> list[str]:
        """The paths of the leaves that hold a NaN or an infinity."""
        return [path for path, leaf in self.leaves.items() if leaf.nans or leaf.infinities]


def digest(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def json_number(value: float) -> float | str:
    """`value`, or for NaN and infinity, which JSON lacks, the text that `float` reads back."""
    return value if math.isfinite(value) else str(value)


def dtype_name(dtype: np.dtype) -> str:
    return "float0" if dtype == jax.dtypes.float0 else dtype.name


def named_dtype(name: str) -> np.dtype:
    return np.dtype(jax.dtypes.float0 if name == "float0" else name)


def dump(manifest: Manifest) -> bytes:
    seal = digest(canonical(manifest))
    return canonical({"format": FORMAT, "version": VERSION, "digest": seal, "snapshot": manifest})


def parse(data: bytes, name: str) -> Manifest:
    """The manifest in `data`. Raises `ValueError` if it is damaged."""
    file = json.loads(data)
    if not isinstance(file, dict) or file.get("format") != FORMAT:
        raise ValueError("its manifest is not one of jaxckpt's")
    if isinstance(version := file.get("version"), int) and version > VERSION:
        raise NewerFormatError(
            f"{name} has the newer format {FORMAT} version {version}, and this release reads "
            f"up to version {VERSION}. Upgrade jaxckpt, or use another directory."
        )
    if version != VERSION or digest(canonical(file.get("snapshot"))) != file.get("digest"):
        raise ValueError("its manifest does not match its checksum")
    return file["snapshot"]


def describe(manifest: Manifest) -> GradientCheckpoint:
    leaves = {
        leaf["path"]: LeafStats(
            tuple(leaf["shape"]),
            leaf["dtype"],
            float(leaf["norm"]),
            *(leaf[name] for name in ("minimum", "maximum", "nans", "infinities")),
        )
        for leaf in manifest["leaves"]
    }
    names = ("id", "step", "created_at", "nbytes", "stored_bytes", "checksum", "reason")
    return GradientCheckpoint(
        **{name: manifest[name] for name in names},
        norm=float(manifest["norm"]),
        raw_norm=float(manifest["raw_norm"]),
        leaves=leaves,
    )
