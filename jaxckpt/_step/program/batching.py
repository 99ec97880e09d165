"""How a batch is divided into trips of the microbatch loop, and how their results combine.

`one_loss.py` and `separate_losses.py` implement the two ways.
"""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._loss import Loss
from jaxckpt._rewrites.trace import LossRewrite
from jaxckpt._search.lever import Remark
from jaxckpt._step.inputs.feeding import Feeding
from jaxckpt._step.inputs.placement import Placement, dimension_on, row_shards
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.objective import Objective
from jaxckpt._step.program.shares import Share
from jaxckpt._step.state import TrainState, changeable


class Group(NamedTuple):
    """Consecutive trips of one shape."""

    trips: int
    objective: Objective
    share: Share


@dataclasses.dataclass(frozen=True, eq=False)
class Batching(abc.ABC):
    job: Job
    parts: int  # How many microbatches were asked for.
    added: tuple[LossRewrite, ...]  # The rewrites that variants have added.

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """The number of trips."""

    @property
    @abc.abstractmethod
    def share(self) -> Share:
        """The share of the first trip, which is the largest."""

    @property
    @abc.abstractmethod
    def groups(self) -> list[Group]:
        """The trips, the larger ones first."""

    @property
    @abc.abstractmethod
    def feeding(self) -> Feeding: ...

    @abc.abstractmethod
    def trips(self, state: TrainState, batch: Any, key: Any) -> "Trips": ...

    @abc.abstractmethod
    def remarks(self) -> Iterator[Remark]: ...

    def trace_objectives(self) -> None:
        """Call this before tracing a step, so that no objective is traced within the step."""
        _ = self.groups

    def objective(self, share: Share, *splitting: LossRewrite) -> Objective:
        """The objective of `share`, after all rewrites that precede differentiation, in order."""
        return self.job.objective(share, [*splitting, *self.added, *self.job.gathering])

    def on_each_device(
        self, fun: Callable[..., Any], out_specs: Any, rewrites: Sequence[Rewrite] = ()
    ) -> Callable[..., Any]:
        """`Job.within_mesh`, for a batch that `feeding` has placed."""
        shapes = self.job.state, self.feeding.shapes
        return self.job.within_mesh(fun, shapes, out_specs, rewrites)


def blocks_of(batch: Any, placement: Placement) -> int:
    """Into how many shards the compiler splits the rows that one run of the loss sees."""
    return 1 if placement.further else max(math.lcm(*row_shards(batch)) // placement.devices, 1)


class Trips(abc.ABC):
    """One device's trips through one batch. Each trip gets a carry, and hands on the next."""

    def __init__(self, job: Job, state: TrainState, batch: Any, key: Any) -> None:
        self._job, self._state, self._batch, self._key = job, state, batch, key

    def start(self) -> Any:
        """The first carry."""
        return None

    @abc.abstractmethod
    def arrays(self, group: Group, carry: Any, index: Any) -> list[Any]:
        """The objective's inputs."""

    def weight(self, group: Group, results: list[Any]) -> Any:
        """What a trip's gradient is multiplied by."""
        weight = None if self._job.settings.takes_mean else group.share.loss_of(results).weight
        return 1.0 if weight is None else weight

    def after(self, group: Group, carry: Any, results: list[Any]) -> tuple[Any, Any]:
        """The next carry, and what to keep of this trip."""
        return carry, results

    @abc.abstractmethod
    def finish(self, carry: Any, runs: list[Any]) -> Loss:
        """The batch's loss. Each of `runs` stacks what was kept of some consecutive trips."""

    def _loss_of(self, share: Share, results: Sequence[Any]) -> Loss:
        """The `Loss` in `results`, with a weight, and this device's shards of changed leaves."""
        loss, placement = share.loss_of(results), self._job.placement
        if share.split:
            loss = loss._replace(value=jax.lax.psum(loss.value, placement.axes))
        changed, stored = dict(loss.model_state), changeable(self._job.state)
        for split, at in itertools.product(placement.splits, changed):
            if (dim := dimension_on(stored[at], split.axis)) is not None:
                changed[at] = split.take(changed[at], dim, jax.lax.axis_index(str(split.axis)))
        rows = (share.rows or 1) if self._job.settings.takes_mean else 1
        weight = jnp.asarray(rows if loss.weight is None else loss.weight, float)
        return loss._replace(weight=weight, model_state=changed)
