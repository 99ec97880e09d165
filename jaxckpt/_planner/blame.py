"""When a recipe fails to become a program: finding the step at fault, and searching without it."""

import bisect
from collections.abc import Callable
from typing import TypeVar

from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.ir import Graph
from jaxckpt._planner.recipe import (
    Call,
    Choice,
    Loop,
    Recipe,
    Segment,
    Slices,
    Step,
    children,
    with_children,
)

T = TypeVar("T")
Fails = Callable[[Recipe], bool]

OFFLOADING = "offloading"  # As a lever's name, for `Faults.ban`. The others go by their step.
ACTIVITIES = {
    Segment: "recomputing",
    Slices: "slicing",
    Loop: "rewriting a scan",
    Call: "rewriting a call",
}


class BrokenChoice(Exception):
    """Building the program of `choice` raised `error`. `build` tries that for any other."""

    def __init__(self, choice: Choice, error: Exception, build: Callable[[Choice], object]) -> None:
        super().__init__(error)
        self.choice, self.error, self.build = choice, error, build

    def fails(self, choice: Choice) -> bool:
        try:
            self.build(choice)
        except PlannerWarning:
            raise
        except Exception:
            return True
        return False


def built(choice: Choice, build: Callable[[Choice], T]) -> T:
    """`build(choice)`, with a failure marked for `despite_faults`."""
    try:
        return build(choice)
    except PlannerWarning:
        raise
    except Exception as error:
        raise BrokenChoice(choice, error, build) from error


def despite_faults(attempt: Callable[[], T], graph_for: Callable[[int], Graph]) -> T:
    """`attempt()`, again and again with ever more banned, until no choice that it makes is broken.
    `graph_for` gives the graph that recipes refer to, for a count of microbatches."""
    while True:
        try:
            return attempt()
        except BrokenChoice as raised:
            broken = raised
        blame(broken, graph_for(broken.choice.microbatches))


def blame(broken: BrokenChoice, graph: Graph) -> None:
    """Ban the cause and warn. If the program fails unchanged too, the error is the user's."""
    choice, unchanged = broken.choice, Choice(broken.choice.microbatches)
    if choice == unchanged or broken.fails(unchanged):
        raise broken.error
    if choice.offload_optimizer and broken.fails(choice._replace(recipe=())):
        graph.faults.ban(OFFLOADING)
        graph.faults.report("offloading the optimizer", graph.nodes, broken.error)
    elif not choice.recipe:
        raise broken.error
    else:
        _blame_step(graph, choice.recipe, lambda r: broken.fails(choice._replace(recipe=r)), broken)


def _blame_step(graph: Graph, recipe: Recipe, fails: Fails, broken: BrokenChoice) -> None:
    while len(recipe) > 1:
        first, second = recipe[: len(recipe) // 2], recipe[len(recipe) // 2 :]
        recipe = first if fails(first) else second
    (step,) = recipe
    inner = children(step)
    bare = with_children(step, [()] * len(inner))
    if any(inner) and not fails((bare,)):
        for index, child in enumerate(inner):

            def fails_within(steps: Recipe, index: int = index) -> bool:
                alone = [steps if at == index else () for at in range(len(inner))]
                return fails((with_children(step, alone),))

            if child and fails_within(child):
                return _blame_step(_graph_within(graph, step, index), child, fails_within, broken)

    node = graph.nodes[_last_needed(bare, fails)]
    if isinstance(bare, Segment) and bare.offloaded and not fails((bare._replace(offloaded=()),)):
        graph.faults.ban(OFFLOADING)
        return graph.faults.report(OFFLOADING, [node], broken.error)
    graph.faults.ban(type(step), node)
    return graph.faults.report(ACTIVITIES[type(step)], [node], broken.error)


def _graph_within(graph: Graph, step: Step, child: int) -> Graph:
    if isinstance(step, Segment | Slices):
        return graph
    return graph.nodes[step.start].bodies[child if isinstance(step, Call) else 0]


def _last_needed(step: Step, fails: Fails) -> int:
    """The node that a span must reach in order to fail."""
    if not isinstance(step, Segment | Slices):
        return step.start

    def fails_up_to(last: int) -> bool:
        return fails((step._replace(stop=last + 1),))

    return step.start + bisect.bisect_left(range(step.start, step.stop - 1), True, key=fails_up_to)
