"""Running passes that share nodes, with each cotangent whole where it is whole in plain JAX.

A softmax's logits get two terms that nearly cancel: one directly, and one through the total. If
each pass had its own backward loop, the terms would meet only in the weights' gradient, after
rounding. So the loops are cut another way. A value's *level* is the number of passes that must end
before it is known. Loop k runs the nodes of pass k and of all later ones together, and is
differentiated only in the inputs of level k.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax

from jaxckpt import _compat
from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.feedback import Pass
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.tangents import with_derivative_of
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.equations import equations
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._levers.early_gradient import jvp_in
from jaxckpt._levers.ordering import fenced, gradients_together
from jaxckpt._levers.slice_loop import SliceLoop
from jaxckpt._rewrites.editing import leaving


class JointLoop(NamedTuple):
    """One loop of the joint derivative."""

    nodes: list[int]
    outputs: list[int]
    varied: set[int]  # The whole values that the loop is differentiated in.
    fed_back: Sequence[int] = ()  # The totals that its nodes both make and read.


def share_derivatives(passes: Sequence[Pass]) -> bool:
    counts = collections.Counter(at for x in passes if x.is_differentiated for at in x.nodes)
    return any(count > 1 for count in counts.values())


def joint_loops(
    graph: Graph, mappings: Mapping[int, AxisMapping], passes: Sequence[Pass], span: range
) -> list[JointLoop]:
    """The loops of the joint derivative, one for each pass."""
    levels = {value: index for index, each in enumerate(passes, 1) for value in each.outputs}
    totals = {
        value
        for at, mapping in mappings.items()
        for value, state in zip(graph.nodes[at].outputs, mapping.outputs, strict=True)
        if value in levels and not isinstance(state, int)
    }
    for node in (graph.nodes[at] for at in span if at not in mappings):
        level = max((levels.get(value, 0) for value in node.inputs), default=0)
        levels |= dict.fromkeys(node.outputs, level)
    found = []
    for level in range(len(passes)):
        nodes = sorted({at for each in passes[level:] for at in each.nodes})
        outputs = [value for each in passes[level:] for value in each.outputs]
        read = {value for at in nodes for value in graph.nodes[at].inputs}
        made = {value for at in nodes for value in graph.nodes[at].outputs}
        varied = {value for value in read - (made - totals) if levels.get(value, 0) == level}
        found.append(JointLoop(nodes, outputs, varied, sorted(read & made & totals)))
    return found


def _with_totals_given(graph: Graph, totals: Sequence[int]) -> tuple[Graph, dict[int, int]]:
    """A graph whose nodes read new inputs in place of `totals`, so that one loop can both take a
    total and use it. Also return the total for which each new input stands."""
    if not totals:
        return graph, {}
    given = {total: len(graph.avals) + index for index, total in enumerate(totals)}
    nodes = [
        dataclasses.replace(node, inputs=tuple(given.get(v, v) for v in node.inputs))
        if given.keys() & node.inputs
        else node
        for node in graph.nodes
    ]
    known = {new: graph.cotangents[old] for old, new in given.items() if old in graph.cotangents}
    changed = dataclasses.replace(
        graph,
        avals=[*graph.avals, *(graph.avals[total] for total in totals)],
        inputs=(*graph.inputs, *given.values()),
        nodes=nodes,
        cotangents={**graph.cotangents, **known},
    )
    return changed, {new: old for old, new in given.items()}


@dataclasses.dataclass(frozen=True)
class JointPasses:
    graph: Graph
    passes: list[Pass]
    joints: list[JointLoop]
    whole: list[int]  # The nodes that run whole, before and between the passes.
    loop_of: Callable[[Graph, list[int], list[int]], SliceLoop | None]  # From nodes and outputs.
    ordered: bool  # This and `fenced` are as in `AlongAxis`.
    fenced: bool
    keeps_whole: bool  # As in `Passes`.

    def run(self, forward: Callable[[Values], None], values: Values) -> None:
        """Run `forward(values)`, which runs the passes in turn, under the joint derivative."""
        graph = self.graph
        nodes = sorted({*self.whole, *(at for each in self.passes for at in each.nodes)})
        read = dict.fromkeys(value for at in nodes for value in graph.nodes[at].inputs)
        # A literal stays a literal, since some operations must know its value when traced.
        inputs = [value for value in read if isinstance(values.get(value), jax.Array)]
        known = {value: x for value, x in values.items() if value not in inputs}
        totals = [value for each in self.passes for value in each.outputs]
        others = [value for value in leaving(graph, nodes) if graph.makers[value] in self.whole]
        if self.keeps_whole:
            others = [value for at in self.whole for value in graph.nodes[at].outputs]

        def in_turn(args: list[Any]) -> list[Any]:
            local = known | dict(zip(inputs, args, strict=True))
            forward(local)
            return [local[value] for value in (*totals, *others)]

        def with_tangents(fixed: Values, args: list[Any]) -> list[Any]:
            args = gradients_together(graph, inputs, args) if self.ordered else args
            local = known | dict(zip(inputs, args, strict=True))
            self._add_totals(local, fixed)
            self._add_whole(local, fixed)
            made = _recomputed(graph, others, local)
            return [*(local[value] for value in totals), *made]

        def jvp(primals: Sequence[Any], changes: Sequence[Any]) -> tuple[Any, Any]:
            (args,), (tangents,) = primals, changes
            # A second derivative must use the user's rules, as it does in plain JAX.
            made = jvp_in(in_turn, args, tangents)[0] if has_rules(graph, nodes) else results(args)
            fixed = known | dict(zip([*inputs, *totals, *others], [*args, *made], strict=True))
            return made, jvp_in(functools.partial(with_tangents, fixed), args, tangents)[1]

        results = jax.custom_jvp(in_turn)
        results.defjvp(jvp, symbolic_zeros=True)
        made = results([values[value] for value in inputs])
        values.update(zip([*totals, *others], made, strict=True))

    def _add_totals(self, varying: Values, fixed: Values) -> None:
        """Add each total to `varying`: its value from `fixed`, its tangent from loops so far."""
        terms = collections.defaultdict[int, list[Any]](list)
        for own, joint in zip(self.passes, self.joints, strict=True):
            self._add_whole(varying, fixed)
            for value, term in zip(joint.outputs, self._loop(joint, varying, fixed), strict=True):
                terms[value].append(term)
            for value in own.outputs:
                varying[value] = _with_tangents_of(fixed[value], terms[value])

    def _add_whole(self, varying: Values, fixed: Values) -> None:
        """Add to `varying` the whole values that no loop makes for itself, once their operands are
        known. With `keeps_whole`, that is all of them. Otherwise it is those whose derivative is
        not linear: each loop would give them a part of their cotangent, and a rule that clips, say,
        needs the sum."""
        graph, whole = self.graph, set(self.whole)
        for at in self.whole:
            node = graph.nodes[at]
            if self.keeps_whole:
                if varying.keys() >= set(node.inputs) and varying.keys().isdisjoint(node.outputs):
                    run_nodes(graph, [at], varying)
                    varying |= {v: with_derivative_of(fixed[v], varying[v]) for v in node.outputs}
            elif axes_of(graph).linearity(node).in_parts:
                continue
            elif (needed := graph.nodes_for(node.outputs, varying)) and whole.issuperset(needed):
                made = _recomputed(graph, list(node.outputs), varying)
                varying.update(zip(node.outputs, made, strict=True))

    def _loop(self, joint: JointLoop, varying: Values, fixed: Values) -> list[Any]:
        graph, stands_for = _with_totals_given(self.graph, joint.fed_back)
        loop = cast(SliceLoop, self.loop_of(graph, joint.nodes, joint.outputs))
        inputs = [stands_for.get(value, value) for value in loop.inputs]
        varied = [value for value in inputs if value in joint.varied]
        others = [value for value in inputs if value not in joint.varied]

        @jax.checkpoint
        def run() -> list[Any]:
            found = dict(zip(varied, _whole_values(self.graph, varied, varying), strict=True))
            found.update(zip(others, _whole_values(self.graph, others, fixed), strict=True))
            return loop.run([found[value] for value in inputs])

        return fenced(run, loop.types(loop.outputs)) if self.fenced else run()


def has_rules(graph: Graph, nodes: list[int]) -> bool:
    eqns = (eqn for at in nodes for eqn in equations(graph.nodes[at].eqn))
    return any(_compat.name_of(eqn) in CUSTOM_DERIVATIVES for eqn in eqns)


def _recomputed(graph: Graph, wanted: list[int], known: Values) -> list[Any]:
    return jax.checkpoint(lambda: _whole_values(graph, wanted, known))()


def _whole_values(graph: Graph, wanted: list[int], known: Values) -> list[Any]:
    local = dict(known)
    run_nodes(graph, graph.nodes_for(wanted, local), local)
    return [local[value] for value in wanted]


@jax.custom_jvp
def _with_tangents_of(total: Any, terms: list[Any]) -> Any:
    """Return `total`, with the summed tangents of `terms`. A second derivative sees `total`."""
    return total


@_with_tangents_of.defjvp
def _sum_of_tangents(args: Any, tangents: Any) -> tuple[Any, Any]:
    first, *others = tangents[1]
    return args[0], sum(others, first) if is_inexact(args[0]) else first
