"""The lever for `cond`, `shard_map`, a `jit` with shardings and the user's own checkpoints:
the node stays as it is, around bodies that have recipes of their own."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from jaxckpt._graph.control_flow import Checkpoint, Scan
from jaxckpt._graph.graph import Node
from jaxckpt._search.lever import InnerRecipe, NodeLever, Option, Recipe, Site, fastest_within
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.run_recipe import run_recipe


@dataclasses.dataclass(frozen=True)
class Call(NodeLever):
    bodies: tuple[Recipe, ...]

    activity = "rewriting a call"
    stored_as = "Call"
    follows_thresholds = True

    @classmethod
    def node_options(cls, site: Site) -> list[Option]:
        """One option for each limit on the peak, with each body's fastest recipe within it."""
        if isinstance(site.node.flow, Scan):
            return []
        frontiers = [site.body_options(body) for body in site.cost.bodies]
        limits = sorted({option.estimate.peak for frontier in frontiers for option in frontier})
        return [
            _combined(site, [fastest_within(each, limit) for each in frontiers]) for limit in limits
        ]

    def rebuild(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        bodies = [
            lambda *args, graph=graph, recipe=recipe: run_recipe(graph, recipe, args)
            for graph, recipe in zip(node.bodies, self.bodies, strict=True)
        ]
        return node.flow.rebuild(bodies, operands)

    def inner_recipes(self) -> list[InnerRecipe]:
        return [InnerRecipe(recipe, body) for body, recipe in enumerate(self.bodies)]

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        return dataclasses.replace(self, bodies=tuple(recipes))


def _combined(site: Site, bodies: list[Option]) -> Option:
    each = Estimate.stack([body.estimate for body in bodies])
    # Only one branch of a `cond` runs, but room is made for what each one keeps.
    kept = each.kept.sum()
    peak = kept + (each.peak - each.kept).max()
    if isinstance(site.node.flow, Checkpoint):  # Its policy decides what outlives the forward pass.
        kept, peak = site.cost.residual_bytes, site.cost.residual_bytes + peak
    recipes = tuple(body.recipe for body in bodies)
    estimate = Estimate(kept, peak, each.seconds.max(), each.flops.max(), each.host.sum())
    return Option(estimate, (Call(site.at, recipes),) if any(recipes) else ())
