"""A plan as text."""

import collections
from collections.abc import Iterator

from jaxckpt._graph.costs import Profile
from jaxckpt._graph.regions import Axes
from jaxckpt._planner.figures import Figures
from jaxckpt._planner.recipe import Choice, Loop, Recipe, Segment, Slices, children
from jaxckpt._report.values import describe, fates, printable_line, sliced_values
from jaxckpt._sizes import format_bytes

CANNOT_OFFLOAD = "The program asks to offload, which saves nothing on this back end."
_ROWS = 8  # For each fate.


def plan_table(profile: Profile, choice: Choice, figures: Figures) -> str:
    recipe, peak, plain = choice.recipe, figures.memory.peak, figures.plain.peak
    share = f"{peak / max(plain, 1):.0%} of the plain program's {format_bytes(plain)}"
    budget = "" if figures.budget is None else f", in a budget of {format_bytes(figures.budget)}"
    lines = [
        f"Plan for {figures.target}{budget}",
        f"  peak      {format_bytes(peak)}, {share}"
        + (", which the compiler refuses" if figures.plain.refused else ""),
        f"  overhead  {figures.overhead:.1%} more time, estimated",
        *(f"  {line}" for line in _structure(profile, recipe)),
        *_savings(figures.savings, split=choice.microbatches > 1),
    ]
    if figures.memory.refused or 0 < figures.room < peak:
        lines.append(
            f"  warning   more than the {format_bytes(figures.room)} that JAX gets of this device"
        )
    if figures.memory.host:
        optimizer = ", the optimizer's state included" if choice.offload_optimizer else ""
        lines.append(f"  host      {format_bytes(figures.memory.host)} offloaded{optimizer}")
    if figures.offloads_in_vain:
        lines.append(f"  host      {CANNOT_OFFLOAD}")
    if choice.microbatches > 1:
        lines.append(f"  split     {choice.microbatches} microbatches; below are the values of one")
    if not recipe:
        lines.append("  jaxckpt recomputes nothing.")
    counts: collections.Counter[tuple[str, str, str, str, int]] = collections.Counter()
    for value in fates(profile, recipe):
        counts[value[:5]] += value.copies
    rows: list[tuple[str, ...]] = [("", "bytes", "count", "value", "made by", "at")]
    for fate in ("kept", "offloaded", "recomputed", "sliced"):
        groups = [(key[4] * n, n, *key[1:4]) for key, n in counts.items() if key[0] == fate and n]
        groups.sort(reverse=True)
        rows += [(fate, format_bytes(size), str(n), *rest) for size, n, *rest in groups[:_ROWS]]
        if rest := groups[_ROWS:]:
            size, n = sum(group[0] for group in rest), sum(group[1] for group in rest)
            rows.append((fate, format_bytes(size), str(n), "others", "", ""))
    return "\n".join([*lines, "", *_align(rows)] if len(rows) > 1 else lines)


_SAVED_BY = {
    "checkpointing": "checkpointing, slicing and offload (enable_gradient_checkpointing)",
    "in place": "updating the state in place (enable_in_place_operations)",
    "reuse": "computing equal values once, in the graph (enable_tensor_reuse)",
    "late values": "making values late, in the graph (enable_lifetime_optimization)",
    "scheduler": "the scheduler for memory (enable_lifetime_optimization)",
}


def _savings(savings: dict[str, int], split: bool) -> list[str]:
    how = _SAVED_BY | (
        {"checkpointing": "checkpointing, slicing, offload and any automatic split"}
        if split
        else {}
    )
    return [f"  saved     {format_bytes(n)} by {how[name]}" for name, n in savings.items() if n > 0]


def _structure(profile: Profile, recipe: Recipe) -> Iterator[str]:
    if segments := _count_segments(recipe):
        depth = _depth(recipe)
        yield f"segments  {segments}" + (f", up to {depth} levels deep" if depth > 1 else "")
    yield from dict.fromkeys(_loops(profile, recipe))


def _count_segments(recipe: Recipe) -> int:
    return sum(
        isinstance(step, Segment) + sum(map(_count_segments, children(step))) for step in recipe
    )


def _depth(recipe: Recipe) -> int:
    depths = (isinstance(step, Segment) + max(map(_depth, children(step))) for step in recipe)
    return max(depths, default=0)


def _loops(profile: Profile, recipe: Recipe) -> Iterator[str]:
    for step in recipe:
        node, bodies = profile.graph.nodes[step.start], profile.costs[step.start].bodies
        if isinstance(step, Loop):
            runs = " + ".join(" x ".join(map(str, run.shape)) for run in step.runs)
            yield f"scan      {runs} trips, at {printable_line(node)}"
        if isinstance(step, Slices):
            yield f"slices    {_slices(profile, step)}"
        for index, child in enumerate(children(step)):
            inside = profile if isinstance(step, Segment | Slices) else bodies[index % len(bodies)]
            yield from _loops(inside, child)


def _slices(profile: Profile, step: Slices) -> str:
    """A loop over slices, by the largest value that it never makes whole."""
    graph, dims = profile.graph, sliced_values(profile, step)
    value = max(dims, key=graph.sizes.__getitem__)
    largest = describe(graph, graph.nodes[Axes.of(graph).makers[value]], value)
    return f"{step.trips} along axis {dims[value]} of {largest.type}, at {largest.line}"


def _align(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{w}}" for cell, side, w in zip(row, "<>><<<", widths, strict=True))
        yield ("  " + "  ".join(cells)).rstrip()
