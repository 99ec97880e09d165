"""Hardware: its roofline, its memory and its compiler's options."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxckpt import _compat
from jaxckpt._errors import ConfigError
from jaxckpt._strategies import GradSyncStrategy, to_member


@dataclasses.dataclass(frozen=True)
class Target:
    """A back end. Only the ratio of its two rates shapes a plan."""

    platform: str
    flops_per_second: float
    bytes_per_second: float
    overlapped: bool = False  # Reductions are to stay apart, and run beside the backward pass.
    lean_schedule: bool = False  # Operations are to be ordered for memory, where that can be asked.

    @property
    def compiler_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.platform == "cpu":
            passes = ["cse_barrier_expander"] if _compat.CPU_UNDOES_CHECKPOINTS else []
            passes += ["cpu-all-reduce-combiner"] if self.overlapped else []
            if passes:
                options["xla_disable_hlo_passes"] = ",".join(passes)
            if self.lean_schedule:
                options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        elif self.platform == "gpu" and self.overlapped:
            options["xla_gpu_enable_latency_hiding_scheduler"] = True
            options["xla_gpu_all_reduce_combine_threshold_bytes"] = 0
        return options

    @property
    def probe_options(self) -> dict[str, Any]:
        """Options that shorten a compilation and leave its memory as it is."""
        # XLA assigns buffers before LLVM sees the program, so LLVM need not optimize.
        quick = {"xla_backend_optimization_level": 0} if self.platform == "cpu" else {}
        return self.compiler_options | quick

    def memory_limit(self, of_all_processes: bool = False) -> int:
        """What the budget `"device"` stands for. Processes that share a plan take the least."""
        if of_all_processes:
            from jax.experimental.multihost_utils import process_allgather

            return int(process_allgather(np.int32(self.memory_limit() >> 20)).min()) << 20
        if self.platform == "cpu":
            return _host_memory()
        stats = jax.local_devices(backend=self.platform)[0].memory_stats() or {}
        if "bytes_limit" not in stats:
            raise ConfigError(
                'budget: this device does not report its memory. Give a size such as "8GiB".'
            )
        return int(stats["bytes_limit"])


_TARGETS = {
    "cpu": Target("cpu", 1e11, 1e10),
    "gpu": Target("gpu", 3e14, 2e12),
    "tpu": Target("tpu", 2e14, 8e11),
}


def find_target(name: str | None = None, sync: object = GradSyncStrategy.SYNCHRONOUS) -> Target:
    """The back end that JAX runs on, which `name` must be if it is given."""
    platform = jax.default_backend()
    if name is not None and str(name).strip().lower() != platform:
        raise ConfigError(
            f"target: {name!r} is not the back end that JAX runs on, and plans are made for that "
            f"one only. Give {platform!r}, or leave `target` out."
        )
    overlapped = to_member(sync, "sync", GradSyncStrategy) is GradSyncStrategy.OVERLAPPED
    known = _TARGETS.get(platform, _TARGETS["gpu"])
    return dataclasses.replace(known, platform=platform, overlapped=overlapped)


def compiler_options(
    *, sync: GradSyncStrategy | str = GradSyncStrategy.SYNCHRONOUS
) -> dict[str, Any]:
    """The options that the current back end needs for recomputation to survive compilation.

    Pass them to the outermost `jit`: `jax.jit(step, compiler_options=jaxckpt.compiler_options())`.
    With `sync="overlapped"`, they also keep the compiler from merging the buckets again.
    """
    return find_target(sync=sync).compiler_options


def _host_memory() -> int:
    """The memory available to this process, within its container's limit if it has one."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # Absent, or the word "max".
            left = int(Path(limit).read_text()) - psutil.Process().memory_info().rss
            available = min(available, left)
    return available
