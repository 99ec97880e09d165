"""The work of one attention, in tiles or as a kernel, and the tiling with the least work.

A GPU's tiles are counted from the kernels that XLA compiles: see `benchmarks/floor.py`.
"""

import functools
import math
from typing import NamedTuple

from jaxckpt._graph.primitives import HiddenCosts
from jaxckpt._rewrites.attention.tiling import Reach, Tiling, dynamic_tiling, static_tiling
from jaxckpt._rewrites.kernels.kernel import Form, Kernel
from jaxckpt._targets.hardware import LAUNCHES_PER_WAIT

_ARRAYS_PER_TILE = 4  # Scores, weights, and their cotangents.
_SWEEPS_OVER_SCORES = 4
_TPU_SLOWDOWN = 1.6  # A kernel's time for each FLOP, over a large matmul's. It is a guess.
# The same ratio on a GPU, for many keys and deep heads. It is sqrt(2) times as large at `_FEW_KEYS`
# keys, and twice at a depth of `_LITTLE_DEPTH`. All are fitted to cuDNN and Tokamax on an H100.
_GPU_SLOWDOWN, _FEW_KEYS, _LITTLE_DEPTH = 1.15, 2500, 18
_DOCUMENTS_PER_ROW = 4  # A guess, for a kernel that skips other documents in both passes.
_SMALLEST_SIDE = 16
_USUAL_DOCUMENT = 1024  # A guess at a document's tokens, which only decides between tilings.


class Sizing(NamedTuple):
    """How large tiles are. A GPU's are chosen for each slice, and the others have one `side`."""

    side: int = 0
    # The scores in a tile, over all heads. Only large queries get tiles beyond `least_scores`.
    least_scores: int = 0
    most_scores: int = 0
    launch_bytes: float = 0  # The memory traffic that takes as long as one launch.


class Task(NamedTuple):
    """The sizes of an attention. `heads` and `key_heads` count the heads of all rows."""

    heads: int
    key_heads: int
    queries: int
    keys: int
    depths: tuple[int, int]  # The depth of a key, and of a value.
    itemsize: int
    raw_itemsize: int
    wide_itemsize: int
    rounds: bool
    form: Form
    reach: Reach | None
    is_spread: bool  # The queries are a fair share of a row that is as long as the keys.
    has_ids: bool
    has_padding: bool

    @property
    def query_bytes(self) -> float:
        """The size of the queries and the result together."""
        return self.heads * self.queries * sum(self.depths) * self.itemsize

    @property
    def key_entries(self) -> int:
        """The number of entries in the keys and the values together."""
        return self.key_heads * self.keys * sum(self.depths)

    def flops(self, scores: float, backwards: bool) -> int:
        """The FLOPs for so many `scores`. The backward pass repeats one product, and adds four."""
        key, value = self.depths
        return int(2 * scores * (3 * key + 2 * value if backwards else key + value))


@functools.lru_cache(256)
def tiling_for(task: Task, sizing: Sizing) -> Tiling:
    def in_squares(side: int, form: Form = task.form) -> Tiling:
        return dynamic_tiling(
            task.queries, task.keys, side, form.behind, form.ahead, task.is_spread
        )

    def cost(tiling: Tiling) -> float:
        if task.has_ids and not tiling.is_static:  # Such a tiling skips other documents.
            behind, ahead = (min(x, _USUAL_DOCUMENT) for x in (task.form.behind, task.form.ahead))
            tiling = in_squares(tiling.rows.size, Form(behind=behind, ahead=ahead))
        both = (of_tiles(task, sizing, tiling, backwards) for backwards in (False, True))
        return sum(
            x.traffic + sizing.launch_bytes * (x.launches + LAUNCHES_PER_WAIT * x.waits)
            for x in both
        )

    if sizing.side:
        return in_squares(sizing.side)
    # A tile much larger than the queries would be all that fills the memory.
    scores = max(task.query_bytes / task.itemsize, sizing.least_scores)
    scores = max(min(scores, sizing.most_scores) / task.heads, _SMALLEST_SIDE**2)
    powers = (_SMALLEST_SIDE << power for power in range(task.queries.bit_length()))
    sides = [x for x in powers if x == _SMALLEST_SIDE or x < 2 * task.queries]
    found = []
    if task.reach is None or task.has_ids:
        found += [in_squares(side) for side in sides if side**2 <= scores]
    for side in (x for x in sides if task.reach and x * _SMALLEST_SIDE <= scores):
        widest = 2 ** int(math.log2(scores / min(side, task.queries)))
        found.append(static_tiling(task.reach, task.keys, side, widest))
    return min(found, key=cost)


def of_tiles(task: Task, sizing: Sizing, tiling: Tiling, backwards: bool) -> HiddenCosts:
    scores = task.heads * tiling.rows.size * tiling.keys_read
    raw, narrow, wide = task.raw_itemsize, task.itemsize, task.wide_itemsize
    # Tiles sum the gradients of keys and values in the wide dtype.
    scratch = (_ARRAYS_PER_TILE * task.heads * tiling.scores + task.key_entries) * wide
    flops = task.flops(scores, backwards)
    if sizing.side:
        traffic = (1 + backwards) * _SWEEPS_OVER_SCORES * scores * wide
        return HiddenCosts(flops, traffic, scratch)

    # The traffic for each score, key and query of a tile, in bytes, and the launches for a tile.
    held = 0 if task.reach else 2 * wide  # The scores are stored behind a barrier.
    sweeps = 1 + (backwards and task.rounds and not tiling.has_whole_rows)
    if backwards:
        by_score = (sweeps + 2) * (raw + narrow) + 5 * narrow + sweeps * held
        by_key, by_query = 3 * sweeps * narrow + 4 * wide, 2 * narrow + 2 * wide
        launches = 6 + 6 * sweeps
        flops += (sweeps - 1) * task.flops(scores, backwards=False)
    else:
        by_score = 3 * raw + 2 * narrow + held
        by_key, by_query, launches = 3 * narrow, narrow + 2 * wide, 9
    entries = sum(task.depths)
    traffic = scores * by_score + by_key * entries * task.key_heads * tiling.keys_read
    traffic += by_query * entries * task.heads * tiling.rows.size * tiling.visits
    rows = tiling.rows.number
    started = launches * tiling.visits + 6 * rows
    least = min(task.heads * tiling.scores, sizing.least_scores, sizing.most_scores)
    inside = HiddenCosts(flops, traffic, scratch, _ARRAYS_PER_TILE * least * wide, started)
    if tiling.is_static:
        return inside
    finding = 0 if backwards else 3 * rows * math.ceil(task.keys / tiling.keys)
    return inside._replace(launches=started + finding, waits=sweeps * tiling.visits)


def of_kernel(task: Task, sizing: Sizing, kernel: Kernel, backwards: bool) -> HiddenCosts:
    """The work of a fused kernel, whose scores never reach memory. Sorting by ids and mending empty
    rows make copies. A soft cap repeats the forward pass: see `kernels/offsets.py`."""
    row = task.keys if task.is_spread else task.queries
    keys = task.form.keys_per_query(row, task.keys)
    slots = kernel.slots(task.has_ids)
    if is_grouped := slots > 1:  # See `kernels/documents.py`.
        keys = min(keys, task.form.keys_per_query(*[math.ceil(row / _DOCUMENTS_PER_ROW)] * 2))
    scores = task.heads * task.queries * keys
    # Each slot holds wide gradients of the queries, and those of shared keys for every head.
    room = slots * task.query_bytes * (1 + (task.key_heads < task.heads))
    merging = is_grouped * (4 + 6 * backwards) * task.query_bytes / 2
    slowdown = (
        _GPU_SLOWDOWN * math.sqrt(1 + _FEW_KEYS / keys) * (1 + _LITTLE_DEPTH / task.depths[0])
    )
    slowdown *= kernel.backward_slowdown if backwards else 1
    repeats = backwards and task.form.cap is not None
    sorts = task.has_ids and not task.form.has_sorted_ids
    copies = sorts * (task.query_bytes + task.key_entries * task.itemsize) * (1 + backwards)
    copies += task.has_padding * task.query_bytes / 2 * (1 + backwards)
    return HiddenCosts(
        task.flops(scores, backwards) + repeats * task.flops(scores, backwards=False),
        traffic=2 * copies + merging + backwards * task.query_bytes,
        scratch_bytes=int(copies / 2 + room),
        launches=2 + 2 * backwards + 8 * (task.has_ids + sorts + task.has_padding),
        waits=4 * is_grouped,
        slowdown=_TPU_SLOWDOWN if sizing.side else slowdown,
    )


def of_ring(task: Task, block: HiddenCosts, hops: int) -> HiddenCosts:
    """The work on `hops` blocks. Each adds to sums in the wide dtype, while the next arrives."""
    sums = (task.query_bytes / task.itemsize / 2 + task.key_entries) * task.wide_itemsize
    return block._replace(
        flops=hops * block.flops,
        traffic=hops * (block.traffic + 3 * sums),
        scratch_bytes=int(block.scratch_bytes + 3 * sums),
        launches=hops * (block.launches + 8),
        waits=hops * block.waits,
    )
