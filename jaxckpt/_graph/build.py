"""From a jaxpr to a graph: `jit` calls are inlined, and control flow gets graphs of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal
from jax.extend.source_info_util import SourceInfo

from jaxckpt import _compat
from jaxckpt._graph.control_flow import Jit, control_flow
from jaxckpt._graph.fast_tangents import is_for_speed
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.source import is_user_file
from jaxckpt._graph.vmapped import one_row

LOOPED_UPDATE = "compact_update"  # See `_compact/looped.py`.


def build_graph(
    jaxpr: Any,
    tidy: Callable[[Graph], Graph] = lambda graph: graph,
    tidy_bodies: Callable[[Graph], Graph] | None = None,
) -> Graph:
    """The graph of `jaxpr`, after `tidy`. Bodies get `tidy_bodies`, which defaults to `tidy`. A
    call that `vmapped.py` has noted stays one node, with no bodies."""
    return tidy(_Builder(tidy_bodies or tidy).build(jaxpr))


class _Builder:
    def __init__(self, tidy: Callable[[Graph], Graph]) -> None:
        self.tidy = tidy
        self.avals: list[Any] = []
        self.nodes: list[Node] = []
        self.constants: dict[int, Any] = {}
        self.known: dict[object, int] = {}

    def build(self, closed: Any) -> Graph:
        jaxpr, _ = _compat.open_jaxpr(closed)
        inputs = tuple(self.value(var.aval) for var in jaxpr.invars)
        outputs = self.inline(closed, inputs, None)
        return Graph(self.avals, inputs, self.constants, self.nodes, outputs)

    def value(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def constant(self, key: object, aval: Any, constant: Any) -> int:
        if key not in self.known:
            self.known[key] = self.value(aval)
            self.constants[self.known[key]] = constant
        return self.known[key]

    def literal(self, literal: Any) -> int:
        # Scalars are told apart by their bits, because 0.0 == -0.0.
        scalar = not literal.aval.shape and isinstance(literal.aval.dtype, np.dtype)
        identity = np.asarray(literal.val).tobytes() if scalar else id(literal.val)
        # The key omits the type's mesh, because a graph must be the same on every machine.
        key = (literal.aval.dtype, literal.aval.weak_type, identity)
        return self.constant(key, literal.aval, literal.val)

    def inline(self, closed: Any, args: Sequence[int], call: SourceInfo | None) -> tuple[int, ...]:
        jaxpr, consts = _compat.open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self.constant((var.aval, id(const)), var.aval, const)

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(self.literal(a) if isinstance(a, Literal) else values[a] for a in atoms)

        # A library's jitted function is traced once, so its tracebacks name only its first caller.
        own_lines = is_user_file(jaxpr.debug_info.func_filename or __file__)
        for eqn in jaxpr.eqns:
            source = eqn.source_info
            if call is not None:
                traceback = (source if own_lines else call).traceback
                source = SourceInfo(traceback, call.name_stack + source.name_stack)
            inputs, flow = read(eqn.invars), control_flow(eqn)
            is_bare = isinstance(flow, Jit) and flow.is_bare
            if is_bare and one_row(eqn) is None:
                outputs = self.inline(flow.jaxprs[0], inputs, source)
            elif eqn.primitive.name == LOOPED_UPDATE:
                outputs = self.inline(eqn.params["jaxpr"], inputs, source)
            elif is_for_speed(eqn):  # Inline it. Running the nodes adds the fast tangents again.
                first = len(self.nodes)
                outputs = self.inline(_compat.params_of(eqn)["call_jaxpr"], inputs, source)
                self.nodes[first:] = [node.with_fast_layouts() for node in self.nodes[first:]]
            else:
                outputs = tuple(self.value(var.aval) for var in eqn.outvars)
                bodies = () if is_bare else tuple(build_graph(x, self.tidy) for x in flow.jaxprs)
                self.nodes.append(Node(eqn, inputs, outputs, source, bodies))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)
