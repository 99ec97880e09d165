"""The variant in which the optimizer's state waits in host memory between updates."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax

from jaxckpt._common.shardings import device_bytes
from jaxckpt._model.estimate import Estimate
from jaxckpt._search.variant import Stage, Variant
from jaxckpt._step.program import StepProgram, Storage
from jaxckpt._step.state import TrainState


@dataclasses.dataclass(frozen=True)
class OffloadedOptimizer(Variant[StepProgram]):
    activity = "offloading the optimizer"
    stored_as = "offload_optimizer"
    stage = Stage.FALLBACK
    puts_on_host = "the optimizer's state"

    @classmethod
    def alternatives(cls, program: StepProgram) -> Iterable[Self]:
        target = program.target
        can_offload = target.hardware.host_bytes_per_second and target.takes_host_arguments
        return [cls()] if can_offload and _movable_bytes(program) else []

    def estimate(self, program: StepProgram) -> Estimate:
        """What it frees is arguments, which the compiler's figure for any one recipe shows."""
        there_and_back = 2 * _movable_bytes(program)
        return Estimate(seconds=there_and_back / program.target.hardware.host_bytes_per_second)

    def build(self, program: StepProgram) -> StepProgram:
        shapes, donates = program.loss.state, program.memory.enable_in_place_operations
        alone = jax.NamedSharding(program.target.one_device_mesh, jax.P())
        on_device = jax.tree.map(lambda leaf: leaf.sharding or alone, shapes.opt_state)
        on_host = jax.tree.map(_on_host, shapes.opt_state, on_device)

        def fetch(state: TrainState) -> TrainState:
            return state.replace(opt_state=jax.device_put(state.opt_state, on_device))

        def put(state: TrainState) -> TrainState:
            moved = jax.device_put(state.opt_state, on_host)
            for old, new in zip(*map(jax.tree.leaves, (state.opt_state, moved)), strict=True):
                if donates and old.sharding.memory_kind != new.sharding.memory_kind:
                    old.delete()  # JAX cannot donate from one kind of memory to another.
            return state.replace(opt_state=moved)

        stored = jax.tree.map(lambda leaf, to: leaf.update(sharding=to), shapes.opt_state, on_host)
        storage = Storage(shapes.replace(opt_state=stored), put, fetch)
        return dataclasses.replace(program, storage=storage)


def _on_host(leaf: Any, sharding: Any) -> Any:
    """Scalars, such as counts, stay on the device."""
    return sharding.with_memory_kind("pinned_host") if leaf.shape else sharding


def _movable_bytes(program: StepProgram) -> int:
    return device_bytes([x for x in jax.tree.leaves(program.loss.state.opt_state) if x.shape])
