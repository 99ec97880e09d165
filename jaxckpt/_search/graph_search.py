"""The frontier of memory against time for a graph, by the model alone.

Each lever offers moves between cuts, and the chain picks among them. The bodies of scans and other
control flow are searched in the same way first, so that their frontiers can become moves.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from jaxckpt._graph.control_flow import Checkpoint
from jaxckpt._graph.graph import Node
from jaxckpt._search.chain import Chain, Moves, MoveTable
from jaxckpt._search.lever import Lever, Option, Site, worth_offering
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.graph_model import RECOMPUTING, Context, Enclosure, GraphModel, Limits
from jaxckpt._search.model.span_memory import after_borrowing

# How many points a frontier keeps. More are slower to search, and gain little.
_POINTS, _POINTS_IN_BODY = 160, 48
_NODE_OPTIONS_BY_PEAK, _NODE_OPTIONS_BY_KEPT = 64, 16


class Search:
    """Finds the frontiers of graphs under these `levers`. Equal graphs are searched once."""

    def __init__(self, levers: Sequence[type[Lever]], limits: Limits) -> None:
        has_budget = limits.thresholds is None
        self.levers = [lever for lever in levers if has_budget or lever.follows_thresholds]
        self.limits = limits
        self._found: dict[object, list[Option]] = {}

    def options(self, profile: Profile, context: Context) -> list[Option]:
        """The frontier for `profile`, leanest first."""
        if not profile.costs:
            return [Option(Estimate(), ())]
        graph = profile.graph
        key = (graph.fingerprint, profile.active, frozenset(graph.cotangents), context)
        if key not in self._found:
            kept = profile.residual_bytes
            self._found[key] = [Option(Estimate(kept=kept, peak=kept), ())]  # If the search fails.
            if not graph.faults.bans(RECOMPUTING):
                with graph.faults.tolerated("searching", graph.nodes):
                    model = GraphModel(profile, context, self.limits)
                    self._found[key] = _GraphSearch(self, model).options()
        return self._found[key]


class _GraphSearch:
    def __init__(self, search: Search, model: GraphModel) -> None:
        self.search, self.model, self.graph = search, model, model.graph
        levers = (each for each in search.levers if not self.graph.faults.bans(each.activity))
        self.levers = [each for each in levers if model.has_backward or not each.only_recomputes]
        self.alike = collections.Counter(map(_bodies_key, self.graph.nodes))
        self.span_table = MoveTable(model.last_cut)
        for start in range(model.last_cut):
            first_node = self.graph.nodes[model.cuts[start]]
            for lever in self.levers:
                offer = functools.partial(lever.span_moves, model, start)
                self._add(self.span_table, lever, offer, [first_node])

    def options(self) -> list[Option]:
        model, context = self.model, self.model.context
        for lever in self.levers if context.plain_peak else ():
            with self._estimating(lever, self.graph.nodes):
                lever.prepare(model)
        for start in range(model.last_cut):
            self.span_table.add(self._plain_moves(start))
        table = self.table_within(context.enclosure)
        for lever in reversed(self.levers):
            offer = functools.partial(lever.enclosing_moves, model, table, self.table_within)
            self._add(table, lever, offer, self.graph.nodes)
        chain = Chain(
            table,
            model.last_cut,
            most_points=_POINTS_IN_BODY if context.is_body else _POINTS,
            most_flops=model.most_flops,
            most_host=model.limits.most_host / context.trips,
            copies=context.copies,
        )
        estimates = chain.estimates(0)
        peaks = after_borrowing(estimates.peak, context.spare_bytes)
        points = enumerate(estimates._replace(peak=peaks).unstack())
        found = [Option(estimate, chain.recipe(0, point)) for point, estimate in points]
        if not found:
            raise LookupError("No moves lead from the first cut to the last.")
        # On a GPU a recipe can beat the plain program in time too, but ladders need the plain one.
        if not (context.is_body or model.limits.thresholds) and all(x.recipe for x in found):
            plain = model.plain_spans.at(0, -1)
            peak = after_borrowing(plain.peak, context.spare_bytes)
            found.append(Option(plain._replace(peak=float(peak)), ()))
        return found

    def table_within(self, enclosure: Enclosure) -> MoveTable:
        """The table of span moves and node moves, for a graph that runs within `enclosure`."""
        table = self.span_table.copy()
        for start, at in enumerate(self.model.cuts[:-1].tolist()):
            node, cost = self.graph.nodes[at], self.model.profile.costs[at]
            if not cost.bodies or (self.model.limits.thresholds is not None and not cost.reads):
                continue
            site = self._site(at, enclosure)
            for lever in () if enclosure.leaves(node) else self.levers:
                if not self.graph.faults.bans(lever.activity, node):
                    offer = functools.partial(self._node_moves, lever, site, start)
                    self._add(table, lever, offer, [node])
        return table

    def _add(
        self,
        table: MoveTable,
        lever: type[Lever],
        offer: Callable[[], Iterable[Moves]],
        nodes: Sequence[Node],
    ) -> None:
        """Add the moves of `offer` to `table`, except where banned. An error ends the offer."""
        with self._estimating(lever, nodes):
            for moves in offer():
                table.add(allowed(self.model, lever.activity, moves))

    def _estimating(
        self, lever: type[Lever], nodes: Sequence[Node]
    ) -> AbstractContextManager[None]:
        return self.graph.faults.tolerated(f"estimating the cost of {lever.activity}", nodes)

    def _plain_moves(self, start: int) -> Moves:
        """The moves from `start` that leave their spans as they are."""
        model, ends = self.model, self.model.ends_from(start)
        if model.limits.thresholds is not None:
            # What the thresholds allow is recomputed, so only the rest stays plain. A whole body
            # may stay plain too, in case the loop around it is nested.
            is_barred_node = (ends == start + 1) & ~model.may_checkpoint(start, ends)
            is_whole_body = model.context.is_body & (start == 0) & (ends == model.last_cut)
            ends = ends[~model.has_repeatable(start, ends) | is_barred_node | is_whole_body]
        moves = Moves(start, ends, model.plain_spans.at(start, ends), [tuple] * len(ends))
        return _as_run(model, moves)

    def _site(self, at: int, enclosure: Enclosure) -> Site:
        node, outer = self.graph.nodes[at], self.model.context
        flow = node.flow
        copies = outer.copies * self.alike[_bodies_key(node)] * flow.trips
        context = Context(
            trips=outer.trips * flow.trips,
            # A checkpoint's body keeps its values only while that one runs again.
            copies=1 if isinstance(flow, Checkpoint) else copies,
            is_body=True,
            carries=tuple(node.bodies[0].inputs[position] for position in flow.carries),
            enclosure=enclosure.for_body(at, node),
        )
        return Site(
            at,
            node,
            self.model.profile.costs[at],
            self.model.hardware,
            held=[not self._is_used_up(value, at) for value in node.inputs],
            body_options=lambda body: self.search.options(body, context),
            may_nest=lambda body: (
                enclosure.allows_nests and all(self.search.limits.may_repeat(body, context.trips))
            ),
        )

    def _is_used_up(self, value: int, at: int) -> bool:
        """Whether `value` is freed once node `at`, its only reader, has copied it."""
        is_only_reader = value in self.graph.makers and self.graph.readers[value] == [at]
        return is_only_reader and self.model.hardware.frees_what_is_copied

    def _node_moves(self, lever: type[Lever], site: Site, start: int) -> list[Moves]:
        if not (options := lever.node_options(site)):
            return []
        estimates = Estimate.stack([option.estimate for option in options])
        best = worth_offering(estimates, _NODE_OPTIONS_BY_PEAK, _NODE_OPTIONS_BY_KEPT)
        estimates = estimates.at(best).plus(
            kept=self.model.spans.crossing[start, start + 1],
            peak=self.model.backward_bytes[site.at] - site.cost.scratch_bytes,
        )
        recipes = [functools.partial(tuple, options[at].recipe) for at in best]
        return [Moves.between(start, start + 1, estimates, recipes)]


def _as_run(model: GraphModel, moves: Moves) -> Moves:
    """Set what `moves` keep to zero if the graph has no backward pass."""
    kept = moves.estimates.kept * model.has_backward
    return moves._replace(estimates=moves.estimates._replace(kept=kept))


def allowed(model: GraphModel, activity: str, moves: Moves) -> Moves:
    """The `moves` that cover no node on which `activity` is banned, adjusted by `_as_run`."""
    faults, moves = model.graph.faults, _as_run(model, moves)
    if not faults.bans_somewhere(activity):
        return moves
    first = model.cuts[moves.start]
    nodes = enumerate(model.graph.nodes[first : model.cuts[np.max(moves.ends, initial=0)]], first)
    banned = next((at for at, node in nodes if faults.bans(activity, node)), None)
    return moves if banned is None else moves.where(model.cuts[moves.ends] <= banned)


def _bodies_key(node: Node) -> tuple[str, ...]:
    return tuple(body.fingerprint for body in node.bodies)
