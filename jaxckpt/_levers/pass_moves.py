"""Which spans to offer the search in several passes, and at what estimates.

Passes repeat work, so they are offered only for a large value that no single loop can keep sliced.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.feedback import mappings_within, passes_of, path_in_passes
from jaxckpt._axes.graph_axes import common_length
from jaxckpt._axes.paths import AxisId, axis_ids, path_of
from jaxckpt._levers.pass_costs import PassCosts
from jaxckpt._levers.slice_costs import LEAD, TRAIL, AxisCosts, useful_axes
from jaxckpt._levers.slice_moves import WORTH_IT, is_quick, slice_sizes
from jaxckpt._search.chain import Moves
from jaxckpt._search.lever import Recipe
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.graph_model import Enclosure, GraphModel

_LEAST_SHARE = 1 / 8  # Of the graph's largest value.
_ENOUGH_SLICES = 32  # A single loop of so many leaves little to gain,
_NARROW = 1 / 4  # if what crosses its ends is no more than this share of the value.
_MOST_STARTS, _MOST_ENDS = 2, 3


def pass_moves(lever: Any, model: GraphModel) -> Iterator[Moves]:
    """`lever` is the class `Passes`."""
    if model.context.enclosure != Enclosure():
        return
    graph, axes = model.graph, axes_of(model.graph)
    largest = max(graph.result_sizes, default=0)
    for axis in axis_ids(axes):
        single = path_of(axes, axis)
        made = (value for at in single.mappings for value in graph.nodes[at].outputs)
        waiting = [value for value in made if graph.last_use.get(value, -1) >= single.stop]
        value = max(waiting, key=graph.sizes.__getitem__, default=None)
        if value is None or graph.sizes[value] < _LEAST_SHARE * largest:
            continue
        if any(_keeps_sliced(other, value) for other in useful_axes(model)):
            continue
        mappings, stop = path_in_passes(axes, axis)
        if stop <= single.stop:
            continue
        starts = _narrowest(model, min(mappings), graph.makers[value], _MOST_STARTS, LEAD)
        last = min(stop, max(mappings) + TRAIL)
        ends = _narrowest(model, single.stop + 1, last, _MOST_ENDS)
        for start in starts:
            for end in (end for end in ends if model.may_checkpoint(start, end)):
                yield from _moves(lever, model, axis, start, end)


def _keeps_sliced(axis: AxisCosts, value: int) -> bool:
    model = axis.model
    made_at, read_at = model.graph.makers[value], model.graph.last_use[value]
    if not {made_at, read_at} <= axis.region.mappings.keys():
        return False
    first, last = model.cuts.searchsorted([made_at, read_at], "right")
    sides = model.widths[axis.opening : first], model.widths[last : axis.last + 1]
    is_narrow = all(
        side.min(initial=np.inf) <= _NARROW * model.graph.sizes[value] for side in sides
    )
    return is_narrow and axis.length_between(int(first) - 1, int(last)) >= _ENOUGH_SLICES


def _narrowest(model: GraphModel, first: int, last: int, most: int, lead: int = 0) -> list[int]:
    """The narrowest of the cuts from node `first` to node `last`, and `lead` more before. The last
    narrow one is always among them."""
    low, high = model.cuts.searchsorted(first), model.cuts.searchsorted(last, "right")
    cuts = np.arange(max(int(low) - lead, 0), high)
    padded = np.pad(model.widths[cuts], 1, constant_values=np.inf)
    dips = cuts[(padded[1:-1] < padded[:-2]) & (padded[1:-1] <= padded[2:])]
    return sorted(
        {*dips[np.argsort(model.widths[dips], kind="stable")[:most]].tolist(), *dips[-1:].tolist()}
    )


def _moves(lever: Any, model: GraphModel, axis: AxisId, start: int, end: int) -> Iterator[Moves]:
    graph, span = model.graph, model.nodes(start, end)
    mappings = mappings_within(axes_of(graph), axis, span)
    if len(passes := passes_of(axes_of(graph), mappings, span)) < 2:
        return
    length = common_length(graph, mappings)
    costs, blocks = PassCosts(model, start, end, mappings, passes), math.gcd(length, model.devices)

    def recipe(size: int) -> Recipe:
        flags = {"ordered": model.ordered, "fenced": model.hardware.allocates_loops_early}
        slices = {"axis": tuple(axis), "length": length, "size": size, "blocks": blocks}
        return (lever(span.start, span.stop, **slices, **flags),)

    estimates, recipes, is_thrifty = list[Estimate](), [], model.limits.is_thrifty
    for size in (blocks * size for size in slice_sizes(length // blocks, is_thrifty)):
        estimate, own_seconds = costs.estimate(size, length)
        if is_thrifty and not is_quick(own_seconds / len(passes), model.forward_pass(start, end)):
            break
        if not estimates or estimate.peak < WORTH_IT * estimates[-1].peak:
            estimates.append(estimate)
            recipes.append(functools.partial(recipe, size))
    if estimates:
        yield Moves.between(start, end, Estimate.stack(estimates), recipes)
