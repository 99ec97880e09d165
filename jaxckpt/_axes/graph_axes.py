"""How an axis can go through each node of one graph, with no regard for the nodes around it."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._axes.linearity import Linearity, linearity
from jaxckpt._common.dtypes import is_coarse, is_narrow
from jaxckpt._graph.axis_rules import AxisMapping, AxisRule, Dims, Operation, Partial
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Fusion, Trait

_LONGEST_FORMULA = 40  # The most operations that make a value again from constants.
# A gather's terms are zeros but for one, and a scatter rounds as it goes even when it runs whole.
MAY_SUM_NARROW_TERMS = "gather", "scatter-add", "scatter-sub"


class Late(enum.Enum):
    """The state of a value that can only be made after the last slice."""

    LATE = enum.auto()


class BodyAxes(Protocol):
    """The axes through an operation that holds programs. `bodies.py` has one for each kind."""

    def mappings(self) -> list[AxisMapping]: ...
    def mapping(self, dims: Dims) -> AxisMapping | None: ...


class GraphAxes:
    """The mappings of each node of a graph, cached. `bodies.axes_of(graph)` gives the instance.
    `in_rule` marks the graph of a custom derivative's function or rule."""

    def __init__(
        self,
        graph: Graph,
        open_bodies: Callable[[Graph, Node, bool], BodyAxes | None],
        in_rule: bool,
    ) -> None:
        self.graph, self.in_rule, self._open_bodies = graph, in_rule, open_bodies
        # Keyed by equation, since a node's copy within a slice has the same answers.
        self._mappings: dict[JaxprEqn, list[AxisMapping]] = {}
        self._bodies: dict[JaxprEqn, BodyAxes | None] = {}
        self._linearity: dict[JaxprEqn, Linearity] = {}

    @functools.cached_property
    def formulas(self) -> Mapping[int, int]:
        """The values that follow cheaply from constants, such as a causal mask, with the number of
        operations that takes. A slice makes its own part of them, wherever the graph has them."""
        graph = self.graph
        costs = {v: 0 for v, x in graph.constants.items() if not isinstance(x, jax.core.Tracer)}
        for node in graph.nodes:
            sliceable = len(node.outputs) == 1 and node.primitive.axis_rule is not None
            if not (sliceable and costs.keys() >= set(node.inputs)):
                continue
            (value,) = node.outputs
            is_vector = sum(size > 1 for size in graph.avals[value].shape) <= 1
            dearest = Fusion.COSTLY if is_vector else Fusion.CHEAP
            cost = 1 + sum(costs[operand] for operand in node.inputs)
            if node.primitive.cost.fusion <= dearest and cost <= _LONGEST_FORMULA:
                costs[value] = cost
        return costs

    def is_formula(self, node: Node) -> bool:
        return bool(node.outputs) and node.outputs[0] in self.formulas

    def linearity(self, node: Node) -> Linearity:
        if node.eqn not in self._linearity:
            self._linearity[node.eqn] = linearity(node.eqn)
        return self._linearity[node.eqn]

    def mappings(self, node: Node) -> list[AxisMapping]:
        """A mapping for each axis that goes through `node`. Plan files index this list."""
        if node.eqn not in self._mappings:
            found: list[AxisMapping] = []
            with self._tolerating(node):
                bodies = self._body_axes(node)
                found = bodies.mappings() if bodies else _usable_mappings(node)
            self._mappings[node.eqn] = [each for each in found if not self._rounds(node, each)]
        return self._mappings[node.eqn]

    def mapping_for(self, node: Node, held: Sequence[Any]) -> AxisMapping | None:
        """How `node` reads operands in the states `held`, of which some are slices, if it can."""
        if (dims := sliced_dims(held)) is None:
            return None
        if bodies := self._body_axes(node):
            with self._tolerating(node):
                mapping = bodies.mapping(dims)
                return None if mapping is None or self._rounds(node, mapping) else mapping
            return None
        return next((each for each in self.mappings(node) if can_read(each, dims)), None)

    def mapping_for_parts(self, node: Node, held: Sequence[Any]) -> AxisMapping | None:
        """How a node that reads copies or terms of a sum, but no slices, can run in each slice."""
        if any(state not in (None, Partial.COPY, Partial.SUM) for state in held):
            return None
        terms = tuple(position for position, state in enumerate(held) if state is Partial.SUM)
        if terms:
            dtypes = (self.graph.avals[v].dtype for v in (node.inputs[terms[0]], *node.outputs))
            are_floats = (jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
            if terms not in node.primitive.sums or not all(are_floats):
                return None
        elif not self.linearity(node).in_parts:
            return None
        inputs = tuple(state if state is Partial.SUM else None for state in held)
        mapping = AxisMapping(inputs, (Partial.SUM if terms else Partial.COPY,) * len(node.outputs))
        return None if self._rounds(node, mapping) else mapping

    def _body_axes(self, node: Node) -> BodyAxes | None:
        if node.eqn not in self._bodies:
            self._bodies[node.eqn] = self._open_bodies(self.graph, node, self.in_rule)
        return self._bodies[node.eqn]

    def _tolerating(self, node: Node) -> contextlib.AbstractContextManager[None]:
        """A context in which a fault ends the axes at `node`. Within a custom derivative the error
        propagates, and so ends them at that derivative's node."""
        if self.in_rule:
            return contextlib.nullcontext()
        return self.graph.faults.tolerated("following an axis", [node])

    def _rounds(self, node: Node, mapping: AxisMapping) -> bool:
        """Whether `mapping` would round each term of a sum to 16 bits or fewer, where the whole sum
        is rounded once. For 16 bits, `MAY_SUM_NARROW_TERMS` are exempt, and so is a custom rule,
        which must return a 16-bit weight's gradient in that dtype."""
        for value, state in zip(node.outputs, mapping.outputs, strict=True):
            aval = self.graph.avals[value]
            if state is not Partial.SUM or not is_narrow(aval):
                continue
            if is_coarse(aval.dtype):
                return True
            if self.in_rule and node.name == "convert_element_type":
                return not self._is_final(value)
            if not self.in_rule and node.name not in MAY_SUM_NARROW_TERMS:
                return True
        return False

    def _is_final(self, value: int) -> bool:
        """Whether a value is returned with no more arithmetic."""
        readers = (self.graph.nodes[at] for at in self.graph.readers.get(value, ()))
        return all(
            Trait.REARRANGES in node.primitive.traits and self._is_final(node.outputs[0])
            for node in readers
        )


def sliced_dims(held: Sequence[Any]) -> Dims | None:
    """The sliced dimension of each operand, or None if one is known only after the last slice."""
    if any(isinstance(state, Partial | Late) and state is not Partial.COPY for state in held):
        return None
    return tuple(state if isinstance(state, int) else None for state in held)


def can_read(mapping: AxisMapping, held: Sequence[Any]) -> bool:
    """Whether `mapping` can read operands in these states. A whole operand can always be sliced."""
    return all(state in (None, wanted) for state, wanted in zip(held, mapping.inputs, strict=True))


def most_slices(eqn: JaxprEqn, mapping: AxisMapping) -> int:
    """Into how many slices `mapping` can be cut at most, or 0 if it slices no dimension."""
    variables: list[Any] = [*eqn.invars, *eqn.outvars]
    pairs = zip(variables, (*mapping.inputs, *mapping.outputs), strict=True)
    sizes = [var.aval.shape[state] for var, state in pairs if isinstance(state, int)]
    return all(sizes) * math.gcd(*sizes, mapping.inside.length if mapping.inside else 0)


def common_length(graph: Graph, mappings: Mapping[int, AxisMapping]) -> int:
    """Into how many slices all of these nodes can be cut at most."""
    return math.gcd(*(most_slices(graph.nodes[at].eqn, each) for at, each in mappings.items()))


def _usable_mappings(node: Node) -> list[AxisMapping]:
    """The mappings that allow two slices or more. 8-bit gradients are too coarse to sum slices."""
    variables: list[Any] = [*node.eqn.invars, *node.eqn.outvars]
    found = [mapping for mapping in mappings_by_rule(node) if most_slices(node.eqn, mapping) > 1]
    return [] if found and any(is_coarse(var.aval.dtype) for var in variables) else found


def mappings_by_rule(node: Node, default: AxisRule | None = None) -> Iterable[AxisMapping]:
    """The registry's mappings for `node`."""
    rule = node.primitive.axis_rule or default
    if rule is None or (operation := operation_of(node)) is None:
        return []
    return map(with_ints, rule(operation))


def operation_of(node: Node) -> Operation | None:
    """`node` as a rule sees it, or None if no axis may go through it whatever its rule says."""
    eqn = node.eqn
    variables: list[Any] = [*eqn.invars, *eqn.outvars]
    if _compat.has_effects(eqn.effects) or not all(_may_be_sliced(var.aval) for var in variables):
        return None
    shapes = [var.aval.shape for var in variables]
    return Operation(eqn, eqn.params, shapes[: len(eqn.invars)], shapes[len(eqn.invars) :])


def with_ints(mapping: AxisMapping) -> AxisMapping:
    """`mapping` with Python's integers, where `vmap` has left NumPy's in a parameter."""
    inputs, outputs = (
        tuple(int(x) if isinstance(x, np.integer) else x for x in side) for side in mapping[:2]
    )
    return mapping._replace(inputs=inputs, outputs=outputs)


def _may_be_sliced(aval: Any) -> bool:
    """Whether a type awaits no reduction over devices. No sum can start from one that does."""
    spec = aval.sharding.spec
    return not (spec.reduced or spec.unreduced)
