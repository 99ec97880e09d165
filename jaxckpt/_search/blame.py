"""Finding the lever or variant that keeps a choice from being built, and searching without it."""

import bisect
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.graph import Graph
from jaxckpt._search.lever import Lever, Recipe, SpanLever
from jaxckpt._search.model.graph_model import RECOMPUTING
from jaxckpt._search.variant import Choice, LossVariant, Variant

T = TypeVar("T")
Fails = Callable[[Recipe], bool]


class BrokenChoice(Exception):
    """Building the program of `choice` raised `error`. `build` can try any other choice."""

    def __init__(self, choice: Choice, error: Exception, build: Callable[[Choice], object]) -> None:
        super().__init__(error)
        self.choice, self.error, self.build = choice, error, build

    def fails(self, choice: Choice) -> bool:
        try:
            built(choice, self.build)
        except BrokenChoice:
            return True
        return False


def built(choice: Choice, build: Callable[[Choice], T]) -> T:
    """Return `build(choice)`. An error is raised as a `BrokenChoice`, for `despite_faults`."""
    try:
        return build(choice)
    except PlannerWarning:
        raise
    except Exception as error:
        raise BrokenChoice(choice, error, build) from error


def despite_faults(
    attempt: Callable[[], T], plain: Choice, graph_for: Callable[[Choice], Graph]
) -> T:
    """Repeat `attempt()`, banning the cause of each `BrokenChoice`, until it succeeds. `graph_for`
    gives the graph that a choice's recipe refers to."""
    seen: set[Choice] = set()
    while True:
        try:
            return attempt()
        except BrokenChoice as raised:
            broken = raised  # Blamed outside this block, so that the user's error has no context.
        if broken.choice not in seen:
            seen.add(broken.choice)
            _blame(broken, plain, graph_for)
        elif (faults := graph_for(plain).faults).bans(RECOMPUTING):
            raise broken.error
        else:  # The ban did not keep the search from this choice, so do without every lever.
            faults.ban(RECOMPUTING)


def _blame(broken: BrokenChoice, plain: Choice, graph_for: Callable[[Choice], Graph]) -> None:
    """Ban the cause and warn, or raise the error if it is the user's."""
    choice, graph = broken.choice, graph_for(broken.choice)
    # The loss as the user wrote it, on the arguments that this choice gives it.
    unchanged = Choice(variants=_deciding_graph(choice, plain, graph_for))
    if choice == unchanged or broken.fails(unchanged):
        raise broken.error
    if (variant := _variant_at_fault(broken, unchanged)) is not None:
        graph.faults.ban(variant.activity)
        graph.faults.report(variant.activity, graph.nodes, broken.error)
    else:
        _blame_lever(
            broken,
            graph,
            choice.recipe,
            lambda recipe: broken.fails(choice._replace(recipe=recipe)),
        )


def _deciding_graph(
    choice: Choice, plain: Choice, graph_for: Callable[[Choice], Graph]
) -> tuple[Variant[Any], ...]:
    """The choice's variants that the user asked for, or that give the loss other arguments."""

    def matters(variant: Variant[Any]) -> bool:
        if isinstance(variant, LossVariant):
            return False
        others = tuple(each for each in choice.variants if each != variant)
        return variant in plain.variants or graph_for(Choice((), others)) is not graph_for(choice)

    return tuple(filter(matters, choice.variants))


def _variant_at_fault(broken: BrokenChoice, unchanged: Choice) -> Variant[Any] | None:
    """A variant without which the choice builds, or the last if they fail with no recipe."""
    choice = broken.choice
    suspects = [variant for variant in choice.variants if variant not in unchanged.variants]
    if not suspects:
        return None
    fail_alone = not choice.recipe or broken.fails(choice._replace(recipe=()))
    # A recipe refers to the graph that a `LossVariant` makes, and cannot run without that variant.
    for variant in (x for x in suspects if fail_alone or not isinstance(x, LossVariant)):
        others = tuple(each for each in choice.variants if each != variant)
        if not broken.fails(Choice(() if fail_alone else choice.recipe, others)):
            return variant
    return suspects[-1] if fail_alone else None


def _blame_lever(broken: BrokenChoice, graph: Graph, recipe: Recipe, fails: Fails) -> None:
    """Bisect `recipe` down to the lever that fails, and ban it on the node at fault."""
    while len(recipe) > 1:
        first, second = recipe[: len(recipe) // 2], recipe[len(recipe) // 2 :]
        recipe = first if fails(first) else second
    (lever,) = recipe
    inner = lever.inner_recipes()
    bare = lever.with_inner_recipes([()] * len(inner))
    if bare != lever and not fails((bare,)):
        for index, held in enumerate(inner):

            def fails_within(recipe: Recipe, index: int = index) -> bool:
                alone = [recipe if at == index else () for at in range(len(inner))]
                return fails((lever.with_inner_recipes(alone),))

            if held.recipe and fails_within(held.recipe):
                within = graph if held.body is None else graph.nodes[lever.start].bodies[held.body]
                return _blame_lever(broken, within, held.recipe, fails_within)

    node = graph.nodes[_last_needed(bare, fails)]
    graph.faults.ban(lever.activity, node)
    return graph.faults.report(lever.activity, [node], broken.error)


def _last_needed(lever: Lever, fails: Fails) -> int:
    """The first node that the lever's span must include in order to fail."""
    if not isinstance(lever, SpanLever):
        return lever.start

    def fails_up_to(last: int) -> bool:
        return fails((dataclasses.replace(lever, stop=last + 1),))

    return lever.start + bisect.bisect_left(lever.span[:-1], True, key=fails_up_to)
