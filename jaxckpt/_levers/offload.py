"""The lever of offloading: a checkpoint whose inputs and saved values wait in host memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import jax
import numpy as np

from jaxckpt._graph.custom import KERNEL_RESULT
from jaxckpt._levers.along_axis import AlongAxis
from jaxckpt._levers.segment import SAVED, Segment, chains_to_nest, kernels_of, nests
from jaxckpt._search.chain import MakeRecipe, Moves, MoveTable
from jaxckpt._search.lever import Fate, Recipe
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.graph_model import Enclosure, GraphModel
from jaxckpt._targets.hardware import Hardware

_OFFLOADED = "jaxckpt.offloaded"
_INPUT = "jaxckpt.input"  # For a nest, whose policy must not match its inner checkpoints' names.
_LEAST_BYTES = 2**16  # A smaller transfer costs more to start than it frees.


@dataclasses.dataclass(frozen=True)
class OffloadedSegment(Segment):
    offloaded: tuple[int, ...] = ()  # Which of its inputs and saved values wait on the host.

    activity = "offloading"
    is_fallback = True
    follows_thresholds = False

    @classmethod
    def suits(cls, hardware: Hardware) -> bool:
        return hardware.host_bytes_per_second > 0

    @classmethod
    def span_moves(cls, model: GraphModel, start: int) -> Iterable[Moves]:
        """`Segment`'s moves, with their saved values and last-read inputs on the host."""
        (moves,) = super().span_moves(model, start)
        return [_offloaded_moves(model, moves)]

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        """Offer offloaded nests, but only for a graph with a kernel, such as attention. A nest lets
        the rest of a long layer be sliced."""
        chains = chains_to_nest(model, table, model.graph.total_size(model.context.carries))
        for start, chain in chains if model.cached(kernels_of) else ():
            for moves in nests(model, chain, start):
                is_allowed = np.array([_can_offload(model, make()) for make in moves.recipes], bool)
                yield _offloaded_moves(model, moves.where(is_allowed))

    def names(self) -> dict[int, str]:
        if self.inner:
            return dict.fromkeys(self.offloaded, _INPUT) | super().names()
        return super().names() | dict.fromkeys(self.offloaded, _OFFLOADED)

    def policy(self) -> Callable[..., Any]:
        if self.inner:
            return _policy((), (_INPUT, KERNEL_RESULT) if self.kernels else (_INPUT,))
        return _policy((SAVED,), (_OFFLOADED,))

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        return {**super().fates(profile), **dict.fromkeys(self.offloaded, Fate.OFFLOADED)}


@functools.cache
def _policy(saved: tuple[str, ...], offloaded: tuple[str, ...]) -> Callable[..., Any]:
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=saved,
        names_which_can_be_offloaded=offloaded,
        offload_src="device",
        offload_dst="pinned_host",
    )


def _can_offload(model: GraphModel, nest: Recipe) -> bool:
    """Whether no kernel whose result `nest` saves runs in a loop over slices. Such results would be
    stacked on the host twice over, which the compilers refuse."""
    (segment,) = cast(tuple[Segment], nest)
    kernels = {model.graph.makers[value] for value in segment.kernels}

    def has_one_in_a_loop(recipe: Recipe) -> bool:
        return any(
            isinstance(lever, AlongAxis)
            or any(has_one_in_a_loop(inner.recipe) for inner in lever.inner_recipes())
            for lever in recipe
            if not kernels.isdisjoint(lever.span)
        )

    return not has_one_in_a_loop(segment.inner)


def _offloaded_moves(model: GraphModel, moves: Moves) -> Moves:
    """Turn checkpoint `moves` into moves that offload what they save and what only they read. An
    input that other spans read too stays on the device for those spans."""
    graph, first, stops = model.graph, model.cuts[moves.start], model.cuts[moves.ends]
    moved = moves.estimates.kept - model.spans.crossing[moves.start, moves.ends]
    for value in model.cached(_first_read_at_cuts)[moves.start]:
        moved = moved + graph.sizes[value] * (graph.last_use[value] < stops)
    if first == 0:
        moved = moved + graph.total_size(model.context.carries)
    there_and_back = 2 * moved / model.hardware.host_bytes_per_second
    estimates = moves.estimates.plus(kept=-moved, seconds=there_and_back, host=moved)
    recipes = [functools.partial(_offloaded_recipe, model, each) for each in moves.recipes]
    return moves._replace(estimates=estimates, recipes=recipes)


def _first_read_at_cuts(model: GraphModel) -> list[list[int]]:
    """For each cut, the values that are made before it and first read after it."""
    graph, found = model.graph, [list[int]() for _ in model.cuts]
    for value in graph.makers.keys() & graph.readers.keys():
        low, high = model.cuts.searchsorted([graph.makers[value], graph.readers[value][0]], "right")
        for cut in range(low, high):
            found[cut].append(value)
    return found


def _offloaded_recipe(model: GraphModel, make: MakeRecipe) -> Recipe:
    (segment,), graph = make(), model.graph
    read = {value for at in segment.span for value in graph.nodes[at].inputs}
    # The graph's own inputs stay on the device in any case, unless they are a loop's carries.
    inputs = {v for v in read if graph.makers.get(v, segment.start) < segment.start}
    held = {*segment.saved, *segment.kernels, *inputs, *read.intersection(model.context.carries)}
    offloaded = tuple(
        value
        for value in sorted(held)
        if graph.sizes[value] >= _LEAST_BYTES and graph.last_use.get(value, -1) < segment.stop
    )
    return (OffloadedSegment(**vars(segment), offloaded=offloaded) if offloaded else segment,)
