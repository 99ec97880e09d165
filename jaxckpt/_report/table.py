"""A plan as text."""

import functools
import math
from collections.abc import Iterable, Iterator

from jaxckpt._common.sizes import format_bytes
from jaxckpt._report.obstacles import obstacles
from jaxckpt._report.parts import SPEC_COLUMNS, UNLISTED, parts_of, spec_rows
from jaxckpt._report.traffic import host_remarks
from jaxckpt._report.values import place_of, value_table
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.outcome import Outcome
from jaxckpt._search.variant import LossVariant, Stage
from jaxckpt._text import printable

CANNOT_OFFLOAD = "The program asks to offload, which saves nothing on this back end."
_ROWS = 8  # The most rows of values for each fate.


def plan_table(outcome: Outcome) -> str:
    peak, plain = outcome.memory.peak, outcome.plain_memory.peak
    share = f"{peak / max(plain, 1):.0%} of the plain program's {format_bytes(plain)}"
    refused = ", which the compiler refuses" if outcome.plain_memory.refused else ""
    overhead = outcome.best_known_overhead
    less_or_more = "less" if overhead < 0 else "more"
    said = [
        ("peak", f"{format_bytes(peak)}, {share}{refused}"),
        ("overhead", f"{abs(overhead):.1%} {less_or_more} time, {outcome.time_is}"),
        *remarks(outcome),
    ]
    lines = [title(outcome)]
    lines += [f"  {word:9} {text}" if word else f"  {text}" for word, text in said]
    lines += ["", *_align(part_rows(outcome), "<><")]
    if rows := spec_rows(outcome.program):
        lines += ["", *_align([SPEC_COLUMNS, *rows], "<><<"), f"  {UNLISTED}"]
    if table := value_table(outcome.profile, outcome.choice.recipe, _ROWS):
        heading, *rows = table
        lines += ["", *_align([("", *heading[1:]), *rows], "<>>".ljust(len(heading), "<"))]
    return "\n".join(lines)


def part_rows(outcome: Outcome) -> list[tuple[str, ...]]:
    parts = parts_of(outcome.program, outcome.choice.recipe, outcome.memory)
    return [(name, format_bytes(size), where) for name, size, where in parts]


def title(outcome: Outcome) -> str:
    budget = "" if outcome.budget is None else f", in a budget of {format_bytes(outcome.budget)}"
    return f"Plan for {outcome.program.target.name}{budget}"


def remarks(outcome: Outcome) -> Iterator[Remark]:
    """The lines of a plan's summary that follow its peak and overhead."""
    recipe, variants = outcome.choice
    for method, line in outcome.attention:
        yield "attention", f"{method}, at {printable(outcome.profile.graph.places.name(line))}"
    yield from _lever_remarks(outcome)
    if (is_least := outcome.program.memory.max_memory_usage == "min") or recipe:
        plain = outcome.plain_memory.temporaries if is_least else math.inf
        found = obstacles(outcome.profile, recipe, outcome.memory.temporaries, plain)
        yield from (("whole", text) for text in found)
    yield from _savings(outcome)
    if outcome.exceeds_device:
        yield "warning", f"more than the {format_bytes(outcome.room)} that JAX gets of this device"
    yield from host_remarks(outcome)
    if outcome.offloads_in_vain:
        yield "host", CANNOT_OFFLOAD
    yield from outcome.program.remarks()
    for variant in variants:
        yield from variant.remarks()
    if not recipe and all(x.is_for_speed for x in variants if isinstance(x, LossVariant)):
        yield "", "jaxckpt recomputes nothing."


def _lever_remarks(outcome: Outcome) -> Iterable[Remark]:
    """The levers' remarks, without the repeats that like layers would give."""
    recipe, place = outcome.choice.recipe, functools.partial(place_of, outcome.profile)

    def of_each(profile: Profile, recipe: Recipe) -> Iterator[Remark]:
        for lever in recipe:
            yield from lever.remarks(profile, place)
            bodies = profile.costs[lever.start].bodies
            for inner in lever.inner_recipes():
                within = profile if inner.body is None else bodies[inner.body]
                yield from of_each(within, inner.recipe)

    summaries = (remark for kind in outcome.problem.levers for remark in kind.summary(recipe))
    return dict.fromkeys([*summaries, *of_each(outcome.profile, recipe)])


def _savings(outcome: Outcome) -> list[Remark]:
    memory, before_last_resort = outcome.memory, outcome.memory_before_last_resort.peak
    # The plain program is not tidied.
    graphs = list(outcome.profile.graph.walk()) if outcome.choice.recipe else []
    levers = "checkpointing, slicing and offload (enable_gradient_checkpointing)"
    if outcome.program.microbatches > 1:
        levers = "checkpointing, slicing, offload and any automatic split"
    if outcome.attention:
        levers = f"attention, {levers}"
    of_state = [v.activity for v in outcome.choice.variants if v.stage is Stage.FALLBACK]
    if of_state:
        uses_levers = outcome.choice.recipe or outcome.program.microbatches > 1
        levers = ", and ".join([*of_state, levers] if uses_levers else of_state)
    last_resorts = " and ".join(v.saves_by for v in outcome.choice.variants if v.saves_by)
    shared = sum(graph.shared_bytes for graph in graphs)
    delayed = sum(graph.delayed_bytes for graph in graphs)
    savings = {
        levers: outcome.plain_memory.peak - before_last_resort,
        "updating the state in place (enable_in_place_operations)": memory.aliased,
        "computing equal values once, in the graph (enable_tensor_reuse)": shared,
        "making values late, in the graph (enable_lifetime_optimization)": delayed,
        last_resorts: before_last_resort - memory.peak,
    }
    return [("saved", f"{format_bytes(n)} by {how}") for how, n in savings.items() if n > 0]


def _align(rows: list[tuple[str, ...]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{w}}" for cell, side, w in zip(row, sides, widths, strict=True))
        yield ("  " + "  ".join(cells)).rstrip()
