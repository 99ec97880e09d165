"""One attention, apart from the graph that it was found in.

All arrays share a rank. Queries are `[..., queries, depth]`, keys and values `[..., keys, depth]`,
and the operands of its formulas `[..., queries, keys]`. All but the queries may have size 1 in a
dimension along which they do not vary.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from jaxckpt._graph.primitives import HiddenCosts
from jaxckpt._rewrites.attention.formulas import Formula
from jaxckpt._rewrites.attention.standard import Standard
from jaxckpt._rewrites.attention.tiling import Reach, Tiling
from jaxckpt._rewrites.attention.work import Sizing, Task, of_kernel, of_ring, of_tiles, tiling_for
from jaxckpt._rewrites.kernels.choice import Kernels
from jaxckpt._rewrites.kernels.kernel import Form, Kernel

# What the forward pass leaves for the backward pass, for each row: the shift and the total of its
# softmax, and the range of the keys that count for it.
STATISTICS = 4


class Ring(NamedTuple):
    """How blocks of keys go round the devices of one axis: see `ring.py`."""

    axis: str
    devices: int
    hops: int  # How many blocks a device visits. A window reaches only a few.
    stripes: int  # 1, or `devices` if each block has a stripe of every device's part.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    scores: Formula  # Applied to the product of queries and keys.
    weights: Formula  # Applied to the softmax of the scores.
    precisions: tuple[Any, Any]  # The precisions of the two products.
    dtype: Any  # The dtype of the result.
    wide: Any  # The dtype of the softmax, and of sums.
    rounds: bool  # The products or the weights are less precise than `wide`.
    sizing: Sizing
    reach: Reach | None
    standard: Standard | None
    kernels: Kernels  # The kernels to choose from.
    has_positions: bool = False  # Only some queries are here. The last operand has their positions.
    kernel: Kernel | None = None  # With None, the attention runs in tiles.
    falls_back: bool = False  # Each batch is tested, and runs in tiles if the kernel cannot.
    ring: Ring | None = None  # If set, the keys and values are one block, and operands are whole.

    @functools.cached_property
    def traces(self) -> dict[object, Any]:
        """A cache of the forward and backward jaxprs, for all equal layers that share this spec."""
        return {}

    def __repr__(self) -> str:
        return f"fused, by {self.kernel.title}" if self.kernel else "in tiles"

    @property
    def slices_queries(self) -> bool:
        """Whether the queries may be sliced. Not for a kernel or a static reach, which count
        positions from 0, nor for a GPU's tiles, which would be too small to fill it."""
        return self.kernel is None and self.ring is None and bool(self.sizing.side)

    @property
    def of_block(self) -> "Spec":
        """The attention to one block of a ring."""
        assert self.standard
        standard = self.standard._replace(form=self.standard.form._replace(is_block=True))
        return dataclasses.replace(self, ring=None, standard=standard)

    @property
    def is_block(self) -> bool:
        return bool(self.standard and self.standard.form.is_block)

    @property
    def raw_dtype(self) -> Any:
        """The dtype of the product of queries and keys."""
        return self.scores.on_input()[0].dtype

    # These methods take the types of the queries, keys and values, which slices may have shrunk.

    def tiling(self, query: Any, key: Any, value: Any) -> Tiling:
        return tiling_for(self._task(query, key, value), self.sizing)

    def described(self, query: Any, key: Any, value: Any) -> str:
        if self.ring:
            own = self.of_block.described(query, key, value)
            return f"{own}, with the keys going round {self.ring.devices} devices"
        if self.kernel:
            fallback = " (or in slower tiles, for a batch that fails its test)"
            return repr(self) + fallback * self.falls_back
        tiling = self.tiling(query, key, value)
        rows, keys = tiling.rows.size, "" if tiling.keys == tiling.rows.size else f"{tiling.keys} "
        share = tiling.keys_read / (tiling.rows.number * key.shape[-2])
        skipped = f", skipping {1 - share:.0%}" if share < 0.995 else ""
        return f"in tiles of {rows} queries and {keys}keys{skipped}"

    def work(self, query: Any, key: Any, value: Any, *, backwards: bool) -> HiddenCosts:
        task = self._task(query, key, value)
        if self.ring:
            block = self.of_block.work(query, key, value, backwards=backwards)
            return of_ring(task, block, self.ring.hops)
        if self.kernel:
            return of_kernel(task, self.sizing, self.kernel, backwards)
        return of_tiles(task, self.sizing, self.tiling(query, key, value), backwards)

    def _task(self, query: Any, key: Any, value: Any) -> Task:
        *batch, queries, depth = query.shape
        return Task(
            heads=math.prod(batch),
            key_heads=math.prod(key.shape[:-2]),
            queries=queries,
            keys=key.shape[-2],
            depths=(depth, value.shape[-1]),
            itemsize=query.dtype.itemsize,
            raw_itemsize=self.raw_dtype.itemsize,
            wide_itemsize=self.wide.itemsize,
            rounds=self.rounds,
            form=self.standard.form._replace(empty_factor=None) if self.standard else Form(),
            reach=self.reach,
            is_spread=self.has_positions,
            has_ids=bool(self.standard and self.standard.segments),
            has_padding=bool(self.standard and self.standard.has_padding),
        )
