"""The lever of passes: loops over the slices of one axis, of which each needs the totals of those
before. `_axes/feedback.py` finds them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.feedback import EarlyLoop, Pass, mappings_within, passes_of, path_in_passes
from jaxckpt._axes.graph_axes import common_length
from jaxckpt._axes.paths import AxisId, axis_ids, path_of
from jaxckpt._axes.regions import checked_region
from jaxckpt._axes.sliced_graph import slice_context
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._levers.along_axis import AlongAxis
from jaxckpt._levers.early_gradient import with_known_results
from jaxckpt._levers.joint_passes import JointPasses, has_rules, joint_loops, share_derivatives
from jaxckpt._levers.pass_costs import PassCosts
from jaxckpt._levers.segment import Segment
from jaxckpt._levers.slice_costs import LEAD, TRAIL, AxisCosts, useful_axes
from jaxckpt._levers.slice_loop import SliceLoop
from jaxckpt._levers.slice_moves import MOST_LEFT, is_quick, slice_sizes
from jaxckpt._rewrites.editing import leaving
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.graph_model import Enclosure, GraphModel

# Passes pay only if the values that wait for a total have this share of the largest one's bytes.
_LEAST_SHARE = 1 / 8
# Passes gain little if a single loop has this many slices, and what crosses each of its ends is at
# most this share of the value.
_ENOUGH_SLICES, _NARROW = 32, 1 / 4
_MOST_STARTS, _MOST_ENDS = 2, 3


@dataclasses.dataclass(frozen=True)
class Passes(AlongAxis):
    # Whether the whole nodes between the passes run once, and keep what their derivatives read.
    keeps_whole: bool = False

    activity = "slicing in several passes"
    stored_as = "Passes"

    @classmethod
    def prepare(cls, model: GraphModel) -> None:
        model.cached(_pass_moves)

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        return model.cached(_pass_moves)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """Run the passes, or a checkpoint if the axis fails its check, as `Slices.run` does."""
        mappings = {} if slice_context(graph).loops else self._mappings(graph)
        passes = passes_of(axes_of(graph), mappings, self.span)
        loop_in = functools.partial(self._loop, mappings)
        loop_of = functools.partial(loop_in, graph)
        loops = [loop_of(each.nodes, each.outputs) for each in passes]
        if not (loops and all(loops)):
            return Segment(self.start, self.stop).run(graph, values, needs_barrier)
        made = cast(list[SliceLoop], loops)
        forward = functools.partial(self._in_turn, made, passes, loop_of)
        whole = graph.nodes_for(
            (value for loop in made for value in loop.inputs),
            {*values, *(value for loop in made for value in loop.outputs)},
        )
        if share_derivatives(passes):
            joints = joint_loops(graph, mappings, passes, self.span)
            flags = self.ordered, self.fenced, self.keeps_whole
            JointPasses(graph, passes, joints, whole, loop_in, *flags).run(forward, values)
        else:
            forward(values)
        rest = [at for at in self.span if at not in mappings and at not in whole]
        return run_nodes(graph, rest, values)

    def _in_turn(
        self,
        loops: list[SliceLoop],
        passes: list[Pass],
        loop_of: Callable[[list[int], list[int]], SliceLoop | None],
        values: Values,
    ) -> None:
        """Run each pass with a backward loop of its own."""
        parts: Values = {}  # The outputs of two passes, as one early loop has taken them.
        for index, loop in enumerate(loops):
            if index + 1 < len(passes) and passes[index + 1].taken_early:
                parts = _early_parts(loop_of, values, *passes[index : index + 2])
            before = loop.graph.nodes_for(loop.inputs, values)
            if self.keeps_whole:
                run_nodes(loop.graph, before, values)
                before = []
            run = functools.partial(_run_pass, loop, passes[index], parts)
            self._run_in_checkpoint(loop, values, before, leaving(loop.graph, before), run)

    def _mappings(self, graph: Graph) -> Mapping[int, AxisMapping]:
        return mappings_within(axes_of(graph), AxisId(*self.axis), self.span)

    def _loop(
        self,
        mappings: Mapping[int, AxisMapping],
        graph: Graph,
        nodes: list[int],
        outputs: list[int],
    ) -> SliceLoop | None:
        length = common_length(graph, mappings)
        if not length or not (region := checked_region(axes_of(graph), mappings, nodes)):
            return None
        others = [at for at in self.span if at not in region.mappings]
        region = dataclasses.replace(region, before=others)
        window = self._first_slice(graph, length)
        return SliceLoop(
            graph, self.span, region, window, lambda g, values: run_nodes(g, nodes, values), outputs
        )

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterator[Remark]:
        passes = passes_of(axes_of(profile.graph), self._mappings(profile.graph), self.span)
        for heading, text in super().remarks(profile, place):
            yield heading, f"{text}, in {len(passes)} passes"


def _early_parts(
    loop_of: Callable[[list[int], list[int]], SliceLoop | None],
    values: Values,
    first: Pass,
    second: Pass,
) -> Values:
    """Take the outputs of both passes in one loop with no derivative. The passes' own loops are
    then needed only for derivatives, and their forward halves are dead code."""
    nodes, running = cast(EarlyLoop, second.taken_early)
    plain = [value for value in (*first.outputs, *second.outputs) if value not in running]
    loop = loop_of(nodes, [*plain, *(each.terms for each in running.values())])
    if loop is None:
        return {}
    graph, known = loop.graph, dict(values)
    run_nodes(graph, graph.nodes_for(loop.inputs, known), known)

    def one_slice(window: Window, pieces: list[Any]) -> list[Any]:
        made = loop.one_slice(window, pieces)
        pairs = zip(running.values(), made[len(plain) :], strict=True)
        return [*made[: len(plain)], *(each.part(terms) for each, terms in pairs)]

    args = [jax.lax.stop_gradient(known[value]) for value in loop.inputs]
    states = [*loop.output_states[: len(plain)], *[Partial.SHIFTED_SUM] * len(running)]
    merged = loop.over_slices(one_slice, args, states, loop.types([*plain, *running]))
    finished = loop.finished(merged[: len(plain)])
    return dict(zip([*plain, *running], [*finished, *merged[len(plain) :]], strict=True))


def _run_pass(loop: SliceLoop, own: Pass, parts: Values, values: Values) -> list[Any]:
    args = [values[value] for value in loop.inputs]
    if not parts.keys() >= set(loop.outputs):
        return loop.run(args)
    running, fixed = own.taken_early.running if own.taken_early else {}, jax.lax.stop_gradient
    known = [
        running[v].value(parts[v], fixed(values[running[v].shift])) if v in running else parts[v]
        for v in loop.outputs
    ]
    return with_known_results(loop.run, args, known, has_rules=has_rules(loop.graph, own.nodes))


def _pass_moves(model: GraphModel) -> list[Moves]:
    """The moves in several passes. These repeat work, so they are offered only for a large value
    that no single loop can keep sliced."""
    if model.context.enclosure != Enclosure():
        return []
    graph, axes, found = model.graph, axes_of(model.graph), list[Moves]()
    largest, seen = max(graph.result_sizes, default=0), set[object]()
    for axis in axis_ids(axes):
        single = path_of(axes, axis)
        made = (value for at in single.mappings for value in graph.nodes[at].outputs)
        waiting = [value for value in made if graph.last_use.get(value, -1) >= single.stop]
        value = max(waiting, key=graph.sizes.__getitem__, default=None)
        if value is None or graph.total_size(waiting) < _LEAST_SHARE * largest:
            continue
        if any(_keeps_sliced(other, value) for other in model.cached(useful_axes)):
            continue
        mappings, stop = path_in_passes(axes, axis)
        if stop <= single.stop:
            continue
        starts = _narrowest(model, min(mappings), graph.makers[value], _MOST_STARTS, LEAD)
        last = min(stop, max(mappings) + TRAIL)
        ends = _narrowest(model, single.stop + 1, last, _MOST_ENDS)
        for start in starts:
            for end in (end for end in ends if model.may_checkpoint(start, end)):
                # Many axes that begin apart are one axis further on.
                span = model.nodes(start, end)
                key = span, *((at, m.inputs, m.outputs) for at, m in mappings.items() if at in span)
                found += () if key in seen else _moves_on_span(model, axis, start, end)
                seen.add(key)
    return found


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
    """The `most` narrowest cuts from `lead` cuts before node `first` up to node `last`. The last
    cut that is narrower than its neighbours is always added."""
    low, high = model.cuts.searchsorted(first), model.cuts.searchsorted(last, "right")
    cuts = np.arange(max(int(low) - lead, 0), high)
    padded = np.pad(model.widths[cuts], 1, constant_values=np.inf)
    dips = cuts[(padded[1:-1] < padded[:-2]) & (padded[1:-1] <= padded[2:])]
    return sorted(
        {*dips[np.argsort(model.widths[dips], kind="stable")[:most]].tolist(), *dips[-1:].tolist()}
    )


def _has_large_whole_values(graph: Graph, span: range, sliced: Container[int]) -> bool:
    sizes = graph.result_sizes
    return 2 * max((sizes[at] for at in span if at not in sliced), default=0) > max(sizes)


def _moves_on_span(model: GraphModel, axis: AxisId, start: int, end: int) -> Iterator[Moves]:
    graph, span = model.graph, model.nodes(start, end)
    mappings = mappings_within(axes_of(graph), axis, span)
    if len(passes := passes_of(axes_of(graph), mappings, span)) < 2:
        return
    length = common_length(graph, mappings)
    blocks, is_thrifty = math.gcd(length, model.devices), model.limits.is_thrifty

    def recipe(size: int, keeps_whole: bool) -> Recipe:
        flags = model.ordered, model.hardware.allocates_loops_early, keeps_whole
        return (Passes(span.start, span.stop, (*axis,), length, size, blocks, *flags),)

    for keeps_whole in (False, True):
        costs = PassCosts(model, start, end, mappings, passes, keeps_whole)
        estimates, recipes = list[Estimate](), []
        for size in (blocks * size for size in slice_sizes(length // blocks, is_thrifty)):
            estimate, own = costs.estimate(size, length)
            if is_thrifty and not is_quick(own / len(passes), model.forward_pass(start, end)):
                break
            if not estimates or estimate.peak < MOST_LEFT * estimates[-1].peak:
                estimates.append(estimate)
                recipes.append(functools.partial(recipe, size, keeps_whole))
        if estimates:
            yield Moves.between(start, end, Estimate.stack(estimates), recipes)
        # `keeps_whole` gains little unless matmuls would repeat, and its estimate is poor if the
        # whole values are large.
        if not costs.repeats_whole_matmuls or _has_large_whole_values(graph, span, mappings):
            break
