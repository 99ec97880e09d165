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
    held: Sequence[bool]  # For each operand, whether it stays in memory for others than this node.
    body_options: Callable[[Profile], list[Option]]  # The frontier of a body, leanest first.
    may_nest: Callable[[Profile], bool]  # Whether a body may be in a nest, which runs it all again.


class InnerRecipe(NamedTuple):
    """A recipe that a lever holds."""

    recipe: Recipe
    body: int | None = None  # Which of the node's bodies it is for, or None for the lever's span.
    # How often it runs. With several numbers, it is in nested loops that each run it again.
    trips: tuple[int, ...] = (1,)


class Fate(enum.StrEnum):
    """What becomes of a value that the backward pass needs."""

    KEPT = enum.auto()
    OFFLOADED = enum.auto()
    RECOMPUTED = enum.auto()
    SLICED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Lever(abc.ABC):
    start: int  # Its first node.

    activity: ClassVar[str]  # For warnings and bans: "jaxckpt failed while ...".
    # Its name in plan files. Its fields are stored by theirs, so a new one needs a default.
    stored_as: ClassVar[str]
    stored_parts: ClassVar[tuple[type, ...]] = ()  # The named tuples that its fields hold.
    # It joins only a second search, whose finds are compiled if they may beat the first one's.
    is_fallback: ClassVar[bool] = False
    only_recomputes: ClassVar[bool] = False  # So it does nothing for a graph with no gradient.
    follows_thresholds: ClassVar[bool] = False  # It is also used when there is no budget.

    @property
    @abc.abstractmethod
    def span(self) -> range:
        """The nodes that it covers."""

    # Its moves in the search. A lever has any of these three kinds.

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
        """Moves that hold a chain of other moves. Each joins `table` as it is yielded, after those
        of the levers listed later. `table_within` makes a table of the first two kinds alone."""
        return ()

    @classmethod
    def prepare(cls, model: GraphModel) -> None:
        """Fill `model.cached` for its `enclosing_moves`, without reading `model.plain_spans`. The
        compiler is busy with the plain program meanwhile, so this work takes no time."""
        return

    @classmethod
    def suits(cls, hardware: Hardware) -> bool:
        """Whether it can save memory on this hardware at all."""
        return True

    # Running it.

    @abc.abstractmethod
    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        """Run its span, and add to `values` whatever is read after it. Without `needs_barrier`, a
        loop's trips already keep the span apart from its recomputation."""

    def inner_recipes(self) -> list[InnerRecipe]:
        """Those that it holds, so that reports and the hunt for a fault can look within it."""
        return []

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        """A copy, with these in place of its `inner_recipes`."""
        return self

    # Reporting it.

    @classmethod
    def summary(cls, recipe: Recipe) -> Iterable[Remark]:
        """What to say of all its uses in `recipe` together."""
        return ()

    def remarks(self, profile: Profile, place: Callable[[Node], str]) -> Iterable[Remark]:
        """What to say of this use. `place` names the user's line for a node."""
        return ()

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        """For the values of its span that are not simply recomputed."""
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
    """A lever on the node at `start`, which has bodies. It builds that node again."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + 1)

    @abc.abstractmethod
    def rebuild(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        """The node's results."""

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        def apply(at: int, operands: list[Any]) -> Sequence[Any]:
            node = graph.nodes[at]
            if not node.bodies:  # Within a slice, the node may have run before the loop.
                return graph.apply(at, operands)
            with node.context(), node.eqn.ctx.manager:
                return self.rebuild(node, operands)

        run_nodes(graph, self.span, values, apply)


def all_levers(recipe: Recipe) -> Iterator[Lever]:
    """Those of `recipe`, and all that they hold."""
    for lever in recipe:
        yield lever
        for inner in lever.inner_recipes():
            yield from all_levers(inner.recipe)


def uses(recipe: Recipe, kind: type[Lever] | tuple[type[Lever], ...]) -> bool:
    return any(isinstance(lever, kind) for lever in all_levers(recipe))


def fastest_within(options: list[Option], peak: float) -> Option:
    """Of a frontier, the fastest within `peak`, or else the leanest."""
    return next((each for each in reversed(options) if each.estimate.peak <= peak), options[0])


def worth_offering(estimates: Estimate, most_by_peak: int, most_by_kept: int) -> np.ndarray:
    """The indices of the best ways to run one node. Early in the graph what it keeps matters most,
    and late in it the peak does."""
    by_peak = frontier(estimates.peak, estimates.seconds, most_by_peak)
    by_kept = frontier(estimates.kept + 1e-3 * estimates.peak, estimates.seconds, most_by_kept)
    return np.append(by_peak, by_kept)
