"""The results of planning, which are all that a plan keeps and that reports read."""

import dataclasses
from typing import Any

from jaxckpt._graph.source import Line
from jaxckpt._search.candidates import Candidates
from jaxckpt._search.compiler import Compiler
from jaxckpt._search.fit import Decision
from jaxckpt._search.host_traffic import Traffic
from jaxckpt._search.measurements import Memory
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.problem import Candidate, Problem
from jaxckpt._search.variant import Choice, Program, Stage


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Outcome:
    """A decision's results, with no executable and no array that the program was traced with."""

    problem: Problem
    choice: Choice
    overhead: float  # The estimated overhead.
    measured: float | None  # The overhead by timing, if the plan was tuned.
    plain_was_timed: bool
    budget: int | None
    compiler_options: dict[str, Any]
    memory: Memory
    memory_before_last_resort: Memory
    room: int  # What the device holds, or 0 if that is not known.
    host_limit: int
    traffic: Traffic
    attention: list[tuple[str, Line | None]]  # How each attention runs, and the user's line.
    offloads_in_vain: bool
    plain_flops: int
    compiler: Compiler  # It can still compile this choice and the plain one.

    @classmethod
    def of(cls, decision: Decision) -> "Outcome":
        choice, problem, compiler = decision.choice, decision.problem, decision.compiler
        usual = tuple(each for each in choice.variants if each.stage is not Stage.LAST_RESORT)
        # One process alone may ask for a report, so it must not wait for the others.
        program = problem.program.without_arrays()
        bare = dataclasses.replace(problem, program=program, spans_processes=False)
        reports = compiler.for_reports(bare, choice)
        memory, before = map(reports.measure, (choice, choice._replace(variants=usual)))
        reports.keep_only(None)
        return cls(
            problem=bare,
            choice=choice,
            overhead=decision.overhead,
            measured=decision.measured,
            plain_was_timed=decision.plain_was_timed,
            budget=decision.budget,
            compiler_options=compiler.options_for_user(choice),
            memory=memory,
            memory_before_last_resort=before,
            room=problem.program.target.room,
            host_limit=problem.host_limit,
            traffic=compiler.lowering(choice).traffic,
            attention=compiler.lowering(choice).attention,
            offloads_in_vain=compiler.offloads_in_vain,
            plain_flops=compiler.plain_flops,
            compiler=reports,
        )

    @property
    def plain_memory(self) -> Memory:
        """The first use compiles the plain program, if the search had no need to."""
        return self.compiler.measure(self.problem.plain)

    @property
    def program(self) -> Program:
        return self.problem.program_for(self.choice.variants)

    @property
    def profile(self) -> Profile:
        return self.program.profile

    @property
    def best_known_overhead(self) -> float:
        return self.overhead if self.measured is None else self.measured

    @property
    def time_is(self) -> str:
        """The words by which a report says how `best_known_overhead` was found."""
        if self.measured is None:
            return "estimated"
        return "measured" if self.plain_was_timed else "measured against an estimate"

    @property
    def exceeds_device(self) -> bool:
        """Whether the plan is too large for the device, as it can be even within its budget."""
        return self.memory.exceeds(self.room)

    def usual_candidates(self) -> list[Candidate]:
        """The model's candidates with no fallback. This searches again, and compiles nothing."""
        plain = self.plain_memory
        return Candidates(self.problem, self.plain_flops, lambda: plain.known_temporaries).usual()
