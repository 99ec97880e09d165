"""When each operation that consumes gradients can run, and how many backward passes that takes.

The graph is a forward pass, a backward pass, and a tail that reads gradients: an optimizer, say.
Nothing here knows what the tail does. It only tells large values from small ones:

- A large value that is made from a gradient is *anchored* at the point of the backward pass where
  that gradient appears. It is used there and dropped.
- A small value, such as a sum of squares, is kept once it is known.
- If an anchored operation needs a small value that is only known later, as clipping needs the norm,
  it runs in the next backward pass, which makes the gradient again.

This decides memory and time, but no result: `interleave.py` runs nothing before its operands exist.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxckpt._axes.node_parts import mapping_in_parts
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Fusion

_SEED, _GRADIENT = "jaxckpt.seed", "jaxckpt.gradient"
_SMALL_SHARE = 0.02  # The smallest gradients are simply kept, up to this share of all.


def marked(pull_back: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `pull_back` in names that show a `Timetable` where it begins and ends."""

    def run(seed: Any) -> Any:
        grads = pull_back(checkpoint_name(seed, _SEED))
        return jax.tree.map(lambda grad: checkpoint_name(grad, _GRADIENT), grads)

    return run


class Instant(NamedTuple):
    """A point in one of the backward passes."""

    run: int  # Which backward pass, from 0.
    at: int  # The backward node.
    after: bool = True  # If False, the point lies within each trip of that node, which is a scan.

    @property
    def point(self) -> tuple[int, bool]:
        return self.at, self.after


class Timetable:
    """When each node after the seed runs. `replaced` maps outputs to the inputs they overwrite."""

    def __init__(self, graph: Graph, replaced: Mapping[int, int]) -> None:
        self.graph, self.replaced = graph, replaced
        (self.start,) = _marks(graph, _SEED)  # The nodes up to this one are the forward pass.
        self.seed = graph.nodes[self.start].outputs[0]
        self.backward, self.tail = self._split()
        self.anchored: set[int] = set()  # The tail's nodes that read a large value from a gradient.
        self.instants: dict[int, Instant] = {}  # When each value that depends on the seed exists.
        self._large: set[int] = set()  # The values among those that are dropped after use.
        self._dims: dict[int, int] = {}  # For values made within a scan: the trips' dimension.
        self._within: set[int] = set()  # The nodes that run within a scan.
        for at in sorted(self.backward | self.tail):
            (self._place_backward if at in self.backward else self._place_tail)(at)

    @classmethod
    def of(cls, graph: Graph, replaced: Mapping[int, int]) -> "Timetable | None":
        """The timetable, or None if no gradient is used or some work cannot move or repeat."""
        seeds = _marks(graph, _SEED)
        if not seeds or any(runs_once(node.eqn) for node in graph.nodes[seeds[0] :]):
            return None
        timetable = cls(graph, replaced)
        moved = set(range(timetable.start + 1, len(graph.nodes))) - timetable.backward
        avals = (graph.avals[value] for at in moved for value in graph.nodes[at].outputs)
        meshes = {aval.sharding.mesh for aval in avals if hasattr(aval, "sharding")}
        # What runs under `auto_axes` cannot be cut up outside it.
        return timetable if sum(not mesh.empty for mesh in meshes) <= 1 else None

    @functools.cached_property
    def passes(self) -> int:
        return 1 + max((self._instant_of(at).run for at in self.anchored), default=0)

    def kept_from(self, run: int) -> list[int]:
        """The small values that backward pass `run` computes for the later ones."""
        nodes = self.graph.nodes
        made = {value for at in self.anchored | self.backward for value in nodes[at].outputs}
        # A small result of a node that also has a large one is made in the last backward pass.
        beside = (nodes[at].outputs for at in self.anchored if self._large & {*nodes[at].outputs})
        read = set(self.graph.outputs).difference(*beside)
        read.update(value for at in self.tail for value in nodes[at].inputs)
        return sorted(v for v in (made & read) - self._large if self.instants[v].run == run)

    @functools.cached_property
    def reductions_of_inputs(self) -> list[int]:
        """The nodes that need no gradient and reduce large values to small ones, such as a weight's
        norm. They run before any update."""
        return [
            at
            for at, node in enumerate(self.graph.nodes)
            if at > self.start and at not in self.backward and at not in self.tail
            if any(map(self.is_large, node.inputs)) and not any(map(self.is_large, node.outputs))
        ]

    @functools.cached_property
    def not_before(self) -> dict[int, int]:
        """For each node that overwrites a weight, the last backward node that reads the old one."""
        graph, last_read = self.graph, dict[int, int]()
        for at in sorted(self.backward):
            if graph.nodes[at].name != "optimization_barrier":
                last_read |= dict.fromkeys(map(self.source_of, graph.nodes[at].inputs), at)
        waits = {new: last_read[old] for new, old in self.replaced.items() if old in last_read}
        found = {}
        for at in sorted(self.anchored, reverse=True):
            node = graph.nodes[at]
            if later := [waits[value] for value in self._large & {*node.outputs} if value in waits]:
                found[at] = max(later)
                waits |= {value: max(found[at], waits.get(value, 0)) for value in node.inputs}
        return found

    @functools.cached_property
    def held_share(self) -> float:
        """The largest share of the gradient that exists at once."""
        graph, used_until = self.graph, dict[int, tuple[int, bool]]()
        for at in sorted(self.anchored, reverse=True):
            node = graph.nodes[at]
            points = [used_until[value] for value in node.outputs if value in used_until]
            points.append((self.not_before.get(at, 0), False))
            for value in self._large.intersection(node.inputs):
                instant = self.instants[value] if at in self._within else self._instant_of(at)
                used_until[value] = max(instant.point, *points, used_until.get(value, points[0]))
        change = np.zeros(len(graph.nodes) + 1)
        for value, (last, after) in used_until.items():
            if (first := graph.makers[value]) in self.backward:
                parts = graph.nodes[first].flow.trips if (last, after) == (first, False) else 1
                change[[first, last + 1]] += np.array([1, -1]) * graph.sizes[value] / parts
        return float(change.cumsum().max()) / max(graph.total_size(self._gradients), 1)

    def is_large(self, value: int) -> bool:
        return getattr(self.graph.avals[value], "size", 0) >= self._least_large_size

    def source_of(self, value: int) -> int:
        """Follow `value` back through views and barriers, to the value that has the same bytes."""
        while (at := self.graph.makers.get(value)) is not None:
            node = self.graph.nodes[at]
            is_view = node.name == "reshape" and node.params["dimensions"] is None
            if not (is_view or node.name in ("optimization_barrier", "name", "copy", "squeeze")):
                break
            value = node.inputs[node.outputs.index(value)]
        return value

    @property
    def _gradients(self) -> list[int]:
        return [self.graph.nodes[at].outputs[0] for at in _marks(self.graph, _GRADIENT)]

    @functools.cached_property
    def _least_large_size(self) -> int:
        sizes = np.sort([self.graph.avals[value].size for value in self._gradients])
        large = sizes[sizes.cumsum() > _SMALL_SHARE * sizes.sum()]
        return max(int(large[0]), 2) if len(large) else 2

    def _split(self) -> tuple[set[int], set[int]]:
        """The backward nodes and the tail. Cheap last steps of a gradient count as the tail."""
        graph, after_seed = self.graph, range(self.start + 1, len(self.graph.nodes))
        tail = graph.with_descendants(_marks(graph, _GRADIENT), after_seed)
        backward = graph.with_descendants([self.start], after_seed) - tail - {self.start}
        for at in sorted(backward, reverse=True):
            node = graph.nodes[at]
            readers = {reader for value in node.outputs for reader in graph.readers.get(value, ())}
            # The compiler folds a transpose into the product before it, if no barrier parts them.
            makers = (graph.nodes[graph.makers[v]].name for v in node.inputs if v in graph.makers)
            is_folded = node.name == "transpose" and "dot_general" in makers
            if node.primitive.is_movable(Fusion.CHEAP) and readers <= tail and not is_folded:
                tail.add(at)
        return backward - tail, tail

    def _instant_of(self, at: int) -> Instant:
        return self.instants[self.graph.nodes[at].outputs[0]]

    def _place_backward(self, at: int) -> None:
        node = self.graph.nodes[at]
        stacked = stacked_results(node)
        self._dims |= dict.fromkeys(stacked, 0)
        self.instants |= {value: Instant(0, at, value not in stacked) for value in node.outputs}
        self._large.update(filter(self.is_large, node.outputs))

    def _place_tail(self, at: int) -> None:
        node = self.graph.nodes[at]
        known = [self.instants[value] for value in node.inputs if value in self.instants]
        anchors = [self.instants[value].point for value in node.inputs if value in self._large]

        def at_anchor(point: tuple[int, bool]) -> Instant:
            return Instant(max(each.run + (each.point > point) for each in known), *point)

        instant = at_anchor(max(anchors)) if anchors else max(known, default=Instant(0, self.start))
        mapping = None if instant.after else self._mapping(node, instant)
        if mapping is not None:
            self._within.add(at)
        elif not instant.after:  # The node needs the results of all trips at once.
            instant = at_anchor((instant.at, True)) if anchors else instant._replace(after=True)
        for position, value in enumerate(node.outputs):
            dim = mapping and mapping.outputs[position]
            self.instants[value] = instant._replace(after=not isinstance(dim, int))
            if isinstance(dim, int):
                self._dims[value] = dim
        if anchors:
            self.anchored.add(at)
            self._large.update(filter(self.is_large, node.outputs))

    def _mapping(self, node: Node, instant: Instant) -> AxisMapping | None:
        def dim(value: int) -> int | None:
            if (made := self.instants.get(value)) is None or made.point != instant.point:
                return None
            return self._dims[value] if value in self._large or made.run == instant.run else None

        trips = self.graph.nodes[instant.at].flow.trips
        return mapping_in_parts(self.graph, node, [dim(value) for value in node.inputs], trips)


def _marks(graph: Graph, name: str) -> list[int]:
    nodes = enumerate(graph.nodes)
    return [at for at, node in nodes if node.name == "name" and node.params["name"] == name]


def stacked_results(node: Node) -> tuple[int, ...]:
    """The results to which each trip adds a row, if `node` is a scan of several trips."""
    is_loop = isinstance(node.flow, Scan) and node.flow.trips > 1
    return node.outputs[len(node.flow.carries) :] if is_loop else ()
