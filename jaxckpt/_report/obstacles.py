"""Why a plan's largest values stay whole: for each, the operation that ends its axes."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt import _compat
from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.paths import AxisPath, follow_forward
from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.control_flow import Scan
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.graph import Graph, Node, type_text
from jaxckpt._graph.vmapped import one_row
from jaxckpt._graph.without_rules import REASONS
from jaxckpt._report.values import place_of
from jaxckpt._rewrites.wide import WIDER, weights
from jaxckpt._search.lever import Fate, Recipe
from jaxckpt._search.model.costs import Profile
from jaxckpt._text import printable

_MOST_OBSTACLES = 3  # The most that a report names.
_MOST_AXES = 2  # The most axes explained for one value.
_MOST_VALUES = 40  # Only this many of the largest values are examined.
_LEAST_SHARE = 1 / 16  # A value matters if it has this share of the plan's temporaries.
_ENOUGH_SLICES = 8  # An axis of this length that goes through is as good as any.


class _WholeValue(NamedTuple):
    graph: Graph
    value: int


def obstacles(profile: Profile, recipe: Recipe, temporaries: int) -> list[str]:
    """A phrase on why each large value is not sliced, the largest value first."""

    found = dict[object, str]()
    wholes = sorted(_whole_values(profile, recipe), key=lambda x: -x.graph.sizes[x.value])
    for graph, value in wholes[:_MOST_VALUES]:
        if len(found) == _MOST_OBSTACLES or graph.sizes[value] < max(_LEAST_SHARE * temporaries, 1):
            break
        if ends := _obstacles_of(graph, value):
            causes = [f"{_name(end)} at {place_of(profile, end)}: {ends[end]}" for end in ends]
            found.setdefault(
                place_of(profile, next(iter(ends))),
                f"{type_text(graph.avals[value])} ({format_bytes(graph.sizes[value])}) of "
                f"{place_of(profile, graph.nodes[graph.makers[value]])} is not sliced, because of "
                + "; and along another axis, because of ".join(causes[:_MOST_AXES]),
            )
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


def _obstacles_of(graph: Graph, value: int) -> dict[Node, str]:
    """The nodes at which the axes of `value` end while it is still wide, furthest first, each with
    its reason. Empty if a long axis goes through, so that slicing was just not worth it."""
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
                return {}
    if not ends:
        return {maker: _reason(maker, reads_total=False)} if max(shape, default=1) > 1 else {}
    furthest = sorted(ends, key=lambda path: -path.stop)
    return {graph.nodes[path.stop]: _reason_at_end(graph, at, path) for path in furthest}


def _reason_at_end(graph: Graph, first: int, path: AxisPath) -> str:
    mappings, stop = path
    totals = {
        v
        for each, m in mappings.items()
        for v, s in zip(graph.nodes[each].outputs, m.outputs, strict=True)
        if isinstance(s, Partial)
    }
    for node in (graph.nodes[each] for each in range(first, stop) if each not in mappings):
        totals.update(() if totals.isdisjoint(node.inputs) else node.outputs)
    return _reason(graph.nodes[stop], not totals.isdisjoint(graph.nodes[stop].inputs))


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


def _name(node: Node) -> str:
    return _compat.normalizer_in(node.eqn) or printable(node.name)


def _reason(node: Node, reads_total: bool) -> str:
    if reads_total:
        return "it needs a total over all slices, and taking that first would repeat much work"
    if _compat.normalizer_in(node.eqn):
        return "it mixes positions along the axis"
    if node.name in CUSTOM_DERIVATIVES:
        return "its function or its rule mixes positions, or cannot be read"
    if isinstance(node.flow, Scan) or node.name == "while":
        return "its trips depend on each other, and its body mixes the other axes"
    if one_row(node.eqn) is not None:
        return (
            "only the axis of its vmap can pass, and only if no result, random generator or "
            "custom_vjp is shared by its rows"
        )
    if node.name in REASONS:
        return REASONS[node.name]
    is_known = node.primitive.axis_rule is not None or bool(node.bodies)
    return "it mixes positions along the axis" if is_known else "jaxckpt has no rule for it"
