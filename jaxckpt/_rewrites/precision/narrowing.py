"""Running a loss in 16 bits from where its wide batch meets its narrow weights.

Traced on a float32 batch, JAX promotes everything that follows to float32. This undoes that:

- A product of the batch and the weights, or of what came from both, takes and makes narrow values.
- From there on an operation runs narrow if it makes an activation: see `demand.py`.
- All else runs as it was traced. So does what the model itself widens, away from the batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._graph import custom
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._rewrites.precision.demand import (
    MAY_BE_NARROW,
    VIEWS,
    activations,
    has_product,
    is_layer,
    of_results,
)

_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class Kind(NamedTuple):
    """Where a value comes from. Two kinds join field by field."""

    of_batch: bool = False  # The value is wide because the batch is.
    of_weights: bool = False  # The value depends on one that was traced narrow, as weights are.
    is_kept: bool = False  # The value is a wide weight, or `keep_precision` names it.
    is_narrowed: bool = False  # The value was traced wide, and its array is narrow.


NARROWED = Kind(of_batch=True, of_weights=True, is_narrowed=True)


@dataclasses.dataclass(eq=False)
class _Tagged:
    """An array of the narrowed run, with what is known of where it comes from."""

    array: Any
    kind: Kind
    aval: Any  # The type that the value was traced with.
    original: Any = None  # The narrow array of which the value is only a wide copy.
    number: float | None = None  # The value's one constant, if it has no other entry.
    is_product: bool = False  # The value comes from a product through narrow operations alone.

    @functools.cached_property
    def as_traced(self) -> Any:
        return _cast(self.array, self.aval.dtype) if self.kind.is_narrowed else self.array


class Narrowing:
    def __init__(self, dtype: Any) -> None:
        self._dtype = jnp.dtype(dtype)

    def is_wide(self, aval: Any) -> bool:
        return _is_float(aval) and aval.dtype.itemsize > self._dtype.itemsize

    def run(self, graph: Graph, arrays: Sequence[Any], kinds: Sequence[Kind]) -> list[Any]:
        """Run `graph` narrowed, and return its results in the dtypes that they were traced in."""
        results = self._run(graph, arrays, kinds, [False] * len(graph.outputs))
        return [x.as_traced for x in results]

    def _run(
        self, graph: Graph, arrays: Sequence[Any], kinds: Sequence[Kind], of_outputs: list[bool]
    ) -> list[_Tagged]:
        wanted = activations(graph, of_outputs)

        def wrapped(values: Sequence[int], items: Sequence[Any]) -> list[_Tagged]:
            pairs = zip(items, (graph.avals[value] for value in values), strict=True)
            return [x if isinstance(x, _Tagged) else self._constant(x, aval) for x, aval in pairs]

        def apply(at: int, operands: list[Any]) -> list[_Tagged]:
            node = graph.nodes[at]
            with node.context(scoped=False):
                return self._apply(node, wrapped(node.inputs, operands), wanted)

        avals = (graph.avals[value] for value in graph.inputs)
        inputs = list(map(self._value, arrays, kinds, avals))
        return wrapped(graph.outputs, run_graph(graph, inputs, apply))

    def _value(self, array: Any, kind: Kind, aval: Any) -> _Tagged:
        if getattr(aval, "dtype", None) == self._dtype:
            return _Tagged(array, Kind(of_weights=True), aval, original=array)
        return _Tagged(array, kind if _is_float(aval) else Kind(), aval)

    def _constant(self, array: Any, aval: Any) -> _Tagged:
        value = self._value(array, Kind(), aval)
        if self.is_wide(aval) and not aval.shape and not isinstance(array, jax.core.Tracer):
            value.number = float(np.asarray(array))
        return value

    def _apply(self, node: Node, operands: list[_Tagged], wanted: set[int]) -> list[_Tagged]:
        kinds = [x.kind for x in operands]
        has_narrowed = any(kind.is_narrowed for kind in kinds)
        is_activation = has_narrowed and not wanted.isdisjoint(node.outputs)
        if node.bodies:
            return self._run_bodies(node, operands, of_results(node, wanted))
        if node.name in custom.CUSTOM_DERIVATIVES and (
            found := self._custom(node, operands, [value in wanted for value in node.outputs])
        ):
            return found
        if is_layer(node) and self._meets_weights(node, operands):
            results = self._narrowed(node.with_params(preferred_element_type=self._dtype), operands)
            results[0].is_product = True
            return results
        if node.name == "convert_element_type" and has_narrowed:
            if self.is_wide(aval := node.eqn.outvars[0].aval):
                return [dataclasses.replace(operands[0], aval=aval)]
            return self._results(node, node.bind([operands[0].array]), Kind())
        if node.name in _COMPARISONS and has_narrowed and all(map(self._is_exact, operands)):
            return self._narrowed(node, operands)
        if is_activation and node.name in MAY_BE_NARROW and all(map(self._is_in_range, operands)):
            if node.name not in _ARITHMETIC or self._are_narrow_terms(operands):
                results = self._narrowed(node, operands)
                results[0].is_product = any(x.is_product for x in operands)
                return results
            arrays = [_cast(x, self._dtype) for x in node.bind([x.as_traced for x in operands])]
            return self._results(node, arrays, NARROWED)
        return self._as_traced(node, operands)

    def _meets_weights(self, node: Node, operands: list[_Tagged]) -> bool:
        factors, precision = operands[:2], node.params["precision"]
        is_default = precision is None or precision == (jax.lax.Precision.DEFAULT,) * 2
        are_floats = all(self.is_wide(x.aval) or x.original is not None for x in factors)
        if not (is_default and are_floats and any(self.is_wide(x.aval) for x in factors)):
            return False
        kind = _joined([x.kind for x in factors])
        if kind.is_kept or not kind.of_weights:
            return False
        if all(x.kind.of_weights for x in factors):
            return kind.of_batch
        # Integers and random numbers come to the weights as the batch does.
        is_direct = any(x.original is not None for x in factors)
        # A mask that weighs wide losses meets no weight.
        return (kind.of_batch or is_direct) and any(map(self._is_exact, factors))

    def _are_narrow_terms(self, operands: list[_Tagged]) -> bool:
        """Whether all operands are activations, constants or a layer's bias. A statistic or a count
        may be too large for 16 bits, and a normalization's gradients are sums that cancel."""
        is_biased = any(x.is_product for x in operands)
        return all(
            x.kind.is_narrowed or x.number is not None or (is_biased and x.original is not None)
            for x in operands
        )

    def _is_exact(self, x: _Tagged) -> bool:
        """Whether narrowing `x` changes nothing."""
        if x.number is not None:
            return self._rounded(x.number) == x.number
        return x.kind.is_narrowed or x.original is not None

    def _is_in_range(self, x: _Tagged) -> bool:
        """Whether `x` is no constant that would overflow or vanish, as a fill or an epsilon may."""
        if x.number is None or self._is_exact(x):
            return True
        return float(jnp.finfo(self._dtype).tiny) <= abs(self._rounded(x.number)) < np.inf

    def _rounded(self, number: float) -> float:
        with np.errstate(all="ignore"):
            return float(np.asarray(number).astype(self._dtype))

    def _narrow(self, x: _Tagged) -> Any:
        if x.original is not None:
            return x.original
        return _cast(x.array, self._dtype) if self.is_wide(x.aval) else x.array

    def _narrowed(self, node: Node, operands: list[_Tagged]) -> list[_Tagged]:
        return self._results(node, node.bind(list(map(self._narrow, operands))), NARROWED)

    def _results(self, node: Node, arrays: Sequence[Any], kind: Kind) -> list[_Tagged]:
        pairs = zip(arrays, node.eqn.outvars, strict=True)
        return [self._value(array, kind, var.aval) for array, var in pairs]

    def _as_traced(self, node: Node, operands: list[_Tagged]) -> list[_Tagged]:
        arrays = [x.kind.is_kept for x in operands if x.number is None and self.is_wide(x.aval)]
        kind = _joined([x.kind for x in operands])._replace(is_narrowed=False)
        kind = kind._replace(is_kept=kind.is_kept and all(arrays) and not kind.of_weights)
        results = self._results(node, node.bind([x.as_traced for x in operands]), kind)
        is_cast = node.name == "convert_element_type"
        if (is_cast or node.name in VIEWS) and len(operands) == 1 and self.is_wide(results[0].aval):
            original, results[0].number = operands[0].original, operands[0].number
            if original is not None:
                results[0].original = original if is_cast else node.bind([original])[0]
        return results

    def _as_kind(self, x: _Tagged, kind: Kind) -> Any:
        return self._narrow(x) if kind.is_narrowed else x.as_traced

    def _run_bodies(self, node: Node, operands: list[_Tagged], wanted: list[bool]) -> list[_Tagged]:
        """Rebuild control flow. A carry or result is narrow if it is an activation that may be."""
        own, carries = node.flow.own_operands, node.flow.carries
        given, made = [x.kind for x in operands], [Kind()] * len(node.outputs)

        def body(graph: Graph, *arrays: Any) -> list[Any]:
            results = self._run(graph, arrays, given[own:], wanted)
            for at, x in enumerate(results):
                kind = _joined([x.kind, made[at]])
                seen[at].append(kind._replace(is_narrowed=kind.is_narrowed and wanted[at]))
            return list(map(self._as_kind, results, made))

        def rebuilt() -> Sequence[Any]:
            bodies = [functools.partial(body, graph) for graph in node.bodies]
            return node.flow.rebuild(bodies, list(map(self._as_kind, operands, given)))

        while True:
            for index, at in enumerate(carries):
                given[at] = made[index] = _joined([given[at], made[index]])
            seen: list[list[Kind]] = [[] for _ in made]
            jax.eval_shape(rebuilt)
            after = [_joined([kind, *kinds]) for kind, kinds in zip(made, seen, strict=True)]
            if after == made:
                break
            made = after
        with node.context():
            return list(map(self._value, rebuilt(), made, (var.aval for var in node.eqn.outvars)))

    def _custom(self, node: Node, operands: list[_Tagged], wanted: list[bool]) -> list[_Tagged]:
        """Run a custom derivative and its rules narrowed, or return [] to leave it as traced."""
        given, primal = [x.kind for x in operands], custom.primal(node)
        varied, results = custom.differentiable(node)
        is_activation = any(wanted) and any(kind.is_narrowed for kind in given)
        # Given two dtypes, a rule that was written for one may return a cotangent in the other.
        is_mixed = any(operands[at].aval.dtype == self._dtype for at in varied)
        has_wide = any(self.is_wide(x.aval) for x in operands)
        is_wanted = is_activation or (has_wide and (is_mixed or has_product(primal)))
        if not (is_wanted and len(results) == len(node.outputs) and (rules := custom.rules(node))):
            return []
        made: list[Kind] = []

        def function(*arrays: Any) -> list[Any]:
            found = self._run(primal, arrays, given, wanted)
            made[:] = [x.kind for x in found]
            return [x.array for x in found]

        arrays = [x.array for x in operands]
        dtypes = [jnp.result_type(arrays[at]) for at in varied]
        jax.eval_shape(function, *arrays)
        rule = self._with_jvp if node.name == "custom_jvp_call" else self._with_vjp
        with node.context():
            found = rule(function, rules, _CustomCall(given, varied, made, wanted, dtypes))(*arrays)
        return list(map(self._value, found, made, (var.aval for var in node.eqn.outvars)))

    def _with_jvp(self, function: Callable[..., Any], rules: list[Graph], of: "_CustomCall") -> Any:
        def rule(arrays: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            kinds = [*of.given, *(of.given[at] for at in of.varied)]
            inputs = [*arrays, *(tangents[at] for at in of.varied)]
            found = self._run(rules[0], inputs, kinds, 2 * of.wanted)
            both = list(map(self._as_kind, found, 2 * of.made))
            return both[: len(of.made)], both[len(of.made) :]

        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(rule)
        return wrapped

    def _with_vjp(self, function: Callable[..., Any], rules: list[Graph], of: "_CustomCall") -> Any:
        count, kept = len(of.made), list[Kind]()

        def forward(*arrays: Any) -> tuple[Any, Any]:
            others = [True] * (len(rules[0].outputs) - count)
            found = self._run(rules[0], arrays, of.given, of.wanted + others)
            kept[:] = [x.kind for x in found[count:]]
            return list(map(self._as_kind, found, of.made)), [x.array for x in found[count:]]

        def backward(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
            wanted = [dtype == self._dtype for dtype in of.dtypes]
            found = self._run(rules[1], [*residuals, *cotangents], kept + of.made, wanted)
            made = map(_cast, (x.array for x in found), of.dtypes)
            by_position = dict(zip(of.varied, made, strict=True))
            return tuple(by_position.get(at) for at in range(len(of.given)))

        wrapped = jax.custom_vjp(function)
        wrapped.defvjp(forward, backward)
        return wrapped


class _CustomCall(NamedTuple):
    """The kinds of a custom derivative's operands and results, which its rules must keep to."""

    given: list[Kind]
    varied: list[int]  # The positions of the operands that have derivatives.
    made: list[Kind]
    wanted: list[bool]  # Which results are activations.
    dtypes: list[Any]  # The dtypes of the operands that have derivatives.


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)


def _joined(kinds: Sequence[Kind]) -> Kind:
    return Kind(*map(any, zip(Kind(), *kinds, strict=True)))


def _cast(array: Any, dtype: Any) -> Any:
    with np.errstate(all="ignore"):
        return jax.lax.convert_element_type(array, dtype)
