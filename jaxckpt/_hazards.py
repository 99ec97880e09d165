"""Which gradients would spoil a trained weight or its moments, as the optimizer's jaxpr shows.

Most optimizers propagate any NaN or infinity, so the gradient's norm decides whether to skip. Some
*mend* such a value (`optax.zero_nans`), and then only a trial of the update can tell.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_inexact, sum_dtype
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.control_flow import Cond
from jaxckpt._graph.equations import equations_of, runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._update import Norm, T, either

# Operations whose results are about as large as their operands.
_KEEP_SIZE = frozenset(
    {"add", "add_any", "sub", "neg", "abs", "conj", "reduce_sum", "copy", "convert_element_type"}
    | {"reshape", "transpose", "broadcast_in_dim", "squeeze", "concatenate"}
)
# Operations whose result is not finite if any operand is not.
_PROPAGATING = _KEEP_SIZE | {"mul", "square", "sqrt", "reduce_precision"}
_Join = Callable[[int, int], int]


@dataclasses.dataclass(frozen=True)
class Hazards:
    """How bad gradients affect an optimizer, by leaf position. The defaults assume nothing."""

    harmless: frozenset[int] = frozenset()  # Gradients that reach no trained weight.
    squared: frozenset[int] = frozenset()  # Gradients whose square reaches a weight or moment.
    unread: frozenset[int] = frozenset()  # Leaves of the optimizer's state that no update reads.
    may_mend: bool = True  # A gradient that is not finite may give an update that is.
    only_computes: bool = False  # No effect, callback or open-ended loop, which a NaN could upset.

    @classmethod
    def of(cls, update: Any, count: int, unchanged: Collection[int] = ()) -> "Hazards":
        """Analyse `update`, a jaxpr from `count` gradients, the state and any further inputs, to
        updates and the next state. The updates at `unchanged` are never applied."""
        jaxpr, _ = _compat.open_jaxpr(update)
        matters = [at < count and at not in unchanged for at in range(len(jaxpr.outvars))]
        while True:  # State that an update reads matters too, since an earlier call wrote it.
            _, is_read = dce_jaxpr(jaxpr, matters)
            more = [on or (at >= count and is_read[at]) for at, on in enumerate(matters)]
            if more == matters:
                break
            matters = more
        graph = build_graph(update)
        gradients = {value: 1 << at for at, value in enumerate(graph.inputs[:count])}

        def reaching(by_output: list[int]) -> frozenset[int]:
            reached = _union(itertools.compress(by_output, matters))
            return frozenset(at for at in range(count) if reached >> at & 1)

        harmless = frozenset(at for at in range(count) if not is_read[at])
        return cls(
            harmless,
            squared=reaching(_squared(graph, gradients)),
            unread=frozenset(at for at, on in enumerate(matters[count:]) if not on),
            may_mend=len(harmless | reaching(_spread(graph, gradients, operator.and_))) < count,
            only_computes=not any(
                runs_once(eqn) or eqn.primitive.name in ("while", "pure_callback")
                for eqn in equations_of(update)
            ),
        )

    def suspects(self, norm: Norm, leaves: dict[int, Any], is_clipped: bool) -> jax.Array:
        """For each of the `leaves` that `norm` covers, whether it may spoil the update: it is not
        finite, or the optimizer would square it and overflow."""

        def limit(at: int, leaf: Any) -> float:
            may_overflow = not is_clipped and (self.may_mend or at in self.squared)
            return math.sqrt(jnp.finfo(sum_dtype(leaf.dtype)).max) if may_overflow else math.inf

        limits = np.array([limit(*pair) for pair in leaves.items()], norm.scale.dtype)
        is_safe = jnp.isfinite(norm.by_leaf) & (norm.by_leaf <= limits * norm.scale)
        return ~is_safe & np.array([at not in self.harmless for at in leaves], bool)

    def decided(
        self,
        apply: Callable[[], T],
        skip: Callable[[], T],
        has_weight: jax.Array,
        finite: jax.Array,
        is_mended: Callable[[T], jax.Array] | None,
        selects: bool = False,
    ) -> tuple[jax.Array, T]:
        """Whether the update is applied, and the result of `apply()` or `skip()`. If the gradient
        is not `finite`, the update is tried and kept if `is_mended`. With `selects`, a `where` on
        each leaf replaces the `cond`, though the compiler may then copy the state."""
        applied, judge = has_weight & finite, is_mended if self.may_mend else None
        if selects or (judge and not self.only_computes):  # Effects must not run twice.
            new = apply() if selects else either(has_weight, apply, skip)
            applied |= has_weight & judge(new) if judge else False
            if selects:
                return applied, jax.tree.map(functools.partial(jnp.where, applied), new, skip())
            return applied, either(applied, lambda: new, skip)
        if judge:
            needs_trial = has_weight & ~finite
            applied |= either(needs_trial, lambda: judge(apply()), lambda: jnp.zeros((), bool))
        return applied, either(applied, apply, skip)

    def stays_finite(self, old: Any, new: Any, leaf_by_leaf: bool = False) -> jax.Array:
        """Whether each finite element of `old` is finite in `new`. Both are (weights, state)."""

        def watched(weights: Any, state: Any) -> list[Any]:
            moments = (x for at, x in enumerate(jax.tree.leaves(state)) if at not in self.unread)
            return [x for x in (*jax.tree.leaves(weights), *moments) if is_inexact(x)]

        # Leaves of one type share a test, so that the compiler fuses their updates into it.
        spoiled: dict[object, Any] = {}
        for at, (a, b) in enumerate(zip(watched(*old), watched(*new), strict=True)):
            found = jnp.isfinite(a) & ~jnp.isfinite(b)
            key = at if leaf_by_leaf else jax.typeof(found)
            spoiled[key] = spoiled[key] | found if key in spoiled else found
        # A sum can run on a shard or a layer at a time, as the norm does.
        return sum((jnp.sum(x, dtype=float) for x in spoiled.values()), jnp.zeros(())) == 0


def _union(sets: Any) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _is_square(node: Node) -> bool:
    is_power = node.name == "integer_pow" and node.params["y"] >= 2
    return is_power or (node.name in ("square", "mul") and len(set(node.inputs)) == 1)


def _squared(graph: Graph, sources: dict[int, int]) -> list[int]:
    """For each output, the sources whose squares may reach it, as bits. The square of a value that
    grows with a source counts too: a running mean does, and a clipped gradient does not."""
    scaled, reached, squares = dict(sources), set(sources), dict[int, int]()
    for node in graph.nodes:
        if not (varied := [at for at, value in enumerate(node.inputs) if value in reached]):
            continue
        reached.update(node.outputs)
        given = [scaled.get(value, 0) for value in node.inputs]
        scales = (node.name, varied) in [("mul", [0]), ("mul", [1]), ("div", [0])]
        if _is_square(node):
            squares[node.outputs[0]] = given[0]
        elif scales or node.name in _KEEP_SIZE or (node.name == "select_n" and 0 not in varied):
            scaled[node.outputs[0]] = _union(given)
        elif isinstance(node.flow, Cond) and 0 not in varied:
            ways = (_squared(x, _branch_sources(x, given)) for x in _branches(graph, node))
            squares.update(zip(node.outputs, map(_union, zip(*ways, strict=True)), strict=False))
    return _spread(graph, squares, operator.or_)


def _branches(graph: Graph, cond: Node) -> Sequence[Graph]:
    """The branches that can run. `optax.MultiSteps` has a constant index unless told to skip."""
    index = graph.constants.get(cond.inputs[0])
    return cond.bodies if index is None or isinstance(index, jax.Array) else [cond.bodies[index]]


def _branch_sources(branch: Graph, given: Sequence[int]) -> dict[int, int]:
    return {value: bits for value, bits in zip(branch.inputs, given[1:], strict=True) if bits}


def _spread(graph: Graph, sources: dict[int, int], join: _Join) -> list[int]:
    """For each output, the sources that spoil it, as the bits of an integer. `join` combines the
    cases of a select or a cond: `and_` for sources that are sure to, `or_` for those that may."""
    found = dict(sources)
    for node in graph.nodes:
        given = [found.get(value, 0) for value in node.inputs]
        if isinstance(node.flow, Cond) and node.bodies:
            ways = (_spread(x, _branch_sources(x, given), join) for x in _branches(graph, node))
            results = [functools.reduce(join, each) for each in zip(*ways, strict=True)]
        else:
            results = [_spread_at(graph, node, given, join)] * len(node.outputs)
        for value, reached in zip(node.outputs, results, strict=True):
            found[value] = (found.get(value, 0) | reached) * is_inexact(graph.avals[value])
    return [found.get(value, 0) for value in graph.outputs]


def _spread_at(graph: Graph, node: Node, given: Sequence[int], join: _Join) -> int:
    if node.name == "select_n" and _is_one_number(graph, node.inputs[0]):
        return functools.reduce(join, given[1:])
    if node.name == "div" or (node.name == "integer_pow" and node.params["y"] > 0):
        return given[0]
    may_pass = join is operator.or_ and node.name in ("reduce_max", "pad", "min")
    return _union(given) if may_pass or node.name in _PROPAGATING else 0


def _is_one_number(graph: Graph, value: int) -> bool:
    while value in graph.makers and graph.nodes[graph.makers[value]].name == "broadcast_in_dim":
        value = graph.nodes[graph.makers[value]].inputs[0]
    return bool(graph.avals[value].size == 1)
