"""Running a function of whole arrays, such as an optimizer, on one device's shards of them."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxckpt._axes.split import Split
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._partition.inner_programs import PartsOfBodies
from jaxckpt._partition.layout import Layout, PartProgram
from jaxckpt._partition.run_part import run_program


@dataclasses.dataclass(frozen=True)
class OnShards(Rewrite):
    """Runs a graph within a `shard_map`: each operation on shards if its axis rule allows, and else
    on gathered arrays. Arguments and results beyond `dims` and `result_dims` are whole."""

    split: Split
    dims: Dims
    result_dims: Dims
    # By position, the true size of each dimension that is padded. Results are like the arguments.
    lengths: Mapping[int, int]

    def traced_on(self, args: list[Any]) -> list[Any]:
        def whole(at: int, x: Any, dim: int | None) -> Any:
            return x if dim is None else self._split_of(at).gather(x, dim, None)

        dims = _filled(self.dims, args)
        return jax.eval_shape(lambda: list(map(whole, itertools.count(), args, dims)))

    def _split_of(self, at: int) -> Split:
        return self.split.along(self.lengths.get(at, 0))

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        dims = _filled(self.dims, args)
        seeds = dict(zip(graph.inputs, dims, strict=True))
        layout = Layout(graph, PartsOfBodies(self.split, may_try=False), seeds, varied=())
        wanted = _filled(self.result_dims, graph.outputs)
        results = run_program(PartProgram.of(layout, wanted, dict(enumerate(dims))), args)
        for at, dim in enumerate(self.result_dims):
            if at in self.lengths and dim is not None:  # Padding is stored as zeros.
                index = jax.lax.axis_index(str(self.split.axis))
                results[at] = self._split_of(at).without_repeats(results[at], dim, index, 0)
        return results


def _filled(dims: Dims, values: Sequence[Any]) -> Dims:
    return *dims, *[None] * (len(values) - len(dims))
