"""The snapshots on one shelf: adding one, reading one, and saying what went wrong."""

import contextlib
import functools
import numbers
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._config import CheckpointerConfig
from jaxckpt._errors import SnapshotError
from jaxckpt._snapshots import manifest as manifests
from jaxckpt._snapshots.manifest import GradientCheckpoint, Manifest, NewerFormatError
from jaxckpt._snapshots.peers import Peers
from jaxckpt._snapshots.pending import Pending
from jaxckpt._snapshots.reading import Leaf, read
from jaxckpt._snapshots.shelves import MANIFEST, DirectoryShelf, MemoryShelf, Shelf
from jaxckpt._snapshots.values import distance
from jaxckpt._snapshots.writing import Writer


class Archive:
    def __init__(self, config: CheckpointerConfig, directory: object) -> None:
        self._config = config
        self.shared = directory is not None
        self.shelf: Shelf = DirectoryShelf(directory) if self.shared else MemoryShelf()
        self.channel = self.shelf.name
        self._writing = threading.Lock()

    def manifest(self, id: int) -> Manifest:
        with self._reading(id):
            manifest = manifests.parse(self.shelf.read(id, MANIFEST), self._name(id))
            if manifest["id"] != id:
                raise ValueError(f"its manifest is that of snapshot {manifest['id']}")
            return manifest

    def readable(self, newest_first: bool = False) -> Iterator[Manifest]:
        """Every manifest but the damaged ones."""
        for id in sorted(self.shelf.ids(), reverse=newest_first):
            if (manifest := self._if_readable(id)) is not None:
                yield manifest

    def checkpoints(self) -> list[GradientCheckpoint]:
        return [manifests.describe(manifest) for manifest in self.readable()]

    def damaged(self, intact: list[GradientCheckpoint]) -> list[int]:
        """The ids on the shelf that `intact`, a result of `checkpoints`, lacks."""
        return sorted(set(self.shelf.ids()) - {each.id for each in intact})

    def total_steps(self) -> int:
        return next((manifest["total_steps"] for manifest in self.readable(newest_first=True)), 0)

    def leaves(self, id: int) -> list[Leaf]:
        manifest = self.manifest(id)
        with self._reading(id):
            return read(manifest, functools.partial(self.shelf.read, id))

    def diff(self, a: int, b: int) -> dict[str, float]:
        ours, theirs = ({x.path: x.whole for x in self.leaves(id)} for id in (a, b))
        distances = {}
        for path, either in (ours | theirs).items():
            zeros = np.broadcast_to(np.float32(0), either.shape)
            x, y = ours.get(path, zeros), theirs.get(path, zeros)
            if x.shape != y.shape:
                raise SnapshotError(
                    f"diff: {path!r} has shape {x.shape} in snapshot {a}, but {y.shape} in "
                    f"snapshot {b}. Compare two snapshots of one model."
                )
            distances[path] = distance(x, y)
        return distances

    def claim(self) -> None:
        """Become the one writer, ahead of the first snapshot."""
        try:
            self.shelf.lock()
        except OSError as error:
            raise SnapshotError(
                f"Cannot keep snapshots in {self.shelf.name}: {error.strerror or error}. "
                "Give a directory that can be written."
            ) from error

    def add(
        self, pending: Pending, created_at: float, reason: str, step: int | None = None
    ) -> GradientCheckpoint:
        """Store `pending`, and release it. After an error it is as it was."""
        with self._writing:
            try:
                manifest = self._add(pending, created_at, reason, step)
            except OSError as error:
                raise SnapshotError(
                    f"Cannot write a snapshot in {self.shelf.name}: {error.strerror or error}. "
                    "Earlier snapshots are intact. Free some space or fix the path, and try again."
                ) from error
        pending.release()
        return manifests.describe(manifest)

    def _add(self, pending: Pending, created_at: float, reason: str, step: int | None) -> Manifest:
        shelf, peers = self.shelf, Peers(self.channel, pending.processes)
        keeper = peers.rank == 0 or not self.shared  # In memory, each has a shelf of its own.
        layout = [[total.keys, total.shape, str(total.dtype)] for total in pending.sums.values()]

        def begin() -> dict[str, Any]:
            head = {"layout": manifests.digest(manifests.canonical(layout))}
            if not keeper:
                return head
            shelf.lock()
            for old in shelf.ids()[: max(len(shelf.ids()) + 1 - self._config.max_checkpoints, 0)]:
                self._if_readable(old)  # A newer format is neither evicted nor continued.
            total = self.total_steps() + pending.calls
            shelf.begin(id := max(shelf.ids(), default=-1) + 1)
            when = {"step": total if step is None else step, "created_at": created_at}
            return head | when | {"id": id, "total_steps": total, "reason": reason}

        def publish() -> None:
            if keeper:
                shelf.write(id, MANIFEST, manifests.dump(manifest))
                shelf.publish(id)
                for old in shelf.ids()[: -self._config.max_checkpoints]:
                    shelf.remove(old)

        heads = peers.each(begin)
        id = heads[0]["id"]
        try:
            if len({head.pop("layout") for head in heads}) > 1:
                raise SnapshotError(
                    "flush: the processes have different leaves pending. Accumulate the same "
                    "paths, in the same order, on each."
                )
            writer = Writer(pending, self._config, peers)
            manifest = heads[0] | writer.write(functools.partial(shelf.write, id), self.shared)
            peers.each(publish)
        except BaseException:
            if keeper:
                shelf.abandon(id)
            raise
        return manifest

    def _if_readable(self, id: int) -> Manifest | None:
        try:
            return self.manifest(id)
        except NewerFormatError:
            raise
        except SnapshotError:
            return None

    def _name(self, id: int) -> str:
        return f"Snapshot {id} in {self.shelf.name}"

    def _require(self, id: Any) -> None:
        ids = self.shelf.ids()
        if isinstance(id, bool) or not isinstance(id, numbers.Integral) or int(id) not in ids:
            kept = f"The ids kept are {', '.join(map(str, ids))}." if ids else "None is kept."
            raise SnapshotError(f"There is no snapshot {id!r} in {self.shelf.name}. {kept}")

    @contextlib.contextmanager
    def _reading(self, id: int) -> Iterator[None]:
        self._require(id)
        try:
            yield
        except (OSError, ValueError, RecursionError) as error:
            self._require(id)  # A writer may have evicted it meanwhile.
            raise SnapshotError(
                f"{self._name(id)} is damaged or unreadable: {error}. The others are not affected."
            ) from error
