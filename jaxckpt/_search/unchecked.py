"""Recipes chosen by the model alone, for when nothing may be compiled."""

from collections.abc import Sequence

import jax

from jaxckpt._common.shardings import partitioned_devices
from jaxckpt._search.graph_search import Search
from jaxckpt._search.lever import Lever, Option, fastest_within
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS, Profile
from jaxckpt._search.model.graph_model import Context, Limits
from jaxckpt._settings import Thresholds
from jaxckpt._targets.target import Target

_NEARLY = 1.05  # The model cannot tell apart estimates that differ by less than this factor.


class UncheckedSearch:
    def __init__(self, profile: Profile, target: Target, levers: Sequence[type[Lever]]) -> None:
        self._profile, self._hardware = profile, target.hardware
        self._levers = [each for each in levers if not each.is_fallback]
        self._levers = [each for each in self._levers if each.suits(target.hardware)]

    def by_thresholds(self, thresholds: Thresholds) -> Option:
        """The recipe that recomputes what `thresholds` allow, at the cuts that need least."""
        most_flops = GRADIENT_IN_FORWARDS * self._profile.flops  # Doubles the plain work.
        options = self._options(Limits(self._hardware, most_flops, thresholds=thresholds))
        return fastest_within(options, _NEARLY * options[0].estimate.peak)

    def by_budget(self, budget: int) -> Option:
        """The fastest recipe that the model expects to fit `budget`, or else the leanest."""
        graph, options = self._profile.graph, self._frontier()
        given = [*graph.inputs, *graph.constants]
        gradients = self._profile.active.intersection(given)
        room = budget - graph.total_size(given) - graph.total_size(gradients)
        return fastest_within(options, room)

    def by_overhead(self, overhead: float) -> Option:
        """The leanest recipe whose estimated overhead is about `overhead` at most."""
        most_seconds = _NEARLY * overhead * self._profile.gradient_seconds
        return next(each for each in self._frontier() if each.estimate.seconds <= most_seconds)

    def _frontier(self) -> list[Option]:
        devices = partitioned_devices(jax.sharding.get_abstract_mesh())
        # If some inputs are not differentiated, the plain work is under 3 forward passes.
        return self._options(Limits(self._hardware, 2 * self._profile.flops, devices))

    def _options(self, limits: Limits) -> list[Option]:
        return Search(self._levers, limits).options(self._profile, Context(holds_gradients=False))
