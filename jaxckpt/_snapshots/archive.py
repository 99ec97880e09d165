"""The snapshots on one shelf: adding, evicting and reading them, and explaining failures."""

import contextlib
import functools
import logging
import numbers
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxckpt._config import CheckpointerConfig, is_given
from jaxckpt._errors import SnapshotError
from jaxckpt._snapshots import manifest as manifests
from jaxckpt._snapshots.arithmetic import distance
from jaxckpt._snapshots.manifest import GradientCheckpoint, Manifest
from jaxckpt._snapshots.peers import Peers
from jaxckpt._snapshots.pending import Pending
from jaxckpt._snapshots.reading import StoredLeaf, read
from jaxckpt._snapshots.shelves import MANIFEST, DirectoryShelf, MemoryShelf, Shelf
from jaxckpt._snapshots.threads import uninterrupted
from jaxckpt._snapshots.writing import Writer

_T = TypeVar("_T")
_MOST_LISTINGS = 20  # For one read, so that no writer can keep a reader busy for ever.


class MissingError(SnapshotError):
    """A snapshot is not on the shelf. It never was, or it has been evicted."""


class DamagedError(SnapshotError):
    """A snapshot is on the shelf, but cannot be read."""


class Archive:
    def __init__(self, config: CheckpointerConfig, directory: object) -> None:
        self._config = config
        self.shared = directory is not None
        self.shelf: Shelf = DirectoryShelf(directory) if self.shared else MemoryShelf()
        self.channel = self.shelf.name
        self._writing = threading.RLock()  # Ctrl-C can land just before its release.
        # A writer remembers these, in case its directory is deleted.
        self._expected: list[int] = []  # The ids that should be on the shelf.
        self._own: dict[int, float] = {}  # The ids that it wrote, with their creation times.
        self._next_id = self._total_steps = 0

    def manifest(self, id: int) -> Manifest:
        self._require(id)
        return self._read(id, self._parse)

    def leaves(self, id: int) -> list[StoredLeaf]:
        self._require(id)
        return self._read(id, self._decode)

    def checkpoints(self) -> list[GradientCheckpoint]:
        """Describe every snapshot that is not damaged, oldest first."""
        return [manifests.describe(manifest) for manifest in reversed(self._newest())]

    def latest(self) -> GradientCheckpoint | None:
        return next(map(manifests.describe, self._newest(limit=1)), None)

    def damaged(self, intact: list[GradientCheckpoint]) -> list[int]:
        """The ids whose manifest cannot be read. Snapshots in `intact` are not read again."""
        damaged = []
        for id in sorted(set(self.shelf.ids()) - {each.id for each in intact}):
            try:
                self._read(id, self._parse)  # A writer may have added it since `intact` was read.
            except DamagedError:
                damaged.append(id)
            except MissingError:
                continue
        return damaged

    def total_steps(self) -> int:
        stored = [manifest["total_steps"] for manifest in self._newest(limit=1)]
        return max([self._total_steps, *stored])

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
        """Take the shelf's lock now, ahead of the first snapshot."""
        try:
            with self._writing:
                self._lock_shelf()
        except OSError as error:
            raise SnapshotError(
                f"Cannot keep snapshots in {self.shelf.name}: {error.strerror or error}. "
                "Give a directory that can be written."
            ) from error

    def close(self) -> None:
        """Release the shelf's lock, once any snapshot that is being written is complete."""
        with self._writing:
            self.shelf.unlock()
            self._expected = []  # The next writer may evict these snapshots.

    def add(
        self, pending: Pending, created_at: float, reason: str, step: int | None = None
    ) -> GradientCheckpoint:
        """Move `pending` into a snapshot. An error leaves its sums stored or pending, not both."""
        write = functools.partial(self._add, pending, created_at, reason, step)
        with self._writing:
            try:
                # If the directory is deleted during the write, a second try makes it again.
                # With several processes, none can retry alone, so they all raise.
                if not pending.processes:
                    with contextlib.suppress(FileNotFoundError):
                        return write()
                return write()
            except OSError as error:
                # A step's recording is dropped after an error, so only a flush can be repeated.
                again = " The gradients are still pending." if reason == "flush" else ""
                raise SnapshotError(
                    f"Cannot write a snapshot in {self.shelf.name}: {error.strerror or error}."
                    f"{again} Check that it can be reached and written, and has room."
                ) from error

    def _add(
        self, pending: Pending, created_at: float, reason: str, step: int | None
    ) -> GradientCheckpoint:
        shelf, peers = self.shelf, Peers(self.channel, pending.processes)
        owns_shelf = peers.rank == 0 or not self.shared  # In memory, each process has its own.
        layout = [[total.keys, total.shape, str(total.dtype)] for total in pending.sums.values()]
        evicted: list[int] = []

        def begin() -> dict[str, Any]:
            head = {"layout": manifests.digest(manifests.canonical(layout))}
            if not owns_shelf:
                return head
            self._lock_shelf()
            for old in self._to_evict():
                with contextlib.suppress(MissingError, DamagedError):
                    # Reading a newer format raises here, so it is never evicted.
                    if self.manifest(old)["created_at"] != self._own.get(old):
                        self._own.pop(old, None)  # The directory was emptied, and its id reused.
            evicted.extend(self._to_evict())
            total = self._total_steps + pending.calls
            shelf.begin(id := self._next_id)
            when = {"step": total if step is None else step, "created_at": created_at}
            return head | when | {"id": id, "total_steps": total, "reason": reason}

        def publish() -> None:
            if owns_shelf:
                shelf.write(id, MANIFEST, manifests.dump(manifest))
                shelf.publish(id)
                self._own[id] = created_at
                self._expected = [*(old for old in self._expected if old not in evicted), id]
                for old in evicted:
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
            uninterrupted(pending.clear)
        except BaseException:
            if owns_shelf and shelf.locked():  # Unlocked, `id` may be another writer's.
                shelf.abandon(id)
                if id in shelf.ids():  # The error came after the snapshot was published.
                    uninterrupted(pending.clear)
            raise
        self._next_id, self._total_steps = id + 1, manifest["total_steps"]
        return manifests.describe(manifest)

    def _lock_shelf(self) -> None:
        """Take or keep the shelf's lock, and warn of snapshots that have disappeared."""
        try:
            self.shelf.lock()
        finally:
            with contextlib.suppress(SnapshotError):  # A path that cannot be listed tells nothing.
                self._warn_of_losses()
        self._expected = self.shelf.ids()
        self._own = {id: self._own[id] for id in self._expected if id in self._own}
        self._next_id = max([self._next_id, *(id + 1 for id in self._expected)])
        self._total_steps = self.total_steps()

    def _warn_of_losses(self) -> None:
        if lost := sorted(set(self._expected) - set(self.shelf.ids())):
            self._expected = [id for id in self._expected if id not in lost]
            logging.getLogger("jaxckpt").warning(
                "Something other than this store removed snapshots from %s. The ids lost are %s.",
                self.shelf.name,
                ", ".join(map(str, lost)),
            )

    def _to_evict(self) -> list[int]:
        """The oldest ids, which must go to make room for one more. Unless the user has set
        `max_checkpoints`, another writer's snapshots are neither counted nor evicted."""
        most = self._config.max_checkpoints
        ids = self._expected if is_given(most) else list(self._own)
        return ids[: max(len(ids) + 1 - most, 0)]

    def _newest(self, limit: int | None = None) -> list[Manifest]:
        """The manifests that are not damaged, newest first."""
        known: dict[int, Manifest] = {}
        for _ in range(_MOST_LISTINGS):
            found: list[Manifest] = []
            overtaken = False
            for id in reversed(self.shelf.ids()):
                try:
                    if id not in known:
                        known[id] = self._read(id, self._parse)
                    found.append(known[id])
                except DamagedError:
                    continue
                except MissingError:
                    overtaken = True  # A writer evicted it for a newer one, which is not listed.
                if len(found) == limit:
                    break
            if not overtaken:
                break
        return found

    def _parse(self, id: int) -> Manifest:
        manifest = manifests.parse(self.shelf.read(id, MANIFEST), self._name(id))
        if manifest["id"] != id:
            raise ValueError(f"its manifest is that of snapshot {manifest['id']}")
        return manifest

    def _decode(self, id: int) -> list[StoredLeaf]:
        return read(self._parse(id), functools.partial(self.shelf.read, id))

    def _read(self, id: int, reader: Callable[[int], _T], retry: bool = True) -> _T:
        """Return `reader(id)`, with distinct errors for a damaged snapshot and an evicted one."""
        try:
            return reader(id)
        except ConnectionError as error:
            raise SnapshotError(
                f"{self._name(id)} could not be fetched: {error}. Check the connection and your "
                "permissions, and try again."
            ) from error
        except (OSError, ValueError, RecursionError) as error:
            if id not in (ids := self.shelf.ids()):
                raise MissingError(
                    f"{self._name(id)} was evicted or deleted while it was read. {_kept(ids)}"
                ) from None
            if not retry:
                raise DamagedError(
                    f"{self._name(id)} is damaged or unreadable: {error}. No other depends on it."
                ) from error
        # A writer whose last sync fails takes its snapshot back, and may have published it again.
        return self._read(id, reader, retry=False)

    def _name(self, id: int) -> str:
        return f"Snapshot {id} in {self.shelf.name}"

    def _require(self, id: Any) -> None:
        ids = self.shelf.ids()
        if isinstance(id, bool) or not isinstance(id, numbers.Integral) or int(id) not in ids:
            raise MissingError(f"There is no snapshot {id!r} in {self.shelf.name}. {_kept(ids)}")


def _kept(ids: list[int]) -> str:
    """A sentence for an error, which lists the ids that are kept."""
    return f"The ids kept are {', '.join(map(str, ids))}." if ids else "None is kept."
