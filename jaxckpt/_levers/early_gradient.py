"""A loop over slices that takes each slice's gradient as it goes, so that no slice runs twice.

That needs the loop to end in one scalar, and the size of that scalar's cotangent to be known: each
slice then computes with numbers of the size that plain JAX has, and overflows no sooner. The
backward pass only multiplies the summed gradients by the true cotangent over the assumed one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxckpt._axes.graph_axes import GraphAxes
from jaxckpt._axes.regions import SliceRegion
from jaxckpt._axes.sliced_graph import formula
from jaxckpt._axes.window import Window
from jaxckpt._common.barriers import barrier
from jaxckpt._common.dtypes import in_sum_dtype, is_inexact
from jaxckpt._common.tangents import with_derivative_of
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.cotangents import UNKNOWN, flow_back
from jaxckpt._graph.interpreter import run_nodes
from jaxckpt._levers.slice_loop import SliceLoop

_LARGEST_EXPONENT = 100  # With a larger one, a cotangent or its inverse nears float32's limit.


def may_go_early(axes: GraphAxes, region: SliceRegion, span: range, scalar: int) -> bool:
    """Whether the slices of `region`, which covers `span`, may take the gradient of `scalar`."""
    graph = axes.graph
    if region.states.get(scalar) is not Partial.SUM or graph.avals[scalar].shape:
        return False
    if not (size := graph.cotangents.get(scalar)) or abs(math.log2(size)) > _LARGEST_EXPONENT:
        return False
    linear = all(axes.linearity(graph.nodes[at]).at_any_scale for at in region.mappings)
    return linear and scalar in region.leaving(graph, region.mappings, span)


class EarlyGradient:
    """A region's `loop` and the nodes after it that scale its sums, with an early gradient.

    Results come from scaling the totals, as in plain JAX. Gradients come from scaling each term.
    """

    def __init__(self, loop: SliceLoop, region: SliceRegion, scalar: int) -> None:
        self.loop, self.graph, self.region, self.scalar = loop, loop.graph, region, scalar
        self.scaling = scaling = [at for at in region.mappings if at not in loop.region.mappings]
        self.outputs = region.leaving(self.graph, region.mappings, loop.span)
        made = {value for at in region.mappings for value in self.graph.nodes[at].outputs}
        factors = [v for at in scaling for v in self.graph.nodes[at].inputs if v not in made]
        self.formulas = [value for value in factors if value in loop.axes.formulas]
        self.inputs = [v for v in dict.fromkeys([*loop.inputs, *factors]) if v not in self.formulas]
        # A power of two changes no rounding.
        self.cotangent = 2.0 ** round(math.log2(self.graph.cotangents[self.scalar]))

    def run(self, args: list[Any]) -> list[Any]:
        @jax.custom_jvp
        def results(*args: Any) -> list[Any]:
            return self._outputs(list(args))

        results.defjvp(self._jvp, symbolic_zeros=True)
        return results(*args)

    def _outputs(self, args: list[Any]) -> list[Any]:
        return self._scaled(self.loop.run(args[: len(self.loop.inputs)]), args)

    def _scaled(self, sums: list[Any], args: list[Any]) -> list[Any]:
        """Run the scaling nodes on `sums`, the outputs of the loop or of one of its slices."""
        values = {value: formula(self.loop.axes, value, []) for value in self.formulas}
        values.update(zip([*self.inputs, *self.loop.outputs], [*args, *sums], strict=True))
        run_nodes(self.graph, self.scaling, values)
        return [values[value] for value in self.outputs]

    def _jvp(self, args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        varied = _varied_positions(tangents)
        # A gradient of zeros is not the same as none: times an infinite derivative it is NaN.
        reached = flow_back(self.graph, [(self.scalar, UNKNOWN)], self.region.mappings)
        needed = [at for at in varied if reached[self.inputs[at]]]
        loop = functools.partial(self._with_gradients, varied=needed)
        outputs, gradients = _sealed(loop)(list(args))
        changes = self._other_tangents(list(args), tangents, varied, outputs)
        scalar = self.outputs.index(self.scalar)
        pairs = zip(gradients, (tangents[at] for at in needed), strict=True)
        slopes = (jnp.sum(in_sum_dtype(gradient) * in_sum_dtype(v)) for gradient, v in pairs)
        terms = (slope.astype(outputs[scalar].dtype) for slope in slopes)
        changes[scalar] = sum(terms, start=jnp.zeros_like(outputs[scalar])) / self.cotangent
        return outputs, changes

    def _with_gradients(self, args: list[Any], varied: list[int]) -> tuple[list[Any], list[Any]]:
        loop, count = self.loop, len(self.loop.outputs)

        def one_slice(window: Window, pieces: list[Any]) -> list[Any]:
            def term(chosen: list[Any]) -> Any:
                operands = replaced(pieces, varied, chosen)
                made = loop.one_slice(window, operands[: len(loop.inputs)])
                scalar = self._scaled(made, operands)[self.outputs.index(self.scalar)]
                return scalar * self.cotangent, made

            gradients, made = jax.grad(term, has_aux=True)([pieces[at] for at in varied])
            return [*made, *gradients]

        dims = dict(enumerate(loop.input_dims))
        states = [Partial.SUM if dims.get(at) is None else dims[at] for at in varied]
        types = [jax.typeof(args[at]).to_ct_aval() for at in varied]
        made = loop.over_slices(
            one_slice, args, [*loop.output_states, *states], [*loop.types(loop.outputs), *types]
        )
        rounded = [total.astype(t.dtype) for total, t in zip(made[count:], types, strict=True)]
        # The wider sums are freed here, rather than whenever their readers come to run.
        if any(g.dtype != total.dtype for g, total in zip(rounded, made[count:], strict=True)):
            rounded = barrier(rounded)
        return self._scaled(loop.finished(made[:count]), args), rounded

    def _other_tangents(
        self, args: list[Any], tangents: Sequence[Any], varied: list[int], outputs: list[Any]
    ) -> list[Any]:
        """The tangents of other results, such as metrics. If unused, they are dead code."""
        others = (v for v in self.outputs if v != self.scalar and is_inexact(self.graph.avals[v]))
        reached = flow_back(self.graph, [(v, UNKNOWN) for v in others], self.region.mappings)
        if not any(reached[self.inputs[at]] for at in varied):
            return [
                jnp.zeros_like(x) if is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0)
                for x in outputs
            ]
        return jvp_in(self._outputs, args, tangents)[1]


def _sealed(fun: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Hide `fun` from JAX's partial evaluation, which would inline the checkpoints within it."""

    # Under `jax_remat3`, JAX cannot transpose a barrier that is given a tangent of zeros.
    def jvp(primals: Sequence[Any], changes: Sequence[Any]) -> tuple[Any, Any]:
        (args,), (tangents,) = primals, changes
        return jvp_in(fun, args, tangents)

    sealed = jax.custom_jvp(fun)
    sealed.defjvp(jvp, symbolic_zeros=True)
    return sealed


def with_known_results(
    fun: Callable[[list[Any]], Any], args: list[Any], known: list[Any], *, has_rules: bool
) -> Any:
    """Return `known`, which equals `fun(args)`, and run `fun` only for its derivative. `has_rules`
    says that `fun` has custom derivatives of the user's. Its forward pass then stays in the jaxpr,
    for the compiler to drop, so that a second derivative uses those rules' forward functions, as it
    does in plain JAX."""

    def jvp(primals: Sequence[Any], changes: Sequence[Any]) -> tuple[Any, Any]:
        made, tangents = jvp_in(fun, primals[0], changes[0])
        return with_derivative_of(primals[1], made) if has_rules else results(*primals), tangents

    results = jax.custom_jvp(lambda args, known: known)
    results.defjvp(jvp, symbolic_zeros=True)
    return results(args, known)


def _varied_positions(tangents: Sequence[Any]) -> list[int]:
    return [at for at, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]


def jvp_in(
    fun: Callable[[list[Any]], Any], args: list[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """Take `jax.jvp` of `fun` in only those `args` whose tangents are not symbolic zeros."""
    varied = _varied_positions(tangents)
    chosen, changes = ([side[at] for at in varied] for side in (args, tangents))
    return jax.jvp(lambda xs: fun(replaced(args, varied, xs)), [chosen], [changes])
