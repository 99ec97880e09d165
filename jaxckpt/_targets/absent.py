"""Devices that can be compiled for, but are not there."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import math
import os
from collections.abc import Iterator
from typing import Any

from jax.sharding import NamedSharding

from jaxckpt import _compat
from jaxckpt._errors import ConfigError
from jaxckpt._targets.hardware import HARDWARE

# Without these, libtpu asks a cloud's metadata service which machine it is on.
_NO_TPU_HERE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # libtpu's lock guards chips, and there are none.
}


class OnAbsentHost(NamedSharding):
    """A sharding in the host memory of an absent GPU. Such a GPU lists no memories, so JAX silently
    drops an ordinary request for host memory, though the compiler accepts one for arguments."""

    memory_kind = "pinned_host"

    def __hash__(self) -> int:
        """Include the memory kind, or before jax 0.12 caches take this for a device sharding."""
        return hash((super().__hash__(), self.memory_kind))


def prepare(platform: str) -> None:
    """Set the environment that libtpu reads when it loads, as it may when JAX starts up."""
    if platform == "tpu" and not _compat.has_tpu_chips():
        for name, value in _NO_TPU_HERE.items():
            os.environ.setdefault(name, value)


@functools.cache
def absent_devices(kind: str, shape: tuple[int, ...]) -> list[Any]:
    """The devices of a TPU slice of `shape`, or as many GPUs as the product of `shape`."""
    from jax.experimental.topologies import get_topology_desc

    hardware = HARDWARE[kind]
    if hardware.platform == "gpu":
        _load_cuda(kind)
        layout = f"1x1x{math.prod(shape)}"
        return get_topology_desc(
            kind, "cuda", target_config=hardware.description, topology=layout
        ).devices
    if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
        raise _missing(kind, "tpu")
    prepare("tpu")
    generation = "tpu7x" if kind == "tpu-v7x" else kind.removeprefix("tpu-")
    name = f"{generation}:{'x'.join(map(str, shape or [hardware.description]))}"
    # A chip with two cores is one device to a program, as it is on a real machine.
    cores = {"chip_config_name": "megacore"} if kind in ("tpu-v4", "tpu-v5p") else {}
    try:
        return get_topology_desc(name, "tpu", **cores).devices
    except RuntimeError as error:
        example = "2x2x4" if hardware.description.count("x") == 2 else "2x4"
        raise ConfigError(
            f"target: the TPU compiler knows no slice {name}. Give a shape such as "
            f'"{kind}:{example}". It said: {error}'
        ) from error


def _load_cuda(kind: str) -> None:
    plugins = [p for p in importlib.metadata.entry_points(group="jax_plugins") if "cuda" in p.name]
    if not plugins:
        raise _missing(kind, "cuda")
    # With no driver the plugin's version checks fail, and it does not register its compiler.
    with _environment("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1"):
        if not _compat.cuda_compiler_is_registered():
            importlib.import_module(plugins[0].module).initialize()


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _missing(kind: str, extra: str) -> ConfigError:
    return ConfigError(
        f"target: the compiler for {kind} is not installed. Install the extra jaxckpt[{extra}], "
        f'with pip install ".[{extra}]" in the checkout. It needs Linux, but no accelerator.'
    )
