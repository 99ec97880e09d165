"""What the graph shows of the segment ids that a mask compares."""

from collections.abc import Hashable

import jax.numpy as jnp

from jaxckpt._rewrites.attention.formulas import CAST, OPERAND, Formula
from jaxckpt._rewrites.attention.layouts import Dimension
from jaxckpt._rewrites.attention.matching import Match


def are_same_ids(match: Match, of_queries: Formula, of_keys: Formula) -> bool:
    """Whether query `i` and key `i` always have one id, as they do in self-attention."""

    def source(formula: Formula, along: Dimension) -> Hashable:
        if formula.name != OPERAND:
            return formula._replace(args=()), tuple(source(arg, along) for arg in formula.args)
        operand = match.operands[formula.detail]
        sized = tuple(dim if dim != along else [x.size for x in dim] for dim in operand.layout)
        return operand.scope, operand.value, operand.starts, repr(sized)

    return source(of_queries, match.queries) == source(of_keys, match.keys)


def are_sorted_ids(match: Match, of_keys: Formula) -> bool:
    """Whether the ids count the documents that have begun so far, and so never fall."""
    while of_keys.name in ("add", "sub") and abs(of_keys.args[1].number() or 2) == 1:
        of_keys = of_keys.args[0]
    if of_keys.name != OPERAND or of_keys.dtype != jnp.int32:
        return False
    scope, value, layout, _ = match.operands[of_keys.detail]
    if scope is None or value not in scope.graph.makers:
        return False
    graph = scope.graph
    count = graph.nodes[graph.makers[value]]
    if count.name != "cumsum" or count.params["reverse"] or count.inputs[0] not in graph.makers:
        return False
    terms = graph.nodes[graph.makers[count.inputs[0]]]
    are_flags = terms.name == CAST and graph.avals[terms.inputs[0]].dtype == bool
    return are_flags and layout[count.params["axis"]] == match.keys
