"""These signals ask a run to stop, or a role to print its stacks."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
DUMP_STACKS = signal.SIGUSR2


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Yield an event that the first stop signal sets. A second Ctrl-C raises KeyboardInterrupt."""
    asked = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other thread can have handlers
        previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
