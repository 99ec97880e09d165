"""A traced loss, with `operation.attend` in place of each attention that is recognized in it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr_consts

from jaxckpt import _compat
from jaxckpt._common.varying import vary, varying
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Checkpoint, Cond, Scan
from jaxckpt._graph.graph import Node
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.source import line_of
from jaxckpt._graph.tidy import drop_unused
from jaxckpt._rewrites.attention.layouts import shape_of
from jaxckpt._rewrites.attention.masks import Scope
from jaxckpt._rewrites.attention.matching import Match, matches
from jaxckpt._rewrites.attention.method import Method, spec_for, suits_kernels
from jaxckpt._rewrites.attention.operation import attend
from jaxckpt._rewrites.attention.spec import Spec


class Found:
    """The attention in a graph and in its bodies. With `short`, that includes attention over short
    rows, if it is of the kind that kernels take."""

    def __init__(self, scope: Scope, short: bool) -> None:
        self.scope = scope
        takes_short = functools.partial(suits_kernels, scope.graph) if short else None
        self.own = {max(match.nodes): match for match in matches(scope, takes_short)}
        nodes = enumerate(scope.graph.nodes)
        inner = {at: [Found(x, short) for x in _scopes_within(scope, node)] for at, node in nodes}
        self.inner = {at: bodies for at, bodies in inner.items() if any(bodies)}

    @classmethod
    def in_jaxpr(cls, jaxpr: Any, *, short: bool) -> "Found":
        return cls(Scope(build_graph(jaxpr, drop_unused)), short)

    def __bool__(self) -> bool:
        return bool(self.own or self.inner)


def _scopes_within(scope: Scope, node: Node) -> Iterator[Scope]:
    """The scopes of a node's bodies. Masks are followed out of them, since layers share masks."""
    operands = node.inputs[node.flow.own_operands :]
    if isinstance(node.flow, Scan):
        operands = operands[: node.flow.carries.start]
    elif not isinstance(node.flow, Checkpoint | Cond):
        operands = ()
    for body in node.bodies:
        yield Scope(body, scope, dict(zip(body.inputs, operands, strict=False)))


class _Specs:
    """Gives the equal attentions of one line the very same spec."""

    def __init__(self, method: Method) -> None:
        self.method, self._known = method, dict[object, Spec]()

    def shared(self, spec: Spec) -> Spec:
        return self._known.setdefault((spec, line_of(source_info_util.current())), spec)


def with_attention(jaxpr: Any, method: Method) -> Any:
    if not (found := Found.in_jaxpr(jaxpr, short=method.short)):
        return jaxpr
    closed = jax.make_jaxpr(functools.partial(_run, found, _Specs(method), {}))(*jaxpr.in_avals)
    # The whole masks are still made, and handed to bodies that no longer read them.
    opened, constants = _compat.open_jaxpr(closed)
    stays = [False] * len(constants) + [True] * len(jaxpr.in_avals)
    pruned, is_read, _ = dce_jaxpr_consts(opened, [True] * len(opened.outvars), instantiate=stays)
    return ClosedJaxpr(pruned, list(itertools.compress(constants, is_read)))


def _run(found: Found, specs: _Specs, outer: dict[Scope, Values], *args: Any) -> list[Any]:
    graph = found.scope.graph
    values = first_values(graph, args)
    scopes = outer | {found.scope: values}
    replaced = {at for match in found.own.values() for at in match.nodes}
    for at, node in enumerate(graph.nodes):
        if at in found.own or at in found.inner:
            with node.context(), node.eqn.ctx.manager:
                if at in found.own:
                    results: Sequence[Any] = [_attend(found, found.own[at], specs, scopes)]
                else:
                    bodies = [functools.partial(_run, x, specs, scopes) for x in found.inner[at]]
                    results = node.flow.rebuild(bodies, graph.operands(at, values))
            values.update(zip(node.outputs, results, strict=True))
        elif at not in replaced:
            run_nodes(graph, [at], values, graph.bind)
    return graph.results(values)


def _attend(found: Found, match: Match, specs: _Specs, scopes: dict[Scope, Values]) -> jax.Array:
    values, arranged, method = scopes[found.scope], match.refinement.arranged, specs.method
    arrays = [
        arranged(values[array.value], array.layout, (*match.batch, length, depth))
        for array, length, depth in [
            (match.query, match.queries, match.depth),
            (match.key, match.keys, match.depth),
            (match.value, match.keys, match.value_depth),
        ]
    ]
    if method.short and suits_kernels(found.scope.graph, match):
        arrays = [array.astype(arrays[2].dtype) for array in arrays]
    for operand in match.operands:
        if operand.scope is None:
            array = operand.starts[0] + jnp.arange(shape_of(operand.layout)[0], dtype=jnp.int32)
        else:
            array = jnp.asarray(scopes[operand.scope][operand.value])[operand.block]
        arrays.append(arranged(array, operand.layout, match.scores_layout))
    axes = {axis for array in arrays for axis in varying(jax.typeof(array))}
    method = method._replace(kernels=()) if axes else method
    spec = specs.shared(spec_for(found.scope.graph, match, method, arrays))
    result = attend(spec, *(vary(array, axes) for array in arrays))
    return arranged(result, (*match.batch, match.queries, match.value_depth), match.result.layout)
