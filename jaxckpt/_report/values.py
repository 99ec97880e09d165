"""Values as a user knows them: a type, an operation, a module and a line of their code."""

import collections
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.control_flow import Checkpoint
from jaxckpt._graph.graph import Graph, Node, type_text
from jaxckpt._graph.names import operation_name
from jaxckpt._graph.primitives import Fusion
from jaxckpt._graph.source import Line, Places, line_of
from jaxckpt._search.lever import Fate, InnerRecipe, Lever, Recipe, SpanLever
from jaxckpt._search.model.costs import Profile
from jaxckpt._text import printable, shorten

ModulePath = tuple[str, ...]

_NUMBER = re.compile(r"(\d+)")
_LONGEST_MODULE_NAME = 56

_COLUMNS = ("fate", "bytes", "count", "value", "made by", "module", "at")
# A row needs this many bytes, and this share of all the values with its fate.
_LEAST_BYTES, _LEAST_SHARE = 16, 0.001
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
    module: ModulePath
    line: Line | None
    size: int
    copies: int


class _Row(NamedTuple):
    size: int  # The bytes of all the row's values.
    copies: int
    type: str
    operation: str = ""
    module: str = ""
    place: str = ""


def place_of(profile: Profile, node: Node) -> str:
    """The line of the user's code that made `node`, such as `model.py:88`."""
    return printable(profile.graph.places.name(line_of(node.source)))


def _describe(graph: Graph, node: Node, value: int, fate: str, count: int) -> Value:
    kind, line = type_text(graph.avals[value]), line_of(node.source)
    return Value(
        fate, kind, operation_name(node), _module_of(node), line, graph.sizes[value], count
    )


def _module_of(node: Node) -> ModulePath:
    """The name scopes that were open when `node` was traced, from the start of its own body."""
    # The stack also holds transformations such as `vmap`, and `einsum` adds its subscripts.
    scopes = (each.name for each in node.source.name_stack.stack if type(each).__name__ == "Scope")
    return tuple(name for name in map(str, scopes) if "->" not in name)


def _shared_name(modules: Iterable[ModulePath]) -> str:
    """One name for modules that differ only in numbers, with `*` for each number that differs."""
    pieces = zip(*(_NUMBER.split("/".join(module)) for module in modules), strict=True)
    name = "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
    return shorten(printable(name), _LONGEST_MODULE_NAME)


def value_table(profile: Profile, recipe: Recipe, most: int) -> list[tuple[str, ...]]:
    """A heading, and for each fate the `most` largest groups of like values and one row for the
    rest. The table is empty if no value is worth a row."""
    values = [value for value in fates(profile, recipe) if value.copies]
    table: list[tuple[str, ...]] = []
    for fate in FATES:
        rows = _grouped([value for value in values if value.fate == fate], profile.graph.places)
        least = max(_LEAST_BYTES, _LEAST_SHARE * sum(row.size for row in rows))
        shown = [row for row in rows[:most] if row.size >= least]
        rest = rows[len(shown) :]
        others = _Row(sum(row.size for row in rest), sum(row.copies for row in rest), "others")
        if others.size >= least:
            shown.append(others)
        table += [(fate, format_bytes(size), str(n), *words) for size, n, *words in shown]
    if not table:
        return []
    table.insert(0, _COLUMNS)
    at = _COLUMNS.index("module")
    has_modules = any(row[at] for row in table[1:])
    return table if has_modules else [row[:at] + row[at + 1 :] for row in table]


def _grouped(values: list[Value], places: Places) -> list[_Row]:
    """The values as rows, largest first. Layers that differ only in their numbers share a row."""
    groups = collections.defaultdict(list)
    for value in values:
        without_numbers = tuple(_NUMBER.split("/".join(value.module))[::2])
        groups[value.type, value.operation, without_numbers, value.line].append(value)
    rows = [
        _Row(
            size=sum(value.size * value.copies for value in group),
            copies=sum(value.copies for value in group),
            type=kind,
            operation=operation,
            module=_shared_name(value.module for value in group),
            place=printable(places.name(line)),
        )
        for (kind, operation, _, line), group in groups.items()
    ]
    return sorted(rows, reverse=True)


def fates(profile: Profile, recipe: Recipe, count: int = 1) -> Iterator[Value]:
    """Each value that the backward pass needs, with its fate, over `count` runs of the graph."""
    graph, marked = profile.graph, _marked(profile, recipe)
    levers = {at: lever for lever in recipe for at in lever.span}
    # Who needs each value: the first node of a recomputed span, or None for all other nodes.
    needed: dict[int, set[int | None]] = {}
    for at in reversed(range(len(graph.nodes))):
        node, cost, lever = graph.nodes[at], profile.costs[at], levers.get(at)
        owner = lever.start if isinstance(lever, SpanLever) else None
        is_saved = cost.is_kernel and node.outputs[0] in getattr(lever, "kernels", ())
        runs_again = cost.reruns and owner is not None and not is_saved
        for value in node.outputs:
            readers = needed.pop(value, set())
            if cost.reruns and not cost.bodies:
                readers.add(owner)
            if not readers:
                continue
            fate = marked.get(value, Fate.RECOMPUTED)
            if fate is not Fate.OFFLOADED and (owner is None or readers != {owner}):
                fate = Fate.KEPT
            is_remade = fate in (Fate.RECOMPUTED, Fate.SLICED)
            runs_again |= is_remade
            if not (is_remade and cost.fusion is Fusion.VIEW):
                yield _describe(graph, node, value, fate, count)
        for value in node.inputs if runs_again else cost.reads:
            needed.setdefault(value, set()).add(owner)
        if cost.bodies and cost.reads:
            all_remade = owner is not None or isinstance(node.flow, Checkpoint)
            is_sliced = any(marked.get(value) is Fate.SLICED for value in node.outputs)
            for found in _body_fates(profile, at, lever if owner is None else None, count):
                if all_remade and found.fate != Fate.SLICED:
                    found = found._replace(fate=Fate.SLICED if is_sliced else Fate.RECOMPUTED)
                yield found


def _marked(profile: Profile, recipe: Recipe) -> dict[int, Fate]:
    """The fates that the levers give this graph's values. A recomputed span keeps nothing for long,
    so of its inner levers only slicing counts."""
    marked: dict[int, Fate] = {}
    for lever in recipe:
        for inner in lever.inner_recipes():
            within = _marked(profile, inner.recipe) if inner.body is None else {}
            marked |= {value: fate for value, fate in within.items() if fate is Fate.SLICED}
        marked |= lever.fates(profile)
    return marked


def _body_fates(profile: Profile, at: int, lever: Lever | None, count: int) -> Iterator[Value]:
    node, bodies = profile.graph.nodes[at], profile.costs[at].bodies
    untouched = [InnerRecipe((), body, (node.flow.trips,)) for body in range(len(bodies))]
    for recipe, index, trips in (lever and lever.inner_recipes()) or untouched:
        body, is_nested = bodies[index or 0], len(trips) > 1
        marked = {} if is_nested else _marked(body, recipe)
        for value, position in zip(node.outputs, node.flow.carries, strict=False):
            fate = marked.get(body.graph.inputs[position], Fate.KEPT)
            carry = _describe(profile.graph, node, value, fate, count * trips[0])
            yield carry._replace(operation="scan carry")
        for found in fates(body, recipe, count * math.prod(trips)):
            found = found._replace(module=_module_of(node) + found.module)
            yield found._replace(fate=Fate.RECOMPUTED) if is_nested else found
