"""Writing pending sums to a snapshot's files, a few blocks at a time. The sums do not change."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numcodecs import blosc

from jaxckpt._config import CheckpointerConfig
from jaxckpt._snapshots.arithmetic import BLOCK, Summary, host_sum_dtype, merge, narrow, summarize
from jaxckpt._snapshots.manifest import Manifest, canonical, digest, dtype_name, json_number
from jaxckpt._snapshots.peers import Peers
from jaxckpt._snapshots.pending import Pending, Region
from jaxckpt._snapshots.threads import parallel_map

_PART_BYTES = 4 * 2**20


class _Block(NamedTuple):
    leaf: int
    region: Region
    start: int
    owned: bool
    values: np.ndarray


class Writer:
    def __init__(self, pending: Pending, config: CheckpointerConfig, peers: Peers) -> None:
        self._config, self._peers = config, peers
        self._sums = list(pending.sums.values())
        self._scales = [pending.scale(total) for total in self._sums]
        self._dtypes = [total.dtype for total in self._sums]
        self._parts = list(self._split())

    def write(self, put: Callable[[str, bytes], None], shared: bool) -> Manifest:
        """Hand each part file to `put`, and return the manifest's entries for the contents. On a
        `shared` shelf they list every process's parts, and otherwise this one's."""
        raw_norm = self._clip_and_choose_dtypes()

        def write_part(number: int) -> dict[str, Any]:
            data, blocks = self._encode(self._parts[number])
            put(name := f"{self._peers.rank}-{number}.safetensors", data)
            return {"file": name, "size": len(data), "digest": digest(data), "blocks": blocks}

        everyone = self._peers.each(lambda: parallel_map(write_part, range(len(self._parts))))
        parts = [part for theirs in everyone for part in theirs]
        blocks = [block for part in parts for block in part["blocks"]]
        summaries = self._by_leaf([(block["leaf"], block.pop("summary")) for block in blocks])
        leaves = [
            {"path": total.path, "keys": json.loads(total.keys), "shape": list(total.shape)}
            | {"dtype": dtype_name(dtype), **summary._asdict(), "norm": json_number(summary.norm)}
            for total, dtype, summary in zip(self._sums, self._dtypes, summaries, strict=True)
        ]
        contents = {canonical([leaf["keys"], leaf["shape"], leaf["dtype"]]) for leaf in leaves} | {
            canonical([leaves[b["leaf"]]["keys"], b["region"], b["start"], b["digest"]])
            for b in blocks
        }
        parts = parts if shared else everyone[self._peers.rank]
        norm = merge(summaries).norm
        sizes = zip(self._sums, self._dtypes, strict=True)
        return {
            "norm": json_number(norm),
            "raw_norm": json_number(norm if raw_norm is None else raw_norm),
            "nbytes": sum(math.prod(total.shape) * dtype.itemsize for total, dtype in sizes),
            "stored_bytes": sum(block["size"] for part in parts for block in part["blocks"]),
            "checksum": digest(b"".join(sorted(contents))),
            "leaves": leaves,
            "parts": parts,
        }

    def _split(self) -> Iterator[list[_Block]]:
        part, size = [], 0
        for leaf, total in enumerate(self._sums):
            for region, piece in total.pieces.items():
                for start in range(0, piece.size, BLOCK):
                    values = piece.reshape(-1)[start : start + BLOCK]
                    part.append(_Block(leaf, region, start, total.owned[region], values))
                    if (size := size + values.nbytes) >= _PART_BYTES:
                        yield part
                        part, size = [], 0
        if part:
            yield part

    def _scaled(self, block: _Block) -> np.ndarray:
        if (scale := self._scales[block.leaf]) == 1:
            return block.values
        dtype = host_sum_dtype(block.values.dtype)
        with np.errstate(all="ignore"):  # The scale itself may be too small for float32.
            return (block.values.astype(np.result_type(dtype, np.float64)) * scale).astype(dtype)

    def _clip_and_choose_dtypes(self) -> float | None:
        """Set each leaf's scale, and widen a dtype that its sum overflows. Return the norm before
        clipping, or None if nothing is clipped."""
        limit = self._config.clip_norm

        def measure(part: list[_Block]) -> list[tuple[int, Summary]]:
            return [
                (block.leaf, summarize(self._scaled(block)))
                for block in part
                if block.owned and (limit or block.values.dtype != self._dtypes[block.leaf])
            ]

        everyone = self._peers.each(lambda: parallel_map(measure, self._parts))
        summaries = self._by_leaf([pair for theirs in everyone for part in theirs for pair in part])
        norm = merge(summaries).norm
        # A norm that is not finite would spread one leaf's NaN over all the others.
        factor = limit / norm if limit and limit < norm < math.inf else 1.0
        for leaf, summary in enumerate(summaries):
            self._scales[leaf] *= factor
            if not summary.fits(self._dtypes[leaf], factor):
                self._dtypes[leaf] = host_sum_dtype(self._dtypes[leaf])
        return None if factor == 1 else norm

    def _by_leaf(self, summaries: list[tuple[int, Any]]) -> list[Summary]:
        groups: list[list[Summary]] = [[] for _ in self._sums]
        for leaf, summary in summaries:
            if summary is not None:
                groups[leaf].append(Summary(*summary))
        return [merge(group) for group in groups]

    def _encode(self, part: list[_Block]) -> tuple[bytes, list[dict[str, Any]]]:
        tensors, entries = {}, []
        for number, block in enumerate(part):
            values, dtype = self._scaled(block), self._dtypes[block.leaf]
            values = values if values.dtype == dtype else narrow(values, dtype)
            stored = raw = values.view(np.uint8)
            if math.prod(self._sums[block.leaf].shape) > self._config.compression_threshold:
                # Mantissas are noise. Shuffling puts the exponents, which repeat, side by side,
                # and Blosc's own small blocks would mix the two again.
                packed = blosc.compress(raw, b"zstd", 1, blosc.SHUFFLE, raw.size, dtype.itemsize)
                stored = np.frombuffer(packed, np.uint8) if len(packed) < raw.size else raw
            tensors[str(number)] = stored
            entries.append(
                {
                    "leaf": block.leaf,
                    "region": block.region,
                    "start": block.start,
                    "count": values.size,
                    "codec": "raw" if stored is raw else "blosc",
                    "size": stored.size,
                    "digest": digest(raw),
                    "summary": summarize(values) if block.owned else None,
                }
            )
        return safetensors.numpy.save(tensors), entries
