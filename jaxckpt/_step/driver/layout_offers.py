"""The layouts that a step may take in place of splitting its rows, each with an estimate."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, cast

import jax

from jaxckpt._axes.split import Split
from jaxckpt._common.shardings import span_of, spec_of
from jaxckpt._graph.axis_rules import ATTENTION
from jaxckpt._graph.equations import equations_of
from jaxckpt._graph.graph import Graph
from jaxckpt._partition.axis_layout import AxisLayout
from jaxckpt._partition.layout import Demand
from jaxckpt._search.layouts.best_layout import Input, best_layout, weights_seconds
from jaxckpt._search.layouts.prices import Prices
from jaxckpt._search.model.costs import GRADIENT_IN_FORWARDS
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.placement import FACTOR, axis_names, dimension_on
from jaxckpt._step.inputs.rows import BatchRows
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.variants.spreading import Spreading
from jaxckpt._variants.attention import FusedAttention, TiledAttention, uses_kernel

# To replace the split of rows, a layout must save this share of its time, and this many seconds.
_LEAST_GAIN, _LEAST_SECONDS = 0.1, 2e-4
_WASTEFUL = 0.5  # Rows waste much if a perfect layout would take at most this share of their time.
_WORTH_FACTORS = 0.15  # An axis is tried in two factors if it wastes this share of the time.

MeshShape = tuple[tuple[str, int], ...]


class Offer(NamedTuple):
    spreading: Spreading | None  # None for the split of rows.
    seconds: float

    def beats(self, seconds: float) -> bool:
        return seconds - self.seconds > max(_LEAST_GAIN * seconds, _LEAST_SECONDS)


@dataclasses.dataclass(frozen=True, eq=False)
class LayoutOffers:
    program: StepProgram

    @classmethod
    def of(cls, program: StepProgram) -> Self | None:
        """The offers for `program`, or None if only its rows may be split."""
        job, placement = program.job, program.job.placement
        is_one_loss = job.settings.takes_mean or job.settings.microbatches == 1
        if not (placement.synchronizes and is_one_loss and placement.mesh):
            return None
        others = {name for name, size in placement.mesh.shape.items() if size > 1} - {
            *placement.axes
        }
        is_free = placement.mesh.size > 1 and not (others and others & _axes_of_the_user(job))
        return cls(program) if is_free else None

    @property
    def _mesh(self) -> Any:
        return self.program.job.placement.mesh

    def _prices(self, job: Job, split: Split) -> Prices:
        span = span_of(job.placement.mesh, str(split.axis))
        return Prices(job.target.hardware, split, span)

    @functools.cached_property
    def _rows(self) -> tuple[Offer, float]:
        """The split of rows, and the time that a perfect layout would take."""
        job, demand = self.program.job, cast(Demand, self.program.job.share().demand)
        prices, graph = self._prices(job, demand.layout.split), demand.layout.graph
        inputs = self._inputs(job, graph, job.placement.split, is_lean=False)
        seconds = prices.of_program(demand) + weights_seconds(graph, inputs, (), prices)
        alone = prices.on_one_device(demand)
        if isinstance(attention := self._attention_across_rows, FusedAttention):
            nodes = job.laid_out(attention, ()).graph.nodes
            alone = min(alone, GRADIENT_IN_FORWARDS * sum(map(prices.of_whole, nodes)))
        return Offer(None, seconds), alone / self._mesh.size

    @functools.cached_property
    def _attention_across_rows(self) -> TiledAttention | None:
        """How to run attention, if what counts as rows are its queries or keys. The split of rows
        then loses its kernel, its ring and its even shares of work, and may lose its tiles."""
        job = self.program.job
        share, demand = job.share(), cast(Demand, job.share().demand)
        sends_arrays = any(demand.layout.graph.avals[x].ndim > 1 for x, _, _ in demand.changes)
        if not sends_arrays or not (attention := self._attention(job)):
            return None
        inputs = zip(share.whole.jaxpr.in_avals, share.dims, strict=True)
        rows = {aval.shape[dim] for aval, dim in inputs if dim is not None}
        equations = equations_of(job.laid_out(attention, ()).traced.jaxpr)
        results: list[Any] = [x.outvars[0].aval for x in equations if x.primitive.name == ATTENTION]
        # The dimensions before the queries hold the batch's true rows, and the heads.
        is_across = any(all(math.prod(x.shape[:-2]) % n for n in rows) for x in results)
        return attention if rows and is_across else None

    @functools.cached_property
    def by_speed(self) -> list[Offer]:
        """The split of rows, and any layout that may be faster, in the order to try them."""
        rows, at_best = self._rows
        if self.program.job.placement.further:  # The state already lies as only a layout has it.
            return self._fastest
        if self._attention_across_rows:  # The estimate of rows then leaves their losses out.
            layout = self._fastest[0]
            return [rows, layout] if rows.beats(layout.seconds) else [layout, rows]
        found = self._fastest if Offer(None, at_best).beats(rows.seconds) else []
        return [*(each for each in found[:1] if each.beats(rows.seconds)), rows]

    @functools.cached_property
    def less_wasteful(self) -> list[Offer]:
        """The fastest layout, if the split of rows repeats much work, and so holds much too. In a
        small step that costs too little time for `by_speed`."""
        rows, at_best = self._rows
        return self._fastest[:1] if at_best < _WASTEFUL * rows.seconds else []

    @functools.cached_property
    def lean(self) -> list[Offer]:
        """The fastest layout if no weight can stay whole, unless that gathers every weight too."""
        positions = self.program.job.state_positions

        def splits_weights(offer: Offer) -> bool:
            axes = cast(Spreading, offer.spreading).axes
            pairs = (x for each in axes for x in zip(positions, each.inputs, strict=True))
            return any(None not in pair for pair in pairs)

        return list(filter(splits_weights, self._found(is_lean=True)[:1]))

    @functools.cached_property
    def _fastest(self) -> list[Offer]:
        return self._found(is_lean=False)

    def _found(self, is_lean: bool) -> list[Offer]:
        found = [self.on_mesh(tuple(self._mesh.shape.items()), is_lean)]
        if found[0].seconds - self._rows[1] > _WORTH_FACTORS * found[0].seconds:
            found += [self.on_mesh(mesh, is_lean) for mesh in self._factorings()]
        # One axis has fewer collectives than its factors, so it wins a draw.
        return sorted(found, key=lambda each: each.seconds * (1 + _LEAST_GAIN * (each != found[0])))

    def _factorings(self) -> Iterator[MeshShape]:
        """Ways to make two axes of the data axis: by machines, by rows, or as evenly as can be."""
        job, sizes = self.program.job, self._mesh.shape
        axis, count = job.placement.axis, job.placement.devices
        is_placed = not job.movable or any(any(spec_of(x)) for x in jax.tree.leaves(job.state))
        if is_placed or count < self._mesh.size:  # A state that has its place keeps its mesh.
            return
        machine = job.target.hardware.links.machine or count
        even = max(x for x in range(1, math.isqrt(count) + 1) if count % x == 0)
        likely = count // machine, math.gcd(BatchRows(job.batch).count, count)
        outers = [x for x in likely if 1 < x < count and count % x == 0] or [even] * (even > 1)
        shape, at = tuple(sizes.items()), list(sizes).index(axis)
        for outer in dict.fromkeys(outers):
            yield *shape[:at], (axis, outer), (FACTOR, count // outer), *shape[at + 1 :]

    def on_mesh(self, mesh: MeshShape, is_lean: bool) -> Offer:
        """Lay out one axis after another. The outer ones, whose links are slowest, choose first."""
        job, axes = self.program.job.on_mesh(mesh), list[AxisLayout]()
        attention, outside, alone = self._attention(job), 0.0, []
        for split in job.placement.splits:
            before = job.laid_out(attention, tuple(axes))
            prices = self._prices(job, Split.of_layout(split.count, str(split.axis)))
            inputs = self._inputs(job, before.graph, split, is_lean)
            layout, demand = _laid_out(job, before.graph, inputs, prices)
            axes.append(layout)
            alone.append(prices.on_one_device(demand))
            outside += weights_seconds(before.graph, inputs, layout.inputs, prices)
        # Recognized attention may be faster on any layout, so only what is wasted counts.
        wasted = prices.of_program(demand) + outside - alone[0] / self._mesh.size
        return Offer(Spreading(mesh, attention, tuple(axes)), self._rows[1] + wasted)

    def _attention(self, job: Job) -> TiledAttention | None:
        if job.settings.thresholds is None:  # Nothing may be recomputed.
            return None
        program = dataclasses.replace(self.program, devices=1)
        fused, tiled = FusedAttention.for_target(program), TiledAttention.for_target(program)
        if fused and uses_kernel(job.laid_out(fused[0], ()).traced.jaxpr):
            return fused[0]
        before, after = (job.laid_out(x, ()).traced.jaxpr for x in (None, tiled[0]))
        return None if after is before else tiled[0]

    def _inputs(self, job: Job, graph: Graph, split: Split, is_lean: bool) -> list[Input]:
        leaves, free = jax.tree.leaves(job.state), job.movable - self.program.changed_leaves
        first = len(jax.tree.leaves(job.state.params))
        batch = range(first, first + len(jax.tree.leaves(Feed.of(job.batch).batch)))
        trained, found = set(job.frozen.trained(list(range(first)))), []
        for place, (value, at) in enumerate(zip(graph.inputs, job.state_positions, strict=True)):
            even = tuple(dim for dim, n in enumerate(graph.avals[value].shape) if split.divides(n))
            if at is None:
                found.append(Input(even if place in batch else ()))
            elif (dim := dimension_on(leaves[at], str(split.axis))) is None:
                dims = even if at in free else ()
                found.append(Input(dims, True, place in trained, is_lean and bool(dims)))
            else:  # Only a dimension that one axis alone shards can be gathered over that axis.
                is_fixed = len(axis_names(spec_of(leaves[at])[dim])) > 1
                found.append(Input((dim,) * (dim in even), True, place in trained, True, is_fixed))
        return found


def _laid_out(
    job: Job, graph: Graph, inputs: list[Input], prices: Prices
) -> tuple[AxisLayout, Demand]:
    return job.as_one_device(lambda *_: best_layout(graph, inputs, prices))


def _axes_of_the_user(job: Job) -> set[str]:
    """The mesh's axes that a sharding or the loss names. The compiler partitions over those."""
    specs = [spec_of(leaf) for leaf in jax.tree.leaves((job.state, job.batch))]
    for eqn in equations_of(job.share().whole.jaxpr):
        given = jax.tree.leaves(eqn.params, lambda x: isinstance(x, jax.P))
        specs += [x.spec if isinstance(x, jax.NamedSharding) else x for x in given]
    specs = [spec for spec in specs if isinstance(spec, jax.P)]
    return {name for spec in specs for entry in spec for name in axis_names(entry)}
