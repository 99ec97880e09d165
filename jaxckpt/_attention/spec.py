"""One attention, apart from the graph that it was found in.

Its arrays have one rank. Queries are `[..., queries, depth]`, keys and values `[..., keys, depth]`,
and the operands of its formulas `[..., queries, keys]`. All but the queries may have size 1 in a
dimension along which they do not vary.
"""

import dataclasses
import math
from typing import Any

from jaxckpt._attention.formulas import Formula
from jaxckpt._attention.kernels import KERNELS
from jaxckpt._attention.standard import Standard

# What the forward pass leaves for the backward pass, for each row: the shift and the total of its
# softmax, and the range of the tiles of keys that count for it.
STATISTICS = 4
_ARRAYS_PER_TILE = 4  # Scores, weights, and their cotangents.
_PASSES_OVER_SCORES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    scores: Formula  # Of the product of queries and keys.
    weights: Formula  # Of the softmax of those.
    precisions: tuple[Any, Any]  # Of the two products.
    dtype: Any  # Of the result.
    wide: Any  # The dtype of the softmax, and of sums.
    tile: int  # How many queries, and how many keys.
    visible_share: float  # Of the tiles, as far as that is known. It only shapes estimates.
    standard: Standard | None
    kernel: str = ""  # By its name in `kernels.py`. With none it runs in tiles.

    def __repr__(self) -> str:
        if self.kernel:
            return f"fused, by {KERNELS[self.kernel].title}"
        skipped = f", skipping {1 - self.visible_share:.0%}" if self.visible_share < 1 else ""
        return f"in tiles of {self.tile} queries and keys{skipped}"

    # Estimates, from the types of the queries, keys and values.

    def flops(self, query: Any, key: Any, value: Any) -> int:
        return int(2 * self._scores(query, key) * (query.shape[-1] + value.shape[-1]))

    def traffic(self, query: Any, key: Any) -> float:
        """The bytes of scores that pass through memory, which a kernel's never do."""
        if self.kernel:
            return 0
        return _PASSES_OVER_SCORES * self._scores(query, key) * self.wide.itemsize

    def scratch_bytes(self, query: Any, key: Any, value: Any) -> int:
        """For the backward pass. Tiles sum the gradients of keys and values in the wide dtype."""
        if self.kernel and not (self.standard and self.standard.depends_on_data):
            return 0
        *batch, queries, _ = query.shape
        tile = math.prod(batch) * min(self.tile, queries) * self.tile
        return (_ARRAYS_PER_TILE * tile + key.size + value.size) * self.wide.itemsize

    def _scores(self, query: Any, key: Any) -> float:
        return self.visible_share * math.prod(query.shape[:-1]) * key.shape[-2]
