"""Random recipes. They use a lever wherever it is allowed, whether or not it would pay."""

import contextlib
import itertools
from unittest import mock

from jaxckpt._graph.axes import Part
from jaxckpt._graph.cotangents import UNKNOWN, flow_back
from jaxckpt._graph.regions import Axes, overlap
from jaxckpt._planner import early, rewrite, slice_loop
from jaxckpt._planner.recipe import Call, Loop, Run, Segment, Slices
from tests.fuzz.operations import primitives_in


def _holds(node, primitive):
    return primitive in primitives_in([node.eqn])


def _regions(graph, start, stop):
    """Each axis with a span that it can be sliced over, and its region there."""
    axes = Axes.of(graph)
    for seed in axes.threads():
        ways, end = axes.thread(seed)
        end = min(end, stop)
        region = axes.region(ways, range(start, end)) if start <= seed.node < end else None
        if region and region.length > 1:
            yield seed, end, region


def _slices(rng, graph, primitive, lever):
    nodes, found = graph.nodes, list(_regions(graph, 0, len(graph.nodes)))
    if lever == "early":
        found = [each for each in found if _early_results(graph, *each)]
    through = [each for each in found if any(_holds(nodes[at], primitive) for at in each[2].ways)]
    if not found:
        return ()
    seed, stop, region = rng.choice(through or found)
    start = rng.randint(0, min(region.ways))
    if lever != "early" and rng.random() < 0.3:  # It ends before its axis does.
        stop = rng.randint(max(seed.node + 1, stop - 6), stop)
    step = _sized(rng, start, stop, seed, region.length)
    if lever == "early":
        step = step._replace(early=rng.choice(_early_results(graph, seed, stop, region)))
    if lever == "nested":
        others = [each for each in _regions(graph, start, stop) if not overlap(region, each[2])]
        if not others:
            return ()
        seed, end, inner = rng.choice(others)
        return (step._replace(inner=(_sized(rng, start, end, seed, inner.length),)),)
    return (step._replace(inner=rng.choice([(), _segments(rng, graph, start, stop)])),)


def _early_results(graph, seed, stop, region):
    sums = (value for value, state in region.states.items() if state is Part.SUM)
    steps = (Slices(0, stop, seed, 0, 0, early=v) for v in sums if _has_gradient(graph, v))
    return [step.early for step in steps if early.may_go_early(Axes.of(graph), region, step)]


def _has_gradient(graph, value):
    reached = flow_back(graph, [(value, UNKNOWN)])
    return any(reached[given] for given in graph.inputs)


def _sized(rng, start, stop, seed, length):
    size, blocks = rng.randint(1, max(length // 2, 1)), rng.choice([1, 1, 2])
    ordered, fenced = rng.random() < 0.5, rng.random() < 0.5
    return Slices(start, stop, seed, length, size, blocks, ordered, fenced)


def _segments(rng, graph, start, stop, depth=0):
    cuts = sorted({start, stop, *(rng.randint(start, stop) for _ in range(rng.randint(0, 2)))})
    recipe = []
    for first, last in itertools.pairwise(cuts):
        made = [value for node in graph.nodes[first:last] for value in node.outputs]
        saved = tuple(value for value in made if rng.random() < 0.5)
        step = Segment(first, last, saved, ordered=rng.random() < 0.5)
        if depth < 1 and rng.random() < 0.3:
            step = step._replace(saved=(), inner=_segments(rng, graph, first, last, depth + 1))
        recipe.append(step)
    return tuple(recipe)


def _any_recipe(rng, graph, primitive):
    return random_recipe(rng, graph, primitive, rng.choice(["checkpoint", "slices"]))


def _runs(rng, trips, body):
    runs = []
    while trips:
        shape = rng.choice(
            [s for s in [(trips,), (1,), (2, 2), (3, 2), (1, 2)] if Run(s, ()).trips <= trips]
        )
        runs.append(Run(shape, body()))
        trips -= runs[-1].trips
    return tuple(runs)


def _within(rng, graph, at, recipe_for):
    node = graph.nodes[at]
    if node.name == "scan":
        return (Loop(at, _runs(rng, node.trips, lambda: recipe_for(node.bodies[0]))),)
    return (Call(at, tuple(map(recipe_for, node.bodies))),)


def random_recipe(rng, graph, primitive, lever):
    """One that uses `lever`, on `primitive` if it can, or an empty one if there is no place."""
    nodes = graph.nodes
    for at, node in enumerate(nodes):
        if node.name == "shard_map":  # No axis passes it, and the whole program is within it.
            inner = random_recipe(rng, node.bodies[0], primitive, lever)
            return (Call(at, (inner,)),) if inner else ()
    if lever == "checkpoint":
        return _segments(rng, graph, 0, len(nodes))
    if lever in ("scan", "call"):
        places = [at for at, node in enumerate(nodes) if node.bodies and node.trips]
        places = [at for at in places if (nodes[at].name == "scan") == (lever == "scan")]
        if not places:
            return ()
        return _within(rng, graph, rng.choice(places), lambda g: _any_recipe(rng, g, primitive))
    return _slices(rng, graph, primitive, lever)


@contextlib.contextmanager
def watching():
    """The levers that really ran, and in `sliced`, the primitives that ran in slices."""
    fired, sliced = set(), set()

    def spy(function, note):
        def noting(*args, **kwargs):
            note(*args)
            return function(*args, **kwargs)

        return noting

    def on_loop(loop, *_):
        fired.add("nested" if hasattr(loop.graph, "slicings") else "slices")
        eqns = [loop.graph.nodes[at].eqn for at in loop.region.ways]
        sliced.update(primitives_in(eqns))

    def noting(lever):
        return lambda *_: fired.add(lever)

    spies = [
        (slice_loop.SliceLoop, "over_slices", on_loop),
        (early.EarlyGradient, "_with_gradients", noting("early")),
        (rewrite, "_run_checkpoint", noting("checkpoint")),
    ]
    levers = {Loop: "scan", Call: "call"}
    applying = {step: spy(rewrite._APPLY[step], noting(name)) for step, name in levers.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(rewrite._APPLY, applying))
        for owner, name, note in spies:
            stack.enter_context(mock.patch.object(owner, name, spy(getattr(owner, name), note)))
        yield fired, sliced
