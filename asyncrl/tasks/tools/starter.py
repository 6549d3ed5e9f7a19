"""This module starts the workers of a replica's tools, talks to their hosts, and ends them."""

import functools
import threading
from operator import methodcaller
from typing import Any

from asyncrl.config.env import EnvSettings
from asyncrl.tasks.tools.host import HostMaker, ToolResult, ToolStatus, ToolsUnavailable, load_host
from asyncrl.tasks.user_code import known_sources
from asyncrl.tasks.workers.forker import Forker
from asyncrl.tasks.workers.process import CallResult, Worker, WorkerError

SHORTEST_OPENING_S = 60


def opening_s(settings: EnvSettings) -> float:
    """Return the time for making an instance or a session, which a quick tool may need too."""
    return max(settings.timeout_s, SHORTEST_OPENING_S)


class WorkerStarter:
    """A starter knows all workers of a replica's tools. Its methods block, on any thread."""

    def __init__(self, settings: EnvSettings, start_s: float) -> None:
        modules = ["asyncrl.tasks.tools.python", "asyncrl.tasks.tools.servers"]
        modules += ["asyncrl.tasks.tools.mcp_host"] if settings.mcp else []
        self.forker = Forker(modules, start_s)
        self._settings, self._start_s = settings, start_s
        self._lock = threading.Lock()  # It guards all below.
        self._sources = known_sources()
        self._workers: set[Worker] = set()
        self._closed = False

    def start(self, make: HostMaker, label: str, row: Any = None) -> Worker:
        """Return a worker whose host is open.

        Raise `WorkerError` if the host cannot be loaded, and `ToolsUnavailable` if it cannot open.
        """
        worker = Worker(self.forker.fork)
        try:
            self._load(worker, make)
            self.ask(worker, label, "open", row)
        except BaseException:
            self.end(worker)
            raise
        return worker

    def ask(self, worker: Worker, label: str, method: str, *arguments: Any) -> Any:
        """Call a method of the host that the model has no part in, and that must not fail."""
        job = methodcaller(method, *arguments)
        answer = worker.call(job, opening_s(self._settings), "env.timeout_s")
        if answer.error is not None:
            raise ToolsUnavailable(f"The tools of {label} cannot be used. {answer.error}")
        return answer.value

    def call(self, worker: Worker, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Run one of the model's calls, and end the worker if it is of no further use."""
        answer = self._within_timeout(worker, "call", name, arguments)
        result: ToolResult = answer.value
        if answer.error is not None:
            status = ToolStatus.FAILED if worker.is_usable else ToolStatus.LOST
            result = ToolResult(answer.error.strip().rpartition("\n")[2], status)
        if result.status in (ToolStatus.LOST, ToolStatus.UNAVAILABLE):
            self.end(worker)
        return result

    def close_host(self, worker: Worker) -> str | None:
        """Let the host close what it has opened, end its worker, and return any error."""
        try:
            return self._within_timeout(worker, "close").error
        finally:
            self.end(worker)

    def end(self, worker: Worker) -> None:
        worker.close()
        with self._lock:
            self._workers.discard(worker)

    def close(self) -> None:
        """End all workers, with everything that they have started."""
        with self._lock:
            self._closed, workers = True, list(self._workers)
        for worker in workers:
            worker.begin_to_kill()
        for worker in workers:
            worker.close()
        self.forker.close()

    def _load(self, worker: Worker, make: HostMaker) -> None:
        with self._lock:
            if self._closed:
                raise WorkerError("The tools have been closed.")
            self._workers.add(worker)
        loaded = worker.load(functools.partial(load_host, make), self._sources, self._start_s)
        if loaded.error is not None:
            raise WorkerError(f"A worker could not load its tools. {loaded.error}")
        with self._lock:
            self._sources = loaded.value | self._sources

    def _within_timeout(self, worker: Worker, method: str, *arguments: Any) -> CallResult:
        job = methodcaller(method, *arguments)
        return worker.call(job, self._settings.timeout_s, "env.timeout_s")
