"""Why a plan's largest values stay whole: for each, the operation that ends its axes."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import AxisPath, follow_forward
from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.graph import Graph, type_text
from jaxckpt._graph.source import line_of
from jaxckpt._graph.unpacking import unpacking_nodes
from jaxckpt._report.causes import Cause, cause_at_end, cause_of
from jaxckpt._report.values import place_of
from jaxckpt._rewrites.wide import WIDER, weights
from jaxckpt._search.lever import Fate, Recipe
from jaxckpt._search.model.costs import Profile

_MOST_OBSTACLES = 3  # The most that a report names.
_MOST_AXES = 2  # The most axes explained for one value.
_MOST_KINDS = 40  # Only this many kinds of value are examined.
_LEAST_SHARE = 1 / 16  # Values matter if they have this share of the plan's temporaries.
_ENOUGH_SLICES = 8  # If an axis this long can be sliced, the value has no obstacle.
_POOR_SAVING = 4  # A plan that saves less than this factor is always explained.


class _WholeValue(NamedTuple):
    graph: Graph
    value: int

    @property
    def size(self) -> int:
        return self.graph.sizes[self.value]


def obstacles(profile: Profile, recipe: Recipe, temporaries: int, plain: float) -> list[str]:
    """A phrase on why each kind of large value is not sliced, the largest first.

    `temporaries` and `plain` are the bytes of temporaries in the plan and in the plain program.
    `plain` is infinite if the plan need not be the leanest.
    """
    kinds = collections.defaultdict[object, list[_WholeValue]](list)
    for whole in _whole_values(profile, recipe):
        line = line_of(whole.graph.nodes[whole.graph.makers[whole.value]].source)
        kinds[line, type_text(whole.graph.avals[whole.value])].append(whole)
    least, is_poor = max(_LEAST_SHARE * temporaries, 1), _POOR_SAVING * temporaries > plain
    # If little was saved, many small values of one kind may be the reason.
    matter = (x for x in kinds.values() if x[0].size * (len(x) if is_poor else 1) >= least)
    wholes = sorted(matter, key=lambda alike: -alike[0].size)[:_MOST_KINDS]

    def subject(whole: _WholeValue) -> str:
        graph, value = whole
        place = place_of(profile, graph.nodes[graph.makers[value]])
        return f"{type_text(graph.avals[value])} ({format_bytes(whole.size)}) of {place}"

    def explained(cause: Cause) -> str:
        advice = f" ({cause.advice})" if cause.advice else ""
        return f"{cause.name} at {place_of(profile, cause.node)}: {cause.reason}{advice}"

    found = dict[object, str]()
    for alike in wholes:
        if causes := _causes(*alike[0]) or _causes(*alike[-1]):
            texts = list(dict.fromkeys(map(explained, causes)))[:_MOST_AXES]
            because = "; and along another axis, because of ".join(texts)
            text = f"{subject(alike[0])} is not sliced, because of {because}"
            found.setdefault(place_of(profile, causes[0].node), text)
        if len(found) == _MOST_OBSTACLES:
            break
    if is_poor and wholes and not found:
        text = "a loop would keep about as much at its ends, or add more work than is allowed"
        graph, value = wholes[0][0]
        if graph.makers[value] in unpacking_nodes(graph):
            text = "it is a weight that the model unpacks. Only one such exists at a time"
        return [f"{subject(wholes[0][0])} is not sliced, because {text}"]
    return list(found.values())


def _whole_values(profile: Profile, recipe: Recipe) -> Iterator[_WholeValue]:
    graph, sliced, inner = profile.graph, set[int](), dict[tuple[int, int], Recipe]()
    levers = list(recipe)
    for lever in levers:  # The loop appends the inner levers.
        sliced.update(v for v, fate in lever.fates(profile).items() if fate is Fate.SLICED)
        for held in lever.inner_recipes():
            if held.body is None:
                levers += held.recipe
            else:
                inner[lever.start, held.body] = held.recipe
    for at, (node, cost) in enumerate(zip(graph.nodes, profile.costs, strict=True)):
        if not sliced.isdisjoint(node.outputs):
            continue
        if not axes_of(graph).is_formula(node):
            yield from (_WholeValue(graph, v) for v in node.outputs if v not in weights(graph))
        for index, body in enumerate(cost.bodies):
            yield from _whole_values(body, inner.get((at, index), ()))


def _causes(graph: Graph, value: int) -> list[Cause]:
    """What ends each axis of `value` while it is still wide, furthest first. Empty if a long axis
    goes through, so that slicing was just not worth it."""
    axes, at = axes_of(graph), graph.makers[value]
    maker, shape = graph.nodes[at], getattr(graph.avals[value], "shape", ())
    position, ends = maker.outputs.index(value), []
    for mapping in axes.mappings(maker):
        if isinstance(dim := mapping.outputs[position], int):
            states = dict(zip(maker.outputs, mapping.outputs, strict=True))
            path = follow_forward(axes, states, {at: mapping})
            if _ends_while_wide(graph, path, graph.sizes[value]):
                ends.append(path)
            elif shape[dim] >= min(_ENOUGH_SLICES, max(shape)):
                return []
    if ends:
        return [cause_at_end(graph, path, {}) for path in sorted(ends, key=lambda x: -x.stop)]
    if max(shape, default=1) == 1 or not maker.inputs or maker.name == "optimization_barrier":
        return []
    # No axis goes through `maker`, so explain the longest axis of its largest operand.
    operand = max(maker.inputs, key=graph.sizes.__getitem__)
    sizes = getattr(graph.avals[operand], "shape", ())
    longest = sizes.index(max(sizes)) if sizes else None
    return [cause_of(graph, maker, [longest if v == operand else None for v in maker.inputs])]


def _ends_while_wide(graph: Graph, path: AxisPath, size: int) -> bool:
    """Whether `path` ends while a value of about `size` bytes is still waiting to be read."""
    last_read = -1
    for at, mapping in path.mappings.items():
        if 0 <= last_read < at:
            return False
        for value, state in zip(graph.nodes[at].outputs, mapping.outputs, strict=True):
            if isinstance(state, int) and WIDER * graph.sizes[value] > size:
                last_read = max(last_read, graph.last_use.get(value, at))
    return last_read >= path.stop
