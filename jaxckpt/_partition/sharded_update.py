"""Running a function of whole arrays, such as an optimizer, on one device's shards of them."""

import dataclasses
from collections.abc import Sequence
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

    def traced_on(self, args: list[Any]) -> list[Any]:
        def whole(x: Any, dim: int | None) -> Any:
            return x if dim is None else self.split.gather(x, dim, None)

        return jax.eval_shape(lambda: list(map(whole, args, _padded(self.dims, args))))

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        dims = _padded(self.dims, args)
        seeds = dict(zip(graph.inputs, dims, strict=True))
        layout = Layout(graph, PartsOfBodies(self.split, may_try=False), seeds, varied=())
        results = _padded(self.result_dims, graph.outputs)
        return run_program(PartProgram.of(layout, results, dict(enumerate(dims))), args)


def _padded(dims: Dims, values: Sequence[Any]) -> Dims:
    return *dims, *[None] * (len(values) - len(dims))
