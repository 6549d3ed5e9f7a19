"""The pool of workers grows while calls are slow, and lets no group of calls take them all."""

import threading
import time
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from asyncrl.tasks.workers.process import CallResult, FunctionLoader, Worker

SLOW_S = 0.1  # a call this long is waiting for something, so another process would help
PATIENCE_S = 0.5  # how long a call waits before another worker is started for it
SPARE_IDLE_S = 120
RETRY_AFTER_S = 0.25  # doubled each time


@dataclass(frozen=True)
class PoolLimits:
    """These limits bound a pool's size, and the time and retries that it gives to a call."""

    workers: int
    max_workers: int
    timeout_s: float
    timeout_setting: str  # the name of the setting behind timeout_s, for errors
    start_s: float  # for a worker to load the function
    retries: int = 0


@dataclass(eq=False)
class _Call:
    job: Any
    group: Hashable
    future: Future[CallResult] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)  # when the call may start, or started
    retries: int = 0


class Pool:
    """A pool runs one function in worker processes.

    A thread for each worker does the waiting, so the caller never blocks.
    """

    def __init__(self, load: FunctionLoader, limits: PoolLimits) -> None:
        self._load, self._limits = load, limits
        self._changed = threading.Condition()  # guards all below
        self._waiting: list[_Call] = []
        self._running: list[_Call] = []
        self._workers: dict[threading.Thread, Worker | None] = {}
        self._closed = False
        with self._changed:
            for _ in range(limits.workers):
                self._add_worker()
        threading.Thread(target=self._grow_when_needed, name="pool", daemon=True).start()

    def submit(self, job: Any, group: Hashable = None) -> Future[CallResult]:
        """Queue a call of the function with `job`.

        When a call has failed for good, the calls of its group that still wait fail with it.
        """
        call = _Call(job, object() if group is None else group)
        with self._changed:
            self._waiting.append(call)
            self._changed.notify()
        return call.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for worker in filter(None, self._workers.values()):
                worker.kill()
            self._changed.notify_all()

    def _add_worker(self) -> None:
        thread = threading.Thread(target=self._serve, name="worker", daemon=True)
        self._workers[thread] = None
        thread.start()

    def _grow_when_needed(self) -> None:
        while not self._closed:
            time.sleep(SLOW_S)
            with self._changed:
                now = time.monotonic()
                slow = sum(now - call.since > SLOW_S for call in self._running)
                has_room = slow == len(self._workers) < self._limits.max_workers
                if has_room and any(now - call.since > PATIENCE_S for call in self._startable()):
                    self._add_worker()

    def _startable(self) -> list[_Call]:
        """List the calls that may start now, those whose groups hold the fewest workers first.

        No group gets more than half of the workers.
        """
        held = Counter(call.group for call in self._running)
        most, now = max(1, self._limits.max_workers // 2), time.monotonic()
        calls = [call for call in self._waiting if held[call.group] < most and call.since <= now]
        return sorted(calls, key=lambda call: held[call.group])

    def _serve(self) -> None:
        limits = self._limits
        while worker := self._start_process():
            loaded = worker.wait_until_loaded(limits.start_s)
            while True:
                call = self._take_call()
                if call is None:
                    worker.kill()
                    return
                outcome = loaded
                if loaded.error is None:
                    outcome = worker.call(call.job, limits.timeout_s, limits.timeout_setting)
                self._settle(call, outcome)
                if not worker.is_usable:
                    break

    def _start_process(self) -> Worker | None:
        with self._changed:  # so that none starts after close
            worker = None if self._closed else Worker(self._load)
            self._workers[threading.current_thread()] = worker
            return worker

    def _take_call(self) -> _Call | None:
        """Wait for this worker's next call. Return None when the worker is no longer needed."""
        idle_since = time.monotonic()
        with self._changed:
            while not (self._closed or (calls := self._startable())):
                is_spare = len(self._workers) > self._limits.workers
                if is_spare and time.monotonic() - idle_since > SPARE_IDLE_S:
                    del self._workers[threading.current_thread()]
                    return None
                self._changed.wait(SLOW_S)
            if self._closed:
                return None
            self._waiting.remove(calls[0])
            self._running.append(calls[0])
            calls[0].since = time.monotonic()
            return calls[0]

    def _settle(self, call: _Call, outcome: CallResult) -> None:
        with self._changed:
            self._running.remove(call)
            if outcome.error is not None and call.retries < self._limits.retries:
                call.since = time.monotonic() + RETRY_AFTER_S * 2 ** min(call.retries, 7)
                call.retries += 1
                self._waiting.append(call)
                return
            settled = [call]
            if outcome.error is not None:
                settled += [other for other in self._waiting if other.group == call.group]
                self._waiting = [other for other in self._waiting if other.group != call.group]
        for each in settled:
            each.future.set_result(replace(outcome, retries=each.retries))
