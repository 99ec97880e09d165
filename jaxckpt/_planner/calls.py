"""The lever for `cond`, `shard_map`, a `jit` with shardings and the user's own checkpoints:
the node stays as it is, around bodies that have recipes of their own."""

from collections.abc import Sequence
from typing import Any

from jaxckpt._graph.ir import Graph, Node
from jaxckpt._graph.rebuild import CALLS, Body, recall
from jaxckpt._planner.lever import Interpreter, Lever, Site
from jaxckpt._planner.recipe import Call, Option, Recipe


def _options(site: Site) -> list[Option]:
    frontiers = [site.body_options(body) for body in site.cost.bodies]
    options = []
    for limit in sorted({option.peak for frontier in frontiers for option in frontier}):
        # Each body takes its fastest recipe within the limit, or else its leanest.
        chosen = [
            next((o for o in reversed(frontier) if o.peak <= limit), frontier[0])
            for frontier in frontiers
        ]
        # Only one branch of a `cond` runs, but room is made for what each one keeps.
        kept = sum(option.kept for option in chosen)
        peak = kept + max(option.peak - option.kept for option in chosen)
        if site.node.name == "remat2":  # Its own policy decides what outlives the forward pass.
            kept, peak = site.cost.residual_bytes, site.cost.residual_bytes + peak
        recipes = tuple(option.recipe for option in chosen)
        seconds, flops = max(o.seconds for o in chosen), max(o.flops for o in chosen)
        step = (Call(site.at, recipes),) if any(recipes) else ()
        options.append(Option(kept, peak, seconds, flops, step))
    return options


def _apply(node: Node, call: Call, args: Sequence[Any], interpret: Interpreter) -> Sequence[Any]:
    def body(graph: Graph, recipe: Recipe) -> Body:
        return lambda *operands: tuple(interpret(graph, recipe, operands, False))

    bodies = [body(*pair) for pair in zip(node.bodies, call.bodies, strict=True)]
    return recall(node, bodies, args)


LEVER = Lever(Call, lambda node: bool(node.bodies) and node.name in CALLS, _options, _apply)
