"""The cost model: each operation's time, and what its derivative keeps alive."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._graph.control_flow import Checkpoint, Cond, Scan
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.derivative import Derivative, trace_derivative
from jaxckpt._graph.equations import equations, flops, has_visible_effect, runs_once
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._graph.primitives import Fusion, Reads, Trait, primitive_named
from jaxckpt._search.model.gpu_kernels import Times, kernel_times
from jaxckpt._search.model.roofline import seconds
from jaxckpt._targets.hardware import LAUNCHES_PER_WAIT, Hardware
from jaxckpt._targets.target import Target

GRADIENT_IN_FORWARDS = 3  # The forward pass runs once, and the backward pass takes twice that.
_WRAPPERS = {"jit", *CUSTOM_DERIVATIVES}  # These cost only what is within them.
_STACKING_SWEEPS = 5  # A stack is filled with zeros, and each row is copied in and out again.
_MOST_RESIDUALS = 4  # The most residuals that a kernel may have, in multiples of its result.


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one node and its derivative cost, in time and memory."""

    fusion: Fusion
    seconds: float  # The time to run the node once.
    flops: int
    reads: tuple[int, ...] = ()  # The operands that its derivative reads.
    # The derivative reads what only the node itself can make. So in a checkpoint the node runs
    # again, even if its result is saved.
    reruns: bool = False
    # A kernel, such as fused attention, need not rerun: its residuals can be saved with its result.
    is_kernel: bool = False
    residual_bytes: int = 0  # What its derivative keeps, besides operands and results.
    factor_bytes: int = 0  # Further residuals, which the compiler fuses away except in a loop.
    scratch_bytes: int = 0  # What its derivative needs while it runs.
    is_in_place: bool = False  # Its derivative is one kernel, which writes over the cotangent.
    runs_once: bool = False
    has_visible_effect: bool = False  # The node or its derivative has an effect, besides checks.
    closes_over_tracers: bool = False  # A custom derivative's rule closes over a tracer.
    bodies: tuple["Profile", ...] = ()
    backward_seconds: float = 0  # The time of its derivative in the plain program.


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """A graph, with its costs when it is differentiated in some of its inputs."""

    graph: Graph
    costs: list[Cost]
    active: frozenset[int]  # The values that a gradient flows through.

    @functools.cached_property
    def closure(self) -> Node | None:
        """A custom derivative whose rule closes over a traced value, if any. If that value is the
        graph's own, the rule is tied to the original trace, and the graph cannot run again."""
        for node, cost in zip(self.graph.nodes, self.costs, strict=True):
            found = [node] if cost.closes_over_tracers else [body.closure for body in cost.bodies]
            if any(found):
                return next(filter(None, found))
        return None

    @functools.cached_property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs)

    @functools.cached_property
    def flops(self) -> int:
        return sum(cost.flops for cost in self.costs)

    @functools.cached_property
    def gradient_seconds(self) -> float:
        """The time of the plain program's forward pass and backward pass together."""
        return sum(cost.seconds + cost.backward_seconds for cost in self.costs)

    @functools.cached_property
    def residuals(self) -> frozenset[int]:
        """The graph's own values that JAX keeps for the backward pass if nothing is recomputed."""
        kept: set[int] = set()
        for node, cost in zip(self.graph.nodes, self.costs, strict=True):
            kept.update(cost.reads, node.outputs if cost.reruns else ())
        return frozenset(kept.difference(self.graph.inputs, self.graph.constants))

    @functools.cached_property
    def residual_bytes(self) -> int:
        inner = sum(cost.residual_bytes + cost.factor_bytes for cost in self.costs)
        return inner + self.graph.total_size(self.residuals)


class Profiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._derivatives: dict[object, Derivative | None] = {}

    def profile(self, graph: Graph, varied: set[int], differentiated: set[int]) -> Profile:
        """Profile `graph` for a gradient of its `differentiated` outputs in `varied` values."""
        graph = dataclasses.replace(graph, tile=self.target.hardware.tile)
        active = _active_values(graph, varied, differentiated)
        costs = [self._cost(graph, node, active) for node in graph.nodes]
        times = zip(costs, self._times(graph, costs, active), strict=True)
        timed = [dataclasses.replace(x, seconds=a, backward_seconds=b) for x, (a, b) in times]
        return Profile(graph, timed, active)

    def _times(self, graph: Graph, costs: list[Cost], active: frozenset[int]) -> list[Times]:
        pairs, hardware = list(zip(graph.nodes, costs, strict=True)), self.target.hardware
        if hardware.runs_kernels:
            with graph.faults.tolerated("estimating costs", graph.nodes):
                own = kernel_times(graph, list(map(_fusion_of, graph.nodes)), active, hardware)
                return [
                    _times_of_call(node, cost, hardware) if cost.bodies else times
                    for (node, cost), times in zip(pairs, own, strict=True)
                ]
        runs = ((GRADIENT_IN_FORWARDS - 1) * bool(active & {*node.outputs}) for node in graph.nodes)
        return [Times(x.seconds, n * x.seconds) for x, n in zip(costs, runs, strict=True)]

    def _cost(self, graph: Graph, node: Node, active: frozenset[int]) -> Cost:
        with graph.faults.tolerated("estimating costs", [node]):
            return self._known_cost(graph, node, active)
        # After a fault, the node is left as it is.
        return Cost(
            Fusion.HEAVY,
            seconds=0,
            flops=0,
            reads=node.inputs,
            runs_once=True,
            has_visible_effect=True,
        )

    def _known_cost(self, graph: Graph, node: Node, active: frozenset[int]) -> Cost:
        differentiated = not active.isdisjoint(node.outputs)
        varied = [differentiated and value in active for value in node.inputs]
        if node.bodies:
            return self._call_cost(graph, node, varied)
        if Trait.PURE not in node.primitive.traits and _compat.inner_jaxprs(node.eqn):
            return self._opaque_cost(graph, node, varied)
        rule = node.primitive.cost
        return Cost(
            rule.fusion,
            seconds(node.eqn, self.target.hardware),
            flops(node.eqn),
            reads=_reads(graph, node, rule.reads, varied) if differentiated else (),
            factor_bytes=differentiated * rule.factors * graph.total_size(node.outputs),
            reruns=differentiated and rule.reads in (Reads.RESULT, Reads.BOTH),
            scratch_bytes=rule.inside(node.eqn).scratch_bytes,
            runs_once=(once := runs_once(node.eqn)),
            has_visible_effect=once and has_visible_effect(node.eqn),
        )

    def _opaque_cost(self, graph: Graph, node: Node, varied: list[bool]) -> Cost:
        """The cost of a node whose inner jaxprs no plan changes, such as a custom derivative."""
        cost = Cost(
            _fusion_of(node),
            seconds(node.eqn, self.target.hardware),
            flops(node.eqn),
            runs_once=runs_once(node.eqn),
            has_visible_effect=has_visible_effect(node.eqn),
        )
        # A rule runs whenever an operand varies, even if no gradient comes back through it.
        operands = varied if any(varied) else [is_inexact(graph.avals[v]) for v in node.inputs]
        derivative = self._derivative(graph, node, operands) if any(operands) else None
        if derivative is not None:
            cost = dataclasses.replace(
                cost,
                runs_once=cost.runs_once or derivative.runs_once,
                has_visible_effect=cost.has_visible_effect or derivative.has_visible_effect,
                closes_over_tracers=derivative.closes_over_tracers and any(varied),
            )
        if not any(varied):
            return cost
        if derivative is None or (cost.fusion <= Fusion.COSTLY and not derivative.forward_flops):
            return dataclasses.replace(cost, reads=node.inputs)
        is_kernel = (
            node.name == "custom_vjp_call"
            and _compat.can_save_residuals()
            and len(node.outputs) == 1
            and not (node.params["symbolic_zeros"] or cost.runs_once)
            and derivative.residual_bytes <= _MOST_RESIDUALS * graph.total_size(node.outputs)
        )
        is_fused = cost.fusion <= Fusion.REDUCE and self.target.hardware.fuses_softmaxes
        largest = max(nbytes(var.aval) for eqn in equations(node.eqn) for var in eqn.outvars)
        return dataclasses.replace(
            cost,
            fusion=Fusion.HEAVY,
            is_kernel=is_kernel and derivative.reads_more,
            flops=max(cost.flops, derivative.forward_flops),
            reads=tuple(node.inputs[at] for at in derivative.reads),
            reruns=derivative.reads_more,
            residual_bytes=derivative.residual_bytes,
            scratch_bytes=0 if is_fused else largest,
            is_in_place=is_fused,
        )

    def _call_cost(self, graph: Graph, node: Node, varied: list[bool]) -> Cost:
        # A carry is taken to vary if anything does, since a later trip may make it so.
        flow = node.flow
        operands = [on or (at in flow.carries and any(varied)) for at, on in enumerate(varied)]
        operands = operands[flow.own_operands :]
        bodies = tuple(
            self.profile(
                body,
                {value for value, on in zip(body.inputs, operands, strict=True) if on},
                set(body.outputs),
            )
            for body in node.bodies
        )
        residual = flow.trips * sum(body.residual_bytes for body in bodies)
        scratch = max((cost.scratch_bytes for body in bodies for cost in body.costs), default=0)
        if not any(varied):  # The bodies keep nothing, but need room while they run.
            scratch += int(max(body.graph.live_bytes().max() for body in bodies))
        if isinstance(flow, Checkpoint):  # Its body's residuals live only while the body reruns.
            saves = node.params["policy"] is not None and any(varied)
            derivative = self._derivative(graph, node, varied) if saves else None
            residual, scratch = derivative.residual_bytes if derivative else 0, residual + scratch
        return Cost(
            Fusion.HEAVY,
            flow.trips * max(body.seconds for body in bodies),
            flow.trips * max(body.flops for body in bodies),
            reads=node.inputs if any(varied) else (),
            reruns=residual > 0,
            residual_bytes=residual,
            scratch_bytes=scratch,
            runs_once=runs_once(node.eqn)
            or any(cost.runs_once for body in bodies for cost in body.costs),
            has_visible_effect=has_visible_effect(node.eqn)
            or any(x.has_visible_effect for body in bodies for x in body.costs),
            bodies=bodies,
        )

    def _derivative(self, graph: Graph, node: Node, varied: Sequence[bool]) -> Derivative | None:
        """Call `trace_derivative`, only once for all calls of one function at the same types."""
        origins = tuple(
            getattr(getattr(param, "debug_info", None), "func_src_info", None)
            for param in node.params.values()
        )
        types = tuple(graph.avals[value] for value in (*node.inputs, *node.outputs))
        inner = tuple(map(_compat.name_of, equations(node.eqn)))
        key = (origins, inner, types, tuple(varied), id(node.params.get("policy")))
        if key not in self._derivatives:
            self._derivatives[key] = trace_derivative(graph, node, varied)
        return self._derivatives[key]


def _fusion_of(node: Node) -> Fusion:
    """The node's class of fusion. A wrapper takes the costliest class of the nodes within it."""
    if node.name not in _WRAPPERS or node.bodies:
        return node.primitive.cost.fusion
    names = set(map(_compat.name_of, equations(node.eqn))) - _WRAPPERS
    return max([Fusion.CHEAP, *(primitive_named(name).cost.fusion for name in names)])


def _times_of_call(node: Node, cost: Cost, hardware: Hardware) -> Times:
    """The forward and backward times on a GPU of a node with bodies."""
    flow, body = node.flow, max(cost.bodies, key=lambda each: each.gradient_seconds)
    forward, backward = body.seconds, body.gradient_seconds - body.seconds
    launch, size = hardware.launch_seconds(node.name), body.graph.total_size
    if isinstance(flow, Scan):
        consts, carry, xs = flow.split(body.graph.inputs)
        # Each trip copies its rows and its results, and adds to the constants' gradients.
        moved = 2 * size([*xs, *body.graph.outputs[len(carry) :]])
        summed = 3 * size(body.active.intersection([*consts, *xs]))
        forward += moved / hardware.bytes_per_second + launch
        backward += (moved + summed) / hardware.bytes_per_second + launch
        backward += stacking_seconds(body, body.residual_bytes + size(carry), hardware)
    elif isinstance(flow, Checkpoint):
        backward += forward
    elif isinstance(flow, Cond):
        forward, backward = (x + LAUNCHES_PER_WAIT * launch for x in (forward, backward))
    return Times(flow.trips * forward, flow.trips * backward * bool(cost.reads))


def launches_per_trip(flow: Scan, body: Profile) -> int:
    """The kernels that a GPU launches per trip to count trips, and to slice rows and stacks."""
    consts, _, xs = flow.split(body.graph.inputs)
    return 2 + 2 * len(xs) + len(body.active.intersection(consts)) + len(body.residuals)


def stacking_seconds(body: Profile, kept: float, hardware: Hardware) -> float:
    """The time that one trip of a loop spends on stacking `kept` bytes for its backward pass."""
    if not hardware.runs_kernels:
        return 0
    # Most arrays are copied by a kernel of their own, or in two that they share.
    copies = len(body.residuals) * kept / max(body.residual_bytes, 1)
    return max(
        _STACKING_SWEEPS * kept / hardware.bytes_per_second, copies * hardware.launch_seconds("")
    )


def _active_values(graph: Graph, varied: set[int], differentiated: set[int]) -> frozenset[int]:
    """The values that both depend on a varied one and reach a differentiated one."""
    reached = {value for value in varied if is_inexact(graph.avals[value])}
    paths = [path for node in graph.nodes for path in _tangent_paths(node)]
    for inputs, outputs in paths:
        if not reached.isdisjoint(inputs):
            reached.update(value for value in outputs if is_inexact(graph.avals[value]))
    active = reached & differentiated
    for inputs, outputs in reversed(paths):
        if not active.isdisjoint(outputs):
            active.update(reached.intersection(inputs))
    return frozenset(active)


def _tangent_paths(node: Node) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Pairs of some of the node's inputs, and the outputs that their tangents reach."""
    if node.name == "optimization_barrier":
        return [((x,), (y,)) for x, y in zip(node.inputs, node.outputs, strict=False)]
    return [] if node.name == "stop_gradient" else [(node.inputs, node.outputs)]


def _reads(graph: Graph, node: Node, reads: Reads, varied: list[bool]) -> tuple[int, ...]:
    if reads in (Reads.OPERANDS, Reads.BOTH):
        return node.inputs
    if reads is Reads.OTHER:
        return tuple(value for value, on in zip(node.inputs, varied[::-1], strict=True) if on)
    if reads is Reads.FIXED:
        return tuple(value for value in node.inputs if not is_inexact(graph.avals[value]))
    return ()
