"""The rewrites that a step makes to its loss: into microbatches, and onto shards of the weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._axes.split import Split
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.interpreter import first_values
from jaxckpt._partition.operations import TERM
from jaxckpt._partition.run_part import PartRun
from jaxckpt._partition.sharded_weights import Gatherer
from jaxckpt._partition.stages import Loop, Stages
from jaxckpt._rewrites.trace import Trace


@dataclasses.dataclass(frozen=True)
class OneMicrobatch:
    """Rewrites a loss to also take the loop's `extras` and a microbatch's index, and to return that
    microbatch's term of the loss and its parts of the loop's `results`."""

    loop: Loop

    def __call__(self, loss: Trace) -> Trace:
        loop, graph = self.loop, self.loop.graph

        def trip(*arrays: Any) -> list[Any]:
            reads = [*((value, None) for value in graph.inputs), *loop.extras]
            run = PartRun(loop.demand, dict(zip(reads, arrays[:-1], strict=True)), arrays[-1])
            return [run.read(graph.outputs[0], TERM), *loop.results_of(run)]

        more = [loop.split.part_type(graph.avals[value], state) for value, state in loop.extras]
        index = jax.core.ShapedArray((), jnp.int32)
        return loss.replaced_by(trip, [*loss.jaxpr.in_avals, *more, index])


@dataclasses.dataclass(frozen=True)
class InLoops:
    """Rewrites a loss whose rows are tied to run its microbatches in loops of its own."""

    stages: Stages
    widens: bool  # As in `Stages.run`.

    def __call__(self, loss: Trace) -> Trace:
        def run(*arrays: Any) -> list[Any]:
            return self.stages.run(first_values(self.stages.graph, arrays), self.widens)

        return loss.replaced_by(run, loss.jaxpr.in_avals)


@dataclasses.dataclass(frozen=True)
class GatherWeights:
    """Rewrites a loss to take one device's shards, and to gather each where it is used."""

    dims: Dims  # The sharded dimension of each of the first inputs. The others are whole.
    split: Split

    def __call__(self, loss: Trace) -> Trace:
        def gathering(*arrays: Any) -> list[Any]:
            gatherer = Gatherer(loss.graph, self.split)
            return gatherer.run(gatherer.as_shards(arrays, self.dims))

        avals = loss.jaxpr.in_avals
        shards = map(self.split.part_type, avals, self.dims)
        return loss.replaced_by(gathering, [*shards, *avals[len(self.dims) :]])
