"""The hardware that a plan is made for."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxckpt import _compat
from jaxckpt._common.shardings import LONE_AXIS
from jaxckpt._errors import ConfigError, did_you_mean
from jaxckpt._strategies import GradSyncStrategy, to_member
from jaxckpt._targets import absent
from jaxckpt._targets.hardware import HARDWARE, UNLISTED, Hardware
from jaxckpt._targets.limits import allocator_bytes, available_bytes, machine_bytes
from jaxckpt._targets.pinned import pinned_limit, pool_for

# Turns off a GPU's autotuning. Memory stays much the same, but matmuls can be twenty times slower.
UNTIMED = {"xla_gpu_autotune_level": 0}


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    hardware: Hardware
    devices: tuple[Any, ...]
    present: bool
    overlapped: bool = False  # Reductions are to stay apart, and run beside the backward pass.
    has_barriers: bool = True  # The program may hold checkpoints, which must survive.
    uses_host: bool = False  # The program moves arrays to or from host memory.
    streams_state: bool = False  # Some of the arrays in host memory outlast a run.

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def identity(self) -> object:
        """What a cache must know of the target."""
        device = self.devices[0]
        compiler = device.client.platform_version, self.final_options
        return self.name, device.device_kind, len(self.devices), self.present, compiler

    @property
    def is_default(self) -> bool:
        """Whether arrays are on this target unless they are put elsewhere."""
        return self.present and self.hardware.platform == jax.default_backend()

    def on_host(self, sharding: Any) -> Any:
        """`sharding` in host memory. None becomes a mesh of one device, so that types show it."""
        sharding = sharding or jax.NamedSharding(self.one_device_mesh, jax.P())
        if self.hardware.platform == "gpu" and not self.present:
            return absent.OnAbsentHost(sharding.mesh, sharding.spec)
        return sharding.with_memory_kind("pinned_host")

    def for_result(self, sharding: Any) -> Any:
        """`sharding` as `out_shardings` takes it. On an absent GPU, the type names the memory."""
        is_ours = isinstance(sharding, absent.OnAbsentHost)
        return jax.NamedSharding(sharding.mesh, sharding.spec) if is_ours else sharding

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.hardware.platform != "cpu":
            reducing = self.hardware.overlap_options if self.overlapped else {}
            moving = self.hardware.transfer_options(self.streams_state) if self.uses_host else {}
            return {**reducing, **moving}
        passes = list(_compat.CPU_PASSES_THAT_UNDO_CHECKPOINTS if self.has_barriers else ())
        passes += ["cpu-all-reduce-combiner"] if self.overlapped else []
        return {"xla_disable_hlo_passes": ",".join(passes)} if passes else {}

    @property
    def times_kernels(self) -> bool:
        """Whether the compiler runs kernels on the device, to choose the fastest."""
        return self.hardware.platform == "gpu" and self.present

    @property
    def final_options(self) -> dict[str, Any]:
        """The options with which a program is compiled to be run."""
        options = self.compiler_options
        if self.hardware.platform == "gpu" and not self.present:  # No card can time kernels.
            options |= UNTIMED
        elif self.hardware.platform == "gpu" and jax.process_count() > 1:
            # If hosts share the autotuning and one runs out of memory, the others wait for it.
            options["xla_gpu_shard_autotuning"] = False
        return options

    @property
    def probe_options(self) -> dict[str, Any]:
        """Options that shorten a compilation and leave its memory as it is."""
        # XLA assigns buffers before LLVM sees the program, so LLVM need not optimize.
        quick = {"xla_backend_optimization_level": 0} if self.hardware.platform == "cpu" else {}
        return self.final_options | quick

    @property
    def room(self) -> int:
        """The bytes that one device holds, or 0 if unknown. A device that is present is asked."""
        limits = [each.get("bytes_limit", 0) for each in self._memory_stats()]
        return min(limits, default=0) or self.hardware.memory_bytes

    def _memory_stats(self) -> list[dict[str, int]]:
        """The `memory_stats()` of each of this process's devices, if they are present."""
        here = self.devices if self.present else ()
        return [d.memory_stats() or {} for d in here if d.process_index == jax.process_index()]

    def memory_limit(self, resident: int = 0, to_place: int = 0) -> int:
        """The bytes that the budget `"device"` stands for. `resident` bytes of the program's peak
        are on the device already, and `to_place` are its other arguments and results."""
        if not self.present:
            return self.hardware.memory_bytes
        if self.hardware.platform == "cpu":
            return available_bytes()
        stats = self._memory_stats()
        # Some of a GPU's allocators have no limit of their own.
        limits = [allocator_bytes(each, to_place) or self.hardware.memory_bytes for each in stats]
        if not all(limits):
            raise ConfigError(
                'budget: this device does not report its memory. Give a size such as "8GiB".'
            )
        in_use = (max(each.get("bytes_in_use", 0) - resident, 0) for each in stats)
        return min(limit - used for limit, used in zip(limits, in_use, strict=True))

    @property
    def host_share(self) -> int:
        """One device's share of the host's memory."""
        if self.present:
            return machine_bytes() // jax.local_device_count()
        return int(self.hardware.host_bytes)

    def host_limit(self, given: int | None) -> int:
        """The most host memory that one device's program may take. `given` is the user's limit."""
        limit = self.host_share if given is None else given
        # For a GPU that is absent, the job can still be told to pin more.
        is_pinned = self.hardware.platform == "gpu" and (self.present or given is None)
        return min(limit, pinned_limit()) if is_pinned else limit

    def host_needs(self, arrays: Sequence[int], temporaries: int = 0) -> int:
        """The bytes that arrays of these sizes and `temporaries` count against `host_limit`."""
        if self.hardware.platform != "gpu":
            return sum(arrays) + temporaries
        pool = pool_for(arrays, temporaries)
        # Once JAX has started, nothing can stop the pool from outgrowing the machine.
        return max(pool) if self.present and pool.taken > self.host_share else pool.needed

    def lowering(self) -> contextlib.AbstractContextManager[None]:
        """A context in which programs are lowered to a form that this target's compiler reads."""
        is_absent_tpu = self.hardware.platform == "tpu" and not self.present
        return _compat.portable_tpu_kernels() if is_absent_tpu else contextlib.nullcontext()

    @property
    def one_device_mesh(self) -> Mesh:
        return Mesh(np.array(self.devices[:1]), LONE_AXIS)

    def mesh_like(self, mesh: Mesh | None) -> Mesh | None:
        """`mesh` on this target's devices. None becomes a one-device mesh, unless `is_default`."""
        if mesh is None:
            return None if self.is_default else self.one_device_mesh
        if mesh.devices.flat[0].device_kind == self.devices[0].device_kind:
            return mesh
        if mesh.size > len(self.devices):
            raise ConfigError(
                f"target: the mesh has {mesh.size} devices, but {self.name} has "
                f'{len(self.devices)}. Name a larger one, such as "tpu-v5e:2x4" or "gpu-h100:8".'
            )
        devices = np.array(self.devices[: mesh.size]).reshape(mesh.devices.shape)
        return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def find_target(
    name: str | None = None, mesh: Mesh | None = None, *, overlapped: bool = False
) -> Target:
    """The target called `name`, or else that of `mesh`'s devices, or of JAX's default ones."""
    if name is None:
        devices = tuple(jax.devices() if mesh is None else mesh.devices.flat)
        kind = _kind_of(devices[0])
        hardware = HARDWARE.get(kind) or UNLISTED.get(devices[0].platform, UNLISTED["gpu"])
        present = devices[0] in jax.devices() or kind == "cpu"
        return Target(kind, hardware, devices, present, overlapped)
    kind, shape = _parse(name)
    hardware, label = HARDWARE[kind], name.strip().lower()
    absent.prepare(hardware.platform)
    here = jax.devices("cpu" if kind == "cpu" else None)
    count = math.prod(shape) * hardware.devices_per_chip
    if re.fullmatch(hardware.device_kind, here[0].device_kind) and count <= len(here):
        devices = tuple(here[:count] if shape else here)
        return Target(label, hardware, devices, present=True, overlapped=overlapped)
    devices = tuple(absent.absent_devices(kind, shape))
    return Target(label, hardware, devices, present=False, overlapped=overlapped)


def _parse(name: object) -> tuple[str, tuple[int, ...]]:
    kind, colon, shape = name.strip().lower().partition(":") if isinstance(name, str) else ("",) * 3
    if kind not in HARDWARE:
        hint = did_you_mean(kind, HARDWARE)
        raise ConfigError(f"target: {name!r} is not one of {', '.join(HARDWARE)}.{hint}")
    if colon and (kind == "cpu" or not re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3}){0,2}", shape)):
        raise ConfigError(
            f'target: {name!r} has no such shape. Give one like "tpu-v5e:2x4" or "gpu-h100:8".'
        )
    return kind, tuple(map(int, shape.split("x"))) if colon else ()


def _kind_of(device: Any) -> str:
    known = (
        k for k, each in HARDWARE.items() if re.fullmatch(each.device_kind, device.device_kind)
    )
    return next(known, device.device_kind)


def target_devices(target: str) -> list[Any]:
    """The devices of a target such as `"tpu-v5e:2x4"` or `"gpu-h100:8"`, to build a mesh on.

    If the hardware is absent they can be compiled for, and hold no arrays.

    Args:
        target: A kind of hardware, and after a colon its shape or count.

    Returns:
        JAX devices.

    Raises:
        ConfigError: The target is unknown, or its compiler is not installed.

    Examples:
        >>> jaxckpt.target_devices("cpu")[0].platform
        'cpu'
    """
    return list(find_target(target).devices)


def compiler_options(
    *, sync: GradSyncStrategy | str = GradSyncStrategy.SYNCHRONOUS
) -> dict[str, Any]:
    """The options that the current back end needs for recomputation to survive compilation.

    Args:
        sync: With `"overlapped"`, they also keep the compiler from merging the buckets again.

    Returns:
        A dict for the outermost `jit`. It is empty where the back end needs nothing.

    Raises:
        ConfigError: There is no such strategy.

    Examples:
        >>> loss = jaxckpt.remat(lambda x: jnp.sin(x).sum(), "checkpointing")
        >>> jax.jit(jax.grad(loss), compiler_options=jaxckpt.compiler_options())(jnp.zeros(2))
        Array([1., 1.], dtype=float32)
    """
    overlapped = to_member(sync, "sync", GradSyncStrategy) is GradSyncStrategy.OVERLAPPED
    return find_target(overlapped=overlapped).compiler_options
