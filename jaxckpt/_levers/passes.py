"""The lever of passes: loops over the slices of one axis, of which each needs the totals of those
before. `_axes/feedback.py` finds them, and `pass_moves.py` says which the search is offered."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import jax

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.feedback import Early, Pass, mappings_within, passes_of
from jaxckpt._axes.graph_axes import common_length
from jaxckpt._axes.paths import AxisId
from jaxckpt._axes.regions import checked_region
from jaxckpt._axes.sliced_graph import slice_context
from jaxckpt._axes.window import Window
from jaxckpt._graph.axis_rules import AxisMapping, Partial
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._levers.along_axis import AlongAxis
from jaxckpt._levers.early_gradient import with_known_results
from jaxckpt._levers.joint_derivative import joint_loops, share_derivatives
from jaxckpt._levers.joint_passes import JointPasses, has_rules
from jaxckpt._levers.pass_moves import pass_moves
from jaxckpt._levers.segment import Segment
from jaxckpt._levers.slice_loop import SliceLoop
from jaxckpt._rewrites.editing import leaving
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.lever import Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.graph_model import Enclosure, GraphModel


@dataclasses.dataclass(frozen=True)
class Passes(AlongAxis):
    activity = "slicing in several passes"
    stored_as = "Passes"

    @classmethod
    def _moves(cls, model: GraphModel) -> list[Moves]:
        return list(pass_moves(cls, model))

    @classmethod
    def prepare(cls, model: GraphModel) -> None:
        model.cached(cls._moves)

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        return model.cached(cls._moves)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """As with one pass, the axis is checked anew, and the fallback is a checkpoint."""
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
            flags = self.ordered, self.fenced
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
        parts: Values = {}  # What one loop has taken for the outputs of two passes.
        for index, loop in enumerate(loops):
            if index + 1 < len(passes) and passes[index + 1].taken_early:
                parts = _early_parts(loop_of, values, *passes[index : index + 2])
            before = loop.graph.nodes_for(loop.inputs, values)
            run = functools.partial(_outputs, loop, passes[index], parts)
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
        window, run = self._first_slice(graph, length), functools.partial(_run_nodes, nodes)
        return SliceLoop(graph, self.span, region, window, run, outputs)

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
    """One loop with no derivative, for the outputs of both passes. Their own loops are then
    needed only for derivatives, and their forward halves are dead code."""
    nodes, running = cast(Early, second.taken_early)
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


def _outputs(loop: SliceLoop, own: Pass, parts: Values, values: Values) -> list[Any]:
    args = [values[value] for value in loop.inputs]
    if not parts.keys() >= set(loop.outputs):
        return loop.run(args)
    running, fixed = own.taken_early.running if own.taken_early else {}, jax.lax.stop_gradient
    known = [
        running[v].value(parts[v], fixed(values[running[v].shift])) if v in running else parts[v]
        for v in loop.outputs
    ]
    return with_known_results(loop.run, args, known, has_rules=has_rules(loop.graph, own.nodes))


def _run_nodes(nodes: list[int], graph: Graph, values: Values) -> None:
    run_nodes(graph, nodes, values)
