"""Reading a snapshot's files into arrays, with every checksum verified."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from numcodecs import blosc

from jaxckpt._errors import SnapshotError, did_you_mean
from jaxckpt._snapshots.leaf_paths import keyed_leaves, nest, path_of
from jaxckpt._snapshots.manifest import Manifest, digest, named_dtype
from jaxckpt._snapshots.pending import Region, region_of
from jaxckpt._snapshots.threads import parallel_map


class StoredLeaf:
    """A stored leaf, as the pieces that its processes wrote."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.path, self.keys = entry["path"], json.dumps(entry["keys"])
        self.shape, self.dtype = tuple(entry["shape"]), named_dtype(entry["dtype"])
        self.pieces: dict[Region, np.ndarray] = {}

    def piece(self, bounds: Any) -> np.ndarray:
        """The array for the region `bounds`, which is allocated on first use."""
        if (region := tuple(map(tuple, bounds))) not in self.pieces:
            self.pieces[region] = np.empty([stop - start for start, stop in region], self.dtype)
        return self.pieces[region]

    def at(self, index: Any) -> np.ndarray:
        piece = self.pieces.get(region_of(index, self.shape))
        return self.whole[index] if piece is None else piece

    @functools.cached_property
    def whole(self) -> np.ndarray:
        held = sum(piece.size for piece in self.pieces.values())
        if self.dtype.itemsize and held < math.prod(self.shape):
            raise SnapshotError(
                f"This process holds only its own shards of {self.path!r}. Replay with a `like` "
                "that is sharded as the gradients were, or give the store a shared directory."
            )
        if len(self.pieces) == 1:
            return next(iter(self.pieces.values()))
        whole = np.empty(self.shape, self.dtype)
        while self.pieces:
            region, piece = self.pieces.popitem()
            whole[tuple(slice(*bounds) for bounds in region)] = piece
        return whole


def read(manifest: Manifest, get: Callable[[str], bytes]) -> list[StoredLeaf]:
    """The leaves of a snapshot, whose files `get` reads. Raises `ValueError` if one is damaged."""
    leaves = [StoredLeaf(entry) for entry in manifest["leaves"]]

    def target(block: dict[str, Any]) -> np.ndarray:
        values = leaves[block["leaf"]].piece(block["region"]).reshape(-1)
        return values[block["start"] : block["start"] + block["count"]].view(np.uint8)

    def read_part(job: tuple[dict[str, Any], list[np.ndarray]]) -> None:
        part, targets = job
        if digest(data := get(part["file"])) != part["digest"]:  # No decoder sees damaged bytes.
            raise ValueError(f"{part['file']} does not match its checksum")
        tensors = safetensors.numpy.load(data)
        for number, (block, values) in enumerate(zip(part["blocks"], targets, strict=True)):
            if block["codec"] == "blosc":
                blosc.decompress(tensors[str(number)], values)
            else:
                values[...] = tensors[str(number)]
            if digest(values) != block["digest"]:
                raise ValueError(f"{leaves[block['leaf']].path!r} does not match its checksum")

    parallel_map(read_part, [(p, list(map(target, p["blocks"]))) for p in manifest["parts"]])
    return leaves


def as_tree(leaves: list[StoredLeaf], like: Any, id: int) -> Any:
    """The leaves as nested dicts, or with the structure and sharding of `like`."""
    if like is None:
        return nest((leaf.keys, leaf.whole) for leaf in leaves)
    by_keys, by_path = {x.keys: x for x in leaves}, {x.path: x for x in leaves}

    def fill(keys: str, model: Any) -> Any:
        if (leaf := by_keys.get(keys) or by_path.get(path_of(keys))) is None:
            hint = did_you_mean(path_of(keys), by_path) or " Leave it out of `like`."
            raise SnapshotError(f"replay: snapshot {id} has no leaf {path_of(keys)!r}.{hint}")
        if (shape := np.shape(model)) != leaf.shape:
            raise SnapshotError(
                f"replay: {leaf.path!r} has shape {leaf.shape} in snapshot {id}, but {shape} in "
                "`like`. Give a tree of the model that was recorded, or no `like`."
            )
        sharding = getattr(model, "sharding", None)
        # Without `jax_enable_x64` a device would round 64-bit values, and none holds float0.
        fits = leaf.dtype.itemsize and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
        if sharding is None or not fits:
            return leaf.whole
        if len(sharding.device_set) == 1 and not getattr(model, "committed", True):
            return jax.device_put(leaf.whole)
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.at, leaf.dtype)

    models, structure = keyed_leaves(like, "like")
    return structure.unflatten([fill(keys, model) for keys, model in models])
