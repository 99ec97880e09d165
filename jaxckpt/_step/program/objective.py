"""What a step differentiates in one run of the loss, and the gradient of that by any recipe."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.trees import replaced
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.plain_guard import needs_guard, run_guarded
from jaxckpt._rewrites.trace import Trace
from jaxckpt._search.lever import Recipe
from jaxckpt._search.model.costs import Profiler
from jaxckpt._search.run_recipe import run_traced
from jaxckpt._targets.target import Target
from jaxckpt._update import times


class Objective:
    """A traced loss, with its profile. The first result is the loss, or this part's term of it. The
    first inputs are those of `inputs_of`, and the ones at `trained` are differentiated."""

    def __init__(self, traced: Trace, trained: Sequence[int], target: Target) -> None:
        graph, self._trained = traced.graph, trained
        varied = {graph.inputs[at] for at in trained}
        self.profile = Profiler(target).profile(graph, varied, set(graph.outputs[:1]))
        # The trace's `arrays` are tracers, and of no further use.
        self.traced = dataclasses.replace(traced, arrays=[], replays=self.profile.closure is None)
        is_cpu = target.hardware.platform == "cpu"
        self._needs_guard = is_cpu and self.traced.replays and needs_guard(graph)

    def results(self, recipe: Recipe, arrays: Sequence[Any]) -> list[Any]:
        if not recipe and self._needs_guard:
            return list(map(jnp.asarray, run_guarded(build_graph(self.traced.jaxpr), *arrays)))
        return jax.tree.leaves(run_traced(self.traced, recipe, arrays))

    def forward(
        self, recipe: Recipe, arrays: Sequence[Any], scale: Any
    ) -> tuple[jax.Array, Any, list[Any]]:
        """`jax.vjp` of the first result times any loss `scale`, with all results as the `aux`."""

        def scaled(trained: list[jax.Array]) -> tuple[jax.Array, list[Any]]:
            results = self.results(recipe, replaced(arrays, self._trained, trained))
            return results[0] if scale is None else times(results[0], scale), results

        return jax.vjp(scaled, [arrays[at] for at in self._trained], has_aux=True)
