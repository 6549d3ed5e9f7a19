"""A runner takes calls to workers: to those that episodes share, or to an episode's own."""

import contextlib
import queue
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from asyncrl.tasks.tools.host import HostMaker, ToolResult, ToolStatus, ToolsUnavailable
from asyncrl.tasks.tools.starter import WorkerStarter
from asyncrl.tasks.workers.process import GROW_AGAIN_AFTER_S, Worker, WorkerError

PATIENCE_S = 0.1  # A call waits this long for a shared worker before it starts another.
STATE_LOST = " The tool's state was lost, and its next call starts afresh."


@dataclass(frozen=True)
class ToolGroup:
    """A group is the tools that one host runs: all plain functions, a class or a server."""

    label: str
    make: HostMaker


class SharedRunner:
    """This runner lends workers to the calls of any episode, and adds workers while calls wait."""

    def __init__(self, starter: WorkerStarter, group: ToolGroup, first: Worker, most: int) -> None:
        self.group, self._starter = group, starter
        # A thread starts a worker only if none is idle, so there are no more workers than threads.
        self._threads = ThreadPoolExecutor(most, "tools")
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._idle.put(first)
        self._ready = {first}
        self._may_grow_at = 0.0

    def submit(self, name: str, arguments: dict[str, Any]) -> Future[ToolResult]:
        return self._threads.submit(self._call, name, arguments)

    def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        worker = self._take_worker()
        result = self._starter.call(worker, name, arguments)
        if worker.is_usable:
            self._idle.put(worker)
        else:
            self._ready.discard(worker)
        return result

    def _take_worker(self) -> Worker:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=PATIENCE_S)
            if self._ready and time.monotonic() < self._may_grow_at:
                continue
            try:
                worker = self._starter.start(self.group.make, self.group.label)
            except (OSError, WorkerError, ToolsUnavailable) as error:
                if not self._ready:
                    raise
                self._may_grow_at = time.monotonic() + GROW_AGAIN_AFTER_S
                print(f"An extra worker could not start, so others go on: {error}", file=sys.stderr)
            else:
                self._ready.add(worker)
                return worker


class EpisodeRunner:
    """This runner serves one episode with one worker, which starts at the first call."""

    def __init__(self, starter: WorkerStarter, group: ToolGroup, row: Any) -> None:
        self.group, self._starter, self._row = group, starter, row
        self._thread = ThreadPoolExecutor(1, "tools")
        self._worker: Worker | None = None
        self._ending: Future[None] | None = None
        self._lock = threading.Lock()  # An episode and its replica may end at the same moment.

    def submit(self, name: str, arguments: dict[str, Any]) -> Future[ToolResult]:
        return self._thread.submit(self._call, name, arguments)

    def end(self) -> Future[None]:
        """Close the instance or the session, after the call that it may be running."""
        with self._lock:
            if self._ending is None:
                self._ending = self._thread.submit(self._close)
                self._thread.shutdown(wait=False)
            return self._ending

    def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if self._worker is None:
            self._worker = self._starter.start(self.group.make, self.group.label, self._row)
        result = self._starter.call(self._worker, name, arguments)
        if not self._worker.is_usable:
            self._worker = None
        if result.status is ToolStatus.LOST:
            return replace(result, text=result.text + STATE_LOST)
        return result

    def _close(self) -> None:
        worker, self._worker = self._worker, None
        # The model may have caused an error here, and must not escape its reward that way.
        if worker and (error := self._starter.close_host(worker)):
            print(f"The tools of {self.group.label} did not close. {error}", file=sys.stderr)
