"""Following parts through operations that hold programs: control flow and custom derivatives.

Devices may meet within a program, so a total in a scan becomes a collective in its body. Every
device takes the same branch of a `cond`, since its index is whole. Microbatches run in turn and
cannot meet within a program, so for them an operation with a tie inside stays whole.
"""

from collections.abc import Sequence
from typing import Any

from jaxckpt import _compat
from jaxckpt._axes.bodies import axes_of, shifted
from jaxckpt._axes.graph_axes import most_slices
from jaxckpt._axes.linearity import needs_whole_cotangent
from jaxckpt._axes.split import Split
from jaxckpt._common.dtypes import is_narrow
from jaxckpt._graph import custom
from jaxckpt._graph.axis_rules import AxisMapping, Dims, SliceState
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Checkpoint, Cond, Jit, Scan, ShardMap
from jaxckpt._graph.cotangents import varied_values
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.held import held_by
from jaxckpt._partition.layout import Chosen, Inner, Layout, PartProgram
from jaxckpt._partition.operations import TERM


class PartsOfBodies:
    """The mappings of nodes that hold programs, cached by equation, which equal layers share."""

    def __init__(self, split: Split, may_try: bool = True, chosen: Chosen | None = None) -> None:
        """With `may_try`, a trial may show that a foreign call's rows are independent."""
        self.split, self.may_try, self.chosen = split, may_try, chosen or {}
        self.refused: dict[Any, Node] = {}  # The node that keeps each refused equation whole.
        self.tried: list[Node] = []  # The kernels whose rows are apart only by a trial.
        self._found: dict[object, AxisMapping | None] = {}

    def mapping(
        self, graph: Graph, node: Node, dims: Dims, varied: Sequence[bool], in_rule: bool
    ) -> AxisMapping | None:
        if node.name == "optimization_barrier":
            return AxisMapping(dims, dims)
        if held_by(node) is not None:
            return self._held(graph, node, dims)
        # JAX's softmaxes never share an equation, but those with equal text have equal rules.
        same = str(node.params["call_jaxpr"]) if _compat.normalizer_in(node.eqn) else node.eqn
        if (key := (same, dims, tuple(varied), in_rule)) not in self._found:
            found = _NodeWithBodies(self, node, dims, varied, in_rule).mapping()
            if found and self.split.axis is None and (ties := found.inside.ties):
                self.refused[node.eqn] = self.refused.get(ties[0].node.eqn, ties[0].node)
                found = None
            self._found[key] = found
        return self._found[key]

    def _held(self, graph: Graph, node: Node, dims: Dims) -> AxisMapping | None:
        """The mapping of a `Held` node. Parts cannot meet within: their trip counts may differ."""
        if _sees_repeats(node, self.split):
            return None
        found = axes_of(graph).mapping_for(node, dims)
        if found is None or not self.split.divides(most_slices(node.eqn, found)):
            return None
        return None if TERM in found.outputs and not self.split.is_even else found


class _NodeWithBodies:
    def __init__(
        self, bodies: PartsOfBodies, node: Node, dims: Dims, varied: Sequence[bool], in_rule: bool
    ) -> None:
        self._bodies, self._node, self._in_rule = bodies, node, in_rule
        self._dims, self._varied = list(dims), list(varied)

    def mapping(self) -> AxisMapping | None:
        node, flow = self._node, self._node.flow
        if node.name in custom.CUSTOM_DERIVATIVES:
            return self._call(custom.primal(node)) if self._in_rule else self._custom()
        if (expanded := _compat.expansion_of(node.eqn)) is not None:
            return self._call(build_graph(expanded))
        if node.name == "custom_vmap_call":  # Only `vmap` uses its rule.
            return self._call(build_graph(node.params["call"]))
        if not (node.bodies and flow.trips):
            return None
        if isinstance(flow, Scan):
            is_over_parts = 0 in self._dims[flow.carries.stop :]
            return self._trips_apart() if is_over_parts else self._scan()
        if isinstance(flow, Cond):
            return self._branches()
        return self._call(node.bodies[0]) if isinstance(flow, Checkpoint | Jit | ShardMap) else None

    def _layout(
        self,
        graph: Graph,
        states: Sequence[SliceState],
        varied: Sequence[bool],
        in_rule: bool = False,
    ) -> Layout:
        seeds = dict(zip(graph.inputs, states, strict=True))
        inputs = (value for value, on in zip(graph.inputs, varied, strict=False) if on)
        return Layout(graph, self._bodies, seeds, inputs, self._in_rule or in_rule)

    def _call(self, graph: Graph) -> AxisMapping:
        layout = self._layout(graph, self._dims, self._varied)
        program = PartProgram.of(layout, _natural_results(layout))
        return AxisMapping(program.inputs, program.results, Inner((program,)))

    def _branches(self) -> AxisMapping:
        dims = self._dims[1:]
        layouts = [self._layout(body, dims, self._varied[1:]) for body in self._node.bodies]
        results = tuple(map(_common, zip(*map(_natural_results, layouts), strict=True)))
        programs = tuple(PartProgram.of(each, results, dict(enumerate(dims))) for each in layouts)
        return AxisMapping((None, *dims), results, Inner(programs))

    def _scan(self) -> AxisMapping:
        (body,), carries = self._node.bodies, self._node.flow.carries
        states = [*self._dims[: carries.stop], *shifted(self._dims[carries.stop :], -1)]
        varied = list(self._varied)
        while True:  # A carry that a trip returns in parts, or varied, enters the next trip so.
            layout, before = self._layout(body, states, varied), (list(states), list(varied))
            results = _natural_results(layout)
            for at, value, state in zip(carries, body.outputs, results, strict=False):
                states[at] = _common([states[at], state])
                varied[at] |= value in layout.varied
            if (states, varied) == before:
                break
        carried = {at: states[at] for at in carries}
        while True:  # A running total stays in terms, unless a trip also reads it.
            program = PartProgram.of(layout, [*carried.values(), *results[len(carries) :]], carried)
            reads = {at: program.demand.reads[body.inputs[at]] - {TERM} for at in carries}
            if not (read := [at for at in carries if carried[at] is TERM and reads[at]]):
                break
            carried |= dict.fromkeys(read)
        inputs = *program.inputs[: carries.stop], *shifted(program.inputs[carries.stop :], 1)
        outputs = [*carried.values(), *shifted(results[len(carries) :], 1)]
        return AxisMapping(inputs, tuple(outputs), Inner((program,), self._node.flow.trips))

    def _trips_apart(self) -> AxisMapping | None:
        """Map a scan along the split axis, such as `lax.map`. Trips may share only running sums."""
        node, split = self._node, self._bodies.split
        (body,), carries = node.bodies, node.flow.carries
        sums = zip((body.inputs[at] for at in carries), body.outputs, strict=False)
        if runs_once(node.eqn) or _sees_repeats(node, split) or not split.divides(node.flow.trips):
            return None
        if carries and not (split.is_even and all(_is_added_to(body, *pair) for pair in sums)):
            return None
        terms: list[SliceState] = [TERM] * len(carries)
        inputs = *[None] * carries.start, *terms, *[0] * (len(node.inputs) - carries.stop)
        outputs = *terms, *[0] * (len(node.outputs) - len(carries))
        return AxisMapping(inputs, outputs, Inner(()))

    def _custom(self) -> AxisMapping | None:
        node = self._node
        if not (rules := custom.rules(node)):
            return None
        layout = self._layout(custom.primal(node), self._dims, (), in_rule=True)
        results = _natural_results(layout)
        read = PartProgram.of(layout, results).inputs
        inputs = tuple(None if state is TERM else state for state in read)
        primal = self._rule(custom.primal(node), inputs, results)
        operands, outputs = custom.differentiable(node)
        if node.name == "custom_jvp_call":
            states = [*inputs, *(inputs[at] for at in operands)]
            programs = [self._rule(rules[0], states, [*results, *(results[at] for at in outputs)])]
            if _distorts_whole_tangents(programs[0], len(inputs)):
                return None
        else:
            made = self._layout(rules[0], inputs, (), in_rule=True)
            residuals = [made.dims.get(value) for value in rules[0].outputs[len(results) :]]
            states = [*residuals, *(_of_cotangent(results[at]) for at in outputs)]
            programs = [
                self._rule(rules[0], inputs, [*results, *residuals]),
                self._rule(rules[1], states, [_of_cotangent(inputs[at]) for at in operands]),
            ]
        return AxisMapping(inputs, tuple(results), Inner((primal, *programs)))

    def _rule(
        self, graph: Graph, inputs: Sequence[SliceState], results: Sequence[SliceState]
    ) -> PartProgram:
        layout = self._layout(graph, inputs, (), in_rule=True)
        return PartProgram.of(layout, results, dict(enumerate(inputs)))


def _sees_repeats(node: Node, split: Split) -> bool:
    """Whether a rule within `node` would see a repeated row. Such a row has a cotangent of 0, which
    a rule that is not linear may turn into anything."""
    return not split.is_even and needs_whole_cotangent(node)


def _distorts_whole_tangents(rule: PartProgram, operands: int) -> bool:
    """Whether a `custom_jvp`'s rule runs a node whole on a tangent, though its transpose cannot
    take the term of a cotangent that it would then get."""
    graph = rule.demand.layout.graph
    tangents = varied_values(graph, graph.inputs[operands:])
    nodes = (node for node, _ in rule.demand.repeated)
    outer = set(graph.nodes)
    return any(
        needs_whole_cotangent(node) and not (node in outer and tangents.isdisjoint(node.inputs))
        for node in nodes
    )


def _natural_results(layout: Layout) -> list[SliceState]:
    """The results' cheapest states. A 16-bit sum is whole, since its terms are wider than its type,
    and so is one that data has scaled."""
    outputs, avals = layout.graph.outputs, layout.graph.avals
    narrow = {v for v in outputs if layout.natural(v) is TERM and is_narrow(avals[v])}
    return [None if value in narrow | layout.scaled else layout.natural(value) for value in outputs]


def _common(states: Sequence[SliceState]) -> SliceState:
    dims = (state for state in states if isinstance(state, int))
    return next(dims, TERM if TERM in states else None)


def _of_cotangent(state: SliceState) -> SliceState:
    """The state of a value's cotangent: a term for a whole value, and whole for a term."""
    return state if isinstance(state, int) else None if state is TERM else TERM


def _is_added_to(body: Graph, carry: int, result: int) -> bool:
    readers = [body.nodes[at] for at in body.readers.get(carry, ())]
    uses = [(x.name, x.inputs.count(carry), x.outputs) for x in readers]
    is_added = uses == [("add", 1, (result,))]
    is_hidden = result not in body.readers and body.outputs.count(result) == 1
    is_exact = not is_narrow(body.avals[result])
    return is_added and is_hidden and is_exact and carry not in body.outputs
