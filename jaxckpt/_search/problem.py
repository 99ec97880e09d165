"""What is to be planned: a program, and the levers and variants that may be used on it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax

from jaxckpt import _compat
from jaxckpt._common.shardings import device_bytes, is_on_host
from jaxckpt._common.sizes import Budget, to_budget
from jaxckpt._graph.graph import Graph
from jaxckpt._search.cache import digest
from jaxckpt._search.lever import Lever, Option
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS, Profile
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.variant import Choice, LossVariant, Program, Stage, Variant
from jaxckpt._targets.limits import of_each_process

Variants = tuple[Variant[Any], ...]

# A node's fixed cost each time that it runs. It keeps ever smaller microbatches from being free.
_SECONDS_PER_OPERATION = 1e-6


class Candidate(NamedTuple):
    estimate: Estimate  # For the whole program, against the plain one.
    choice: Choice


@dataclasses.dataclass(eq=False, kw_only=True)
class Problem:
    caller: str  # The public name that errors begin with.
    program: Program  # With no variant built.
    levers: Sequence[type[Lever]]
    variants: Sequence[type[Variant[Any]]]  # In the order in which they are built.
    given: Variants = ()  # The variants of every choice: the user's, or a saved plan's layout.
    may_recompute: bool
    spans_processes: bool
    resident_bytes: int  # The bytes of the arguments that are on the device already.
    _programs: dict[Variants, Program] = dataclasses.field(default_factory=dict, init=False)
    _offers: dict[type, list[Variant[Any]]] = dataclasses.field(default_factory=dict, init=False)

    @property
    def plain(self) -> Choice:
        return Choice(variants=self.given)

    @property
    def profile(self) -> Profile:
        """The plain program's profile."""
        return self.program_for(self.given).profile

    @property
    def budget(self) -> Budget:
        """The budget that the user has asked for."""
        return to_budget(self.program.memory.max_memory_usage or "device", "budget")

    def for_speed(self) -> Variants:
        """The variants that replace even a plain program that fits, since they save time. Each
        is the first that its kind offers."""
        faults = self.profile.graph.faults
        kinds = (x for x in self.variants if x.is_for_speed and not faults.bans(x.activity))
        found = tuple(x for kind in kinds if self.may_recompute for x in self.offers(kind)[:1])
        bare = self.candidate(Option(Estimate(), ()), self.in_order([*self.given, *found]))
        return found if bare.estimate.seconds < 0 else ()

    def offers(self, kind: type[Variant[Any]]) -> list[Variant[Any]]:
        """The variants of one kind that the plain program can have."""
        if kind not in self._offers:
            self._offers[kind] = list(kind.alternatives(self.program_for(self.given)))
        return self._offers[kind]

    def program_for(self, variants: Variants) -> Program:
        if not variants:
            return self.program
        if variants not in self._programs:
            before = self.program_for(variants[:-1])
            built = variants[-1].build(before)
            changes_more = built is not before and not isinstance(variants[-1], LossVariant)
            if changes_more and before.returns_gradients:
                raise TypeError("The user builds this program, so only compiler options reach it.")
            self._programs[variants] = built
        return self._programs[variants]

    def graph_for(self, choice: Choice) -> Graph:
        """The graph that the recipe of `choice` refers to."""
        return self.program_for(choice.variants).profile.graph

    def fallbacks_in(self, choice: Choice) -> Variants:
        """The fallback variants of `choice` that the search has chosen, rather than the user."""
        chosen = (each for each in choice.variants if each not in self.given)
        return tuple(each for each in chosen if each.stage is Stage.FALLBACK)

    def in_order(self, variants: Iterable[Variant[Any]]) -> Variants:
        return tuple(sorted(variants, key=lambda variant: self.variants.index(type(variant))))

    def device_budget(self) -> int:
        """The bytes that the budget `"device"` stands for."""
        resident = self.resident_bytes
        to_place = max(self.program.fixed_bytes - resident, 0)
        if _compat.counts_closed_over_arrays():  # Otherwise the program holds copies of them.
            constants = (x for graph in self.profile.graph.walk() for x in graph.constants.values())
            arrays = {id(x): x for x in constants if _is_on_device(x)}
            resident += device_bytes(list(arrays.values()))
        return self._least_of_processes(self.program.target.memory_limit(resident, to_place))

    @functools.cached_property
    def host_limit(self) -> int:
        """The most that a program may keep in host memory."""
        given = cast(int | None, self.program.memory.max_host_memory)
        return self._least_of_processes(self.program.target.host_limit(given))

    def all_have(self, value: object) -> bool:
        """Whether `value` has the same `repr` in every process that shares this problem."""
        own = [int(digest(value)[:14], 16)]
        return not self.spans_processes or all(each == own for each in of_each_process(own))

    def _least_of_processes(self, limit: int) -> int:
        return min(of_each_process([limit]))[0] if self.spans_processes else limit

    def candidate(self, option: Option, variants: Variants) -> Candidate:
        """Scale `option`, for one run of the graph that `variants` give, to the whole program."""
        program, plain = self.program_for(variants), self.program_for(self.given)
        extra, passes = option.estimate.seconds, program.backward_passes
        slowdown = extra / program.profile.gradient_seconds if extra else 0
        # Each backward pass recomputes, and does twice the work of a forward pass.
        recomputing = passes * slowdown * _loss_seconds(program)
        flops = passes * option.estimate.flops + (passes - 1) * 2 * program.profile.flops
        flops += self.added_flops(variants)
        # Only a rewrite of the loss is trusted to save time, as fused attention does.
        own = (x for x in variants if isinstance(x, LossVariant) or x in self.given)
        least = min(_seconds(self.program_for(tuple(own))), _seconds(plain))
        estimate = option.estimate._replace(
            seconds=recomputing + max(_seconds(program), least) - _seconds(plain),
            flops=flops * program.microbatches,
        )
        for variant in variants:
            if variant not in self.given:
                estimate = variant.estimate(program).then(estimate)
        return Candidate(estimate, Choice(option.recipe, variants))

    def added_flops(self, variants: Variants) -> float:
        """The FLOPs that `LossVariant`s add to one gradient of the loss, whatever the recipe."""
        others = tuple(each for each in variants if not isinstance(each, LossVariant))
        return GRADIENT_IN_FORWARDS * max(
            self.program_for(variants).profile.flops - self.program_for(others).profile.flops, 0
        )

    def least_seconds(self, variants: Variants) -> float:
        """The time that `variants` and the `for_speed` ones add, whatever the recipe."""
        variants = self.in_order({*variants, *self.for_speed()})
        return self.candidate(Option(Estimate(), ()), variants).estimate.seconds

    def overhead(self, candidate: Candidate) -> float:
        """The candidate's extra time, over the plain program's time. Time saved counts only if
        `for_speed` has variants, so that a larger budget never has a larger overhead."""
        extra = float(candidate.estimate.seconds)
        extra = extra if self.for_speed() else max(extra, 0)
        return extra / self.plain_seconds if extra else 0.0

    def relative_time(self, candidate: Candidate) -> float:
        """The candidate's time over the plain program's, with all savings, paging too. This is less
        certain than `overhead`, so it only decides between candidates that do the same work."""
        plain = self.program_for(self.given)
        paging = plain.target.hardware.paging_seconds
        own = _seconds(plain) + candidate.estimate.seconds + paging(candidate.estimate.peak)
        return own / (_seconds(plain) + paging(plain.profile.residual_bytes))

    @property
    def plain_seconds(self) -> float:
        return _seconds(self.program_for(self.given))

    @property
    def gradient_flops(self) -> int:
        """Roughly the plain program's FLOPs."""
        plain = self.program_for(self.given)
        return GRADIENT_IN_FORWARDS * plain.microbatches * plain.profile.flops


def _is_on_device(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (
        isinstance(array, jax.core.Tracer) or is_on_host(array)
    )


def _seconds(program: Program) -> float:
    """The program's time if nothing is recomputed."""
    computing = _loss_seconds(program) * (1 + 2 * program.backward_passes) / 3
    return computing + program.exchange_seconds + program.transfer_seconds


def _loss_seconds(program: Program) -> float:
    """The time of one forward pass and one backward pass over every microbatch."""
    operations = GRADIENT_IN_FORWARDS * len(program.profile.costs) * _SECONDS_PER_OPERATION
    operations *= not program.target.hardware.runs_kernels  # Launches are in a GPU's profile.
    return program.microbatches * (program.profile.gradient_seconds + operations)
