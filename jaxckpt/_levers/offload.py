"""The lever of offloading: a checkpoint whose inputs and saved values wait in host memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxckpt._levers.segment import SAVED, Segment, best_checkpoints, segment_for
from jaxckpt._model.costs import Profile
from jaxckpt._model.graph_model import Enclosure, GraphModel
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.lever import Fate, Recipe
from jaxckpt._targets.hardware import Hardware

_OFFLOADED = "jaxckpt.offloaded"
_SAVE_AND_OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[SAVED],
    names_which_can_be_offloaded=[_OFFLOADED],
    offload_src="device",
    offload_dst="pinned_host",
)
_LEAST_BYTES = 2**16  # A smaller transfer costs more to start than it frees.


@dataclasses.dataclass(frozen=True)
class OffloadedSegment(Segment):
    offloaded: tuple[int, ...] = ()  # Of its inputs and its `saved` values.

    activity = "offloading"
    is_fallback = True
    follows_thresholds = False

    @classmethod
    def suits(cls, hardware: Hardware) -> bool:
        return hardware.host_bytes_per_second > 0

    @classmethod
    def span_moves(cls, model: GraphModel, start: int) -> Iterable[Moves]:
        """The same checkpoints, less what they save and the inputs that end in them."""
        ends, save_sets, estimates = best_checkpoints(model, start)
        crossing = model.spans.crossing[start, ends]
        passing_by = model.widths[ends] - crossing
        last_read_here = model.widths[start] - passing_by
        if start == 0:
            last_read_here += model.graph.total_size(model.context.carries)
        moved = estimates.kept - crossing + last_read_here
        there_and_back = 2 * moved / model.hardware.host_bytes_per_second
        recipes = [
            functools.partial(_recipe, model, start, end, saved)
            for end, saved in zip(ends, save_sets, strict=True)
        ]
        return [Moves(start, ends, estimates.plus(kept=-moved, seconds=there_and_back), recipes)]

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        return ()

    def names(self) -> dict[int, str]:
        return super().names() | dict.fromkeys(self.offloaded, _OFFLOADED)

    def policy(self) -> Callable[..., Any]:
        return _SAVE_AND_OFFLOAD

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        return {**super().fates(profile), **dict.fromkeys(self.offloaded, Fate.OFFLOADED)}


def _recipe(model: GraphModel, start: int, end: int, save_set: frozenset[int]) -> Recipe:
    segment, graph = segment_for(model, start, end, save_set), model.graph
    read = {value for at in segment.span for value in graph.nodes[at].inputs}
    # The graph's own inputs stay on the device in any case, unless they are a loop's carries.
    inputs = {v for v in read if graph.makers.get(v, segment.start) < segment.start}
    held = sorted({*segment.saved, *inputs, *read.intersection(model.context.carries)})
    offloaded = tuple(
        value
        for value in held
        if graph.sizes[value] >= _LEAST_BYTES and graph.last_use.get(value, -1) < segment.stop
    )
    return (OffloadedSegment(**vars(segment), offloaded=offloaded) if offloaded else segment,)
