"""Choosing among ladders: the usual one, the one with fallback levers, and one for each combination
of fallback variants. Each costs compilations, so only those with a chance are tried."""

import functools

from jaxckpt._search.candidates import Candidates
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.ladder import Ladder, little_time, pareto_candidates, worth_compiling
from jaxckpt._search.measurements import Memory
from jaxckpt._search.problem import Candidate, Problem, Variants
from jaxckpt._search.variant import Choice, LossVariant, Stage

_WORTH_A_FALLBACK = 0.95  # For the least memory, a fallback must buy more than a few bytes.
# Compiled temporaries may be this share of modelled ones, as when gradients stay in 16 bits.
_LEAST_SHARE = 0.45
_MOST_GAIN = 2  # The most peak saved per byte of state, since copies of the state shrink too.
_NOTABLE = 0.005  # A fallback must free this share of the least peak to be tried at all.
_HOPELESS = 4  # No candidate fits whose modelled temporaries are this many times the device's room.


class Ladders:
    def __init__(
        self, problem: Problem, candidates: Candidates, compiler: Compiler, limits_work: bool
    ) -> None:
        self._problem, self._candidates, self._compiler = problem, candidates, compiler
        self._limits_work = limits_work
        self._pools: dict[Variants, list[Candidate]] = {}
        self._measured: set[Memory] = set()
        # The host memory needed by each choice that `fastest` left out for lack of it alone.
        self.wanted_on_host: list[int] = []

    def fastest(self, budget: int) -> Candidate | None:
        """The fastest candidate found within `budget`. Each test that leaves a ladder out is one
        that a larger budget passes too, so a larger budget never ends on a slower candidate."""
        problem, best, unmet = self._problem, None, []
        fits_as_it_is = problem.program_for(problem.given).fixed_bytes <= budget
        host_waits = self._candidates.has_fallback_levers and any(
            each.precedes_offload for way in self._fallback_variants for each in way
        )
        if fits_as_it_is or not self._fallback_variants:
            best = self._usual.fit(budget) if host_waits else self._fastest_usual(budget)
            if best is not None and best.estimate.seconds <= self._least_seconds(problem.given):
                return best
            unmet += [self._least_usual] if best is None else []
        for variants in sorted(self._fallback_variants, key=self._least_seconds):
            if not _may_win(self._least_seconds(variants), best):
                break
            if any(self._least_hope(variants, known) > budget for known in unmet):
                continue
            if not self._has_room(variants, budget):
                continue
            if (host := problem.program_for(variants).host_needs) > problem.host_limit:
                self.wanted_on_host.append(host)
            elif ladder := self._ladder(variants):
                best = ladder.improve(best, budget)
                unmet += [ladder.least()] if best is None else []
        if best is None and fits_as_it_is and host_waits:
            best = self._fastest_usual(budget)
        crowding = (each for each in self._measured if each.crowds_host)
        self.wanted_on_host += [
            each.host_needs for each in crowding if each.refused or each.peak <= budget
        ]
        return best

    def least(self) -> Candidate:
        """The candidate that needs the least memory, or a faster one that comes close."""
        problem, found = self._problem, [leanest := self._least_usual]
        for variants in sorted(self._fallback_variants, key=self._lasting_bytes):
            peak = self._peak(leanest)
            if problem.program_for(variants).host_needs > max(problem.host_limit, 0):
                continue
            if self._lasting_bytes(variants) < self._lasting_bytes(leanest.choice.variants):
                has_chance = self._least_hope(variants, leanest) < _WORTH_A_FALLBACK * peak
            else:
                more = self._lasting_bytes(variants) - self._lasting_bytes(leanest.choice.variants)
                is_close = _WORTH_A_FALLBACK * (peak + more) < peak
                has_chance = is_close and self._is_faster(variants, leanest)
            if has_chance and (ladder := self._ladder(variants)):
                found.append(ladder.least(to_beat=peak))
                leanest = min(found, key=lambda each: self._measure(each.choice).rank)
        close = [each for each in found if not self._is_leaner(leanest, each)]
        return found[0] if close[0] is found[0] else min(close, key=lambda c: c.estimate.seconds)

    def frontier_with(self, fallbacks: Variants) -> list[Candidate]:
        """The frontier of the candidates with these `fallbacks`, from the search so far."""
        variants = self._problem.in_order([*self._problem.given, *fallbacks])
        return pareto_candidates(self._pools[variants] if fallbacks else self._candidates.usual())

    def _fastest_usual(self, budget: int) -> Candidate | None:
        """The fastest candidate found within `budget` that has no fallback variant."""
        best, fallbacks = self._usual.fit(budget), self._candidates.with_fallback_levers()
        may_win = any(_may_win(each.estimate.seconds, best) for each in fallbacks)
        return self._with_levers.improve(best, budget) if may_win and self._with_levers else best

    @functools.cached_property
    def _usual(self) -> Ladder:
        return self._ladder_of(self._candidates.usual(), optional=False)

    @functools.cached_property
    def _with_levers(self) -> Ladder | None:
        """The ladder with fallback levers, if there are any."""
        usual, fallbacks = self._candidates.usual(), self._candidates.with_fallback_levers()
        fastest = min(each.estimate.seconds for each in usual)
        plain = [each for each in usual if each.estimate.seconds == fastest]
        plain += [each for each in usual if each.choice == self._problem.plain]
        return self._ladder_of(plain + fallbacks, optional=True) if fallbacks else None

    @functools.cached_property
    def _least_usual(self) -> Candidate:
        """The leanest candidate with no fallback variant."""
        best = self._usual.least()
        if self._with_levers and self._is_leaner(other := self._with_levers.least(), best):
            return other
        return best

    @functools.cached_property
    def _fallback_variants(self) -> list[Variants]:
        """Each combination of fallback variants, joined with those that the user asked for."""
        problem, ways = self._problem, self._candidates.combinations(Stage.FALLBACK)[1:]
        joined = (problem.in_order([*problem.given, *variants]) for variants in ways)
        return list(filter(self._frees_enough, joined))

    def _frees_enough(self, variants: Variants) -> bool:
        """Whether the state that `variants` free is notable beside the leanest recipe's memory."""
        plain = self._problem.program_for(self._problem.given)
        freed = plain.lasting_bytes - self._lasting_bytes(variants)
        room = (freed / _NOTABLE - plain.fixed_bytes) * plain.devices
        return room >= plain.profile.residual_bytes or any(
            room >= each.estimate.peak for each in self._candidates.usual()
        )

    def _pool(self, variants: Variants) -> list[Candidate]:
        if variants not in self._pools:
            more = tuple(each for each in variants if each not in self._problem.given)
            pool = self._candidates.usual(more) + self._candidates.with_fallback_levers(more)
            if self._limits_work and self._problem.program_for(variants).backward_passes > 1:
                pool = [each for each in pool if each.estimate.flops <= self._compiler.plain_flops]
            self._pools[variants] = pool
        return self._pools[variants]

    def _ladder(self, variants: Variants) -> Ladder | None:
        pool = self._pool(variants)
        return self._ladder_of(pool, optional=True) if pool else None

    def _ladder_of(self, pool: list[Candidate], optional: bool) -> Ladder:
        candidates = worth_compiling(pool, self._problem)
        is_like_plain = all(
            isinstance(each, LossVariant) or each in self._problem.given
            for each in candidates[-1].choice.variants
        )
        plain = next((x for x in pool if x.choice == self._problem.plain and is_like_plain), None)
        top = None if plain else self._guess(candidates[-1], optional)
        small_gain = 2 * little_time(self._problem) * self._problem.plain_seconds
        start_beside = self._compiler.start_beside
        return Ladder(candidates, self._measure, start_beside, optional, plain, top, small_gain)

    def _guess(self, fastest: Candidate, optional: bool) -> Memory | None:
        """The model's memory for a ladder's fastest candidate, unless that is worth compiling to
        calibrate the model. It is not if the compiler would surely refuse it, nor if it has
        superseded the plain program, since the model is then close."""
        variants = fastest.choice.variants
        program = self._problem.program_for(variants)
        temporaries = int(fastest.estimate.peak / program.devices)
        is_hopeless = optional and 0 < _HOPELESS * program.target.room < temporaries
        if not (is_hopeless or self._candidates.superseding):
            return None
        peak = self._compiler.fixed_bytes(variants) + temporaries
        return Memory(peak, temporaries, refused=True, is_guess=True)

    def _has_room(self, variants: Variants, budget: int) -> bool:
        """Whether the model gives any recipe a chance to fit beside the arguments and results."""
        program = self._problem.program_for(variants)
        room = (budget - program.fixed_bytes) * program.devices
        return room >= 0 and any(
            _LEAST_SHARE * x.estimate.peak <= room for x in self._pool(variants)
        )

    def _is_leaner(self, candidate: Candidate, other: Candidate) -> bool:
        """Whether `candidate` is leaner than `other` by enough to be worth a fallback."""
        (fails, peak), rank = self._measure(other.choice).rank, self._measure(candidate.choice).rank
        return rank < (fails, _WORTH_A_FALLBACK * peak)

    def _measure(self, choice: Choice) -> Memory:
        memory = self._compiler.measure(choice)
        self._measured.add(memory)
        return memory

    def _least_hope(self, variants: Variants, known: Candidate) -> int:
        """The least peak to hope for with `variants`, given another ladder's leanest, `known`."""
        saved = self._lasting_bytes(known.choice.variants) - self._lasting_bytes(variants)
        return self._peak(known) - _MOST_GAIN * saved

    def _least_seconds(self, variants: Variants) -> float:
        """The least time that `variants` add. With a fused kernel, a recipe may save some too."""
        problem = self._problem
        if not problem.for_speed():
            return problem.least_seconds(variants)
        fastest = min(each.estimate.seconds for each in self._candidates.usual())
        return problem.least_seconds(variants) - problem.least_seconds(problem.given) + fastest

    def _is_faster(self, variants: Variants, other: Candidate) -> bool:
        problem = self._problem
        others = problem.in_order([*problem.given, *problem.fallbacks_in(other.choice)])
        return problem.least_seconds(variants) < problem.least_seconds(others)

    def _lasting_bytes(self, variants: Variants) -> int:
        return self._problem.program_for(variants).lasting_bytes

    def _peak(self, candidate: Candidate) -> int:
        return self._compiler.measure(candidate.choice).peak


def _may_win(seconds: float, best: Candidate | None) -> bool:
    return best is None or seconds < best.estimate.seconds
