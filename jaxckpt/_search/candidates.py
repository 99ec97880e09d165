"""The model's candidates for a whole program: each variant's frontier of recipes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt._errors import JaxckptError
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._search import progress
from jaxckpt._search.graph_search import Search
from jaxckpt._search.lever import Option, uses
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.graph_model import Context, Limits
from jaxckpt._search.problem import Candidate, Problem, Variants
from jaxckpt._search.variant import LossVariant, Program, Stage, Variant

_FALLBACK_TOLL = 0.005  # Of a candidate's time, so that a gain in the noise uses no host.
_MOST_WORK = 15  # The most extra work for a budget below "min", over the plain program's.


def go_together(variants: Variants) -> bool:
    return all(a.goes_with(b) for a, b in itertools.permutations(variants, 2))


def alternatives(problem: Problem, kind: type[Variant[Any]]) -> list[Variant[Any]]:
    """The variants of this kind that can join those that the user has asked for."""
    graph = problem.profile.graph
    if graph.faults.bans(kind.activity) or any(type(each) is kind for each in problem.given):
        return []
    if issubclass(kind, LossVariant) and not problem.may_recompute:
        return []
    try:
        found = [each for each in problem.offers(kind) if go_together((*problem.given, each))]
        for variant in found:
            variant.estimate(problem.program_for(problem.in_order([*problem.given, variant])))
    except (JaxckptError, PlannerWarning):  # These errors tell the user what to change.
        raise
    except Exception as error:
        graph.faults.report(kind.activity, graph.nodes, error)
        return []
    return found


def _spare_bytes(program: Program) -> int:
    """The size of the largest gradient, if temporaries can borrow its buffer until it is made. A
    step has no such buffer, since its results are written over its state."""
    if not (program.returns_gradients and program.target.hardware.lends_results):
        return 0
    graph, active = program.profile.graph, program.profile.active
    return max((graph.sizes[value] for value in graph.inputs if value in active), default=0)


class Candidates:
    """The candidates of one problem, searched for on demand. `plain_flops` limits their extra work,
    and `plain_temporaries` corrects the model."""

    def __init__(
        self,
        problem: Problem,
        plain_flops: int,
        plain_temporaries: Callable[[], int | None],
        *,
        is_thrifty: bool = True,
        minds_host: bool = True,
    ) -> None:
        self._problem, self._is_thrifty, self._minds_host = problem, is_thrifty, minds_host
        self._plain_flops = plain_flops * (1 if is_thrifty else _MOST_WORK)
        self._plain_temporaries = plain_temporaries
        self._faults = problem.profile.graph.faults
        hardware = problem.program.target.hardware
        self._levers = [each for each in problem.levers if each.suits(hardware)]
        self._fallbacks = tuple(
            each
            for each in self._levers
            if each.is_fallback and not self._faults.bans(each.activity)
        )
        self._options: dict[object, list[Option]] = {}

    @functools.cached_property
    def superseding(self) -> list[Variant[Any]]:
        """The variants that make every recipe both faster and leaner. The compiler's own layouts
        are beyond the model, so a program that it spreads has none."""
        problem, bare = self._problem, Option(Estimate(), ())
        kinds = (x for x in problem.variants if x.supersedes and problem.program.devices == 1)

        def saves_time(variant: Variant[Any]) -> bool:
            variants = problem.in_order([*problem.given, variant])
            return problem.candidate(bare, variants).estimate.seconds < 0

        return [x for kind in kinds for x in alternatives(problem, kind) if saves_time(x)]

    def usual(self, more: Variants = ()) -> list[Candidate]:
        """The candidates with no fallback lever, and no fallback variant but those in `more`."""
        return list(self._find(more, with_fallback_levers=False))

    def with_fallback_levers(self, more: Variants = ()) -> list[Candidate]:
        """The candidates that use a fallback lever, alone or beside other levers."""
        found = self._find(more, with_fallback_levers=True) if self._fallbacks else ()
        plain = self._problem.plain_seconds
        return [
            Candidate(estimate.plus(seconds=_FALLBACK_TOLL * (plain + estimate.seconds)), choice)
            for estimate, choice in found
            if uses(choice.recipe, self._fallbacks)
        ]

    @property
    def has_fallback_levers(self) -> bool:
        return bool(self._fallbacks)

    def search_ahead(self) -> None:
        """Search while the plain program compiles. Searches that need its memory come last."""
        for variants in (variants for chosen, variants in self._usual_with(()) if chosen):
            self._frontier(variants, with_fallback_levers=False)
            if self._fallbacks:
                self._frontier(variants, with_fallback_levers=True)
        self.usual()

    def combinations(self, stage: Stage) -> list[Variants]:
        """Each way to combine the variants of `stage`. The first combination is empty."""
        kinds = (kind for kind in self._problem.variants if kind.stage is stage)
        ways = itertools.product(*([None, *alternatives(self._problem, kind)] for kind in kinds))
        found = (tuple(variant for variant in way if variant is not None) for way in ways)
        return [variants for variants in found if go_together(variants)]

    def _usual_with(self, more: Variants) -> Iterator[tuple[Variants, Variants]]:
        """Yield each combination of usual variants with `more`, as a pair: the variants that the
        planner has chosen, and those together with the user's."""
        for usual in self.combinations(Stage.USUAL):
            variants = self._problem.in_order([*self._problem.given, *usual, *more])
            has_one = any(each.supersedes for each in usual)
            lacks_one = not has_one and any(go_together((*variants, x)) for x in self.superseding)
            if go_together(variants) and not lacks_one:
                yield (*usual, *more), variants

    def _find(self, more: Variants, with_fallback_levers: bool) -> Iterator[Candidate]:
        for chosen, variants in self._usual_with(more):
            for option in self._frontier(variants, with_fallback_levers):
                if all(variant.suits(option.recipe) for variant in chosen):
                    yield self._problem.candidate(option, variants)

    def _room_on_host(self, program: Program) -> float:
        """The host memory left for activations, over all devices. It is infinite if they could not
        fill it, so that programs can share one search."""
        room = max(self._problem.host_limit - program.host_needs, 0) * program.devices
        return room if self._minds_host and room < program.profile.residual_bytes else math.inf

    def _frontier(self, variants: Variants, with_fallback_levers: bool) -> list[Option]:
        program = self._problem.program_for(variants)
        profile = program.profile  # This traces the loss, so an error here is the user's.
        shape = profile, program.microbatches, program.holds_gradients
        most_host = self._room_on_host(program) if with_fallback_levers else math.inf
        keeps_residuals = program.backward_passes > 1
        key = shape, keeps_residuals, program.fetches, with_fallback_levers, most_host
        if self._problem.added_flops(variants) * program.microbatches > self._plain_flops:
            return []
        if key not in self._options:
            progress.now("searching")
            levers = [each for each in self._levers if with_fallback_levers or not each.is_fallback]
            most_flops = self._plain_flops / program.microbatches
            most_flops -= self._problem.added_flops(variants)
            limits = Limits(
                program.target.hardware,
                most_flops,
                program.devices,
                is_thrifty=self._is_thrifty,
                most_host=most_host,
            )
            plain = self._problem.program_for(self._problem.given)
            is_like_plain = shape == (plain.profile, plain.microbatches, plain.holds_gradients)
            context = Context(
                holds_gradients=program.holds_gradients,
                keeps_residuals=keeps_residuals,
                plain_peak=self._plain_temporaries if is_like_plain else None,
                fetches=program.fetches,
                spare_bytes=_spare_bytes(program),
            )
            options = Search(levers, limits).options(profile, context)
            may_recompute = self._problem.may_recompute and profile.closure is None
            self._options[key] = [each for each in options if may_recompute or not each.recipe]
        return self._options[key]
