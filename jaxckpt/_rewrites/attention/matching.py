"""Recognizing attention by what it computes.

Starting from a matmul that may be the scores, each value that depends on it gets a `Role`. If each
node on the way has a rule, and all paths end in one matmul with the values, the nodes are
attention. Any other reader of those values, such as dropout or a metric, prevents the match.
"""

import enum
import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxckpt import _compat
from jaxckpt._graph import custom
from jaxckpt._graph.axis_rules import other_dims
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._rewrites.attention.formulas import CAST, INPUT, Formula
from jaxckpt._rewrites.attention.layouts import (
    Dimension,
    Layout,
    NotAttentionError,
    Refinement,
    axes_in,
    joined,
    new_layout,
    reshaped,
    shape_of,
    size_of,
)
from jaxckpt._rewrites.attention.masks import IDENTITIES, Operand, Operands, Scope, only_reshapes

FLOATS = tuple(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))
# Shorter attention gains nothing by tiles. With narrow heads, scores fill the memory sooner.
_LEAST_QUERIES, _LEAST_KEYS, _ENOUGH_KEYS, _KEYS_PER_DEPTH = 128, 256, 512, 8
_LONGEST_FORMULA = 200


class Role(enum.Enum):
    SCORES = enum.auto()
    SHIFT = enum.auto()  # One number for each row, such as its maximum. A softmax cancels it.
    SHIFTED = enum.auto()
    TERMS = enum.auto()  # The exponentials of the shifted scores.
    TOTAL = enum.auto()
    INVERSE = enum.auto()
    LOG_TOTAL = enum.auto()
    LOG_SUM_EXP = enum.auto()
    LOG_WEIGHTS = enum.auto()
    WEIGHTS = enum.auto()


_STEPS_OF_SOFTMAX: dict[tuple[Any, ...], Role] = {
    ("sub", Role.SCORES, Role.SHIFT): Role.SHIFTED,
    ("sub", Role.SHIFTED, Role.SHIFT): Role.SHIFTED,
    ("exp", Role.SHIFTED): Role.TERMS,
    ("div", Role.TERMS, Role.TOTAL): Role.WEIGHTS,
    ("mul", Role.TERMS, Role.INVERSE): Role.WEIGHTS,
    ("mul", Role.INVERSE, Role.TERMS): Role.WEIGHTS,
    ("abs", Role.TOTAL): Role.TOTAL,
    ("log", Role.TOTAL): Role.LOG_TOTAL,
    ("add", Role.LOG_TOTAL, Role.SHIFT): Role.LOG_SUM_EXP,
    ("add", Role.SHIFT, Role.LOG_TOTAL): Role.LOG_SUM_EXP,
    ("sub", Role.SHIFTED, Role.LOG_TOTAL): Role.LOG_WEIGHTS,
    ("sub", Role.SCORES, Role.LOG_SUM_EXP): Role.LOG_WEIGHTS,
    ("exp", Role.LOG_WEIGHTS): Role.WEIGHTS,
}
# Which operands of each primitive may be the scores. `reach.py` needs it to be monotonic in those.
_ON_SCORES: dict[str, tuple[int, ...]] = dict.fromkeys(("add", "sub", "mul", "max", "min"), (0, 1))
_ON_SCORES |= dict.fromkeys((CAST, "div", "neg", "tanh", "logistic"), (0,))
_ON_SCORES |= {"select_n": (1, 2), "clamp": (1,)}


class _State(NamedTuple):
    role: Role
    layout: Layout
    scores: Formula | None = None  # The formula on the first product. A shift has none.
    shift: Hashable = None  # Equal for equal shifts.
    weights: Formula | None = None  # The formula on the softmax.


class LaidOut(NamedTuple):
    """A value of the graph, and what each of its dimensions stands for."""

    value: int
    layout: Layout


class Match(NamedTuple):
    """Attention, in a graph. `batch`, `queries` and `keys` are the dimensions of its scores."""

    nodes: frozenset[int]  # From the first product to the second.
    query: LaidOut
    key: LaidOut
    value: LaidOut
    result: LaidOut
    operands: list[Operand]
    scores: Formula
    weights: Formula
    batch: Layout
    queries: Dimension
    keys: Dimension
    depth: Dimension
    value_depth: Dimension
    refinement: Refinement

    @property
    def scores_layout(self) -> Layout:
        return *self.batch, self.queries, self.keys


def may_be_scores(graph: Graph, node: Node, *, short: bool) -> bool:
    """Whether `node` may make scores, by shapes alone. `short` admits rows too short to tile."""
    return node.name == "dot_general" and any(_is_long(graph, node, x, short) for x in (0, 1))


def _is_long(graph: Graph, node: Node, side: int, short: bool) -> bool:
    """Whether a product has enough queries and keys, if its operand `side` is the queries."""
    query, key = (graph.avals[node.inputs[each]].shape for each in (side, 1 - side))
    depth = math.prod(query[dim] for dim in node.params["dimension_numbers"][0][side])
    queries = math.prod(query[dim] for dim in _free_dims(node, side))
    keys = math.prod(key[dim] for dim in _free_dims(node, 1 - side))
    least_keys = max(_LEAST_KEYS, min(_KEYS_PER_DEPTH * depth, _ENOUGH_KEYS))
    return queries >= _LEAST_QUERIES and keys >= (_LEAST_QUERIES if short else least_keys)


def matches(scope: Scope, takes_short: Callable[[Match], bool] | None) -> Iterator[Match]:
    """Find each attention in a graph. `takes_short` says which ones with short rows count too."""
    graph, taken, short = scope.graph, set[int](), takes_short is not None
    for at, node in enumerate(graph.nodes):
        for side in (0, 1) if may_be_scores(graph, node, short=short) and at not in taken else ():
            try:
                _require(_is_long(graph, node, side, short))
                match = _Matcher(scope, at, side).match()
            except NotAttentionError:
                continue
            is_wanted = _is_long(graph, node, side, False) or (takes_short and takes_short(match))
            if is_wanted and taken.isdisjoint(match.nodes):
                taken |= match.nodes
                yield match
                break


def _require(condition: object) -> None:
    if not condition:
        raise NotAttentionError


def _is_plain(aval: Any) -> bool:
    """Whether a type is a nonempty array of ordinary floats, and not explicitly sharded."""
    return aval.dtype in FLOATS and not any(aval.sharding.spec) and aval.size > 0


def _free_dims(node: Node, side: int) -> list[int]:
    operand: Any = node.eqn.invars[side].aval
    return other_dims(operand.ndim, *(pair[side] for pair in node.params["dimension_numbers"]))


def _operand_layout(node: Node, side: int, summed: Layout, batch: Layout, free: Layout) -> Layout:
    contracted, batched = (pair[side] for pair in node.params["dimension_numbers"])
    dims = (*contracted, *batched, *_free_dims(node, side))
    by_dim = dict(zip(dims, (*summed, *batch, *free), strict=True))
    return tuple(by_dim[dim] for dim in sorted(by_dim))


class _Matcher:
    """Tries to match attention from the product at `at`, with the queries as its operand `side`."""

    def __init__(self, scope: Scope, at: int, side: int) -> None:
        self.scope, self.first = scope, at
        graph, node = scope.graph, scope.graph.nodes[at]
        _require(all(_is_plain(graph.avals[value]) for value in (*node.inputs, *node.outputs)))
        (contracted, _), (batched, _) = node.params["dimension_numbers"]
        self.layout = layout = new_layout(graph.avals[node.outputs[0]].shape)
        middle = len(batched) + len(_free_dims(node, 0))
        batch, free = layout[: len(batched)], (layout[len(batched) : middle], layout[middle:])
        depths = [graph.avals[node.inputs[0]].shape[dim] for dim in contracted]
        self.depth = new_layout(depths, first_axis=len(layout))
        self.query, self.key = (
            LaidOut(node.inputs[each], _operand_layout(node, each, self.depth, batch, free[each]))
            for each in (side, 1 - side)
        )
        # The queries' other dimensions are groups, which share their keys, unless they are a grid.
        longest, self.keys = max(free[side], key=size_of), joined(free[1 - side])
        self.queries = longest if size_of(longest) >= _LEAST_QUERIES else joined(free[side])
        self.operands = Operands()

    def match(self) -> Match:
        graph = self.scope.graph
        (product,) = graph.nodes[self.first].outputs
        scores = Formula(INPUT, graph.avals[product].dtype)
        states = {product: _State(Role.SCORES, self.layout, scores)}
        nodes = self._give_states(self.scope, states)
        products = [at for at in nodes if graph.nodes[at].name == "dot_general"]
        _require(products == nodes[-1:] and products and states.keys().isdisjoint(graph.outputs))
        return self._with_values(graph.nodes[nodes[-1]], states, frozenset({self.first, *nodes}))

    def _give_states(self, scope: Scope, states: dict[int, _State]) -> list[int]:
        """Add each value that depends on `states` to it, stopping at matmuls. Return the nodes."""
        graph, nodes = scope.graph, list[int]()
        due = sorted({at for value in states for at in graph.readers.get(value, ())})
        while due:
            if (at := heapq.heappop(due)) in nodes[-1:]:
                continue
            nodes.append(at)
            if (node := graph.nodes[at]).name != "dot_general":
                _require(len(node.outputs) == 1)
                given = list(map(states.get, node.inputs))
                states[node.outputs[0]] = self._state(scope, node, given)
                for reader in graph.readers.get(node.outputs[0], ()):
                    heapq.heappush(due, reader)
        return nodes

    def _state(self, scope: Scope, node: Node, given: list[_State | None]) -> _State:
        name, result = node.name, scope.graph.avals[node.outputs[0]]
        first = next(filter(None, given))
        if _compat.normalizer_in(node.eqn):  # JAX's own, whose rule is the true derivative.
            return self._within(scope, node, given)
        if name in IDENTITIES:
            return first
        if node.primitive.is_elementwise:
            return self._elementwise(scope, node, given)
        if name in ("reduce_max", "reduce_sum"):
            return self._reduced(scope, node, first)
        return first._replace(layout=_moved(node, first.layout, result.shape))

    def _within(self, scope: Scope, node: Node, given: list[_State | None]) -> _State:
        body = custom.primal(node)
        inner = Scope(body, scope, dict(zip(body.inputs, node.inputs, strict=True)))
        states = {value: state for value, state in zip(body.inputs, given, strict=True) if state}
        self._give_states(inner, states)
        _require(body.outputs[0] in states)
        _require(all(each.scope is not inner for each in self.operands.found))
        return states[body.outputs[0]]

    def _reduced(self, scope: Scope, node: Node, state: _State) -> _State:
        axes, layout = node.params["axes"], state.layout
        _require(shape_of(layout) == scope.graph.avals[node.inputs[0]].shape)
        self._require_keys([layout[dim] for dim in axes])
        rest = tuple(each for dim, each in enumerate(layout) if dim not in axes)
        if node.name == "reduce_max" and state.role in (Role.SCORES, Role.SHIFTED):
            return _State(Role.SHIFT, rest, shift=(scope, node.outputs[0]))
        _require((node.name, state.role) == ("reduce_sum", Role.TERMS))
        return state._replace(role=Role.TOTAL, layout=rest)

    def _require_keys(self, dimensions: Sequence[Dimension]) -> None:
        _require(axes_in(dimensions) == axes_in([self.keys]))
        _require(size_of(joined(dimensions)) == size_of(self.keys))

    def _elementwise(self, scope: Scope, node: Node, given: list[_State | None]) -> _State:
        result, states = scope.graph.avals[node.outputs[0]], list(filter(None, given))
        layout = max((state.layout for state in states), key=lambda each: size_of(joined(each)))
        for state in states:
            _require(all(a in ((), b) for a, b in zip(state.layout, layout, strict=True)))
        is_full = shape_of(layout) == result.shape  # No operand varies where the states do not.
        if all(state.role is Role.SHIFT for state in states):
            _require(is_full or None not in given)
            return _State(Role.SHIFT, layout, shift=(scope, node.outputs[0]))
        _require(_is_plain(result))
        if node.name == CAST and states[0].role not in (Role.SCORES, Role.WEIGHTS):
            return states[0]
        if role := _STEPS_OF_SOFTMAX.get((node.name, *(state and state.role for state in given))):
            return _step_of_softmax(role, layout, result.dtype, states)
        _require(len(states) == 1 and is_full)
        args = [
            None if state else self.operands.formula(scope, value, layout)
            for value, state in zip(node.inputs, given, strict=True)
        ]
        return _with_others(node, states[0], args)

    def _with_values(self, node: Node, states: dict[int, _State], nodes: frozenset[int]) -> Match:
        graph = self.scope.graph
        _require(sum(value in states for value in node.inputs) == 1)
        _require(all(_is_plain(graph.avals[value]) for value in (*node.inputs, *node.outputs)))
        side = int(node.inputs[1] in states)
        state, values = states[node.inputs[side]], node.inputs[1 - side]
        _require(state.role is Role.WEIGHTS)
        _require(shape_of(state.layout) == graph.avals[node.inputs[side]].shape)
        assert state.scores and state.weights

        dims = (*(pair[side] for pair in node.params["dimension_numbers"]), _free_dims(node, side))
        summed, batch, free = (tuple(state.layout[dim] for dim in each) for each in dims)
        self._require_keys(summed)
        _require(axes_in(batch).isdisjoint(axes_in([self.queries])))
        depths = [graph.avals[values].shape[dim] for dim in _free_dims(node, 1 - side)]
        depth = new_layout(depths, first_axis=len(self.layout) + len(self.depth))
        value = LaidOut(values, _operand_layout(node, 1 - side, summed, batch, depth))
        result = LaidOut(node.outputs[0], (*batch, *((*depth, *free) if side else (*free, *depth))))

        operands = list(self.operands.found)
        for index in state.weights.operands() - state.scores.operands():  # Such as a dropout mask.
            axes = axes_in(operands[index].layout)
            _require(any(axes.isdisjoint(axes_in([each])) for each in (self.queries, self.keys)))
        arrays: list[LaidOut | Operand] = [self.query, self.key, value, result, *operands]
        refinement = Refinement(each.layout for each in arrays)
        own = axes_in([self.queries, self.keys])
        digits = [digit for digit in refinement.digits(self.layout) if digit.axis not in own]
        return Match(
            nodes,
            self.query,
            self.key,
            value,
            result,
            operands,
            state.scores,
            state.weights,
            batch=tuple((digit,) for digit in digits),
            queries=self.queries,
            keys=self.keys,
            depth=joined(self.depth),
            value_depth=joined(depth),
            refinement=refinement,
        )


def _moved(node: Node, layout: Layout, shape: Sequence[int]) -> Layout:
    """The layout after `node`, which must be one that only rearranges."""
    if node.name == "transpose":
        return tuple(layout[dim] for dim in node.params["permutation"])
    if node.name == "broadcast_in_dim":
        sources = dict(zip(node.params["broadcast_dimensions"], layout, strict=True))
        return tuple(sources.get(dim, ()) for dim in range(len(shape)))
    _require(only_reshapes(node))
    if (moved := reshaped(layout, shape)) is None:
        raise NotAttentionError
    return moved


def _step_of_softmax(role: Role, layout: Layout, dtype: Any, states: Sequence[_State]) -> _State:
    """The state after one step of a softmax. All `states` must share their scores and shift."""
    scores, shifts = {x.scores for x in states} - {None}, {x.shift for x in states} - {None}
    if role is Role.SHIFTED and states[0].shift:
        shifts = {tuple(x.shift for x in states)}
    _require(len(scores) == len(shifts) == 1)
    state = _State(role, layout, scores.pop(), shifts.pop())
    return state._replace(weights=Formula(INPUT, dtype)) if role is Role.WEIGHTS else state


def _with_others(node: Node, state: _State, args: list[Formula | None]) -> _State:
    """The state after a node whose other operands are masks or numbers. In `args`, None stands in
    the place of the operand that has `state`."""
    name, position = node.name, args.index(None)
    numbers = [arg and arg.number() for arg in args] if state.role is not Role.SCORES else []

    def applied_to(formula: Formula | None) -> Formula:
        assert formula
        return Formula.of(node, [formula if arg is None else arg for arg in args])

    if state.role is Role.SCORES:
        assert state.scores
        _require(position in _ON_SCORES.get(name, ()))
        _require(sum(1 for _ in state.scores.parts()) < _LONGEST_FORMULA)
        return state._replace(scores=applied_to(state.scores))
    if state.role is Role.TOTAL:
        is_reciprocal = name == "integer_pow" and node.params["y"] == -1
        _require(is_reciprocal or (name == "div" and numbers == [1, None]))
        return state._replace(role=Role.INVERSE)
    zeroes = name == "select_n" and len(args) == 3 and position > 0 and numbers[3 - position] == 0
    if state.role is Role.WEIGHTS:
        _require(zeroes or name in ("mul", CAST))
        return state._replace(weights=applied_to(state.weights))
    # `softmax(where=)` zeroes terms whose scores it has set to minus infinity.
    scores = state.scores
    assert scores
    _require(state.role is Role.TERMS and zeroes and scores.name == "select_n")
    _require(scores.args[0] == args[0] and scores.args[3 - position].number() == -jnp.inf)
    return state
