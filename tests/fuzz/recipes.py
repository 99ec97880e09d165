"""Random recipes. They use a lever wherever it is allowed, whether or not it would pay."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

from jaxckpt._axes.bodies import axes_of
from jaxckpt._axes.feedback import mappings_within, passes_of, path_in_passes
from jaxckpt._axes.graph_axes import common_length
from jaxckpt._axes.paths import axis_ids, path_of
from jaxckpt._axes.regions import checked_region, scaling_nodes
from jaxckpt._axes.sliced_graph import SlicedGraph
from jaxckpt._graph.axis_rules import Partial
from jaxckpt._graph.control_flow import Scan, ShardMap
from jaxckpt._graph.cotangents import UNKNOWN, flow_back
from jaxckpt._levers import Call, Passes, ScanRuns, Segment, Slices
from jaxckpt._levers.early_gradient import EarlyGradient, may_go_early
from jaxckpt._levers.scan import Run
from jaxckpt._levers.slice_loop import SliceLoop
from tests.fuzz.operations import primitives_in


def _holds(node, primitive):
    return primitive in primitives_in([node.eqn])


def _regions(graph, start, stop):
    """Each axis with a span that it can be sliced over, and its region there."""
    axes = axes_of(graph)
    for axis in axis_ids(axes):
        mappings, end = path_of(axes, axis)
        end = min(end, stop)
        region = (
            checked_region(axes, mappings, range(start, end)) if start <= axis.node < end else None
        )
        if region and region.length > 1:
            yield axis, end, region


def _slices(rng, graph, primitive, lever):
    nodes, found = graph.nodes, list(_regions(graph, 0, len(graph.nodes)))
    if lever == "early":
        found = [each for each in found if _early_results(graph, *each[1:])]
    through = [
        each for each in found if any(_holds(nodes[at], primitive) for at in each[2].mappings)
    ]
    if not found:
        return ()
    axis, stop, region = rng.choice(through or found)
    start = rng.randint(0, min(region.mappings))
    if lever != "early" and rng.random() < 0.3:  # It ends before its axis does.
        stop = rng.randint(max(axis.node + 1, stop - 6), stop)
    use = _sized(rng, start, stop, axis, region.length)
    if lever == "early":
        use = replace(use, early=rng.choice(_early_results(graph, stop, region)))
    if lever == "nested":
        others = [each for each in _regions(graph, start, stop) if not region.overlaps(each[2])]
        # What runs before or after the outer loop would leave the inner one empty.
        in_loop = region.mappings.keys() - set(scaling_nodes(graph, region))
        others = [each for each in others if in_loop & each[2].lengths.keys()]
        if not others:
            return ()
        axis, end, inner = rng.choice(others)
        return (replace(use, inner=(_sized(rng, start, end, axis, inner.length),)),)
    return (replace(use, inner=rng.choice([(), random_segments(rng, graph, start, stop)])),)


def _passes(rng, graph):
    axes, found = axes_of(graph), []
    for axis in axis_ids(axes):
        stop = path_in_passes(axes, axis).stop
        span = range(rng.randint(0, axis.node), stop - rng.choice([0, 0, 0, 1, 3]))
        mappings = mappings_within(axes, axis, span)
        length = common_length(graph, mappings)
        passes = passes_of(axes, mappings, span)
        # A total and a slice that one operation makes need passes of their own.
        is_whole = all(checked_region(axes, mappings, each.nodes) for each in passes)
        if len(passes) > 1 and is_whole and length > 1:
            use = _sized(rng, span.start, span.stop, axis, length, Passes)
            found.append(replace(use, keeps_whole=use.ordered != use.fenced))
    return tuple(rng.sample(found, min(len(found), 1)))


def _early_results(graph, stop, region):
    sums = (value for value, state in region.states.items() if state is Partial.SUM)
    differentiated = (value for value in sums if _has_gradient(graph, value))
    return [v for v in differentiated if may_go_early(axes_of(graph), region, range(stop), v)]


def _has_gradient(graph, value):
    reached = flow_back(graph, [(value, UNKNOWN)])
    return any(reached[given] for given in graph.inputs)


def _sized(rng, start, stop, axis, length, lever=Slices):
    size, blocks = rng.randint(1, max(length // 2, 1)), rng.choice([1, 1, 2])
    ordered, fenced = rng.random() < 0.5, rng.random() < 0.5
    return lever(start, stop, axis, length, size, blocks, ordered, fenced)


def random_segments(rng, graph, start, stop, depth=0):
    cuts = sorted({start, stop, *(rng.randint(start, stop) for _ in range(rng.randint(0, 2)))})
    recipe = []
    for first, last in itertools.pairwise(cuts):
        made = [value for node in graph.nodes[first:last] for value in node.outputs]
        saved = tuple(value for value in made if rng.random() < 0.5)
        use = Segment(first, last, saved, ordered=rng.random() < 0.5)
        rules = (x for x in graph.nodes[first:last] if x.name == "custom_vjp_call")
        kernels = (
            x.outputs for x in rules if len(x.outputs) == 1 and not x.params["symbolic_zeros"]
        )
        use = replace(use, kernels=tuple(value for (value,) in kernels if value in saved))
        if depth < 1 and rng.random() < 0.3:
            use = replace(use, saved=(), inner=random_segments(rng, graph, first, last, depth + 1))
        recipe.append(use)
    return tuple(recipe)


def _any_recipe(rng, graph, primitive, lever):
    return random_recipe(rng, graph, primitive, lever or rng.choice(["checkpoint", "slices"]))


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
    if isinstance(node.flow, Scan):
        return (ScanRuns(at, _runs(rng, node.flow.trips, lambda: recipe_for(node.bodies[0]))),)
    return (Call(at, tuple(map(recipe_for, node.bodies))),)


def random_recipe(rng, graph, primitive, lever, within=None):
    """One that uses `lever`, on `primitive` if it can, or an empty one if there is no place. A body
    gets the lever `within`, or any."""
    nodes = graph.nodes
    for at, node in enumerate(nodes):
        if isinstance(
            node.flow, ShardMap
        ):  # No axis passes it, and the whole program is within it.
            inner = random_recipe(rng, node.bodies[0], primitive, lever)
            return (Call(at, (inner,)),) if inner else ()
    if lever == "checkpoint":
        return random_segments(rng, graph, 0, len(nodes))
    if lever == "passes":
        return _passes(rng, graph)
    if lever in ("scan", "call"):
        places = [at for at, node in enumerate(nodes) if node.bodies and node.flow.trips]
        places = [at for at in places if isinstance(nodes[at].flow, Scan) == (lever == "scan")]
        if not places:
            return ()
        return _within(
            rng, graph, rng.choice(places), lambda g: _any_recipe(rng, g, primitive, within)
        )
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
        fired.add("nested" if isinstance(loop.graph, SlicedGraph) else "slices")
        eqns = [loop.graph.nodes[at].eqn for at in loop.region.mappings]
        sliced.update(primitives_in(eqns))

    def noting(lever):
        return lambda *_: fired.add(lever)

    spies = [
        (SliceLoop, "over_slices", on_loop),
        (EarlyGradient, "_with_gradients", noting("early")),
        (Passes, "_run_in_checkpoint", noting("passes")),
        (Segment, "run", noting("checkpoint")),
        (ScanRuns, "rebuild", noting("scan")),
        (Call, "rebuild", noting("call")),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, note in spies:
            stack.enter_context(mock.patch.object(owner, name, spy(getattr(owner, name), note)))
        yield fired, sliced
