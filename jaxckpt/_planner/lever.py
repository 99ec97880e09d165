"""The interface between the search and a lever that acts on one node with bodies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxckpt._graph.costs import Cost, Profile
from jaxckpt._graph.ir import Graph, Node
from jaxckpt._planner.recipe import Option, Recipe

# Runs a graph on values, by a recipe. The flag says whether a loop's trips keep it apart from its
# recomputation, so that it needs no barrier of its own.
Interpreter = Callable[[Graph, Recipe, Sequence[Any], bool], list[Any]]


class Site(Protocol):
    """A node, as a lever sees it."""

    @property
    def at(self) -> int: ...
    @property
    def node(self) -> Node: ...
    @property
    def cost(self) -> Cost: ...

    def body_options(self, body: Profile) -> list[Option]:
        """The frontier of one of the node's bodies, leanest first."""

    def may_repeat(self, body: Profile) -> bool:
        """Whether the whole body may run again."""


class Lever(NamedTuple):
    step: type  # The step of a recipe that it proposes and applies.
    handles: Callable[[Node], bool]
    options: Callable[[Site], list[Option]]
    apply: Callable[[Node, Any, Sequence[Any], Interpreter], Sequence[Any]]
