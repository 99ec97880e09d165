"""Saying what planning is doing: in one line where somebody watches, and otherwise in the log."""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Iterator

from jaxckpt._graph.source import is_watched

QUIET_SECONDS = 20  # A log gets a sign of life this often, even if it shows only warnings.
_logger = logging.getLogger("jaxckpt")


class _Progress:
    def __init__(self) -> None:
        from tqdm import tqdm

        self._began, self.activity, self.ended = time.monotonic(), "tracing", threading.Event()
        self.compilations = 0
        self.bar = tqdm(
            desc="jaxckpt: planning",
            bar_format="{desc}, compilation {n} [{elapsed}]",
            disable=not is_watched(),
            delay=1e-6,  # Nothing shows unless something is compiled.
            mininterval=0,
            miniters=1,
            leave=False,
        )

    def log(self, level: int) -> None:
        seconds = time.monotonic() - self._began
        _logger.log(level, "jaxckpt: planning for %.0f s, now %s", seconds, self.activity)

    def beat(self) -> None:
        while not self.ended.wait(QUIET_SECONDS):
            self.log(logging.INFO if _logger.isEnabledFor(logging.INFO) else logging.WARNING)


_current: contextvars.ContextVar[_Progress | None] = contextvars.ContextVar("now", default=None)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """A block whose progress is shown. Blocks within it are part of it."""
    if _current.get() is not None:
        yield
        return
    token = _current.set(progress := _Progress())
    if progress.bar.disable:
        threading.Thread(target=progress.beat, name="jaxckpt-progress", daemon=True).start()
    try:
        yield
    finally:
        progress.ended.set()
        progress.bar.close()
        _current.reset(token)


def now(activity: str) -> None:
    if (progress := _current.get()) is not None and activity != progress.activity:
        progress.activity = activity
        if progress.bar.disable:
            progress.log(logging.INFO)


def compiling(what: str) -> None:
    if (progress := _current.get()) is not None:
        progress.compilations += 1
        progress.bar.update()
        now(f"compiling {what} (compilation {progress.compilations})")
