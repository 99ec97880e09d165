"""A compact update as one operation, which is lowered to a loop for each large leaf.

So the loops also reach the user's own training code, and an update within a `cond` or a `while`.
Only lowering knows whether XLA will partition the program, in which case a loop would gather each
sharded leaf. `build_graph` inlines the operation, so a step's rewrites still see the whole update.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxckpt import _compat
from jaxckpt._common.trees import flatten
from jaxckpt._compact.leaf_loops import PART_SIZES, LeafLoops
from jaxckpt._graph.build import LOOPED_UPDATE, build_graph
from jaxckpt._graph.interpreter import first_values, run_nodes
from jaxckpt._graph.opened import opened_graph


def in_loops(fun: Callable[..., Any], groups: Sequence[Sequence[int]], *args: Any) -> Any:
    """Run `fun(*args)`, whose result's leaves overwrite the leaves of `args`. `groups` has, for
    each parameter, the positions of its leaves."""
    leaves = jax.tree.leaves(args)
    is_large = any(getattr(x, "size", 0) >= 2 * min(PART_SIZES.values()) for x in leaves)
    if not (is_large and any(isinstance(x, jax.core.Tracer) for x in leaves)):
        return fun(*args)
    traced, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    made, treedef = flatten(shapes)
    if traced.effects or len(made) != len(leaves):
        return treedef.unflatten(jaxpr_as_fun(traced)(*leaves))
    graph = build_graph(traced)
    outer = {v: x for v, x in graph.constants.items() if isinstance(x, jax.core.Tracer)}

    def closed_over_nothing(given: list[Any], more: list[Any]) -> list[Any]:
        values = first_values(graph, given) | dict(zip(outer, more, strict=True))
        run_nodes(graph, range(len(graph.nodes)), values, graph.bind)
        return graph.results(values)

    jaxpr = jax.make_jaxpr(closed_over_nothing)(leaves, [*outer.values()])
    same = [x == y for x, y in zip(jaxpr.in_avals, jaxpr.out_avals, strict=False)]
    groups = tuple(tuple(at for at in group if same[at]) for group in groups)
    return treedef.unflatten(_update.bind(*leaves, *outer.values(), jaxpr=jaxpr, groups=groups))


def _whole(*args: Any, jaxpr: Any, groups: Any) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*args)


def _lower(platform: str, context: Any, *args: Any, jaxpr: Any, groups: Any) -> Any:
    def run(*arrays: Any) -> list[Any]:
        if _compat.is_spread_by_compiler(context):
            return jaxpr_as_fun(jaxpr)(*arrays)
        return LeafLoops(groups, platform).run(opened_graph(jaxpr), arrays)

    return mlir.lower_fun(run)(context, *args)


def _batched(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    graph = build_graph(params["jaxpr"])
    batched = graph.made_from(v for v, d in zip(graph.inputs, dims, strict=True) if d is not None)
    made = [0 if value in batched else None for value in graph.outputs]
    return jax.vmap(functools.partial(_whole, **params), tuple(dims), made)(*args), made


def _jvp(args: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    tangents = [ad.instantiate_zeros(each) for each in tangents]
    return jax.jvp(functools.partial(_whole, **params), list(args), tangents)


_update = Primitive(LOOPED_UPDATE)
_update.multiple_results = True
_update.def_impl(_whole)
_update.def_abstract_eval(lambda *_, jaxpr, groups: jaxpr.out_avals)
batching.primitive_batchers[_update] = _batched
ad.primitive_jvps[_update] = _jvp
mlir.register_lowering(_update, functools.partial(_lower, "gpu"))
for _platform in ("cpu", "tpu"):
    mlir.register_lowering(_update, functools.partial(_lower, _platform), _platform)
