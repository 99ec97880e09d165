"""Values as a user knows them: a type, an operation and a line of their code."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt._graph.costs import Profile
from jaxckpt._graph.ir import Graph, Node
from jaxckpt._graph.primitives import Kind
from jaxckpt._graph.rebuild import scan_operands
from jaxckpt._graph.regions import Axes, Seed
from jaxckpt._graph.source import Line, Places, line_of
from jaxckpt._planner.recipe import Call, Loop, Recipe, Run, Segment, Slices
from jaxckpt._report.text import printable
from jaxckpt._sizes import format_bytes

COLUMNS = ("fate", "bytes", "count", "value", "made by", "at")
FATES = {
    "kept": "Kept values live from the forward pass to the backward pass.",
    "offloaded": "Offloaded values wait in host memory until the backward pass needs them.",
    "recomputed": "Recomputed values are made again a segment at a time, and never all at once.",
    "sliced": "Sliced values are made, and made again, a slice at a time, and never held whole.",
}


class Value(NamedTuple):
    fate: str  # One of `FATES`.
    type: str
    operation: str
    line: Line | None
    size: int
    copies: int


def describe(graph: Graph, node: Node, value: int, fate: str = "", count: int = 1) -> Value:
    aval = graph.avals[value]
    dtype = str(getattr(aval, "dtype", "token"))
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")):
        dtype = dtype.replace(long, short)
    shape = ",".join(map(str, getattr(aval, "shape", ())))
    line = line_of(node.source)
    return Value(fate, f"{dtype}[{shape}]", node.name, line, graph.sizes[value], count)


def value_rows(profile: Profile, recipe: Recipe, most: int) -> list[tuple[str, ...]]:
    """Rows under `COLUMNS`: for each fate, the `most` largest groups of like values, and others."""
    places = Places.of(profile.graph)
    counts: collections.Counter[Value] = collections.Counter()
    for value in fates(profile, recipe):
        counts[value._replace(copies=1)] += value.copies
    rows: list[tuple[str, ...]] = []
    for fate in FATES:
        groups = [
            (value.size * n, n, value.type, value.operation, printable(places.name(value.line)))
            for value, n in counts.items()
            if value.fate == fate and n
        ]
        groups.sort(reverse=True)
        if rest := groups[most:]:
            size, count = sum(group[0] for group in rest), sum(group[1] for group in rest)
            groups[most:] = [(size, count, "others", "", "")]
        rows += [(fate, format_bytes(size), str(n), *words) for size, n, *words in groups]
    return rows


def sliced_values(profile: Profile, step: Slices) -> dict[int, int]:
    """The values that a loop makes a slice at a time, with the dimension that it slices."""
    ways, _ = Axes.of(profile.graph).thread(Seed(*step.axis))
    return {
        value: dim
        for at, way in ways.items()
        if step.start <= at < step.stop
        for value, dim in zip(profile.graph.nodes[at].outputs, way.outputs, strict=True)
        if isinstance(dim, int)
    }


def fates(profile: Profile, recipe: Recipe, count: int = 1) -> Iterator[Value]:
    """What becomes of each value that the backward pass needs, in `count` runs of the graph."""
    graph = profile.graph
    steps = {step.start: step for step in recipe}
    segment_at = {
        at: step if isinstance(step, Segment) else Segment(step.start, step.stop)
        for step in recipe
        if isinstance(step, Segment | Slices)
        for at in range(step.start, step.stop)
    }
    sliced = {value for step in _all_slices(recipe) for value in sliced_values(profile, step)}
    offloaded = {value for step in segment_at.values() for value in step.offloaded}
    needed: dict[int, set[Segment | None]] = {}  # By whom: a segment, or the plain nodes.
    for at in reversed(range(len(graph.nodes))):
        node, cost, segment = graph.nodes[at], profile.costs[at], segment_at.get(at)
        owner = segment and Segment(segment.start, segment.stop)
        runs = cost.reruns and segment is not None
        for value in node.outputs:
            readers = needed.pop(value, set())
            if cost.reruns and not cost.bodies:
                readers.add(owner)
            if readers and value in offloaded:
                yield describe(graph, node, value, "offloaded", count)
            elif readers - {owner} or (readers and (segment is None or value in segment.saved)):
                yield describe(graph, node, value, "kept", count)
            elif readers:
                runs = True
                if cost.kind is not Kind.VIEW:
                    fate = "sliced" if value in sliced else "recomputed"
                    yield describe(graph, node, value, fate, count)
        for value in node.inputs if runs else cost.reads:
            needed.setdefault(value, set()).add(owner)
        if cost.bodies and cost.reads:
            step = steps.get(at) if segment is None else None
            inner = _body_fates(profile, at, step, count)
            again = segment is not None or node.name == "remat2"
            fate = "recomputed" if sliced.isdisjoint(node.outputs) else "sliced"
            for found in inner:
                yield found._replace(fate=fate) if again and found.fate != "sliced" else found


def _all_slices(recipe: Recipe) -> Iterator[Slices]:
    """Those of this graph, and not of its bodies."""
    for step in recipe:
        yield from [step] if isinstance(step, Slices) else []
        yield from _all_slices(step.inner) if isinstance(step, Segment | Slices) else []


def _body_fates(profile: Profile, at: int, step: object, count: int) -> Iterator[Value]:
    node, bodies = profile.graph.nodes[at], profile.costs[at].bodies
    if node.name != "scan":
        recipes = step.bodies if isinstance(step, Call) else [()] * len(bodies)
        for body, recipe in zip(bodies, recipes, strict=True):
            yield from fates(body, recipe, count)
        return
    (body,) = bodies
    _, carries, _ = scan_operands(node, body.graph.inputs)
    for shape, recipe in step.runs if isinstance(step, Loop) else (Run((node.trips,), ()),):
        trips = math.prod(shape)
        away = {v for step in recipe if isinstance(step, Segment) for v in step.offloaded}
        for value, carried in zip(node.outputs, carries, strict=False):
            fate = "offloaded" if carried in away and len(shape) == 1 else "kept"
            carry = describe(profile.graph, node, value, fate, count * shape[0])
            yield carry._replace(operation="scan carry")
        for inner in fates(body, recipe, count * trips):
            yield inner._replace(fate="recomputed") if len(shape) > 1 else inner
