"""Whether an operation's derivative is linear in its cotangent, in floating point too.

Slicing gives a weight's cotangent to an operation in parts, and an early gradient gives it at
another scale. JAX's own derivatives allow both. A rule that clips the cotangent does not, and nor
does rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_coarse, is_inexact
from jaxckpt._graph import custom
from jaxckpt._graph.control_flow import ADAPTERS, ShardMap
from jaxckpt._graph.equations import communicates, equations, runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.held import HELD
from jaxckpt._graph.primitives import Trait, primitive_named

# Primitives that do nothing to a cotangent but what the operations within them do.
_WRAPPERS = frozenset(
    {name for name, adapter in ADAPTERS.items() if adapter is not ShardMap}
    | {"optimization_barrier", *HELD, *custom.CUSTOM_DERIVATIVES}
)
# Primitives with a transpose of the user's own. The last two are a `custom_vjp` that the rule of a
# `custom_jvp` has differentiated.
_OWN_TRANSPOSES = frozenset({"linear_call", "custom_lin", "call_hi_primitive_linearized"})
_WIDE_RANGE = frozenset(np.dtype(kind) for kind in (jnp.bfloat16, "float32", "float64"))
# The file and the first line of each function that `has_linear_vjp` marks.
_LINEAR_FUNCTIONS: set[tuple[str, int]] = set()

F = TypeVar("F", bound=Callable[..., Any])


def has_linear_vjp(function: F) -> F:
    """Mark a function of ours whose `custom_vjp` rule is linear, so that each slice may run it. A
    jaxpr keeps only where a function was defined, so the mark is that file and line."""
    _LINEAR_FUNCTIONS.add((function.__code__.co_filename, function.__code__.co_firstlineno))
    return function


class Linearity(NamedTuple):
    in_parts: bool  # Each slice may run the operation, and the cotangents may be summed afterwards.
    # The derivative may be taken at a guess of the cotangent, and scaled afterwards. That fails in
    # float16, where a cotangent needs the loss scale, and where other devices' cotangents come in.
    at_any_scale: bool


def linearity(eqn: JaxprEqn) -> Linearity:
    if runs_once(eqn) or not all(map(_is_known, equations(eqn))):
        return Linearity(in_parts=False, at_any_scale=False)
    eqns = list(with_rules(eqn))
    in_parts = not any(map(distorts_cotangents, eqns))
    variables: list[Any] = [var for inner in eqns for var in (*inner.invars, *inner.outvars)]
    floats = {var.aval.dtype for var in variables if is_inexact(var.aval)}
    local = not any(map(communicates, eqns))
    return Linearity(in_parts, at_any_scale=in_parts and local and floats <= _WIDE_RANGE)


def needs_whole_cotangent(node: Node) -> bool:
    """Whether the derivative of `node` may give another result if its cotangent comes in terms."""
    operands: list[Any] = node.eqn.invars
    if any(is_inexact(var.aval) and is_coarse(var.aval.dtype) for var in operands):
        return True
    if node.name != "custom_vjp_call":
        return any(map(distorts_cotangents, with_rules(node.eqn)))
    rules = custom.rules(node) if distorts_cotangents(node.eqn) else None
    if not rules:
        return rules is not None
    cotangents = rules[1].inputs[len(rules[1].inputs) - len(custom.differentiable(node)[1]) :]
    return not _is_linear(rules[1], cotangents)


def _is_linear(graph: Graph, inputs: Sequence[int]) -> bool:
    """Whether each output is zero or linear in `inputs`, as far as the registry shows."""
    linear = set(inputs)
    zeros = {
        v for v, x in graph.constants.items() if not isinstance(x, jax.Array) and not np.any(x)
    }
    for node in graph.nodes:
        given = tuple(at for at, value in enumerate(node.inputs) if value in linear)
        if not given:
            if Trait.KEEPS_CONSTANTS in node.primitive.traits and node.inputs[0] in zeros:
                zeros.update(node.outputs)
            continue
        is_masked = node.name == "select_n" and (linear | zeros).issuperset(node.inputs[1:])
        if not (is_masked or given in node.primitive.sums) or distorts_cotangents(node.eqn):
            return False
        if not is_inexact(graph.avals[node.outputs[0]]):
            return False
        linear.update(node.outputs)
    return (linear | zeros).issuperset(graph.outputs)


def _is_known(eqn: JaxprEqn) -> bool:
    name = _compat.name_of(eqn)
    return name in _WRAPPERS or Trait.PURE in primitive_named(name).traits


def with_rules(eqn: JaxprEqn, seen: frozenset[str] = frozenset()) -> Iterator[JaxprEqn]:
    """Every equation in `eqn` and in the rules of its `custom_jvp`s, which may call themselves."""
    for inner in equations(eqn):
        yield inner
        if _compat.name_of(inner) == "custom_jvp_call":
            function = _compat.function_of(inner).func_src_info
            rules = [] if function in seen else custom.rules(Node(inner, (), (), inner.source_info))
            for node in (node for rule in rules for node in rule.nodes):
                yield from with_rules(node.eqn, seen | {function})


def distorts_cotangents(eqn: JaxprEqn) -> bool:
    name = _compat.name_of(eqn)
    results: list[Any] = [var.aval for var in eqn.outvars]
    if name == "custom_vjp_call":
        function = _compat.function_of(eqn)
        return (function.func_filename, function.func_lineno) not in _LINEAR_FUNCTIONS
    if name == "convert_element_type":
        return is_coarse(results[0].dtype)
    if name == "reduce_precision":
        own = jnp.finfo(results[0].dtype)
        return eqn.params["mantissa_bits"] < own.nmant or eqn.params["exponent_bits"] < own.nexp
    if name == "custom_linear_solve":  # An iterative solver stops by the size of what is left.
        return any(inner.primitive.name == "while" for inner in equations(eqn))
    return name in _OWN_TRANSPOSES
