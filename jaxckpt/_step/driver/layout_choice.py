"""Choosing a step's layout: each offer that has a chance is fitted to the budget, fastest first."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import jax

from jaxckpt._errors import BudgetError, JaxckptError
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.graph import nbytes
from jaxckpt._search.fit import Decision, fewer_collections
from jaxckpt._step.driver.layout_offers import LayoutOffers, Offer
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.variants.spreading import Spreading

_CLEARLY_LEANER = 0.95
# Using weights in parts can save memory if the largest, with its gradient, is this share of a peak.
_NOTABLE_WEIGHT = 0.1


class _Fitted(NamedTuple):
    decision: Decision
    seconds: float

    @property
    def peak(self) -> int:
        return self.decision.compiler.measure(self.decision.choice).peak


@fewer_collections()
def in_best_layout(
    program: StepProgram,
    decide: Callable[[Spreading | None], Decision],
    searched: Sequence[Decision],
) -> Decision:
    """The best of the decisions that `decide` makes, or refuses to, for some layouts. A batch like
    an epoch's last, whose step has split the rows of a larger one, is not worth a search."""
    if _follows_rows(program, searched):
        with contextlib.suppress(BudgetError):
            return decide(None)
    offers = LayoutOffers.of(program)
    is_banned = program.job.faults.bans(Spreading.activity) and not program.job.placement.further
    if offers is None or is_banned:
        return decide(None)
    try:
        return _LayoutSearch(offers, decide).best()
    except (JaxckptError, PlannerWarning):
        raise
    except Exception as error:
        if program.job.placement.further:
            raise
        decision = decide(None)  # An error of the user's own comes again here.
        program.job.faults.report(Spreading.activity, program.share.graph.nodes, error)
        return decision


def _follows_rows(program: StepProgram, searched: Sequence[Decision]) -> bool:
    def size(job: Job) -> int:
        return sum(map(nbytes, jax.tree.leaves(job.batch)))

    jobs = [cast(StepProgram, each.problem.program).job for each in searched]
    is_smaller = any(not job.layouts and size(job) >= size(program.job) for job in jobs)
    return is_smaller and not program.job.placement.further


class _LayoutSearch:
    def __init__(
        self, offers: LayoutOffers, decide: Callable[[Spreading | None], Decision]
    ) -> None:
        self._offers, self._decide, self._program = offers, decide, offers.program
        self._is_for_least = offers.program.memory.max_memory_usage == "min"
        self._tried: set[Spreading | None] = set()
        self._best: _Fitted | None = None
        self._refusals: list[BudgetError] = []

    def best(self) -> Decision:
        self._try(x for x in self._offers.by_speed if self._best is None or self._is_for_least)
        if self._best is None and not any(self._tried):
            self._try(self._offers.less_wasteful)
        if (best := self._best) is None or self._is_for_least:
            least = best.peak if best else min(each.smallest_bytes for each in self._refusals)
            self._try(self._offers.lean if self._largest_weight > _NOTABLE_WEIGHT * least else ())
        elif self._moves_state(best) and Offer(None, self._offers.by_speed[0].seconds).beats(
            best.seconds
        ):
            self._try(each for each in self._offers.lean if each.beats(best.seconds))
        if self._best is None:
            raise min(self._refusals, key=lambda each: each.smallest_bytes)
        return self._best.decision

    def _try(self, offers: Iterable[Offer]) -> None:
        for offer in (each for each in offers if each.spreading not in self._tried):
            self._tried.add(offer.spreading)
            try:
                decision = self._decide(offer.spreading)
            except BudgetError as refusal:
                self._refusals.append(refusal)
                continue
            fitted = _Fitted(decision, offer.seconds * (1 + max(decision.overhead, 0)))
            if self._best is None or self._is_better(fitted, self._best):
                self._best = fitted

    def _is_better(self, new: _Fitted, old: _Fitted) -> bool:
        if self._is_for_least:
            return new.peak < _CLEARLY_LEANER * old.peak
        return Offer(None, new.seconds).beats(old.seconds)

    @property
    def _largest_weight(self) -> int:
        state = self._program.job.state
        return 2 * max(map(nbytes, jax.tree.leaves((state.params, state.model_state))))

    def _moves_state(self, fitted: _Fitted) -> bool:
        """Whether the weights travel in each step, from the other devices or from the host."""
        decision = fitted.decision
        program = cast(StepProgram, decision.problem.program_for(decision.choice.variants))
        is_ours = any(x.places_state for x in decision.problem.fallbacks_in(decision.choice))
        return is_ours and bool(program.job.gathering or program.storage.uses_host)
