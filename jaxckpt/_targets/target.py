"""The hardware that a plan is made for."""

import contextlib
import dataclasses
import math
import re
from pathlib import Path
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


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    hardware: Hardware
    devices: tuple[Any, ...]
    present: bool
    overlapped: bool = False  # Reductions are to stay apart, and run beside the backward pass.
    has_barriers: bool = True  # The program may hold checkpoints, which must survive.

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def is_default(self) -> bool:
        """Whether arrays are on it unless they are put elsewhere."""
        return self.present and self.hardware.platform == jax.default_backend()

    def on_host(self, sharding: Any) -> Any:
        """The same layout in host memory. Only on a mesh does a shape's type say that."""
        sharding = sharding or jax.NamedSharding(self.one_device_mesh, jax.P())
        if self.hardware.platform == "gpu" and not self.present:
            return absent.OnAbsentHost(sharding.mesh, sharding.spec)
        return sharding.with_memory_kind("pinned_host")

    def for_result(self, sharding: Any) -> Any:
        """`sharding`, for `out_shardings`. On an absent GPU, a result's type says where it goes."""
        is_ours = isinstance(sharding, absent.OnAbsentHost)
        return jax.NamedSharding(sharding.mesh, sharding.spec) if is_ours else sharding

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.hardware.platform != "cpu":
            return dict(self.hardware.overlap_options) if self.overlapped else {}
        passes = list(_compat.CPU_PASSES_THAT_UNDO_CHECKPOINTS if self.has_barriers else ())
        passes += ["cpu-all-reduce-combiner"] if self.overlapped else []
        return {"xla_disable_hlo_passes": ",".join(passes)} if passes else {}

    @property
    def final_options(self) -> dict[str, Any]:
        """What a program is compiled with here. An absent GPU cannot time its kernels."""
        untimed = self.hardware.platform == "gpu" and not self.present
        return self.compiler_options | ({"xla_gpu_autotune_level": 0} if untimed else {})

    @property
    def probe_options(self) -> dict[str, Any]:
        """Options that shorten a compilation and leave its memory as it is."""
        # XLA assigns buffers before LLVM sees the program, so LLVM need not optimize.
        quick = {"xla_backend_optimization_level": 0} if self.hardware.platform == "cpu" else {}
        return self.final_options | quick

    @property
    def room(self) -> int:
        """What one device holds, or 0 if that is not known. One that is present is asked."""
        limits = [each.get("bytes_limit", 0) for each in self._memory_stats()]
        return min(limits, default=0) or self.hardware.memory_bytes

    def _memory_stats(self) -> list[dict[str, int]]:
        """Of this process's devices."""
        here = self.devices if self.present else ()
        return [d.memory_stats() or {} for d in here if d.process_index == jax.process_index()]

    def memory_limit(self, resident: int = 0, of_all_processes: bool = False) -> int:
        """What the budget `"device"` stands for, if `resident` bytes of the program's arguments are
        on the device already. Processes that share a plan take the least."""
        if of_all_processes:
            from jax.experimental.multihost_utils import process_allgather

            return int(process_allgather(np.int32(self.memory_limit(resident) >> 20)).min()) << 20
        if not self.present:
            return self.hardware.memory_bytes
        if self.hardware.platform == "cpu":
            return _host_memory()
        stats = self._memory_stats()
        if not all("bytes_limit" in each for each in stats):
            raise ConfigError(
                'budget: this device does not report its memory. Give a size such as "8GiB".'
            )
        return min(s["bytes_limit"] - max(s.get("bytes_in_use", 0) - resident, 0) for s in stats)

    @property
    def one_device_mesh(self) -> Mesh:
        return Mesh(np.array(self.devices[:1]), LONE_AXIS)

    def mesh_like(self, mesh: Mesh | None) -> Mesh | None:
        """`mesh` on this target's devices. With none, one device, unless it is the default."""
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
    """The target of that name, or else the devices of `mesh`, or else JAX's own."""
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
    if _kind_of(here[0]) == kind and math.prod(shape) <= len(here):
        devices = tuple(here[: math.prod(shape)] if shape else here)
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


def _host_memory() -> int:
    """The memory available to this process, within its container's limit if it has one."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # Absent, or the word "max".
            left = int(Path(limit).read_text()) - psutil.Process().memory_info().rss
            available = min(available, left)
    return available
