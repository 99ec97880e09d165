"""One device's share of the whole batch's loss, and that share in microbatches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt._axes.split import Split
from jaxckpt._errors import ConfigError
from jaxckpt._graph.axis_rules import Dims
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES, has_closure
from jaxckpt._graph.equations import equations_of, flops, makes_checks
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.vmapped import holds_foreign_loop
from jaxckpt._loss import Loss
from jaxckpt._partition.axis_layout import AxisLayout
from jaxckpt._partition.exchange import CALLBACKS
from jaxckpt._partition.find_rows import FoundRows, find_rows
from jaxckpt._partition.layout import Demand, PartProgram
from jaxckpt._partition.operations import TERM
from jaxckpt._partition.run_part import run_program
from jaxckpt._partition.stages import Stages
from jaxckpt._rewrites.trace import LossRewrite, Trace


class NeedsCompilerError(Exception):
    """The loss cannot run within a `shard_map`, or would gain nothing there."""


def _needs_the_compiler(eqn: Any) -> bool:
    """Whether `eqn` cannot run in the `shard_map`: another library's loop, as in diffrax, a
    `device_put` to a sharding, or a callback while some axes are left to the compiler."""
    name, mesh = eqn.primitive.name, jax.sharding.get_abstract_mesh()
    if name == "device_put":
        return any(isinstance(each, jax.NamedSharding) for each in eqn.params["devices"])
    if name in (*CALLBACKS, "pure_callback"):
        return len(mesh.manual_axes) < len(mesh.axis_names)
    return name == "while" and holds_foreign_loop(eqn)


def _is_mostly_opaque(demand: Demand) -> bool:
    """Whether every device would run most of the work within a loop or a custom derivative that the
    rows cannot be followed through, as with `odeint`. The compiler may still partition it."""
    graph, rows = demand.layout.graph, demand.layout.dims.keys()
    whole = (graph.nodes[at] for at, ways in demand.ways.items() if None in ways)
    opaque = (x for x in whole if x.name in ("while", *CUSTOM_DERIVATIVES) and rows & x.inputs)
    return 2 * sum(flops(x.eqn) for x in opaque) > sum(flops(x.eqn) for x in graph.nodes)


class Share:
    """What one device runs of a loss. `batch` maps the position of each batch input to the likely
    dimension of its rows. `varied` has the positions of the differentiated inputs."""

    def __init__(self, whole: Trace, batch: dict[int, int | None], varied: Sequence[int]) -> None:
        self.whole = self.traced = whole  # On a device, `traced` gives a term of the loss.
        self.shapes: Loss = whole.result_shapes
        self.has_checks = makes_checks(whole.jaxpr)
        self.split: Split | None = None  # The split over devices, if any.
        self.dims: Dims = (None,) * len(whole.jaxpr.in_avals)  # Each input's split dimension.
        self.demand: Demand | None = None  # For the program that a device runs of the rows.
        self.programs: tuple[PartProgram, ...] = ()  # Under layouts, the program of each axis.
        self.tried: list[Node] = []  # The kernels whose rows a trial found independent.
        self.rows: int | None = None  # The whole batch's row count, if it was counted.
        self._batch, self._varied = batch, varied
        self.stages: dict[int, Stages | None] = {}  # By microbatch count. None for no split.

    @functools.cached_property
    def graph(self) -> Graph:
        return build_graph(self.traced.jaxpr)

    @functools.cached_property
    def can_be_replayed(self) -> bool:
        return not has_closure(self.graph)

    def loss_of(self, results: Sequence[Any]) -> Loss:
        return self.whole.result.fill(results)

    def over_devices(self, axis: str, count: int, by_leading: bool) -> "Share":
        """Split over `count` devices. `by_leading` forces a split of the leading dimensions."""
        equations, graph = equations_of(self.whole.jaxpr), self.graph
        if not self.can_be_replayed or any(map(_needs_the_compiler, equations)):
            raise NeedsCompilerError
        divide = functools.partial(Split.over_devices, count=count, axis=axis)
        layout, bodies, _ = self._find_rows(graph, divide, by_leading)
        split, results = layout.split, [TERM, *[None] * (len(graph.outputs) - 1)]
        fixed: dict[int, Any] = dict.fromkeys(set(range(len(graph.inputs))) - self._batch.keys())
        if by_leading:
            sizes = {at: graph.avals[graph.inputs[at]].shape[:1] for at in self._batch}
            fixed |= {at: 0 if x and split.divides(x[0]) else None for at, x in sizes.items()}
        program = PartProgram.of(layout, results, fixed)
        dims = tuple(state if isinstance(state, int) else None for state in program.inputs)
        program = PartProgram.of(layout, results, dict(enumerate(dims)))
        if _is_mostly_opaque(program.demand):
            raise NeedsCompilerError
        avals = list(map(split.part_type, self.whole.jaxpr.in_avals, dims))

        share = Share(self.whole, {at: dims[at] for at in self._batch}, self._varied)
        share.traced = self.whole.replaced_by(lambda *arrays: run_program(program, arrays), avals)
        share.split, share.dims, share.demand = split, dims, program.demand
        share.can_be_replayed, share.rows, share.tried = True, self.rows, bodies.tried
        return share

    def after(self, rewrite: LossRewrite) -> "Share":
        share = Share(self.whole, self._batch, self._varied)
        share.traced, share.rows = rewrite(self.traced), self.rows
        return share

    def under(self, layout: AxisLayout, count: int) -> "Share":
        """Split over the `count` devices of one more axis, as `layout` says."""
        graph, split = self.graph, Split.of_layout(count, layout.axis)
        if graph.structure != layout.structure:
            raise ConfigError(
                "train_step: the plan was made for another program: the loss has other operations "
                "here, or JAX traces it differently. Plan again for this one."
            )
        program = layout.program_of(graph, split, (graph.inputs[at] for at in self._varied))
        avals = list(map(split.part_type, self.traced.jaxpr.in_avals, layout.inputs))
        share = self.after(lambda x: x.replaced_by(lambda *args: run_program(program, args), avals))
        share.split, share.programs, share.can_be_replayed = split, (*self.programs, program), True
        share.tried = [*self.tried, *program.demand.layout.bodies.tried]
        return share

    def _find_rows(self, graph: Graph, divide: Callable[[int], Split], is_known: bool) -> FoundRows:
        batch = {graph.inputs[at]: 0 if is_known else dim for at, dim in self._batch.items()}
        return find_rows(graph, batch, [graph.inputs[at] for at in self._varied], divide, is_known)

    def add_stages(self, count: int, blocks: int) -> None:
        """Work out `stages[count]`, for at most `count` microbatches."""
        divide = functools.partial(Split.in_turn, most=count, blocks=blocks)
        # What runs under `auto_axes` cannot be cut up outside it.
        meshes = {x.sharding.mesh for x in self.graph.avals if hasattr(x, "sharding")}
        may_split = self.can_be_replayed and sum(not mesh.empty for mesh in meshes) <= 1
        rows = self._find_rows(self.graph, divide, False) if may_split else None
        self.stages[count] = Stages(rows) if rows and rows.layout.split.count > 1 else None
        self.tried = [*self.tried, *(rows.bodies.tried if rows else ())]

    def count_rows(self) -> None:
        """Set `rows`. The rows need not lie along the leading dimension of the largest array."""
        divide = functools.partial(Split.in_turn, most=2)
        self.rows = self._find_rows(self.graph, divide, False).rows
