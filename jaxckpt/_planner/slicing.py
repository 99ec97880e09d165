"""Running a step of slices: the nodes before its loop, the loop, and the nodes after it."""

import dataclasses
import functools
import math
from typing import Any

import jax

from jaxckpt._graph.ir import Graph
from jaxckpt._graph.regions import Axes, Region, Seed, overlap
from jaxckpt._graph.sliced import Sliced
from jaxckpt._graph.window import Window
from jaxckpt._planner.early import EarlyGradient, may_go_early
from jaxckpt._planner.ordering import fenced, gradients_together
from jaxckpt._planner.recipe import Slices
from jaxckpt._planner.slice_loop import RunSpan, SliceLoop
from jaxckpt._shardings import explicit_devices


def run_slices(graph: Graph, step: Slices, values: dict[int, Any], run_span: RunSpan) -> bool:
    """Run the span of `step` and add its results to `values`, or return False if it cannot be
    sliced. A recipe may have been made for a graph that only looks like this one, so the axis is
    always found and checked anew."""
    axes = graph.axes if isinstance(graph, Sliced) else Axes.of(graph)
    # Within a slice, the nodes that run elsewhere are blank.
    nodes = enumerate(graph.nodes[step.start : step.stop], step.start)
    members = [at for at, node in nodes if node.inputs or node.outputs]
    region = axes.region(axes.thread(Seed(*step.axis))[0], members)
    if region is None or (window := _window(graph, region, step)) is None:
        return False
    scaling = axes.scaling(region)
    loop = SliceLoop(graph, axes, _deferring(region, scaling), window, step, run_span)
    if not isinstance(graph, Sliced) and may_go_early(axes, region, step):
        early = EarlyGradient(loop, region, scaling)
        graph.run_nodes(region.before, values)
        values.update(zip(early.outputs, early.run([values[v] for v in early.inputs]), strict=True))
        graph.run_nodes(region.after, values)
    else:
        _run_late(loop, values)
        graph.run_nodes(loop.region.after, values)
    return True


def _deferring(region: Region, nodes: list[int]) -> Region:
    """`region`, with `nodes` after its loop rather than in it."""
    ways = {at: way for at, way in region.ways.items() if at not in nodes}
    return dataclasses.replace(region, ways=ways, after=sorted([*region.after, *nodes]))


def _run_late(loop: SliceLoop, values: dict[int, Any]) -> None:
    """Run the loop and the nodes before it, so that the backward pass runs each slice again."""
    graph, before, step = loop.graph, loop.region.before, loop.step
    made = dict.fromkeys(value for at in before for value in graph.nodes[at].outputs)
    read = [*(value for at in before for value in graph.nodes[at].inputs), *loop.inputs]
    inputs = [v for v in dict.fromkeys(read) if v not in made and v not in loop.axes.formulas]
    kept = [value for value in made if loop.leaves(value) and value not in graph.constants]

    def whole(*args: Any) -> list[Any]:
        local = values | dict(zip(inputs, args, strict=True))
        graph.run_nodes(before, local)
        return [*(local[v] for v in kept), *loop.late([local[v] for v in loop.inputs])]

    # This one keeps the region's inputs alone: not their slices, nor what is made before.
    args = gradients_together(graph, inputs, values) if step.ordered else map(values.get, inputs)
    run, results = functools.partial(jax.checkpoint(whole), *args), [*kept, *loop.outputs]
    made_here = fenced(run, loop.types(results)) if step.fenced else run()
    values.update(zip(results, made_here, strict=True))


def _window(graph: Graph, region: Region, step: Slices) -> Window | None:
    """The first slice, or None if the region cannot be sliced here. On an axis of another length,
    as a smaller microbatch has, it is no larger than the one that was planned."""
    outer = graph.slicings if isinstance(graph, Sliced) else ()
    if any(overlap(slicing.region, region) for slicing in outer):
        return None
    length = region.length if region.length % step.length else step.length
    blocks = math.gcd(length, math.lcm(step.blocks, explicit_devices(graph.avals)))
    size = max(min(step.size, length) // blocks, 1)
    return Window(0, size, length // blocks, blocks) if length else None
