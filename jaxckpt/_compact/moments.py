"""Which leaves of an optimizer's state are moments, and which of those are never negative.

A moment starts from a constant, is made from the gradient and from its own last value, and is read
by the updates. That leaves out copies and averages of the weights, which need all their digits.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt._compact.codes import NEVER_NEGATIVE, SIGNED
from jaxckpt._graph.control_flow import Cond, Scan
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.held import While
from jaxckpt._graph.opened import opened_graph
from jaxckpt._graph.primitives import Trait

_GRADIENT = -1  # Among sources, which are otherwise positions in the state.
_ROOTS = frozenset({"sqrt", "rsqrt", "log", "pow"})
_MAGNITUDES = frozenset({"abs", "square", "exp", "exp2", "logistic", "sqrt", "rsqrt"})
_KEEP_SIGN = frozenset(
    {"add", "add_any", "mul", "div", "min", "pow", "integer_pow", "reduce_sum", "reduce_max"}
    | {"reduce_min", "convert_element_type", "copy", "concatenate", "pvary", "reshard"}
)


class _Fact(NamedTuple):
    """What is known of a value. A number that no gradient or moment reaches, such as a decay rate,
    is taken not to be negative, unless it is a negative constant or has been negated."""

    sources: frozenset[int] = frozenset()
    may_be_negative: bool = False
    has_gradients_sign: bool = False  # The gradient reaches it other than by its magnitude.

    def __or__(self, other: "_Fact") -> "_Fact":
        return _Fact._make(map(operator.or_, self, other))


def constant_results(start: Any) -> list[bool]:
    """For each result of the jaxpr `start`, whether it is one number that no input decides."""
    graph = opened_graph(start)
    found = {value for value, x in graph.constants.items() if np.ndim(x) == 0}
    for node in graph.nodes:
        keeps = node.primitive.is_elementwise or Trait.KEEPS_CONSTANTS in node.primitive.traits
        found.update(node.outputs if keeps and found.issuperset(node.inputs) else ())
    return [value in found for value in graph.outputs]


def kinds_of_moments(update: Any, count: int, candidates: Collection[int]) -> dict[int, np.dtype]:
    """The dtype of the codes for each moment among `candidates`, by its position in the state.
    `update` is a jaxpr from `count` gradients, the state and more, to updates and the state."""
    graph = opened_graph(update)
    sized = {
        at for at in range(len(graph.outputs) - count) if graph.avals[graph.inputs[count + at]].ndim
    }

    def follow(positive: Collection[int]) -> tuple[list[_Fact], set[frozenset[int]]]:
        given = [_Fact(frozenset([_GRADIENT]), True, True)] * count
        given += [
            _Fact(frozenset([at]), at not in positive) if at in sized else _Fact()
            for at in range(len(graph.outputs) - count)
        ]
        given += [_Fact(may_be_negative=True)] * (len(graph.inputs) - len(given))
        return _facts(graph, given, roots := set[frozenset[int]]()), roots

    positive = set(sized)
    while True:  # By induction: if these are not negative before a step, they are not after it.
        facts, roots = follow(positive)
        if not (refuted := {at for at in positive if facts[count + at].may_be_negative}):
            break
        positive -= refuted
    read = set[int]().union(*(fact.sources for fact in facts[:count]))
    moments = {
        at for at in read.intersection(candidates) if {at, _GRADIENT} <= facts[count + at].sources
    }
    # A moment of the gradient's magnitude that alone feeds a root cannot be negative, as in Yogi.
    # Any other that feeds one stays unquantized, since rounding could make the operand negative.
    for sources in roots:
        found = sources & sized
        if len(found) == 1 and not facts[count + min(found)].has_gradients_sign:
            positive |= found
        else:
            moments -= found
    return {at: NEVER_NEGATIVE if at in positive else SIGNED for at in sorted(moments)}


def _facts(graph: Graph, given: Sequence[_Fact], roots: set[frozenset[int]]) -> list[_Fact]:
    """The facts of the graph's results. `roots` gains the sources of each root, power or logarithm
    whose operand may be negative."""
    facts = dict(zip(graph.inputs, given, strict=True))
    for value, x in graph.constants.items():
        is_number = not isinstance(x, jax.Array) and np.ndim(x) == 0 and np.isrealobj(x)
        facts[value] = _Fact(may_be_negative=bool(x < 0) if is_number else np.ndim(x) > 0)
    for node in graph.nodes:
        operands = [facts[value] for value in node.inputs]
        is_root = node.name in _ROOTS and graph.avals[node.outputs[0]].ndim
        if is_root and operands[0].may_be_negative:
            roots.add(operands[0].sources)
        facts.update(zip(node.outputs, _results(node, operands, roots), strict=True))
    return [facts[value] for value in graph.outputs]


def _results(node: Node, operands: list[_Fact], roots: set[frozenset[int]]) -> list[_Fact]:
    if isinstance(node.flow, Cond) and node.bodies:
        branches = [_facts(body, operands[1:], roots) for body in node.bodies]
        return [functools.reduce(operator.or_, each) for each in zip(*branches, strict=True)]
    if node.name == "while":
        loop = While(node)
        fixed = operands[node.params["cond_nconsts"] : loop.first_carry]
        return _settled(
            opened_graph(loop.jaxprs[1]), (fixed, operands[loop.first_carry :], []), roots
        )
    if isinstance(node.flow, Scan):
        return _settled(node.bodies[0], node.flow.split(operands), roots)
    if node.name == "select_n":  # As with a `cond`, the predicate does not count as a source.
        return [functools.reduce(operator.or_, operands[1:])]
    sources = frozenset[int]().union(*(fact.sources for fact in operands))
    is_signed = _may_be_negative(node, operands, sources)
    has_gradients_sign = is_signed and any(fact.has_gradients_sign for fact in operands)
    return [_Fact(sources, is_signed, has_gradients_sign)] * len(node.outputs)


def _settled(body: Graph, operands: Sequence[list[_Fact]], roots: Any) -> list[_Fact]:
    """The facts of a loop's results, after any number of trips."""
    fixed, carry, rows = operands
    while True:
        made = _facts(body, [*fixed, *carry, *rows], roots)
        if (wider := list(map(operator.or_, carry, made))) == carry:
            return [*carry, *made[len(carry) :]]
        carry = wider


def _may_be_negative(node: Node, operands: list[_Fact], sources: frozenset[int]) -> bool:
    signs = [fact.may_be_negative for fact in operands]
    is_even = node.name == "integer_pow" and node.params["y"] % 2 == 0
    if node.name in _MAGNITUDES or is_even or (node.name == "mul" and len(set(node.inputs)) == 1):
        return False
    if node.name == "max":
        return all(signs)
    if node.name in _KEEP_SIGN or Trait.REARRANGES in node.primitive.traits:
        return any(signs)
    is_number = not sources and all(getattr(x.aval, "ndim", 0) == 0 for x in node.eqn.outvars)
    return not is_number or node.name == "neg" or any(signs)
