"""A plan as text."""

from collections.abc import Iterator

from jaxckpt._graph.costs import Profile
from jaxckpt._graph.regions import Axes
from jaxckpt._graph.source import Places, line_of
from jaxckpt._planner.figures import Figures
from jaxckpt._planner.recipe import Choice, Loop, Recipe, Segment, Slices, children
from jaxckpt._report.text import printable
from jaxckpt._report.values import COLUMNS, describe, sliced_values, value_rows
from jaxckpt._sizes import format_bytes

CANNOT_OFFLOAD = "The program asks to offload, which saves nothing on this back end."
_ROWS = 8  # For each fate.

Remark = tuple[str, str]  # A heading of one word or none, and its text.


def plan_table(profile: Profile, choice: Choice, figures: Figures) -> str:
    peak, plain = figures.memory.peak, figures.plain.peak
    share = f"{peak / max(plain, 1):.0%} of the plain program's {format_bytes(plain)}"
    refused = ", which the compiler refuses" if figures.plain.refused else ""
    said = [
        ("peak", f"{format_bytes(peak)}, {share}{refused}"),
        ("overhead", f"{figures.overhead:.1%} more time, estimated"),
        *remarks(profile, choice, figures),
    ]
    lines = [
        title(figures),
        *(f"  {word:10}{text}" if word else f"  {text}" for word, text in said),
    ]
    if rows := value_rows(profile, choice.recipe, _ROWS):
        lines += ["", *_align([("", *COLUMNS[1:]), *rows])]
    return "\n".join(lines)


def title(figures: Figures) -> str:
    budget = "" if figures.budget is None else f", in a budget of {format_bytes(figures.budget)}"
    return f"Plan for {figures.target}{budget}"


def remarks(profile: Profile, choice: Choice, figures: Figures) -> Iterator[Remark]:
    """What there is to say beside the peak and the overhead."""
    yield from _structure(profile, choice.recipe)
    yield from _savings(figures.savings, split=choice.microbatches > 1)
    if figures.exceeds_device:
        yield "warning", f"more than the {format_bytes(figures.room)} that JAX gets of this device"
    if figures.memory.host:
        optimizer = ", the optimizer's state included" if choice.offload_optimizer else ""
        yield "host", f"{format_bytes(figures.memory.host)} offloaded{optimizer}"
    if figures.offloads_in_vain:
        yield "host", CANNOT_OFFLOAD
    if choice.microbatches > 1:
        yield "split", f"{choice.microbatches} microbatches; below are the values of one"
    if not choice.recipe:
        yield "", "jaxckpt recomputes nothing."


_SAVED_BY = {
    "checkpointing": "checkpointing, slicing and offload (enable_gradient_checkpointing)",
    "in place": "updating the state in place (enable_in_place_operations)",
    "reuse": "computing equal values once, in the graph (enable_tensor_reuse)",
    "late values": "making values late, in the graph (enable_lifetime_optimization)",
    "scheduler": "the scheduler for memory (enable_lifetime_optimization)",
}


def _savings(savings: dict[str, int], split: bool) -> list[Remark]:
    how = _SAVED_BY | (
        {"checkpointing": "checkpointing, slicing, offload and any automatic split"}
        if split
        else {}
    )
    return [("saved", f"{format_bytes(n)} by {how[name]}") for name, n in savings.items() if n > 0]


def _structure(profile: Profile, recipe: Recipe) -> Iterator[Remark]:
    if segments := _count_segments(recipe):
        depth = _depth(recipe)
        yield "segments", str(segments) + (f", up to {depth} levels deep" if depth > 1 else "")
    yield from dict.fromkeys(_loops(profile, recipe, Places.of(profile.graph)))


def _count_segments(recipe: Recipe) -> int:
    return sum(
        isinstance(step, Segment) + sum(map(_count_segments, children(step))) for step in recipe
    )


def _depth(recipe: Recipe) -> int:
    depths = (isinstance(step, Segment) + max(map(_depth, children(step))) for step in recipe)
    return max(depths, default=0)


def _loops(profile: Profile, recipe: Recipe, places: Places) -> Iterator[Remark]:
    for step in recipe:
        node, bodies = profile.graph.nodes[step.start], profile.costs[step.start].bodies
        if isinstance(step, Loop):
            runs = " + ".join(" x ".join(map(str, run.shape)) for run in step.runs)
            yield "scan", f"{runs} trips, at {printable(places.name(line_of(node.source)))}"
        if isinstance(step, Slices):
            yield "slices", _slices(profile, step, places)
        for index, child in enumerate(children(step)):
            inside = profile if isinstance(step, Segment | Slices) else bodies[index % len(bodies)]
            yield from _loops(inside, child, places)


def _slices(profile: Profile, step: Slices, places: Places) -> str:
    """A loop over slices, by the largest value that it never makes whole."""
    graph, dims = profile.graph, sliced_values(profile, step)
    value = max(dims, key=graph.sizes.__getitem__)
    largest = describe(graph, graph.nodes[Axes.of(graph).makers[value]], value)
    place = printable(places.name(largest.line))
    return f"{step.trips} along axis {dims[value]} of {largest.type}, at {place}"


def _align(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{w}}" for cell, side, w in zip(row, "<>><<<", widths, strict=True))
        yield ("  " + "  ".join(cells)).rstrip()
