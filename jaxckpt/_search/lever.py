"""The interface of a lever: a way to trade time for memory on some nodes of a graph.

A lever is a frozen dataclass of plain data. The class offers moves to the search, and an instance
is one use of it, at one place, which can run, report and be stored. A recipe lists such uses.
To add one, subclass `SpanLever` or `NodeLever`, and name it in `_levers/__init__.py`.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import Values, run_nodes
from jaxckpt._search.chain import Moves, MoveTable
from jaxckpt._search.model.costs import Cost, Profile
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.model.graph_model import Enclosure, GraphModel
from jaxckpt._targets.hardware import Hardware

Recipe: TypeAlias = tuple["Lever", ...]  # In order. Nodes that none of them covers run as they are.
Remark: TypeAlias = tuple[str, str]  # A line of a report: a heading of one word or none, and text.


class Option(NamedTuple):
    estimate: Estimate
    recipe: Recipe


class Site(NamedTuple):
    """A node with bodies, as the search shows it to a lever."""

    at: int
    node: Node
    cost: Cost
    hardware: Hardware
    held: Sequence[bool]  # For each operand, whether it stays in memory beside any copy of it.
    body_options: Callable[[Profile], list[Option]]  # The frontier of a body, leanest first.
    may_nest: Callable[[Profile], bool]  # Whether a body may be in a nest, which runs it all again.


class InnerRecipe(NamedTuple):
    """A recipe that a lever holds."""

    recipe: Recipe
    body: int | None = None  # Which of the node's bodies it is for, or None for the lever's span.
    # How often the recipe runs. Several numbers stand for nested loops, which each run it again.
    trips: tuple[int, ...] = (1,)


class Fate(enum.StrEnum):
    """What becomes of a value that the backward pass needs."""

    KEPT = enum.auto()
    OFFLOADED = enum.auto()
    RECOMPUTED = enum.auto()
    SLICED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Lever(abc.ABC):
    start: int  # The first node that the lever covers.

    activity: ClassVar[str]  # For warnings and bans: "jaxckpt failed while ...".
    # The lever's name in plan files. Fields are stored by name too, so a new one needs a default.
    stored_as: ClassVar[str]
    stored_parts: ClassVar[tuple[type, ...]] = ()  # The named tuples that its fields hold.
    # A fallback joins only a second search, whose candidates compile if they may beat the first's.
    is_fallback: ClassVar[bool] = False
    only_recomputes: ClassVar[bool] = False  # If so, it is useless for a graph with no gradient.
    follows_thresholds: ClassVar[bool] = False  # If so, it is also used when there is no budget.

    @property
    @abc.abstractmethod
    def span(self) -> range:
        """The nodes that the lever covers."""

    # The three kinds of move that a lever may offer the search.

    @classmethod
    def span_moves(cls, model: GraphModel, start: int) -> Iterable[Moves]:
        """Moves from the cut `start` that hold no other lever."""
        return ()

    @classmethod
    def node_options(cls, site: Site) -> list[Option]:
        """Ways to run one node that has bodies. The estimates are for that node alone."""
        return []

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        """Moves that hold a chain of other moves. Each joins `table` as it is yielded, after the
        moves of levers listed later. `table_within` makes a table of span and node moves alone."""
        return ()

    @classmethod
    def prepare(cls, model: GraphModel) -> None:
        """Fill `model.cached` for `enclosing_moves`, without reading `model.plain_spans`. The plain
        program is still compiling meanwhile, so this work adds no time."""
        return

    @classmethod
    def suits(cls, hardware: Hardware) -> bool:
        """Whether the lever can save memory on this hardware at all."""
        return True

    # Running the lever.

    @abc.abstractmethod
    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """Run the span, and add to `values` whatever is read after it. If `needs_barrier` is false,
        a loop's trips already keep the span apart from its recomputation."""

    def inner_recipes(self) -> list[InnerRecipe]:
        """The recipes that the lever holds, for reports and for finding a fault within it."""
        return []

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        """A copy of the lever, with `recipes` in place of its `inner_recipes`."""
        return self

    # Reporting the lever.

    @classmethod
    def summary(cls, recipe: Recipe) -> Iterable[Remark]:
        """A report's lines on all uses of this kind of lever in `recipe` together."""
        return ()

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterable[Remark]:
        """A report's lines on this one use. `place` names the user's line for a node."""
        return ()

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        """The fate of each value of the span that is not simply recomputed."""
        return {}


@dataclasses.dataclass(frozen=True)
class SpanLever(Lever):
    """A lever whose backward pass runs the nodes from `start` to `stop` again, or some of them."""

    stop: int

    @property
    def span(self) -> range:
        return range(self.start, self.stop)


@dataclasses.dataclass(frozen=True)
class NodeLever(Lever):
    """A lever that rebuilds the one node at `start`, which has bodies."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + 1)

    @abc.abstractmethod
    def rebuild(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        """Run `node` on `operands` in this lever's way, and return its results."""

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        def apply(at: int, operands: list[Any]) -> Sequence[Any]:
            node = graph.nodes[at]
            if not node.bodies:  # Within a slice, the node may have run before the loop.
                return graph.apply(at, operands)
            with node.context(), node.eqn.ctx.manager:
                return self.rebuild(node, operands)

        run_nodes(graph, self.span, values, apply)


def all_levers(recipe: Recipe) -> Iterator[Lever]:
    """Yield the levers of `recipe`, and those within them at any depth."""
    for lever in recipe:
        yield lever
        for inner in lever.inner_recipes():
            yield from all_levers(inner.recipe)


def uses(recipe: Recipe, kind: type[Lever] | tuple[type[Lever], ...]) -> bool:
    return any(isinstance(lever, kind) for lever in all_levers(recipe))


def fastest_within(options: list[Option], peak: float) -> Option:
    """The fastest option of a frontier that needs `peak` at most, or else the leanest."""
    return next((each for each in reversed(options) if each.estimate.peak <= peak), options[0])


def worth_offering(estimates: Estimate, most_by_peak: int, most_by_kept: int) -> np.ndarray:
    """The indices of the best ways to run one node, both by peak and by what is kept. Early in the
    graph what a node keeps matters most, and late in the graph its peak does."""
    by_peak = frontier(estimates.peak, estimates.seconds, most_by_peak)
    by_kept = frontier(estimates.kept + 1e-3 * estimates.peak, estimates.seconds, most_by_kept)
    return np.append(by_peak, by_kept)
