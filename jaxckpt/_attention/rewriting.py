"""A traced loss, with `operation.attend` in place of each attention that is recognized in it."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._attention import kernels
from jaxckpt._attention.layouts import shape_of, size_of
from jaxckpt._attention.masks import Scope
from jaxckpt._attention.matching import Match, matches
from jaxckpt._attention.operation import attend
from jaxckpt._attention.spec import Spec
from jaxckpt._attention.standard import Standard, standard_form
from jaxckpt._common.varying import vary, varying
from jaxckpt._ir.build import build_graph
from jaxckpt._ir.control_flow import Checkpoint, Cond, Scan
from jaxckpt._ir.graph import Node
from jaxckpt._ir.interpreter import Values, first_values, run_nodes
from jaxckpt._ir.tidy import drop_unused

_LEAST_TILE, _TILES_PER_SIDE = 128, 8  # With eight, a causal mask leaves 9/16 of the work.
_FEW_SCORES = 2**22


class Method(NamedTuple):
    """How attention is to run."""

    scores_per_tile: int  # At most, over all heads and rows of the batch.
    kernel: str = ""  # Wherever it takes the shapes and the mask.


class Found:
    """The attention in a graph, and in its bodies."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.own = {max(match.nodes): match for match in matches(scope)}
        nodes = enumerate(scope.graph.nodes)
        inner = {at: [Found(x) for x in _scopes_within(scope, node)] for at, node in nodes}
        self.inner = {at: bodies for at, bodies in inner.items() if any(bodies)}

    @classmethod
    def in_jaxpr(cls, jaxpr: Any) -> "Found":
        return cls(Scope(build_graph(jaxpr, drop_unused)))

    def __bool__(self) -> bool:
        return bool(self.own or self.inner)


def _scopes_within(scope: Scope, node: Node) -> Iterator[Scope]:
    """A mask is followed out of a body, since layers usually share one."""
    operands = node.inputs[node.flow.own_operands :]
    if isinstance(node.flow, Scan):
        operands = operands[: node.flow.carries.start]
    elif not isinstance(node.flow, Checkpoint | Cond):
        operands = ()
    for body in node.bodies:
        yield Scope(body, scope, dict(zip(body.inputs, operands, strict=False)))


def with_attention(jaxpr: Any, method: Method) -> Any:
    if not (found := Found.in_jaxpr(jaxpr)):
        return jaxpr
    closed = jax.make_jaxpr(functools.partial(_run, found, method, {}))(*jaxpr.in_avals)
    # The whole masks are still made, and handed to bodies that no longer read them.
    opened, constants = _compat.open_jaxpr(closed)
    pruned, _ = dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=True)
    run = functools.partial(jax.core.eval_jaxpr, pruned, constants)
    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def _run(found: Found, method: Method, outer: dict[Scope, Values], *args: Any) -> list[Any]:
    graph = found.scope.graph
    values = first_values(graph, args)
    scopes = outer | {found.scope: values}
    replaced = {at for match in found.own.values() for at in match.nodes}
    for at, node in enumerate(graph.nodes):
        if at in found.own or at in found.inner:
            with node.context(), node.eqn.ctx.manager:
                if at in found.own:
                    results: Sequence[Any] = [_attend(found, found.own[at], method, scopes)]
                else:
                    bodies = [functools.partial(_run, x, method, scopes) for x in found.inner[at]]
                    results = node.flow.rebuild(bodies, graph.operands(at, values))
            values.update(zip(node.outputs, results, strict=True))
        elif at not in replaced:
            run_nodes(graph, [at], values, graph.bind)
    return graph.results(values)


def _attend(found: Found, match: Match, method: Method, scopes: dict[Scope, Values]) -> jax.Array:
    values, arranged = scopes[found.scope], match.refinement.arranged
    arrays = [
        arranged(values[array.value], array.layout, (*match.batch, length, depth))
        for array, length, depth in [
            (match.query, match.queries, match.depth),
            (match.key, match.keys, match.depth),
            (match.value, match.keys, match.value_depth),
        ]
    ]
    for operand in match.operands:
        if operand.scope is None:
            array = operand.starts[0] + jnp.arange(shape_of(operand.layout)[0], dtype=jnp.int32)
        else:
            array = jnp.asarray(scopes[operand.scope][operand.value])[operand.block]
        arrays.append(arranged(array, operand.layout, (*match.batch, match.queries, match.keys)))
    axes = {axis for array in arrays for axis in varying(jax.typeof(array))}
    spec = _spec(found, match, method._replace(kernel="") if axes else method, *arrays[:3])
    result = attend(spec, *(vary(array, axes) for array in arrays))
    return arranged(result, (*match.batch, match.queries, match.value_depth), match.result.layout)


def _spec(found: Found, match: Match, method: Method, query: Any, key: Any, value: Any) -> Spec:
    graph = found.scope.graph
    first, second = graph.nodes[min(match.nodes)], graph.nodes[max(match.nodes)]
    dtypes = [graph.avals[node.outputs[0]].dtype for node in (first, second)]
    queries, keys = size_of(match.queries), size_of(match.keys)
    # A tile much larger than the queries would be all that fills the memory.
    scores = min(method.scores_per_tile, max(query.size, _FEW_SCORES))
    side = min(math.sqrt(scores / math.prod(query.shape[:-2])), keys / _TILES_PER_SIDE)
    tile = max(2 ** int(math.log2(max(side, 1))), min(_LEAST_TILE, keys // 4))
    standard = standard_form(match)
    spec = Spec(
        scores=match.scores,
        weights=match.weights,
        precisions=(first.params["precision"], second.params["precision"]),
        dtype=dtypes[1],
        wide=jnp.dtype(
            jnp.float64 if jnp.float64 in (*dtypes, match.scores.dtype) else jnp.float32
        ),
        tile=tile,
        visible_share=standard.visible_share(queries, keys, tile) if standard else 1,
        standard=standard,
    )
    uses_kernel = method.kernel and _suits(kernels.KERNELS[method.kernel], spec, query, key, value)
    return dataclasses.replace(spec, kernel=method.kernel) if uses_kernel else spec


def _suits(kernel: kernels.Kernel, spec: Spec, query: Any, key: Any, value: Any) -> bool:
    standard = spec.standard
    if standard is None or not _has_no_empty_row(standard, query.shape[-2], key.shape[-2]):
        return False
    is_precise = query.dtype.itemsize > 2 and any(map(_asks_for_precision, spec.precisions))
    if is_precise or spec.wide != jnp.float32 or not query.dtype == key.dtype == value.dtype:
        return False
    if not kernel.takes(standard, query, key, value):
        return False
    return not kernel.is_present() or kernels.is_trusted(kernel, standard, query, value)


def _has_no_empty_row(standard: Standard, queries: int, keys: int) -> bool:
    """By its band alone."""
    return standard.ahead >= 0 and standard.behind >= max(queries - keys, -standard.ahead)


def _asks_for_precision(precision: Any) -> bool:
    return precision is not None and precision != (jax.lax.Precision.DEFAULT,) * 2
