"""From the arguments of a call to the program that a step plans for them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxckpt._common.shardings import (
    device_bytes,
    is_on_host,
    lone_devices,
    partitioned_devices,
    spec_of,
)
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._graph.faults import Faults
from jaxckpt._rewrites.precision.patterns import check_patterns
from jaxckpt._settings import StepSettings
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.padding import true_shapes
from jaxckpt._step.inputs.placement import Placement, axis_names
from jaxckpt._step.inputs.storage import Storage
from jaxckpt._step.program.evaluation import EvaluationProgram
from jaxckpt._step.program.job import Job
from jaxckpt._step.program.optimizer import TracedOptimizer
from jaxckpt._step.program.shares import NeedsCompilerError
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.state import TrainState, check_arrays
from jaxckpt._targets.target import Target, find_target


@dataclasses.dataclass(frozen=True)
class Programs:
    """Builds the programs of one step, and holds what they all share."""

    settings: StepSettings
    optimizer: optax.GradientTransformationExtraArgs
    mesh: Mesh | None
    target_name: str | None
    faults: Faults = dataclasses.field(default_factory=lambda: Faults("train_step"))
    home: Placement | None = None  # Once a layout has put the state on further axes.

    def placement(self, arguments: Any) -> Placement:
        return self.home or Placement.of(self.mesh, self.settings.has_replicas, arguments)

    def training(
        self,
        loss_fn: Callable[..., Any],
        state: TrainState,
        batch: Any,
        movable: frozenset[int] = frozenset(),
    ) -> StepProgram:
        patterns = self.settings.kept_precise
        check_patterns(patterns, state.params, state.model_state, Feed.of(batch).batch)
        return StepProgram(**self._fields(loss_fn, state, batch, movable))

    def evaluation(self, loss_fn: Callable[..., Any], state: TrainState, batch: Any) -> StepProgram:
        fields = self._fields(loss_fn, state.replace(opt_state=None), batch, evaluates=True)
        placed = jax.Array | jax.ShapeDtypeStruct
        idle = [x for x in jax.tree.leaves(state.opt_state) if isinstance(x, placed)]
        idle_bytes = device_bytes([x for x in idle if not is_on_host(x)])
        return EvaluationProgram(**fields, idle_bytes=idle_bytes)

    def check_devices(self, state: TrainState, batch: Any) -> None:
        """Raise unless the step can run where its arguments lie."""
        given = lone_devices(batch) if self.mesh is None else []
        homes = lone_devices(state.params) if given else []
        if homes and (others := [x for x in given if x not in homes]):
            raise ConfigError(
                f"train_step: the weights are on {homes[0]}, but the batch is on {others[0]}. Put "
                "the batch on that device with jax.device_put, or give train_step a mesh of both."
            )
        if not (target := self._target(self.placement((state, batch)))).present:
            raise JaxckptError(
                f"train_step: this step is planned for {target.name}, which is not here, so it "
                "cannot run. Use step.plan(state, batch) and save that for the job, or leave "
                "`target` out."
            )

    def _target(self, placement: Placement) -> Target:
        overlapped = placement.data_parallel and self.settings.bucket_bytes is not None
        return find_target(self.target_name, placement.mesh, overlapped=overlapped)

    def _fields(
        self,
        loss_fn: Callable[..., Any],
        state: TrainState,
        batch: Any,
        movable: frozenset[int] = frozenset(),
        evaluates: bool = False,
    ) -> dict[str, Any]:
        advice = (
            "If the loss does not read it, as with raw text or ids, remove it from the batch. "
            "Otherwise turn it into numbers. Only a setting with few values, such as a task's "
            "name, can go to the step by keyword, since each value is compiled for."
        )
        check_arrays(Feed.of(batch).batch, "batch", advice)
        placement = self.placement((state, batch))
        target = self._target(placement)
        placement = dataclasses.replace(placement, mesh=target.mesh_like(placement.mesh))
        shapes = placement.state_shapes(true_shapes(state))
        job = Job(
            function=loss_fn,
            settings=self.settings,
            target=target,
            placement=placement,
            state=shapes,
            batch=placement.batch_shapes(batch),
            optimizer=TracedOptimizer(self.optimizer, self.settings, shapes, is_idle=evaluates),
            faults=self.faults,
            movable=movable,
        )
        return {
            "target": target,
            "memory": self.settings.memory,
            "devices": 1
            if placement.further
            else partitioned_devices(placement.mesh) // placement.devices,
            "job": job,
            "storage": Storage.as_in(state),
        }


def with_workable_placement(program: StepProgram) -> StepProgram:
    """Return `program`, or if its loss cannot run in a `shard_map`, one that the compiler
    partitions. An Auto axis is tried first: few losses are written for shardings in types."""
    job, errors = program.job, []
    if not job.placement.synchronizes:
        return program
    placements = [job.placement, *job.placement.for_the_compiler()]
    # Another step's layout may have sharded the state over further axes, and so in its types.
    if (mesh := job.placement.mesh) and mesh.size > job.placement.devices and mesh.explicit_axes:
        placements.append(job.placement.over_all(mesh))
    for placement in placements:
        own = program
        if placement is not job.placement:
            state, batch = placement.state_shapes(job.state), placement.batch_shapes(job.batch)
            moved = dataclasses.replace(job, placement=placement, state=state, batch=batch)
            devices = 1 if placement.further else partitioned_devices(placement.mesh)
            own = dataclasses.replace(own, job=moved, devices=devices)
        try:
            if placement.data_parallel and not placement.further:
                _check_shardings(job)
            _ = dataclasses.replace(own, parts=job.settings.microbatches or 1).share  # Traces it.
        except JaxckptError:
            raise
        except Exception as error:
            errors.append(error)
        else:
            return own
    raise next(error for error in errors if not isinstance(error, NeedsCompilerError))


def _check_shardings(job: Job) -> None:
    """Raise if the data axis is not the first to shard a dimension, which `shard_map` needs."""
    entries = (x for leaf in jax.tree.leaves((job.state, job.batch)) for x in spec_of(leaf))
    if any(job.placement.axis in axis_names(entry)[1:] for entry in entries):
        raise NeedsCompilerError
