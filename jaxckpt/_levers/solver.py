"""The lever for equinox's checkpointed `while_loop`, in which diffrax solves: fewer checkpoints.

That loop reserves room for about `sqrt(2 * max_steps)` states, however few steps it takes. By
default that is 90. With fewer, its backward pass repeats more steps, and gives the same gradient.
So the loop is built again around its own condition and body, through equinox.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxckpt._graph import custom
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import Values, run_graph, run_nodes
from jaxckpt._search.chain import Moves
from jaxckpt._search.lever import Recipe, Remark, SpanLever
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.graph_model import GraphModel

_SCOPE = "checkpointed-no-vjp"  # Equinox's name for the loop, where it is not differentiated.
_COUNTS: tuple[int, ...] = (48, 32, 24, 16, 12, 8, 6, 4)
_FEWER_COUNTS = (3, 2)  # For a budget below "min".
_LIKELY_STEPS, _MANY_STEPS = 100, 1000  # Only running the loop would tell how many it takes.


@dataclasses.dataclass(frozen=True)
class SolverCheckpoints(SpanLever):
    count: int

    activity = "changing a solver's checkpoints"
    stored_as = "SolverCheckpoints"
    only_recomputes = True

    @classmethod
    def span_moves(cls, model: GraphModel, start: int) -> Iterable[Moves]:
        span, costs = model.nodes(start, start + 1), model.profile.costs
        loops = {
            at: x for at in span if costs[at].residual_bytes and (x := _loop(model.graph.nodes[at]))
        }
        if not loops or not model.may_checkpoint(start, start + 1):
            return
        reserved = sum(costs[at].residual_bytes for at in loops)
        state = sum(graph.total_size(graph.outputs) for graph in loops.values())
        counts = _COUNTS if model.limits.is_thrifty else _COUNTS + _FEWER_COUNTS
        if not (counts := tuple(count for count in counts if count * state < reserved)):
            return
        saved = reserved - state * np.array(counts)
        usual = repeats(reserved // state, _LIKELY_STEPS)
        again = (
            np.array([repeats(count, _LIKELY_STEPS) - usual for count in counts])
            * model.forward_pass(start, start + 1).seconds
        )
        estimates = model.spans.plain.at(start, start + 1).plus(
            kept=-saved, peak=-saved, seconds=again
        )
        recipes = [functools.partial(_recipe, span, count) for count in counts]
        yield Moves.between(start, start + 1, estimates, recipes)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        def apply(at: int, operands: list[Any]) -> Sequence[Any]:
            node = graph.nodes[at]
            if not node.outputs or (loop := _loop(node)) is None:
                return graph.apply(at, operands)
            with node.context():
                return run_graph(loop, operands, functools.partial(self._rebuilt, loop))

        run_nodes(graph, self.span, values, apply)

    def _rebuilt(self, graph: Graph, at: int, operands: list[Any]) -> Sequence[Any]:
        from equinox.internal import while_loop  # The loop was traced, so equinox is installed.

        if graph.nodes[at].name != "while":
            return graph.apply(at, operands)
        params = graph.nodes[at].params
        first, second = itertools.accumulate((params["cond_nconsts"], params["body_nconsts"]))
        goes_on, step = (jaxpr_as_fun(params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
        return while_loop(
            lambda carry: goes_on(*operands[:first], *carry)[0],
            lambda carry: list(step(*operands[first:second], *carry)),
            operands[second:],
            kind="checkpointed",
            checkpoints=self.count,
        )

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterator[Remark]:
        likely, many = (repeats(self.count, steps) for steps in (_LIKELY_STEPS, _MANY_STEPS))
        caveat = (
            f"The overhead is for {_LIKELY_STEPS} steps, which each run {likely:.0f} more times. "
            f"Of {_MANY_STEPS} steps, each would run {many:.0f} more times"
        )
        for node in filter(_loop, (profile.graph.nodes[at] for at in self.span)):
            yield "solver", f"{self.count} checkpoints, at {place(node)}. {caveat}"


def _recipe(span: range, count: int) -> Recipe:
    return (SolverCheckpoints(span.start, span.stop, count),)


def _loop(node: Node) -> Graph | None:
    """The graph within `node`, or None unless that is equinox's loop. `vmap` adds broadcasts."""
    if node.name != "custom_vjp_call":
        return None
    graph = custom.primal(node)
    loops = [each for each in graph.nodes if each.name != "broadcast_in_dim"]
    if [each.name for each in loops] != ["while"] or _SCOPE not in str(loops[0].source.name_stack):
        return None
    return None if loops[0].params["cond_jaxpr"].out_avals[0].shape else graph


def repeats(count: int, steps: int) -> float:
    """How often the backward pass runs a step again on average, with `count` checkpoints."""
    return 1 + _run_again(steps, count - 1) / steps


@functools.cache
def _run_again(steps: int, free: int) -> int:
    """Equinox halves a stretch while a checkpoint is `free`. After that, it runs from the stretch's
    start to each of its steps, which is quadratic."""
    if steps <= free + 2:
        return steps - 1
    if not free:
        return steps * (steps - 1) // 2
    half = steps // 2
    return half + _run_again(steps - half, free - 1) + _run_again(half, free)
