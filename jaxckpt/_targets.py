"""Hardware: its roofline, its memory and its compiler's options."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax

from jaxckpt import _compat
from jaxckpt._errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Target:
    """A back end. Only the ratio of its two rates shapes a plan."""

    platform: str
    flops_per_second: float
    bytes_per_second: float

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.platform == "cpu" and _compat.CPU_UNDOES_CHECKPOINTS:
            return {"xla_disable_hlo_passes": "cse_barrier_expander"}
        return {}

    @property
    def probe_options(self) -> dict[str, Any]:
        """Options that shorten a compilation and leave its memory as it is."""
        # XLA assigns buffers before LLVM sees the program, so LLVM need not optimize.
        quick = {"xla_backend_optimization_level": 0} if self.platform == "cpu" else {}
        return self.compiler_options | quick

    def memory_limit(self) -> int:
        """What the budget `"device"` stands for."""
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


def find_target(name: str | None = None) -> Target:
    """The back end that JAX runs on, which `name` must be if it is given."""
    platform = jax.default_backend()
    if name is not None and str(name).strip().lower() != platform:
        raise ConfigError(
            f"target: {name!r} is not the back end that JAX runs on, and plans are made for that "
            f"one only. Give {platform!r}, or leave `target` out."
        )
    return dataclasses.replace(_TARGETS.get(platform, _TARGETS["gpu"]), platform=platform)


def compiler_options() -> dict[str, Any]:
    """The options that the current back end needs for recomputation to survive compilation.

    Pass them to the outermost `jit`: `jax.jit(step, compiler_options=jaxckpt.compiler_options())`.
    """
    return find_target().compiler_options


def _host_memory() -> int:
    """The memory available to this process, within its container's limit if it has one."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # Absent, or the word "max".
            left = int(Path(limit).read_text()) - psutil.Process().memory_info().rss
            available = min(available, left)
    return available
