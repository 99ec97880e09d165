"""What an opaque operation's derivative keeps and does, found by tracing that derivative."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import replaced
from jaxckpt._graph.equations import has_visible_effect, live_flops, runs_once
from jaxckpt._graph.graph import Graph, Node, nbytes


class Derivative(NamedTuple):
    reads: tuple[int, ...] = ()  # The positions of the operands that the backward pass reads.
    reads_more: bool = False  # The backward pass reads something that the operation made.
    residual_bytes: int = 0  # The size of those residuals, leaving out the operation's results.
    forward_flops: int = 0
    runs_once: bool = False  # The rules have effects, which the operation itself may not show.
    has_visible_effect: bool = False  # Some of those effects are not `checkify` checks.
    closes_over_tracers: bool = False


def trace_beside(node: Node, fun: Callable[..., Any], *avals: Any) -> tuple[Any, Any]:
    """The jaxpr of `fun` and the shapes of its results, under the named axes that `node` has."""
    with node.eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
        return jax.make_jaxpr(fun, axis_env=axes or None, return_shape=True)(*avals)


def trace_derivative(graph: Graph, node: Node, active: Sequence[bool]) -> Derivative | None:
    """The derivative of `node` in its `active` operands, or None if JAX cannot take it here."""
    chosen = [at for at, is_active in enumerate(active) if is_active]

    def forward_and_backward(*args: Any) -> Any:
        def apply(*varied: Any) -> list[Any]:
            results = node.bind(replaced(args, chosen, varied))
            return [x for x in results if is_inexact(jax.typeof(x))]

        results, pull_back = jax.vjp(apply, *(args[at] for at in chosen))
        return jax.tree.leaves(pull_back), results, pull_back(results)

    try:
        avals = (graph.avals[value] for value in node.inputs)
        closed, (residuals, results, _) = trace_beside(node, forward_and_backward, *avals)
    except jax.errors.UnexpectedTracerError:
        return Derivative(closes_over_tracers=True)
    except Exception:
        # The rule may be for forward mode only, or never be needed. If it is needed and broken,
        # JAX says so when the real gradient is taken.
        return None
    jaxpr, consts = _compat.open_jaxpr(closed)
    kept = {var for var in jaxpr.outvars[: len(residuals)] if not isinstance(var, Literal)}
    forward = len(residuals) + len(results)
    made = kept.difference(jaxpr.invars)
    returned = [v for v in jaxpr.outvars[len(residuals) : forward] if not isinstance(v, Literal)]
    return Derivative(
        reads=tuple(at for at, var in enumerate(jaxpr.invars) if var in kept),
        reads_more=bool(made),
        residual_bytes=sum(nbytes(var.aval) for var in made.difference(returned)),
        forward_flops=live_flops(closed, [at < forward for at in range(len(jaxpr.outvars))]),
        runs_once=any(map(runs_once, jaxpr.eqns)),
        has_visible_effect=any(map(has_visible_effect, jaxpr.eqns)),
        closes_over_tracers=any(isinstance(const, jax.core.Tracer) for const in consts),
    )
