"""Traces that are derived from another: in microbatches, and on shards of the weights."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.interpreter import first_values
from jaxckpt._partition.division import Division
from jaxckpt._partition.operations import TERM
from jaxckpt._partition.sharded_weights import Gatherer, as_shards
from jaxckpt._partition.stages import Loop, Stages
from jaxckpt._rewrites.trace import Trace, trace


def trace_on(fun: Callable[..., Any], avals: Sequence[Any], like: Trace) -> Trace:
    """`fun(*arrays)`, which replays what `like` has traced."""
    found: list[Trace] = []

    def named(*arrays: Any) -> Any:
        return fun(*arrays)

    def capture(*arrays: Any) -> None:
        found.append(trace(named, arrays, {}, like.memory, "train_step"))

    named.__name__ = like.function.__name__
    jax.make_jaxpr(capture)(*avals)
    return dataclasses.replace(found[0], arrays=[])


def one_trip(traced: Trace, loop: Loop) -> Trace:
    """From the loss's inputs, the loop's `extras` and an index, to a term and its `results`."""
    graph = loop.graph

    def trip(*arrays: Any) -> list[Any]:
        reads = [*((value, None) for value in graph.inputs), *loop.extras]
        run = loop.run(dict(zip(reads, arrays[:-1], strict=True)), arrays[-1])
        return [run.read(graph.outputs[0], TERM), *loop.results_of(run)]

    more = [loop.division.part_type(graph.avals[value], state) for value, state in loop.extras]
    index = jax.core.ShapedArray((), jnp.int32)
    return trace_on(trip, [*traced.jaxpr.in_avals, *more, index], traced)


def in_loops(traced: Trace, stages: Stages, widens: bool) -> Trace:
    def run(*arrays: Any) -> list[Any]:
        return stages.run(first_values(stages.graph, arrays), widens)

    return trace_on(run, traced.jaxpr.in_avals, traced)


def on_shards(traced: Trace, dims: Dims, axis: str, count: int) -> Trace:
    """For one device's shards of the first inputs. Each is gathered where it is used."""

    def gathering(*arrays: Any) -> list[Any]:
        return Gatherer(axis).run(traced.graph, as_shards(arrays, dims))

    avals = traced.jaxpr.in_avals
    shards = map(Division(count, count).part_type, avals, dims)
    return trace_on(gathering, [*shards, *avals[len(dims) :]], traced)
