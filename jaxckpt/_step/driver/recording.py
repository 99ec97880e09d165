"""Recording a step's gradients without holding up training.

One thread waits for each step, decides, and copies to the host. A second one writes. Both are
executors, which finish their queues before the interpreter exits.
"""

import collections
import contextlib
import itertools
import logging
import math
import statistics
import threading
import time
import traceback
import weakref
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt._config import Config
from jaxckpt._errors import SnapshotError
from jaxckpt._snapshots.archive import Archive
from jaxckpt._snapshots.peers import Peers, processes_of
from jaxckpt._snapshots.pending import Pending
from jaxckpt._snapshots.pool import BufferPool
from jaxckpt._snapshots.store import GradientCheckpointer
from jaxckpt._snapshots.threads import uninterrupted
from jaxckpt._strategies import AccumulationMode

_HOST_COPIES = 2  # One being written, and one waiting.
# A spike is a norm above 3 times the median of the last 20 applied updates', once there are 5.
_SPIKE_FACTOR, _SPIKE_WINDOW, _SPIKE_WARMUP = 3.0, 20, 5
_SKIPS_IN_A_ROW = 3  # More would evict the snapshots that explain them.
_numbers = itertools.count()


class Recorder:
    """Records the gradients that it is offered into `store`, whose reads wait for the queue."""

    def __init__(self, config: Config) -> None:
        self.store = _RecordedStore(config)
        self._queue = self.store._queue
        self._claimed = jax.process_count() > 1  # Then a recording tells which process writes.

    def make_room(self) -> None:
        """Wait until the device holds at most one step's gradient. Raise any recording error."""
        if not self._claimed:  # A bad directory should end a run now, not at its first recording.
            uninterrupted(self.store._archive.claim)
            self._claimed = True
        self._queue.make_room()

    def offer(self, grads: Any, norm: Any, skipped: Any, step: Any) -> None:
        """Queue one step's results, ready or not. `step` counts the updates applied so far."""
        self._queue.offer([grads, norm, skipped, step])


class _RecordedStore(GradientCheckpointer):
    """The snapshots of a training step, whose reads wait for the recordings that are queued."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.snapshots, config.snapshot_directory, memory=config.memory)
        if config.snapshot_directory is None:
            self._archive.channel = f"recorder {next(_numbers)}"
        # The queue does not refer to the store, so that dropping a step frees its directory.
        self._queue = _Queue(self._archive, self._pool, _Triggers(config.snapshot_every))

    def _settle(self) -> None:
        self._queue.settle()


class _Triggers:
    """Picks the steps to record: skipped updates, spikes, and each `every`th update."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._norms: collections.deque[float] = collections.deque(maxlen=_SPIKE_WINDOW)
        self._skips = 0

    def reason(self, norm: float, skipped: bool, step: int) -> str | None:
        """Why to record this step, or None. Call it for every step, in order."""
        self._skips = self._skips + 1 if skipped else 0
        if skipped:
            return "skipped" if self._skips <= _SKIPS_IN_A_ROW else None
        warm = len(self._norms) >= _SPIKE_WARMUP
        spike = warm and norm > _SPIKE_FACTOR * statistics.median(self._norms)
        if math.isfinite(norm):
            self._norms.append(norm)
        if spike:
            return "spike"
        return "interval" if step % self._every == 0 else None


class _Staged(NamedTuple):
    pending: Pending
    created_at: float
    reason: str
    step: int


class _Queue:
    def __init__(self, archive: Archive, pool: BufferPool, triggers: _Triggers) -> None:
        self._archive, self._pool, self._triggers = archive, pool, triggers
        self._copier = futures.ThreadPoolExecutor(1, "jaxckpt-copier")
        self._writer = futures.ThreadPoolExecutor(1, "jaxckpt-writer")
        self._offering = threading.Lock()  # Both executors must get the steps in one order.
        self._copies: list[futures.Future[Any]] = []  # The two newest copies to the host.
        self._last: futures.Future[None] | None = None
        self._host_room = threading.Semaphore(_HOST_COPIES)
        self._errors: list[Exception] = []
        weakref.finalize(self, _log_unseen, self._errors)
        # A bucket's driver needs executors too, and at exit Python closes them all to new work.
        # `atexit` runs after that. This hook, registered later than theirs, runs before it.
        threading._register_atexit(_finish, weakref.ref(self._writer))  # type: ignore[attr-defined]

    def offer(self, results: list[Any]) -> None:
        def submit() -> None:
            with self._offering:
                copied = self._copier.submit(self._copy, results)
                self._copies = [*self._copies[-1:], copied]
                self._last = self._writer.submit(self._write, copied)

        uninterrupted(submit)  # A copy that is never written would hold its room for ever.

    def make_room(self) -> None:
        if all_but_newest := self._copies[:-1]:
            futures.wait(all_but_newest)
        self._raise()

    def settle(self) -> None:
        if self._last is not None:
            futures.wait([self._last])
        self._raise()

    def _raise(self) -> None:
        errors = []
        with contextlib.suppress(IndexError):  # Another thread may take some: each is raised once.
            while self._errors:
                errors.append(self._errors.pop(0))
        if errors:
            first, *later = errors
            also = f" {len(later)} later recordings failed too." if later else ""
            raise SnapshotError(f"A gradient was not recorded. {first}{also}") from first

    def _fail(self, error: Exception) -> None:
        cause: BaseException | None = error
        while cause is not None:  # The errors' frames would keep the gradient alive.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        self._errors.append(error)

    def _copy(self, results: list[Any]) -> _Staged | None:
        try:
            return self._stage(*results)
        except Exception as error:
            self._fail(error)
            return None
        finally:
            results.clear()  # The executor holds its arguments until after it reports.

    def _stage(self, grads: Any, norm: Any, skipped: Any, step: Any) -> _Staged | None:
        norm, skipped, step = map(self._largest, (norm, skipped, step))
        if (reason := self._triggers.reason(norm, bool(skipped), int(step))) is None:
            return None
        created_at = time.time()
        pending = Pending(AccumulationMode.SUM, self._pool, not self._archive.shared)
        self._host_room.acquire()
        try:
            pending.add(pending.fetch(grads), 1.0)
        except BaseException:
            self._host_room.release()
            raise
        return _Staged(pending, created_at, reason, int(step))

    def _largest(self, array: Any) -> float:
        """A scalar's value, or its maximum over replicas. Every process gets the same number."""
        if not processes_of(array) or array.is_fully_replicated:
            return float(np.asarray(array).max())
        peers = Peers(f"{self._archive.channel} decides", processes_of(array))
        mine = np.max([np.asarray(shard.data).max() for shard in array.addressable_shards])
        return float(np.max(peers.each(lambda: float(mine))))

    def _write(self, copied: futures.Future[_Staged | None]) -> None:
        if (staged := copied.result()) is None:
            return
        try:
            if staged.pending.sums:
                self._archive.add(*staged)
        except Exception as error:
            self._fail(error)
            staged.pending.clear()
        finally:
            self._host_room.release()


def _finish(writer: weakref.ref[futures.ThreadPoolExecutor]) -> None:
    if (executor := writer()) is not None:
        executor.shutdown()


def _log_unseen(errors: list[Exception]) -> None:
    for error in errors:
        logging.getLogger("jaxckpt").error("A gradient was not recorded. %s", error)
