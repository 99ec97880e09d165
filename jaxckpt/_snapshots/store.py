"""`GradientCheckpointer`, the public store of gradient snapshots."""

import contextlib
import datetime
import math
import numbers
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxckpt._config import (
    CheckpointerConfig,
    MemoryOptimizationConfig,
    memory_settings,
    to_settings,
)
from jaxckpt._errors import ConfigError, SnapshotError
from jaxckpt._snapshots.archive import Archive
from jaxckpt._snapshots.manifest import GradientCheckpoint
from jaxckpt._snapshots.pending import Pending
from jaxckpt._snapshots.pool import BufferPool
from jaxckpt._snapshots.reading import as_tree
from jaxckpt._snapshots.threads import uninterrupted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Stats(dict[str, Any]):
    """Figures by name, as keys or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"stats: there is no {name!r}. There are {', '.join(self)}.")
        return self[name]


class GradientCheckpointer:
    """Keeps gradients for inspection and replay. `docs/snapshots.md` describes it in full.

    Any thread may call any method. After Ctrl-C, a call has taken effect wholly or not at all.
    A `with` block that ends with no exception flushes what is pending.

    Args:
        config: How snapshots are combined and kept.
        directory: Where a later process finds them: a path, or a URL such as `gs://bucket/grads`.
            With none, they stay in host memory.
        memory: Its two pooling fields say whether host buffers are used again.

    Raises:
        ConfigError: A setting cannot be used.

    Examples:
        >>> with jaxckpt.GradientCheckpointer(directory="grads") as store:
        ...     store.accumulate({"w": jnp.array([3.0, 4.0])})
        ...     snapshot = store.flush()
        >>> jaxckpt.GradientCheckpointer(directory="grads").replay(snapshot.id)
        {'w': array([3., 4.], dtype=float32)}
    """

    def __init__(
        self,
        config: CheckpointerConfig | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        memory: MemoryOptimizationConfig | None = None,
    ) -> None:
        self.config = to_settings(config, "config", CheckpointerConfig)
        self._archive = Archive(self.config, directory)
        self._pool = BufferPool(memory_settings(memory))
        keep_replicas = not self._archive.shared
        self._pending = Pending(self.config.accumulation_mode, self._pool, keep_replicas)
        self._lock = threading.RLock()  # Ctrl-C can land just before its release.

    def accumulate(self, grads: Any, weight: float = 1.0) -> None:
        """Add a copy of a pytree, whole or in part, to what is pending.

        Args:
            grads: A pytree of arrays. Leaves are matched with earlier calls' by their paths.
            weight: What they count for. Only `WEIGHTED_MEAN` reads it.

        Raises:
            ConfigError: The weight is negative or not finite, or a leaf is not an array of numbers.
            SnapshotError: A leaf has another shape than the one that is pending.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> store.pending
            ['w']
        """
        weight = _weight(weight)
        terms = self._pending.fetch(grads)  # Other threads need not wait for this one's device.
        with self._lock:
            uninterrupted(lambda: self._pending.add(terms, weight))  # Sums change in place.

    def flush(self, created_at: float | datetime.datetime | None = None) -> GradientCheckpoint:
        """Combine, clip and store what is pending, and evict the oldest snapshots.

        Args:
            created_at: The time to record, as seconds since 1970 or a datetime. The default is now.

        Returns:
            The new snapshot.

        Raises:
            SnapshotError: Nothing is pending, or it cannot be written. It is then still pending.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> store.flush().norm
            5.0
        """
        self._settle()
        with self._lock:
            if not self._pending.sums:
                raise SnapshotError("flush: nothing is pending. Call accumulate first.")
            if not self._pending.has_weight:
                raise SnapshotError(
                    "flush: every pending weight is 0, so there is no mean. Accumulate a gradient "
                    "with a positive weight first."
                )
            return self._archive.add(self._pending, _timestamp(created_at), "flush")

    def replay(self, id: int, like: Any = None) -> Any:
        """A snapshot's gradients, checked against their digests.

        Args:
            id: The snapshot's id.
            like: A pytree of arrays or shapes, whose structure and sharding the result gets.

        Returns:
            Nested dicts of NumPy arrays, or a pytree like `like`.

        Raises:
            SnapshotError: There is no such snapshot, or it is damaged.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> store.replay(store.flush().id)
            {'w': array([3., 4.], dtype=float32)}
        """
        self._settle()
        return as_tree(self._archive.leaves(id), like, id)

    def diff(self, a: int, b: int) -> dict[str, float]:
        """How far each leaf moved between two snapshots.

        Args:
            a: One snapshot's id.
            b: The other's.

        Returns:
            The L2 distance, by path. A leaf in only one of them gives its norm.

        Raises:
            SnapshotError: There is no such snapshot, or it is damaged.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> first = store.flush()
            >>> store.accumulate({"w": jnp.array([3.0, 6.0])})
            >>> store.diff(first.id, store.flush().id)
            {'w': 2.0}
        """
        self._settle()
        return self._archive.diff(a, b)

    @property
    def checkpoints(self) -> list[GradientCheckpoint]:
        """The snapshots that are kept, oldest first."""
        self._settle()
        return self._archive.checkpoints()

    def latest(self) -> GradientCheckpoint | None:
        """The newest snapshot.

        Returns:
            The snapshot, or None if none is kept.

        Examples:
            >>> jaxckpt.GradientCheckpointer().latest() is None
            True
        """
        self._settle()
        return self._archive.latest()

    @property
    def pending(self) -> list[str]:
        """The paths that are not yet flushed."""
        with self._lock:
            return [total.path for total in self._pending.sums.values()]

    def stats(self) -> Stats:
        """Counts and norms of what is kept, the leaves that are not finite, and the pool's use.

        Returns:
            A dict, whose keys are attributes too. `docs/snapshots.md` lists them.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> store.stats().pending_tensors
            1
        """
        self._settle()
        with self._lock:
            return uninterrupted(self._stats)

    def plot(self) -> "Figure":
        """A matplotlib figure of each leaf's norm over time, which names the most suspect ones.

        Returns:
            The figure. It is made without pyplot, and opens no window.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> snapshot = store.flush()
            >>> store.plot().savefig("norms.png")
        """
        from jaxckpt._report.norms import norms_figure

        series: dict[str, list[tuple[int, float]]] = {}
        for checkpoint in self.checkpoints:
            for path, leaf in checkpoint.leaves.items():
                series.setdefault(path, []).append((checkpoint.step, leaf.norm))
        return norms_figure(series)

    def close(self) -> None:
        """Let another writer have the directory. Snapshots stay readable. Nothing is flushed.

        Examples:
            >>> store = jaxckpt.GradientCheckpointer()
            >>> store.accumulate({"w": jnp.array([3.0, 4.0])})
            >>> snapshot = store.flush()
            >>> store.close()
            >>> store.latest() == snapshot
            True
        """
        try:
            self._settle()
        finally:
            with self._lock:
                self._archive.close()
                uninterrupted(self._pool.clear)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            with self._lock:
                if kind is None and self._pending.has_weight:
                    self.flush()
        finally:
            self.close()

    def _settle(self) -> None:
        """Wait for queued snapshots. Only a training step's store, a subclass, has any."""

    def _stats(self) -> Stats:
        kept = self._archive.checkpoints()
        norms = [checkpoint.norm for checkpoint in kept if math.isfinite(checkpoint.norm)]
        return Stats(
            total_checkpoints=len(kept),
            total_steps=self._archive.total_steps() + self._pending.calls,
            pending_tensors=len(self._pending.sums),
            avg_checkpoint_norm=math.fsum(norm / len(norms) for norm in norms),
            max_checkpoint_norm=max(norms, default=0.0),
            nonfinite={each.id: each.nonfinite for each in kept if each.nonfinite},
            damaged=self._archive.damaged(kept),
            pool_hits=self._pool.hits,
            pool_misses=self._pool.misses,
            pool_bytes=self._pool.nbytes,
        )


def _weight(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and np.ndim(value) == 0 and 0 <= float(value) < math.inf:
            return float(value)
    raise ConfigError(f"weight: {value!r} is not a finite number of at least 0.")


def _timestamp(value: object) -> float:
    if value is None:
        return time.time()
    if isinstance(value, datetime.datetime):
        return value.timestamp()
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ConfigError(f"created_at: {value!r} is not a time. Give seconds or a datetime.")
