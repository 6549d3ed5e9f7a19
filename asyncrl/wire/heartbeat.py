"""A role's heartbeat: that it lives, whether it gets anything done, and what it waits for."""

import gc
import threading
from typing import Any

from asyncrl.wire.messages import Failed, Heartbeat, Report
from asyncrl.wire.sockets import Connection
from asyncrl.wire.status import QueueStatus

INTERVAL_S = 0.25


class HeartbeatSender:
    """The role sets the public attributes, and a thread tells the driver."""

    def __init__(self, name: str, attempt: int, driver: str, key: bytes) -> None:
        self.ready = False
        self.doing = "starting"
        self.wants_stop = False
        self.has_work = False
        self.status: QueueStatus | None = None
        self._name = name
        self._attempt = attempt
        self._progress = 0
        self._driver = Connection(driver, key)
        self._lock = threading.Lock()  # a ZeroMQ socket is not thread-safe
        self._closed = threading.Event()
        self._has_hung_up = False
        self._thread = threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True)
        self._thread.start()

    def announce_ready(self) -> None:
        self.ready = True
        gc.enable()  # the role's entry point turned it off

    def advance(self) -> None:
        """Note that the role got something done, so that the run does not count as stalled."""
        self._progress += 1

    def beat(self) -> None:
        state = (
            self.ready,
            self._progress,
            self.doing,
            self.wants_stop,
            self.status,
            self.has_work,
        )
        self._send(Heartbeat(self._name, self._attempt, *state))

    def report(self, kind: str, row: dict[str, Any]) -> None:
        self._send(Report(kind, row))

    def say(self, text: str, once: bool = False) -> None:
        """Have the driver show this to the user. With `once`, no role's repeat of it is shown."""
        self.report("note", {"text": text.encode(errors="backslashreplace").decode(), "once": once})

    def fail(self, summary: str, fatal: bool) -> None:
        self._send(Failed(self._name, self._attempt, summary, fatal))

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)
        self.beat()
        with self._lock:
            self._driver.close()
            self._has_hung_up = True

    def _send(self, message: Heartbeat | Report | Failed) -> None:
        with self._lock:
            if not self._has_hung_up:  # another thread's failure may have hung up already
                self._driver.send(message)

    def _keep_beating(self) -> None:
        while not self._closed.is_set():
            self.beat()
            self._closed.wait(INTERVAL_S)
