"""These signals ask a run to stop, or a role to print its stacks."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
DUMP_STACKS = signal.SIGUSR2


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Install a handler, and return those that it replaced. Under nohup, SIGHUP stays ignored."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [x for x in STOP_SIGNALS if not (x == signal.SIGHUP and is_under_nohup)]
    return {number: signal.signal(number, handler) for number in numbers}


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
        previous = handle_stop_signals(handle)
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
