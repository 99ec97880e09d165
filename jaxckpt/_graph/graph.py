"""The graph: a flat list of operations over numbered values."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._common.dtypes import array_bytes, is_inexact
from jaxckpt._graph.control_flow import ControlFlow, control_flow
from jaxckpt._graph.convolutions import has_fast_layouts, in_fast_layouts
from jaxckpt._graph.faults import Faults
from jaxckpt._graph.guards import guarded
from jaxckpt._graph.primitives import Primitive, primitive_named
from jaxckpt._graph.source import Places, line_of

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One equation. `bodies` are the graphs of those sub-programs that a plan may reach into."""

    eqn: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    source: source_info_util.SourceInfo
    bodies: tuple["Graph", ...] = ()
    in_fast_layouts: bool = False  # A convolution that may run in a loop: see `convolutions.py`.

    @functools.cached_property
    def name(self) -> str:
        return _compat.name_of(self.eqn)

    @property
    def params(self) -> Mapping[str, Any]:
        return _compat.params_of(self.eqn)

    @property
    def primitive(self) -> Primitive:
        """What the registry knows of this operation."""
        return primitive_named(self.name)

    @functools.cached_property
    def flow(self) -> ControlFlow:
        """How the node runs its bodies."""
        return control_flow(self.eqn)

    def context(self, scoped: bool = True) -> Any:
        """A context in which new equations get this node's line and, if `scoped`, name scope."""
        scope = source_info_util.current_name_stack() + self.source.name_stack
        return source_info_util.user_context(
            self.source.traceback, name_stack=scope if scoped else None
        )

    def with_params(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, eqn=self.eqn.replace(params=self.eqn.params | changes))

    def with_fast_layouts(self) -> "Node":
        """This node, set to run in the layouts of `convolutions.py` if those apply to it."""
        return dataclasses.replace(self, in_fast_layouts=has_fast_layouts(self.eqn))

    def bind(self, args: Sequence[Any]) -> Sequence[Any]:
        """Apply the equation, as it was traced, to `args`."""
        primitive = self.eqn.primitive
        # JAX folds a cast of a literal at once, and NumPy would warn of -1e30 in float16.
        with self.context(), self.eqn.ctx.manager, np.errstate(all="ignore"):
            if self.in_fast_layouts:
                return [in_fast_layouts(self.eqn, args)]
            if self.name == "name":  # Under `jax_remat3` its equation fits one shape only.
                return [checkpoint_name(args[0], self.params["name"])]
            if self.name == "custom_vjp_call":  # The rule may index a constant by a traced value.
                args = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in args]
            result = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params))
        return result if primitive.multiple_results else [result]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A program in running order. A value is an index into `avals`, and `at` one into `nodes`."""

    avals: Sequence[Any]
    inputs: tuple[int, ...]
    constants: dict[int, Any]
    nodes: Sequence[Node]
    outputs: tuple[int, ...]
    shared_bytes: int = 0  # The size of the values that were dropped for equalling earlier ones.
    delayed_bytes: int = 0  # By how much delaying values lowered the peak of live bytes.
    tile: tuple[int, int] = (1, 1)  # How the target pads arrays.
    # The size of each value's cotangent, where that is known: see `cotangents.py`.
    cotangents: Mapping[int, float] = dataclasses.field(default_factory=dict)
    faults: Faults = dataclasses.field(default_factory=Faults)

    # What follows from the nodes.

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [nbytes(aval, self.tile) for aval in self.avals]

    def total_size(self, values: Collection[int]) -> int:
        return sum(map(self.sizes.__getitem__, values))

    @functools.cached_property
    def result_sizes(self) -> list[int]:
        """For each node, the bytes that it makes."""
        return [self.total_size(node.outputs) for node in self.nodes]

    @functools.cached_property
    def makers(self) -> dict[int, int]:
        """The node that makes each value. Inputs and constants have none."""
        return {value: at for at, node in enumerate(self.nodes) for value in node.outputs}

    def made_by(self, value: int, name: str) -> Node | None:
        """The node that makes `value`, or None unless that is an operation of this `name`."""
        node = self.nodes[self.makers[value]] if value in self.makers else None
        return node if node and node.name == name else None

    def may_have_cotangent(self, value: int) -> bool:
        return is_inexact(self.avals[value]) and self.cotangents.get(value) != 0

    @functools.cached_property
    def readers(self) -> dict[int, list[int]]:
        """The nodes that read each value, in order. The graph's outputs do not count as reads."""
        readers: dict[int, list[int]] = {}
        for at, node in enumerate(self.nodes):
            for value in dict.fromkeys(node.inputs):
                readers.setdefault(value, []).append(at)
        return readers

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """The last of each value's `readers`."""
        return {value: at for at, node in enumerate(self.nodes) for value in node.inputs}

    def is_read_after(self, value: int, span: range) -> bool:
        """Whether a later node reads `value`, or the graph returns it."""
        return self.last_use.get(value, -1) >= span.stop or value in self.outputs

    def nodes_for(self, wanted: Iterable[int], known: Collection[int]) -> list[int]:
        """The nodes that compute the `wanted` values from the `known` ones, in order."""
        nodes, stack = set[int](), list(wanted)
        while stack:
            if (value := stack.pop()) not in known and (at := self.makers[value]) not in nodes:
                nodes.add(at)
                stack.extend(self.nodes[at].inputs)
        return sorted(nodes)

    def made_from(self, values: Iterable[int]) -> set[int]:
        """`values`, and every value that depends on one of them."""
        found = set(values)
        for node in self.nodes:
            found.update(() if found.isdisjoint(node.inputs) else node.outputs)
        return found

    def with_descendants(self, nodes: Collection[int], span: range) -> set[int]:
        """`nodes`, and each node of `span` that depends on one of them."""
        found = set(nodes)
        made = {value for at in found for value in self.nodes[at].outputs}
        for at in range(max(span.start, min(found, default=span.stop)), span.stop):
            if not made.isdisjoint(self.nodes[at].inputs):
                found.add(at)
                made.update(self.nodes[at].outputs)
        return found

    def live_bytes(self, free: Collection[int] = ()) -> np.ndarray:
        """For each point, the bytes made before it and read after it. Point i precedes node i."""
        change = np.zeros(len(self.nodes) + 1)
        for at, node in enumerate(self.nodes):
            for value in node.outputs:
                if value in self.last_use and value not in free:
                    change[at + 1] += self.sizes[value]
                    change[self.last_use[value] + 1] -= self.sizes[value]
        return change.cumsum()

    def walk(self) -> Iterator["Graph"]:
        """This graph, and every body within it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()

    @functools.cached_property
    def places(self) -> Places:
        """Short names for the user's lines in this graph and its bodies."""
        return Places(line_of(node.source) for graph in self.walk() for node in graph.nodes)

    @functools.cached_property
    def _analyses(self) -> dict[object, Any]:
        return {}

    def cached(self, analysis: Callable[["Graph"], T]) -> T:
        """`analysis(self)`, worked out once: a cached property that another module defines."""
        if analysis not in self._analyses:
            self._analyses[analysis] = analysis(self)
        return self._analyses[analysis]

    # The graph's identity. Plan files hold the fingerprint, so neither digest may ever change.

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the structure and the shapes. Graphs that share it share their best plan."""
        shapes = [[(nbytes(a), getattr(a, "shape", None)) for a in g.avals] for g in self.walk()]
        return hashlib.sha256(repr((self.structure, shapes)).encode()).hexdigest()

    @functools.cached_property
    def structure(self) -> str:
        """A digest that ignores shapes. Graphs that share it can run each other's plans."""
        nodes = [
            (
                node.name,
                node.inputs,
                node.outputs,
                node.flow.trips,
                _compat.has_effects(node.eqn.effects),
                [body.structure for body in node.bodies],
            )
            for node in self.nodes
        ]
        return hashlib.sha256(repr((nodes, self.inputs, self.outputs)).encode()).hexdigest()

    # What the interpreter calls. `SlicedGraph` overrides all of these but `bind`.

    def operands(self, at: int, values: Mapping[int, Any]) -> list[Any]:
        return [values[value] for value in self.nodes[at].inputs]

    def apply(self, at: int, operands: Sequence[Any]) -> Sequence[Any]:
        return guarded(self, self.nodes[at], self.nodes[at].bind, operands)

    def bind(self, at: int, operands: Sequence[Any]) -> Sequence[Any]:
        """Run a node exactly as it was traced, without the guards that `apply` adds."""
        return self.nodes[at].bind(operands)

    def results(self, values: Mapping[int, Any]) -> list[Any]:
        return [values[value] for value in self.outputs]


def elements(graph: Graph, value: int) -> int:
    return getattr(graph.avals[value], "size", 0)


def type_text(aval: Any) -> str:
    """A type as short text, such as `f32[8,128]`."""
    dtype = str(getattr(aval, "dtype", "token"))
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")):
        dtype = dtype.replace(long, short)
    return f"{dtype}[{','.join(map(str, getattr(aval, 'shape', ())))}]"


def nbytes(aval: Any, tile: tuple[int, int] = (1, 1)) -> int:
    """The bytes of an array of this type, padded to `tile`. A token has none."""
    if not hasattr(aval, "shape") or not hasattr(aval, "dtype"):
        return 0
    size = array_bytes(math.prod(aval.shape), aval.dtype)
    if tile == (1, 1) or len(aval.shape) < 2 or not size:
        return size
    # The compiler is free to choose the two dimensions that are padded, and shortens thin tiles.
    pairs = itertools.permutations(aval.shape, 2)
    return int(size * min(padding(a, min(tile[0], a)) * padding(b, tile[1]) for a, b in pairs))


def padding(size: int, multiple: int) -> float:
    """By what factor rounding `size` up to a `multiple` enlarges it."""
    return math.ceil(size / multiple) * multiple / size if size else 1
