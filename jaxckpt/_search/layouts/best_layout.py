"""The fastest layout of a graph over one axis of the mesh."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

from jaxckpt._graph.axis_rules import AxisMapping, Dims
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._partition.axis_layout import AxisLayout
from jaxckpt._partition.layout import Demand
from jaxckpt._search.layouts.prices import Prices
from jaxckpt._search.layouts.sites import Site, Sites, Value, Way


class Input(NamedTuple):
    """What a layout may do with one of the loss's inputs."""

    dims: tuple[int, ...] = ()  # The dimensions along which it can be given in parts.
    is_weight: bool = False
    is_varied: bool = False  # Whether it is differentiated, and so trained.
    is_gathered: bool = False  # As in `Prices.of_weight`, if it is used whole.
    is_fixed: bool = False  # It must be given in parts, along its one dimension.


def best_layout(graph: Graph, inputs: Sequence[Input], prices: Prices) -> tuple[AxisLayout, Demand]:
    """The layout, and what a device runs under it."""
    from jaxckpt._search.layouts.solving import cheapest_ways  # SciPy's solver is slow to import.

    given = [_site_of(graph, *pair, prices) for pair in zip(graph.inputs, inputs, strict=True)]
    sites = Sites(graph, given, prices)
    _share_keys(given, sites.all)
    ways = cheapest_ways(sites.all, prices)
    chosen: dict[Node, AxisMapping | None] = {
        node: None if ways[site] is site.ways[0] else AxisMapping(*ways[site][:2])
        for node, site in sites.of_nodes.items()
    }
    for node, operands in reversed(sites.of_operands.items()):  # The innermost come first.
        dims = *[None] * node.flow.own_operands, *(ways[site].inputs[0] for site in operands)
        is_split = any(chosen[each] for body in node.bodies for each in body.nodes)
        chosen[node] = AxisMapping(dims, ()) if is_split else None
    seeds = cast(Dims, tuple(ways[site].outputs[0] for site in given))
    layout = AxisLayout.of(graph, str(prices.split.axis), seeds, chosen)
    varied = [value for value, each in zip(graph.inputs, inputs, strict=True) if each.is_varied]
    demand = layout.program_of(graph, prices.split, varied).demand
    kept = tuple(
        None
        if each.is_weight and not each.is_fixed and None in demand.reads.get(value, {None})
        else dim
        for value, each, dim in zip(graph.inputs, inputs, seeds, strict=True)
    )
    return dataclasses.replace(layout, inputs=kept), demand


def _site_of(graph: Graph, value: int, given: Input, prices: Prices) -> Site:
    aval = graph.avals[value]

    def way(dim: int | None) -> Way:
        if not given.is_weight:
            share = 1 if dim is None else prices.split.share
            return Way((), (dim,), share * nbytes(aval) / prices.hardware.bytes_per_second)
        seconds = prices.of_weight(aval, given.is_varied, dim is not None, given.is_gathered)
        return Way((), (dim,), seconds)

    ways = [way(dim) for dim in (*[None] * (not given.is_fixed), *given.dims)]
    return Site((aval, given), ways, [], [Value(aval, given.is_varied, 1, given.is_weight)])


def _share_keys(inputs: Sequence[Site], sites: Sequence[Site]) -> None:
    """Add each input's readers to its key, so that only inputs read alike share a choice."""
    readers: dict[Value | None, list[object]] = {site.makes[0]: [] for site in inputs}
    for site in sites:
        for place, value in enumerate(site.reads):
            readers.get(value, []).append((site.key, place))
    for site in inputs:
        site.key = site.key, tuple(readers[site.makes[0]])


def weights_seconds(graph: Graph, inputs: Sequence[Input], dims: Dims, prices: Prices) -> float:
    """What the weights cost outside the loss, if the first inputs are used along `dims`."""
    return sum(
        prices.of_weight(graph.avals[value], each.is_varied, dim is not None, each.is_gathered)
        for value, each, dim in itertools.zip_longest(graph.inputs, inputs, dims)
        if each.is_weight
    )
