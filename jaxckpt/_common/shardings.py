"""The shardings, meshes and per-device sizes of arrays and shapes."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt._common.dtypes import array_bytes

LONE_AXIS = "jaxckpt.device"  # The axis of a one-device mesh, for a user who gives no mesh.


def named_sharding(leaf: Any) -> NamedSharding | None:
    """The sharding of an array or a shape that lives on a mesh, or else None."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names else None


def spec_of(leaf: Any) -> P:
    sharding = named_sharding(leaf)
    return P() if sharding is None else sharding.spec


def is_on_host(leaf: Any) -> bool:
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding is not None and sharding.memory_kind == "pinned_host"


def default_device() -> Any:
    """The device on which JAX computes with arrays that are not committed to one."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def is_off_default(array: jax.Array) -> bool:
    return array.committed and array.devices() != {default_device()}


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """The leaf's shape, dtype, sharding and weak type: all that a compiled program depends on."""
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    sharding: Any = named_sharding(leaf)
    if sharding is None and isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        # On the default device, an array is the same to the program whether or not it is committed.
        sharding = leaf.sharding if is_off_default(leaf) else None
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, sharding=sharding, weak_type=aval.weak_type)


def replicated(array: jax.Array) -> jax.Array:
    """`array`, whole on every device if its type shards it over Explicit axes."""
    return jax.reshard(array, P()) if any(jax.typeof(array).sharding.spec) else array


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that a leaf of `tree` lives on, if any does."""
    shardings = filter(None, map(named_sharding, jax.tree.leaves(tree)))
    return next((s.mesh for s in shardings if isinstance(s.mesh, Mesh)), None)


def lone_mesh_of(tree: Any) -> Mesh | None:
    """A one-device mesh, if a leaf of `tree` was put on another device than the default one."""
    others = [device for device in jax.local_devices() if device != default_device()]
    device = next((x for x in lone_devices(tree) if x in others), None)
    return device and Mesh([device], LONE_AXIS)


def lone_devices(tree: Any) -> list[Any]:
    """The devices that leaves of `tree` were put on, with no mesh of the user's."""
    return list(filter(None, dict.fromkeys(map(_only_device, jax.tree.leaves(tree)))))


def _only_device(leaf: Any) -> Any:
    """The device that a leaf with no mesh of the user's is committed to, or None."""
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", True):
        return None
    sharding: Any = getattr(leaf, "sharding", None)
    has_mesh = isinstance(sharding, NamedSharding) and not is_lone(mesh_of(leaf))
    if sharding is None or has_mesh or sharding.num_devices > 1:
        return None
    return next(iter(sharding.device_set))


def with_devices(shapes: Any) -> Any:
    """`shapes`, with the default device where there is no sharding. Orbax would otherwise restore
    a leaf onto the devices that it was saved from."""
    default = jax.sharding.make_single_device_sharding(default_device())
    return jax.tree.map(lambda x: x.update(sharding=x.sharding or default), shapes)


def is_lone(mesh: Any) -> bool:
    return mesh is not None and mesh.axis_names == (LONE_AXIS,)


def spans_processes(tree: Any) -> bool:
    mesh = mesh_of(tree)
    return mesh is not None and jax.process_count() > 1 and mesh.is_multi_process


def shard_counts(leaf: Any) -> list[int]:
    """For each dimension of `leaf`, into how many shards it is cut."""
    entries = [jax.tree.leaves(entry) for entry in spec_of(leaf)]
    counts = [math.prod(leaf.sharding.mesh.shape[axis] for axis in axes) for axes in entries]
    return counts + [1] * (len(leaf.shape) - len(counts))


def divided_like(leaf: Any, other: Any) -> P:
    """The spec of `other`, for a `leaf` of the same rank. A dimension whose size differs in `leaf`
    stays unsharded, unless the devices divide it evenly."""
    sizes = zip(spec_of(other), leaf.shape, other.shape, shard_counts(other), strict=False)
    return P(*(entry if a == b or a % count == 0 else None for entry, a, b, count in sizes))


def device_bytes(tree: Any) -> int:
    """The bytes of one device's shards of `tree`, with any padding."""

    def size(leaf: Any) -> int:
        pairs = zip(leaf.shape, shard_counts(leaf), strict=False)
        return math.prod(math.ceil(length / count) for length, count in pairs)

    return sum(array_bytes(size(leaf), leaf.dtype) for leaf in jax.tree.leaves(tree))


def resident_bytes(tree: Any) -> int:
    """The bytes that the real arrays of `tree` already take on one device."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return device_bytes([x for x in arrays if not is_on_host(x)])


def partitioned_devices(mesh: Any) -> int:
    """The most devices over which the compiler may spread an array on `mesh`."""
    if mesh is None:
        return 1
    return math.prod(mesh.shape[a] for a in mesh.axis_names if a not in mesh.manual_axes)


def span_of(mesh: Any, axis: str) -> int:
    """How many consecutive devices of `mesh` a collective over `axis` reaches across."""
    return math.prod(mesh.axis_sizes[mesh.axis_names.index(axis) :])


def explicit_devices(avals: Iterable[Any]) -> int:
    """`partitioned_devices` for the mesh of the first type that is sharded along Explicit axes."""
    shardings = (aval.sharding for aval in avals if hasattr(aval, "sharding"))
    return partitioned_devices(next((s.mesh for s in shardings if any(s.spec)), None))
