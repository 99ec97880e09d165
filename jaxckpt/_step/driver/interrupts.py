"""Holding Ctrl-C back while a step's state is neither the old one nor yet the new one.

Python runs a signal's handler on the main thread, between any two lines. Masking the signal does
not stop that, since another thread then takes it. Running the step on another thread would cost
more than a small step does. So the handlers are exchanged for that moment.
"""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from jaxckpt import _compat

_T = TypeVar("_T")
# The signals by which a user, a timer or a scheduler stops a job. Windows lacks some.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


def with_signals_delayed(work: Callable[[], _T]) -> _T:
    """Call `work`, and only then run the handler of any signal that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    handlers = {number: x for number in _SIGNALS if callable(x := _compat.get_handler(number))}
    waiting: list[tuple[int, Any]] = []
    is_over = False

    def note(number: int, frame: Any) -> None:
        if not is_over:
            return waiting.append((number, frame))
        _compat.set_handler(number, handlers[number])  # A signal came before it was restored.
        return handlers[number](number, frame)

    try:
        for number in handlers:
            _compat.set_handler(number, note)
        return work()
    finally:
        is_over = True
        for number, handler in handlers.items():
            _compat.set_handler(number, handler)
        for number, frame in waiting:
            handlers[number](number, frame)
