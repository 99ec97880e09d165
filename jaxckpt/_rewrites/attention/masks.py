"""Following a mask or a bias back to what it is made of, such as positions and segment ids."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.primitives import Trait
from jaxckpt._rewrites.attention.formulas import CAST, CONSTANT, OPERAND, Formula
from jaxckpt._rewrites.attention.layouts import (
    Layout,
    NotAttentionError,
    new_layout,
    reshaped,
    shape_of,
)

IDENTITIES = frozenset({"copy", "name", "pvary", "sharding_constraint"})
_MOST_STEPS = 80  # The most nodes followed back for one mask or bias. Earlier ones run whole.


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """A graph and its `outer` scope. `passed` maps some inputs of a body to the outer values."""

    graph: Graph
    outer: "Scope | None" = None
    passed: Mapping[int, int] = dataclasses.field(default_factory=dict)


class Operand(NamedTuple):
    """An array that a formula reads: a block of a value, or with no `scope`, of positions."""

    scope: Scope | None
    value: int
    layout: Layout
    starts: tuple[int, ...]

    @property
    def block(self) -> tuple[slice, ...]:
        pairs = zip(self.starts, shape_of(self.layout), strict=True)
        return tuple(slice(start, start + size) for start, size in pairs)

    def known(self) -> Any:
        """The operand's entries, or None unless they are the same in every call."""
        if self.scope is None:
            return np.arange(self.block[0].start, self.block[0].stop, dtype=np.int32)
        constant = self.scope.graph.constants.get(self.value)
        is_known = constant is not None and not isinstance(constant, jax.core.Tracer)
        return np.asarray(constant)[self.block] if is_known else None


def only_reshapes(node: Node) -> bool:
    """Whether `node` changes the shape and keeps the order of the elements."""
    if node.name == "reshape":
        return node.params["dimensions"] is None
    return node.name in ("squeeze", "expand_dims")


def _only_broadcasts(node: Node) -> bool:
    if node.name != "tile":
        return False
    operand: Any = node.eqn.invars[0].aval
    return all(1 in pair for pair in zip(operand.shape, node.params["reps"], strict=True))


class Operands:
    """Makes formulas, and lists the arrays that they read."""

    def __init__(self) -> None:
        self.found: dict[Operand, int] = {}
        self._steps = 0

    def formula(self, scope: Scope, value: int, layout: Layout) -> Formula:
        """The formula of `value`, which an elementwise operation broadcasts to `layout`."""
        self._steps = 0
        return self._broadcast(Operand(scope, value, layout, (0,) * len(layout)), value)

    def _broadcast(self, result: Operand, value: int, dims: Any = None) -> Formula:
        """The formula of `value`, whose dimensions are broadcast to these `dims` of `result`."""
        assert result.scope is not None
        shape = result.scope.graph.avals[value].shape
        pairs = list(zip(range(len(shape)) if dims is None else dims, shape, strict=True))
        layout = tuple(result.layout[dim] if size > 1 else () for dim, size in pairs)
        starts = tuple(result.starts[dim] if size > 1 else 0 for dim, size in pairs)
        return self._follow(Operand(result.scope, value, layout, starts))

    def _follow(self, wanted: Operand) -> Formula:
        scope, value = wanted.scope, wanted.value
        assert scope is not None
        graph, aval = scope.graph, scope.graph.avals[value]
        if any(aval.sharding.spec) or not isinstance(aval.dtype, np.dtype):
            raise NotAttentionError
        if value in scope.passed:
            return self._follow(wanted._replace(scope=scope.outer, value=scope.passed[value]))
        self._steps += 1
        if value in graph.makers and self._steps < _MOST_STEPS:
            formula = self._through(graph.nodes[graph.makers[value]], wanted)
            if formula is not None:
                return formula
        if not any(wanted.layout) and (known := wanted.known()) is not None:
            return Formula(CONSTANT, aval.dtype, detail=known.item())
        return self._operand(wanted, aval.dtype)

    def _operand(self, wanted: Operand, dtype: Any) -> Formula:
        return Formula(OPERAND, dtype, detail=self.found.setdefault(wanted, len(self.found)))

    def _through(self, node: Node, wanted: Operand) -> Formula | None:
        name, params = node.name, node.params
        if name == "iota":
            return self._positions(wanted, params["dimension"], params["dtype"], first=0)
        if len(node.outputs) != 1 or Trait.PURE not in node.primitive.traits or name == "reshard":
            return None
        if name in IDENTITIES or _only_broadcasts(node):
            return self._broadcast(wanted, node.inputs[0])
        if node.primitive.is_elementwise:
            return Formula.of(node, [self._broadcast(wanted, value) for value in node.inputs])
        if name == "broadcast_in_dim":
            return self._broadcast(wanted, node.inputs[0], params["broadcast_dimensions"])
        if name == "transpose":
            return self._broadcast(wanted, node.inputs[0], np.argsort(params["permutation"]))
        if name == "slice" and set(params["strides"] or ()) <= {1}:
            starts = tuple(np.add(wanted.starts, params["start_indices"]).tolist())
            return self._follow(wanted._replace(value=node.inputs[0], starts=starts))
        if only_reshapes(node):
            return self._reshape(node, wanted)
        if name == "cumsum" and not params["reverse"]:
            return self._count(node, wanted)
        return None

    def _positions(self, wanted: Operand, dim: int, dtype: Any, first: int) -> Formula:
        vector = Operand(None, 0, (wanted.layout[dim],), (wanted.starts[dim] + first,))
        return Formula(CAST, np.dtype(dtype), (self._operand(vector, np.dtype("int32")),))

    def _reshape(self, node: Node, wanted: Operand) -> Formula | None:
        variables: list[Any] = [node.eqn.invars[0], node.eqn.outvars[0]]
        before, after = (var.aval.shape for var in variables)
        if [n for n in before if n > 1] == [n for n in after if n > 1]:
            dims = (dim for dim, size in enumerate(after) if size > 1)
            places = [next(dims) if n > 1 else 0 for n in before]  # Size 1 may go anywhere.
            return self._broadcast(wanted, node.inputs[0], places)
        if (layout := reshaped(wanted.layout, before)) is None:
            return None
        return self._follow(Operand(wanted.scope, node.inputs[0], layout, (0,) * len(layout)))

    def _count(self, node: Node, wanted: Operand) -> Formula | None:
        """The positions, if `node` is a running sum of ones. Keras makes positions in that way."""
        assert wanted.scope is not None
        aval = wanted.scope.graph.avals[node.inputs[0]]
        terms = Operands().formula(wanted.scope, node.inputs[0], new_layout(aval.shape))
        if aval.dtype != jnp.int32 or terms.number() != 1:
            return None
        return self._positions(wanted, node.params["axis"], aval.dtype, first=1)
