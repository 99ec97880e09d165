"""The graph: a flat list of operations over numbered values."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._graph.faults import Faults
from jaxckpt._graph.in_place import without_overlap


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One equation. `bodies` are the graphs of those sub-programs that a plan may reach into."""

    eqn: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    source: source_info_util.SourceInfo
    bodies: tuple["Graph", ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return _compat.name_of(self.eqn)

    @property
    def params(self) -> Mapping[str, Any]:
        return _compat.params_of(self.eqn)

    @property
    def trips(self) -> int:
        """How often the node runs a body."""
        return self.eqn.params["length"] if self.name == "scan" else 1

    def context(self, scoped: bool = True) -> Any:
        """While this is entered, new equations carry this one's line, and its name scope."""
        scope = source_info_util.current_name_stack() + self.source.name_stack
        return source_info_util.user_context(
            self.source.traceback, name_stack=scope if scoped else None
        )

    def with_params(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, eqn=self.eqn.replace(params=self.eqn.params | changes))

    def bind(self, args: Sequence[Any]) -> Sequence[Any]:
        """Apply the equation, as it was traced, to `args`."""
        primitive = self.eqn.primitive
        # JAX folds a cast of a literal at once, and NumPy would warn of -1e30 in float16.
        with self.context(), self.eqn.ctx.manager, np.errstate(all="ignore"):
            if self.name == "name":  # Under `jax_remat3` its equation fits one shape only.
                return [checkpoint_name(args[0], self.params["name"])]
            result = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params))
        return result if primitive.multiple_results else [result]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A program in running order. A value is an index into `avals`."""

    avals: list[Any]
    inputs: tuple[int, ...]
    constants: dict[int, Any]
    nodes: list[Node]
    outputs: tuple[int, ...]
    shared_bytes: int = 0  # Of the values that were dropped for being equal to earlier ones.
    delayed_bytes: int = 0  # By how much making values late narrowed the widest point.
    tile: tuple[int, int] = (1, 1)  # How the target pads arrays.
    # The size of each value's cotangent, where that is known: see `cotangents.py`.
    cotangents: Mapping[int, float] = dataclasses.field(default_factory=dict)
    faults: Faults = dataclasses.field(default_factory=Faults)

    @functools.cached_property
    def analyses(self) -> dict[type, Any]:
        """What other modules have found out about this graph, for as long as it lives."""
        return {}

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [nbytes(aval, self.tile) for aval in self.avals]

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """The last node that reads each value. The graph's own outputs do not count as reads."""
        return {value: at for at, node in enumerate(self.nodes) for value in node.inputs}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for graphs of one structure and the same shapes, which have the same best plan."""
        shapes = [[(nbytes(a), getattr(a, "shape", None)) for a in g.avals] for g in self.walk()]
        return hashlib.sha256(repr((self.structure, shapes)).encode()).hexdigest()

    @functools.cached_property
    def structure(self) -> str:
        """Equal for graphs that differ in shapes at most, so that one's plan can run the other."""
        nodes = [
            (
                node.name,
                node.inputs,
                node.outputs,
                node.trips,
                _compat.has_effects(node.eqn.effects),
                [body.structure for body in node.bodies],
            )
            for node in self.nodes
        ]
        return hashlib.sha256(repr((nodes, self.inputs, self.outputs)).encode()).hexdigest()

    def live_bytes(self, free: Collection[int] = ()) -> np.ndarray:
        """For each point, the bytes made before it and read after it. Point i precedes node i."""
        change = np.zeros(len(self.nodes) + 1)
        for at, node in enumerate(self.nodes):
            for value in node.outputs:
                if value in self.last_use and value not in free:
                    change[at + 1] += self.sizes[value]
                    change[self.last_use[value] + 1] -= self.sizes[value]
        return change.cumsum()

    def operands(self, at: int, values: Mapping[int, Any]) -> list[Any]:
        return [values[value] for value in self.nodes[at].inputs]

    def apply(self, at: int, operands: Sequence[Any]) -> Sequence[Any]:
        return without_overlap(self.nodes[at].name, self.nodes[at].bind, operands)

    def results(self, values: Mapping[int, Any]) -> list[Any]:
        return [values[value] for value in self.outputs]

    def run_nodes(self, members: Iterable[int], values: dict[int, Any]) -> None:
        """Run these nodes as they are, and add their results to `values`."""
        for at in members:
            results = self.apply(at, self.operands(at, values))
            values.update(zip(self.nodes[at].outputs, results, strict=True))

    def run(self, *args: Any) -> list[Any]:
        values = self.constants | dict(zip(self.inputs, args, strict=True))
        self.run_nodes(range(len(self.nodes)), values)
        return self.results(values)

    def walk(self) -> Iterator["Graph"]:
        """This graph, and every body within it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()


def nbytes(aval: Any, tile: tuple[int, int] = (1, 1)) -> int:
    """The size of an array's type. A token has none."""
    if not hasattr(aval, "shape") or not hasattr(aval, "dtype"):
        return 0
    size = math.prod(aval.shape) * aval.dtype.itemsize
    if tile == (1, 1) or len(aval.shape) < 2 or not size:
        return size
    # The compiler is free to choose the two dimensions that are padded, and shortens thin tiles.
    pairs = itertools.permutations(aval.shape, 2)
    return int(size * min(padding(a, min(tile[0], a)) * padding(b, tile[1]) for a, b in pairs))


def padding(size: int, multiple: int) -> float:
    """By what factor rounding `size` up to a `multiple` enlarges it."""
    return math.ceil(size / multiple) * multiple / size if size else 1
