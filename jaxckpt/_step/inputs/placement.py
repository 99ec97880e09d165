"""Where a step's arrays live. Parameters keep their sharding, and the rest follows them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import starmap
from typing import Any, cast

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt._axes.split import PaddedSplit, Split
from jaxckpt._common.shardings import (
    is_lone,
    is_on_host,
    lone_mesh_of,
    mesh_of,
    named_sharding,
    shape_of,
    spec_of,
)
from jaxckpt._common.trees import by_path, structure_of
from jaxckpt._errors import ConfigError
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.rows import BatchRows

DATA = "data"
FACTOR = "data_part"  # The inner axis, if a layout factors the data axis into two.
_NAMES_FOR_ROWS = DATA, "batch", "dp", "fsdp"


def data_axis(mesh: Any = None) -> str:
    """The axis of a mesh that rows are split over. By default the mesh is the one in use."""
    names = (jax.sharding.get_abstract_mesh() if mesh is None else mesh).axis_names
    return next((name for name in (*_NAMES_FOR_ROWS, *names) if name in names), DATA)


def data_mesh(devices: Sequence[Any]) -> Mesh:
    """The mesh of a step that is data parallel over all of `devices`."""
    return Mesh(list(devices), DATA)


def check_mesh(mesh: object) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ConfigError(f'mesh: {mesh!r} is not a Mesh. Give jax.make_mesh((n,), ("data",)).')


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def data_dimension(leaf: Any) -> int | None:
    """Which dimension of `leaf` is sharded over its mesh's `data_axis`, if any."""
    return dimension_on(leaf, data_axis(leaf.sharding.mesh)) if spec_of(leaf) else None


def dimension_on(leaf: Any, axis: str | None) -> int | None:
    entries = enumerate(map(axis_names, spec_of(leaf)))
    return next((at for at, names in entries if axis in names), None)


def sharded_along(leaf: Any, dimension: int | None, axis: str | None = None) -> Any:
    """The shape `leaf`, with `axis` as the outermost mesh axis on `dimension`, or on no dimension
    if that is None. `axis` defaults to the data axis."""
    if dimension == (dimension_on(leaf, axis) if axis else data_dimension(leaf)):
        return leaf
    axis, entries = axis or data_axis(leaf.sharding.mesh), list(map(axis_names, spec_of(leaf)))
    entries = [tuple(name for name in names if name != axis) for names in entries]
    if dimension is not None:
        entries += [()] * (dimension + 1 - len(entries))
        entries[dimension] = (axis, *entries[dimension])
    return leaf.update(sharding=leaf.sharding.update(spec=_spec(entries)))


def without_factor(leaf: Any, mesh: Mesh) -> NamedSharding:
    """The sharding on `mesh`, whose data axis is not factored, that is nearest to `leaf`'s."""
    axis, entries = data_axis(mesh), list(map(axis_names, spec_of(leaf)))
    if named_sharding(leaf) is not None and FACTOR in leaf.sharding.mesh.shape:
        dims = [at for at, names in enumerate(entries) if {axis, FACTOR} & {*names}]
        dim = next((at for at in dims if leaf.shape[at] % mesh.shape[axis] == 0), None)
        entries = [(axis,) * (at == dim) for at in range(len(entries))]
    return leaf.sharding.update(mesh=mesh, spec=_spec(entries))


def _spec(entries: list[tuple[str, ...]]) -> P:
    while entries and not entries[-1]:
        entries.pop()
    return P(*(names[0] if len(names) == 1 else names or None for names in entries))


def one_replica(leaf: Any) -> Any:
    """The shape `leaf`, without its leading axis of replicas."""
    sharding = leaf.sharding.update(spec=P(*spec_of(leaf)[1:]))
    return leaf.update(shape=leaf.shape[1:], sharding=sharding)


def row_shards(batch: Any) -> list[int]:
    """For each leaf of `batch`, over how many devices its rows are split."""
    return list(map(_row_shards, jax.tree.leaves(Feed.of(batch).batch)))


def _row_shards(leaf: Any) -> int:
    sharding = named_sharding(leaf)
    if sharding is None or not sharding.spec:
        return 1
    return math.prod(sharding.mesh.shape[axis] for axis in axis_names(sharding.spec[0]))


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a step uses its mesh, which is given, found on the arguments, or None on one device."""

    mesh: Mesh | None
    data_parallel: bool  # The step runs within a `shard_map` over the mesh's `axis`.
    replicas: bool  # Each device trains its own copy, along a leading axis of the state.
    spreads_batch: bool = False  # The mesh was given, so the step puts the batch on it.
    further: tuple[str, ...] = ()  # Under a layout, the other axes that the `shard_map` is over.

    @classmethod
    def of(cls, mesh: Mesh | None, no_sync: bool, arguments: Any) -> "Placement":
        found = None if is_lone(mesh_of(arguments)) else mesh_of(arguments)
        if no_sync and mesh is None and found is not None and found.size > 1:
            raise ConfigError(
                "sync: without `mesh` the compiler synchronizes sharded arguments, so NO_SYNC "
                "would do nothing. Give train_step the mesh."
            )
        if mesh is None:
            return cls(found or lone_mesh_of(arguments), data_parallel=False, replicas=False)
        placement = cls(mesh, data_parallel=True, replicas=no_sync, spreads_batch=True)
        is_factored = found is not None and FACTOR in found.shape and found.size == mesh.size
        return placement.over_all(found) if is_factored and not no_sync else placement

    def over_all(self, mesh: Any) -> "Placement":
        """The placement in which the step itself partitions over every axis of `mesh`."""
        further = tuple(name for name in mesh.axis_names if name != self.axis)
        return dataclasses.replace(self, mesh=mesh, further=further)

    def in_shape(self, sizes: Sequence[tuple[str, int]]) -> "Placement":
        """`over_all` for these devices, on a mesh with these axes."""
        mesh, (names, shape) = cast(Mesh, self.mesh), zip(*sizes, strict=True)
        if {*names} - {FACTOR} != {*mesh.axis_names} - {FACTOR} or math.prod(shape) != mesh.size:
            raise ConfigError(
                f"train_step: the plan's layout is for a mesh of {dict(sizes)}, but this one has "
                f"{dict(mesh.shape)}. Plan again for this one."
            )
        kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
        types = tuple(kinds.get(name, kinds[self.axis]) for name in names)
        return self.over_all(Mesh(mesh.devices.reshape(shape), names, axis_types=types))

    def for_the_compiler(self) -> list["Placement"]:
        """The placements in which the compiler partitions the step, with no `shard_map`: first with
        `axis` Auto, and then with the mesh as it is."""
        assert self.mesh is not None
        pairs = zip(self.mesh.axis_names, self.mesh.axis_types, strict=True)
        types = tuple(AxisType.Auto if name == self.axis else kind for name, kind in pairs)
        mesh = Mesh(self.mesh.devices, self.mesh.axis_names, axis_types=types)
        meshes = dict.fromkeys([mesh, self.mesh])
        return [
            dataclasses.replace(self, mesh=each, data_parallel=False, further=()) for each in meshes
        ]

    @property
    def axis(self) -> str:
        return DATA if self.mesh is None else data_axis(self.mesh)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes of the `shard_map`, in the mesh's order."""
        return self.mesh.axis_names if self.mesh is not None and self.further else (self.axis,)

    @property
    def manual_axes(self) -> tuple[str, ...]:
        """`axes`, or none if the step has no `shard_map`."""
        return self.axes if self.data_parallel else ()

    def size(self, axis: str) -> int:
        return cast(Mesh, self.mesh).shape[axis]

    def manual_spec(self, leaf: Any) -> P:
        """A leaf's `PartitionSpec` with only the axes of the `shard_map`."""
        entries = map(axis_names, spec_of(leaf))
        return _spec([tuple(name for name in names if name in self.axes) for names in entries])

    def whole(self, leaf: Any) -> Any:
        """The shape `leaf`, with none of the axes of the `shard_map`."""
        return functools.reduce(lambda x, axis: sharded_along(x, None, axis), self.axes, leaf)

    @property
    def splits(self) -> list[Split]:
        """The splits over those `axes` that have several devices, if the step synchronizes."""
        sizes = self.mesh.shape if self.mesh is not None and self.synchronizes else {}
        return [
            PaddedSplit.equal(sizes[axis], axis) for axis in self.axes if sizes.get(axis, 1) > 1
        ]

    @property
    def devices(self) -> int:
        """The number of devices that the step itself splits the batch over."""
        return self.mesh.shape[self.axis] if self.mesh is not None and self.data_parallel else 1

    @property
    def split(self) -> Split:
        """The split of a sharded weight over `devices`."""
        return PaddedSplit.equal(self.devices, self.axis)

    @property
    def synchronizes(self) -> bool:
        """Whether the step itself sums the devices' gradients."""
        return self.data_parallel and not self.replicas

    def context(self) -> Any:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def sharding(self, spec: P) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def _on_mesh(self, shape: jax.ShapeDtypeStruct, spec: P) -> jax.ShapeDtypeStruct:
        if self.mesh is None and not (is_on_host(shape) or is_lone(mesh_of(shape))):
            return shape
        # Equal shardings must look equal, or the step would be planned again for its own result.
        return shape.update(sharding=self.sharding(_spec(list(map(axis_names, spec)))))

    def state_shapes(self, state: Any) -> Any:
        """The shapes of `state` on the mesh. A leaf with no sharding is on every device."""
        self.check_same_mesh(state, "state")
        default = P(self.axis if self.replicas else None)
        return jax.tree.map(lambda x: self._on_mesh(shape_of(x), spec_of(x) or default), state)

    def batch_shapes(self, batch: Any) -> Any:
        """The shapes of `batch`, with leading dimensions split over `axis` where that is likely
        right. For replicas this is final. Otherwise the loss's graph decides later."""
        found, feed = BatchRows(batch), Feed.of(batch)

        def whole(leaf: Any) -> jax.ShapeDtypeStruct:
            is_split = self.spreads_batch and any(self.manual_spec(leaf))
            return self._on_mesh(shape_of(leaf), P() if is_split else spec_of(leaf))

        def placed(path: str, leaf: Any) -> jax.ShapeDtypeStruct:
            shape, spec = shape_of(leaf), spec_of(leaf)
            if self.further:
                return self._on_mesh(shape, P())
            if not (self.spreads_batch and shape.shape) or data_dimension(leaf) == 0:
                return self._on_mesh(shape, spec)
            rows, mesh = shape.shape[0], cast(Mesh, self.mesh)
            if not self.replicas:
                is_even = rows == found.count and rows % mesh.shape[self.axis] == 0
                is_free = is_even and data_dimension(leaf) is None
                return self._on_mesh(shape, P(self.axis) if is_free else spec)
            if rows != found.count and self.devices > 1:
                if named_sharding(leaf) is not None and data_dimension(leaf) is None:
                    return self._on_mesh(shape, spec)  # The user put it whole on every device.
                raise ConfigError(
                    f"train_step: {path} has {rows} rows, but {found.main} has {found.count}, "
                    "so it is not clear whether to split it over the replicas. Place it with "
                    f"jax.device_put: as {P(self.axis)} to split it, or as P() to give it to each."
                )
            if rows % self.devices:
                raise ConfigError(
                    f"train_step: {path} has {rows} rows, which do not divide over the "
                    f"{self.devices} replicas. Give a multiple of {self.devices}."
                )
            return self._on_mesh(shape, P(self.axis))

        leaves = starmap(placed, by_path(feed.batch, "batch").items())
        arguments = jax.tree.map(whole, feed.arguments)
        return Feed(structure_of(feed.batch).unflatten(leaves), arguments).as_given

    def check_same_mesh(self, tree: Any, name: str) -> None:
        for path, leaf in by_path(tree, name).items():
            unknown = {a for e in spec_of(leaf) for a in axis_names(e)}
            if self.mesh is not None and (unknown := unknown - set(self.mesh.axis_names)):
                raise ConfigError(
                    f"train_step: {path} is sharded over {sorted(unknown)}, but the mesh has the "
                    f"axes {self.mesh.axis_names}. Put it on that mesh with jax.device_put."
                )
